"""The steps of a compiled call, for people to read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cobia.compiler.schedule import Schedule
from cobia.core.backend import Backend, Stream


class TimedStep(NamedTuple):
    op: str  # With its operands.
    kernel: str
    seconds: float


@dataclass
class Steps:
    """Print it. Each step is timed alone, on scratch memory."""

    steps: list[TimedStep]
    arena_bytes: int

    def __str__(self) -> str:
        lines = [
            f"{at:>4} {seconds * 1e6:>9.1f} us  {op}\n{'':19}{kernel}"
            for at, (op, kernel, seconds) in enumerate(self.steps, 1)
        ]
        total = sum(step.seconds for step in self.steps)
        return "\n".join(
            [*lines, f"{'':4} {total * 1e6:>9.1f} us  in all, with an arena of {self.arena_bytes:,} B"]
        )

    __repr__ = __str__


def time_steps(schedule: Schedule, backend: Backend[Stream]) -> Steps:
    plans = {step.problem: step.plan for step in schedule.steps}
    seconds = {problem: backend.time(plan, problem) for problem, plan in plans.items()}
    steps = [TimedStep(str(step.problem), step.plan.name, seconds[step.problem]) for step in schedule.steps]
    return Steps(steps, schedule.plan.workspace)
