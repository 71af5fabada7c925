"""Measuring an env's own test of success, where it offers one for any pair of goals."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from gas_gym.utils.tolerance import Tolerance

# The offsets that are tried double from the least, and the edge is then found by halving.
_OFFSETS = 1e-5 * 2.0 ** np.arange(36)
_HALVINGS = 16

Test = Callable[[np.ndarray], bool]


def tolerance_of(env: Any, goals: np.ndarray | None) -> Tolerance | None:
    """Return how far from the first of some achieved `goals` the env still counts a success."""
    if goals is None or not isinstance(env, gymnasium.Env):
        return None
    inner = env
    while isinstance(inner, gymnasium.Wrapper):
        if isinstance(inner, gymnasium.ObservationWrapper):
            return None  # The test is in other units than the data.
        inner = inner.env
    try:
        return _measured(_test(inner, np.array(goals[0], float)), goals.shape[1])
    except Exception:  # The env has no such method, or it needs more than two goals.
        return None


def _test(env: Any, goal: np.ndarray) -> Test:
    for name in ("_is_success", "is_success"):
        if callable(own := getattr(env, name, None)):
            return lambda offset: bool(own(goal + offset, goal))
    at_goal = env.compute_reward(goal, goal, {})
    return lambda offset: bool(env.compute_reward(goal + offset, goal, {}) == at_goal)


def _measured(passes: Test, size: int) -> Tolerance | None:
    widths = np.array([min(_edge(passes, way), _edge(passes, -way)) for way in np.eye(size)])
    tested = np.isfinite(widths)
    if not (widths.all() and tested.any()):  # A dense reward changes with any offset.
        return None
    # Along the diagonal, a norm of order p over n values ends at n ** (-1 / p) of the widths.
    share = _edge(passes, np.where(tested, widths, 0))
    order = -math.log(tested.sum()) / math.log(share) if 0 < share < 0.99 else math.inf
    return Tolerance(tuple(float(f"{each:.4g}") for each in widths), max(round(order, 2), 1), True)


def _edge(passes: Test, way: np.ndarray) -> float:
    """Return how many times `way` the test allows."""
    outside = next((each for each in _OFFSETS if not passes(each * way)), math.inf)
    if outside in (_OFFSETS[0], math.inf):
        return 0.0 if outside < math.inf else outside
    inside = outside / 2
    for _ in range(_HALVINGS):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if passes(middle * way) else (inside, middle)
    return float(inside)
