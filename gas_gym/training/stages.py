"""The three stages of learning: each derives its settings, then makes its part of the model.

A stage returns False if a callback stopped it.
"""

import dataclasses
from typing import Any

import numpy as np
import torch

from gas_gym.config import GASConfig, fill
from gas_gym.data.dataset import Dataset
from gas_gym.errors import TooLittleDataError
from gas_gym.graph.attempts import with_attempts
from gas_gym.graph.goal_index import (
    MAX_INDEXED_GOALS,
    Coverage,
    GoalIndex,
    copied_columns,
    place_of,
)
from gas_gym.graph.graph import NodeGraph
from gas_gym.graph.margins import with_margins
from gas_gym.model import Model
from gas_gym.networks.actor import Actor
from gas_gym.networks.chunks import ChunkActor
from gas_gym.networks.tdr import LinearTDR
from gas_gym.objects.segments import EventTargets
from gas_gym.objects.successors import Successors
from gas_gym.objects.templates import Sample, derive_arrays
from gas_gym.preprocessing.actions import BoxActions
from gas_gym.preprocessing.glitches import mended
from gas_gym.preprocessing.statistics import InputStatistics
from gas_gym.saving.format import Progress
from gas_gym.torch_utils import on_device, seeded
from gas_gym.training import calibration
from gas_gym.training.callbacks import CallbackRunner
from gas_gym.training.data import TrainingData
from gas_gym.training.dynamics.columns import describe_columns
from gas_gym.training.dynamics.inputs import find_events, objects_tdr, read_columns
from gas_gym.training.held import blanked
from gas_gym.training.images.data import training_data
from gas_gym.training.trainers.base import Trainer
from gas_gym.training.trainers.chunk_scales import fit_scales
from gas_gym.training.trainers.chunks import ChunkTrainer
from gas_gym.training.trainers.judge import JudgeTrainer
from gas_gym.training.trainers.policy import PolicyTrainer
from gas_gym.training.trainers.tdr import TDRTrainer
from gas_gym.utils.progress import progress

SEEN_STATES = 8192
_ALPHA_PROBE_UPDATES = 500


def learn_tdr(data: TrainingData, runner: CallbackRunner, resumed: Progress | None) -> bool:
    def learn(trainer: Trainer, resumed: Progress | None, budget: str | None = None) -> bool:
        if finished := runner.train("tdr", trainer, resumed, budget):
            trainer.networks.requires_grad_(False)
        return finished

    first = data.image_trainer()
    if first and not learn(first, resumed):
        return False
    # From pixels, ψ has been learned along with the image encoder.
    resumed = None if first else resumed
    if not (first and data.model.tdr):
        trainer = _tdr_trainer(data, resumed)
        if trainer and not learn(trainer, resumed, "tdr_steps"):
            return False
    data.model.seen = data.states[data.spread_rows(SEEN_STATES)]
    return True


def _tdr_trainer(data: TrainingData, resumed: Progress | None) -> TDRTrainer | None:
    """Give the model its ψ, and return its trainer unless it needs none."""
    model, group, statistics = data.model, data.group, data.statistics()
    if not statistics.step.any():
        raise TooLittleDataError(
            "The observations never change within an episode, so there is nothing to learn. "
            "If they came from an env that reuses its array, copy each one as you record it."
        )
    if not (resumed and model.tdr):  # A checkpoint holds all that this decides.
        model.config, found = group.on_rank_zero(lambda: read_columns(data))
        encoding = found.encoding.to(data.device)
        if model.config.inputs == "objects":
            data.events = find_events(data, found)
        if not data.mode.learns_psi:
            model.config, model.tdr = group.on_rank_zero(lambda: objects_tdr(data, found))
            model.tdr.to(data.device)
            del data.events  # They are found again with the columns that ψ has.
            model.columns = describe_columns(data, found.findings)
            return None
        config, statistics, used = data.mode.tdr_inputs(data, model.config, encoding)
        used, count = data.for_tdr(used)
        count += len(set(encoding.sources[encoding.size :]))
        size: Any = {"extent": statistics.extent(used), "inputs": count}
        model.config = group.broadcast(calibration.for_tdr(config, data.trajectories, **size))
        model.tdr = model.new_tdr(encoding, seeded(model.seed, 0)).to(data.device)
        model.tdr.scale_inputs(statistics, used, data.sample())
        model.columns = describe_columns(data, found.findings)
    assert model.tdr is not None
    config = data.mode.tdr_training(model.config)
    return TDRTrainer(model.tdr, data.tdr_trajectories, config, model.seed)


