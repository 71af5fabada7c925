"""What the route models over places share: the paper's nodes and subgoals."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gas_gym._kernels.neighbours import nearest_within
from gas_gym.acting.routes import SMOOTHING
from gas_gym.config import GASConfig, fill
from gas_gym.data.sampling import evenly
from gas_gym.graph.graph import NodeGraph
from gas_gym.networks.tdr import to_direction
from gas_gym.paper.clustering import cluster
from gas_gym.paper.subgoal_sampling import HorizonSubgoals, Subgoals
from gas_gym.paper.te_filter import derive_te_threshold, subgoal_rows, temporal_efficiency
from gas_gym.routes.base import RouteModel
from gas_gym.routes.places.attempts import LAST, MOVED, Steps, with_attempts
from gas_gym.routes.places.edges import Traffic
from gas_gym.training_data import TrainingData
from gas_gym.utils.types import Floats, Indices

# The agent goes as the data's fast stretches do: rows count by this power of their speed.
_SPEED_POWER = 5
_SLOWEST = 20.0
_HEADING_STEPS = 4


Join = Callable[[Floats, float, Indices, Traffic], tuple[Indices, Floats]]
"""From the nodes, the horizon, each row's node or -1, and their traffic, to edges and weights."""


def graph_over(
    points: Floats, states: Floats, ends: Indices, kept: Indices, horizon: float, join: Join
) -> NodeGraph:
    """Cluster the `kept` rows into nodes, and join them."""
    nodes, members = cluster(points, horizon, kept)
    labels = nearest_within(points, nodes, horizon * 0.6)
    traffic = Traffic.count(labels, ends, nodes, 2 * horizon)
    edges, weights = join(nodes, horizon, labels, traffic)
    # Every hop must cost something, or a route could circle for free.
    weights = weights.clip(min=1e-3).astype(np.float32)
    return NodeGraph(nodes, states[members], edges, weights, traffic.moves(*edges.T))


class Places(RouteModel):
    def build_graph(self, data: TrainingData) -> NodeGraph:
        model, horizon = data.model, data.horizon
        points, ends = data.embeddings, data.trajectories.episode_ends
        subgoals = subgoal_rows(points, ends, horizon)
        efficiency = temporal_efficiency(points, ends, subgoals, round(horizon))
        model.config = fill(model.config, te_threshold=derive_te_threshold(efficiency))
        kept = np.flatnonzero(efficiency >= np.float32(model.config.te_threshold))
        return graph_over(points, data.states, ends, kept, horizon, self.join(data))

    @abstractmethod
    def join(self, data: TrainingData) -> Join: ...

    def with_outcomes(
        self, data: TrainingData, graph: NodeGraph, old: NodeGraph | None
    ) -> NodeGraph:
        kinds, exact = self.step_kinds(data)
        kinds[data.dataset.episode_ends - 1] = LAST
        actions = data.model.actions.encode(data.trajectories.actions).cpu().numpy()
        aims = {row: data.tdr.embed(stall.aim[None])[0] for row, stall in data.stalls.items()}
        steps = Steps(data.embeddings, data.states, actions, kinds, data.dataset.costs, aims)
        # How much of what is known of each node's moves is new.
        before, after = (
            np.bincount(each.edges[:, 0], each.support, len(graph.nodes))
            for each in (old or graph, graph)
        )
        shares = (1 - before / after.clip(min=1)).astype(np.float32)
        return with_attempts(graph, steps, data.horizon, shares, exact=exact)

    def step_kinds(self, data: TrainingData) -> tuple[np.ndarray, bool]:
        """Return what came of each row's step, and whether each is a choice between two nodes."""
        return np.full(data.dataset.n_rows, MOVED, np.int8), False

    def subgoals(self, data: TrainingData, config: GASConfig) -> Subgoals:
        return HorizonSubgoals(data.trajectories, data.embeddings, config)

    def policy_updates(self, size: int, horizon: float) -> tuple[float, float]:
        for_size, reach = min(0.65 * size**2, 30_000), max(horizon, 8)
        return max(for_size, min(500 * reach, 30_000)), max(for_size, 320 * reach)

    def steering(
        self, data: TrainingData, rows: Tensor, act: Callable[[Tensor], Tensor], taken: Tensor
    ) -> float:
        steps = _HEADING_STEPS + (data.model.config.history or 0)
        later = data.trajectories.later(rows, steps).cpu().numpy()
        moves = torch.from_numpy(data.embeddings[later] - data.embeddings[rows.cpu().numpy()])
        moves = functional.normalize(moves.to(rows.device), dim=-1) * data.horizon
        # Turning round must change the action, and change it the way that the data acted.
        change = (act(moves).clamp(-1, 1) - act(-moves).clamp(-1, 1)) / 2
        taken = taken - taken.mean(dim=0)
        return float((change * taken).sum() / taken.square().sum().clamp_min(1e-9))

    @torch.no_grad()
    def pace(self, data: TrainingData) -> float:
        """Return the steps that the agent takes for each unit of ψ, estimated without an env.

        The data is noisy and timid, and the policy is neither. So the data's progress is regressed
        on how far its action falls short of the policy's, and read off where it does not.
        """
        model, trajectories, points = data.model, data.trajectories, data.embeddings
        actor, horizon = model.actor, model.config.horizon
        assert actor is not None and horizon is not None
        rows = evenly(trajectories.rows, max(1024, 2 * model.encoder.rows_to_check))
        later = trajectories.later(rows, max(1, round(SMOOTHING * horizon))).cpu().numpy()
        now = rows.cpu().numpy()
        moves = points[later] - points[now]
        lengths = np.linalg.norm(moves, axis=1).clip(min=1e-6)
        headings, spans = moves / lengths[:, None], later - now
        if model.config.learned_encoder:  # The fastest stretches are the tracker's own leaps.
            return float(1 / max(np.quantile(lengths / spans, 0.75), 1 / _SLOWEST))
        progress = np.einsum("ij,ij->i", points[now + 1] - points[now], headings)
        # A stretch that its episode's end cuts short has had less time to slow down or turn.
        weights = (lengths / spans) ** _SPEED_POWER * spans.astype(np.float64) ** 2

        states = model.encoder.actor_inputs(data, rows)
        aims = torch.from_numpy(np.float32(horizon) * headings).to(rows.device)
        outputs = actor(states, to_direction(aims, model.config.arrival))
        shortfall = model.actions.shortfall(outputs, trajectories.actions[rows])
        terms = np.stack([np.ones(len(now)), shortfall.cpu().numpy()], axis=1)
        roots = np.sqrt(weights / weights.max())
        speed = np.linalg.lstsq(terms * roots[:, None], progress * roots)[0][0]
        return float(1 / max(speed, 1 / _SLOWEST))
