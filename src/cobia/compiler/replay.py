"""Running a schedule with as little host time as its addresses allow.

A CUDA graph fixes its addresses, and those of library kernels cannot be patched safely. So a few graphs are
kept, by address: in a steady loop the allocator hands out the same few, and nothing is copied. Small operands
whose addresses keep changing are then copied through staging buffers. Whatever is left is launched directly,
until its addresses come again, as they do when one function serves all the layers of a model.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from cobia.compiler.branched_replay import BranchedExecutor, OrderRace
from cobia.compiler.graph import Storage
from cobia.compiler.schedule import Schedule
from cobia.core import dispatch, forks
from cobia.core.backend import Backend, Stream
from cobia.core.cache import BoundedCache
from cobia.core.layout import MAX_ALIGN
from cobia.core.plan import Command, Executor, Plan, Pointer

_EAGER_GRAPHS = 4  # So many are captured at first sight.
MOST_GRAPHS = 128
_SMALL = 2 << 20  # Bytes, which take about as long to copy as a launch does.
_EVICT_AFTER = 64  # Misses. Capturing costs about as much as a few direct launches.


class _Stage(NamedTuple):
    """A staging buffer for an operand, aligned as the operand is."""

    address: int
    low: int
    nbytes: int


class Replayer:
    is_captured = False  # By another library, into a graph whose end we cannot see.

    def __init__(self, schedule: Schedule, backend: Backend[Stream], in_place: frozenset[Storage]) -> None:
        """The storages that are `in_place` are never copied."""
        self._schedule, self._backend, self._in_place = schedule, backend, in_place
        self._storages = schedule.arguments + schedule.outputs
        self._fixed = [storage.memory.address for storage in schedule.fixed]
        self._direct = Executor(schedule.plan, backend.device)
        self._in_graph = Executor(schedule.plan.in_graph(schedule.read_only), backend.device)
        self._branched = BranchedExecutor(self._in_graph.plan, schedule.branches, backend)
        self._race = OrderRace(backend)
        self._own = [backend.allocate(schedule.plan.workspace, backend.current_stream())]
        self._graphs: dict[tuple[int, ...], Callable[[Stream], None]] = {}
        self._stages: dict[int, _Stage] = {}
        self._copy_in = self._copy_out = Executor(Plan(), backend.device)
        self._misses = 0
        self._seen_once: BoundedCache[int, None] = BoundedCache(2 * MOST_GRAPHS)  # The hashes of keys.
        self._lock = forks.new_lock()  # Calls take turns on the arena: here, and on the GPU by its stream.

    def run(self, addresses: Sequence[int], stream: Stream) -> None:
        backend = self._backend
        if dispatch.is_in_foreign_capture():  # Its replays would not take turns, so it gets its own arena.
            self.is_captured = True
            arena = dispatch.allocate(backend, stream, self._direct.workspace)
            return self._direct.run((*addresses, *self._fixed), arena.address, stream)
        with self._lock:
            for buffer in self._own:
                if buffer.stream is not stream:
                    dispatch.acquire(buffer, backend, stream, write=True)
            if backend.is_capturing(stream):
                return self._direct.run((*addresses, *self._fixed), self._own[0].address, stream)
            work = self._graphs.get(self._key(addresses)) or self._miss(addresses, stream)
            if not self._stages:
                return work(stream)
            bases = (*addresses, *self._key(addresses))
            self._copy_in.run(bases, 0, stream)
            work(stream)
            self._copy_out.run(bases, 0, stream)

    def _key(self, addresses: Sequence[int]) -> tuple[int, ...]:
        if not self._stages:
            return tuple(addresses)
        key = list(addresses)
        for slot, stage in self._stages.items():
            key[slot] = stage.address
        return tuple(key)

    def _miss(self, addresses: Sequence[int], stream: Stream) -> Callable[[Stream], None]:
        key = self._key(addresses)
        capacity = MOST_GRAPHS if hash(key) in self._seen_once else _EAGER_GRAPHS
        if len(self._graphs) >= capacity:
            self._misses += 1
            self._seen_once.put(hash(key), None)
            if self._stage_changing_operands(key, stream):
                self._graphs.clear()
            elif self._misses % _EVICT_AFTER == 0:
                del self._graphs[next(iter(self._graphs))]
        key = self._key(addresses)
        bases, arena = (*key, *self._fixed), self._own[0].address
        if len(self._graphs) < capacity:
            serial, branched = (partial(each.run, bases, arena) for each in (self._in_graph, self._branched))
            has_choice = bool(self._schedule.branches)
            self._graphs[key] = (
                self._race.capture(serial, branched) if has_choice else self._backend.capture(serial)
            )
        return self._graphs.get(key) or partial(self._direct.run, bases, arena)

    def _stage_changing_operands(self, key: tuple[int, ...], stream: Stream) -> bool:
        """Returns whether it found any."""
        stages = dict(self._stages)
        for slot, storage in enumerate(self._storages):
            low, high = storage.whole.extent
            may_move = 0 < high - low <= _SMALL and storage not in self._in_place and slot not in stages
            if may_move and any(other[slot] != key[slot] for other in self._graphs):
                start = -low + (storage.whole.align + low) % MAX_ALIGN
                self._own.append(buffer := self._backend.allocate(start + high, stream))
                stages[slot] = _Stage(buffer.address + start, low, high - low)
        if stages == self._stages:
            return False
        # Set together, lest Ctrl-C leave an operand staged but not copied.
        copies = self._copies(stages, inwards=True), self._copies(stages, inwards=False)
        self._stages, (self._copy_in, self._copy_out) = stages, copies
        return True

    def _copies(self, stages: Mapping[int, _Stage], *, inwards: bool) -> Executor:
        """Its bases are the call's addresses, and then those that the graph has in their place."""
        commands = []
        for slot, (_, low, nbytes) in stages.items():
            own, staged = Pointer(slot, low), Pointer(len(self._storages) + slot, low)
            if (slot < len(self._schedule.arguments)) == inwards:
                commands.append(
                    Command(self._backend.memcpy(nbytes), (staged, own) if inwards else (own, staged))
                )
        return Executor(Plan("staging", tuple(commands)), self._backend.device)
