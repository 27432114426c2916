"""Optimising the graphs of all entry points together, so that they share their weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from cobia.compiler import passes
from cobia.compiler.executable import has_overlap
from cobia.compiler.graph import Kind, OpGraph, Storage
from cobia.compiler.passes.constants import sources_of
from cobia.core.buffer import Buffer
from cobia.exporting.tracing import Traced

_SMALLEST = 32 << 10  # Bytes. A norm's vectors go into both a weight and a bias, and that is no repetition.
_MOST_REPEATED = 0.02  # Of the stored bytes. Below it, a faster program is worth the larger file.


class Optimized(NamedTuple):
    graph: OpGraph
    overlaps: bool  # As `Schedule` takes it.


def optimize_together(traces: Sequence[Traced]) -> list[Optimized]:
    """What no entry point writes is a constant, unless folding it would store it twice."""
    written = [storage.buffer for each in traces for storage in each.graph.written if storage.buffer]
    live = {
        storage.memory
        for each in traces
        for storage in each.graph.closed_over
        if not each.freeze or any(map(storage.memory.overlaps, written))
    }
    while True:
        folded = passes.Folded()
        optimized = [_optimize(each.graph, live, folded) for each in traces]
        if not (repeated := _stored_twice(optimized) - live):
            return optimized
        live |= repeated


def _optimize(graph: OpGraph, live: Collection[Buffer], folded: passes.Folded) -> Optimized:
    if has_overlap(graph):
        return Optimized(graph, True)
    kinds = {each: Kind.CLOSED_OVER if each.memory in live else Kind.CONSTANT for each in _in_memory(graph)}
    changed = {
        each: Storage(kind, buffer=each.buffer) for each, kind in kinds.items() if kind is not each.kind
    }
    frozen = graph.with_nodes(node.substitute(changed) for node in graph.nodes)
    return Optimized(passes.optimize(frozen, folded), False)


def _stored_twice(optimized: Sequence[Optimized]) -> set[Buffer]:
    """The weights that are needed in several forms, as when they are joined to others at one size alone."""
    forms = {storage.memory: storage for graph, _ in optimized for storage in _in_memory(graph)}
    stored: Counter[Buffer] = Counter()
    for form, storage in forms.items():
        stored.update({x: min(x.nbytes, form.nbytes) for x in sources_of(storage) if x.nbytes >= _SMALLEST})
    excess = {source: nbytes - source.nbytes for source, nbytes in stored.items() if nbytes > source.nbytes}
    matters = sum(excess.values()) > _MOST_REPEATED * sum(form.nbytes for form in forms)
    return set(excess) if matters else set()


def _in_memory(graph: OpGraph) -> Iterator[Storage]:
    return (storage for storage in graph.readers if storage.buffer is not None)
