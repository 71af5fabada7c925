"""Telling what kind of source the user gave, and reading it into Rows."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gas_gym.data import arrays
from gas_gym.data.dataset import Dataset
from gas_gym.data.formats.arrow import is_frame, read_frame
from gas_gym.data.formats.limits import parsing
from gas_gym.data.formats.minari import episode_table, is_minari, minari_folder, read_minari
from gas_gym.data.formats.ogbench import download, how_to_get, ogbench_path
from gas_gym.data.formats.sb3 import is_replay_buffer, read_replay_buffer
from gas_gym.data.goals import warn_if_goal_key_is_a_typo
from gas_gym.data.mapped import NoRoomError
from gas_gym.data.options import Options
from gas_gym.data.ros.reader import read_bags
from gas_gym.data.ros.storage import find_bags
from gas_gym.data.rows import Rows, naming
from gas_gym.data.sources.files import has_data_files, read_path
from gas_gym.data.tables import marks
from gas_gym.data.tables.episodes import read_episodes, read_table
from gas_gym.data.tables.flags import holds_many_episodes
from gas_gym.data.tables.lazy import Table, lazy
from gas_gym.data.tables.steps import are_steps, stack
from gas_gym.errors import GASFileError, GASValueError

# Unlike Path's, these say False of a name that is too long or otherwise unusable.
_is_folder, _is_file = os.path.isdir, os.path.isfile
_MINARI_KEYS = "observations", "actions", "rewards", "infos", "terminations"


def read_source(source: Any, options: Options) -> list[Rows]:
    """Return the rows of each source in `source`. A list of episodes counts as one."""
    if (bags := find_bags(source)) and not _means_other_files(source, options):
        return [read_bags(bags, options)]
    if options.image_size and not isinstance(source, list | tuple):
        raise GASValueError("image_size= shrinks the frames of a ROS bag, and no bag is there.")
    if isinstance(source, Dataset):
        return [_read_dataset(source, options)]
    if isinstance(source, str | os.PathLike):
        return [_read_name(source, options)]
    if isinstance(source, Mapping):
        return [read_table(source, options)]
    if hasattr(source, "iterate_episodes"):
        return [_read_minari(Path(source.storage.data_path), options, source.episode_indices)]
    if _is_minari_episode(source):
        return _read_list([source], options)
    if is_frame(source):
        return [read_frame(source, options)]
    if isinstance(source, np.ndarray) and source.dtype.names:
        named = {name: source[name] for name in source.dtype.names}
        return [read_table(named, options, needs_ends=False)]
    if is_replay_buffer(source):
        return [read_replay_buffer(source, options)]
    if isinstance(source, list | tuple | Iterator) and not isinstance(source, io.IOBase):
        return _read_list(list(source), options)
    raise GASValueError(
        f"Cannot load a dataset from a {type(source).__name__}. Give the name of a file or folder, "
        "an OGBench name, a Minari dataset, a DataFrame, a replay buffer, a mapping with "
        "'observations' and 'actions', or a list of those."
    )


def _means_other_files(source: Any, options: Options) -> bool:
    """Tables may lie beside the bags that they came from. A topic's name tells which is meant."""
    names_topics = any(name.startswith("/") for name in options.observation or ())
    is_folder = isinstance(source, str | os.PathLike) and _is_folder(source)
    return is_folder and not names_topics and has_data_files(Path(source))


def _is_minari_episode(item: Any) -> bool:
    return all(hasattr(item, name) for name in ("observations", "actions", "truncations"))


def _read_list(items: list[Any], options: Options) -> list[Rows]:
    if items and all(map(_is_minari_episode, items)):
        tables = (lazy({key: getattr(item, key, None) for key in _MINARI_KEYS}) for item in items)
        return [_read_minari_episodes(map(episode_table, tables), options)]
    if are_steps(items, options):
        return [read_table(stack(items), options, needs_ends=False)]
    is_episode = [isinstance(item, Mapping) and not holds_many_episodes(item) for item in items]
    if all(is_episode):
        if len(items) > 1:
            options.refuse_to_join()
        return [read_episodes(enumerate(items), options)]
    parts = []
    for index, item in enumerate(items):
        with naming(f"Item {index} of the list"):
            parts += read_source([item] if is_episode[index] else item, options)
    return parts


def _read_minari(folder: Path, options: Options, indices: Iterable[int] | None = None) -> Rows:
    with naming(str(folder)), parsing(folder, "a Minari dataset"):
        return _read_minari_episodes(read_minari(folder, options, indices), options)


def _read_minari_episodes(episodes: Iterable[Table], options: Options) -> Rows:
    options.refuse_to_join()
    n_actions: list[int] = []

    def checked(episode: Table) -> Table:
        if isinstance(episode.get("observations"), tuple):
            raise GASValueError("'observations' is a Tuple. Use arrays or a Dict.")
        n_actions.append(len(arrays.as_numbers(episode["actions"], "actions")))
        return episode

    rows = read_episodes(enumerate(map(checked, episodes)), options)
    short = np.flatnonzero(np.diff(rows.episode_ends, prepend=0) == n_actions).tolist()
    if short:
        arrays.warn(
            f"{len(short)} Minari episode(s), first episode {short[0]}, have as many observations "
            "as actions, where Minari expects one more. The last action of each is left out."
        )
    return rows


def _read_dataset(dataset: Dataset, options: Options) -> Rows:
    options.refuse_to_join()
    named = {option for option, mark in marks.chosen(options).values() if isinstance(mark, str)}
    if late := options.passed & {
        "observation",
        "action",
        "episode",
        "time",
        "rate",
        "n_envs",
        *named,
    }:
        raise GASValueError(
            f"{'=, '.join(sorted(late))}= tells how to read a source, and a Dataset is already "
            "read. Load the source instead." + options.advice(ignore="ignore= leaves columns out.")
        )
    warn_if_goal_key_is_a_typo(dataset.observations, options.goal_key)
    goal_key = options.goal_key or dataset.goal_key
    state = arrays.as_observations(dataset.observations, "observations", goal_key)
    space = options.action_space or dataset.action_space
    return replace(dataset._rows(), observations=state, goal_key=goal_key, action_space=space)


def _read_name(source: str | os.PathLike[str], options: Options) -> Rows:
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown ~user)
    if name and (_is_folder(path) or _is_file(path)):
        with parsing(path, "a folder of data"):
            is_one = is_minari(path)
        return _read_minari(path, options) if is_one else read_path(path, options)
    if not isinstance(source, str) or path.suffix:
        raise GASFileError(f"Cannot read {path}: there is no such file.")

    ogbench_file = ogbench_path(name, options.dataset_dir)
    if ogbench_file is not None and _is_file(ogbench_file):
        return _read_download(ogbench_file, options)
    folder = minari_folder(name)
    if folder is not None and _is_folder(folder):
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
        return read_path(path, options)
    except NoRoomError:
        raise
    except GASFileError as error:
        raise GASFileError(
            f"Cannot read {path} ({error.__cause__}): it may be a truncated download. "
            f"Delete it to download it again. {how_to_get(path)}"
        ) from error
