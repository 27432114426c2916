"""A variable of which each thread has its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
V = TypeVar("V")


class ThreadLocal(threading.local, Generic[V]):
    def __init__(self, default: V) -> None:
        self.value = default

    def call_with(self, value: V, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Ctrl-C can skip the `__exit__` of a `with` block, as it starts. It cannot skip this `finally`."""
        previous = self.value
        try:
            self.value = value
            return function(*args, **kwargs)
        finally:
            self.value = previous

    def override(self, value: V) -> _Override[V]:
        """`call_with` as a block. Use it only to lift what an enclosing call has set, and will put back."""
        return _Override(self, value)


class _Override(Generic[V]):
    """It is no generator, which after Ctrl-C would restore its old value whenever it was collected."""

    __slots__ = ("_previous", "_value", "_variable")

    def __init__(self, variable: ThreadLocal[V], value: V) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._previous = self._variable.value
        self._variable.value = self._value

    def __exit__(self, *_: object) -> None:
        self._variable.value = self._previous
