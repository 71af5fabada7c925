"""From one reading of every sensor to a few features: what the place looks like."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gas_gym.encoders.learned.tracking import FEATURES
from gas_gym.utils.types import Indices, Shape

_WIDTH, _TRUNK = 256, (192, 192)
_FREQUENCIES = 24
# A picture is cut into about this many patches a side, each of at most this many pixels a side.
_PATCHES, _PATCH_PIXELS = 12, 8
_CHANNELS = 24, 48
_MOST_SPREADS = 5.0


def _linear(inputs: int, outputs: int, generator: torch.Generator) -> nn.Module:
    layer = nn.utils.skip_init(nn.Linear, inputs, outputs, device=torch.get_default_device())
    nn.init.uniform_(layer.weight, -(bound := inputs**-0.5), bound, generator=generator)
    nn.init.uniform_(layer.bias, -bound, bound, generator=generator)
    return layer


class _Stem(nn.Module):
    """One entry's first layers, after its `inputs` have been standardised."""

    shift: Tensor
    scale: Tensor

    def __init__(self, size: int, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layers: Any = nn.Sequential(*layers)
        self.register_buffer("shift", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))


class _RowStem(_Stem):
    """It also takes the row's spectrum, which for a scan stays the same as the robot turns."""

    def __init__(self, size: int, generator: torch.Generator) -> None:
        count = min(_FREQUENCIES, size // 2)
        super().__init__(size + count, [_linear(size + count, _WIDTH, generator)])
        phases = 2 * np.pi / size * np.outer(np.arange(size), np.arange(count))
        self.waves = np.hstack([np.cos(phases), np.sin(phases)], dtype=np.float32)

    def inputs(self, rows: Tensor) -> Tensor:
        parts = (rows @ torch.as_tensor(self.waves, device=rows.device)).square()
        half = self.waves.shape[1] // 2
        return torch.cat([rows, (parts[:, :half] + parts[:, half:]).sqrt()], dim=1)

    def fit(self, sample: Tensor) -> None:
        self.shift.copy_(self.inputs(sample).median(dim=0).values)
        self.scale.copy_(self.inputs(sample).std(dim=0).reciprocal().nan_to_num(0, 0))

    def forward(self, rows: Tensor) -> Tensor:
        inputs = (self.inputs(rows) - self.shift) * self.scale
        return self.layers(inputs.clamp(-_MOST_SPREADS, _MOST_SPREADS))


class _PictureStem(_Stem):
    """Dense layers on patches, then on squares of four: a CPU trains convolutions more slowly."""

    def __init__(self, shape: Shape, generator: torch.Generator) -> None:
        side = max(2, round(max(shape[:2]) / _PATCHES))
        stride = math.ceil(side / _PATCH_PIXELS)
        side = math.ceil(side / stride)
        down, across = (math.ceil(length / stride / side / 2) for length in shape[:2])
        (first, second), patch = _CHANNELS, side**2 * shape[2]
        sizes = (patch, first), (4 * first, second), (down * across * second, _WIDTH)
        layers = [_linear(*size, generator) for size in sizes]
        super().__init__(4 * down * across * patch, layers)
        rows, columns = (
            (stride * np.arange(2 * side * count)).clip(max=length - 1).reshape(count, 2, side)
            for count, length in zip((down, across), shape, strict=False)
        )
        pixels = np.add.outer(rows * shape[1], columns).transpose(0, 3, 1, 4, 2, 5)
        self.order: Indices = (pixels[..., None] * shape[2] + np.arange(shape[2])).ravel()
        """Which of a frame's values make up the patches, in turn. The edges repeat."""

    def inputs(self, frames: Tensor) -> Tensor:
        order = torch.as_tensor(self.order, device=frames.device)
        return frames.flatten(1).gather(1, order.expand(frames.shape[0], -1)).float()

    def fit(self, sample: Tensor) -> None:
        variances, means = torch.var_mean(self.inputs(sample), dim=0)
        self.shift.copy_(means)
        # A pixel that seldom changes must not be turned up until its noise is all there is.
        self.scale.copy_(((variances + variances.mean()) / 2).rsqrt().nan_to_num(0, 0))

    def forward(self, rows: Tensor) -> Tensor:
        hidden = self.inputs(rows).sub_(self.shift).mul_(self.scale)
        *inner, last = self.layers
        for layer in inner:
            hidden = layer(hidden.view(-1, layer.weight.shape[1])).relu_()
        return last(hidden.view(-1, last.weight.shape[1]))


class SensorNetwork(nn.Module):
    """An entry's shape is (values,), or (height, width, channels) for a picture."""

    def __init__(self, shapes: Sequence[Shape], generator: torch.Generator) -> None:
        super().__init__()
        self.shapes = tuple(shapes)
        self.stems: Any = nn.ModuleList(
            _PictureStem(shape, generator) if len(shape) > 1 else _RowStem(shape[0], generator)
            for shape in shapes
        )
        self.trunk = nn.Sequential()
        for before, after in itertools.pairwise([_WIDTH, *_TRUNK, FEATURES]):
            self.trunk.extend([nn.LayerNorm(before), nn.GELU(), _linear(before, after, generator)])

    def forward(self, readings: Sequence[Tensor], known: Tensor) -> Tensor:
        """`known` is 0 for each (row, entry) that is missing, as from a goal."""
        parts = zip(self.stems, readings, known.split(1, dim=1), strict=True)
        hidden: Any = sum(stem(reading) * is_known for stem, reading, is_known in parts)
        return self.trunk(hidden)
