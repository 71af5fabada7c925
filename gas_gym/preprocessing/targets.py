"""Actions that are places to go, such as a servo's angle, learned as the way that is left.

As it stands, such an action is mostly the position again, and a wrapping one leaps.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gas_gym.preprocessing.actions import ActionScale
from gas_gym.preprocessing.encoding import Encoding
from gas_gym.preprocessing.forms import wrapped
from gas_gym.preprocessing.outputs import Targets
from gas_gym.utils.types import Floats

_TURN = 2 * math.pi
# The gap to a target must explain this share of its column's steps, and this many times the share
# that the action alone does.
_EXPLAINED, _BETTER = 0.25, 3
# A target that does not wrap is left alone, unless its column explains this share of it.
_MOSTLY_POSITION = 0.8
_WIDTHS = 0.8 ** np.arange(25)


class _Fit(NamedTuple):
    explained: float
    column: int
    sine: int
    slope: float
    offset: float
    period: float
    width: float


def find_targets(
    states: Floats,
    following: Floats,
    actions: Floats,
    scale: ActionScale,
    encoding: Encoding,
    *,
    only_angles: bool,
) -> Targets | None:
    """Return the targets among some steps' normalised `actions`, if there are any."""
    ways = list(_followers(states.astype(float), following.astype(float), encoding))
    ways = [way for way in ways if way[-1] or not only_angles]
    halves, middles = (scale.high - scale.low) / 2, (scale.high + scale.low) / 2
    plain, fits = _Fit(0.0, 0, -1, 0.0, 0.0, 0.0, 1.0), []
    for action, half, middle in zip(actions.T.astype(float), halves, middles, strict=True):
        found = (fit for way in ways if half for fit in _fits(action, half, middle, *way))
        fits.append(max(found, default=plain))
    if all(fit is plain for fit in fits):
        return None
    _, columns, sines, *numbers = zip(*fits, strict=True)
    return Targets(np.array(columns), np.array(sines), *np.array(numbers, np.float32))


def _followers(states: Floats, following: Floats, encoding: Encoding) -> Iterator[tuple[Any, ...]]:
    """Yield each column or pair that might follow a target, its values, steps and period."""
    skipped = {*encoding.ignored, *encoding.categories}
    for column in sorted({*range(encoding.size)} - skipped):
        period, steps = encoding.angles.get(column, 0.0), following[:, column] - states[:, column]
        if steps.any():
            yield column, -1, states[:, column], wrapped(steps, period), period
    bounded = np.flatnonzero((np.abs(states).max(axis=0) <= 1.01) & (np.ptp(states, axis=0) > 1.9))
    for cosine, sine in itertools.permutations(bounded.tolist(), 2):
        if np.abs(np.hypot(states[::50, cosine], states[::50, sine]) - 1).mean() < 0.01:
            now, then = (np.arctan2(each[:, sine], each[:, cosine]) for each in (states, following))
            yield cosine, sine, now, wrapped(then - now, _TURN), _TURN


def _fits(
    action: np.ndarray,
    half: float,
    middle: float,
    column: int,
    sine: int,
    level: np.ndarray,
    steps: np.ndarray,
    period: float,
) -> Iterator[_Fit]:
    if period:
        # The action may be in the column's unit, in radians or degrees, or span a turn in its own.
        turns = [each for each in (period, _TURN, 360.0, 2.0, 1.0) if 0.9 < 2 * half / each < 1.1]
        maps = [(turn / period / half, -middle / half, turn / half) for turn in turns[:1]]
    else:
        terms = np.column_stack([level, steps, np.ones(len(level))])
        slope, _, offset = np.linalg.lstsq(terms, action)[0]
        is_position = np.var(action - slope * level) < (1 - _MOSTLY_POSITION) * np.var(action)
        maps = [(slope, offset, 0.0)] if is_position else []
    for slope, offset, turn in maps:
        gaps = wrapped(action - slope * level - offset, turn)
        widths = np.quantile(np.abs(gaps), 0.999) * _WIDTHS
        shares = np.array([_explained(gaps.clip(-each, each), slope * steps) for each in widths])
        if shares.max() > max(_EXPLAINED, _BETTER * _explained(action, slope * steps)):
            width = widths[np.argmax(shares >= 0.99 * shares.max())]
            yield _Fit(shares.max(), column, sine, slope, offset, turn, width)


def _explained(cause: np.ndarray, effect: np.ndarray) -> float:
    """Return the squared correlation, or 0 if it is not positive."""
    product = np.mean((cause - cause.mean()) * (effect - effect.mean()))
    return float(product**2 / (cause.var() * effect.var())) if product > 0 else 0.0
