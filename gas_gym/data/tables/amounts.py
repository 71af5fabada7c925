"""Telling whole-number actions that are amounts, such as a throttle, from numbered choices.

Choices are numbered in any order, so their effects on the state are unrelated to their numbers.
An amount's effect rises or falls with it, and is alike for neighbouring values.
"""

import math

import numpy as np

from gas_gym.data import arrays
from gas_gym.data.rows import Rows

_LUCK = 1e-3  # The chance with which choices may pass for amounts.
_ROUGH = 0.25  # How much neighbouring values' effects may differ, against the trend's variance.
_MAX_STEPS, _MAX_COLUMNS = 20_000, 64


def are_amounts(rows: Rows) -> bool:
    """Tell whether the actions are one column of whole numbers that act in their order."""
    actions = arrays.as_columns(rows.actions)
    if rows.action_space or rows.is_saved or actions.dtype.kind == "f" or actions.shape[1] > 1:
        return False
    # A held action only repeats its evidence, so the steps at which it changes are taken.
    is_step = rows.is_step()
    steps = np.flatnonzero(is_step & (np.diff(actions[:, 0], prepend=np.nan) != 0))[:_MAX_STEPS]
    values, taken, counts = np.unique(actions[steps, 0], return_inverse=True, return_counts=True)
    if len(values) < 3 or not (effects := _effects(rows, steps, is_step)).size:
        return False
    means = np.column_stack([np.bincount(taken, effect) / counts for effect in effects.T])
    shares, centred = counts / counts.sum(), values - np.average(values, weights=counts)
    trend = (shares * centred @ means) ** 2 / (shares @ centred**2)
    fit = (trend / (shares @ means**2 + 1e-9)).max()
    # However good the fit, a few choices may happen to be numbered in order.
    in_order = 2 * math.exp(-math.lgamma(float(values[-1]) - float(values[0]) + 2))
    luck = max(effects.shape[1] * (1 - fit) ** (len(values) / 2 - 1), in_order)
    # One number may also hold two choices, as 3 * row + column does. Then one effect zigzags.
    weights = 1 / (1 / counts[1:] + 1 / counts[:-1])
    noise = 1 + 3 * math.sqrt(3 / len(weights))  # Three deviations above what noise alone gives.
    rough = (weights @ np.diff(means, axis=0) ** 2 / len(weights) - noise) / (2 * weights.mean())
    return bool(luck < _LUCK and rough.max() < _ROUGH * trend.max())


def _effects(rows: Rows, steps: np.ndarray, is_step: np.ndarray) -> np.ndarray:
    """Return each column's change at these steps, its size and its growth, all standardised."""

    def change(offset: int) -> np.ndarray:
        at = (steps + offset).clip(0, len(is_step) - 2)
        at = np.where(is_step[at], at, steps)
        return rows.vectors(at + 1, _MAX_COLUMNS) - rows.vectors(at, _MAX_COLUMNS)

    effects = np.hstack([change(0), np.abs(change(0)), change(1) - change(-1)])
    effects = effects.clip(*np.quantile(effects, [0.01, 0.99], axis=0)) if effects.size else effects
    return (effects - effects.mean(axis=0)) / effects.std(axis=0).clip(min=1e-30)
