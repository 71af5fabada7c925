"""The edges that the body can follow: those that a short manoeuvre makes in the model."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gas_gym.controllers.manoeuvres.search import Motion, bank
from gas_gym.graph.graph import NodeGraph, components
from gas_gym.graph.outcomes import Outcomes, find_edges
from gas_gym.utils.types import Floats, Indices, Mask

_TRIES, _NODES_AT_ONCE = 32, 16
# Each node keeps its quickest ways out and in. More would only slow the search for a route.
_WAYS_OUT, _WAYS_IN = 6, 3
# What an edge of the data's costs, in lengths, where no manoeuvre joins the same parts.
_UNFOLLOWED = 3.0
# The price of leaving a node at which every first step goes wrong. A node on a thin wall holds
# states from both sides, so it must be dearer than the way round.
_CONTACT = 400.0


def with_followed_edges(
    graph: NodeGraph,
    motion: Motion,
    embed: Callable[[Floats], Floats],
    horizon: float,
    states: Floats,
    actions: Floats,
) -> NodeGraph:
    """Return the graph with edges that cost the steps that they take, at the nodes' own speeds.

    `states` and `actions` are a sample of the data's steps.
    """
    size = actions.shape[1]
    count, steps = len(graph.nodes), int(np.clip(1.5 * horizon, 4, 12))
    fresh, found, contact = bank(3 * steps, size)[0][:steps], [], []
    for start in range(0, count, _NODES_AT_ONCE):
        sources = np.arange(count)[start : start + _NODES_AT_ONCE].repeat(_TRIES)
        plans = fresh[..., (start * _TRIES + np.arange(len(sources))) % fresh.shape[2]]
        path = motion.rolled(graph.states[sources].T, plans)
        going, prices = motion.hazards(path, plans)
        contact.append(1 - going[0].reshape(-1, _TRIES).mean(axis=1))
        times, tries = np.nonzero(going > 0.5)
        targets, gaps = graph.lookup.nearest(embed(path[times + 1, :, tries]), horizon / 2)
        costs = 1 + times + gaps + prices.cumsum(axis=0)[times, tries]
        moves = np.column_stack([sources[tries], targets, costs])
        found.append(moves[(targets >= 0) & (targets != sources[tries])])
    moves = np.vstack(found)
    moves = moves[np.argsort(moves[:, 2], kind="stable")]
    moves = moves[_among_first(moves[:, :2] @ [count, 1], 1)]
    moves = moves[_among_first(moves[:, 0], _WAYS_OUT) | _among_first(moves[:, 1], _WAYS_IN)]
    edges, weights = moves[:, :2].astype(np.int64), moves[:, 2]

    # What the data connects stays connected, by its most travelled edges.
    parts, order = components(count, edges, "strong"), np.argsort(-graph.support, kind="stable")
    sides = parts[graph.edges[order]]
    order = order[sides[:, 0] != sides[:, 1]]
    sides = parts[graph.edges[order]]
    order = order[_among_first(sides @ [count, 1], _WAYS_IN)]
    edges = np.vstack([edges, graph.edges[order]])
    weights = np.append(weights, _UNFOLLOWED * graph.option_lengths[order].clip(min=horizon))
    firsts = np.unique(edges @ [count, 1], return_index=True)[1]
    edges, weights = edges[firsts], weights[firsts]
    # A node stands for all that is near it, which only the data's own steps there show.
    owners, going = (
        graph.lookup.nearest(embed(states))[0],
        motion.hazards(np.stack([states.T] * 2), actions.T[None])[0][0],
    )
    met = np.bincount(owners, 1 - going, count) / (np.bincount(owners, minlength=count) + 1)
    weights += _CONTACT * np.square(np.maximum(np.concatenate(contact), met))[edges[:, 0]]
    return replace(
        graph,
        edges=edges,
        weights=weights.astype(np.float32),
        support=np.append(graph.support, 0)[find_edges(graph.edges, edges)],
        rates=None if graph.rates is None else graph.rates_of(edges),
        outcomes=Outcomes(),  # They were the recording driver's. The hazards now stand for them.
    )


def _among_first(keys: Indices, count: int) -> Mask:
    """Return whether each row is among the first `count` with its key."""
    order, ranks = np.argsort(keys, kind="stable"), np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks < count
