"""Columns that mislead as plain numbers, and what the networks are given in their place.

q and -q are one orientation, an angle's two ends are one heading, and a code's neighbours have
nothing in common with it.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gas_gym.data.sampling import Trajectories, evenly
from gas_gym.preprocessing.forms import Forms
from gas_gym.utils.types import Floats

MATRIX_SIZE = 9
MAX_CATEGORIES = 1024


class Encoding(nn.Module):
    """Zeroes some columns of a state, and appends inputs that stand for them.

    Args:
        size: Of a state.
        quaternions: The first column of each. Its four parts, in any order, become a matrix.
        angles: Each (column, period), which becomes a cosine and a sine.
        categories: Each (column, values), which becomes one input for each value.
        ignored: Columns that nothing stands for.
    """

    kept: Tensor
    rotation: Tensor
    extra_columns: Tensor
    constants: Tensor

    def __init__(
        self,
        size: int,
        quaternions: Sequence[int] = (),
        angles: Sequence[tuple[int, float]] = (),
        categories: Sequence[tuple[int, Sequence[float]]] = (),
        ignored: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.size, self.quaternions, self.ignored = size, tuple(quaternions), tuple(ignored)
        self.angles, self.categories = dict(angles), dict(categories)
        extras = 2 * [(column, 2 * math.pi / period) for column, period in angles]
        extras += [(column, value) for column, values in categories for value in values]
        columns = [column for column, _ in extras]
        self.sources = np.array([*range(size), *np.repeat(quaternions, MATRIX_SIZE), *columns], int)
        """The column that each input comes from."""
        kept = np.ones(size, np.float32)
        kept[[*ignored, *columns, *(at + part for at in quaternions for part in range(4))]] = 0
        for name, array in (
            ("kept", kept),
            ("rotation", _quadratic_forms().copy()),
            ("extra_columns", np.array(columns, np.int64)),
            ("constants", np.array([constant for _, constant in extras], np.float32)),
        ):
            self.register_buffer(name, torch.from_numpy(array), persistent=False)
        self._is_plain = bool(kept.all())

    @property
    def forms(self) -> Forms:
        return Forms(self.quaternions, self.angles, self.categories)

    def saved(self) -> dict[str, Any]:
        """Return the constructor's arguments after `size`."""
        return {
            "quaternions": self.quaternions,
            "angles": list(self.angles.items()),
            "categories": list(self.categories.items()),
            "ignored": self.ignored,
        }

    def forward(self, states: Tensor) -> Tensor:
        if self._is_plain:
            return states
        parts = [states * self.kept]
        parts += [_matrix(states[:, at : at + 4], self.rotation) for at in self.quaternions]
        if len(self.constants):
            values, count = states[:, self.extra_columns], len(self.angles)
            phases = values[:, : 2 * count] * self.constants[: 2 * count]
            parts += [phases[:, :count].cos(), phases[:, count:].sin()]
            parts.append((values[:, 2 * count :] == self.constants[2 * count :]).float())
        return torch.cat(parts, dim=1)


def _matrix(quaternions: Tensor, forms: Tensor) -> Tensor:
    # With the rows last, each product runs along them, and not along four values at a time.
    parts = quaternions.T.contiguous()
    products = (parts[:, None] * parts).flatten(0, 1)
    squares = parts.square().sum(dim=0).clamp_min(1e-24)
    return (products / squares).T @ forms.to(parts.dtype)


@cache
def _quadratic_forms() -> Floats:
    """Return each entry of a rotation matrix as weights on the products of a quaternion's parts."""
    w, x, y, z = np.eye(4, dtype=np.float32)
    by = np.kron
    half = (by(w, w) + by(x, x) + by(y, y) + by(z, z)) / 2
    halves = [
        *(half - by(y, y) - by(z, z), by(x, y) - by(w, z), by(x, z) + by(w, y)),
        *(by(x, y) + by(w, z), half - by(x, x) - by(z, z), by(y, z) - by(w, x)),
        *(by(x, z) - by(w, y), by(y, z) + by(w, x), half - by(x, x) - by(y, y)),
    ]
    return 2 * np.stack(halves, axis=1)


