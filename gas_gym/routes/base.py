"""The `RouteModel` slot. What is here serves every kind that plans over a graph in a learned ψ.

A kind holds no state: what it learns goes into the `Model`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from gas_gym._kernels.neighbours import leader_labels, nearest
from gas_gym.acting.router import Router
from gas_gym.acting.routes import Routes
from gas_gym.acting.steering import Steering, steer
from gas_gym.config import GASConfig
from gas_gym.data.sampling import Trajectories, evenly
from gas_gym.dynamics.roles import Survey
from gas_gym.graph.goal_index import MAX_INDEXED_GOALS, Coverage, GoalIndex, copied_columns
from gas_gym.graph.graph import NodeGraph
from gas_gym.model import Model
from gas_gym.networks.inference import compile_tdr
from gas_gym.networks.tdr import TDR
from gas_gym.paper.subgoal_sampling import Subgoals
from gas_gym.paper.tdr import tdr_settings
from gas_gym.preprocessing.encoding import Encoding
from gas_gym.preprocessing.statistics import InputStatistics
from gas_gym.routes.health import Measurement, graph_checks, policy_checks, tdr_checks
from gas_gym.torch_utils import on_device, seeded
from gas_gym.training_data import TrainingData
from gas_gym.utils.types import Floats, Mask

if TYPE_CHECKING:
    from gas_gym.saving.reader import Reader

_HORIZONS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_PROBE_STEPS = 24
_PROBE_ROWS = 30_000
_NODE_BUDGET = 4000
_SMALL_WORLD_NODES = 450
_COVERED_SHARE = 0.9
_MOVES_PER_STATE = 8


class RouteModel(ABC):
    name: str
    """As an export's settings give it."""
    roles = "state", "fast"
    """Of a column that ψ sees, and of one that the controller alone does."""
    routes: type[Routes]
    is_modelled = True
    """Whether `learn` ends with a forecast, and a margin round an edit can be counted in steps."""
    can_refine = False
    """Whether other graphs are worth trying when the forecast is poor."""
    learns_psi, joins_nearby = True, False

    # ψ

    def add_tdr(self, data: TrainingData, found: Survey) -> None:
        """Give the model its ψ, sized and scaled for the data."""
        model, encoding = data.model, found.encoding.to(data.device)
        config, statistics, used = self.tdr_inputs(data, found)
        used, count = model.encoder.for_tdr(used)
        count += len(set(encoding.sources[encoding.size :]))
        config = tdr_settings(
            config, data.trajectories, extent=statistics.extent(used), inputs=count
        )
        model.config = data.group.broadcast(config)
        model.tdr = model.new_tdr(encoding, seeded(model.seed, 0)).to(data.device)
        model.tdr.scale_inputs(statistics, used, data.sample())

    def tdr_inputs(
        self, data: TrainingData, found: Survey
    ) -> tuple[GASConfig, InputStatistics, Tensor]:
        """Return the settings, the statistics of ψ's inputs, and which of those it sees."""
        config, statistics = data.model.config, data.statistics(found.encoding)
        used = statistics.slow() if config.inputs == "slow" else statistics.spread > 0
        return config, statistics, used

    def tdr_lesson(self, data: TrainingData) -> tuple[Trajectories, GASConfig]:
        """Return the trajectories whose steps ψ counts, and the settings of its trainer."""
        return data.trajectories, data.model.config

    def blank_tdr(self, model: Model, encoding: Encoding, contacts: int) -> TDR:
        """Return a ψ for a file to fill."""
        return model.new_tdr(encoding, torch.Generator())

    # The graph

    def add_graph(self, data: TrainingData) -> None:
        """Give the model its graph, and what matches states and goals to it without the data."""
        model = data.model
        model.config = with_horizon(model.config, data.trajectories, data.embeddings)
        model.graph = self.build_graph(data)
        model.coverage, model.goal_index = self.coverage(data), _index_goals(data)
        model.encoder = model.encoder.with_nodes(model.graph.states, data)

    @abstractmethod
    def build_graph(self, data: TrainingData) -> NodeGraph: ...

    @abstractmethod
    def with_outcomes(
        self, data: TrainingData, graph: NodeGraph, old: NodeGraph | None
    ) -> NodeGraph:
        """Add the data's outcomes and costs. `old` is the graph before the data was merged in."""

    def coverage(self, data: TrainingData) -> Coverage:
        scale = data.statistics().novelty(data.tdr.seen_columns).cpu().numpy()
        others = data.states[data.spread_rows(2000)]
        return Coverage.of(data.graph.states, scale, others, 2 * data.horizon, 0.999)

    def familiar(self, model: Model, states: Floats) -> Mask:
        """Return whether each state is like those that ψ has learned from."""
        assert model.coverage is not None
        return np.isfinite(model.gaps_from_seen(states, model.coverage.reach))

    def planner(self, model: Model, *parts: Any) -> tuple[Router, Callable[..., Steering]]:
        """Return the router over the model's `parts`, and the rule that steers by it."""
        # Planning is a row at a time, which is quickest on the CPU wherever training ran.
        assert model.tdr is not None
        return Router(compile_tdr(deepcopy(model.tdr).cpu()), self.routes, *parts), steer

    # What the controller is taught

    @abstractmethod
    def subgoals(self, data: TrainingData, config: GASConfig) -> Subgoals: ...

    @abstractmethod
    def policy_updates(self, size: int, horizon: float) -> tuple[float, float]:
        """Return the updates for a policy of `size` values, and the most on any amount of data."""

    def old_moves(self, model: Model, seen: Floats, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return old states, each with moves that a route might ask for: up to two edges long."""
        graph, random = model.graph, np.random.default_rng(0)
        assert graph is not None and model.tdr is not None
        points = model.tdr.embed(seen).repeat(_MOVES_PER_STATE, axis=0)
        nodes = graph.lookup.nearest(points[::_MOVES_PER_STATE])[0].repeat(_MOVES_PER_STATE)
        for chance in (0.9, 0.5):
            first, count = graph.first_edges[nodes], np.diff(graph.first_edges)[nodes]
            going = np.flatnonzero((count > 0) & (random.random(len(nodes)) < chance))
            nodes[going] = graph.edges[first[going] + random.integers(count[going]), 1]
        states = seen.repeat(_MOVES_PER_STATE, axis=0)
        return on_device(states, device), on_device(graph.nodes[nodes] - points, device)

    def pace(self, data: TrainingData) -> float:
        """Return the steps that the agent takes for each unit of ψ."""
        return 1.0

    # Checks, the file and the export

    def checks(self, stage: str, data: TrainingData) -> Iterator[Measurement]:
        return {"tdr": tdr_checks, "graph": graph_checks, "policy": policy_checks}[stage](data)

    @abstractmethod
    def steering(
        self, data: TrainingData, rows: Tensor, act: Callable[[Tensor], Tensor], taken: Tensor
    ) -> float:
        """Measure how well the actions that `act` gives for moves in ψ follow those moves."""

    def restore(self, model: Model, reader: "Reader") -> None:
        """Read the kind's own networks from a file that has a graph."""
        return None


def with_horizon(config: GASConfig, data: Trajectories, embeddings: Floats) -> GASConfig:
    """Choose the shortest `H` that trajectories often cover and that gives a dense graph."""
    if config.horizon is not None:
        return config
    rows = evenly(data.rows, _PROBE_ROWS)
    here, later = (
        embeddings[each.cpu().numpy()] for each in (rows, data.later(rows, _PROBE_STEPS))
    )
    distinct = len(np.unique(here.round(3) @ np.sqrt(np.arange(1, 1 + here.shape[1]))))
    if distinct <= min(_NODE_BUDGET, len(here) / 5) and not config.history:
        return config.replace(horizon=1)  # The states repeat exactly, so each can be a node.
    usual = min(8, np.quantile(np.linalg.norm(later - here, axis=1), 0.9))
    unseen = embeddings[evenly(data.held_out_rows, 2000).cpu().numpy()]
    # A subgoal must lie past where the actions that are already on their way will lead.
    for horizon in (each for each in _HORIZONS if each > (config.history or 0)):
        # Shorter than usual is worth its detail only in a small world.
        budget = _NODE_BUDGET if horizon >= usual else _SMALL_WORLD_NODES
        labels = leader_labels(here, horizon / 2, budget)
        leaders = here[labels >= 0][np.unique(labels[labels >= 0], return_index=True)[1]]
        if (nearest(unseen, leaders)[1] <= horizon / 2).mean() >= _COVERED_SHARE:
            break
    return config.replace(horizon=horizon)


def _index_goals(data: TrainingData) -> GoalIndex | None:
    """Sample from all rows: the TE filter drops states at rest, where goals often lie."""
    achieved, trajectories = data.partial_goals, data.trajectories
    if achieved is None:
        return None
    statistics = InputStatistics.measure(on_device(achieved, data.device), trajectories)
    scale = statistics.novelty(statistics.spread > 0).cpu().numpy()
    rows = data.spread_rows(MAX_INDEXED_GOALS)
    # Another recording would lie about as far from this one as its halves do from each other.
    halves = (np.searchsorted(trajectories.episode_ends, rows, "right") + rows // 1000) % 2 == 0
    ours, others = (achieved[rows[half] if half.any() else rows] for half in (halves, ~halves))
    reach = Coverage.of(ours, scale, others[:: 1 + len(others) // 1000], 2.0, 0.99).reach
    goals, states = achieved[rows], data.states[rows]
    moving = np.minimum(rows, trajectories.last_rows.cpu().numpy()[rows] - 1)
    speeds = np.linalg.norm((achieved[moving + 1] - achieved[moving]) * scale, axis=1)
    anchors = data.graph.lookup.nearest(data.embeddings[rows])[0]
    copies = copied_columns(goals, states)
    columns = copies.argmax(axis=1) if copies.any(axis=1).all() else rows[:0]
    return GoalIndex(goals, states, speeds, anchors, columns, scale, reach)
