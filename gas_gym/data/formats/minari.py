"""Minari's folders.

They are read here, and not by Minari, since Minari builds the env that a folder's metadata names
when a space is missing, and that imports whatever module the file asks for.
"""

import io
import math
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces

from gas_gym.data import arrays, mapped
from gas_gym.data.columns import Labels
from gas_gym.data.formats.hdf5 import open_child, read_array, read_tree
from gas_gym.data.formats.limits import Budget, check_entries, parsing, read_json
from gas_gym.data.options import Options
from gas_gym.data.rows import TERMINATIONS, Rows
from gas_gym.data.tables import marks
from gas_gym.data.tables.keys import LABELS
from gas_gym.errors import GASFileError, GASValueError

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
    stores = ("main_data.hdf5", "0/metadata.json")
    is_data = (folder / "metadata.json").exists() and any((folder / s).exists() for s in stores)
    return is_data or (folder / "data" / "metadata.json").exists()


def read_minari(
    folder: Path, options: Options, indices: Iterable[int] | None = None
) -> Iterator[dict[str, Any]]:
    """Yield the episodes of a dataset's folder, or of the `data` folder inside it."""
    from minari.serialization import deserialize_space

    data = folder / "data" if (folder / "data" / "metadata.json").exists() else folder
    if not (data / "metadata.json").is_file():
        raise GASFileError(f"{folder} is no Minari dataset: it has no data/metadata.json.")
    with parsing(folder, "a Minari dataset"):
        metadata = read_json(data / "metadata.json")
        leaves = {}
        if "observation_space" in metadata:
            leaves = _leaves(deserialize_space(metadata["observation_space"]))
            _check_readable(leaves)
        own = metadata.get(_OWN_METADATA, {})
        shared = {"goal_key": own.get("goal_key", "desired_goal")}
        shared[LABELS] = Labels(**own.get("labels", {}))
        if "action_space" in metadata:
            shared["action_space"] = deserialize_space(metadata["action_space"])
            arrays.check_action_space(shared["action_space"])

        budget = Budget(sum(path.stat().st_size for path in data.rglob("*")), options.max_bytes)
        indices = range(metadata["total_episodes"]) if indices is None else indices
        storage = metadata["data_format"]
        # What else to read of each episode, by its name in the table and its path in the store.
        saved = [*own.get("marks", ()), *["achieved_goals"] * own.get("achieved_goals", False)]
        extras = {key: key for key in marks.keys(options)} | {TERMINATIONS: "terminations"}
        extras |= {key: f"infos/{key}" for key in saved}
        goal_key = options.goal_key
        if storage == "hdf5":
            episodes = _hdf5_episodes(data, indices, budget, leaves, goal_key, extras)
        elif storage in ("arrow", "parquet"):
            episodes = _arrow_episodes(data, indices, budget, storage, leaves, goal_key, extras)
        else:
            raise GASValueError(f"The Minari format {storage!r} is not hdf5, arrow or parquet.")
        for episode in episodes:
            yield episode | shared
            budget.release_images()


def _leaves(space: spaces.Space, name: str = "observations") -> dict[str, spaces.Space]:
    if not isinstance(space, spaces.Dict):
        return {name: space}
    check_entries(name, depth=name.count("/") + 1, count=len(space))
    return {
        leaf_name: leaf
        for key, child in space.items()
        for leaf_name, leaf in _leaves(child, f"{name}/{key}").items()
    }


def _check_readable(leaves: dict[str, spaces.Space]) -> None:
    for name, space in leaves.items():
        if space.shape is None and not isinstance(space, spaces.Text):
            raise GASValueError(f"'{name}' is a {type(space).__name__}. Use arrays or a Dict.")


def _image_shape(leaves: dict[str, spaces.Space], name: str) -> tuple[int, ...] | None:
    """Return the shape of an entry's frames, if Minari would store them as JPEG."""
    from minari.dataset.minari_storage import is_image_space

    return leaves[name].shape if name in leaves and is_image_space(leaves[name]) else None


def _decode_jpegs(
    files: Iterable[Any], shape: tuple[int, ...], name: str, budget: Budget
) -> np.ndarray:
    """Return frames of `shape`, (rows, height, width[, colours]), from the bytes of each."""
    from PIL import Image

    def decode(file: Any) -> np.ndarray:
        with Image.open(io.BytesIO(file), formats=["JPEG"]) as image:
            if (image.height, image.width) != shape[1:3]:
                raise ValueError(f"a frame of '{name}' does not have the size of its space")
            return np.asarray(image).reshape(1, *shape[1:])

    budget.spend(name, shape, np.dtype("uint8"))
    return mapped.gather(map(decode, files), shape)


def _hdf5_episodes(
    data: Path,
    indices: Iterable[int],
    budget: Budget,
    leaves: dict[str, spaces.Space],
    goal_key: str | None,
    extras: dict[str, str],
) -> Iterator[dict[str, Any]]:
    def read(stored: h5py.Dataset, name: str, budget: Budget) -> np.ndarray:
        shape = _image_shape(leaves, name)
        if shape is None or stored.shape[1:] == shape:
            return read_array(stored, name, budget)
        # One row of bytes per file: of variable length, unless all are equally long.
        if stored.ndim > 1:
            budget.spend(name, stored.shape[1:], stored.dtype)
        n_rows = min(mapped.rows_per_block(stored.shape), 256)
        files = (file for block in mapped.blocks(stored, n_rows) for file in block)
        return _decode_jpegs(files, (len(stored), *shape), name, budget)

    with h5py.File(data / "main_data.hdf5", "r") as file:
        for index in indices:
            group = open_child(file, f"episode_{index}")
            episode = {
                key: read_tree(group, key, budget, goal_key, read)
                for key in ("observations", "actions")
            }
            for name, path in extras.items():
                with suppress(KeyError):  # One that is needed is reported with those that exist.
                    *parents, leaf = path.split("/")
                    episode[name] = read_tree(reduce(open_child, parents, group), leaf, budget)
            yield episode


