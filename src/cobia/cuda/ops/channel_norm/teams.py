"""Both passes of a norm as one short kernel, where a team of threads can hold a group in registers."""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from cobia.core.backend import Problem
from cobia.core.plan import Plan
from cobia.cuda.ops.channel_norm.arrays import WARP, Arrays
from cobia.cuda.ops.channel_norm.reductions import with_parameter_sums
from cobia.cuda.plan.kernel import ceil_div, granularity, kernel_plan, power_of_two
from cobia.driver.context import Context

_FEW_STEPS, _MOST_STEPS = 8, 16
_MOST_REGISTERS = 32 << 10  # For a team's elements: half of an SM's.
_FEWEST_THREADS = 128


class Team(NamedTuple):
    arrays: Arrays
    size: int

    @property
    def name(self) -> str:
        return f"channel_teams of {self.size}"

    @property
    def vec(self) -> int:
        """Runs stay within a group."""
        arrays = self.arrays
        return gcd(arrays.vec, arrays.op.groups.width) if arrays.across else arrays.vec

    @property
    def runs(self) -> int:
        return self.arrays.op.groups.width * self.arrays.positions // self.vec

    @property
    def steps(self) -> int:
        steps = ceil_div(self.runs, self.size)
        return steps + -steps % granularity(steps)

    @property
    def groups(self) -> int:
        return self.arrays.samples * self.arrays.channels // self.arrays.op.groups.width

    @property
    def registers(self) -> int:
        """That a thread's runs take, with those of the parameters that vary within a group."""
        arrays = self.arrays
        images = sum(at < len(arrays.problem.inputs) for at in arrays.images)
        varying = (len(arrays.problem.inputs) - images) * (arrays.op.groups.width > 1)
        values = images * self.vec + varying * (self.vec if arrays.across else 1)
        return self.steps * values * arrays.x.dtype.accumulator.itemsize // 4


def teams(problem: Problem, context: Context) -> list[Team]:
    """The smallest that fills the GPU and has few steps, since each warp repeats the sums. Then the next."""
    arrays = Arrays(problem)
    width = arrays.op.groups.width
    if arrays.across if width == 1 else arrays.is_gradient:
        return []
    possible = [
        team
        for team in (Team(arrays, WARP << power) for power in range(6))
        if team.steps <= _MOST_STEPS
        and team.registers * max(team.size, 512) <= _MOST_REGISTERS
        and width <= team.size <= max(power_of_two(team.runs), WARP)
    ]
    filling = context.sm_count * 480
    good = [team for team in possible if team.steps <= _FEW_STEPS and team.size * team.groups >= filling]
    return good[:2] or possible[:-3:-1]


def team_plan(context: Context, team: Team) -> Plan:
    arrays, width = team.arrays, team.arrays.op.groups.width
    constants, a, p, code = arrays.bind_passes()
    threads = max(team.size, _FEWEST_THREADS)
    plan = kernel_plan(
        context,
        "channel_teams",
        constants={
            **constants,
            "VEC": team.vec,
            "TEAM": team.size,
            "STEPS": team.steps,
            "SINGLE": width == 1,
            "IS_IMAGE": [int(at in arrays.images) for at in arrays.places_in_passes],
            "ACCESS": [arrays.access(at, team.vec) for at in arrays.places_in_passes],
        },
        params={
            "a": a,
            "p": {
                **p,
                "groups": arrays.channels // width,
                "line": width // team.vec if arrays.across else arrays.runs,
                "teams": team.groups,
                "width": width,
                "runs": team.runs,
            },
        },
        grid=ceil_div(team.groups * team.size, threads),
        threads=threads,
        code=code,
        name=team.name,
    )
    return with_parameter_sums(context, arrays, plan)
