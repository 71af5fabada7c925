"""A whole stacked MLP as one step of autograd, with its activations fused."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gas_gym._kernels.activations import activate, deactivate, fold, unfold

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
    """Takes the inputs, the weights, the biases, then any LayerNorms' gains and their shifts.

    The first and last layers go forwards in float32. No gradient but the inputs' needs as much.
    """

    @staticmethod
    def forward(
        context: Any, layers: int, dtype: torch.dtype, learns: bool, inputs: Tensor, *given: Tensor
    ) -> Tensor:
        arrays = [each.detach().numpy() for each in given]
        biases, rest = arrays[layers : 2 * layers], arrays[2 * layers :]
        norms = list(zip(rest[: layers - 1], rest[layers - 1 :], strict=True))
        weights = [given[0]]
        for layer in range(1, layers):
            kind = dtype if layer < layers - 1 else torch.float32
            if norms:
                weights.append(given[layer].new_empty(given[layer].shape, dtype=kind))
                own = arrays[layer], biases[layer], *norms[layer - 1]
                biases[layer] = fold(*own, _bits(weights[-1]))
            else:
                weights.append(given[layer].to(kind))
        hidden, seen, slopes = inputs.expand(len(given[0]), -1, -1), [inputs], []
        for weight, bias in zip(weights[:-1], biases, strict=False):
            hidden = torch.bmm(hidden, weight).to(dtype)
            slopes.append(_bits(torch.empty_like(hidden if learns else hidden[:0])))
            activate(_bits(hidden), bias, bool(norms), slopes[-1])
            seen += [hidden] * learns
        context.kept = arrays, norms, seen, slopes, weights
        return torch.baddbmm(torch.from_numpy(biases[-1]), hidden.float(), weights[-1])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        arrays, norms, seen, slopes, weights = context.kept
        del context.kept
        wants_inputs, *wants = context.needs_input_grad[3:]
        layers, dtype = len(weights), seen[-1].dtype
        found: list[Tensor | None] = [None] * len(arrays)
        of_bias, gradient = gradient.sum(dim=1, keepdim=True).numpy(), gradient.to(dtype)
        for layer in reversed(range(layers)):
            inputs = seen.pop()
            if any(wants):
                inputs = inputs.to(dtype).expand(len(gradient), -1, -1)
                of_weight = torch.bmm(inputs.mT, gradient)
                found[layers + layer] = torch.from_numpy(of_bias)
                if layer and norms:
                    own = unfold(_bits(of_weight), of_bias, arrays[layer], *norms[layer - 1])
                    places = layer, 2 * layers + layer - 1, 3 * layers + layer - 2
                    for place, each in zip(places, own, strict=True):
                        found[place] = torch.from_numpy(each)
                else:
                    found[layer] = of_weight.float()
            if layer:
                gradient = torch.bmm(gradient, weights[layer].to(dtype).mT)
                of_bias = deactivate(_bits(gradient), _bits(inputs), bool(norms), slopes.pop())
        inputs = torch.bmm(gradient.float(), weights[0].mT).sum(dim=0) if wants_inputs else None
        return None, None, None, inputs, *found
