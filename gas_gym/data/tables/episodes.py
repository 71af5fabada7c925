"""Named arrays, as most formats keep them: finding where their episodes end."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from gas_gym.data import arrays, mapped, precision
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows, concatenate, naming
from gas_gym.data.tables import flags, marks
from gas_gym.data.tables.batches import end_to_end, refuse_interleaved, without_padding
from gas_gym.data.tables.keys import called, map_rows, pick
from gas_gym.data.tables.lazy import Lazy, Table, lazy, listing
from gas_gym.data.tables.missing import check_missing
from gas_gym.data.tables.order import arrange
from gas_gym.data.tables.resampled import resampled
from gas_gym.errors import GASValueError

_END_KEYS = {*flags.KEYS, "next_observations", "episode", "time"}


def read_table(source: Table, options: Options, *, needs_ends: bool = True) -> Rows:
    """Read many episodes. Without `needs_ends`, a source that marks none is one episode."""
    table = resampled(end_to_end(pick(source := lazy(source), options), source, options), options)
    rows, is_marked = _as_rows(table, options), not _END_KEYS.isdisjoint(table)
    may_be_one = not (is_marked and (needs_ends or flags.holds_many_episodes(table)))
    if may_be_one and _has_final_row(rows):
        return _checked(_pad_actions(rows, rows.episode_ends - 1), table, options)
    if needs_ends and not is_marked and not options.one_trajectory:
        raise GASValueError(
            "The data needs 'terminals' or 'timeouts' to mark where episodes end; its keys are "
            f"{listing(source)}. Name a key that numbers the episodes with episode=, or "
            "if it is one unbroken run, pass one_trajectory=True."
        )
    is_known = options.n_envs or table.keys() & {flags.RESETS, "episode", "time"}
    if not (is_known or rows.is_saved or options.split_at_jumps is False):
        refuse_interleaved(rows.observations)
    return _checked(_split(rows, table, options), table, options)


def read_episodes(episodes: Iterable[tuple[Any, Table]], options: Options) -> Rows:
    """Read named episodes one at a time, each of T actions and T or T + 1 observations."""

    def read(name: Any, source: Lazy) -> Rows:
        with naming(f"Episode {name}"):
            picked = without_padding(pick(source, options, is_episode=True), source)
            table = resampled(picked, options)
            rows = _as_rows(table, options, is_episode=True)
            if _has_final_row(rows):
                return _checked(_pad_actions(rows, rows.episode_ends - 1), table, options)
            return _checked(_split(rows, table, options), table, options)

    return concatenate(read(name, lazy(episode)) for name, episode in episodes)


def _has_final_row(rows: Rows) -> bool:
    return rows.episode_ends[-1] == len(rows.actions) + 1


def _as_rows(table: Table, options: Options, *, is_episode: bool = False) -> Rows:
    goal_key, goals = table["goal_key"], table.get("achieved_goals")
    state = arrays.as_observations(table["observations"], called(table, "observations"), goal_key)
    n_rows = len(arrays.first_entry(state))
    if n_rows == 0:
        raise GASValueError("The data is empty: it has no rows.")
    if goals is not None:
        goals = arrays.as_goals(goals, "achieved_goals", n_rows)
    return Rows(
        observations=state,
        actions=arrays.as_numbers(table["actions"], "actions"),
        episode_ends=np.array([n_rows]),
        achieved_goals=goals,
        goal_key=goal_key,
        action_space=table["action_space"],
        labels=table["labels"],
        is_saved=table["is_saved"],
        marks=marks.of_steps(table, options, is_episode=is_episode),
    )


def _checked(rows: Rows, table: Table, options: Options) -> Rows:
    check_missing(rows, table, may_split=bool(options.split_at_missing))
    if table["is_timed"] and "time" in table:
        rows = _timed(rows, table["time"])
    if not table["is_whole"]:
        return rows
    ends = np.union1d(rows.episode_ends, np.flatnonzero(arrays.bad_rows(rows.actions)) + 1)
    return replace(rows, actions=np.nan_to_num(rows.actions).astype(np.int64), episode_ends=ends)


def _timed(rows: Rows, times: np.ndarray) -> Rows:
    """Note the usual seconds from one row to the next."""
    times = times.take(rows.source_rows(np.arange(len(rows.actions))), mode="clip")
    steps = np.diff(times.astype(np.float64))[rows.is_step()[:-1]]
    # Dates, as float64 seconds, are exact only to the microsecond.
    period = round(float(np.median(steps[steps > 0])), 6) if (steps > 0).any() else None
    return replace(rows, labels=replace(rows.labels, period=period or None))


def _pad_actions(rows: Rows, ends: np.ndarray) -> Rows:
    """Give an action to each episode's final observation. `ends` count the actions so far."""
    actions = np.insert(rows.actions, ends, 0, axis=0)
    padded = {mark: np.insert(values, ends, 0) for mark, values in rows.marks.items()}
    ends = ends + np.arange(1, len(ends) + 1)
    return replace(rows, actions=actions, episode_ends=ends, marks=padded)


