"""What each OGBench dataset holds, after `data_gen_scripts/commands.sh` in its repository."""

from dataclasses import dataclass, replace

import numpy as np

FRAME_SHAPE = (64, 64, 3)


@dataclass(frozen=True)
class Body:
    """The sizes of what acts in an env."""

    observation_size: int
    action_size: int
    rows_per_chunk: int  # at most a few seconds of simulation


POINT = Body(2, 2, rows_per_chunk=20_000)
ANT = Body(29, 8, rows_per_chunk=4_000)
SCENE_ARM = Body(40, 5, rows_per_chunk=1_000)
KITCHEN_ARM = Body(30, 9, rows_per_chunk=500)


@dataclass(frozen=True)
class Recipe:
    """How one dataset is recorded."""

    env: str
    kind: str
    body: Body
    episodes: int
    rows: int  # per episode
    noise: float
    stacking: tuple[float, float] = (0.5, 0.5)  # the range of an episode's chance to stack a cube

    @property
    def visual(self) -> bool:
        return self.env.startswith("visual-")

    @property
    def row(self) -> np.dtype:
        """An observation, and the action taken on it."""
        seen = (np.uint8, FRAME_SHAPE) if self.visual else (np.float32, self.body.observation_size)
        return np.dtype([("observations", *seen), ("actions", np.float32, self.body.action_size)])

    @property
    def episodes_per_chunk(self) -> int:
        return 1 if self.visual else max(1, self.body.rows_per_chunk // self.rows)


def _maze_recipes(size: str) -> list[Recipe]:
    navigate = (500, 2001) if size == "giant" else (1000, 1001)
    return [
        Recipe(f"pointmaze-{size}", "navigate", POINT, *navigate, noise=0.5),
        Recipe(f"pointmaze-{size}", "stitch", POINT, 5000, 201, noise=0.5),
        Recipe(f"antmaze-{size}", "navigate", ANT, *navigate, noise=0.2),
        Recipe(f"antmaze-{size}", "stitch", ANT, 5000, 201, noise=0.2),
        Recipe(f"antmaze-{size}", "explore", ANT, 10_000, 501, noise=1.0),
    ]


def _cube_recipe(name: str, cubes: int, episodes: int, stacking: tuple[float, float]) -> Recipe:
    arm = replace(SCENE_ARM, observation_size=19 + 9 * cubes)
    return Recipe(f"cube-{name}", "play", arm, episodes, 1001, noise=0.1, stacking=stacking)


def _puzzle_recipe(rows: int, columns: int, episodes: int) -> Recipe:
    arm = replace(SCENE_ARM, observation_size=19 + 4 * rows * columns)
    return Recipe(f"puzzle-{rows}x{columns}", "play", arm, episodes, 1001, noise=0.1)


MAZE_SIZES = ("medium", "large", "giant", "teleport")
RECIPES = {
    f"{recipe.env}-{recipe.kind}": recipe
    for recipe in [
        *(recipe for size in MAZE_SIZES for recipe in _maze_recipes(size)),
        Recipe("scene", "play", SCENE_ARM, 1000, 1001, noise=0.1),
        _cube_recipe("single", 1, 1000, stacking=(0.0, 0.0)),
        _cube_recipe("double", 2, 1000, stacking=(0.0, 0.25)),
        _cube_recipe("triple", 3, 3000, stacking=(0.05, 0.35)),
        _cube_recipe("quadruple", 4, 5000, stacking=(0.1, 0.5)),
        _puzzle_recipe(3, 3, 1000),
        _puzzle_recipe(4, 4, 1000),
        _puzzle_recipe(4, 5, 3000),
        _puzzle_recipe(4, 6, 5000),
    ]
}
RECIPES |= {
    f"visual-{name}": replace(recipe, env=f"visual-{recipe.env}")
    for name, recipe in RECIPES.items()
    if recipe.body != POINT
}
# Not OGBench's: it stands in for D4RL's human demonstrations.
RECIPES["kitchen-partial"] = Recipe("kitchen", "partial", KITCHEN_ARM, 250, 201, noise=0.15)
