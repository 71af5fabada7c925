"""The part of an encoder that acts: from observations to states, and back. An export ships it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gas_gym.acting.memory import Rows
from gas_gym.acting.step import Seen
from gas_gym.errors import GASValueError
from gas_gym.preprocessing.observations import as_numbers, as_rows, by_name, join_batches, lookup
from gas_gym.utils.types import Floats, Mask, Shape


def free_key(key: str, keys: Iterable[str]) -> str:
    """Return `key`, with as many underscores after it as keep it out of a state's `keys`."""
    taken = {each.partition("/")[0] for each in keys}
    while key in taken:
        key += "_"
    return key


def check_memory(history: Rows, starts: Any, need: str, otherwise: str = "") -> None:
    """Raise if the caller has dropped the `state` of an agent that needs it."""
    if not (history or (starts is not None and np.all(starts))):
        raise GASValueError(
            f"This agent {need}, and its memory lives in `state`. Begin an episode with "
            f"episode_start=True, then pass back the state that predict returns.{otherwise}"
        )


@dataclass(frozen=True)
class Reading:
    """The entries that make up a state, in order. A flat state has one, named "observation"."""

    shapes: Mapping[str, Shape]
    goal_key: str = "desired_goal"
    images: tuple[str, ...] = ()
    extractor: Any = None
    """The network that turns some entries into columns. None until the first stage begins."""
    names: tuple[str, ...] | None = None
    """Of a flat state's columns, if the data gave any."""
    ignored: tuple[int, ...] = ()
    """The columns given in `ignore=`, counted without the images. A state has 0 there."""
    origins: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Taken from the entries that lie too far from 0 for float32."""
    goal_origin: np.ndarray | None = None
    """The same for a partial goal."""

    @property
    def size(self) -> int:
        vectors = (shape for key, shape in self.shapes.items() if key not in self.images)
        return self.feature_size + sum(map(math.prod, vectors))

    @property
    def observed_size(self) -> int:
        """How many values of an observation make up the state."""
        return self.size

    @property
    def own_columns(self) -> slice:
        """The columns of the state that a user would recognise: not features, nor their changes."""
        return slice(self.feature_size, None)

    @cached_property
    def steered_keys(self) -> tuple[str, ...]:
        """The state's entries in a steered observation."""
        return tuple(self.shapes)

    @property
    def feature_size(self) -> int:
        """How many of a state's first columns are features of its images."""
        return self.extractor.size if self.extractor else 0

    @cached_property
    def vectors(self) -> "Reading":
        """Of the entries that are no images."""
        shapes = {key: shape for key, shape in self.shapes.items() if key not in self.images}
        return Reading(shapes, ignored=self.ignored, origins=self.origins)

    @cached_property
    def blanks(self) -> dict[str, Mask]:
        """Which values are ignored, for each entry that has any."""
        found, start = {}, 0
        for key in [key for key in self.shapes if key not in self.images] if self.ignored else ():
            places = start + np.arange(math.prod(self.shapes[key])).reshape(self.shapes[key])
            found[key], start = np.isin(places, self.ignored), start + places.size
        return {key: blank for key, blank in found.items() if blank.any()}

    def entries(self, observation: Any, what: str = "observation") -> dict[str, Any]:
        """Return the state's entries of an observation, unconverted."""
        if not isinstance(observation, Mapping):
            if len(self.shapes) == 1:
                return dict.fromkeys(self.shapes, observation)
            raise GASValueError(
                f"The {what} must be a dict with the keys {list(self.shapes)}, "
                f"as in the agent's data, not {type(observation).__name__}."
            )
        if self.names and "observation" not in observation:
            unread = {self.names[column]: 0 for column in self.ignored}
            return {"observation": by_name({**observation, **unread}, self.names, what)}
        found = {key: lookup(observation, key) for key in self.shapes}
        if any(value is None for value in found.values()):
            raise GASValueError(
                f"The {what} has the keys {list(observation)}, but the agent needs "
                f"{list(self.shapes)}. Use an env like the one that its data came from."
            )
        return found

    def flatten(self, observation: Any, what: str = "observation") -> tuple[Floats, bool]:
        """Return states of shape (batch, size), and whether the observation was a batch."""
        entries = self.entries(observation, what)
        return join_batches([self.entry_rows(key, entries[key], what) for key in self.shapes], what)

    def entry_rows(self, key: str, value: Any, what: str) -> tuple[Floats, bool]:
        name = what if key == "observation" else f"{what}'s entry {key!r}"
        array = as_numbers(value, name, self.origins.get(key), self.blanks.get(key))
        if (part := as_rows(array, self.shapes[key])) is None:
            raise GASValueError(
                f"The {name} has shape {array.shape}, but the agent learned from shape "
                f"{self.shapes[key]}. Use an env like the one that its data came from."
            )
        return part

    def for_actor(self, observation: Any, states: Floats) -> Floats:
        """Return the actor's input for an observation, given its flattened `states`."""
        return states

    def fits(self, key: str, shape: Shape) -> bool:
        """Return whether an env's entry of this shape can stand for the data's."""
        return (shape or (1,)) == self.shapes[key]

    @property
    def history_size(self) -> int:
        """How many arrays of an episode's memory are the encoder's."""
        return 0

    def observe(self, observation: Any, history: Rows, starts: Any) -> Seen:
        """Return an observation and its states, with whatever is kept of the episode added."""
        return Seen(observation, *self.flatten(observation))

    def acted(self, history: Rows, actions: Any) -> Rows:
        """Return what is kept of the episode, once these actions have been taken."""
        return history

    def goal_rows(self, goal: Any) -> tuple[Floats, bool] | None:
        """Return a goal of the kind's own as (rows, whether they are partial), else None."""
        return None

    def is_batch(self, batched: bool, episode_start: Any) -> bool:
        """Tell one state of one value from a batch of one scalar, which has the same shape."""
        return batched or (self.observed_size == 1 and np.ndim(episode_start) == 1)

    def unflatten(self, states: Floats) -> Any:
        """Return a copy of `states`, shape (..., size), in the form of the data's observations."""
        entries, start = {}, 0
        for key, shape in self.shapes.items():
            stop = start + math.prod(shape)
            entries[key] = states[..., start:stop].reshape(states.shape[:-1] + shape).copy()
            if key in self.origins:
                entries[key] = entries[key] + self.origins[key]
            start = stop
        return entries["observation"] if list(entries) == ["observation"] else entries

    def column_names(self) -> list[str]:
        """Return a name for each column of a flattened state."""
        return list(self.names or ()) or [
            f"{key}[{column}]"
            for key, shape in self.shapes.items()
            if key not in self.images
            for column in range(math.prod(shape))
        ]
