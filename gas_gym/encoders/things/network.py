"""From one frame to where the things and the body are, and how sure that is."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from gas_gym.utils.types import Shape

_STRIDE, _CHANNELS, _WIDTH = 4, 48, 256
# Beside one for each loose thing, for the body's parts and for the ends of a thing that turns.
_SPARE_POINTS = 12
_TRAITS, _LAYOUT = 4, 4


def _initialised(layer: type[nn.Module], generator: torch.Generator, *sizes: int) -> Any:
    made = nn.utils.skip_init(layer, *sizes, device=torch.get_default_device())
    bound = (3 / math.prod(made.weight.shape[1:])) ** 0.5
    nn.init.uniform_(made.weight, -bound, bound, generator=generator)
    nn.init.zeros_(made.bias)
    return made


class ThingNetwork(nn.Module):
    """Each point is a soft maximum over a grid, so what it learns in one place holds in all."""

    usual: Tensor
    direct: Tensor
    """Maps the points to the outputs that are places of loose things."""

    def __init__(self, shape: Shape, loose: int, outputs: int, generator: torch.Generator) -> None:
        super().__init__()
        self.points = loose + _SPARE_POINTS
        self.grid = shape[0] // _STRIDE, shape[1] // _STRIDE
        self.cells = nn.Sequential(
            _initialised(nn.Conv2d, generator, 6, _CHANNELS, 6, _STRIDE, 1),
            nn.ReLU(),
            _initialised(nn.Conv2d, generator, _CHANNELS, _CHANNELS, 3, 1, 1),
            nn.ReLU(),
        )
        self.maps = _initialised(nn.Linear, generator, _CHANNELS, self.points + _LAYOUT)
        self.traits = nn.Parameter(torch.empty(self.points, _CHANNELS, 2 + _TRAITS))
        nn.init.normal_(self.traits, 0, _CHANNELS**-0.5, generator=generator)
        self.layout = _initialised(nn.Linear, generator, _LAYOUT * math.prod(self.grid), 32)
        seen = self.points * (2 + _TRAITS) + 32
        self.head = nn.Sequential(
            _initialised(nn.Linear, generator, seen, _WIDTH),
            nn.GELU(),
            _initialised(nn.Linear, generator, _WIDTH, _WIDTH),
            nn.GELU(),
        )
        self.last = _initialised(nn.Linear, generator, _WIDTH + seen, outputs)
        self.last.weight.data.mul_(0.1)
        self.register_buffer("usual", torch.zeros(*shape))

    def forward(self, frames: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """Return the points, from -1 to 1 across the frame, and the outputs."""
        with torch.autocast(frames.device.type, torch.bfloat16, dtype == torch.bfloat16):
            frames = frames.to(dtype)
            inputs = torch.cat([(frames - self.usual.to(dtype)) / 32, frames / 96 - 1], dim=-1)
            cells = self.cells(inputs.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1, 2)
            logits, layout = self.maps(cells).split([self.points, _LAYOUT], dim=-1)
            weights = logits.float().transpose(1, 2).softmax(dim=-1)
            pooled, layout = (weights @ cells).float(), self.layout(layout.flatten(1)).float()
        traits = torch.einsum("bpc,pct->bpt", pooled, self.traits)
        down, across = (
            (torch.arange(n, device=frames.device) + 0.5) * 2 / n - 1 for n in self.grid
        )
        points = weights @ torch.cartesian_prod(down, across).flip(1) + 0.05 * traits[..., :2]
        seen = torch.cat([3 * points.flatten(1), traits[..., 2:].flatten(1), layout], dim=1)
        return points, self.last(torch.cat([self.head(seen), seen], dim=1))
