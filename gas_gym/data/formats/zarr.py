"""Diffusion Policy's zarr stores: arrays under data/, cut by meta/episode_ends."""

import zipfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from gas_gym.data.formats.hdf5 import Reader
from gas_gym.data.formats.limits import Budget, bytes_in, parsing
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows
from gas_gym.data.tables import marks
from gas_gym.data.tables.episodes import read_table
from gas_gym.data.tables.flags import RESETS
from gas_gym.data.tables.keys import ACTION_KEYS, OBSERVATION_KEYS, only_observation
from gas_gym.data.tables.lazy import Lazy, extended
from gas_gym.errors import GASValueError
from gas_gym.utils.extras import need_extra

MARKERS = (".zgroup", ".zarray", "zarr.json")
_ENDS = "meta/episode_ends"


def read_zarr(path: Path, options: Options) -> Rows:
    need_extra("zarr", "Reading zarr", "zarr")
    from zarr.storage import LocalStore, ZipStore

    with parsing(path, "a zarr store"):
        root, keys = _contents(path)
        if options.observation is None and not any(
            k.split("/")[0] in OBSERVATION_KEYS for k in keys
        ):
            taken = *(options.action or ACTION_KEYS), *marks.keys(options)
            others = [key for key in keys if key not in taken]
            options = replace(options, observation=only_observation(others))
        reader = Reader(Budget(bytes_in(path), options.max_bytes))
        store = LocalStore(path, read_only=True) if path.is_dir() else ZipStore(path, mode="r")
        with closing(store):
            resets = _resets(reader.array(_open(store, root + _ENDS), _ENDS), reader.budget)
            table = Lazy(keys, lambda key: reader.array(_open(store, f"{root}data/{key}"), key))
            return read_table(extended(table, **{RESETS: resets}), options)


def _contents(path: Path) -> tuple[str, list[str]]:
    """Return where the store starts, and its arrays.

    They are found by their files, since zarr would fail on the codec of one that nobody wants.
    """
    if path.is_dir():
        files = [each.relative_to(path).as_posix() for each in path.rglob("*")]
    else:
        with zipfile.ZipFile(path) as archive:
            files = archive.namelist()
    nodes = {str(file.parent) for file in map(PurePosixPath, files) if file.name in MARKERS}
    roots = sorted(node.removesuffix(_ENDS) for node in nodes if node.endswith(_ENDS))
    if len(roots) != 1:
        raise GASValueError(
            f"A zarr store is read in Diffusion Policy's layout: arrays under data/, and one "
            f"{_ENDS}. For another layout, open it with zarr and pass a mapping of its arrays."
        )
    data = f"{roots[0]}data/"
    groups = {node.rpartition("/")[0] for node in nodes}
    return roots[0], sorted(n.removeprefix(data) for n in nodes - groups if n.startswith(data))


def _open(store: Any, name: str) -> Any:
    import zarr
    from zarr.errors import UnknownCodecError

    try:
        stored = zarr.open_array(store, path=name, mode="r")
    except (UnknownCodecError, ValueError) as error:
        raise GASValueError(
            f"zarr cannot open {name!r} ({str(error)[:200]}). Register the codec that it needs, "
            "or store it as plain numbers."
        ) from error
    if "pickle" in str([stored.filters, stored.compressors, stored.serializer]).lower():
        raise GASValueError(f"{name!r} is pickled, and pickle can run code. Store plain numbers.")
    return stored


def _resets(ends: np.ndarray, budget: Budget) -> np.ndarray:
    if ends.ndim != 1 or ends.dtype.kind not in "iu" or not len(ends):
        raise GASValueError(f"{_ENDS} must be a list of whole row numbers.")
    if np.diff(ends.astype(np.int64), prepend=0).min() < 1:
        raise GASValueError(f"{_ENDS} must rise strictly.")
    budget.spend(_ENDS, (int(ends[-1]),), np.dtype(bool))
    resets = np.zeros(ends[-1], dtype=bool)
    resets[ends - 1] = True
    return resets
