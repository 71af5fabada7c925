"""Stage 2: from the embedded data to the graph."""

import numpy as np
from numba import njit

from gas_gym._kernels.distance import squared_distance
from gas_gym._kernels.neighbours import leader_labels, nearest_strangers
from gas_gym.config import GASConfig
from gas_gym.errors import GASValueError
from gas_gym.graph.barriers import crosses_backwards
from gas_gym.graph.edges import Traffic, observed_edges
from gas_gym.graph.graph import NodeGraph, components, edge_lengths
from gas_gym.graph.searches import ON_CPU, Searches
from gas_gym.utils.types import Floats, Indices

MAX_NODES = 200_000
# What a route pays, in horizons, for each factor of e by which a move is unlikely.
_SURPRISE = 1.5
_PLENTY_OF_MOVES = 30
# What it pays, in horizons, for an event that the data shows only once.
_RARITY = 4.0
# An edge that differs from its events by this many horizons costs one more.
_MISFIT = 0.2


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


def build_graph(
    embeddings: Floats,
    states: Floats,
    episode_ends: Indices,
    kept: Indices,
    config: GASConfig,
    search: Searches = ON_CPU,
) -> NodeGraph:
    """Cluster the `kept` rows into nodes, and join them."""
    horizon = config.horizon
    assert horizon is not None
    nodes, members = cluster(embeddings, horizon, kept)
    labels = search.nearest_within(embeddings, nodes, horizon * 0.6)
    traffic = Traffic.count(labels, episode_ends, nodes, 2 * horizon)
    pairs = search.pairs_within(nodes, horizon)
    edges = np.concatenate([pairs, pairs[:, ::-1]])
    if config.edges == "observed":
        edges = observed_edges(edges, traffic)
        edges = edges[~crosses_backwards(edges, nodes, embeddings, labels, episode_ends, horizon)]
    else:
        keys = np.concatenate([edges, bridges(nodes, pairs)]) @ [len(nodes), 1]
        edges = np.stack(np.divmod(np.sort(keys), len(nodes)), axis=1)
    weights, support = edge_lengths(nodes, edges), traffic.moves(*edges.T)
    if config.edges == "observed":
        # Routes prefer short hops that the data usually makes from there: the policy knows those.
        price = _SURPRISE * horizon * _trust(support, traffic.moves(*edges.T[::-1]))
        chance = (support + 0.05) / (traffic.visits[edges[:, 0]] + 1)
        weights = weights * np.maximum(1, weights / horizon) - price * np.log(chance)
    # Every hop must cost something, or a route could circle for free.
    weights = weights.clip(min=1e-3).astype(np.float32)
    return NodeGraph(nodes, states[members], edges, weights, support)


def build_event_graph(
    points: Floats,
    states: Floats,
    episode_ends: Indices,
    horizon: float,
    search: Searches = ON_CPU,
) -> NodeGraph:
    """Cluster the objects' rests, given in order, and join those that one event leads between."""
    nodes, members = cluster(points, horizon)
    labels = search.nearest(points, nodes)[0]
    origins = np.setdiff1d(np.flatnonzero(np.diff(labels)), episode_ends - 1)
    events = np.stack([labels[origins], labels[origins + 1]], axis=1)
    edges, kinds, support = np.unique(events, axis=0, return_inverse=True, return_counts=True)
    made = np.zeros((len(edges), nodes.shape[1]), np.float32)
    np.add.at(made, kinds.ravel(), points[origins + 1] - points[origins])
    # Rests on a cluster's border make edges that promise more than their events did.
    misfit = np.linalg.norm(
        nodes[edges[:, 1]] - nodes[edges[:, 0]] - made / support[:, None], axis=1
    )
    doubt = _RARITY / support + np.square(misfit / (_MISFIT * horizon))
    weights = (horizon * (1 + doubt)).astype(np.float32)
    return NodeGraph(nodes, states[members], edges, weights, support)
