"""Choosing a source's entries, by the user's names or the usual ones, and renaming them to ours."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gas_gym.data import arrays, columns
from gas_gym.data.columns import Labels, Names
from gas_gym.data.goals import warn_if_goal_key_is_a_typo
from gas_gym.data.options import Options
from gas_gym.data.tables import cells, flags, marks, pictures
from gas_gym.data.tables.lazy import Lazy, Table, lazy, listing
from gas_gym.errors import GASValueError

OBSERVATION_KEYS = ("observations", "observation", "obs")
ACTION_KEYS = ("actions", "action")
LABELS = "gas_gym_labels"  # Only a saved dataset has them.
_GOAL_KEYS = ("achieved_goals", "next_achieved_goals")
_WHOLE_KEYS = ("goal_key", "action_space", "labels", "is_saved", "is_whole", "names", "is_timed")
_STARTS_AS_A_NUMBER = re.compile(r"\W*\d")


def pick(source: Lazy, options: Options, *, is_episode: bool = False) -> dict[str, Any]:
    """Return the entries that episodes are made from, as arrays or flat dicts of them."""
    own = source.first(OBSERVATION_KEYS) if options.observation is None else None
    action = options.action or source.first(ACTION_KEYS)
    lacks = {"observation": not (own or options.observation), "action": not action}
    if unnamed := [option for option in lacks if lacks[option]]:
        raise GASValueError(
            f"The data lacks {' and '.join(repr(f'{option}s') for option in unnamed)}; its columns "
            f"or keys are: {listing(source)}. Say which to use, by names or patterns: "
            f"load_dataset(source, {', '.join(f'{option}=[...]' for option in unnamed)})."
        )
    saved_key = source.find("goal_key")
    goal_key = options.goal_key or ("desired_goal" if saved_key is None else str(saved_key))
    # What the user calls each entry, for messages.
    names = {key: source.spelled(key) for key in flags.KEYS} | {flags.RESETS: "episode_ends"}
    table: dict[str, Any] = {"goal_key": goal_key, "names": names}
    table["action_space"] = options.action_space or source.find("action_space")
    taken = {flags.RESETS, *map(source.spelled, marks.keys(options))}
    for option, name in {"episode": options.episode, "time": options.time}.items():
        if name is not None:
            table[option] = cells.as_column(source.need(name, option, options), name, option)
            taken.add(names.setdefault(option, source.spelled(name)))
    time = options.time
    table["is_timed"] = time is not None and cells.is_in_seconds(source.find(time), time)
    chosen = _choose(source, action, "action", taken, options)
    table["actions"], action_names = _side_by_side(chosen)
    # An empty cell makes floats of whole numbers, which would hide that they may be choices.
    table["is_whole"] = all(np.ma.is_masked(v) and v.dtype.kind != "f" for v in chosen.values())

    states, column_names = _states(source, own, options, taken | set(map(source.spelled, chosen)))
    names["observations"] = ", ".join(options.observation or [str(own)])
    names |= {"actions": ", ".join(chosen), "next_observations": f"next_{names['observations']}"}
    for key, state in states.items():
        state = arrays.by_key(state, names[key])
        warn_if_goal_key_is_a_typo(state, options.goal_key)
        state = arrays.as_entries(state, names[key], goal_key)
        table[key] = arrays.map_entries(state, lambda name, array: pictures.decoded(array, name))
    if options.achieved_goal is None and options.achieved_key in (None, "achieved_goal"):
        found = {key: source.find(key) for key in _GOAL_KEYS}
        table |= {key: arrays.as_numbers(v, key) for key, v in found.items() if v is not None}
    table |= flags.find(source, aliases=not is_episode)
    table |= marks.find(source, options, len(table["actions"]) if is_episode else None)
    table["is_saved"] = isinstance(saved := source.find(LABELS), Labels)
    labels = Labels(column_names, action_names if options.action else None)
    return table | {"labels": saved if table["is_saved"] and own and not options.action else labels}


def called(table: Table, key: str) -> str:
    """Return the user's name for an entry of a picked table."""
    return table["names"].get(key, key).removeprefix("gas_gym_")


def settings(table: Table) -> dict[str, Any]:
    """Return the entries of a picked table that have no rows."""
    return {key: value for key, value in table.items() if key in _WHOLE_KEYS}


