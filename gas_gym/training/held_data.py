"""The data that an agent holds: fitted to its columns, and joined once more has been added."""

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gas_gym.data.columns import listing
from gas_gym.data.dataset import Dataset
from gas_gym.data.rows import COSTS, FAILURES, Rows, concatenate
from gas_gym.encoders.base import Encoder
from gas_gym.errors import GASValueError, GASWarning
from gas_gym.model import PRACTICE, Model
from gas_gym.preprocessing.actions import ActionScale
from gas_gym.resolve import entries_of
from gas_gym.training_data import TrainingData


def marks_of(dataset: Dataset) -> dict[str, Any]:
    """Return what a dataset was loaded with that changes learning, but not its fingerprint."""
    failures = dataset.failures
    return {
        "ignore=": list(dataset.ignore),
        "angles=": list(dataset.angles),
        "failure=": None if failures is None else hashlib.sha256(failures.data).hexdigest()[:12],
        "the columns' names": list(dataset.column_names or ()),
        "the actions' names": list(dataset.action_names or ()),
    }


def blanked(dataset: Dataset, encoder: Encoder) -> Dataset:
    """Return the data with 0 in its ignored columns, so that nothing can learn or save them."""
    if not encoder.blanks:
        return dataset
    entries, goals = encoder.entries(dataset.observations), dataset.achieved_goals
    for key, blank in encoder.blanks.items():
        for column in entries[key][:, blank].T if goals is not None else ():
            if np.ptp(column) and any(np.array_equal(column, each) for each in goals.T):  # type: ignore[union-attr]
                raise GASValueError(
                    "A column in ignore= is also a part of the achieved goal, which the agent must "
                    "keep. Take it out of one or the other."
                )
        entries[key] = np.where(blank, entries[key].dtype.type(0), entries[key])
    result = dataset._replace(observations=entries)
    result.fingerprint = dataset.fingerprint  # A checkpoint is of the data as it was given.
    return result


def conformed(dataset: Dataset, model: Model) -> Dataset:
    """Return later data with the agent's own columns, in its order, or raise."""
    encoder, changes = model.encoder, dict[str, Any]()
    ignore, angles = list(dataset.ignore), list(dataset.angles)
    if order := _order(dataset.column_names, encoder.names, "columns", "observation"):
        ignore, angles = (
            [order.index(at) for at in own if at in order] for own in (ignore, angles)
        )
        changes = {
            "observations": np.asarray(dataset.observations)[:, order],
            "column_names": encoder.names,
        }
    if order := _order(dataset.action_names, model.action_names, "actions", "action"):
        changes |= {"actions": dataset.actions[:, order], "action_names": model.action_names}
        changes["action_space"] = None
    dataset = dataset._replace(**changes, ignore=ignore, angles=angles) if changes else dataset
    if (shapes := entries_of(dataset).shapes) != encoder.shapes:
        raise GASValueError(
            f"The data's states have {shapes}, but the agent's have {encoder.shapes}. "
            "Give data like the one that it learned from."
        )
    ActionScale.fit(np.delete(dataset.actions, dataset.episode_ends - 1, 0), model.actions.space)
    unread = (
        [at - encoder.feature_size for at in model.tdr.encoding.ignored] if model.tdr else ignore
    )
    if read := [
        encoder.column_names()[encoder.feature_size + at] for at in ignore if at not in unread
    ]:
        raise GASValueError(
            f"The data has {listing(read)} in ignore=, but the agent has learned from that. Load "
            "it without, or learn a new agent."
        )
    result = dataset._replace(
        ignore=sorted({*ignore, *encoder.ignored}), angles=angles or model.marks.get("angles=", ())
    )
    result.fingerprint = dataset.fingerprint
    return result


