"""The way to one goal from every node: whether the data shows it, and how long it takes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gas_gym._kernels.distance import squared_distance
from gas_gym._kernels.jit import njit
from gas_gym._kernels.neighbours import nearest
from gas_gym.acting.costs import EdgeCosts, Spots
from gas_gym.acting.memory import PlannerState
from gas_gym.acting.subgoals import Choice
from gas_gym.graph.chances import arrival_chances, expected_weights
from gas_gym.graph.graph import NO_ROUTE, UNCERTAIN, NodeGraph
from gas_gym.utils.types import Floats, Indices, Mask

# What leaving the graph costs for each step, beside `NO_ROUTE`.
_OFF_GRAPH_RATE = 100.0
# In horizons: the agent cuts the corners that a path makes within this distance.
SMOOTHING = 2.0

NO_WAY = "the data shows no way from this state to the goal"


class Subgoal(NamedTuple):
    """Where to head from one point."""

    point: Floats
    subgoal: int
    """The vertex that `point` is at or just past."""
    entry: int
    """The first vertex of the path."""
    steps: float
    handed_over: bool


@dataclass(frozen=True, eq=False)
class Routes(ABC):
    """Shortest paths to a goal. The vertices are the graph's nodes, then the goal's own points."""

    graph: NodeGraph
    targets: Floats
    """The points in ψ that meet the goal."""
    horizon: float
    costs: NDArray[np.float64]
    following: NDArray[np.int32]
    """Each node's next vertex."""
    lengths: Floats
    """Of each node's path, in ψ."""
    clearance: Floats
    waits: bool
    """Whether a path with no route ends at its last node, rather than going straight on."""

    @classmethod
    def over(cls, edge_costs: EdgeCosts, goal: Spots) -> Self:
        graph, horizon, waits = edge_costs.graph, edge_costs.horizon, bool(edge_costs.zones)
        targets = np.array(goal.points, np.float32, order="C")
        closest, distances = nearest(graph.nodes, targets)
        joined = cls._joined(targets, graph, distances, horizon)
        if len(graph.outcomes):
            # Going straight to the goal would leave out the risk of the last edge.
            joined &= ~edge_costs.risky | (distances <= distances.min() + horizon / 4)
        if waits:
            nodes = np.flatnonzero(joined)
            joined[nodes] = ~edge_costs.blocks(nodes, goal.take(closest[nodes]))
        exits = np.where(joined, distances, cls._leaving(distances.astype(np.float64), edge_costs))
        costs = graph.costs_to_goal(edge_costs.weights, exits)
        weights = edge_costs.weights
        if len(graph.outcomes):
            ends = _at_goal(distances, horizon)
            weights = expected_weights(graph, weights, exits, costs, ends, horizon)
            costs = graph.costs_to_goal(weights, exits)
        following = (len(costs) + closest).astype(np.int32)
        lengths = distances * (joined | (not waits))
        options = graph.options[0], weights, graph.option_lengths
        _follow(following, lengths, exits, costs, np.argsort(costs), *options)
        return cls(graph, targets, horizon, costs, following, lengths, edge_costs.clearance, waits)

    @staticmethod
    @abstractmethod
    def _joined(targets: Floats, graph: NodeGraph, distances: Floats, horizon: float) -> Mask:
        """Return which nodes lead straight to the goal, given their `distances` from it."""

    @staticmethod
    def _leaving(distances: NDArray[np.float64], edge_costs: EdgeCosts) -> NDArray[np.float64]:
        """Return what it costs to leave the graph for the goal at a node that is not joined."""
        return NO_ROUTE * (1 + edge_costs.to_leave) + _OFF_GRAPH_RATE * distances

    @abstractmethod
    def choose(self, points: Floats, table: Indices, handed_over: Mask, hand_over: int) -> Choice:
        """Choose a batch's subgoals, on routes over this graph whose `row`s make up `table`."""

    @staticmethod
    def react(
        memory: PlannerState,
        aims: Floats,
        chosen: Indices,
        lengths: NDArray[np.float64],
        graph: NodeGraph,
        clearance: Floats,
        horizon: float,
    ) -> PlannerState:
        """Change the chosen aims by what each episode remembers, and return its new memory."""
        return memory

    @property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.costs, self.following, self.lengths, self.clearance, self.targets

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    @cached_property
    def row(self) -> bytes:
        """This goal's part of the table that `choose` reads."""
        addresses = [array.ctypes.data for array in self._arrays]
        return np.array([*addresses, len(self.targets), self.waits], np.int64).tobytes()

    def __getstate__(self) -> dict[str, Any]:
        # A copy's arrays lie elsewhere.
        return {name: value for name, value in vars(self).items() if name != "row"}

    def subgoal(self, point: Floats, hand_over: int, handed_over: bool) -> Subgoal:
        """Choose the subgoal. A path of `hand_over` vertices or fewer hands over to the goal."""
        flags, table = np.array([handed_over]), np.frombuffer(self.row, np.int64)
        points = np.array([point], np.float32)
        aims, chosen, _ = self.choose(points, table, flags, hand_over)
        subgoal, entry = chosen[0].tolist()
        return Subgoal(aims[0], subgoal, entry, self.steps(points[0], entry), bool(flags[0]))

    def path(self, vertex: int) -> list[int]:
        """Return the vertices from `vertex` to the goal."""
        return _path(self.following, vertex).tolist()

    def steps(self, point: Floats, entry: int) -> float:
        """Return the steps that the agent should take from `point`, by way of `entry`."""
        path, nodes = _path(self.following, entry), self.graph.nodes
        stops, span = self._stops(path)
        line = np.concatenate([[point], nodes[stops], self.targets[path[-1:] - len(nodes)]])
        if not len(self.graph.teleports):
            return self._length(line, span)
        legs = np.split(line, 2 + np.flatnonzero(np.isin(stops, self.graph.teleports)))
        return sum(self._length(leg, span) for leg in legs)

    def chance(self, entry: int) -> float:
        """Return the probability of arriving by way of `entry`."""
        is_sure = entry >= len(self.costs) or not len(self.graph.outcomes)
        return 1.0 if is_sure else min(float(self._chances[entry]), 1.0)

    @cached_property
    def _chances(self) -> NDArray[np.float64]:
        ends = _at_goal(nearest(self.graph.nodes, self.targets)[1], self.horizon)
        return arrival_chances(self.graph, self.following, self.costs, ends)

    def cost(self, point: Floats, entry: int) -> float:
        """Return what the data's costs add up to on the way, if nothing goes amiss."""
        graph, nodes = self.graph, _path(self.following, entry)[:-1]
        if len(nodes) < 2:
            nodes = graph.lookup.nearest(point[None])[0].repeat(2)
        edges = np.column_stack([nodes[:-1], nodes[1:]])
        lengths = -np.diff(self.lengths[nodes]) + 1e-6
        return self.steps(point, entry) * float(np.average(graph.rates_of(edges), weights=lengths))

    def _length(self, line: Floats, span: float) -> float:
        return self.graph.pace * _smoothed(line, span)

    def _stops(self, path: Indices) -> tuple[Indices, float]:
        """Return the nodes that the agent passes, and the span over which it cuts their corners."""
        return path[:-1], SMOOTHING * self.horizon

    def problem(self, vertex: int) -> str | None:
        """Return why the path from `vertex` is not one that the data shows, or None."""
        if vertex >= len(self.costs):
            return None
        return NO_WAY if self.costs[vertex] >= NO_ROUTE else self._uncertainty(vertex)

    def _uncertainty(self, vertex: int) -> str | None:
        if self.costs[vertex] < UNCERTAIN:
            return None
        path = _path(self.following, vertex)[:-1]
        reversals = np.flatnonzero(-np.diff(self.costs[path]) >= UNCERTAIN)
        if not len(reversals):
            return NO_WAY
        if self._is_dead_end(path[reversals[0] + 1 :], path[reversals + 1]):
            return None
        return f"{NO_WAY}, but for reversing a move that it makes in one direction only"

    def _is_dead_end(self, rest: Indices, entered: Indices) -> bool:
        return False


