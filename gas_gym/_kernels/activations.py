"""GELU and LayerNorm in one pass over a layer, in place, for training on a CPU.

In torch these take more time than the layer's matrix product. The arrays hold float32, or the
bits of bfloat16 as int16.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from gas_gym._kernels.jit import njit

_f: Any = np.float32
_intrinsic: Any = intrinsic  # Its type hints do not know that numba supplies the first argument.
# Past ±_FLAT, GELU is x or 0. Within, Φ(x) and GELU's slope are each 1/2 + x·P(x²)/Q(x²), fitted to
# within 3e-7 and 3e-6.
_FLAT = _f(5.5)
_CDF = _f([3.989408e-1, 5.565220e-2, 6.986180e-3, 4.705688e-4, 1.889999e-5, 1.667643e-7])
_SLOPE = _f([7.978841e-1, -2.170923e-2, 1.320277e-2, 2.137608e-4, 2.431075e-5, 1.205914e-7])
_Q = _f([1, 3.0614475e-1, 4.357029e-2, 3.738731e-3, 2.132623e-4, 4.609723e-6, 1.057238e-8])
_OPTIONS: dict[str, Any] = {"fastmath": True, "error_model": "numpy", "nogil": True}


@_intrinsic
def _load(_: Any, stored: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        if stored == types.float32:
            return arguments[0]
        word = context.get_value_type(types.int32)
        bits = builder.shl(builder.zext(arguments[0], word), word(16))
        return builder.bitcast(bits, context.get_value_type(types.float32))

    return types.float32(stored), emit


@_intrinsic
def _stored(_: Any, value: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        if array.dtype == types.float32:
            return arguments[0]
        word = context.get_value_type(types.int32)
        rounded = builder.add(builder.bitcast(arguments[0], word), word(0x8000))
        return builder.trunc(builder.lshr(rounded, word(16)), context.get_value_type(types.int16))

    return array.dtype(types.float32, array), emit


@njit(inline="always", **_OPTIONS)
def _quintic(c: np.ndarray, t: np.float32) -> np.float32:
    return c[0] + t * (c[1] + t * (c[2] + t * (c[3] + t * (c[4] + t * c[5]))))


@njit(inline="always", **_OPTIONS)
def gelu(value: np.float32) -> tuple[np.float32, np.float32]:
    """Return GELU and its slope, in arithmetic that vectorises."""
    x = min(max(value, -_FLAT), _FLAT)
    t = x * x
    q = _Q[0] + t * (_Q[1] + t * (_Q[2] + t * (_Q[3] + t * (_Q[4] + t * (_Q[5] + t * _Q[6])))))
    share = x / q
    # Exactly 0 for a unit that is off, or Adam would scale the fit's error up to a whole step.
    on = _f(1) if value > -_FLAT else _f(0)
    cdf, slope = _f(0.5) + share * _quintic(_CDF, t), _f(0.5) + share * _quintic(_SLOPE, t)
    return on * value * cdf, on * slope


def plain_gelu(values: np.ndarray, slopes: np.ndarray) -> None:
    """`gelu` of an array of float32, in place and in NumPy."""
    x, on = values.clip(-_FLAT, _FLAT), values > -_FLAT
    q, cdf, slope = (np.polyval(each[::-1], x * x) for each in (_Q, _CDF, _SLOPE))
    values[:], slopes[:] = on * values * (0.5 + x / q * cdf), on * (0.5 + x / q * slope)


def _plain_activate(hidden: np.ndarray, bias: np.ndarray, norm: bool, slopes: np.ndarray) -> None:
    steep = slopes if slopes.size else np.empty_like(hidden)
    hidden += bias
    plain_gelu(hidden, steep)
    if norm:
        factor = 1 / np.sqrt(hidden.var(axis=-1, keepdims=True) + 1e-6)
        hidden[:], steep[:] = (
            (hidden - hidden.mean(axis=-1, keepdims=True)) * factor,
            steep * factor,
        )


def _plain_deactivate(
    gradient: np.ndarray, hidden: np.ndarray, norm: bool, slopes: np.ndarray
) -> np.ndarray:
    if norm:
        along = (gradient * hidden).mean(axis=-1, keepdims=True)
        gradient -= gradient.mean(axis=-1, keepdims=True) + along * hidden
    gradient *= slopes
    return gradient.sum(axis=1, keepdims=True)


@njit(plain=_plain_activate, **_OPTIONS)
def activate(hidden: np.ndarray, bias: np.ndarray, norm: bool, slopes: np.ndarray) -> None:
    """Add `bias` (members, 1, width) to `hidden` (members, rows, width), then activate it.

    Fills `slopes`, unless it is empty, with what `deactivate` needs.
    """
    members, rows, width = hidden.shape
    values, steep = np.empty(width, _f), np.empty(width, _f)
    for member in range(members):
        for row in range(rows):
            total = _f(0)
            for i in range(width):
                values[i], steep[i] = gelu(_load(hidden[member, row, i]) + bias[member, 0, i])
                total += values[i]
            mean, factor = _f(0), _f(1)
            if norm:
                mean, squares = total / _f(width), _f(0)
                for i in range(width):
                    squares += (values[i] - mean) * (values[i] - mean)
                factor = _f(1) / np.sqrt(squares / _f(width) + _f(1e-6))
            for i in range(width):
                hidden[member, row, i] = _stored((values[i] - mean) * factor, hidden)
            if slopes.size:
                for i in range(width):
                    slopes[member, row, i] = _stored(steep[i] * factor, slopes)


@njit(plain=_plain_deactivate, **_OPTIONS)
def deactivate(
    gradient: np.ndarray, hidden: np.ndarray, norm: bool, slopes: np.ndarray
) -> np.ndarray:
    """Take `gradient` back through `activate`, in place. Returns the bias's gradient."""
    members, rows, width = hidden.shape
    bias = np.zeros((members, 1, width), _f)
    for member in range(members):
        for row in range(rows):
            mean = along = _f(0)
            if norm:
                for i in range(width):
                    mean += _load(gradient[member, row, i])
                    along += _load(gradient[member, row, i]) * _load(hidden[member, row, i])
                mean, along = mean / _f(width), along / _f(width)
            for i in range(width):
                left = _load(gradient[member, row, i]) - mean
                left -= along * _load(hidden[member, row, i])
                left *= _load(slopes[member, row, i])
                gradient[member, row, i] = _stored(left, gradient)
                bias[member, 0, i] += left
    return bias


