"""What to do with a checkpoint that is already there."""

import dataclasses
import itertools
import warnings
from pathlib import Path

from gas_gym.errors import GASValueError, GASWarning
from gas_gym.model import Model
from gas_gym.saving.format import Progress, load_checkpoint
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
        _check_same_run(saved, wanted, path, any_seed=any_seed)
        return saved, unfinished
    if path.exists() and path.stat().st_size:
        _set_aside(path)
    return None


def _check_same_run(saved: Model, wanted: Model, path: PathLike, *, any_seed: bool) -> None:
    """Raise, naming each difference, unless resuming gives what an unbroken run would."""
    before, now = dataclasses.asdict(saved.requested), dataclasses.asdict(wanted.requested)
    for values, model in ((before, saved), (now, wanted)):
        values["the data's fingerprint"] = model.fingerprint[:12]
        values["the action space"] = model.actions.space
        values["goal_key"] = model.encoder.goal_key
        values["net_arch"] = model.policy_kwargs.net_arch
        values |= {name: model.marks.get(name) for name in saved.marks}
        values["seed"] = None if any_seed else model.seed
    if not saved.marks and saved.columns:  # Formats 3 and 4 say it in the columns' evidence.
        given = [at for at, each in enumerate(saved.columns) if each.evidence == "given in ignore="]
        before["ignore="], now["ignore="] = given, wanted.marks.get("ignore=", given)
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


def _set_aside(path: Path) -> None:
    """Keep a file that a fresh run would overwrite, under a name that is free."""
    names = (path.with_name(f"{path.name}.old{number or ''}") for number in itertools.count())
    kept = path.replace(next(name for name in names if not name.exists()))
    warnings.warn(
        f"Starting afresh, so the earlier {path} was moved to {kept.name}. To carry on from it "
        "instead, move it back and resume (--resume, or resume=True).",
        GASWarning,
        stacklevel=6,
    )
