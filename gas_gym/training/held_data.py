"""The data that an agent holds: fitted to its columns, and joined once more has been added."""

import hashlib
import warnings
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from gas_gym.data.columns import listing, order_of
from gas_gym.data.dataset import Dataset
from gas_gym.data.rows import COSTS, FAILURES, Rows, concatenate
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


def blanked(dataset: Dataset) -> Dataset:
    """Return the data with 0 in its ignored columns, so that nothing can learn or save them."""
    if not dataset.ignore:
        return dataset
    encoder = entries_of(dataset)
    entries = encoder.entries(dataset.observations)
    goals = [] if dataset.achieved_goals is None else list(dataset.achieved_goals.T)
    for key, blank in encoder.blanks.items():
        for column in entries[key][:, blank].T:
            if np.ptp(column) and any(np.array_equal(column, goal) for goal in goals):
                raise GASValueError(
                    "A column in ignore= is also a part of the achieved goal, which the agent must "
                    "keep. Take it out of one or the other."
                )
        entries[key] = np.where(blank, entries[key].dtype.type(0), entries[key])
    return dataset._replace(observations=entries)


def conformed(dataset: Dataset, model: Model) -> Dataset:
    """Return later data with the agent's own columns, in its order, or raise."""
    encoder = model.encoder
    if order := order_of(dataset.column_names, encoder.names, "columns", "observation"):
        dataset = dataset._replace(
            observations=np.asarray(dataset.observations)[:, order],
            column_names=encoder.names,
            ignore=[at for at, old in enumerate(order) if old in dataset.ignore],
            angles=[at for at, old in enumerate(order) if old in dataset.angles],
        )
    if order := order_of(dataset.action_names, model.action_names, "actions", "action"):
        actions, names = dataset.actions[:, order], model.action_names
        dataset = dataset._replace(actions=actions, action_names=names, action_space=None)
    if (shapes := entries_of(dataset).shapes) != encoder.shapes:
        raise GASValueError(
            f"The data's states have {shapes}, but the agent's have {encoder.shapes}. "
            "Give data like the one that it learned from."
        )
    ActionScale.fit(dataset._rows().taken(), model.actions.space)
    dropped = [at - encoder.feature_size for at in model.tdr.encoding.ignored] if model.tdr else []
    dropped += encoder.ignored
    if model.tdr and (read := [at for at in dataset.ignore if at not in dropped]):
        columns = entries_of(dataset).column_names()
        raise GASValueError(
            f"The data has {listing(columns[at] for at in read)} in ignore=, but "
            "the agent has learned from that. Load it without, or learn a new agent."
        )
    angles = dataset.angles or model.marks.get("angles=", ())
    return dataset._replace(ignore=[*dataset.ignore, *encoder.ignored], angles=angles)


def joined(parts: Sequence[Dataset], model: Model, device: torch.device) -> Dataset:
    """Return the episodes of all. The agent fills in the goals and costs that one lacks."""
    first, index, graph = parts[0], model.goal_index, model.graph
    if len(parts) == 1:
        return first
    # An agent with no index has no use for partial goals, so later data need not bring any.
    has_goals = all(part.achieved_goals is not None for part in ([first] if index else parts))
    costs = [part.costs for part in parts if part.costs is not None]

    def rows(part: Dataset) -> Rows:
        data, own = TrainingData(model, part, device), part._rows()
        goals = part.achieved_goals if has_goals else None
        if part is not first and has_goals and index and len(index.columns):
            origin = model.encoder.goal_origin
            goals = data.states[:, index.columns] + (0 if origin is None else origin)
        marks = {FAILURES: np.zeros(part.n_rows, bool)} | dict(own.marks)
        if costs and part.costs is None:
            marks[COSTS] = np.full(part.n_rows, np.concatenate(costs).mean())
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
    """The dataset that an agent was given, and those that it has gained since."""

    def __init__(self, dataset: Dataset | None, model: Model) -> None:
        self.datasets, self.covers = [dataset] if dataset else [], set[str]()
        if dataset is not None:
            # Data that is none of a saved agent's parts is the user's word on all of them.
            known = dataset.fingerprint in (parts := model.parts or [model.fingerprint])
            self.covers = {dataset.fingerprint, *(p for p in parts if not (known or PRACTICE in p))}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy(self)  # Its list and its set are replaced, and never changed.

    def add(self, name: str, dataset: Dataset) -> None:
        if self.datasets and name not in self.covers:
            self.datasets, self.covers = [*self.datasets, dataset], self.covers | {name}

    def whole(self, model: Model, device: torch.device) -> Dataset | None:
        if not self.datasets:
            return None
        self.datasets = [joined(self.datasets, model, device)]
        return self.datasets[0]

    def check_complete(self, model: Model) -> None:
        """Raise if learning from this data would forget some that the user still has."""
        if not self.datasets:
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


def with_parts(model: Model, *names: str) -> Model:
    return replace(
        model, parts=list(dict.fromkeys([*(model.parts or [model.fingerprint]), *names]))
    )
