"""Telling what kind of source the user gave, and reading it into Rows."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gas_gym.data import arrays
from gas_gym.data.dataset import Dataset
from gas_gym.data.formats.hdf5 import read_d4rl
from gas_gym.data.formats.minari import minari_folder, read_minari
from gas_gym.data.formats.npz import read_npz
from gas_gym.data.formats.ogbench import download, how_to_get, ogbench_path
from gas_gym.data.formats.tables import Table, holds_many_episodes, read_episode, read_table
from gas_gym.data.goals import warn_if_goal_key_is_a_typo
from gas_gym.data.mapped import NoRoomError
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows, concatenate
from gas_gym.errors import GASFileError, GASValueError, GASWarning

_HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")


def read_source(source: Any, options: Options) -> list[Rows]:
    """Return the rows of each source in `source`. A list of episodes counts as one."""
    if isinstance(source, Dataset):
        return [_read_dataset(source, options)]
    if isinstance(source, str | os.PathLike):
        return [_read_name(source, options)]
    if isinstance(source, Mapping):
        return [read_table(source, options)]
    if hasattr(source, "iterate_episodes"):
        return [_read_minari(Path(source.storage.data_path), options, source.episode_indices)]
    if _is_minari_episode(source):
        return read_source([source], options)
    if isinstance(source, list | tuple | Iterator):
        return _read_list(list(source), options)
    raise GASValueError(
        f"Cannot load a dataset from a {type(source).__name__}. Give a file, an OGBench name, a "
        "Minari dataset, a mapping with 'observations' and 'actions', or a list of those."
    )


@contextmanager
def _naming(label: str) -> Iterator[None]:
    """Say which file, source or episode an error is about."""
    try:
        yield
    except GASValueError as error:
        raise GASValueError(f"{label}: {error}") from error.__cause__


def _is_minari_episode(item: Any) -> bool:
    return all(hasattr(item, name) for name in ("observations", "actions", "truncations"))


def _read_list(items: list[Any], options: Options) -> list[Rows]:
    if items and all(map(_is_minari_episode, items)):
        episodes = [{"observations": item.observations, "actions": item.actions} for item in items]
        return [_read_minari_episodes(episodes, options)]
    is_episode = [isinstance(item, Mapping) and not holds_many_episodes(item) for item in items]
    if all(is_episode):
        if len(items) > 1:
            _refuse_to_join(options)
        return [concatenate(_read_episodes(items, options))]
    parts = []
    for index, item in enumerate(items):
        with _naming(f"Item {index} of the list"):
            parts += read_source([item] if is_episode[index] else item, options)
    return parts


def _read_episodes(episodes: Iterable[Table], options: Options) -> Iterator[Rows]:
    index = None
    for index, episode in enumerate(episodes):
        with _naming(f"Episode {index}"):
            rows = read_episode(episode, options)
        yield rows
    if index is None:
        raise GASValueError("The data is empty: it has no episodes.")


def _refuse_to_join(options: Options) -> None:
    if options.one_trajectory:
        raise GASValueError(
            "one_trajectory=True ignores the flags of a file or mapping. This source is already "
            "cut into episodes, with no action between them: load it without that option."
        )


def _read_minari(folder: Path, options: Options, indices: Iterable[int] | None = None) -> Rows:
    with _naming(str(folder)):
        episodes = read_minari(folder, options.max_bytes, indices, options.goal_key)
        return _read_minari_episodes(episodes, options)


def _read_minari_episodes(episodes: Iterable[Table], options: Options) -> Rows:
    _refuse_to_join(options)
    n_actions: list[int] = []

    def checked(episode: Table) -> Table:
        if isinstance(episode["observations"], tuple):
            raise GASValueError("'observations' is a Tuple. Use arrays or a Dict.")
        n_actions.append(len(arrays.as_numbers(episode["actions"], "actions")))
        return episode

    rows = concatenate(_read_episodes(map(checked, episodes), options))
    short = np.flatnonzero(np.diff(rows.episode_ends, prepend=0) == n_actions).tolist()
    if short:
        warnings.warn(
            f"{len(short)} Minari episode(s), first episode {short[0]}, have as many observations "
            "as actions, where Minari expects one more. The last action of each is left out.",
            GASWarning,
            stacklevel=2,
        )
    return rows


def _read_dataset(dataset: Dataset, options: Options) -> Rows:
    _refuse_to_join(options)
    warn_if_goal_key_is_a_typo(dataset.observations, options.goal_key)
    goal_key = options.goal_key or dataset.goal_key
    return Rows(
        observations=arrays.as_observations(dataset.observations, "observations", goal_key),
        actions=dataset.actions,
        episode_ends=dataset.episode_ends,
        achieved_goals=dataset.achieved_goals,
        goal_key=goal_key,
        action_space=options.action_space or dataset.action_space,
        n_skipped=dataset.n_skipped,
        labels=dataset._rows().labels,
    )


def _read_file(path: Path, options: Options) -> Rows:
    is_hdf5 = path.suffix.lower() in _HDF5_SUFFIXES or h5py.is_hdf5(path)
    with _naming(str(path)):
        table = (read_d4rl if is_hdf5 else read_npz)(path, options.max_bytes, options.goal_key)
        return read_table(table, options)


def _read_name(source: str | os.PathLike[str], options: Options) -> Rows:
    name = os.fspath(source)
    path = Path(name).expanduser()
    if name and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an unusable name)
        return _read_minari(path, options)
    if os.path.isfile(path):  # noqa: PTH113
        return _read_file(path, options)
    if not isinstance(source, str) or path.suffix:
        raise GASFileError(f"Cannot read {path}: there is no such file.")

    ogbench_file = ogbench_path(name, options.dataset_dir)
    if ogbench_file is not None and ogbench_file.is_file():
        return _read_download(ogbench_file, options)
    folder = minari_folder(name)
    if folder is not None and folder.is_dir():
        return _read_minari(folder, options)
    if ogbench_file is not None:
        download(ogbench_file)
        return _read_download(ogbench_file, options)
    raise GASFileError(
        f"Cannot find {name!r}: it is no file, no OGBench dataset name (such as "
        "'pointmaze-giant-stitch-v0') and no local Minari dataset."
        + (f" For a Minari dataset that is online, run: minari download {name}" if folder else "")
    )


def _read_download(path: Path, options: Options) -> Rows:
    try:
        return _read_file(path, options)
    except NoRoomError:
        raise
    except GASFileError as error:
        raise GASFileError(
            f"Cannot read {path} ({error.__cause__}): it may be a truncated download. "
            f"Delete it to download it again. {how_to_get(path)}"
        ) from error
