"""What people keep in HDF5: flat arrays, d3rlpy's episodes, or a group for each episode."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from string import digits
from typing import Any

import h5py

from gas_gym.data import columns
from gas_gym.data.formats.hdf5 import Reader, open_child
from gas_gym.data.formats.limits import Budget
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows
from gas_gym.data.tables.episodes import read_episodes, read_table
from gas_gym.data.tables.keys import ACTION_KEYS, OBSERVATION_KEYS, only_observation
from gas_gym.data.tables.lazy import Lazy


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
