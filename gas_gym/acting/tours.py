"""Visiting every goal of a set: in which order, and when one counts as reached."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gas_gym._kernels.neighbours import nearest
from gas_gym.acting.goals import Goals, GoalSet
from gas_gym.acting.memory import PlannerState
from gas_gym.acting.router import Router, Target
from gas_gym.utils.types import Floats, Indices, Mask

MOST_GOALS = 128
# More than the steps of any tour, so that an order has as few impossible legs as it can.
_IMPOSSIBLE = 1e9
_TOURS_KEPT = 8
_LONGEST_MOVED_RUN = 3


class Legs(NamedTuple):
    """From each point to each goal, shape (points, goals)."""

    steps: NDArray[np.float64]
    possible: Mask

    @classmethod
    def of(cls, points: Floats, targets: list[Target]) -> "Legs":
        steps = np.empty((len(points), len(targets)))
        possible = np.empty(steps.shape, bool)
        for row, column in np.ndindex(steps.shape):
            aim = targets[column].routes.subgoal(points[row], 0, False)
            steps[row, column] = aim.steps
            possible[row, column] = targets[column].problem(aim.entry) is None
        return cls(steps, possible)

    @property
    def costs(self) -> NDArray[np.float64]:
        return np.where(self.possible, self.steps, _IMPOSSIBLE)


def between_goals(tour: GoalSet, router: Router) -> Legs:
    name = tour.digest.tobytes()
    if name not in router.legs:
        targets = router.targets(Goals(tour.rows, tour.partial))
        points = np.array([target.routes.targets[0] for target in targets])
        latest = list(router.legs.items())[1 - _TOURS_KEPT :]
        router.legs = dict(latest) | {name: Legs.of(points, targets)}
    return router.legs[name]


def good_order(first: NDArray[np.float64], between: NDArray[np.float64]) -> Indices:
    """Order the goals: the nearest next, then any one change that helps, until none does.

    Args:
        first: The cost from the start to each goal.
        between: The cost from each goal to each other, which need not be symmetric.
    """
    count, order = len(first), [int(first.argmin())]
    while len(order) < count:
        left = np.setdiff1d(np.arange(count), order)
        order.append(int(left[between[order[-1], left].argmin()]))
    best, places = np.array(order), np.arange(count)
    improved = True
    while improved:
        improved = False
        for start in range(count - 1):
            # Each row changes the places from `start` to its own end: reversed, or rotated.
            ends = np.arange(start + 1, count)[:, None]
            changed = [start + ends - places] + [
                start + (places - start + sign * run) % (ends - start + 1)
                for run in range(1, _LONGEST_MOVED_RUN + 1)
                for sign in (1, -1)
            ]
            inside = (start <= places) & (places <= ends)
            orders = np.vstack([best, *best[np.where(inside, changed, places)]])
            totals = first[orders[:, 0]] + between[orders[:, :-1], orders[:, 1:]].sum(axis=1)
            if totals.min() < totals[0] - 1e-3:
                best, improved = orders[totals.argmin()], True
    return best


def goals_left(memory: PlannerState, env: int) -> Indices:
    return memory.tour[env][memory.tour[env] >= 0]


def follow(
    tour: GoalSet, memory: PlannerState, router: Router
) -> tuple[PlannerState, list[Target]]:
    """Tick off the goals that have been reached, and return the routes to each env's next."""
    count = len(memory.points)
    orders = memory.tour.copy() if memory.tour.size else np.zeros((count, len(tour.rows)), np.int64)
    memory = memory._replace(tour=orders)
    for env in np.flatnonzero(~orders.any(axis=1)).tolist():
        orders[env] = np.arange(len(tour.rows))
        _reorder(tour, memory, env, router)
    for env, target in enumerate(_next_targets(tour, memory, router)):
        point, left = memory.points[env], goals_left(memory, env)
        if not len(left):
            continue
        if _has_reached(tour, left[0], point, router):
            orders[env, -len(left)] = -1 - left[0]
        elif target.problem(target.routes.subgoal(point, 0, False).entry) is None:
            continue
        _reorder(tour, memory, env, router)
        if not np.array_equal(goals_left(memory, env)[:1], left[:1]):
            memory.handed_over[env] = memory.loose[env] = False
            memory.fewest_steps[env], memory.detours[env] = np.inf, -1
    return memory, _next_targets(tour, memory, router)


def _has_reached(tour: GoalSet, goal: int, point: Floats, router: Router) -> bool:
    target = router.targets(Goals(tour.rows[[goal]], tour.partial))[0]
    assert tour.within is not None
    return target.near_data and nearest(point[None], target.routes.targets)[1][0] <= tour.within


def _reorder(tour: GoalSet, memory: PlannerState, env: int, router: Router) -> None:
    left = goals_left(memory, env)
    if len(left) > 1:
        targets = router.targets(Goals(tour.rows[left], tour.partial))
        first = Legs.of(memory.points[env : env + 1], targets).costs[0]
        between = between_goals(tour, router).costs[np.ix_(left, left)]
        # Goals that cannot be reached from here wait until the end.
        now, later = (np.flatnonzero(own) for own in (first < _IMPOSSIBLE, first >= _IMPOSSIBLE))
        if len(now):
            now = now[good_order(first[now], between[np.ix_(now, now)])]
        memory.tour[env, -len(left) :] = left[np.append(now, later)]


def _next_targets(tour: GoalSet, memory: PlannerState, router: Router) -> list[Target]:
    """Once all the goals have been reached, the last one stays."""
    places = np.minimum((memory.tour < 0).sum(axis=1), len(tour.rows) - 1)
    goals = memory.tour[np.arange(len(places)), places]
    return router.targets(Goals(tour.rows[np.maximum(goals, -1 - goals)], tour.partial), memory)
