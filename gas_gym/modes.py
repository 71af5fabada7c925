"""What a route leads over: places along observed moves, the paper's graph, or objects' rests.

`mode_of` is the one place that chooses.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gas_gym.config import GASConfig, fill
from gas_gym.data.sampling import Trajectories
from gas_gym.graph.build import Join, build_graph, join_nearby, join_observed
from gas_gym.graph.efficiency import derive_te_threshold, subgoal_rows, temporal_efficiency
from gas_gym.graph.graph import NodeGraph
from gas_gym.graph.subgoal_sampling import HorizonSubgoals, Subgoals
from gas_gym.networks.tdr import TDR, LinearTDR
from gas_gym.objects.events import Events
from gas_gym.objects.planning import EventRoutes, build_event_graph
from gas_gym.objects.segments import EventTargets
from gas_gym.objects.subgoal_sampling import EventSubgoals
from gas_gym.planning.routes import NearbyRoutes, ObservedRoutes, Routes
from gas_gym.preprocessing.encoding import Encoding
from gas_gym.preprocessing.statistics import InputStatistics
from gas_gym.torch_utils import seeded
from gas_gym.utils.types import Floats, Indices

_HEADING_STEPS = 4


class Data(Protocol):
    """What a mode reads of `TrainingData`."""

    @property
    def states(self) -> Floats: ...
    @property
    def embeddings(self) -> Floats: ...
    @property
    def trajectories(self) -> Trajectories: ...
    @property
    def tdr_trajectories(self) -> Trajectories: ...
    @property
    def events(self) -> Events: ...
    @property
    def mishaps(self) -> Indices: ...
    @property
    def tdr(self) -> TDR: ...
    def statistics(self, encoding: Encoding | None = None) -> InputStatistics: ...


class TDRInputs(NamedTuple):
    config: GASConfig
    statistics: InputStatistics
    used: Tensor
    """Which of the inputs ψ sees."""


class Mode:
    """The default: a node is a place, and an edge a move that the data makes."""

    name, objective = "observed", "ddpg+bc"
    roles = "state", "fast"
    """Of a column that ψ sees, and of one that the actor alone does."""
    routes: type[Routes] = ObservedRoutes
    join: Join = staticmethod(join_observed)
    joins_nearby, has_forecast, learns_psi = False, True, True
    counts_real_steps = False
    """Whether a unit of ψ is already one of the agent's steps."""

    def tdr_trajectories(self, data: Data, config: GASConfig) -> Trajectories:
        """Return the trajectories whose steps ψ counts."""
        return data.trajectories

    def tdr_inputs(self, data: Data, config: GASConfig, encoding: Encoding) -> TDRInputs:
        statistics = data.statistics(encoding)
        used = statistics.slow() if config.inputs == "slow" else statistics.spread > 0
        return TDRInputs(config, statistics, used)

    def tdr_training(self, config: GASConfig) -> GASConfig:
        """Return the settings that ψ's trainer gets."""
        return config

    def build_graph(self, data: Data, config: GASConfig) -> tuple[NodeGraph, GASConfig]:
        points, ends, horizon = data.embeddings, data.trajectories.episode_ends, config.horizon
        assert horizon is not None
        subgoals = subgoal_rows(points, ends, horizon)
        efficiency = temporal_efficiency(points, ends, subgoals, round(horizon))
        config = fill(config, te_threshold=derive_te_threshold(efficiency))
        assert config.te_threshold is not None
        kept = np.flatnonzero(efficiency >= config.te_threshold)
        graph = build_graph(points, data.states, ends, kept, horizon, self.join, data.mishaps)
        return graph, config

    def subgoals(self, data: Data, config: GASConfig) -> Subgoals:
        return HorizonSubgoals(data.trajectories, data.embeddings, config)

    def policy_updates(self, size: int, horizon: float) -> tuple[float, float]:
        """Return the updates for a policy of `size` values, and the most on any amount of data."""
        updates = np.clip(max(1.3 * size**2, 500 * horizon), 4000, 30_000)
        return updates, max(2500, 250 * size, 30 * size * horizon)

    def steering(
        self,
        data: Data,
        config: GASConfig,
        rows: Tensor,
        act: Callable[[Tensor], Tensor],
        taken: Tensor,
    ) -> float:
        """Measure how well the actions that `act` gives for moves in ψ follow those moves."""
        later = data.trajectories.later(rows, _HEADING_STEPS).cpu().numpy()
        moves = torch.from_numpy(data.embeddings[later] - data.embeddings[rows.cpu().numpy()])
        moves = functional.normalize(moves.to(rows.device), dim=-1) * (config.horizon or 1)
        # Turning round must change the action, and change it the way that the data acted.
        change = (act(moves).clamp(-1, 1) - act(-moves).clamp(-1, 1)) / 2
        taken = taken - taken.mean(dim=0)
        return float((change * taken).sum() / taken.square().sum().clamp_min(1e-9))


