"""One step's decision for a batch of envs."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gas_gym.acting import tours
from gas_gym.acting.goals import Goals, GoalSet
from gas_gym.acting.memory import PlannerState
from gas_gym.acting.recovery import carried_to
from gas_gym.acting.router import Router, Target
from gas_gym.acting.routes import Routes, Subgoal
from gas_gym.acting.subgoals import directions_to
from gas_gym.networks.callables import Embedded
from gas_gym.utils.types import Floats, Indices


@dataclass
class Steering(ABC):
    """Acting needs only the directions. The rest is worked out for those who ask."""

    directions: Floats
    memory: PlannerState
    embedded: Embedded

    @property
    @abstractmethod
    def near_data(self) -> bool:
        """Whether the data comes near every env's goal."""

    @abstractmethod
    def steps(self, env: int) -> float:
        """Return the steps that an env should need, to the end of a tour."""

    def chance(self, env: int) -> float:
        """Return the probability of arriving, for a goal that is reachable."""
        return 1.0

    @abstractmethod
    def cost(self, env: int) -> float:
        """Return what the data's costs add up to on an env's route."""

    @abstractmethod
    def goal_problem(self, env: int) -> str | None:
        """Return why an env's goal cannot be reached, or None."""

    def reachable(self, env: int) -> bool:
        return self.goal_problem(env) is None

    @abstractmethod
    def waypoints(self, env: int) -> Floats:
        """Return the states that an env will pass, even to a goal that it may not reach."""

    @abstractmethod
    def order(self, env: int) -> list[int]:
        """Of several goals, return those that an env's route visits."""

    @abstractmethod
    def subgoal(self, env: int) -> Floats:
        """Return a whole state for what an env aims at. Vector envs need one form to batch it."""


@dataclass
class GraphSteering(Steering):
    targets: list[Target]
    goals: Goals
    _router: Router
    _points: Floats
    _vertices: Indices

    @property
    def tour(self) -> GoalSet | None:
        return self.goals.several if self.goals.is_tour else None

    @property
    def near_data(self) -> bool:
        return all(target.near_data for target in self.targets)

    def steps(self, env: int) -> float:
        return self.subgoals[env].steps

    def entry(self, env: int) -> int:
        """Return the first vertex of an env's path."""
        return int(self._vertices[env, 1])

    def order(self, env: int) -> list[int]:
        if self.goals.several and not self.tour:
            return [self.targets[env].owner(self.subgoals[env].entry)]
        return tours.goals_left(self.memory, env).tolist()

    def subgoal(self, env: int) -> Floats:
        aim, graph, target = self.subgoals[env], self._router.graph, self.targets[env]
        if aim.subgoal < len(graph.nodes):
            return graph.states[aim.subgoal]
        if self.goals.partial:
            return graph.states[np.linalg.norm(graph.nodes - aim.point, axis=1).argmin()]
        return target.goals[target.owner(aim.subgoal)]

    @cached_property
    def subgoals(self) -> list[Subgoal]:
        """Their `steps` run to the end of a tour."""
        aims = []
        for env, (subgoal, entry) in enumerate(self._vertices.tolist()):
            steps = self.targets[env].routes.steps(self.memory.points[env], entry)
            steps += float(self._later_legs(env).steps.sum())
            handed_over = bool(self.memory.handed_over[env])
            aims.append(Subgoal(self._points[env], subgoal, entry, steps, handed_over))
        return aims

    def goal_problem(self, env: int) -> str | None:
        problem = self.targets[env].problem(self.entry(env))
        if problem is None and not (possible := self._later_legs(env).possible).all():
            goal = tours.goals_left(self.memory, env)[1 + possible.argmin()]
            return f"the tour has no way on to its goal {goal}"
        return problem

    def waypoints(self, env: int) -> Floats:
        nodes = [node for routes, _, entry in self._legs(env) for node in routes.path(entry)[:-1]]
        return self._router.graph.states[nodes]

    def chance(self, env: int) -> float:
        return math.prod(routes.chance(entry) for routes, _, entry in self._legs(env))

    def cost(self, env: int) -> float:
        return sum(routes.cost(point, entry) for routes, point, entry in self._legs(env))

    def _legs(self, env: int) -> Iterator[tuple[Routes, Floats, int]]:
        """Yield the routes to each goal in turn, with the point and the vertex that begin them."""
        yield self.targets[env].routes, self.memory.points[env], self.entry(env)
        if self.tour:
            left = self.tour.rows[tours.goals_left(self.memory, env)]
            legs = [each.routes for each in self._router.targets(Goals(left, self.tour.partial))]
            for done, routes in itertools.pairwise(legs):
                yield routes, done.targets[0], routes.subgoal(done.targets[0], 0, False).entry

    def _later_legs(self, env: int) -> tours.Legs:
        if self.tour is None:
            return _NO_LEGS
        left = tours.goals_left(self.memory, env)
        legs = tours.between_goals(self.tour, self._router)
        return tours.Legs(legs.steps[left[:-1], left[1:]], legs.possible[left[:-1], left[1:]])


_NO_LEGS = tours.Legs(np.zeros(0), np.ones(0, bool))


def steer(
    router: Router, states: Floats, goals: Goals, before: PlannerState | None, starts: Any
) -> GraphSteering:
    """Choose each env's direction."""
    graph, config, horizon = router.graph, router.config, router.horizon
    embedded = router.embedded(states)
    points, tour = embedded.points, goals.several if goals.is_tour else None
    # A tracker that changes its mind is no new episode, and its stalls must be remembered.
    jump = math.inf if config.learned_encoder else horizon
    memory = carried_to(points, goals.rows, before, starts, jump)
    if tour:
        memory, targets = tours.follow(tour, memory, router)
    else:
        targets = router.targets(goals, memory)
    table = np.frombuffer(b"".join([target.routes.row for target in targets]), np.int64)
    aims, vertices, lengths = targets[0].routes.choose(
        points, table, memory.handed_over, config.hand_over
    )
    memory = router.kind.react(memory, aims, vertices, lengths, graph, router.avoidance, horizon)
    directions = directions_to(aims, points, config.arrival or 0.0)
    return GraphSteering(directions, memory, embedded, targets, goals, router, aims, vertices)
