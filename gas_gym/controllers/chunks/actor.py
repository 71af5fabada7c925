"""The actor that draws short runs of actions by flow matching, and keeps the best of a few."""

import torch
from torch import Tensor, nn

from gas_gym.config import GASConfig
from gas_gym.controllers.chunks.frame import GoalFrame
from gas_gym.networks.actor import Actor
from gas_gym.networks.architecture import PLAIN, Architecture, fit_extractors
from gas_gym.networks.mlp import StackedMLP
from gas_gym.networks.tdr import TDR
from gas_gym.preprocessing.statistics import InputStatistics

EULER_STEPS = 5
_NOISES = 512
# Of a usual move: the actor reads a move both as it is and magnified up to this size.
_FINE = 0.03


class ChunkActor(Actor):
    """Gives `chunk` actions in [-1, 1]. The network predicts the clean chunk from a noisy one."""

    unit: Tensor
    """The length in ψ of a usual move to a subgoal."""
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
    temperature: Tensor
    """The share of the flow's noise that each value of an action is drawn with."""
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
        self.tdr, self.pulls_back, self.architecture = tdr, config.pull_back, architecture
        self.chunk, self.samples, self.arrival = config.chunk, config.samples, config.arrival
        self.played = -(-self.chunk // 4)
        """How many of a chunk's actions are taken. The rest only keep them on one course."""
        inputs, size = len(tdr.shift), config.chunk * action_size
        self.state_features = inputs + tdr.contacts
        self.feature_size = self.state_features + 3 * tdr.size + inputs * config.pull_back
        given = self.feature_size + inputs + 1

        def mlp(name: str, first: int, width: int, last: int) -> StackedMLP:
            sizes = [first, *[width] * config.depth, last]
            return architecture.mlp(
                name, 1, sizes, generator, layer_norm=True, last_scale=0.1, spread=0.5
            )

        self.network = mlp("pi", given + size + EULER_STEPS, config.policy_width, size)
        width = config.critic_width
        # The critic values a chunk by where it leads, which does better than valuing it directly.
        self.critics = nn.ModuleDict()
        if self.samples > 1:
            first = self.state_features + inputs + 1 + size
            self.critics["outcome"] = mlp("qf", first, width, inputs + tdr.size)
            self.critics["value"] = mlp("qf", self.feature_size, width, 1)
        for name, tensor in {
            "unit": torch.ones(()),
            "shift": torch.zeros(inputs),
            "scale": torch.ones(inputs),
            "per_step": torch.ones(inputs),
            "relative": torch.zeros(tdr.state_size, action_size),
            "offset": torch.zeros(config.chunk, action_size),
            "width": torch.ones(config.chunk, action_size),
            "contact": torch.zeros(inputs + 1, tdr.contacts),
            "reach": torch.ones(inputs + tdr.size),
            "temperature": torch.ones(action_size),
            "noises": torch.empty(_NOISES, size),
        }.items():
            self.register_buffer(name, tensor)
        self.frame = GoalFrame(inputs) if config.goal_frame else None
        if not self.noises.is_meta:
            self.noises.normal_(generator=generator)

    def scale_inputs(self, statistics: InputStatistics, sample: Tensor) -> None:
        self.shift.copy_(statistics.mean)
        self.scale.copy_(statistics.standardise)
        self.per_step.copy_(statistics.per_step)
        for networks in (self.network, self.critics):
            fit_extractors(networks, self.tdr.encoding(sample))

    def _described(self, inputs: Tensor) -> Tensor:
        scaled = (inputs - self.shift) * self.scale
        contacts = _squashed(scaled @ self.contact[:-1] + self.contact[-1])
        return torch.cat([inputs if self.architecture.new_extractor else scaled, contacts], dim=-1)

    def _momentum(self, inputs: Tensor, before: Tensor) -> Tensor:
        """Return the last step's change, and whether there is any: positions alone hide speeds."""
        change = (inputs - before) * self.per_step
        is_known = change.ne(0).any(dim=-1, keepdim=True)
        return torch.cat([_squashed(change), is_known.float()], dim=-1)

    def aimed(self, inputs: Tensor, moves: Tensor) -> Tensor:
        """Return what the value network sees of encoded states, and of the moves wanted in ψ."""
        moves = moves / self.unit
        parts = [self._described(inputs), 3 * moves, 3 * moves.abs(), _squashed(moves / _FINE)]
        if self.pulls_back:
            parts.append(3 * self.tdr.pull_back(inputs, moves))
        return torch.cat(parts, dim=-1)

    def given(self, inputs: Tensor, before: Tensor, moves: Tensor) -> Tensor:
        return torch.cat([self.aimed(inputs, moves), self._momentum(inputs, before)], dim=-1)

    def flow_inputs(self, given: Tensor, noisy: Tensor, steps: Tensor) -> Tensor:
        times = steps[:, None] == torch.arange(EULER_STEPS, device=given.device)
        return torch.cat([given, noisy, 2 * times.float()], dim=-1)

    def outcome_inputs(self, inputs: Tensor, before: Tensor, chunks: Tensor) -> Tensor:
        return torch.cat([self._described(inputs), self._momentum(inputs, before), chunks], dim=-1)

    def _centre(self, states: Tensor) -> Tensor:
        return (states @ self.relative)[:, None] + self.offset

    def scaled(self, chunks: Tensor, states: Tensor) -> Tensor:
        """Return chunks of actions as the networks have them."""
        return ((chunks - self._centre(states)) / self.width).flatten(1)

    def noise_for(self, inputs: Tensor) -> Tensor:
        """Return noise that the state decides. It must vary, or a pause could last for ever."""
        start = (((inputs - self.shift) * self.scale).sum(dim=-1) * 200).floor().long()
        offsets = torch.arange(self.samples, device=inputs.device)
        return self.noises[(start[:, None] + offsets) % _NOISES]

    def chunks(
        self,
        states: Tensor,
        before: Tensor,
        directions: Tensor,
        noise: Tensor | None = None,
        *,
        framed: bool = True,
    ) -> Tensor:
        """Return (batch, chunk, action size). `before` is a step earlier, or else `states`."""
        inputs, before, moves = *map(self.tdr.encoding, (states, before)), self._moves(directions)
        if frame := self.frame if framed else None:
            inputs, before, moves, turn = frame(inputs, before, moves, self.tdr.projection)
        own = self.noise_for(inputs)
        noise = own if noise is None else torch.where(noise.isnan(), own, noise)
        drawn = noise.flatten(0, 1) * self.temperature.repeat(self.chunk)
        given, inputs, before, moves = (
            each[:, None].expand(-1, self.samples, -1).flatten(0, 1)
            for each in (self.given(inputs, before, moves), inputs, before, moves)
        )
        for step in range(EULER_STEPS):
            steps = torch.full_like(drawn[:, 0], step)
            clean = self.network(self.flow_inputs(given, drawn, steps))[0]
            drawn = drawn + (clean - drawn) / (EULER_STEPS - step)
        if self.samples > 1:
            best = self._costs(inputs, before, moves, drawn).reshape(-1, self.samples).argmin(dim=1)
            picks = best[:, None, None].expand(-1, 1, drawn.shape[-1])
            drawn = drawn.unflatten(0, (-1, self.samples)).gather(1, picks)
        gaps = self.width * drawn.reshape(-1, *self.width.shape)
        return self._centre(states) + (frame.back(gaps, turn) if frame else gaps)

    def _costs(self, inputs: Tensor, before: Tensor, moves: Tensor, chunks: Tensor) -> Tensor:
        """Return the discounted time that would be left after each chunk."""
        outcome = self.critics["outcome"](self.outcome_inputs(inputs, before, chunks))[0]
        change, made = (outcome * self.reach).split([inputs.shape[-1], moves.shape[-1]], dim=-1)
        return self.critics["value"](self.aimed(inputs + change, moves - made * moves.ne(0)))

    def _moves(self, directions: Tensor) -> Tensor:
        """Undo `to_direction`."""
        if not self.arrival:
            return directions * self.unit
        return directions[:, :-1] * self.arrival / directions[:, -1:].clamp_min(1e-4)

    def forward(self, states: Tensor, directions: Tensor) -> Tensor:
        """Return the first action of a new chunk."""
        return self.chunks(states, states, directions)[:, 0]


def _squashed(values: Tensor) -> Tensor:
    return values.sign() * values.abs().log1p()
