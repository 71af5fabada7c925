"""The three stages of learning: each derives its settings, then makes its part of the model."""

import dataclasses
from functools import cached_property

import numpy as np
import torch

from gas_gym.actor import Actor
from gas_gym.checkpoint import Progress
from gas_gym.config import GASConfig
from gas_gym.data.dataset import Dataset
from gas_gym.data.sampling import Trajectories, evenly
from gas_gym.devices import fastest_precision
from gas_gym.encoder import Encoder
from gas_gym.errors import GASValueError
from gas_gym.model import Model
from gas_gym.planning.building import build_event_graph, build_graph
from gas_gym.planning.efficiency import subgoal_rows, temporal_efficiency
from gas_gym.planning.goals import MAX_INDEXED_GOALS, Coverage, GoalIndex, copied_columns
from gas_gym.planning.graph import NodeGraph
from gas_gym.planning.neighbours import Floats, nearest
from gas_gym.progress import progress
from gas_gym.rotations import find_quaternions, with_matrices
from gas_gym.training import calibration
from gas_gym.training.driver import Driver
from gas_gym.training.events import Events
from gas_gym.training.inputs import InputStatistics
from gas_gym.training.loop import seeded
from gas_gym.training.policy import PolicyTrainer
from gas_gym.training.subgoals import EventSubgoals, HorizonSubgoals, Subgoals
from gas_gym.training.tdr import TDRTrainer

_ALPHA_PROBE_UPDATES = 500


