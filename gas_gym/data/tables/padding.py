"""Finding the padding in episodes that were filled up to one length."""

from typing import Any

import numpy as np

from gas_gym.data import arrays
from gas_gym.data.tables.lazy import Lazy, Table
from gas_gym.utils.types import detached

_MASKS = ("mask", "masks", "attention_mask", "padding_mask", "is_pad")


def find(source: Lazy, table: Table, *, is_batch: bool) -> dict[str, Any]:
    """Return the source's mask, if it has one that could mark padding, as an entry for `table`."""
    actions = table["actions"]
    if not any(source.spelled(key) in source for key in (*_MASKS, "lengths")):
        return {}
    if not is_batch and np.nan_to_num(arrays.as_columns(actions)).any(axis=1).all():
        return {}  # With no blank row it is another kind of mask, which may be costly to read.
    name = source.first((*_MASKS, "lengths") if is_batch else _MASKS)
    mask = np.asarray(detached(source.find(name))) if name else np.array(None)
    if mask.dtype.kind not in "biuf":
        return {}
    if is_batch and mask.shape == actions.shape[:1]:
        return {"mask": np.arange(actions.shape[1]) < mask[:, None]} if name == "lengths" else {}
    mask = mask[..., 0] if mask.ndim > 1 + is_batch and mask.shape[-1] == 1 else mask
    state = arrays.first_entry(table["observations"])
    if mask.shape not in (actions.shape[: 1 + is_batch], state.shape[: 1 + is_batch]):
        return {}
    return {"mask" if is_batch and name == "mask" else "maybe_mask": mask != 0}


def real_rows(table: Table) -> np.ndarray:
    """Return which observations of (sequences, steps, ...) are not padding.

    Some libraries set a mask on the padding, and some call "not terminated" a mask too, so the
    side of it that is blank decides. Failing that, only a batch's `mask` is taken at its word.
    """
    state, actions = arrays.first_entry(table["observations"]), table["actions"]

    def observed(real: np.ndarray) -> np.ndarray:
        if real.shape == state.shape[:2]:
            return real
        return np.pad(real, [(0, 0), (0, 1)]) | np.pad(real, [(0, 0), (1, 0)])

    mask = table.get("mask", table.get("maybe_mask"))
    for real in () if mask is None else (mask, ~mask):
        padding = state[~observed(real)], actions[~real[:, : actions.shape[1]]]
        if real.any() and not any(np.nan_to_num(each).any() for each in padding):
            return observed(real)
    return observed(table.get("mask", np.ones(state.shape[:2], bool)))
