"""Following a route of events: when one is over, when it has failed, and what to aim at."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from gas_gym.config import GASConfig
from gas_gym.graph.goal_index import Coverage, GoalIndex
from gas_gym.graph.graph import NodeGraph
from gas_gym.networks.inference import compile_tdr
from gas_gym.objects.planning import EventRoutes
from gas_gym.objects.search import Route, search
from gas_gym.objects.segments import NUDGE, by_object
from gas_gym.objects.successors import IN_PLACE, MOST_DOUBT, Successors
from gas_gym.planning import tours
from gas_gym.planning.costs import Spots
from gas_gym.planning.goals import Goals
from gas_gym.planning.router import Router, check_size
from gas_gym.planning.state import PlannerState, with_rows
from gas_gym.planning.steering import Steering
from gas_gym.planning.subgoals import directions_to
from gas_gym.utils.types import Floats, Mask

# In an object's usual moves: a smaller gain is no progress.
_PROGRESS = 0.02
# An event is also over once its objects have been nearly in place for this many steps.
_SETTLING = 8
# After a failure the body backs off for this many steps.
_BACKING_OFF = 12
# In events: what a failure adds to the same attempt, and each further one to all of its kind.
_SAME_ATTEMPT, _SAME_KIND = 0.5, 2.5
_MOST_FAILURES = 64
# Of a column's range: how far outside it a state may lie.
_MARGIN = 0.25


class EventRouter(Router):
    """Its graph holds the recorded arrangements, which are for looking at. Routes are searched."""

    def __init__(
        self,
        successors: Successors,
        graph: NodeGraph,
        coverage: Coverage,
        goal_index: GoalIndex | None,
        config: GASConfig,
    ) -> None:
        super().__init__(
            compile_tdr(successors.tdr), graph, coverage, goal_index, config, EventRoutes
        )
        self.successors, self.owners = successors, successors.owners
        self.axes, self.poses = successors.tdr.owners.numpy(), successors.poses.numpy()
        self.is_body = (self.owners < 0) & (successors.tdr.column_scales(body=True) > 0)
        self.moved, self.nearly = successors.moved.numpy() > 0, successors.nearly.numpy()

    def near_data(self, states: Floats) -> Mask:
        """Any arrangement will do, if each object is where it might be."""
        low, high = self.successors.low.numpy(), self.successors.high.numpy()
        outside = np.maximum(low - states, states - high) > _MARGIN * (high - low)
        return ~outside[:, self.owners >= 0].any(axis=1) & self.tdr.encoding.knows(states)

    def as_states(self, goals: Floats, is_partial: bool) -> Floats:
        """Return goals with NaN in the columns that they leave free."""
        check_size(goals, "goal")
        if not is_partial:
            return goals
        assert self.goal_index is not None
        states = np.full((len(goals), len(self.owners)), np.nan, np.float32)
        states[:, self.goal_index.columns] = goals
        return states

    def gaps(self, first: Floats, second: Floats) -> Floats:
        """Return how far each object lies from its place in the other state, in its usual moves."""
        points = self.tdr.embed(np.concatenate([first, second]))
        return by_object(points[len(first) :] - points[: len(first)], self.axes) / self.horizon

    def route(self, state: Floats, goal: Floats, failures: Floats) -> Route:
        failures = np.concatenate([self.kept.reshape(-1, failures.shape[1]), failures])
        # Where the body is has no bearing on what is avoided.
        start = np.where(self.owners >= 0, state, self.poses[0])
        route = search(
            self.successors, start, goal, partial(self._penalties, failures), self._is_open
        )
        if not self.near_data(end := _applied(start, goal)[None])[0]:
            return route._replace(problem="the goal is far from all of the data")
        if route.problem and self.edge_costs.zones:
            if self.edge_costs.avoids(self._spots(np.where(self.owners >= 0, end, start)))[0]:
                return route._replace(problem="the goal is among the avoided states")
            return route._replace(problem=f"{route.problem}, outside what is avoided")
        return route

    def _spots(self, states: Floats) -> Spots:
        return Spots(states, self.tdr.embed(states))

    def examples(self, states: Floats) -> Floats:
        return self.tdr.embed(np.where(self.owners >= 0, states, self.poses[0]))

    def _is_open(self, before: Floats, after: Floats) -> bool:
        if not self.edge_costs.zones:
            return True
        start, end = self._spots(before[None]), self._spots(after[None])
        return not any(
            zone.holds(end)[0]
            or (
                not zone.holds(start)[0]
                and len(zone.crossings(start, end, self.graph, self.horizon)[0])
            )
            for zone in self.edge_costs.zones
        )

    def _penalties(self, failures: Floats, states: Floats) -> Floats:
        """A row of `failures` is a point, the move that was tried from it, and 1."""
        if not len(failures):
            return np.zeros((len(states), len(self.moved)), np.float32)
        points, moves = np.split(failures[:, :-1], 2, axis=1)
        kinds = ((by_object(moves, self.axes) > 0)[:, None] == self.moved).all(axis=2)
        here = by_object(self.tdr.embed(states)[:, None] - points, self.axes)
        again = (here < self.nearly * self.horizon).all(axis=2) @ kinds
        return np.minimum(
            _SAME_ATTEMPT * again + _SAME_KIND * (kinds.sum(axis=0) - 1).clip(0), MOST_DOUBT / 2
        )

    def steps(self, state: Floats, changes: Floats) -> float:
        if not len(changes):
            return 0.0
        states = _all_applied(state, changes)
        moved = ~np.isnan(changes) @ self.successors.by_column.numpy() > 0
        pace = self.successors.pace.numpy()[
            (moved[:, None] == self.moved).all(axis=2).argmax(axis=1)
        ]
        return float(
            np.sum(pace[:, 0] + pace[:, 1] * self.gaps(states[:-1], states[1:]).max(axis=1))
        )

    def last_aim(self, goal: Floats) -> Floats:
        """Once the objects are in place, the body goes to its pose, if the goal gives one."""
        if not np.isnan(goal[self.is_body]).all():
            return np.where(self.is_body, goal, np.nan)
        # An errand can end anywhere, so it is worth pressing on to the goal itself.
        return np.where((self.owners >= 0) & bool(self.successors.errands), goal, np.nan)

    def steer(
        self, states: Floats, goals: Goals, before: PlannerState | None, starts: Any
    ) -> Steering:
        embedded = self.embedded(states)
        # One step can flip several switches.
        longest = 2 * self.horizon * np.sqrt(self.moved.sum(axis=1).max().clip(1))
        memory = PlannerState.carried_to(embedded.points, goals.rows, before, starts, longest)
        wanted = self.as_states(goals.several.rows if goals.several else goals.rows, goals.partial)
        episodes = [
            _Episode(
                self, memory, env, state, wanted if goals.several else wanted[env : env + 1], goals
            )
            for env, state in enumerate(states)
        ]
        aims = _applied(states, np.array([episode.aim() for episode in episodes], np.float32))
        memory = memory._replace(
            stalls=with_rows([episode.failures for episode in episodes]),
            route=with_rows([episode.route for episode in episodes]),
            tour=np.array([episode.tour for episode in episodes]),
        )
        moves = (self.tdr.embed(aims) - embedded.points) * self._axes_of(aims != states)
        directions = directions_to(moves, np.zeros_like(moves), self.config.arrival or 0.0)
        return EventSteering(directions, memory, embedded, episodes, aims)

    def _axes_of(self, changed: Mask) -> Mask:
        """Rounding must not make a move of what stays."""
        return changed @ self._sources > 0

    @cached_property
    def _sources(self) -> Mask:
        tdr = self.successors.tdr
        columns = tdr.encoding.sources[tdr.projection.argmax(dim=0).numpy()]
        return self.owners[:, None] == self.owners[columns]


class _Episode:
    """One env's part of a step. Its `route` is the state in which the event began, then changes."""

    def __init__(
        self,
        router: EventRouter,
        memory: PlannerState,
        env: int,
        state: Floats,
        wanted: Floats,
        goals: Goals,
    ) -> None:
        self.router, self.memory, self.env, self.state, self.wanted = (
            router,
            memory,
            env,
            state,
            wanted,
        )
        route, stalls = memory.route[env].reshape(-1, len(state)), memory.stalls[env]
        self.route, self.failures = route[~np.isnan(route).all(axis=1)], stalls[stalls[:, -1] > 0]
        self.tour, self.within = memory.tour[env].copy(), goals.several and goals.several.within
        if goals.several and not (len(self.route) and len(self.tour)):
            self.tour = self._order()

    def _order(self) -> np.ndarray:
        """Return a tour's order, or the nearest goal alone."""
        router = self.router
        if self.within is None:
            routes = [router.route(self.state, goal, self.failures) for goal in self.wanted]
            return np.array([np.argmin([each.cost + 1e3 * bool(each.problem) for each in routes])])
        successors, count = router.successors, len(self.wanted)
        starts = np.vstack([self.state, _applied(self.state, self.wanted)]).repeat(count, axis=0)
        goals = np.tile(self.wanted, (count + 1, 1))
        gaps = torch.from_numpy(router.gaps(starts, _applied(starts, goals)))
        left = successors.events_left(gaps, successors.is_whole(torch.from_numpy(goals)))
        costs = left.double().numpy().reshape(-1, count)
        return tours.good_order(costs[0], costs[1:])

    @property
    def goals_left(self) -> np.ndarray:
        return self.tour[self.tour >= 0]

    @property
    def goal(self) -> Floats:
        if not len(self.tour):
            return self.wanted[0]
        return self.wanted[self.goals_left[0] if len(self.goals_left) else -1 - self.tour[-1]]

    def aim(self) -> Floats:
        """Note what has happened, and return the change that is wanted now."""
        router, memory, env = self.router, self.memory, self.env
        memory.waited[env] += 1
        if self.within and len(left := self.goals_left):
            gaps = router.gaps(self.state[None], _applied(self.state, self.goal)[None])
            if np.linalg.norm(gaps) * router.horizon <= self.within:
                self.tour[-len(left)], self.route = -1 - left[0], self.route[:0]
        if memory.detours[env] >= 0:
            if memory.waited[env] < _BACKING_OFF:
                return np.where(router.is_body, router.poses[memory.detours[env]], np.nan)
            memory.detours[env] = -1
        elif len(self.route) and self._goes_on():
            return self.route[1] if len(self.route) > 1 else router.last_aim(self.goal)
        if memory.detours[env] >= 0:
            return np.where(router.is_body, router.poses[memory.detours[env]], np.nan)
        self._begin(self.fresh.changes)
        return self.route[1] if len(self.route) > 1 else router.last_aim(self.goal)

    @cached_property
    def fresh(self) -> Route:
        return self.router.route(self.state, self.goal, self.failures)

    def _begin(self, changes: Floats) -> None:
        self.route = np.vstack([self.state, changes])
        self.memory.waited[self.env], self.memory.fewest_steps[self.env] = 0, np.inf

    def _goes_on(self) -> bool:
        """Return False if the route must be searched again."""
        router, memory, env, began = self.router, self.memory, self.env, self.route[0]
        target = _applied(began, self.route[1]) if len(self.route) > 1 else began
        size, left = router.gaps(np.array([began, self.state]), np.array([target, target]))
        if left[size == 0].max(initial=0) > (2 * NUDGE if size.any() else IN_PLACE):
            return False
        if not size.any():
            return len(self.route) == 1
        if router.edge_costs.zones and not self._is_open():
            return False
        remaining = left[size > 0].max()
        if remaining < memory.fewest_steps[env] - _PROGRESS:
            memory.fewest_steps[env], memory.waited[env] = remaining, 0
        if remaining < IN_PLACE or (
            (left < router.nearly).all() and memory.waited[env] >= _SETTLING
        ):
            self._begin(self.route[2:])
            return len(self.route) > 1
        if memory.waited[env] < router.successors.patience:
            return True
        move = (
            np.diff(router.tdr.embed(np.array([began, target])), axis=0)[0]
            * (size > 0)[router.axes]
            * (router.axes >= 0)
        )
        failure = np.concatenate([memory.points[env], move, [1]], dtype=np.float32)
        self.failures = np.vstack([self.failures[1 - _MOST_FAILURES :], failure])
        memory.waited[env], memory.detours[env] = 0, len(self.failures) % len(router.poses)
        return False

    def _is_open(self) -> bool:
        states = _all_applied(
            np.where(self.router.owners >= 0, self.route[0], self.router.poses[0]), self.route[1:]
        )
        return self.router._is_open(*states[:2])


