"""Finding the nodes near one point, exactly, without trying them all.

The nodes are sorted along their main axis, and a search sweeps outwards from the point. A
projection never lengthens a distance, so a few main axes rule out almost every node that it meets.
"""

from typing import Any, NamedTuple

import numpy as np

from gas_gym._kernels.distance import squared_distance
from gas_gym._kernels.jit import njit
from gas_gym._kernels.neighbours import main_axes, nearest
from gas_gym.utils.types import Floats, Indices

_AXES = 8
# Allows for rounding in the projection.
_SLACK = np.float32(1.01)
ANYWHERE = 1e19


class Lookup(NamedTuple):
    sites: Floats
    axes: Floats
    """The sites' mean, then their main axes."""
    keys: Floats
    """The sites along those axes, sorted by the first."""
    order: Indices
    """Each key's site."""

    @classmethod
    def over(cls, sites: Floats) -> "Lookup":
        sites, axes = np.array(sites, np.float32, order="C"), main_axes(sites, _AXES).T
        axes = np.pad(axes, ((0, _AXES - len(axes)), (0, 0)))
        mean = sites.mean(axis=0)
        keys = ((sites - mean).astype(np.float64) @ axes.T).astype(np.float32)
        order = np.argsort(keys[:, 0], kind="stable")
        return cls(sites, np.vstack([mean, axes]), keys[order], order)

    def nearest(self, points: Floats, radius: float = ANYWHERE) -> tuple[Indices, Floats]:
        """Return each point's nearest site and its distance: -1 and infinity beyond `radius`."""
        return _nearest(np.array(points, np.float32, order="C"), float(radius), *self)


def _plain_sweep(points: Floats, row: int, lookup: Lookup, radius: float, found: Indices) -> int:
    offsets = lookup.sites - points[row]
    squares = np.einsum("ij,ij->i", offsets, offsets)
    if not len(found):
        return int(squares.argmin()) if float(squares.min()) <= radius * radius else -1
    near = np.flatnonzero(squares <= np.float32(radius * radius))
    found[: len(near)] = near
    return len(near)


@njit(fastmath=True, plain=_plain_sweep)
def sweep(points: Floats, row: int, lookup: Lookup, radius: float, found: Indices) -> int:
    """Fill `found` with the sites within `radius` of a point, and return how many.

    If `found` has no room, return the nearest of them instead, or -1.
    """
    sites, axes, keys, order = lookup
    key = np.zeros(_AXES, np.float32)
    for axis in range(_AXES):
        total = np.float32(0)
        for column in range(axes.shape[1]):
            total += (points[row, column] - axes[0, column]) * axes[1 + axis, column]
        key[axis] = total
    below, above = 0, len(keys)
    while below < above:
        middle = (below + above) // 2
        below, above = (middle + 1, above) if keys[middle, 0] < key[0] else (below, middle)
    below, result = above - 1, 0 if len(found) else -1
    least = np.float32(radius * radius)
    bound = least * _SLACK + np.float32(1e-4)
    while below >= 0 or above < len(keys):
        upwards = below < 0 or (above < len(keys) and (above + below) % 2 == 1)
        place = above if upwards else below
        if (keys[place, 0] - key[0]) ** 2 > bound:
            below, above = (below, len(keys)) if upwards else (-1, above)
            continue
        below, above = (below, above + 1) if upwards else (below - 1, above)
        rough = np.float32(0)
        for axis in range(_AXES):
            rough += (keys[place, axis] - key[axis]) ** 2
        if rough <= bound:
            site = order[place]
            distance = squared_distance(points, row, sites, site)
            if len(found):
                found[result] = site
                result += int(distance <= least)
            elif distance < least or (distance == least and not 0 <= result < site):
                result, least, bound = site, distance, distance * _SLACK + np.float32(1e-4)
    return result


def _plain_nearest(points: Floats, radius: float, sites: Floats, *_: Any) -> tuple[Indices, Floats]:
    found, gaps = nearest(points, sites)
    return np.where(gaps <= radius, found, -1), np.where(gaps <= radius, gaps, np.float32(np.inf))


@njit(plain=_plain_nearest)
def _nearest(
    points: Floats, radius: float, sites: Floats, axes: Floats, keys: Floats, order: Indices
) -> tuple[Indices, Floats]:
    found, gaps = np.empty(len(points), np.int64), np.empty(len(points), np.float32)
    for row in range(len(points)):
        site = found[row] = sweep(points, row, Lookup(sites, axes, keys, order), radius, found[:0])
        gaps[row] = np.sqrt(squared_distance(points, row, sites, site)) if site >= 0 else np.inf
    return found, gaps
