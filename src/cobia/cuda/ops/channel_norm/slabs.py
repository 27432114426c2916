"""Both passes of a norm as one kernel, where a block or a cluster can hold whole groups."""

from __future__ import annotations

from math import prod

from cobia.core.plan import Plan
from cobia.cuda.ops.channel_norm.arrays import WARP
from cobia.cuda.ops.channel_norm.reductions import with_parameter_sums
from cobia.cuda.ops.channel_norm.tilings import Tiling
from cobia.cuda.plan.kernel import kernel_plan, power_of_two
from cobia.cuda.plan.params import Params
from cobia.driver.context import Context
from cobia.driver.kernel import cluster


def slab_plan(context: Context, tiling: Tiling) -> Plan:
    arrays, tile, ranks, rows, threads, slots, held = tiling
    width, (constants, a, p, code) = arrays.op.groups.width, arrays.bind_passes()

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
            "RAGGED": arrays.ragged,
            "SPILLS": slots > 0,
            "HELD": held,
            "FOLDED": arrays.plane > 1,
            "ACCESS": [
                "SPLAT" if at not in arrays.images else "VECTOR" if arrays.is_vector(at) else "STRIDED"
                for at in arrays.places_in_passes
            ],
            "AHEAD": tiling.ahead,
            "BLOCKS": tiling.most_blocks,
        },
        params={
            "a": a,
            "p": {
                **p,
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
        code=code,
        name=tiling.name,
    )
    return with_parameter_sums(context, arrays, plan)
