"""Noticing writes into memory that something was computed from.

It goes by address. A buffer's version will not do, since one block of memory can have many buffers: an eager
call makes a new one for each of CuPy's arrays, and each library that shares the memory has its own.
"""

from __future__ import annotations

import weakref
from bisect import bisect_left
from itertools import accumulate
from typing import NamedTuple

from cobia.core.buffer import Buffer


class WriteWatch:
    """Tells which of the buffers added to it cobia has since written into. It keeps none of them alive."""

    def __init__(self) -> None:
        self.written: set[weakref.ref[Buffer]] = set()  # It only grows, so its size shows a new write.
        self._added: weakref.WeakSet[Buffer] = weakref.WeakSet()

    def add(self, buffer: Buffer) -> None:
        if buffer.nbytes and buffer not in self._added:
            end = buffer.address + buffer.nbytes
            span = _Span(buffer.address, end, weakref.ref(buffer), weakref.ref(self))
            all_spans[id(span)] = span
            _invalidate_index()
            self._added.add(buffer)

    def was_written(self, buffer: Buffer) -> bool:
        return weakref.ref(buffer) in self.written


class _Span(NamedTuple):
    start: int
    end: int
    buffer: weakref.ref[Buffer]
    watch: weakref.ref[WriteWatch]

    def pending(self) -> tuple[Buffer, WriteWatch] | None:
        """None once a write into it is of no more interest."""
        buffer, watch = self.buffer(), self.watch()
        return None if buffer is None or watch is None or watch.was_written(buffer) else (buffer, watch)


class _Index(NamedTuple):
    """It never changes, so threads need no lock."""

    revision: object
    spans: list[_Span]  # By their start.
    starts: list[int]
    reaches: list[int]  # The greatest end up to each span.


all_spans: dict[int, _Span] = {}  # While there are none, a write need not be noted.
_revision = object()
_index = _Index(_revision, [], [], [])


def note_write(buffer: Buffer) -> None:
    if not all_spans:
        return
    _, spans, starts, reaches = _index if _index.revision is _revision else _build_index()
    at = bisect_left(starts, buffer.address + buffer.nbytes)
    while at and reaches[at - 1] > buffer.address:
        at -= 1
        if spans[at].end <= buffer.address:
            continue
        if pending := spans[at].pending():
            watched, watch = pending
            watch.written.add(weakref.ref(watched))
        else:
            _invalidate_index()


def _invalidate_index() -> None:
    global _revision
    _revision = object()


def _build_index() -> _Index:
    global _index
    revision, spans = _revision, []
    for key, span in all_spans.copy().items():
        if span.pending():
            spans.append(span)
        else:
            all_spans.pop(key, None)
    spans.sort(key=lambda span: span.start)
    reaches = list(accumulate((span.end for span in spans), max))
    _index = index = _Index(revision, spans, [span.start for span in spans], reaches)
    return index
