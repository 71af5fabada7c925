"""The graph over ψ, and shortest paths in it. This is the one module that uses igraph."""

from dataclasses import dataclass
from functools import cached_property

import igraph
import numpy as np
from numpy.typing import NDArray

from gas_gym.planning.neighbours import Floats, Indices

# More than any real route costs.
DOUBT = 1e7


@dataclass(frozen=True)
class NodeGraph:
    """Places in ψ, and the directed moves between them."""

    nodes: Floats
    """Each node's point in ψ, shape (nodes, size)."""
    states: Floats
    """A real state from the data for each node, shape (nodes, state size)."""
    edges: Indices
    """(source, target) rows, sorted."""
    weights: Floats
    """What a route pays for each edge: at least its length."""
    support: Indices
    """How many times the data makes each edge's move."""

    @cached_property
    def first_edges(self) -> Indices:
        """Node i's edges are rows `first_edges[i]` up to `first_edges[i + 1]`."""
        return np.searchsorted(self.edges[:, 0], np.arange(len(self.nodes) + 1))

    def successors(self, node: int) -> Indices:
        return self.edges[self.first_edges[node] : self.first_edges[node + 1], 1]

    def to_igraph(self) -> igraph.Graph:
        """Return a new `igraph.Graph` that the caller is free to change."""
        graph = igraph.Graph(n=len(self.nodes), edges=self.edges.tolist(), directed=True)
        graph.vs["embedding"] = list(self.nodes.copy())
        graph.es["weight"] = self.weights.tolist()
        graph.es["length"] = edge_lengths(self.nodes, self.edges).tolist()
        graph.es["support"] = self.support.tolist()
        return graph

    @cached_property
    def options(self) -> tuple[Indices, NDArray[np.float64]]:
        """The edges and their weights, then each one-way edge reversed at the price of `DOUBT`.

        The data may simply lack the way back. Where nothing else reaches a goal, trying as few
        such moves as possible is the best guess, though the goal still counts as unreachable.
        """
        keys = [len(self.nodes), 1]
        one_way = ~np.isin(self.edges[:, ::-1] @ keys, self.edges @ keys)
        edges = np.concatenate([self.edges, self.edges[one_way, ::-1]])
        return edges, np.append(self.weights, DOUBT + self.weights[one_way].astype(np.float64))

    @cached_property
    def _with_goal(self) -> igraph.Graph:
        """The graph, and one more vertex for the goal with an edge to it from every node."""
        count = len(self.nodes)
        exits = np.stack([np.arange(count), np.full(count, count)], axis=1)
        edges = np.concatenate([self.options[0], exits])
        return igraph.Graph(n=count + 1, edges=edges.tolist(), directed=True)

    def costs_to_goal(self, exit_costs: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return each node's least cost, given what leaving each node for the goal costs."""
        weights = np.concatenate([self.options[1], exit_costs]).tolist()
        costs = self._with_goal.distances(source=len(self.nodes), weights=weights, mode="in")
        return np.array(costs[0][:-1])


def edge_lengths(nodes: Floats, edges: Indices) -> Floats:
    return np.linalg.norm(nodes[edges[:, 0]] - nodes[edges[:, 1]], axis=1)


def components(count: int, edges: Indices, mode: str = "weak") -> Indices:
    """Return each node's component. With `mode="strong"`, its nodes can all reach each other."""
    graph = igraph.Graph(n=count, edges=edges.tolist(), directed=True)
    return np.array(graph.connected_components(mode).membership)
