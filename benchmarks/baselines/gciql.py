"""Goal-conditioned implicit Q-learning (Kostrikov et al., 2022)."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from benchmarks.baselines.base import GAIN, ActorCritic, follow
from gas_gym.paper import ddpg_bc as losses

EXPECTILE = 0.9


class GCIQL(ActorCritic):
    """Every step away from the goal costs 1."""

    def new_critic(self) -> nn.ModuleDict:
        pair = 2 * self.state_size
        q = self.network(pair + self.action_size, 1, members=2, critic=True)
        self.target = deepcopy(q).requires_grad_(False)
        return nn.ModuleDict({"q": q, "value": self.network(pair, 1, critic=True)})

    def values(self, network: nn.Module, *inputs: Tensor) -> Tensor:
        return GAIN * self.run(network, *inputs)[..., 0]

    def q(self, states: Tensor, actions: Tensor, goals: Tensor) -> Tensor:
        return self.values(self.critic["q"], states, actions, goals)

    def critic_loss(self) -> Tensor:
        rows = self.any_rows()
        goal_rows, actions = self.value_goals(rows), self.data.actions[rows]
        states, goals, away = self.states[rows], self.states[goal_rows], (rows != goal_rows).float()
        follow(self.target, self.critic["q"])
        with torch.no_grad():
            target_q = self.values(self.target, states, actions, goals)
            following = away * self.values(self.critic["value"], self.states[rows + 1], goals)
        value, q = self.values(self.critic["value"], states, goals), self.q(states, actions, goals)
        value_loss = losses.value_loss(value, target_q, expectile=EXPECTILE)
        return value_loss + losses.critic_loss(q, -away, following, discount=self.settings.discount)
