"""The flags that end episodes."""

from typing import Any

import numpy as np

from gas_gym.data import arrays
from gas_gym.data.options import Options
from gas_gym.data.tables.lazy import Lazy, Table, lazy
from gas_gym.errors import GASValueError

RESETS = "gas_gym_resets"  # Ends that a reader is sure of. No option overrides them.

_TERMINALS = ("terminals", "terminations")
_TIMEOUTS = ("timeouts", "truncations", "episode_terminals")
# Looser words, which count only where the usual ones are absent.
_OTHER_TERMINALS = ("terminated", "terminal", "dones", "done")
_OTHER_TIMEOUTS = ("truncated", "timeout", "episode_starts")
KEYS = (*_TERMINALS, *_TIMEOUTS, *_OTHER_TERMINALS, *_OTHER_TIMEOUTS, "valids", RESETS)


def find(source: Lazy, *, aliases: bool) -> dict[str, Any]:
    """Return a source's flags."""

    def present(*keys: str) -> dict[str, Any]:
        return {key: values for key in keys if (values := source.find(key)) is not None}

    found = present("valids", RESETS)
    for usual, others in ((_TERMINALS, _OTHER_TERMINALS), (_TIMEOUTS, _OTHER_TIMEOUTS)):
        loose = present(*others) if aliases and not present(*usual) else {}
        found |= present(*usual) | {key: v for key, v in loose.items() if not np.isscalar(v)}
    return {key: arrays.as_numbers(values, key) for key, values in found.items()}


def holds_many_episodes(source: Table) -> bool:
    """Tell a table from an episode, whose flags may be set only on its last step."""
    for key, flags in find(lazy(source), aliases=True).items():
        # Minari's terminations, and `dones` that come in runs, are set whenever the goal is met.
        in_runs = key in _OTHER_TERMINALS and np.logical_and(flags[1:], flags[:-1]).any()
        inner = flags[1:] if key == "episode_starts" else flags[:-1]
        if key == "valids" or (inner.any() and key != "terminations" and not in_runs):
            return True
    return False


def flagged_ends(table: Table, known: np.ndarray, options: Options) -> np.ndarray:
    """Return whether each row is its episode's last, given the ends that are `known`."""

    def read(*keys: str) -> np.ndarray:
        is_set = np.zeros(len(known), dtype=bool)
        for key in keys:
            if key in table:
                flags = _as_flags(table[key], table["names"][key], len(known), options)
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
        name = next(table["names"][key] for key in (*_TERMINALS, *_OTHER_TERMINALS) if key in table)
        are_resets_known = timeouts[:-1].any() or "split_at_jumps" in options.passed
        more = "" if are_resets_known else " and split_at_jumps=True, as nothing else marks resets"
        arrays.warn(
            f"'{name}' is set on consecutive rows, first at row {in_run.argmax()}, and each of "
            "them ends an episode. If it marks being at a goal and not a reset, pass "
            f"ignore_terminals=True{more}."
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
    every = table.get("episode_terminals")  # d3rlpy 1's, for every end.
    if ended and every is not None and not np.array_equal(every.ravel(), ended[0]):
        cut.append(np.zeros_like(ended[0]))
    # On its own, such a flag marks every end.
    if not ended or not (cut or is_episode) or len({each.size for each in ended + cut}) > 1:
        return np.zeros(0, bool)
    return ended[0] & ~cut[0] if cut else ended[0]
