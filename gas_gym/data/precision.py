"""Choosing float32, unless it would round a column's motion away."""

from typing import Any

import numpy as np

from gas_gym.data import arrays

_LEVELS = 100  # A typical step should span this many float32 values.
# Nearer zero, float32 resolves 2e-7, and smaller steps are a simulator's jitter at rest.
_LEAST_MAGNITUDE = 4
_SAMPLE_ROWS = 2048
_SAMPLE_VALUES = 2**18


def needs_float64(array: np.ndarray) -> bool:
    """Tell whether a column moves in steps that are too fine for float32 at its magnitude.

    Example:
        >>> walk = np.arange(100) / 10
        >>> needs_float64(walk), needs_float64(5_300_000 + walk)
        (False, True)
    """
    if array.dtype != np.float64 or len(array) < 2:
        return False
    table = arrays.as_columns(array)
    count = max(min(_SAMPLE_ROWS, _SAMPLE_VALUES // table.shape[1]), 16)
    rows = np.arange(len(table) - 1)
    if len(rows) > count:
        rows = np.random.default_rng(0).choice(rows, count, replace=False)
    rows = rows[~(arrays.bad_rows(table[rows]) | arrays.bad_rows(table[rows + 1]))]
    if not len(rows):
        return False
    values = table[rows]
    magnitudes = np.median(np.abs(values), axis=0)
    is_rounded = (arrays.as_float32(values) != values).any(axis=0)
    for column in np.flatnonzero(is_rounded & (magnitudes >= _LEAST_MAGNITUDE)):
        steps = np.abs(table[rows + 1, column] - values[:, column])
        steps = steps[steps > max(1e-9, 1e-14 * magnitudes[column])]  # Above float64's own noise.
        if len(steps) and np.median(steps) < _LEVELS * np.spacing(np.float32(magnitudes[column])):
            return True
    return False


def settled(*parts: Any) -> list[Any]:
    """Round to float32 each entry of some observations that no part needs as float64."""
    entries = [item for part in parts for item in arrays.entries(part).items()]
    fine = {name for name, array in entries if needs_float64(array)}

    def rounded(name: str, array: np.ndarray) -> np.ndarray:
        return array if name in fine or array.dtype != np.float64 else arrays.as_float32(array)

    return [arrays.map_entries(part, rounded) for part in parts]
