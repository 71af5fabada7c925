"""ψ and the actor as modules that run from raw entries to finished results."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import default_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from gas_gym.model import Model
from gas_gym.networks.chunks import ChunkActor
from gas_gym.networks.tdr import TDR, LinearTDR
from gas_gym.objects.successors import Successors
from gas_gym.torch_layers.mlp import StackedMLP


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
    if not isinstance(copy, LinearTDR):
        copy.add_module("network", _Traceable(copy.network, len(copy.shift), copy.size))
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
        self.restore, self.actor = model.restore_tensor, deepcopy(model.actor).cpu()
        self.actor.tdr = self.tdr

    def forward(self, *inputs: Tensor) -> Tensor:
        states = self.layout.actor_rows(self.rows(inputs[:-1]))
        return self.restore(self.actor(states, inputs[-1]))


class Chunk(Act):
    """From a state's entries, those of a step earlier, and a direction, to the next few actions."""

    def forward(self, *inputs: Tensor) -> Tensor:
        actor, count = self.actor, len(inputs) // 2
        assert isinstance(actor, ChunkActor)
        chunks = actor.chunks(self.rows(inputs[:count]), self.rows(inputs[count:-1]), inputs[-1])
        steps = chunks[:, : actor.played].unbind(dim=1)
        return torch.stack([self.restore(step) for step in steps], dim=1)


class Events(nn.Module):
    """From flat states, with their search's start and goal, to their successors and ψ of those."""

    def __init__(self, successors: Successors) -> None:
        super().__init__()
        self.successors = deepcopy(successors).cpu()

    def forward(self, *inputs: Tensor) -> Tensor:
        states, starts, goals = inputs
        found = self.successors(states, self.successors.eased(starts, goals))
        points = self.successors.tdr(found[..., :-3].flatten(0, 1))[0]
        return torch.cat(
            [found[..., :-3], points.unflatten(0, found.shape[:2]), found[..., -3:]], dim=2
        )
