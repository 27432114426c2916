"""The ways to cut a norm into slabs that fit on the chip. `slab.cuh` explains the terms."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, product
from math import lcm
from typing import NamedTuple

from cobia.core.backend import Problem
from cobia.cuda.ops.channel_norm.arrays import MOST_STEPS, WARP, Arrays
from cobia.cuda.plan.kernel import RESERVED_SHARED, ceil_div, power_of_two
from cobia.driver.context import Context

_CLUSTERS = (1, 2, 3, 4, 6, 8)
_HELD_RUNS = 16  # They take half of a thread's 128 registers.


class Tiling(NamedTuple):
    arrays: Arrays
    tile: int
    ranks: int
    rows: int
    threads: int
    slots: int = 0  # If it spills.
    held: int = 0

    @property
    def name(self) -> str:
        arrays = self.arrays
        words = {
            f"channel_slabs {self.rows}x{self.lanes}": True,
            f"cluster {self.ranks}": self.ranks > 1,
            "folded": arrays.plane > 1,
            "ragged": arrays.ragged,
            f"{self.slots} slots": self.slots,
        }
        return ", ".join(word for word, holds in words.items() if holds)

    @property
    def lanes(self) -> int:
        return self.tile * self.arrays.plane // self.arrays.run_width

    @property
    def share(self) -> int:
        return ceil_div(self.arrays.runs, self.ranks)

    @property
    def steps(self) -> int:
        return ceil_div(self.share, self.rows)

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.arrays.samples, ceil_div(self.arrays.channels, self.tile), self.ranks

    @property
    def ahead(self) -> int:
        """The steps in flight, besides the one that is being summed."""
        return 7 if self.threads * self.arrays.kept <= 512 else 3

    @property
    def most_blocks(self) -> int:
        """That an SM has registers for."""
        return max((512 if self.held else 1024) // self.threads, 1)

    @property
    def lines(self) -> int:
        """Of partial states, once each warp has merged its own."""
        return self.threads // max(self.lanes, WARP) if self.arrays.across else ceil_div(self.rows, WARP)

    @property
    def slot_bytes(self) -> int:
        return self.threads * self.arrays.kept * self.arrays.run_bytes

    @property
    def offsets(self) -> list[int]:
        """In shared memory: the partial states, the inbox, the entries, the runs, and the end."""
        arrays = self.arrays
        sizes = (
            self.lines * self.tile * arrays.plane * arrays.state_bytes,
            self.ranks * self.tile * arrays.state_bytes,
            len(arrays.operands) * self.tile * arrays.x.dtype.accumulator.itemsize,
            (self.slots + self.ahead + 1 if self.slots else self.steps) * self.slot_bytes,
        )
        return list(accumulate((size + -size % 128 for size in sizes), initial=128))


def tilings(problem: Problem, context: Context) -> Iterator[Tiling]:
    clusters = _CLUSTERS if context.capability >= (9, 0) else (1,)
    for arrays in _forms(problem):
        can_spill = arrays.run_bytes == 16 and all(map(arrays.is_vector, range(arrays.kept)))
        for (tile, rows, threads), ranks in product(_blocks(arrays), clusters):
            tiling = Tiling(arrays, tile, ranks, rows, threads)
            if tiling.steps > MOST_STEPS or (ranks > 1 and tiling.steps < 2):
                continue
            if tiling.offsets[-1] <= context.max_shared:
                yield tiling
            if can_spill:
                yield from _spilling(tiling, context)


def _forms(problem: Problem) -> list[Arrays]:
    plain = Arrays(problem, ragged=True)
    if plain.op.groups.per_sample or plain.across or (plain.run_bytes == 16 and not plain.ragged):
        return [plain]
    folded = Arrays(problem, folded=True)
    return [plain, folded] if folded.plane > 1 and folded.across and folded.run_bytes == 16 else [plain]


def _blocks(arrays: Arrays) -> Iterator[tuple[int, int, int]]:
    """Each tile, with rows and threads for it."""
    unit = lcm(arrays.op.groups.width * arrays.plane, arrays.run_width) // arrays.plane
    tiles = sorted({min(unit << power, arrays.channels) for power in range(10)})
    for tile, threads in product(tiles, (128, 256, 512, 1024)):
        lanes = tile * arrays.plane // arrays.run_width
        if max(tile, lanes) > threads:
            continue
        rows = threads // lanes
        if not arrays.across:  # A channel takes whole warps, or an even part of one.
            rows = rows - rows % WARP or power_of_two(rows + 1) // 2
            threads = ceil_div(rows * lanes, WARP) * WARP
        yield tile, rows, threads


def _spilling(whole: Tiling, context: Context) -> Iterator[Tiling]:
    """With all of an SM's shared memory, and with half, if the slab needs more."""
    tiling = whole._replace(held=_HELD_RUNS // whole.arrays.kept)
    fewest_steps = (tiling.arrays.runs - (tiling.ranks - 1) * tiling.share) // tiling.rows
    for blocks in (1, 2):
        if fewest_steps <= tiling.held or blocks * tiling.threads > 512:
            return
        room = (context.max_shared + RESERVED_SHARED) // blocks - RESERVED_SHARED
        *_, start, end = whole.offsets
        slots = (room - start) // tiling.slot_bytes - tiling.ahead - 1
        if end > room and slots >= max(tiling.ahead + 2, tiling.held - 1):
            yield tiling._replace(slots=slots)
