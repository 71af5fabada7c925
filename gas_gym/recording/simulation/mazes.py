"""The navigate, stitch and explore episodes of pointmaze and antmaze."""

import math
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import gymnasium
import mujoco
import numpy as np
import ogbench.locomaze  # noqa: F401  (registers the mazes)

from gas_gym.recording.simulation.recipes import Recipe
from gas_gym.recording.simulation.walker import Walker

Cell = tuple[int, int]

STITCH_CELLS = 4
EXPLORE_TURN_STEPS = 10


class MazeDriver:
    """Chooses goals and headings. A subclass turns a heading into motion."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        env: Any = gymnasium.make(f"{recipe.env}-v0", terminate_at_goal=False)
        self._env = env.unwrapped
        with suppress(OSError):
            Path(self._env.fullpath).unlink()  # the temporary XML that OGBench leaves behind
        if recipe.visual:
            from gas_gym.envs.rendering import quicken

            quicken(self._env)
            self._env.get_ob = partial(self._env.get_ob, "states")  # the walker needs them
        self._cells = [(i, j) for i, j in np.argwhere(self._env.maze_map == 0).tolist()]
        self._junctions = [cell for cell in self._cells if not self._is_corridor(*cell)]
        self._oracle = cache(self._ask_oracle)
        # A live view. The observation will not do: it shows a teleport one step late.
        self._position = self._env.data.qpos[:2]

    def play(self, rng: np.random.Generator, out: np.ndarray) -> None:
        """Fill the rows of `out` with one episode."""
        env, kind = self._env, self._recipe.kind
        observations, actions = out["observations"], out["actions"]
        start = _pick(rng, self._cells)
        goal = _pick(rng, self._stitch_goals(start) if kind == "stitch" else self._junctions)
        task = {"task_info": {"init_ij": start, "goal_ij": goal}}
        observation, _ = env.reset(seed=int(rng.integers(2**32)), options=task)
        noises = rng.normal(0, self._recipe.noise, actions.shape)
        for row, noise in enumerate(noises):
            if kind != "explore":
                cell = env.xy_to_ij(self._position.tolist())
                heading = self._oracle(cell, goal)[0] - self._position
            elif row % EXPLORE_TURN_STEPS == 0:
                heading = rng.normal(size=2)
            unit_heading = heading / (math.hypot(*heading.tolist()) + 1e-6)
            observations[row] = env.render() if self._recipe.visual else observation
            actions[row] = (self._act(observation, unit_heading) + noise).clip(-1, 1)
            observation, arrived = self._step(actions[row])
            if arrived and kind == "navigate":
                goal = _pick(rng, self._junctions)
                env.set_goal(goal_xy=env.add_noise(env.ij_to_xy(goal)))

    def _act(self, observation: np.ndarray, heading: np.ndarray) -> np.ndarray:
        """Return the action that follows a unit heading. The point's is that heading."""
        return heading

    def _step(self, action: np.ndarray) -> tuple[np.ndarray, bool]:
        """Return the next observation, and whether it meets the goal."""
        observation, _, _, _, info = self._env.step(action)
        return observation, bool(info["success"])

    def _ask_oracle(self, start: Cell, goal: Cell) -> tuple[np.ndarray, np.ndarray]:
        """Return the centre of the next cell on the way, and every cell's distance to `goal`."""
        return self._env.get_oracle_subgoal(self._env.ij_to_xy(start), self._env.ij_to_xy(goal))

    def _stitch_goals(self, start: Cell) -> list[Cell]:
        cells_away = self._oracle(start, start)[1]
        return [cell for cell in self._cells if cells_away[cell] == STITCH_CELLS] or [start]

    def _is_corridor(self, i: int, j: int) -> bool:
        walls = self._env.maze_map
        return bool(walls[i - 1, j] == walls[i + 1, j] != walls[i, j - 1] == walls[i, j + 1])


class AntDriver(MazeDriver):
    """Drives the ant with the packaged walker."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._walker = Walker()
        # With so few walls, testing them all finds the same contacts sooner than searching does.
        self._env.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_MIDPHASE.value

    def _act(self, observation: np.ndarray, heading: np.ndarray) -> np.ndarray:
        return self._walker(observation, heading)


class PointDriver(MazeDriver):
    """Drives the point, and calls MuJoCo only where something could touch it."""

    STEP_LENGTH = 0.2
    GOAL_RADIUS = 1.0
    CLEARANCE = 0.701  # a little more than the point's radius

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        teleports = self._env._teleport_info
        entrances = teleports["teleport_in_ijs"] if teleports else ()
        self._plain_cells = set(self._cells) - set(entrances)
        self._warm_start = self._env.data.qacc_warmstart

    def _step(self, action: np.ndarray) -> tuple[np.ndarray, bool]:
        # The env moves the point, stops it and simulates. With no contact, simulating does nothing.
        moved = self._position + self.STEP_LENGTH * action
        x, y = moved.tolist()
        top, left = self._env.xy_to_ij((x - self.CLEARANCE, y - self.CLEARANCE))
        bottom, right = self._env.xy_to_ij((x + self.CLEARANCE, y + self.CLEARANCE))
        if not {(top, left), (top, right), (bottom, left), (bottom, right)} <= self._plain_cells:
            return super()._step(action)
        self._position[:] = moved
        self._warm_start.fill(0)
        return moved, math.dist((x, y), self._env.cur_goal_xy) <= self.GOAL_RADIUS


def _pick(rng: np.random.Generator, cells: list[Cell]) -> Cell:
    return cells[rng.integers(len(cells))]
