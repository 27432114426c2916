"""Softmax and its gradient, and cross-entropy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from cobia.core.backend import Problem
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


@providers.register
def _(op: Softmax | SoftmaxBackward, problem: Problem) -> Sequence[Provider]:
    return [in_input_layout, as_row_program, softmax]


def softmax(task: Task) -> Iterator[Candidate]:
    op, inputs, _, _ = problem = task.problem
    assert isinstance(op, Softmax | SoftmaxBackward)
    rows = Rows(task.context, views(problem.operands), op.dim)
    choices = rows.teams((4, 2, 8) if task.thorough else (4,), _MAX_REG_RUNS // len(inputs))
    for teams in rows.with_smem_cache(choices, 1 if op.log else len(inputs)):
        yield Candidate(f"softmax {teams}", partial(rows.plan, "softmax", teams, {"LOG": op.log}))


@providers.register
def _(op: CrossEntropy, problem: Problem) -> Sequence[Provider]:
    return [cross_entropy if op.reduction == "none" else reduced_cross_entropy]


def cross_entropy(task: Task) -> Iterator[Candidate]:
    op, (_, target), _, _ = problem = task.problem
    assert isinstance(op, CrossEntropy)
    rows = Rows(task.context, views(problem.operands), op.dim)
    params: Params = {"ignore_index": op.ignore_index, "report": BadIndexReport()}
    for teams in rows.teams((8, 4, 32) if task.thorough else (8,), _MAX_REG_RUNS):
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
