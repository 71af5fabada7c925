"""numba's `njit`, with a cache that never fails and a first action that never waits for it.

Compiling what `predict` runs takes many seconds. So in a call that is `uncompiled_at_first`, a
kernel that is not in the cache runs as Python while a thread compiles it. The two agree up to
rounding.
"""

import atexit
import ctypes
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property, partial, wraps
from pathlib import Path
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import numba
import numpy as np
from numba import carray as carray
from numba import types
from numba.extending import intrinsic, overload

_P = ParamSpec("_P")
_R = TypeVar("_R")

# In seconds: the compiler shares the interpreter, so it lets the first action finish.
_HEAD_START = 0.5

_may_skip, _in_python = ContextVar("may_skip", default=False), ContextVar("python", default=False)
_patient, _compiler = threading.Event(), threading.RLock()
_waiting: set["Kernel"] = set()
_loaded: list[Any] = []


class Kernel:
    """A compiled function. `plain` stands in for a body that Python cannot run, or not quickly."""

    def __init__(self, function: Any, plain: Any = None, **options: Any) -> None:
        self.function, self.plain, self.options = function, plain or function, options
        self.is_ready = False

    @cached_property
    def compiled(self) -> Any:
        """numba's own, which calls numba's own in place of other kernels."""
        code, names = self.function.__code__, dict(self.function.__globals__)
        names |= {n: names[n].compiled for n in code.co_names if isinstance(names.get(n), Kernel)}
        function = FunctionType(code, names)
        try:
            _loaded.append(numba.njit(cache=True, **self.options)(function))
        except RuntimeError:  # There is no folder to write to.
            _loaded.append(numba.njit(**self.options)(function))
        return _loaded[-1]

    def __call__(self, *arguments: Any) -> Any:
        if _in_python.get():
            return self.plain(*arguments)
        if not self.is_ready:
            compile_it = partial(self._compile, tuple(map(numba.typeof, arguments)))
            if not _may_skip.get():
                wait_for_compiler()
            # Even reading the cache would wait for a compiler that is at work.
            elif _waiting or not self._is_cached():
                return self._meanwhile(compile_it, arguments)
            compile_it()
        return self.compiled(*arguments)

    def _is_cached(self) -> bool:
        folder, source = self.compiled.stats.cache_path, Path(self.function.__code__.co_filename)
        files = Path(folder).glob(f"{source.stem}.{self.function.__name__}-*") if folder else ()
        return any(each.stat().st_mtime >= source.stat().st_mtime for each in files)

    def _compile(self, types: tuple[Any, ...]) -> None:
        with _compiler:
            try:
                self.compiled.compile(types)
            except Exception:  # A damaged file of the cache may raise anything, as may a full disk.
                for each in [each for each in _loaded if not each.signatures]:
                    with suppress(OSError):
                        each.recompile()
                self.compiled.compile(types)
            self.is_ready = True
            _waiting.discard(self)

    def _meanwhile(self, compile_it: Callable[[], None], arguments: tuple[Any, ...]) -> Any:
        if self not in _waiting:
            _waiting.add(self)
            thread = threading.Timer(_HEAD_START, compile_it)
            thread.daemon = True
            thread.start()
        token = _in_python.set(True)
        try:
            with np.errstate(all="ignore"):
                return self.plain(*arguments)
        finally:
            _in_python.reset(token)


def njit(**options: Any) -> Any:
    return partial(Kernel, **options)


def uncompiled_at_first(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark a function that a control loop calls, whose kernels must not wait for the compiler."""

    @wraps(function)
    def call(*arguments: _P.args, **options: _P.kwargs) -> _R:
        token = _may_skip.set(not _patient.is_set())
        try:
            return function(*arguments, **options)
        finally:
            _may_skip.reset(token)

    return call


def wait_for_compiler() -> None:
    """Run compiled code only from now on, so that results repeat to the last digit.

    Any kernel outside a marked call does this too: a process that learns can wait.
    """
    _patient.set()


# A thread that is inside LLVM as the process ends, or forks, would crash it or the child.
atexit.register(_compiler.acquire)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_compiler.acquire, after_in_parent=_compiler.release)
    os.register_at_fork(after_in_child=_compiler.release)
    os.register_at_fork(after_in_child=_waiting.clear)


def _as_pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate


def pointer(address: Any) -> Any:
    return ctypes.c_void_p(int(address))


@overload(pointer, inline="always")
def _compiled_pointer(address):  # type: ignore[no-untyped-def]
    cast = intrinsic(_as_pointer)
    return lambda address: cast(address)
