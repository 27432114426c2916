"""Streams, each thread's current one, and events."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from cobia.core.errors import ArgumentError, ArgumentTypeError
from cobia.driver import api
from cobia.driver.api import check
from cobia.driver.context import Context, context_of, device_count

# The null, legacy and per-thread default streams. Null means either of the others, as the caller is set up.
# The legacy one is ordered with the per-thread ones and is the same everywhere, so it stands for all three.
DEFAULT_HANDLES = (0, 1, 2)
LEGACY_HANDLE = 1  # CU_STREAM_LEGACY


class Handle(NamedTuple):
    """A driver stream and whatever keeps it alive. `Stream(Handle(value))` adopts a bare integer."""

    value: int
    owner: object = None

    def __cuda_stream__(self) -> tuple[int, int]:
        return (0, self.value)


class Stream:
    """A queue of work on one GPU. `with stream:` sends the calling thread's work for that GPU to it.

    `Stream()` makes a non-blocking stream. `Stream(obj)` adopts any object that has `__cuda_stream__`.
    """

    def __init__(self, obj: object = None, *, device: object = None) -> None:
        if obj is None:
            self.context = context_of(device)
            pooled = _PooledHandle(self.context)
            self.owner = Handle(pooled.handle, pooled)
        else:
            self.owner = Handle(_handle_of(obj), obj)
            self.context = _context_of_stream(obj, self.owner.value, device)
        self.handle = self.owner.value
        self.raw = api.load().CUstream(self.handle)  # Given an int, the bindings build this on each call.
        self.pool: dict[int, list[Any]] = {}  # The allocator's free blocks, by size.
        self.private = False  # Whether it exists only to record a graph.
        self.side_streams: list[Stream] = []  # The idle ones. See `fork`.
        # A buffer that dies in one reference cycle with this stream still needs the handle. Holding the owner
        # from outside the cycle keeps the collector from finalising it too.
        weakref.finalize(self, id, self.owner)

    def __repr__(self) -> str:
        return f"<Stream {self.handle:#x} on {self.context.device}>"

    def __cuda_stream__(self) -> tuple[int, int]:
        return (0, self.handle)

    def __enter__(self) -> Stream:
        previous = current_stream(self.context)
        self.context.local.outer.append(previous)
        self.context.local.stream = self
        return self

    def __exit__(self, *_: object) -> None:
        self.context.local.stream = self.context.local.outer.pop()

    def synchronize(self) -> None:
        """Wait until the work queued so far is done. Raises if the GPU has met an index out of range."""
        drain(self)
        self.context.bad_index.raise_if_set()

    def wait(self, other: Stream) -> None:
        """Make later work on this stream wait for what is now queued on `other`. The host does not wait."""
        if not isinstance(other, Stream):
            other = Stream(other)
        if other.handle == self.handle and other.context is self.context:
            return
        event = record_event(other)
        with self.context:
            check(api.load().cuStreamWaitEvent(self.raw, event.raw, 0))

    def is_capturing(self) -> bool:
        """Whether work on this stream is being recorded into a graph."""
        if self.handle == LEGACY_HANDLE:  # It cannot be captured.
            return False
        with self.context:
            return bool(check(api.load().cuStreamIsCapturing(self.raw)))


class Event:
    """A point in a stream's work."""

    raw: Any = None

    def __init__(self, context: Context, timing: bool = False) -> None:
        driver = api.load()
        self.context = context
        self._pool = context.event_pools[timing]
        try:
            self.raw = self._pool.pop()
        except IndexError:
            flags = 0 if timing else int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            with context:
                self.raw = check(driver.cuEventCreate(flags))

    def __del__(self) -> None:
        if self.raw is not None:
            self._pool.append(self.raw)

    def record(self, stream: Stream) -> None:
        with self.context:
            check(api.load().cuEventRecord(self.raw, stream.raw))

    def record_at_replay(self, stream: Stream) -> None:
        """Make the recording a step of the graph that `stream` is capturing."""
        driver = api.load()
        external = int(driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
        with self.context:
            check(driver.cuEventRecordWithFlags(self.raw, stream.raw, external))

    def synchronize(self) -> None:
        with self.context:
            check(api.load().cuEventSynchronize(self.raw))

    def is_done(self) -> bool:
        with self.context:
            result = api.load().cuEventQuery(self.raw)
        if result[0].name == "CUDA_ERROR_NOT_READY":
            return False
        check(result)
        return True

    def seconds_since(self, earlier: Event) -> float:
        """The device's time between two timing events. Waits for this one."""
        self.synchronize()
        with self.context:
            return float(check(api.load().cuEventElapsedTime(earlier.raw, self.raw))) / 1000


def current_stream(context: Context) -> Stream:
    if api.forked:
        api.refuse_fork()
    try:
        stream: Stream = context.local.stream
    except AttributeError:
        context.bind()
        context.local.outer = []
        context.local.stream = stream = default_stream(context)
    return stream


@contextmanager
def fork(stream: Stream) -> Iterator[Stream]:
    """Another stream, whose work in the block may overlap that of `stream` and is then waited for."""
    side_stream = stream.side_streams.pop() if stream.side_streams else Stream(device=stream.context.ordinal)
    side_stream.wait(stream)
    try:
        yield side_stream
    finally:
        stream.wait(side_stream)
        stream.side_streams.append(side_stream)


@contextmanager
def outside_capture(context: Context) -> Iterator[None]:
    """Keep the block's work out of a graph that the current stream is recording."""
    if not current_stream(context).is_capturing():
        yield
        return
    with api.relaxed_capture_mode(), context.capturing(), Stream(device=context.ordinal) as uncaptured:
        yield
        drain(uncaptured)


def record_event(stream: Stream) -> Event:
    event = Event(stream.context)
    event.record(stream)
    return event


def drain(stream: Stream) -> None:
    """Wait for a stream in the middle of other work, which is no place to raise for a bad index."""
    with stream.context:
        check(api.load().cuStreamSynchronize(stream.raw))


def default_stream(context: Context) -> Stream:
    if context not in _defaults:
        _defaults.setdefault(context, Stream(Handle(LEGACY_HANDLE), device=context.ordinal))
    return _defaults[context]


_defaults: dict[Context, Stream] = {}


class _PooledHandle:
    """One of our own driver streams, which goes back to the context's pool when this dies."""

    handle = 0

    def __init__(self, context: Context) -> None:
        driver = api.load()
        self._pool = context.stream_pool
        try:
            self.handle = self._pool.pop()
        except IndexError:
            flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            with context:
                self.handle = int(check(driver.cuStreamCreate(flags)))

    def __del__(self) -> None:
        if self.handle:
            self._pool.append(self.handle)


def _handle_of(obj: object) -> int:
    protocol = getattr(obj, "__cuda_stream__", None)
    if protocol is None:
        raise ArgumentTypeError(f"expected an object with __cuda_stream__, but got {type(obj).__name__}")
    match protocol() if callable(protocol) else protocol:  # It began as a property.
        case (0, int(handle)) if 0 <= handle < 1 << 64:
            return LEGACY_HANDLE if handle in DEFAULT_HANDLES else handle
        case other:
            raise ArgumentError(f"__cuda_stream__ must give (0, handle), but gave {other!r}")


def _context_of_stream(obj: object, handle: int, device: object) -> Context:
    if isinstance(obj, Stream):
        context = obj.context
    elif handle != LEGACY_HANDLE and device_count() > 1:
        context = context_of(_ordinal_of_stream(handle))
    else:
        return context_of(device)
    if device is not None and context_of(device) is not context:
        raise ArgumentError(f"the stream belongs to {context.device}, not to {context_of(device).device}")
    return context


def _ordinal_of_stream(handle: int) -> int:
    """By way of its context, since asking the stream itself takes CUDA 12.8."""
    driver = api.load()
    check(driver.cuCtxPushCurrent(check(driver.cuStreamGetCtx(handle))))
    try:
        return int(check(driver.cuCtxGetDevice()))
    finally:
        driver.cuCtxPopCurrent()
