"""Following a route of events: when one is over, when it has failed, and what to aim at."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gas_gym.acting import tours
from gas_gym.acting.goals import Goals
from gas_gym.acting.memory import PlannerState, with_rows
from gas_gym.acting.recovery import carried_to
from gas_gym.acting.steering import Steering
from gas_gym.acting.subgoals import directions_to
from gas_gym.routes.events.arrangements import IN_PLACE
from gas_gym.routes.events.router import EventRouter, all_applied, applied
from gas_gym.routes.events.search import Route
from gas_gym.utils.types import Floats

# In an object's usual moves: a smaller gain is no progress.
_PROGRESS = 0.02
# An event is also over once its objects have been nearly in place for this many steps.
_SETTLING = 8
# After a failure the body backs off for this many steps.
_BACKING_OFF = 12
_MOST_FAILURES = 64


def steer_events(
    router: EventRouter, states: Floats, goals: Goals, before: PlannerState | None, starts: Any
) -> Steering:
    """Choose each env's direction."""
    embedded = router.embedded(states)
    # One step can flip several switches.
    longest = 2 * router.unit * np.sqrt(router.moved.sum(axis=1).max().clip(1))
    memory = carried_to(embedded.points, goals.rows, before, starts, longest)
    wanted = router.as_states(goals.several.rows if goals.several else goals.rows, goals.partial)
    episodes = [
        _Episode(
            router, memory, env, state, wanted if goals.several else wanted[env : env + 1], goals
        )
        for env, state in enumerate(states)
    ]
    aims = applied(states, np.array([episode.aim() for episode in episodes], np.float32))
    memory = memory._replace(
        stalls=with_rows([episode.failures for episode in episodes]),
        route=with_rows([episode.route for episode in episodes]),
        tour=np.array([episode.tour for episode in episodes]),
    )
    directions = directions_to(
        router.tdr.embed(aims), embedded.points, router.config.arrival or 0.0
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
        self.router, self.memory, self.env = router, memory, env
        self.state, self.wanted = state, wanted
        route = memory.route[env].reshape(-1, len(state))
        self.route, self.failures = route[~np.isnan(route).all(axis=1)], memory.penalties(env)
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
        starts = np.vstack([self.state, applied(self.state, self.wanted)]).repeat(count, axis=0)
        goals = np.tile(self.wanted, (count + 1, 1))
        costs = successors.events_left(starts, goals).astype(float).reshape(-1, count)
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
            gaps = router.gaps(self.state[None], applied(self.state, self.goal)[None])
            if np.linalg.norm(gaps) * router.unit <= self.within:
                self.tour[-len(left)], self.route = -1 - left[0], self.route[:0]
        if memory.detours[env] < 0 and len(self.route):
            self._follow()
        if memory.detours[env] >= 0 and memory.waited[env] < _BACKING_OFF:
            return np.where(router.successors.is_body, router.poses[memory.detours[env]], np.nan)
        if memory.detours[env] >= 0 or not len(self.route):
            self._begin(self.fresh.changes)
            memory.loose[env] = self.fresh.problem is not None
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
        moved, target = router.objects_of(change), applied(began, change)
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
        goals = np.array([applied(each.router.poses[0], each.goal) for each in self._episodes])
        return bool(self._episodes[0].router.near_data(goals).all())

    def _changes(self, env: int) -> tuple[Floats, list[Route]]:
        """Return all of the events that are planned, and the routes of a tour's later legs."""
        episode, legs = self._episodes[env], []
        changes = episode.route[1:]
        for goal in episode.goals_left[1:]:
            state = all_applied(episode.state, changes)[-1]
            legs.append(episode.router.route(state, episode.wanted[goal], episode.failures))
            changes = np.vstack([changes, legs[-1].changes])
        return changes, legs

    def steps(self, env: int) -> float:
        episode = self._episodes[env]
        return episode.router.steps(episode.state, self._changes(env)[0])

    def cost(self, env: int) -> float:
        rates = self._episodes[env].router.graph.rates
        return self.steps(env) * float(rates.mean()) if rates is not None and len(rates) else 0.0

    def reachable(self, env: int) -> bool:
        return not (self.memory.loose[env] or any(leg.problem for leg in self._changes(env)[1]))

    def goal_problem(self, env: int) -> str | None:
        routes = self._episodes[env].fresh, *self._changes(env)[1]
        return next((route.problem for route in routes if route.problem), None)

    def waypoints(self, env: int) -> Floats:
        states = all_applied(self._episodes[env].state, self._changes(env)[0])
        return states if len(states) > 1 else states[:0]

    def order(self, env: int) -> list[int]:
        return self._episodes[env].goals_left.tolist()

    def subgoal(self, env: int) -> Floats:
        return self._aims[env]
