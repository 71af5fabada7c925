"""TD-aware subgoal sampling: each row heads for the state `H` away in ψ, however late."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from gas_gym._kernels.distance import distances
from gas_gym.config import GASConfig
from gas_gym.data.sampling import Trajectories, geometric
from gas_gym.paper.te_filter import subgoal_rows
from gas_gym.torch_utils import on_device
from gas_gym.utils.types import Floats


class Subgoals(Protocol):
    embeddings: Tensor

    def speeds(self, rows: Tensor) -> Tensor:
        """Return how fast each row goes to its subgoal: at best about 1."""

    def draw_moves(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        """Return the move in ψ from each row to a subgoal."""

    def draw_targets(
        self, rows: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each subgoal's row, the axes of ψ that count, and whether to stay there."""


def speed_weights(subgoals: Subgoals, rows: Tensor, power: float) -> Tensor:
    """Return the running total of the rows' speeds, each raised to `power`."""
    speeds = torch.cat([subgoals.speeds(block) for block in rows.split(65536)])
    return speeds.double().pow_(power).cumsum_(dim=0)


class HorizonSubgoals:
    """The first state `H` away, or one at a geometric offset if that is sooner."""

    def __init__(self, data: Trajectories, embeddings: Floats, config: GASConfig) -> None:
        assert config.horizon and config.policy_discount
        device, self.discount = data.states.device, config.policy_discount
        self.embeddings = on_device(embeddings, device)
        rows = subgoal_rows(embeddings, data.episode_ends, config.horizon)
        self.rows = torch.from_numpy(rows).to(device)
        gaps = distances(embeddings, np.arange(len(rows)), rows)
        self.gaps = torch.from_numpy(gaps).to(device)

    def speeds(self, rows: Tensor) -> Tensor:
        return (self.gaps[rows] / (self.rows[rows] - rows)).clamp(1e-3, 1.2)

    def draw_targets(
        self, rows: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        sooner = rows + geometric(self.discount, rows.shape, generator)
        always = torch.ones_like(rows, dtype=torch.bool)
        return torch.minimum(self.rows[rows], sooner), always[..., None], ~always

    def draw_moves(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        return self.embeddings[self.draw_targets(rows, generator)[0]] - self.embeddings[rows]
