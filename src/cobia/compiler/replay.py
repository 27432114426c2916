"""Running a schedule with as little host time as its addresses allow.

A CUDA graph fixes its addresses, and those of library kernels cannot be patched safely. So a few graphs are
kept, by address: in a steady loop the allocator hands out the same few, and nothing is copied. Small operands
whose addresses keep changing are then copied through staging buffers. Whatever is left is launched directly,
until its addresses come again, as they do when one function serves all the layers of a model.

Where sizes vary, many come only once. So the first call at each is launched directly.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from cobia.compiler.arena import ALIGNMENT
from cobia.compiler.branched_replay import BranchedExecutor, OrderRace
from cobia.compiler.graph import Storage
from cobia.compiler.schedule import Schedule
from cobia.compiler.shared_arena import STAGING, TEMPORARIES, SharedArena
from cobia.core import dispatch
from cobia.core.backend import Stream
from cobia.core.cache import BoundedCache
from cobia.core.layout import MAX_ALIGN
from cobia.core.plan import Command, Executor, Plan, Pointer

_EAGER_GRAPHS = 4  # So many are captured at first sight.
MOST_GRAPHS = 128
_SMALL = 2 << 20  # Bytes, which take about as long to copy as a launch does.
_EVICT_AFTER = 64  # Misses. Capturing costs about as much as a few direct launches.


class _Stage(NamedTuple):
    """An operand's place in the staging block, aligned as the operand is."""

    offset: int
    low: int
    nbytes: int


class Replayer:
    is_captured = False  # By another library, into a graph whose end we cannot see.

    def __init__(
        self, schedule: Schedule, arena: SharedArena, in_place: frozenset[Storage], *, may_be_one_off: bool
    ) -> None:
        """The storages that are `in_place` are never copied."""
        self._schedule, self._arena, self._may_be_one_off = schedule, arena, may_be_one_off
        self._backend = backend = arena.backend
        self._storages = schedule.arguments + schedule.outputs
        self._movable = [slot for slot, storage in enumerate(self._storages) if storage not in in_place]
        self._fixed = [buffer.address for buffer in schedule.fixed]
        self._direct = Executor(schedule.plan, backend.device)
        self._race = OrderRace(backend)
        self._graphs: dict[tuple[int, ...], Callable[[Stream], None]] = {}
        self._stages: dict[int, _Stage] = {}
        self._copy_in = self._copy_out = Executor(Plan(), backend.device)
        self._misses = 0
        self._seen_once: BoundedCache[int, None] = BoundedCache(2 * MOST_GRAPHS)  # The hashes of keys.
        self._moves = -1
        with arena.lock:
            self._take_place(backend.current_stream())

    @property
    def graphs(self) -> int:
        return len(self._graphs)

    def run(self, addresses: Sequence[int], stream: Stream) -> None:
        backend, arena = self._backend, self._arena
        if dispatch.is_in_foreign_capture():  # Its replays would not take turns, so it gets its own arena.
            self.is_captured = True
            own = dispatch.allocate(backend, stream, self._direct.workspace)
            return self._direct.run((*addresses, *self._fixed), own.address, stream)
        with arena.lock:
            if self._moves != arena.moves:
                self._take_place(stream)
            arena.acquire(stream)
            if backend.is_capturing(stream):
                self.is_captured = True
                arena.pin()
                return self._direct.run((*addresses, *self._fixed), self._workspace, stream)
            work = self._graphs.get(self._key(addresses)) or self._miss(addresses, stream)
            if not self._stages:
                return work(stream)
            bases = (*addresses, *self._key(addresses))
            self._copy_in.run(bases, 0, stream)
            work(stream)
            self._copy_out.run(bases, 0, stream)

    def _take_place(self, stream: Stream) -> None:
        """In the arena, which another trace may have moved."""
        self._moves = -1
        self._graphs.clear()
        self._workspace = self._arena.reserve(TEMPORARIES, self._direct.workspace, stream)
        if self._stages:
            self._staging = self._arena.reserve(STAGING, _end_of(self._stages), stream)
        self._moves = self._arena.moves

    def _key(self, addresses: Sequence[int]) -> tuple[int, ...]:
        if not self._stages:
            return tuple(addresses)
        key = list(addresses)
        for slot, stage in self._stages.items():
            key[slot] = self._staging + stage.offset
        return tuple(key)

    @cached_property
    def _orders(self) -> list[Executor | BranchedExecutor]:
        """The ways to record it."""
        schedule, backend = self._schedule, self._backend
        serial = Executor(schedule.plan.in_graph(schedule.read_only), backend.device)
        return (
            [serial, BranchedExecutor(serial.plan, schedule.branches, backend)]
            if schedule.branches
            else [serial]
        )

    def _miss(self, addresses: Sequence[int], stream: Stream) -> Callable[[Stream], None]:
        if self._may_be_one_off:
            self._may_be_one_off = False
            return partial(self._direct.run, (*addresses, *self._fixed), self._workspace)
        key = self._key(addresses)
        capacity = MOST_GRAPHS if hash(key) in self._seen_once else _EAGER_GRAPHS
        if len(self._graphs) >= capacity:
            self._misses += 1
            self._seen_once.put(hash(key), None)
            if self._stage_changing_operands(key):
                self._take_place(stream)
            elif self._misses % _EVICT_AFTER == 0:
                del self._graphs[next(iter(self._graphs))]
        key = self._key(addresses)
        bases = (*key, *self._fixed)
        if len(self._graphs) < capacity:
            orders = [partial(each.run, bases, self._workspace) for each in self._orders]
            self._graphs[key] = (
                self._race.capture(*orders) if len(orders) > 1 else self._backend.capture(*orders)
            )
        return self._graphs.get(key) or partial(self._direct.run, bases, self._workspace)

    def _stage_changing_operands(self, key: tuple[int, ...]) -> bool:
        """Returns whether it found any."""
        stages = dict(self._stages)
        for slot in self._movable:
            whole = self._storages[slot].whole
            low, high = whole.extent
            may_move = 0 < high - low <= _SMALL and slot not in stages
            if may_move and any(other[slot] != key[slot] for other in self._graphs):
                start = _end_of(stages) - low + (whole.align + low) % MAX_ALIGN
                stages[slot] = _Stage(start, low, high - low)
        if stages == self._stages:
            return False
        # Set together, lest Ctrl-C leave an operand staged but not copied.
        copies = self._copies(stages, inwards=True), self._copies(stages, inwards=False)
        self._moves, self._stages, (self._copy_in, self._copy_out) = -1, stages, copies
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


def _end_of(stages: Mapping[int, _Stage]) -> int:
    end = max((offset + low + nbytes for offset, low, nbytes in stages.values()), default=0)
    return end + -end % ALIGNMENT
