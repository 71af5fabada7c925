"""Choosing a source's entries, by the user's names or the usual ones, and renaming them to ours."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gas_gym.data import arrays, columns
from gas_gym.data.columns import Labels, Names
from gas_gym.data.goals import warn_if_goal_key_is_a_typo
from gas_gym.data.options import Options
from gas_gym.data.tables import flags, marks
from gas_gym.data.tables.lazy import Lazy, Table, has
from gas_gym.errors import GASValueError

OBSERVATION_KEYS = ("observations", "observation", "obs")
ACTION_KEYS = ("actions", "action")
LABELS = "gas_gym_labels"
_GOAL_KEYS = ("achieved_goals", "next_achieved_goals")
_WHOLE_KEYS = ("goal_key", "action_space", "labels", "is_discrete")
_STARTS_AS_A_NUMBER = re.compile(r"\W*\d")


def pick(source: Table, options: Options, *, is_episode: bool = False) -> dict[str, Any]:
    """Return the entries that episodes are made from, as arrays or flat dicts of them."""
    source = Lazy(source, source.__getitem__)  # An open .npz would read an entry at each look.
    table = {key: source[key] for key in ("goal_key", "action_space") if has(source, key)}
    table["goal_key"] = goal_key = options.goal_key or str(table.get("goal_key", "desired_goal"))
    own = first_key(source, OBSERVATION_KEYS) if options.observation is None else None
    action = options.action or first_key(source, ACTION_KEYS)
    if action is None or (own is None and options.observation is None):
        raise _lacking(source, observations=not (own or options.observation), actions=not action)

    for option, name in {"episode": options.episode, "time": options.time}.items():
        if name is not None:
            if not has(source, name):
                raise _unknown(option, name, list(source))
            table[option] = _as_mark(source[name], name, option)
    taken = {options.episode, options.time, flags.RESETS, *marks.keys(options)}
    chosen = _choose(source, action, "action", taken)
    table["actions"], action_names = _side_by_side(chosen)
    # An empty cell makes floats of whole numbers, which would hide that they are choices.
    table["is_discrete"] = (
        all(np.ma.isMaskedArray(value) and value.dtype.kind != "f" for value in chosen.values())
        and len(chosen) == table["actions"][:1].size == 1
    )

    states, names = _states(source, own, options, taken | set(chosen))
    warn_if_goal_key_is_a_typo(states["observations"], options.goal_key)
    table |= {key: arrays.as_entries(state, key, goal_key) for key, state in states.items()}
    table |= {key: arrays.as_numbers(source[key], key) for key in _GOAL_KEYS if has(source, key)}
    table |= flags.find(source, aliases=not is_episode) | marks.find(source, options)
    table["labels"] = Labels(names, action_names if options.action else None)
    saved = source[LABELS] if LABELS in source and own and not options.action else None
    return table | {"labels": saved} if isinstance(saved, Labels) else table


def first_key(source: Table, keys: Sequence[str]) -> str | None:
    return next((key for key in keys if has(source, key)), None)


def map_rows(table: Table, function: Callable[[Any, str], Any]) -> dict[str, Any]:
    """Apply `function` to each array of a picked table, and to the key that it is under."""

    def apply(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {entry: function(array, key) for entry, array in value.items()}
        return value if key in _WHOLE_KEYS else function(value, key)

    return {key: apply(value, key) for key, value in table.items()}


def ask_for_observation(names: Sequence[str]) -> GASValueError:
    return GASValueError(
        f"Choose what the agent observes from: {columns.listing(names)}. "
        f"For example: load_dataset(source, observation={list(names[:2])})."
    )


def _lacking(source: Table, **lacks: bool) -> GASValueError:
    lacking = " and ".join(repr(key) for key, is_lacking in lacks.items() if is_lacking)
    return GASValueError(
        f"The data lacks {lacking}; its columns or keys are: {columns.listing(source) or 'none'}. "
        "Say which to use, by names or patterns: "
        'load_dataset(source, observation=["x", "y"], action=["u*"], episode="run").'
    )


def _unknown(option: str, name: str, known: Sequence[str]) -> GASValueError:
    known = [each for each in known if each != flags.RESETS]
    return GASValueError(
        f"{option}= has {name!r}, which the data lacks. Choose from: {columns.listing(known)}."
    )


def _states(
    source: Table, own: str | None, options: Options, taken: set[Any]
) -> tuple[dict[str, Any], Names | None]:
    """Return the observations, the next ones if there are any, and their columns' names."""
    wanted = columns.as_list(options.observation or own)
    if len(wanted) == 1 and wanted[0] in OBSERVATION_KEYS and has(source, wanted[0]):
        found = {"observations": wanted[0], "next_observations": f"next_{wanted[0]}"}
        return {key: source[name] for key, name in found.items() if has(source, name)}, None

    # The names may also be those of the entries in a Dict observation.
    parent = first_key(source, OBSERVATION_KEYS)
    inner = _entries(source[parent]) if parent else {}
    known = Lazy([*inner, *source], lambda name: (inner if name in inner else source)[name])
    parents = {parent, f"next_{parent}"} if inner else set()
    chosen = _choose(known, wanted, "observation", taken | parents)
    state, names = _as_state(chosen)
    states = {"observations": state}
    if chosen.keys() <= inner.keys() and has(source, f"next_{parent}"):
        following = _entries(source[f"next_{parent}"])
        states["next_observations"] = _as_state(_choose(following, chosen, "observation", set()))[0]
    return states, names


