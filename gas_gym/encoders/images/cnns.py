"""The networks that turn an image into features: the light one, the paper's and the user's."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.networks.architecture import UserModule
from gas_gym.networks.policy_kwargs import PolicyKwargs
from gas_gym.utils.frames import FrameFormat

PLACES = 16
_LIGHT_CHANNELS, _LIGHT_HIDDEN = (32, 48, 64), 256
# The light encoder's first layer cuts an image into about this many patches a side.
_PATCHES = 16
_MOST_COARSE_SIDE, _MOST_COARSE_VALUES = 32, 3072
_WINDOW_CHANNELS = 48, 96

_IMPALA_CHANNELS, _IMPALA_FEATURES = (16, 32, 32), 512

Corner = tuple[int, int]
"""The top row and the left column of a window."""


def _patch_side(height: int, width: int) -> int:
    return min(max(2, round(max(height, width) / _PATCHES)), height, width)


def window_shape(form: FrameFormat) -> tuple[int, int] | None:
    """Return the size of a window of half as many patches a side, if a frame has room for one."""
    height, width, _ = form.single
    pair = 2 * _patch_side(height, width)
    down, across = (pair * min(side // pair, _PATCHES // 4) for side in (height, width))
    return (down, across) if 0 < 2 * down * across <= height * width else None


def xavier_layer(
    kind: type[nn.Module], generator: torch.Generator, *sizes: int, **options: Any
) -> Any:
    layer = nn.utils.skip_init(kind, *sizes, device=torch.get_default_device(), **options)
    nn.init.xavier_uniform_(layer.weight, generator=generator)
    nn.init.zeros_(layer.bias)
    return layer


class _Patches(nn.Module):
    """Joins squares of a channels-last grid into cells.

    With a dense layer after it, it is a strided convolution that a CPU trains in half the time.
    """

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, grid: Tensor) -> Tensor:
        _, height, width, channels = grid.shape
        side = self.side
        cut = grid.reshape(-1, height // side, side, width // side, side * channels)
        return cut.transpose(2, 3).flatten(3)


def _frame_layers(form: FrameFormat, generator: torch.Generator) -> tuple[list[nn.Module], int]:
    height, width, channels = form.stacked
    patch, (first, *_, last) = _patch_side(height, width), _LIGHT_CHANNELS
    layers = [xavier_layer(nn.Conv2d, generator, channels, first, patch, patch), nn.ReLU(True)]
    for sizes in itertools.pairwise(_LIGHT_CHANNELS):
        layers += [xavier_layer(nn.Conv2d, generator, *sizes, 3, 2, 1), nn.ReLU(True)]
    return layers, math.ceil(height // patch / 4) * math.ceil(width // patch / 4) * last


def _window_layers(
    form: FrameFormat, pixels: int, generator: torch.Generator
) -> tuple[list[nn.Module], int]:
    patch, sizes = _patch_side(*form.single[:2]), [form.stacked[2], *_WINDOW_CHANNELS]
    layers: list[nn.Module] = []
    for side, (before, after) in zip((patch, 2), itertools.pairwise(sizes), strict=True):
        layers += [
            _Patches(side),
            xavier_layer(nn.Linear, generator, side**2 * before, after),
            nn.ReLU(),
        ]
    return layers, pixels // (2 * patch) ** 2 * sizes[-1]


class LightCNN(nn.Module):
    """Gives `PLACES` slow features, which say where the agent is, then `local` ones for acting.

    The slow features are linear in a coarse copy of the newest frame, so they are solved for and
    not trained. The local features come from a small convolutional network, which sees the whole
    frame, or only the window at `corner`.
    """

    places = PLACES
    mean: Tensor
    gain: Tensor
    slow_shift: Tensor
    slow_weights: Tensor

    def __init__(
        self,
        form: FrameFormat,
        local: int,
        generator: torch.Generator,
        corner: Corner | None = None,
    ) -> None:
        super().__init__()
        self.size, (height, width, self.channels) = PLACES + local, form.single
        pool = max(
            math.ceil(max(height, width) / _MOST_COARSE_SIDE),
            math.ceil(math.sqrt(height * width * self.channels / _MOST_COARSE_VALUES)),
        )
        self.pool = min(pool, height), min(pool, width)
        self.coarse_shape = self.channels, height // self.pool[0], width // self.pool[1]
        coarse = math.prod(self.coarse_shape)
        self.register_buffer("mean", torch.zeros(form.stacked))
        self.register_buffer("gain", torch.ones(()))
        self.register_buffer("slow_shift", torch.zeros(coarse))
        self.register_buffer("slow_weights", torch.zeros(coarse, PLACES))

        self.window: tuple[slice, slice] | None = None
        if corner is None:
            layers, flat = _frame_layers(form, generator)
        else:
            (top, left), (down, across) = corner, window_shape(form) or (0, 0)
            if not (down and top + down <= height and left + across <= width):
                raise ValueError(f"a frame has no window at {corner}")
            self.window = slice(top, top + down), slice(left, left + across)
            layers, flat = _window_layers(form, down * across, generator)
        self.network = nn.Sequential(
            *layers,
            nn.Flatten(),
            xavier_layer(nn.Linear, generator, flat, _LIGHT_HIDDEN),
            nn.LayerNorm(_LIGHT_HIDDEN),
            nn.GELU(),
            xavier_layer(nn.Linear, generator, _LIGHT_HIDDEN, local),
        )

    def coarse(self, frames: Tensor) -> Tensor:
        newest = frames[..., -self.channels :].permute(0, 3, 1, 2).float()
        # Average pooling, in a third of the time that `avg_pool2d` takes with so few channels.
        blur = newest.new_full((self.channels, 1, *self.pool), 1 / math.prod(self.pool))
        return functional.conv2d(newest, blur, stride=self.pool, groups=self.channels).flatten(1)

    def slow(self, frames: Tensor) -> Tensor:
        return (self.coarse(frames) - self.slow_shift) @ self.slow_weights

    def local_features(self, frames: Tensor, hidden_dtype: torch.dtype = torch.float32) -> Tensor:
        if self.window:
            inputs = frames[:, *self.window] - self.mean[self.window]
            # The ground's colour fills most of a window, and would drown a thin body.
            inputs = inputs.sub_(inputs.mean(dim=(1, 2), keepdim=True)).mul_(self.gain)
        else:
            inputs = (frames - self.mean).mul_(self.gain).permute(0, 3, 1, 2)
        if hidden_dtype == torch.float32:
            return self.network(inputs)
        with torch.autocast(frames.device.type, hidden_dtype):
            return self.network(inputs).float()

    def forward(self, frames: Tensor) -> Tensor:
        return torch.cat([self.slow(frames), self.local_features(frames)], dim=1)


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
