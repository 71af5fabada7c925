"""The user's own features extractor, on a state of vectors. Each network learns one."""

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from gymnasium import spaces
from torch import Tensor

from gas_gym.encoders.base import Encoder
from gas_gym.networks.architecture import Architecture, UserModule
from gas_gym.networks.policy_kwargs import PolicyKwargs
from gas_gym.utils.types import Shape

if TYPE_CHECKING:
    from gas_gym.model import Model


class CustomEncoder(Encoder):
    name = "custom"

    def architectures(self, model: "Model") -> tuple[Architecture, Architecture]:
        own = partial(StateExtractor, self.shapes, model.policy_kwargs)
        return (Architecture(model.policy_kwargs.net_arch, own),) * 2


class StateExtractor(UserModule):
    """The user's extractor of a state of vectors, with its features standardised."""

    shift: Tensor
    scale: Tensor

    def __init__(
        self, shapes: Mapping[str, Shape], policy_kwargs: PolicyKwargs, generator: torch.Generator
    ) -> None:
        entries: Any = {
            key: spaces.Box(-math.inf, math.inf, shape) for key, shape in shapes.items()
        }
        self.shapes, self.is_flat = shapes, list(shapes) == ["observation"]
        space = entries["observation"] if self.is_flat else spaces.Dict(entries)
        super().__init__(policy_kwargs.new_extractor(space, generator))
        self.sizes = [math.prod(shape) for shape in shapes.values()]
        self.added_inputs = self.size - sum(self.sizes)
        self.register_buffer("shift", torch.zeros(self.size))
        self.register_buffer("scale", torch.ones(()))

    def features(self, states: Tensor) -> Tensor:
        parts = zip(self.shapes.items(), states.split(self.sizes, dim=1), strict=True)
        entries = {key: part.reshape(-1, *shape) for (key, shape), part in parts}
        return self.run(entries["observation"] if self.is_flat else entries)

    def forward(self, rows: Tensor) -> Tensor:
        """Replace the state with which each row starts by its features."""
        states, rest = rows[:, : sum(self.sizes)], rows[:, sum(self.sizes) :]
        return torch.cat([(self.features(states) - self.shift) * self.scale, rest], dim=1)

    @torch.no_grad()
    def fit(self, inputs: Tensor, spread: float) -> None:
        features = self.features(inputs[:, : sum(self.sizes)])
        self.shift.copy_(features.mean(dim=0))
        self.scale.copy_(spread / (features - self.shift).std().clamp_min(1e-6))
