"""Measuring how far a state is from a goal of any form, in the user's own units."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gas_gym._kernels.lookup import Lookup
from gas_gym.acting.goals import Form
from gas_gym.errors import GASValueError
from gas_gym.graph.goal_index import Coverage, GoalIndex
from gas_gym.graph.trials import Trials
from gas_gym.preprocessing.forms import Forms, wrapped
from gas_gym.utils.tolerance import Tolerance
from gas_gym.utils.types import Floats, Indices, Mask

NO_DATA_WITHIN = "no data meets the goal within its tolerance"


@dataclass(frozen=True)
class Gauge:
    names: tuple[str, ...]
    """Of the state's columns. Empty for a state of features, which has no units."""
    encoding: Forms
    units: Floats
    """Each column's usual change in a step."""
    seen: Mask
    """The columns that ψ sees."""
    index: GoalIndex | None
    sample: Floats
    """Of the data's states."""
    changes: Floats | None
    """How each of the first of those changed in its next step."""
    steps: float
    """The tolerance where none is known, in `units`."""
    known: Tolerance | None
    """That of the data's own goals, from the settings or the env."""
    trials: Trials | None

    @property
    def form(self) -> Form:
        """That of the data's own goals."""
        return self.index is not None

    def columns(self, form: Form) -> Indices | None:
        """Return where a goal's values stand in the state, if they do."""
        if isinstance(form, tuple):
            return np.array(form)
        if form and self.index:
            return self.index.columns if len(self.index.columns) and self.names else None
        return np.arange(len(self.names)) if self.names else None

    def names_of(self, form: Form) -> list[str]:
        if (columns := self.columns(form)) is not None:
            return [self.names[column] for column in columns]
        if not (form and self.index):
            raise GASValueError(
                "A tolerance needs a goal in numbers, and this one is a scan or an image. Leave it "
                "out, or load the data with a pose as its achieved goal."
            )
        return [f"goal[{at}]" for at in range(self.index.goals.shape[1])]

    def tolerance(self, form: Form, given: Any = None) -> Tolerance:
        """Return the `given` tolerance of a goal, or else the one that the agent goes by."""
        names = self.names_of(form)
        if given is not None:
            return Tolerance.read(given, names)
        if form == self.form and (own := self.known or (self.trials and self.trials.tolerance)):
            return own
        if (columns := self.columns(form)) is None:
            assert self.index is not None
            return Tolerance(tuple(self.steps / self.index.scale.clip(min=1e-30)), 2)
        tested = self.seen | bool(form)
        return Tolerance(tuple(np.where(tested, self.steps * self.units, np.inf)[columns]), 2)

    @cached_property
    def periods(self) -> Floats:
        return np.array([self.encoding.angles.get(at, 0) for at in range(len(self.units))], "f")

    def offsets(self, states: Floats, goals: Floats, columns: Indices) -> Floats:
        """Return how far some columns are from the goals: an angle the short way round."""
        offsets = wrapped(states[:, columns] - goals, self.periods[columns])
        for start in self.encoding.quaternions:  # q and -q are one orientation.
            parts = (start <= columns) & (columns < start + 4)
            own, other = offsets[:, parts], (states[:, columns] + goals)[:, parts]
            is_nearer = np.square(other).sum(axis=1) < np.square(own).sum(axis=1)
            offsets[:, parts] = np.where(is_nearer[:, None] & (parts.sum() == 4), other, own)
        return offsets

    def achieved_offsets(self, states: Floats, goals: Floats, form: Form) -> Floats:
        """For a goal that is no part of the state, go by the most alike state in the data."""
        if (columns := self.columns(form)) is not None:
            return self.offsets(states, goals, columns)
        assert self.index is not None
        return self.index.goals[self._indexed.nearest(states * self._scale)[0]] - goals

    @cached_property
    def _scale(self) -> Floats:
        return (self.seen / self.units).astype(np.float32)

    @cached_property
    def _indexed(self) -> Lookup:
        assert self.index is not None
        return Lookup.over(self.index.states * self._scale)

    def is_met(self, goal: Floats, form: Form, tolerance: Tolerance) -> bool:
        """Return whether the data meets a goal, as far as a sample can tell."""
        columns = self.columns(form)
        if columns is None:
            assert self.index is not None
            offsets = self.index.goals - goal
        else:
            offsets = self.offsets(self.index.states if self.index else self.sample, goal, columns)
        if tolerance.misses(offsets).min() <= 1:
            return True
        # The sample is sparse, so the goal may lie as far from it as its halves do from each other.
        points = offsets / np.array(tolerance.widths, np.float32)
        half, others = np.array_split(points, 2) if len(points) > 1 else (points, points)
        gaps = Lookup.over(half).nearest(others[:: 1 + len(others) // 200])[1]
        return bool(np.linalg.norm(points, axis=1).min() <= np.quantile(gaps, 0.95))

    def index_over(
        self, columns: Indices, nodes: Floats, anchors: Callable[[Floats], Indices]
    ) -> GoalIndex:
        """Return an index of goals that name only these columns, from the sample and the nodes."""
        states, scale = np.vstack([self.sample, nodes]), np.reciprocal(self.units[columns])
        speeds = np.ones(len(states), np.float32)
        if self.changes is not None:
            changes = self.offsets(self.changes, np.zeros(1, np.float32), columns)
            speeds[: len(changes)] = np.linalg.norm(changes * scale, axis=1)
        goals, count = states[:, columns], len(self.sample)
        others = goals[count // 2 : count][:: 1 + count // 1000]
        reach = Coverage.of(goals[: 1 + count // 2], scale, others, 2.0, 0.99).reach
        return GoalIndex(goals, states, speeds, anchors(states), columns, scale, reach)

    def in_range(self, values: Floats, columns: Indices) -> Floats:
        """Return some columns' values, with each angle turned into the range that the data has."""
        periods, low = self.periods[columns], self._lowest[columns]
        return np.where(periods > 0, low + (values - low) % (periods + (periods == 0)), values)

    @cached_property
    def _lowest(self) -> Floats:
        return (self.sample.min(axis=0) + self.sample.max(axis=0) - self.periods) / 2

    def chance(self, steps: float, form: Form, given: Tolerance | None) -> float:
        """Return the share of the forecast's episodes that arrived, on a route of this length."""
        if self.trials is None:
            return 1.0
        tolerance = self.trials.tolerance
        if given is not None:
            own = dict(zip(self.names_of(form), given.widths, strict=True))
            if own.keys() & set(self.trials.names):
                widths = tuple(own.get(name, np.inf) for name in self.trials.names)
                tolerance = Tolerance(widths, given.order)
        return self.trials.chance(steps, tolerance)
