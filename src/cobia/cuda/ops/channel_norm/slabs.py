"""Both passes of a norm as one kernel, where a block or a cluster can hold whole groups."""

from __future__ import annotations

from math import prod

from cobia.core.backend import Problem
from cobia.core.plan import Plan, concatenate
from cobia.cuda.ops.channel_norm.arrays import WARP
from cobia.cuda.ops.channel_norm.reductions import totals
from cobia.cuda.ops.channel_norm.tilings import Tiling
from cobia.cuda.ops.program import numbers_of, source_of
from cobia.cuda.plan.kernel import kernel_plan, power_of_two
from cobia.cuda.plan.params import Params
from cobia.driver.context import Context
from cobia.driver.kernel import cluster
from cobia.ops.channel_norm import ChannelPasses


def slab_plan(context: Context, problem: Problem, tiling: Tiling) -> Plan:
    op, (arrays, tile, ranks, rows, threads, slots, held) = problem.op, tiling
    assert isinstance(op, ChannelPasses)
    program, width = op.elementwise.program, arrays.op.groups.width
    states = arrays.states(1) if arrays.sums_parameters and arrays.samples > 1 else None
    constants, a = arrays.bind(states, in_runs=True)
    operands = range(len(arrays.operands) + (states is not None))
    numbers = numbers_of(program) or [{"as_int64": 0}]  # C++ has no empty arrays.

    def boxes(count: int, lines: int, span: int) -> Params:
        team = min(power_of_two(lines * span), power_of_two(threads // count + 1) // 2, WARP)
        return {"span": span, "team": team, "lines": lines}

    *offsets, shared = tiling.offsets
    plan = kernel_plan(
        context,
        "channel_slabs",
        constants={
            **constants,
            "VEC": arrays.vec,
            "ACROSS": arrays.across,
            "RAGGED": arrays.ragged,
            "SPILLS": slots > 0,
            "HELD": held,
            "FOLDED": arrays.plane > 1,
            "ACCESS": [
                "SPLAT" if at not in arrays.images else "VECTOR" if arrays.is_vector(at) else "STRIDED"
                for at in operands
            ],
            "INPUTS": len(problem.inputs),
            "SOURCES": op.sources,
            "NUMBERS": len(numbers),
            "COORD_RANK": 1,
            "AHEAD": tiling.ahead,
            "BLOCKS": tiling.most_blocks,
        },
        params={
            "a": a,
            "p": {
                "numbers": numbers,
                "run_steps": [arrays.run_step(at) if at in arrays.images else 0 for at in operands],
                "grid": tiling.grid,
                "rows": rows,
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
