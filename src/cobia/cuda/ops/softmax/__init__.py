"""Softmax and its gradient, and cross-entropy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from cobia.core.backend import Problem
from cobia.core.layout import MAX_ALIGN
from cobia.core.tensor import Tensor
from cobia.cuda.ops.row_program import as_row_program
from cobia.cuda.ops.rows import Rows
from cobia.cuda.plan.composite import composite, in_input_layout, write_all
from cobia.cuda.plan.params import BadIndexReport, Params, views
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.ops.creation import uninitialized
from cobia.ops.cross_entropy import CrossEntropy
from cobia.ops.program import Builder, call
from cobia.ops.row_program import in_rows
from cobia.ops.softmax import Softmax, SoftmaxBackward

_MAX_REG_RUNS = 8  # Loads of up to 16 bytes: half the registers that a thread of the largest block may have.
# A block for each of so few rows, which are so long, takes longer than several launches that fill the GPU.
_FEW_ROWS, _LONG_ROW_BYTES = 32, 384 << 10
_FEW_CLASSES = 48  # With more, a block has too few rows to write whole sectors across them.


@providers.register
def _(op: Softmax | SoftmaxBackward, problem: Problem) -> Sequence[Provider]:
    x, length = problem.inputs[0], problem.inputs[0].shape[op.dim]
    is_across = any(spec.strides[op.dim] != 1 for spec in problem.operands) and x.numel > length
    has_few_long_rows = x.numel <= _FEW_ROWS * length and length * x.dtype.itemsize >= _LONG_ROW_BYTES
    has_short_odd_rows = length <= _FEW_CLASSES and length * x.dtype.itemsize % MAX_ALIGN != 0
    if is_across and length > _FEW_CLASSES:
        return [in_input_layout, as_row_program, softmax]
    suits_row_program = is_across or has_few_long_rows or has_short_odd_rows
    return [as_row_program, in_input_layout, softmax] if suits_row_program else [softmax]


def softmax(task: Task) -> Iterator[Candidate]:
    op, inputs, _, _ = problem = task.problem
    assert isinstance(op, Softmax | SoftmaxBackward)
    rows = Rows(task.context, views(problem.operands), op.dim, peels=True)
    targets = (4, 2, 8) if len(inputs) == 1 else (2, 4, 8)  # Runs of each input for a thread.
    choices = rows.teams(targets if task.thorough else targets[:1], _MAX_REG_RUNS // len(inputs))
    for teams in rows.with_smem_cache(choices, 1 if op.log else len(inputs)):
        yield Candidate(f"softmax {teams}", partial(rows.plan, "softmax", teams, {"LOG": op.log}))


@providers.register
def _(op: CrossEntropy, problem: Problem) -> Sequence[Provider]:
    return [cross_entropy if op.reduction == "none" else reduced_cross_entropy]


def cross_entropy(task: Task) -> Iterator[Candidate]:
    op, (_, target), _, _ = problem = task.problem
    assert isinstance(op, CrossEntropy)
    rows = Rows(task.context, views(problem.operands), op.dim, peels=True)
    params: Params = {"ignore_index": op.ignore_index, "report": BadIndexReport()}
    # One pass needs no row in registers, and small blocks leave fewer threads idle at the barriers.
    is_across = problem.inputs[0].strides[op.dim] != 1
    is_large = rows.count >= task.context.sm_count * (512 if is_across else 1) and (
        is_across or rows.runs > 2048
    )
    targets = (32, 8, 4) if is_large else (4, 8, 32)
    for teams in rows.teams(targets if task.thorough else targets[:1], _MAX_REG_RUNS):
        plan = partial(rows.plan, "cross_entropy", teams, {"Int": target.dtype}, params=params)
        yield Candidate(f"cross_entropy {teams}", plan)


def reduced_cross_entropy(task: Task) -> Iterator[Candidate]:
    """The rows' losses, and then one row program for their sum and their count."""
    op = task.problem.op
    assert isinstance(op, CrossEntropy)

    def body(x: Tensor, target: Tensor, loss: Tensor, *rest: Tensor) -> None:
        statistics, count = rest[: 2 * op.statistics], rest[2 * op.statistics :]
        losses = uninitialized(target.spec.fresh(dtype=x.dtype.accumulator))
        write_all(replace(op, reduction="none", dtype=losses.dtype), [x, target], [losses, *statistics])
        builder = Builder()
        total, inputs = call("sum", builder.input(0, losses.dtype)), [losses]
        results = [total.to(loss.dtype)]
        if count:
            counts = call("ne", builder.input(1, target.dtype), builder.number(op.ignore_index, target.dtype))
            divisor, inputs = call("sum", counts.to(losses.dtype)), [losses, target]
            results = [(total / divisor).to(loss.dtype), divisor]
        tensors, dims = [*inputs, loss, *count], tuple(range(losses.ndim))
        rows, specs = in_rows(builder.finish(results), losses.shape, dims, [each.spec for each in tensors])
        tensors = [tensor.view_as(spec) for tensor, spec in zip(tensors, specs, strict=True)]
        write_all(rows, tensors[: len(inputs)], tensors[len(inputs) :])

    yield composite("reduced", task, body)
