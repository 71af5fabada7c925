"""What the trainers share: the optimiser, the target networks, the schedule and the loop."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from gas_gym.config import GASConfig
from gas_gym.data.sampling import Trajectories
from gas_gym.errors import GASDivergedError
from gas_gym.networks.capture import captured
from gas_gym.networks.distributed import SINGLE_PROCESS
from gas_gym.torch_utils import hidden_dtype, seeded
from gas_gym.utils.progress import progress

# Row numbers are drawn for this many updates at once, and losses are read as often.
BLOCK = 100
_GROUP = 5
HELD_OUT_ROWS = 1024
# A held-out loss has levelled off if the last third of the updates took less than this share off.
_LEAST_GAIN = 0.02


def scaled_updates(
    count: float, config: GASConfig, data: Trajectories, most: float = np.inf
) -> int:
    """Scale a number of updates by the effort, and down for data that is soon learned by heart."""
    small = np.clip(np.sqrt(len(data.rows) * data.shares / 200_000), 0.3, 1)
    return max(1, round(round(min(count * small, most), -2) * config.effort))


def drift_loss(outputs: Tensor, before: Tensor) -> Tensor:
    """Hold a network that is being fine-tuned to what it gave `before`: a mean squared distance."""
    return (outputs - before).square().sum(dim=-1).mean()


class Held(NamedTuple):
    """Some inputs of a network, and the outputs that fine-tuning holds it to there."""

    network: nn.Module
    inputs: Tensor
    outputs: Tensor
    weight: float = 1.0


class Trainer(ABC):
    """Trains `networks` for `steps` updates. Its state is enough to carry on exactly."""

    name: str
    stream: int
    """Tells this trainer's random numbers from the others'."""
    fixed = True
    """Whether an update stays on the device. One that reads frames from the host does not."""
    rate_factor, weight_decay = 1.0, 0.0
    held: Sequence[Held] = ()
    """Each has equally many rows, of which every update draws a batch."""

    def __init__(
        self,
        networks: nn.Module,
        online: nn.Module,
        config: GASConfig,
        *,
        steps: int,
        seed: int,
        device: torch.device,
    ) -> None:
        self.networks = networks.to(device)
        self.target = deepcopy(online).requires_grad_(False)
        self.config, self.steps, self.seed, self.device = config, steps, seed, device
        self.hidden_dtype = hidden_dtype(config.precision)
        # A user's extractor may have frozen or unused weights.
        self.parameters: list[Tensor] = [p for p in networks.parameters() if p.requires_grad]
        self._target_parameters: list[Tensor] = list(self.target.parameters())
        self._online_parameters: list[Tensor] = list(online.parameters())
        self._follow = get_ema_multi_avg_fn(1 - config.target_rate)
        self.rate = torch.tensor(config.learning_rate, device=device)
        self.optimizer = (torch.optim.AdamW if self.weight_decay else torch.optim.Adam)(
            self.parameters,
            self.rate,
            weight_decay=self.weight_decay,
            fused=True,
            capturable=device.type == "cuda",
        )
        # Adam would make these at its first step, too late for a checkpoint or a CUDA graph.
        for each in self.parameters:
            self.optimizer.state[each] = {
                "step": torch.zeros((), device=device),
                "exp_avg": torch.zeros_like(each),
                "exp_avg_sq": torch.zeros_like(each),
            }
        self.group = SINGLE_PROCESS
        self.done = 0
        self.losses: dict[str, float] = {}
        self.best = torch.zeros(2)
        """The held-out loss at its last real gain, and the update that made it, if any."""

    @abstractmethod
    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        """Draw the row numbers for a block of updates, each of shape (updates, batch)."""

    def prepare(self, *batch: Tensor) -> tuple[Tensor, ...]:
        """Do the work on a batch that needs none of the weights being learned, row by row."""
        return batch

    @abstractmethod
    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        """Return the terms whose sum one update minimises, given a prepared batch."""

    def held_out_loss(self) -> float | None:
        """Return a loss on a fixed set of held-out rows, if one follows what is being learned."""
        return None

    def shorten_if_level(self) -> None:
        """Once the held-out loss levels off, make the updates so far the first half of the run.

        The second half is where the rate decays, so the run is then as if planned that short. It
        keeps at least half of its updates, since ψ's long distances settle later than its loss.
        """
        if 2 * self.done >= self.steps or (own := self.held_out_loss()) is None:
            return
        loss = self.group.average([torch.tensor(own, device=self.device)])[0].item()
        best, reached_at = self.best.tolist()
        if not reached_at or loss < (1 - _LEAST_GAIN) * best:
            self.best.copy_(torch.tensor([loss, self.done]))
        elif self.done >= max(1.5 * reached_at, self.steps / 4):
            self.steps = 2 * self.done

    def update(self, *batch: Tensor) -> dict[str, Tensor]:
        """Make one update. Its shapes are fixed, and it reads no value back from the device."""
        return self._descend(*self._prepare(*batch))

    def _prepare(self, *batch: Tensor) -> tuple[Tensor, ...]:
        return (*self.prepare(*batch[:-1]), batch[-1]) if self.held else self.prepare(*batch)

    def _descend(self, *prepared: Tensor) -> dict[str, Tensor]:
        with torch.enable_grad():
            losses = self.compute_losses(*prepared[: -1 if self.held else None])
            for network, inputs, outputs, weight in self.held:
                now = network(inputs[prepared[-1]], self.hidden_dtype)
                drift = weight * drift_loss(now, outputs[:, prepared[-1]])
                losses["hold_loss"] = losses.get("hold_loss", 0) + drift
            gradients = torch.autograd.grad(
                list(losses.values()), self.parameters, materialize_grads=True
            )
        for parameter, gradient in zip(self.parameters, self.group.average(gradients), strict=True):
            parameter.grad = gradient.contiguous()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self._target_parameters:
            self._follow(self._target_parameters, self._online_parameters, None)
        return {name: loss.detach() for name, loss in losses.items()}

    def draw_block(self, block: int) -> tuple[Tensor, ...]:
        """Draw this process's part of a block's batches. A checkpoint needs no generator."""
        generator = seeded(self.seed, self.stream, block, self.group.rank, device=self.device)
        batches = self.sample(shape := (BLOCK, self.group.split(self.config.batch_size)), generator)
        if not self.held:
            return batches
        count = len(self.held[0].inputs)
        return *batches, torch.randint(count, shape, generator=generator, device=self.device)

    def run(self) -> Iterator[bool]:
        """Update until done, yielding after each update whether its losses were just checked."""
        is_prepared = self.fixed and self.device.type == "cpu"
        update = self._descend if is_prepared else self.update
        for count, batch in enumerate(self._batches(is_prepared)):
            if self.fixed and self.device.type == "cuda" and not count:
                update = captured(self.update, batch, self.state().values())
            self.rate.fill_(self._learning_rate())
            losses = update(*batch)
            self.done += 1
            if checks := self.done % BLOCK == 0 or self.done == self.steps:
                self.losses = {name: loss.item() for name, loss in losses.items()}
                self.check_finite()
            yield checks

    def run_to_end(self, label: str = "", *, show: bool = False) -> None:
        """`run`, with no callbacks or checkpoints. With `show`, there is a progress bar."""
        with progress(label, self.steps, show=show) as advance:
            for _ in self.run():
                advance(1)

    def _batches(self, prepared: bool) -> Iterator[tuple[Tensor, ...]]:
        """Yield the batches that are left. Preparing several at once spares most calls."""
        first = self.done
        starts = itertools.count(first - first % _GROUP, _GROUP)
        for start in itertools.takewhile(lambda start: start < self.steps, starts):
            if start % BLOCK == 0 or start <= first:
                block = self.draw_block(start // BLOCK)
            size = min(_GROUP, self.steps - start)
            parts = [each[start % BLOCK :][:size] for each in block]
            if prepared:
                flat = self._prepare(*(each.flatten(0, 1) for each in parts))
                parts = [each.unflatten(0, (size, -1)) for each in flat]
            yield from list(zip(*parts, strict=True))[max(first - start, 0) :]

    def _learning_rate(self) -> float:
        left = 1 - self.done / self.steps
        decay = min(1.0, 2 * left) if self.config.decay_learning_rate else 1.0
        return self.config.learning_rate * self.rate_factor * decay

    def check_finite(self) -> None:
        """Raise if training has diverged."""
        # One value is read back, however many tensors there are.
        finite = torch.stack([tensor.sum() for tensor in self.state().values()]).isfinite().all()
        if not (finite and np.isfinite(list(self.losses.values())).all()):
            raise GASDivergedError(
                f"Training the {self.name} diverged by update {self.done}: its losses or weights "
                f"are not finite. Lower learning_rate (now {self.config.learning_rate:g}), or look "
                "for extreme values in the data. The last good checkpoint, if any, is kept."
            )

    def state(self) -> dict[str, Tensor]:
        """Return the live tensors that carrying on needs, by name."""
        tensors = self.networks.state_dict(prefix="networks.")
        tensors |= self.target.state_dict(prefix="target.")
        for index, moments in enumerate(self.optimizer.state.values()):
            tensors |= {f"adam.{index}.{name}": value for name, value in moments.items()}
        return tensors

    def restore(self, done: int, tensors: Mapping[str, Tensor]) -> None:
        """Carry on from what `state` returned after `done` updates."""
        for name, tensor in self.state().items():
            tensor.copy_(tensors[name])
        self.done = done
