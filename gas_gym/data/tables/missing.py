"""Rows with a NaN or an empty cell: refusing them, or cutting their episodes there."""

from dataclasses import replace
from typing import Any

import numpy as np

from gas_gym.data import arrays, mapped
from gas_gym.data.rows import COSTS, Rows, warn_of_dropped
from gas_gym.data.tables.keys import called
from gas_gym.data.tables.lazy import Table
from gas_gym.errors import GASValueError

ONE_ROW_A_STEP = "If states and commands are logged on separate rows, join them with rate=."


def check_missing(rows: Rows, table: Table, *, may_split: bool) -> None:
    """Raise if a value is missing, unless cutting there is allowed and leaves something."""
    faults, kept, can_act = _faults(rows)
    if not faults:
        return
    # Cutting may leave nothing of a short episode, but it is no cure for rows that take turns.
    take_turns = (~kept & can_act).sum() > 1 and (kept & ~can_act).sum() > 1
    take_turns &= not (can_act[:-1] & kept[:-1] & kept[1:]).any()
    if may_split and not take_turns:
        return
    key, (array, is_bad) = next(iter(faults.items()))
    values = array[row := is_bad.argmax()].ravel()
    column = np.isfinite(arrays.as_float32(values)).argmin()
    names = {"observations": rows.labels.column_names, "actions": rows.labels.action_names}.get(key)
    name = names[column] if names else key.partition("/")[2] or called(table, key)
    found = "an empty cell or NaN" if np.isnan(values[column]) else arrays.TOO_LARGE
    advice = "Repair them, or pass split_at_missing=True to cut the episode there and go on."
    if take_turns:
        advice = f"No step has its state, its action and its next state. {ONE_ROW_A_STEP}"
    raise GASValueError(
        f"{name!r} has {found} at row {rows.source_rows(np.array([row]))[0]}; "
        f"{is_bad.sum()} row(s) are not finite. {advice}"
    )


def split_at_missing(rows: Rows) -> Rows:
    """Leave out the rows whose state is missing. One that lacks only its action ends an episode."""
    _, kept, can_act = _faults(rows)
    if not kept.any():
        raise GASValueError("Every row has an empty cell or NaN. Leave out the columns that do.")
    warn_of_dropped(rows.source_rows(np.flatnonzero(~kept)), "the state has an empty cell or NaN")
    ends = ~(rows.is_step() & can_act & np.append(kept[1:], False))
    return replace(
        rows,
        observations=arrays.map_entries(rows.observations, lambda _, e: mapped.keep(e, kept)),
        actions=rows.actions[kept],
        episode_ends=np.flatnonzero(ends[kept]) + 1,
        achieved_goals=None if rows.achieved_goals is None else rows.achieved_goals[kept],
        origins=rows.source_rows(np.flatnonzero(kept)),
        marks={mark: values[kept] for mark, values in rows.marks.items()},
    )


def _faults(rows: Rows) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
    """Return the faulty arrays with their bad rows, and which rows have a state and a step."""
    of_steps = {"actions": rows.actions, COSTS: rows.marks.get(COSTS)}
    content = arrays.entries(rows.observations) | {"achieved_goals": rows.achieved_goals} | of_steps
    faults: dict[str, Any] = {}
    has_state, has_step = np.ones((2, len(rows.actions)), bool)
    for key, array in content.items():
        if array is not None and not arrays.is_finite(array):
            # A last row's action is never taken.
            is_bad = arrays.bad_rows(array) & (rows.is_step() if key in of_steps else True)
            (has_step if key in of_steps else has_state)[is_bad] = False
            faults |= {key: (array, is_bad)} if is_bad.any() else {}
    return faults, has_state, has_step
