"""Reading the goals that a caller gives: one, one for each env, or several at once."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gas_gym.errors import GASValueError
from gas_gym.graph.goal_index import GoalIndex
from gas_gym.preprocessing.observations import as_numbers, as_rows, by_name, lookup
from gas_gym.utils.text import listing
from gas_gym.utils.tolerance import Tolerance
from gas_gym.utils.types import Floats

if TYPE_CHECKING:
    from gas_gym.encoders.reading import Reading

Form = bool | tuple[int, ...]
"""What a goal's row holds: False for a whole state, True for an achieved goal of the data's, or the
columns of the state that it names."""


@dataclass(frozen=True, eq=False)
class Goal:
    """A goal with its own tolerance, to give wherever a goal goes.

    Attributes:
        target: A goal of any form.
        tolerance: In the goal's units: a width for each of its values, a dict of widths by column
            name that leaves the others free, or one number as a radius.
    """

    target: Any
    tolerance: Any


@dataclass(frozen=True, eq=False)
class GoalSet:
    """Several goals, to give wherever one goes. `Planner.nearest_of` and `.tour` make one."""

    rows: Floats
    partial: Form
    within: float | None = None
    """For a tour, how near a goal counts as reached, in steps. None if any one goal will do."""
    exact: bool = False
    """Whether the states met a test, so that the same place in another pose will not do."""

    @cached_property
    def digest(self) -> Floats:
        """A short row that stands for the set in an episode's memory."""
        content = self.rows.tobytes() + repr((self.partial, self.within, self.exact)).encode()
        return np.frombuffer(hashlib.sha256(content).digest(), np.uint16)[None].astype(np.float32)

    def __repr__(self) -> str:
        kind = "the nearest" if self.within is None else "a tour"
        return f"GoalSet({kind} of {len(self.rows)} goals)"

    def __deepcopy__(self, memo: dict[int, Any]) -> "GoalSet":
        return self


class Goals(NamedTuple):
    """A batch of goals: whole states, or partial goals in the form of `achieved_goal`."""

    rows: Floats
    partial: Form
    several: GoalSet | None = None
    """If set, every env has these goals, and `rows` holds their digest."""
    tolerance: Tolerance | None = None
    """The caller's own."""

    @property
    def is_tour(self) -> bool:
        return self.several is not None and self.several.within is not None


def read_goals(
    observation: Any, goal: Any, count: int, encoder: "Reading", index: GoalIndex | None
) -> Goals:
    """Return `goal`, or else the observation's own, with a new row for each of `count` states."""
    if goal is None and isinstance(observation, Mapping):
        goal = observation.get(encoder.goal_key, observation.get("desired_goal"))
    if goal is None:
        found = list(observation) if isinstance(observation, Mapping) else "none"
        raise GASValueError(
            f"There is no goal: the observation needs the key {encoder.goal_key!r} (keys found: "
            f"{found}). Pass goal=, or make the env with make_env. If another key holds the "
            "goal, name it with goal_key= when loading or collecting the data."
        )
    if isinstance(goal, GoalSet):
        size = index.goals.shape[1] if goal.partial and index else encoder.size
        size = len(goal.partial) if isinstance(goal.partial, tuple) else size
        is_foreign = isinstance(goal.partial, tuple) and max(goal.partial) >= encoder.size
        if goal.rows.shape[1] != size or (goal.partial is True and not index) or is_foreign:
            raise GASValueError("These goals are another agent's. Make them with this planner.")
        return Goals(goal.digest.repeat(count, axis=0), goal.partial, goal)
    rows, partial = goal_rows(goal, encoder, index)
    if len(rows) not in (1, count):
        raise GASValueError(
            f"There are {len(rows)} goals for {count} observations. Give one, or one each. For "
            "several goals at once, pass goal=planner.nearest_of(goals) or planner.tour(goals)."
        )
    return Goals(rows.copy() if len(rows) == count else rows.repeat(count, axis=0), partial)


