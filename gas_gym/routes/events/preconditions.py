"""Learning when an event is possible, by telling recorded events from proposed ones."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.config import GASConfig
from gas_gym.data.sampling import normal, uniform, weighted
from gas_gym.networks.trainer import Trainer
from gas_gym.routes.events.successors import Successors
from gas_gym.routes.events.templates import as_states, twin_columns

_UPDATES = 2500
# Of the proposals: those that take a twin's place, and those in which an object stays.
_SWAPPED, _IDLE = 0.1, 0.25
# Of a column's range. Without it, the model would learn the recorded arrangements by heart.
_JITTER = 0.015


class PreconditionTrainer(Trainer):
    name = "events"
    stream = 7
    weight_decay = 0.02

    def __init__(self, successors: Successors, config: GASConfig, seed: int) -> None:
        # A run whose policy is cut short by hand is a trial.
        steps = max(1, min(round(_UPDATES * config.effort**0.5), config.policy_steps or _UPDATES))
        config = GASConfig(learning_rate=3e-3)
        device = successors.keeps.device
        super().__init__(
            successors.network, nn.Module(), config, steps=steps, seed=seed, device=device
        )
        self.successors, owners = successors, successors.owners
        poses = successors.poses.cpu().numpy()
        self.before, self.after = (
            torch.from_numpy(as_states(each.cpu().numpy(), poses, owners)).to(device)
            for each in (successors.before, successors.after)
        )
        self.moved = (
            successors.gaps(successors.units(self.before), successors.units(self.after)) > 0
        )
        _, labels, counts = self.moved.unique(dim=0, return_inverse=True, return_counts=True)
        # A rare kind of event must still be proposed often enough to be judged.
        self.cumulative_weights = counts[labels].double().rsqrt().cumsum(dim=0)
        self.by_kind, self.kind_sizes = labels.argsort(stable=True), counts[labels]
        self.kind_starts = (counts.cumsum(dim=0) - counts)[labels]
        self.owners = torch.from_numpy(owners.clip(0)).to(device)
        self.flips = successors.by_column @ successors.switches > 0
        pairs = twin_columns(owners, successors.switches.cpu().numpy() > 0)
        swaps = np.tile(np.arange(len(owners)), (max(1, len(pairs)), 1))
        for swap, (first, second) in zip(swaps, pairs, strict=False):
            swap[first], swap[second] = second, first
        self.swaps, self.swapped_share = torch.from_numpy(swaps).to(device), _SWAPPED * bool(pairs)
        low, high = self.before.aminmax(dim=0)
        self.jitter = (high - low) * ~self.flips * _JITTER
        self.jitter[list(successors.tdr.encoding.categories)] = 0

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        """Draw recorded events, each followed by a proposed one from the same arrangement."""

        def draw(counts: Tensor | int, size: int) -> Tensor:
            return (uniform((*shape, size), generator) * counts).long()

        def some(share: float, size: int = 1) -> Tensor:
            return uniform((*shape, size), generator) < share

        count, objects = self.moved.shape
        rows, anywhere = draw(count, 1), draw(count, objects)
        # Each switch is set as in some other event of the kind. What the event needs stays true.
        alike = self.by_kind[self.kind_starts[rows] + draw(self.kind_sizes[rows], objects)]
        models = weighted(self.cumulative_weights, (*shape, 1), generator)
        # A goal may want each object anywhere. A recorded event leaves them as they go together.
        sources = torch.where(some(0.5), anywhere, models)
        # An event of several objects must not pass for one in which some of them barely move.
        is_joint = self.moved.sum(dim=1)[models] > 1
        sources = torch.where(is_joint & some(_IDLE, objects), rows, sources)
        # Chance alone would seldom propose a twin's place.
        swaps = torch.where(
            some(self.swapped_share), self.swaps[draw(len(self.swaps), 1)[..., 0]], -1
        )
        noise = normal((*shape, 2, len(self.jitter)), generator) * self.jitter
        return rows[..., 0], alike.repeat(1, 2, 1), models[..., 0], sources, swaps, noise

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        rows, switches, models, sources, swaps, noise = batch
        successors, (shift, noise) = self.successors, noise.repeat(2, 1, 1).unbind(dim=1)
        before = self.before.gather(0, switches[:, self.owners])
        before = torch.where(self.flips, before, self.before[rows].repeat(2, 1) + shift)
        elsewhere = self.after.gather(0, sources[:, self.owners])
        proposed = torch.where(
            swaps < 0, elsewhere, self.before[rows].gather(1, swaps.clamp_min(0))
        )
        placed = torch.cat([self.after[rows], proposed]) + noise
        moved = self.moved[torch.cat([rows, models])].float() @ successors.by_column.T > 0
        after = torch.where(self.flips, successors.low + successors.high - before, placed)
        after = torch.where(moved, after, before)
        real, fake = successors.log_odds(
            before, after, *map(successors.units, (before, after))
        ).chunk(2)
        return {
            "precondition_loss": (functional.softplus(-real) + functional.softplus(fake)).mean()
        }
