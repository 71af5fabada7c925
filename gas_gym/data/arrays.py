"""Turning recorded values into the arrays that a Dataset holds."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from gas_gym.data import mapped
from gas_gym.errors import GASValueError, GASWarning
from gas_gym.utils.types import detached

Observations = np.ndarray | dict[str, np.ndarray]
ActionSpace = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary

TOO_LARGE = "inf (or a value too large for float32)"
_MIN_IMAGE_SIDE = 8  # Smaller uint8 arrays are grids of symbols.


def is_image(array: np.ndarray) -> bool:
    """Tell whether the rows of `array` are pictures, or stacks of them.

    Example:
        >>> [is_image(np.zeros(shape, np.uint8)) for shape in [(1, 64, 64, 3), (1, 7, 7, 3)]]
        [True, False]
    """
    return holds_images(array.shape, array.dtype)


def holds_images(shape: Sequence[int], dtype: np.dtype | None) -> bool:
    """`is_image` for an array that is only declared."""
    sides = sum(length >= _MIN_IMAGE_SIDE for length in shape[1:])
    return dtype == np.uint8 and len(shape) <= 5 and sides >= 2


def entries(observations: Observations) -> dict[str, np.ndarray]:
    """Return each array under the name that it has in files and messages."""
    if isinstance(observations, dict):
        return {f"observations/{key}": array for key, array in observations.items()}
    return {"observations": observations}


def map_entries(observations: Observations, function: Callable[[str, Any], Any]) -> Any:
    """Apply `function` to each name and array that `entries` gives."""
    done = [function(*entry) for entry in entries(observations).items()]
    return dict(zip(observations, done, strict=True)) if isinstance(observations, dict) else done[0]


def first_entry(observations: Observations) -> np.ndarray:
    return next(iter(entries(observations).values()))


def vector_tables(observations: Observations) -> list[np.ndarray]:
    """Return each entry that is no image, with shape (rows, columns)."""
    return [as_columns(each) for each in entries(observations).values() if not is_image(each)]


def row_shapes(observations: Observations) -> Any:
    return map_entries(observations, lambda _, array: array.shape[1:])


def check_fit(first: Observations, part: Observations, index: int) -> None:
    """Raise unless the rows of part number `index` can follow those of the first."""
    if row_shapes(part) != row_shapes(first):
        raise GASValueError(
            f"The data does not fit together: rows have shape {row_shapes(first)} in "
            f"part 0 and {row_shapes(part)} in part {index}. Use data from one env."
        )
    if len({tuple(is_image(v) for _, v in sorted(entries(e).items())) for e in (first, part)}) > 1:
        raise GASValueError(
            f"The data does not fit together: of parts 0 and {index}, only one has its images as "
            "uint8. Give images as uint8 throughout."
        )


def combine(parts: Sequence[Any], function: Callable[[list[np.ndarray]], np.ndarray]) -> Any:
    """Apply `function` to a list of arrays, or key by key to a list of dicts of arrays."""
    for index, part in enumerate(parts):
        check_fit(parts[0], part, index)
    named = [entries(part) for part in parts]
    return map_entries(parts[0], lambda name, _: function([part[name] for part in named]))


def as_array(values: Any) -> np.ndarray:
    """`np.asarray`, also for tensors on any device. Masked cells become NaN."""
    if isinstance(values, list | tuple) and np.ma.MaskedArray in set(map(type, values)):
        values = np.ma.array(values)
    if np.ma.is_masked(values) and values.dtype.kind in "biuf":
        return values.astype(np.promote_types(values.dtype, np.float32)).filled(np.nan)
    return np.asarray(detached(values))


def as_numbers(values: Any, name: str) -> np.ndarray:
    """Return `values` as a real-valued array with a first axis of rows."""
    try:
        array = as_array(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise GASValueError(
            f"'{name}' is not an array with rows of one shape. If it holds episodes of different "
            "lengths, pass a list with a mapping for each episode."
        ) from error
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise GASValueError(
            f"'{name}' must be an array of numbers with one row per step, but it has dtype "
            f"{array.dtype} and shape {array.shape}."
        )
    if 0 in array.shape[1:]:
        raise GASValueError(f"'{name}' has shape {array.shape}, so its rows hold nothing.")
    return array


def as_float32(array: np.ndarray) -> np.ndarray:
    # What overflows becomes inf, which check_finite reports with its row.
    with np.errstate(over="ignore", invalid="ignore"):
        return np.ascontiguousarray(array, dtype=np.float32)


def as_floats(array: np.ndarray) -> np.ndarray:
    """Return float32 where that holds every value of the dtype, and otherwise float64."""
    if np.can_cast(array.dtype, np.float32):
        return as_float32(array)
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, dtype=np.float64)


def as_columns(array: np.ndarray) -> np.ndarray:
    """Return `array` with shape (rows, columns)."""
    return array.reshape(len(array), int(np.prod(array.shape[1:])))


def is_finite(array: np.ndarray) -> bool:
    """Tell whether float32 holds every value."""
    # min and max carry NaN and inf through, with no temporary the size of the data.
    is_exact = array.size == 0 or array.dtype.kind != "f"
    return is_exact or not bad_rows(np.array([array.min(), array.max()])).any()


def bad_rows(array: np.ndarray) -> np.ndarray:
    return ~np.isfinite(as_float32(as_columns(array))).all(axis=1)


def check_finite(array: np.ndarray, name: str) -> None:
    if is_finite(array):
        return
    rows = np.flatnonzero(bad_rows(array))
    found = "NaN" if np.isnan(array[rows[0]]).any() else TOO_LARGE
    raise GASValueError(
        f"'{name}' has {found} at row {rows[0]}; {len(rows)} row(s) are not finite. "
        "Repair them, or leave their episodes out."
    )


def check_rows(array: np.ndarray, name: str, n_rows: int) -> None:
    if len(array) != n_rows:
        raise GASValueError(
            f"'{name}' has {len(array)} rows, but there are {n_rows} observations. "
            "Give every array one row per step."
        )


def check_lengths(named: Mapping[str, Any], what: str) -> None:
    lengths = {key: len(array) for key, array in named.items()}
    if len(set(lengths.values())) > 1:
        raise GASValueError(f"{what} differ in their number of rows: {lengths}.")


def episode_lengths(episode_ends: Any) -> np.ndarray:
    ends = as_numbers(episode_ends, "episode_ends")
    if ends.ndim != 1 or ends.dtype.kind not in "iu" or not len(ends):
        raise GASValueError("'episode_ends' must be a list of whole row numbers.")
    if (lengths := np.diff(ends.astype(np.int64), prepend=0)).min() < 1:
        raise GASValueError("'episode_ends' must rise strictly.")
    return lengths


def as_mark(values: Any, name: str, n_steps: int) -> np.ndarray:
    """Return a cost or a flag for each step, as a new array."""
    values = as_array(values)
    if values.dtype.kind not in "biuf" or values.shape not in ((n_steps,), (n_steps, 1)):
        raise GASValueError(
            f"The data has {n_steps} steps, but its {name} has shape {values.shape} and dtype "
            f"{values.dtype}. Give one number for each step."
        )
    return as_float32(values.flatten())


def as_declared(values: Any, name: str) -> Any:
    """`as_numbers`, but images stay where they are."""
    # Told by their shape and dtype, since an array on disk must not be read whole.
    is_declared = isinstance(getattr(values, "dtype", 0), np.dtype) and not np.ma.is_masked(values)
    return values if is_declared and is_image(values) else as_numbers(values, name)


def as_inputs(array: Any) -> np.ndarray:
    """Return float rows of at least one column; uint8 images stay as they are."""
    if is_image(array) and array.size:
        if isinstance(array, np.ndarray) and array.flags.c_contiguous:
            return mapped.watched(array) if isinstance(array, np.memmap) else np.asarray(array)
        return mapped.gather(mapped.blocks(array), array.shape)
    if array.dtype == np.uint8 and array.ndim > 3:
        return np.ascontiguousarray(array)
    return as_floats(array[:, None] if array.ndim == 1 else array)


def as_goals(values: Any, name: str, n_rows: int) -> np.ndarray:
    goals = as_declared(values, name)
    if is_image(goals):
        raise GASValueError(
            f"'{name}' gives images, of shape {goals.shape[1:]}. Leave it out: a goal that is an "
            "image is matched to the images in the state."
        )
    goals = as_floats(as_columns(goals))
    check_rows(goals, name, n_rows)
    return goals


def is_under(key: str, parent: str) -> bool:
    """Tell whether a flattened key is `parent` or was nested in it."""
    return key == parent or key.startswith(f"{parent}/")


def is_goal(key: str, goal_key: str | None) -> bool:
    """Tell whether a flattened key holds the goal, which is never part of the state."""
    return is_under(key, "desired_goal") or (goal_key is not None and is_under(key, goal_key))


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return a nested mapping as a flat dict, its keys joined with "/"."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_text(values: Any) -> bool:
    """Tell whether an entry is a string, or a string for each row."""
    if isinstance(values, np.ndarray) and values.dtype != object:
        return values.dtype.kind in "SUT"
    if isinstance(values, list | tuple | np.ndarray):
        cells = values.flat if isinstance(values, np.ndarray) else values
        values = next((cell for cell in cells if cell is not None), None)
    return isinstance(values, str | bytes)


def warn(message: str) -> None:
    warnings.warn(message, GASWarning, stacklevel=2)


def warn_of_text(names: Sequence[str]) -> None:
    warn(f"Text is not learned from, so it is set aside: {', '.join(map(repr, names))}.")


def by_key(values: Any, name: str) -> Any:
    """Return a list of mappings as a flat dict of lists, and anything else as it is."""
    if not (isinstance(values, list | tuple) and values and isinstance(values[0], Mapping)):
        return values
    steps = [flatten(step) if isinstance(step, Mapping) else {} for step in values]
    if any(step.keys() != steps[0].keys() for step in steps):
        raise GASValueError(f"The steps of '{name}' do not all have the same keys.")
    return {key: [step[key] for step in steps] for key in steps[0]}


def as_entries(values: Any, name: str, goal_key: str | None) -> Any:
    """Return an array, or a flat dict of arrays without the goal and without text."""
    if not isinstance(values := by_key(values, name), Mapping):
        return as_declared(values, name)
    flat = flatten(values)
    keys = [key for key in sorted(flat) if not is_goal(key, goal_key)]
    text = [key for key in keys if is_text(flat[key])]
    if keys == text:
        raise GASValueError(f"'{name}' holds no state: its keys are {sorted(flat)}.")
    if text:
        warn_of_text(text)
    return {key: as_declared(flat[key], f"{name}/{key}") for key in keys if key not in text}


def as_observations(values: Any, name: str, goal_key: str | None) -> Observations:
    """Return an array, a nested mapping or a list of mappings as inputs, without the goal."""
    values = as_entries(values, name, goal_key)
    if isinstance(values, dict):
        check_lengths(values, f"The entries of '{name}'")
    return map_entries(values, lambda _, array: as_inputs(array))


def check_action_space(space: object) -> None:
    if space is not None and not isinstance(space, ActionSpace):
        kinds = "a Box, a Discrete, a MultiDiscrete or a MultiBinary"
        raise GASValueError(f"The action space must be {kinds}, not {space!r}.")


def choices(space: ActionSpace | None) -> tuple[np.ndarray, np.ndarray] | None:
    """Return each column's lowest and highest choice, or None if actions are continuous."""
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, int).ravel(), np.ones(space.shape, int).ravel()
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        low = np.ravel(space.start).astype(np.int64)
        return low, low + np.ravel(counts).astype(np.int64) - 1
    return None


def as_actions(actions: np.ndarray, last_rows: np.ndarray, space: ActionSpace | None) -> np.ndarray:
    """Return actions as a Dataset holds them, zero on `last_rows`."""
    check_action_space(space)
    actions = as_columns(actions)
    if any(actions[last_rows].tobytes()):  # By bytes, so that -0.0 is cleared too.
        actions = actions.copy()
        actions[last_rows] = 0
    width = actions.shape[1]
    if space is not None and width != int(np.prod(space.shape or ())):
        raise GASValueError(f"An action has {width} column(s), which does not fit {space}.")
    check_finite(actions, "actions")
    if bounds := choices(space):
        outside = ((actions < bounds[0]) | (actions > bounds[1]) | (actions % 1 != 0)).any(axis=1)
        indices = actions[:, 0] if isinstance(space, spaces.Discrete) else actions
        outside[last_rows] = False
        if outside.any():
            row = outside.argmax()
            raise GASValueError(f"The action is {indices[row]} at row {row}, outside {space}.")
        return np.ascontiguousarray(indices, dtype=np.int64)
    if space is None and width == 1 and actions.dtype.kind != "f":
        return np.ascontiguousarray(actions[:, 0], dtype=np.int64)
    return as_float32(actions)
