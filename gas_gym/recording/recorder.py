"""`record`: from a dataset's name to its files."""

import shutil
import zipfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from gas_gym.envs.graphics import start_graphics
from gas_gym.envs.registry import make_registered
from gas_gym.errors import GASFileError, GASValueError
from gas_gym.recording.simulation.recipes import MAZE_SIZES, RECIPES, Recipe
from gas_gym.recording.simulation.simulator import Chunk
from gas_gym.recording.workers import count_cores, play_chunks
from gas_gym.utils.checks import whole_number
from gas_gym.utils.files import PathLike, atomic_write, check_writable
from gas_gym.utils.progress import progress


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
        name: An OGBench dataset such as "pointmaze-giant-stitch", or "kitchen-partial", with or
            without "-v0".
        out: The `.npz` file to write.
        episodes: How many episodes to record. The default is the recipe's count.
        seed: Fixes the data, whatever the number of workers.
        workers: How many processes to use. The default is one per core; 1 uses this process.
        validation: Also write a tenth as many further episodes to OGBench's `-val.npz` sibling.
            One that exists is replaced only if it was recorded together with `out`.
        progress_bar: Show progress on standard error.
    """
    name = _known_name(name)
    recipe = RECIPES[name]
    episodes = recipe.episodes if episodes is None else whole_number("episodes", episodes, 1)
    workers = count_cores() if workers is None else whole_number("workers", workers, 1)
    seed = whole_number("seed", seed, 0)
    out = Path(out).expanduser()
    if out.suffix != ".npz":
        raise GASValueError(f"Cannot record to {out}: give a file name that ends in .npz.")
    stamp, sibling = f"{name}, seed {seed}, {episodes} episodes", out.with_stem(f"{out.stem}-val")
    counts = {out: episodes} | ({sibling: max(1, episodes // 10)} if validation else {})
    for path in counts:
        check_writable(path)
    own = {f"{each}, split 1" for each in (stamp, _stamp_of(out).removesuffix(", split 0"))}
    if validation and sibling.exists() and _stamp_of(sibling) not in own:
        raise GASFileError(
            f"The validation episodes would replace {sibling}, which was not recorded together "
            f"with {out.name}. Move or delete it, or record to another name."
        )
    folder, size = out.with_name(f"{out.name}.chunks"), recipe.episodes_per_chunk
    _check_space(recipe, sum(counts.values()), out, folder)
    if recipe.visual:
        start_graphics()
    if recipe.env == "kitchen":
        make_registered(name).close()  # Names a missing extra here, where a worker would only die.

    chunks = [
        Chunk(seed, split, start, min(start + size, count))
        for split, count in enumerate(counts.values())
        for start in range(0, count, size)
    ]
    paths = {chunk: folder / f"{name}-{'-'.join(map(str, chunk))}.npy" for chunk in chunks}
    check_writable(paths[chunks[0]])
    with progress(f"Recording {name}", sum(counts.values()), show=progress_bar) as advance:
        _play_missing(name, paths, workers, advance)
    # `out` comes last, so that its presence means that the recording is complete.
    for split, (path, count) in reversed(list(enumerate(counts.items()))):
        files = [paths[each] for each in chunks if each.split == split]
        _write_dataset(path, recipe, count, files, f"{stamp}, split {split}")
    # The folder may be the user's own, or hold chunks that an interrupted recording left.
    for path in [path for known in RECIPES for path in folder.glob(f"{known}-*-[01]-*-*.npy")]:
        path.unlink()
    with suppress(OSError):
        folder.rmdir()
    return out


def _stamp_of(path: Path) -> str:
    """Return the note that says which recording a file is from, if it has one."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.comment.decode(errors="replace")
    return ""


def _known_name(name: str) -> str:
    short_name = str(name).removesuffix("-v0")
    if short_name not in RECIPES:
        arms = [each for each in RECIPES if "maze" not in each and "visual" not in each]
        raise GASValueError(
            f"There is no recipe for {name!r}. Choose pointmaze-SIZE-navigate or -stitch, "
            f"antmaze-SIZE-navigate, -stitch or -explore, where SIZE is one of "
            f"{', '.join(MAZE_SIZES)}; or one of {', '.join(arms)}. "
            "For images, put visual- before any but a pointmaze or the kitchen."
        )
    return short_name


def _check_space(recipe: Recipe, episodes: int, out: Path, folder: Path) -> None:
    needed = 2 * episodes * recipe.rows * recipe.row.itemsize
    kept = sum(path.stat().st_size for path in folder.glob("*.npy"))
    free = shutil.disk_usage(out.parent).free + kept
    if needed > free:
        raise GASValueError(
            f"{episodes} episodes do not fit in {out.parent}: they need {needed / 1e9:,.1f} GB "
            f"while being recorded, and {free / 1e9:,.1f} GB is free. Record fewer, or elsewhere."
        )


def _play_missing(
    name: str, paths: dict[Chunk, Path], workers: int, advance: Callable[[int], None]
) -> None:
    """Play each chunk whose file is absent or damaged."""
    recipe, missing = RECIPES[name], list(paths)
    for chunk, path in paths.items():
        with suppress(OSError, ValueError, EOFError):
            kept = np.load(path, mmap_mode="r")
            if kept.dtype == recipe.row and kept.shape == chunk.shape(recipe):
                missing.remove(chunk)
                advance(len(kept))
    with closing(play_chunks(name, missing, workers)) as played:
        for chunk, episodes in played:
            with atomic_write(paths[chunk]) as file:
                np.save(file, episodes)
            advance(len(episodes))


def _write_dataset(
    path: Path, recipe: Recipe, episodes: int, chunks: list[Path], stamp: str
) -> None:
    """Join the chunks into an .npz, holding one of them in memory at a time."""
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = stamp.encode()
        for key in ("observations", "actions"):
            field = recipe.row[key]
            shape = (episodes * recipe.rows, *field.shape)
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                header = {"descr": field.base.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for chunk in chunks:
                    member.write(np.load(chunk, mmap_mode="r")[key].tobytes())
        with archive.open("terminals.npy", "w", force_zip64=True) as member:
            np.save(member, np.tile(np.arange(recipe.rows) == recipe.rows - 1, episodes))
