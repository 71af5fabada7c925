"""Hilbert foundation policies (Park et al., 2024), under a policy that picks their direction."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.baselines.base import BATCH, GAIN, Baseline, advantage_weights, follow, minimise
from gas_gym.data.sampling import normal, uniform
from gas_gym.paper import ddpg_bc as losses
from gas_gym.paper.tdr import SAME_TRAJECTORY_SHARE, latent_distance, tdr_loss

LATENT_SIZE, TDR_EXPECTILE, SKILL_EXPECTILE, SKILL_TEMPERATURE = 32, 0.95, 0.9, 10.0
_TDR_SHARE = 0.3


class HHILP(Baseline):
    """ψ as in GAS, skills for random directions in it, and a policy in the graph's place."""

    def learn(self, seconds: float) -> int:
        self.psi = self.network(self.state_size, LATENT_SIZE, members=2, critic=True)
        self.target = deepcopy(self.psi).requires_grad_(False)
        updates = minimise(self.tdr_loss, self.psi, _TDR_SHARE * seconds)
        with torch.no_grad():
            blocks = self.states.split(4096)
            self.points = GAIN * torch.cat([self.run(self.psi, each)[0] for each in blocks])
        steered = self.state_size + LATENT_SIZE
        self.high = self.network(2 * self.state_size, LATENT_SIZE, critic=False)
        self.low = self.network(steered, self.action_size, critic=False)
        self.value = self.network(steered, 1, critic=True)
        self.q = self.network(steered + self.action_size, 1, members=2, critic=True)
        self.target = deepcopy(self.q).requires_grad_(False)
        networks = nn.ModuleList([self.high, self.low, self.value, self.q])
        left = (1 - _TDR_SHARE) * seconds
        return updates + minimise(lambda: self.skill_loss() + self.high_loss(), networks, left)

    def tdr_loss(self) -> Tensor:
        rows, is_later = self.any_rows(), uniform(BATCH, self.random) < SAME_TRAJECTORY_SHARE
        goals = torch.where(is_later, self.soon_rows(rows), self.any_rows())
        follow(self.target, self.psi)
        states = self.states[torch.cat([rows, goals, rows + 1])]
        here, goal = (GAIN * self.run(self.psi, states[: 2 * len(rows)])).chunk(2, dim=1)
        was_here, was_goal, was_next = (GAIN * self.run(self.target, states)).chunk(3, dim=1)
        return tdr_loss(
            latent_distance(here, goal),
            latent_distance(was_here, was_goal),
            latent_distance(was_next, was_goal),
            rows == goals,
            discount=self.settings.discount,
            expectile=TDR_EXPECTILE,
        )

    def skill_loss(self) -> Tensor:
        rows = self.any_rows()
        states, actions = self.states[rows], self.data.actions[rows]
        skills = _skill(normal((*BATCH, LATENT_SIZE), self.random))
        reward = torch.linalg.vecdot(self.points[rows + 1] - self.points[rows], skills)
        follow(self.target, self.q)
        with torch.no_grad():
            target_q = self.run(self.target, states, skills, actions)[..., 0]
            following = self.run(self.value, self.states[rows + 1], skills)[:, 0]
        value = self.run(self.value, states, skills)[:, 0]
        q = self.run(self.q, states, skills, actions)[..., 0]
        weights = advantage_weights(target_q.amin(dim=0) - value.detach(), SKILL_TEMPERATURE)
        return (
            losses.value_loss(value, target_q, expectile=SKILL_EXPECTILE)
            + losses.critic_loss(q, reward, following, discount=self.settings.discount)
            + (weights * (self.run(self.low, states, skills) - actions).square().sum(dim=1)).mean()
        )

    def high_loss(self) -> Tensor:
        rows = self.any_rows()
        goals, subgoals = self.actor_goals(rows)
        here, goal, subgoal = self.points[rows], self.points[goals], self.points[subgoals]
        gained = (goal - here).norm(dim=1) - (goal - subgoal).norm(dim=1)
        error = self.run(self.high, self.states[rows], self.states[goals]) - _skill(subgoal - here)
        return (advantage_weights(gained, self.settings.alpha) * error.square().sum(dim=1)).mean()

    def act(self, states: Tensor, goals: Tensor) -> Tensor:
        return self.run(self.low, states, _skill(self.run(self.high, states, goals)))


def _skill(moves: Tensor) -> Tensor:
    """Return directions whose entries are as large as a standardised state's."""
    return functional.normalize(moves, dim=-1) * LATENT_SIZE**0.5
