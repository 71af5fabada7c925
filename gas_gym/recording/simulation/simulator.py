"""Seeded runs of episodes, the unit of work that is shared out and resumed."""

import warnings
from typing import NamedTuple, Protocol

import numpy as np

from gas_gym.recording.simulation.recipes import ANT, KITCHEN_ARM, POINT, Recipe


class Chunk(NamedTuple):
    """Consecutive episodes of one file."""

    seed: int
    split: int  # 0 for training, 1 for validation
    start: int
    stop: int

    def shape(self, recipe: Recipe) -> tuple[int, int]:
        return self.stop - self.start, recipe.rows


class Driver(Protocol):
    def play(self, rng: np.random.Generator, out: np.ndarray) -> None: ...


class Simulator:
    """Plays any number of chunks in one env."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        with warnings.catch_warnings():
            # No window is opened, and the action space goes unused.
            warnings.filterwarnings("ignore", module="glfw")
            warnings.filterwarnings("ignore", message=".*precision lowered")
            self._driver = _make_driver(recipe)

    def play(self, chunk: Chunk) -> np.ndarray:
        """Return the chunk's episodes. Reseeds NumPy's global generator, which OGBench draws on."""
        episodes = np.empty(chunk.shape(self._recipe), self._recipe.row)
        for index, episode in enumerate(episodes, chunk.start):
            seeds = np.random.SeedSequence(chunk.seed, spawn_key=(chunk.split, index))
            rng = np.random.default_rng(seeds)
            np.random.seed(rng.integers(2**32, size=4))  # noqa: NPY002
            self._driver.play(rng, episode)
        return episodes


def _make_driver(recipe: Recipe) -> Driver:
    # Imported here because they load MuJoCo.
    if recipe.body in (POINT, ANT):
        from gas_gym.recording.simulation.mazes import AntDriver, PointDriver

        return PointDriver(recipe) if recipe.body == POINT else AntDriver(recipe)
    if recipe.body == KITCHEN_ARM:
        from gas_gym.recording.simulation.kitchen import KitchenDriver

        return KitchenDriver(recipe)
    from gas_gym.recording.simulation.arms import ArmDriver

    return ArmDriver(recipe)
