"""Hierarchical implicit Q-learning (Park et al., 2023)."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.baselines.base import (
    CRITIC_SHARE,
    GAIN,
    SUBGOAL_STEPS,
    Baseline,
    advantage_weights,
    follow,
    minimise,
)
from gas_gym.paper.tdr import expectile_loss

CODE_SIZE, EXPECTILE = 10, 0.7


def on_sphere(codes: Tensor) -> Tensor:
    return functional.normalize(codes, dim=-1) * CODE_SIZE**0.5


class HIQL(Baseline):
    """One value function, from which a subgoal policy and an action policy are extracted."""

    def learn(self, seconds: float) -> int:
        pair, coded = 2 * self.state_size, self.state_size + CODE_SIZE
        self.critic = nn.ModuleDict(
            {
                "code": self.network(pair, CODE_SIZE, critic=True),
                "value": self.network(coded, 1, members=2, critic=True),
            }
        )
        self.target = deepcopy(self.critic).requires_grad_(False)
        self.high = self.network(pair, CODE_SIZE, critic=False)
        self.low = self.network(coded, self.action_size, critic=False)
        updates = minimise(self.value_loss, self.critic, CRITIC_SHARE * seconds)
        actors = nn.ModuleList([self.high, self.low])
        return updates + minimise(self.actor_loss, actors, (1 - CRITIC_SHARE) * seconds)

    def code(self, critic: nn.ModuleDict, rows: Tensor, goals: Tensor) -> Tensor:
        return on_sphere(self.run(critic["code"], self.states[rows], self.states[goals]))

    def value(self, critic: nn.ModuleDict, rows: Tensor, goals: Tensor) -> Tensor:
        codes = self.code(critic, rows, goals)
        return GAIN * self.run(critic["value"], self.states[rows], codes)[..., 0]

    def value_loss(self) -> Tensor:
        rows = self.any_rows()
        goals = self.value_goals(rows)
        follow(self.target, self.critic)
        with torch.no_grad():
            both = self.value(self.target, torch.cat([rows, rows + 1]), goals.repeat(2))
            here, following = both.chunk(2, dim=1)
            backup = (-1 + self.settings.discount * following) * (rows != goals)
        errors = backup - self.value(self.critic, rows, goals)
        return expectile_loss(errors, backup.amin(dim=0) - here.mean(dim=0), EXPECTILE).mean()

    def actor_loss(self) -> Tensor:
        rows = self.any_rows()
        near, (goals, subgoals) = self.data.later(rows, SUBGOAL_STEPS), self.actor_goals(rows)
        with torch.no_grad():
            before, after = (
                self.value(self.critic, torch.cat(starts), torch.cat([near, goals])).mean(dim=0)
                for starts in ([rows, rows], [rows + 1, subgoals])
            )
            weights = advantage_weights(after - before, self.settings.alpha)
            codes = self.code(self.critic, rows.repeat(2), torch.cat([near, subgoals]))
            given, wanted = codes.chunk(2)
        low = self.run(self.low, self.states[rows], given) - self.data.actions[rows]
        high = self.run(self.high, self.states[rows], self.states[goals]) - wanted
        return (weights * torch.cat([low.square().sum(dim=1), high.square().sum(dim=1)])).mean()

    def act(self, states: Tensor, goals: Tensor) -> Tensor:
        return self.run(self.low, states, on_sphere(self.run(self.high, states, goals)))
