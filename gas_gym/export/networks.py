"""ψ and the actor as modules that run from raw entries to finished results."""

import math
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.model import Model
from gas_gym.networks.tdr import TDR
from gas_gym.torch_layers.mlp import StackedMLP

_NORM_EPSILON = 1e-6


class _FirstMember(nn.Module):
    """Stands in for ψ's stacked networks. ONNX has no autograd, so the gradient is written out."""

    def __init__(self, stack: StackedMLP) -> None:
        super().__init__()
        self.weights = [weight[0].detach().clone() for weight in stack.weights]
        self.biases = [bias[0, 0].detach().clone() for bias in stack.biases]
        norms = zip(stack.norm_gains, stack.norm_shifts, strict=True)
        for layer, (gain, shift) in enumerate(norms, start=1):
            self.biases[layer] += shift[0, 0].detach() @ self.weights[layer]
            self.weights[layer] *= gain[0].detach().T

    def _run(self, inputs: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor, Tensor]]]:
        hidden, tape = inputs @ self.weights[0] + self.biases[0], []
        for weight, bias in zip(self.weights[1:], self.biases[1:], strict=True):
            active = functional.gelu(hidden)
            normed = functional.layer_norm(active, active.shape[-1:], eps=_NORM_EPSILON)
            tape.append((hidden, active, normed))
            hidden = normed @ weight + bias
        return hidden, tape

    def forward(self, inputs: Tensor, *_: object) -> Tensor:
        return self._run(inputs)[0][None]

    def input_gradient(self, inputs: Tensor, outputs: Tensor, *_: object) -> Tensor:
        gradient = outputs @ self.weights[-1].T
        layers = zip(self.weights[:-1], self._run(inputs)[1], strict=True)
        for weight, (hidden, active, normed) in reversed(list(layers)):
            spread = (_mean((active - _mean(active)).square()) + _NORM_EPSILON).sqrt()
            gradient = (gradient - _mean(gradient) - normed * _mean(gradient * normed)) / spread
            bell = torch.exp(hidden.square() / -2) / math.sqrt(2 * math.pi)
            slope = (1 + torch.erf(hidden / math.sqrt(2))) / 2 + hidden * bell
            gradient = (gradient * slope) @ weight.T
        return gradient


def _mean(values: Tensor) -> Tensor:
    return values.mean(dim=-1, keepdim=True)


def portable(tdr: TDR | None) -> TDR:
    """Return a copy of ψ that can be traced, pull-back included."""
    assert tdr is not None
    copy = deepcopy(tdr).cpu()
    copy.add_module("network", _FirstMember(copy.network))
    return copy


class Psi(nn.Module):
    """From a state's entries, in the layout's order, to its embedding."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.extractor, self.tdr = deepcopy(model.layout.extractor), portable(model.tdr)
        self.layout = replace(model.layout, extractor=self.extractor and self.extractor.cpu())

    def rows(self, entries: tuple[Tensor, ...]) -> Tensor:
        return self.layout.rows(dict(zip(self.layout.shapes, entries, strict=True)))

    def forward(self, *entries: Tensor) -> Tensor:
        return self.tdr(self.layout.features(self.rows(entries)))[0]


class Act(Psi):
    """From a state's entries, then a direction, to the env's action."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        assert model.actor is not None
        self.actions, self.actor = model.actions, deepcopy(model.actor).cpu()
        self.actor.tdr = self.tdr

    def forward(self, *inputs: Tensor) -> Tensor:
        states = self.layout.actor_rows(self.rows(inputs[:-1]))
        return self.actions.restore_tensor(self.actor(states, inputs[-1]))