def _arrow_episodes(
    data: Path,
    indices: Iterable[int],
    budget: Budget,
    storage: str,
    leaves: dict[str, spaces.Space],
    goal_key: str | None,
    extras: dict[str, str],
) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow as pa
        import pyarrow.dataset
    except ImportError as error:
        raise GASValueError(f"Reading {storage} needs: pip install 'gas_gym[arrow]'") from error

    def spend(kind: Any, name: str, n_rows: int) -> None:
        leaf = leaves.get(name)
        if pa.types.is_struct(kind):
            for field in kind:
                spend(field.type, f"{name}/{field.name}", n_rows)
        elif pa.types.is_string(kind):
            return
        elif pa.types.is_binary(kind) and _image_shape(leaves, name):
            return  # JPEG files, which are counted as they are decoded.
        elif (
            leaf is not None
            and leaf.dtype == np.uint8
            and width(kind) == math.prod(leaf.shape or ())
        ):
            budget.spend(name, (n_rows, *(leaf.shape or ())), np.dtype("uint8"), whole=True)
        else:
            budget.spend(name, (n_rows, width(kind)), np.dtype("uint8"))

    def width(kind: Any) -> int:
        """Return the bytes that one row of this type takes."""
        if pa.types.is_fixed_size_list(kind):
            return kind.list_size * width(kind.value_type)
        return math.ceil(kind.bit_width / 8)

    def decode(column: Any, name: str) -> Any:
        if arrays.is_goal(name.partition("/")[2], goal_key):
            return None
        if pa.types.is_binary(column.type):
            shape = (len(column), *(leaves[name].shape or ()))
            return _decode_jpegs((file.as_py() for file in column), shape, name, budget)
        if pa.types.is_struct(column.type):
            keys = [field.name for field in column.type]
            return {key: decode(column.field(key), f"{name}/{key}") for key in keys}
        if pa.types.is_fixed_size_list(column.type):
            shape = (leaves[name].shape or ()) if name in leaves else (-1,)
            return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), *shape)
        return column.to_numpy(zero_copy_only=False)

    for index in indices:
        folder = data / str(index)
        stored = pyarrow.dataset.dataset(folder, format=storage, ignore_prefixes=["metadata", "."])
        n_rows, roots = stored.count_rows(), {path.split("/")[0] for path in extras.values()}
        names = ["observations", "actions", *sorted(roots & set(stored.schema.names))]
        for name in names:
            spend(stored.schema.field(name).type, name, n_rows)
        table = stored.to_table(columns=names)
        table.validate(full=True)
        episode = {name: decode(table[name].combine_chunks(), name) for name in names}
        # Actions are padded to the length of the observations.
        steps = read_json(folder / "metadata.json")["total_steps"]
        for name in episode.keys() - {"observations", "infos"}:
            episode[name] = episode[name][:steps]
        yield episode | {TERMINATIONS: episode.pop("terminations", None)}


def write_minari(dataset: Rows, dataset_id: str) -> None:
    import minari

    folder = minari_folder(dataset_id) if isinstance(dataset_id, str) else None
    if folder is None:
        raise GASValueError(f"{dataset_id!r} is not a Minari id. Use one like 'lab/walks-v0'.")
    if folder.exists():
        raise GASFileError(f"The Minari dataset {dataset_id} exists at {folder}. Use another id.")
    action_space = dataset.action_space or _range_of_actions(dataset)
    observations = _nest(dataset.observations)
    own: dict[str, Any] = {
        "goal_key": dataset.goal_key,
        "achieved_goals": dataset.achieved_goals is not None,
    }
    own |= {"labels": vars(dataset.labels), "marks": list(dataset.marks)}
    try:
        with warnings.catch_warnings():
            # Minari warns about each optional field that is not given: author, env and so on.
            warnings.filterwarnings("ignore", category=UserWarning, module="minari")
            saved = minari.create_dataset_from_buffers(
                dataset_id,
                list(_episode_buffers(dataset, action_space)),
                observation_space=_space_of(observations),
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
        group = nested
        for parent in parents:
            group = group.setdefault(parent, {})
        group[leaf] = array[rows]
    return nested


def _space_of(observations: Any) -> spaces.Space:
    if isinstance(observations, dict):
        return spaces.Dict({key: _space_of(value) for key, value in observations.items()})
    low, high = (0, 255) if observations.dtype == np.uint8 else (-np.inf, np.inf)
    return spaces.Box(low, high, observations.shape[1:], observations.dtype)


def _range_of_actions(dataset: Rows) -> arrays.ActionSpace:
    taken = np.delete(dataset.actions, dataset.episode_ends - 1, axis=0)
    low, high = taken.min(axis=0), taken.max(axis=0)
    return spaces.Discrete(high - low + 1, start=low) if taken.ndim == 1 else spaces.Box(low, high)
