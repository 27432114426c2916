"""One launch of row_program.cu: how threads share the rows, and how each operand is accessed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from cobia.core.layout import MAX_ALIGN, Spec
from cobia.core.plan import Plan
from cobia.cuda.ops.program import access_of, operands_of
from cobia.cuda.ops.row_program.source import source_of
from cobia.cuda.plan.kernel import block_size, ceil_div, evicts_first, kernel_plan, power_of_two, run_length
from cobia.cuda.plan.params import Constant, Params, View
from cobia.driver.context import Context
from cobia.ops.iota import iota
from cobia.ops.row_program import COLUMN_SUM, ROW_REDUCTIONS, RowProgram, nodes_of

_THREADS = 256
_LARGEST_TEAM = 512  # Which leaves a thread 128 registers.
_REGISTERS = 64  # For a thread's elements of all arrays, if the row lets it choose.
_SHARED_BYTES = 40 << 10
_FEWEST_BATCHES = 8  # A thread's, below which a second launch costs more than it saves.
_WORTH_STAGING = 1 << 18  # Elements. With fewer, the barriers cost more than narrow accesses.


class Teams(NamedTuple):
    along: bool
    vec: int
    size: int
    runs: int
    resident: bool
    threads: int
    blocks: int
    sm_threads: int = _LARGEST_TEAM  # That an SM should hold, which sets their registers.
    parts: int = 1  # How many blocks should share a row, to fill the GPU.
    staged: bool = False  # Arrays whose rows lie end to end pass through shared memory.
    interleaved: bool = False  # Runs lie along the rows, but a warp across them.
    approximates: bool = False  # The program may use the short forms of functions.

    def __str__(self) -> str:
        ways = {"across rows": not self.along, "staged": self.staged, "interleaved": self.interleaved}
        return ", ".join([f"by {self.size} threads a row", *(way for way, holds in ways.items() if holds)])


def teams_for(op: RowProgram, operands: Sequence[Spec], context: Context) -> Iterator[Teams]:
    """A warp lies as an array does. If the arrays differ in that, there are two choices.

    Before those come the ways to take dense rows that are too short or odd for that, or are to be transposed.
    """
    sums = len(nodes_of(op.program, {COLUMN_SUM}))
    inputs = [spec for spec in operands[: -len(op.outputs)] if spec.dtype is not iota]
    specs = [spec.broadcast(op.shape) for spec in operands if spec.dtype is not iota]
    most = max(len(spec.moving_dims) for spec in specs)
    streamed = [spec for spec in specs if len(spec.moving_dims) == most]
    # In registers an element.
    arrays = sum(ceil_div(spec.dtype.itemsize, 4) for spec in inputs if max(spec.shape[op.kept :]) > 1)
    arrays = max(arrays + sums, 1)
    inners = [min(x.moving_dims, key=lambda dim: abs(x.strides[dim]), default=op.kept) for x in streamed]
    if not sums and op.rows * op.columns >= _WORTH_STAGING and any(_is_flat(op, spec) for spec in streamed):
        yield from _flat(op, streamed, arrays, any(inner < op.kept for inner in inners), context)
    for along in sorted({bool(sums) or inner >= op.kept for inner in inners}, reverse=True):
        dim = -1 if along else op.kept - 1
        vec = min(8, *(run_length(spec, op.shape, spec.strides, dim) for spec in streamed))
        teams = _along(op, vec, arrays, bool(sums), context) if along else _across(op, vec, arrays, context)
        if along and not sums:
            threads = block_size(op.rows * teams.size, sum(spec.nbytes for spec in streamed), teams.threads)
            teams = teams._replace(threads=threads, blocks=ceil_div(op.rows, threads // teams.size))
        batches = op.columns // (vec if along else 1) // (teams.size * teams.runs)
        to_fill = context.sm_count * 1024 // teams.threads // teams.blocks
        is_shared = not sums and batches >= _FEWEST_BATCHES
        yield teams._replace(parts=max(min(to_fill, batches // 2), 1) if is_shared else 1)


def _is_flat(op: RowProgram, spec: Spec) -> bool:
    """Whether its rows lie end to end, so that those of a block are one stretch of memory."""
    is_whole = spec.dtype is not iota and spec.shape == op.shape and len(op.shape) == op.kept + 1
    return is_whole and spec.is_contiguous and spec.align == MAX_ALIGN


def _flat(
    op: RowProgram, streamed: Sequence[Spec], arrays: int, transposes: bool, context: Context
) -> Iterator[Teams]:
    flat = [spec for spec in streamed if _is_flat(op, spec)]
    itemsize = min(spec.dtype.itemsize for spec in flat)
    vec = min(8, *(run_length(spec, op.shape, spec.strides) for spec in flat))
    if vec * itemsize >= MAX_ALIGN and not transposes:
        return
    rows = MAX_ALIGN // itemsize
    if op.columns * rows * arrays <= _REGISTERS and op.shape[op.kept - 1] % rows == 0:
        yield Teams(False, rows, 1, op.columns, True, _THREADS, ceil_div(op.rows // rows, _THREADS))
    for size in dict.fromkeys(power_of_two(ceil_div(op.columns, elements)) for elements in ELEMENTS):
        threads = max(size * (32 if transposes else 1), STAGED_THREADS)
        teams = Teams(True, vec, size, ceil_div(op.columns // vec, size), True, threads, 0, 1024, staged=True)
        teams = teams._replace(blocks=ceil_div(op.rows, threads // size), interleaved=transposes and size > 1)
        if threads <= _LARGEST_TEAM and _staged_bytes(op, teams, flat) <= context.max_shared // 3:
            yield teams._replace(sm_threads=1024 if arrays * teams.runs * vec <= 32 else _LARGEST_TEAM)


ELEMENTS, STAGED_THREADS = (16, 32), 128


def _staged_bytes(op: RowProgram, teams: Teams, specs: Sequence[Spec]) -> int:
    """A stage rounds each array's room up."""
    return sum(teams.threads // teams.size * op.columns * spec.dtype.itemsize + 32 for spec in specs)


def _along(op: RowProgram, vec: int, arrays: int, has_sums: bool, context: Context) -> Teams:
    count, most = op.columns // vec, min(max(_REGISTERS // (arrays * vec), 1), 8 if vec < 4 else 4)
    # A few rows cannot fill the GPU, and then more threads for each are what shortens the wait.
    target = 1 if op.rows * count < context.sm_count * 512 else most
    size = min(power_of_two(ceil_div(count, target)), _LARGEST_TEAM)
    if target > 1 < size and count % size and ceil_div(count, size // 2) <= target + 1:  # Fewer stay idle.
        size //= 2
    runs = ceil_div(count, size)
    resident = has_sums or runs <= (most + 1 if op.passes == 1 else 2 * most)
    if not resident:
        size, runs = _THREADS if op.passes == 1 else size, most
    threads = max(size, _THREADS if has_sums else 128)
    blocks = ceil_div(op.rows, threads // size)
    if has_sums:
        blocks = min(blocks, context.sm_count * _LARGEST_TEAM // threads)
    is_light = not has_sums and arrays * runs * vec <= _REGISTERS * 3 // 4
    return Teams(True, vec, size, runs, resident, threads, blocks, 768 if is_light else _LARGEST_TEAM)


def _across(op: RowProgram, vec: int, arrays: int, context: Context) -> Teams:
    nodes = op.program.nodes
    state = sum(nodes[index].dtype.itemsize for index in nodes_of(op.program, ROW_REDUCTIONS))
    while vec > 1 and _THREADS * vec * state > _SHARED_BYTES:
        vec //= 2
    rows, runs = op.rows // vec, min(max(_REGISTERS // (2 * arrays * vec), 2), 8)
    lanes = min(power_of_two(rows), 16 if vec > 2 else 32)  # Teams side by side, for whole cache lines.
    # Narrower blocks may get by with no second launch.
    if op.columns < _FEWEST_BATCHES * runs * _THREADS // 4:
        while lanes > 4 and ceil_div(rows, lanes) < context.sm_count:
            lanes //= 2
    size = min(_THREADS // lanes, power_of_two(ceil_div(op.columns, runs)))
    runs = min(runs, ceil_div(op.columns, size))
    blocks = ceil_div(rows, _THREADS // size)
    return Teams(False, vec, size, runs, op.columns <= size * runs, _THREADS, blocks)


def launch(
    op: RowProgram,
    arrays: Sequence[View],
    teams: Teams,
    context: Context,
    file: str = "row_program",
    constants: Mapping[str, Constant] | None = None,
    params: Params | None = None,
) -> Plan:
    """Column sums, and the reductions of a row that blocks share, must be results. They stay partial.

    Another `file` is written out on row_program.cuh, and may have further constants and parameters.
    """
    row_dims, column_dims = range(op.kept), range(op.kept, len(op.shape))
    outer, inner = (row_dims, column_dims) if teams.along else (column_dims, row_dims)
    shape = [op.shape[dim] for dim in (*outer, *inner)]
    strides = [
        [view.spec.strides[dim] * (view.spec.shape[dim] > 1) for dim in (*outer, *inner)] for view in arrays
    ]
    by_column = tuple(any(view.spec.shape[dim] > 1 for dim in column_dims) for view in arrays)
    sums = [op.program.nodes[index].dtype.itemsize for index in nodes_of(op.program, {COLUMN_SUM})]
    columns = op.columns // (teams.vec if teams.along else 1)
    sizes, operands = operands_of([op.program], arrays, strides)
    specs, inputs = [view.spec for view in arrays], len(arrays) - len(op.outputs)
    staged = [teams.staged and _is_flat(op, spec) for spec in specs]
    has_whole_rows = not teams.along and teams.size == 1 and teams.runs == op.columns
    access = [
        "FLAT"
        if has_whole_rows and _is_flat(op, spec) and teams.vec * spec.dtype.itemsize % MAX_ALIGN == 0
        else access_of(spec, shape, steps, teams.vec)
        for spec, steps in zip(specs, strides, strict=True)
    ]
    is_read_once = (teams.resident or op.passes == 1) and not teams.staged
    read, written = (sum(spec.nbytes for spec in each) for each in (specs[:inputs], specs[inputs:]))
    evicts = is_read_once and evicts_first(context, read, written)
    return kernel_plan(
        context,
        file,
        constants={
            **sizes,
            **(constants or {}),
            "INPUTS": inputs,
            "ACCESS": access,
            "EVICT_FIRST": [
                int(evicts and how == "VECTOR" and spec.shape == op.shape and spec.dtype is not iota)
                for spec, how in zip(specs, access, strict=True)
            ],
            "STAGED": teams.staged,
            "STAGED_BYTES": [spec.dtype.itemsize * each for spec, each in zip(specs, staged, strict=True)],
            "BY_COLUMN": [int(each) for each in by_column],
            "ALONG": teams.along,
            "WARP_ALONG": teams.along and not teams.interleaved,
            "OUTER": len(outer),
            "INNER": len(inner),
            "TEAM": teams.size,
            "VEC": teams.vec,
            "RUNS": teams.runs,
            "RESIDENT": teams.resident,
            "FULL": teams.resident and teams.size * teams.runs == columns,
            "PERSISTENT": bool(sums),
            "BLOCKS": teams.sm_threads // teams.threads,
        },
        params={
            "operands": operands,
            "p": {
                "rows": op.rows // (1 if teams.along else teams.vec),
                "columns": columns,
                "part_stride": op.rows,
                "outer": shape[: len(outer)],
                "inner": shape[len(outer) :],
            },
            **(params or {}),
        },
        grid=(teams.blocks, teams.parts),
        threads=teams.threads,
        shared=teams.threads * teams.vec * max(sums, default=0)
        + _staged_bytes(op, teams, list(compress(specs, staged))),
        offsets_into=[arrays[0].spec.broadcast(op.shape)],
        code=source_of(op.program, by_column, tuple(staged), teams.resident, teams.approximates)
        if file == "row_program"
        else "",
    )
