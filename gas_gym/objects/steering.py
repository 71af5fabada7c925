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
from gas_gym.objects.segments import by_object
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
        self.successors, self.owners, self.unit = (
            successors,
            successors.owners,
            float(successors.tdr.unit),
        )
        self.axes, self.poses = successors.tdr.owners.numpy(), successors.poses.numpy()
        self.is_body = successors.is_body
        self.moved, self.nearly = successors.moved.numpy() > 0, successors.nearly.numpy()

    def near_data(self, states: Floats) -> Mask:
        covered = self.successors.covers(torch.tensor(states)).numpy()
        return covered & self.tdr.encoding.knows(states)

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
        return by_object(points[len(first) :] - points[: len(first)], self.axes) / self.unit

    def route(self, state: Floats, goal: Floats, failures: Floats) -> Route:
        failures = np.concatenate([self.kept.reshape(-1, failures.shape[1]), failures])
        route = search(
            self.successors, state, goal, partial(self._penalties, failures), self.is_open
        )
        if not self.near_data(end := _applied(state, goal)[None])[0]:
            return route._replace(problem="the goal is far from all of the data")
        if route.problem and self.edge_costs.zones:
            if self.edge_costs.avoids(self._spots(end))[0]:
                return route._replace(problem="the goal is among the avoided states")
            return route._replace(problem=f"{route.problem}, outside what is avoided")
        return route

    def _spots(self, states: Floats) -> Spots:
        """What is avoided is an arrangement, so the body is given one pose throughout."""
        states = np.where(self.owners >= 0, states, self.poses[0])
        return Spots(states, self.tdr.embed(states))

    def examples(self, states: Floats) -> Floats:
        return self._spots(states).points

    def is_open(self, before: Floats, after: Floats) -> bool:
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
        """A row of `failures` is a point, the axes that an event was to move from it, and 1."""
        if not len(failures):
            return np.zeros((len(states), len(self.moved)), np.float32)
        points, moves = np.split(failures[:, :-1], 2, axis=1)
        kinds = ((by_object(moves, self.axes) > 0)[:, None] == self.moved).all(axis=2)
        here = by_object(self.tdr.embed(states)[:, None] - points, self.axes)
        again = (here < self.nearly * self.unit).all(axis=2) @ kinds
        return np.minimum(
            _SAME_ATTEMPT * again + _SAME_KIND * (kinds.sum(axis=0) - 1).clip(0), MOST_DOUBT / 2
        )

    def objects_of(self, changes: Floats) -> Mask:
        return ~np.isnan(changes) @ self.successors.by_column.numpy() > 0

    def steps(self, state: Floats, changes: Floats) -> float:
        if not len(changes):
            return 0.0
        states = _all_applied(state, changes)
        moved = self.objects_of(changes)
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
        longest = 2 * self.unit * np.sqrt(self.moved.sum(axis=1).max().clip(1))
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
        directions = directions_to(
            self.tdr.embed(aims), embedded.points, self.config.arrival or 0.0
        )
        return EventSteering(directions, memory, embedded, episodes, aims)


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
            if np.linalg.norm(gaps) * router.unit <= self.within:
                self.tour[-len(left)], self.route = -1 - left[0], self.route[:0]
        if memory.detours[env] < 0 and len(self.route):
            self._follow()
        if memory.detours[env] >= 0 and memory.waited[env] < _BACKING_OFF:
            return np.where(router.is_body, router.poses[memory.detours[env]], np.nan)
        if memory.detours[env] >= 0 or not len(self.route):
            self._begin(self.fresh.changes)
        return self.route[1] if len(self.route) > 1 else router.last_aim(self.goal)

    @cached_property
    def fresh(self) -> Route:
        return self.router.route(self.state, self.goal, self.failures)

    def _begin(self, changes: Floats) -> None:
        self.route = np.vstack([self.state, changes])
        memory, env = self.memory, self.env
        memory.waited[env], memory.fewest_steps[env], memory.detours[env] = 0, np.inf, -1

    def _follow(self) -> None:
        """Go on to the next event, back off after a failure, or drop a route that is stale."""
        router, memory, env, began = self.router, self.memory, self.env, self.route[0]
        change = self.route[1] if len(self.route) > 1 else np.full_like(began, np.nan)
        moved, target = router.objects_of(change), _applied(began, change)
        size, left = router.gaps(np.array([began, self.state]), np.array([target, target]))
        disturbed = (left > (router.nearly if moved.any() else IN_PLACE))[~moved].any()
        if disturbed or not router.is_open(began, target):
            self.route = self.route[:0]
        if disturbed or not (moved.any() and len(self.route)):
            return
        if (remaining := left[moved].max()) < memory.fewest_steps[env] - _PROGRESS:
            memory.fewest_steps[env], memory.waited[env] = remaining, 0
        is_near = (left < router.nearly).all() and remaining < size.max() / 2
        has_settled = is_near and memory.waited[env] >= _SETTLING
        if remaining < IN_PLACE or has_settled:
            self._begin(self.route[2:])
            self.route = self.route if len(self.route) > 1 else self.route[:0]
        elif memory.waited[env] >= router.successors.patience:
            tried = np.append(moved, False)[router.axes]
            failure = np.concatenate([memory.points[env], tried, [1]], dtype=np.float32)
            self.failures = np.vstack([self.failures[1 - _MOST_FAILURES :], failure])
            memory.waited[env], memory.detours[env] = 0, len(self.failures) % len(router.poses)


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