def _as_ends(is_last: np.ndarray) -> np.ndarray:
    return np.append(np.flatnonzero(is_last[:-1]) + 1, len(is_last))


def _split(rows: Rows, table: Table, options: Options) -> Rows:
    n_rows, n_actions = rows.episode_ends[-1], len(rows.actions)
    ending = [table[key] for key in _END_KEYS - {"next_observations"} if key in table]
    if n_rows > n_actions > 0 and ending and all(len(each) == n_actions for each in ending):
        order, known = arrange(table, n_actions, options)
        ends = _as_ends(flags.flagged_ends(table, known, options))
        if order is None and n_rows == n_actions + len(ends):
            return _pad_actions(rows, ends)
    arrays.check_rows(rows.actions, called(table, "actions"), n_rows)

    order, known = arrange(table, n_rows, options)
    if order is not None:

        def take(array: Any, key: str) -> np.ndarray:
            arrays.check_rows(array, called(table, key), n_rows)
            return mapped.take(array, order)

        table = map_rows(table, take)
        rows = replace(_as_rows(table, options), origins=order)
    if "next_observations" not in table:
        return replace(rows, episode_ends=_as_ends(flags.flagged_ends(table, known, options)))

    following = _next_observations(rows, table)
    breaks = np.zeros_like(known)
    settled = precision.settled(following, rows.observations)
    for after, before in zip(*(arrays.entries(each).values() for each in settled), strict=True):
        breaks |= np.concatenate([*mapped.differences(after[:-1], before[1:]), [False]])
    is_flagged = [table[key].ravel() != 0 for key in flags.KEYS if key in table]
    ends = _as_ends(flags.flagged_ends(table, known | breaks, options))
    if 2 * (breaks.sum() - sum(map(np.count_nonzero, is_flagged))) > n_rows:
        arrays.warn(
            "Most next observations differ from the observation in the following row, so the "
            "data falls into very short episodes. Give the transitions in their recorded order."
        )
    return _add_final_rows(replace(rows, episode_ends=ends), following, table)


def _next_observations(rows: Rows, table: Table) -> arrays.Observations:
    name = called(table, "next_observations")
    following = arrays.as_observations(table["next_observations"], name, rows.goal_key)
    after, own = arrays.row_shapes(following), arrays.row_shapes(rows.observations)
    if after != own:
        raise GASValueError(f"Rows of '{name}' have shape {after}, but the observations {own}.")
    arrays.check_rows(arrays.first_entry(following), name, len(rows.actions))
    return following


def _add_final_rows(rows: Rows, following: arrays.Observations, table: Table) -> Rows:
    """Turn transitions into states: each episode gains its last next observation as a row."""
    n_rows, ends = len(rows.actions), rows.episode_ends

    def add_final(pair: list[np.ndarray]) -> np.ndarray:
        own, after = pair
        if not arrays.is_image(own):
            return np.insert(np.asarray(own, np.result_type(*pair)), ends, after[ends - 1], axis=0)
        episodes = zip(np.split(own, ends[:-1]), ends, strict=True)
        pieces = (piece for each, end in episodes for piece in (each, after[end - 1 : end]))
        return mapped.gather(pieces, (n_rows + len(ends), *own.shape[1:]))

    goals = rows.achieved_goals
    if goals is not None:
        if (name := "next_achieved_goals") not in table:
            raise GASValueError(f"With next observations, 'achieved_goals' needs '{name}' too.")
        goals = arrays.combine([goals, arrays.as_goals(table[name], name, n_rows)], add_final)
    return replace(
        _pad_actions(rows, ends),
        observations=arrays.combine([rows.observations, following], add_final),
        achieved_goals=goals,
        origins=rows.source_rows(np.insert(np.arange(n_rows), ends, ends)),
    )
