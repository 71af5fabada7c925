"""Redoing a stage: which settings may change, and what goes stale."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gas_gym.errors import GASValueError
from gas_gym.model import STAGES, Model
from gas_gym.preprocessing.images import ImageLayout

_TRAINING = {"effort", "batch_size", "learning_rate", "decay_learning_rate", "target_rate"}
# The settings that may change when a stage is redone on the same ψ.
_OWN_SETTINGS = {
    "graph": {"horizon", "te_threshold", "edges", "hand_over", "goal_tolerance"},
    "policy": _TRAINING
    | {"horizon", "precision", "policy_steps", "policy_width", "policy_discount", "objective"}
    | {"alpha", "critic_width", "q_scale", "iql_expectile", "pull_back", "briskness"},
}


def reopen(model: Model, stage: str, settings: Mapping[str, Any]) -> None:
    """Drop what redoing `stage` makes stale, and apply the changed `settings`."""
    requested = model.requested.replace(**settings)
    if stage == "tdr":
        stale, config = set(STAGES), requested
        model.encoder = model.seen = None
        if isinstance(model.layout, ImageLayout):
            model.layout = dataclasses.replace(model.layout.without_album(), eyes=None)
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
    model.requested, model.config = requested, config
    model.finished = [name for name in model.finished if name not in stale]
    model.health = [check for check in model.health if check.stage not in stale]
    if "graph" in stale:
        model.graph = model.coverage = model.goal_index = None
    if "policy" in stale:
        model.actor = None
        model.updates = 0 if stage == "tdr" else (config.tdr_steps or 0) + (config.image_steps or 0)
