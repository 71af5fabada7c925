"""What to do with a checkpoint that is already there."""

import dataclasses
import warnings
from contextlib import suppress
from pathlib import Path

from gas_gym.errors import GASValueError, GASWarning
from gas_gym.model import STAGES, Model
from gas_gym.saving.format import Progress, load_checkpoint, load_model
from gas_gym.utils.files import PathLike, check_writable


def open_checkpoint(
    checkpoint: PathLike | None, wanted: Model, *, resume: bool, any_seed: bool
) -> tuple[Model, Progress | None] | None:
    """Return what to carry on from, or None to start afresh."""
    if checkpoint is None:
        if resume:
            raise GASValueError("resume=True needs checkpoint=, the file to resume from.")
        return None
    check_writable(checkpoint)
    path = Path(checkpoint).expanduser()
    if path.exists() and resume:
        saved, unfinished = load_checkpoint(path, wanted.policy_kwargs)
        check_same_run(saved, wanted, path, any_seed=any_seed)
        return saved, unfinished
    if path.exists():
        _set_aside(path, wanted)
    return None


def check_same_run(saved: Model, wanted: Model, path: PathLike, *, any_seed: bool) -> None:
    """Raise, naming each difference, unless resuming gives what an unbroken run would."""
    before, now = dataclasses.asdict(saved.requested), dataclasses.asdict(wanted.requested)
    for values, model in ((before, saved), (now, wanted)):
        values["the data's fingerprint"] = model.fingerprint[:12]
        values["the action space"] = model.actions.space
        values["goal_key"] = model.layout.goal_key
        values["net_arch"] = model.policy_kwargs.net_arch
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


def _set_aside(path: Path, wanted: Model) -> None:
    """Keep a file that a fresh run would overwrite, unless it is a finished run's checkpoint."""
    with suppress(GASValueError):
        if path.stat().st_size == 0 or set(load_model(path, wanted.policy_kwargs).finished) == set(
            STAGES
        ):
            return
    kept = path.replace(path.with_name(f"{path.name}.old"))
    warnings.warn(
        f"Starting afresh, so the earlier {path} was moved to {kept.name}. To carry on from it "
        "instead, move it back and resume (--resume, or resume=True).",
        GASWarning,
        stacklevel=6,
    )
