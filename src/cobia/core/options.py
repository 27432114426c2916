"""Settings that steer the choice of kernel, and the rest of what belongs to the calling thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from cobia.core.arguments import as_int
from cobia.core.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    from cobia.core.adapter import Lender
    from cobia.core.dispatch import Interceptor

R = TypeVar("R")


class Options(NamedTuple):
    tune: bool | None = None  # None leaves it to the caller: `compile` tunes, eager calls do not.
    deterministic: bool = False
    workspace_limit: int | None = None
    tf32: bool = False
    sum_in_16_bits: bool = False


class ThreadState(threading.local):
    options = Options()
    interceptor: Interceptor | None = None
    lender: Lender | None = None
    launches: list[Any] | None = None  # Receives those on a lender's arrays, with their addresses.


state = ThreadState()


def call_with(name: str, value: Any, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """Call `function` with one attribute of this thread's state set.

    Ctrl-C can arrive as the `__exit__` of a `with` block starts, and skip it. It cannot skip this `finally`.
    """
    previous = getattr(state, name)
    try:
        setattr(state, name, value)
        return function(*args, **kwargs)
    finally:
        setattr(state, name, previous)


class overriding:
    """`call_with` as a block. Use it only to lift what an enclosing call has set, and will put back.

    It is no generator, which after Ctrl-C would restore its old value whenever it was collected.
    """

    __slots__ = ("_name", "_previous", "_value")

    def __init__(self, name: str, value: Any) -> None:
        self._name, self._value = name, value

    def __enter__(self) -> None:
        self._previous = getattr(state, self._name)
        setattr(state, self._name, self._value)

    def __exit__(self, *_: object) -> None:
        setattr(state, self._name, self._previous)


_UNCHANGED: Any = object()


@contextmanager
def options(
    *,
    tune: bool = _UNCHANGED,
    deterministic: bool = _UNCHANGED,
    workspace_limit: int | None = _UNCHANGED,
    tf32: bool = _UNCHANGED,
    sum_in_16_bits: bool = _UNCHANGED,
) -> Iterator[None]:
    """Change settings for the calling thread, inside a `with` block. Those not named stay as they are.

    tune: race the candidates for each new problem, and keep the winner on disk.
    deterministic: use only kernels that give the same bits on every run.
    workspace_limit: the most scratch memory that one op may use, in bytes; None for the default.
    tf32: let float32 convolutions and matrix products round their inputs to TF32 on tensor cores.
    sum_in_16_bits: let 16-bit ones round their sums to 16 bits on the way, where that is faster.
    """
    changes: dict[str, Any] = {}
    flags = {"tune": tune, "deterministic": deterministic, "tf32": tf32, "sum_in_16_bits": sum_in_16_bits}
    for name, value in flags.items():
        if value is _UNCHANGED:
            continue
        if not isinstance(value, bool):
            raise ArgumentTypeError(f"options: {name} must be True or False, got {value!r}")
        changes[name] = value
    if workspace_limit is not _UNCHANGED:
        if workspace_limit is not None:
            workspace_limit = as_int(workspace_limit, "options: workspace_limit")
            if workspace_limit < 0:
                raise ArgumentError(f"options: workspace_limit must not be negative, got {workspace_limit}")
        changes["workspace_limit"] = workspace_limit
    previous = state.options
    try:
        state.options = previous._replace(**changes)
        yield
    finally:
        state.options = previous
