"""Best-first search over events, from the present arrangement. The graph grows as it goes."""

import heapq
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from gas_gym.objects.successors import IN_PLACE, MOST_DOUBT, Successors
from gas_gym.planning.routes import NO_WAY
from gas_gym.utils.types import Floats, Mask

MOST_EXPANDED = 1000
# The estimate of the events left counts this many times, which keeps the search narrow.
_GREED = 2


class Route(NamedTuple):
    """The events to a goal."""

    changes: Floats
    """What each event makes of the columns that it changes. The others are NaN."""
    cost: float
    problem: str | None


class _Node(NamedTuple):
    rank: tuple[float, float, float, int]
    cost: float
    state: Floats
    template: int
    parent: "_Node | None"


@torch.inference_mode()
def search(
    successors: Successors,
    state: Floats,
    goal: Floats,
    penalties: Callable[[Floats], Floats],
    is_open: Callable[[Floats, Floats], bool],
) -> Route:
    """Return the cheapest route that is found, or else the one that ends nearest to the goal.

    Args:
        goal: A state, with NaN in the columns that it leaves free.
        penalties: What each template costs on top, in each of some states.
        is_open: Whether an event may lead from one state to another.
    """
    wanted = torch.from_numpy(goal)[None]
    eased = successors.eased(torch.from_numpy(state)[None], wanted)[0].numpy()
    end, doubted = _best_first(successors, state, eased, penalties, is_open)
    problem = (
        f"{NO_WAY}, but for an event that it never shows in such a setting" if doubted else None
    )
    moved: Mask = (successors.moved @ successors.by_column.T).numpy() > 0
    changes, node = [], end
    while node.parent:
        changes.append(np.where(moved[node.template], node.state, np.nan))
        node = node.parent
    if (successors.unmet(torch.from_numpy(end.state)[None], wanted) > successors.nearly).any():
        problem = NO_WAY
    return Route(np.array(changes[::-1], np.float32).reshape(-1, len(state)), end.cost, problem)


def _best_first(
    successors: Successors,
    state: Floats,
    goal: Floats,
    penalties: Callable[[Floats], Floats],
    is_open: Callable[[Floats, Floats], bool],
) -> tuple[_Node, bool]:
    frontier, seen, doubts = [_Node((0, np.inf, 0, 0), 0.0, state, 0, None)], set[bytes](), [False]
    best, grain = None, successors.tdr.column_scales() / IN_PLACE
    while frontier and len(seen) < MOST_EXPANDED:
        batch = list[_Node]()
        # The longer the search has run, the more it expands at once.
        while frontier and len(batch) <= len(seen) // 24:
            node = heapq.heappop(frontier)
            key = np.floor(node.state * grain).tobytes()
            if key in seen or (node.parent and not is_open(node.parent.state, node.state)):
                continue
            if node.rank[1] == 0:
                if not batch:
                    return node, doubts[node.rank[3]]
                heapq.heappush(frontier, node)
                break
            seen.add(key)
            batch.append(node)
        if not batch:
            break
        states = np.array([node.state for node in batch])
        given = states, goal[None].repeat(len(batch), axis=0)
        found = successors(*map(torch.from_numpy, given)).numpy()
        for node, rows, extras in zip(batch, found, penalties(states).tolist(), strict=True):
            figures = rows[:, -3:].tolist()
            if node.parent is None:
                node = best = node._replace(rank=(0, *figures[0][1:], 0))
                if not node.rank[1]:
                    return node, False
            assert best is not None
            best = min(best, node, key=lambda each: each.cost + 3 * MOST_DOUBT * each.rank[1])
            for template, (price, left, distance) in list(enumerate(figures))[1:]:
                cost = node.cost + price + extras[template]
                rank = cost + _GREED * left, left, round(distance, 1), len(doubts)
                doubts.append(doubts[node.rank[3]] or price > MOST_DOUBT)
                heapq.heappush(frontier, _Node(rank, cost, rows[template, :-3], template, node))
    assert best is not None
    return best, doubts[best.rank[3]]
