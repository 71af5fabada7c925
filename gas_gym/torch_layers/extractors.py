"""Features extractors, and the MLPs that have one of their own."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from gas_gym.config import GASConfig
from gas_gym.data.frames import FrameFormat, Frames
from gas_gym.torch_layers.cnns import UserModule, make_cnn
from gas_gym.torch_layers.light import Corner
from gas_gym.torch_layers.mlp import StackedMLP
from gas_gym.torch_layers.policy_kwargs import PolicyKwargs
from gas_gym.torch_utils import get_device_of
from gas_gym.utils.types import Floats, Shape


class ImageExtractor(nn.Module):
    """Turns the images of a state into `size` features, each image's side by side."""

    added_inputs = 0
    """A state's size already counts its images' features."""

    def __init__(
        self,
        shapes: Sequence[Shape],
        config: GASConfig,
        policy_kwargs: PolicyKwargs,
        generator: torch.Generator,
        corners: Sequence[Corner | None],
    ) -> None:
        super().__init__()
        self.formats = [FrameFormat(shape, config.frame_stack) for shape in shapes]
        cnns = [
            make_cnn(form, config, policy_kwargs, generator, corner)
            for form, corner in zip(self.formats, corners, strict=True)
        ]
        self.cnns: Any = nn.ModuleList(cnns)
        self.size: int = sum(cnn.size for cnn in cnns)

    def place_columns(self, image: int) -> range:
        """Return the features of one image that say where the agent is."""
        start = sum(cnn.size for cnn in self.cnns[:image])
        return range(start, start + self.cnns[image].places)

    @torch.no_grad()
    def read(self, image: int, frames: Frames) -> Floats:
        """Return the features of a batch of one of the images."""
        cnn = self.cnns[image]
        return cnn(torch.tensor(frames, device=get_device_of(cnn))).cpu().numpy()

    def forward(self, rows: Tensor) -> Tensor:
        """Replace the pixels with which each row starts by their features."""
        sizes = [math.prod(form.stacked) for form in self.formats]
        *images, rest = rows.split([*sizes, rows.shape[1] - sum(sizes)], dim=1)
        features = [
            cnn(pixels.detach().reshape(-1, *form.stacked))
            for cnn, form, pixels in zip(self.cnns, self.formats, images, strict=True)
        ]
        return torch.cat([*features, rest], dim=1)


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
def standardise_features(networks: nn.Module, states: Tensor, spread: float = 1.0) -> None:
    """Start each `StateExtractor` with features whose root mean square is `spread`."""
    for module in networks.to(states.device).modules():
        if isinstance(module, StateExtractor):
            features = module.features(states)
            module.shift.copy_(features.mean(dim=0))
            module.scale.copy_(spread / (features - module.shift).std().clamp_min(1e-6))


class ExtractorMLP(StackedMLP):
    """MLPs behind a features extractor of their own."""

    def __init__(self, extractor: nn.Module, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.extractor = extractor

    def forward(
        self, inputs: Tensor, hidden_dtype: torch.dtype = torch.float32, *, frozen: bool = False
    ) -> Tensor:
        weights = {
            name: each.detach() for name, each in self.extractor.named_parameters() if frozen
        }
        features = torch.func.functional_call(self.extractor, weights, (inputs,))
        return super().forward(features, hidden_dtype, frozen=frozen)


@dataclass(frozen=True)
class Architecture:
    """What goes before a network's MLP, and any hidden layers that replace the settings' own."""

    net_arch: Mapping[str, list[int]] = field(default_factory=dict)
    new_extractor: Callable[[torch.Generator], Any] | None = None

    def layers(self, name: str, sizes: list[int]) -> list[int]:
        """Return the sizes that follow the inputs: the hidden layers', then the outputs'."""
        return [*self.net_arch.get(name, sizes[1:-1]), sizes[-1]]

    def mlp(
        self, name: str, members: int, sizes: list[int], generator: torch.Generator, **options: Any
    ) -> StackedMLP:
        inputs, later = sizes[0], self.layers(name, sizes)
        if self.new_extractor is None:
            return StackedMLP(members, [inputs, *later], generator, **options)
        extractor = self.new_extractor(generator)
        inputs += extractor.added_inputs
        return ExtractorMLP(extractor, members, [inputs, *later], generator, **options)


PLAIN = Architecture()