def goal_rows(
    goal: Any, encoder: "Reading", index: GoalIndex | None, what: str = "goal"
) -> tuple[Floats, Form]:
    """Return one goal or a batch as rows, and whether they are partial."""
    if isinstance(goal, Mapping) and (named := _named(goal, encoder, what)):
        if index and sorted(index.columns) == sorted(named):
            return np.hstack([named[column] for column in index.columns]), True
        return np.hstack([named[column] for column in sorted(named)]), tuple(sorted(named))
    if (image := encoder.goal_rows(goal)) is not None:
        return image
    if isinstance(goal, Mapping):
        return encoder.flatten(goal, what)[0], False
    blank = next(iter(encoder.blanks.values()), None) if len(encoder.shapes) == 1 else None
    is_partial = index is not None and index.goals.shape[1] == encoder.size
    array = as_numbers(goal, what, encoder.goal_origin, None if is_partial else blank)
    if index and (fitted := as_rows(array, index.goals.shape[1:])):
        return fitted[0], True
    if len(encoder.shapes) == 1 and as_rows(array, *encoder.shapes.values()):
        return encoder.flatten(goal, what)[0], False
    raise GASValueError(
        f"The {what} has shape {array.shape}, but a whole state has {dict(encoder.shapes)}"
        + (
            f" and the data's achieved goals have {index.goals.shape[1:]}. Give one of those."
            if index
            else ". For a partial goal, give a dict of columns by name. Or say what each state "
            "achieves when loading the data: achieved_goal=[columns], or achieved_key= for dicts."
        )
    )


def _named(goal: Mapping[str, Any], encoder: "Reading", what: str) -> dict[int, Floats] | None:
    """Return a batch of values for each column that a goal names, unless it is a whole state."""
    if encoder.feature_size or all(lookup(goal, key) is not None for key in encoder.shapes):
        return None
    names = encoder.column_names()[: encoder.observed_size]
    if (
        goal.keys() >= {name for at, name in enumerate(names) if at not in encoder.ignored}
        and encoder.names
    ):
        return None
    values, known, start = dict[int, np.ndarray](), set(names), 0
    for key, shape in encoder.shapes.items():
        size, origin = math.prod(shape), encoder.origins.get(key, np.zeros(shape)).ravel()
        if (entry := lookup(goal, key)) is not None:
            values |= dict(enumerate(encoder.entry_rows(key, entry, what)[0].T, start))
            known |= {key, key.partition("/")[0]}
        for at, name in enumerate(names[start : start + size]):
            if name in goal:
                value = by_name(goal, [name], what) - origin[at]
                values[start + at] = as_numbers(value, f"{what}'s {name!r}").ravel()
        start += size
    values = {at: each for at, each in values.items() if at not in encoder.ignored}
    if goal.keys() - known or not values or len({len(e) for e in values.values()} - {1}) > 1:
        raise GASValueError(
            f"The {what} has the keys {list(goal)}, but the agent's columns are {listing(names)}. "
            "Name one or more of those, with one number or equally many for each."
        )
    return {
        at: each[:, None]
        for at, each in zip(values, np.broadcast_arrays(*values.values()), strict=True)
    }


def listed_rows(
    goals: Any, encoder: "Reading", index: GoalIndex | None, what: str
) -> tuple[Floats, Form]:
    """Return new rows for a batch of goals or a list of them, and whether they are partial."""
    if isinstance(goals, list | tuple) and any(isinstance(each, Mapping) for each in goals):
        parts = [goal_rows(each, encoder, index, what) for each in goals]
    else:
        empty = isinstance(goals, list | tuple) and not goals
        parts = [] if empty else [goal_rows(goals, encoder, index, what)]
    if not sum(len(rows) for rows, _ in parts):
        raise GASValueError(f"The list is empty. Give at least one {what}.")
    if len({partial for _, partial in parts}) > 1:
        raise GASValueError("The list mixes goals that name different columns. Give one kind.")
    return np.concatenate([rows for rows, _ in parts]), parts[0][1]
