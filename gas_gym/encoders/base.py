"""The `Encoder` slot, and its plainest kind: the state is the observation's own columns.

Every later part sees a flat state and never asks where it came from. The same methods serve
training and acting. A kind with networks also learns, saves and restores them here.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from gas_gym.acting.memory import Rows
from gas_gym.acting.step import Seen
from gas_gym.encoders.reading import Reading
from gas_gym.networks.actor import Actor
from gas_gym.networks.architecture import Architecture
from gas_gym.networks.trainer import Trainer
from gas_gym.paper.ddpg_bc import PolicyTrainer
from gas_gym.preprocessing.origins import centred
from gas_gym.torch_utils import get_device_of
from gas_gym.utils.tolerance import Tolerance
from gas_gym.utils.types import Floats, Indices, Mask

if TYPE_CHECKING:
    from gas_gym.model import Model
    from gas_gym.saving.reader import Reader
    from gas_gym.training_data import TrainingData


@dataclass(frozen=True)
class Encoder(Reading):
    """A kind has a `Reading` of its own among its bases, for all that it does when acting."""

    name: ClassVar[str] = "columns"
    is_modelled: ClassVar[bool] = True
    """Whether a model of the data can step the state, and distances in it count steps."""
    is_frozen: ClassVar[bool] = True
    """Whether the state stays the same when ψ and the actor learn, so they can be fine-tuned."""
    policy_effort: ClassVar[int] = 1
    """Multiplies the policy's updates."""
    rows_to_check: ClassVar[int] = 4096
    actor_class: ClassVar[type[Actor]] = Actor

    @property
    def quantities(self) -> int:
        """How many independent values the state holds. The policy is sized by it."""
        return self.size

    def state_columns(self, given: Sequence[int]) -> list[int]:
        """Return where some of the data's columns stand in the state, if they do."""
        return [self.feature_size + at for at in given]

    def described(self) -> dict[str, Any]:
        """Return what any kind of encoder of the same entries begins with."""
        given = {each.name: getattr(self, each.name) for each in fields(Encoder)}
        return given | {"extractor": None}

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

    def on_host(self) -> Self:
        """Return it with no tensor on a GPU, which the forked process of an env could not use."""
        if self.extractor is None or get_device_of(self.extractor).type == "cpu":
            return self
        return replace(self, extractor=deepcopy(self.extractor).cpu())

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

    def portable(self) -> Reading:
        """Return the kind's `Reading` alone, with only what that uses of the extractor."""
        kind: Any = next(each for each in type(self).__mro__ if not issubclass(each, Encoder))
        own = {each.name: getattr(self, each.name) for each in fields(kind)}
        if self.extractor:
            used = {name: getattr(self.extractor, name) for name in self.extractor.for_reading}
            own["extractor"] = SimpleNamespace(**used)
        return kind(**own)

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
