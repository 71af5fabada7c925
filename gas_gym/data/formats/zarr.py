"""Diffusion Policy's zarr stores: arrays under data/, cut by meta/episode_ends."""

import zipfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from gas_gym.data import arrays
from gas_gym.data.formats.hdf5 import Reader
from gas_gym.data.formats.limits import Budget
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows
from gas_gym.data.tables import marks
from gas_gym.data.tables.episodes import read_table
from gas_gym.data.tables.flags import RESETS
from gas_gym.data.tables.keys import ACTION_KEYS, OBSERVATION_KEYS, only_observation
from gas_gym.data.tables.lazy import Lazy, lazy
from gas_gym.errors import GASValueError
from gas_gym.utils.checks import need_extra

MARKERS = (".zgroup", ".zarray", "zarr.json")
_ENDS = "meta/episode_ends"


def read_zarr(path: Path, options: Options, budget: Budget) -> Rows:
    need_extra("zarr", "Reading zarr", "zarr")
    from zarr.storage import LocalStore, ZipStore

    (root, keys), reader = _contents(path), Reader(budget)
    if not (options.observation or any(key.split("/")[0] in OBSERVATION_KEYS for key in keys)):
        taken = *(options.action or ACTION_KEYS), *marks.keys(options)
        others = [key for key in keys if key not in taken]
        options = replace(options, observation=only_observation(others))
    store = LocalStore(path, read_only=True) if path.is_dir() else ZipStore(path, mode="r")
    with closing(store):
        ends = arrays.episode_lengths(reader.array(_open(store, root + _ENDS), _ENDS)).cumsum()
        budget.spend(_ENDS, (int(ends[-1]),))
        resets = np.zeros(ends[-1], dtype=bool)
        resets[ends - 1] = True
        table = Lazy(keys, lambda key: reader.array(_open(store, f"{root}data/{key}"), key))
        return read_table(lazy(table, **{RESETS: resets}), options)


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