def build_graph(data: TrainingData, runner: CallbackRunner, resumed: Progress | None) -> bool:
    model, read_all = data.model, data.group.read_all

    def whole() -> Dataset:
        assert read_all is not None
        return mended(blanked(read_all(), model.layout), model.config)

    def build() -> GASConfig:
        shared = read_all and data.group.size > 1
        add_graph(training_data(model, whole(), data.device) if shared else data)
        return model.config

    with progress("Building the graph", 1, show=runner.progress_bar) as advance:
        model.config = data.group.on_rank_zero(build)
        advance(1)
    return True


def add_graph(data: TrainingData) -> None:
    """Give the model its graph, with the outcomes and the costs that the data shows."""
    add_places(data)
    data.model.graph = with_outcomes(data.model, data)


def with_outcomes(model: Model, data: TrainingData, old: NodeGraph | None = None) -> NodeGraph:
    """Add the data's outcomes and costs. `old` is the graph before the data was merged into it."""
    graph, horizon, costs = model.graph, model.config.horizon, data.dataset.costs
    assert graph is not None and horizon is not None
    # How much of what is known of each node's moves is new.
    before, after = (
        np.bincount(each.edges[:, 0], each.support, len(graph.nodes))
        for each in (old or graph, graph)
    )
    shares = (1 - before / after.clip(min=1)).astype(np.float32)
    if model.config.inputs == "objects":
        # An event is no line in ψ, so all that is known of its cost is its time.
        if costs is None:
            return graph
        rates = np.full(len(graph.edges), costs.sum() / data.dataset.n_transitions, np.float32)
        if graph.rates is not None:
            rates += np.float32(before.sum() / max(after.sum(), 1)) * (graph.rates - rates)
        return dataclasses.replace(graph, rates=rates)
    exact = data.mode.routes.recovers and horizon == 1 and not isinstance(model.actions, BoxActions)
    return with_attempts(graph, data.steps(), horizon, shares, exact=exact)


def add_places(data: TrainingData) -> None:
    """Give the model its graph, and what matches states and goals to it once the data is gone."""
    model, states = data.model, data.states
    config = calibration.with_horizon(model.config, data.trajectories, data.embeddings)
    graph, config = data.mode.build_graph(data, config)
    assert config.horizon is not None
    # Where every state is a node, each move is exact and needs no room.
    has_places = data.mode.routes.recovers and config.horizon > 1 and not model.layout.images
    if has_places:
        places = data.places(states[data.spread_rows(50_000)])
        graph = with_margins(graph, data.places(graph.states), places)
    model.coverage = _coverage(data, graph, config.horizon, has_places)
    model.goal_index = _index_goals(data, graph)
    model.config, model.graph = config, graph
    if config.search:
        model.successors = _successors(data)
    layout, observations = model.layout.without_node_frames(), data.dataset.observations
    model.layout = layout.with_node_frames(graph.states, states, observations)


def _successors(data: TrainingData) -> Successors:
    """Learn what events change and when they can happen, from the data's and any earlier ones."""
    model, tdr, targets = data.model, data.tdr, data.mode.subgoals(data, data.model.config)
    assert isinstance(tdr, LinearTDR) and isinstance(targets, EventTargets)
    sample = Sample.of(data.trajectories, targets, data.events, tdr.column_owners())
    if model.successors is not None:
        sample = Sample.kept_in(model.successors).joined(sample)
    successors = Successors(tdr, derive_arrays(sample, tdr), seeded(model.seed, 7)).to(data.device)
    JudgeTrainer(successors, model.requested, model.seed).run_to_end()
    return successors.requires_grad_(False)


