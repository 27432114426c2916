"""One traced call of a function, ready to be made again on other arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter

from cobia.compiler.graph import OpGraph
from cobia.compiler.replay import Replayer
from cobia.compiler.schedule import Schedule
from cobia.core import dispatch, forks
from cobia.core.backend import Stream, backend_for
from cobia.core.buffer import Buffer
from cobia.core.cache import BoundedCache
from cobia.core.device import CPU
from cobia.core.errors import ArgumentError
from cobia.core.tensor import Tensor
from cobia.ops.random import generator

_address_of = attrgetter("address")


class Executable:
    """The passes take it that no array which is written into overlaps another. A call on which one does
    runs the graph as it was traced."""

    def __init__(self, graph: OpGraph, optimize: Callable[[OpGraph], OpGraph]) -> None:
        self._graph, self._optimize = graph, optimize
        self._writes = not graph.written.isdisjoint([*graph.arguments, *graph.closed_over])
        self._overlaps: BoundedCache[tuple[int, ...], bool] = BoundedCache(64)
        self._captured: list[Variant] = []  # Out of date, but another library's graph reads their constants.
        self._variants: dict[bool, Variant] = {}
        self._lock = forks.new_lock()

    def variant_for(self, arguments: Sequence[Tensor]) -> Variant:
        return self.variant_at(map(_address_of, arguments))

    def variant_at(self, addresses: Iterable[int]) -> Variant:
        overlaps = self._writes and self._overlap(tuple(addresses))
        return self._variants.get(overlaps) or self._build(overlaps)

    def forget(self) -> None:
        """Have the next call run the passes again."""
        with self._lock:
            self._captured += [variant for variant in self._variants.values() if variant.is_captured]
            self._variants.clear()

    def _build(self, overlaps: bool) -> Variant:
        with self._lock:
            if overlaps not in self._variants:
                graph = self._graph if overlaps else self._optimize(self._graph)
                draws = any(generator.is_state(storage.memory) for storage in graph.closed_over)
                self._variants[overlaps] = (_DrawingVariant if draws else Variant)(graph, overlaps)
            return self._variants[overlaps]

    def _overlap(self, addresses: tuple[int, ...]) -> bool:
        known = self._overlaps.get(addresses)
        return self._overlaps.put(addresses, _has_overlap(self._graph, addresses)) if known is None else known


def _has_overlap(graph: OpGraph, addresses: Sequence[int]) -> bool:
    spans = []
    for storage, address in zip(graph.arguments, addresses, strict=True):
        low, high = storage.whole.extent
        spans.append((address + low, address + high, storage in graph.written))
    for storage in graph.closed_over:
        start = storage.memory.address
        spans.append((start, start + storage.memory.nbytes, storage in graph.written))
    reach = written_reach = 0
    for start, end, written in sorted(spans):
        if start < end and start < (reach if written else written_reach):
            return True
        reach, written_reach = max(reach, end), max(written_reach, end * written)
    return False


class Variant:
    """A graph with its plans and its memory. Whatever need not be done at each call is done here once."""

    def __init__(self, graph: OpGraph, overlaps: bool) -> None:
        self.graph = graph
        self.schedule = schedule = Schedule(graph, overlaps)
        in_place = frozenset(graph.arguments) if overlaps else graph.written
        self.backend = backend_for(next(iter(graph.devices), CPU))
        self._replayer = Replayer(schedule, self.backend, in_place | graph.weights | graph.private)
        slots = {storage: slot for slot, storage in enumerate((*graph.arguments, *schedule.outputs))}
        self.used = [slots[storage] for storage in schedule.arguments]
        self._written = [slots[storage] for storage in schedule.arguments if storage in graph.written]
        self._fixed = [storage.memory for storage in schedule.fixed]
        self._fixed_written = [storage.memory for storage in schedule.fixed if storage in graph.written]
        self._outputs = [(storage.whole, storage.whole.nbytes) for storage in schedule.outputs]
        self._results = [(slots.get(ref.storage), ref.is_whole, ref) for ref in graph.results]
        self._writes = bool(self._written or self._fixed_written)

    @property
    def is_captured(self) -> bool:
        return self._replayer.is_captured

    def _changed(self, arguments: Sequence[Tensor]) -> list[Buffer]:
        """The user's memory that a call changes."""
        for position in self._written:
            if not arguments[position].buffer.writable:
                raise ArgumentError(
                    f"compile: the function writes into its array argument {position} "
                    f"({arguments[position].spec}), which is read-only"
                )
        return [arguments[position].buffer.root for position in self._written] + self._fixed_written

    def launch(self, addresses: Sequence[int], stream: Stream) -> None:
        """On the arguments that are `used`, and then the schedule's outputs. All are ready for `stream`."""
        for buffer in self._fixed:
            if buffer.stream is not stream and stream not in buffer.readers:
                dispatch.acquire(buffer, self.backend, stream)
        if self.schedule.steps:
            self._replayer.run(addresses, stream)

    def __call__(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        backend = self.backend
        stream = backend.current_stream()
        addresses = []
        for position in self.used:
            tensor = arguments[position]
            if tensor.buffer.stream is not stream:
                dispatch.acquire(tensor.buffer, backend, stream)
            addresses.append(tensor.address)
        if self._writes:
            for buffer in self._changed(arguments):
                dispatch.acquire(buffer, backend, stream, write=True)
                buffer.version += 1
        bases = list(arguments)
        for spec, nbytes in self._outputs:
            buffer = dispatch.allocate(backend, stream, nbytes, spec)
            bases.append(Tensor(buffer, buffer.address, spec))
            addresses.append(buffer.address)
        self.launch(addresses, stream)
        results = []
        for slot, is_whole, (storage, spec, offset, _) in self._results:
            if slot is None:
                results.append(Tensor(storage.memory, storage.memory.address + offset, spec))
            else:
                base = bases[slot]
                results.append(base if is_whole else Tensor(base.buffer, base.address + offset, spec))
        return results


class _DrawingVariant(Variant):
    """One that draws random numbers, and so takes turns with other threads' draws."""

    def __call__(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        return generator.replay(partial(super().__call__, arguments))
