"""Acting with a history: each column's last change, and the latest actions."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gas_gym.acting.memory import Rows, starts_none
from gas_gym.acting.step import Seen
from gas_gym.encoders.reading import Reading, check_memory, free_key
from gas_gym.errors import GASValueError
from gas_gym.preprocessing.forms import wrapped
from gas_gym.preprocessing.observations import as_numbers, as_rows
from gas_gym.utils.types import Floats

if TYPE_CHECKING:
    from gas_gym.preprocessing.encoding import Encoding
    from gas_gym.saving.reader import Reader
    from gas_gym.training_data import TrainingData

# Of the longest step in the data: a change beyond this is a reset that nobody announced.
_JUMP = 3


class History(NamedTuple):
    """How a history is made. It is each column's last change, then the actions, newest first."""

    periods: Floats
    """At which each column wraps, or 0."""
    limits: Floats
    """The most that each column changes in a step."""
    rest: Floats
    """The history at an episode's start: no change, and the data's median action."""
    scale: Floats

    @classmethod
    def fit(cls, data: "TrainingData", encoding: "Encoding", steps: int) -> "History":
        states, actions = data.states, data.dataset._rows().taken()
        size, actions = states.shape[1], actions.reshape(len(actions), -1).astype(np.float32)
        periods = np.array([encoding.angles.get(at, 0) for at in range(size)], np.float32)
        changes = wrapped(np.diff(states, axis=0), periods)
        changes = np.abs(np.delete(changes, data.episode_ends[:-1] - 1, axis=0))
        limits = _JUMP * changes.max(axis=0)
        limits[limits == 0] = limits[list(encoding.ignored)] = np.finfo(np.float32).max
        median = np.quantile(actions, 0.5, axis=0, method="lower")
        spreads = np.append(changes.mean(axis=0), np.tile(actions.std(axis=0), steps))
        rest = np.append(np.zeros(size, np.float32), np.tile(median, steps))
        return cls(periods, limits, rest, np.reciprocal(np.where(spreads > 0, spreads, 1)))

    @classmethod
    def read(cls, reader: "Reader", columns: int, actions: int) -> "History":
        sizes = [columns] * 2 + [columns + actions] * 2
        parts = zip(cls._fields, sizes, strict=True)
        return cls(*(reader.take(f"history.{name}", (size,)) for name, size in parts))

    def following(self, history: Floats, before: Floats, actions: Any, now: Floats) -> Floats:
        """Return the history after `actions` have led from the columns `before` to those `now`."""
        changes, actions = wrapped(now - before, self.periods), np.reshape(actions, (len(now), -1))
        earlier = history[:, len(self.periods) : -actions.shape[1]]
        history = np.concatenate([changes, actions, earlier], axis=1, dtype=np.float32)
        goes_on = (np.abs(changes) <= self.limits).all(axis=1, keepdims=True)
        return np.where(goes_on, history, self.rest)


@dataclass(frozen=True, kw_only=True)
class HistoryReading(Reading):
    history: History
    action_names: tuple[str, ...]
    has_own_goals: bool
    """Whether a goal is an observation, since the data gave no achieved goals."""

    @cached_property
    def present(self) -> Any:
        """The reading of the observation alone."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        """How many of a state's first columns come from the present observation."""
        return len(self.history.periods)

    @property
    def size(self) -> int:
        return self.width + len(self.history.rest)

    @property
    def observed_size(self) -> int:
        return self.present.observed_size

    @cached_property
    def key(self) -> str:
        """The history's name in a steered observation."""
        return free_key("history", self.shapes)

    @cached_property
    def steered_keys(self) -> tuple[str, ...]:
        return *self.present.steered_keys, self.key

    def _states(self, columns: Floats, history: Floats) -> Floats:
        return np.concatenate([columns, (history - self.history.rest) * self.history.scale], axis=1)

    def column_names(self) -> list[str]:
        names, steps = self.present.column_names(), self.size - 2 * self.width
        actions = [
            f"{name} {age} step(s) ago"
            for age in range(1, 1 + steps // len(self.action_names))
            for name in self.action_names
        ]
        return [*names, *(f"change in {name}" for name in names), *actions]

    def unflatten(self, states: Floats) -> Any:
        return self.present.unflatten(states[..., : self.width])

    def entries(self, observation: Any, what: str = "observation") -> dict[str, Any]:
        entries = self.present.entries(observation, what)
        if isinstance(observation, Mapping) and self.key in observation:
            entries[self.key] = observation[self.key]
        return entries

    def flatten(self, observation: Any, what: str = "observation") -> tuple[Floats, bool]:
        (columns, batched), rest = self.present.flatten(observation, what), self.history.rest
        if not (isinstance(observation, Mapping) and self.key in observation):
            return self._states(columns, np.tile(rest, (len(columns), 1))), batched
        found = as_rows(as_numbers(observation[self.key], self.key), rest.shape)
        if found is None or len(found[0]) != len(columns):
            raise GASValueError(
                f"Each {what} needs a {self.key!r} of shape {rest.shape}. Wrap the env with this "
                "agent's own planner."
            )
        return self._states(columns, found[0]), batched

    def for_actor(self, observation: Any, states: Floats) -> Floats:
        if isinstance(observation, Mapping) and self.key not in observation:
            raise GASValueError(
                f"This policy needs the {self.key!r} that GASPlannerWrapper adds to observations."
            )
        return states

    def goal_rows(self, goal: Any) -> tuple[Floats, bool] | None:
        """An observation as a goal is met with any history."""
        if self.has_own_goals:
            return self.present.flatten(goal, "goal")[0], True
        if (found := self.present.goal_rows(goal)) is None or found[1]:
            return found
        return np.pad(found[0], [(0, 0), (0, len(self.history.rest))]), False

    @property
    def history_size(self) -> int:
        return self.present.history_size + 3

    def observe(self, observation: Any, history: Rows, starts: Any) -> Seen:
        """The memory ends with the last history, the columns that it was for, and the action."""
        otherwise = " GASConfig(history=0) learns an agent that does without."
        check_memory(history, starts, "needs its latest observations and actions", otherwise)
        others, history = history[: self.history_size - 3], history[self.history_size - 3 :]
        observation, columns, batched, others = self.present.observe(observation, others, starts)
        now = np.tile(self.history.rest, (len(columns), 1))
        shapes = [now.shape, columns.shape, (len(columns), len(self.action_names))]
        if [np.shape(each) for each in history] == shapes:
            same = starts_none(starts, len(columns))
            last, before, actions = map(np.asarray, history)
            now[same] = self.history.following(last, before, actions, columns)[same]
        whole = {**self.present.entries(observation), self.key: now if batched else now[0]}
        whole = {**observation, **whole} if isinstance(observation, Mapping) else whole
        return Seen(whole, self._states(columns, now), batched, (*others, now, columns.copy()))

    def acted(self, history: Rows, actions: Any) -> Rows:
        taken = np.array(actions, np.float32).reshape(len(history[0]), -1)
        count = self.present.history_size
        return *self.present.acted(history[:count], actions), *history[count:][:2], taken
