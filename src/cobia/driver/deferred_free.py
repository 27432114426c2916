"""Other libraries' memory, held until the streams that their allocators know nothing of are done with it.

It is what `record_stream` does in PyTorch's allocator.
"""

from __future__ import annotations

import threading
from collections import deque

from cobia.core.buffer import Buffer
from cobia.driver import api
from cobia.driver.context import Context
from cobia.driver.streams import Event, Stream, record_event


class _KeepAlive:
    """Dies with its buffer, and passes the memory's owner on."""

    streams: tuple[Stream, ...] = ()

    def __init__(self, owner: object, ended: deque[tuple[object, tuple[Stream, ...]]]) -> None:
        self._owner, self._ended = owner, ended

    def __del__(self) -> None:
        self._ended.append((self._owner, self.streams))


class DeferredFrees:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.ended: deque[tuple[object, tuple[Stream, ...]]] = deque()  # With no events yet.
        self.pending: deque[tuple[object, list[Event]]] = deque()
        self._lock = threading.RLock()

    def record_streams(self, buffer: Buffer) -> None:
        """Its owner is to outlive the work of the streams that it now names."""
        buffer.keep_alive = buffer.keep_alive or _KeepAlive(buffer.owner, self.ended)
        buffer.keep_alive.streams = (buffer.stream, *buffer.readers)

    def process_events(self, *, wait: bool = False) -> None:
        """Let go of the owners whose work is done."""
        if not (self.ended or self.pending):
            return
        with self._context, api.relaxed_capture_mode(), self._lock:
            for _ in range(len(self.ended)):
                owner, streams = self.ended.popleft()
                if any(stream.is_capturing() for stream in streams):  # An event would join the graph.
                    self.ended.append((owner, streams))
                else:
                    self.pending.append((owner, [record_event(stream) for stream in streams]))
            while self.pending and (wait or all(event.is_done() for event in self.pending[0][1])):
                for event in self.pending[0][1]:
                    event.synchronize()
                self.pending.popleft()
