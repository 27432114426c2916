"""What the core needs from an array library. Those other than NumPy are in `cobia.interop`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np

from cobia.core import forks, host
from cobia.core.backend import Stream
from cobia.core.buffer import Buffer
from cobia.core.device import Device
from cobia.core.errors import ArgumentTypeError, TraceError
from cobia.core.layout import Spec
from cobia.core.tensor import Tensor
from cobia.core.thread_local import ThreadLocal


class ExternalAllocator(Protocol):
    """A library's stream and its memory, which a thread's work goes to between `begin` and `end`."""

    @property
    def stream(self) -> Stream: ...

    capturing: bool  # Whether the library is recording the stream into a graph of its own.

    def begin(self) -> Any:
        """Returns what `end` needs."""

    def end(self, previous: Any) -> None: ...

    def allocate(self, nbytes: int, spec: Spec | None) -> Buffer:
        """For a result that is laid out as `spec`, or else for scratch."""

    def new_array(self, spec: Spec) -> tuple[Any, int]:
        """One of the library's own, which is dense, and its address."""


external_allocator: ThreadLocal[ExternalAllocator | None] = ThreadLocal(None)

# While `compile` traces: the memory that is wrapped, with the `witnesses` of the arrays that it came from.
ImportLog = dict[Buffer, list[weakref.ref[Any]]]
import_log: ThreadLocal[ImportLog | None] = ThreadLocal(None)


class Adapter:
    """Converts one library's arrays, with no copy. This base is for `Tensor` itself."""

    def wrap(self, array: Any, lasting: bool = True) -> Tensor:
        """`lasting` tensors may outlive the call, so those on the same memory get the same `Buffer`."""
        return array  # type: ignore[no-any-return]

    def unwrap(self, tensor: Tensor) -> Any:
        return tensor

    def witnesses(self, array: Any) -> tuple[Any, ...]:
        """Arrays on the same memory that a wrapped tensor does not keep alive. They may include None."""
        return ()

    def weak_witnesses(self, array: Any) -> list[weakref.ref[Any]]:
        return [weakref.ref(each) for each in self.witnesses(array) if each is not None]

    def peek(self, array: Any) -> tuple[Hashable, int] | None:
        """All that `wrap` would make its spec from, and its address. None if a call may not skip `wrap`."""
        return None

    def allocator(self, device: Device) -> ExternalAllocator | None:
        """For the library's current stream, if it has such a thing."""
        return None


class _NumPy(Adapter):
    def wrap(self, array: Any, lasting: bool = True) -> Tensor:
        if hasattr(array, "mask"):
            raise ArgumentTypeError("masked arrays are not supported; fill the masked entries first")
        return host.from_numpy(array)

    def unwrap(self, tensor: Tensor) -> Any:
        return tensor.numpy()

    def witnesses(self, array: Any) -> tuple[Any, ...]:
        return (array,) if isinstance(array.base, np.ndarray) else ()  # Else it is the buffer's owner.


class NeedsGradientError(TraceError):
    """An array takes part in its library's autograd. Callers that can join in catch this, and `retry`."""

    retry: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


NATIVE = Adapter()
_NUMPY = _NumPy()
ADAPTERS: dict[type, Adapter | None] = {Tensor: NATIVE, np.ndarray: _NUMPY}
ADAPTERS |= dict.fromkeys([type(None), bool, int, float, str, list, tuple])


def adapter_for(value: object) -> Adapter | None:
    """None if `value` is not an array."""
    if type(value) in ADAPTERS:
        return ADAPTERS[type(value)]
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return NATIVE if isinstance(value, Tensor) else _NUMPY if isinstance(value, np.ndarray) else None
    adapter: Adapter | None = forks.import_module("cobia.interop").find_adapter(value)
    return adapter


def as_tensor(value: object) -> Tensor | None:
    """None if `value` is not an array."""
    adapter = adapter_for(value)
    if adapter is None:
        return None
    tensor = adapter.wrap(value)
    if import_log.value is not None:
        log_import(import_log.value, adapter, value, tensor)
    return tensor


def log_import(log: ImportLog, adapter: Adapter, array: Any, tensor: Tensor) -> None:
    if adapter is not NATIVE:
        log.setdefault(tensor.buffer.root, []).extend(adapter.weak_witnesses(array))