def _entries(value: Any) -> Table:
    if isinstance(value, Lazy):
        return value
    value = arrays.by_key(value, "observations")
    return arrays.flatten(value) if isinstance(value, Mapping) else {}


def _choose(source: Table, wanted: Any, option: str, taken: set[Any]) -> dict[str, Any]:
    """Return the entries that fit, in the user's order. A pattern skips what has another use."""
    known = [name for name in source if isinstance(name, str)]
    chosen = {}
    for pattern in columns.as_list(wanted):
        if pattern in known:
            chosen[pattern] = source[pattern]
            continue
        names = columns.matching(pattern, [name for name in known if name and name not in taken])
        text = [name for name in names if _is_prose(source[name])]
        if text:
            arrays.warn_of_text(text)
        if not names:
            raise _unknown(option, pattern, known)
        chosen |= {name: source[name] for name in names if name not in text}
    if not chosen:
        raise GASValueError(f"{option}= names nothing but text. Choose numbers or images.")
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
    values = {name: _as_array(value, name) for name, value in chosen.items()}
    if len(values) == 1 or all(array.ndim == 1 for array in values.values()):
        return _side_by_side(values)
    return values, None


def _side_by_side(chosen: Table) -> tuple[Any, Names | None]:
    values = {name: _as_array(value, name) for name, value in chosen.items()}
    names = tuple(values) if all(array.ndim == 1 for array in values.values()) else None
    lengths = {name: len(array) for name, array in values.items()}
    if len(set(lengths.values())) > 1:
        raise GASValueError(f"The chosen entries differ in their number of rows: {lengths}.")
    if len(values) == 1:
        return next(iter(values.values())), names
    return np.concatenate([arrays.as_columns(array) for array in values.values()], axis=1), names


def _as_array(values: Any, name: str) -> Any:
    values = arrays.filled(values)
    if arrays.is_text(values):
        raise _not_a_number(values, name)
    if isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        return np.divide(values - np.zeros((), values.dtype), np.timedelta64(1, "s"))
    return arrays.as_declared(values, name)


def _not_a_number(values: Any, name: str) -> GASValueError:
    cells = np.ravel(values).tolist()
    row = next((at for at, cell in enumerate(cells) if cell and not _is_number(cell)), 0)
    return GASValueError(
        f"{name!r} must hold numbers, but has the text {str(cells[row])[:40]!r} at row {row}. "
        "Write plain numbers, with one kind of decimal mark and no units or thousands separators, "
        "and times as 2024-01-31 12:00:00.5. Remove notes, totals and repeated headers."
    )


def _is_number(cell: Any) -> bool:
    try:
        float(cell)
    except (TypeError, ValueError):
        return False
    return True


def _as_mark(values: Any, name: str, option: str) -> np.ndarray:
    is_label = option == "episode" and arrays.is_text(values)
    marks = np.atleast_1d(values) if is_label else np.asarray(_as_array(values, name))
    return marks[:, 0] if marks.shape[1:] == (1,) else marks
