"""The plain maze as real logs have it, and runs that are broken on purpose."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.generality.mazes import Maze
from benchmarks.worlds import Step
from gas_gym import Dataset

Flaw = Callable[[Dataset, np.random.Generator], Dataset]


class InUTM(Maze):
    origin, metre = np.array([691_000.0, 5_334_000.0]), np.ones(2)

    def observe(self) -> dict[str, Any]:
        return {key: self.origin + self.metre * value for key, value in super().observe().items()}


class InDegrees(InUTM):
    origin, metre = np.array([48.137, 11.575]), 1 / np.array([111_200, 74_300])


class Timestamped(Maze):
    time = 1.7e9

    def step(self, action: Any) -> Step:
        self.time += self.np_random.uniform(0.09, 0.11)
        return super().step(action)

    def sensed(self) -> np.ndarray:
        return np.append(self.time, self.state[0])


class Blinkered(Maze):
    """Its sensor repeats every 4 m, so that places look alike."""

    def observe(self) -> dict[str, Any]:
        return {key: value % 4 for key, value in super().observe().items()}


def _with(data: Dataset, states: Any = None, actions: Any = None, ends: Any = None) -> Dataset:
    """Return other data, with no action space. Its goals are the first two columns."""
    states = data.observations if states is None else states
    actions = data.actions if actions is None else actions
    ends = data.episode_ends if ends is None else ends
    return Dataset(states, actions, ends, achieved_goals=states[:, :2])


def _row(data: Dataset, random: np.random.Generator) -> int:
    return int(random.choice(data.episode_ends)) - 50


def wild_reading(data: Dataset, random: np.random.Generator) -> Dataset:
    states = data.observations.copy()
    states[_row(data, random), 0] = -9999
    return _with(data, states)


def wild_action(data: Dataset, random: np.random.Generator) -> Dataset:
    actions = data.actions.copy()
    actions[_row(data, random), 1] = 9999
    return _with(data, actions=actions)


def actions_a_row_early(data: Dataset, random: np.random.Generator) -> Dataset:
    """Each row holds the action that led to it."""
    return _with(data, actions=np.roll(data.actions, 1, axis=0))


def shuffled_actions(data: Dataset, random: np.random.Generator) -> Dataset:
    return _with(data, actions=random.permutation(data.actions))


def one_dead_action(data: Dataset, random: np.random.Generator) -> Dataset:
    return _with(data, actions=data.actions * np.float32([1, 0]))


def unflagged_resets(data: Dataset, random: np.random.Generator) -> Dataset:
    return _with(data, ends=data.episode_ends[-1:])


def noisy_sensor(data: Dataset, random: np.random.Generator) -> Dataset:
    return _with(data, data.observations + np.float32(random.normal(0, 0.5, (data.n_rows, 2))))


def first_episodes(count: int) -> Flaw:
    def shorten(data: Dataset, random: np.random.Generator) -> Dataset:
        ends = data.episode_ends[:count]
        rows = slice(ends[-1])
        goals = {} if data.achieved_goals is None else {"achieved_goals": data.achieved_goals[rows]}
        return Dataset(data.observations[rows], data.actions[rows], ends, **goals)

    return shorten
