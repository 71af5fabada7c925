"""The graph of the objects' rests, and routes over it."""

import numpy as np
from numpy.typing import NDArray

from gas_gym._kernels.jit import njit
from gas_gym._kernels.lookup import Lookup
from gas_gym._kernels.neighbours import nearest
from gas_gym.graph.build import cluster
from gas_gym.graph.graph import DOUBT, NO_ROUTE, NodeGraph
from gas_gym.planning.costs import EdgeCosts
from gas_gym.planning.routes import Routes
from gas_gym.planning.subgoals import Choice, anchor_of, away, route_of
from gas_gym.utils.types import Floats, Indices, Mask

# What a route pays, in horizons, for an event that the data shows only once.
_RARITY = 4.0
# An edge that differs from its events by this many horizons costs one more.
_MISFIT = 0.2


def build_event_graph(
    points: Floats, states: Floats, episode_ends: Indices, horizon: float
) -> NodeGraph:
    """Cluster the objects' rests, given in order, and join those that one event leads between."""
    nodes, members = cluster(points, horizon)
    labels = Lookup.over(nodes).nearest(points)[0]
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


class EventRoutes(Routes):
    """Objects stand still while the body works, so these routes see no stalls."""

    @staticmethod
    def _joined(targets: Floats, graph: NodeGraph, distances: Floats, horizon: float) -> Mask:
        return np.isin(np.arange(len(graph.nodes)), nearest(targets, graph.nodes)[0])

    @staticmethod
    def _leaving(distances: NDArray[np.float64], edge_costs: EdgeCosts) -> NDArray[np.float64]:
        # Trying an event in a new setting is a better guess than undoing one that never was.
        leaps = (distances <= edge_costs.horizon) & (not edge_costs.zones)
        return np.where(leaps, DOUBT + distances, Routes._leaving(distances, edge_costs))

    def choose(self, points: Floats, table: Indices, handed_over: Mask, hand_over: int) -> Choice:
        return _next_rests(points, table, self.horizon, *self.graph.lookup)

    def _stops(self, path: Indices) -> tuple[Indices, float]:
        return path[1:-2], 0.0


@njit(cache=True, fastmath=True)
def _next_rests(
    points: Floats,
    table: Indices,
    horizon: float,
    nodes: Floats,
    axes: Floats,
    keys: Floats,
    order: Indices,
) -> Choice:
    """Halfway through an event is no place to aim at, so each subgoal is the next node."""
    lookup, count = Lookup(nodes, axes, keys, order), len(nodes)
    aims, chosen = np.empty_like(points), np.empty((len(points), 2), np.int64)
    left, spare = np.empty(len(points), np.float64), np.empty(count, np.int64)
    for env in range(len(points)):
        costs, following, lengths, clearance, targets, avoids = route_of(table, env, nodes)
        anchor = anchor_of(points, env, lookup, clearance, horizon, spare)
        subgoal, waits = int(following[anchor]), avoids and costs[anchor] >= NO_ROUTE
        # The goal stands in for its own node, so that the last event ends exactly there.
        if subgoal < count and following[subgoal] >= count and not waits:
            subgoal = int(following[subgoal])
        elif subgoal >= count and waits:
            subgoal = anchor
        aims[env] = nodes[subgoal] if subgoal < count else targets[subgoal - count]
        left[env] = away(points, env, subgoal, nodes, targets)
        left[env] += lengths[subgoal] if subgoal < count else 0
        chosen[env, 0], chosen[env, 1] = subgoal, anchor
    return aims, chosen, left
