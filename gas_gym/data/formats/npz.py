""".npz files. We write OGBench's layout, with extra arrays for what that layout cannot say."""

import json
import math
import struct
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from gas_gym.data import mapped
from gas_gym.data.arrays import entries, holds_images, is_goal
from gas_gym.data.columns import Labels
from gas_gym.data.formats.limits import Budget, check_paths
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows
from gas_gym.data.tables import pictures
from gas_gym.data.tables.episodes import read_table
from gas_gym.data.tables.keys import LABELS
from gas_gym.data.tables.lazy import Lazy, Table, lazy
from gas_gym.errors import GASValueError
from gas_gym.utils.files import File, atomic_write


def write_npz(dataset: Rows, path: File) -> None:
    content: dict[str, Any] = entries(dataset.observations) | {"actions": dataset.actions}
    content |= {"terminals": ~dataset.is_step(), "goal_key": dataset.goal_key}
    if dataset.achieved_goals is not None:
        content["achieved_goals"] = dataset.achieved_goals
    content |= dataset.marks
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
        content[LABELS] = json.dumps(dataset.labels.saved())
    _check_names(content)
    if odd := [name for name in content if zipfile.ZipInfo(name).filename != name]:
        raise GASValueError(f"{odd[0]!r} cannot be a name in an .npz file. Rename that entry.")
    with atomic_write(path) as file:
        np.savez(file, **content)


def _check_names(names: Collection[str]) -> None:
    check_paths("The file", (name for name in names if "/" not in name))
    check_paths("The state", (name.partition("/")[2] for name in names if "/" in name))


def read_npz(path: Path, options: Options, budget: Budget, *, needs_ends: bool) -> Rows:
    with zipfile.ZipFile(path) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        _check_names(members)

        def read(name: str) -> Any:
            if is_goal(name.partition("/")[2], options.goal_key):
                return None
            array = _read_array(archive, members[name], budget)
            if "goal_key" in members:  # A saved dataset, which holds what it should.
                return array
            if scale := pictures.float_scale(array, name, budget.spend):
                return pictures.from_floats(array, scale)
            return pictures.decoded(array, name, budget.spend)

        table = Lazy(members, read)
        if _is_exorl(table):
            actions = np.roll(table["action"], -1, axis=0)
            return read_table(lazy(table, action=actions), options, needs_ends=False)
        return read_table(lazy(table, **_extras(table)), options, needs_ends=needs_ends)


def _is_exorl(table: Table) -> bool:
    """ExORL keeps each action beside the state that it led to, after a first one of zeros."""
    is_alike = {"action", "discount"} <= table.keys() and "actions" not in table
    return is_alike and not table["action"][:1].any()


def _extras(table: Table) -> dict[str, Any]:
    """Return what `write_npz` adds to OGBench's layout."""
    extras = {}
    if "goal_key" in table:
        extras[LABELS] = Labels(**json.loads(table[LABELS].item()) if LABELS in table else {})
    space: Any = None
    if "action_low" in table:
        low = table["action_low"]
        space = spaces.Box(low, table["action_high"], dtype=low.dtype)
    elif "action_n" in table:
        space = spaces.Discrete(table["action_n"].item(), start=table["action_start"].item())
    elif "action_nvec" in table:
        counts = table["action_nvec"]
        space = spaces.MultiDiscrete(counts, counts.dtype, start=table["action_start"])
    elif "action_binary" in table:
        space = spaces.MultiBinary(table["action_binary"].tolist())
    return extras | {"action_space": space}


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
                size = mapped.rows_per_block(shape) * math.prod(shape[1:])
                row, blocks = np.dtype((np.uint8, shape[1:])), iter(lambda: file.read(size), b"")
                return mapped.gather((np.frombuffer(block, row) for block in blocks), shape)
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
