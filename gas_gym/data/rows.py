"""Rows: what every reader produces, before it is checked as a Dataset."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gas_gym.data import arrays, columns, mapped, precision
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
    # True when each episode's last row came from next_observations, and is no row of the source.
    ends_added: bool = False
    # Each row's number in the source, where rows were sorted or left out.
    origins: np.ndarray | None = None
    # Each has a value for each action.
    marks: dict[str, np.ndarray] = field(default_factory=dict)

    def source_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the numbers by which the user knows these rows."""
        if self.ends_added:
            rows = rows - np.searchsorted(self.episode_ends, rows, side="right")
        return rows if self.origins is None else self.origins.take(rows, mode="clip")


class ObservationPile:
    """Joins observations as they arrive, so that their images are never all in memory."""

    def __init__(self) -> None:
        self._first: Observations = {}
        self._count = 0
        self._vectors: dict[str, list[np.ndarray]] = {}
        self._images: dict[str, mapped.Spool] = {}

    def add(self, observations: Observations) -> None:
        if self._count == 0:
            self._first = arrays.combine([observations], lambda one: one[0][:0].copy())
        arrays.check_fit(self._first, observations, self._count)
        self._count += 1
        for name, array in arrays.entries(observations).items():
            if arrays.is_image(array):
                self._images.setdefault(name, mapped.Spool()).add(array)
            else:
                self._vectors.setdefault(name, []).append(array)

    def joined(self) -> Observations:
        whole = [
            self._images[name].array()
            if name in self._images
            else np.concatenate(self._vectors[name])
            for name in arrays.entries(self._first)
        ]
        return _like(self._first, whole)

    def close(self) -> None:
        for spool in self._images.values():
            spool.close()


def settle_precision(parts: Sequence[Rows]) -> list[Rows]:
    """Round to float32 each entry that no part needs as float64."""
    states = [arrays.entries(part.observations) for part in parts]
    for name in {name for state in states for name in state}:
        holders = [state for state in states if name in state]
        settled = precision.settle([state[name] for state in holders])
        for state, array in zip(holders, settled, strict=True):
            state[name] = array
    return [
        replace(part, observations=_like(part.observations, list(state.values())))
        for part, state in zip(parts, states, strict=True)
    ]


def _like(model: Observations, entries: list[np.ndarray]) -> Observations:
    return dict(zip(model, entries, strict=True)) if isinstance(model, dict) else entries[0]


def concatenate(source: Iterable[Rows]) -> Rows:
    """Join one part or more. A generator's parts are read one at a time."""
    source = iter(source)
    leading = list(itertools.islice(source, 2))
    if len(leading) == 1:
        return leading[0]
    parts = []
    with closing(ObservationPile()) as pile:
        for part in itertools.chain(leading, source):
            pile.add(part.observations)
            parts.append(replace(part, observations={}))
        return _join(parts, pile.joined())


@contextmanager
def naming(label: str) -> Iterator[None]:
    """Say which file, source or episode an error is about."""
    try:
        yield
    except GASValueError as error:
        raise GASValueError(f"{label}: {error}") from error.__cause__


def read_each(episodes: Iterable[Any], read: Callable[[Any], Rows]) -> Rows:
    """Read episodes one at a time, and join them."""

    def parts() -> Iterator[Rows]:
        index = None
        for index, episode in enumerate(episodes):
            with naming(f"Episode {index}"):
                rows = read(episode)
            yield rows
        if index is None:
            raise GASValueError("The data is empty: it has no episodes.")

    return concatenate(parts())


def _join(parts: Sequence[Rows], observations: Observations) -> Rows:
    goals = [part.achieved_goals for part in parts if part.achieved_goals is not None]
    if 0 < len(goals) < len(parts):
        raise GASValueError(
            "Some parts of the data have achieved goals and some have none. "
            "Pass achieved_goal= or achieved_key= to give them to all."
        )
    goal_keys = {part.goal_key for part in parts} - {"desired_goal"}
    if len(goal_keys) > 1:
        raise GASValueError(f"The goal keys {sorted(goal_keys)} differ. Choose with goal_key=.")
    action_spaces = [part.action_space for part in parts if part.action_space is not None]
    for space in action_spaces:
        if space is not action_spaces[0] and space != action_spaces[0]:
            raise GASValueError(
                f"The action spaces {action_spaces[0]} and {space} differ. "
                "Choose with action_space=."
            )
    if len({COSTS in part.marks for part in parts}) > 1:
        raise GASValueError(
            "Some parts of the data have costs and some have none. Pass cost= to give them to all."
        )
    marks = {
        mark: np.concatenate([p.marks.get(mark, np.zeros(len(p.actions))) for p in parts])
        for mark in {mark for part in parts for mark in part.marks}
    }
    starts = np.cumsum([0] + [len(part.actions) for part in parts[:-1]])
    return Rows(
        observations=observations,
        actions=_concatenate_actions(parts),
        episode_ends=np.concatenate(
            [part.episode_ends + start for part, start in zip(parts, starts, strict=True)]
        ),
        achieved_goals=arrays.combine(goals, np.concatenate) if goals else None,
        goal_key=goal_keys.pop() if goal_keys else "desired_goal",
        action_space=action_spaces[0] if action_spaces else None,
        n_skipped=sum(part.n_skipped for part in parts),
        labels=columns.join([part.labels for part in parts]),
        marks=marks,
    )


def _concatenate_actions(parts: Sequence[Rows]) -> np.ndarray:
    # A one-row episode took no action, so it cannot say what shape or dtype actions have.
    actions = [arrays.as_columns(part.actions) for part in parts]
    model = max(actions, key=len)
    actions = [part if len(part) > 1 else np.zeros_like(model[:1]) for part in actions]
    return arrays.combine(actions, np.concatenate)
