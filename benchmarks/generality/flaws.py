"""The plain maze as real logs have it, and runs that are broken on purpose."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.generality.mazes import Maze
from gas_gym import Dataset

Flaw = Callable[[Dataset, np.random.Generator], Dataset]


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
