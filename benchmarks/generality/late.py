"""Robots whose observation is not their whole state: speed is hidden, or the motors are late."""

from collections import deque
from typing import Any

import numpy as np

from benchmarks.generality import machines, mazes
from benchmarks.generality.world import World
from benchmarks.worlds import Step


class Late(World):
    """An action takes effect `delay` steps after it is sent."""

    delay = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.sent = deque(np.zeros((self.delay, *self.action_space.shape), np.float32))
        return super().reset(seed=seed)

    def step(self, action: Any) -> Step:
        self.sent.append(np.array(action))
        return super().step(self.sent.popleft())


class Hovercraft(Late, mazes.Puck):
    """The puck, seen by its position alone."""

    limit = 300

    def sensed(self) -> np.ndarray:
        return self.state[0, :2]


class HovercraftSixLate(Hovercraft):
    delay = 6


class RoverFourLate(Late, mazes.Rover):
    delay = 4


class CrowdedTwoLate(Late, mazes.Crowded):
    delay = 2


class PendulumAngle(machines.Pendulum):
    """The pendulum with no sensor of its speed."""

    def achieved(self, states: np.ndarray) -> np.ndarray:
        return super().achieved(states)[:, :2]

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        start, goal = super().draw()
        return start, goal[:2]
