"""Checking the arrays that a caller gives, and laying them out as rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gas_gym.errors import GASValueError
from gas_gym.utils.types import Floats, Mask, Shape, detached


def lookup(observation: Mapping[str, Any], key: str) -> Any:
    """Return the entry at `key`, where "a/b" means `observation["a"]["b"]`, or None."""
    if key in observation:
        return observation[key]
    outer, _, inner = key.partition("/")
    nested = observation.get(outer)
    return lookup(nested, inner) if isinstance(nested, Mapping) else None


def as_numbers(
    value: Any, what: str, origin: np.ndarray | None = None, blank: Mask | None = None
) -> Floats:
    """Return `value` less `origin` and with 0 at `blank`, as finite float32, or raise."""
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict):
        raise GASValueError(
            f"The {what} is a pair (observation, info), as `env.reset()` returns. "
            "Unpack it first: `observation, info = env.reset()`."
        )
    try:
        value = detached(value)
        # A shape that does not fit is left for the caller to report.
        if origin is not None and np.shape(value)[-origin.ndim :] in (origin.shape, ()):
            value = np.asarray(value, dtype=np.float64) - origin
        array = np.asarray(value, dtype=np.float32)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise GASValueError(
            f"The {what} must be an array of numbers, not {type(value).__name__}."
        ) from error
    if blank is not None and (array.shape[-blank.ndim :] == blank.shape or blank.size == 1):
        array = np.where(blank.item() if blank.size == 1 else blank, np.float32(0), array)
    if not np.isfinite(array).all():
        raise GASValueError(
            f"The {what} holds NaN, infinity or a masked value. Check the env or sensor it is from."
        )
    return array


def by_name(values: Mapping[str, Any], names: Sequence[str], what: str) -> np.ndarray:
    """Return the named numbers, or columns of them, side by side."""
    if missing := [name for name in names if name not in values]:
        raise GASValueError(f"The {what} lacks {missing}. The agent's columns are {list(names)}.")
    try:
        columns = [np.asarray(detached(values[name]), np.float64) for name in names]
        return np.stack(np.broadcast_arrays(*columns), axis=-1)
    except (TypeError, ValueError) as error:
        raise GASValueError(
            f"The {what} must give one number for each of {list(names)}, or equally many for each."
        ) from error


def as_rows(array: Floats, shape: Shape) -> tuple[Floats, bool] | None:
    """Return one item or a batch as (rows, whether a batch); None if `shape` does not fit."""
    # The data holds a Discrete entry as a column, but an env gives it as a whole number.
    is_bare = shape == (1,) and array.shape != shape and array.ndim < 2
    if is_bare and (array.ndim == 0 or not (array % 1).any()):
        return array.reshape(-1, 1), array.ndim == 1
    batched = array.shape != shape
    if batched and (array.ndim == 0 or array.shape[1:] != shape):
        return None
    return array.reshape(-1, math.prod(shape)), batched


def join_batches(parts: list[tuple[Floats, bool]], what: str) -> tuple[Floats, bool]:
    """Put the rows of a state's entries side by side."""
    if len(parts) == 1:
        return parts[0]
    if len({len(rows) for rows, _ in parts}) > 1:
        raise GASValueError(f"The {what}'s entries have different batch sizes. Batch them alike.")
    states = np.concatenate([rows for rows, _ in parts], axis=1)
    return states, any(batched for _, batched in parts)
