"""A matrix product for acting, in which a row's result never depends on the rows beside it.

BLAS picks its order of summation by the batch's size, and a walking robot turns a last digit into
another episode. This sums in one order always. A tile's sums stay in vector registers, which
numba's own loops cannot be made to do, so the tile is written in LLVM's terms.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from gas_gym._kernels.jit import njit
from gas_gym.utils.types import Floats, Indices

_PANEL = 32
_VECTOR, _WORD = ir.VectorType(ir.FloatType(), _PANEL), ir.IntType(64)
# More rows than the registers hold would spill to memory. Their number changes no result.
_ROWS = 8 if binding.get_host_cpu_features().get("avx512f") else 2


def _tile(rows: int) -> Any:
    """Return a function that multiplies `rows` rows by one panel, given their addresses."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source, size, panel, target, width = values

        def at(address: Any, kind: Any, index: Any) -> Any:
            offset = builder.mul(index, _WORD(4))
            return builder.inttoptr(builder.add(address, offset), kind.as_pointer())

        biases = builder.load(at(panel, _VECTOR, builder.mul(size, _WORD(_PANEL))), align=4)
        entry, loop, end = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        index, *totals = (builder.phi(kind) for kind in (_WORD, *[_VECTOR] * rows))
        line = builder.load(at(panel, _VECTOR, builder.mul(index, _WORD(_PANEL))), align=4)
        first, sums = ir.VectorType(ir.IntType(32), _PANEL)([0] * _PANEL), []
        for row, total in enumerate(totals):
            place = builder.add(builder.mul(size, _WORD(row)), index)
            value = builder.load(at(source, ir.FloatType(), place))
            value = builder.insert_element(_VECTOR(None), value, _WORD(0))
            product = builder.fmul(
                builder.shuffle_vector(value, value, first), line, flags=["contract"]
            )
            sums.append(builder.fadd(total, product, flags=["contract"]))
        following = builder.add(index, _WORD(1))
        for phi, start, later in zip(
            [index, *totals], [_WORD(0), *[biases] * rows], [following, *sums], strict=True
        ):
            phi.add_incoming(start, entry)
            phi.add_incoming(later, loop)
        builder.cbranch(builder.icmp_signed("<", following, size), loop, end)
        builder.position_at_end(end)
        for row, total in enumerate(sums):
            builder.store(total, at(target, _VECTOR, builder.mul(width, _WORD(row))), align=4)

    def tile(typing: Any, source: Any, size: Any, panel: Any, target: Any, width: Any) -> Any:
        return types.void(*[types.int64] * 5), generate

    return intrinsic(tile)


_one_row, _many_rows = _tile(1), _tile(_ROWS)


def in_panels(weight: Floats, bias: Floats) -> Floats:
    """Lay out a layer in panels of outputs: a line of weights for each input, then the biases."""
    lines = np.pad(np.vstack([weight, bias]), ((0, 0), (0, -weight.shape[1] % _PANEL)))
    return lines.reshape(len(lines), -1, _PANEL).swapaxes(0, 1).ravel()


def _plain(inputs: Floats, weights: Floats, layer: Indices) -> Floats:
    start, size, width = layer
    lines = weights[start:][: -(-width // _PANEL) * (size + 1) * _PANEL].reshape(
        -1, size + 1, _PANEL
    )
    return np.array([(row @ lines[:, :-1] + lines[:, -1]).ravel()[:width] for row in inputs])


@njit(plain=_plain)
def multiply(inputs: Floats, weights: Floats, layer: Indices) -> Floats:
    """`layer` gives where its panels start in `weights`, its inputs and its outputs."""
    rows, size, width = len(inputs), layer[1], -(-layer[2] // _PANEL) * _PANEL
    outputs = np.empty((rows, width), np.float32)
    for column in range(0, width, _PANEL):
        panel = np.int64(weights.ctypes.data) + 4 * (layer[0] + column * (size + 1))
        row = 0
        while row < rows:
            source = np.int64(inputs.ctypes.data) + 4 * row * size
            target = np.int64(outputs.ctypes.data) + 4 * (row * width + column)
            if row + _ROWS <= rows:
                _many_rows(source, size, panel, target, width)
            else:
                _one_row(source, size, panel, target, width)
            row += _ROWS if row + _ROWS <= rows else 1
    return outputs if width == layer[2] else outputs[:, : layer[2]].copy()
