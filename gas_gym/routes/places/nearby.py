"""The paper's graph and planner: any two points within the horizon are joined.

One run of Dijkstra's algorithm gives each node's cost to the goal. A step enters the cheapest path
from a node within the horizon, and aims at the last node of that path that is still within it.
"""

from typing import Any

from gas_gym._kernels.distance import squared_distance
from gas_gym._kernels.jit import njit
from gas_gym.acting.memory import PlannerState
from gas_gym.acting.routes import NO_WAY, Routes
from gas_gym.acting.subgoals import Choice, choose_subgoals
from gas_gym.graph.graph import NodeGraph
from gas_gym.paper.clustering import join_nearby
from gas_gym.routes.places.base import Join, Places
from gas_gym.training_data import TrainingData
from gas_gym.utils.types import Floats, Indices, Mask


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


class PaperGraph(Places):
    name, routes, joins_nearby = "nearby", NearbyRoutes, True

    def join(self, data: TrainingData) -> Join:
        return join_nearby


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
