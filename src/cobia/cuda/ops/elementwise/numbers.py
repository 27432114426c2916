"""Elementwise plans whose numbers are operands. Their kernels are those of any other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cobia.core.backend import Problem
from cobia.core.plan import Command, Plan, Pointer
from cobia.cuda.plan.commands import KernelLaunch
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.ops.numbers import WithNumbers


@providers.register
def _(op: WithNumbers, problem: Problem) -> Sequence[Provider]:
    return [elementwise]


def elementwise(task: Task) -> Iterator[Candidate]:
    yield Candidate("elementwise", lambda: _plan(task))


def _plan(task: Task) -> Plan:
    op, inputs, outputs, _ = task.problem
    assert isinstance(op, WithNumbers)
    bases = [*map(Pointer, range(len(inputs) + len(outputs)))]
    arrays = len(inputs) - op.count
    plan = task.plan_op(op.op, inputs[:arrays], outputs).rebased([*bases[:arrays], *bases[len(inputs) :]])
    commands = []
    for call, pointers in plan.commands:
        assert isinstance(call, KernelLaunch)
        # In `Operands` the numbers come straight after the addresses, and are as wide.
        opened = replace(call, operands=call.operands + op.count, scalars=call.scalars[8 * op.count :])
        commands.append(Command(opened, (*pointers, *bases[arrays : len(inputs)])))
    return replace(plan, commands=tuple(commands))
