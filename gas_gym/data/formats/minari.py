"""Minari's folders.

They are read here, and not by Minari, since Minari builds the env that a folder's metadata names
when a space is missing, and that imports whatever module the file asks for.
"""

import json
import math
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import reduce
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces

from gas_gym.data import arrays
from gas_gym.data.columns import Labels
from gas_gym.data.formats import limits
from gas_gym.data.formats.arrow import to_numpy
from gas_gym.data.formats.hdf5 import Reader, open_child
from gas_gym.data.options import Options
from gas_gym.data.rows import TERMINATIONS, Rows
from gas_gym.data.tables import pictures
from gas_gym.data.tables.keys import LABELS
from gas_gym.data.tables.lazy import Lazy, lazy
from gas_gym.errors import GASFileError, GASValueError
from gas_gym.utils.checks import need_extra

_OWN_METADATA = "gas_gym"


def minari_folder(dataset_id: str) -> Path | None:
    """Return where a Minari id is kept, whether or not it exists, or None if it is no id."""
    from minari.dataset.minari_dataset import DATASET_ID_RE
    from minari.storage.datasets_root_dir import get_dataset_path

    parts = DATASET_ID_RE.fullmatch(dataset_id)
    if parts is None or parts["version"] is None:
        return None
    try:
        return get_dataset_path(dataset_id)
    except OSError as error:
        raise GASFileError(
            f"Cannot use Minari's folder ({error}). Set MINARI_DATASETS_PATH to another."
        ) from error


def is_minari(folder: Path) -> bool:
    """A folder of logs may have a metadata.json too, but not Minari's data beside it."""
    stores = "main_data.hdf5", "0/metadata.json"
    is_data = (folder / "metadata.json").exists() and any((folder / s).exists() for s in stores)
    return is_data or (folder / "data" / "metadata.json").exists()


def episode_table(stored: Lazy, own: Iterable[str] = (), **shared: Any) -> Lazy:
    """Return an episode under the keys that we read. Those in `own` are among its infos."""
    # Its flags may be set whenever the goal is met, so they must not end anything.
    paths = {key: key for key in stored if key not in ("terminations", "truncations")}
    paths |= {key: f"infos/{key}" for key in own} | {TERMINATIONS: "terminations"}
    return lazy(Lazy(paths, lambda key: stored.find(paths[key])), **shared)


def read_minari(folder: Path, options: Options, indices: Iterable[int] | None) -> Iterator[Lazy]:
    """Yield the episodes of a dataset's folder, or of the `data` folder inside it."""
    from minari.serialization import deserialize_space

    data = folder / "data" if (folder / "data" / "metadata.json").exists() else folder
    if not (data / "metadata.json").is_file():
        raise GASFileError(f"{folder} is no Minari dataset: it has no data/metadata.json.")
    metadata = limits.read_json(data / "metadata.json")
    shapes, own = {}, metadata.get(_OWN_METADATA, {})
    if "observation_space" in metadata:
        shapes = dict(_shapes(deserialize_space(metadata["observation_space"])))
    shared = {"goal_key": own["goal_key"], LABELS: Labels(**own.get("labels", {}))} if own else {}
    if "action_space" in metadata:
        shared["action_space"] = deserialize_space(metadata["action_space"])
        arrays.check_action_space(shared["action_space"])
    infos = [*own.get("marks", ()), *["achieved_goals"] * own.get("achieved_goals", False)]
    budget = limits.Budget(limits.bytes_in(data), options.max_bytes)
    if (storage := metadata["data_format"]) not in ("hdf5", "arrow", "parquet"):
        raise GASValueError(f"The Minari format {storage!r} is not hdf5, arrow or parquet.")
    reader = Reader(budget, options.goal_key, keeps_floats=True)
    with h5py.File(data / "main_data.hdf5") if storage == "hdf5" else nullcontext() as file:
        for index in budget.each(range(metadata["total_episodes"]) if indices is None else indices):
            if file is None:
                stored = _arrow_episode(data / str(index), storage, shapes, reader)
            else:
                stored = reader.members(open_child(file, f"episode_{index}"))
            yield episode_table(stored, infos, **shared)


def _shapes(space: spaces.Space, name: str = "observations") -> Iterator[tuple[str, Any]]:
    """Yield the path and the shape of each entry of an observation."""
    if isinstance(space, spaces.Dict):
        limits.check_paths(name, space, depth=name.count("/"))
        for key, child in space.items():
            yield from _shapes(child, f"{name}/{key}")
    elif space.shape is None and not isinstance(space, spaces.Text):
        raise GASValueError(f"'{name}' is a {type(space).__name__}. Use arrays or a Dict.")
    else:
        yield name, space.shape


