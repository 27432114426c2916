"""A race: candidates are built, checked against each other and timed, within a budget."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from cobia.core import dtypes, progress, threads
from cobia.core.backend import Problem
from cobia.core.errors import CudaError
from cobia.cuda.tuning import budget
from cobia.cuda.tuning.budget import Clock
from cobia.cuda.tuning.entry import Entry, Step
from cobia.cuda.tuning.scratch import Scratch
from cobia.driver.context import Context

_OUT_OF_TIME = "the race had used up its time"
_INTERFERENCE = 5e-3  # Seconds that other threads' kernels may add to a run that is not captured.
_LONG_RUN = 3e-3  # Beside so many seconds, a launch does not matter.

_log = logging.getLogger("cobia.tuning")


def is_open(entries: Sequence[Entry]) -> bool:
    """Whether there is anything to decide. A provider's only choice needs no check by its own last resort."""
    contenders = sum(not entry.candidate.last_resort for entry in entries)
    return contenders > 1 or len({entry.provider for entry in entries}) > 1


def run(
    entries: Sequence[Entry],
    problem: Problem,
    context: Context,
    build: Step,
    clock: Clock,
    *,
    everyone: bool,
) -> None:
    """Give each entry a time or a refusal. Unless `everyone`, a last resort runs only if it is needed."""
    start = time.monotonic()
    with progress.status("tuning", problem) as show:
        _Race(entries, problem, context, build, clock, show).run(everyone)
    _log.info("%.2f s for the race of %s", time.monotonic() - start, problem)


