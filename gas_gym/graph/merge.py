"""Adding the graph of some new data to one whose own data may be gone."""

from dataclasses import replace

import numpy as np

from gas_gym._kernels.neighbours import pairs_within
from gas_gym.graph.goal_index import MAX_INDEXED_GOALS, GoalIndex
from gas_gym.graph.graph import NodeGraph, edge_lengths
from gas_gym.graph.outcomes import find_edges
from gas_gym.utils.types import Floats, Indices, Mask

# A new move seen this rarely beside its reverse is an accident of where the clusters end.
_STRAY_SHARE = 0.05
_LEAST_WEIGHT = 1e-3


def merge(
    old: NodeGraph, new: NodeGraph, twins: Indices, wanted: Mask, horizon: float | None
) -> NodeGraph:
    """Return `old` with the `wanted` nodes of `new` and their edges. Old nodes keep their numbers.

    Args:
        twins: The old node that stands for each new one, or -1 for a new place.
        horizon: For the paper's edges, which also join any nodes this near.
    """
    count, added = len(old.nodes), wanted & (twins < 0)
    nodes = np.vstack([old.nodes, new.nodes[added]])
    edges = np.where(added, count + added.cumsum() - 1, twins)[new.edges]
    # Between old nodes, the old data has had its say: only a move that is made can add to it.
    kept = wanted[new.edges].all(axis=1) & (edges[:, 0] != edges[:, 1])
    kept &= (new.support > 0) | (edges.max(axis=1) >= count)
    edges, support = edges[kept], new.support[kept]
    weights = _restretched(new.weights[kept], new.nodes, new.edges[kept], nodes, edges)
    if horizon is None:
        # A few trajectories make each of their moves look usual, which must not draw routes away.
        weights = np.maximum(weights, old.dearest_from(edges[:, 0]))
        real = support >= _STRAY_SHARE * _support(old, edges[:, ::-1])
        real |= _support(old, edges) > 0
        edges, weights, support = edges[real], weights[real], support[real]
    else:
        pairs = pairs_within(nodes, horizon)
        edges = np.vstack([edges, pairs, pairs[:, ::-1]])
        weights = edge_lengths(nodes, edges).clip(min=_LEAST_WEIGHT)
        support = np.pad(support, (0, 2 * len(pairs)))
    states = np.vstack([old.states, new.states[added]])
    return replace(old, nodes=nodes, states=states).with_edges(edges, weights, support)


def moved(graph: NodeGraph, shifts: Floats, horizon: float) -> NodeGraph:
    """Return the graph once ψ has changed, less the edges that this shows to be false."""
    nodes, edges = graph.nodes + shifts, graph.edges
    weights = _restretched(graph.weights, graph.nodes, edges, nodes, edges)
    weights = np.where(np.isin(edges[:, 0], graph.teleports), graph.weights, weights)
    kept = weights - graph.weights <= horizon
    rates = None if graph.rates is None else graph.rates[kept]
    graph = replace(graph, nodes=nodes, edges=edges[kept], weights=weights[kept], rates=rates)
    return replace(graph, support=graph.support[kept])


def merge_goals(old: GoalIndex, new: GoalIndex, anchors: Indices) -> GoalIndex:
    """Join two indexes, given all their states' `anchors`. The most crowded nodes are thinned."""
    luck = np.random.default_rng(0).random(len(anchors))
    order = np.lexsort((luck, anchors))
    ranks = np.arange(len(order)) - np.searchsorted(anchors[order], anchors[order])
    rows = np.sort(order[np.argsort(ranks + luck[order])[:MAX_INDEXED_GOALS]])
    goals, states, speeds = (
        np.concatenate([getattr(old, name), getattr(new, name)])[rows]
        for name in ("goals", "states", "speeds")
    )
    return replace(old, goals=goals, states=states, speeds=speeds, anchors=anchors[rows])


def _restretched(
    weights: Floats, nodes: Floats, edges: Indices, new_nodes: Floats, new_edges: Indices
) -> Floats:
    change = edge_lengths(new_nodes, new_edges) - edge_lengths(nodes, edges)
    return (weights + change).clip(min=_LEAST_WEIGHT)


def _support(graph: NodeGraph, edges: Indices) -> Indices:
    return np.append(graph.support, 0)[find_edges(graph.edges, edges)]
