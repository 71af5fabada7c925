"""The distance between two rows, for numba's loops.

Left to itself, LLVM builds a loop for long rows, and on ψ's 31 values takes three times as long.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from gas_gym._kernels.jit import njit
from gas_gym.utils.types import Floats, Indices

_LANES = 8


@intrinsic
def _in_lanes(_: Any, a: Any, i: Any, b: Any, j: Any) -> Any:
    """Sum the squared gaps, `_LANES` at a time. A row must have at least that many values."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, second = (
            context.make_array(signature.args[n])(context, builder, arguments[n]) for n in (0, 2)
        )
        size = builder.extract_value(first.shape, 1)
        rows = [
            builder.gep(array.data, [builder.mul(row, builder.extract_value(array.shape, 1))])
            for array, row in ((first, arguments[1]), (second, arguments[3]))
        ]
        vector = ir.VectorType(ir.FloatType(), _LANES)

        def squares(start: Any) -> Any:
            pointers = (builder.bitcast(builder.gep(r, [start]), vector.as_pointer()) for r in rows)
            gap = builder.fsub(*(builder.load(pointer, align=4) for pointer in pointers))
            return builder.fmul(gap, gap)

        # The first load overlaps the second, so its later lanes are dropped.
        odd = builder.and_(size, size.type(_LANES - 1))
        wanted = builder.sub(builder.shl(size.type(1), odd), size.type(1))
        wanted = builder.trunc(wanted, ir.IntType(_LANES))
        wanted = builder.bitcast(wanted, ir.VectorType(ir.IntType(1), _LANES))
        start = builder.select(wanted, squares(size.type(0)), vector([0.0] * _LANES))
        total = cgutils.alloca_once_value(builder, start)
        with cgutils.for_range_slice(builder, odd, size, size.type(_LANES)) as (axis, _):
            builder.store(builder.fadd(builder.load(total), squares(axis)), total)
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), vector])
        name = f"llvm.vector.reduce.fadd.v{_LANES}f32"
        add_up = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(add_up, [ir.FloatType()(-0.0), builder.load(total)], fastmath=["fast"])

    return types.float32(a, types.intp, b, types.intp), generate


def squared_distance(a: Floats, i: int, b: Floats, j: int) -> np.float32:
    """Return the squared distance from row `i` of `a` to row `j` of `b`. Rows count from 0."""
    return np.square(a[i] - b[j]).sum()


@overload(squared_distance, jit_options={"fastmath": True, "forceinline": True}, strict=False)
def _compiled(a: Any, i: Any, b: Any, j: Any) -> Any:
    packed = all(each.layout == "C" and each.dtype == types.float32 for each in (a, b))

    def measure(a: Floats, i: int, b: Floats, j: int) -> np.float32:
        if packed and a.shape[1] >= _LANES:
            return _in_lanes(a, i, b, j)  # type: ignore[call-arg]
        total = np.float32(0)
        for axis in range(a.shape[1]):
            gap = a[i, axis] - b[j, axis]
            total += gap * gap
        return total

    return measure


@njit(plain=lambda points, rows, others: np.linalg.norm(points[rows] - points[others], axis=1))
def distances(points: Floats, rows: Indices, others: Indices) -> Floats:
    """Return the distance from each of the `rows` of `points` to its one of the `others`."""
    found = np.empty(len(rows), np.float32)
    for index in range(len(rows)):
        found[index] = np.sqrt(squared_distance(points, rows[index], points, others[index]))
    return found
