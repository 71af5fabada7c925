"""ψ and the actor as modules that run from raw entries to finished results."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import default_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from gas_gym.networks.mlp import StackedMLP
from gas_gym.networks.tdr import TDR

if TYPE_CHECKING:
    from gas_gym.model import Model


class Traced(NamedTuple):
    """A module to export, with examples of its inputs by name, and its output's name."""

    module: nn.Module
    inputs: Mapping[str, np.ndarray]
    output: str


class _Traceable(nn.Module):
    """Stands in for ψ's networks. ONNX has no autograd, so the gradient is recorded beforehand."""

    def __init__(self, network: StackedMLP, size: int, latent_size: int) -> None:
        super().__init__()
        self.network = network.requires_grad_(False)
        decompositions: Any = default_decompositions().materialize()
        record = make_fx(
            lambda inputs, outputs: network.input_gradient(inputs, outputs),
            decompositions,
            "symbolic",
            _allow_non_fake_inputs=True,
        )
        # A batch size that no other size shares, or the trace would tie the two together.
        self.gradient = record(torch.zeros(4099, size), torch.zeros(4099, latent_size))

    def forward(self, inputs: Tensor, *_: object) -> Tensor:
        return self.network(inputs)

    def input_gradient(self, inputs: Tensor, outputs: Tensor, *_: object) -> Tensor:
        return self.gradient(inputs, outputs)


def portable(tdr: TDR | None) -> TDR:
    """Return a copy of ψ that can be traced, pull-back included."""
    assert tdr is not None
    copy = deepcopy(tdr).cpu()
    if hasattr(copy, "network"):
        copy.add_module("network", _Traceable(copy.network, len(copy.shift), copy.size))
    return copy


class Psi(nn.Module):
    """From a state's entries, in the encoder's order, to its embedding."""

    def __init__(self, model: "Model") -> None:
        super().__init__()
        self.extractor, self.tdr = deepcopy(model.encoder.extractor), portable(model.tdr)
        self.encoder = replace(model.encoder, extractor=self.extractor and self.extractor.cpu())

    def rows(self, entries: tuple[Tensor, ...]) -> Tensor:
        return self.encoder.rows(dict(zip(self.encoder.steered_keys, entries, strict=True)))

    def forward(self, *entries: Tensor) -> Tensor:
        return self.tdr(self.encoder.features(self.rows(entries)))[0]


class Act(Psi):
    """From a state's entries, then a direction, to the env's action."""

    def __init__(self, model: "Model") -> None:
        super().__init__(model)
        assert model.actor is not None
        self.restore, self.actor = model.restore_tensor, deepcopy(model.actor).cpu()
        self.actor.tdr = self.tdr

    def forward(self, *inputs: Tensor) -> Tensor:
        states = self.encoder.actor_rows(self.rows(inputs[:-1]))
        return self.restore(self.actor(states, inputs[-1]), states)
