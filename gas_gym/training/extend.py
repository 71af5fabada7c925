"""Growing a finished agent with more data, which needs none of the data that it learned from."""

from dataclasses import replace

import numpy as np
import torch

from gas_gym.data.dataset import Dataset
from gas_gym.errors import GASValueError
from gas_gym.graph.merge import merge, merge_goals, moved
from gas_gym.model import Check, Model
from gas_gym.torch_utils import fastest_precision, has_bfloat16
from gas_gym.training.callbacks import CallbackRunner
from gas_gym.training.fine_tuning import fine_tune
from gas_gym.training.stages import SEEN_STATES
from gas_gym.training_data import TrainingData
from gas_gym.utils.types import Floats

_FAMILIAR_SHARE = 0.98


def extended(
    model: Model, dataset: Dataset, device: torch.device, runner: CallbackRunner | None
) -> Model:
    """Return a model that also covers `dataset`, first fine-tuned on it if there is a `runner`."""
    data = prepared(model, dataset, device)
    _match_goals(data)  # Before any training.
    if runner is not None:
        model = tuned(model, data, runner)
    return grown(model, data, is_learned=runner is not None)


def prepared(model: Model, dataset: Dataset, device: torch.device) -> TrainingData:
    """Return the new data, with a model of its own that the next steps are free to change."""
    assert model.graph is not None
    # A file of format 1 has no sample of what ψ saw, and its nodes are the nearest thing.
    seen = model.graph.states if model.seen is None else model.seen
    # Any one of a few trajectories may be the only way to somewhere.
    settings = model.config.replace(held_out=0.0, te_threshold=model.requested.te_threshold)
    if model.requested.precision == "auto" or not has_bfloat16(device):
        settings = settings.replace(precision=fastest_precision(device))
    return TrainingData(replace(model, config=settings, seen=seen), dataset, device)


def tuned(
    model: Model, data: TrainingData, runner: CallbackRunner, kept: Floats | None = None
) -> Model:
    """Return the model with fine-tuned networks, and with its graph moved to the new ψ."""
    fine_tune(data, runner, kept)
    old, new, graph, horizon = model.tdr, data.model.tdr, model.graph, model.config.horizon
    assert old is not None and new is not None and graph is not None and horizon is not None
    return replace(
        model,
        config=model.config.replace(precision=data.model.config.precision),
        graph=moved(graph, new.embed(graph.states) - old.embed(graph.states), horizon),
        tdr=new,
        actor=data.model.actor,
        updates=runner.model.updates,
    )


def grown(model: Model, data: TrainingData, *, is_learned: bool) -> Model:
    """Return the model with the data's places and outcomes, which ψ may have learned from."""
    _match_goals(data)
    sample = data.states[data.spread_rows(SEEN_STATES)]
    result = replace(model, seen=data.model.seen)
    if is_learned:
        result.seen = _seen_after(result, sample)
    model.routes.add_graph(data)
    _merge_graphs(result, data)
    assert result.graph is not None
    result.graph = model.routes.with_outcomes(data, result.graph, model.graph)
    result.route_network = data.model.route_network
    # The graph's parts may have been joined, and its routes changed.
    stale = "connected", "familiar", "forecast"
    checks = [check for check in model.health if check.name not in stale]
    judged = result if is_learned else replace(result, route_network=model.route_network)
    result.health = [*checks, _familiarity(judged, sample)]
    return result


def _match_goals(data: TrainingData) -> None:
    """Give the new data partial goals of the agent's own form, or none if the agent has none."""
    index = data.model.goal_index
    if index is None:
        data.partial_goals = None
    elif len(index.columns):
        data.partial_goals = np.ascontiguousarray(data.states[:, index.columns])
    elif data.partial_goals is None or data.partial_goals.shape[1:] != index.goals.shape[1:]:
        raise GASValueError(
            f"The agent's partial goals have shape {index.goals.shape[1:]}, so the new data needs "
            "achieved goals like them. Load it with the same achieved_goal= or achieved_key=."
        )


def _seen_after(model: Model, sample: Floats) -> Floats:
    """Add the new places alone, so that the sample grows with the world and not with the data."""
    assert model.seen is not None
    return np.vstack([model.seen, sample[np.isinf(model.gaps_from_seen(sample, 1.0))]])


def _merge_graphs(model: Model, data: TrainingData) -> None:
    old, new, coverage, config = model.graph, data.model.graph, model.coverage, model.config
    assert old and new and coverage and config.horizon and model.tdr
    twins, _ = old.lookup.nearest(new.nodes, config.horizon / 2)
    twins[np.isin(twins, old.teleports)] = -1
    apart = np.linalg.norm((new.states - old.states[twins]) * coverage.scale, axis=1)
    # ψ may put a place that it has never seen right onto another, and routes would jump between.
    mistaken = (twins >= 0) & (apart > coverage.reach) & ~model.routes.familiar(model, new.states)
    nearby = model.routes.joins_nearby
    graph = model.graph = merge(old, new, twins, ~mistaken, config.horizon if nearby else None)
    if model.goal_index and (more := data.model.goal_index):
        kept = ~mistaken[more.anchors]
        rows = {name: getattr(more, name)[kept] for name in ("goals", "states", "speeds")}
        more = replace(more, **rows)
        points = model.tdr.embed(np.vstack([model.goal_index.states, more.states]))
        model.goal_index = merge_goals(model.goal_index, more, graph.lookup.nearest(points)[0])
    added = graph.states[len(old.nodes) :]
    if len(added):
        model.encoder = model.encoder.with_nodes(added, data, added=True)


def _familiarity(model: Model, sample: Floats) -> Check:
    share = float(model.routes.familiar(model, sample).mean())
    problem = (
        f"Health check familiar: {1 - share:.0%} of the new states lie outside what ψ has seen, so "
        "plans there cannot be trusted, and places that ψ mistakes for others were left out. "
        "Check the data's units, then call extend again with fine_tune=True."
    )
    return Check("graph", "familiar", share, None if share >= _FAMILIAR_SHARE else problem)
