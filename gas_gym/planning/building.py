"""Stage 2: from the embedded data to the graph."""

import numpy as np

from gas_gym.config import GASConfig
from gas_gym.errors import GASValueError
from gas_gym.planning.barriers import crosses_backwards
from gas_gym.planning.edges import Traffic, nearby_edges, observed_edges
from gas_gym.planning.graph import NodeGraph, components, edge_lengths
from gas_gym.planning.neighbours import Floats, Indices, leader_labels, nearest, nearest_within

MAX_NODES = 200_000
# What a route pays, in horizons, for each factor of e by which a move is unlikely.
_SURPRISE = 1.5
_PLENTY_OF_MOVES = 30
# What it pays, in horizons, for an event that the data shows only once.
_RARITY = 4.0
# An edge that differs from its events by this many horizons costs one more.
_MISFIT = 0.2


def cluster(points: Floats, horizon: float) -> tuple[Floats, Indices]:
    """Return each cluster's mean, and the index of its member nearest to that mean."""
    labels = leader_labels(points, horizon / 2, min(len(points), MAX_NODES))
    if labels[-1] < 0:
        raise GASValueError(
            f"A horizon of {horizon:g} steps gives more than {MAX_NODES:,} nodes. "
            "Raise horizon or te_threshold, or leave them unset."
        )
    sums = np.stack([np.bincount(labels, axis) for axis in points.T], axis=1)
    means = (sums / np.bincount(labels)[:, None]).astype(np.float32)
    order = np.lexsort((np.linalg.norm(points - means[labels], axis=1), labels))
    return means, order[np.searchsorted(labels[order], np.arange(len(means)))]


def bridges(nodes: Floats, edges: Indices) -> Indices:
    """Return edges, both ways, that join separate components by their nearest pairs of nodes."""
    labels, found = components(len(nodes), edges), []
    while labels.min() != labels.max():
        names, sizes = np.unique(labels, return_counts=True)
        smallest = labels == names[sizes.argmin()]
        inside, outside = np.flatnonzero(smallest), np.flatnonzero(~smallest)
        partners, distances = nearest(nodes[inside], nodes[outside])
        a, b = inside[distances.argmin()], outside[partners[distances.argmin()]]
        found += [(a, b), (b, a)]
        labels[smallest] = labels[b]
    return np.array(found, np.int64).reshape(-1, 2)


def _trust(there: Indices, back: Indices) -> float:
    """Return how much the counts of moves are worth. Few, from a random walk, are mostly luck."""
    total = (there + back).astype(np.float64)
    # 0 if each move's direction is a coin toss, 1 if every edge is only ever used one way.
    habit = (np.square(there - back) - total).sum() / max((total * (total - 1)).sum(), 1)
    plenty = there.sum() / max(len(there), 1) / _PLENTY_OF_MOVES
    return float(np.clip(max(2 * habit, plenty), 0.2, 1))


def build_graph(
    embeddings: Floats, states: Floats, episode_ends: Indices, kept: Indices, config: GASConfig
) -> NodeGraph:
    """Cluster the `kept` rows into nodes, and join them."""
    horizon = config.horizon
    assert horizon is not None
    nodes, members = cluster(embeddings[kept], horizon)
    labels = nearest_within(embeddings, nodes, horizon * 0.6)
    traffic = Traffic.count(labels, episode_ends, nodes, 2 * horizon)
    if config.edges == "observed":
        edges = observed_edges(nodes, traffic, horizon)
        edges = edges[~crosses_backwards(edges, nodes, embeddings, labels, episode_ends, horizon)]
    else:
        edges = nearby_edges(nodes, horizon)
        edges = np.concatenate([edges, bridges(nodes, edges)])
        edges = edges[np.lexsort(edges.T[::-1])]
    weights, support = edge_lengths(nodes, edges), traffic.moves(*edges.T)
    if config.edges == "observed":
        # Routes prefer short hops that the data usually makes from there: the policy knows those.
        price = _SURPRISE * horizon * _trust(support, traffic.moves(*edges.T[::-1]))
        chance = (support + 0.05) / (traffic.visits[edges[:, 0]] + 1)
        weights = weights * np.maximum(1, weights / horizon) - price * np.log(chance)
    # Every hop must cost something, or a route could circle for free.
    weights = weights.clip(min=1e-3).astype(np.float32)
    return NodeGraph(nodes, states[kept[members]], edges, weights, support)


def build_event_graph(
    points: Floats, states: Floats, episode_ends: Indices, horizon: float
) -> NodeGraph:
    """Cluster the objects' rests, given in order, and join those that one event leads between."""
    nodes, members = cluster(points, horizon)
    labels = nearest(points, nodes)[0]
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
