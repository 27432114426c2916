"""A race: every candidate is built, checked against the others, and timed."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cobia.core import dtypes, progress
from cobia.core.backend import Problem, Verdict
from cobia.core.errors import CudaError, OutOfMemoryError
from cobia.core.plan import Plan
from cobia.core.threads import in_background
from cobia.cuda.plan.commands import KernelError
from cobia.cuda.tuning.candidates import Candidate, Refused
from cobia.cuda.tuning.scratch import Scratch
from cobia.driver.context import Context

FAULTS = (Refused, CudaError, OutOfMemoryError)  # What rules out one candidate, and not the call.


@dataclass
class Entry:
    provider: int  # Its position among the problem's.
    candidate: Candidate
    plan: Plan | None = None
    seconds: float | None = None
    refused: str | None = None
    out_of_memory: bool = False

    @property
    def finished(self) -> bool:
        return self.seconds is not None and self.refused is None

    def attempt(self, step: Step) -> None:
        if self.refused is None:
            try:
                step(self)
            except FAULTS as error:
                self.refuse(error)

    def refuse(self, error: Exception) -> None:
        if isinstance(error, KernelError):
            raise error
        self.refused, self.seconds = str(error) or type(error).__name__, None
        self.out_of_memory = isinstance(error, OutOfMemoryError)

    def verdict(self, chosen: str) -> Verdict:
        plan, refused = self.plan, self.refused and textwrap.shorten(self.refused, 200)
        if plan is None:
            return Verdict(self.candidate.name, refused=refused)
        return Verdict(
            plan.name, self.seconds, plan.workspace, plan.deterministic, refused, plan.name == chosen
        )


Step = Callable[[Entry], object]


def is_open(entries: Sequence[Entry]) -> bool:
    """Whether there is anything to decide. A provider's only choice needs no check by its own last resort."""
    contenders = sum(not entry.candidate.last_resort for entry in entries)
    return contenders > 1 or len({entry.provider for entry in entries}) > 1


def run(entries: Sequence[Entry], problem: Problem, context: Context, build: Step, *, everyone: bool) -> None:
    """Give each entry a time or a refusal. Unless `everyone`, a last resort runs only if it is needed."""
    with progress.status("tuning", problem):
        _race(entries, problem, context, build, everyone)


def _race(entries: Sequence[Entry], problem: Problem, context: Context, build: Step, everyone: bool) -> None:
    racing = [entry for entry in entries if everyone or not entry.candidate.last_resort]
    _build_all(racing, context, build)
    general = entries[-1]  # Our own kernel, which is right on everything.
    if not any(entry is general for entry in racing) and sum(entry.refused is None for entry in racing) < 2:
        general.attempt(build)
        racing.append(general)
    scratch = Scratch(problem, context)
    if not _check(racing, scratch, _tolerance(problem)) and general.plan is None:
        for entry in racing:  # One of two is wrong, and it may be the one that served as the reference.
            entry.refused = None if entry.seconds else entry.refused
        general.attempt(build)
        _check([*racing, general], scratch, _tolerance(problem))
    _time([entry for entry in entries if entry.finished], scratch)


def _build_all(entries: Sequence[Entry], context: Context, build: Step) -> None:
    def attempt(entry: Entry) -> None:
        with context:
            entry.attempt(build)

    # Compilers release the GIL. Composites stay on this thread, since their parts race on its stream.
    jobs = [partial(attempt, entry) for entry in entries if not entry.candidate.composite]
    with in_background(jobs, min(os.cpu_count() or 1, 8)):
        for entry in entries:
            if entry.candidate.composite:
                entry.attempt(build)


def _check(entries: Sequence[Entry], scratch: Scratch, tolerance: float) -> bool:
    """Run them all, and refuse those that differ from the last that runs. Returns whether none did."""
    reference: list[str] = []

    def run_once(entry: Entry) -> None:
        assert entry.plan is not None
        entry.seconds = scratch.run(entry.plan)
        if not reference:
            scratch.keep_as_reference()
            reference.append(entry.plan.name)
        elif (distance := scratch.distance()) > tolerance:
            entry.refused = f"its result is {distance:.1e} away from that of {reference[0]}"

    for entry in reversed(entries):
        _attempt_on_device(entry, run_once, scratch)
    return not any(entry.seconds and entry.refused for entry in entries)


def _time(entries: Sequence[Entry], scratch: Scratch) -> None:
    """Replace the rough times of those that could be the fastest by exact ones."""
    best = min((entry.seconds or 0 for entry in entries), default=0)

    def time(entry: Entry) -> None:
        assert entry.plan is not None
        entry.seconds = scratch.time(entry.plan, best)

    for entry in entries:
        if (entry.seconds or 0) < 2 * best + 30e-6:  # A rough time may be mostly that of the launch.
            _attempt_on_device(entry, time, scratch)


def _attempt_on_device(entry: Entry, step: Step, scratch: Scratch) -> None:
    """A fault such as a wild address ruins the context. The race then ends, with no winner to store."""
    entry.attempt(step)
    try:
        scratch.wait()
    except CudaError as error:
        raise CudaError(f"the GPU failed while {entry.candidate.name} was being tried: {error}") from error


def _tolerance(problem: Problem) -> float:
    """The relative distance that the order of sums and of roundings can explain."""
    floating = [spec.dtype for spec in problem.operands if spec.dtype.is_floating_point]
    if any(dtype.is_low_precision for dtype in floating):
        return max(3e-2, *(2.0 ** (2 - dtype.digits) for dtype in floating))
    if dtypes.float32 in floating:
        return 5e-3 if problem.options.tf32 else 1e-4
    return 1e-10
