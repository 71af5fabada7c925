"""Named arrays, as most formats keep them: finding where their episodes end."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gas_gym.data import arrays, mapped, precision
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows, concatenate, naming
from gas_gym.data.tables import flags, marks
from gas_gym.data.tables.batches import end_to_end, refuse_interleaved, without_padding
from gas_gym.data.tables.keys import called, map_rows, pick
from gas_gym.data.tables.lazy import Table, lazy, listing
from gas_gym.data.tables.missing import check_missing
from gas_gym.data.tables.order import arrange
from gas_gym.errors import GASValueError, GASWarning

_END_KEYS = {*flags.KEYS, "next_observations", "episode", "time"}


def read_table(source: Table, options: Options, *, needs_ends: bool = True) -> Rows:
    """Read many episodes. Without `needs_ends`, a source that marks none is one episode."""
    table = end_to_end(pick(source := lazy(source), options), source, options)
    rows = _as_rows(table, options)
    is_marked = not _END_KEYS.isdisjoint(table)
    has_final_row = arrays.count_rows(rows.observations) == len(rows.actions) + 1
    if has_final_row and not (is_marked and (needs_ends or flags.holds_many_episodes(table))):
        return _checked(_pad_actions(rows, np.array([len(rows.actions)])), table, options)
    if needs_ends and not is_marked and not options.one_trajectory:
        raise GASValueError(
            "The data needs 'terminals' or 'timeouts' to mark where episodes end; its keys are "
            f"{listing(source)}. Name a key that numbers the episodes with episode=, or "
            "if it is one unbroken run, pass one_trajectory=True."
        )
    is_known = (
        options.n_envs or table["is_saved"] or table.keys() & {flags.RESETS, "episode", "time"}
    )
    if not is_known and options.split_at_jumps is not False:
        refuse_interleaved(rows.observations)
    return _checked(_split(rows, table, options), table, options)


def read_episodes(episodes: Iterable[tuple[Any, Table]], options: Options) -> Rows:
    """Read named episodes one at a time, each of T actions and T or T + 1 observations."""

    def parts() -> Iterator[Rows]:
        for name, episode in episodes:
            with naming(f"Episode {name}"):
                table = without_padding(
                    pick(source := lazy(episode), options, is_episode=True), source
                )
                rows = _as_rows(table, options, is_episode=True)
                if arrays.count_rows(rows.observations) == len(rows.actions) + 1:
                    rows = _pad_actions(rows, np.array([len(rows.actions)]))
                else:
                    rows = _split(rows, table, options)
                rows = _checked(rows, table, options)
            yield rows

    return concatenate(parts())


def _as_rows(table: Table, options: Options, *, is_episode: bool = False) -> Rows:
    goal_key, goals = table["goal_key"], table.get("achieved_goals")
    state = arrays.as_observations(table["observations"], called(table, "observations"), goal_key)
    n_rows = arrays.count_rows(state)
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
        action_space=options.action_space or table["action_space"],
        labels=table["labels"],
        is_saved=table["is_saved"],
        marks=marks.of_steps(table, options, is_episode=is_episode),
    )


def _checked(rows: Rows, table: Table, options: Options) -> Rows:
    check_missing(rows, table, may_split=bool(options.split_at_missing))
    if not table["is_whole"]:
        return rows
    ends = np.union1d(rows.episode_ends, np.flatnonzero(arrays.bad_rows(rows.actions)) + 1)
    return replace(rows, actions=np.nan_to_num(rows.actions).astype(np.int64), episode_ends=ends)


def _pad_actions(rows: Rows, ends: np.ndarray) -> Rows:
    """Give an action to each episode's final observation. `ends` count the actions so far."""
    actions = np.insert(rows.actions, ends, 0, axis=0)
    padded = {mark: np.insert(values, ends, 0) for mark, values in rows.marks.items()}
    ends = ends + np.arange(1, len(ends) + 1)
    return replace(rows, actions=actions, episode_ends=ends, marks=padded)


def _as_ends(is_last: np.ndarray) -> np.ndarray:
    return np.append(np.flatnonzero(is_last[:-1]) + 1, len(is_last))


def _split(rows: Rows, table: Table, options: Options) -> Rows:
    n_rows, n_actions = arrays.count_rows(rows.observations), len(rows.actions)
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
        warnings.warn(
            "Most next observations differ from the observation in the following row, so the "
            "data falls into very short episodes. Give the transitions in their recorded order.",
            GASWarning,
            stacklevel=2,
        )
    return _add_final_rows(replace(rows, episode_ends=ends), following, table)


def _next_observations(rows: Rows, table: Table) -> arrays.Observations:
    name = called(table, "next_observations")
    following = arrays.as_observations(table["next_observations"], name, rows.goal_key)
    shapes = arrays.row_shapes(following), arrays.row_shapes(rows.observations)
    if shapes[0] != shapes[1]:
        raise GASValueError(
            f"Rows of '{name}' have shape {shapes[0]}, but the observations have {shapes[1]}."
        )
    arrays.check_rows(next(iter(arrays.entries(following).values())), name, len(rows.actions))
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
        if "next_achieved_goals" not in table:
            raise GASValueError(
                "With next observations, 'achieved_goals' needs 'next_achieved_goals' too."
            )
        name = "next_achieved_goals"
        next_goals = arrays.as_goals(table[name], name, n_rows)
        goals = arrays.combine([goals, next_goals], add_final)
    return replace(
        _pad_actions(rows, ends),
        observations=arrays.combine([rows.observations, following], add_final),
        achieved_goals=goals,
        ends_added=True,
    )
