"""The route model that keeps to recorded arrangements: a node is a rest, and an edge an event."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gas_gym._kernels.lookup import Lookup
from gas_gym._kernels.neighbours import leader_labels
from gas_gym.config import GASConfig, fill
from gas_gym.data.sampling import Trajectories, uniform
from gas_gym.dynamics.roles import Survey
from gas_gym.graph.graph import NodeGraph
from gas_gym.networks.tdr import TDR
from gas_gym.paper.clustering import cluster
from gas_gym.paper.subgoal_sampling import Subgoals
from gas_gym.preprocessing.statistics import InputStatistics
from gas_gym.routes.base import RouteModel
from gas_gym.routes.events.events import Events
from gas_gym.routes.following import EventRoutes
from gas_gym.torch_utils import on_device, seeded
from gas_gym.training_data import TrainingData
from gas_gym.utils.types import Floats, Indices, Mask

# What a route pays, in horizons, for an event that the data shows only once.
_RARITY = 4.0
# An edge that differs from its events by this many horizons costs one more.
_MISFIT = 0.2
_VARIANTS = 8


def build_event_graph(
    points: Floats, states: Floats, episode_ends: Indices, horizon: float
) -> NodeGraph:
    """Cluster the objects' rests, given in order, and join those that one event leads between."""
    nodes, members = cluster(points, horizon)
    labels = Lookup.over(nodes).nearest(points)[0]
    origins = np.setdiff1d(np.flatnonzero(np.diff(labels)), episode_ends - 1)
    events = np.stack([labels[origins], labels[origins + 1]], axis=1)
    edges, kinds, support = np.unique(events, axis=0, return_inverse=True, return_counts=True)
    made = np.zeros((len(edges), nodes.shape[1]), np.float32)
    np.add.at(made, kinds.ravel(), points[origins + 1] - points[origins])
    # Rests on a cluster's border make edges that promise more than their events did.
    misfit = np.linalg.norm(
        nodes[edges[:, 1]] - nodes[edges[:, 0]] - made / support[:, None], axis=1
    )
    uncertainty = _RARITY / support + np.square(misfit / (_MISFIT * horizon))
    weights = (horizon * (1 + uncertainty)).astype(np.float32)
    return NodeGraph(nodes, states[members], edges, weights, support)


