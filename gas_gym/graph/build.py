"""Stage 2: from the embedded data to the graph."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gas_gym._kernels.distance import squared_distance
from gas_gym._kernels.jit import njit
from gas_gym._kernels.neighbours import (
    leader_labels,
    nearest_strangers,
    nearest_within,
    pairs_within,
)
from gas_gym.errors import GASValueError
from gas_gym.graph.barriers import crosses_backwards
from gas_gym.graph.edges import Traffic, observed_edges
from gas_gym.graph.graph import NodeGraph, components, edge_lengths
from gas_gym.utils.types import Floats, Indices

MAX_NODES = 200_000
# What a route pays, in horizons, for each factor of e by which a move is unlikely.
_SURPRISE = 1.5
_PLENTY_OF_MOVES = 30
_NO_ROWS = np.empty(0, np.int64)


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


@njit(cache=True)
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


def _trust(there: Indices, back: Indices) -> float:
    """Return how much the counts of moves are worth. Few, from a random walk, are mostly luck."""
    total = (there + back).astype(np.float64)
    # 0 if each move's direction is a coin toss, 1 if every edge is only ever used one way.
    habit = (np.square(there - back) - total).sum() / max((total * (total - 1)).sum(), 1)
    plenty = there.sum() / max(len(there), 1) / _PLENTY_OF_MOVES
    return float(np.clip(max(2 * habit, plenty), 0.2, 1))


class Nodes(NamedTuple):
    """Clusters of the data, which still lack their edges."""

    points: Floats
    labels: Indices
    """Each row's node, or -1 if none is near."""
    traffic: Traffic
    pairs: Indices
    """The nodes within the horizon of each other, one way round."""
    mishaps: Indices
    """The rows at which a failure or a jump ends a trajectory."""


Join = Callable[[Nodes, Floats, Indices, float], tuple[Indices, Floats]]
"""From the nodes, the embeddings, the episodes' ends and the horizon to edges and weights."""


def join_nearby(
    nodes: Nodes, embeddings: Floats, episode_ends: Indices, horizon: float
) -> tuple[Indices, Floats]:
    """The paper's edges: nodes within the horizon, and bridges between the components."""
    pairs, count = nodes.pairs, len(nodes.points)
    keys = np.concatenate([pairs, pairs[:, ::-1], bridges(nodes.points, pairs)]) @ [count, 1]
    edges = np.stack(np.divmod(np.sort(keys), count), axis=1)
    return edges, edge_lengths(nodes.points, edges)


def join_observed(
    nodes: Nodes, embeddings: Floats, episode_ends: Indices, horizon: float
) -> tuple[Indices, Floats]:
    """The moves that the data shows. Routes prefer short, usual ones: the policy knows those."""
    points, labels, traffic, pairs, mishaps = nodes
    edges = observed_edges(np.concatenate([pairs, pairs[:, ::-1]]), traffic)
    wrong = crosses_backwards(edges, points, embeddings, labels, episode_ends, horizon, mishaps)
    edges = edges[~wrong]
    lengths, support = edge_lengths(points, edges), traffic.moves(*edges.T)
    price = _SURPRISE * horizon * _trust(support, traffic.moves(*edges.T[::-1]))
    chance = (support + 0.05) / (traffic.visits[edges[:, 0]] + 1)
    return edges, lengths * np.maximum(1, lengths / horizon) - price * np.log(chance)


def build_graph(
    embeddings: Floats,
    states: Floats,
    episode_ends: Indices,
    kept: Indices,
    horizon: float,
    join: Join,
    mishaps: Indices = _NO_ROWS,
) -> NodeGraph:
    """Cluster the `kept` rows into nodes, and join them."""
    points, members = cluster(embeddings, horizon, kept)
    labels = nearest_within(embeddings, points, horizon * 0.6)
    traffic = Traffic.count(labels, episode_ends, points, 2 * horizon)
    nodes = Nodes(points, labels, traffic, pairs_within(points, horizon), mishaps)
    edges, weights = join(nodes, embeddings, episode_ends, horizon)
    # Every hop must cost something, or a route could circle for free.
    weights = weights.clip(min=1e-3).astype(np.float32)
    return NodeGraph(points, states[members], edges, weights, traffic.moves(*edges.T))
