"""The way to one goal from every node: whether the data shows it, and how long it takes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from gas_gym._kernels.distance import squared_distance
from gas_gym._kernels.neighbours import nearest
from gas_gym.graph.graph import DOUBT, NO_ROUTE, NodeGraph
from gas_gym.planning.costs import Spots, Terrain
from gas_gym.planning.subgoals import EVENTS, NEARBY, OBSERVED, aim_all
from gas_gym.utils.types import Floats, Indices, Mask

# What leaving the graph costs for each step, beside `NO_ROUTE`.
_OFF_GRAPH_RATE = 100.0
# In horizons: the agent cuts the corners that a path makes within this distance.
SMOOTHING = 2.0
# In horizons: how deep a nook may be that the data only ever leaves.
_NOOK = 2.0

NO_WAY = "the data shows no way from this state to the goal"


class Aim(NamedTuple):
    """Where to head from one point."""

    point: Floats
    subgoal: int
    """The vertex that `point` is at or just past."""
    entry: int
    """The first vertex of the path."""
    steps: float
    handed_over: bool


@dataclass(frozen=True, eq=False)
class Routes:
    """Shortest paths to a goal. The vertices are the graph's nodes, then the goal's own points."""

    events: ClassVar[bool] = False

    graph: NodeGraph
    targets: Floats
    """The points in ψ that meet the goal."""
    horizon: float
    observed: bool
    """Whether a point near a node may only be joined to it along the graph's edges."""
    costs: NDArray[np.float64]
    following: NDArray[np.int32]
    """Each node's next vertex."""
    lengths: Floats
    """Of each node's path, in ψ."""
    clearance: Floats
    waits: bool
    """Whether a path with no route ends at its last node, rather than going straight on."""
    regions: Indices | None
    """Each node's part of the graph, if it has bridges between its parts."""

    @classmethod
    def to(cls, targets: Floats, graph: NodeGraph, horizon: float, *, observed: bool) -> "Routes":
        """Return the routes on the graph as it was built."""
        return cls.over(Terrain.of(graph, horizon), Spots(targets, targets), observed=observed)

    @classmethod
    def over(cls, terrain: Terrain, goal: Spots, *, observed: bool) -> "Routes":
        graph, horizon, waits = terrain.graph, terrain.horizon, bool(terrain.zones)
        targets = np.array(goal.points, np.float32, order="C")
        closest, distances = nearest(graph.nodes, targets)
        joined = cls._joined(targets, graph, distances, horizon, observed)
        if waits:
            nodes = np.flatnonzero(joined)
            joined[nodes] = ~terrain.blocks(nodes, goal.take(closest[nodes]))
        far = NO_ROUTE * (1 + (terrain.clearance == 0))
        exits = np.where(joined, distances, far + _OFF_GRAPH_RATE * distances.astype(np.float64))
        if cls.events and not waits:
            # Trying an event in a new setting is a better guess than undoing one that never was.
            leaps = ~joined & (distances <= horizon)
            exits[leaps] = DOUBT + distances[leaps].astype(np.float64)
        costs = graph.costs_to_goal(terrain.listed_weights, exits)
        following = (len(costs) + closest).astype(np.int32)
        lengths = distances * (joined | (not waits))
        options = graph.options[0], terrain.weights, graph.option_lengths
        _follow(following, lengths, exits, costs, np.argsort(costs), *options)
        regions = None if observed or cls.events else terrain.regions
        paths = costs, following, lengths
        return cls(graph, targets, horizon, observed, *paths, terrain.clearance, waits, regions)

    @staticmethod
    def _joined(
        targets: Floats, graph: NodeGraph, distances: Floats, horizon: float, observed: bool
    ) -> Mask:
        """Return which nodes lead straight to the goal, given their `distances` from it."""
        if not observed:
            return distances <= max(horizon, 1.2 * distances.min())
        # Near is not enough: a wall or a drop may lie between a node and the goal.
        anchors, gaps = nearest(targets, graph.nodes)
        joined = np.zeros(len(graph.nodes), bool)
        joined[anchors] = True
        joined[graph.edges[joined[graph.edges[:, 1]], 0]] = True
        joined &= distances <= horizon
        joined[anchors[gaps.argmin()]] = True
        return joined

    @property
    def style(self) -> int:
        return EVENTS if self.events else OBSERVED if self.observed else NEARBY

    @property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.costs, self.following, self.lengths, self.clearance, self.targets

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    @cached_property
    def row(self) -> bytes:
        """This goal's part of the table that `aim_all` reads."""
        addresses = [array.ctypes.data for array in self._arrays]
        return np.array([*addresses, len(self.targets), self.waits], np.int64).tobytes()

    def __getstate__(self) -> dict[str, Any]:
        # A copy's arrays lie elsewhere.
        return {name: value for name, value in vars(self).items() if name != "row"}

    def aim(self, point: Floats, hand_over: int, handed_over: bool) -> Aim:
        """Choose the subgoal. A path of `hand_over` vertices or fewer hands over to the goal."""
        flags, table = np.array([handed_over]), np.frombuffer(self.row, np.int64)
        points, settings = np.array([point], np.float32), (self.style, self.horizon, hand_over)
        aims, chosen, _ = aim_all(points, table, flags, *settings, *self.graph.arrays)
        subgoal, entry = chosen[0].tolist()
        return Aim(aims[0], subgoal, entry, self.steps(points[0], entry), bool(flags[0]))

    def path(self, vertex: int) -> list[int]:
        """Return the vertices from `vertex` to the goal."""
        return _path(self.following, vertex).tolist()

    def steps(self, point: Floats, entry: int) -> float:
        """Return the steps that the agent should take from `point`, by way of `entry`."""
        path, nodes = _path(self.following, entry), self.graph.nodes
        stops = path[1:-2] if self.events else path[:-1]
        line = np.concatenate([[point], nodes[stops], self.targets[path[-1:] - len(nodes)]])
        return self.graph.pace * _smoothed(line, 0.0 if self.events else SMOOTHING * self.horizon)

    def problem(self, vertex: int) -> str | None:
        """Return why the path from `vertex` is not one that the data shows, or None."""
        if vertex >= len(self.costs) or (self.costs[vertex] < DOUBT and self.regions is None):
            return None
        if self.costs[vertex] >= NO_ROUTE:
            return NO_WAY
        path = _path(self.following, vertex)[:-1]
        if self.regions is not None:
            bridged = (self.regions[path] != self.regions[vertex]).any()
            return f"{NO_WAY}, but for a bridge between separate parts" if bridged else None
        reversals = np.flatnonzero(-np.diff(self.costs[path]) >= DOUBT)
        if not len(reversals):
            return NO_WAY
        if self._is_nook(path[reversals[0] + 1 :], path[reversals + 1]):
            return None
        return f"{NO_WAY}, but for reversing a move that it makes in one direction only"

    def _is_nook(self, rest: Indices, entered: Indices) -> bool:
        """Return whether a path only ends, against the traffic, where episodes happen to start.

        Nobody was seen to go in, but nobody was seen to try. The top of a ledge is different: the
        data moves about up there.
        """
        shallow = self.lengths[rest[0]] <= _NOOK * self.horizon
        return bool(shallow and not self.events and self.graph.only_left[entered].all())


class EventRoutes(Routes):
    """Routes between the objects' rests."""

    events = True

    @staticmethod
    def _joined(targets: Floats, graph: NodeGraph, *_: Any) -> Mask:
        return np.isin(np.arange(len(graph.nodes)), nearest(targets, graph.nodes)[0])


@njit(cache=True)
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


@njit(cache=True)
def _path(following: np.ndarray, vertex: int) -> Indices:
    path, length = np.empty(len(following) + 1, np.int64), 1
    path[0] = vertex
    while path[length - 1] < len(following):
        path[length], length = following[path[length - 1]], length + 1
    return path[:length]


@njit(cache=True)
def _smoothed(line: Floats, span: float) -> float:
    """Return the length of a line, taking each stretch of `span` or more as straight."""
    total, walked, corner = 0.0, 0.0, 0
    for index in range(1, len(line)):
        walked += np.sqrt(squared_distance(line, index - 1, line, index))
        if walked >= span or index == len(line) - 1:
            total += np.sqrt(squared_distance(line, corner, line, index))
            walked, corner = 0.0, index
    return total