def map_rows(table: Table, function: Callable[[Any, str], Any]) -> dict[str, Any]:
    """Apply `function` to each array of a picked table, and to the key that it is under."""

    def apply(value: Any, key: str) -> Any:
        return arrays.map_entries(value, lambda _, array: function(np.asanyarray(array), key))

    return {key: value if key in _WHOLE_KEYS else apply(value, key) for key, value in table.items()}


def only_observation(names: Sequence[str]) -> Names:
    """Return the one entry that could be the state, or raise to ask which of several is."""
    if len(names) != 1:
        raise GASValueError(
            f"Choose what the agent observes from: {listing(names)}. "
            f"For example: load_dataset(source, observation={list(names[:2])})."
        )
    return tuple(names)


def _states(
    source: Lazy, own: str | None, options: Options, taken: set[str]
) -> tuple[dict[str, Any], Names | None]:
    """Return the observations, the next ones if there are any, and their columns' names."""
    wanted = columns.as_list(options.observation or own)
    is_whole = len(wanted) == 1 and columns.folded(wanted[0]) in OBSERVATION_KEYS
    whole = source.first(wanted) if is_whole else None
    parent = whole or source.first(OBSERVATION_KEYS)
    others = [key for key in OBSERVATION_KEYS if key not in source]
    after = source.first(f"next_{key}" for key in (parent, *others)) if parent else None
    if whole:
        found = {"observations": whole, "next_observations": after}
        return {key: source.find(name) for key, name in found.items() if name}, None

    # The names may also be those of the entries in a Dict observation.
    inner = _entries(source, parent)
    known = Lazy([*inner, *source], lambda name: (inner if name in inner else source)[name])
    parents = {key for key in source if inner and str(key).split("/")[0] in (parent, after)}
    chosen = _choose(known, wanted, "observation", taken | parents, options)
    state, names = _as_state(chosen)
    states = {"observations": state}
    if after and all(inner.find(name) is not None for name in chosen):
        following = _choose(_entries(source, after), chosen, "observation", set(), options)
        states["next_observations"] = _as_state(following)[0]
    return states, names


def _entries(source: Lazy, key: str | None) -> Lazy:
    value = arrays.by_key(source.find(key), key) if key else None
    if not isinstance(value, Mapping):
        return lazy({})
    return value if isinstance(value, Lazy) else lazy(arrays.flatten(value))


def _choose(source: Lazy, wanted: Any, option: str, taken: set[str], options: Options) -> Table:
    """Return the entries that fit, in the user's order. A pattern skips what has another use."""
    free = [name for name in source if isinstance(name, str) and name and name not in taken]
    chosen = {}
    for pattern in columns.as_list(wanted):
        names = [] if source.find(pattern) is not None else columns.matching(pattern, free)
        if not names:
            chosen[pattern] = source.need(pattern, option, options)
        if text := [name for name in names if _is_prose(source[name])]:
            arrays.warn_of_text(text)
        chosen |= {name: source[name] for name in names if name not in text}
    if not chosen:
        raise GASValueError(f"The chosen {option} is nothing but text. Choose numbers or images.")
    return chosen


def _is_prose(values: Any) -> bool:
    """Tell text from a column of numbers that holds a stray word, which must not vanish."""
    if not arrays.is_text(values):
        return False
    return not any(_STARTS_AS_A_NUMBER.match(str(cell)) for cell in np.ravel(values)[:1000])


def _as_state(chosen: Table) -> tuple[Any, Names | None]:
    """Return single columns side by side, one entry as it is, and several as a Dict."""
    if any(isinstance(value, Mapping) for value in chosen.values()):
        return (chosen if len(chosen) > 1 else next(iter(chosen.values()))), None
    values = {name: cells.as_numbers(value, name) for name, value in chosen.items()}
    if len(values) == 1 or all(array.ndim == 1 for array in values.values()):
        return _side_by_side(values)
    return values, None


def _side_by_side(chosen: Table) -> tuple[Any, Names | None]:
    values = {name: cells.as_numbers(value, name) for name, value in chosen.items()}
    names = tuple(values) if all(array.ndim == 1 for array in values.values()) else None
    arrays.check_lengths(values, "The chosen entries")
    if len(values) == 1:
        return next(iter(values.values())), names
    return np.concatenate([arrays.as_columns(array) for array in values.values()], axis=1), names
