"""ψ and the actor for acting: copies of their weights, run on the CPU without torch.

At a control loop's batch sizes, torch spends most of its time between operations. `TDR` and
`Actor` remain the definition, and the tests hold these to them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gas_gym._kernels.activations import gelu, plain_gelu
from gas_gym._kernels.jit import njit
from gas_gym._kernels.matmul import LANES, PANEL, in_panels, multiply, multiply_back, padded
from gas_gym.networks.actor import Actor
from gas_gym.networks.mlp import StackedMLP
from gas_gym.networks.tdr import TDR
from gas_gym.preprocessing.encoding import MATRIX_SIZE
from gas_gym.utils.types import Floats, Indices

# So many rows' activations fit in the cache beside a layer's weights.
_BLOCK = 64
_ROWS_AT_ONCE = 1024
# Any larger, and a squared distance would overflow.
_LARGEST = 1e18
# The columns of `_Network.layers` after those that `multiply` reads.
_TARGET, _OUTPUTS, _SLOPES = 4, 5, 6
_LOOSE = {"contract", "reassoc", "nsz", "arcp"}
_f = np.float32


class _Network(NamedTuple):
    """An MLP that works in a table, with a row for each state and columns for each layer."""

    weights: Floats
    layers: Indices
    width: int
    """Of the table."""

    @classmethod
    def of(cls, network: StackedMLP) -> "_Network":
        weights, biases, gains, shifts = (
            [_array(tensor)[0] for tensor in group]
            for group in (network.weights, network.biases, network.norm_gains, network.norm_shifts)
        )
        for layer, (gain, shift) in enumerate(zip(gains, shifts, strict=True), start=1):
            biases[layer] = biases[layer] + shift @ weights[layer]
            weights[layer] = gain.T * weights[layer]
        packed = [in_panels(*layer) for layer in zip(weights, biases, strict=True)]
        layers, start, source, width = [], 0, 0, padded(len(weights[0]), LANES)
        for (inputs, outputs), panels in zip(map(np.shape, weights), packed, strict=True):
            span = padded(outputs, PANEL)
            product = start, padded(inputs, LANES), span // PANEL, source, width
            layers.append([*product, outputs, width + span])
            start, source, width = start + len(panels), width, width + 2 * span
        # Vectors load fastest from the start of a cache line.
        room = np.empty(start + LANES, np.float32)
        aligned = room[-room.ctypes.data % 64 // 4 :][:start]
        # An odd number of cache lines keeps a tile's rows out of each other's way.
        return cls(np.concatenate(packed, out=aligned), np.array(layers), width | LANES)


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().float().cpu().numpy().copy()


class Embedded(NamedTuple):
    """ψ of some states, and what it takes to pull a direction back through it."""

    points: Floats
    inputs: Floats
    """The states, encoded."""
    table: Floats
    finite: bool


class CompiledTDR:
    """`TDR`, as it was when this was made."""

    def __init__(self, tdr: TDR) -> None:
        self.network, self.size = _Network.of(tdr.network), tdr.size
        shift, scale, step = map(_array, (tdr.shift, tdr.scale, tdr.step))
        self.scaling = np.stack([shift, scale, scale * step])
        self.encoding, self._gain = tdr.encoding, tdr.gain
        self._encoding = (
            _array(tdr.encoding.kept),
            np.array(tdr.encoding.quaternions, np.int64),
            tdr.encoding.extra_columns.cpu().numpy(),
            _array(tdr.encoding.constants),
            len(tdr.encoding.angles),
        )

    def run(self, states: Floats) -> Embedded:
        states = np.array(states, np.float32, order="C")
        return Embedded(*_embed(states, self._encoding, self.scaling, self._gain, *self.network))

    def embed(self, states: Floats) -> Floats:
        """Return ψ of any number of states."""
        points = np.empty((len(states), self.size), np.float32)
        for start in range(0, len(states), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            points[rows] = self.run(states[rows]).points
        return points


class CompiledActor:
    """`Actor`, as it was when this was made."""

    def __init__(self, actor: Actor) -> None:
        self.tdr, self._network = CompiledTDR(actor.tdr), _Network.of(actor.network)
        self._scaling = np.stack([_array(actor.shift), _array(actor.scale)])
        self._pulls_back = actor.pulls_back

    def run(self, states: Floats, directions: Floats, embedded: Embedded | None = None) -> Floats:
        """Return the outputs. `embedded` saves running ψ again, if the planner has just done so."""
        tdr = self.tdr
        embedded = embedded or tdr.run(states)
        return _act(
            embedded.inputs,
            embedded.table,
            np.array(directions, np.float32, order="C"),
            self._pulls_back,
            tdr.scaling,
            tdr.network.weights,
            tdr.network.layers,
            self._scaling,
            *self._network,
        )


class EagerTDR:
    """Stands in for `CompiledTDR` where ψ is linear, or holds the user's own code."""

    def __init__(self, tdr: TDR) -> None:
        self.embed, self.encoding = tdr.embed, tdr.encoding

    def run(self, states: Floats) -> Embedded:
        points = self.embed(states)
        return Embedded(points, states, states, bool((np.abs(points) < _LARGEST).all()))


