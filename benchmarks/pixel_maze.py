"""OGBench's large point maze, seen only from above as 64 x 64 frames."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from benchmarks.worlds import Step

SIDE = 64
_FLOOR, _WALL, _POINT = np.array([[235, 235, 225], [60, 60, 80], [220, 40, 40]], np.float32)
_RADIUS = 1.6  # pixels


class PixelMaze(gymnasium.Wrapper):
    """Replaces the observation and the goal by pictures of them."""

    def __init__(self) -> None:
        maze = gymnasium.make("ogbench:pointmaze-large-v0").unwrapped
        super().__init__(maze)
        self.observation_space = spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        cells = max(maze.maze_map.shape)
        self.corner = np.array(maze.ij_to_xy((-0.5, -0.5)))
        self.zoom = SIDE / (maze.ij_to_xy((0, cells - 0.5))[0] - self.corner[0])
        walls = np.ones((cells, cells), bool)
        walls[: len(maze.maze_map)] = maze.maze_map
        cell = ((np.arange(SIDE) + 0.5) * cells / SIDE).astype(int)
        self.backdrop = np.where(walls[np.ix_(cell, cell)][..., None], _WALL, _FLOOR)

    def draw(self, position: np.ndarray) -> np.ndarray:
        across, down = np.arange(SIDE) + 0.5 - ((position - self.corner) * self.zoom)[:, None]
        cover = (_RADIUS + 0.5 - np.hypot(across, down[:, None])).clip(0, 1)
        frame, seen = self.backdrop.astype(np.uint8), cover > 0
        frame[seen] = frame[seen] + cover[seen, None] * (_POINT - frame[seen])
        return frame

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self.draw(observation), info | {"goal": self.draw(info["goal"])}

    def step(self, action: np.ndarray) -> Step:
        observation, *outcome = self.env.step(action)
        return self.draw(observation), *outcome


gymnasium.register("PixelMaze-v0", "benchmarks.pixel_maze:PixelMaze", max_episode_steps=1000)
