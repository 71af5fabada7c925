"""Finding resets that no flag marks. Each one would teach a shortcut that does not exist."""

from dataclasses import replace

import numpy as np

from gas_gym.data import arrays
from gas_gym.data.ros.messages import places
from gas_gym.data.rows import Rows

_TIMES_USUAL = 8  # A leap is this many times a column's usual large step,
_TIMES_NEIGHBOURS = 4  # this many times the steps just before and after it,
_SHARE_OF_RANGE = 0.005  # and at least this share of the column's range.
_TIMES_INFLATED = 2  # Lone steps may raise the usual one this much, and still count as usual.
_TURN = 0.25  # A change of pace is this share of the usual step.
_MIN_MOVES = 5  # With fewer moves than this, a column has no usual step.
_IS_RATE, _MAY_BE_RATE = 0.7, 0.3  # Correlations of one column with the steps of another.
_SAMPLE_VALUES = 2**20
_SAMPLE_ROWS = 2**15
_MAX_COLUMNS = 1024  # Wider entries are pictures, where columns say nothing on their own.


def handle_jumps(rows: Rows, *, split: bool) -> Rows:
    """End an episode at each jump, or else warn about them."""
    jumps = find_jumps(replace(rows, observations=_without_scans(rows)))
    if split:
        return replace(rows, episode_ends=np.union1d(rows.episode_ends, jumps + 1))
    if len(jumps):
        first, *others = rows.source_rows(jumps[:6])
        more = f", and {len(jumps) - 1} more time(s): after rows {', '.join(map(str, others))}"
        arrays.warn(
            f"The observations jump from row {first} to row {first + 1} inside an episode"
            f"{more if others else ''}{', ...' if len(jumps) > 6 else ''}. That looks like a "
            "reset with no flag. Pass split_at_jumps=True to end episodes there, or "
            "split_at_jumps=False if the env really moves that way."
        )
    return rows


def _without_scans(rows: Rows) -> arrays.Observations:
    """A beam leaps whenever it passes a corner, so a bag's scans say nothing about resets."""
    state, topics = rows.observations, rows.labels.topics
    try:
        kept = [at for part, at in places(topics or {}) if part["kind"] != "scan"]
        if isinstance(state, dict):
            return {str(key): state[str(key)] for key in kept}
        return {str(at): state[:, at] for at in kept if isinstance(at, slice) and state.ndim == 2}
    except (LookupError, TypeError):  # It is from no bag.
        return state


