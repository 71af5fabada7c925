"""The chunk controller's settings, and playing a chunk out over several steps."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gas_gym.config import GASConfig, fill
from gas_gym.controllers.base import Controller, Player
from gas_gym.controllers.chunks.actor import ChunkActor
from gas_gym.controllers.chunks.frame import GoalFrame, find_frame
from gas_gym.controllers.chunks.scales import fit_scales, followed_columns
from gas_gym.controllers.chunks.trainer import ChunkTrainer
from gas_gym.controllers.players import ChunkPlayer
from gas_gym.errors import GASValueError
from gas_gym.model import Model
from gas_gym.networks.actor import Actor
from gas_gym.networks.bridge import Bridge
from gas_gym.networks.tdr import to_direction
from gas_gym.networks.trainer import Held
from gas_gym.torch_utils import on_device, seeded
from gas_gym.training_data import TrainingData


class Chunks(Controller):
    name = "chunks"

    def settings(self, data: TrainingData, config: GASConfig) -> GASConfig:
        # Switches need no precision: there is nothing to carry to a place.
        rows = len(data.trajectories.rows) * data.trajectories.shares
        updates = (
            (330 if data.tdr.contacts else 165) * np.cbrt(rows) * data.model.encoder.policy_effort
        )
        steps = max(1, round(round(updates, -2) * config.effort))
        own = {"samples": 16, "policy_width": 256, "critic_width": 128, "policy_steps": steps}
        has_frame = config.goal_frame is not False and _frame(data) is not None
        if config.goal_frame and not has_frame:
            raise GASValueError(
                "goal_frame=True needs demonstrations that push one thing to one pose in a plane, "
                "and pushes that work alike wherever it lies. Leave it unset."
            )
        return super().settings(data, fill(config, **own, goal_frame=has_frame))

    def actor_class(self, model: Model) -> type[Actor]:
        return ChunkActor

    def new_actor(self, data: TrainingData, config: GASConfig) -> Actor:
        actor: Any = super().new_actor(data, config).to(data.device)
        fit_scales(actor, data.trajectories, on_device(data.embeddings, data.device), data.horizon)
        # Among several processes, the first has decided, and the others take its tensors.
        actor.frame = actor.frame and (_frame(data) or actor.frame)
        return actor

    def trainer_class(self, data: TrainingData) -> Callable[..., Any]:
        return ChunkTrainer

    @torch.no_grad()
    def hold(self, trainer: Any, old: Any, states: Tensor, moves: Tensor) -> None:
        new, generator = trainer.actor, seeded(trainer.seed, device=trainer.device)
        pairs = zip(states.split(256), to_direction(moves, old.arrival).split(256), strict=True)
        chunks = torch.cat(
            [old.chunks(block, block, directions, framed=False) for block, directions in pairs]
        )
        inputs, chunks = new.tdr.encoding(states), new.scaled(chunks, states)
        seen = {
            "network": trainer.noised(new.given(inputs, inputs, moves), chunks, generator)[0],
            "critics.outcome": new.outcome_inputs(inputs, inputs, chunks),
            "critics.value": new.aimed(inputs, moves),
        }
        trainer.held = []
        for name in ["network", *(f"critics.{name}" for name in old.critics)]:
            outputs = old.get_submodule(name)(seen[name])
            trainer.held += [
                Held(new.get_submodule(name), seen[name], outputs, 1 / outputs.shape[-1])
            ]

    def player(self, actor: Any) -> Player:
        actor, state = deepcopy(actor).cpu(), (actor.tdr.state_size,)
        direction = (actor.tdr.size + bool(actor.arrival),)
        noise = actor.samples, actor.width.numel()
        draw = Bridge(actor, state, state, direction, noise, function=_played)
        played = actor.played, actor.width.shape[1]
        return ChunkPlayer(draw, Bridge(actor, state, function=_in_steps), played, noise)

    def exported_player(self, actor: Any, inputs: int, directions: int) -> Player:
        return self.player(actor)


def _frame(data: TrainingData) -> GoalFrame | None:
    held = data.trajectories
    return find_frame(data.tdr, held, held.actions - held.states @ followed_columns(held))


def _played(actor: ChunkActor, *inputs: Tensor) -> Tensor:
    return actor.chunks(*inputs)[:, : actor.played]


def _in_steps(actor: ChunkActor, states: Tensor) -> Tensor:
    return actor.tdr.encoding(states) * actor.per_step
