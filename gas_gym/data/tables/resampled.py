"""A table whose columns come on different rows, turned into one with a row for each step."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gas_gym.data import arrays, mapped
from gas_gym.data.options import Options
from gas_gym.data.rows import COSTS, FAILURES
from gas_gym.data.streams.clock import Clock, Timeline
from gas_gym.data.tables import flags, order
from gas_gym.data.tables.keys import called, settings
from gas_gym.data.tables.lazy import Table
from gas_gym.errors import GASValueError

# A name, the array that it is in, its columns there, and whether each row has their values.
_Stream = tuple[str, str, Any, np.ndarray]


def resampled(table: Table, options: Options) -> Table:
    """Return a picked table at `rate=`, or as it is without that option."""
    if options.rate is None:
        return table
    if "time" not in table or "next_observations" in table:
        raise GASValueError(
            "rate= needs time=, the column of each row's time in seconds, and rows that hold no "
            "next observations."
        )
    n_rows, is_dict = len(table["time"]), isinstance(table["observations"], dict)
    data = arrays.entries(table["observations"])
    data |= {key: table[key] for key in ("achieved_goals", "actions") if key in table}
    marks = {key: np.nan_to_num(table[key]).ravel() for key in (COSTS, FAILURES) if key in table}
    for key, array in (data | marks).items():
        arrays.check_rows(array, called(table, key), n_rows)
    streams = [stream for key in data for stream in _streams(table, key, data[key])]
    is_choice = table["is_whole"] or arrays.choices(table["action_space"]) is not None
    is_exact = np.array(is_choice or data["actions"].dtype.kind != "f")
    row_bytes = sum(each[:1].nbytes for each in data.values() if not arrays.is_image(each))

    timeline = Timeline(options.max_gap, options.max_bytes)
    taken: list[list[np.ndarray]] = [[] for _ in streams]
    sums: dict[str, list[np.ndarray]] = {key: [] for key in marks}
    ends = []
    for rows in _runs(table, streams[0][3], options):
        times = (table["time"][rows] - table["time"][rows[0]]).astype(np.float64)
        sensors = {name: times[has[rows]] for name, key, _, has in streams if key != "actions"}
        commands = [times[has[rows]] for _, key, _, has in streams if key == "actions"]
        clock = Clock.set_by(list(sensors.values()), options.rate)
        ticks, is_last = timeline.episodes(clock, sensors, commands, row_bytes)
        if not len(ticks):
            continue
        ends.append(is_last)
        for (_, key, columns, has), found in zip(streams, taken, strict=True):
            own, when = rows[has[rows]], times[has[rows]]
            if key == "actions":
                values = arrays.as_columns(data[key][own])[:, columns].astype(np.float64)
                found.append(clock.commanded(when, values, ticks, is_exact))
            else:
                found.append(own[clock.latest(when, ticks)])
        for key, values in marks.items():
            totals = np.append(0, values[rows].cumsum(dtype=np.float64))
            steps = clock.ticks_after(times + 2e-6) - 1
            before, after = (np.searchsorted(steps, each) for each in (ticks, ticks + 1))
            sums[key].append(totals[after] - totals[before])
    timeline.report(count := sum(map(len, ends)))

    done = {key: np.concatenate(each) for key, each in sums.items()}
    for (_, key, columns, _), found in zip(streams, taken, strict=True):
        array, picked = data[key], np.concatenate(found)
        if columns is None:
            done[key] = mapped.take(array, picked)
            continue
        if key not in done:
            done[key] = np.empty((count, *array.shape[1:]), array.dtype)
        values = picked if key == "actions" else arrays.as_columns(array)[np.ix_(picked, columns)]
        arrays.as_columns(done[key])[:, columns] = values
    if is_dict:
        done["observations"] = arrays.map_entries(table["observations"], lambda n, _: done.pop(n))
    labels = replace(table["labels"], period=1 / options.rate)
    return settings(table) | done | {flags.RESETS: np.concatenate(ends), "labels": labels}


def _streams(table: Table, key: str, array: np.ndarray) -> Iterator[_Stream]:
    """Yield the columns of an array that have their values in the same rows."""
    name = key.partition("/")[2] or called(table, key)
    if array.dtype.kind != "f" and key != "actions":
        yield name, key, None, np.ones(len(array), bool)
        return
    labels = table["labels"]
    names = {"observations": labels.column_names, "actions": labels.action_names}.get(key)
    has, alike = ~np.isnan(arrays.as_columns(array)).T, dict[bytes, list[int]]()
    for column, rows in enumerate(has):
        alike.setdefault(np.packbits(rows).tobytes(), []).append(column)
    for first, *others in alike.values():
        own = names[first] if names else name if len(alike) == 1 else f"{name}[{first}]"
        if not has[first].any():
            raise GASValueError(f"{own!r} is empty in every row. Leave it out.")
        yield own, key, [first, *others], has[first]


def _runs(table: Table, has_sensor: np.ndarray, options: Options) -> Iterator[np.ndarray]:
    """Yield the rows of each run in order of time."""
    times = table["time"]
    rows, groups = order.labelled(table, len(times), options)
    # A flag that is a column of its own is empty on the other columns' rows.
    filled = {key: np.nan_to_num(table[key]) for key in flags.KEYS if key in table}
    is_last = flags.flagged_ends({**table, **filled}, np.zeros(len(times), bool), options)
    by_group = np.argsort(groups, kind="stable")
    rows = rows[by_group]
    cuts = (np.diff(groups[by_group]) != 0) | is_last[rows[:-1]]
    for run in np.split(rows, np.flatnonzero(cuts) + 1):
        own = times[run[has_sensor[run]]].astype(np.float64)
        steps, starts = np.diff(own), np.zeros(0, int)
        if (steps < 0).any() and order.restarts(steps, np.diff(np.sort(own))):
            falls = -np.diff(times[run].astype(np.float64))
            starts = np.flatnonzero(falls > -steps[steps < 0].max() / 2) + 1
        for part in np.split(run, starts):
            yield part[np.argsort(times[part], kind="stable")]
