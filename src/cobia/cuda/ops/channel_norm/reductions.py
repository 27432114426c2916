"""A norm's reduction by itself, for any size."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import prod

from cobia.core.layout import Spec
from cobia.core.plan import Plan, concatenate
from cobia.cuda.ops.channel_norm.arrays import MOST_STEPS, WARP, Arrays
from cobia.cuda.plan.kernel import THREADS, ceil_div, even_share, kernel_plan, power_of_two
from cobia.cuda.tuning.candidates import Candidate, Task
from cobia.driver.context import Context

_FEWEST_STEPS = 8  # Runs a thread, below which merging costs more than reading.
# Up to so many elements in all, and so many for a team, a second launch costs more than it saves.
_SMALL, _SHORT = 1 << 17, 2048


def channel_norm(task: Task) -> Iterator[Candidate]:
    context, arrays = task.context, Arrays(task.problem)
    x = arrays.x
    longest = max(arrays.op.groups.count(x.shape), x.numel // x.shape[1])
    suits_one = arrays.positions < 4 or (x.numel <= _SMALL and longest <= _SHORT)
    is_slow = x.numel > 16 * _SMALL and not suits_one
    one = Candidate("channel_totals", partial(totals, context, arrays), last_resort=is_slow)
    depths = (4, 2, 8)[: 3 if task.thorough else 1] if x.numel else ()
    two = [
        Candidate("channel_parts {}x{}, {} parts".format(*each), partial(_in_parts, context, arrays, *each))
        for each in dict.fromkeys(_tiling(arrays, context.sm_count * depth) for depth in depths)
    ]
    yield from [one, *two] if suits_one else [*two, one]


def _tiling(arrays: Arrays, blocks: int) -> tuple[int, int, int]:
    """A block's rows and lanes, and the number of parts that makes about so many blocks."""
    runs, columns = arrays.runs, arrays.channels // arrays.run_width
    if arrays.across:
        widest = max(2 * WARP, THREADS // runs)
        lanes = even_share(columns, widest)
        rows = THREADS // lanes
    else:
        rows = min(max(power_of_two(runs // _FEWEST_STEPS), WARP), power_of_two(runs), THREADS)
        lanes = THREADS // rows
    to_fill = blocks // (arrays.samples * ceil_div(columns, lanes))
    parts = max(min(to_fill, runs // (rows * _FEWEST_STEPS)), ceil_div(runs, rows * MOST_STEPS))
    return rows, lanes, parts


def _in_parts(context: Context, arrays: Arrays, rows: int, lanes: int, parts: int) -> Plan:
    states, dy = arrays.states(parts), arrays.places.get("dy", 0)
    grid = arrays.samples, parts, ceil_div(arrays.channels, lanes * arrays.run_width)
    constants, a = arrays.bind(states, in_runs=True)
    first = kernel_plan(
        context,
        "channel_parts",
        constants={
            **constants,
            "VEC": arrays.vec,
            "ACROSS": arrays.across,
            "DY_VECTOR": arrays.is_vector(dy),
        },
        params={"a": a, "p": {"grid": grid, "rows": rows, "lanes": lanes, "dy_step": arrays.run_step(dy)}},
        grid=prod(grid),
    )
    name = f"channel_parts {rows}x{lanes}, {parts} parts"
    return concatenate(name, [first, totals(context, arrays, states)], states.numel * arrays.state_bytes)


def with_parameter_sums(context: Context, arrays: Arrays, passes: Plan) -> Plan:
    """A kernel of both passes, and then one that adds up what it has left of the parameters' gradients."""
    if (states := arrays.sample_sums) is None:
        return passes
    last = totals(context, arrays, states, tables=False)
    return concatenate(passes.name, [passes, last], states.numel * arrays.state_bytes)


def totals(context: Context, arrays: Arrays, states: Spec | None = None, *, tables: bool = True) -> Plan:
    """From partial states, or else from the elements: the parameters' gradients, and perhaps the tables."""
    width, parts = arrays.op.groups.width, arrays.positions if states is None else states.shape[-1]
    groups = arrays.channels // width
    teams = [min(power_of_two(lines * parts // 4), THREADS) for lines in (width, arrays.samples)]
    group_blocks = ceil_div(arrays.samples * groups * teams[0], THREADS) * tables
    constants, a = arrays.bind(states, in_runs=False)
    p = {
        "groups": groups,
        "parts": parts,
        "width": width,
        "group_blocks": group_blocks,
        "group_team": teams[0],
        "channel_team": teams[1],
    }
    blocks = group_blocks + ceil_div(arrays.channels * teams[1], THREADS) * arrays.sums_parameters
    return kernel_plan(context, "channel_totals", constants=constants, params={"a": a, "p": p}, grid=blocks)
