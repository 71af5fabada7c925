"""What people keep in HDF5: D4RL's flat arrays, d3rlpy's episodes and robomimic's demos."""

from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import h5py

from gas_gym.data.formats.hdf5 import open_child, read_tree
from gas_gym.data.formats.limits import Budget, parsing
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows, read_each
from gas_gym.data.tables import marks
from gas_gym.data.tables.episodes import read_episode, read_table
from gas_gym.data.tables.keys import ask_for_observation
from gas_gym.data.tables.lazy import Lazy


def read_hdf5(path: Path, options: Options, *, needs_ends: bool) -> Rows:
    with parsing(path, "an HDF5 file"), h5py.File(path, "r") as file:
        budget = Budget(path.stat().st_size, options.max_bytes)
        keys = list(file)
        if {"columns", "num_episodes"} <= set(keys):
            return _read_d3rlpy(file, budget, options)
        data = open_child(file, "data") if "data" in keys and "actions" not in keys else None
        if isinstance(data, h5py.Group) and any(name.startswith("demo_") for name in data):
            return _read_robomimic(data, budget, options)
        table = Lazy(keys, lambda key: read_tree(file, key, budget, options.goal_key))
        return read_table(table, options, needs_ends=needs_ends)


def _read_d3rlpy(file: h5py.File, budget: Budget, options: Options) -> Rows:
    def read(index: int) -> Rows:
        budget.release_images()
        name = f"observations_{index}"
        # A tuple observation has an array for each of its parts.
        parts = takewhile(lambda part: f"{name}_{part}" in file, count())
        state = {str(part): read_tree(file, f"{name}_{part}", budget) for part in parts}
        episode = {
            "observations": state or read_tree(file, name, budget),
            "actions": read_tree(file, f"actions_{index}", budget),
        }
        for key in marks.keys(options):
            if f"{key}_{index}" in file:
                episode[key] = read_tree(file, f"{key}_{index}", budget)
        return read_episode(episode, options)

    return read_each(range(int(read_tree(file, "num_episodes", budget))), read)


def _read_robomimic(data: h5py.Group, budget: Budget, options: Options) -> Rows:
    def entry(group: h5py.Group, key: str) -> Any:
        child = open_child(group, key)
        if key in ("obs", "next_obs") and isinstance(child, h5py.Group):
            return Lazy(child, lambda name: read_tree(child, name, budget, options.goal_key))
        return read_tree(group, key, budget)

    def read(name: str) -> Rows:
        budget.release_images()
        demo = open_child(data, name)
        # Its `dones` mark success, in runs, and read_episode does not look at them.
        return read_episode(Lazy(demo, lambda key: entry(demo, key)), options)

    names = sorted((name for name in data if name.startswith("demo_")), key=lambda n: (len(n), n))
    if options.observation is None:
        first = open_child(data, names[0])
        state = entry(first, "obs") if "obs" in first else list(first)
        if isinstance(state, Lazy | list):
            if len(state) != 1:
                raise ask_for_observation(list(state))
            options = replace(options, observation=list(state))
    return read_each(names, read)
