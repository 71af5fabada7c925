"""Mappings of arrays, as OGBench and D4RL keep them: finding where their episodes end."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gas_gym.data import arrays, mapped, precision
from gas_gym.data.columns import Labels
from gas_gym.data.goals import warn_if_goal_key_is_a_typo
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows
from gas_gym.errors import GASValueError, GASWarning

Table = Mapping[str, Any]

_TERMINAL_KEYS = ("terminals", "terminations")
_TIMEOUT_KEYS = ("timeouts", "truncations")
_END_KEYS = (*_TERMINAL_KEYS, *_TIMEOUT_KEYS, "valids", "next_observations")
TABLE_KEYS = ("observations", "actions", "achieved_goals", "next_achieved_goals", *_END_KEYS)


def read_table(table: Table, options: Options) -> Rows:
    """Read many episodes, with one action per observation and flags that end them."""
    rows = _read_arrays(table, options)
    if not options.one_trajectory and not any(_has(table, key) for key in _END_KEYS):
        raise GASValueError(
            f"The data needs 'terminals' or 'timeouts' to mark where episodes end; its keys are "
            f"{sorted(map(str, table))}. If it is one unbroken run, pass one_trajectory=True."
        )
    return _split(rows, table, options)


def read_episode(episode: Table, options: Options) -> Rows:
    """Read one episode of T actions and T or T + 1 observations."""
    rows = _read_arrays(episode, options)
    if arrays.count_rows(rows.observations) != len(rows.actions) + 1:
        return _split(rows, episode, options)
    padding = np.zeros((1, *rows.actions.shape[1:]), dtype=rows.actions.dtype)
    return replace(rows, actions=np.concatenate([rows.actions, padding]))


def holds_many_episodes(table: Table) -> bool:
    """Tell a table from an episode, whose flags may be set only on its last step."""
    keys = ("terminals", *_TIMEOUT_KEYS)
    inner_flags = (arrays.as_numbers(table[key], key)[:-1] for key in keys if _has(table, key))
    return _has(table, "valids") or any(flags.any() for flags in inner_flags)


def _has(table: Table, key: str) -> bool:
    return table.get(key) is not None


def _read_arrays(table: Table, options: Options) -> Rows:
    missing = [key for key in ("observations", "actions") if not _has(table, key)]
    if missing:
        raise GASValueError(
            f"The data lacks {' and '.join(map(repr, missing))}; its keys are "
            f"{sorted(map(str, table))[:20]}."
        )
    warn_if_goal_key_is_a_typo(table["observations"], options.goal_key)
    goal_key = options.goal_key or str(table.get("goal_key", "desired_goal"))
    observations = arrays.as_observations(table["observations"], "observations", goal_key)
    n_rows = arrays.count_rows(observations)
    if n_rows == 0:
        raise GASValueError("The data is empty: 'observations' has no rows.")
    goals, labels = table.get("achieved_goals"), table.get("labels")
    return Rows(
        observations=observations,
        actions=arrays.as_numbers(table["actions"], "actions"),
        episode_ends=np.array([n_rows]),
        achieved_goals=None if goals is None else arrays.as_goals(goals, "achieved_goals", n_rows),
        goal_key=goal_key,
        action_space=options.action_space or table.get("action_space"),
        labels=labels if isinstance(labels, Labels) else Labels(),
    )


def _split(rows: Rows, table: Table, options: Options) -> Rows:
    n_rows = arrays.count_rows(rows.observations)
    arrays.check_rows(rows.actions, "actions", n_rows)
    following = _next_observations(rows, table) if _has(table, "next_observations") else None
    breaks = np.zeros(n_rows, dtype=bool)
    if following is not None:
        befores = arrays.entries(rows.observations)
        for name, after in arrays.entries(following).items():
            after, before = precision.settle([after, befores[name]])
            breaks |= np.concatenate([*mapped.differences(after[:-1], before[1:]), [False]])
    flagged = _flagged_ends(table, breaks, options)
    if 2 * (breaks & ~flagged).sum() > n_rows:
        warnings.warn(
            "Most rows of 'next_observations' differ from the next row of 'observations', so the "
            "data falls into very short episodes. Give the transitions in their recorded order.",
            GASWarning,
            stacklevel=2,
        )
    ends = np.append(np.flatnonzero((flagged | breaks)[:-1]) + 1, n_rows)
    rows = replace(rows, episode_ends=ends)
    return rows if following is None else _add_final_rows(rows, following, table)


def _flags(table: Table, keys: tuple[str, ...], n_rows: int) -> np.ndarray:
    """Return the rows on which any of these flags is set."""
    is_set = np.zeros(n_rows, dtype=bool)
    for key in keys:
        if not _has(table, key):
            continue
        flags = arrays.as_numbers(table[key], key)
        arrays.check_rows(flags, key, n_rows)
        if flags.size != n_rows:
            raise GASValueError(f"'{key}' has shape {flags.shape}. Give one flag per row.")
        flags = flags.reshape(n_rows)
        invalid = (flags != 0) & (flags != 1)
        if invalid.any():
            row = invalid.argmax()
            raise GASValueError(f"'{key}' has {flags[row]} at row {row}. A flag is 0 or 1.")
        is_set |= flags == 1
    return is_set


def _flagged_ends(table: Table, known_resets: np.ndarray, options: Options) -> np.ndarray:
    n_rows = len(known_resets)
    if options.one_trajectory:
        return np.zeros(n_rows, dtype=bool)
    if _has(table, "valids"):
        # OGBench's compact form sets terminals on an episode's last two rows.
        return ~_flags(table, ("valids",), n_rows)
    timeouts = _flags(table, _TIMEOUT_KEYS, n_rows)
    if options.ignore_terminals:
        return timeouts
    terminals = _flags(table, _TERMINAL_KEYS, n_rows)
    in_run = terminals[:-1] & terminals[1:] & ~(timeouts | known_resets)[:-1]
    if in_run.any() and not terminals.all():
        warnings.warn(
            f"'terminals' is set on consecutive rows, first at row {in_run.argmax()}, and each of "
            "them ends an episode. If it marks being at a goal and not a reset, pass "
            "ignore_terminals=True to end episodes at timeouts only.",
            GASWarning,
            stacklevel=2,
        )
    return terminals | timeouts


def _next_observations(rows: Rows, table: Table) -> arrays.Observations:
    name = "next_observations"
    following = arrays.as_observations(table[name], name, rows.goal_key)
    shapes = arrays.row_shapes(following), arrays.row_shapes(rows.observations)
    if shapes[0] != shapes[1]:
        raise GASValueError(
            f"Rows of '{name}' have shape {shapes[0]}, "
            f"but rows of 'observations' have shape {shapes[1]}."
        )
    for array in arrays.entries(following).values():
        arrays.check_rows(array, name, len(rows.actions))
    return following


def _add_final_rows(rows: Rows, following: arrays.Observations, table: Table) -> Rows:
    """Turn transitions into states: each episode gains its last next observation as a row."""
    n_rows, ends = len(rows.actions), rows.episode_ends

    def add_final(pair: list[np.ndarray]) -> np.ndarray:
        if arrays.is_image(pair[0]):
            episodes = zip(np.split(pair[0], ends[:-1]), ends, strict=True)
            pieces = (piece for own, end in episodes for piece in (own, pair[1][end - 1 : end]))
            return mapped.gather(pieces, (n_rows + len(ends), *pair[0].shape[1:]))
        return np.insert(
            pair[0].astype(np.result_type(*pair), copy=False), ends, pair[1][ends - 1], axis=0
        )

    goals = rows.achieved_goals
    if goals is not None:
        if not _has(table, "next_achieved_goals"):
            raise GASValueError(
                "With 'next_observations', 'achieved_goals' needs 'next_achieved_goals' too."
            )
        next_goals = arrays.as_goals(table["next_achieved_goals"], "next_achieved_goals", n_rows)
        goals = arrays.combine([goals, next_goals], add_final)
    arrays.check_finite(rows.actions, "actions")  # Now, while rows have the source's numbers.
    return replace(
        rows,
        observations=arrays.combine([rows.observations, following], add_final),
        actions=np.insert(rows.actions, ends, 0, axis=0),
        episode_ends=ends + np.arange(1, len(ends) + 1),
        achieved_goals=goals,
        ends_added=True,
    )