class Stages:
    """Runs stages on one model and dataset, keeping what they share."""

    def __init__(self, model: Model, dataset: Dataset, device: torch.device) -> None:
        self.model, self.dataset, self.device = model, dataset, device
        self.states = model.layout.flatten(dataset.observations)[0]

    @cached_property
    def data(self) -> Trajectories:
        actions = self.model.actions.normalise(self.dataset.actions)
        ends, held_out = self.dataset.episode_ends, self.model.config.held_out
        return Trajectories.split(self.states, actions, ends, held_out, self.device)

    @cached_property
    def inputs(self) -> InputStatistics:
        return InputStatistics.measure(self.data.states, self.data)

    @cached_property
    def _found_events(self) -> Events:
        if (psi := self.model.encoder) and "tdr" in self.model.finished:
            # The data may be new, but the objects are those that ψ sees.
            return Events.of(psi.seen_columns.cpu().numpy(), self.data, self.inputs)
        return Events.find(self.data, self.inputs, self._goal_columns())

    @property
    def events(self) -> Events | None:
        """The objects' events, if ψ is over objects."""
        if self.model.config.inputs != "objects":
            return None
        self._found_events.require_some()
        return self._found_events

    @cached_property
    def tdr_data(self) -> Trajectories:
        """The trajectories whose steps ψ counts."""
        if self.events is None:
            return self.data
        return self.events.retimed(self.data, self.model.config.held_out)

    @cached_property
    def embeddings(self) -> Floats:
        assert self.model.encoder is not None
        return self.model.encoder.embed(self.states)

    def run(self, stage: str, driver: Driver, resumed: Progress | None) -> bool:
        """Run one stage, from `resumed` if given. Returns False if a callback stopped it."""
        model = self.model
        if model.config.precision == "auto":
            model.config = model.config.replace(precision=fastest_precision(self.device))
        if stage == "graph":
            with progress("Building the graph", 1, show=driver.progress_bar) as advance:
                self._build_graph()
                advance(1)
            return True
        trainer = self._tdr_trainer() if stage == "tdr" else self._policy_trainer()
        if resumed:
            trainer.restore(resumed.done, resumed.tensors)
        finished = driver.train(stage, trainer)
        if finished and stage == "tdr":
            trainer.networks.requires_grad_(False)
        return finished

    def _tdr_trainer(self) -> TDRTrainer:
        model, inputs = self.model, self.inputs
        if not inputs.step.any():
            raise GASValueError(
                "The observations never change within an episode, so there is nothing to learn. "
                "If they came from an env that reuses its array, copy each one as you record it."
            )
        if model.config.inputs is None:
            suits = self._found_events.outweigh_body(self.data, inputs, self._goal_columns())
            model.config = model.config.replace(inputs="objects" if suits else "slow")
        sample = self.data.states[self._spread_rows(2000)]
        quaternions = find_quaternions(sample) if model.config.inputs == "slow" else ()
        if events := self.events:
            model.config = calibration.for_events(model.config, events.steps)
            used = torch.from_numpy(events.objects).to(self.device)
            inputs = InputStatistics.measure(self.tdr_data.states, self.tdr_data)
        else:
            inputs = self._inputs_with(quaternions)
            used = inputs.slow() if model.config.inputs == "slow" else inputs.spread > 0
        count = int(used[: model.layout.size].sum()) + len(quaternions)
        config = model.config = calibration.for_tdr(
            model.config, self.data, extent=inputs.extent(used), inputs=count
        )
        encoder = Encoder(model.layout.size, quaternions, config, seeded(model.seed, 0))
        model.encoder = encoder
        if config.inputs != "raw":
            encoder.shift.copy_(inputs.mean)
            encoder.scale.copy_(encoder.spread * inputs.weighted(used))
            encoder.step.copy_(inputs.step)
        return TDRTrainer(encoder, self.tdr_data, config, model.seed)

    def _inputs_with(self, quaternions: tuple[int, ...]) -> InputStatistics:
        """Measure what the networks are given."""
        if not quaternions:
            return self.inputs
        return InputStatistics.measure(with_matrices(self.data.states, quaternions), self.data)

    def _goal_columns(self) -> np.ndarray:
        """Return whether each column of a partial goal is a copy of each input."""
        achieved, rows = self.dataset.achieved_goals, self._spread_rows(2000)
        if achieved is None or np.array_equal(achieved, self.states):
            return np.zeros((0, self.model.layout.size), bool)
        return copied_columns(achieved[rows], self.states[rows])

    def _build_graph(self) -> None:
        model, embeddings, ends = self.model, self.embeddings, self.dataset.episode_ends
        config = calibration.with_horizon(model.config, self.data, embeddings)
        assert config.horizon is not None and model.encoder is not None
        horizon = config.horizon
        if events := self.events:
            stops, ends = events.stops, events.episode_ends
            graph = build_event_graph(embeddings[stops], self.states[stops], ends, horizon)
        else:
            subgoals = subgoal_rows(embeddings, ends, horizon)
            efficiency = temporal_efficiency(embeddings, ends, subgoals, round(horizon))
            config = calibration.with_te_threshold(config, efficiency)
            assert config.te_threshold is not None
            kept = np.flatnonzero(efficiency >= config.te_threshold)
            graph = build_graph(embeddings, self.states, ends, kept, config)
        scale = self.inputs.novelty(model.encoder.seen_columns).cpu().numpy()
        sample = self.states[self._spread_rows(2000)]
        model.coverage = Coverage.of(graph.states, scale, sample, horizon)
        model.goal_index = self._index_goals(graph, horizon)
        model.config, model.graph = config, graph

    def _spread_rows(self, count: int) -> np.ndarray:
        return evenly(torch.arange(len(self.states)), count).numpy()

    def _index_goals(self, graph: NodeGraph, horizon: float) -> GoalIndex | None:
        """Sample from all rows: the TE filter drops states at rest, where goals often lie."""
        achieved = self.dataset.achieved_goals
        if achieved is None or np.array_equal(achieved, self.states):
            return None
        statistics = InputStatistics.measure(torch.tensor(achieved, device=self.device), self.data)
        scale, rows = (
            statistics.novelty(statistics.spread > 0).cpu().numpy(),
            self._spread_rows(MAX_INDEXED_GOALS),
        )
        others = achieved[np.random.default_rng(0).integers(len(achieved), size=500)]
        reach = Coverage.of(achieved[rows], scale, others, horizon).reach
        goals, states = achieved[rows], self.states[rows]
        moving = np.minimum(rows, self.data.last_rows.cpu().numpy()[rows] - 1)
        speeds = np.linalg.norm((achieved[moving + 1] - achieved[moving]) * scale, axis=1)
        anchors = nearest(self.embeddings[rows], graph.nodes)[0]
        copies = copied_columns(goals, states)
        columns = copies.argmax(axis=1) if copies.any(axis=1).all() else rows[:0]
        return GoalIndex(goals, states, speeds, anchors, columns, scale, reach)

    def _policy_trainer(self) -> PolicyTrainer:
        model = self.model
        config = calibration.with_horizon(model.config, self.data, self.embeddings)
        config = calibration.for_policy(config, self.data)
        if config.objective == "bc" or config.q_scale == "value":
            config = calibration.fill(config, alpha=1.0)
        if config.alpha is None:
            updates = min(_ALPHA_PROBE_UPDATES, config.policy_steps or 1)
            cloning = dataclasses.replace(config, objective="bc", alpha=1, policy_steps=updates)
            probe = self._new_policy_trainer(cloning)
            for _ in probe.run():
                pass
            config = calibration.with_alpha(config, probe.action_noise(), self.data)
        trainer = self._new_policy_trainer(config)
        model.config, model.actor = config, trainer.actor
        return trainer

    def _new_policy_trainer(self, config: GASConfig) -> PolicyTrainer:
        model = self.model
        assert model.encoder is not None
        actor = Actor(model.encoder, model.actions.size, config, seeded(model.seed, 3))
        if config.inputs != "raw":
            inputs = self._inputs_with(model.encoder.quaternions)
            actor.shift.copy_(inputs.mean)
            # A few inputs would be drowned by the direction's many, so they are turned up.
            boost = max(1.0, (config.latent_size / model.layout.size) ** 0.5)
            actor.scale.copy_(boost * inputs.standardise)
        return PolicyTrainer(actor, self.data, self.subgoals(config), config, model.seed)

    def subgoals(self, config: GASConfig) -> Subgoals:
        if self.events is None:
            return HorizonSubgoals(self.data, self.embeddings, config)
        psi, horizon = self.model.encoder, config.horizon
        assert psi is not None and horizon is not None
        return EventSubgoals(self.data, self.embeddings, self.events, psi, horizon)
