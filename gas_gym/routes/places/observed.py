"""The default route model: an edge is a move that the data makes, with its outcomes."""

from functools import partial
from typing import Any

import numpy as np

from gas_gym._kernels.neighbours import pairs_within
from gas_gym.graph.goal_index import Coverage, place_of
from gas_gym.graph.graph import NodeGraph
from gas_gym.routes.following import ObservedRoutes
from gas_gym.routes.places.attempts import FAILED, JUMPED, STALLED
from gas_gym.routes.places.barriers import crosses_backwards
from gas_gym.routes.places.base import Join, Places
from gas_gym.routes.places.edges import edge_weights, observed_edges
from gas_gym.routes.places.margins import with_margins
from gas_gym.training_data import TrainingData
from gas_gym.utils.types import Floats, Indices


def join_observed(
    points: Floats, ends: Indices, failures: Indices, nodes: Floats, horizon: float, *seen: Any
) -> tuple[Indices, Floats]:
    (labels, traffic), pairs = seen, pairs_within(nodes, horizon)
    edges = observed_edges(np.concatenate([pairs, pairs[:, ::-1]]), traffic)
    edges = edges[~crosses_backwards(edges, nodes, points, labels, ends, horizon, failures)]
    return edges, edge_weights(nodes, edges, traffic, horizon)


class ObservedGraph(Places):
    name, routes, can_refine = "observed", ObservedRoutes, True

    def join(self, data: TrainingData) -> Join:
        # The rows at which a jump or a failure ends a trajectory.
        failures = np.setdiff1d(data.episode_ends, data.dataset.episode_ends) - 1
        if data.dataset.failures is not None:
            failures = np.union1d(failures, np.flatnonzero(data.dataset.failures) + 1)
        return partial(join_observed, data.embeddings, data.episode_ends, failures)

    def _has_room(self, data: TrainingData) -> bool:
        """Where every state is a node, each move is exact and needs no room."""
        return data.horizon > 1 and data.model.encoder.is_modelled

    def build_graph(self, data: TrainingData) -> NodeGraph:
        graph = super().build_graph(data)
        if not self._has_room(data):
            return graph
        places = data.places(data.states[data.spread_rows(50_000)])
        return with_margins(graph, data.places(graph.states), places)

    def coverage(self, data: TrainingData) -> Coverage:
        if not self._has_room(data):
            return super().coverage(data)
        # A place must be near the data. A pose, such as being at rest there, need only be in range.
        statistics, others = data.statistics(), data.states[data.spread_rows(2000)]
        scale = statistics.novelty(data.tdr.seen_columns).cpu().numpy()
        spread = statistics.spread.cpu().numpy()
        strict = place_of(spread * scale) | statistics.two_valued.cpu().numpy()
        scale = np.where(strict, scale, np.minimum(scale, 0.5 / spread.clip(min=1e-30)))
        return Coverage.of(data.graph.states, scale, others, data.horizon, 0.999)

    def step_kinds(self, data: TrainingData) -> tuple[np.ndarray, bool]:
        kinds, _ = super().step_kinds(data)
        kinds[data.episode_ends - 1] = JUMPED
        for row, stall in data.stalls.items():
            kinds[row] = FAILED if stall.lasted else STALLED
        if data.dataset.failures is not None:
            kinds[data.dataset.failures] = FAILED
        return kinds, data.horizon == 1 and not data.model.actions.is_continuous
