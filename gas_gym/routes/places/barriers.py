"""Finding the places that trajectories cross in one direction only.

A node at a one-way door holds states from both sides. The data enters it from below and leaves it
upwards, so each of its edges looks real, yet no trajectory ever gets through. Counting crossings
of planes near the node finds the door itself.
"""

import numpy as np
from numpy.typing import NDArray

from gas_gym._kernels.distance import squared_distance
from gas_gym._kernels.jit import njit
from gas_gym.graph.graph import unit
from gas_gym.utils.types import Floats, Indices, Mask

# A crossing must start and end this many steps from the plane, since a barrier is never quite flat.
_MARGIN = 0.75
_FEWEST_CROSSINGS = 12
_STRAY_SHARE = 0.04
_PASSES_PER_NODE = 1024
_LONGEST_PASS = 128
_NORMALS = 24
_OFFSETS = 17
# Normals are tried side by side, in a multiple of this many lanes.
_LANES = 16


def crosses_backwards(
    edges: Indices,
    nodes: Floats,
    embeddings: Floats,
    labels: Indices,
    episode_ends: Indices,
    horizon: float,
    failures: Indices,
) -> Mask:
    """Mark the edges that go the wrong way through a barrier beside either of their nodes.

    Args:
        failures: The last rows of falls and jumps. What led to them had no chance to come back.
    """
    radius = 0.75 * horizon + 2 * _MARGIN
    passes = _passes(embeddings, labels, episode_ends, nodes, radius)
    passes = passes[~np.isin(passes[:, 2], failures)]
    passes = passes[np.argsort(passes[:, 0], kind="stable")]
    bounds = np.searchsorted(passes[:, 0], np.arange(len(nodes) + 1))
    offsets = np.linspace(-horizon / 2, horizon / 2, _OFFSETS)
    normals, levels = np.zeros_like(nodes), np.zeros(len(nodes))
    for node in np.flatnonzero(np.diff(bounds) >= _FEWEST_CROSSINGS):
        own = passes[bounds[node] : bounds[node + 1]]
        if barrier := _barrier(embeddings, nodes[node], own, offsets):
            normals[node], levels[node] = barrier
    wrong = np.zeros(len(edges), bool)
    for owners in edges.T:
        beside = np.flatnonzero(np.take(normals.any(axis=1), owners))
        owner = owners[beside]
        start, end = (
            np.einsum("ij,ij->i", nodes[side], normals[owner]) - levels[owner]
            for side in edges[beside].T
        )
        # A node on the barrier itself counts as being on whichever side is worse.
        wrong[beside] |= (start > -_MARGIN) & (end < _MARGIN) & (end < start + _MARGIN)
    return wrong


@njit()
def _passes(
    embeddings: Floats, labels: Indices, episode_ends: Indices, nodes: Floats, radius: float
) -> Indices:
    """Return (node, first row, last row) for each stretch of trajectory that visits a node."""
    found, start = [], 0
    covered, taken = np.full(len(nodes), -1), np.zeros(len(nodes), np.int64)
    for end in episode_ends:
        for row in range(start, end):
            node = labels[row]
            if node < 0 or row <= covered[node] or taken[node] == _PASSES_PER_NODE:
                continue
            first = last = row
            while first > max(start, row - _LONGEST_PASS, covered[node]):
                if squared_distance(embeddings, first - 1, nodes, node) > radius * radius:
                    break
                first -= 1
            while last < min(end - 1, row + _LONGEST_PASS):
                if squared_distance(embeddings, last + 1, nodes, node) > radius * radius:
                    break
                last += 1
            covered[node], taken[node] = last, taken[node] + 1
            for value in (node, first, last):
                found.append(value)
        start = end
    return np.array(found, np.int64).reshape(-1, 3)


def _barrier(
    embeddings: Floats, node: Floats, passes: Indices, offsets: NDArray[np.float64]
) -> tuple[Floats, float] | None:
    """Return the clearest one-way plane that these passes show, as (normal, level)."""
    lengths = passes[:, 2] + 1 - passes[:, 1]
    ends = lengths.cumsum()
    points = embeddings.take(
        np.arange(ends[-1]) + (passes[:, 2] + 1 - ends).repeat(lengths), axis=0
    )
    moves = points[ends - 1] - points[ends - lengths]
    longest = np.argsort(-np.linalg.norm(moves, axis=1))[: max(_NORMALS, len(moves) // 2)]
    ways = unit(moves[longest[:: max(1, len(longest) // _NORMALS)]])
    # Rows of zeros leave the plane as it is: one goes first, and others fill the lanes.
    still = np.zeros((_LANES - len(ways) % _LANES, len(node)), np.float32)
    ways, normal = np.concatenate([still[:1], ways, still[1:]]), unit(moves.sum(axis=0))
    # Tilt the plane ever more finely: sliding along a barrier crosses any plane that is askew.
    for tilt in (10, 0.4, 0.15):
        normals = unit(normal + np.float32(tilt) * ways)
        lowest = normals @ node + np.float32(offsets[0])
        counts = _crossings(points @ normals.T, ends, lowest, offsets[1] - offsets[0])
        best = np.maximum(counts[0] - 5 * counts[1], 0).sum(axis=0).argmax()
        normal, (forwards, backwards) = normals[best], counts[:, :, best]
        if (forwards - 3 * backwards).max() < _FEWEST_CROSSINGS / 2:
            return None
    closed = (forwards >= _FEWEST_CROSSINGS) & (backwards <= _STRAY_SHARE * forwards)
    return (normal, normal @ node + np.median(offsets[closed])) if closed.any() else None


@njit(fastmath=True)
def _crossings(heights: Floats, ends: Indices, lowest: Floats, spacing: float) -> NDArray[np.int32]:
    """Count the passes that cross each plane. Shape (forwards or backwards, offsets, normals).

    `heights` has the passes' rows, which end at `ends`, by the normals.
    """
    width, per_step = len(lowest), np.float32(1 / spacing)
    counts = np.zeros((2, _OFFSETS, width), np.int32)
    # Bit k of a mask stands for plane k.
    been_below, been_above = np.zeros(width, np.int32), np.zeros(width, np.int32)
    forwards, backwards = np.zeros(width, np.int32), np.zeros(width, np.int32)
    margin, start = np.float32(_MARGIN) * per_step, 0
    for end in ends:
        for row in range(start, end):
            for normal in range(width):
                level = (heights[row, normal] - lowest[normal]) * per_step + np.float32(1)
                below, above = _planes_from(level + margin), ~_planes_from(level - margin)
                forwards[normal] |= been_below[normal] & above
                backwards[normal] |= been_above[normal] & below
                been_below[normal] |= below
                been_above[normal] |= above
        for plane in range(_OFFSETS):
            for normal in range(width):
                counts[0, plane, normal] += forwards[normal] >> plane & 1
                counts[1, plane, normal] += backwards[normal] >> plane & 1
        for normal in range(width):
            been_below[normal] = been_above[normal] = forwards[normal] = backwards[normal] = 0
        start = end
    return counts


@njit(fastmath=True, inline="always")
def _planes_from(level: np.float32) -> np.int32:
    return np.int32(-1 << np.int32(min(max(level, np.float32(0)), np.float32(_OFFSETS))))
