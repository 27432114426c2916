"""Candidates that are made of other ops, written as plain code on tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cobia.core import dispatch
from cobia.core.backend import Plan
from cobia.core.buffer import Buffer
from cobia.core.layout import MAX_ALIGN
from cobia.core.op import Op
from cobia.core.options import call_with
from cobia.core.tensor import Tensor
from cobia.cuda.tuning.candidates import Candidate, Task
from cobia.driver.allocator import ALIGNMENT
from cobia.ops import fused
from cobia.ops.conversion import convert
from cobia.ops.elementwise import Elementwise


class _Step(NamedTuple):
    plan: Plan
    places: list[tuple[int, int]]  # For each operand: which of the base addresses, and the offset from it.


class CompositePlan(Plan):
    """The ops that `body(*inputs, *outputs)` runs, in turn. Its temporaries are in the workspace."""

    def __init__(self, name: str, task: Task, body: Callable[..., None]) -> None:
        self._task = task
        self._steps: list[_Step] = []
        self._temporaries = 0
        operands = [Tensor.without_data(spec) for spec in task.problem.operands]
        self._bases = {tensor.buffer: (index, -tensor.address) for index, tensor in enumerate(operands)}
        call_with("interceptor", self, body, *operands)
        plans = [step.plan for step in self._steps]
        self.name = f"{name}({', '.join(plan.name for plan in plans)})"
        self.workspace = self._temporaries + max(plan.workspace for plan in plans)
        self.deterministic = all(plan.deterministic for plan in plans)

    def run(self, pointers: Sequence[int], workspace: int, stream: Any) -> None:
        bases = (*pointers, workspace)
        for plan, places in self._steps:
            plan.run([bases[base] + offset for base, offset in places], workspace + self._temporaries, stream)

    # As an interceptor, while `body` runs.

    def apply(self, op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = [Tensor.without_data(spec) for spec in op.infer(*(tensor.spec for tensor in inputs))]
        for tensor in outputs:
            self._bases[tensor.buffer] = (-1, self._temporaries - tensor.address)
            self._temporaries += tensor.spec.nbytes + -tensor.spec.nbytes % ALIGNMENT
        self._add(op, inputs, outputs)
        return outputs

    def write(self, op: Op, inputs: Sequence[Tensor], out: Tensor) -> None:
        self._add(op, inputs, [out])

    def read(self, tensor: Tensor, how: str) -> None:
        pass  # Stand-ins raise by themselves.

    def _add(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        plan = self._task.plan_op(op, [t.spec for t in inputs], [t.spec for t in outputs])
        self._steps.append(_Step(plan, [self._place(t.buffer, t.address) for t in (*inputs, *outputs)]))

    def _place(self, buffer: Buffer, address: int) -> tuple[int, int]:
        base, offset = self._bases[buffer]
        return base, offset + address


def composite(name: str, task: Task, body: Callable[..., None]) -> Candidate:
    return Candidate(name, lambda: CompositePlan(name, task, body), composite=True)


def is_packed(tensor: Any, order: Sequence[int]) -> bool:
    """Whether a tensor or a spec is as the libraries like it best: dense in `order`, and aligned."""
    spec = getattr(tensor, "spec", tensor)
    return bool(spec.is_dense_in(order) and spec.align == MAX_ALIGN)


def packed(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor if is_packed(tensor, order) else convert(tensor, tensor.dtype, tuple(order))


def write_by_way_of(order: Sequence[int], op: Op, inputs: Sequence[Tensor], out: Tensor) -> None:
    """Run `op` into `out`. If that is not packed, the epilogue makes the copy from a temporary that is."""
    if is_packed(out, order):
        return dispatch.write(op, inputs, out)
    core, operands, _, extras = fused.split(op, inputs)
    finish(op, dispatch.apply(core, *operands), *extras, out)


def finish(op: Op, result: Tensor, *rest: Tensor) -> None:
    """Write `result` to the last of `rest`, through the epilogue of `op` if it has one."""
    if isinstance(op, fused.Fused):
        dispatch.write(Elementwise(op.epilogue), [result, *rest[:-1]], rest[-1])
    else:
        rest[-1].copy_(result)


def copy_each(results: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    for result, out in zip(results, outputs, strict=True):
        out.copy_(result)


def unfused(task: Task) -> Iterator[Candidate]:
    """The op, and then its epilogue as a kernel of its own."""

    def body(*tensors: Tensor) -> None:
        *inputs, out = tensors
        core, operands, _, extras = fused.split(task.problem.op, inputs)
        if out.dtype is operands[0].dtype:
            dispatch.write(core, operands, result := out)
        else:
            result = dispatch.apply(core, *operands)
        finish(task.problem.op, result, *extras, out)

    if isinstance(task.problem.op, fused.Fused):
        yield composite("unfused", task, body)