class EagerActor:
    """Stands in for `CompiledActor` where ψ is linear, or the actor is more than one MLP."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor

    @torch.no_grad()
    def run(self, states: Floats, directions: Floats, embedded: Embedded | None = None) -> Floats:
        inputs = (torch.tensor(x, device=self._actor.shift.device) for x in (states, directions))
        return self._actor(*inputs).cpu().numpy()


def compile_tdr(tdr: TDR) -> CompiledTDR | EagerTDR:
    return CompiledTDR(tdr) if tdr.is_plain else EagerTDR(tdr)


def compile_actor(actor: Actor) -> CompiledActor | EagerActor:
    is_plain = actor.tdr.is_plain and actor.network.is_plain
    return CompiledActor(actor) if is_plain else EagerActor(actor)


@njit(cache=True, fastmath=_LOOSE, error_model="numpy", plain=plain_gelu)
def _gelu(values: Floats, slopes: Floats) -> None:
    for index in range(len(values)):
        values[index], slopes[index] = gelu(values[index])


@njit(cache=True, fastmath=_LOOSE, error_model="numpy")
def _normalise(values: Floats, slopes: Floats) -> None:
    mean = variance = _f(0)
    for index in range(len(values)):
        mean += values[index]
    mean /= _f(len(values))
    for index in range(len(values)):
        variance += (values[index] - mean) * (values[index] - mean)
    # A variance that overflows must spoil the result, not turn it into zeros.
    factor = _f(1) / np.sqrt(variance / _f(len(values)) + _f(1e-6)) + _f(0) * variance
    for index in range(len(values)):
        values[index] = (values[index] - mean) * factor
        slopes[index] *= factor


@njit(cache=True, fastmath=_LOOSE, error_model="numpy")
def _through_activation(gradient: Floats, normed: Floats, slopes: Floats) -> None:
    """Take a gradient back through LayerNorm and GELU, in place."""
    mean = along = _f(0)
    for index in range(len(gradient)):
        mean += gradient[index]
        along += gradient[index] * normed[index]
    mean, along = mean / _f(len(gradient)), along / _f(len(gradient))
    for index in range(len(gradient)):
        gradient[index] = (gradient[index] - mean - along * normed[index]) * slopes[index]


@njit(cache=True)
def _forward(table: Floats, weights: Floats, layers: np.ndarray, layer_norm: np.bool_) -> None:
    for index in range(len(layers)):
        layer = layers[index]
        multiply(table, weights, layer)
        first, slope, size = layer[_TARGET], layer[_SLOPES], layer[_OUTPUTS]
        for row in range(len(table) if index < len(layers) - 1 else 0):
            values, slopes = table[row, first : first + size], table[row, slope : slope + size]
            _gelu(values, slopes)
            if layer_norm:
                _normalise(values, slopes)


@njit(cache=True)
def _backward(gradients: Floats, table: Floats, weights: Floats, layers: np.ndarray) -> None:
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        first, slope, size = layer[_TARGET], layer[_SLOPES], layer[_OUTPUTS]
        for row in range(len(table)):
            for column in range(first + size, slope):
                gradients[row, column] = 0
            if index < len(layers) - 1:
                _through_activation(
                    gradients[row, first : first + size],
                    table[row, first : first + size],
                    table[row, slope : slope + size],
                )
        multiply_back(gradients, weights, layer)


@njit(cache=True, error_model="numpy")
def _encode(state: Floats, encoding: Any, inputs: Floats) -> None:
    kept, quaternions, columns, constants, angles = encoding
    for column in range(len(state)):
        inputs[column] = state[column] * kept[column]
    for index in range(len(columns)):
        value, at = state[columns[index]], len(inputs) - len(columns) + index
        if index < 2 * angles:
            inputs[at] = np.cos(value * constants[index] - (index >= angles) * np.pi / 2)
        else:
            inputs[at] = value == constants[index]
    for index in range(len(quaternions)):
        start, at = quaternions[index], len(state) + MATRIX_SIZE * index
        w, x, y, z = state[start], state[start + 1], state[start + 2], state[start + 3]
        twice = 2 / max(w * w + x * x + y * y + z * z, 1e-24)
        halves = (
            *(-y * y - z * z, x * y - w * z, x * z + w * y),
            *(x * y + w * z, -x * x - z * z, y * z - w * x),
            *(x * z - w * y, y * z + w * x, -x * x - y * y),
        )
        for entry in range(MATRIX_SIZE):
            inputs[at + entry] = twice * halves[entry] + (entry % 4 == 0)


@njit(cache=True)
def _embed(
    states: Floats,
    encoding: Any,
    scaling: Floats,
    gain: float,
    weights: Floats,
    layers: np.ndarray,
    width: int,
) -> tuple[Floats, Floats, Floats, bool]:
    count, size = len(states), scaling.shape[1]
    inputs, table = np.empty((count, size), np.float32), np.empty((count, width), np.float32)
    points, finite = np.empty((count, layers[-1, _OUTPUTS]), np.float32), True
    for start in range(0, count, _BLOCK):
        stop = min(count, start + _BLOCK)
        for row in range(start, stop):
            _encode(states[row], encoding, inputs[row])
            for column in range(size):
                table[row, column] = (inputs[row, column] - scaling[0, column]) * scaling[1, column]
            for column in range(size, layers[0, _TARGET]):
                table[row, column] = 0
        _forward(table[start:stop], weights, layers, np.bool_(True))
        for row in range(start, stop):
            for axis in range(points.shape[1]):
                points[row, axis] = _f(gain) * table[row, layers[-1, _TARGET] + axis]
                finite &= abs(points[row, axis]) < _LARGEST
    return points, inputs, table, finite


@njit(cache=True, fastmath=_LOOSE, error_model="numpy")
def _length(values: Floats) -> np.float32:
    total = _f(0)
    for index in range(len(values)):
        total += values[index] * values[index]
    return np.sqrt(total)


@njit(cache=True, error_model="numpy")
def _act(
    inputs: Floats,
    psi_table: Floats,
    directions: Floats,
    pulls_back: bool,
    psi_scaling: Floats,
    psi_weights: Floats,
    psi_layers: np.ndarray,
    scaling: Floats,
    weights: Floats,
    layers: np.ndarray,
    width: int,
) -> Floats:
    (count, size), latent, axes = inputs.shape, directions.shape[1], psi_layers[-1, _OUTPUTS]
    outputs = np.empty((count, layers[-1, _OUTPUTS]), np.float32)
    table = np.empty((min(count, _BLOCK), width), np.float32)
    gradients = np.empty((len(table), psi_table.shape[1]), np.float32)
    for start in range(0, count, _BLOCK):
        rows = min(count - start, _BLOCK)
        for row in range(rows):
            for column in range(size):
                centred = inputs[start + row, column] - scaling[0, column]
                table[row, column] = centred * scaling[1, column]
            for axis in range(latent):
                table[row, size + axis] = directions[start + row, axis]
            for column in range(size + latent, layers[0, _TARGET]):
                table[row, column] = 0
            for axis in range(axes):
                gradients[row, psi_layers[-1, _TARGET] + axis] = directions[start + row, axis]
        if pulls_back:
            _backward(gradients[:rows], psi_table[start : start + rows], psi_weights, psi_layers)
            for row in range(rows):
                way = table[row, size + latent : 2 * size + latent]
                for column in range(size):
                    way[column] = gradients[row, column] * psi_scaling[2, column]
                length = max(float(_length(way)), 1e-12)
                factor = 3 * _length(directions[start + row, :axes]) / length
                for column in range(size):
                    way[column] *= _f(factor)
        _forward(table[:rows], weights, layers, np.bool_(False))
        for row in range(rows):
            for column in range(outputs.shape[1]):
                outputs[start + row, column] = table[row, layers[-1, _TARGET] + column]
    return outputs
