"""What an export has in place of `jit`: every kernel runs as Python, or as its `plain` form."""

import ctypes
from typing import Any

import numpy as np

pointer = int


def njit(plain: Any = None, **_: Any) -> Any:
    return lambda function: plain or function


def carray(address: int, shape: Any, dtype: Any) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_byte * size).from_address(address))
