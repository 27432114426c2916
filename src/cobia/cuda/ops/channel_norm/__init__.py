"""Batch, group and instance norm: one kernel where groups fit on the chip, else a reduction and a program."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter

from cobia.core.backend import Problem
from cobia.core.tensor import Tensor
from cobia.cuda.ops.channel_norm import costs
from cobia.cuda.ops.channel_norm.arrays import Arrays
from cobia.cuda.ops.channel_norm.reductions import channel_norm
from cobia.cuda.ops.channel_norm.slabs import slab_plan
from cobia.cuda.ops.channel_norm.teams import team_plan, teams
from cobia.cuda.ops.channel_norm.tilings import Tiling, tilings
from cobia.cuda.plan.composite import composite, write_all
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.driver.context import Context
from cobia.ops.channel_norm import ChannelGradients, ChannelPasses, ChannelStatistics

_MOST_TILINGS = 3
_CLOSE = 1.4  # A candidate whose estimate is beyond so many times the best is not worth a race.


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

    two = composite("two passes", task, in_turn)
    if not problem.inputs[0].numel:
        yield two
        return
    offers = [(costs.of_two_passes(Arrays(problem)), two)] + [
        (cost, Candidate(tiling.name, partial(slab_plan, task.context, tiling)))
        for cost, tiling in shortlist(problem, task.context)
    ]
    offers += [
        (costs.of_teams(team), Candidate(team.name, partial(team_plan, task.context, team)))
        for team in teams(problem, task.context)
    ]
    offers.sort(key=itemgetter(0))
    for cost, candidate in offers:
        if cost <= _CLOSE * offers[0][0]:
            yield candidate
        elif candidate is two:
            yield two._replace(last_resort=True)


def shortlist(problem: Problem, context: Context) -> list[tuple[float, Tiling]]:
    """The tilings that should be fastest, after their estimates."""
    estimates = [(costs.of_slabs(tiling, context), tiling) for tiling in tilings(problem, context)]
    return sorted(estimates, key=itemgetter(0))[:_MOST_TILINGS]
