"""Working on another library's stream, in memory from its pool."""

from __future__ import annotations

from typing import Any

from cobia.core.adapter import ExternalAllocator, external_allocator
from cobia.core.buffer import Buffer
from cobia.core.device import CPU, Device
from cobia.core.errors import OutOfMemoryError
from cobia.core.layout import Spec
from cobia.driver.allocator import allocator_for
from cobia.driver.streams import Stream, current_stream

_Previous = tuple[ExternalAllocator | None, Stream | None]  # The thread's, which `end` restores.


class PoolAllocator:
    """An `ExternalAllocator` but for `allocate` and `new_array`. On the CPU there is no stream."""

    capturing = False

    def __init__(self, device: Device, stream: Stream | None) -> None:
        self.device, self.stream = device, stream
        if stream is not None:
            self._frees = allocator_for(stream.context).deferred_frees

    def begin(self) -> _Previous:
        stream, outer = self.stream, None
        if stream is not None:
            outer = current_stream(stream.context)
            self.capturing = stream.is_capturing()
            # Events on other streams, and what an owner does as it dies, could invalidate a capture.
            if (self._frees.ended or self._frees.pending) and not self.capturing:
                self._frees.process_events()
            stream.context.local.stream = stream
        previous = external_allocator.value, outer
        external_allocator.value = self
        return previous

    def end(self, previous: _Previous) -> None:
        external_allocator.value, outer = previous
        if outer is not None:
            outer.context.local.stream = outer

    def allocate(self, nbytes: int, spec: Spec | None) -> Buffer:
        raise NotImplementedError

    def new_array(self, spec: Spec) -> tuple[Any, int]:
        raise NotImplementedError

    def out_of_memory(self, nbytes: int, library: str, error: Exception) -> OutOfMemoryError:
        where = "host memory" if self.device is CPU else self.device
        return OutOfMemoryError(f"{library} cannot allocate {nbytes:,} bytes of {where}: {error}")
