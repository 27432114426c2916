"""One launch of a kernel on row_program.cuh: how each operand is accessed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress

from cobia.core.plan import Plan
from cobia.cuda.ops.program import access_of, operands_of
from cobia.cuda.ops.row_program.source import source_of
from cobia.cuda.ops.row_program.teams import Teams, fills_vectors, is_flat, staged_bytes
from cobia.cuda.plan.kernel import evicts_first, kernel_plan
from cobia.cuda.plan.params import Constant, Params, View
from cobia.driver.context import Context
from cobia.ops.iota import iota
from cobia.ops.row_program import COLUMN_SUM, RowProgram, nodes_of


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
    staged = [teams.staged and is_flat(op, spec) for spec in specs]
    has_whole_rows = not teams.along and teams.size == 1 and teams.runs == op.columns
    access = [
        "FLAT"
        if has_whole_rows
        and is_flat(op, spec)
        and fills_vectors(teams.vec * op.columns * spec.dtype.itemsize)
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
        + staged_bytes(op, teams, list(compress(specs, staged))),
        offsets_into=[arrays[0].spec.broadcast(op.shape)],
        code=source_of(op.program, by_column, tuple(staged), teams.resident, teams.approximates)
        if file == "row_program"
        else "",
    )
