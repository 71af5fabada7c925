"""Best-first search over events, from the present arrangement. The graph grows as it goes."""

import heapq
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gas_gym.acting.routes import NO_WAY
from gas_gym.routes.events.arrangements import MOST_UNCERTAINTY, Arrangements
from gas_gym.utils.types import Floats, Mask

_MOST_EXPANDED = 1000
# The estimate of the events left counts this many times, which keeps the search narrow.
_GREED = 2
# In events: what it costs to leave one undone, if no route is found.
_GIVING_UP = 3 * MOST_UNCERTAINTY


class Route(NamedTuple):
    """The events to a goal."""

    changes: Floats
    """What each event makes of the columns that it changes. The others are NaN."""
    cost: float
    problem: str | None


class _Node(NamedTuple):
    """Nodes are expanded in the order of their first four fields."""

    rank: float
    events_left: float
    gap: float
    number: int
    cost: float
    is_uncertain: bool
    state: Floats
    template: int
    parent: "_Node | None"


def search(
    successors: Arrangements,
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
    end = _best_first(successors, state, successors.eased(state, goal), penalties, is_open)
    problem = (
        f"{NO_WAY}, but for an event that it never shows in such a setting"
        if end.is_uncertain
        else None
    )
    moved: Mask = successors.moved @ successors.by_column.T > 0
    changes, node = [], end
    while node.parent:
        changes.append(np.where(moved[node.template], node.state, np.nan))
        node = node.parent
    if (successors.unmet(end.state, goal) > successors.nearly).any():
        problem = NO_WAY
    return Route(np.array(changes[::-1], np.float32).reshape(-1, len(state)), end.cost, problem)


def _best_first(
    successors: Arrangements,
    state: Floats,
    goal: Floats,
    penalties: Callable[[Floats], Floats],
    is_open: Callable[[Floats, Floats], bool],
) -> _Node:
    def expand(states: Floats) -> Floats:
        goals = goal[None].repeat(len(states), axis=0)
        return successors.expand(states, goals)

    best = _Node(0, expand(state[None])[0, 0, -2].item(), 0, 0, 0, False, state, 0, None)
    frontier, seen, numbers = [best], set[bytes](), itertools.count(1)
    while frontier and len(seen) < _MOST_EXPANDED:
        batch = list[_Node]()
        # The longer the search has run, the more it expands at once.
        while frontier and len(batch) <= len(seen) // 24:
            node = heapq.heappop(frontier)
            key = np.floor(node.state * successors.grain).tobytes()
            if key in seen or (node.parent and not is_open(node.parent.state, node.state)):
                continue
            if not node.events_left:
                if not batch:
                    return node
                heapq.heappush(frontier, node)
                break
            seen.add(key)
            batch.append(node)
        if not batch:
            break
        best = min(best, *batch, key=lambda each: each.cost + _GIVING_UP * each.events_left)
        states = np.array([node.state for node in batch])
        for node, rows, extras in zip(
            batch, expand(states), penalties(states).tolist(), strict=True
        ):
            for template, (price, left, gap) in enumerate(rows[1:, -3:].tolist(), start=1):
                cost, is_uncertain = (
                    node.cost + price + extras[template],
                    node.is_uncertain or price > MOST_UNCERTAINTY,
                )
                order = cost + _GREED * left, left, round(gap, 1), next(numbers)
                heapq.heappush(
                    frontier, _Node(*order, cost, is_uncertain, rows[template, :-3], template, node)
                )
    return best