class EventSubgoals:
    """The objects' next rest, as the planner will ask for it."""

    def __init__(
        self, data: Trajectories, embeddings: Floats, events: Events, tdr: TDR, horizon: float
    ) -> None:
        def tensor(array: np.ndarray) -> Tensor:
            return on_device(array, data.states.device)

        self.embeddings, self.stops = tensor(embeddings), tensor(events.stops)
        self.departures = tensor(events.departures)
        self.last_rows = data.last_rows
        self.usual_rest = float(np.median((events.departures - events.stops)[events.origins]))
        self.targets = tensor(_variants(data, embeddings, events, tdr, horizon))

    def _around(self, rows: Tensor, ahead: int) -> Tensor:
        """Return the rest that began last, or the one so many `ahead` if the episode has it."""
        latest = (torch.searchsorted(self.stops, rows, right=True) - 1).clamp_min(0)
        last = torch.searchsorted(self.stops, self.last_rows[rows], right=True) - 1
        return torch.minimum(latest + ahead, last.clamp_min(0))

    def speeds(self, rows: Tensor) -> Tensor:
        latest, upcoming = self._around(rows, 0), self._around(rows, 1)
        # Long before an event, the body is busy with something that came to nothing.
        wait = (self.departures[latest] - rows).clamp_min(self.usual_rest)
        return torch.where(self.stops[upcoming] > rows, (self.usual_rest / wait).sqrt(), 1e-3)

    def draw_targets(
        self, rows: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        always = torch.ones_like(rows, dtype=torch.bool)
        return torch.maximum(self.stops[self._around(rows, 1)], rows), always[..., None], ~always

    def draw_moves(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        here = self.embeddings[rows]
        latest, upcoming, after = (self._around(rows, ahead) for ahead in range(3))
        done, left = ((self.targets[rest, 0] - here).norm(dim=-1) for rest in (latest, upcoming))
        # Past halfway the planner counts an event as done, and asks for the next if there is one.
        onward = (left < done) & (uniform(rows.shape, generator) < 0.5)
        variants = (uniform(rows.shape, generator) * _VARIANTS).long()
        return self.targets[torch.where(onward, after, upcoming), variants] - here


def _variants(
    data: Trajectories, embeddings: Floats, events: Events, tdr: TDR, horizon: float
) -> Floats:
    """Return ψ of each rest, then of copies in which the objects that had not moved are shifted.

    A node is the mean of similar rests, so it differs a little from the state in every object.
    The policy must learn to act on the main difference alone.
    """
    random, stops = np.random.default_rng(0), events.stops
    states = data.states[stops].cpu().numpy()
    change = np.abs(np.diff(events.positions[stops], axis=0, prepend=np.float32(0)))
    unmoved = np.zeros(states.shape, bool)
    unmoved[:, events.objects] = change < 0.05 * change.max(axis=1, keepdims=True)
    labels = leader_labels(embeddings[stops], horizon / 2, len(stops))
    order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
    variants = []
    for share in np.linspace(0, 1, _VARIANTS, dtype=np.float32):
        mates = order[(sizes.cumsum() - sizes)[labels] + random.integers(sizes[labels])]
        variants.append(tdr.embed(states + share * unmoved * (states[mates] - states)))
    return np.stack(variants, axis=1)


class EventGraph(RouteModel):
    """ψ is learned on the objects alone, with each event counting alike."""

    name, routes, roles, is_modelled = "events", EventRoutes, ("object", "body"), False

    def events(self, data: TrainingData) -> Events:
        """The data may be new, but the objects are those that ψ sees."""
        if "events" not in data.kept:
            objects = self.objects(data.tdr)
            data.kept["events"] = Events.of(objects, data.trajectories, data.statistics())
        return data.kept["events"]

    def objects(self, tdr: TDR) -> Mask:
        return ~np.isin(np.arange(tdr.state_size), tdr.ignored_columns)

    def add_tdr(self, data: TrainingData, found: Survey) -> None:
        data.kept["events"] = find_events(data, found)
        super().add_tdr(data, found)

    def tdr_inputs(
        self, data: TrainingData, found: Survey
    ) -> tuple[GASConfig, InputStatistics, Tensor]:
        (retimed, _), events, config = self.tdr_lesson(data), self.events(data), data.model.config
        # `H` is one event, and a direction tells how far its subgoal is. Retimed events have no
        # lucky steps for a high expectile to seize on, and no thin walls.
        horizon = config.horizon or min(events.steps, 1024)
        config = fill(config, horizon=horizon, arrival=horizon, tdr_expectile=0.995, near_goals=0.0)
        statistics = InputStatistics.measure(retimed.states, retimed, found.encoding)
        used = torch.from_numpy(events.objects[found.encoding.sources]).to(data.device)
        return config, statistics, used & (statistics.spread > 0)

    def tdr_lesson(self, data: TrainingData) -> tuple[Trajectories, GASConfig]:
        config = data.model.config.replace(precision="float32")  # The expectile seizes on rounding.
        if "retimed" not in data.kept:
            events = self.events(data).required()
            data.kept["retimed"] = events.retimed(data.trajectories, config.held_out)
        return data.kept["retimed"], config

    def build_graph(self, data: TrainingData) -> NodeGraph:
        events = self.events(data).required(finished=self.learns_psi)
        rests = data.embeddings[events.stops], data.states[events.stops]
        return build_event_graph(*rests, events.episode_ends, data.horizon)

    def with_outcomes(
        self, data: TrainingData, graph: NodeGraph, old: NodeGraph | None
    ) -> NodeGraph:
        """An event is no line in ψ, so all that is known of its cost is its time."""
        if (costs := data.dataset.costs) is None:
            return graph
        rates = np.full(len(graph.edges), costs.sum() / data.dataset.n_transitions, np.float32)
        if old is not None and graph.rates is not None:
            rates += np.float32(old.support.sum() / max(graph.support.sum(), 1)) * (
                graph.rates - rates
            )
        return replace(graph, rates=rates)

    def subgoals(self, data: TrainingData, config: GASConfig) -> Subgoals:
        events = self.events(data).required()
        return EventSubgoals(data.trajectories, data.embeddings, events, data.tdr, data.horizon)

    def policy_updates(self, size: int, horizon: float) -> tuple[float, float]:
        return 1000 * min(size, 100), np.inf

    def steering(
        self, data: TrainingData, rows: Tensor, act: Callable[[Tensor], Tensor], taken: Tensor
    ) -> float:
        subgoals = self.subgoals(data, data.model.config)
        moves = subgoals.draw_moves(rows, seeded(0, device=rows.device))
        # An event has no opposite, so some other row's stands in for it. Most of a reach is the
        # same whatever it is for, so compare the errors that are left.
        others = moves.roll(len(moves) // 2, dims=0)
        right, wrong = ((act(each) - taken).square().sum() for each in (moves, others))
        return float(1 - right / wrong.clamp_min(1e-9))


def find_events(data: TrainingData, found: Survey) -> Events:
    return Events.find(data.trajectories, data.statistics(found.plain), data.goal_columns())
