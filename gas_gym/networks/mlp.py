"""The one network shape that every part uses: several MLPs run as one."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.networks import fused


class StackedMLP(nn.Module):
    """Independent MLPs whose weights are stacked, so one batched product serves them all.

    Each hidden layer is GELU, then LayerNorm if asked for.

    Args:
        members: How many independent networks.
        sizes: Input size, hidden sizes, output size.
        generator: The source of the initial weights.
        last_scale: Variance of the last layer's initial weights, relative to the others'.
        spread: The inputs' root mean square, to start the first layer's bends all over their
            range and not at the origin. With few inputs, that resolves walls much sooner.
    """

    is_plain = True
    """Whether it is nothing but its layers."""

    def __init__(
        self,
        members: int,
        sizes: list[int],
        generator: torch.Generator,
        *,
        layer_norm: bool,
        last_scale: float = 1.0,
        spread: float = 0.0,
    ) -> None:
        super().__init__()
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(sizes), start=2):
            scale = last_scale if layer == len(sizes) else 1.0
            bound = math.sqrt(6 * scale / (inputs + outputs))
            weight = torch.empty(members, inputs, outputs)
            self.weights.append(weight.uniform_(-bound, bound, generator=generator))
            self.biases.append(torch.zeros(members, 1, outputs))
        # Loading builds on the meta device, where `normal_` would import all of torch's compiler.
        if spread and not self.weights[0].is_meta:
            with torch.no_grad():
                self.weights[0].normal_(0, 1 / math.sqrt(sizes[0]), generator=generator)
                self.biases[0].uniform_(-spread, spread, generator=generator)
        normed = sizes[1:-1] if layer_norm else []
        self.norm_gains = nn.ParameterList(torch.ones(members, 1, size) for size in normed)
        self.norm_shifts = nn.ParameterList(torch.zeros(members, 1, size) for size in normed)

    def _groups(self, frozen: bool) -> list[list[Tensor]]:
        groups: Any = self.weights, self.biases, self.norm_gains, self.norm_shifts
        return [
            [tensor.detach() if frozen else tensor for tensor in group._parameters.values()]
            for group in groups
        ]

    def folded(self, frozen: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        """Return the weights and the biases, with each LayerNorm's gain and shift in the next."""
        weights, biases, gains, shifts = self._groups(frozen)
        for layer, (gain, shift) in enumerate(zip(gains, shifts, strict=True), start=1):
            biases[layer] = torch.baddbmm(biases[layer], shift, weights[layer])
            weights[layer] = gain.mT * weights[layer]
        return weights, biases

    def forward(
        self, inputs: Tensor, hidden_dtype: torch.dtype = torch.float32, *, frozen: bool = False
    ) -> Tensor:
        """Map (batch, inputs) to (members, batch, outputs).

        The first and last layers stay float32 whatever `hidden_dtype` is: bfloat16 would round
        a position by about one step. With `frozen`, gradients reach the inputs alone.
        """
        if fused.suits(inputs):
            options = len(self.weights), hidden_dtype, torch.is_grad_enabled()
            return fused.FusedMLP.apply(*options, inputs, *itertools.chain(*self._groups(frozen)))
        (weights, biases), gains = self.folded(frozen), len(self.norm_gains)
        hidden = torch.baddbmm(biases[0], inputs.expand(len(biases[0]), -1, -1), weights[0])
        hidden = hidden.to(hidden_dtype)
        for layer in range(1, len(weights)):
            hidden = functional.gelu(hidden)
            if gains:
                hidden = functional.layer_norm(hidden, hidden.shape[-1:], eps=1e-6)
            dtype = hidden_dtype if layer < len(weights) - 1 else torch.float32
            bias, weight = biases[layer].to(dtype), weights[layer].to(dtype)
            hidden = torch.baddbmm(bias, hidden.to(dtype), weight)
        return hidden

    def input_gradient(
        self, inputs: Tensor, outputs: Tensor, hidden_dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Return Jᵀ·outputs for each row, J being the first member's Jacobian there."""
        with torch.inference_mode(False), torch.enable_grad():
            onward = inputs.requires_grad or outputs.requires_grad
            inputs = inputs.clone().requires_grad_()
            first = self(inputs, hidden_dtype, frozen=True)[0]
            return torch.autograd.grad(first, inputs, outputs, create_graph=onward)[0]
