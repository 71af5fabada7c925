"""Going where the graph knows least, and roaming on from there.

A node is uncertain if the data has seldom made its moves. That is so of a guessed edge, of the
shores of a gap between components, and of the edge of the known world.
"""

from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np

from gas_gym.acting.goals import Goals
from gas_gym.acting.planner import Planner
from gas_gym.acting.steering import Steering
from gas_gym.acting.subgoals import directions_to
from gas_gym.model import Model
from gas_gym.training.practice.envs import Observed, Step
from gas_gym.training.practice.episodes import Lesson
from gas_gym.utils.types import Floats

# In horizons: how long a roam lasts on average, and how far away a goal is half as attractive.
_ROAM, _NEAR = 12, 8
# A drive may take this many times its plan's steps.
_PATIENCE = 2
# On a drive, of half the actions' range. The critics learn only from actions that vary.
_NOISE = 0.15
# How much of its last action a wandering agent keeps.
_HABIT = 0.93
_DRIVING, _WANDERING, _PRESSING_ON = -1, 0, 1


@dataclass
class _Segment:
    goal: Floats
    style: int = _DRIVING
    left: float = 0.0
    """Steps. A drive that has yet to be planned has infinity."""
    origin: Floats | None = None
    heading: Floats | None = None


class Exploration(Lesson):
    def __init__(self, model: Model, planner: Planner, size: int, seed: int) -> None:
        # The actions that it is given have been corrected already.
        self.router, self.model = planner._router, replace(model, correction=None)
        self.graph, self.horizon = planner._graph, planner._router.horizon
        self.random, count = np.random.default_rng(seed), len(self.graph.nodes)
        self.moves = np.bincount(self.graph.edges[:, 0], self.graph.support, count) + 1.0
        self.segments = [_Segment(self.graph.states[0]) for _ in range(size)]
        self.habits = np.zeros((size, model.actions.size), np.float32)
        self.space = deepcopy(model.actions.space)
        self.space.seed(seed)
        self.choices = [self.space.sample() for _ in range(size)]
        # How far each style of roaming has got for each step. A legged body cannot wander.
        self.distances, self.spent = np.ones(2), np.ones(2)

    def begin(self, env: int, seen: Observed) -> None:
        self.segments[env] = _Segment(self.segments[env].goal, _WANDERING)

    def goals(self, states: Floats) -> Goals:
        for env, (segment, state) in enumerate(zip(self.segments, states, strict=True)):
            if segment.left <= 0:
                self.segments[env] = self._next(segment, state)
        return Goals(np.array([segment.goal for segment in self.segments]), False)

    def _next(self, done: _Segment, state: Floats) -> _Segment:
        router, point = self.router, self.router.tdr.embed(state[None])[0]
        if done.origin is not None:
            move = (state - done.origin) * router.coverage.scale
            self.distances[done.style] += np.linalg.norm(move)
        gaps = np.linalg.norm(self.graph.nodes - point, axis=1)
        may_roam = done.style == _DRIVING or not router.near_data(state[None])[0]
        if may_roam and not self._is_near_an_edit(point):
            merits = np.square(np.square(self.distances / self.spent))
            style = self.random.choice(2, p=merits / merits.sum())
            length = 1 + self.random.exponential(_ROAM * self.horizon)
            self.spent[style] += length
            # Away from the nodes nearby is where the world is unknown.
            heading = point - self.graph.nodes[self.random.choice(gaps.argsort()[:16])]
            return _Segment(done.goal, style, length, state, heading)
        allowed = ~router.edge_costs.to_leave
        allowed[self.graph.teleports] = False
        uncertainty = (allowed + 1e-9) / self.moves / (1 + np.square(gaps / _NEAR / self.horizon))
        node = self.random.choice(len(uncertainty), p=uncertainty / uncertainty.sum())
        around = np.linalg.norm(self.graph.nodes - self.graph.nodes[node], axis=1) < self.horizon
        self.moves[around] += np.median(self.moves)
        return _Segment(self.graph.states[node], _DRIVING, np.inf)

    def directions(self, steering: Steering) -> Floats:
        directions, points = steering.directions.copy(), steering.memory.points
        for env, segment in enumerate(self.segments):
            if segment.left == np.inf:
                segment.left = _PATIENCE * (steering.steps(env) + self.horizon)
                segment.heading = self.router.tdr.embed(segment.goal[None])[0]
            assert segment.heading is not None
            if segment.style == _DRIVING:
                segment.left *= np.linalg.norm(segment.heading - points[env]) > self.horizon / 2
            elif self._is_near_an_edit(points[env]):
                segment.style, segment.left, segment.origin = _DRIVING, 0, None
            elif segment.style == _PRESSING_ON:
                move = segment.heading * self.horizon / (np.linalg.norm(segment.heading) + 1e-9)
                moves, arrival = np.float32(move[None]), self.router.config.arrival or 0.0
                directions[env] = directions_to(moves, 0 * moves, arrival)[0]
        return directions

    def _is_near_an_edit(self, point: Floats) -> bool:
        if not self.router.edge_costs.zones:
            return False
        node = self.graph.lookup.nearest(point[None])[0][0]
        return self.router.avoidance[node] <= 1.5 * self.horizon

    def actions(self, actions: np.ndarray, states: Floats) -> np.ndarray:
        wandering = np.array([segment.style == _WANDERING for segment in self.segments])
        if self.model.actions.is_continuous:
            jolts = self.random.standard_normal(self.habits.shape, np.float32)
            self.habits = (_HABIT * self.habits + 0.35 * jolts).clip(-1, 1)
            noisy = self.model.normalise(actions.reshape(len(actions), -1), states) + _NOISE * jolts
            return self.model.restore(np.where(wandering[:, None], self.habits, noisy), states)
        for env in np.flatnonzero(wandering):
            if self.random.random() > 1 - 1 / self.horizon:
                self.choices[env] = self.space.sample()
            actions[env] = self.choices[env]
        return actions

    def note(self, env: int, step: Step) -> None:
        self.segments[env].left -= 1

    def is_driving(self, env: int) -> bool:
        return self.segments[env].style == _DRIVING
