"""Letting threads share an object that may also be copied, or sent to another process."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Lock:
    """A reentrant lock, whose copy is a new one."""

    def __init__(self) -> None:
        self.held = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


def locked(method: _Method) -> _Method:
    """Have a method hold its object's `_lock`."""

    @wraps(method)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        with self._lock.held:
            return method(self, *arguments, **options)

    return cast(_Method, call)
