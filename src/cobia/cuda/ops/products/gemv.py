"""Our own kernel for products with a few rows, which are bound by reading the other matrix."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from cobia.core.layout import Spec
from cobia.core.plan import Plan
from cobia.cuda.ops.program import bind_epilogue
from cobia.cuda.plan.kernel import ceil_div, kernel_plan, power_of_two, run_length
from cobia.cuda.plan.params import IsReadOnly, named
from cobia.cuda.tuning.candidates import Candidate, Refused, Task
from cobia.driver.kernel import MAX_GRID

MOST_ROWS = 8
_SHAPES = [(2, 4), (1, 8), (2, 2), (4, 2), (1, 4), (4, 4)]  # Columns a team, and loads of each in flight.
_STREAMED = 4 << 20  # Bytes, from which a model's matrices come from memory and not from L2.


def candidates(task: Task, matrices: Sequence[Spec]) -> Iterator[Candidate]:
    """`matrices` are the problem's operands as (batch, rows, columns). All of the batch share the second."""
    a, b, *rest = matrices
    b, tiled = b.permute((1, 2)), a.shape[0] > 1 or a.shape[1] > MOST_ROWS
    length = min(run_length(a, a.shape, a.strides), run_length(b, b.shape, b.strides, 0), 8)
    if length == 1:
        raise Refused("the summed dimension is not contiguous and aligned in both operands")
    if max(a.shape[0], ceil_div(a.shape[1], MOST_ROWS)) > MAX_GRID[1]:
        raise Refused("there are too many rows")
    rows, runs = min(a.shape[1], MOST_ROWS), a.shape[2] // length
    rest = rest if tiled else [spec.permute((1, 2)) for spec in rest]
    shapes = _SHAPES if task.thorough else _SHAPES[:1]
    if rows == 1 and b.nbytes >= _STREAMED:
        shapes = _SHAPES[-1:]  # Then the most loads in flight win. A race, on a warm cache, cannot see that.
    found = {}
    for columns, in_flight in shapes:
        in_flight = min(in_flight, max(8 // rows, 1))  # The rows' loads take registers too.
        team = min(max(power_of_two(ceil_div(runs, in_flight)), 32), 256)
        shape = columns, min(in_flight, power_of_two(ceil_div(runs, team))), team
        found["gemv of {} columns, {} loads ahead, by {} threads".format(*shape)] = shape
    for name, shape in found.items():
        yield Candidate(name, partial(_plan, task, name, [a, b, *rest], length, *shape))


def _plan(
    task: Task, name: str, specs: Sequence[Spec], length: int, columns: int, in_flight: int, team: int
) -> Plan:
    a, b, *rest = specs
    threads = max(team, 128)
    epilogue, factors = bind_epilogue(task.problem, rest), named(task.problem.operands, "a b")
    batch, rows, depth = a.shape
    return kernel_plan(
        task.context,
        "gemv",
        constants={
            **epilogue.constants,
            "T": a.dtype,
            "ROWS": min(rows, MOST_ROWS),
            "COLUMNS": columns,
            "TEAM": team,
            "VEC": length,
            "IN_FLIGHT": in_flight,
            "TILED": rest[-1].ndim == 3,
        },
        params={
            **factors,
            "epilogue": epilogue.operands,
            "p": {
                "columns": b.shape[1],
                "runs": depth // length,
                "a_stride": a.strides[1],
                "b_stride": b.strides[1],
                "rows": rows,
                "batch_stride": a.strides[0],
                "b_is_read_only": IsReadOnly(factors["b"]),
            },
        },
        grid=(ceil_div(b.shape[1], threads // team * columns), ceil_div(rows, MOST_ROWS), batch),
        threads=threads,
        code=epilogue.code,
        name=name,
    )
