"""An encoder for each image of a state, and the paper's networks that have their own."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gas_gym.config import GASConfig
from gas_gym.data.frames import FrameFormat, Frames
from gas_gym.torch_layers.cnns import Impala, Light
from gas_gym.torch_layers.mlp import StackedMLP
from gas_gym.utils.types import Floats


class Eyes(nn.Module):
    """Turns the images of a state into `size` features, each image's side by side."""

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], config: GASConfig, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.formats = [FrameFormat(shape, config.frame_stack) for shape in shapes]
        self.end_to_end = config.image_encoder == "impala"
        lenses: Any = nn.ModuleList(
            Impala(form, generator)
            if self.end_to_end
            else Light(form, config.image_details or 0, generator)
            for form in self.formats
        )
        self.lenses = lenses
        self.size: int = sum(lens.size for lens in self.lenses)

    def place_columns(self, image: int) -> range:
        """Return the features of one image that say where the agent is."""
        start = sum(lens.size for lens in self.lenses[:image])
        return range(start, start + self.lenses[image].places)

    @torch.no_grad()
    def read(self, image: int, frames: Frames) -> Floats:
        """Return the features of a batch of one of the images."""
        lens = self.lenses[image]
        return lens(torch.tensor(frames, device=next(lens.parameters()).device)).cpu().numpy()

    def forward(self, rows: Tensor) -> Tensor:
        """Replace the pixels with which each row starts by their features."""
        sizes = [math.prod(form.stacked) for form in self.formats]
        *images, rest = rows.split([*sizes, rows.shape[1] - sum(sizes)], dim=1)
        features = [
            lens(pixels.detach().reshape(-1, *form.stacked))
            for lens, form, pixels in zip(self.lenses, self.formats, images, strict=True)
        ]
        return torch.cat([*features, rest], dim=1)


class SeeingMLP(StackedMLP):
    """MLPs behind eyes of their own. Their input rows start with pixels."""

    def __init__(self, eyes: Eyes, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.eyes = eyes

    def forward(
        self, inputs: Tensor, hidden_dtype: torch.dtype = torch.float32, *, frozen: bool = False
    ) -> Tensor:
        weights = {name: each.detach() for name, each in self.eyes.named_parameters() if frozen}
        seen = torch.func.functional_call(self.eyes, weights, (inputs,))
        return super().forward(seen, hidden_dtype, frozen=frozen)


def network_behind(
    eyes: Eyes | None,
    config: GASConfig,
    members: int,
    sizes: list[int],
    generator: torch.Generator,
    **options: Any,
) -> StackedMLP:
    """Return MLPs that read what ψ's `eyes` see, or else that have a new pair of their own."""
    if not (eyes and eyes.end_to_end):
        return StackedMLP(members, sizes, generator, **options)
    own = Eyes([form.shape for form in eyes.formats], config, generator)
    return SeeingMLP(own, members, sizes, generator, **options)
