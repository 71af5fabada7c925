"""One step's decision for a batch of envs. The wrappers and `predict` both come through here."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gas_gym.errors import GASValueError
from gas_gym.networks.inference import Embedded
from gas_gym.planning import tours
from gas_gym.planning.goals import Goals, GoalSet
from gas_gym.planning.router import Router, Target
from gas_gym.planning.routes import Subgoal
from gas_gym.planning.state import PlannerState
from gas_gym.planning.subgoals import directions_to
from gas_gym.utils.types import Floats, Indices


@dataclass
class Steering:
    """Acting needs only the directions. The rest is worked out for those who ask."""

    directions: Floats
    memory: PlannerState
    embedded: Embedded
    targets: list[Target]
    tour: GoalSet | None
    _router: Router
    _points: Floats
    _vertices: Indices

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
        """Return why an env's goal cannot be reached, or None."""
        problem = self.targets[env].problem(int(self._vertices[env, 1]))
        if problem is None and not (possible := self._later_legs(env).possible).all():
            goal = tours.goals_left(self.memory, env)[1 + possible.argmin()]
            return f"the tour has no way on to its goal {goal}"
        return problem

    def nodes_ahead(self, env: int) -> list[int]:
        """Return the nodes that an env will follow, even to a goal that it may not reach."""
        nodes = self.targets[env].routes.path(int(self._vertices[env, 1]))[:-1]
        if self.tour:
            left = self.tour.rows[tours.goals_left(self.memory, env)]
            legs = [each.routes for each in self._router.targets(Goals(left, self.tour.partial))]
            for done, routes in itertools.pairwise(legs):
                nodes += routes.path(routes.subgoal(done.targets[0], 0, False).entry)[:-1]
        return nodes

    def _later_legs(self, env: int) -> tours.Legs:
        if self.tour is None:
            return _NO_LEGS
        left = tours.goals_left(self.memory, env)
        legs = tours.between_goals(self.tour, self._router)
        return tours.Legs(legs.steps[left[:-1], left[1:]], legs.possible[left[:-1], left[1:]])


_NO_LEGS = tours.Legs(np.zeros(0), np.ones(0, bool))


def steer(
    router: Router, states: Floats, goals: Goals, before: PlannerState | None, starts: Any
) -> Steering:
    """Choose each env's direction."""
    graph, config, horizon = router.graph, router.config, router.horizon
    embedded = router.tdr.run(states)
    if not embedded.finite:
        raise GASValueError("The observation is too large to embed. Check its units.")
    if not len(states):
        raise GASValueError("The batch of observations is empty. Give at least one.")
    points, tour = embedded.points, goals.several if goals.is_tour else None
    memory = PlannerState.carried_to(points, goals.rows, before, starts, horizon)
    if tour:
        memory, targets = tours.follow(tour, memory, router)
    else:
        targets = router.targets(goals, memory)
    table = np.frombuffer(b"".join([target.routes.row for target in targets]), np.int64)
    aims, vertices, lengths = targets[0].routes.choose(
        points, table, memory.handed_over, config.hand_over
    )
    if router.kind.recovers:
        memory = memory.recover(aims, vertices, lengths, graph, router.avoidance, horizon)
    directions = directions_to(aims, points, config.arrival or 0.0)
    return Steering(directions, memory, embedded, targets, tour, router, aims, vertices)
