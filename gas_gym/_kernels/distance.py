"""The distance between two rows, for numba's loops."""

import numpy as np

from gas_gym._kernels.jit import njit
from gas_gym.utils.types import Floats, Indices


@njit(fastmath=True, forceinline=True, plain=lambda a, i, b, j: np.square(a[i] - b[j]).sum())
def squared_distance(a: Floats, i: int, b: Floats, j: int) -> np.float32:
    """Return the squared distance from row `i` of `a` to row `j` of `b`."""
    total = np.float32(0)
    for axis in range(a.shape[1]):
        gap = a[i, axis] - b[j, axis]
        total += gap * gap
    return total


@njit(plain=lambda points, rows, others: np.linalg.norm(points[rows] - points[others], axis=1))
def distances(points: Floats, rows: Indices, others: Indices) -> Floats:
    """Return the distance from each of the `rows` of `points` to its one of the `others`."""
    found = np.empty(len(rows), np.float32)
    for index in range(len(rows)):
        found[index] = np.sqrt(squared_distance(points, rows[index], points, others[index]))
    return found
