"""HDF5: flat arrays, d3rlpy's episodes, or a group for each episode.

Nothing is followed out of the file.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path
from string import digits
from typing import Any

import h5py
import numpy as np

from gas_gym.data import arrays, columns, mapped
from gas_gym.data.formats.limits import Budget, check_paths
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows
from gas_gym.data.tables import pictures
from gas_gym.data.tables.episodes import read_episodes, read_table
from gas_gym.data.tables.keys import ACTION_KEYS, OBSERVATION_KEYS, only_observation
from gas_gym.data.tables.lazy import Lazy
from gas_gym.errors import GASValueError

_MAX_BLOCK_BYTES = 128 * 2**20


def open_child(group: h5py.Group, name: str) -> Any:
    """Return a member that is stored in this very file."""
    link = group.get(name, getlink=True)
    if link is None:
        raise KeyError(f"'{name}' is missing")
    child = group[name] if isinstance(link, h5py.HardLink) else None
    if child is None or (isinstance(child, h5py.Dataset) and (child.is_virtual or child.external)):
        raise GASValueError(
            f"'{name}' is a link or has external storage, and those are never followed. "
            "Store the array in the file itself."
        )
    return child


@dataclass(frozen=True)
class Reader:
    """Reads the arrays of an HDF5 file or a zarr store, within a budget."""

    budget: Budget
    goal_key: str | None = None
    keeps_floats: bool = False  # For data whose env is known to give float images.
    is_bgr: bool = False  # Whether OpenCV wrote the image files, which reverses their colours.

    def members(self, group: h5py.Group) -> Lazy:
        return Lazy(group, lambda name: self.member(group, name))

    def member(self, group: h5py.Group, name: str) -> Any:
        """Return an array, or a group's arrays by their paths in it. The goal's are None."""
        root = open_child(group, name)
        if isinstance(root, h5py.Dataset):
            return self.array(root, name)
        check_paths(name, (path for path, _ in _descendants(root)))
        found = {path: each for path, each in _descendants(root) if isinstance(each, h5py.Dataset)}

        def read(path: str) -> Any:
            is_goal = arrays.is_goal(path, self.goal_key)
            return None if is_goal else self.array(found[path], f"{name}/{path}")

        return Lazy(found, read) if found else None

    def array(self, stored: Any, name: str) -> np.ndarray:
        # A whole chunk is allocated, which may be declared larger than its array.
        row, spend = (1, *stored.shape[1:]), self.budget.spend
        chunks = tuple(map(max, stored.chunks or row, row))
        copy(self.budget).spend(name, chunks, "u8" if stored.dtype.hasobject else stored.dtype)
        frames = pictures.decoded(stored, name, spend, is_bgr=self.is_bgr)
        if frames is not stored:
            return frames
        if stored.dtype.kind in "SUT" or h5py.check_string_dtype(stored.dtype):
            return np.array(["(text)"])  # It is only ever set aside, and its size is not declared.
        if not self.keeps_floats and (scale := pictures.float_scale(stored, name, spend)):
            return pictures.from_floats(stored, scale)
        spend(name, stored.shape, stored.dtype)
        if not (arrays.is_image(stored) and mapped.is_large(stored.shape)):
            return np.asarray(stored[()])
        # There is an offset only if the array is one plain run of bytes.
        if isinstance(stored, h5py.Dataset) and (offset := stored.id.get_offset()) is not None:
            return np.memmap(stored.file.filename, np.uint8, "r", offset, stored.shape)
        # A block that cuts through chunks unpacks them again, so take whole ones where they fit.
        n_rows = max(mapped.rows_per_block(stored.shape) // chunks[0], 1) * chunks[0]
        n_rows = min(n_rows, mapped.rows_per_block(stored.shape, _MAX_BLOCK_BYTES))
        return mapped.gather(mapped.blocks(stored, n_rows), stored.shape)


def _descendants(group: h5py.Group, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key in group:
        yield prefix + key, (child := open_child(group, key))
        if isinstance(child, h5py.Group):
            yield from _descendants(child, f"{prefix}{key}/")


def read_hdf5(path: Path, options: Options, budget: Budget, *, needs_ends: bool) -> Rows:
    with h5py.File(path, "r") as file:
        reader = Reader(budget, options.goal_key, is_bgr="compress_len" in file)  # As in ALOHA's.
        if {"columns", "num_episodes"} <= set(file):
            indices = budget.each(range(int(reader.member(file, "num_episodes"))))
            return read_episodes(enumerate(map(_d3rlpy_reader(file, reader), indices)), options)
        if not (groups := _episode_groups(file, options)):
            return read_table(reader.members(file), options, needs_ends=needs_ends)
        # robomimic keeps every sensor that the simulator has, and the user chooses among them.
        if options.observation is None and min(groups).startswith("demo_"):
            first = reader.members(groups[min(groups)])
            state = first.find(first.first(OBSERVATION_KEYS) or "obs")
            if state is None or isinstance(state, Lazy):
                options = replace(options, observation=only_observation(list(state or first)))
        episodes = ((name, reader.members(group)) for name, group in groups.items())
        return read_episodes(budget.each(episodes), options)


def _d3rlpy_reader(file: h5py.File, reader: Reader) -> Callable[[int], Lazy]:
    keys = [re.sub(r"(_\d+)+$", "", name) for name in file if name.endswith("_0")]

    def read(name: str) -> Any:
        # A tuple observation has an array for each of its parts.
        parts = takewhile(lambda part: f"{name}_{part}" in file, count())
        state = {str(part): reader.member(file, f"{name}_{part}") for part in parts}
        return state or reader.member(file, name)

    return lambda index: Lazy(keys, lambda key: read(f"{key}_{index}"))


def _episode_groups(parent: h5py.Group, options: Options) -> dict[str, h5py.Group]:
    """Return the groups that have actions of their own, and any that are numbered like those."""

    def has_actions(names: Iterable[str]) -> bool:
        wanted = options.action or ACTION_KEYS
        return any(columns.matching(name.split("/")[0], list(names)) for name in wanted)

    if has_actions(parent):
        return {}
    names = sorted(parent, key=columns.natural)
    stored = [name for name in names if isinstance(parent.get(name, getlink=True), h5py.HardLink)]
    groups = {name: parent[name] for name in stored if isinstance(parent[name], h5py.Group)}
    stems = {name.rstrip(digits) for name, group in groups.items() if has_actions(group)}
    if not stems and "data" in groups and parent.name == "/":
        return _episode_groups(groups["data"], options)
    return {name: open_child(parent, name) for name in names if name.rstrip(digits) in stems}
