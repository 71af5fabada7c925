"""Telling apart the states behind views that repeat exactly, as in a grid.

Two rows are in one state only if the same actions from both always give the same views. Merging
all that can be merged gives the smallest machine that explains the data (Lang, Pearlmutter and
Price, 1998).
"""

import numpy as np

from gas_gym._kernels.jit import njit
from gas_gym.encoders.learned.cells import MOST_CELLS
from gas_gym.utils.types import Indices

_ROWS_PER_STATE, _LONGEST_LOOP = 10, 4
_USED_ONCE = 0.05


def exact_states(views: Indices, actions: Indices, last_rows: Indices) -> Indices | None:
    """Return each row's state. None unless a view hides several, and chance plays no part."""
    most, rows = min(MOST_CELLS, len(views) // _ROWS_PER_STATE), np.arange(len(views))
    rows = rows[rows < last_rows]
    moves = views[rows] * (actions.max() + 1) + actions[rows]
    outcomes, counts = np.unique(moves * (views.max() + 1) + views[rows + 1], return_counts=True)
    firsts = np.unique(outcomes // (views.max() + 1), return_index=True)[1]
    surprises = len(rows) - np.maximum.reduceat(counts, firsts).sum()
    if views.max() >= most or not surprises:
        return None
    following = np.full((len(views), actions.max() + 1), -1)
    following[rows, actions[rows]] = rows + 1
    machine = np.arange(len(views)), np.ones(len(views), np.int64), following

    def merge(ones: Indices, groups: Indices, others: Indices | None = None) -> None:
        _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
        _merge_groups(
            ones, ones[firsts][groups] if others is None else others, groups, views, *machine
        )

    # First the views that are one state each, which anchor the rest.
    merge(np.arange(len(views)), views)
    # Then the actions that lead from a view back to the same state, such as left and then right.
    words = views[rows]
    for steps in range(1, 1 + _LONGEST_LOOP):
        fits, last = rows + steps <= last_rows[rows], np.minimum(rows + steps - 1, rows[-1])
        words = np.unique(words * following.shape[1] + actions[last], return_inverse=True)[1]
        fits &= np.bincount(words)[words] >= _ROWS_PER_STATE
        merge(rows[fits], words[fits], rows[fits] + steps)
    # Then rows with one view, which one action takes to one state.
    count = 0
    while count != (count := len(np.unique(states := _roots(machine[0])))):
        merge(rows, moves * len(views) + states[rows + 1])
    roots = np.unique(states)
    if not _merge_rest(views, roots[np.argsort(-machine[1][roots], kind="stable")], most, *machine):
        return None
    states = np.unique(_roots(machine[0]), return_inverse=True)[1]
    # Chance can be explained away too, but only by a move of its own for each surprise.
    uses = np.bincount(states[rows] * following.shape[1] + actions[rows])
    return states if (uses == 1).sum() < _USED_ONCE * surprises else None


@njit()
def _root(parents: Indices, row: int) -> int:
    while parents[row] != row:
        row = parents[row]
    return row


@njit()
def _merge(
    one: int,
    other: int,
    views: Indices,
    parents: Indices,
    sizes: Indices,
    following: Indices,
    trail: list[tuple[int, int, int]],
) -> bool:
    """Join two rows' states, and all that must follow. Returns False at a contradiction."""
    pairs = [(one, other)]
    while pairs:
        one, other = pairs.pop()
        one, other = _root(parents, one), _root(parents, other)
        if views[one] != views[other]:
            return False
        if one != other:
            one, other = (one, other) if sizes[one] >= sizes[other] else (other, one)
            parents[other], sizes[one] = one, sizes[one] + sizes[other]
            trail.append((one, other, -1))
            for action in range(following.shape[1]):
                if following[other, action] >= 0 and following[one, action] >= 0:
                    pairs.append((following[one, action], following[other, action]))
                elif following[other, action] >= 0:
                    following[one, action] = following[other, action]
                    trail.append((one, other, action))
    return True


@njit()
def _undo(
    parents: Indices, sizes: Indices, following: Indices, trail: list[tuple[int, int, int]]
) -> None:
    while trail:
        one, other, action = trail.pop()
        if action >= 0:
            following[one, action] = -1
        else:
            parents[other], sizes[one] = other, sizes[one] - sizes[other]


@njit()
def _roots(parents: Indices) -> Indices:
    roots = parents.copy()
    for row in range(len(parents)):
        roots[row] = _root(parents, row)
    return roots


@njit()
def _merge_groups(
    ones: Indices,
    others: Indices,
    groups: Indices,
    views: Indices,
    parents: Indices,
    sizes: Indices,
    following: Indices,
) -> None:
    """Merge every pair of rows in a group, or none if that contradicts the data."""
    group, fits, trail = -1, True, [(0, 0, 0)][:0]
    for at in np.argsort(groups):
        if groups[at] != group:
            group, fits = groups[at], True
            trail.clear()
        if fits and not _merge(ones[at], others[at], views, parents, sizes, following, trail):
            fits = False
            _undo(parents, sizes, following, trail)


@njit()
def _merge_rest(
    views: Indices, roots: Indices, most: int, parents: Indices, sizes: Indices, following: Indices
) -> bool:
    """Put each state into the first before it that fits. Returns False past `most` states."""
    kept, trail = [0][:0], [(0, 0, 0)][:0]
    for root in roots:
        for other in kept:
            trail.clear()
            if views[other] == views[root]:
                if _merge(other, root, views, parents, sizes, following, trail):
                    break
                _undo(parents, sizes, following, trail)
        else:
            kept.append(root)
        if len(kept) > most:
            return False
    return True
