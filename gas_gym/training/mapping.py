"""Stage 2: the graph, and what matches observations and goals to it once the data is gone."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from gas_gym.graph.build import build_event_graph, build_graph
from gas_gym.graph.efficiency import subgoal_rows, temporal_efficiency
from gas_gym.graph.goal_index import MAX_INDEXED_GOALS, Coverage, GoalIndex, copied_columns
from gas_gym.graph.graph import NodeGraph
from gas_gym.graph.searches import searches_on
from gas_gym.preprocessing.images import ImageLayout
from gas_gym.preprocessing.statistics import InputStatistics
from gas_gym.training import calibration

if TYPE_CHECKING:
    from gas_gym.training.stages import Stages


def build_map(stages: "Stages") -> None:
    """Give the model its graph, its coverage and its index of goals."""
    model, states, embeddings = stages.model, stages.states, stages.embeddings
    config = calibration.with_horizon(model.config, stages.data, embeddings)
    assert config.horizon is not None and model.encoder is not None
    horizon, ends = config.horizon, stages.dataset.episode_ends
    search = searches_on(stages.device)
    if events := stages.events:
        stops, ends = events.stops, events.episode_ends
        graph = build_event_graph(embeddings[stops], states[stops], ends, horizon, search)
    else:
        subgoals = subgoal_rows(embeddings, ends, horizon)
        efficiency = temporal_efficiency(embeddings, ends, subgoals, round(horizon))
        config = calibration.with_te_threshold(config, efficiency)
        assert config.te_threshold is not None
        kept = np.flatnonzero(efficiency >= config.te_threshold)
        graph = build_graph(embeddings, states, ends, kept, config, search)
    scale = stages.inputs.novelty(model.encoder.seen_columns).cpu().numpy()
    model.coverage = Coverage.of(graph.states, scale, states[stages.spread_rows(2000)], horizon)
    model.goal_index = _index_goals(stages, graph, horizon)
    model.config, model.graph = config, graph
    if isinstance(model.layout, ImageLayout):
        observations = stages.dataset.observations
        model.layout = model.layout.without_album().with_album(graph.states, states, observations)


def _index_goals(stages: "Stages", graph: NodeGraph, horizon: float) -> GoalIndex | None:
    """Sample from all rows: the TE filter drops states at rest, where goals often lie."""
    achieved, data = stages.partial_goals, stages.data
    if achieved is None:
        return None
    statistics = InputStatistics.measure(torch.tensor(achieved, device=stages.device), data)
    scale = statistics.novelty(statistics.spread > 0).cpu().numpy()
    rows = stages.spread_rows(MAX_INDEXED_GOALS)
    others = achieved[np.random.default_rng(0).integers(len(achieved), size=500)]
    reach = Coverage.of(achieved[rows], scale, others, horizon).reach
    goals, states = achieved[rows], stages.states[rows]
    moving = np.minimum(rows, data.last_rows.cpu().numpy()[rows] - 1)
    speeds = np.linalg.norm((achieved[moving + 1] - achieved[moving]) * scale, axis=1)
    anchors = searches_on(stages.device).nearest(stages.embeddings[rows], graph.nodes)[0]
    copies = copied_columns(goals, states)
    columns = copies.argmax(axis=1) if copies.any(axis=1).all() else rows[:0]
    return GoalIndex(goals, states, speeds, anchors, columns, scale, reach)
