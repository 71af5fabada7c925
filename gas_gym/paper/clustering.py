"""TD-aware clustering: efficient states become nodes `H`/2 apart in ψ, joined within `H`."""

import numpy as np

from gas_gym._kernels.distance import squared_distance
from gas_gym._kernels.jit import njit
from gas_gym._kernels.neighbours import (
    leader_labels,
    nearest_strangers,
    pairs_within,
)
from gas_gym.errors import GASValueError
from gas_gym.graph.graph import components, edge_lengths
from gas_gym.utils.types import Floats, Indices

MAX_NODES = 200_000


def cluster(points: Floats, horizon: float, rows: Indices | None = None) -> tuple[Floats, Indices]:
    """Cluster these `rows`, or all. Return each cluster's mean, and its row nearest to that."""
    rows = np.arange(len(points)) if rows is None else rows
    labels = leader_labels(points, horizon / 2, min(len(rows), MAX_NODES), rows)
    if labels[-1] < 0:
        raise GASValueError(
            f"A horizon of {horizon:g} steps gives more than {MAX_NODES:,} nodes. "
            "Raise horizon or te_threshold, or leave them unset."
        )
    return _centres(points, rows, labels, np.bincount(labels))


@njit()
def _centres(
    points: Floats, rows: Indices, labels: Indices, sizes: Indices
) -> tuple[Floats, Indices]:
    sums = np.zeros((len(sizes), points.shape[1]))
    for index, label in enumerate(labels):
        for axis in range(points.shape[1]):
            sums[label, axis] += points[rows[index], axis]
    means = np.empty(sums.shape, np.float32)
    for label, size in enumerate(sizes):
        for axis in range(points.shape[1]):
            means[label, axis] = sums[label, axis] / size
    members, least = np.zeros(len(sizes), np.int64), np.full(len(sizes), np.inf)
    for index, label in enumerate(labels):
        distance = squared_distance(points, rows[index], means, label)
        if distance < least[label]:
            members[label], least[label] = rows[index], distance
    return means, members


def bridges(nodes: Floats, edges: Indices) -> Indices:
    """Return edges, both ways, that join separate components by their nearest pairs of nodes.

    Each round joins every component to its nearest, as in Borůvka's algorithm.
    """
    labels, found = components(len(nodes), edges), edges[:0]
    while labels.any():
        pairs = nearest_strangers(nodes, labels)
        found = np.concatenate([found, pairs, pairs[:, ::-1]])
        labels = components(labels.max() + 1, labels[pairs])[labels]
    return found


def join_nearby(nodes: Floats, horizon: float, *_: object) -> tuple[Indices, Floats]:
    """Return the edges and their weights: nodes within the horizon, and bridges between parts."""
    pairs, count = pairs_within(nodes, horizon), len(nodes)
    keys = np.concatenate([pairs, pairs[:, ::-1], bridges(nodes, pairs)]) @ [count, 1]
    edges = np.stack(np.divmod(np.sort(keys), count), axis=1)
    return edges, edge_lengths(nodes, edges)
