"""Reading HDF5 without following it out of the file."""

from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from gas_gym.data import mapped
from gas_gym.data.arrays import holds_images, is_goal
from gas_gym.data.formats.limits import Budget, check_entries
from gas_gym.errors import GASValueError

_MAX_BLOCK_BYTES = 128 * 2**20

Reader = Callable[[h5py.Dataset, str, Budget], np.ndarray]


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


def read_array(stored: h5py.Dataset, name: str, budget: Budget) -> np.ndarray:
    if h5py.check_string_dtype(stored.dtype):
        return np.array(["(text)"])  # It is only ever set aside, and its size is not declared.
    # HDF5 allocates a whole chunk, which may be declared larger than its array.
    shape = tuple(map(max, stored.shape, stored.chunks or stored.shape))
    budget.spend(name, shape, stored.dtype)
    if not (holds_images(stored.shape, stored.dtype) and mapped.is_large(stored.shape)):
        return stored[()]
    offset = stored.id.get_offset()  # None unless the array is one plain run of bytes.
    if offset is not None:
        return np.memmap(stored.file.filename, np.uint8, "r", offset, stored.shape)
    # A block that cuts through chunks unpacks them again, so take whole ones where they fit.
    chunk = (stored.chunks or (1,))[0]
    n_rows = max(mapped.rows_per_block(shape) // chunk, 1) * chunk
    n_rows = min(n_rows, mapped.rows_per_block(shape, _MAX_BLOCK_BYTES))
    return mapped.gather(mapped.blocks(stored, n_rows), stored.shape)


def read_tree(
    group: h5py.Group,
    name: str,
    budget: Budget,
    goal_key: str | None = None,
    read: Reader = read_array,
) -> Any:
    """Return an array, or a group's arrays as a flat dict with keys joined by "/".

    The goal's entries are not read: they are None.
    """
    root = open_child(group, name)
    if isinstance(root, h5py.Dataset):
        return read(root, name, budget)
    found: dict[str, np.ndarray | None] = {}
    pending = [("", root)]
    count = 0
    while pending:
        prefix, parent = pending.pop()
        count += len(parent)
        check_entries(name, depth=prefix.count("/") + 1, count=count)
        for key in parent:
            child = open_child(parent, key)
            if is_goal(prefix + key, goal_key):
                found[prefix + key] = None
            elif isinstance(child, h5py.Dataset):
                found[prefix + key] = read(child, f"{name}/{prefix}{key}", budget)
            else:
                pending.append((f"{prefix}{key}/", child))
    return found
