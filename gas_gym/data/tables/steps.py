"""Lists with one mapping for each step, turned into one list for each key."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gas_gym.data import arrays, columns
from gas_gym.data.options import Options
from gas_gym.data.tables import flags
from gas_gym.data.tables.batches import typical_steps
from gas_gym.data.tables.keys import ACTION_KEYS, OBSERVATION_KEYS
from gas_gym.data.tables.lazy import Lazy, Table, lazy


def are_steps(items: Sequence[Any], options: Options) -> bool:
    """Tell a list of steps from a list of episodes."""
    if len(items) < 2 or not all(isinstance(item, Mapping) for item in items):
        return False
    keys = _key(items[0], options.observation, OBSERVATION_KEYS)
    keys += _key(items[0], options.action, ACTION_KEYS)
    if len(keys) < 2:
        return all(map(np.isscalar, items[0].values()))
    samples = [[_leaf(item.get(key)) for item in items[:64]] for key in keys]
    if any(each[0] is None for each in samples):
        return False
    state, action = (each[0] for each in samples)
    if action.ndim == 0 or (options.n_envs or 1) > 1:
        return True
    if any(len({one.shape for one in each if one is not None}) > 1 for each in samples):
        return False
    is_plural = keys[1] == "actions" and keys[0] in ("observations", "obs")
    if state.ndim == 0 or len(state) - len(action) not in (0, 1):
        return not (is_plural and action.ndim > 1)  # Such an episode gets the better message.
    if state.ndim > 1 and action.ndim == 1:
        return False
    has_lone_marks = any(np.isscalar(items[0].get(key)) for key in (*flags.KEYS, "reward"))
    if action.ndim == 1 and (has_lone_marks or len(state) == 1):
        return has_lone_marks or not is_plural
    # Steps of vectors or of envs side by side, or episodes: time runs where the change is smaller.
    across, along = typical_steps(np.array([e[:64] for e in samples[0][:8] if e is not None]))
    if action.ndim > 1:
        is_plain = 0 < 4 * across < along and len(items) > len(state)
        return options.n_envs is None and (is_plain if is_plural else across < 0.8 * along)
    return across < along if is_plural else not (0 < 4 * along < across and len(state) > 3)


def stack(steps: Sequence[Table]) -> Table:
    def read(key: str) -> Any:
        values = [step.get(key) for step in steps]
        if values[-1] is None and (key in ACTION_KEYS or key in flags.KEYS):
            values[-1] = values[-2]  # The last state has no step of its own.
        model = next((value for value in values if value is not None), None)
        if model is None or isinstance(model, Mapping) or arrays.is_text(model):
            return None if model is None else values
        blank = np.full(np.shape(_leaf(model)), np.nan)
        return [blank if value is None else value for value in values]

    return Lazy({key: None for step in steps for key in step}, read)


def _key(item: Table, chosen: Any, usual: Sequence[str]) -> list[str]:
    names = [name for name in item if isinstance(name, str)]
    found = columns.matching(columns.as_list(chosen)[0], names) if chosen else []
    key = found[0] if found else lazy(item).first(usual)
    return [] if key is None else [key]


def _leaf(value: Any) -> Any:
    """Return the value, or a Dict's first entry, as an array of numbers. None if it is not one."""
    if isinstance(value, Mapping):
        return next((leaf for leaf in map(_leaf, value.values()) if leaf is not None), None)
    is_declared = isinstance(getattr(value, "dtype", None), np.dtype)
    try:
        array = value if is_declared else arrays.as_array(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None
