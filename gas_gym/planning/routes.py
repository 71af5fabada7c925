"""The way to one goal from every node, and where on it to aim from a point in ψ."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from gas_gym.planning.graph import DOUBT, NodeGraph
from gas_gym.planning.neighbours import Floats, Indices, nearest, squared_distance

# Any node may leave the graph for the goal at this price, plus a steep one for the distance. A node
# that no route connects then still knows the way to the nearest place that it can reach.
_NO_ROUTE = 1e3 * DOUBT
_OFF_GRAPH_RATE = 100.0
# A path that comes back within this many horizons only changes lanes, and can be cut short. One
# that takes longer is going round something.
_SHORT_LOOP = 5


class Aim(NamedTuple):
    """Where to head from one point."""

    point: Floats
    subgoal: int
    """The vertex that `point` is at or just past."""
    entry: int
    """The first vertex of the path."""
    steps: float
    handed_over: bool


@dataclass(frozen=True)
class Routes:
    """Shortest paths to a goal. The vertices are the graph's nodes, then the goal's own points."""

    graph: NodeGraph
    targets: Floats
    """The points in ψ that meet the goal."""
    horizon: float
    observed: bool
    """Whether a point near a node may only be joined to it along the graph's edges."""
    costs: NDArray[np.float64]
    following: Indices
    """Each node's next vertex."""

    @classmethod
    def to(cls, targets: Floats, graph: NodeGraph, horizon: float, *, observed: bool) -> "Routes":
        closest, distances = nearest(graph.nodes, targets)
        joined = cls._joined(targets, graph, distances, horizon, observed)
        lengths = distances.astype(np.float64)
        exits = np.where(joined, lengths, _NO_ROUTE + _OFF_GRAPH_RATE * lengths)
        costs = graph.costs_to_goal(exits)
        following = _following(costs, exits, len(costs) + closest, *graph.options)
        return cls(graph, targets, horizon, observed, costs, following)

    @staticmethod
    def _joined(
        targets: Floats, graph: NodeGraph, distances: Floats, horizon: float, observed: bool
    ) -> NDArray[np.bool_]:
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

    def problem(self, vertex: int) -> str | None:
        """Return why the path from `vertex` does not reach the goal along the graph, or None."""
        if vertex >= len(self.costs) or self.costs[vertex] < DOUBT:
            return None
        problem = "the data shows no way from this state to the goal"
        if self.costs[vertex] < _NO_ROUTE:
            problem += ", but for reversing a move that it makes in one direction only"
        return problem

    def path(self, vertex: int) -> list[int]:
        """Return the vertices from `vertex` to the goal."""
        path = [vertex]
        while path[-1] < len(self.costs):
            path.append(int(self.following[path[-1]]))
        return path

    def aim(self, point: Floats, hand_over: int, handed_over: bool) -> Aim:
        """Choose the subgoal. A path of `hand_over` vertices or fewer hands over to the goal."""
        graph = self.graph
        return Aim(
            *_aim(
                point[None],
                graph.nodes,
                graph.edges,
                graph.first_edges,
                self.targets,
                self.costs,
                self.following,
                self.horizon,
                self.observed,
                hand_over,
                handed_over,
            )
        )


class EventRoutes(Routes):
    """Routes between the objects' rests. Halfway through an event is no place to aim at."""

    @staticmethod
    def _joined(targets: Floats, graph: NodeGraph, *_: Any) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(graph.nodes)), nearest(targets, graph.nodes)[0])

    def aim(self, point: Floats, hand_over: int, handed_over: bool) -> Aim:
        nodes = self.graph.nodes
        *stops, goal = self.path(int(nearest(point[None], nodes)[0][0]))
        target = self.targets[goal - len(nodes)]
        # The goal stands in for its own node, so that the last event ends exactly there.
        ahead = np.vstack([point, nodes[stops[1:-1]], target])
        steps = float(np.linalg.norm(np.diff(ahead, axis=0), axis=1).sum())
        return Aim(ahead[1], stops[1] if len(stops) > 2 else goal, stops[0], steps, False)


@njit(cache=True)
def _following(
    costs: np.ndarray, exits: np.ndarray, goals: Indices, edges: Indices, weights: np.ndarray
) -> Indices:
    following, least = goals.copy(), exits.copy()
    for edge in range(len(edges)):
        source, target = edges[edge]
        cost = weights[edge] + costs[target]
        if cost < least[source] and costs[target] < costs[source]:
            following[source], least[source] = target, cost
    return following


@njit(cache=True, fastmath=True)
def _aim(
    here: Floats,
    nodes: Floats,
    edges: Indices,
    first_edges: Indices,
    targets: Floats,
    costs: np.ndarray,
    following: Indices,
    horizon: float,
    observed: bool,
    hand_over: int,
    handed_over: bool,
) -> tuple[Floats, int, int, float, bool]:
    count = len(nodes)
    away = np.empty(count + len(targets), np.float32)
    for node in range(count):
        away[node] = np.sqrt(squared_distance(here, 0, nodes, node))
    for target in range(len(targets)):
        away[count + target] = np.sqrt(squared_distance(here, 0, targets, target))
    anchor, goal = int(away[:count].argmin()), count + int(away[count:].argmin())

    entry = anchor
    choices = edges[first_edges[anchor] : first_edges[anchor + 1], 1].copy()
    for node in choices if observed else np.flatnonzero(away[:count] <= horizon):
        if away[node] <= horizon and away[node] + costs[node] < away[entry] + costs[entry]:
            entry = node
    if away[goal] <= horizon and (not observed or following[anchor] >= count):
        entry = goal

    subgoal, beyond, vertex, vertices, steps = entry, -1, entry, 1, float(away[entry])
    while vertex < count:
        after = following[vertex]
        points, row = (nodes, after) if after < count else (targets, after - count)
        steps += np.sqrt(squared_distance(nodes, vertex, points, row))
        vertex, vertices = after, vertices + 1
        if away[vertex] > horizon:
            beyond = vertex if beyond < 0 else beyond
        elif not observed or steps <= _SHORT_LOOP * horizon:
            subgoal, beyond = vertex, -1
    if handed_over or vertices <= hand_over:
        return targets[goal - count].copy(), goal, goal, float(away[goal]), True

    point = (nodes[subgoal] if subgoal < count else targets[subgoal - count]).copy()
    if observed and beyond >= 0 and away[subgoal] < horizon:
        # Slide along the path to exactly `horizon` away, so that the aim moves without jumps.
        along = (nodes[beyond] if beyond < count else targets[beyond - count]) - point
        length, lead = (along * along).sum(), ((point - here[0]) * along).sum()
        slack = horizon * horizon - away[subgoal] ** 2
        point += np.float32((np.sqrt(lead * lead + length * slack) - lead) / length) * along
    return point, subgoal, entry, steps, False
