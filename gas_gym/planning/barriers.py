"""Finding the places that trajectories cross in one direction only.

A node at a one-way door holds states from both sides. The data enters it from below and leaves it
upwards, so each of its edges looks real, yet no trajectory ever gets through. Counting crossings
of planes near the node finds the door itself.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from gas_gym.planning.neighbours import Floats, Indices, squared_distance

# A crossing must start and end this many steps from the plane, since a barrier is never quite flat.
_MARGIN = 0.75
_FEWEST_CROSSINGS = 12
_STRAY_SHARE = 0.04
_PASSES_PER_NODE = 1024
_LONGEST_PASS = 128
_NORMALS = 24
_OFFSETS = 17


def crosses_backwards(
    edges: Indices,
    nodes: Floats,
    embeddings: Floats,
    labels: Indices,
    episode_ends: Indices,
    horizon: float,
) -> NDArray[np.bool_]:
    """Mark the edges that go the wrong way through a barrier beside either of their nodes."""
    radius = 0.75 * horizon + 2 * _MARGIN
    passes = _passes(embeddings, labels, episode_ends, nodes, radius)
    passes = passes[np.argsort(passes[:, 0], kind="stable")]
    bounds = np.searchsorted(passes[:, 0], np.arange(len(nodes) + 1))
    offsets = np.linspace(-horizon / 2, horizon / 2, _OFFSETS)
    normals, levels = np.zeros_like(nodes), np.zeros(len(nodes))
    for node in np.flatnonzero(np.diff(bounds) >= _FEWEST_CROSSINGS):
        own = passes[bounds[node] : bounds[node + 1]]
        if barrier := _barrier(embeddings, nodes[node], own, offsets):
            normals[node], levels[node] = barrier
    wrong = np.zeros(len(edges), bool)
    for owner in edges.T:
        start, end = (
            np.einsum("ij,ij->i", nodes[side], normals[owner]) - levels[owner] for side in edges.T
        )
        # A node on the barrier itself counts as being on whichever side is worse.
        wrong |= (
            normals[owner].any(axis=1)
            & (start > -_MARGIN)
            & (end < _MARGIN)
            & (end < start + _MARGIN)
        )
    return wrong


@njit(cache=True)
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
            found.extend([node, first, last])
        start = end
    return np.array(found, np.int64).reshape(-1, 3)


def _barrier(
    embeddings: Floats, node: Floats, passes: Indices, offsets: NDArray[np.float64]
) -> tuple[Floats, float] | None:
    """Return the clearest one-way plane that these passes show, as (normal, level)."""
    moves = embeddings[passes[:, 2]] - embeddings[passes[:, 1]]
    longest = np.argsort(-np.linalg.norm(moves, axis=1))[: max(_NORMALS, len(moves) // 2)]
    ways = _unit(moves[longest[:: max(1, len(longest) // _NORMALS)]])
    normal = _unit(moves.sum(axis=0))
    # Tilt the plane ever more finely: sliding along a barrier crosses any plane that is askew.
    for tilt in (10, 0.4, 0.15):
        normals = _unit(np.vstack([normal, normal + tilt * ways]))
        lowest = normals @ node + offsets[0]
        counts = _crossings(embeddings, passes, normals, lowest, offsets[1] - offsets[0])
        best = (counts[0] - 5 * counts[1]).clip(min=0).sum(axis=1).argmax()
        normal, (forwards, backwards) = normals[best], counts[:, best]
        if (forwards - 3 * backwards).max() < _FEWEST_CROSSINGS / 2:
            return None
    closed = (forwards >= _FEWEST_CROSSINGS) & (backwards <= _STRAY_SHARE * forwards)
    return (normal, normal @ node + np.median(offsets[closed])) if closed.any() else None


def _unit(vectors: Floats) -> Floats:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-9)


@njit(cache=True, fastmath=True)
def _crossings(
    embeddings: Floats, passes: Indices, normals: Floats, lowest: np.ndarray, spacing: float
) -> Indices:
    """Count the passes that cross each plane. Shape (forwards or backwards, normals, offsets)."""
    counts = np.zeros((2, len(normals), _OFFSETS), np.int64)
    for normal in range(len(normals)):
        for index in range(len(passes)):
            # Bit k of a mask stands for plane k.
            been_below = been_above = forwards = backwards = 0
            for row in range(passes[index, 1], passes[index, 2] + 1):
                height = np.float32(0)
                for axis in range(normals.shape[1]):
                    height += embeddings[row, axis] * normals[normal, axis]
                clear = (height - lowest[normal] - _MARGIN) / spacing + 1
                near = (height - lowest[normal] + _MARGIN) / spacing + 1
                above = (1 << int(min(max(clear, 0), _OFFSETS))) - 1
                below = ~((1 << int(min(max(near, 0), _OFFSETS))) - 1)
                forwards, backwards = forwards | been_below & above, backwards | been_above & below
                been_below, been_above = been_below | below, been_above | above
            for plane in range(_OFFSETS):
                counts[0, normal, plane] += forwards >> plane & 1
                counts[1, normal, plane] += backwards >> plane & 1
    return counts
