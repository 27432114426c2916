"""Choosing a plan: the stored winner if there is one, else a race if asked for, else the first that works."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from cobia.core.backend import Problem, Verdict
from cobia.core.errors import CudaError, Error, OutOfMemoryError
from cobia.core.plan import Executor, Plan
from cobia.cuda import libraries
from cobia.cuda.ops import families
from cobia.cuda.plan.commands import KernelError
from cobia.cuda.tuning import budget, race, winners
from cobia.cuda.tuning.budget import Clock
from cobia.cuda.tuning.candidates import Candidate, Refused, Task, providers, refuse_if_excluded
from cobia.cuda.tuning.entry import FAULTS, Entry
from cobia.cuda.tuning.scratch import try_out
from cobia.cuda.tuning.winners import Winner
from cobia.driver.context import Context
from cobia.ops import fused


class Tuner:
    def __init__(self, context: Context) -> None:
        self.context = context

    def plan(self, problem: Problem) -> Plan:
        return _Search(problem, self.context).plan()

    def plans(self, problem: Problem) -> Iterator[Plan]:
        """Every candidate that takes the problem, and would not take long."""
        return _Search(problem, self.context).plans()

    def explain(self, problem: Problem) -> list[Verdict]:
        return _Search(problem, self.context).explain()


class _Search:
    """The search for one problem's plan. `parent` is the search whose composite waits for it."""

    def __init__(self, problem: Problem, context: Context, parent: _Search | None = None) -> None:
        if (nbytes := sum(spec.nbytes for spec in problem.outputs)) > context.total_memory:
            raise OutOfMemoryError(
                f"the result needs {nbytes:,} bytes, but {context.device} has {context.total_memory:,} in all"
            )
        waiting = parent._chain if parent else ()
        if problem in waiting:
            raise Refused("it leads back to the problem that it was to solve")
        self._problem, self._context = problem, context
        self._chain: tuple[Problem, ...] = (*waiting, problem)
        self._clock: Clock = parent._clock if parent else Clock()
        self._providers = providers(fused.split(problem.op, problem.inputs).op, problem)

    def plan(self) -> Plan:
        plan = self._recall()
        if plan is None and self._problem.options.tune:
            entries = list(self._entries(thorough=True))
            if race.is_open(entries) and not self._clock.cuts_short(budget.BUILD_SECONDS):
                with suppress(OutOfMemoryError):  # With no room for scratch operands, go without a race.
                    race.run(entries, self._problem, self._context, self._build, self._clock, everyone=False)
                    plan = self._store_winner(entries)
        return plan or self._first_that_works()

    def plans(self) -> Iterator[Plan]:
        for entry in filter(race.is_affordable, self._entries(thorough=True)):
            entry.attempt(self._build_and_try)
            if entry.plan and not entry.refused:
                yield entry.plan

    def explain(self) -> list[Verdict]:
        entries = list(self._entries(thorough=True))
        race.run(entries, self._problem, self._context, self._build, self._clock, everyone=True)
        plan = self._recall()
        if plan is None and self._problem.options.tune and race.is_open(entries):
            plan = self._store_winner(entries)
        chosen = (plan or self._first_that_works()).name
        return [entry.verdict(chosen) for entry in entries]

    def _task(self, thorough: bool, winner: Winner | None = None) -> Task:
        def plan_part(part: Problem) -> Plan:
            return _Search(part, self._context, self).plan()

        return Task(self._problem, self._context, plan_part, thorough, winner, is_part=len(self._chain) > 1)

    def _entries(self, *, thorough: bool) -> Iterator[Entry]:
        task = self._task(thorough)
        for position, provider in enumerate(self._providers):
            try:
                for candidate in provider(task):
                    yield Entry(position, candidate, refused=candidate.refused)
            except FAULTS as error:
                name = families.LIBRARY_OF.get(provider, provider.__name__.replace("_", " "))
                entry = Entry(position, Candidate(name, Plan))
                entry.refuse(error)
                yield entry

    def _build(self, entry: Entry) -> Plan:
        options = self._problem.options
        refuse_if_excluded(entry.candidate.name, options)
        entry.plan = plan = entry.candidate.build()
        refuse_if_excluded(plan.name, options)  # The name that `explain` shows, which may say more.
        limit = options.workspace_limit
        if limit is None:  # Some engines ask for tens of gigabytes, to save nothing.
            limit = max(1 << 30, 3 * self._problem.nbytes)
        if plan.workspace > limit:
            raise Refused(f"its workspace is over the limit of {limit:,} bytes")
        if options.deterministic and not plan.deterministic:
            raise Refused("it is not deterministic")
        Executor(plan, self._context.device)  # Compiles it now, on this thread, and as this candidate.
        return plan

    def _build_and_try(self, entry: Entry) -> Plan:
        plan = self._build(entry)
        is_library = entry.candidate.save_engine is not None
        if plan.workspace or is_library:
            try_out(plan, self._problem, self._context, run=is_library)
        return plan

    def _first_that_works(self) -> Plan:
        reasons, out_of_memory = [], False
        for entry in self._entries(thorough=False):
            entry.attempt(self._build_and_try)
            if entry.plan and not entry.refused:
                return entry.plan
            reasons.append(f"{entry.candidate.name}: {entry.refused}")
            out_of_memory |= entry.out_of_memory
        kind = OutOfMemoryError if out_of_memory else CudaError
        raise kind("\n".join([f"no candidate can run {self._problem}", *reasons]))

    def _store_winner(self, entries: Sequence[Entry]) -> Plan | None:
        finishers = [entry for entry in entries if entry.finished]
        if not finishers:
            return None
        fastest = min(finishers, key=lambda entry: entry.seconds or 0)
        plan, save_engine = fastest.plan, fastest.candidate.save_engine
        assert plan is not None
        engine = save_engine() if save_engine else ""
        winner = Winner(fastest.provider, fastest.candidate.name, engine, plan.deterministic)
        # A process with more memory free, or more time, should give the others their turn.
        is_whole = not self._clock.has_cut_short and not any(entry.out_of_memory for entry in entries)
        winners.remember(self._key, winner, lasting=is_whole)
        return plan

    def _recall(self) -> Plan | None:
        winner = None if self._problem.op.pointwise else winners.recall(self._key)
        if winner is None or winner.provider not in range(len(self._providers)):
            return None
        try:
            for candidate in self._providers[winner.provider](self._task(True, winner)):
                if candidate.name == winner.name and not candidate.refused:
                    return self._build_and_try(Entry(winner.provider, candidate))
        except KernelError:
            raise
        except (Refused, Error):
            pass  # A winner that no longer loads or fits is as good as none.
        return None

    @cached_property
    def _key(self) -> str:
        context = self._context
        used = filter(None, map(families.LIBRARY_OF.get, self._providers))
        versions = [libraries.status(library, context).version for library in used]
        return winners.key_for(self._problem, f"{context.name} {context.sm_count} {versions}")
