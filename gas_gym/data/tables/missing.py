"""Rows with a NaN or an empty cell: refusing them, or cutting their episodes there."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gas_gym.data import arrays, mapped
from gas_gym.data.columns import Names
from gas_gym.data.rows import COSTS, Rows
from gas_gym.errors import GASValueError

_OF_STEPS = "actions", "cost"


def refuse_missing(rows: Rows) -> None:
    for name, array, names, is_bad in _faults(rows):
        row = is_bad.argmax()
        values = array[row].ravel()
        column = np.isfinite(arrays.as_float32(values)).argmin()
        found = "an empty cell or NaN" if np.isnan(values[column]) else arrays.TOO_LARGE
        raise GASValueError(
            f"{names[column] if names else name!r} has {found} at row "
            f"{rows.source_rows(np.array([row]))[0]}; {is_bad.sum()} row(s) are not finite. "
            "Repair them, or pass split_at_missing=True to cut the episode there and go on."
        )


def split_at_missing(rows: Rows) -> Rows:
    """Leave out the rows whose state is missing. One that lacks only its action ends an episode."""
    kept = np.ones(len(rows.actions), dtype=bool)
    ends = ~kept
    ends[rows.episode_ends - 1] = True
    for name, _, _, is_bad in _faults(rows):
        ends |= is_bad
        if name not in _OF_STEPS:
            kept &= ~is_bad
    if not kept.any():
        raise GASValueError("Every row has an empty cell or NaN. Leave out the columns that do.")
    ends[:-1] |= ~kept[1:]
    return replace(
        rows,
        observations=arrays.combine([rows.observations], lambda one: mapped.keep(one[0], kept)),
        actions=rows.actions[kept],
        episode_ends=np.flatnonzero(ends[kept]) + 1,
        achieved_goals=None if rows.achieved_goals is None else rows.achieved_goals[kept],
        origins=rows.source_rows(np.flatnonzero(kept)),
        ends_added=False,
        marks={mark: values[kept] for mark, values in rows.marks.items()},
    )


def _faults(rows: Rows) -> Iterator[tuple[str, np.ndarray, Names | None, np.ndarray]]:
    """Yield each array that has bad rows: its name, itself, its columns' names and those rows."""
    content = arrays.entries(rows.observations) | {"actions": rows.actions}
    if rows.achieved_goals is not None:
        content["achieved_goals"] = rows.achieved_goals
    if COSTS in rows.marks:
        content["cost"] = rows.marks[COSTS]
    names = {"observations": rows.labels.column_names, "actions": rows.labels.action_names}
    for name, array in content.items():
        if array.dtype.kind == "f" and not arrays.is_finite(array):
            is_bad = arrays.bad_rows(array)
            if name in _OF_STEPS:
                is_bad[rows.episode_ends - 1] = False  # These are never taken.
            if is_bad.any():
                yield name, array, names.get(name), is_bad
