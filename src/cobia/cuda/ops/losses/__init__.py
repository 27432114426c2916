"""Connectionist temporal classification."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

from cobia.core.backend import Plan, Problem
from cobia.cuda.plan.kernel import THREADS, Constant, Divisor, KernelPlan, ceil_div, run_length
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.ops.ctc import Ctc, CtcBackward

_STRIP = 256  # Labels that a block walks at once. The warps that a shorter target leaves idle end early.


@providers.register
def _(op: Ctc | CtcBackward, problem: Problem) -> Sequence[Provider]:
    return [ctc]


def ctc(task: Task) -> Iterator[Candidate]:
    op = task.problem.op
    if isinstance(op, Ctc):
        yield Candidate("ctc", lambda: _forward(task, op))
    else:
        assert isinstance(op, CtcBackward)
        yield Candidate("ctc_backward", lambda: _backward(task, op))


def _forward(task: Task, op: Ctc) -> Plan:
    x, targets, frames, lengths, _, _, alpha, *_ = task.problem.operands
    steps, batch, classes = x.shape
    types: dict[str, Constant] = {"Label": targets.dtype, "Frames": frames.dtype, "Length": lengths.dtype}
    report = struct.pack("Q", task.context.bad_index.address())
    sizes = [steps, classes, targets.shape[-1], alpha.shape[2]]
    strides = [x.strides, (0, *targets.strides)[-2:], frames.strides, lengths.strides]
    return KernelPlan(
        task.context,
        "ctc",
        task.problem.operands,
        constants={"T": x.dtype, **types, "PADDED": targets.ndim == 2, "BOTH_WAYS": op.both_ways},
        params=[[report, sizes, op.blank, op.zero_infinity, op.per_label, strides]],
        grid=(batch, 3 if op.both_ways else 1),
        threads=_STRIP,
    )


def _backward(task: Task, op: CtcBackward) -> Plan:
    x, cotangent, _, alpha, _, _, out = task.problem.operands
    steps, batch, classes = x.shape
    sizes = [steps * batch, steps, classes, alpha.shape[2]]
    strides = [x.strides, out.strides, cotangent.strides]
    return KernelPlan(
        task.context,
        "ctc_backward",
        task.problem.operands,
        constants={"T": x.dtype, "VEC": min(run_length(spec, spec.shape, spec.strides) for spec in (x, out))},
        params=[[sizes, op.blank, op.zero_infinity, op.per_label, Divisor(batch), strides]],
        grid=ceil_div(steps * batch, THREADS // 32),
    )
