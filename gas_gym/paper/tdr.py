"""ψ, the temporal distance representation (TDR): ‖ψ(s) - ψ(g)‖ is the steps from s to g."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gas_gym.config import GASConfig, fill
from gas_gym.data.sampling import Trajectories, choose, geometric, uniform
from gas_gym.networks.trainer import HELD_OUT_ROWS, Trainer, scaled_updates
from gas_gym.torch_utils import seeded

SAME_TRAJECTORY_SHARE = 0.625
_NEAR_CANDIDATES = 256


def latent_distance(a: Tensor, b: Tensor) -> Tensor:
    """Return ‖a - b‖ over the last axis, with a finite gradient where a equals b."""
    return torch.linalg.vector_norm(a - b, dim=-1).clamp_min(1e-3)


def expectile_loss(error: Tensor, sign: Tensor, expectile: float) -> Tensor:
    """Return error², weighted by `expectile` where sign ≥ 0 and by 1 - `expectile` elsewhere."""
    return torch.where(sign < 0, 1 - expectile, expectile) * error.square()


def tdr_loss(
    distance: Tensor,
    target_distance: Tensor,
    target_next_distance: Tensor,
    at_goal: Tensor,
    *,
    discount: float,
    expectile: float,
) -> Tensor:
    """Return the expectile TD loss on V(s, g) = -‖ψ(s) - ψ(g)‖, summed over the encoders.

    With an axis of goals before the batch's, there is a loss for each.

    Args:
        distance: From s to g by each encoder, shape (encoders, batch).
        target_distance: The same by the target networks.
        target_next_distance: From s' to g by those networks.
        at_goal: Whether s and g are the same row, shape (batch,).
    """
    backup = (-1 - discount * target_next_distance.detach()) * ~at_goal
    advantage = backup.amin(dim=0) + target_distance.detach().mean(dim=0)
    return expectile_loss(backup + distance, advantage, expectile).mean(dim=-1).sum(dim=0)


def stretch_loss(step_distance: Tensor) -> Tensor:
    """Penalise single steps longer than 1. `step_distance` has shape (encoders, batch)."""
    return (step_distance - 1).relu().square().mean(dim=1).sum()


def tdr_settings(config: GASConfig, data: Trajectories, *, extent: float, inputs: int) -> GASConfig:
    """Size ψ for a world `extent` steps across, described by this many `inputs`."""
    updates = 1.5 * min(inputs, 4) * extent + 600 * inputs
    return fill(
        config,
        arrival=2.0,
        tdr_expectile=0.95,
        near_goals=5.0,
        discount=round(1 - 1 / float(np.clip(extent, 100, 200)), 4),
        tdr_width=128 if inputs <= 12 else 256,
        tdr_steps=scaled_updates(np.clip(updates, 4000, 30_000), config, data),
    )


class TDRTrainer(Trainer):
    """Regresses ‖ψ(s) - ψ(g)‖ on the fewest steps from s to g."""

    name = "TDR"
    stream = 1
    networks: Any
    """With `inputs` and `points`, as `TDR` has."""
    target: Any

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
        return float(sum(self.compute_losses(*self.prepare(*batch)).values()))

    def states(self, rows: Tensor) -> Tensor:
        return self.data.states.index_select(0, rows)

    def prepare(self, *batch: Tensor) -> tuple[Tensor, ...]:
        rows, goals, _ = batch
        inputs = self.networks.inputs(self.states(torch.cat([rows, goals, rows + 1])))
        return *batch, *inputs.chunk(3)

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        (rows, goals, draws, *parts), config = batch, self.config
        inputs, count = torch.cat(parts), len(rows)
        with torch.no_grad():
            target = self.target.points(inputs, self.hidden_dtype).unflatten(1, (3, count))
        needed = inputs if config.stretch_penalty else inputs[: 2 * count]
        here, goal, *following = self.networks.points(needed, self.hidden_dtype).split(count, dim=1)
        # Each row has a goal of its own, and may take a near one too.
        chosen = torch.arange(count, device=self.device)[None]
        if config.near_goals:
            chosen = torch.vstack([chosen, _near_goals(target[0, 0], target[0, 1], draws)])

        def pick(points: Tensor) -> Tensor:
            return points.index_select(1, chosen.flatten()).unflatten(1, chosen.shape)

        now, after = latent_distance(target[:, ::2, None], pick(target[:, 1])[:, None]).unbind(1)
        own, *near = tdr_loss(
            latent_distance(here[:, None], pick(goal)),
            now,
            after,
            rows == goals[chosen],
            discount=self.discount,
            expectile=self.expectile,
        )
        losses = {"tdr_loss": own}
        if near:
            losses["near_loss"] = config.near_goals * near[0]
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
