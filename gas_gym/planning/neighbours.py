"""Exact radius searches in ψ, in time that grows with the points and not with their pairs.

Points are binned on a grid over their three main axes. A projection never lengthens a distance,
so everything within one cell's width of a point lies in the 27 cells around it.
"""

from dataclasses import dataclass

import numpy as np
from numba import njit
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

_SIDE = 128
_AROUND = np.array(
    [(x * _SIDE + y) * _SIDE + z for x in (0, -1, 1) for y in (0, -1, 1) for z in (0, -1, 1)]
)


def main_axes(points: Floats, count: int) -> Floats:
    """Return the directions along which the points spread most, as columns."""
    sample = points[:: max(1, len(points) // 8192)].astype(np.float64)
    sample -= sample.mean(axis=0)
    return np.linalg.eigh(sample.T @ sample)[1][:, ::-1][:, :count].astype(np.float32)


@dataclass(frozen=True)
class Grid:
    """Numbers the cells of a grid whose cells are at least `radius` wide."""

    axes: Floats
    corner: Floats
    width: Floats

    @classmethod
    def over(cls, points: Floats, radius: float) -> "Grid":
        axes = main_axes(points, 3)
        projected = points @ axes
        width = np.maximum(1.001 * radius, np.ptp(projected, axis=0) / (_SIDE - 3))
        return cls(axes, projected.min(axis=0), width)

    def cells(self, points: Floats) -> Indices:
        position = ((points @ self.axes - self.corner) / self.width).clip(0, _SIDE - 3)
        return (position.astype(np.int64) + 1) @ _SIDE ** np.arange(self.axes.shape[1])


@njit(cache=True, fastmath=True, inline="always")
def squared_distance(a: Floats, i: int, b: Floats, j: int) -> np.float32:
    total = np.float32(0)
    for axis in range(a.shape[1]):
        gap = a[i, axis] - b[j, axis]
        total += gap * gap
    return total


@njit(cache=True)
def _bin(cells: Indices) -> tuple[Indices, Indices]:
    """Chain the points of each cell: `head[cell]`, then `link[point]`, until -1."""
    head, link = np.full(_SIDE**3, -1), np.empty(len(cells), np.int64)
    for point in range(len(cells)):
        link[point], head[cells[point]] = head[cells[point]], point
    return head, link


@njit(cache=True, fastmath=True, inline="always")
def _nearest(
    points: Floats, row: int, cell: int, sites: Floats, head: Indices, link: Indices, radius: float
) -> int:
    best, least = -1, np.float32(radius * radius)
    for offset in _AROUND:
        site = head[cell + offset]
        while site >= 0:
            distance = squared_distance(points, row, sites, site)
            if distance < least or (distance == least and (best < 0 or site < best)):
                best, least = site, distance
            site = link[site]
    return best


@njit(cache=True, fastmath=True)
def _assign(points: Floats, cells: Indices, sites: Floats, own: Indices, radius: float) -> Indices:
    head, link = _bin(own)
    found = np.empty(len(points), np.int64)
    for row in range(len(points)):
        found[row] = _nearest(points, row, cells[row], sites, head, link, radius)
    return found


@njit(cache=True, fastmath=True)
def _lead(points: Floats, cells: Indices, radius: float, limit: int) -> Indices:
    head, link = np.full(_SIDE**3, -1), np.empty(limit, np.int64)
    leaders, count = np.empty((limit, points.shape[1]), np.float32), 0
    labels = np.full(len(points), -1)
    for row in range(len(points)):
        label = _nearest(points, row, cells[row], leaders, head, link, radius)
        if label < 0:
            if count == limit:
                break
            label, count = count, count + 1
            leaders[label] = points[row]
            link[label], head[cells[row]] = head[cells[row]], label
        labels[row] = label
    return labels


@njit(cache=True, fastmath=True)
def _pairs(points: Floats, cells: Indices, radius: float) -> Indices:
    head, link = _bin(cells)
    pairs = []
    for row in range(len(points)):
        for offset in _AROUND:
            other = head[cells[row] + offset]
            while other > row:
                if squared_distance(points, row, points, other) <= radius * radius:
                    pairs.append(row)
                    pairs.append(other)
                other = link[other]
    return np.array(pairs, np.int64).reshape(-1, 2)


def nearest_within(points: Floats, sites: Floats, radius: float) -> Indices:
    """Return each point's nearest site, or -1 where none lies within `radius`."""
    grid = Grid.over(sites, radius)
    return _assign(points, grid.cells(points), sites, grid.cells(sites), radius)


def pairs_within(points: Floats, radius: float) -> Indices:
    """Return every pair (i, j), i < j, at most `radius` apart, shape (pairs, 2)."""
    return _pairs(points, Grid.over(points, radius).cells(points), radius)


def leader_labels(points: Floats, radius: float, limit: int) -> Indices:
    """Cluster in order: a point joins its nearest leader within `radius`, or becomes a leader.

    Stops at the point that would be leader number `limit` + 1, labelling the rest -1.
    """
    return _lead(points, Grid.over(points, radius).cells(points), radius, limit)


@njit(cache=True, fastmath=True)
def nearest(points: Floats, sites: Floats) -> tuple[Indices, Floats]:
    """Return each point's nearest site and its distance, however far, by trying every site."""
    found, least = np.zeros(len(points), np.int64), np.full(len(points), 3e38, np.float32)
    for row in range(len(points)):
        for site in range(len(sites)):
            distance = squared_distance(points, row, sites, site)
            if distance < least[row]:
                found[row], least[row] = site, distance
    return found, np.sqrt(least)
