"""The array types that every layer names, and converting observations to and from them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
Shape = tuple[int, ...]


def detached(values: Any) -> Any:
    """Return tensors and lists of them as arrays: from any device, in any float, with grad.

    A masked value becomes NaN.
    """
    if type(values) is np.ndarray:
        return values
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return np.ma.filled(values.astype(float), np.nan)
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        is_narrow = values.is_floating_point() and values.element_size() < 4
        return np.asarray(values.float() if is_narrow else values)
    first = values
    while isinstance(first, list | tuple) and first:
        first = first[0]
    is_wrapped = hasattr(first, "detach") or isinstance(first, np.ma.MaskedArray)
    return [detached(each) for each in values] if is_wrapped and first is not values else values


def copied(observation: Any) -> Any:
    """Return an array, or a dict of them, that its env cannot write to again."""
    if isinstance(observation, Mapping):
        return {key: copied(value) for key, value in observation.items()}
    return np.array(detached(observation))


def stacked(items: Sequence[Any]) -> Any:
    """Return arrays, or dicts of them, as one batch."""
    if isinstance(items[0], Mapping):
        return {key: stacked([item[key] for item in items]) for key in items[0]}
    return np.array(list(map(detached, items)))


def unbatch(batch: Any) -> list[Any]:
    """Return an array with a row for each observation, or a dict of them, as a list."""
    if not isinstance(batch, Mapping):
        return list(batch)
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
