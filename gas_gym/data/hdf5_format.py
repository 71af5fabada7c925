"""Reading HDF5 without following it out of the file, and D4RL's layout."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gas_gym.data.limits import Budget, check_entries, parsing
from gas_gym.data.tables import TABLE_KEYS
from gas_gym.errors import GASValueError


def read_d4rl(path: Path, max_bytes: int) -> dict[str, Any]:
    """Return the file's table. Arrays that a table does not use are not read: they are None."""
    with parsing(path, "an HDF5 file"), h5py.File(path, "r") as file:
        budget = Budget(path.stat().st_size, max_bytes)
        return {key: read_tree(file, key, budget) if key in TABLE_KEYS else None for key in file}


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


def read_tree(group: h5py.Group, name: str, budget: Budget) -> np.ndarray | dict[str, np.ndarray]:
    """Return an array, or a group's arrays as a flat dict with keys joined by "/"."""
    root = open_child(group, name)
    if isinstance(root, h5py.Dataset):
        return _read_array(root, name, budget)
    found = {}
    pending = [("", root)]
    count = 0
    while pending:
        prefix, parent = pending.pop()
        count += len(parent)
        check_entries(name, depth=prefix.count("/") + 1, count=count)
        for key in parent:
            child = open_child(parent, key)
            if isinstance(child, h5py.Dataset):
                found[prefix + key] = _read_array(child, f"{name}/{prefix}{key}", budget)
            else:
                pending.append((f"{prefix}{key}/", child))
    return found


def _read_array(stored: h5py.Dataset, name: str, budget: Budget) -> np.ndarray:
    # HDF5 allocates a whole chunk, which may be declared larger than its array.
    shape = tuple(map(max, stored.shape, stored.chunks or stored.shape))
    budget.spend(name, shape, stored.dtype)
    return stored[()]
