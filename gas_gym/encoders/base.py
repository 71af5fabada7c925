"""The `Encoder` slot, and its plainest kind: the state is the observation's own columns.

Every later part sees a flat state and never asks where it came from. The same methods serve
training and acting. A kind with networks also learns, saves and restores them here.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from gas_gym.acting.memory import Rows
from gas_gym.acting.step import Seen
from gas_gym.errors import GASValueError
from gas_gym.graph.goal_index import GoalIndex
from gas_gym.networks.actor import Actor
from gas_gym.networks.architecture import Architecture
from gas_gym.networks.portable import Traced
from gas_gym.networks.trainer import Trainer
from gas_gym.paper.ddpg_bc import PolicyTrainer
from gas_gym.preprocessing.observations import (
    as_numbers,
    as_rows,
    by_name,
    centred,
    join_batches,
    lookup,
)
from gas_gym.utils.tolerance import Tolerance
from gas_gym.utils.types import Floats, Indices, Mask, Shape

if TYPE_CHECKING:
    from gas_gym.model import Model
    from gas_gym.saving.reader import Reader
    from gas_gym.training_data import TrainingData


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
class Encoder:
    """The entries that make up a state, in order. A flat state has one, named "observation"."""

    name: ClassVar[str] = "columns"
    is_modelled: ClassVar[bool] = True
    """Whether a model of the data can step the state, and distances in it count steps."""
    is_frozen: ClassVar[bool] = True
    """Whether the state stays the same when ψ and the actor learn, so they can be fine-tuned."""
    policy_effort: ClassVar[int] = 1
    """Multiplies the policy's updates."""
    rows_to_check: ClassVar[int] = 4096
    actor_class: ClassVar[type[Actor]] = Actor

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
    def quantities(self) -> int:
        """How many independent values the state holds. The policy is sized by it."""
        return self.size

    @property
    def own_columns(self) -> slice:
        """The columns of the state that a user would recognise: not features, nor their changes."""
        return slice(self.feature_size, None)

    def state_columns(self, given: Sequence[int]) -> list[int]:
        """Return where some of the data's columns stand in the state, if they do."""
        return [self.feature_size + at for at in given]

    @cached_property
    def steered_keys(self) -> tuple[str, ...]:
        """The state's entries in a steered observation."""
        return tuple(self.shapes)

    def described(self) -> dict[str, Any]:
        """Return what any kind of encoder of the same entries begins with."""
        given = {each.name: getattr(self, each.name) for each in fields(Encoder)}
        return given | {"extractor": None}

    @property
    def feature_size(self) -> int:
        """How many of a state's first columns are features of its images."""
        return self.extractor.size if self.extractor else 0

    @cached_property
    def blanks(self) -> dict[str, Mask]:
        """Which values are ignored, for each entry that has any."""
        found, start = {}, 0
        for key in [key for key in self.shapes if key not in self.images] if self.ignored else ():
            places = start + np.arange(math.prod(self.shapes[key])).reshape(self.shapes[key])
            found[key], start = np.isin(places, self.ignored), start + places.size
        return {key: blank for key, blank in found.items() if blank.any()}

    def architectures(self, model: "Model") -> tuple[Architecture, Architecture]:
        """Return that of ψ, and that of the controller's networks."""
        return (Architecture(model.policy_kwargs.net_arch),) * 2

    # Learning

    def untrained(self, model: "Model", generator: torch.Generator) -> Self:
        """Return the encoder with any networks of its own, as they are before learning."""
        return self

    def trainer(self, data: "TrainingData") -> Trainer | None:
        """Return the trainer of the encoder's own networks, if they are still to be learned."""
        return None

    def finished(self, data: "TrainingData") -> Self:
        """Return the encoder, completed from what its trainer has taught it."""
        return self

    def states(self, data: "TrainingData") -> Floats:
        return self.flatten(data.dataset.observations)[0]

    def own_goals(self, data: "TrainingData") -> Floats | None:
        """Return the partial goal that each row achieves, for data that does not say."""
        return None

    def own_tolerance(self) -> Tolerance | None:
        """Return how near is near enough for its `own_goals`, if it knows."""
        return None

    def is_whole_goal(self, achieved: Floats, data: "TrainingData") -> bool:
        """Return whether the data's achieved goals are only its observations again."""
        return np.array_equal(achieved, data.states)

    def replayed(self, data: "TrainingData") -> Callable[[Indices, Rows, Any], Seen]:
        """Return `observe`, for rows of the data in place of observations."""
        return lambda rows, *_: Seen(None, data.states[rows])

    def checks(self, data: "TrainingData") -> list[tuple[str, float, bool, str]]:
        """Return each health check's name and value, whether it passes, and what else is wrong."""
        return []

    def are_apart(self, states: Floats, others: Floats) -> Mask:
        """Return whether two states that were made of one reading are different places."""
        return np.zeros(len(states), bool)

    def for_tdr(self, used: Tensor) -> tuple[Tensor, int]:
        """Return those of the `used` inputs that are for ψ, and how many quantities they hold."""
        return used, int(used[: self.size].sum())

    def after_step(self, before: Floats, actions: np.ndarray, predicted: Floats) -> Floats:
        """Return the states that a model has `predicted`, with what is known of them put right."""
        return predicted

    def actor_inputs(self, data: "TrainingData", rows: Tensor) -> Tensor:
        return data.trajectories.states[rows]

    def policy_trainer(self, data: "TrainingData") -> Callable[..., PolicyTrainer]:
        return PolicyTrainer

    def saved(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Add the encoder's arrays to a file's, and return its part of the manifest."""
        return {}

    def restored(self, model: "Model", manifest: Mapping[str, Any], reader: "Reader") -> Self:
        return self

    def exported(self) -> dict[str, Any]:
        """Return the encoder's part of an export's settings."""
        return {}

    def exports(self, state: Mapping[str, np.ndarray]) -> dict[str, Traced]:
        """Return any networks that run before ψ, by file name, given examples of the entries."""
        return {}

    def goal_module(self, index: GoalIndex) -> tuple[torch.nn.Module, np.ndarray]:
        """Return a module from a partial goal to its row of the index, and an example of one."""
        origin = self.goal_origin
        return _Centred(origin), index.goals[0] + (np.float32(0) if origin is None else origin)

    # Acting

    def with_nodes(self, wanted: Floats, data: "TrainingData", *, added: bool = False) -> Self:
        """Keep what `unflatten` needs for a graph's nodes, or for some `added` ones."""
        return self

    def rows(self, entries: Mapping[str, Tensor]) -> Tensor:
        """`flatten` in torch, for a batch, but with each image as its pixels."""
        parts = []
        for key, shape in self.shapes.items():
            values = centred(entries[key], self.origins.get(key)).reshape(-1, math.prod(shape))
            if key in self.blanks:
                blank = torch.tensor(self.blanks[key].ravel(), device=values.device)
                values = values.masked_fill(blank, 0)
            parts.append(values)
        return torch.cat(parts, dim=1)

    def features(self, rows: Tensor) -> Tensor:
        """Return the states of such `rows`."""
        return self.extractor(rows) if self.extractor else rows

    def actor_rows(self, rows: Tensor) -> Tensor:
        """`for_actor` in torch."""
        return self.features(rows)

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

    def steered_spaces(
        self, given: Mapping[str, spaces.Space[Any]] | None = None
    ) -> dict[str, spaces.Space[Any]]:
        """Return each entry's space in a steered observation, from an env's if there is one."""
        unbounded = {
            key: spaces.Box(
                -np.inf, np.inf, shape, np.float64 if key in self.origins else np.float32
            )
            for key, shape in self.shapes.items()
        }
        return dict(given or unbounded)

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


class _Centred(torch.nn.Module):
    def __init__(self, origin: np.ndarray | None) -> None:
        super().__init__()
        self.origin = origin

    def forward(self, goal: Tensor) -> Tensor:
        return centred(goal, self.origin)
