"""The graph over ψ, and shortest paths in it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, dijkstra

from gas_gym._kernels.distance import distances
from gas_gym._kernels.lookup import Lookup
from gas_gym.graph.outcomes import Outcomes, StochasticEdges, find_edges
from gas_gym.utils.types import Floats, Indices, Mask

if TYPE_CHECKING:
    import igraph

# More than any real route costs.
UNCERTAIN = 1e7
# Any node may leave the graph for the goal at this price, plus a steep one for the distance. A node
# that no route connects then still knows the way to the nearest place that it can reach.
NO_ROUTE = 1e3 * UNCERTAIN
# This many nodes that all reach each other are a place where the data moves about.
_ROOMY = 8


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
    pace: float = 1.0
    """The steps that the agent takes for each unit of a route's smoothed length."""
    outcomes: Outcomes = field(default_factory=Outcomes)
    rates: Floats | None = None
    """The data's cost for each step along each edge, if it has costs."""
    teleports: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    """The nodes that lie beyond a jump. They are only aimed at, and their edges take one step."""

    def with_edges(self, edges: Indices, weights: np.ndarray, support: Indices) -> "NodeGraph":
        """Return the graph with more edges. One that it has keeps its weight, and gains support."""
        keys = np.vstack([self.edges, edges]) @ [len(self.nodes), 1]
        keys, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
        edges = np.stack(np.divmod(keys, len(self.nodes)), axis=1)
        return replace(
            self,
            edges=edges,
            weights=np.append(self.weights, weights)[firsts].astype(np.float32),
            support=np.bincount(kinds, np.append(self.support, support)).astype(np.int64),
            rates=None if self.rates is None else self.rates_of(edges),
        )

    def rates_of(self, edges: Indices) -> Floats:
        """Return the cost of a step on each of some edges: for a new one, what is usual there."""
        if self.rates is None or not len(self.edges):
            return np.zeros(len(edges), np.float32)
        sources, count = self.edges[:, 0], len(self.nodes)
        totals = np.bincount(sources, self.rates, count) + 1e-3 * self.rates.mean()
        usual = totals / (np.bincount(sources, minlength=count) + 1e-3)
        found = find_edges(self.edges, edges)
        return np.where(found >= 0, self.rates[found], usual[edges[:, 0]]).astype(np.float32)

    def dearest_from(self, sources: Indices) -> Floats:
        """Return the greatest weight of each node's edges, or 0 if the graph has none for it."""
        dearest = np.zeros(max(len(self.nodes), sources.max(initial=0) + 1), np.float32)
        np.maximum.at(dearest, self.edges[:, 0], self.weights)
        return dearest[sources]

    @cached_property
    def stochastic_edges(self) -> StochasticEdges:
        return self.outcomes.by_edge(self.edges)

    @cached_property
    def chances(self) -> NDArray[np.float64]:
        """Each edge's chance of arriving at its target."""
        first, landings, chances = self.stochastic_edges
        owners = np.repeat(np.arange(len(self.edges)), np.diff(first))
        lost = chances * (landings != self.edges[owners, 1])
        return (1 - np.bincount(owners, lost, len(self.edges))).clip(min=0)

    @cached_property
    def lookup(self) -> Lookup:
        return Lookup.over(self.nodes)

    @cached_property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """What aiming reads: the lookup's arrays, each edge's target, and `first_edges`."""
        return *self.lookup, self.edges[:, 1].copy(), self.first_edges

    @cached_property
    def first_edges(self) -> Indices:
        """Node i's edges are rows `first_edges[i]` up to `first_edges[i + 1]`."""
        return np.searchsorted(self.edges[:, 0], np.arange(len(self.nodes) + 1))

    def to_igraph(self) -> "igraph.Graph":
        """Return a new `igraph.Graph` that the caller is free to change."""
        graph = _directed(len(self.nodes), self.edges)
        graph.vs["embedding"] = list(self.nodes.copy())
        graph.es["weight"] = self.weights.tolist()
        graph.es["length"] = self.option_lengths[: len(self.edges)].tolist()
        graph.es["chance"] = self.chances.tolist()
        if self.rates is not None:
            graph.es["cost"] = (self.rates * self.pace * graph.es["length"]).tolist()
        graph.es["support"] = self.support.tolist()
        return graph

    @cached_property
    def options(self) -> tuple[Indices, NDArray[np.float64]]:
        """The edges and their weights, then each one-way edge reversed at the price of `UNCERTAIN`.

        The data may simply lack the way back. Where nothing else reaches a goal, trying as few
        such moves as possible is the best guess, though the goal still counts as unreachable.
        """
        keys = [len(self.nodes), 1]
        one_way = ~np.isin(self.edges[:, ::-1] @ keys, self.edges @ keys)
        one_way &= ~np.isin(self.edges[:, 0], self.teleports)
        edges = np.concatenate([self.edges, self.edges[one_way, ::-1]])
        return edges, np.append(self.weights, UNCERTAIN + self.weights[one_way].astype(np.float64))

    @cached_property
    def option_lengths(self) -> Floats:
        edges = self.options[0]
        lengths = edge_lengths(self.nodes, edges)
        lengths[np.isin(edges[:, 0], self.teleports)] = 1
        return lengths

    @cached_property
    def option_rates(self) -> Floats:
        return self.rates_of(self.options[0])

    @cached_property
    def whole_columns(self) -> Mask:
        """Which columns of the state hold whole numbers only."""
        return np.count_nonzero(self.states % 1, axis=0) == 0

    @cached_property
    def only_left(self) -> Mask:
        """Whether each node is one that the data passes out of, but never moves about in."""
        labels = components(len(self.nodes), self.edges, "strong")
        return np.bincount(labels)[labels] < _ROOMY

    def regions(self, horizon: float) -> Indices:
        """Return each node's component, without the long edges that the data never travels."""
        if horizon not in self._regions:
            trusted = (edge_lengths(self.nodes, self.edges) <= 1.001 * horizon) | (self.support > 0)
            self._regions[horizon] = components(len(self.nodes), self.edges[trusted])
        return self._regions[horizon]

    @cached_property
    def _regions(self) -> dict[float, Indices]:
        return {}

    @cached_property
    def _inward(self) -> tuple[Indices, NDArray[np.int32], NDArray[np.int32]]:
        """The edges into each node, and into one more vertex for the goal from every node.

        Returns their order among `options` and the exits, then their rows as SciPy takes them.
        """
        count = len(self.nodes)
        exits = np.stack([np.arange(count), np.full(count, count)], axis=1)
        sources, targets = np.concatenate([self.options[0], exits]).T
        order = np.argsort(targets, kind="stable")
        firsts = np.searchsorted(targets[order], np.arange(count + 2))
        return order, sources[order].astype(np.int32), firsts.astype(np.int32)

    def costs_to_goal(
        self, weights: NDArray[np.float64], exits: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Return each node's least cost, given those of `options` and of leaving for the goal."""
        (order, *rows), goal = self._inward, len(self.nodes)
        inward = csr_array((np.append(weights, exits)[order], *rows), (goal + 1, goal + 1))
        return dijkstra(inward, indices=goal)[:-1]


def edge_lengths(nodes: Floats, edges: Indices) -> Floats:
    return distances(nodes, *np.array(edges.T, order="C"))


def unit(vectors: np.ndarray) -> Floats:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + np.float32(1e-9))


def components(count: int, edges: Indices, mode: str = "weak") -> Indices:
    """Return each node's component. With `mode="strong"`, its nodes can all reach each other."""
    links = csr_array((np.ones(len(edges), bool), edges.T.astype(np.int32)), (count, count))
    return connected_components(links, connection=mode)[1].astype(np.int64)


def _directed(count: int, edges: Indices) -> "igraph.Graph":
    import igraph

    # One pair at a time: a list for each edge would set off the garbage collector again and again.
    return igraph.Graph(n=count, edges=zip(*edges.T.tolist(), strict=True), directed=True)
