"""The two learners: ψ, then the low-level policy."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.plain.networks import follow, mlp
from gas_gym import GASConfig


class _Learner:
    def __init__(self, episode_ends: np.ndarray, config: GASConfig, device: str) -> None:
        self.config, self.device, self.random = config, device, np.random.default_rng(0)
        self.last_rows = np.repeat(episode_ends - 1, np.diff(episode_ends, prepend=0))
        self.rows = np.flatnonzero(np.arange(len(self.last_rows)) < self.last_rows)

    def _draw_rows(self) -> np.ndarray:
        return self.rows[self.random.integers(len(self.rows), size=self.config.batch_size)]

    def _later(self, rows: np.ndarray, discount: float) -> np.ndarray:
        offsets = self.random.geometric(1 - discount, len(rows))
        return np.minimum(rows + offsets, self.last_rows[rows])

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.device)


def _expectile_loss(error: Tensor, sign: Tensor, expectile: float) -> Tensor:
    return (torch.where(sign < 0, 1 - expectile, expectile) * error**2).mean()


def _value(here: Tensor, goal: Tensor) -> Tensor:
    return -((here - goal) ** 2).sum(dim=-1).clamp_min(1e-6).sqrt()


class TDR(_Learner):
    """Two encoders, of which the first is ψ."""

    def __init__(
        self, states: np.ndarray, episode_ends: np.ndarray, config: GASConfig, device: str = "cpu"
    ) -> None:
        super().__init__(episode_ends, config, device)
        self.states = states
        sizes = states.shape[1], config.tdr_width, config.depth, config.latent_size
        self.encoders = nn.ModuleList([mlp(*sizes), mlp(*sizes)]).to(device)
        self.targets = deepcopy(self.encoders).requires_grad_(False)
        self.optimiser = torch.optim.Adam(self.encoders.parameters(), config.learning_rate)

    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the states and of their goals."""
        rows = self._draw_rows()
        same_trajectory = self.random.random(len(rows)) < 0.625
        later = self._later(rows, self.config.discount)
        return rows, np.where(same_trajectory, later, self._draw_rows())

    def update(self, rows: np.ndarray, goal_rows: np.ndarray) -> dict[str, Tensor]:
        config = self.config
        states, following, goals = (
            self._tensor(self.states[each]) for each in (rows, rows + 1, goal_rows)
        )
        away = self._tensor(rows != goal_rows)
        with torch.no_grad():
            backups, values = [], []
            for target in self.targets:
                goal = target(goals)
                backups.append(away * (-1 + config.discount * _value(target(following), goal)))
                values.append(_value(target(states), goal))
            advantage = torch.minimum(*backups) - (values[0] + values[1]) / 2
        loss = sum(
            _expectile_loss(
                backup - _value(psi(states), psi(goals)), advantage, config.tdr_expectile
            )
            for psi, backup in zip(self.encoders, backups, strict=True)
        )
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        follow(self.targets, self.encoders, config.target_rate)
        return {"tdr_loss": loss.detach()}


class Policy(_Learner):
    """An actor, with IQL's value and two critics, over embeddings that are computed once."""

    def __init__(
        self,
        states: np.ndarray,
        actions: np.ndarray,
        episode_ends: np.ndarray,
        embeddings: np.ndarray,
        subgoal_rows: np.ndarray,
        config: GASConfig,
        device: str = "cpu",
    ) -> None:
        super().__init__(episode_ends, config, device)
        self.states, self.actions = states, actions
        self.embeddings, self.subgoal_rows = embeddings, subgoal_rows
        inputs, outputs = states.shape[1] + config.latent_size, actions.shape[1]
        hidden = config.critic_width, config.depth
        self.actor = mlp(inputs, config.policy_width, config.depth, outputs, actor=True).to(device)
        self.value = mlp(inputs, *hidden, 1).to(device)
        self.critics = nn.ModuleList([mlp(inputs + outputs, *hidden, 1) for _ in "12"]).to(device)
        self.targets = deepcopy(self.critics).requires_grad_(False)
        learned = nn.ModuleList([self.actor, self.value, self.critics])
        self.optimiser = torch.optim.Adam(learned.parameters(), config.learning_rate)

    def sample(self) -> tuple[np.ndarray, ...]:
        """Return the actor's rows and moves in ψ, then the critics'."""
        rows = self._draw_rows()
        sooner = self._later(rows, self.config.policy_discount)
        moves = self.embeddings[np.minimum(self.subgoal_rows[rows], sooner)] - self.embeddings[rows]
        return rows, moves, rows, self.random.standard_normal(moves.shape, np.float32)

    def update(
        self, actor_rows: np.ndarray, moves: np.ndarray, rows: np.ndarray, random_moves: np.ndarray
    ) -> dict[str, Tensor]:
        losses = self._critic_losses(rows, random_moves)
        actor_loss = self._actor_loss(actor_rows, moves)
        self.optimiser.zero_grad()
        sum(losses.values()).backward()
        actor_loss.backward(inputs=list(self.actor.parameters()))
        self.optimiser.step()
        follow(self.targets, self.critics, self.config.target_rate)
        return {name: loss.detach() for name, loss in (losses | {"actor_loss": actor_loss}).items()}

    def _critic_losses(self, rows: np.ndarray, moves: np.ndarray) -> dict[str, Tensor]:
        config, direction = self.config, functional.normalize(self._tensor(moves), dim=-1)
        made = self._tensor(self.embeddings[rows + 1] - self.embeddings[rows])
        reward = (made * direction).sum(1)
        here, following = (
            torch.cat([self._tensor(self.states[each]), direction], 1) for each in (rows, rows + 1)
        )
        taken = torch.cat([here, self._tensor(self.actions[rows])], 1)
        with torch.no_grad():
            target_q = torch.minimum(*(target(taken)[:, 0] for target in self.targets))
            backup = reward + config.policy_discount * self.value(following)[:, 0]
        error = target_q - self.value(here)[:, 0]
        return {
            "value_loss": _expectile_loss(error, error, config.iql_expectile),
            "critic_loss": sum(((q(taken)[:, 0] - backup) ** 2).mean() for q in self.critics),
        }

    def _actor_loss(self, rows: np.ndarray, moves: np.ndarray) -> Tensor:
        direction = functional.normalize(self._tensor(moves), dim=-1)
        here = torch.cat([self._tensor(self.states[rows]), direction], 1)
        mean = self.actor(here)
        chosen = torch.cat([here, mean.clamp(-1, 1)], 1)
        q = torch.minimum(*(critic(chosen)[:, 0] for critic in self.critics))
        cloning = 0.5 * ((mean - self._tensor(self.actions[rows])) ** 2).sum(1)
        return -q.mean() / q.abs().mean().detach() + self.config.alpha * cloning.mean()
