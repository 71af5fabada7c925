"""The chunk controller's settings, and playing a chunk out over several steps."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gas_gym.acting.memory import starts_none
from gas_gym.config import GASConfig, fill
from gas_gym.controllers.base import Controller, Player
from gas_gym.controllers.chunks.actor import ChunkActor
from gas_gym.controllers.chunks.frame import GoalFrame, find_frame
from gas_gym.controllers.chunks.scales import fit_scales, followed_columns
from gas_gym.controllers.chunks.trainer import ChunkTrainer
from gas_gym.encoders.spaces import default_direction_key
from gas_gym.errors import GASValueError
from gas_gym.model import Model
from gas_gym.networks.actor import Actor
from gas_gym.networks.portable import Act, Traced
from gas_gym.networks.tdr import to_direction
from gas_gym.networks.trainer import Held
from gas_gym.torch_utils import on_device, seeded
from gas_gym.training_data import TrainingData
from gas_gym.utils.types import Floats, Mask

# A direction that turns this far in a step is for another subgoal.
_TURN = 0.25
# In usual steps, as a mean square over the inputs: no step is this long, so it was a reset.
_JUMP = 25


class Chunks(Controller):
    name, keeps_memory = "chunks", True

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
        return ChunkPlayer(actor).act

    def exports(
        self, model: Model, state: dict[str, np.ndarray], direction: Floats
    ) -> dict[str, Traced]:
        prefix = "_" * max(map(len, state)) if any(key.startswith("last_") for key in state) else ""
        both = state | {f"{prefix}last_{key}": value for key, value in state.items()}
        chunk = Traced(_Chunk(model), both | {default_direction_key(both): direction}, "actions")
        return super().exports(model, state, direction) | {"chunk.onnx": chunk}


def _frame(data: TrainingData) -> GoalFrame | None:
    held = data.trajectories
    return find_frame(data.tdr, held, held.actions - held.states @ followed_columns(held))


class ChunkPlayer:
    """Plays the start of each chunk. It remembers the actions left, the state and the direction."""

    def __init__(self, actor: ChunkActor) -> None:
        self.actor = deepcopy(actor).cpu()

    @torch.inference_mode()
    def act(
        self,
        states: Floats,
        directions: Floats,
        _: Any,
        memory: tuple[np.ndarray, ...],
        starts: Any,
        random: np.random.Generator | None,
    ) -> tuple[Floats, tuple[np.ndarray, ...]]:
        """Return the actions and the new memory. With no `random`, the state decides the noise."""
        actor, count = self.actor, len(states)
        states, directions = np.array(states, np.float32), np.array(directions, np.float32)
        left = np.full((count, actor.played, actor.width.shape[1]), np.nan, np.float32)
        before = states
        if [np.shape(each) for each in memory] == [left.shape, states.shape, directions.shape]:
            goes_on = self._follows(states, memory[1]) & starts_none(starts, count)
            kept = goes_on & (np.linalg.norm(directions - memory[2], axis=1) < _TURN)
            before = np.where(goes_on[:, None], memory[1], states)
            left[kept, :-1] = memory[0][kept, 1:]
        if len(due := np.flatnonzero(np.isnan(left[:, 0, 0]))):
            given = [states[due], before[due], directions[due]]
            if random is not None:
                shape = len(due), actor.samples, actor.width.numel()
                given.append(random.standard_normal(shape, np.float32))
            left[due] = actor.chunks(*map(torch.from_numpy, given))[:, : actor.played].numpy()
        return left[:, 0], (left, states, directions)

    def _follows(self, states: Floats, before: Floats) -> Mask:
        both = torch.from_numpy(np.vstack([states, before], dtype=np.float32))
        now, then = self.actor.tdr.encoding(both).chunk(2)
        return ((now - then) * self.actor.per_step).square().mean(dim=1).numpy() <= _JUMP


class _Chunk(Act):
    """From a state's entries, those of a step earlier, and a direction, to the next few actions."""

    def forward(self, *inputs: Tensor) -> Tensor:
        actor, count = cast(ChunkActor, self.actor), len(inputs) // 2
        now, last = (
            self.encoder.features(self.rows(each)) for each in (inputs[:count], inputs[count:-1])
        )
        chunks = actor.chunks(now, last, inputs[-1])
        # A target is set from the state at its own step, so it cannot be given ahead.
        steps = chunks[:, : 1 if self.has_targets else actor.played].unbind(dim=1)
        return torch.stack([self.restore(step, now) for step in steps], dim=1)
