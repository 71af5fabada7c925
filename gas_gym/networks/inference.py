"""ψ and the actor for acting: copies of their weights, run on the CPU without torch.

At a control loop's batch sizes, torch spends most of its time between operations. `TDR` and
`Actor` remain the definition, and the tests hold these to them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gas_gym._kernels.activations import activate, deactivate
from gas_gym._kernels.jit import njit
from gas_gym._kernels.matmul import in_panels, multiply
from gas_gym.networks.actor import Actor
from gas_gym.networks.bridge import Bridge
from gas_gym.networks.callables import LARGEST, ROWS_AT_ONCE, EagerActor, EagerTDR, Embedded
from gas_gym.networks.mlp import StackedMLP
from gas_gym.networks.tdr import TDR
from gas_gym.preprocessing.encoding import MATRIX_SIZE
from gas_gym.utils.types import Floats, Indices

_f = np.float32


class _Network(NamedTuple):
    """An MLP, laid out for `multiply`."""

    weights: Floats
    layers: Indices
    """Where each starts in `weights`, its inputs and its outputs."""

    @classmethod
    def of(cls, network: StackedMLP, *, backwards: bool = False) -> "_Network":
        with torch.no_grad():
            weights, biases = ([_array(each[0]) for each in group] for group in network.folded())
        if backwards:
            weights, biases = [each.T for each in weights], [0 * each[:, :1].T for each in weights]
        packed = [in_panels(*layer) for layer in zip(weights, biases, strict=True)]
        starts = np.cumsum([0, *map(len, packed[:-1])])
        # Vectors load fastest from the start of a cache line.
        room = np.empty(sum(map(len, packed)) + 16, np.float32)
        aligned = room[-room.ctypes.data % 64 // 4 :][: len(room) - 16]
        return cls(
            np.concatenate(packed, out=aligned),
            np.column_stack([starts, list(map(np.shape, weights))]),
        )


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().float().cpu().numpy().copy()


class CompiledTDR:
    """`TDR`, as it was when this was made."""

    def __init__(self, tdr: TDR) -> None:
        self.network, self.size = _Network.of(tdr.network), tdr.size
        shift, scale, step = map(_array, (tdr.shift, tdr.scale, tdr.step))
        self.scaling = np.stack([shift, scale, scale * step])
        self._gain = tdr.gain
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
        for start in range(0, len(states), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            points[rows] = self.run(states[rows]).points
        return points


class CompiledActor:
    """`Actor`, as it was when this was made."""

    def __init__(self, actor: Actor) -> None:
        self.tdr, self._network = CompiledTDR(actor.tdr), _Network.of(actor.network)
        self._backwards = _Network.of(actor.tdr.network, backwards=True)
        self._scaling = np.stack([_array(actor.shift), _array(actor.scale)])
        self._pulls_back = actor.pulls_back

    def run(self, states: Floats, directions: Floats, embedded: Embedded | None = None) -> Floats:
        """Return the outputs. `embedded` saves running ψ again, if the planner has just done so."""
        _, inputs, kept, _ = embedded or self.tdr.run(states)
        directions = np.array(directions, np.float32, order="C")
        given = inputs, kept, directions, self._pulls_back, self.tdr.scaling, self._scaling
        return _act(*given, *self._backwards, *self._network)


def _points(tdr: TDR, states: Tensor) -> Tensor:
    return tdr(states)[0]


def eager_tdr(tdr: TDR) -> EagerTDR:
    return EagerTDR(Bridge(tdr, (tdr.state_size,), function=_points), tdr.size)


def compile_tdr(tdr: TDR) -> CompiledTDR | EagerTDR:
    return CompiledTDR(tdr) if tdr.is_plain else eager_tdr(tdr)


def compile_actor(actor: Actor) -> CompiledActor | EagerActor:
    is_plain = actor.tdr.is_plain and actor.network.is_plain
    return CompiledActor(actor) if is_plain else EagerActor(Bridge(actor))


@njit(error_model="numpy")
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


@njit()
def _forward(values: Floats, weights: Floats, layers: Indices, norm: np.bool_) -> Any:
    count, widest = len(values), layers[:-1, 2].max()
    kept = np.empty((len(layers) - 1, 2, count * widest), np.float32)
    for index in range(len(layers) - 1):
        values = multiply(values, weights, layers[index])
        shape, flat = (1, count, values.shape[1]), values.ravel()
        slopes = kept[index, 1, : len(flat)].reshape(shape)
        activate(values.reshape(shape), np.zeros((1, 1, shape[2]), np.float32), norm, slopes)
        for at in range(len(flat)):
            kept[index, 0, at] = flat[at]
    return multiply(values, weights, layers[-1]), kept


@njit()
def _embed(
    states: Floats, encoding: Any, scaling: Floats, gain: float, weights: Floats, layers: Indices
) -> tuple[Floats, Floats, Floats, bool]:
    inputs = np.empty((len(states), scaling.shape[1]), np.float32)
    scaled, finite = np.empty_like(inputs), True
    for row in range(len(states)):
        _encode(states[row], encoding, inputs[row])
        for column in range(scaling.shape[1]):
            scaled[row, column] = (inputs[row, column] - scaling[0, column]) * scaling[1, column]
            finite &= abs(scaled[row, column]) < LARGEST
    points, kept = _forward(scaled, weights, layers, np.bool_(True))
    for row, axis in np.ndindex(points.shape):
        points[row, axis] *= _f(gain)
        finite &= abs(points[row, axis]) < LARGEST
    return points, inputs, kept, finite


@njit(error_model="numpy")
def _act(
    inputs: Floats,
    kept: Floats,
    directions: Floats,
    pulls_back: bool,
    psi_scaling: Floats,
    scaling: Floats,
    back_weights: Floats,
    back_layers: Indices,
    weights: Floats,
    layers: Indices,
) -> Floats:
    (count, size), latent = inputs.shape, directions.shape[1]
    way = directions[:, : back_layers[-1, 1]].copy()
    for index in range(len(back_layers) - 1 if pulls_back else -1, -1, -1):
        way = multiply(way, back_weights, back_layers[index])
        if index:
            shape, own = (1, count, way.shape[1]), kept[index - 1]
            hidden, slopes = own[0, : way.size].reshape(shape), own[1, : way.size].reshape(shape)
            deactivate(way.reshape(shape), hidden, np.bool_(True), slopes)
    features = np.empty((count, layers[0, 1]), np.float32)
    for row in range(count):
        length = wanted = 0.0
        for axis in range(latent):
            features[row, size + axis] = directions[row, axis]
            wanted += directions[row, axis] ** 2 * (axis < back_layers[-1, 1])
        for column in range(size):
            features[row, column] = (inputs[row, column] - scaling[0, column]) * scaling[1, column]
            length += (way[row, column] * psi_scaling[2, column]) ** 2 if pulls_back else 0.0
        factor = 3 * np.sqrt(wanted / max(length, 1e-24))
        for column in range(size if pulls_back else 0):
            features[row, size + latent + column] = (
                way[row, column] * psi_scaling[2, column] * factor
            )
    return _forward(features, weights, layers, np.bool_(False))[0]
