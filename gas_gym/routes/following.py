"""How each kind of graph is followed: which nodes lead to the goal, and where to aim."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gas_gym._kernels.distance import squared_distance
from gas_gym._kernels.jit import njit
from gas_gym._kernels.lookup import Lookup
from gas_gym._kernels.neighbours import nearest
from gas_gym.acting.costs import EdgeCosts
from gas_gym.acting.memory import PlannerState
from gas_gym.acting.recovery import recover
from gas_gym.acting.routes import NO_WAY, Routes
from gas_gym.acting.subgoals import Choice, anchor_of, away, choose_subgoals, route_of
from gas_gym.graph.graph import NO_ROUTE, UNCERTAIN, NodeGraph
from gas_gym.utils.types import Floats, Indices, Mask

# In horizons: how deep a dead end may be that the data only ever leaves.
_DEAD_END = 2.0


class ObservedRoutes(Routes):
    """A point near a node may only be joined to it along the graph's edges."""

    react = staticmethod(recover)

    @staticmethod
    def _joined(targets: Floats, graph: NodeGraph, distances: Floats, horizon: float) -> Mask:
        # Near is not enough: a wall or a drop may lie between a node and the goal.
        anchors, gaps = nearest(targets, graph.nodes)
        joined = np.zeros(len(graph.nodes), bool)
        joined[anchors] = True
        joined[graph.edges[joined[graph.edges[:, 1]], 0]] = True
        joined &= distances <= horizon
        joined[anchors[gaps.argmin()]] = True
        return joined

    def choose(self, points: Floats, table: Indices, handed_over: Mask, hand_over: int) -> Choice:
        settings = False, self.horizon, hand_over
        return choose_subgoals(points, table, handed_over, *settings, *self.graph.arrays)

    def _length(self, line: Floats, span: float) -> float:
        if self.horizon == 1 and self.graph.whole_columns.all():
            # Every state is a node, and every edge one step, however ψ has stretched it.
            return float(np.sum(np.linalg.norm(np.diff(line, axis=0), axis=1) > 0.5))
        return super()._length(line, span)

    def _is_dead_end(self, rest: Indices, entered: Indices) -> bool:
        """Return whether a path only ends, against the traffic, where episodes happen to start.

        No episode enters it, but none tries to. The top of a ledge is different: the
        data moves about up there.
        """
        shallow = self.lengths[rest[0]] <= _DEAD_END * self.horizon
        return bool(shallow and self.graph.only_left[entered].all())


class NearbyRoutes(Routes):
    @staticmethod
    def react(memory: PlannerState, *step: Any) -> PlannerState:
        aims, chosen, _, graph, clearance, horizon = step
        keep_path(memory.points, aims, chosen, memory.detours, graph.nodes, clearance, horizon)
        return memory

    @staticmethod
    def _joined(targets: Floats, graph: NodeGraph, distances: Floats, horizon: float) -> Mask:
        return distances <= max(horizon, 1.2 * distances.min())

    def choose(self, points: Floats, table: Indices, handed_over: Mask, hand_over: int) -> Choice:
        settings = True, self.horizon, hand_over
        return choose_subgoals(points, table, handed_over, *settings, *self.graph.arrays)

    def _uncertainty(self, vertex: int) -> str | None:
        regions = self.graph.regions(self.horizon)
        bridged = (regions[self.path(vertex)[:-1]] != regions[vertex]).any()
        return f"{NO_WAY}, but for a bridge between separate parts" if bridged else None


@njit()
def keep_path(
    points: Floats,
    aims: Floats,
    chosen: Indices,
    entries: Indices,
    nodes: Floats,
    clearance: Floats,
    horizon: float,
) -> None:
    """Send an env with no node in reach back to where its last path began."""
    for env in range(len(points)):
        entry, last = chosen[env, 1], entries[env]
        if entry >= len(nodes):
            continue
        is_off = squared_distance(points, env, nodes, entry) > horizon * horizon
        known = 0 <= last < len(nodes)
        if is_off and known and clearance[last] ** 2 > squared_distance(points, env, nodes, last):
            chosen[env, 0] = chosen[env, 1] = entry = last
            for axis in range(aims.shape[1]):
                aims[env, axis] = nodes[last, axis]
        entries[env] = entry


class EventRoutes(Routes):
    """Objects stand still while the body works, so these routes see no stalls."""

    @staticmethod
    def _joined(targets: Floats, graph: NodeGraph, distances: Floats, horizon: float) -> Mask:
        return np.isin(np.arange(len(graph.nodes)), nearest(targets, graph.nodes)[0])

    @staticmethod
    def _leaving(distances: NDArray[np.float64], edge_costs: EdgeCosts) -> NDArray[np.float64]:
        # Trying an event in a new setting is a better guess than undoing one that never was.
        leaps = (distances <= edge_costs.horizon) & (not edge_costs.zones)
        return np.where(leaps, UNCERTAIN + distances, Routes._leaving(distances, edge_costs))

    def choose(self, points: Floats, table: Indices, handed_over: Mask, hand_over: int) -> Choice:
        return _next_rests(points, table, self.horizon, *self.graph.lookup)

    def _stops(self, path: Indices) -> tuple[Indices, float]:
        return path[1:-2], 0.0


@njit(fastmath=True)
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
