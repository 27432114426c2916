"""Our own kernel for products with a few rows, which are bound by reading the other matrix."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from cobia.core.layout import MAX_ALIGN, Spec
from cobia.core.plan import Plan
from cobia.cuda.ops.products.weights import Weights
from cobia.cuda.ops.program import bind_epilogue
from cobia.cuda.plan.kernel import ceil_div, kernel_plan, power_of_two, run_length
from cobia.cuda.plan.params import named
from cobia.cuda.tuning.candidates import Candidate, Refused, Task
from cobia.driver.kernel import MAX_GRID

MOST_ROWS = 8
_SHAPES = [(2, 4), (1, 8), (2, 2), (4, 2), (1, 4), (4, 4)]  # Columns a team, and loads of each in flight.


def candidates(task: Task, matrices: Sequence[Spec], weights: Weights) -> Iterator[Candidate]:
    """`matrices` are the input and the epilogue's operands, as (batch, rows, columns)."""
    a, *rest = matrices
    tiled, rows = a.shape[0] > 1 or a.shape[1] > MOST_ROWS, min(a.shape[1], MOST_ROWS)
    most = run_length(a, a.shape, a.strides)
    if weights.format and most * a.dtype.itemsize == MAX_ALIGN:  # Codes take several loads of the input each.
        most = 32 if rows * a.dtype.itemsize <= 4 else 8
    length = weights.run_length(most)
    if length == 1 and not weights.format:
        raise Refused("the summed dimension is not contiguous and aligned in both operands")
    if max(a.shape[0], ceil_div(a.shape[1], MOST_ROWS)) > MAX_GRID[1]:
        raise Refused("there are too many rows")
    runs, loads = a.shape[2] // length, ceil_div(length * a.dtype.itemsize, MAX_ALIGN)
    rest = rest if tiled else [spec.permute((1, 2)) for spec in rest]
    shapes = _SHAPES if task.thorough and not weights.format else _SHAPES[:1]
    if rows == 1 and weights.is_streamed:
        shapes = _SHAPES[-1:]  # Then the most loads in flight win.
    found = {}
    for columns, in_flight in shapes:
        in_flight = min(in_flight, max(8 // (rows * loads), 1))  # The rows' loads take registers too.
        team = min(max(power_of_two(ceil_div(runs, in_flight)), 32), 256)
        shape = columns, min(in_flight, power_of_two(ceil_div(runs, team))), team
        found["gemv of {} columns, {} loads ahead, by {} threads".format(*shape)] = shape
    for name, shape in found.items():
        yield Candidate(name, partial(_plan, task, name, [a, *rest], weights, length, *shape))


def _plan(
    task: Task,
    name: str,
    specs: Sequence[Spec],
    weights: Weights,
    length: int,
    columns: int,
    in_flight: int,
    team: int,
) -> Plan:
    a, *rest = specs
    threads = max(team, 128)
    epilogue, width = bind_epilogue(task.problem, rest), weights.data.shape[0]
    batch, rows, depth = a.shape
    return kernel_plan(
        task.context,
        "gemv",
        constants={
            **epilogue.constants,
            **weights.constants,
            "T": a.dtype,
            "ROWS": min(rows, MOST_ROWS),
            "COLUMNS": columns,
            "TEAM": team,
            "VEC": length,
            "IN_FLIGHT": in_flight,
            "TILED": rest[-1].ndim == 3,
        },
        params={
            **named(task.problem.operands, "a"),
            "b": weights.pointers,
            "epilogue": epilogue.operands,
            "p": {
                "columns": width,
                "runs": depth // length,
                "rows": rows,
                "a_strides": a.strides,
                "weights_are_read_only": weights.read_only_flags,
                "layout": weights.layout,
            },
        },
        grid=(ceil_div(width, threads // team * columns), ceil_div(rows, MOST_ROWS), batch),
        threads=threads,
        code=epilogue.code,
        name=name,
    )
