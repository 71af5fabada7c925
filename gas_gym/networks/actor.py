"""The low-level actor: from a state and a direction in ψ to an action."""

from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn

from gas_gym.config import GASConfig
from gas_gym.networks.architecture import PLAIN, Architecture, fit_extractors
from gas_gym.networks.mlp import StackedMLP
from gas_gym.networks.tdr import TDR
from gas_gym.preprocessing.statistics import InputStatistics


class Actor(nn.Module):
    """Gives the mean of an action in [-1, 1], or the logits of a discrete one."""

    shift: Tensor
    scale: Tensor

    def __init__(
        self,
        tdr: TDR,
        action_size: int,
        config: GASConfig,
        generator: torch.Generator,
        architecture: Architecture = PLAIN,
    ) -> None:
        super().__init__()
        assert config.policy_width is not None
        input_size = len(tdr.shift)
        self.tdr, self.pulls_back = tdr, config.pull_back
        self.feature_size = input_size * (1 + config.pull_back) + config.latent_size
        sizes = [self.feature_size, *[config.policy_width] * config.depth, action_size]
        self.architecture, self.spread = architecture, min(tdr.spread, 1.0)
        options: Any = {"layer_norm": False, "last_scale": 0.01, "spread": self.spread}
        self.network = self.new_network(sizes, config, generator, options)
        self.register_buffer("shift", torch.zeros(input_size))
        self.register_buffer("scale", torch.ones(input_size))
        # A few inputs would be drowned by the direction's many, so they are turned up.
        self._boost = max(
            1.0, (config.latent_size / (tdr.state_size - len(tdr.encoding.ignored))) ** 0.5
        )

    def new_network(
        self, sizes: list[int], config: GASConfig, generator: torch.Generator, options: Any
    ) -> StackedMLP:
        return self.architecture.mlp("pi", 1, sizes, generator, **options)

    def copy(self) -> Self:
        """Return an actor with weights of its own, on the same ψ."""
        return deepcopy(self, {id(self.tdr): self.tdr})

    def scale_inputs(self, statistics: InputStatistics, sample: Tensor) -> None:
        if self.architecture.new_extractor:
            fit_extractors(self.network, self.tdr.encoding(sample))
        elif self.spread:
            self.shift.copy_(statistics.mean)
            self.scale.copy_(self._boost * statistics.standardise)

    def standardised(self, states: Tensor) -> Tensor:
        return (self.tdr.encoding(states) - self.shift) * self.scale

    def features(
        self, states: Tensor, directions: Tensor, hidden_dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Return what the actor and the critics see, shape (batch, feature size)."""
        inputs = self.tdr.encoding(states)
        parts = [(inputs - self.shift) * self.scale, directions]
        if self.pulls_back:
            # A direction in ψ means something else at every place. Pulled back, it does not.
            moves = directions[:, : self.tdr.size]
            way = self.tdr.pull_back(inputs, moves, hidden_dtype)
            parts.append(3 * way * moves.norm(dim=-1, keepdim=True))
        return torch.cat(parts, dim=-1)

    def forward(self, states: Tensor, directions: Tensor) -> Tensor:
        """Return outputs of shape (batch, action size)."""
        return self.network(self.features(states, directions))[0]
