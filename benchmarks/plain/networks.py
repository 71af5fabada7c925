"""The paper's networks."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor, nn


def mlp(inputs: int, width: int, depth: int, outputs: int, *, actor: bool = False) -> nn.Sequential:
    """Return hidden layers of GELU then LayerNorm. An actor has no LayerNorm, and starts small."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([inputs, *[width] * depth]):
        layers += [_linear(before, after, 1.0), nn.GELU()]
        if not actor:
            layers.append(nn.LayerNorm(after, eps=1e-6))
    return nn.Sequential(*layers, _linear(width, outputs, 0.01 if actor else 1.0))


def _linear(inputs: int, outputs: int, scale: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight, gain=scale**0.5)
    nn.init.zeros_(layer.bias)
    return layer


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, rate: float) -> None:
    for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
        slow.lerp_(fast, rate)


@torch.no_grad()
def copy_weights(
    network: nn.Sequential, tensors: Mapping[str, Tensor], prefix: str, member: int = 0
) -> None:
    """Set `network` to one member of a stack, whose tensors are named as in gas_gym's files."""
    for index, layer in enumerate(each for each in network if isinstance(each, nn.Linear)):
        layer.weight.copy_(tensors[f"{prefix}weights.{index}"][member].T)
        layer.bias.copy_(tensors[f"{prefix}biases.{index}"][member, 0])
    for index, norm in enumerate(each for each in network if isinstance(each, nn.LayerNorm)):
        norm.weight.copy_(tensors[f"{prefix}norm_gains.{index}"][member, 0])
        norm.bias.copy_(tensors[f"{prefix}norm_shifts.{index}"][member, 0])
