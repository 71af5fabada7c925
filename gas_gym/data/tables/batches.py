"""Arrays that hold several episodes or envs side by side, laid end to end without their padding."""

from typing import Any

import numpy as np

from gas_gym.data import arrays, mapped
from gas_gym.data.options import Options
from gas_gym.data.tables import flags
from gas_gym.data.tables.keys import called, map_rows
from gas_gym.data.tables.lazy import Lazy, Table
from gas_gym.errors import GASValueError
from gas_gym.utils.types import detached

_MASKS = ("mask", "masks", "attention_mask", "padding_mask", "is_pad")
_MAX_ENVS = 256
_PROBES = 64
_PROBE_COLUMNS = 32


def end_to_end(table: dict[str, Any], source: Lazy, options: Options) -> dict[str, Any]:
    """Return a table with one axis of rows, and with no padding."""
    if options.n_envs is not None and options.n_envs > 1:
        table = table | _find_mask(source, table, is_batch=True)
        return _flatten(_by_env(table, int(options.n_envs)))
    if table["is_saved"] or not _is_batch(table, options):
        return without_padding(table, source)
    # A flag for each whole episode says nothing more.
    table = {key: v for key, v in table.items() if key not in flags.KEYS or v.ndim > 1}
    return _flatten(table | _find_mask(source, table, is_batch=True))


def without_padding(table: dict[str, Any], source: Lazy) -> dict[str, Any]:
    """Return a table that has one axis of rows, less those that its mask marks as padding."""
    mask = _find_mask(source, table, is_batch=False)
    extra = len(arrays.first_entry(table["observations"])) - len(table["actions"])
    if not mask or extra not in (0, 1):
        return table
    batch = map_rows(table | mask, lambda array, _: array[None])
    return table if _real_rows(batch).all() else _flatten(batch)


def _is_batch(table: Table, options: Options) -> bool:
    """Tell (episodes, steps, ...) from rows. Raise if it seems to be (steps, envs, ...)."""
    states, actions = list(arrays.entries(table["observations"]).values()), table["actions"]
    leading = {state.shape[:2] for state in states}
    if actions.ndim < 2 or len(leading) > 1 or states[0].ndim < 2:
        return False
    extra = np.subtract(leading.pop(), actions.shape[:2]).tolist()
    marks = [table[key] for key in (*flags.KEYS, "episode", "time") if key in table]
    has_wide_marks = any(each.ndim > 1 and each.shape[1] > 1 for each in marks)
    deep = [s for s in states if s.ndim > (4 if arrays.is_image(s) and not has_wide_marks else 2)]
    has_row_marks = bool(marks) and not has_wide_marks
    has_room = len(deep) == len(states) if has_row_marks else deep or actions.ndim > 2
    if extra not in ([0, 0], [0, 1], [1, 0]) or not has_room or 0 in states[0].shape[:2]:
        return False
    state = min(deep or states, key=lambda each: each.ndim)
    across, along = typical_steps(state)
    is_run = marks or options.one_trajectory or (actions.ndim == 2 and 2 * along > across)
    # A row of one run may be a matrix too. Then its entries are no closer than its rows are.
    is_smooth = options.split_at_jumps is not False and 4 * along < across
    if is_run and not has_wide_marks and not is_smooth:
        return False
    if options.n_envs is None and (extra == [1, 0] or (extra == [0, 0] and across < 0.8 * along)):
        raise GASValueError(
            f"The observations have shape {state.shape}, and seem to be (steps, envs, ...). If so, "
            f"pass n_envs={state.shape[1]}. If they are (episodes, steps, ...), pass n_envs=1."
        )
    return True


