"""Gathers and scatters, which are one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from cobia.core.backend import Problem
from cobia.core.layout import MAX_ALIGN, collapse_dims, dense_strides
from cobia.core.plan import Plan, concatenate
from cobia.cuda.ops.indexing.lookup import bind_lookup
from cobia.cuda.ops.indexing.updates import copy_of_table, scatter_add
from cobia.cuda.ops.program import access_of, bind
from cobia.cuda.plan.kernel import ceil_div, kernel_plan, run_length, share_runs
from cobia.cuda.plan.params import View, views
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.driver.context import Context
from cobia.ops import fused
from cobia.ops.indexed import Gather, GatherBackward, Lookup, Scatter, ScatterReduce, putting
from cobia.ops.program import Program


@providers.register
def _(op: Gather | Scatter, problem: Problem) -> Sequence[Provider]:
    return [indexed]


@providers.register
def _(op: GatherBackward | ScatterReduce, problem: Problem) -> Sequence[Provider]:
    return [scatter_add]


def indexed(task: Task) -> Iterator[Candidate]:
    name, build = ("scatter", _scatter) if isinstance(task.problem.op, Scatter) else ("gather", _gather)
    yield Candidate(name, lambda: concatenate(name, build(task)))


def _gather(task: Task) -> Iterator[Plan]:
    *inputs, out = views(task.problem.operands)
    op, (table, *indices), epilogue, extras = fused.split(task.problem.op, inputs)
    assert isinstance(op, Gather)
    program = epilogue or putting(table.spec, out.spec)
    yield _kernel(task.context, op.lookup, program, indices, [table, *extras, out], 0, out.spec.order)


def _scatter(task: Task) -> Iterator[Plan]:
    op, (table, *inputs, out) = task.problem.op, views(task.problem.operands)
    assert isinstance(op, Scatter)
    indices, sources = inputs[: len(op.lookup.dims)], inputs[len(op.lookup.dims) :]
    box = indices[0].spec.shape
    yield from copy_of_table(task, table, out)
    if prod(box):
        guides = [view.spec.broadcast(box) for view in sources]
        guides += op.lookup.origins(out.spec, box), *(view.spec for view in indices)
        order = max(guides, key=lambda spec: len(spec.moving_dims)).order
        yield _kernel(task.context, op.lookup, op.program, indices, [*sources, out], len(sources), order)


def _kernel(
    context: Context,
    lookup: Lookup,
    program: Program,
    index_views: Sequence[View],
    data: Sequence[View],
    place: int,
    order: Sequence[int],
) -> Plan:
    """Runs `program` on `data`, of which the one at `place` is the table, traversing the box in `order`."""
    indices, operands = [view.spec for view in index_views], [view.spec for view in data]
    box, table = indices[0].shape, operands[place]
    boxed = [
        lookup.origins(spec, box) if at == place else spec.broadcast(box) for at, spec in enumerate(operands)
    ]
    sizes, strides = collapse_dims([*indices, *boxed], order)
    index_strides = strides[: len(indices)]
    shape = [*(table.shape[dim] for dim in lookup.dims), *sizes]
    site_strides = [
        [*(table.strides[dim] * (at == place) for dim in lookup.dims), *steps]
        for at, steps in enumerate(strides[len(indices) :])
    ]
    shared = not any(steps[-1] for steps in index_strides)
    length = min(run_length(operands[-1], shape, site_strides[-1]), 8) if shared else 1
    count, out = prod(sizes), operands[-1]
    longest = min(MAX_ALIGN // out.dtype.itemsize, 8)
    is_flat = place < len(data) - 1 and tuple(strides[-1]) == dense_strides(sizes) and out.align == MAX_ALIGN
    is_ragged = shared and is_flat and length == 1 < longest <= sizes[-1]
    length = longest if is_ragged else length
    most = 2 if length > 2 else 8 if shared else 4
    # Vectors from a table in L2 arrive so soon that only the result's bytes count.
    nbytes = count * table.dtype.itemsize * (1 if length > 2 else 2)
    runs = share_runs(context, ceil_div(count, length), nbytes, most)
    access = [
        access_of(spec, shape, steps, length) for spec, steps in zip(operands, site_strides, strict=True)
    ]
    binding = bind(program, data, access, site_strides)
    constants, params = bind_lookup(lookup, table, indices, sizes, index_strides)
    constants |= {"TABLE": place, "VEC": length, "RUNS": runs.per_thread, "RAGGED": is_ragged}
    return kernel_plan(
        context,
        "indexed",
        constants=binding.constants | constants,
        params={
            "arrays": {"data": index_views},
            "operands": binding.operands,
            "lookup": params,
            "count": count,
        },
        grid=runs.blocks,
        threads=runs.threads,
        code=binding.code,
    )