def _arrow_episode(folder: Path, storage: str, shapes: dict[str, Any], reader: Reader) -> Lazy:
    need_extra("arrow", f"Reading {storage}", "pyarrow")
    import pyarrow as pa
    import pyarrow.dataset

    stored = pyarrow.dataset.dataset(folder, format=storage, ignore_prefixes=["metadata", "."])
    n_rows, steps = stored.count_rows(), limits.read_json(folder / "metadata.json")["total_steps"]

    def leaves(fields: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
        for field in fields:
            name, kind = prefix + field.name, field.type
            yield from leaves(kind, f"{name}/") if pa.types.is_struct(kind) else [(name, kind)]

    def read(name: str) -> Any:
        kind, row = kinds[name], ()
        if arrays.is_goal(name.partition("/")[2], reader.goal_key) or pa.types.is_string(kind):
            return np.array(["(text)"])  # Neither is ever part of the state.
        if pa.types.is_fixed_size_list(kind):
            kind, row = kind.value_type, shapes.get(name, (kind.list_size,))
        if not pa.types.is_binary(kind):  # JPEG files are counted as they are decoded.
            size = getattr(kinds[name], "list_size", 1)
            shape = (n_rows, *row) if math.prod(row) == size else (n_rows, size)
            reader.budget.spend(name, shape, np.dtype(kind.to_pandas_dtype()), whole=True)
        column = stored.to_table({name: pyarrow.dataset.field(*name.split("/"))})[name]
        column.validate(full=True)
        values = pictures.decoded(to_numpy(column, name), name, reader.budget.spend)
        values = values if pa.types.is_binary(kind) else values.reshape(n_rows, *row)
        # What belongs to a step is padded to the length of the observations.
        return values if name.split("/")[0] in ("observations", "infos") else values[:steps]

    return Lazy(kinds := dict(leaves(stored.schema)), read)


def write_minari(dataset: Rows, dataset_id: str) -> None:
    import minari
    from minari.serialization import serialize_space

    folder = minari_folder(dataset_id) if isinstance(dataset_id, str) else None
    if folder is None:
        raise GASValueError(f"{dataset_id!r} is not a Minari id. Use one like 'lab/walks-v0'.")
    if folder.exists():
        raise GASFileError(f"The Minari dataset {dataset_id} exists at {folder}. Use another id.")
    action_space = dataset.action_space or _range_of_actions(dataset)
    _check_paths(list(dataset.observations) if isinstance(dataset.observations, dict) else [])
    space = _space_of(_nest(dataset.observations))
    own = {"goal_key": dataset.goal_key, "achieved_goals": dataset.achieved_goals is not None}
    own |= {"labels": dataset.labels.saved(), "marks": list(dataset.marks)}
    # The metadata lists the bounds of each pixel, and Minari adds a few fields of its own.
    metadata = json.dumps([serialize_space(space), serialize_space(action_space), own], indent=4)
    limits.check_metadata("Minari's metadata for entries this large", len(metadata) + 4096)
    try:
        with warnings.catch_warnings():
            # Minari warns about each optional field that is not given: author, env and so on.
            warnings.filterwarnings("ignore", category=UserWarning, module="minari")
            saved = minari.create_dataset_from_buffers(
                dataset_id,
                list(_episode_buffers(dataset, action_space)),
                observation_space=space,
                action_space=action_space,
                data_format="hdf5",
                jpeg_encoding=False,
            )
        saved.storage.update_metadata({_OWN_METADATA: own})
    except BaseException as error:
        # Half a dataset would load as a whole one, and would block its id.
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, OSError):
            raise GASFileError(f"Cannot write {folder}: {error}.") from error
        raise


def _check_paths(keys: list[str]) -> None:
    """Raise unless HDF5 can hold these entries, and they can be read back."""
    groups = {key[:at] for key in keys for at, letter in enumerate(key) if letter == "/"}
    limits.check_paths("observations", [*groups, *keys])
    for key in keys:
        if key in groups or "\0" in key or {"", "."} & set(key.split("/")):
            raise GASValueError(f"{key!r} cannot be a path in Minari's HDF5. Rename that entry.")


def _episode_buffers(dataset: Rows, space: arrays.ActionSpace) -> Iterator[Any]:
    from minari.data_collector import EpisodeBuffer

    actions = dataset.actions.reshape(-1, *(space.shape or ())).astype(space.dtype, copy=False)
    goals = dataset.achieved_goals
    for start, end in zip([0, *dataset.episode_ends], dataset.episode_ends, strict=False):
        steps = end - start - 1
        # An info tells of the step that led to its state.
        infos = {mark: np.roll(values[start:end], 1) for mark, values in dataset.marks.items()}
        yield EpisodeBuffer(
            observations=_nest(dataset.observations, slice(start, end)),
            actions=actions[start : end - 1],
            rewards=[0.0] * steps,
            terminations=[False] * steps,
            truncations=[False] * (steps - 1) + [True],
            infos=infos if goals is None else infos | {"achieved_goals": goals[start:end]},
        )


def _nest(observations: arrays.Observations, rows: slice = slice(None)) -> Any:
    """Return some rows, with keys split at "/" again, as HDF5 would split them."""
    if not isinstance(observations, dict):
        return observations[rows]
    nested: dict[str, Any] = {}
    for key, array in observations.items():
        *parents, leaf = key.split("/")
        group = reduce(lambda outer, name: outer.setdefault(name, {}), parents, nested)
        group[leaf] = array[rows]
    return nested


def _space_of(observations: Any) -> spaces.Space:
    if isinstance(observations, dict):
        return spaces.Dict({key: _space_of(value) for key, value in observations.items()})
    low, high = (0, 255) if observations.dtype == np.uint8 else (-np.inf, np.inf)
    return spaces.Box(low, high, observations.shape[1:], observations.dtype)


def _range_of_actions(dataset: Rows) -> arrays.ActionSpace:
    taken = dataset.taken()
    low, high = taken.min(axis=0), taken.max(axis=0)
    return spaces.Discrete(high - low + 1, start=low) if taken.ndim == 1 else spaces.Box(low, high)
