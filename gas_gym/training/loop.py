"""What the two trainers share: the optimiser, the slow copies, the schedule and the loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from gas_gym.config import GASConfig
from gas_gym.errors import GASDivergedError

# Row numbers are drawn for this many updates at once, and losses are read as often.
BLOCK = 100


def seeded(*entropy: int, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a generator that depends on the given numbers alone."""
    seed = np.random.SeedSequence(entropy).generate_state(1)[0]
    return torch.Generator(device).manual_seed(int(seed))


class Trainer(ABC):
    """Trains `networks` for `steps` updates. Its state is enough to carry on exactly."""

    name: str
    stream: int
    """Tells this trainer's random numbers from the other's."""

    def __init__(
        self,
        networks: nn.Module,
        followed: nn.Module,
        config: GASConfig,
        *,
        steps: int,
        seed: int,
        device: torch.device,
    ) -> None:
        self.networks = networks.to(device)
        self.followed = followed
        self.target = deepcopy(followed).requires_grad_(False)
        self.config, self.steps, self.seed, self.device = config, steps, seed, device
        self.hidden_dtype = torch.bfloat16 if config.precision == "bfloat16" else torch.float32
        self.parameters = list(networks.parameters())
        self.optimiser = torch.optim.Adam(self.parameters, config.learning_rate, fused=True)
        self.done = 0
        self.losses: dict[str, float] = {}

    @abstractmethod
    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        """Draw the row numbers for a block of updates, each of shape (updates, batch)."""

    @abstractmethod
    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        """Return the terms whose sum one update minimises."""

    def run(self) -> Iterator[bool]:
        """Update until done, yielding after each update whether its losses were just checked."""
        targets: list[Tensor] = list(self.target.parameters())
        followed: list[Tensor] = list(self.followed.parameters())
        while self.done < self.steps:
            block, first = divmod(self.done, BLOCK)
            # Seeding by block means that a checkpoint needs no generator's state.
            generator = seeded(self.seed, self.stream, block, device=self.device)
            batches = self.sample((BLOCK, self.config.batch_size), generator)
            stop = min(BLOCK, self.steps - block * BLOCK)
            for index in range(first, stop):
                with torch.enable_grad():
                    losses = self.compute_losses(*(rows[index] for rows in batches))
                    self.optimiser.zero_grad()
                    torch.autograd.backward(list(losses.values()))
                self.optimiser.param_groups[0]["lr"] = self._learning_rate()
                self.optimiser.step()
                if targets:
                    with torch.no_grad():
                        torch._foreach_lerp_(targets, followed, self.config.target_rate)
                self.done += 1
                if index == stop - 1:
                    self.losses = {name: loss.item() for name, loss in losses.items()}
                    self.check_finite()
                yield index == stop - 1

    def _learning_rate(self) -> float:
        left = 1 - self.done / self.steps
        decay = min(1.0, 2 * left) if self.config.decay_learning_rate else 1.0
        return self.config.learning_rate * decay

    def check_finite(self) -> None:
        """Raise if training has diverged."""
        finite = all(tensor.isfinite().all() for tensor in self.state().values())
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
        for index, parameter in enumerate(self.parameters):
            moments = self.optimiser.state[parameter]
            if not moments:
                moments["step"] = torch.zeros((), device=self.device)
                moments["exp_avg"] = torch.zeros_like(parameter)
                moments["exp_avg_sq"] = torch.zeros_like(parameter)
            tensors |= {f"adam.{index}.{name}": value for name, value in moments.items()}
        return tensors

    def restore(self, done: int, tensors: Mapping[str, Tensor]) -> None:
        """Carry on from what `state` returned after `done` updates."""
        for name, tensor in self.state().items():
            tensor.copy_(tensors[name])
        self.done = done
