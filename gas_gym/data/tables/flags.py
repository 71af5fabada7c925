"""The flags that end episodes."""

import warnings
from typing import Any

import numpy as np

from gas_gym.data import arrays
from gas_gym.data.options import Options
from gas_gym.data.tables.lazy import Table, has
from gas_gym.errors import GASValueError, GASWarning

RESETS = "gas_gym_resets"  # Ends that a reader is sure of. No option overrides them.

_TERMINALS = ("terminals", "terminations")
_TIMEOUTS = ("timeouts", "truncations", "episode_terminals")
# Looser words, which count only where the usual ones are absent.
_OTHER_TERMINALS = ("terminated", "terminal", "dones", "done")
_OTHER_TIMEOUTS = ("truncated", "timeout", "episode_starts")
KEYS = (*_TERMINALS, *_TIMEOUTS, *_OTHER_TERMINALS, *_OTHER_TIMEOUTS, "valids", RESETS)


def find(source: Table, *, aliases: bool) -> dict[str, Any]:
    """Return a source's flags."""
    found = [key for key in ("valids", RESETS) if has(source, key)]
    for usual, others in ((_TERMINALS, _OTHER_TERMINALS), (_TIMEOUTS, _OTHER_TIMEOUTS)):
        keys = [key for key in usual if has(source, key)]
        if aliases and not keys:
            keys = [key for key in others if has(source, key) and not np.isscalar(source[key])]
        found += keys
    return {key: arrays.as_numbers(arrays.filled(source[key]), key) for key in found}


def holds_many_episodes(source: Table) -> bool:
    """Tell a table from an episode, whose flags may be set only on its last step."""
    found = find(source, aliases="observations" not in source)
    found.pop("terminations", None)  # Minari's may be set whenever the goal is met.
    inner = (each[1:] if key == "episode_starts" else each[:-1] for key, each in found.items())
    return "valids" in found or any(each.any() for each in inner)


def flagged_ends(table: Table, known: np.ndarray, options: Options) -> np.ndarray:
    """Return whether each row is its episode's last, given the ends that are `known`."""

    def read(*keys: str) -> np.ndarray:
        is_set = np.zeros(len(known), dtype=bool)
        for key in keys:
            if key in table:
                flags = _as_flags(table[key], key, len(known), options)
                is_set |= np.append(flags[1:], False) if key == "episode_starts" else flags
        return is_set

    known = known | read(RESETS)
    if options.one_trajectory:
        return known
    if "valids" in table:
        # OGBench's compact form sets terminals on an episode's last two rows.
        return known | ~read("valids")
    timeouts = known | _undoubled(read(*_TIMEOUTS, *_OTHER_TIMEOUTS))
    if options.ignore_terminals:
        return timeouts
    terminals = _undoubled(read(*_TERMINALS, *_OTHER_TERMINALS))
    in_run = terminals[:-1] & terminals[1:] & ~timeouts[:-1]
    if in_run.any() and not terminals.all():
        advice = (
            "ignore_terminals=True to end episodes at timeouts only"
            if timeouts[:-1].any()
            else "ignore_terminals=True and split_at_jumps=True, as nothing else marks the resets"
        )
        warnings.warn(
            f"'terminals' is set on consecutive rows, first at row {in_run.argmax()}, and each of "
            f"them ends an episode. If it marks being at a goal and not a reset, pass {advice}.",
            GASWarning,
            stacklevel=2,
        )
    return terminals | timeouts


def _as_flags(flags: np.ndarray, key: str, n_rows: int, options: Options) -> np.ndarray:
    arrays.check_rows(flags, key, n_rows)
    if flags.size != n_rows:
        raise GASValueError(f"'{key}' has shape {flags.shape}. Give one flag per row.")
    flags = flags.reshape(n_rows)
    is_missing = flags != flags
    invalid = (flags != 0) & (flags != 1) & ~(is_missing & options.split_at_missing)
    if invalid.any():
        row = invalid.argmax()
        advice = " Pass split_at_missing=True to end the episode there." if is_missing[row] else ""
        raise GASValueError(f"'{key}' has {flags[row]} at row {row}. A flag is 0 or 1.{advice}")
    return flags != 0


def _undoubled(flags: np.ndarray) -> np.ndarray:
    """Where flags come only in pairs, each marks a last step and then the state that it led to."""
    starts, stops = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).T
    if flags.all() or (stops - starts != 2).any() or not (len(starts) > 1 or flags[-1]):
        return flags
    single = flags.copy()
    single[starts] = False
    return single


def terminations(table: Table, *, is_episode: bool) -> np.ndarray:
    """Return whether the env terminated at each step, or nothing if the flags cannot tell."""
    ended, cut = (
        [table[key].ravel() == 1 for key in keys if key in table]
        for keys in ((*_TERMINALS, *_OTHER_TERMINALS), (*_TIMEOUTS[:2], *_OTHER_TIMEOUTS[:2]))
    )
    # On its own, such a flag marks every end.
    if not ended or not (cut or is_episode) or len({each.size for each in ended + cut}) > 1:
        return np.zeros(0, bool)
    return ended[0] & ~cut[0] if cut else ended[0]
