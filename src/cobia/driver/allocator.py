"""A stream-ordered caching allocator, and the ordering of streams that share a buffer.

A freed block goes back to its stream's pool and may be handed out again at once, since the stream runs its
work in order. Any other route passes an event first and ends among the idle blocks, which suit every stream:

    buffer -> its stream's pool -> (the stream died, or a flush) -> pending -> idle -> (a flush) -> the driver
    buffer that other streams used -------------------------------> pending

Taking from a pool and giving back are single list operations, so only a miss takes the lock.
"""

from __future__ import annotations

import gc
import threading
import weakref
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from cobia.core.buffer import Buffer
from cobia.core.errors import ArgumentError, CudaError, OutOfMemoryError
from cobia.driver import api
from cobia.driver.api import check
from cobia.driver.context import Context
from cobia.driver.deferred_free import DeferredFrees
from cobia.driver.memory import memory_info
from cobia.driver.streams import Event, Handle, Stream, drain, record_event

ALIGNMENT = 256
SEGMENT = 2 << 20  # The driver's own granularity.
LARGEST_SUBALLOCATION = SEGMENT // 4
_MOST_READERS = 64
_new = object.__new__

# By a size's bit length, the low bits to round away: eight classes to each power of two, and more
# once those would lie over a segment apart.
_MASKS = [min(max(ALIGNMENT, 1 << bits >> 4), SEGMENT) - 1 for bits in range(64)]


@dataclass(slots=True, eq=False)
class _Segment:
    """One allocation from the driver."""

    address: int
    size: int
    used: int = 0


@dataclass(slots=True, eq=False)
class _Block:
    address: int
    size: int
    segment: _Segment
    allocator: Allocator
    pool: Any = None  # That of the stream it was last handed to.


class _StreamPool(NamedTuple):
    """What must outlive a stream for its pool to be taken back."""

    stream: weakref.ref[Stream]
    owner: Handle
    pool: dict[int, list[_Block]]


class _PooledBuffer(Buffer):
    def __del__(self) -> None:
        try:
            block = self.owner
        except AttributeError:  # Ctrl-C came as it was being made.
            return
        block.allocator.allocated -= block.size
        if self.stream.pool is block.pool and not self.readers:
            try:
                block.pool[block.size].append(block)
                return
            except KeyError:  # The stream was freed in the same collection, and its pool is already closed.
                pass
        block.allocator.shared.append((block, (self.stream, *self.readers)))


