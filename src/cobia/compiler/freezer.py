"""Which closed-over arrays count as constants under `freeze`."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from cobia.compiler.graph import Kind, OpGraph, Storage
from cobia.core.buffer import Buffer


class Freezer:
    """The promise covers only arrays that the function never writes, and any later call may be the first
    that does: in another of its traces, or by way of an argument. Such an array is read live from then on."""

    def __init__(self) -> None:
        self._frozen: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._unfrozen: weakref.WeakSet[Buffer] = weakref.WeakSet()

    def freeze(self, graph: OpGraph) -> OpGraph:
        constants = {}
        for storage in graph.closed_over:
            if storage not in graph.written and storage.memory not in self._unfrozen:
                constants[storage] = Storage(Kind.CONSTANT, buffer=storage.memory)
                self._frozen.add(storage.memory)
        return graph.with_nodes(node.substitute(constants) for node in graph.nodes)

    def unfreeze(self, written: Iterable[Buffer]) -> bool:
        """Whether any of these was frozen, so that what was folded from it is out of date."""
        stale = [buffer for buffer in written if buffer in self._frozen]
        for buffer in stale:
            self._unfrozen.add(buffer)
            self._frozen.discard(buffer)
        return bool(stale)
