"""From a torch module to an ONNX file's content."""

import itertools
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from gas_gym.networks.bridge import Bridge
from gas_gym.networks.portable import Traced

OPSET = 18


def as_onnx(traced: Traced) -> bytes:
    """The inputs' first axis may have any size."""
    module, inputs, output = traced
    examples, batch = tuple(map(torch.tensor, inputs.values())), torch.export.Dim("batch")
    with _quiet():
        program = torch.onnx.export(
            module.eval().requires_grad_(False),
            examples,
            dynamo=True,
            dynamic_shapes=(({0: batch},) * len(examples),),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    _label(proto.graph, list(inputs), output)
    return proto.SerializeToString()


class _Bridged(torch.nn.Module):
    def __init__(self, bridge: Bridge) -> None:
        super().__init__()
        self.module, self.function = bridge.module, bridge.function

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(self.module, *inputs)


def bridge_as_onnx(bridge: Bridge) -> bytes:
    examples = (np.zeros((2, *shape), bridge.dtype) for shape in bridge.shapes)
    inputs = {f"input{at}": example for at, example in enumerate(examples)}
    return as_onnx(Traced(_Bridged(bridge), inputs, "output"))


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's notes on its own insides, and on packages that it could also serve."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            warnings.filterwarnings("ignore", "# The axis name")
            yield
    finally:
        logger.setLevel(level)


def _label(graph: Any, inputs: list[str], output: str) -> None:
    """Name the inputs and the output, and drop the stack traces, which hold this machine's paths.

    The inputs' names are the user's keys, so any other name must give way to them.
    """
    while output in inputs:
        output += "_"
    ends = [*graph.input, *graph.output]
    names = {value.name: name for value, name in zip(ends, [*inputs, output], strict=True)}
    spare = (f"value_{n}" for n in itertools.count() if f"value_{n}" not in inputs)
    inner = [each.name for each in graph.initializer], *(node.output for node in graph.node)
    for name in itertools.chain(*inner):
        if name and name not in names:
            names[name] = next(spare)
    for value in (*ends, *graph.initializer, *graph.value_info):
        value.name = names.get(value.name) or next(spare)
    for node in graph.node:
        for group in (node.input, node.output):
            group[:] = [name and names[name] for name in group]
    for part in (graph, *graph.node, *ends, *graph.initializer, *graph.value_info):
        part.ClearField("metadata_props")
