"""Running a schedule with as little host time as its addresses allow.

A CUDA graph fixes its addresses, and those of library kernels cannot be patched safely. So a few graphs are
kept, by address: in a steady loop the allocator hands out the same few, and nothing is copied. Small operands
whose addresses keep changing are then copied through a fixed place. Whatever is left is launched directly.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from cobia.compiler.graph import Storage
from cobia.compiler.schedule import Schedule
from cobia.core import dispatch
from cobia.core.backend import Backend
from cobia.core.layout import MAX_ALIGN

_MOST_GRAPHS = 4
_SMALL = 2 << 20  # Bytes, which take about as long to copy as a launch does.
_PATIENCE = 64  # Direct launches before a graph gives way. Capturing costs about as much as a few of them.


class _Stage(NamedTuple):
    """A fixed place for an operand, aligned as the operand is."""

    address: int
    low: int
    nbytes: int


class Replayer:
    def __init__(self, schedule: Schedule, backend: Backend, in_place: frozenset[Storage]) -> None:
        """The storages that are `in_place` are never copied."""
        self._schedule, self._backend, self._in_place = schedule, backend, in_place
        self._storages = schedule.arguments + schedule.outputs
        self._own = [backend.allocate(schedule.arena_bytes, backend.current_stream())]
        self._graphs: dict[tuple[int, ...], Callable[[Any], None]] = {}
        self._stages: dict[int, _Stage] = {}
        self._misses = 0
        self._lock = threading.Lock()  # Calls take turns on the arena: here, and on the GPU by its stream.

    def run(self, addresses: Sequence[int], stream: Any) -> None:
        backend = self._backend
        if dispatch.is_in_foreign_capture():  # Its replays would not take turns, so it gets its own arena.
            arena = dispatch.allocate(backend, stream, self._schedule.arena_bytes)
            return self._schedule.run(addresses, arena.address, stream)
        with self._lock:
            for buffer in self._own:
                if buffer.stream is not stream:
                    dispatch.acquire(buffer, backend, stream, write=True)
            if backend.is_capturing(stream):
                return self._schedule.run(addresses, self._own[0].address, stream)
            work = self._graphs.get(self._key(addresses)) or self._miss(addresses, stream)
            if not self._stages:
                return work(stream)
            inputs = len(self._schedule.arguments)
            for slot, (address, low, nbytes) in self._stages.items():
                if slot < inputs:
                    backend.copy_within(address + low, addresses[slot] + low, nbytes, stream)
            work(stream)
            for slot, (address, low, nbytes) in self._stages.items():
                if slot >= inputs:
                    backend.copy_within(addresses[slot] + low, address + low, nbytes, stream)

    def _key(self, addresses: Sequence[int]) -> tuple[int, ...]:
        if not self._stages:
            return tuple(addresses)
        key = list(addresses)
        for slot, stage in self._stages.items():
            key[slot] = stage.address
        return tuple(key)

    def _miss(self, addresses: Sequence[int], stream: Any) -> Callable[[Any], None]:
        if len(self._graphs) == _MOST_GRAPHS:
            self._misses += 1
            if self._stage_the_restless(self._key(addresses), stream):
                self._graphs.clear()
            elif self._misses % _PATIENCE == 0:
                del self._graphs[next(iter(self._graphs))]
        key = self._key(addresses)
        work = partial(self._schedule.run, key, self._own[0].address)
        if len(self._graphs) < _MOST_GRAPHS:
            self._graphs[key] = self._backend.capture(partial(work, in_graph=True))
        return self._graphs.get(key, work)

    def _stage_the_restless(self, key: tuple[int, ...], stream: Any) -> bool:
        before = len(self._stages)
        for slot, storage in enumerate(self._storages):
            low, high = storage.whole.extent
            may_move = 0 < high - low <= _SMALL and storage not in self._in_place and slot not in self._stages
            if may_move and any(other[slot] != key[slot] for other in self._graphs):
                start = -low + (storage.whole.align + low) % MAX_ALIGN
                self._own.append(buffer := self._backend.allocate(start + high, stream))
                self._stages[slot] = _Stage(buffer.address + start, low, high - low)
        return len(self._stages) > before
