"""The paper's controller: one action at a time, by DDPG+BC or by cloning alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gas_gym.config import GASConfig
from gas_gym.controllers.base import Controller, Player
from gas_gym.controllers.players import OneStepPlayer
from gas_gym.controllers.risk import with_risk_weight
from gas_gym.model import Model
from gas_gym.networks.actor import Actor
from gas_gym.networks.inference import compile_actor
from gas_gym.networks.tdr import to_direction
from gas_gym.networks.trainer import Held
from gas_gym.torch_utils import on_device
from gas_gym.training_data import TrainingData

_ALPHA_PROBE_UPDATES = 500


class OneStep(Controller):
    name = "one step"

    def settings(self, data: TrainingData, config: GASConfig) -> GASConfig:
        """Let the critics move an action only as far as the data has explored around it.

        With `q_scale="slope"`, the actor settles about 1/alpha from the cloned action.
        """
        config = super().settings(data, config)
        if config.alpha is not None:
            return config
        updates = min(_ALPHA_PROBE_UPDATES, config.policy_steps or 1)
        cloning = config.replace(objective="bc", alpha=1, policy_steps=updates)
        probe = self.trainer(data, self.new_actor(data, cloning), cloning)
        probe.run_to_end()
        noise = probe.action_noise(data.model.encoder.rows_to_check)
        shift = max(noise, 0.01) / np.sqrt(data.trajectories.actions[0].numel())
        return config.replace(alpha=float(f"{1 / shift:.2g}"))

    def actor_class(self, model: Model) -> type[Actor]:
        return model.encoder.actor_class

    def trainer_class(self, data: TrainingData) -> Callable[..., Any]:
        return data.model.encoder.policy_trainer(data)

    @torch.no_grad()
    def hold(self, trainer: Any, old: Any, states: Tensor, moves: Tensor) -> None:
        directions = to_direction(moves, trainer.config.arrival)
        pairs = list(zip(states.split(4096), directions.split(4096), strict=True))
        features = torch.cat([trainer.actor.features(*pair) for pair in pairs])
        outputs = torch.cat([old(*pair) for pair in pairs])
        trainer.held = [Held(trainer.actor.network, features, outputs[None], trainer.alpha)]

    def player(self, actor: Any) -> Player:
        return OneStepPlayer(compile_actor(actor))

    def avoiding_failures(self, data: TrainingData, actor: Actor) -> Actor:
        if data.dataset.failures is None or not data.model.encoder.is_modelled:
            return actor
        trainer = self.trainer(data, actor, data.model.config.replace(objective="bc"))
        return with_risk_weight(
            trainer, on_device(np.flatnonzero(data.dataset.failures), data.device)
        )