class Allocator:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.device = context.device
        self.allocated = 0
        self.reserved = 0
        self.peak = 0
        self.deferred_frees = DeferredFrees(context)
        self.shared: deque[tuple[_Block, tuple[Stream, ...]]] = deque()  # Freed, but with no events yet.
        self._pools: dict[int, _StreamPool] = {}  # By the id of the pool.
        self._pending: list[tuple[list[Event], list[_Block]]] = []
        self._idle: defaultdict[int, list[_Block]] = defaultdict(list)
        self._open: _Segment | None = None  # Where small blocks are being suballocated.
        self._lock = threading.RLock()
        self._readers_lock = threading.RLock()

    def allocate(self, nbytes: int, stream: Stream) -> Buffer:
        if api.forked:
            api.refuse_fork()
        try:  # This is `size_class`, without the call.
            block = stream.pool[((nbytes - 1) | _MASKS[nbytes.bit_length()]) + 1 or ALIGNMENT].pop()
        except LookupError:
            block = None
        if block is None:  # Outside the handler, so that an error here does not trail a KeyError.
            block = self._miss(nbytes, stream)
        self.allocated += block.size
        if self.allocated > self.peak:
            self.peak = self.allocated
        buffer = _new(_PooledBuffer)  # This is its `__init__`, which would take as long as all the rest.
        buffer.address = block.address
        buffer.nbytes = nbytes
        buffer.device = self.device
        buffer.stream = stream
        buffer.owner = block  # Last: it is what `__del__` goes by.
        return buffer

    def order(self, buffer: Buffer, stream: Stream, write: bool) -> None:
        """Make `stream` wait for the last writer of `buffer` and, if it is to write, for the readers."""
        if buffer.stream is stream and not (write and buffer.readers):
            return
        if write:
            for other in (buffer.stream, *buffer.readers):
                follow(stream, other)
            buffer.stream, buffer.readers = stream, ()
        elif stream not in buffer.readers:
            follow(stream, buffer.stream)
            with self._readers_lock:
                readers = buffer.readers
                if len(readers) >= _MOST_READERS:  # Weights would keep every stream that ever read them.
                    follow(stream, readers[0])
                    readers = readers[1:]
                buffer.readers = (*readers, stream)
        if not isinstance(buffer, _PooledBuffer):
            self.deferred_frees.record_streams(buffer)

    def stats(self) -> dict[str, int]:
        return {
            "allocated_bytes": self.allocated,
            "reserved_bytes": self.reserved,
            "peak_allocated_bytes": self.peak,
        }

    def reset_peak(self) -> None:
        self.peak = self.allocated

    def empty_cache(self) -> None:
        """Give the driver every segment that no buffer uses. Waits for the work that last used them."""
        self.deferred_frees.process_events(wait=True)
        with self.context, api.relaxed_capture_mode(), self._lock:
            self._flush()

    def _miss(self, nbytes: int, stream: Stream) -> _Block:
        if nbytes < 0:
            raise ArgumentError(f"cannot allocate {nbytes} bytes")
        if stream.private:
            raise CudaError("cannot allocate while capturing a graph: its replays would outlive the memory")
        if nbytes > self.context.total_memory:
            raise self._out_of_memory(nbytes)
        size = size_class(nbytes)
        for larger in range(size + SEGMENT, nbytes + nbytes // 8, SEGMENT):  # Near sizes share blocks.
            if stream.pool.get(larger):
                with suppress(IndexError):  # Another thread took it.
                    return cast(_Block, stream.pool[larger].pop())
        with self.context, api.relaxed_capture_mode():
            block = self._find(size, stream)
            if block is None:
                gc.collect()  # With no lock held, since finalizers run.
                self.empty_cache()
                block = self._find(size, stream)
        if block is None:
            raise self._out_of_memory(nbytes)
        return block

    def _find(self, size: int, stream: Stream) -> _Block | None:
        with self._lock:
            self._reclaim(everything=False)
            # The limit leaves room for a loop's whole set of sizes, or each iteration would flush.
            limit = max(self.context.total_memory // 8, 2 * self.peak)
            if not self._idle[size] and self.reserved - self.allocated > limit:
                self._flush()
            block = self._idle[size].pop() if self._idle[size] else self._suballocate(size)
            if block is not None:
                block.pool = stream.pool
                stream.pool.setdefault(size, [])
                self._pools[id(stream.pool)] = _StreamPool(weakref.ref(stream), stream.owner, stream.pool)
            return block

    def _suballocate(self, size: int) -> _Block | None:
        if size > LARGEST_SUBALLOCATION:
            segment = self._reserve(size)
        elif self._open is not None and self._open.used + size <= SEGMENT:
            segment = self._open
        else:
            segment = self._open = self._reserve(SEGMENT)
        if segment is None:
            return None
        segment.used += size
        return _Block(segment.address + segment.used - size, size, segment, self)

    def _reserve(self, size: int) -> _Segment | None:
        try:
            address = int(check(api.load().cuMemAlloc(size)))
        except OutOfMemoryError:
            return None
        self.reserved += size
        return _Segment(address, size)

    def _reclaim(self, *, everything: bool) -> None:
        """Move blocks towards the idle ones: those of freed streams, or with `everything` of all."""
        groups: defaultdict[tuple[Stream, ...], list[_Block]] = defaultdict(list)
        for _ in range(len(self.shared)):
            block, users = self.shared.popleft()
            groups[users].append(block)
        for key, record in list(self._pools.items()):
            stream = record.stream()
            if stream is None:
                replacement = Stream(record.owner, device=self.context.ordinal)
                groups[(replacement,)] += _drain(record.pool)
                record.pool.clear()
                del self._pools[key]
            elif everything and not stream.is_capturing():
                groups[(stream,)] += _drain(record.pool)

        for users, blocks in groups.items():
            if any(user.is_capturing() for user in users):  # An event would become part of the graph.
                self.shared.extend((block, users) for block in blocks)
            elif blocks:
                self._pending.append(([record_event(user) for user in users], blocks))

        for entry in list(self._pending):
            events, blocks = entry
            if everything:
                for event in events:
                    event.synchronize()
            elif not all(event.is_done() for event in events):
                continue
            self._pending.remove(entry)
            for block in blocks:
                self._idle[block.size].append(block)

    def _flush(self) -> None:
        self._reclaim(everything=True)
        idle: Counter[_Segment] = Counter()
        for blocks in self._idle.values():
            for block in blocks:
                idle[block.segment] += block.size
        unused = {segment for segment, size in idle.items() if size == segment.used}
        for blocks in self._idle.values():
            blocks[:] = [block for block in blocks if block.segment not in unused]
        if self._open in unused:
            self._open = None
        for segment in unused:
            self.reserved -= segment.size
            check(api.load().cuMemFree(segment.address))

    def _out_of_memory(self, nbytes: int) -> OutOfMemoryError:
        free, total = memory_info(self.context)
        return OutOfMemoryError(
            f"cannot allocate {nbytes:,} bytes on {self.device}: {free:,} of its {total:,} bytes are free, "
            f"and cobia's tensors hold {self.allocated:,}"
        )


_allocators: dict[Context, Allocator] = {}


def size_class(nbytes: int) -> int:
    return ((nbytes - 1) | _MASKS[nbytes.bit_length()]) + 1 or ALIGNMENT


def allocator_for(context: Context) -> Allocator:
    if context not in _allocators:
        _allocators.setdefault(context, Allocator(context))
    return _allocators[context]


def allocators() -> list[Allocator]:
    """Those of the devices used so far."""
    return list(_allocators.values())


def follow(stream: Stream, other: Stream | None) -> None:
    """`stream.wait(other)`, without drawing either into a capture that only one of them is in."""
    if other is None or (other.handle == stream.handle and other.context is stream.context):
        return
    capturing = stream.is_capturing()
    if capturing == other.is_capturing():
        stream.wait(other)
    elif capturing:  # A graph cannot depend on work outside it, so that work has to be over.
        with api.relaxed_capture_mode():
            drain(other)
    else:
        raise CudaError(f"this tensor was last used on {other}, which is now capturing a graph")


def _drain(pool: dict[int, list[_Block]]) -> list[_Block]:
    """Empty a pool that other threads may be taking from."""
    drained = []
    for blocks in list(pool.values()):
        try:
            while True:
                drained.append(blocks.pop())
        except IndexError:
            pass
    return drained
