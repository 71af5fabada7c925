"""What goes before a network's MLP: nothing, or a features extractor of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from gas_gym.errors import GASValueError
from gas_gym.networks.mlp import StackedMLP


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

    def fit(self, inputs: Tensor, spread: float) -> None:
        """Start with features whose root mean square is `spread`, if they are scaled at all."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


def fit_extractors(networks: nn.Module, inputs: Tensor, spread: float = 1.0) -> None:
    """Scale the features of each extractor that can be, given some encoded states."""
    for module in networks.to(inputs.device).modules():
        if isinstance(module, UserModule):
            module.fit(inputs, spread)


class ExtractorMLP(StackedMLP):
    """MLPs behind a features extractor of their own, which takes inputs in their own units."""

    is_plain = False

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
