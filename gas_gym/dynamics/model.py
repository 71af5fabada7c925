"""A small ensemble that predicts the next state from a state and an action."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.config import GASConfig, fill
from gas_gym.data.sampling import Trajectories, choose, evenly
from gas_gym.networks.mlp import StackedMLP
from gas_gym.networks.trainer import Trainer
from gas_gym.preprocessing.actions import ActionScale
from gas_gym.preprocessing.encoding import Encoding
from gas_gym.preprocessing.statistics import InputStatistics
from gas_gym.torch_utils import seeded

MEMBERS = 2
_UPDATES = 2000
_HIDDEN = [128, 128, 128]
_LEARNING_RATE = 4e-3
_OCTAVES = 8
# A change under this share of the usual one is a rest.
_REST = 0.1


class Dynamics(nn.Module):
    """For each column it predicts the change, or the next category, and whether it moves at all.

    The second is for columns that seldom move, whose likeliest change is always none.
    """

    def __init__(
        self,
        data: Trajectories,
        encoding: Encoding,
        statistics: InputStatistics,
        actions: ActionScale,
        seed: int,
    ) -> None:
        super().__init__()
        self.encoding, self.actions, device = encoding, actions, data.states.device
        self.shift, self.scale = statistics.mean, statistics.standardise
        # Waves down to the size of a step resolve walls. Any finer would only be noise.
        octaves = 2.0 ** torch.arange(1, _OCTAVES + 1, device=device)
        waves = (statistics.step * self.scale)[:, None] * octaves
        self.waved, octave = ((waves > 0) & (waves < 1.5)).nonzero(as_tuple=True)
        self.frequencies = octaves[octave]
        periods = [encoding.angles.get(column, 0.0) for column in range(encoding.size)]
        self.periods = torch.tensor(periods, device=device)

        rows = evenly(data.rows, 50_000)
        sizes = self.change(data.states[rows], data.states[rows + 1]).abs()
        self.unit = (sizes.square().sum(dim=0) / sizes.sum(dim=0)).nan_to_num(1.0)
        """Of each column: its usual change, among the rows where it changes."""
        self.moving = (sizes > _REST * self.unit).float().mean(dim=0)
        self.motion = (sizes / self.unit).mean(dim=0)
        self.whole = (data.states[rows] % 1 == 0).all(dim=0)
        self.counts = [len(values) for values in encoding.categories.values()]
        self.codes = [data.states.new_tensor(values) for values in encoding.categories.values()]
        inputs = len(self.shift) + 2 * len(self.waved) + actions.size
        layers = [inputs, *_HIDDEN, 2 * encoding.size + sum(self.counts)]
        self.network = StackedMLP(
            MEMBERS, layers, seeded(seed, 6), layer_norm=True, last_scale=0.01
        )

    def change(self, states: Tensor, following: Tensor) -> Tensor:
        change = following - states
        if not self.encoding.angles:
            return change
        wrapped = (change + self.periods / 2) % self.periods - self.periods / 2
        return torch.where(self.periods > 0, wrapped, change)

    def forward(self, states: Tensor, taken: Tensor) -> list[Tensor]:
        """Return each member's changes, logits of moving, then logits for each category."""
        return self.outputs(self.inputs(states, taken))

    def inputs(self, states: Tensor, taken: Tensor) -> Tensor:
        inputs = (self.encoding(states) - self.shift) * self.scale
        phases = inputs.index_select(1, self.waved) * self.frequencies
        waves = torch.cat([phases.cos(), phases.sin()], dim=1) / math.sqrt(_OCTAVES)
        return torch.cat([inputs, waves, 2 * self.actions.encode(taken)], dim=1)

    def outputs(self, inputs: Tensor, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return list(self.network(inputs, dtype).split([self.encoding.size] * 2 + self.counts, -1))

    def answers(self, states: Tensor, following: Tensor) -> tuple[Tensor, ...]:
        """Return what `errors` holds the outputs against, for some steps of the data."""
        change = self.change(states, following) / self.unit
        moved = (change.abs() > _REST).float()
        # Rests and moves count alike, however rare either is.
        weights = 0.5 / torch.lerp(1 - self.moving, self.moving, moved).clamp_min(0.005)
        codes: Sequence[Tensor] = ()
        if self.counts:
            codes = self.encoding(following)[:, -sum(self.counts) :].split(self.counts, dim=1)
        return change, 1 - 2 * moved, weights, *codes

    def errors(self, outputs: list[Tensor], answers: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the losses of each (member, row, column): of the change, and of moving."""
        (changes, moves, *categories), (change, signs, weights, *codes) = outputs, answers
        errors = (changes - change).abs()
        for column, logits, code in zip(self.encoding.categories, categories, codes, strict=True):
            errors[..., column] = -(logits.log_softmax(dim=-1) * code).sum(dim=-1)
        return errors, weights * functional.softplus(signs * moves)

    def step(self, states: Tensor, taken: Tensor, members: Tensor) -> Tensor:
        """Return each row's next state, by its own member of the ensemble."""
        rows = torch.arange(len(states), device=states.device)
        changes, _, *categories = (each[members, rows] for each in self(states, taken))
        following = states + changes * self.unit * (self.motion > 0)
        following = torch.where(self.whole, following.round(), following)
        for column, codes, logits in zip(
            self.encoding.categories, self.codes, categories, strict=True
        ):
            following[:, column] = codes[logits.argmax(dim=1)]
        return following


def dynamics_settings(config: GASConfig) -> GASConfig:
    """A run whose ψ is cut short by hand is a trial, which the model should not outlast."""
    updates = min(round(_UPDATES * config.effort**0.5), config.tdr_steps or 10**9)
    return fill(config, dynamics_steps=updates)


class DynamicsTrainer(Trainer):
    name = "dynamics"
    stream = 6

    def __init__(
        self, dynamics: Dynamics, data: Trajectories, config: GASConfig, seed: int
    ) -> None:
        assert config.dynamics_steps
        # It judges the agent, so the agent's own settings must not be able to spoil it.
        own = GASConfig(learning_rate=_LEARNING_RATE, precision=config.precision)
        steps, device = config.dynamics_steps, data.states.device
        super().__init__(dynamics, nn.Module(), own, steps=steps, seed=seed, device=device)
        self.dynamics, self.data = dynamics, data

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        return (choose(self.data.rows, shape, generator),)

    def prepare(self, *batch: Tensor) -> tuple[Tensor, ...]:
        (rows,), data = batch, self.data
        states, following = (data.states.index_select(0, each) for each in (rows, rows + 1))
        inputs = self.dynamics.inputs(states, data.actions.index_select(0, rows))
        return inputs, *self.dynamics.answers(states, following)

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        outputs = self.dynamics.outputs(batch[0], self.hidden_dtype)
        change, moving = self.dynamics.errors(outputs, batch[1:])
        return {"dynamics_loss": change.add(moving, alpha=0.1).mean()}
