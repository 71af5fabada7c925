"""Fine-tuning ψ and the actor on new data, while holding them to what they did on the old.

The old data may be gone. A sample of its states stands in for it, labelled by the old networks.
"""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gas_gym.data.sampling import uniform
from gas_gym.errors import GASValueError
from gas_gym.networks.tdr import TDR
from gas_gym.networks.trainer import Held
from gas_gym.paper.tdr import TDRTrainer
from gas_gym.torch_utils import on_device
from gas_gym.training.callbacks import CallbackRunner
from gas_gym.training_data import TrainingData
from gas_gym.utils.types import Floats

# Of the updates that learning took.
_SHARE = 0.3
_FEWEST_UPDATES = 500
_OLD_GOALS = 0.25


def fine_tune(data: TrainingData, runner: CallbackRunner, kept: Floats | None) -> None:
    """Give the data's model new networks, leaving those that it had as they were.

    Args:
        kept: The old states at which the actor is held, if not all that ψ is held at.
    """
    model, config = data.model, data.model.config
    old, tdr, actor, seen = replace(model), data.tdr, model.actor, model.seen
    assert seen is not None
    if not model.encoder.is_frozen:
        raise GASValueError(
            "fine_tune cannot change an encoder that was learned end to end from pixels. Extend "
            "without it, or learn a new agent on all of the data."
        )
    # One copy, so that the new actor's ψ is the new ψ.
    new_tdr, new_actor = model.tdr, model.actor = deepcopy((tdr, actor))
    if model.routes.learns_psi:
        trajectories, brief = model.routes.tdr_lesson(data)
        for name, weight in new_tdr.named_parameters():
            weight.requires_grad_(".custom." not in name)  # Some of a user's may be meant to stay.
        brief = brief.replace(tdr_steps=_updates(config.tdr_steps))
        given = new_tdr, trajectories, brief, model.seed
        runner.train("tdr", _HeldTDR(tdr, on_device(seen, data.device), *given), None)
        new_tdr.requires_grad_(False)
    if new_actor is not None:
        brief = config.replace(policy_steps=_updates(config.policy_steps))
        held = model.routes.old_moves(old, seen if kept is None else kept, data.device)
        trainer = model.controller.trainer(data, new_actor, brief)
        model.controller.hold(trainer, actor, *held)
        runner.train("policy", trainer, None)


def _updates(learned: int | None) -> int:
    assert learned is not None
    return max(round(_SHARE * learned), min(learned, _FEWEST_UPDATES))


class _HeldTDR(TDRTrainer):
    def __init__(self, tdr: TDR, old: Tensor, *arguments: Any) -> None:
        super().__init__(*arguments)
        with torch.no_grad():
            self.held = [Held(self.networks, old, tdr(old))]
        self.old = old

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        rows, goals, draws = super().sample(shape, generator)
        # Only goals among the old states push new places apart from them.
        ends = len(self.data.states), len(self.data.states) + len(self.old)
        old = torch.randint(*ends, shape, generator=generator, device=self.device)
        return rows, torch.where(uniform(shape, generator) < _OLD_GOALS, old, goals), draws

    def states(self, rows: Tensor) -> Tensor:
        # The old states are numbered after the data's. Joining the two would copy all of the data.
        count = len(self.data.states)
        new, old = self.data.states[rows % count], self.old[(rows - count).clamp_min(0)]
        return torch.where((rows < count)[:, None], new, old)
