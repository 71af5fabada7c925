"""Worlds whose goal is a pose with a tolerance: a yard, a truck, a car park and an arm."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from benchmarks.generality.machines import Arm, wrapped
from benchmarks.generality.world import World


def _along(headings: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(headings), np.sin(headings)], axis=1)


class Yard(World):
    """A car that drives both ways and turns within 1.5 m. The fence of its 12 m yard stops it."""

    radius, turn = 0.3, 0.2
    tolerance: Any = radius, radius, turn

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        return tuple(self.np_random.uniform([1.5, 1.5, -np.pi], [10.5, 10.5, np.pi], (2, 3)))

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        speed, steer = actions.clip(-1, 1).T
        turn = 0.3 * speed * steer / 1.5
        points = states[:, :2] + 0.3 * speed[:, None] * _along(states[:, 2] + turn / 2)
        ends = np.column_stack([points, wrapped(states[:, 2] + turn)])
        return np.where((np.abs(points - 6) > 6).any(axis=1, keepdims=True), states, ends)

    def achieved(self, states: np.ndarray) -> np.ndarray:
        return states[:, :3]

    def met(self, states: np.ndarray) -> np.ndarray:
        near = np.linalg.norm(states[:, :2] - self.goal[:2], axis=1) < self.radius
        return near & (np.abs(wrapped(states[:, 2] - self.goal[2])) < self.turn)


class Truck(Yard):
    """A tractor backs a 3 m trailer up to a dock. A jackknife or the fence ends the episode.

    The state is where the trailer's rear is, its heading, and the angle at the hitch.
    """

    radius, turn, limit = 0.5, 0.2, 300
    tolerance = radius, radius, turn

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        start = self.np_random.uniform([7, 7, -np.pi, -0.3], [17, 17, np.pi, 0.3])
        return start, np.array([self.np_random.uniform(7, 17), 2.5, np.pi / 2])

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        speed, steer = actions.clip(-1, 1).T
        distance, hitch = 0.5 * speed, states[:, 3]
        swing = distance * np.sin(hitch) / 3
        move = (distance * np.cos(hitch))[:, None] * _along(states[:, 2] + swing / 2)
        hitch = hitch + distance * steer / 2 - swing
        return np.column_stack([states[:, :2] + move, wrapped(states[:, 2] + swing), hitch])

    def crashed(self, states: np.ndarray) -> np.ndarray:
        ends = np.hstack([states[:, :2], states[:, :2] + 3 * _along(states[:, 2])])
        return (np.abs(ends - 12) > 12).any(axis=1) | (np.abs(states[:, 3]) > 1.3)

    def drive(self, _: Any = None) -> Any:
        """Aimless, but for straightening a hitch that is about to fold."""
        action, hitch = super().drive(), self.state[0, 3]
        if abs(hitch) > 0.9:
            action[1] = -np.sign(hitch * action[0])
        return action


class ServoArm(Arm):
    """The arm among three posts. An action is an angle for each joint to turn to."""

    action_space = spaces.Box(-np.pi, np.pi, (2,), np.float32)
    posts, tolerance = np.array([1.7, -0.9 + 1.45j, -0.8 - 1.5j]), Arm.radius

    def _touches(self, states: np.ndarray, margin: float = 0.0) -> np.ndarray:
        gaps = np.abs(self._points(states)[..., None] - self.posts)
        return (gaps < 0.25 + margin).any(axis=(1, 2))

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return super().advance(states, 5 * wrapped(actions - states))

    def drive(self, _: Any = None) -> Any:
        return np.float32(wrapped(self.state[0] + 0.25 * super().drive()))


def parking() -> gymnasium.Env:
    """highway-env's, as it is."""
    return gymnasium.make("highway_env:parking-v0")


class SmoothDriver:
    """Random pedals and steering that keep most of their last value."""

    def __init__(self, seed: int) -> None:
        self.random, self.habit = np.random.default_rng(seed), np.zeros(2)

    def __call__(self, _: Any) -> np.ndarray:
        self.habit = np.clip(0.8 * self.habit + self.random.normal(0, 0.35, 2), -1, 1)
        return np.float32(self.habit)
