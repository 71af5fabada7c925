"""Exact radius searches in ψ, in time that grows with the points and not with their pairs.

Points are binned on a grid over their three main axes. A projection never lengthens a distance,
so everything within one cell's width of a point lies in the 27 cells around it.
"""

from typing import Any, NamedTuple

import numpy as np

from gas_gym._kernels.distance import squared_distance
from gas_gym._kernels.jit import njit
from gas_gym.utils.types import Floats, Indices

_SIDE = 1024
_AROUND = np.array(
    [(x * _SIDE + y) * _SIDE + z for x in (0, -1, 1) for y in (0, -1, 1) for z in (0, -1, 1)]
)
# Allows for rounding wherever a bound rules a point out.
_SLACK = 1.001
_MATES = 48
# About 2³² over the golden ratio: its multiples scatter evenly.
_GOLDEN = 0x9E3779B1


def main_axes(points: Floats, count: int) -> Floats:
    """Return the directions along which the points spread most, as columns."""
    sample = _sample(points)
    sample -= sample.mean(axis=0)
    return np.linalg.eigh(sample.T @ sample)[1][:, ::-1][:, :count].astype(np.float32)


def _sample(points: Floats) -> np.ndarray:
    return points[:: max(1, len(points) // 8192)].astype(np.float64)


class Grid(NamedTuple):
    """Cells at least `radius` wide. Those on the border also take whatever lies beyond it."""

    axes: np.ndarray
    """Three directions, each divided by the cells' width along it."""
    corner: np.ndarray

    @classmethod
    def over(cls, points: Floats, radius: float) -> "Grid":
        axes, found = np.zeros((3, points.shape[1])), main_axes(points, 3).T
        axes[: len(found)] = found
        projected = axes @ _sample(points).T
        width = np.maximum(_SLACK * radius, np.ptp(projected, axis=1) / (_SIDE - 3))
        return cls(axes / width[:, None], projected.min(axis=1) / width)


@njit(fastmath=True)
def _cell(points: Floats, row: int, axes: np.ndarray, corner: np.ndarray) -> int:
    x = y = z = 0.0
    for column in range(points.shape[1]):
        value = points[row, column]
        x, y, z = (
            x + value * axes[0, column],
            y + value * axes[1, column],
            z + value * axes[2, column],
        )
    cell = 0
    for position in (z - corner[2], y - corner[1], x - corner[0]):
        cell = cell * _SIDE + 1 + int(min(max(position, 0.0), _SIDE - 3.0))
    return cell


@njit()
def _cells(points: Floats, rows: Indices, axes: np.ndarray, corner: np.ndarray) -> Indices:
    cells = np.empty(len(rows), np.int64)
    for index, row in enumerate(rows):
        cells[index] = _cell(points, row, axes, corner)
    return cells


class _Bins(NamedTuple):
    """A hash table of sites by cell. A slot's are `head[slot]`, then `link[site]`, until -1."""

    head: Indices
    link: Indices
    cells: Indices

    @classmethod
    def with_room(cls, count: int) -> "_Bins":
        return cls(np.full(4 << count.bit_length(), -1), np.full(count, -1), np.full(count, -1))

    @classmethod
    def of(cls, sites: Floats, grid: Grid) -> "_Bins":
        bins = cls.with_room(len(sites))
        _fill(_cells(sites, np.arange(len(sites)), *grid), *bins)
        return bins


@njit(inline="always")
def _slot(cell: int, head: Indices) -> int:
    return (cell * _GOLDEN >> 24) & (len(head) - 1)


@njit()
def _fill(new: Indices, head: Indices, link: Indices, cells: Indices) -> None:
    for site, cell in enumerate(new):
        slot = _slot(cell, head)
        cells[site], link[site], head[slot] = cell, head[slot], site


@njit()
def _around(cell: int, head: Indices, link: Indices, cells: Indices, found: Indices) -> int:
    """Fill `found` with the sites of the 27 cells around one, and return how many."""
    count = 0
    for offset in _AROUND:
        site = head[_slot(cell + offset, head)]
        while site >= 0:
            if cells[site] == cell + offset:
                found[count], count = site, count + 1
            site = link[site]
    return count


@njit()
def _closest(
    points: Floats, row: int, sites: Floats, among: Indices, count: int, radius: float
) -> int:
    """Return the nearest site of the first `count` in `among`, or -1 if it is beyond `radius`."""
    best, least = len(sites), np.float32(radius * radius)
    for index in range(count):
        site = among[index]
        distance = squared_distance(points, row, sites, site)
        if distance < least or (distance == least and site < best):
            best, least = site, distance
    return best if best < len(sites) else -1


def leader_labels(
    points: Floats, radius: float, limit: int, rows: Indices | None = None
) -> Indices:
    """Cluster in order: a point joins its nearest leader within `radius`, or becomes a leader.

    Takes these `rows`, or all. Stops at the point that would be leader number `limit` + 1,
    labelling the rest -1.
    """
    rows = np.arange(len(points)) if rows is None else rows
    grid, bins = Grid.over(points, radius), _Bins.with_room(limit)
    return _lead(points, rows, float(radius), *grid, *bins)


@njit()
def _lead(
    points: Floats,
    rows: Indices,
    radius: float,
    axes: np.ndarray,
    corner: np.ndarray,
    head: Indices,
    link: Indices,
    cells: Indices,
) -> Indices:
    leaders, count = np.empty((len(link), points.shape[1]), np.float32), 0
    labels, near = np.full(len(rows), -1), np.empty(len(link), np.int64)
    gathered, size = -1, 0
    for index, row in enumerate(rows):
        cell = _cell(points, row, axes, corner)
        if cell != gathered:
            gathered, size = cell, _around(cell, head, link, cells, near)
        label = _closest(points, row, leaders, near, size, radius)
        if label < 0:
            if count == len(link):
                break
            label, count, slot, gathered = count, count + 1, _slot(cell, head), -1
            cells[label], link[label], head[slot] = cell, head[slot], label
            for column in range(points.shape[1]):
                leaders[label, column] = points[row, column]
        labels[index] = label
    return labels


def nearest_within(points: Floats, sites: Floats, radius: float) -> Indices:
    """Return each point's nearest site, or -1 where none lies within `radius`.

    It is quickest for many points in the order of a trajectory.
    """
    reach, grid = 2.0 * radius, Grid.over(sites, radius)
    mates = _mates(sites, reach, *_Bins.of(sites, Grid.over(sites, reach)))
    return _assign(points, sites, float(radius), *mates, *grid, *_Bins.of(sites, grid))


@njit()
def _mates(
    sites: Floats, reach: float, head: Indices, link: Indices, cells: Indices
) -> tuple[np.ndarray, Floats]:
    """Return each site's nearest others and their distances, in order; then -1 and `reach`."""
    mates = np.full((len(sites), _MATES), -1)
    gaps, near = np.full(mates.shape, reach, np.float32), np.empty(len(sites), np.int64)
    for site in range(len(sites)):
        for index in range(_around(cells[site], head, link, cells, near)):
            other, place = near[index], _MATES - 1
            gap = np.sqrt(squared_distance(sites, site, sites, other))
            if other != site and gap < gaps[site, place]:
                while place and gap < gaps[site, place - 1]:
                    mates[site, place] = mates[site, place - 1]
                    gaps[site, place], place = gaps[site, place - 1], place - 1
                mates[site, place], gaps[site, place] = other, gap
    return mates, gaps


@njit()
def _assign(
    points: Floats,
    sites: Floats,
    radius: float,
    mates: np.ndarray,
    gaps: Floats,
    axes: np.ndarray,
    corner: np.ndarray,
    head: Indices,
    link: Indices,
    cells: Indices,
) -> Indices:
    """Start from the last point's site: a better one is within the two distances of that."""
    found, near = np.empty(len(points), np.int64), np.empty(len(sites), np.int64)
    last, gathered, size = 0, -1, 0
    for row in range(len(points)):
        best, least, settled = last, squared_distance(points, row, sites, last), False
        away = np.sqrt(least)
        bound = _SLACK * (away + min(away, radius))
        for index in range(_MATES if away < 2 * radius else 0):
            site, settled = mates[last, index], gaps[last, index] > bound
            if settled or site < 0:
                break
            distance = squared_distance(points, row, sites, site)
            if distance < least or (distance == least and site < best):
                best, least = site, distance
                bound = _SLACK * (away + min(np.sqrt(least), radius))
        if settled:
            found[row] = best if least <= np.float32(radius * radius) else -1
        else:
            cell = _cell(points, row, axes, corner)
            if cell != gathered:
                gathered, size = cell, _around(cell, head, link, cells, near)
            found[row] = _closest(points, row, sites, near, size, radius)
        last = found[row] if found[row] >= 0 else best
    return found


def pairs_within(points: Floats, radius: float) -> Indices:
    """Return every pair (i, j), i < j, at most `radius` apart, shape (pairs, 2)."""
    return _pairs(points, float(radius), *_Bins.of(points, Grid.over(points, radius)))


def _plain_pairs(points: Floats, radius: float, *_: Any) -> Indices:
    exact, found = points.astype(np.float64), [np.empty((0, 2), np.int64)]
    squares = np.einsum("ij,ij->i", exact, exact)
    for start in range(0, len(points), 256):
        gaps = (
            squares[start : start + 256, None] + squares - 2 * exact[start : start + 256] @ exact.T
        )
        found.append(
            np.argwhere(np.triu(gaps <= radius * radius, start + 1)) + np.array([start, 0])
        )
    return np.concatenate(found)


@njit(plain=_plain_pairs)
def _pairs(points: Floats, radius: float, head: Indices, link: Indices, cells: Indices) -> Indices:
    pairs, near = [0][:0], np.empty(len(points), np.int64)
    for row in range(len(points)):
        for index in range(_around(cells[row], head, link, cells, near)):
            other = near[index]
            if other > row and squared_distance(points, row, points, other) <= radius * radius:
                pairs.append(row)
                pairs.append(other)
    return np.array(pairs, np.int64).reshape(-1, 2)


def _plain_nearest(points: Floats, sites: Floats) -> tuple[Indices, Floats]:
    exact = sites.astype(np.float64)
    halves, found = np.einsum("ij,ij->i", exact, exact) / 2, np.empty(len(points), np.int64)
    for start in range(0, len(points), count := 1 + 2**18 // len(sites)):
        found[start : start + count] = (halves - points[start : start + count] @ exact.T).argmin(1)
    return found, np.linalg.norm(points - sites[found], axis=1)


@njit(fastmath=True, plain=_plain_nearest)
def nearest(points: Floats, sites: Floats) -> tuple[Indices, Floats]:
    """Return each point's nearest site and its distance, however far, by trying every site."""
    found, least = np.zeros(len(points), np.int64), np.full(len(points), 3e38, np.float32)
    # The sites go by in blocks that stay in the cache.
    for first in range(0, len(sites), 1024):
        for row in range(len(points)):
            for site in range(first, min(first + 1024, len(sites))):
                distance = squared_distance(points, row, sites, site)
                if distance < least[row]:
                    found[row], least[row] = site, distance
    return found, np.sqrt(least)


def nearest_strangers(points: Floats, groups: Indices) -> Indices:
    """Return the nearest pair of points (i, j), i < j, that leads out of each group, once each.

    The largest group is left for the others to find.
    """
    keys = points @ main_axes(points, 1)[:, 0].astype(np.float64)
    order = np.argsort(keys, kind="stable")
    found = _strangers(points[order], keys[order], groups[order], np.bincount(groups))
    pairs = np.stack(np.divmod(np.unique(found[found >= 0]), len(points)), axis=1)
    return np.sort(order[pairs], axis=1)


@njit()
def _strangers(points: Floats, keys: np.ndarray, groups: Indices, sizes: Indices) -> Indices:
    """Sweep both ways along the sorted `keys`. Ties go to the first pair, so none make a cycle."""
    found, least = np.full(len(sizes), -1), np.full(len(sizes), np.inf)
    count, largest = len(points), sizes.argmax()
    for row, group in enumerate(groups):
        for step in range(1, count if group != largest else 0):
            within = False
            for other in (row - step, row + step):
                if 0 <= other < count and (keys[other] - keys[row]) ** 2 <= _SLACK * least[group]:
                    within = True
                    if groups[other] != group:
                        distance = squared_distance(points, row, points, other)
                        pair = min(row, other) * count + max(row, other)
                        if distance < least[group] or (
                            distance == least[group] and pair < found[group]
                        ):
                            found[group], least[group] = pair, distance
            if not within:
                break
    return found


def sorted_by_place(points: Floats, rows: Indices, radius: float) -> Indices:
    """Return `rows` cell by cell, and shuffled within each cell."""
    # A key is the cell, then the row times an odd number, which is a shuffle that can be undone.
    keys = _cells(points, rows, *Grid.over(points, radius)).view(np.uint64)
    keys <<= 32
    keys |= rows.astype(np.uint32) * np.uint32(_GOLDEN)
    keys.sort()
    keys *= pow(_GOLDEN, -1, 2**32)
    keys &= 2**32 - 1
    return keys.view(np.int64)