def find_jumps(rows: Rows) -> np.ndarray:
    """Return the rows after which the state jumps within an episode.

    Each column is judged by its own steps, so units, noise and toggles do not matter. One column
    may leap in healthy data (a collision, an angle that wraps), so a column is trusted only once
    it has leapt together with another, or across values that the data never takes, or far beyond
    all its other steps while the rest of the state went on as before.
    """
    tables = arrays.vector_tables(rows.observations)
    tables = [table for table in tables if table.shape[1] <= _MAX_COLUMNS]
    inside = rows.is_step()
    starts = np.flatnonzero(inside)
    if not tables or len(starts) < _MIN_MOVES:
        return starts[:0]

    def values_at(indices: np.ndarray) -> np.ndarray:
        picked = [table.take(indices, axis=0, mode="clip") for table in tables]
        return np.concatenate(picked, axis=1, dtype=np.float64)

    def steps_at(indices: np.ndarray) -> np.ndarray:
        """The change of state between two episodes is no step, and counts as none."""
        return (values_at(indices + 1) - values_at(indices)) * inside[indices, None]

    def beside(indices: np.ndarray) -> np.ndarray:
        return np.maximum(np.abs(steps_at(indices - 1)), np.abs(steps_at(indices + 1)))

    block = max(_SAMPLE_VALUES // sum(table.shape[1] for table in tables), 1)
    count = min(block, _SAMPLE_ROWS, len(starts))
    sample = np.sort(np.random.default_rng(0).choice(starts, count, replace=False))
    values, steps = values_at(sample + 1), steps_at(sample)
    usual = np.array(list(map(_usual_step, np.abs(steps).T, beside(sample).T)))
    spans = np.ptp(values, axis=0)
    threshold = np.maximum(_TIMES_USUAL * usual, _SHARE_OF_RANGE * spans)

    found, n_large, largest = [], *np.zeros((2, len(usual)))
    for first in range(0, len(inside), block):
        last = min(first + block, len(inside))
        size = np.abs(np.diff(values_at(np.arange(first, last + 1)), axis=0))
        size[~inside[first:last]] = 0
        at = np.flatnonzero((size > threshold).any(axis=1))
        large = size[at] > threshold
        is_leap = large & (size[at] > _TIMES_NEIGHBOURS * beside(at + first))
        size[at] *= ~is_leap
        n_large, largest = n_large + large.sum(axis=0), np.maximum(largest, size.max(axis=0))
        found.append((at[is_leap.any(axis=1)] + first, is_leap[is_leap.any(axis=1)]))
    candidates, leaps = map(np.concatenate, zip(*found, strict=True))
    if not len(candidates):
        return candidates

    before, after = values_at(candidates), values_at(candidates + 1)
    size = np.abs(after - before)
    # A velocity may change at once. The position that it drives then changes its pace instead.
    turns = ~leaps & (np.abs(steps_at(candidates + 1) - steps_at(candidates - 1)) > _TURN * usual)
    is_driving = turns @ (_follows(values, steps) > _IS_RATE).T
    # So may a column whose large steps mostly come in bursts, as at impacts.
    is_bursty = 2 * leaps.sum(axis=0) < n_large
    # A thing that lies still may drop into place after most resets.
    spread = np.ptp(np.quantile(values, [0.25, 0.75], axis=0), axis=0)
    drops = leaps & ~inside[candidates - 1, None] & (size > _TIMES_NEIGHBOURS * spread)
    settles = drops & (drops.sum(axis=0) > max(len(rows.episode_ends) / 2, 1))
    leaps &= ~(is_driving | is_bursty | settles | _wraps(before, after, 2 * usual))
    together = leaps.sum(axis=1, keepdims=True) > 1
    # A counter or an angle in other units leaps over its whole range, time and again.
    is_cycle = (leaps & (size > spans - 2 * usual)).sum(axis=0) > 1
    may_drive = np.maximum(_follows(values, steps), _follows(np.abs(values), np.abs(steps)))
    stands_out = (size > _TIMES_NEIGHBOURS * largest) & ~(turns @ (may_drive > _MAY_BE_RATE).T)
    is_switch = (steps == 0).mean(axis=0) > 0.5
    is_sure = together | (stands_out & ~is_cycle & ~is_switch) | _crosses_gap(before, after, values)
    return candidates[(leaps & (leaps & is_sure).any(axis=0)).any(axis=1)]


def _wraps(before: np.ndarray, after: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Return whether each move only flips a sign (a quaternion, a bounce) or is a full turn."""
    size = np.abs(after - before)
    return np.abs([before + after, size - 2 * np.pi, size - 360]).min(axis=0) <= tolerance


def _usual_step(sizes: np.ndarray, beside: np.ndarray) -> float:
    """Return a column's usual large step, given the larger of the steps on either side of each."""
    usual = _large_step(sizes)
    # With short episodes, the resets are so many that they would pass for usual.
    calm = _large_step(sizes[(sizes <= _TIMES_NEIGHBOURS * beside) | (beside == 0)])
    return calm if _TIMES_INFLATED * calm < usual else usual


def _large_step(sizes: np.ndarray) -> float:
    moves = sizes[sizes > 0]
    return float(np.quantile(moves, 0.9, method="lower")) if len(moves) >= _MIN_MOVES else np.inf


def _follows(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return how closely column i follows the steps of another column j, shape (i, j)."""

    def unit(columns: np.ndarray) -> np.ndarray:
        clipped = columns.clip(*np.quantile(columns, [0.05, 0.95], axis=0))
        centred = clipped - clipped.mean(axis=0)
        return centred / np.linalg.norm(centred, axis=0).clip(min=1e-30)

    return np.abs(unit(values).T @ unit(steps)) * (1 - np.eye(values.shape[1]))


def _crosses_gap(before: np.ndarray, after: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Return whether each move has data on both sides, and none in its middle half."""
    middle, reach = (before + after) / 2, np.abs(after - before) / 4
    crosses = np.zeros(before.shape, dtype=bool)
    for column, values in enumerate(np.sort(sample.T)):
        low = np.searchsorted(values, middle[:, column] - reach[:, column])
        high = np.searchsorted(values, middle[:, column] + reach[:, column])
        has_both_sides = np.minimum(low, len(values) - low) > len(values) / 100
        crosses[:, column] = (low == high) & has_both_sides
    return crosses