def _order(
    given: Sequence[str] | None, wanted: Sequence[str] | None, what: str, option: str
) -> list[int] | None:
    if not given or not wanted or tuple(given) == tuple(wanted):
        return None
    if missing := [name for name in wanted if name not in given]:
        raise GASValueError(
            f"The agent's {what} are {listing(wanted)}, but the data's are {listing(given)}, "
            f"without {listing(missing)}. Rename them, or choose them with {option}=."
        )
    return [list(given).index(name) for name in wanted]


def joined(parts: Sequence[Dataset], model: Model, device: torch.device) -> Dataset:
    """Return the episodes of all. The agent fills in the goals and costs that one lacks."""
    first, index, graph = parts[0], model.goal_index, model.graph
    if len(parts) == 1:
        return first
    # An agent with no index has no use for partial goals, so later data need not bring any.
    has_goals = all(part.achieved_goals is not None for part in ([first] if index else parts))
    has_costs = any(part.costs is not None for part in parts)
    usual = np.mean(
        np.concatenate([[0.0]] * (not has_costs) + [p.costs for p in parts if p.costs is not None])
    )

    def rows(part: Dataset) -> Rows:
        data, own = TrainingData(model, part, device), part._rows()
        goals = part.achieved_goals if has_goals else None
        if part is not first and has_goals and index and len(index.columns):
            origin = model.encoder.goal_origin
            goals = data.states[:, index.columns] + (0 if origin is None else origin)
        marks = {FAILURES: np.zeros(part.n_rows, bool)} | dict(own.marks)
        if has_costs and part.costs is None:
            marks[COSTS] = np.full(part.n_rows, usual)
            if graph is not None and graph.rates is not None:
                nodes = graph.lookup.nearest(data.embeddings)[0]
                marks[COSTS] = graph.rates_of(np.column_stack([nodes, nodes]))
        actions = part.actions.reshape(-1, *first.actions.shape[1:]).astype(first.actions.dtype)
        return Rows(own.observations, actions, own.episode_ends, goals, marks=marks)

    whole = concatenate(map(rows, parts))
    names = "observations", "actions", "episode_ends", "achieved_goals"
    marks = {"costs": whole.marks.get(COSTS), "failures": whole.marks[FAILURES]}
    return first._replace(**{name: getattr(whole, name) for name in names}, **marks)


class HeldData:
    """The dataset that an agent was given, and those that it has gained since, by fingerprint."""

    def __init__(self, dataset: Dataset | None, model: Model) -> None:
        self.first, self.added = dataset, dict[str, Dataset]()
        self.covers = set[str]()
        if dataset is not None:
            # Data that is none of a saved agent's parts is the user's word on all of them.
            known = dataset.fingerprint in (parts := model.parts or [model.fingerprint])
            self.covers = {dataset.fingerprint, *(p for p in parts if not (known or PRACTICE in p))}

    def add(self, name: str, dataset: Dataset) -> None:
        if self.first is not None and name not in self.covers:
            self.added = self.added | {name: dataset}
            self.covers = self.covers | {name}

    def whole(self, model: Model, device: torch.device) -> Dataset | None:
        if self.first is not None and self.added:
            self.first = joined([self.first, *self.added.values()], model, device)
            self.added = {}
        return self.first

    def check_complete(self, model: Model) -> None:
        """Raise if learning from this data would forget some that the user still has."""
        if self.first is None:
            raise GASValueError("Learning needs data. Use GASAgent.load(path, dataset=...).")
        missing = set(model.parts) - self.covers
        if any(PRACTICE not in part for part in missing):
            raise GASValueError(
                "The agent was extended, and holds only a part of its data, so this would forget "
                "the rest. Give all of it: GASAgent.load(path, dataset=[first, added])."
            )
        if missing:
            warnings.warn(
                "A saved agent does not hold the episodes of its practice, so the stage is redone "
                "without what they taught. Practise again afterwards.",
                GASWarning,
                stacklevel=4,
            )


def with_part(model: Model, name: str) -> Model:
    return replace(model, parts=list(dict.fromkeys([*(model.parts or [model.fingerprint]), name])))
