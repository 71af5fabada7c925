"""Contrastive reinforcement learning (Eysenbach et al., 2022)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.baselines.base import ActorCritic

LATENT_SIZE = 128


class CRL(ActorCritic):
    """Q is the log-odds that a goal comes soon after a state and action, and not from anywhere."""

    def new_critic(self) -> nn.ModuleDict:
        sizes = {"pair": self.state_size + self.action_size, "goal": self.state_size}
        return nn.ModuleDict(
            {
                name: self.network(n, LATENT_SIZE, members=2, critic=True)
                for name, n in sizes.items()
            }
        )

    def factors(self, states: Tensor, actions: Tensor, goals: Tensor) -> tuple[Tensor, Tensor]:
        pairs = self.run(self.critic["pair"], states, actions)
        return pairs / LATENT_SIZE**0.5, self.run(self.critic["goal"], goals)

    def q(self, states: Tensor, actions: Tensor, goals: Tensor) -> Tensor:
        return torch.linalg.vecdot(*self.factors(states, actions, goals))

    def critic_loss(self) -> Tensor:
        rows = self.any_rows()
        soon = self.states[self.soon_rows(rows)]
        pairs, goals = self.factors(self.states[rows], self.data.actions[rows], soon)
        own = torch.eye(len(rows)).expand(len(pairs), -1, -1)
        return functional.binary_cross_entropy_with_logits(pairs @ goals.mT, own)