def _coverage(data: TrainingData, graph: NodeGraph, horizon: float, has_places: bool) -> Coverage:
    statistics, others = data.statistics(), data.states[data.spread_rows(2000)]
    scale = statistics.novelty(data.tdr.seen_columns).cpu().numpy()
    if not has_places:
        return Coverage.of(graph.states, scale, others, 2 * horizon, 0.999)
    # A place must be near the data. A pose, such as being at rest there, need only be in range.
    spread = statistics.spread.cpu().numpy()
    strict = place_of(spread * scale) | statistics.two_valued.cpu().numpy()
    scale = np.where(strict, scale, np.minimum(scale, 0.5 / spread.clip(min=1e-30)))
    return Coverage.of(graph.states, scale, others, horizon, 0.999)


def _index_goals(data: TrainingData, graph: NodeGraph) -> GoalIndex | None:
    """Sample from all rows: the TE filter drops states at rest, where goals often lie."""
    achieved, trajectories = data.partial_goals, data.trajectories
    if achieved is None:
        return None
    statistics = InputStatistics.measure(torch.tensor(achieved, device=data.device), trajectories)
    scale = statistics.novelty(statistics.spread > 0).cpu().numpy()
    rows = data.spread_rows(MAX_INDEXED_GOALS)
    # Another recording would lie about as far from this one as its halves do from each other.
    halves = (np.searchsorted(trajectories.episode_ends, rows, "right") + rows // 1000) % 2 == 0
    ours, others = (achieved[rows[half] if half.any() else rows] for half in (halves, ~halves))
    reach = Coverage.of(ours, scale, others[:: 1 + len(others) // 1000], 2.0, 0.99).reach
    goals, states = achieved[rows], data.states[rows]
    moving = np.minimum(rows, trajectories.last_rows.cpu().numpy()[rows] - 1)
    speeds = np.linalg.norm((achieved[moving + 1] - achieved[moving]) * scale, axis=1)
    anchors = graph.lookup.nearest(data.embeddings[rows])[0]
    copies = copied_columns(goals, states)
    columns = copies.argmax(axis=1) if copies.any(axis=1).all() else rows[:0]
    return GoalIndex(goals, states, speeds, anchors, columns, scale, reach)


def learn_policy(data: TrainingData, runner: CallbackRunner, resumed: Progress | None) -> bool:
    model = data.model
    config = calibration.with_horizon(model.config, data.trajectories, data.embeddings)
    config = calibration.for_chunks(
        config, data.trajectories, data.tdr, possible=model.takes_chunks
    )
    config = calibration.for_policy(config, data.trajectories, data.mode)
    if config.objective == "bc" or config.q_scale == "value":
        config = fill(config, alpha=1.0)
    config, actor = data.with_odometry(config, resumed=resumed is not None)
    if config.alpha is None:
        config = calibration.with_alpha(config, _action_noise(data, config), data.trajectories)
    config = data.group.broadcast(config)
    trainer = _policy_trainer(data, config, actor if config.odometry else None)
    data.group.broadcast_tensors(
        [each for name, each in trainer.actor.named_buffers() if "." not in name]
    )
    model.config, model.actor = trainer.config, trainer.actor
    return runner.train("policy", trainer, resumed, "policy_steps")


def _action_noise(data: TrainingData, config: GASConfig) -> float:
    updates = min(_ALPHA_PROBE_UPDATES, config.policy_steps or 1)
    cloning = dataclasses.replace(config, objective="bc", alpha=1, policy_steps=updates)
    probe = _policy_trainer(data, cloning)
    assert isinstance(probe, PolicyTrainer)
    probe.run_to_end()
    return probe.action_noise(data.rows_to_check)


def _policy_trainer(
    data: TrainingData, config: GASConfig, actor: Actor | None = None
) -> PolicyTrainer | ChunkTrainer:
    actor = actor or data.new_actor(config)
    if isinstance(actor, ChunkActor):
        assert config.horizon is not None
        points = on_device(data.embeddings, data.device)
        fit_scales(actor.to(data.device), data.trajectories, points, config.horizon)
        return ChunkTrainer(*data.policy_arguments(actor, config))
    return data.policy_trainer(actor, config)
