"""A whole stacked MLP as one step of autograd, with its activations fused."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gas_gym._kernels.activations import activate, deactivate

# The fused activations use one thread, so torch's own win when it has many.
_MOST_THREADS = 4
_wanted = ContextVar("fused", default=True)


@contextmanager
def unfused() -> Iterator[None]:
    """Use torch's own layers, which can be differentiated more than once."""
    token = _wanted.set(False)
    try:
        yield
    finally:
        _wanted.reset(token)


def suits(inputs: Tensor) -> bool:
    """Return whether `FusedMLP` is the quicker way for these inputs, and can take them."""
    plain = type(inputs) is Tensor and not (torch.jit.is_tracing() or torch.compiler.is_compiling())
    return plain and inputs.is_cpu and torch.get_num_threads() <= _MOST_THREADS and _wanted.get()


def _bits(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class FusedMLP(torch.autograd.Function):
    """Takes the inputs, then each layer's weight, then each layer's bias."""

    @staticmethod
    def forward(
        context: Any, norm: bool, dtype: torch.dtype, learns: bool, inputs: Tensor, *tensors: Tensor
    ) -> Tensor:
        layers = len(tensors) // 2
        weights = [tensors[0], *(each.to(dtype) for each in tensors[1 : layers - 1])]
        seen, slopes = [inputs.expand(len(tensors[0]), -1, -1)], []
        for weight, bias in zip(weights, tensors[layers:], strict=False):
            hidden = torch.bmm(seen[-1] if learns else seen.pop(), weight).to(dtype)
            slopes.append(_bits(torch.empty_like(hidden if learns else hidden[:0])))
            activate(_bits(hidden), bias.detach().numpy(), norm, slopes[-1])
            seen.append(hidden)
        context.kept = norm, seen, slopes, [*weights, tensors[layers - 1]]
        return torch.baddbmm(tensors[-1], seen[-1].float(), tensors[layers - 1])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        norm, seen, slopes, weights = context.kept
        del context.kept
        wants_inputs, *wants = context.needs_input_grad[3:]
        weight_gradients, bias_gradients = [], [gradient.sum(dim=1, keepdim=True)]
        for layer in reversed(range(len(weights))):
            weight, inputs = weights[layer], seen.pop()
            gradient = gradient.to(weight.dtype)
            weight_gradients.append(
                torch.bmm(inputs.to(weight.dtype).mT, gradient).float() if wants[layer] else None
            )
            if layer:
                gradient = torch.bmm(gradient, weight.mT).to(inputs.dtype)
                bias = deactivate(_bits(gradient), _bits(inputs), norm, slopes.pop())
                bias_gradients.append(torch.from_numpy(bias))
        inputs = torch.bmm(gradient, weights[0].mT).sum(dim=0) if wants_inputs else None
        return None, None, None, inputs, *weight_gradients[::-1], *bias_gradients[::-1]
