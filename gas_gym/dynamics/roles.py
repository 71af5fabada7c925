"""Deciding what each column of the state is, from how the data moves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gas_gym.data.sampling import evenly
from gas_gym.dynamics.influence import influences, spread
from gas_gym.dynamics.model import Dynamics, DynamicsTrainer
from gas_gym.model import Column
from gas_gym.preprocessing.encoding import (
    Encoding,
    find_categories,
    find_period,
    find_quaternions,
    marked_period,
    step_table,
)
from gas_gym.torch_utils import hidden_dtype
from gas_gym.training_data import TrainingData
from gas_gym.utils.types import Floats, Mask

# A model with fewer updates may have missed an influence, so its silence is no evidence.
FEWEST_UPDATES = 500
# Of a column's motion. A model that must carry the actions into a history leaks a few percent.
_STRONG = 0.1
_IGNORED = "ignored", "counter", "independent"

Findings = dict[int, tuple[str, str]]
"""A role and its evidence, for some of the columns."""


class Survey(NamedTuple):
    encoding: Encoding
    plain: Encoding
    """It only drops the columns that are ignored."""
    findings: Findings
    is_modelled: bool = False
    """Whether the findings rest on a model of the data that was trained for long enough."""

    def unencoded(self, marked: list[int]) -> "Survey":
        """Leave every column as it is, but for the angles that the user has `marked`."""
        findings = {
            column: (role if role in _IGNORED or column in marked else "", why)
            for column, (role, why) in self.findings.items()
        }
        angles = [each for each in self.encoding.angles.items() if each[0] in marked]
        encoding = Encoding(self.plain.size, angles=angles, ignored=self.plain.ignored)
        return Survey(encoding, self.plain, findings)


def survey(data: TrainingData, *, guess: bool, doubted: Sequence[int] = ()) -> Survey:
    """Take the user's word on the columns. With `guess`, take the data's on the others.

    The `doubted` columns have been found irrelevant before, which only strong evidence overturns.
    """
    forms, findings = _forms(data, guess=guess)
    quaternions = find_quaternions(data.sample().cpu().numpy()) if guess else ()
    for column in {start + part for start in quaternions for part in range(4)} - {*forms.ignored}:
        findings[column] = "quaternion", "one of four whose length is 1"
    if is_modelled := guess and (data.model.config.dynamics_steps or 0) >= FEWEST_UPDATES:
        dtype = hidden_dtype(data.model.config.precision)
        shares = influences(dynamics_of(data), data.dynamics_trajectories, dtype)
        for start in quaternions:
            shares[start : start + 4, start : start + 4] = 1
        is_doubted = np.isin(np.arange(len(shares)), doubted)
        shares[(is_doubted[:, None] != is_doubted[:-1]) & (shares < _STRONG)] = 0
        for column, (role, why) in _judge(shares, data, data.in_goals & ~is_doubted[:-1]).items():
            if column in findings and not role:
                findings[column] = findings[column][0], f"{findings[column][1]}; {why}"
            elif column not in forms.ignored:
                findings[column] = role, why

    def having(*roles: str) -> list[int]:
        return sorted(column for column, (role, _) in findings.items() if role in roles)

    encoding = Encoding(
        forms.size,
        [at for at in quaternions if {*range(at, at + 4)} <= {*having("quaternion")}],
        [(column, forms.angles[column]) for column in having("angle")],
        [(column, forms.categories[column]) for column in having("category")],
        having(*_IGNORED),
    )
    return Survey(encoding, Encoding(forms.size, ignored=encoding.ignored), findings, is_modelled)


def dynamics_of(data: TrainingData) -> Dynamics:
    """Return the model of how the data moves. It is trained when first asked for."""
    if "dynamics" not in data.kept:
        model, trajectories = data.model, data.dynamics_trajectories
        encoding = _forms(data, guess=True)[0].to(data.device)
        statistics = data.statistics(encoding)
        dynamics = Dynamics(trajectories, encoding, statistics, model.actions, model.seed)
        trainer = DynamicsTrainer(dynamics, trajectories, model.config, model.seed)
        trainer.run_to_end("Learning the dynamics", show=data.progress_bar)
        data.kept["dynamics"] = dynamics.requires_grad_(False)
    return data.kept["dynamics"]


def _forms(data: TrainingData, *, guess: bool) -> tuple[Encoding, Findings]:
    """Find the columns that are no plain numbers."""
    first, size = data.model.encoder.own_columns.start, data.model.encoder.size
    given = data.dataset.ignore, data.dataset.angles
    ignored, marked = map(data.model.encoder.state_columns, given)
    table = step_table(data.states[:, first:], data.trajectories)
    findings: Findings = dict.fromkeys(ignored, ("ignored", "given in ignore="))
    angles, categories = [], []
    for column in sorted({*(range(first, size) if guess else marked)} - {*ignored}):
        steps = np.ascontiguousarray(table[column - first])
        if column not in marked and (values := find_categories(*steps)):
            categories.append((column, values))
            findings[column] = (
                "category",
                f"{len(values)} whole numbers that seldom lead to the next",
            )
        elif period := find_period(*steps):
            angles.append((column, period))
            findings[column] = "angle", f"wraps round every {period:g}"
        elif column in marked:
            period = marked_period(table, column - first)
            angles.append((column, period))
            unit = {2 * math.pi: "radians", 360: "degrees"}.get(period, "a unit of its own")
            findings[column] = "angle", f"given in angles=, and read in {unit}"
    return Encoding(size, (), angles, categories, ignored), findings


def _judge(shares: Floats, data: TrainingData, in_goals: Mask) -> Findings:
    """Keep what the actions move, what a goal names, and whatever bears on those."""
    names = data.model.encoder.column_names()
    rows = evenly(data.trajectories.rows, 5000).cpu().numpy()
    drift = np.sign(data.states[rows + 1] - data.states[rows]).mean(axis=0)
    direct, shares = shares[-1], np.where(np.eye(len(names)), 0, shares[:-1])
    moved = spread(direct > 0, shares > 0)
    # What only ever goes one way cannot be come back to, so it is no part of a place.
    one_way = np.abs(drift) > 0.95
    if not (moved & ~one_way).any():
        return {}
    kept = spread((moved & ~one_way) | in_goals, shares.T > 0)
    findings = {}
    for column in range(len(names)):
        cause, effect = (shares[:, column] * moved).argmax(), (shares[column] * kept).argmax()
        if not kept[column] and one_way[column]:
            way = "rises" if drift[column] > 0 else "falls"
            findings[column] = "counter", f"only {way}, and bears on nothing that the actions move"
        elif not kept[column]:
            findings[column] = (
                "independent",
                "the actions never move it, and it bears on nothing that they do",
            )
        elif direct[column]:
            findings[column] = "", f"the actions explain {direct[column]:.0%} of its motion"
        elif moved[column]:
            findings[column] = "", f"the actions move it later, through {names[cause]}"
        else:
            findings[column] = (
                "",
                "goals name it" if in_goals[column] else f"it bears on {names[effect]}",
            )
    return findings


def describe_columns(data: TrainingData, findings: Findings) -> list[Column]:
    """Complete the findings with what ψ was then given."""
    encoder, unseen = data.model.encoder, data.tdr.ignored_columns
    constant = (data.statistics().spread == 0).tolist()
    seen, hidden = data.model.routes.roles
    columns = []
    for column, name in list(enumerate(encoder.column_names()))[encoder.own_columns]:
        role, why = findings.get(column, ("", "not measured"))
        if constant[column] and role != "ignored":
            role, why = "constant", "it has one value"
        columns.append(Column(name, role or (hidden if column in unseen else seen), why))
    return columns
