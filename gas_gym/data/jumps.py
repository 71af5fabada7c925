"""Finding resets that no flag marks. Each one would teach a shortcut that does not exist."""

import warnings
from dataclasses import replace

import numpy as np

from gas_gym.data import arrays
from gas_gym.data.rows import Rows
from gas_gym.errors import GASWarning

_TIMES_USUAL = 8  # A leap is this many times a column's usual large step,
_TIMES_NEIGHBOURS = 4  # this many times the steps just before and after it,
_SHARE_OF_RANGE = 0.005  # and at least this share of the column's range.
_TIMES_INFLATED = 2  # Lone steps may raise the usual one this much, and still count as usual.
_MIN_MOVES = 5  # With fewer moves than this, a column has no usual step.
_RATE_CORRELATION = 0.7
_SAMPLE_VALUES = 2**20
_SAMPLE_ROWS = 2**15
_MAX_COLUMNS = 1024  # Wider entries are pictures, where columns say nothing on their own.


def handle_jumps(rows: Rows, *, split: bool) -> Rows:
    """End an episode at each jump, or else warn about them."""
    jumps = find_jumps(rows)
    if split:
        return replace(rows, episode_ends=np.union1d(rows.episode_ends, jumps + 1))
    if len(jumps):
        first, *others = rows.source_rows(jumps[:6])
        more = f", and {len(jumps) - 1} more time(s): after rows {', '.join(map(str, others))}"
        warnings.warn(
            f"The observations jump from row {first} to row {first + 1} inside an episode"
            f"{more if others else ''}{', ...' if len(jumps) > 6 else ''}. That looks like a "
            "reset with no flag. Pass split_at_jumps=True to end episodes there, or "
            "split_at_jumps=False if the env really moves that way.",
            GASWarning,
            stacklevel=2,
        )
    return rows


def find_jumps(rows: Rows) -> np.ndarray:
    """Return the rows after which the state jumps within an episode.

    Each column is judged by its own steps, so units, noise and toggles do not matter. One column
    may leap in healthy data (a collision, an angle that wraps), so a column is trusted only once
    it has leapt together with another, or across values that the data never takes.
    """
    entries = arrays.entries(rows.observations).values()
    tables = [arrays.as_columns(array) for array in entries if not arrays.is_image(array)]
    tables = [table for table in tables if table.shape[1] <= _MAX_COLUMNS]
    inside = np.ones(len(rows.actions), dtype=bool)
    inside[rows.episode_ends - 1] = False
    starts = np.flatnonzero(inside)
    if not tables or len(starts) < _MIN_MOVES:
        return starts[:0]

    def values_at(indices: np.ndarray) -> np.ndarray:
        picked = [table.take(indices, axis=0, mode="clip") for table in tables]
        return np.concatenate(picked, axis=1, dtype=np.float64)

    block = max(_SAMPLE_VALUES // sum(table.shape[1] for table in tables), 1)
    count = min(block, _SAMPLE_ROWS, len(starts))
    sample = np.sort(np.random.default_rng(0).choice(starts, count, replace=False))
    earlier, start, values, later = (values_at(sample + offset) for offset in range(-1, 3))
    steps = values - start
    beside = np.maximum(np.abs(start - earlier), np.abs(later - values))
    usual = np.array([_usual_step(*pair) for pair in zip(np.abs(steps).T, beside.T, strict=True)])
    threshold = np.maximum(_TIMES_USUAL * usual, _SHARE_OF_RANGE * np.ptp(values, axis=0))

    found = []
    n_large = np.zeros(len(usual), dtype=int)
    for first in range(0, len(inside), block):
        # Row i of `size` is the step into row first + i.
        last = min(first + block, len(inside))
        size = np.abs(np.diff(values_at(np.arange(first - 1, last + 2)), axis=0))
        large = (size[1:-1] > threshold) & inside[first:last, None]
        at = np.flatnonzero(large.any(axis=1))
        alone = size[at + 1] > _TIMES_NEIGHBOURS * np.maximum(size[at], size[at + 2])
        n_large += large[at].sum(axis=0)
        is_leap = large[at] & alone
        found.append((at[is_leap.any(axis=1)] + first, is_leap[is_leap.any(axis=1)]))
    candidates, leaps = map(np.concatenate, zip(*found, strict=True))
    if not len(candidates):
        return candidates

    # A velocity may change at once, as long as the position that it drives does not.
    is_driving = ~leaps @ _is_rate_of(values, steps).T
    # So may a column whose large steps mostly come in bursts, as at impacts.
    is_bursty = 2 * leaps.sum(axis=0) < n_large
    before, after = values_at(candidates), values_at(candidates + 1)
    leaps &= ~(is_driving | is_bursty | _wraps(before, after, 2 * usual))
    together = leaps.sum(axis=1, keepdims=True) > 1
    trusted = (leaps & (together | _crosses_gap(before, after, values))).any(axis=0)
    return candidates[(leaps & trusted).any(axis=1)]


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


def _is_rate_of(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return whether column i follows the steps of another column j, shape (i, j)."""

    def unit(columns: np.ndarray) -> np.ndarray:
        clipped = columns.clip(*np.quantile(columns, [0.05, 0.95], axis=0))
        centred = clipped - clipped.mean(axis=0)
        return centred / np.linalg.norm(centred, axis=0).clip(min=1e-30)

    is_rate = np.abs(unit(values).T @ unit(steps)) > _RATE_CORRELATION
    np.fill_diagonal(is_rate, False)
    return is_rate


def _crosses_gap(before: np.ndarray, after: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Return whether each move has data on both sides, and none in its middle half."""
    middle, reach = (before + after) / 2, np.abs(after - before) / 4
    crosses = np.zeros(before.shape, dtype=bool)
    for column, values in enumerate(np.sort(sample.T)):
        low = np.searchsorted(values, middle[:, column] - reach[:, column])
        high = np.searchsorted(values, middle[:, column] + reach[:, column])
        crosses[:, column] = (low == high) & (
            np.minimum(low, len(values) - low) > len(values) / 100
        )
    return crosses