def _plain_fold(
    weight: np.ndarray, bias: np.ndarray, gain: np.ndarray, shift: np.ndarray, folded: np.ndarray
) -> np.ndarray:
    folded[:] = gain.swapaxes(1, 2) * weight
    return bias + shift @ weight


@njit(plain=_plain_fold, **_OPTIONS)
def fold(
    weight: np.ndarray, bias: np.ndarray, gain: np.ndarray, shift: np.ndarray, folded: np.ndarray
) -> np.ndarray:
    """Move a LayerNorm's gain and shift into the next layer. Fills its weight; returns its bias."""
    members, inputs, width = weight.shape
    bias = bias.copy()
    for member in range(members):
        for row in range(inputs):
            factor, offset = gain[member, 0, row], shift[member, 0, row]
            for i in range(width):
                folded[member, row, i] = _stored(factor * weight[member, row, i], folded)
                bias[member, 0, i] += offset * weight[member, row, i]
    return bias


@njit(**_OPTIONS)
def unfold(
    gradient: np.ndarray,
    of_bias: np.ndarray,
    weight: np.ndarray,
    gain: np.ndarray,
    shift: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Take a layer's gradients back through `fold`, to its weight, the gain and the shift."""
    members, inputs, width = weight.shape
    of_weight, of_gain, of_shift = np.empty_like(weight), np.empty_like(gain), np.empty_like(gain)
    for member in range(members):
        for row in range(inputs):
            factor, offset = gain[member, 0, row], shift[member, 0, row]
            by_weights = by_bias = _f(0)
            for i in range(width):
                value = _load(gradient[member, row, i])
                of_weight[member, row, i] = factor * value + offset * of_bias[member, 0, i]
                by_weights += value * weight[member, row, i]
                by_bias += of_bias[member, 0, i] * weight[member, row, i]
            of_gain[member, 0, row], of_shift[member, 0, row] = by_weights, by_bias
    return of_weight, of_gain, of_shift
