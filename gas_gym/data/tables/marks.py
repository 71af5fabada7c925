"""What a source says of each step: its cost, and whether it ended in failure."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from gas_gym.data import arrays, columns
from gas_gym.data.options import Options
from gas_gym.data.rows import COSTS, FAILURES, TERMINATIONS, Rows
from gas_gym.data.tables import flags
from gas_gym.data.tables.lazy import Lazy, Table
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


def find(source: Lazy, options: Options, episode_steps: int | None) -> dict[str, Any]:
    """Return a source's marks. `episode_steps` is its length, if it is one episode."""
    found = {mark: source.find(mark) for mark in (COSTS, FAILURES, TERMINATIONS)}
    if episode_steps and source.find("terminated") is not None:
        # Each may be one flag for the whole episode, as d3rlpy's is.
        last = (np.ravel(source.find(key))[-1:] for key in ("terminated", "truncated", "success"))
        ended, *excuses = ((each == 1).any() for each in last)
        found[TERMINATIONS] = (np.arange(episode_steps, 0, -1) == 1) & (ended and not any(excuses))
    for mark, (option, name) in chosen(options).items():
        found[mark] = None
        if isinstance(name, str):
            sign, key = (-1.0, name[1:]) if name[:1] == "-" and name not in source else (1.0, name)
            found[mark] = sign * arrays.as_numbers(source.need(key, option, options), name)
    return {mark: arrays.as_numbers(v, mark) for mark, v in found.items() if v is not None}


def of_steps(table: Table, options: Options, *, is_episode: bool) -> dict[str, np.ndarray]:
    """Return a picked table's marks, with one value for each action."""
    steps, marks = len(table["actions"]), {}
    for mark in table.keys() & {COSTS, FAILURES, TERMINATIONS}:
        # An episode's infos begin with that of its reset.
        values = table[mark][1:] if len(table[mark]) == steps + 1 else table[mark]
        marks[mark] = arrays.as_mark(values, mark.removeprefix("gas_gym_"), steps)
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
            marks[mark] = arrays.as_mark(_computed(given, rows, option), option, len(rows.actions))
    ended = marks.pop(TERMINATIONS, None)
    if ended is None or FAILURES in marks:
        return replace(rows, marks=marks)
    lasts, lengths = rows.episode_ends - 1, np.diff(rows.episode_ends, prepend=0)
    is_ended, longest = (ended[lasts] == 1) | (ended[lasts - 1] == 1), lengths == lengths.max()
    # Where every episode "terminates" and their lengths pile up at a limit, those timed out.
    if is_ended.all() and 1 < longest.sum() == np.bincount(lengths).max():
        is_ended, ended = ~longest, ended * np.repeat(~longest, lengths)
    if _lie_apart(rows, lasts[is_ended]):
        marks[FAILURES] = ended
    return replace(rows, marks=marks)


def _computed(given: Any, rows: Rows, option: str) -> Any:
    state = rows.observations
    if isinstance(given, Integral):
        (column,) = columns.indices(given, option, state, None)
        return rows.vectors(np.arange(len(rows.actions)))[:, column]
    try:
        return given(state, rows.actions)
    except TypeError as error:
        raise GASValueError(
            f"{option}= is called once, with all of the observations and all of the actions, and "
            f"must return a number for each row. It raised: {error}"
        ) from error


def _lie_apart(rows: Rows, lasts: np.ndarray) -> bool:
    """Return whether episodes terminate in states that no others pass through.

    A crash does. Reaching the episode's own goal does not, and says nothing about the place.
    """
    random = np.random.default_rng(0)
    if len(lasts) < 2:
        return False
    # A stretch of whole episodes keeps the share of the rows that are last ones.
    count = min(len(rows.actions), max(_OTHERS, lasts[:_PROBES][-1] + 1), 20 * _OTHERS)
    states, lasts = rows.vectors(np.arange(count))[:, :_MOST_COLUMNS], lasts[lasts < count]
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
