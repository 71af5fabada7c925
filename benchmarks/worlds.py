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


# An arrow's cell cannot be left against the arrow.
DOORS = """
###########
#...#.....#
#...>.....#
#...#.....#
#^#####vvv#
#...#.....#
#...<.....#
#...#.....#
###########
"""


class OneWayRooms(gymnasium.Env):
    """Four rooms in a ring, joined by one-way doors and a wide drop. A step is 0.2 of a cell.

    Tasks 1 to 4 put the goal in the room just behind the start, so that the near way is closed
    and the route goes all the way round. With no task, the start and the goal are anywhere.
    """

    ARROWS = {">": (0, 1), "v": (1, 0), "<": (0, -1), "^": (-1, 0)}  # noqa: RUF012
    ROOMS = ((2, 2), (2, 7), (6, 7), (6, 2))
    num_tasks = 4

    def __init__(self) -> None:
        self.rows, self.free = DOORS.split(), _free_cells(DOORS)
        point = spaces.Box(0, max(self.free.shape), (2,), np.float64)
        self.observation_space = spaces.Dict({"observation": point, "desired_goal": point})
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if task := (options or {}).get("task_id"):
            centres = np.array([self.ROOMS[task % 4], self.ROOMS[task - 1]]) + 0.5
            self.point, self.goal = centres + self.np_random.uniform(-1.2, 1.2, (2, 2))
        else:
            cells = self.np_random.choice(np.argwhere(self.free), 2, replace=False)
            self.point, self.goal = cells + self.np_random.uniform(0, 1, (2, 2))
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Step:
        for move in np.diag(0.2 * np.clip(action, -1, 1)):
            if self.allows(self.point, self.point + move):
                self.point = self.point + move
        arrived = bool(np.linalg.norm(self.point - self.goal) < 0.3)
        return self._observe(), float(arrived), arrived, False, {"is_success": arrived}

    def allows(self, start: np.ndarray, end: np.ndarray) -> bool:
        (row, column), after = start.astype(int), end.astype(int)
        arrow = self.ARROWS.get(self.rows[row][column], (0, 0))
        return bool(self.free[tuple(after)] and (after - (row, column)) @ arrow >= 0)

    def _observe(self) -> dict[str, np.ndarray]:
        return {"observation": self.point.copy(), "desired_goal": self.goal.copy()}


class Wanderer:
    """A data policy that holds a random heading for a while, with noise on top."""

    def __init__(self, seed: int, size: int = 2, turn_chance: float = 0.1) -> None:
        self.random, self.turn_chance = np.random.default_rng(seed), turn_chance
        self.heading = self.random.uniform(-1, 1, size)

    def __call__(self, observation: Any) -> np.ndarray:
        if self.random.random() < self.turn_chance:
            self.heading = self.random.uniform(-1, 1, len(self.heading))
        noise = self.random.normal(0, 0.3, len(self.heading))
        return np.clip(self.heading + noise, -1, 1).astype(np.float32)


class Distortion:
    """Rescales two inputs by 0.001 and 1,000, and adds four noise inputs and a constant."""

    FACTORS = np.array([0.001, 1000, 0.01, 0.3, 10, 500, 40])

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def __call__(self, states: np.ndarray) -> np.ndarray:
        batch = states.shape[:-1]
        padding = [self.random.normal(size=(*batch, 4)), np.ones((*batch, 1))]
        return np.concatenate([states, *padding], axis=-1) * self.FACTORS


class Distorted(gymnasium.Wrapper):
    """An OGBench point maze whose observations and goals go through a `Distortion`."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.observation_space = spaces.Box(-np.inf, np.inf, (7,), np.float64)
        self.distort = Distortion(0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.distort = Distortion(seed)
        observation, info = self.env.reset(seed=seed, options=options)
        return self.distort(observation), info | {"goal": self.distort(info["goal"])}

    def step(self, action: np.ndarray) -> Step:
        observation, *outcome = self.env.step(action)
        return self.distort(observation), *outcome


def distorted_maze() -> gymnasium.Env:
    return Distorted(gymnasium.make("ogbench:pointmaze-giant-v0").unwrapped)


gymnasium.register("DistortedMaze-v0", "benchmarks.worlds:distorted_maze", max_episode_steps=1000)
gymnasium.register("GridMaze-v0", "benchmarks.worlds:GridMaze", max_episode_steps=150)
gymnasium.register("OneWayRooms-v0", "benchmarks.worlds:OneWayRooms", max_episode_steps=300)
