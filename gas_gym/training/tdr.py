"""Stage 1: learning ψ, the temporal distance representation."""

import torch
from torch import Tensor

from gas_gym.config import GASConfig
from gas_gym.data.sampling import Trajectories, choose, geometric, uniform
from gas_gym.encoder import Encoder
from gas_gym.training.losses import latent_distance, stretch_loss, tdr_loss
from gas_gym.training.loop import Trainer

SAME_TRAJECTORY_SHARE = 0.625


class TDRTrainer(Trainer):
    """Regresses ‖ψ(s) - ψ(g)‖ on the fewest steps from s to g."""

    name = "TDR"
    stream = 1

    def __init__(self, encoder: Encoder, data: Trajectories, config: GASConfig, seed: int) -> None:
        assert config.tdr_steps is not None and config.discount is not None
        device = data.states.device
        super().__init__(encoder, encoder, config, steps=config.tdr_steps, seed=seed, device=device)
        self.data, self.discount = data, config.discount
        # Rounding a distant point's ψ would drown the one-step differences that TD learns from.
        self.hidden_dtype = torch.float32

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        rows = choose(self.data.rows, shape, generator)
        later = self.data.later(rows, geometric(self.discount, shape, generator))
        anywhere = choose(self.data.rows, shape, generator)
        return rows, torch.where(uniform(shape, generator) < SAME_TRAJECTORY_SHARE, later, anywhere)

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        rows, goals = batch
        config = self.config
        states = self.data.states[torch.cat([rows, goals, rows + 1])]
        with torch.no_grad():
            slow_here, slow_goal, slow_next = self.target(states, self.hidden_dtype).chunk(3, dim=1)
        needed = states if config.stretch_penalty else states[: 2 * len(rows)]
        here, goal, *following = self.networks(needed, self.hidden_dtype).split(len(rows), dim=1)
        losses = {
            "tdr_loss": tdr_loss(
                latent_distance(here, goal),
                latent_distance(slow_here, slow_goal),
                latent_distance(slow_next, slow_goal),
                rows == goals,
                discount=self.discount,
                expectile=config.tdr_expectile,
            )
        }
        if following:
            stretch = stretch_loss(latent_distance(here, following[0]))
            losses["stretch_loss"] = config.stretch_penalty * stretch
        return losses
