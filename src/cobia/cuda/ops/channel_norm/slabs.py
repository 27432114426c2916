"""Both passes of a norm as one kernel, where a block or a cluster can hold whole groups."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from math import lcm, prod
from typing import NamedTuple

from cobia.core.backend import Problem
from cobia.core.plan import Plan, concatenate
from cobia.cuda.ops.channel_norm.arrays import WARP, Arrays
from cobia.cuda.ops.channel_norm.reductions import totals
from cobia.cuda.ops.program import numbers_of, source_of
from cobia.cuda.plan.kernel import ceil_div, kernel_plan, power_of_two
from cobia.cuda.plan.params import Params
from cobia.driver.context import Context
from cobia.driver.kernel import cluster
from cobia.ops.channel_norm import ChannelPasses

_MOST_STEPS = 256  # Bounds the rounding error of a thread's sums.


class Tiling(NamedTuple):
    """`channel_slabs.cu` explains its terms."""

    arrays: Arrays
    tile: int
    ranks: int
    threads: int
    slots: int = 0  # If it spills.

    @property
    def name(self) -> str:
        folded = ", folded" * (self.arrays.plane > 1) + ", ragged" * self.arrays.ragged + f", {self.slots} slots" * (self.slots > 0)
        return f"channel_slabs {self.rows}x{self.lanes} of {self.threads}, cluster {self.ranks}{folded}"

    @property
    def lanes(self) -> int:
        return self.tile * self.arrays.plane // self.arrays.run_width

    @property
    def rows(self) -> int:
        most = self.threads // self.lanes
        if self.arrays.across:
            return most
        return most - most % WARP or power_of_two(most + 1) // 2  # Whole warps, or an even part of one.

    @property
    def share(self) -> int:
        return ceil_div(self.arrays.runs, self.ranks)

    @property
    def steps(self) -> int:
        return ceil_div(self.share, self.rows)

    @property
    def ahead(self) -> int:
        """Steps in flight."""
        return 7 if self.threads * (1 + self.arrays.is_gradient) <= 512 else 3

    @property
    def step_bytes(self) -> int:
        return self.threads * (1 + self.arrays.is_gradient) * self.arrays.vec * self.arrays.x.dtype.itemsize

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.arrays.samples, ceil_div(self.arrays.channels, self.tile), self.ranks

    @property
    def lines(self) -> int:
        """Of partial states, once each warp has merged its own."""
        return self.threads // max(self.lanes, WARP) if self.arrays.across else ceil_div(self.rows, WARP)

    @property
    def offsets(self) -> list[int]:
        """In shared memory: the partial states, the inbox, the entries, the runs, and the end."""
        arrays, dtype = self.arrays, self.arrays.x.dtype
        sizes = (
            self.lines * self.tile * arrays.plane * arrays.state_bytes,
            self.ranks * self.tile * arrays.state_bytes,
            len(arrays.operands) * self.tile * dtype.accumulator.itemsize,
            (self.slots + self.ahead + 1 if self.slots else self.steps) * self.step_bytes,
        )
        return list(accumulate((size + -size % 128 for size in sizes), initial=128))


def tilings(problem: Problem, context: Context) -> Iterator[Tiling]:
    """All that fit."""
    plain = Arrays(problem)
    layouts = [plain]
    if not plain.op.groups.per_sample and not plain.across:
        folded = Arrays(problem, folded=True)
        layouts += [folded] * (folded.plane > 1 and folded.across and folded.vec > plain.vec)
    layouts += [each for each in [Arrays(problem, ragged=True)] if each.ragged]
    for arrays in layouts:
        width = arrays.op.groups.width
        unit = lcm(width * arrays.plane, arrays.run_width) // arrays.plane
        units = arrays.channels // unit
        for tile in sorted({min(1 << power, units) * unit for power in range(10)}):
            for ranks in range(1, 9) if context.capability >= (9, 0) else (1,):
                for threads in (128, 256, 512, 1024):
                    tiling = Tiling(arrays, tile, ranks, threads)
                    if max(tile, tiling.lanes) > threads or ranks > arrays.runs or tiling.steps > _MOST_STEPS:
                        continue
                    if tiling.offsets[-1] <= context.max_shared:
                        yield tiling
                    if arrays.vec < arrays.widest or not arrays.is_vector(arrays.is_gradient):
                        continue
                    for room in (context.max_shared, (context.max_shared - 1024) // 2):
                        slots = (room - tiling.offsets[-2]) // tiling.step_bytes - tiling.ahead - 1
                        if tiling.offsets[-1] > room and slots >= tiling.ahead + 2:
                            yield tiling._replace(slots=slots)


def slab_plan(context: Context, problem: Problem, tiling: Tiling, **experiment: int) -> Plan:
    op, (arrays, tile, ranks, threads, slots) = problem.op, tiling
    assert isinstance(op, ChannelPasses)
    program, width = op.elementwise.program, arrays.op.groups.width
    states = arrays.states(1) if arrays.sums_parameters and arrays.samples > 1 else None
    constants, a = arrays.bind(states, in_runs=True)
    operands = range(len(arrays.operands) + (states is not None))
    numbers = numbers_of(program) or [{"as_int64": 0}]  # C++ has no empty arrays.

    def boxes(count: int, lines: int, span: int) -> Params:
        team = min(power_of_two(lines * span), threads // power_of_two(count), WARP)
        return {"span": span, "team": team, "lines": lines}

    *offsets, shared = tiling.offsets
    is_async = arrays.vec * arrays.x.dtype.itemsize == 16
    plan = kernel_plan(
        context,
        "channel_slabs",
        constants={
            **constants,
            "VEC": arrays.vec,
            "ACROSS": arrays.across,
            "RAGGED": arrays.ragged,
            "SPILLS": slots > 0,
            "HINT": 0,
            "FOLDED": arrays.plane > 1,
            "ACCESS": [
                "SPLAT" if at not in arrays.images else "VECTOR" if arrays.is_vector(at) else "STRIDED"
                for at in operands
            ],
            "INPUTS": len(problem.inputs),
            "SOURCES": op.sources,
            "NUMBERS": len(numbers),
            "COORD_RANK": 1,
            "BATCH": 16,
            "AHEAD": tiling.ahead,
            "UNROLL": 2 if is_async else 4,
            "BLOCKS": 1024 // threads,
            **experiment,
        },
        params={
            "a": a,
            "p": {
                "numbers": numbers,
                "run_steps": [arrays.run_step(at) if at in arrays.images else 0 for at in operands],
                "grid": tiling.grid,
                "rows": tiling.rows,
                "lanes": tiling.lanes,
                "slots": slots or tiling.steps,
                "length": arrays.sizes[-1],
                "tile": tile,
                "share": tiling.share,
                "of_channels": boxes(tile, tiling.lines, arrays.plane),
                "of_groups": boxes(tile // width, ranks, width),
                **dict(zip(("partials", "inbox", "entries", "runs"), offsets, strict=True)),
            },
        },
        grid=prod(tiling.grid),
        threads=threads,
        shared=shared,
        attributes=[cluster(ranks)] * (ranks > 1),
        code=source_of(program, 0, len(arrays.operands) - len(program.results)),
        name=tiling.name,
    )
    if states is None:
        return plan
    last = totals(context, arrays, states, tables=False)
    return concatenate(tiling.name, [plan, last], states.numel * arrays.state_bytes)
