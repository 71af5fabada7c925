"""The benchmarks' data. Each dataset is recorded here on first use, then kept."""

import os
from collections.abc import Callable
from pathlib import Path

from gas_gym import Dataset, load_dataset, record
from gas_gym.recording.simulation.recipes import RECIPES

WORK = Path(os.environ.get("GAS_BENCHMARK_DIR", Path(__file__).with_name("work")))

# Fewer than the recipes have, to save time.
_EPISODES = {
    "antmaze-medium-explore": 2000,
    "antmaze-large-explore": 2000,
    "cube-double-play": 200,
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
