"""Running stages in turn, and redoing one: which settings may change, and what goes stale."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gas_gym.config import fill
from gas_gym.data.dataset import Dataset
from gas_gym.dynamics.forecast import check_forecast
from gas_gym.dynamics.model import dynamics_settings
from gas_gym.errors import GASValueError
from gas_gym.model import STAGES, Check, Model
from gas_gym.resolve import assign, new_encoder, refuse_conflicts
from gas_gym.saving.format import Progress
from gas_gym.torch_utils import fastest_precision, has_bfloat16
from gas_gym.training import stages
from gas_gym.training.callbacks import CallbackRunner
from gas_gym.training.choices import forecaster, settled
from gas_gym.training.held_data import marks_of
from gas_gym.training_data import TrainingData

_TRAINING = {"effort", "batch_size", "learning_rate", "decay_learning_rate", "target_rate"}
# The settings that may change when a stage is redone on the same ψ.
_OWN_SETTINGS = {
    "graph": {"horizon", "te_threshold", "edges", "hand_over", "goal_tolerance"},
    "policy": _TRAINING
    | {"horizon", "precision", "policy_steps", "policy_width", "policy_discount", "objective"}
    | {"alpha", "critic_width", "q_scale", "iql_expectile", "pull_back", "briskness"}
    | {"chunk", "samples", "odometry", "manoeuvres", "goal_frame"},
}


def run_stages(
    runner: CallbackRunner,
    dataset: Dataset,
    names: Sequence[str],
    settings: Mapping[str, Any],
    unfinished: Progress | None = None,
) -> bool:
    """Run the stages on the runner's model. Returns False if a callback stopped one."""
    model, device = runner.model, runner.agent.device
    data = TrainingData(model, dataset, device, runner.group, runner.progress_bar)
    run = {"tdr": stages.learn_tdr, "graph": stages.build_graph, "policy": stages.learn_policy}
    for name in names:
        resumed = unfinished if unfinished and unfinished.stage == name else None
        is_redo = name in model.finished
        if resumed is None:
            reset_stage(model, name, settings)
        model.fingerprint, model.marks = dataset.fingerprint, marks_of(dataset)
        if name != "graph":
            _fit_precision(model, device, is_redo and "precision" not in settings)
        if model.encoder.is_modelled:
            model.config = dynamics_settings(model.config)
        if not run[name](data, runner, resumed):
            return False
        if model.graph is not None and model.actor is not None:
            model.graph = dataclasses.replace(model.graph, pace=model.routes.pace(data))
        checks = _checks(name, data) if runner.group.is_rank_zero else []
        model.health += checks
        model.finished.append(name)
        is_last = len(model.finished) == len(STAGES) and runner.group.is_rank_zero
        if is_last and model.config.dynamics_steps != 0:
            # A graph that has been in use may have been extended. One process has part of the data.
            is_new = name == "graph" or not is_redo
            vars(model).update(vars(settled(data, may_rebuild=is_new and runner.group.size == 1)))
            model.config = fill(model.config, manoeuvres=False)
            checks.append(check_forecast(model))
            model.health.append(checks[-1])
        runner.save()
        runner.report(checks)
    return True


def has_dynamics(model: Model) -> bool:
    """Return whether a model of the data is learned, and can be trusted to stand for the env."""
    is_modelled = model.routes.is_modelled and model.encoder.is_modelled
    return bool(model.config.dynamics_steps and is_modelled)


def _checks(stage: str, data: TrainingData) -> list[Check]:
    own = data.model.encoder.checks(data) if stage == "tdr" else []
    return [
        Check(stage, name, float(value), None if passes else f"Health check {name}: {problem}")
        for name, value, passes, problem in (*own, *data.model.routes.checks(stage, data))
    ]


def _fit_precision(model: Model, device: torch.device, inherited: bool) -> None:
    """Follow the present device, unless this very run was asked for a precision."""
    if inherited and model.requested.precision == "bfloat16" and not has_bfloat16(device):
        model.requested = model.requested.replace(precision="auto")
    if model.requested.precision == "auto":
        model.config = model.config.replace(precision=fastest_precision(device))


def forecast_anew(model: Model, dataset: Dataset | None, device: torch.device) -> None:
    """Make the forecast of an agent that was learned without one, or raise."""
    if len(model.finished) < len(STAGES):
        raise GASValueError("A forecast needs the graph and the policy. Call learn() first.")
    if dataset is None:
        raise GASValueError(
            "This agent was saved with no forecast, and making one needs its data. Use "
            "GASAgent.load(path, dataset=...)."
        )
    updates = model.config.dynamics_steps or None
    model.config = dynamics_settings(model.config.replace(dynamics_steps=updates))
    model.forecast = forecaster(TrainingData(model, dataset, device)).forecast(model).forecast


def reset_stage(model: Model, stage: str, settings: Mapping[str, Any]) -> None:
    """Drop what redoing `stage` makes stale, and apply the changed `settings`."""
    requested = model.requested.replace(**settings)
    if stage == "tdr":
        stale, config = set(STAGES), requested
        model.tdr = model.seen = model.seen_steps = model.targets = None
        model.columns = []
        model.encoder, model.reasons = new_encoder(model.encoder, config, model.policy_kwargs), {}
    elif "tdr" not in model.finished:
        raise GASValueError(f"The {stage} needs ψ. Call learn_tdr() first, or learn().")
    elif foreign := sorted(settings.keys() - _OWN_SETTINGS[stage]):
        raise GASValueError(
            f"Redoing the {stage} cannot change {', '.join(foreign)}. "
            f"Its settings are: {', '.join(sorted(_OWN_SETTINGS[stage]))}."
        )
    else:
        # The horizon is shared with the other stage, so it stays unless it is changed by name.
        again = _OWN_SETTINGS[stage] - {"horizon"} | settings.keys()
        stale = {stage}
        config = model.config.replace(**{name: getattr(requested, name) for name in again})
    config = config.replace(manoeuvres=requested.manoeuvres)
    refuse_conflicts(model, requested.replace(history=config.history))
    model.requested = requested
    assign(model, config)
    model.finished = [name for name in model.finished if name not in stale]
    model.health = [check for check in model.health if check.stage not in {*stale, "forecast"}]
    model.forecast = model.motion = None
    if "graph" in stale:
        model.graph = model.coverage = model.goal_index = model.route_network = None
    if "policy" in stale:
        model.actor = None
        spent = config.tdr_steps, config.image_steps, config.encoder_steps
        model.updates = 0 if stage == "tdr" else sum(filter(None, spent))