def find_quaternions(states: Floats) -> tuple[int, ...]:
    """Return the first column of each run of four whose length is 1, and is not without any one."""
    continuous = ((states > states.min(axis=0)) & (states < states.max(axis=0))).any(axis=0)
    starts: list[int] = []
    for start in range(states.shape[1] - 3):
        squares = np.square(states[:, start : start + 4], dtype=np.float64)
        excess = squares.sum(axis=1, keepdims=True) - 1
        # A simulator may leave an episode's first quaternion unnormalised.
        four, three = (np.quantile(abs(each), 0.8, axis=0) for each in (excess, excess - squares))
        overlaps = starts and start < starts[-1] + 4
        is_unit = four < min(0.02, three.min() / 2)
        if is_unit and continuous[start : start + 4].all() and not overlaps:
            starts.append(start)
    return tuple(starts)


def find_period(before: Floats, after: Floats) -> float | None:
    """Return the period at which a column wraps: its leaps are plain steps the other way round."""
    steps, low, width = np.abs(after - before), before.min(), float(np.ptp(before))
    leaps, plain = steps[steps > width / 2], steps[steps <= width / 2]
    fills_the_middle = np.mean(abs(before - low - width / 2) < width / 4) >= 0.01
    if len(leaps) < 3 or not plain.any() or not fills_the_middle:
        return None
    longest = np.quantile(plain[plain > 0], 0.99)
    if longest > width / 4 or np.mean(width - leaps <= longest) < 0.9:
        return None
    # Whole numbers wrap one past their last value, and so does any column by its smallest gap.
    period = width + float(np.diff(np.unique(before)).min())
    return next((each for each in (2 * math.pi, 360.0) if abs(period / each - 1) < 0.02), period)


def step_table(states: Floats, data: Trajectories) -> Floats:
    """Return each column before some steps and after them, shape (columns, 2, steps)."""
    rows = evenly(data.rows, 100_000).cpu().numpy()
    return np.stack([states[rows].T, states[rows + 1].T], axis=1)


def marked_period(table: Floats, column: int) -> float:
    """Return the period of a column of a `step_table` that is known to be an angle.

    If it never wraps, it is read in the smallest unit that keeps all of its values apart. More than
    a turn counts only if the state repeats with it, as a heading's moves do.
    """
    if period := find_period(*table[column]):
        return period
    angle, width = table[column, 0].astype(float), float(np.ptp(table[column]))
    others = np.delete(table[:, 0], column, axis=0)
    effects = np.vstack([others, table[:, 1] - table[:, 0]]).T.astype(float)

    def unexplained(period: float) -> np.ndarray:
        phases = 2 * math.pi * angle / period
        terms = np.column_stack([np.cos(phases), np.sin(phases), angle, np.ones(len(angle))])
        return (effects - terms @ np.linalg.lstsq(terms, effects)[0]).var(axis=0)

    for period in (2 * math.pi, 360.0):
        if width <= 1.02 * period or (unexplained(period) < 0.8 * unexplained(math.inf)).any():
            return period
    return 2 * width


def find_categories(before: Floats, after: Floats) -> list[float] | None:
    """Return a column's values, if they are codes: whole numbers that seldom lead to the next."""
    if (before % 1).any() or (after % 1).any():
        return None
    values, ranks = np.unique([before, after], return_inverse=True)
    first, second = np.sort(ranks.reshape(2, -1), axis=0)
    joined = len(np.unique(first[second == first + 1]))
    is_code = 2 < len(values) <= MAX_CATEGORIES and 2 * joined < len(values) - 1
    return values.tolist() if is_code else None
