"""Batch, group and instance norm: in one kernel where groups fit on the chip, else a reduction and a program."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from cobia.core.backend import Problem
from cobia.core.tensor import Tensor
from cobia.cuda.ops.channel_norm.reductions import channel_norm
from cobia.cuda.ops.channel_norm.slabs import slab_plan
from cobia.cuda.ops.channel_norm.selection import shortlist
from cobia.cuda.plan.composite import composite, write_all
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.ops.channel_norm import ChannelGradients, ChannelPasses, ChannelStatistics


@providers.register
def _(op: ChannelStatistics | ChannelGradients, problem: Problem) -> Sequence[Provider]:
    return [channel_norm]


@providers.register
def _(op: ChannelPasses, problem: Problem) -> Sequence[Provider]:
    return [channel_passes]


def channel_passes(task: Task) -> Iterator[Candidate]:
    problem, op = task.problem, task.problem.op
    assert isinstance(op, ChannelPasses)

    def in_turn(*operands: Tensor) -> None:
        for each, inputs, outputs in op.apart(operands)[: 2 if operands[0].numel() else 1]:
            write_all(each, inputs, outputs)

    if problem.inputs[0].numel:
        for tiling in shortlist(problem, task.context):
            yield Candidate(tiling.name, partial(slab_plan, task.context, problem, tiling))
    yield composite("two passes", task, in_turn)
