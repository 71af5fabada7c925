"""Learning when an event is possible, by telling recorded events from proposed ones."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.config import GASConfig
from gas_gym.data.sampling import uniform, weighted
from gas_gym.networks.chunks import X
from gas_gym.objects.successors import Successors
from gas_gym.objects.templates import as_states
from gas_gym.training.trainers.base import Trainer

_UPDATES = X("JSTEPS", 1000)
# Of a column's range. Without it, the judge would learn the recorded arrangements by heart.
_JITTER = X("JJ", 0.015)
_SWITCH_JITTER = X("JS", 0.15)


class JudgeTrainer(Trainer):
    name = "events"
    stream = 7

    def __init__(self, successors: Successors, config: GASConfig, seed: int) -> None:
        steps = max(1, min(round(_UPDATES * config.effort**0.5), config.tdr_steps or _UPDATES))
        config = config.replace(batch_size=256, learning_rate=3e-3, decay_learning_rate=True)
        device = successors.keeps.device
        super().__init__(successors.network, nn.Module(), config, steps=steps, seed=seed, device=device)
        for group in self.optimizer.param_groups:
            group["weight_decay"], group["decoupled_weight_decay"] = X("JWD", 0.1), True
        self.successors, owners = successors, successors.owners
        poses = successors.poses.cpu().numpy()
        self.before, self.after = (
            torch.from_numpy(as_states(each.cpu().numpy(), poses, owners)).to(device)
            for each in (successors.before, successors.after)
        )
        self.moved = successors.gaps(successors.units(self.before), successors.units(self.after)) > 0
        _, labels, counts = self.moved.unique(dim=0, return_inverse=True, return_counts=True)
        # A rare kind of event must still be proposed often enough to be judged.
        self.cumulative_weights = counts[labels].double().rsqrt().cumsum(dim=0)
        self.owners = torch.from_numpy(owners.clip(0)).to(device)
        self.flips = successors.by_column @ successors.switches > 0
        low, high = self.before.aminmax(dim=0)
        self.jitter = (high - low) * torch.where(self.flips, _SWITCH_JITTER, _JITTER)
        self.jitter[list(successors.tdr.encoding.categories)] = 0

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        count, objects = len(self.before), self.moved.shape[1]
        rows = (uniform(shape, generator) * count).long()
        models = weighted(self.cumulative_weights, shape, generator)
        # A goal may want each object anywhere, while a recorded event leaves them as they go together.
        anywhere = (uniform((*shape, objects), generator) * count).long()
        sources = torch.where(uniform((*shape, 1), generator) < 0.5, anywhere, models[..., None])
        noise = torch.randn((*shape, 2, len(self.jitter)), generator=generator, device=self.device)
        return rows, models, sources, noise * self.jitter

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        rows, models, sources, noise = batch
        successors, before = self.successors, self.before[rows]
        placed = self.after.gather(0, sources[:, self.owners])
        proposed = torch.where(self.flips, successors.low + successors.high - before, placed)
        moved = torch.cat([self.moved[rows], self.moved[models]]).float() @ successors.by_column.T > 0
        before, noise = before.repeat(2, 1), noise.repeat(2, 1, 1)
        after = torch.cat([self.after[rows], proposed]) + torch.where(self.flips, noise[:, 0], noise[:, 1])
        before = before + noise[:, 0]
        after = torch.where(moved, after, before)
        real, fake = successors.log_odds(before, after, *map(successors.units, (before, after))).chunk(2)
        return {"judge_loss": (functional.softplus(-real) + functional.softplus(fake)).mean()}
