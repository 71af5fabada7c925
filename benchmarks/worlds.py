"""Small worlds for the benchmarks and the tests."""

from collections import deque
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict[str, Any]]

GRID = """
###############
#.....#.......#
#.###.#.#####.#
#.#...#.#...#.#
#.#.###.#.#.#.#
#.#.....#.#...#
#.#######.###.#
#.....#...#...#
#####.#.###.###
#...#...#.#...#
#.#.#####.###.#
#.#.......#...#
#.#######.#.#.#
#.......#...#.#
###############
"""


def _free_cells(layout: str) -> np.ndarray:
    return np.array([[mark != "#" for mark in row] for row in layout.split()])


class GridMaze(gymnasium.Env):
    """A maze of cells with four Discrete moves, between a random start and a random goal."""

    MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])

    def __init__(self, layout: str = GRID) -> None:
        self.free = _free_cells(layout)
        cell = spaces.Box(0, max(self.free.shape), (2,), np.int64)
        self.observation_space = spaces.Dict({"observation": cell, "desired_goal": cell})
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cell, self.goal = self.np_random.choice(np.argwhere(self.free), 2, replace=False)
        return self._observe(), {}

    def step(self, action: int) -> Step:
        if self.free[tuple(self.cell + self.MOVES[action])]:
            self.cell = self.cell + self.MOVES[action]
        arrived = bool((self.cell == self.goal).all())
        return self._observe(), float(arrived), arrived, False, {"is_success": arrived}

    def _observe(self) -> dict[str, np.ndarray]:
        return {"observation": self.cell.copy(), "desired_goal": self.goal.copy()}

    def fewest_steps(self) -> int:
        """Return the length of the shortest route to the goal, for scoring."""
        steps, queue = {tuple(self.cell): 0}, deque([tuple(self.cell)])
        while queue:
            cell = queue.popleft()
            for near in map(tuple, cell + self.MOVES):
                if self.free[near] and near not in steps:
                    steps[near] = steps[cell] + 1
                    queue.append(near)
        return steps[tuple(self.goal)]
