"""The actor of a body that a camera follows, whose one gait serves every place."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gas_gym.torch_layers.mlp import StackedMLP

MOVE_SIZE = 4
"""The axes of a body's own move. Those that it has no use for stay near 0."""
WIDTH = 128
# A heading's few values would be drowned by the body's many.
_BOOST = 3.0


def new_odometer(inputs: int, actions: int, generator: torch.Generator) -> StackedMLP:
    """Return a network from the body before a step and after it, and the action, to its move."""
    sizes = [2 * inputs + actions, WIDTH, WIDTH, MOVE_SIZE]
    return StackedMLP(1, sizes, generator, layer_norm=False)


class HeadingMLP(StackedMLP):
    """Its `compass` turns a direction in ψ into a heading, and its own layers follow that.

    They never see the place: with few frames of each, they would learn each by heart.

    Args:
        features: How many values `Actor.features` gives. The first `inputs` are the state's.
        heading: The size of a heading: a move, and the axis of arrival if there is one.
        later: The sizes of the hidden layers, then of the action.
    """

    body: Tensor
    """1 for each input that shows the body, and 0 for an image's slow features."""
    bearings: Tensor
    """1 for each feature that the compass reads."""

    def __init__(
        self,
        features: int,
        inputs: int,
        heading: int,
        later: list[int],
        generator: torch.Generator,
        **options: Any,
    ) -> None:
        super().__init__(1, [inputs + heading, *later], generator, **options)
        sizes = [features, WIDTH, WIDTH, WIDTH, heading]
        self.compass = StackedMLP(1, sizes, generator, layer_norm=False, spread=1.0)
        # Acting has no use for it, but fine-tuning must measure new data on the same axes.
        self.odometer = new_odometer(inputs, later[-1], generator).requires_grad_(False)
        self.register_buffer("body", torch.ones(inputs))
        self.register_buffer("bearings", torch.ones(features))

    def heading(self, features: Tensor, hidden_dtype: torch.dtype) -> Tensor:
        return self.compass(features * self.bearings, hidden_dtype)[0] / _BOOST

    def follow(self, inputs: Tensor, headings: Tensor, hidden_dtype: torch.dtype) -> Tensor:
        given = torch.cat([inputs * self.body, _BOOST * headings], dim=1)
        return super().forward(given, hidden_dtype)

    def forward(
        self, inputs: Tensor, hidden_dtype: torch.dtype = torch.float32, *, frozen: bool = False
    ) -> Tensor:
        assert not frozen
        headings = functional.normalize(self.heading(inputs, hidden_dtype), dim=1)
        return self.follow(inputs[:, : len(self.body)], headings, hidden_dtype)
