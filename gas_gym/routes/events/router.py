"""Routes of events for a goal, allowing for what is avoided and what has failed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gas_gym.acting.costs import Blockage, Spots
from gas_gym.acting.edits import Change
from gas_gym.acting.goals import Form
from gas_gym.acting.router import GOAL_AVOIDED, GOAL_OFF_THE_DATA, Router, check_size
from gas_gym.routes.events.arrangements import MOST_UNCERTAINTY, Arrangements, by_object
from gas_gym.routes.events.search import Route, search
from gas_gym.routes.following import EventRoutes
from gas_gym.utils.types import Floats, Mask

# In events: what a failure adds to the same attempt, and each further one to all of its kind.
_SAME_ATTEMPT, _SAME_KIND = 0.5, 2.5
_ROUTES_KEPT = 256


class EventRouter(Router):
    """Its graph holds the recorded arrangements, which are for looking at. Routes are searched."""

    def __init__(self, successors: Arrangements, tdr: Any, *parts: Any) -> None:
        super().__init__(tdr, EventRoutes, *parts)
        self.successors, self.owners, self.axes = successors, successors.owners, successors.axes
        self.unit, self.poses = successors.unit, successors.poses
        self.moved, self.nearly = successors.moved, successors.nearly

    def edit(self, changes: Sequence[Change]) -> None:
        """A saved test cannot vouch for the new arrangements that the search visits."""
        super().edit(
            [
                c._replace(zone=c.zone.near_nodes()) if isinstance(c, Blockage) else c
                for c in changes
            ]
        )

    def forget(self) -> None:
        super().forget()
        self._routes: dict[bytes, Route] = {}

    def near_data(self, states: Floats) -> Mask:
        return self.successors.covers(states) & self.gauge.encoding.knows(states)

    def as_states(self, goals: Floats, form: Form) -> Floats:
        """Return goals with NaN in the columns that they leave free."""
        check_size(goals, "goal")
        if not form:
            return goals
        states = np.full((len(goals), len(self.owners)), np.nan, np.float32)
        states[:, self.gauge.columns(form)] = goals
        return states

    def gaps(self, first: Floats, second: Floats) -> Floats:
        """Return how far each object lies from its place in the other state, in its usual moves."""
        points = self.tdr.embed(np.concatenate([first, second]))
        return by_object(points[len(first) :] - points[: len(first)], self.axes) / self.unit

    def route(self, state: Floats, goal: Floats, failures: Floats) -> Route:
        """While the objects lie still, a caller with no `state` asks the same again and again."""
        key = state[self.owners >= 0].tobytes() + goal.tobytes() + failures.tobytes()
        if key not in self._routes:
            if len(self._routes) >= _ROUTES_KEPT:
                self.forget()
            self._routes[key] = self._search(state, goal, failures)
        return self._routes[key]

    def _search(self, state: Floats, goal: Floats, failures: Floats) -> Route:
        failures = np.concatenate([self.kept.reshape(-1, failures.shape[1]), failures])
        route = search(
            self.successors, state, goal, partial(self._penalties, failures), self.is_open
        )
        if not self.near_data(end := applied(state, goal)[None])[0]:
            return route._replace(problem=GOAL_OFF_THE_DATA)
        if route.problem and self.edge_costs.zones:
            if self.edge_costs.avoids(self._spots(end))[0]:
                return route._replace(problem=GOAL_AVOIDED)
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
        prices = np.zeros((len(states), len(self.moved)), np.float32)
        for zone, price in self.penalised:
            prices += price * zone.holds(self._spots(states))[:, None]
        if not len(failures):
            return prices
        points, moves = np.split(failures[:, :-1], 2, axis=1)
        kinds = ((by_object(moves, self.axes) > 0)[:, None] == self.moved).all(axis=2)
        here = by_object(self.tdr.embed(states)[:, None] - points, self.axes)
        again = (here < self.nearly * self.unit).all(axis=2) @ kinds
        return prices + np.minimum(
            _SAME_ATTEMPT * again + _SAME_KIND * (kinds.sum(axis=0) - 1).clip(0),
            MOST_UNCERTAINTY / 2,
        )

    def objects_of(self, changes: Floats) -> Mask:
        return ~np.isnan(changes) @ self.successors.by_column > 0

    def steps(self, state: Floats, changes: Floats) -> float:
        if not len(changes):
            return 0.0
        states = all_applied(state, changes)
        templates = (self.objects_of(changes)[:, None] == self.moved).all(axis=2).argmax(axis=1)
        fixed, per_move = self.successors.pace[templates].T
        return float(fixed.sum() + per_move @ self.gaps(states[:-1], states[1:]).max(axis=1))

    def last_aim(self, goal: Floats) -> Floats:
        """Once the objects are in place, the body goes to its pose, if the goal gives one."""
        if not np.isnan(goal[self.successors.is_body]).all():
            return np.where(self.successors.is_body, goal, np.nan)
        # A demonstration can end anywhere, so it is worth pressing on to the goal itself.
        return np.where((self.owners >= 0) & bool(self.successors.demonstrations), goal, np.nan)


def applied(states: Floats, changes: Floats) -> Floats:
    return np.where(np.isnan(changes), states, changes)


def all_applied(state: Floats, changes: Floats) -> Floats:
    """Return the state, and what each change in turn makes of it."""
    states = [state]
    for change in changes:
        states.append(applied(states[-1], change))
    return np.array(states)
