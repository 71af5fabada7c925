"""Deciding whether a checkpoint belongs to the run that wants to resume from it."""

import dataclasses

from gas_gym.errors import GASValueError
from gas_gym.files import PathLike
from gas_gym.model import Model


def check_same_run(saved: Model, wanted: Model, path: PathLike, *, any_seed: bool) -> None:
    """Raise, naming each difference, unless resuming gives what an unbroken run would."""
    before, now = dataclasses.asdict(saved.requested), dataclasses.asdict(wanted.requested)
    for values, model in ((before, saved), (now, wanted)):
        values["the data's fingerprint"] = model.fingerprint[:12]
        values["the action space"] = model.actions.space
        values["goal_key"] = model.layout.goal_key
        values["seed"] = None if any_seed else model.seed
    differences = [
        f"{name} was {before[name]} and is now {now[name]}"
        for name in before
        if before[name] != now[name]
    ]
    if differences:
        raise GASValueError(
            f"Cannot resume from {path}: {'; '.join(differences)}. "
            "Use the same data and settings, or start afresh without resuming."
        )
