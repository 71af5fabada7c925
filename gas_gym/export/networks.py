"""ψ and the actor as modules that run from raw entries to finished results."""

import math
from copy import deepcopy

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.data.frames import FrameFormat, as_frames
from gas_gym.model import Model
from gas_gym.networks.tdr import Encoder
from gas_gym.preprocessing.actions import ActionScale
from gas_gym.preprocessing.images import ImageLayout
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


def portable(encoder: Encoder | None) -> Encoder:
    """Return a copy of ψ that can be traced, pull-back included."""
    assert encoder is not None
    copy = deepcopy(encoder).cpu()
    copy.add_module("network", _FirstMember(copy.network))
    return copy


class Pixels(nn.Module):
    """Lays out a batch of images as the eyes take them, each in one row."""

    def __init__(self, form: FrameFormat) -> None:
        super().__init__()
        places = np.arange(math.prod(form.shape)).reshape(1, *form.shape)
        order = as_frames(places).ravel()  # type: ignore[arg-type]
        # An agent that stacks frames is given them already laid out.
        is_laid_out = form.stack > 1 or (order == places.ravel()).all()
        self.order = None if is_laid_out else torch.tensor(order)

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.flatten(1).float()
        return pixels if self.order is None else pixels.index_select(1, self.order)


class _State(nn.Module):
    """From a state's entries, in the layout's order, to its row of pixels or of features."""

    def __init__(self, model: Model, *, pixels: bool = False) -> None:
        super().__init__()
        layout = model.layout
        formats = layout.formats if isinstance(layout, ImageLayout) else {}
        keys = list(layout.shapes)
        self.order = [keys.index(key) for key in dict.fromkeys([*formats, *keys])]
        self.readers = nn.ModuleList(
            Pixels(formats[key]) if key in formats else nn.Flatten() for key in keys
        )
        self.eyes = nn.Identity() if pixels or not model.eyes else deepcopy(model.eyes).cpu()

    def forward(self, *entries: Tensor) -> Tensor:
        return self.eyes(torch.cat([self.readers[i](entries[i]) for i in self.order], dim=1))


class Psi(nn.Module):
    """From a state's entries to its embedding."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.state, self.encoder = _State(model), portable(model.encoder)

    def forward(self, *entries: Tensor) -> Tensor:
        return self.encoder(self.state(*entries))[0]


class Act(nn.Module):
    """From a state's entries, then a direction, to the env's action."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        assert model.actor is not None
        self.actions, self.actor = model.actions, deepcopy(model.actor).cpu()
        self.actor.encoder = portable(model.encoder)
        self.state = _State(model, pixels=self.actor.reads_pixels)

    def forward(self, *inputs: Tensor) -> Tensor:
        return _restore(self.actor(self.state(*inputs[:-1]), inputs[-1]), self.actions)


def _restore(outputs: Tensor, scale: ActionScale) -> Tensor:
    """`ActionScale.restore`, in torch."""
    space = scale.space
    dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype
    if isinstance(space, spaces.Discrete):
        return (outputs.argmax(dim=1) + int(space.start)).to(dtype)
    low, high = torch.tensor(scale.low), torch.tensor(scale.high)
    actions = low + (outputs.clamp(-1, 1) + 1) / 2 * (high - low)
    actions = actions if dtype.is_floating_point else actions.round()
    wide = np.result_type(np.float32, space.low.dtype)
    least, most = (torch.tensor(bound.astype(wide)) for bound in (space.low, space.high))
    return actions.reshape(-1, *space.shape).to(least.dtype).clamp(least, most).to(dtype)
