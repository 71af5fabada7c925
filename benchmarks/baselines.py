"""GCBC and HIQL (Park et al., 2023), trained for a given time with OGBench's settings for them.

They get what helps a short run of GAS too: standardised inputs, its network sizes, batches of 256,
bfloat16 where it is fast, a quick target rate, and Adam at 1e-3 decaying over the second half.
"""

import time
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym import Dataset
from gas_gym.data.sampling import Trajectories, choose, geometric, uniform
from gas_gym.torch_layers.mlp import StackedMLP
from gas_gym.torch_utils import fastest_precision, seeded
from gas_gym.training.trainers.losses import expectile_loss

BATCH = (256,)
ACTOR_WIDTH, CRITIC_WIDTH = 256, 128
CPU = torch.device("cpu")


def minimise(loss: Callable[[], Tensor], networks: nn.Module, seconds: float) -> int:
    """Update until the time is up, and return how often."""
    optimiser = torch.optim.Adam(networks.parameters(), fused=True)
    start, updates = time.perf_counter(), 0
    while (left := 1 - (time.perf_counter() - start) / seconds) > 0:
        optimiser.param_groups[0]["lr"] = 1e-3 * min(1, 2 * left)
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        updates += 1
    return updates


class _Baseline:
    """The data, its scaling and SB3's `predict`. Actions are taken to lie in [-1, 1]."""

    def __init__(self, dataset: Dataset, seed: int) -> None:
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

    def network(self, extra: int, outputs: int, *, members: int = 1, critic: bool) -> StackedMLP:
        sizes = [self.state_size + extra, *[CRITIC_WIDTH if critic else ACTOR_WIDTH] * 3, outputs]
        return StackedMLP(members, sizes, self.random, layer_norm=critic, spread=1.0)

    def run(self, network: nn.Module, states: Tensor, extra: Tensor) -> Tensor:
        return network(torch.cat([states, extra], dim=-1), self.dtype).squeeze(0)

    def any_rows(self) -> Tensor:
        return choose(self.data.rows, BATCH, self.random)

    def future_rows(self, rows: Tensor) -> Tensor:
        """Draw a later row of each one's episode, uniformly."""
        return rows + 1 + (uniform(BATCH, self.random) * (self.data.last_rows[rows] - rows)).long()

    def act(self, states: Tensor, goals: Tensor) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def predict(self, observation: Any, **_: Any) -> tuple[np.ndarray, None]:
        inputs = self.scaled(observation["observation"], observation["desired_goal"])
        return self.act(*inputs).clamp(-1, 1).numpy(), None


class GCBC(_Baseline):
    """Clones actions, given a later state of the same trajectory."""

    def learn(self, seconds: float) -> int:
        self.actor = self.network(self.goals.shape[1], self.action_size, critic=False)

        def loss() -> Tensor:
            rows = self.any_rows()
            actions = self.act(self.states[rows], self.goals[self.future_rows(rows)])
            return functional.mse_loss(actions, self.data.actions[rows])

        return minimise(loss, self.actor, seconds)

    def act(self, states: Tensor, goals: Tensor) -> Tensor:
        return self.run(self.actor, states, goals)


class HIQLSettings(NamedTuple):
    discount: float = 0.99
    temperature: float = 3.0
    random_actor_goals: float = 0.0


class HIQL(_Baseline):
    """One value function, from which a subgoal policy and an action policy are extracted."""

    CODE_SIZE = 10
    SUBGOAL_STEPS = 25
    EXPECTILE = 0.7

    def __init__(self, dataset: Dataset, seed: int, settings: HIQLSettings) -> None:
        super().__init__(dataset, seed)
        self.settings = settings
        self.critic = nn.ModuleDict(
            {
                "code": self.network(self.state_size, self.CODE_SIZE, critic=True),
                "value": self.network(self.CODE_SIZE, 1, members=2, critic=True),
            }
        )
        self.target = deepcopy(self.critic).requires_grad_(False)
        self.high = self.network(self.state_size, self.CODE_SIZE, critic=False)
        self.low = self.network(self.CODE_SIZE, self.action_size, critic=False)

    def learn(self, seconds: float) -> int:
        # The value function does not depend on the policies, so they wait for its final form.
        updates = minimise(self.value_loss, self.critic, 0.65 * seconds)
        actors = nn.ModuleList([self.high, self.low])
        return updates + minimise(self.actor_loss, actors, 0.35 * seconds)

    def on_sphere(self, codes: Tensor) -> Tensor:
        return functional.normalize(codes, dim=-1) * self.CODE_SIZE**0.5

    def code(self, critic: nn.ModuleDict, rows: Tensor, goals: Tensor) -> Tensor:
        return self.on_sphere(self.run(critic["code"], self.states[rows], self.states[goals]))

    def value(self, critic: nn.ModuleDict, rows: Tensor, goals: Tensor) -> Tensor:
        codes = self.code(critic, rows, goals)
        return 10 * self.run(critic["value"], self.states[rows], codes)[..., 0]

    def value_loss(self) -> Tensor:
        rows, discount, draws = self.any_rows(), self.settings.discount, uniform(BATCH, self.random)
        later = self.data.later(rows, geometric(discount, BATCH, self.random))
        goals = torch.where(draws < 0.2, rows, torch.where(draws < 0.7, later, self.any_rows()))
        with torch.no_grad():
            torch._foreach_lerp_([*self.target.parameters()], [*self.critic.parameters()], 0.05)
            both = self.value(self.target, torch.cat([rows, rows + 1]), goals.repeat(2))
            here, following = both.chunk(2, dim=1)
            backup = (-1 + discount * following) * (rows != goals)
        errors = backup - self.value(self.critic, rows, goals)
        return expectile_loss(errors, backup.amin(dim=0) - here.mean(dim=0), self.EXPECTILE).mean()

    def actor_loss(self) -> Tensor:
        rows = self.any_rows()
        near, future = self.data.later(rows, self.SUBGOAL_STEPS), self.future_rows(rows)
        anywhere = uniform(BATCH, self.random) < self.settings.random_actor_goals
        goals = torch.where(anywhere, self.any_rows(), future)
        subgoals = torch.where(anywhere, near, torch.minimum(near, future))
        with torch.no_grad():
            before, after = (
                self.value(self.critic, torch.cat(starts), torch.cat([near, goals])).mean(dim=0)
                for starts in ([rows, rows], [rows + 1, subgoals])
            )
            weights = (self.settings.temperature * (after - before)).exp().clamp_max(100)
            given, wanted = self.code(
                self.critic, rows.repeat(2), torch.cat([near, subgoals])
            ).chunk(2)
        low = self.run(self.low, self.states[rows], given) - self.data.actions[rows]
        high = self.run(self.high, self.states[rows], self.states[goals]) - wanted
        return (weights * torch.cat([low.square().sum(dim=1), high.square().sum(dim=1)])).mean()

    def act(self, states: Tensor, goals: Tensor) -> Tensor:
        return self.run(self.low, states, self.on_sphere(self.run(self.high, states, goals)))
