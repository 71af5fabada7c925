"""Learning from failures which actions bring them on, and turning the actor away from those.

A route keeps clear of places that end in failure. Between two nodes, that is up to the actor.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.data.sampling import choose, uniform
from gas_gym.networks.actor import Actor
from gas_gym.networks.mlp import StackedMLP
from gas_gym.networks.trainer import Trainer, drift_loss
from gas_gym.paper.ddpg_bc import PolicyTrainer
from gas_gym.torch_utils import seeded

_UPDATES, _HIDDEN = 2500, [128, 128]
_DISCOUNT = 0.95
# A state is as risky as its safer actions. Its very safest would leave no room for error.
_EXPECTILE = 0.2
# The share of a batch that is taken from the last steps before a failure, and how many those are.
_NEAR_SHARE, _NEAR_STEPS = 0.25, 12
# What the actor pays for a sure failure, where changing an action by half its range costs 1.
_RISK_WEIGHT = 5.0


def with_risk_weight(policy: PolicyTrainer, failures: Tensor) -> Actor:
    """Return a copy of a trainer's actor that keeps from failure, given the rows that end in it."""
    risk = _RiskTrainer(policy, failures)
    risk.run_to_end()
    trainer = _SaferActorTrainer(policy, risk)
    trainer.run_to_end()
    return trainer.actor


class _RiskTrainer(Trainer):
    """IQL on the probability of failure."""

    name, stream = "risk", 11

    def __init__(self, policy: PolicyTrainer, failures: Tensor) -> None:
        self.actor, self.actions, self.data = policy.actor, policy.actions, policy.data
        size, generator = len(self.actor.shift), seeded(policy.seed, self.stream)
        shapes = {"critic": self.actions.critic_sizes(size), "value": (size, 1)}
        self.parts = nn.ModuleDict(
            {
                name: StackedMLP(1, [inputs, *_HIDDEN, out], generator, layer_norm=True, spread=1)
                for name, (inputs, out) in shapes.items()
            }
        )
        config = policy.config.replace(learning_rate=3e-3)
        steps = max(1, round(_UPDATES * config.effort))
        steps = min(steps, 5 * policy.steps)
        options = {"steps": steps, "seed": policy.seed, "device": policy.device}
        super().__init__(self.parts, self.parts["critic"], config, **options)  # type: ignore[arg-type]
        self.failed = torch.zeros(len(self.data.states), device=self.device)
        self.failed[failures] = 1
        near = (failures[:, None] - torch.arange(_NEAR_STEPS, device=self.device)).clamp_min(0)
        self.near = near[self.data.last_rows[near] == self.data.last_rows[failures][:, None]]

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        near, anywhere = (choose(each, shape, generator) for each in (self.near, self.data.rows))
        return (torch.where(uniform(shape, generator) < _NEAR_SHARE, near, anywhere),)

    def inputs(self, rows: Tensor) -> Tensor:
        return (
            self.actor.tdr.encoding(self.data.states[rows]) - self.actor.shift
        ) * self.actor.scale

    def logits(self, critic: nn.Module, inputs: Tensor, actions: Tensor, **options: bool) -> Tensor:
        return self.actions.q(lambda x: critic(x, self.hidden_dtype, **options), inputs, actions)[0]

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        (rows,) = batch
        here, taken = self.inputs(rows), self.actions.encode(self.data.actions[rows])
        with torch.no_grad():
            risk = self.logits(self.target, here, taken).sigmoid()
            later = self.parts["value"](self.inputs(rows + 1), self.hidden_dtype)[0, :, 0].sigmoid()
        value = self.parts["value"](here, self.hidden_dtype)[0, :, 0]
        weights = torch.where(risk > value.detach().sigmoid(), _EXPECTILE, 1 - _EXPECTILE)
        wanted = torch.maximum(self.failed[rows], _DISCOUNT * later)
        loss = functional.binary_cross_entropy_with_logits
        return {
            "risk_loss": loss(self.logits(self.parts["critic"], here, taken), wanted),
            "value_loss": loss(value, risk, weights),
        }


class _SaferActorTrainer(Trainer):
    """The actor does as it did, but where that is risky."""

    name, stream = "safer actor", 12

    def __init__(self, policy: PolicyTrainer, risk: _RiskTrainer) -> None:
        self.policy, self.risk = policy, risk
        self.actor = policy.actor.copy()
        options = {"steps": risk.steps, "seed": policy.seed, "device": policy.device}
        super().__init__(self.actor.network, nn.Module(), policy.config, **options)  # type: ignore[arg-type]

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        return self.policy.draw_practice(shape, generator)

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        (rows, moves), policy, risk = batch, self.policy, self.risk
        with torch.no_grad():
            features = policy.features(rows, moves)
            before = policy.actions.mean(policy.actor.network(features, self.hidden_dtype)[0])
        after = policy.actions.mean(self.actor.network(features, self.hidden_dtype)[0])
        # An action at its limit must still feel the pull back from it.
        taken = after + (after.clamp(-1, 1) - after).detach()
        logits = risk.logits(risk.parts["critic"], risk.inputs(rows), taken, frozen=True)
        return {
            "risk_loss": _RISK_WEIGHT * functional.softplus(logits).mean(),
            "drift_loss": drift_loss(after, before.clamp(-1, 1)),
            "limit_loss": _RISK_WEIGHT * (after - taken.detach()).square().sum(dim=-1).mean(),
        }
