"""The `Controller` slot. A kind holds no state: what it learns is the `Model`'s actor."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from gas_gym.acting.memory import Rows
from gas_gym.acting.router import Router
from gas_gym.config import GASConfig, fill
from gas_gym.controllers.players import OneStepPlayer
from gas_gym.model import Model
from gas_gym.networks.actor import Actor
from gas_gym.networks.bridge import Bridge
from gas_gym.networks.callables import EagerActor
from gas_gym.networks.trainer import scaled_updates
from gas_gym.torch_utils import seeded
from gas_gym.training_data import TrainingData
from gas_gym.utils.types import Floats

if TYPE_CHECKING:
    from gas_gym.saving.reader import Reader

Player = Callable[..., tuple[Floats, Rows]]
"""From the actor's inputs, the directions, ψ's work on them if any, the controller's memory, which
episodes start and a source of noise or None, to the actor's outputs and the new memory."""


class Controller(ABC):
    name: str

    def settings(self, data: TrainingData, config: GASConfig) -> GASConfig:
        """Size the policy for the number of values that it reads and sets."""
        rows = data.trajectories
        size = data.model.encoder.quantities + 4 * rows.actions[0].numel()
        counts = data.model.routes.policy_updates(size, data.horizon)
        updates, most = (data.model.encoder.policy_effort * count for count in counts)
        return fill(
            config,
            policy_width=128 if size <= 24 else 256,
            critic_width=64 if size <= 24 else 128,
            policy_steps=scaled_updates(updates, config, rows, most),
            policy_discount=round(1 - 1 / (2.5 * data.horizon), 4),
            alpha=1.0 if config.objective == "bc" or config.q_scale == "value" else None,
        )

    @abstractmethod
    def actor_class(self, model: Model) -> type[Actor]: ...

    def blank_actor(self, model: Model, config: GASConfig, generator: torch.Generator) -> Actor:
        assert model.tdr is not None
        architecture = model.encoder.architectures(model)[1]
        return self.actor_class(model)(
            model.tdr, model.actions.size, config, generator, architecture
        )

    def new_actor(self, data: TrainingData, config: GASConfig) -> Actor:
        """Return an actor that is scaled for the data, and ready to learn."""
        actor = self.blank_actor(data.model, config, seeded(data.model.seed, 3))
        actor.scale_inputs(data.statistics(data.tdr.encoding), data.sample())
        return actor

    @abstractmethod
    def trainer_class(self, data: TrainingData) -> Callable[..., Any]: ...

    def trainer(self, data: TrainingData, actor: Actor, config: GASConfig) -> Any:
        model, subgoals = data.model, data.model.routes.subgoals(data, config)
        # A row's speed in learned features is mostly noise, unless its views repeat exactly.
        if config.learned_encoder and data.horizon > 1:
            config = config.replace(briskness=0)
        given = actor, model.actions, data.trajectories, subgoals, config, model.seed
        return self.trainer_class(data)(*given)

    @abstractmethod
    def hold(self, trainer: Any, old: Any, states: Tensor, moves: Tensor) -> None:
        """Make a trainer keep to what the `old` actor did, in some states and for some moves."""

    @abstractmethod
    def player(self, actor: Any) -> Player: ...

    def exported_player(self, actor: Any, inputs: int, directions: int) -> Player:
        """Return a player whose networks can all be traced, given the sizes of what it takes."""
        return OneStepPlayer(EagerActor(Bridge(actor, (inputs,), (directions,))))

    def completed(self, data: TrainingData, model: Model) -> Model:
        """Return a model that has its graph and its actor, with what else the kind learns."""
        return model

    def pilot(self, model: Model, router: Router) -> Any:
        """Return what may overrule the actor, knowing the goal and the route, if anything does."""
        return None

    def saved(self, model: Model) -> dict[str, np.ndarray]:
        """Return the kind's arrays, beside the actor's."""
        return {}

    def restore(self, model: Model, reader: "Reader") -> None:
        return None

    def avoiding_failures(self, data: TrainingData, actor: Actor) -> Actor:
        """Return an actor that keeps from the actions that led to the data's failures."""
        return actor
