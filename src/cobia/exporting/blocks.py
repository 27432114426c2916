"""The memory that a program keeps between calls: which bytes are stored, and as which blocks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from cobia.compiler.graph import OpGraph
from cobia.core import dispatch
from cobia.core.backend import backend_for
from cobia.core.buffer import Buffer
from cobia.core.host import NDArray
from cobia.core.plan import Pointer
from cobia.driver.allocator import ALIGNMENT
from cobia.exporting.manifest import Block
from cobia.models.io.extras import require
from cobia.ops.random import generator


@dataclass
class _Span:
    """The addresses that graphs touch, in a buffer and in those that overlap it."""

    start: int
    end: int
    buffers: list[Buffer]

    @property
    def origin(self) -> int:
        """Of its block, in which operands keep the alignment that they were planned with."""
        return self.start - self.start % ALIGNMENT


class Blocks:
    """It adds the blocks' contents to `arrays`. Constants with the same bytes are one block."""

    def __init__(self, graphs: Sequence[OpGraph], arrays: dict[str, NDArray]) -> None:
        self.blocks: list[Block] = []
        self._places: dict[Buffer, Pointer] = {}
        written = {storage.buffer for graph in graphs for storage in graph.written}
        constants: dict[bytes, int] = {}
        for span in _merged(_spans(graphs)):
            data, position = _read(span), len(self.blocks)
            block = Block("state", len(data), f"block.{position}" if data.any() else None)
            if written.isdisjoint(span.buffers):
                block = block._replace(role="constant")
                position = constants.setdefault(require("xxhash", "cuda").xxh3_128_digest(data), position)
            elif any(map(generator.is_state, span.buffers)):
                block = block._replace(role="random")
            if position == len(self.blocks):
                self.blocks.append(block)
                arrays |= {block.data: data} if block.data else {}
            self._places |= {each: Pointer(position, each.address - span.origin) for each in span.buffers}

    def place_of(self, buffer: Buffer) -> Pointer:
        """Its block, and the offset of its first byte, which is negative if no graph reads so far back."""
        return self._places[buffer]


def _spans(graphs: Sequence[OpGraph]) -> Iterable[_Span]:
    spans: dict[Buffer, _Span] = {}
    for ref in (ref for graph in graphs for node in graph.nodes for ref in (*node.inputs, *node.outputs)):
        if (buffer := ref.storage.buffer) is not None:
            start, end = (buffer.address + ref.offset + each for each in ref.spec.extent)
            span = spans.setdefault(buffer, _Span(start, end, [buffer]))
            span.start, span.end = min(span.start, start), max(span.end, end)
    return spans.values()


def _merged(spans: Iterable[_Span]) -> list[_Span]:
    merged: list[_Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start < merged[-1].end:
            merged[-1].end = max(merged[-1].end, span.end)
            merged[-1].buffers += span.buffers
        else:
            merged.append(span)
    return merged


def _read(span: _Span) -> NDArray:
    data = np.zeros(span.end - span.origin, np.uint8)
    backend = backend_for(span.buffers[0].device)
    stream = backend.current_stream()
    for buffer in span.buffers:
        dispatch.acquire(buffer, backend, stream)
    inside = [(max(span.start, x.address), min(span.end, x.address + x.nbytes)) for x in span.buffers]
    # An empty view may lie outside its buffer.
    for start, end in {(start, end) for start, end in inside if start < end}:
        backend.copy(data.ctypes.data + start - span.origin, start, end - start, stream)
    return data
