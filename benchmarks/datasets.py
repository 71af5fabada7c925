"""The benchmarks' data. Each dataset is recorded here on first use, then kept."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium
import numpy as np

from benchmarks.pixel_maze import SIDE, PixelMaze
from benchmarks.worlds import Distortion, Wanderer
from gas_gym import Dataset, collect, load_dataset, make_env, record
from gas_gym.recording.simulation.recipes import RECIPES

WORK = Path(os.environ.get("GAS_BENCHMARK_DIR", Path(__file__).with_name("work")))

# Fewer than the recipes have, to save time.
_EPISODES = {
    "antmaze-medium-explore": 2000,
    "antmaze-large-explore": 2000,
    "cube-single-play": 200,
    "cube-double-play": 200,
    "puzzle-3x3-play": 50,
    "puzzle-4x4-play": 80,
    "puzzle-4x5-play": 100,
    "scene-play": 200,
    "pointmaze-large-stitch": 1000,
    "visual-cube-single-play": 40,
    "visual-puzzle-3x3-play": 20,
    "visual-scene-play": 60,
}
_ANT_FRAMES = 200_000
_EPISODES |= {
    name: -(-_ANT_FRAMES // (recipe.rows - 1))
    for name, recipe in RECIPES.items()
    if name.startswith("visual-ant")
}


def ogbench(name: str) -> Dataset:
    path = WORK / f"{name}-v0.npz"
    if not path.exists():
        record(name, path, episodes=_EPISODES.get(name), validation=False, progress_bar=True)
    return load_dataset(path, split_at_jumps=False if "teleport" in name else None)


def kept(name: str, make: Callable[[], Dataset]) -> Dataset:
    path = WORK / f"{name}.npz"
    if not path.exists():
        make().save(path)
    return load_dataset(path)


def steady_expert(name: str) -> Dataset:
    """60 episodes with almost no noise, so that critics see little of what other actions do."""
    path = WORK / f"{name}-steady.npz"
    if not path.exists():
        with mock.patch.dict(RECIPES, {name: replace(RECIPES[name], noise=0.02)}):
            record(name, path, episodes=60, validation=False, workers=1)
    return load_dataset(path)


def pixel_maze() -> Dataset:
    """The stitch data of the large point maze, as pictures."""

    def draw() -> Dataset:
        data, maze = ogbench("pointmaze-large-stitch"), PixelMaze()
        frames = np.fromiter(map(maze.draw, data.observations), (np.uint8, (SIDE, SIDE, 3)))
        return Dataset(frames, data.actions, data.episode_ends)

    return kept("pixel-maze", draw)


def grid_walks() -> Dataset:
    """Uniformly random walks of at most 50 steps."""
    env = gymnasium.make("GridMaze-v0", max_episode_steps=50)
    return kept("grid-walks", lambda: collect(env, steps=100_000))


def one_way_scraps() -> Dataset:
    """Wandering for at most 40 steps, which is a third of the way round at full speed."""
    env = gymnasium.make("OneWayRooms-v0", max_episode_steps=40)
    return kept("one-way-scraps", lambda: collect(env, Wanderer(0), steps=200_000))


def fetch_reach_random() -> Dataset:
    return kept("fetch-reach-random", lambda: collect(make_env("FetchReach-v4"), steps=50_000))


def point_maze_minari() -> Dataset:
    """100-step episodes of wandering in PointMaze_Large, stored and read back through Minari."""
    os.environ["MINARI_DATASETS_PATH"] = str(WORK / "minari")
    name = "benchmarks/point-maze-large-v0"
    if not (WORK / "minari" / name).exists():
        env = make_env("PointMaze_Large-v3", max_episode_steps=100)
        collect(env, Wanderer(0, turn_chance=0.04), steps=300_000).save_minari(name)
    return load_dataset(name)


def distorted(name: str) -> dict[str, Any]:
    data = ogbench(name)
    terminals = np.isin(np.arange(data.n_rows), data.episode_ends - 1)
    observations = Distortion(0)(np.asarray(data.observations))
    return {"observations": observations, "actions": data.actions, "terminals": terminals}
