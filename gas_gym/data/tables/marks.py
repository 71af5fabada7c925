"""What a source says of each step: its cost, and whether it ended in failure."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from gas_gym.data import arrays, columns
from gas_gym.data.options import Options
from gas_gym.data.rows import COSTS, FAILURES, TERMINATIONS, Rows
from gas_gym.data.tables import flags
from gas_gym.data.tables.lazy import Table, has
from gas_gym.errors import GASValueError

_PROBES, _OTHERS, _MOST_COLUMNS = 128, 50_000, 64
# Terminations lie apart if this share of them are nearest to another, and this many times luck.
_APART, _TIMES_LUCK = 0.25, 4


def chosen(options: Options) -> dict[str, tuple[str, Any]]:
    """Return each mark's option, and what the user gave for it."""
    given = {COSTS: ("cost", options.cost), FAILURES: ("failure", options.failure)}
    return {mark: pair for mark, pair in given.items() if pair[1] is not None}


def keys(options: Options) -> list[str]:
    """Return the source's keys that the options name."""
    return [key.removeprefix("-") for _, key in chosen(options).values() if isinstance(key, str)]


def find(source: Table, options: Options) -> dict[str, Any]:
    found = {mark: source[mark] for mark in (COSTS, FAILURES, TERMINATIONS) if has(source, mark)}
    for mark, (option, name) in chosen(options).items():
        if not isinstance(name, str):
            continue
        sign, key = (-1.0, name[1:]) if name[:1] == "-" and not has(source, name) else (1.0, name)
        outer, _, inner = key.partition("/")
        holder, key = (source, key) if has(source, key) else (source.get(outer), inner)
        if not (isinstance(holder, Mapping) and has(holder, key)):
            known = [each for each in source if not str(each).startswith("gas_gym_")]
            raise GASValueError(
                f"{option}= has {name!r}, which the data lacks. Choose from: "
                f"{columns.listing(known)}."
            )
        found[mark] = sign * arrays.as_numbers(arrays.filled(holder[key]), name)
    return {mark: arrays.as_numbers(values, mark) for mark, values in found.items()}


def of_steps(table: Table, options: Options, *, is_episode: bool) -> dict[str, np.ndarray]:
    """Return a picked table's marks, with one value for each action."""
    steps, marks = len(table["actions"]), {}
    for mark in table.keys() & {COSTS, FAILURES, TERMINATIONS}:
        # An episode's infos begin with that of its reset.
        values = table[mark][1:] if len(table[mark]) == steps + 1 else table[mark]
        marks[mark] = _one_each(values, steps, mark.removeprefix("gas_gym_"))
    if (ended := flags.terminations(table, is_episode=is_episode)).size == steps > 0:
        marks[TERMINATIONS] = ended
    if options.ignore_terminals or options.one_trajectory:
        marks.pop(TERMINATIONS, None)
    return marks


def settled(rows: Rows, options: Options) -> Rows:
    """Apply the options that read the observations, and judge what the terminations mean."""
    marks = dict(rows.marks)
    for mark, (option, given) in chosen(options).items():
        if not isinstance(given, str):
            marks[mark] = _one_each(_computed(given, rows, option), len(rows.actions), option)
    ended = marks.pop(TERMINATIONS, None)
    if ended is not None and FAILURES not in marks and _lie_apart(rows, ended == 1):
        marks[FAILURES] = ended
    return replace(rows, marks=marks)


def _computed(given: Any, rows: Rows, option: str) -> Any:
    state = rows.observations
    if isinstance(given, Integral):
        (column,) = columns.indices(given, option, state, None)
        return _vectors(rows, slice(None))[:, column]
    try:
        return given(state, rows.actions)
    except TypeError as error:
        raise GASValueError(
            f"{option}= is called once, with all of the observations and all of the actions, and "
            f"must return a number for each row. It raised: {error}"
        ) from error


def _one_each(values: Any, steps: int, name: str) -> np.ndarray:
    values = np.asarray(values)
    if values.dtype.kind not in "biuf" or values.shape not in ((steps,), (steps, 1)):
        raise GASValueError(
            f"The data has {steps} steps, but its {name} has shape {values.shape} and dtype "
            f"{values.dtype}. Give one number for each step."
        )
    return arrays.as_float32(values.ravel())


def _vectors(rows: Rows, wanted: Any) -> np.ndarray:
    entries = sorted(arrays.entries(rows.observations).items())
    tables = [arrays.as_columns(each[wanted]) for _, each in entries if not arrays.is_image(each)]
    return np.hstack([np.empty((len(rows.actions[wanted]), 0)), *tables])


def _lie_apart(rows: Rows, ended: np.ndarray) -> bool:
    """Return whether episodes terminate in states that no others pass through.

    A crash does. Reaching the episode's own goal does not, and says nothing about the place.
    """
    lasts = rows.episode_ends - 1
    lasts, random = lasts[ended[lasts] | ended[lasts - 1]], np.random.default_rng(0)
    if len(lasts) < 2:
        return False
    # A stretch of whole episodes keeps the share of the rows that are last ones.
    count = min(len(ended), max(_OTHERS, lasts[:_PROBES][-1] + 1), 20 * _OTHERS)
    states, lasts = _vectors(rows, slice(count))[:, :_MOST_COLUMNS], lasts[lasts < count]
    states = ((states - states.mean(axis=0)) / states.std(axis=0).clip(min=1e-9)).astype("f4")
    starts, sizes = np.append(0, rows.episode_ends), np.square(states).sum(axis=1)
    sizes += np.float32(1e-4) * random.random(count, np.float32)  # It breaks ties fairly.
    nearest = []
    for row in random.permutation(lasts)[:_PROBES]:
        gaps = sizes - 2 * (states @ states[row])
        gaps[starts[np.searchsorted(starts, row, "right") - 1] : row + 1] = np.inf
        nearest.append(gaps.argmin())
    least = max(_APART, _TIMES_LUCK * len(lasts) / count)
    return bool(nearest and np.isin(nearest, lasts).mean() > min(least, 0.9))
