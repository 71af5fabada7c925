"""Stage 1: learning ψ, the temporal distance representation."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from gas_gym.config import GASConfig
from gas_gym.data.sampling import Trajectories, choose, geometric, uniform
from gas_gym.torch_utils import seeded
from gas_gym.training.trainers.base import HELD_OUT_ROWS, Trainer
from gas_gym.training.trainers.losses import latent_distance, stretch_loss, tdr_loss

SAME_TRAJECTORY_SHARE = 0.625
_NEAR_CANDIDATES = 256


class TDRTrainer(Trainer):
    """Regresses ‖ψ(s) - ψ(g)‖ on the fewest steps from s to g."""

    name = "TDR"
    stream = 1

    def __init__(self, tdr: nn.Module, data: Trajectories, config: GASConfig, seed: int) -> None:
        assert config.tdr_steps and config.discount and config.tdr_expectile
        device = data.states.device
        super().__init__(tdr, tdr, config, steps=config.tdr_steps, seed=seed, device=device)
        self.data, self.discount, self.expectile = data, config.discount, config.tdr_expectile

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        return self._draw(self.data, shape, generator)

    def _draw(
        self, data: Trajectories, shape: tuple[int, ...], generator: torch.Generator
    ) -> tuple[Tensor, ...]:
        rows = choose(data.rows, shape, generator)
        later = data.later(rows, geometric(self.discount, shape, generator))
        anywhere = choose(data.rows, shape, generator)
        goals = torch.where(uniform(shape, generator) < SAME_TRAJECTORY_SHARE, later, anywhere)
        return rows, goals, uniform(shape, generator)

    @torch.no_grad()
    def held_out_loss(self) -> float:
        held_out = replace(self.data, rows=self.data.held_out_rows)
        batch = self._draw(held_out, (HELD_OUT_ROWS,), seeded(self.seed, device=self.device))
        return float(sum(self.compute_losses(*batch).values()))

    def states(self, rows: Tensor) -> Tensor:
        return self.data.states[rows]

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        rows, goals, draws = batch
        config = self.config
        states = self.states(torch.cat([rows, goals, rows + 1]))
        with torch.no_grad():
            target_here, target_goal, target_next = self.target(states, self.hidden_dtype).chunk(
                3, dim=1
            )
        needed = states if config.stretch_penalty else states[: 2 * len(rows)]
        here, goal, *following = self.networks(needed, self.hidden_dtype).split(len(rows), dim=1)

        def towards(chosen: Tensor | slice) -> Tensor:
            return tdr_loss(
                latent_distance(here, goal[:, chosen]),
                latent_distance(target_here, target_goal[:, chosen]),
                latent_distance(target_next, target_goal[:, chosen]),
                rows == goals[chosen],
                discount=self.discount,
                expectile=self.expectile,
            )

        losses = {"tdr_loss": towards(slice(None))}
        if config.near_goals:
            near = _near_goals(target_here[0], target_goal[0], draws)
            losses["near_loss"] = config.near_goals * towards(near)
        if following:
            stretch = stretch_loss(latent_distance(here, following[0]))
            losses["stretch_loss"] = config.stretch_penalty * stretch
        return losses


def _near_goals(here: Tensor, goals: Tensor, draws: Tensor) -> Tensor:
    """Draw a second goal for each row from the batch, favouring those that ψ puts close by.

    Two places on either side of a wall are pushed apart only when they are paired, and goals drawn
    from all the data almost never pair them.
    """
    distance = torch.cdist(here, goals[:_NEAR_CANDIDATES])
    weights = (distance - 1.5).sign_().relu_().div_((distance + 2).pow_(3)).add_(1e-12)
    cumulative = weights.cumsum(dim=1)
    chosen = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])[:, 0]
    return chosen.clamp_max(weights.shape[1] - 1)  # A diverged ψ must last until it is reported.
