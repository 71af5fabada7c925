"""Matrix products for acting, in which a row's result never depends on the rows beside it.

BLAS picks its order of summation by the batch's size, and a walking robot turns a last digit into
another episode. These sum in one order always. Each is a tile whose sums stay in vector registers,
which numba's own loops cannot be made to do, so the tiles are written in LLVM's terms.

A layer's weights lie in panels of `PANEL` outputs: a row of biases, then a row for each input.
"""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from gas_gym._kernels.jit import njit

LANES = 16
PANEL = 2 * LANES

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
# The rows of a forward tile, and the sums that a backward one keeps at once. More than the
# registers hold would spill to memory. Neither changes a result.
_ROWS, _SUMS = (8, 16) if "+avx512f" in get_host_cpu_features() else (2, 4)


class _Vectors:
    """Writes the instructions for vectors of `LANES` floats."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def at(self, pointer: Any, *steps: tuple[Any, Any]) -> Any:
        """Move a pointer on by each (count, size) of `steps`."""
        for step in steps:
            count, size = (cgutils.intp_t(n) if isinstance(n, int) else n for n in step)
            pointer = self.builder.gep(pointer, [self.builder.mul(count, size)])
        return pointer

    def load(self, pointer: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)

    def store(self, vector: Any, pointer: Any) -> None:
        self.builder.store(vector, self.builder.bitcast(pointer, vector.type.as_pointer()), align=4)

    def pick(self, first: Any, second: Any, lanes: Any) -> Any:
        mask = ir.Constant(ir.VectorType(cgutils.int32_t, len(lanes)), list(lanes))
        return self.builder.shuffle_vector(first, second, mask)

    def repeat(self, pointer: Any) -> Any:
        value = self.builder.load(pointer)
        vector = self.builder.insert_element(_VECTOR(None), value, cgutils.int32_t(0))
        return self.pick(vector, vector, [0] * LANES)

    def add_product(self, total: Any, first: Any, second: Any) -> None:
        builder, kind = self.builder, ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        fused = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
        builder.store(builder.call(fused, [first, second, builder.load(total)]), total)


def _tile(write: Any, rows: int) -> Any:
    """Return a function of (table, source, target, weights, start, inputs, panels).

    It reads `rows` rows of `table` from the element `source` on, and writes them from `target` on.
    """

    @intrinsic
    def tile(  # type: ignore[no-untyped-def]
        typing, table, source, target, weights, start, inputs, panels
    ):
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            vectors = _Vectors(builder)
            cells, flat = (
                context.make_array(signature.args[i])(context, builder, values[i]) for i in (0, 3)
            )
            stride = builder.extract_value(cells.shape, 1)
            sources, targets = (
                [vectors.at(cells.data, (first, 1), (row, stride)) for row in range(rows)]
                for first in values[1:3]
            )
            write(vectors, sources, targets, vectors.at(flat.data, (values[4], 1)), *values[5:])

        whole = types.intp
        return types.void(table, whole, whole, weights, whole, whole, whole), generate

    return tile


def _write_forward(
    vectors: _Vectors, sources: Any, targets: Any, weights: Any, inputs: Any, _: Any
) -> None:
    """One panel's outputs."""
    builder, halves = vectors.builder, range(PANEL // LANES)
    biases = [vectors.load(vectors.at(weights, (half, LANES))) for half in halves]
    totals = [[cgutils.alloca_once_value(builder, bias) for bias in biases] for _ in sources]
    with cgutils.for_range(builder, inputs) as loop:
        line = vectors.at(weights, (1, PANEL), (loop.index, PANEL))
        factors = [vectors.load(vectors.at(line, (half, LANES))) for half in halves]
        for source, own in zip(sources, totals, strict=True):
            value = vectors.repeat(vectors.at(source, (loop.index, 1)))
            for total, factor in zip(own, factors, strict=True):
                vectors.add_product(total, value, factor)
    for target, own in zip(targets, totals, strict=True):
        for half, total in enumerate(own):
            vectors.store(builder.load(total), vectors.at(target, (half, LANES)))


def _write_backward(
    vectors: _Vectors, sources: Any, targets: Any, weights: Any, inputs: Any, panels: Any
) -> None:
    """`LANES` dot products, each of a row with one input's weights in every panel."""
    builder, count = vectors.builder, LANES // len(sources)
    totals = [cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in range(LANES)]
    panel_size = builder.mul(builder.add(inputs, inputs.type(1)), inputs.type(PANEL))
    # Two rows by two lines at the least, so that each load serves twice.
    pairs = sorted(product(range(len(sources)), range(count)), key=lambda p: (p[0] // 2, p[1]))
    for first in range(0, LANES, _SUMS):
        with cgutils.for_range(builder, panels) as loop:
            for half, (row, line) in product(range(PANEL // LANES), pairs[first : first + _SUMS]):
                value = vectors.at(sources[row], (loop.index, PANEL), (half, LANES))
                factor = vectors.at(weights, (loop.index, panel_size), (half, LANES), (line, PANEL))
                vectors.add_product(totals[row * count + line], *map(vectors.load, (value, factor)))
    sums = [builder.load(total) for total in totals]
    while len(sums) > 1:
        sums = [
            builder.fadd(*(vectors.pick(*pair, range(odd, 2 * LANES, 2)) for odd in (0, 1)))
            for pair in zip(sums[::2], sums[1::2], strict=True)
        ]
    for row, target in enumerate(targets):
        vectors.store(vectors.pick(sums[0], sums[0], range(row * count, (row + 1) * count)), target)


_forward_1, _forward_tile = _tile(_write_forward, 1), _tile(_write_forward, _ROWS)
_backward_1, _backward_4 = _tile(_write_backward, 1), _tile(_write_backward, 4)


def padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def in_panels(weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Lay out a weight of shape (inputs, outputs), with zeros to fill whole lanes and panels."""
    inputs, outputs = weight.shape
    lines = np.zeros((1 + padded(inputs, LANES), padded(outputs, PANEL)), np.float32)
    lines[0, :outputs], lines[1 : 1 + inputs, :outputs] = bias, weight
    return lines.reshape(len(lines), -1, PANEL).swapaxes(0, 1).ravel()


def _plain(table: np.ndarray, weights: np.ndarray, layer: np.ndarray, back: bool = False) -> None:
    start, inputs, panels, source, target = layer[:5]
    lines = weights[start : start + panels * (inputs + 1) * PANEL].reshape(panels, -1, PANEL)
    for row in table:
        before, after = row[source : source + inputs], row[target : target + panels * PANEL]
        if back:
            before[:] = (lines[:, 1:] @ after.reshape(panels, PANEL, 1)).sum(axis=(0, 2))
        else:
            after[:] = (lines[:, 0] + before @ lines[:, 1:]).ravel()


@njit(cache=True, plain=_plain)
def multiply(table: np.ndarray, weights: np.ndarray, layer: np.ndarray) -> None:
    """Compute a layer's outputs from its inputs, both being columns of `table`.

    `layer` starts with its first weight, padded inputs, panels, input column and output column.
    """
    start, inputs, panels, source, target = layer[0], layer[1], layer[2], layer[3], layer[4]
    rows, stride = table.shape
    for panel in range(panels):
        first, column = start + panel * (inputs + 1) * PANEL, target + panel * PANEL
        for row in range(0, rows - _ROWS + 1, _ROWS):
            _forward_tile(
                table, row * stride + source, row * stride + column, weights, first, inputs, 1
            )
        for row in range(rows - rows % _ROWS, rows):
            _forward_1(
                table, row * stride + source, row * stride + column, weights, first, inputs, 1
            )


@njit(cache=True, plain=partial(_plain, back=True))
def multiply_back(table: np.ndarray, weights: np.ndarray, layer: np.ndarray) -> None:
    """Compute the gradient at a layer's inputs from that at its outputs, laid out alike."""
    start, inputs, panels, target, source = layer[0], layer[1], layer[2], layer[3], layer[4]
    rows, stride = table.shape
    for block in range(0, inputs, LANES):
        for row in range(0, rows - 3, 4):
            at = row * stride
            for line in range(block, block + LANES, 4):
                first = start + (1 + line) * PANEL
                _backward_4(table, at + source, at + target + line, weights, first, inputs, panels)
        for row in range(rows - rows % 4, rows):
            at, first = row * stride, start + (1 + block) * PANEL
            _backward_1(table, at + source, at + target + block, weights, first, inputs, panels)
