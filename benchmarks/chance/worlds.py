"""Worlds where the shortest way is not the best."""

from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.generality.mazes import Maze, cells_of
from benchmarks.generality.world import World
from benchmarks.worlds import Step


class Cliff(World):
    """A slippery grid, 9 by 5. The way along the cliff's edge falls one time in three.

    With `roams`, as for recording, an episode starts anywhere and has no goal to end it.
    """

    action_space, limit, radius = spaces.Discrete(4), 100, 0.5
    ways, size, slip = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)]), np.array([9, 5]), 0.056

    def __init__(self, roams: bool = False) -> None:
        self.roams, self.ends_at_goal = roams, not roams
        super().__init__()

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        start = self.np_random.integers([0, 1], self.size) if self.roams else (0, 0)
        return np.array(start, float), np.array([8.0, 0])

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        turn = self.np_random.choice([0, 1, 3], p=[1 - 2 * self.slip, self.slip, self.slip])
        return (states + self.ways[(actions + turn) % 4]).clip(0, self.size - 1)

    def crashed(self, states: np.ndarray) -> np.ndarray:
        return (states[:, 1] < 0.5) & (np.abs(states[:, 0] - 4) < 3.5)

    def best_chance(self) -> float:
        """Return the optimal policy's success rate from the start, within the time limit."""
        cells = np.argwhere(np.ones(self.size))
        after = (cells[:, None] + self.ways).clip(0, self.size - 1) @ [self.size[1], 1]
        chances = np.zeros(len(cells))
        for _ in range(self.limit):
            chances = np.where(self.crashed(cells), 0, np.where(self.met(cells), 1, chances))
            each = chances[after]
            sideways = np.roll(each, 1, axis=1) + np.roll(each, -1, axis=1)
            chances = ((1 - 2 * self.slip) * each + self.slip * sideways).max(axis=1)
        return float(chances[0])


class WindyCliff(Cliff):
    """The same ground for a point that moves up to 0.3 a step, and that gusts push about."""

    action_space, limit, gust = spaces.Box(-1, 1, (2,), np.float32), 150, 0.13

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        moves = 0.3 * actions.clip(-1, 1) + self.np_random.normal(0, self.gust, 2)
        return (states + moves).clip(0, self.size - 1)


class TwoRoutes(Maze):
    """A ring. Its short side is mud, which makes that way three times as costly as the long one."""

    cells = cells_of("""
        #######
        #.....#
        #.###.#
        #.###.#
        #.....#
        #######
    """)
    mud = 11.5

    def __init__(self, roams: bool = False) -> None:
        self.roams, self.ends_at_goal = roams, not roams
        super().__init__()

    def spots(self) -> np.ndarray:
        ends = np.array([(1.5, 1.5), (1.5, 5.5)]) + self.np_random.uniform(-0.2, 0.2, (2, 2))
        return super().spots() if self.roams else ends

    @classmethod
    def cost(cls, observations: np.ndarray, _: Any = None) -> np.ndarray:
        row, column = np.moveaxis(observations, -1, 0)
        return np.where((row < 2) & (np.abs(column - 3.5) < 1), cls.mud, 1.0)

    def step(self, action: Any) -> Step:
        cost = float(self.cost(self.state[0]))
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated, truncated, info | {"cost": cost}
