"""The actor that draws short runs of actions by flow matching, and keeps the best of a few."""

import os
import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.config import GASConfig
from gas_gym.networks.actor import Actor
from gas_gym.networks.tdr import TDR
from gas_gym.preprocessing.statistics import InputStatistics
from gas_gym.torch_layers.extractors import PLAIN, Architecture

def X(name, default):
    return type(default)(os.environ.get(name, default))

EULER_STEPS = X("EULER", 5)
_NOISES = 512
# In horizons: the actor reads a move both as it is and magnified up to this size.
_FINE = X("FINE", 0.03)


class ChunkActor(Actor):
    """Gives `chunk` actions in [-1, 1]. The network predicts the clean chunk from a noisy one."""

    per_step: Tensor
    relative: Tensor
    """With `offset`, maps a state to the chunk that is the actor's zero."""
    offset: Tensor
    width: Tensor
    """How far each value of a chunk usually lies from that."""
    contact: Tensor
    """Maps the inputs to how far the body is from holding each object."""
    reach: Tensor
    """How far the inputs, and then ψ, usually move during a chunk."""
    noises: Tensor

    def __init__(
        self,
        tdr: TDR,
        action_size: int,
        config: GASConfig,
        generator: torch.Generator,
        architecture: Architecture = PLAIN,
    ) -> None:
        nn.Module.__init__(self)
        assert config.policy_width and config.critic_width and config.chunk and config.samples
        assert config.horizon
        self.tdr, self.pulls_back, self.horizon = tdr, config.pull_back, config.horizon
        self.chunk, self.samples, self.arrival = config.chunk, config.samples, config.arrival
        self.architecture, self.spread = architecture, 1.0
        inputs, size = len(tdr.shift), config.chunk * action_size
        self.state_features = inputs + tdr.contacts
        self.feature_size = self.state_features + 3 * tdr.size + inputs * config.pull_back
        given = self.feature_size + inputs + 1

        def mlp(name: str, members: int, first: int, width: int, last: int) -> nn.Module:
            sizes = [first, *[width] * config.depth, last]
            return architecture.mlp(
                name, members, sizes, generator, layer_norm=True, last_scale=0.1, spread=0.5
            )

        self.network = mlp("pi", 1, given + size + EULER_STEPS, config.policy_width, size)
        width = config.critic_width
        self.critics = nn.ModuleDict({
            "outcome": mlp("qf", 1, self.state_features + inputs + 1 + size, width, inputs + tdr.size),
            "value": mlp("qf", 1, self.feature_size, width, 1),
        })
        for name, tensor in {
            "shift": torch.zeros(inputs),
            "scale": torch.ones(inputs),
            "per_step": torch.ones(inputs),
            "relative": torch.zeros(tdr.state_size, action_size),
            "offset": torch.zeros(config.chunk, action_size),
            "width": torch.ones(config.chunk, action_size),
            "contact": torch.zeros(inputs + 1, tdr.contacts),
            "reach": torch.ones(inputs + tdr.size),
            "noises": torch.empty(_NOISES, size),
        }.items():
            self.register_buffer(name, tensor)
        if not self.noises.is_meta:
            self.noises.normal_(generator=generator)

    def scale_inputs(self, statistics: InputStatistics, sample: Tensor) -> None:
        self.shift.copy_(statistics.mean)
        self.scale.copy_(statistics.standardise)
        self.per_step.copy_(statistics.per_step)

    def describe(self, inputs: Tensor) -> Tensor:
        scaled = (inputs - self.shift) * self.scale
        gaps = scaled @ self.contact[:-1] + self.contact[-1]
        return torch.cat([scaled, _squashed(gaps)], dim=-1)

    def aimed(self, inputs: Tensor, moves: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return what the networks see of encoded states, and of the moves in ψ that are wanted."""
        moves = moves / self.horizon
        parts = [self.describe(inputs), 3 * moves, 3 * moves.abs(), _squashed(moves / _FINE)]
        if self.pulls_back:
            parts.append(3 * self.tdr.pull_back(inputs, moves, dtype))
        return torch.cat(parts, dim=-1)

    def momentum(self, inputs: Tensor, before: Tensor) -> Tensor:
        """Return the last step's change, and whether there is any: positions alone hide speeds."""
        change = (inputs - before) * self.per_step
        return torch.cat([_squashed(change), change.ne(0).any(dim=-1, keepdim=True).float()], dim=-1)

    def centre(self, states: Tensor) -> Tensor:
        return (states @ self.relative)[:, None] + self.offset

    def denoise(
        self, given: Tensor, noisy: Tensor, steps: Tensor, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        times = (steps[:, None] == torch.arange(EULER_STEPS, device=given.device)).float()
        return self.network(torch.cat([given, noisy, 2 * times], dim=-1), dtype)[0]

    def noise_for(self, inputs: Tensor) -> Tensor:
        """Return noise that the state decides. It must vary, or a pause could last for ever."""
        start = (((inputs - self.shift) * self.scale).sum(dim=-1) * 200).floor().long()
        return self.noises[(start[:, None] + torch.arange(self.samples, device=inputs.device)) % _NOISES]

    def chunks(
        self, states: Tensor, before: Tensor, directions: Tensor, noise: Tensor | None = None
    ) -> Tensor:
        """Return (batch, chunk, action size). `before` is a step earlier, or `states` if unknown."""
        inputs, moves = self.tdr.encoding(states), self._moves(directions)
        momentum = self.momentum(inputs, self.tdr.encoding(before))
        given = torch.cat([self.aimed(inputs, moves), momentum], dim=-1)
        drawn = (self.noise_for(inputs) if noise is None else noise).flatten(0, 1) * X("TEMP", 1.0)
        given, inputs, moves, momentum = (
            each[:, None].expand(-1, self.samples, -1).flatten(0, 1)
            for each in (given, inputs, moves, momentum)
        )
        for step in range(EULER_STEPS):
            clean = self.denoise(given, drawn, torch.full_like(drawn[:, 0], step))
            drawn = drawn + (clean - drawn) / (EULER_STEPS - step)
        how = X("PICK", "model")
        each = drawn.unflatten(0, (-1, self.samples))
        if how == "medoid":
            steps = torch.cdist(each, each).sum(-1)
        else:
            change = self.outcome(inputs, momentum, drawn) * self.reach
            size = inputs.shape[-1]
            left = moves - change[:, size:] * moves.ne(0)
            steps = self.critics["value"](self.aimed(inputs + change[:, :size], left)).mean(dim=0)
            if how == "first":
                steps = steps * 0
        best = steps.reshape(-1, self.samples).argmin(dim=1)
        chosen = each.gather(1, best[:, None, None].expand(-1, 1, each.shape[-1]))
        if how == "mean":
            chosen = each.mean(dim=1)
        return self.centre(states) + self.width * chosen.reshape(-1, *self.width.shape)

    def outcome(
        self, inputs: Tensor, momentum: Tensor, chunks: Tensor, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        return self.critics["outcome"](torch.cat([self.describe(inputs), momentum, chunks], dim=-1), dtype)[0]

    def _moves(self, directions: Tensor) -> Tensor:
        """Undo `to_direction`."""
        if not self.arrival:
            return directions * self.horizon
        return directions[:, :-1] * self.arrival / directions[:, -1:].clamp_min(1e-2)

    def forward(self, states: Tensor, directions: Tensor) -> Tensor:
        """Return the first action of a new chunk."""
        return self.chunks(states, states, directions)[:, 0]


def _squashed(values: Tensor) -> Tensor:
    return values.sign() * values.abs().log1p()
