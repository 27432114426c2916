"""Python's garbage collector, run no more than tracing needs."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from cobia.core import forks

T = TypeVar("T")

_NEVER = 2**31 - 1
_YOUNG = 100_000  # Objects. Most of a trace's are freed before so many pile up, and so never grow old.
_deferred: list[int] = []  # The thresholds to put back.


@contextmanager
def defer_full_collections() -> Iterator[None]:
    """They would take a third of a large graph's compile time. The young generations wait longer too.

    The threshold belongs to the process, so of several threads only the one that raised it puts it back.
    """
    *young, full = gc.get_threshold()
    if full == _NEVER:
        yield
        return
    _deferred[:] = [young[0], full]
    gc.set_threshold(young[0] and max(young[0], _YOUNG), young[1], _NEVER)
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    *young, now = gc.get_threshold()
    if now == _NEVER and _deferred:  # Or the traced function has set its own.
        gc.set_threshold(_deferred[0], young[1], _deferred[1])


forks.after_fork(_resume)  # The thread that would have done it is not in the child.


def still_alive(references: Sequence[weakref.ref[T]]) -> list[T]:
    for generation in (1, 2):  # The young ones first, since a full collection can take a tenth of a second.
        if any(reference() is not None for reference in references):
            gc.collect(generation)
    return [thing for reference in references if (thing := reference()) is not None]
