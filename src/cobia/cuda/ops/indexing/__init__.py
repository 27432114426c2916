"""Gathers and scatters, which are one kernel, and the gather's gradient."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from cobia.core import dispatch
from cobia.core.backend import Plan, Problem
from cobia.core.layout import Spec, collapse
from cobia.core.tensor import Tensor
from cobia.cuda.ops.program import access_of, bind
from cobia.cuda.plan.composite import composite
from cobia.cuda.plan.kernel import THREADS, Constant, Divisor, KernelPlan, ceil_div, divisors, run_length
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.driver.context import Context
from cobia.ops import fused
from cobia.ops.conversion import Convert, Fill
from cobia.ops.indexed import Gather, GatherBackward, Lookup, Scatter, putting
from cobia.ops.program import Program

_THREADS = 128
_WAYS = 8  # Sorted runs that one pass merges.
_SHARE_BYTES = 16  # With 64-bit offsets.
_FEW_SHARES = 64  # Searching among so few takes less time than a launch to sort them.


@providers.register
def _(op: Gather | Scatter, problem: Problem) -> Sequence[Provider]:
    return [indexed]


@providers.register
def _(op: GatherBackward, problem: Problem) -> Sequence[Provider]:
    return [shares]


def indexed(task: Task) -> Iterator[Candidate]:
    plan = _ScatterPlan if isinstance(task.problem.op, Scatter) else _GatherPlan
    yield Candidate(plan.name, partial(plan, task))


class _GatherPlan(Plan):
    name = "gather"

    def __init__(self, task: Task) -> None:
        op, (table, *indices), epilogue, extras = fused.split(task.problem.op, task.problem.inputs)
        assert isinstance(op, Gather)
        (out,), self._arity = task.problem.outputs, 1 + len(indices)
        program = epilogue or putting(table, out)
        self._kernel = _kernel(task.context, op.lookup, program, indices, [table, *extras, out], 0, out.order)

    def run(self, pointers: Sequence[int], workspace: int, stream: Any) -> None:
        self._kernel.run([*pointers[1 : self._arity], pointers[0], *pointers[self._arity :]], 0, stream)


class _ScatterPlan(Plan):
    name = "scatter"

    def __init__(self, task: Task) -> None:
        op, (table, *inputs), (out,), _ = task.problem
        assert isinstance(op, Scatter)
        indices, sources = inputs[: len(op.lookup.dims)], inputs[len(op.lookup.dims) :]
        box = indices[0].shape
        self._copy = Plan() if op.in_place else task.plan_op(Convert(table.dtype), [table], [out])
        self._kernel = Plan()
        if prod(box):
            guides = [*(spec.broadcast(box) for spec in sources), op.lookup.origins(out, box), *indices]
            order = max(guides, key=lambda spec: len(spec.moving_dims)).order
            operands = [*sources, out]
            self._kernel = _kernel(
                task.context, op.lookup, op.program, indices, operands, len(sources), order
            )

    def run(self, pointers: Sequence[int], workspace: int, stream: Any) -> None:
        self._copy.run([pointers[0], pointers[-1]], 0, stream)
        self._kernel.run(pointers[1:], 0, stream)


def _kernel(
    context: Context,
    lookup: Lookup,
    program: Program,
    indices: Sequence[Spec],
    operands: Sequence[Spec],
    place: int,
    order: Sequence[int],
) -> Plan:
    """Runs `program` on `operands`, of which the one at `place` is the table, walking the box in `order`."""
    box, table = indices[0].shape, operands[place]
    views = [
        lookup.origins(spec, box) if at == place else spec.broadcast(box) for at, spec in enumerate(operands)
    ]
    sizes, strides = _collapse([*indices, *views], order)
    index_strides = strides[: len(indices)]
    shape = [*(table.shape[dim] for dim in lookup.dims), *sizes]
    site_strides = [
        [*(table.strides[dim] * (at == place) for dim in lookup.dims), *steps]
        for at, steps in enumerate(strides[len(indices) :])
    ]
    shared = not any(steps[-1] for steps in index_strides)
    length = min(run_length(operands[-1], shape, site_strides[-1]), 8) if shared else 1
    count = prod(sizes)
    runs = 1 if count < context.sm_count * 2048 * length else 2 if length > 2 else 4
    access = [
        access_of(spec, shape, steps, length) for spec, steps in zip(operands, site_strides, strict=True)
    ]
    binding = bind(program, access, site_strides)
    constants, params = _bind_lookup(context, lookup, table, indices, sizes, index_strides)
    return KernelPlan(
        context,
        "indexed",
        [*indices, *operands],
        constants={**binding.constants, **constants, "TABLE": place, "VEC": length, "RUNS": runs},
        params=[binding.params, params, [count]],
        grid=ceil_div(count, _THREADS * runs * length),
        threads=_THREADS,
        code=binding.code,
    )


def shares(task: Task) -> Iterator[Candidate]:
    """Which is fastest depends on how often indices repeat. Scratch ones cannot tell, so there is no race."""
    op, (values, *_), (out,), options = task.problem
    assert isinstance(op, GatherBackward)
    wide = out.dtype.accumulator

    def widened(*tensors: Tensor) -> None:
        *inputs, result = tensors
        result.copy_(dispatch.apply(replace(op, like=op.like._replace(dtype=wide)), *inputs))

    candidates = {method: Candidate(method, partial(_SharesPlan, task, method)) for method in _METHODS}
    if out.dtype is not wide:
        candidates["atomic"] = composite("widened", task, widened)
    # Widening a table that is much larger than the cotangent costs more than sorting.
    sparse = out.dtype is not wide and out.numel > values.numel
    count = prod(values.shape[dim] for dim in _split(task.problem)[0])
    best = "search" if count <= _FEW_SHARES else "sorted" if sparse or options.deterministic else "atomic"
    yield candidates.pop(best)
    for candidate in candidates.values():
        yield candidate._replace(last_resort=True)


_METHODS = ("sorted", "atomic", "search")


class _SharesPlan(Plan):
    """Zeros, the passes of a sort if the method has one, and then the sums."""

    def __init__(self, task: Task, method: str) -> None:
        op, (values, *indices), (out,), _ = task.problem
        assert isinstance(op, GatherBackward)
        self.name, self.deterministic = method, method != "atomic"
        self._clear = task.plan_op(Fill("0", op.like), [], [out])
        self._passes: list[Plan] = []
        self._add = Plan()
        if not values.numel:
            return

        targets, (share_dims, row_dims) = op.lookup.origins(out, values.shape), _split(task.problem)
        sizes, strides = _collapse([*indices, values, targets], share_dims)
        widths, row_strides = _collapse([values, targets], row_dims)
        count, steps = prod(sizes), [out.strides[dim] for dim in op.lookup.dims]
        constants, lookup = _bind_lookup(task.context, op.lookup, out, indices, sizes, strides[:-2])
        constants["PADDED"] = op.padding is not None
        found = [count, op.padding or 0, strides[-2:], steps]
        # Every kernel is told of the same three arrays, so that all agree on the width of an offset.
        kernel = partial(KernelPlan, task.context, operands=[*indices, values, out])

        length = 1
        while method == "sorted" and (length < count or not self._passes):
            self._passes.append(
                kernel(
                    "sort_shares",
                    constants={**constants, "WAYS": _WAYS if self._passes else 0},
                    params=[lookup, found, [length]],
                    grid=ceil_div(count, THREADS),
                )
            )
            length *= _WAYS if length > 1 else THREADS
        self.workspace = min(len(self._passes), 2) * count * _SHARE_BYTES
        self._half = count * _SHARE_BYTES

        extents = [out.shape[dim] for dim in op.lookup.dims]
        vector = min(
            run_length(values, [*sizes, *widths], [*strides[-2], *row_strides[0]]),
            run_length(out, [*extents, *sizes, *widths], [*steps, *strides[-1], *row_strides[1]]),
            1 if method == "atomic" else 8,
        )
        runs = prod(widths) // vector
        constants |= {"T": values.dtype, "Out": out.dtype, "COLUMN_RANK": len(widths), "VEC": vector}
        self._add = kernel(
            "add_shares",
            operands=[*indices, values, values, out],
            constants={**constants, "ATOMIC": method == "atomic", "SORTED": method == "sorted"},
            params=[lookup, found, [Divisor(runs), divisors(widths), row_strides]],
            grid=ceil_div(count * runs, THREADS),
        )

    def run(self, pointers: Sequence[int], workspace: int, stream: Any) -> None:
        values, *indices, out = pointers
        self._clear.run([out], 0, stream)
        latest = 0
        for turn, plan in enumerate(self._passes):
            earlier, latest = latest, workspace + turn % 2 * self._half
            plan.run([*indices, earlier, latest], 0, stream)
        self._add.run([*indices, values, latest, out], 0, stream)


def _split(problem: Problem) -> tuple[list[int], list[int]]:
    """The dimensions that tell shares apart, and those of a row, along which only the target moves."""
    op, (values, *indices), (out,), _ = problem
    assert isinstance(op, GatherBackward)
    targets = op.lookup.origins(out, values.shape)
    picking = {dim for index in indices for dim in index.moving_dims}
    row = [dim for dim in targets.order if dim in targets.moving_dims and dim not in picking]
    return [dim for dim in range(values.ndim) if dim not in row], row


def _collapse(specs: Sequence[Spec], dims: Sequence[int]) -> tuple[list[int], list[list[int]]]:
    views = [spec.permute(dims) for spec in specs]
    return collapse(views[0].shape, [view.strides for view in views])


def _bind_lookup(
    context: Context,
    lookup: Lookup,
    table: Spec,
    indices: Sequence[Spec],
    sizes: Sequence[int],
    strides: Sequence[Sequence[int]],
) -> tuple[dict[str, Constant], list[Any]]:
    """The constants and the fields of `Lookup` in lookup.cuh."""
    constants: dict[str, Constant] = {
        "Int": indices[0].dtype,
        "INDICES": len(indices),
        "RANK": len(sizes),
        "WRAPS": lookup.wraps,
    }
    report = struct.pack("Q", context.bad_index.address())
    return constants, [report, divisors(sizes), [table.shape[dim] for dim in lookup.dims], strides]