class PaperMode(Mode):
    """Any two nodes within the horizon are joined."""

    name, routes, joins_nearby = "nearby", NearbyRoutes, True
    join = staticmethod(join_nearby)


class ObjectsMode(Mode):
    """A node is an arrangement of the objects at rest, and an edge an event."""

    # ψ stands still while the body reaches, so critics have next to no reward to learn from.
    name, objective, routes, counts_real_steps = "events", "bc", EventRoutes, True
    roles, has_forecast = ("object", "body"), False

    def tdr_trajectories(self, data: Data, config: GASConfig) -> Trajectories:
        return data.events.required().retimed(data.trajectories, config.held_out)

    def tdr_inputs(self, data: Data, config: GASConfig, encoding: Encoding) -> TDRInputs:
        retimed = data.tdr_trajectories
        # `H` is one event, and a direction tells how far its subgoal is. Retimed events have no
        # lucky steps for a high expectile to seize on, and no thin walls.
        horizon = config.horizon or min(data.events.steps, 1024)
        config = fill(config, horizon=horizon, arrival=horizon, tdr_expectile=0.995, near_goals=0.0)
        statistics = InputStatistics.measure(retimed.states, retimed, encoding)
        used = torch.from_numpy(data.events.objects[encoding.sources]).to(retimed.states.device)
        return TDRInputs(config, statistics, used & (statistics.spread > 0))

    def tdr_training(self, config: GASConfig) -> GASConfig:
        return config.replace(precision="float32")  # The high expectile would seize on rounding.

    def build_graph(self, data: Data, config: GASConfig) -> tuple[NodeGraph, GASConfig]:
        assert config.horizon is not None
        stops, ends = data.events.required(finished=self.learns_psi).stops, data.events.episode_ends
        rests = data.embeddings[stops], data.states[stops]
        return build_event_graph(*rests, ends, config.horizon), config

    def subgoals(self, data: Data, config: GASConfig) -> Subgoals:
        assert config.horizon is not None
        events = data.events.required()
        return EventSubgoals(data.trajectories, data.embeddings, events, data.tdr, config.horizon)

    def policy_updates(self, size: int, horizon: float) -> tuple[float, float]:
        return 1000 * min(size, 100), np.inf

    def steering(
        self,
        data: Data,
        config: GASConfig,
        rows: Tensor,
        act: Callable[[Tensor], Tensor],
        taken: Tensor,
    ) -> float:
        moves = self.subgoals(data, config).draw_moves(rows, seeded(0, device=rows.device))
        # An event has no opposite, so some other row's stands in for it. Most of a reach is the
        # same whatever it is for, so compare the errors that are left.
        others = moves.roll(len(moves) // 2, dims=0)
        right, wrong = ((act(each) - taken).square().sum() for each in (moves, others))
        return float(1 - right / wrong.clamp_min(1e-9))


class SearchMode(ObjectsMode):
    """Routes are searched over events, so they pass through arrangements that were never seen."""

    name, learns_psi = "search", False

    def tdr_trajectories(self, data: Data, config: GASConfig) -> Trajectories:
        return data.trajectories

    def subgoals(self, data: Data, config: GASConfig) -> EventTargets:
        assert isinstance(data.tdr, LinearTDR)
        owners, events = data.tdr.owners.cpu().numpy(), data.events.required(finished=False)
        return EventTargets(
            data.trajectories, data.embeddings, owners, events, float(data.tdr.unit)
        )

    def steering(
        self,
        data: Data,
        config: GASConfig,
        rows: Tensor,
        act: Callable[[Tensor], Tensor],
        taken: Tensor,
    ) -> float:
        targets = self.subgoals(data, config)
        if not targets.segments.are_errands:
            return super().steering(data, config, rows, act, taken)
        # Errands may all have one end, and the actor then has no need of its direction.
        errors = act(targets.draw_moves(rows, seeded(0, device=rows.device))) - taken
        return float(1 - errors.square().mean() / taken.var(dim=0).mean().clamp_min(1e-9))


def mode_of(config: GASConfig) -> Mode:
    if config.inputs == "objects":
        return SearchMode() if config.search else ObjectsMode()
    return PaperMode() if config.edges == "nearby" else Mode()
