"""Our own kernel for products with a few rows, which are bound by reading the other matrix."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

from cobia.core.backend import Plan
from cobia.core.layout import Spec
from cobia.cuda.ops.program import bind_epilogue
from cobia.cuda.plan.kernel import KernelPlan, ceil_div, power_of_two, run_length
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
    for columns, ahead in shapes:
        ahead = min(ahead, max(8 // rows, 1))  # The rows' loads take registers too.
        team = min(max(power_of_two(ceil_div(runs, ahead)), 32), 256)
        shape = columns, min(ahead, power_of_two(ceil_div(runs, team))), team
        found["gemv of {} columns, {} loads ahead, by {} threads".format(*shape)] = shape
    for name, shape in found.items():
        yield Candidate(name, partial(_Gemv, task, name, [a, b, *rest], length, *shape))


class _Gemv(Plan):
    def __init__(
        self, task: Task, name: str, specs: Sequence[Spec], length: int, columns: int, ahead: int, team: int
    ) -> None:
        a, b, *rest = specs
        threads = max(team, 128)
        epilogue = bind_epilogue(task.problem, rest)
        batch, rows, depth = a.shape
        shape = {"ROWS": min(rows, MOST_ROWS), "COLUMNS": columns, "TEAM": team, "VEC": length}
        constants = {**epilogue.constants, **shape, "AHEAD": ahead, "T": a.dtype, "TILED": rest[-1].ndim == 3}
        sizes = [b.shape[1], depth // length, a.strides[1], b.strides[1], rows, a.strides[0]]
        self._waiting, self._settled = (
            KernelPlan(
                task.context,
                "gemv",
                task.problem.operands,
                constants=constants,
                params=[epilogue.params, [*sizes, settled]],
                grid=(ceil_div(b.shape[1], threads // team * columns), ceil_div(rows, MOST_ROWS), batch),
                threads=threads,
                code=epilogue.code,
            )
            for settled in (0, 1)
        )
        self.name = name

    def run(self, pointers: Sequence[int], workspace: int, stream: Any) -> None:
        self._waiting.run(pointers, workspace, stream)

    def in_graph(self, settled: Collection[int]) -> Plan:
        return self._settled if 1 in settled else self