def refuse_interleaved(state: arrays.Observations) -> None:
    """Raise if each row is far from the next ones, but close to the one `n` rows on."""
    vectors = arrays.vector_tables(state)
    n_rows = len(arrays.first_entry(state))
    most = min(_MAX_ENVS, n_rows // 8)
    if not vectors or most < 2:
        return
    starts = np.random.default_rng(0).integers(n_rows - 2 * most, size=_PROBES)
    rows = starts[:, None] + np.arange(2 * most + 1)
    values = np.concatenate([each[rows, :_PROBE_COLUMNS] for each in vectors], 2)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    gaps = _mean_gap(np.median(np.abs(values - values[:, :1]), axis=0))
    n_envs = 2 + int(gaps[2 : most + 1].argmin())
    near, between = gaps[n_envs], gaps[1:n_envs]
    # A cycle comes back too, but gradually, and no less closely on its second lap.
    is_abrupt = between.min() > max(3 * near, np.median(between) / 2)
    if is_abrupt and gaps[2 * n_envs] > 1.1 * near > 0:
        raise GASValueError(
            f"The rows seem to be those of {n_envs} envs, interleaved: each is far from the next "
            f"and close to the one {n_envs} rows on. If so, pass n_envs={n_envs}; if not, n_envs=1."
        )


def _mean_gap(gaps: np.ndarray) -> np.ndarray:
    """Average (cases, columns) over the columns, each as a share of its largest."""
    return (gaps / gaps.max(axis=0).clip(min=1e-30)).mean(axis=1)


def typical_steps(state: Any) -> tuple[float, float]:
    """Return how much the state changes along its first axis, and along its second."""
    corner = np.asarray(state[:_PROBES, :_PROBES])
    if min(corner.shape[:2]) < 2:
        return (1.0, 0.0) if len(corner) < 2 else (0.0, 1.0)
    corner = corner.reshape(*corner.shape[:2], -1)
    corner = corner[..., :: max(corner.shape[2] // 256, 1)].astype(np.float64)
    corner = np.nan_to_num(corner, posinf=0, neginf=0)
    steps = [np.abs(np.diff(corner, axis=axis)).mean(axis=(0, 1)) for axis in (0, 1)]
    across, along = _mean_gap(np.array(steps))
    return across, along


def _by_env(table: Table, n_envs: int) -> dict[str, Any]:
    """Return (envs, steps, ...) from (steps, envs, ...), or from rows that take turns."""
    marks = [table[key] for key in flags.KEYS if key in table]
    states = list(arrays.entries(table["observations"]).values())
    has_axis = all(each.shape[1:2] == (n_envs,) for each in [*marks, *states, table["actions"]])
    has_axis &= bool(marks) or all(state.ndim > 2 for state in states)

    def turn(array: Any, key: str) -> np.ndarray:
        if array.shape[1:2] != (n_envs,) if has_axis else len(array) % n_envs:
            raise GASValueError(
                f"n_envs={n_envs} does not fit '{called(table, key)}', of shape {array.shape}. "
                "Give (steps, envs, ...), or a row for each env at every step."
            )
        return (array if has_axis else array.reshape(-1, n_envs, *array.shape[1:])).swapaxes(0, 1)

    return map_rows(table, turn)


def _flatten(table: Table) -> dict[str, Any]:
    """Join (sequences, steps, ...). Observations may have one step more than the rest."""
    real = _real_rows(table)
    count, steps = real.shape
    is_last = real & ~np.pad(real[:, 1:], [(0, 0), (0, 1)])
    sequences, lasts = np.nonzero(is_last)

    def join(array: Any, key: str) -> np.ndarray:
        if array.shape[:2] == (count, steps - 1) and key != "next_observations":
            array = np.concatenate([array, array[:, -1:]], axis=1)
            array[sequences, lasts] = array[sequences, lasts - 1]
            if key in flags.KEYS and key != "valids":
                array[sequences, lasts - 1] = 0  # That step leads to the extra observation.
        if array.shape[:2] != (count, steps):
            raise GASValueError(
                f"'{called(table, key)}' has shape {array.shape}, but the observations are {count} "
                f"sequences of {steps} steps. Give every array the same two leading axes."
            )
        return mapped.keep(array.reshape(count * steps, *array.shape[2:]), real.ravel())

    joined = map_rows(table, join)
    return joined | {flags.RESETS: is_last[real] | joined.get(flags.RESETS, False)}


def _find_mask(source: Lazy, table: Table, *, is_batch: bool) -> dict[str, Any]:
    """Return the source's mask, if it has one that could mark padding, as an entry for `table`."""
    actions = table["actions"]
    if not any(source.spelled(key) in source for key in (*_MASKS, "lengths")):
        return {}
    if not is_batch and np.nan_to_num(arrays.as_columns(actions)).any(axis=1).all():
        return {}  # With no blank row it is another kind of mask, which may be costly to read.
    name = source.first((*_MASKS, "lengths") if is_batch else _MASKS)
    mask = np.asarray(detached(source.find(name))) if name else np.array(None)
    if mask.dtype.kind not in "biuf":
        return {}
    if is_batch and mask.shape == actions.shape[:1]:
        return {"mask": np.arange(actions.shape[1]) < mask[:, None]} if name == "lengths" else {}
    mask = mask[..., 0] if mask.ndim > 1 + is_batch and mask.shape[-1] == 1 else mask
    state = arrays.first_entry(table["observations"])
    if mask.shape not in (actions.shape[: 1 + is_batch], state.shape[: 1 + is_batch]):
        return {}
    return {"mask" if is_batch and name == "mask" else "maybe_mask": mask != 0}


def _real_rows(table: Table) -> np.ndarray:
    """Return which observations of (sequences, steps, ...) are not padding.

    Some libraries set a mask on the padding, and some call "not terminated" a mask too, so the
    side of it that is blank decides. Failing that, only a batch's `mask` is taken at its word.
    """
    state, actions = arrays.first_entry(table["observations"]), table["actions"]

    def observed(real: np.ndarray) -> np.ndarray:
        if real.shape == state.shape[:2]:
            return real
        return np.pad(real, [(0, 0), (0, 1)]) | np.pad(real, [(0, 0), (1, 0)])

    mask = table.get("mask", table.get("maybe_mask"))
    for real in () if mask is None else (mask, ~mask):
        padding = state[~observed(real)], actions[~real[:, : actions.shape[1]]]
        if real.any() and not any(np.nan_to_num(each).any() for each in padding):
            return observed(real)
    return observed(table.get("mask", np.ones(state.shape[:2], bool)))
