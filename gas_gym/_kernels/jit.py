"""numba's `njit`, with a cache that never fails and a first action that never waits for it.

Compiling what `predict` runs takes many seconds. So in a marked call, a kernel that is not in
the cache runs as Python while a thread compiles it. The two agree up to rounding.
"""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import numba
import numpy as np
from llvmlite.binding import ffi
from numba.core.caching import FunctionCache, NullCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

_P = ParamSpec("_P")
_R = TypeVar("_R")

# In seconds: the compiler shares the interpreter, so it lets the first action finish.
_HEAD_START = 0.5

_hurry, _in_python = ContextVar("hurry", default=False), ContextVar("in_python", default=False)
_compiling: dict[Any, threading.Timer] = {}
_patient = threading.Event()


def njit(*, cache: bool = True, plain: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Decorate a kernel. `plain` stands in for a body that Python cannot run, or not quickly."""

    def decorate(function: Callable[..., Any]) -> Any:
        kernel: Any = numba.njit(**options)(function)
        if cache:
            kernel._cache = _Cache(function)
        # numba asks this for something to call, whenever it has no code for the arguments' types.
        kernel._compile_for_args = partial(_code_for, kernel, plain or function)
        return kernel

    return decorate


def uncompiled_at_first(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark a function that a control loop calls, whose kernels must not wait for the compiler."""

    @wraps(function)
    def call(*arguments: _P.args, **options: _P.kwargs) -> _R:
        token = _hurry.set(not _patient.is_set())
        try:
            return function(*arguments, **options)
        finally:
            _hurry.reset(token)

    return call


def wait_for_compiler() -> None:
    """Run compiled code only from now on, so that results repeat to the last digit.

    Any kernel outside a marked call does this too: a process that learns is in no hurry.
    """
    _patient.set()


class _NotCachedError(Exception):
    pass


class _Cache(NullCache):
    """numba's cache, but that a folder or a file that cannot be used is as good as none."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._files: Any = None
        with suppress(RuntimeError, OSError):
            self._files = FunctionCache(function)

    def load_overload(self, signature: Any, context: Any) -> Any:
        found = None
        if self._files is not None:
            # `load_overload` would first import all that compiling needs, SciPy included.
            rtsys.initialize(context)
            try:
                found = self._files._load_overload(signature, context)
            except Exception:  # A damaged pickle may raise anything.
                with suppress(OSError):
                    self._files.flush()
        if found is None and _hurry.get():
            raise _NotCachedError
        return found

    def save_overload(self, signature: Any, result: Any) -> None:
        if self._files is not None:
            with suppress(Exception):
                self._files.save_overload(signature, result)


def _code_for(kernel: Any, plain: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    if _in_python.get():
        return plain
    compiled = partial(type(kernel)._compile_for_args, kernel, *arguments)
    if not _hurry.get():
        wait_for_compiler()
        return compiled()
    # Even reading the cache would wait for a compiler that is at work.
    if not any(thread.is_alive() for thread in list(_compiling.values())):
        with suppress(_NotCachedError):
            return compiled()
    types = tuple(map(numba.typeof, arguments))
    thread = threading.Timer(_HEAD_START, kernel.compile, [types])
    if _compiling.setdefault((kernel, types), thread) is thread:
        thread.daemon = True
        thread.start()
    return partial(_as_python, plain)


def _as_python(plain: Callable[..., Any], *arguments: Any) -> Any:
    token = _in_python.set(True)
    try:
        with np.errstate(all="ignore"):
            return plain(*arguments)
    finally:
        _in_python.reset(token)


@atexit.register
def _leave_llvm() -> None:
    """A thread that is inside LLVM as the process ends would crash it."""
    if any(thread.is_alive() for thread in list(_compiling.values())):
        ffi.lib._lock.__enter__()


if hasattr(os, "register_at_fork"):
    # A child has none of the threads, so it must not inherit their lock, or count on them.
    _lock = global_compiler_lock
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
    os.register_at_fork(after_in_child=_compiling.clear)