def _at_goal(distances: Floats, horizon: float) -> Mask:
    return distances <= distances.min() + horizon / 2


def _plain_follow(*arrays: Any) -> None:
    following, lengths, least, costs, _, edges, weights, edge_lengths = arrays
    (sources, targets), count = edges.T, len(costs)
    totals = weights + costs[targets]
    better = np.flatnonzero((totals < least[sources]) & (costs[targets] < costs[sources]))
    np.minimum.at(least, sources[better], totals[better])
    best = better[totals[better] == least[sources[better]]]
    best = best[np.unique(sources[best], return_index=True)[1]]
    following[sources[best]], lengths[sources[best]] = targets[best], edge_lengths[best]
    # Each round doubles the number of edges that a length covers.
    ahead = following.copy()
    while len(going := np.flatnonzero(ahead < count)):
        lengths[going] += lengths[ahead[going]]
        ahead[going] = ahead[ahead[going]]


@njit(plain=_plain_follow)
def _follow(
    following: np.ndarray,
    lengths: Floats,
    least: np.ndarray,
    costs: np.ndarray,
    cheapest_first: Indices,
    edges: Indices,
    weights: np.ndarray,
    edge_lengths: Floats,
) -> None:
    """Turn each node's exit, with its length and cost, into its best edge and its whole length."""
    for edge in range(len(edges)):
        source, target = edges[edge, 0], edges[edge, 1]
        cost = weights[edge] + costs[target]
        if cost < least[source] and costs[target] < costs[source]:
            following[source], least[source], lengths[source] = target, cost, edge_lengths[edge]
    for node in cheapest_first:
        if following[node] < len(costs):
            lengths[node] += lengths[following[node]]


@njit()
def _path(following: np.ndarray, vertex: int) -> Indices:
    path, length = np.empty(len(following) + 1, np.int64), 1
    path[0] = vertex
    while path[length - 1] < len(following):
        path[length], length = following[path[length - 1]], length + 1
    return path[:length]


@njit()
def _smoothed(line: Floats, span: float) -> float:
    """Return the length of a line, taking each stretch of `span` or more as straight."""
    total, walked, corner = 0.0, 0.0, 0
    for index in range(1, len(line)):
        walked += np.sqrt(squared_distance(line, index - 1, line, index))
        if walked >= span or index == len(line) - 1:
            total += np.sqrt(squared_distance(line, corner, line, index))
            walked, corner = 0.0, index
    return total