@dataclass
class EventSteering(Steering):
    _episodes: list[_Episode]
    _aims: Floats

    @property
    def near_data(self) -> bool:
        goals = np.array([_applied(each.router.poses[0], each.goal) for each in self._episodes])
        return bool(self._episodes[0].router.near_data(goals).all())

    def _routes(self, env: int) -> list[Route]:
        """Return the route from the present state, and then a tour's later legs."""
        episode = self._episodes[env]
        routes, state = [episode.fresh], episode.state
        for goal in episode.goals_left[1:]:
            state = _all_applied(state, routes[-1].changes)[-1]
            routes.append(episode.router.route(state, episode.wanted[goal], episode.failures))
        return routes

    def steps(self, env: int) -> float:
        episode = self._episodes[env]
        return episode.router.steps(
            episode.state, np.vstack([each.changes for each in self._routes(env)])
        )

    def goal_problem(self, env: int) -> str | None:
        return next((each.problem for each in self._routes(env) if each.problem), None)

    def waypoints(self, env: int) -> Floats:
        episode = self._episodes[env]
        changes = np.vstack([each.changes for each in self._routes(env)])
        return _all_applied(episode.state, changes)[: len(changes) and len(changes) + 1]

    def order(self, env: int) -> list[int]:
        return self._episodes[env].goals_left.tolist()

    def subgoal(self, env: int) -> Floats:
        return self._aims[env]


def _applied(states: Floats, changes: Floats) -> Floats:
    return np.where(np.isnan(changes), states, changes)


def _all_applied(state: Floats, changes: Floats) -> Floats:
    """Return the state, and what each change in turn makes of it."""
    states = [state]
    for change in changes:
        states.append(_applied(states[-1], change))
    return np.array(states)
