"""OGBench's .npz layout, with extra arrays for what that layout cannot say."""

import json
import math
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
from gymnasium import spaces

from gas_gym.data import mapped
from gas_gym.data.arrays import entries, holds_images, is_goal
from gas_gym.data.columns import Labels
from gas_gym.data.formats.limits import Budget, check_entries, parsing
from gas_gym.data.formats.tables import TABLE_KEYS
from gas_gym.data.rows import Rows
from gas_gym.utils.files import PathLike, atomic_write

_SPACE_KEYS = tuple(f"action_{name}" for name in ("low", "high", "n", "nvec", "start", "binary"))
_EXTRA_KEYS = ("goal_key", "gas_gym_labels", *_SPACE_KEYS)


def write_npz(dataset: Rows, path: PathLike) -> None:
    terminals = np.zeros(len(dataset.actions), dtype=bool)
    terminals[dataset.episode_ends - 1] = True
    content: dict[str, Any] = dict(entries(dataset.observations))
    content |= {"actions": dataset.actions, "terminals": terminals, "goal_key": dataset.goal_key}
    if dataset.achieved_goals is not None:
        content["achieved_goals"] = dataset.achieved_goals
    space = dataset.action_space
    if isinstance(space, spaces.Box):
        content |= {"action_low": space.low, "action_high": space.high}
    elif isinstance(space, spaces.Discrete):
        content |= {"action_n": space.n, "action_start": space.start}
    elif isinstance(space, spaces.MultiDiscrete):
        content |= {"action_nvec": space.nvec, "action_start": space.start}
    elif isinstance(space, spaces.MultiBinary):
        content["action_binary"] = space.n
    if dataset.labels != Labels():
        content["gas_gym_labels"] = json.dumps(vars(dataset.labels))
    with atomic_write(path) as file:
        np.savez(file, **content)


def read_npz(path: Path, max_bytes: int, goal_key: str | None = None) -> dict[str, Any]:
    """Return the file's table. Arrays that a table does not use are not read: they are None."""
    table: dict[str, Any] = {}
    with parsing(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        budget = Budget(path.stat().st_size, max_bytes)
        for count, member in enumerate(archive.namelist(), start=1):
            name = member.removesuffix(".npy")
            check_entries(name, depth=name.count("/"), count=count)
            key, _, entry = name.partition("/")
            if key not in (*TABLE_KEYS, *_EXTRA_KEYS):
                table[key] = None
            elif is_goal(entry, goal_key):
                table.setdefault(key, {})[entry] = None
            elif entry:
                table.setdefault(key, {})[entry] = _read_array(archive, member, budget)
            else:
                table[key] = _read_array(archive, member, budget)
        if "goal_key" in table:
            table["goal_key"] = table["goal_key"].item()
        if "action_low" in table:
            low, high = table.pop("action_low"), table.pop("action_high")
            table["action_space"] = spaces.Box(low, high, dtype=low.dtype)
        elif "action_n" in table:
            n, start = table.pop("action_n").item(), table.pop("action_start").item()
            table["action_space"] = spaces.Discrete(n, start=start)
        elif "action_nvec" in table:
            counts, start = table.pop("action_nvec"), table.pop("action_start")
            table["action_space"] = spaces.MultiDiscrete(counts, counts.dtype, start=start)
        elif "action_binary" in table:
            table["action_space"] = spaces.MultiBinary(table.pop("action_binary").tolist())
        if "gas_gym_labels" in table:
            table["labels"] = Labels(**json.loads(table.pop("gas_gym_labels").item()))
    return table


def _read_array(archive: zipfile.ZipFile, member: str, budget: Budget) -> np.ndarray:
    npy = np.lib.format
    with archive.open(member) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        info = archive.getinfo(member)
        is_stored = info.compress_type == zipfile.ZIP_STORED
        budget.spend(member.removesuffix(".npy"), shape, dtype, whole=is_fortran and not is_stored)
        if holds_images(shape, dtype) and mapped.is_large(shape):
            if file.tell() + math.prod(shape) != info.file_size:
                raise ValueError(f"{member} is not as long as its header declares")
            if is_stored:
                pixels = _map_member(str(archive.filename), info)[file.tell() :]
                return pixels.reshape(shape, order="F" if is_fortran else "C")
            if not is_fortran:
                return _unpack(file, shape)
        file.seek(0)
        array = npy.read_array(file, allow_pickle=False)
        # zipfile verifies the checksum only at the member's end.
        if file.read(1):
            raise ValueError(f"{member} is longer than its header declares")
    return array


def _map_member(path: str, info: zipfile.ZipInfo) -> np.ndarray:
    """Return the bytes of an uncompressed member where they lie."""
    archive = np.memmap(path, np.uint8, "r")
    # The local header has 30 bytes, and ends with the lengths of the two fields that follow it.
    fields = info.header_offset + 30
    start = fields + sum(struct.unpack("<HH", archive[fields - 4 : fields].tobytes()))
    member = archive[start : start + info.file_size]
    if zlib.crc32(member.data) != info.CRC:
        raise ValueError(f"{info.filename} fails its checksum")
    return member


def _unpack(file: IO[bytes], shape: tuple[int, ...]) -> np.ndarray:
    n_rows, row_bytes = mapped.rows_per_block(shape), math.prod(shape[1:])

    def read(count: int) -> np.ndarray:
        return np.frombuffer(file.read(count * row_bytes), np.uint8).reshape(count, *shape[1:])

    counts = (min(n_rows, shape[0] - start) for start in range(0, shape[0], n_rows))
    return mapped.gather(map(read, counts), shape)
