"""Teaching the features: rows a few steps apart lie close, and their gap tells the action."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gas_gym.config import GASConfig
from gas_gym.data.sampling import Trajectories, choose, uniform
from gas_gym.encoders.learned.network import SensorNetwork
from gas_gym.encoders.learned.tracking import FEATURES
from gas_gym.networks.mlp import StackedMLP
from gas_gym.networks.trainer import Trainer
from gas_gym.preprocessing.actions import ActionScale
from gas_gym.torch_utils import seeded

_MOST_STEPS = 8
# Pictures come in groups from one stretch of the log, which light that drifts does not tell apart.
_GROUP, _STRETCH = 8, 100
_INVERSE_WEIGHT = 3.0
_MISSING = 0.2
_WARM_UP = 100


def contrastive_loss(here: Tensor, later: Tensor) -> Tensor:
    """Return the cross-entropy of matching each row of `here` to its own of `later`, both ways."""
    squares = here.square().sum(dim=1)[:, None] + later.square().sum(dim=1) - 2 * here @ later.T
    logits = -(squares.clamp_min(0) + 0.05).sqrt()
    return ((logits.logsumexp(0) + logits.logsumexp(1)) / 2 - logits.diagonal()).mean()


class SensorTrainer(Trainer):
    name = "encoder"
    stream = 13
    fixed = False
    rate_factor, weight_decay = 3.0, 0.1

    def __init__(
        self,
        network: SensorNetwork,
        read: Callable[[Tensor], list[Tensor]],
        goal_entry: int,
        data: Trajectories,
        actions: ActionScale,
        config: GASConfig,
        seed: int,
        *,
        grouped: bool,
    ) -> None:
        self.group_size = _GROUP if grouped else 1
        assert config.encoder_steps
        self.network, self.read, self.goal_entry, self.data = network, read, goal_entry, data
        taken = actions.encode(data.actions)
        self.taken = (taken - taken.mean(dim=0)) / taken.var(dim=0).mean().sqrt().clamp_min(1e-6)
        sizes = [2 * FEATURES, 128, 128, actions.size]
        self.inverse = StackedMLP(1, sizes, seeded(seed, self.stream), layer_norm=False)
        networks, device = nn.ModuleList([network, self.inverse]), data.rows.device
        steps = config.encoder_steps
        super().__init__(networks, nn.Module(), config, steps=steps, seed=seed, device=device)

    def _learning_rate(self) -> float:
        return super()._learning_rate() * min(1, (1 + self.done) / min(_WARM_UP, self.steps))

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        pool, groups = self.data.rows, (shape[0], math.ceil(shape[1] / self.group_size))
        centres = choose(torch.arange(len(pool), device=self.device), groups, generator)
        offsets = (_STRETCH * (2 * uniform(shape, generator) - 1)).long()
        rows = pool[
            (centres.repeat_interleave(self.group_size, 1)[:, : shape[1]] + offsets) % len(pool)
        ]
        # A third are one step apart, and the rest spread evenly in the logarithm.
        steps = (_MOST_STEPS ** (1.25 * uniform(shape, generator) - 0.25)).round().clamp_min(1)
        known = uniform((*shape, len(self.network.stems)), generator) > _MISSING
        known[..., self.goal_entry] = True
        return rows, self.data.later(rows, steps.long()), known

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        rows, later, known = batch
        known = torch.cat([torch.ones_like(known), known]).float()
        with torch.autocast(self.device.type, torch.bfloat16, self.hidden_dtype == torch.bfloat16):
            features = self.network(self.read(torch.cat([rows, later])), known)
        here, there = (3 * features.float()).chunk(2)
        pair = torch.cat([here / 4, (there - here) / (later - rows)[:, None].sqrt()], dim=1)
        errors = self.inverse(pair)[0] - self.taken[rows]
        return {
            "contrastive_loss": contrastive_loss(here, there),
            "inverse_loss": _INVERSE_WEIGHT * errors.square().mean(),
        }
