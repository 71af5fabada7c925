"""A car, a pendulum, an arm and a taxi."""

import itertools
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from benchmarks.generality.world import World


def wrapped(angles: np.ndarray) -> np.ndarray:
    return (angles + np.pi) % (2 * np.pi) - np.pi


class Car(World):
    """It cannot stop or reverse, turns within 1.5 m, and is finished by touching anything."""

    radius, memory, grain = 1.0, 0.85, np.array([0.4, 0.4, 0.25])
    moves = np.float32([(1, -1), (1, 0), (1, 1)])
    # The blocks' centres and half sizes, in a yard of 20 m.
    centres = np.array([(6, 13.5), (13.5, 11), (6, 5.5)])
    halves = np.array([(2, 2), (1.5, 4.5), (2, 1.5)])
    # The driver looks ahead along each pair of steers: one for two steps, then the other.
    _STEERS = np.array(list(itertools.product(np.linspace(-1, 1, 5), repeat=2)))

    def room(self, points: np.ndarray) -> np.ndarray:
        outside = (np.abs(points[..., None, :] - self.centres) - self.halves).clip(min=0)
        to_fence = (10 - np.abs(points - 10)).min(axis=-1)
        return np.minimum(np.linalg.norm(outside, axis=-1).min(axis=-1), to_fence)

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        points = self.np_random.uniform(0, 20, (300, 2))
        start, goal = points[self.room(points) > 1.9][:2]
        return np.append(start, self.np_random.uniform(-np.pi, np.pi)), goal

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        throttle, steer = actions.clip(-1, 1).T
        distance = 0.35 + 0.15 * throttle
        turn = distance * steer / 1.5
        chord = states[:, 2] + turn / 2
        move = distance[:, None] * np.stack([np.cos(chord), np.sin(chord)], axis=1)
        return np.column_stack([states[:, :2] + move, wrapped(states[:, 2] + turn)])

    def crashed(self, states: np.ndarray) -> np.ndarray:
        return self.room(states[:, :2]) <= 0

    def drive(self, _: Any = None) -> Any:
        throttle, wish = super().drive()
        turns = self._STEERS.repeat([2, 8], axis=1) / 3
        chords = self.state[0, 2] + turns.cumsum(axis=1) - turns / 2
        ahead = np.stack([np.cos(chords), np.sin(chords)], axis=-1).cumsum(axis=1) / 2
        danger = (0.3 - self.room(self.state[0, :2] + ahead)).clip(min=0).sum(axis=1)
        safe = self._STEERS[np.argmin(100 * danger + np.abs(self._STEERS[:, 0] - wish)), 0]
        return np.float32([throttle, wish if abs(safe - wish) <= 0.25 else safe])


class Pendulum(World):
    """Pendulum-v1's physics, from random torques. It must be upright and still at step 200."""

    action_space, ends_at_goal = spaces.Box(-2, 2, (1,), np.float32), False

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        return self.np_random.uniform([-np.pi, -1], [np.pi, 1]), np.array([1.0, 0, 0])

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        push = 15 * np.sin(states[:, 0]) + 3 * actions[:, 0].clip(-2, 2)
        speed = (states[:, 1] + push / 20).clip(-8, 8)
        return np.column_stack([wrapped(states[:, 0] + speed / 20), speed])

    def achieved(self, states: np.ndarray) -> np.ndarray:
        return np.column_stack([np.cos(states[:, 0]), np.sin(states[:, 0]), states[:, 1]])

    def sensed(self) -> np.ndarray:
        return self.achieved(self.state)[0]

    def met(self, states: np.ndarray) -> np.ndarray:
        return (np.abs(states) < (0.3, 1)).all(axis=1)

    def drive(self, _: Any = None) -> Any:
        return np.float32(self.np_random.uniform(-2, 2, 1))

    def reference(self) -> Any:
        """Pump energy in or out, then catch it near the top."""
        angle, speed = self.state[0]
        lacking = 15 * (1 - np.cos(angle)) - speed**2 / 2
        torque = -10 * angle - 2 * speed if abs(angle) < 0.45 else np.copysign(1, speed) * lacking
        return np.float32([torque]).clip(-2, 2)


class Arm(World):
    """Two links of 1 m with endless joints, beside a post. The goal is a place for the hand."""

    radius, grain = 0.15, 0.05

    def _points(self, states: np.ndarray) -> np.ndarray:
        """Return points along the second link, as complex numbers. The last is the hand."""
        elbow, forearm = np.exp(1j * states.cumsum(axis=1)).T
        return elbow[:, None] + forearm[:, None] * np.linspace(0, 1, 6)

    def _touches(self, states: np.ndarray, margin: float = 0.0) -> np.ndarray:
        return (np.abs(self._points(states) - 1.6) < 0.4 + margin).any(axis=1)

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        poses = self.np_random.uniform(-np.pi, np.pi, (50, 2))
        poses = poses[~self._touches(poses, 0.1)]
        return poses[0], self.achieved(poses)[1]

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        ends = wrapped(states + 0.1 * actions.clip(-1, 1))
        return np.where(self._touches(ends)[:, None], states, ends)

    def achieved(self, states: np.ndarray) -> np.ndarray:
        hand = self._points(states)[:, -1]
        return np.column_stack([hand.real, hand.imag])


class Taxi(World):
    """Gymnasium's Taxi, seen as its one Discrete number. The goal is the passenger delivered."""

    action_space, moves, grain, radius = spaces.Discrete(6), np.arange(6), 1, 0.5

    def __init__(self) -> None:
        name = max(each for each in gymnasium.registry if each.startswith("Taxi-"))
        self.rules: Any = gymnasium.make(name).unwrapped
        self.table = np.array([[self.rules.P[s][a][0][1] for a in range(6)] for s in range(500)])
        super().__init__()
        self.observation_space = spaces.Dict(dict.fromkeys(self.observe(), spaces.Discrete(500)))

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        start = self.np_random.choice(500, 1, p=self.rules.initial_state_distrib)
        stand = start[0] % 4
        return start, np.array([self.rules.encode(*self.rules.locs[stand], stand, stand)])

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self.table[states[:, 0], actions][:, None]

    def observe(self) -> dict[str, Any]:
        return {key: np.int64(value[0]) for key, value in super().observe().items()}
