"""`record`: from a dataset's name to its files."""

import shutil
from collections.abc import Callable
from contextlib import closing
from numbers import Integral
from pathlib import Path

import numpy as np

from gas_gym.data.recording.simulation.recipes import MAZE_SIZES, RECIPES, Recipe
from gas_gym.data.recording.simulation.simulator import Chunk
from gas_gym.data.recording.workers import count_cores, play_chunks
from gas_gym.errors import GASValueError
from gas_gym.files import PathLike, atomic_write, check_writable
from gas_gym.progress import progress


def record(
    name: str,
    out: PathLike,
    *,
    episodes: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    validation: bool = True,
    progress_bar: bool = False,
) -> Path:
    """Re-record an OGBench dataset by its recipe, and return the path of the `.npz` file.

    Finished work is kept in the folder `<out>.chunks` until the end, so the same call resumes
    an interrupted recording.

    Args:
        name: An OGBench dataset such as "pointmaze-giant-stitch", with or without "-v0".
        out: The `.npz` file to write.
        episodes: How many episodes to record. The default is the recipe's count.
        seed: Fixes the data, whatever the number of workers.
        workers: How many processes to use. The default is one per core; 1 uses this process.
        validation: Also write a tenth as many further episodes to OGBench's `-val.npz` sibling.
        progress_bar: Show progress on standard error.
    """
    name = _known_name(name)
    recipe = RECIPES[name]
    episodes = recipe.episodes if episodes is None else _whole_number("episodes", episodes, 1)
    workers = count_cores() if workers is None else _whole_number("workers", workers, 1)
    seed = _whole_number("seed", seed, 0)
    out = Path(out).expanduser()
    if out.suffix != ".npz":
        raise GASValueError(f"Cannot record to {out}: give a file name that ends in .npz.")
    counts = {out: episodes}
    if validation:
        counts[out.with_stem(f"{out.stem}-val")] = max(1, episodes // 10)
    for path in counts:
        check_writable(path)

    splits = [_allocate(recipe, count) for count in counts.values()]
    chunks_folder = out.with_name(f"{out.name}.chunks")
    with progress(f"Recording {name}", sum(counts.values()), show=progress_bar) as advance:
        _fill(splits, name, seed, workers, chunks_folder, advance)
    # `out` comes last, so that its presence means that the recording is complete.
    for path, split in reversed(list(zip(counts, splits, strict=True))):
        _write_dataset(path, recipe, split)
    shutil.rmtree(chunks_folder)
    return out


def _known_name(name: str) -> str:
    short_name = str(name).removesuffix("-v0")
    if short_name not in RECIPES:
        raise GASValueError(
            f"There is no recipe for {name!r}. Choose pointmaze-SIZE-navigate or -stitch, "
            "antmaze-SIZE-navigate, -stitch or -explore, scene-play or cube-single-play, "
            f"where SIZE is one of {', '.join(MAZE_SIZES)}."
        )
    return short_name


def _whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise GASValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def _allocate(recipe: Recipe, episodes: int) -> np.ndarray:
    try:
        return np.empty((episodes, recipe.rows, recipe.columns), np.float32)
    except (MemoryError, ValueError) as error:
        raise GASValueError(f"{episodes} episodes do not fit in memory. Record fewer.") from error


def _fill(
    splits: list[np.ndarray],
    name: str,
    seed: int,
    workers: int,
    folder: Path,
    advance: Callable[[int], None],
) -> None:
    """Fill each split with episodes, from the chunks in `folder` where it has them."""
    recipe = RECIPES[name]
    size = max(1, recipe.body.rows_per_chunk // recipe.rows)
    chunks = [
        Chunk(seed, index, start, min(start + size, len(split)))
        for index, split in enumerate(splits)
        for start in range(0, len(split), size)
    ]

    def path_of(chunk: Chunk) -> Path:
        return folder / f"{name}-{'-'.join(map(str, chunk))}.npy"

    def take(chunk: Chunk, episodes: np.ndarray) -> None:
        splits[chunk.split][chunk.start : chunk.stop] = episodes.reshape(chunk.shape(recipe))
        advance(len(episodes))

    check_writable(path_of(chunks[0]))
    missing = []
    for chunk in chunks:
        try:
            take(chunk, np.load(path_of(chunk)))
        except (OSError, ValueError, EOFError):  # absent or damaged
            missing.append(chunk)
    with closing(play_chunks(name, missing, workers)) as played:
        for chunk, episodes in played:
            with atomic_write(path_of(chunk)) as file:
                np.save(file, episodes)
            take(chunk, episodes)


def _write_dataset(path: Path, recipe: Recipe, episodes: np.ndarray) -> None:
    rows = episodes.reshape(-1, recipe.columns)
    observations, actions = np.hsplit(rows, [recipe.body.observation_size])
    terminals = np.tile(np.arange(recipe.rows) == recipe.rows - 1, len(episodes))
    with atomic_write(path) as file:
        np.savez(file, observations=observations, actions=actions, terminals=terminals)
