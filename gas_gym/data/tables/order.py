"""Putting rows in order, and ending episodes, by a column of episode labels and one of times."""

import unicodedata

import numpy as np

from gas_gym.data import arrays, mapped
from gas_gym.data.options import Options
from gas_gym.data.rows import warn_of_dropped
from gas_gym.data.tables.lazy import Table
from gas_gym.data.tables.missing import ONE_ROW_A_STEP
from gas_gym.errors import GASValueError

_GAP = 2.5  # In usual steps, so that jitter or one dropped row ends nothing.
_MOSTLY = 0.7


def arrange(table: Table, n_rows: int, options: Options) -> tuple[np.ndarray | None, np.ndarray]:
    """Return the rows to take, or None for all as they are, and which of them end an episode."""
    if not table.keys() & {"episode", "time"}:
        return None, np.zeros(n_rows, dtype=bool)
    rows, groups = labelled(table, n_rows, options)
    absent = np.bincount(rows, minlength=n_rows + 1) == 0
    absent[-1] = False
    if "time" in table:
        times = table["time"] if len(rows) == n_rows else table["time"][rows]
        order, cuts = _by_time(times.astype(np.float64), groups, options)
        rows = rows[order]
    else:
        cuts = groups[1:] != groups[:-1]
    ends = np.append(cuts, True) | absent[1:][rows]
    return None if len(rows) == n_rows and (rows[1:] > rows[:-1]).all() else rows, ends


def labelled(table: Table, n_rows: int, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that have their episode and their time, and a number for each's episode."""
    marks = {key: table[key] for key in ("episode", "time") if key in table}
    absent = np.zeros(n_rows, dtype=bool)
    for key, values in marks.items():
        absent |= _absent(values, getattr(options, key), n_rows, options)
    names = " and ".join(repr(getattr(options, key)) for key in marks)
    if absent.all():
        raise GASValueError(f"No row has a value for {names}. Name another column.")
    warn_of_dropped(np.flatnonzero(absent), f"they need a value for {names}")
    rows = np.flatnonzero(~absent)
    if "episode" not in marks:
        return rows, np.zeros_like(rows)
    return rows, _groups(mapped.keep(marks["episode"], ~absent), options)


def _absent(values: np.ndarray, name: str, n_rows: int, options: Options) -> np.ndarray:
    arrays.check_rows(values, name, n_rows)
    if values.ndim > 1:
        raise GASValueError(f"{name!r} has shape {values.shape}. Give one value per row.")
    if values.dtype.kind in "biuf":
        absent = ~np.isfinite(values)
    else:
        absent = ~values.astype(bool) if values.dtype == object else np.char.str_len(values) == 0
    if absent.any() and not options.split_at_missing:
        raise GASValueError(
            f"{name!r} is empty or NaN at row {absent.argmax()}, and in {absent.sum()} row(s) in "
            "all. Fill them in, or pass split_at_missing=True to leave them out and cut there."
        )
    return absent


def _groups(labels: np.ndarray, options: Options) -> np.ndarray:
    """Number the episodes. With no times to join its rows, a label that returns starts anew."""
    starts = np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))
    heads = labels[starts]
    if heads.dtype.kind not in "biuf":  # An accent may be a character of its own, or not.
        heads = np.array([unicodedata.normalize("NFC", str(head)) for head in heads])
    distinct, numbers = np.unique(heads, return_inverse=True)
    runs = np.cumsum(np.diff(numbers, prepend=numbers[0]) != 0)
    returns = len(distinct) <= runs[-1]
    if returns and options.time is None and 2 * (runs[-1] + 1) > len(labels):
        raise GASValueError(
            "The rows of different episodes are interleaved or shuffled. Pass time= to order "
            "them by a column." + options.advice(n_envs="If envs take turns, pass n_envs=.")
        )
    is_gathered = returns and options.time is not None
    return np.repeat(numbers if is_gathered else runs, np.diff(starts, append=len(labels)))


def _by_time(
    times: np.ndarray, groups: np.ndarray, options: Options
) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of the rows, and where one is not followed by the next."""
    order = np.argsort(groups, kind="stable")
    within = np.diff(groups[order]) == 0
    steps = np.diff(times[order])
    if not within.any():
        return order, ~within
    if (steps[within] < 0).any():
        by_time = np.lexsort((times, groups))
        if not restarts(steps[within], np.diff(times[by_time])[within]):
            order, steps = by_time, np.diff(times[by_time])
    inner = steps[within]
    if np.mean(inner == 0) > 1 - _MOSTLY:
        raise GASValueError(
            f"Many rows of one episode have the same {options.time!r}. {ONE_ROW_A_STEP} If the "
            "clock is too coarse, order the rows by a finer one."
            + options.advice(
                episode="If they are from several runs, pass episode=.",
                n_envs="If they are from several envs, pass n_envs=.",
            )
        )
    return order, ~within | (steps < 0) | (steps > _GAP * np.median(inner[inner > 0]))


def restarts(as_given: np.ndarray, when_sorted: np.ndarray) -> bool:
    """Tell a clock that starts again from rows out of order: sorting would crowd its rows."""
    if np.mean(as_given > 0) < _MOSTLY:
        return False
    least = 0.6 * np.quantile(as_given[as_given > 0], 0.25, method="lower")
    return np.sum(when_sorted < least) > np.sum((as_given >= 0) & (as_given < least)) + 1
