"""The paper's image encoder, the user's own, and the choice between those and the light one."""

import itertools
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.config import GASConfig
from gas_gym.data.frames import FrameFormat
from gas_gym.errors import GASValueError
from gas_gym.torch_layers.light import Corner, LightCNN, xavier_layer
from gas_gym.torch_layers.policy_kwargs import PolicyKwargs

_IMPALA_CHANNELS, _IMPALA_FEATURES = (16, 32, 32), 512


class ImpalaCNN(nn.Module):
    """Three stacks of a convolution, a pooling and one residual block, then a dense layer."""

    size = places = _IMPALA_FEATURES

    def __init__(self, form: FrameFormat, generator: torch.Generator) -> None:
        super().__init__()
        height, width, channels = form.stacked
        self.stacks = nn.ModuleList(
            nn.ModuleList(
                xavier_layer(nn.Conv2d, generator, inputs, after, 3, padding=1)
                for inputs in (before, after, after)
            )
            for before, after in itertools.pairwise([channels, *_IMPALA_CHANNELS])
        )
        flat = (height // 8) * (width // 8) * _IMPALA_CHANNELS[-1]
        self.dense = xavier_layer(nn.Linear, generator, flat, self.size)

    def forward(self, frames: Tensor) -> Tensor:
        hidden = frames.permute(0, 3, 1, 2) / 255
        stack: Any
        for stack in self.stacks:
            hidden = functional.max_pool2d(stack[0](hidden), 3, 2, ceil_mode=True)
            hidden = hidden + stack[2](stack[1](hidden.relu()).relu())
        return functional.gelu(self.dense(hidden.relu().flatten(1)))


class UserModule(nn.Module):
    """Holds a user's features extractor, always in eval mode: a seed must fix the result."""

    def __init__(self, custom: Any) -> None:
        super().__init__()
        self.custom = custom
        self.size: int = custom.features_dim

    def run(self, observations: Any) -> Tensor:
        features = self.custom(observations)
        if features.shape[1:] != (self.size,):
            raise GASValueError(
                f"{type(self.custom).__name__} gives features of {tuple(features.shape[1:])}, "
                f"but its features_dim is {self.size}. Make them agree."
            )
        return features

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


class UserCNN(UserModule):
    """Takes images as SB3 gives them: channels first, and from 0 to 1."""

    def __init__(
        self, form: FrameFormat, policy_kwargs: PolicyKwargs, generator: torch.Generator
    ) -> None:
        height, width, channels = form.stacked
        space = spaces.Box(0, 255, (channels, height, width), np.uint8)
        super().__init__(policy_kwargs.new_extractor(space, generator))
        self.places, self.white = self.size, 255.0 if policy_kwargs.normalize_images else 1.0

    def forward(self, frames: Tensor) -> Tensor:
        return self.run(frames.permute(0, 3, 1, 2) / self.white)


def make_cnn(
    form: FrameFormat,
    config: GASConfig,
    policy_kwargs: PolicyKwargs,
    generator: torch.Generator,
    corner: Corner | None,
) -> Any:
    if policy_kwargs.features_extractor_class:
        return UserCNN(form, policy_kwargs, generator)
    if config.image_encoder == "impala":
        return ImpalaCNN(form, generator)
    return LightCNN(form, config.image_details or 0, generator, corner)