@dataclass
class _Race:
    entries: Sequence[Entry]
    problem: Problem
    context: Context
    build: Step
    clock: Clock
    show: Callable[[str], None]

    @cached_property
    def _scratch(self) -> Scratch:
        return Scratch(self.problem, self.context)

    @cached_property
    def _general(self) -> list[Entry]:
        """Our own kernels that are right on everything, the likely fastest first."""
        *others, last = self.entries
        return [*(e for e in others if e.provider == last.provider and e.candidate.last_resort), last]

    def run(self, everyone: bool) -> None:
        field = [e for e in self.entries if not e.candidate.last_resort or (everyone and is_affordable(e))]
        self._build_all(field)
        if sum(entry.is_built for entry in field) < 2:
            field += self._one_general(filter(is_affordable, self._general))
        is_settled = self._check(field) and any(e.finished and not e.is_host_bound for e in field)
        if not is_settled and (arbiter := self._one_general(self._general)):
            for entry in field:
                if entry.seconds:  # If it differed from the reference, that may have been the wrong one.
                    entry.refused = None
            self._check(field + arbiter)
        self._time([entry for entry in self.entries if entry.finished])

        for entry in self.entries:
            if not (entry.plan or entry.refused or is_affordable(entry)):
                entry.refused = f"it would take about {entry.candidate.seconds:.0f} s"

    def _one_general(self, choices: Iterable[Entry]) -> list[Entry]:
        """The first of them that builds, unless a general kernel is in the race already."""
        if not any(entry.is_built for entry in self._general):
            for entry in choices:
                entry.attempt(self.build)
                if entry.is_built:
                    return [entry]
        return []

    def _build_all(self, field: Sequence[Entry]) -> None:
        def attempt(entry: Entry) -> None:
            # However late, a race keeps its reference, and a second choice in case the first is wrong.
            others = sum(other.is_built for other in field if other not in self._general)
            is_optional = others >= 2 and entry not in self._general and entry.refused is None
            if self.clock.cuts_short(budget.BUILD_SECONDS if is_optional else math.inf):
                entry.refused = _OUT_OF_TIME
            with self.context:
                entry.attempt(self.build)
            self.show(f"built {sum(bool(other.plan or other.refused) for other in field)} of {len(field)}")

        # Compilers release the GIL. Composites stay on this thread, since their parts race on its stream.
        ordered = sorted(field, key=lambda entry: entry not in self._general)  # No clock cuts those short.
        jobs = [partial(attempt, entry) for entry in ordered if not entry.candidate.composite]
        with threads.in_background(jobs, min(threads.CORES, 8)):
            for entry in field:
                if entry.candidate.composite:
                    attempt(entry)

    def _check(self, field: Sequence[Entry]) -> bool:
        """Run each, and refuse those that differ from the last that runs. Returns whether none did."""
        scratch, tolerance = self._scratch, _tolerance(self.problem)
        waiting, done = [entry for entry in field if entry.is_built], list[Entry]()

        def run_once(entry: Entry) -> None:
            assert entry.plan is not None
            entry.run = scratch.run(entry.plan, entry.candidate.launches)
            entry.seconds = entry.run.seconds
            if not done:
                scratch.keep_as_reference()
            elif (distance := scratch.distance()) > tolerance:
                entry.refused = f"its result is {distance:.1e} away from that of {done[0].candidate.name}"
            done.append(entry)

        total = len(waiting)
        while waiting:
            entry = waiting.pop(0 if done else -1)  # After the reference, the likely fastest go first.
            if reason := self._reason_to_skip(entry, done):
                entry.refused, entry.seconds = reason, None
            else:
                self.show(f"running {total - len(waiting)} of {total}")
                self._attempt_on_device(entry, run_once)
        return not any(entry.refused for entry in done)

    def _reason_to_skip(self, entry: Entry, done: Sequence[Entry]) -> str | None:
        family = entry.candidate.family
        if family and any(other.candidate.family == family and other.is_host_bound for other in done):
            return "with other settings, it launched too many kernels"
        if not any(other.finished for other in done[1:]):  # The reference alone is no fit winner.
            return None
        spent = sum(other.run.cost for other in done[1:] if other.run)
        return (
            _OUT_OF_TIME if spent > budget.RUN_SECONDS or self.clock.cuts_short(budget.RACE_SECONDS) else None
        )

    def _time(self, finishers: Sequence[Entry]) -> None:
        """Time those that could be the fastest in a graph: once, and then the closest back to back."""

        def fastest() -> float:
            return min((entry.seconds or 0 for entry in finishers if entry.finished), default=0)

        def time_in_graph(expected: float, entry: Entry) -> None:
            assert entry.plan is not None
            if is_cheap or not self.clock.cuts_short(budget.RACE_SECONDS):
                entry.seconds = self._scratch.time(entry.plan, expected)

        self.show("timing")
        limit = 2 * fastest() + _INTERFERENCE
        close = [e for e in finishers if e.run and e.run.on_device < limit and not e.is_host_bound]
        # First runs include loading their code. However late, they must not decide between short kernels.
        is_cheap = all(entry.run and entry.run.on_device < _LONG_RUN for entry in close)
        for entry in close:
            self._attempt_on_device(entry, partial(time_in_graph, math.inf))
        best = fastest()
        for entry in close:
            if best < _LONG_RUN and (entry.seconds or 0) < 2 * best + 30e-6:  # That much may be the launch.
                self._attempt_on_device(entry, partial(time_in_graph, best))

    def _attempt_on_device(self, entry: Entry, step: Step) -> None:
        """A fault such as a wild address ruins the context. The race then ends, with no winner to store."""
        entry.attempt(step)
        try:
            self._scratch.wait()
        except CudaError as error:
            name = entry.candidate.name
            raise CudaError(f"the GPU failed while {name} was being tried: {error}") from error


def is_affordable(entry: Entry) -> bool:
    return entry.candidate.seconds < budget.RUN_SECONDS


def _tolerance(problem: Problem) -> float:
    """The relative distance that the order of sums and of roundings can explain."""
    floating = [spec.dtype for spec in problem.operands if spec.dtype.is_floating_point]
    if any(dtype.is_low_precision for dtype in floating):
        return max(3e-2, *(2.0 ** (2 - dtype.digits) for dtype in floating))
    if dtypes.float32 in floating:
        return 5e-3 if problem.options.tf32 else 1e-4
    return 1e-10
