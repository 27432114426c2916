"""A GPU as a backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from cobia.core import dispatch, threads
from cobia.core.adapter import external_allocator
from cobia.core.backend import Backend, Problem, Verdict
from cobia.core.device import Device
from cobia.core.options import Sizes
from cobia.core.plan import Call, Plan
from cobia.core.thread_local import ThreadLocal
from cobia.cuda.plan.commands import Memcpy
from cobia.cuda.tuning.scratch import Scratch
from cobia.cuda.tuning.tuner import Tuner
from cobia.driver import api, graphs, memory
from cobia.driver.allocator import allocator_for, follow
from cobia.driver.context import get_context
from cobia.driver.streams import Event, Stream, current_stream, fork, outside_capture

_MOST_PLANNERS = 8
_MOST_CACHED = 32 << 20  # Bytes that may lie in our cache with no use in sight.
_PATIENCE = 0.02  # Seconds. A plan that takes longer is being compiled or raced.


class CudaBackend:
    fork, follow = staticmethod(fork), staticmethod(follow)

    def __init__(self, device: Device) -> None:
        self.device = device
        self.context = get_context(device.ordinal)
        self._tuner = Tuner(self.context)
        self._unwanted_bytes = 0
        self._may_trim, self._is_apart = ThreadLocal(True), ThreadLocal(False)
        # These are on the path of every call, so they are bound here and not wrapped in methods.
        self.allocate = allocator_for(self.context).allocate
        self.order = allocator_for(self.context).order

    def current_stream(self) -> Stream:
        stream = current_stream(self.context)
        if self.context.bad_index.size:  # Every call starts here, before it has changed anything.
            self.context.bad_index.raise_if_set()
        return stream

    def copy(self, destination: int, source: int, nbytes: int, stream: Stream) -> None:
        memory.copy(self.context, destination, source, nbytes, stream)
        self.context.bad_index.raise_if_set()

    def memcpy(self, nbytes: int) -> Call[Stream]:
        return Memcpy(nbytes)

    def outside_capture(self) -> AbstractContextManager[None]:
        return outside_capture(self.context)

    def plan(self, problem: Problem) -> Plan:
        # A race's threads would ruin a capture, and a user's wait for the device would ruin the race's own.
        if dispatch.is_in_foreign_capture() or self._is_apart.value:
            problem = problem._replace(options=problem.options._replace(tune=False))
        with self._trimming_cache(problem), self.context, self.outside_capture():
            return self._tuner.plan(problem)

    def plan_each(self, plan: Callable[[Problem], Plan], problems: Sequence[Problem]) -> list[Plan]:
        """Compiling takes most of the time, and releases the GIL."""
        stream = current_stream(self.context)
        if len(problems) < 2 or stream.is_capturing():  # Other threads' calls could ruin the capture.
            return [plan(problem) for problem in problems]
        # A race holds the inputs, the outputs twice, and a workspace: see `workspace_limit`.
        need = (1 << 30) + 5 * max(problem.nbytes for problem in problems)
        planners = min(memory.memory_info(self.context)[0] // need, threads.CORES, _MOST_PLANNERS)

        def on_stream(problem: Problem) -> Plan:
            with stream:
                return self._may_trim.call_with(False, plan, problem)

        jobs = [partial(on_stream, problem) for problem in problems]
        # At a new size most plans are carried over. That is all Python, and threads would only contend.
        patience = _PATIENCE if problems[0].options.sizes is Sizes.URGENT else 0
        planning = threads.in_background(jobs, max(planners, 1), patience)
        with self._trimming_cache(problems[0]), planning as plans:
            pass
        return plans

    @contextmanager
    def apart(self) -> Iterator[None]:
        with (
            self.context,
            api.relaxed_capture_mode(),
            self._is_apart.override(True),
            Stream(device=self.context.ordinal),
        ):
            yield

    def trim_cache(self, nbytes: int) -> None:
        self._unwanted_bytes += nbytes
        if self._unwanted_bytes > _MOST_CACHED and not current_stream(self.context).is_capturing():
            self._unwanted_bytes = 0
            allocator_for(self.context).empty_cache()

    @contextmanager
    def _trimming_cache(self, problem: Problem) -> Iterator[None]:
        """Trials leave their scratch behind. It is of no use if the work is in another library's memory, or
        if the sizes keep changing."""
        allocator = allocator_for(self.context)
        reserved = allocator.reserved
        yield
        grown = max(allocator.reserved - reserved, 0)
        if self._is_apart.value:
            self._unwanted_bytes += grown
        elif self._may_trim.value and (external_allocator.value or problem.options.varies):
            self.trim_cache(grown)

    def plans(self, problem: Problem) -> Iterator[Plan]:
        """Every candidate that takes the problem, for tests to try in turn."""
        with self.context:
            return iter(list(self._tuner.plans(problem)))

    def explain(self, problem: Problem) -> list[Verdict]:
        with self.context:
            return self._tuner.explain(problem)

    def time(self, plan: Plan, problem: Problem) -> float:
        with self.context:
            scratch = Scratch(problem, self.context)
            scratch.run(plan)  # Loads its code.
            return scratch.time(plan, scratch.time(plan))

    def capture(self, work: Callable[[Stream], None]) -> Callable[[Stream], None]:
        return graphs.capture(self.context, work).launch

    def timed(self, work: Callable[[Stream], None], stream: Stream) -> Callable[[], float | None]:
        start, end = Event(self.context, timing=True), Event(self.context, timing=True)
        start.record(stream)
        work(stream)
        end.record(stream)

        def seconds() -> float | None:
            with api.relaxed_capture_mode():  # Or the question would ruin another thread's capture.
                return end.seconds_since(start) if end.is_done() else None

        return seconds

    def is_capturing(self, stream: Stream) -> bool:
        return stream.is_capturing()


def create(device: Device) -> Backend[Stream]:
    return CudaBackend(device)
