"""Planning to a goal, and acting."""

import networkx as nx
import numpy as np
import torch
from numpy.linalg import norm
from torch import nn

from gas_gym import GASConfig


class Agent:
    """Serves one env. Call `set_goal` at the start of each episode, then `predict`."""

    def __init__(
        self,
        psi: nn.Module,
        actor: nn.Module,
        nodes: np.ndarray,
        graph: nx.Graph,
        config: GASConfig,
        device: str = "cpu",
    ) -> None:
        self.psi, self.actor, self.device = psi.to(device), actor.to(device), device
        self.graph, self.horizon, self.hand_over = graph.copy(), config.horizon, config.hand_over
        # The last vertex is the goal.
        self.points, self.goal = np.vstack([nodes, nodes[0]]), len(nodes)

    @torch.no_grad()
    def _run(self, network: nn.Module, inputs: np.ndarray) -> np.ndarray:
        return network(torch.as_tensor(inputs, device=self.device)).cpu().numpy()

    def set_goal(self, state: np.ndarray) -> None:
        graph, goal = self.graph, self.goal
        self.points[goal] = self._run(self.psi, state)
        distances = norm(self.points[:goal] - self.points[goal], axis=1)
        near = np.flatnonzero(distances <= max(self.horizon, 1.2 * distances.min())).tolist()
        graph.remove_nodes_from([goal])
        graph.add_weighted_edges_from((goal, node, float(distances[node])) for node in near)
        self.following, costs = nx.dijkstra_predecessor_and_distance(graph, goal)
        self.costs = np.array([costs[vertex] for vertex in range(goal + 1)])
        self.handed_over, self.entry = False, None

    def predict(self, state: np.ndarray) -> np.ndarray:
        here = self._run(self.psi, state)
        move = self.points[self.goal if self.handed_over else self._subgoal(here)] - here
        direction = move / (norm(move) + 1e-10)
        return self._run(self.actor, np.concatenate([state, direction])).clip(-1, 1)

    def _subgoal(self, here: np.ndarray) -> int:
        distances = norm(self.points - here, axis=1)
        near = distances <= self.horizon
        if not near.any():
            near[distances[: self.goal].argmin() if self.entry is None else self.entry] = True
        self.entry = int(np.where(near, distances + self.costs, np.inf).argmin())
        path = [self.entry]
        while path[-1] != self.goal:
            path.append(self.following[path[-1]][0])
        self.handed_over = len(path) <= self.hand_over
        return self.goal if self.handed_over else path[np.flatnonzero(near[path])[-1]]
