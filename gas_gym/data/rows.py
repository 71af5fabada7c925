"""Rows: what every reader produces, before it is checked as a Dataset."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from gas_gym.data import arrays, columns, mapped
from gas_gym.data.arrays import ActionSpace, Observations
from gas_gym.data.columns import Labels
from gas_gym.errors import GASValueError

# The marks of a step, under the keys that a saved dataset gives them.
COSTS, FAILURES, TERMINATIONS = "gas_gym_costs", "gas_gym_failures", "gas_gym_terminations"


@dataclass(frozen=True)
class Rows:
    """Episodes laid end to end, with an action for every row and the goal already removed."""

    observations: Observations
    actions: np.ndarray
    episode_ends: np.ndarray
    achieved_goals: np.ndarray | None = None
    goal_key: str = "desired_goal"
    action_space: ActionSpace | None = None
    n_skipped: int = 0
    labels: Labels = field(default_factory=Labels)
    # True for what was a Dataset before, about which nothing needs to be inferred again.
    is_saved: bool = False
    # Each row's number in the source, where rows were sorted, added or left out.
    origins: np.ndarray | None = None
    # Each has a value for each action.
    marks: dict[str, np.ndarray] = field(default_factory=dict)

    def is_step(self) -> np.ndarray:
        """Return whether each row has a successor."""
        return np.bincount(self.episode_ends - 1) == 0

    def taken(self) -> np.ndarray:
        """Return the actions that were taken: an episode's last row has none."""
        return self.actions[self.is_step()]

    def vectors(self, rows: np.ndarray, most_columns: int | None = None) -> np.ndarray:
        """Return the state's numbers in some rows, side by side and without the images."""
        parts = (each[rows, :most_columns] for each in arrays.vector_tables(self.observations))
        return np.hstack([np.empty((len(rows), 0)), *parts])

    def source_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the numbers by which the user knows these rows."""
        return rows if self.origins is None else self.origins.take(rows, mode="clip")


def warn_of_dropped(rows: np.ndarray, reason: str) -> None:
    if len(rows := np.unique(rows)):
        listed = columns.first_few(rows, 6)
        arrays.warn(f"{len(rows):,} row(s) are left out, since {reason}: row {listed}.")


class ObservationPile:
    """Joins observations as they arrive, so that their images are never all in memory."""

    def __init__(self) -> None:
        self._first: Observations = {}
        self._count = 0
        self._spools: dict[str, mapped.Spool] = defaultdict(mapped.Spool)

    def add(self, observations: Observations) -> None:
        if self._count == 0:
            self._first = arrays.map_entries(observations, lambda _, array: array[:0].copy())
        arrays.check_fit(self._first, observations, self._count)
        self._count += 1
        for name, array in arrays.entries(observations).items():
            self._spools[name].add(array)

    def joined(self) -> Observations:
        return arrays.map_entries(self._first, lambda name, _: self._spools[name].array())


def concatenate(source: Iterable[Rows]) -> Rows:
    """Join one part or more. A generator's parts are read one at a time."""
    source = iter(source)
    leading = list(itertools.islice(source, 2))
    if len(leading) == 1:
        return leading[0]
    parts, pile = [], ObservationPile()
    for part in itertools.chain(leading, source):
        pile.add(part.observations)
        parts.append(replace(part, observations={}))
    if not parts:
        raise GASValueError("The data is empty: it has no episodes.")
    return _join(parts, pile.joined())


@contextmanager
def naming(label: str) -> Iterator[None]:
    """Say which file, source or episode an error is about."""
    try:
        yield
    except GASValueError as error:
        raise GASValueError(f"{label}: {error}") from error.__cause__


def _join(parts: Sequence[Rows], observations: Observations) -> Rows:
    goals = [part.achieved_goals for part in parts if part.achieved_goals is not None]
    n_costs = sum(COSTS in part.marks for part in parts)
    for option, count in {"achieved_goal": len(goals), "cost": n_costs}.items():
        if 0 < count < len(parts):
            raise GASValueError(
                f"Some parts of the data have {option.replace('_', ' ')}s and some have none. "
                f"Pass {option}= to give them to all."
            )
    goal_keys = {part.goal_key for part in parts} - {"desired_goal"}
    if len(goal_keys) > 1:
        raise GASValueError(f"The goal keys {sorted(goal_keys)} differ. Choose with goal_key=.")
    space = next((part.action_space for part in parts if part.action_space is not None), None)
    for other in (part.action_space or space for part in parts):
        if other is not space and other != space:
            raise GASValueError(f"{space} and {other} differ. Choose one with action_space=.")
    marks = {
        mark: np.concatenate([p.marks.get(mark, np.zeros(len(p.actions))) for p in parts])
        for mark in {mark for part in parts for mark in part.marks}
    }
    # A one-row episode took no action, so it cannot say what shape or dtype actions have.
    actions = [arrays.as_columns(part.actions) for part in parts]
    blank = np.zeros_like(max(actions, key=len)[:1])
    return Rows(
        observations=observations,
        actions=arrays.combine([each if len(each) > 1 else blank for each in actions], np.vstack),
        episode_ends=np.concatenate([np.diff(p.episode_ends, prepend=0) for p in parts]).cumsum(),
        achieved_goals=arrays.combine(goals, np.concatenate) if goals else None,
        goal_key=goal_keys.pop() if goal_keys else "desired_goal",
        action_space=space,
        n_skipped=sum(part.n_skipped for part in parts),
        labels=columns.join([part.labels for part in parts]),
        is_saved=any(part.is_saved for part in parts),
        marks=marks,
    )
