"""What the baselines share. Their losses and goals are those of OGBench (Park et al., 2025).

They get what helps a short run of GAS too: standardised inputs, its network sizes, batches of 256,
bfloat16 where it is fast, a quick target rate, and Adam at 1e-3 decaying over the second half.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gas_gym import Dataset
from gas_gym.data.sampling import Trajectories, choose, geometric, uniform
from gas_gym.networks.mlp import StackedMLP
from gas_gym.paper.ddpg_bc import ddpg_bc_loss
from gas_gym.torch_utils import fastest_precision, seeded

BATCH = (256,)
ACTOR_WIDTH, CRITIC_WIDTH = 256, 128
SUBGOAL_STEPS = 25
# No critic here depends on its actor, so the actors wait for the critic's final form.
CRITIC_SHARE = 0.65
# Values run to a hundred, which small weights would take long to reach.
GAIN = 10.0
CPU = torch.device("cpu")


def minimise(loss: Callable[[], Tensor], networks: nn.Module, seconds: float) -> int:
    """Update until the processor time is up, and return how often."""
    optimiser = torch.optim.Adam(networks.parameters(), fused=True)
    start, updates = time.process_time(), 0
    while (left := 1 - (time.process_time() - start) / seconds) > 0:
        optimiser.param_groups[0]["lr"] = 1e-3 * min(1, 2 * left)
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        updates += 1
    return updates


class Settings(NamedTuple):
    """What OGBench tunes for each dataset."""

    alpha: float = 3.0
    """The weight of cloning in DDPG+BC, or the temperature of advantage weighting."""
    discount: float = 0.99
    random_actor_goals: float = 0.0


def advantage_weights(advantage: Tensor, temperature: float) -> Tensor:
    return (temperature * advantage).exp().clamp_max(100)


def follow(target: nn.Module, online: nn.Module) -> None:
    with torch.no_grad():
        torch._foreach_lerp_([*target.parameters()], [*online.parameters()], 0.05)


class Baseline:
    """The data, its scaling and SB3's `predict`. Actions are taken to lie in [-1, 1]."""

    def __init__(self, dataset: Dataset, seed: int, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()
        states = np.asarray(dataset.observations, np.float32)
        goals = states if dataset.achieved_goals is None else dataset.achieved_goals
        self.scalings = [(each.mean(axis=0), each.std(axis=0) + 1e-3) for each in (states, goals)]
        self.states, self.goals = self.scaled(states, goals)
        self.data = Trajectories.split(states, dataset.actions, dataset.episode_ends, 0, CPU)
        self.random, self.dtype = seeded(seed), getattr(torch, fastest_precision(CPU))
        self.state_size, self.action_size = states.shape[1], dataset.actions.shape[1]

    def scaled(self, states: np.ndarray, goals: np.ndarray) -> list[Tensor]:
        return [
            torch.tensor((values - mean) / spread, dtype=torch.float32)
            for values, (mean, spread) in zip((states, goals), self.scalings, strict=True)
        ]

    def network(self, inputs: int, outputs: int, *, members: int = 1, critic: bool) -> StackedMLP:
        sizes = [inputs, *[CRITIC_WIDTH if critic else ACTOR_WIDTH] * 3, outputs]
        # A value that starts as noise would take long to show what an action adds to it.
        last = 0.001 if critic and outputs == 1 else 1.0
        return StackedMLP(
            members, sizes, self.random, layer_norm=critic, last_scale=last, spread=1.0
        )

    def run(self, network: nn.Module, *inputs: Tensor) -> Tensor:
        return network(torch.cat(inputs, dim=-1), self.dtype).squeeze(0)

    def any_rows(self) -> Tensor:
        return choose(self.data.rows, BATCH, self.random)

    def future_rows(self, rows: Tensor) -> Tensor:
        """Draw a later row of each one's episode, uniformly."""
        return rows + 1 + (uniform(BATCH, self.random) * (self.data.last_rows[rows] - rows)).long()

    def soon_rows(self, rows: Tensor) -> Tensor:
        return self.data.later(rows, geometric(self.settings.discount, BATCH, self.random))

    def value_goals(self, rows: Tensor) -> Tensor:
        """Draw the row itself, a later one or any, two, five and three times in ten."""
        draws = uniform(BATCH, self.random)
        others = torch.where(draws < 0.7, self.soon_rows(rows), self.any_rows())
        return torch.where(draws < 0.2, rows, others)

    def actor_goals(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Draw each row's goal, and give its subgoal, which never lies past it."""
        near, future = self.data.later(rows, SUBGOAL_STEPS), self.future_rows(rows)
        anywhere = uniform(BATCH, self.random) < self.settings.random_actor_goals
        goals = torch.where(anywhere, self.any_rows(), future)
        return goals, torch.where(anywhere, near, torch.minimum(near, future))

    def learn(self, seconds: float) -> int:
        """Train for this long, and return the number of updates."""
        raise NotImplementedError

    def act(self, states: Tensor, goals: Tensor) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def predict(self, observation: Any, **_: Any) -> tuple[np.ndarray, None]:
        inputs = self.scaled(observation["observation"], observation["desired_goal"])
        return self.act(*inputs).clamp(-1, 1).numpy(), None


class ActorCritic(Baseline):
    """A critic, then one actor that DDPG+BC extracts from it."""

    def new_critic(self) -> nn.ModuleDict:
        raise NotImplementedError

    def critic_loss(self) -> Tensor:
        raise NotImplementedError

    def q(self, states: Tensor, actions: Tensor, goals: Tensor) -> Tensor:
        """Return each critic's values, shape (critics, batch)."""
        raise NotImplementedError

    def learn(self, seconds: float) -> int:
        self.critic = self.new_critic()
        self.actor = self.network(2 * self.state_size, self.action_size, critic=False)
        updates = minimise(self.critic_loss, self.critic, CRITIC_SHARE * seconds)
        self.critic.requires_grad_(False)
        return updates + minimise(self.actor_loss, self.actor, (1 - CRITIC_SHARE) * seconds)

    def actor_loss(self) -> Tensor:
        rows = self.any_rows()
        states, goals = self.states[rows], self.states[self.actor_goals(rows)[0]]
        actions = self.act(states, goals)
        cloning = (actions - self.data.actions[rows]).square().sum(dim=1) / 2
        q = self.q(states, actions.clamp(-1, 1), goals)
        return ddpg_bc_loss(q, cloning, alpha=self.settings.alpha)

    def act(self, states: Tensor, goals: Tensor) -> Tensor:
        return self.run(self.actor, states, goals)
