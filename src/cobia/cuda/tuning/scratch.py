"""Running plans on operands of their own: to see that they work, agree, and how long they take."""

from __future__ import annotations

import ctypes
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cobia.core import dtypes
from cobia.core.backend import Problem
from cobia.core.buffer import Buffer
from cobia.core.errors import OutOfMemoryError
from cobia.core.layout import MAX_ALIGN, Spec, dense
from cobia.core.plan import Executor, Plan
from cobia.cuda.plan.kernel import THREADS, ceil_div, kernel_plan
from cobia.cuda.plan.params import Params, views
from cobia.cuda.tuning import budget
from cobia.driver import graphs, memory
from cobia.driver.allocator import ALIGNMENT, allocator_for
from cobia.driver.context import Context
from cobia.driver.streams import Event, Stream, current_stream, drain

_LOOP_SECONDS = 300e-6  # Long enough for the events' own microseconds not to matter.
_LONG_SECONDS = 3e-3

_timing_lock = threading.Lock()  # Races run side by side, but only one may be timing.


class Run(NamedTuple):
    """A plan's run straight on the stream, in seconds. Other threads may have held up the host meanwhile."""

    seconds: float  # So it takes at most this long,
    on_device: float  # and the GPU at least this long.
    on_host: float  # The processor's time for the launches.
    is_host_bound: bool  # There are far more of them than the plan's commands suggest.

    @property
    def cost(self) -> float:
        """Without any waiting. It takes two runs to show that a plan is bound by the host."""
        return (self.on_device + self.on_host) * (1 + self.is_host_bound)


class _Allocation:
    """Memory for a spec. Its address is aligned as the spec promises and no better, so that faults show."""

    def __init__(self, spec: Spec, buffer: Buffer) -> None:
        self.buffer = buffer
        self.address = buffer.address + self._start(spec)
        self.flat = dense((buffer.nbytes // spec.dtype.itemsize,), spec.dtype, spec.device)

    @staticmethod
    def size(spec: Spec) -> int:
        return _Allocation._start(spec) + spec.extent[1]

    @staticmethod
    def _start(spec: Spec) -> int:
        return ceil_div(-spec.extent[0], ALIGNMENT) * ALIGNMENT + spec.align % MAX_ALIGN


def try_out(plan: Plan, problem: Problem, context: Context, *, run: bool) -> None:
    """See that the plan's workspace can be had and, with `run`, that a launch is accepted."""
    stream, allocate = current_stream(context), allocator_for(context).allocate
    workspace = allocate(plan.workspace, stream)
    if not run:
        return
    try:
        shared = allocate(max(map(_Allocation.size, problem.operands)), stream)  # The results do not matter.
    except OutOfMemoryError:
        return  # The call itself needs no such room, and should not lose its fast plan for want of it.
    addresses = [_Allocation(spec, shared).address for spec in problem.operands]
    Executor(plan, context.device).run(addresses, workspace.address, stream)


class Scratch:
    """Random inputs for a problem, and room for its outputs. The user's arrays are never touched."""

    def __init__(self, problem: Problem, context: Context) -> None:
        self._problem, self._context = problem, context
        self._stream = current_stream(context)
        self._inputs = self._allocate(problem.inputs)
        self._outputs = self._allocate(problem.outputs)
        self._reference: list[_Allocation] = []
        for seed, operand in enumerate(self._inputs):
            if operand.flat.dtype.is_floating_point and operand.flat.numel:
                params = {"count": operand.flat.numel, "seed": seed, "scale": problem.op.typical_scale(seed)}
                self._launch("noise", {"data": operand}, params, ceil_div(operand.flat.numel, THREADS))
            elif operand.flat.numel and (value := problem.op.typical_value(seed, problem.inputs)):
                values = np.full(operand.flat.numel, value).astype(operand.flat.dtype.numpy)
                memory.copy(context, operand.buffer.address, values.ctypes.data, values.nbytes, self._stream)
            else:
                self._fill(operand, 0)

    def run(self, plan: Plan, launches: int = 0) -> Run:
        """Compute the outputs. `launches` are those to be expected beyond one a command."""
        work = self._work(plan, 1)
        allowed = budget.HOST_SECONDS + budget.HOST_SECONDS_A_LAUNCH * (len(plan.commands) + launches)
        start, end = Event(self._context, timing=True), Event(self._context, timing=True)
        for _ in range(2):  # The first run may be slow only because a library loads its code.
            for operand in self._outputs:
                self._fill(operand, 0xFF)  # NaN, wherever the plan fails to write.
            with _timing_lock:
                wall, processor = time.perf_counter(), time.thread_time()
                start.record(self._stream)
                work(self._stream)
                end.record(self._stream)
                wall, processor = time.perf_counter() - wall, time.thread_time() - processor
                self.wait()
            if (on_host := min(wall, processor)) <= allowed:  # Some systems count the latter in 10 ms.
                break
        seconds = end.seconds_since(start)
        return Run(seconds, max(seconds - wall, 0), on_host, on_host > allowed)

    def wait(self) -> None:
        drain(self._stream)

    def keep_as_reference(self) -> None:
        spare = self._reference or self._allocate(self._problem.outputs)
        self._reference, self._outputs = self._outputs, spare

    def distance(self) -> float:
        """The largest relative distance between an output and the reference's."""
        worst = 0.0
        for ours, theirs in zip(self._outputs, self._reference, strict=True):
            (sums,) = self._allocate([dense((2,), dtypes.float64, self._context.device)])
            self._fill(sums, 0)
            blocks = min(ceil_div(ours.flat.numel + 1, THREADS), self._context.sm_count * 8)
            self._launch(
                "distance", {"a": ours, "b": theirs, "sums": sums}, {"count": ours.flat.numel}, blocks
            )
            found = (ctypes.c_double * 2)()
            memory.copy(self._context, ctypes.addressof(found), sums.address, 16, self._stream)
            apart, size = found
            worst = max(worst, math.sqrt(apart / size) if size else math.inf if apart else 0.0)
        return worst

    def time(self, plan: Plan, expected: float = math.inf) -> float:
        """The seconds a run takes in a graph: back to back, if it is expected to be short."""
        repeats = max(min(int(_LOOP_SECONDS / max(expected, 1e-6)), 20), 1)
        return self._seconds(self._work(plan, repeats), 4 if expected < _LONG_SECONDS else 2) / repeats

    def _work(self, plan: Plan, repeats: int) -> Callable[[Stream], None]:
        executor = Executor(plan, self._context.device)
        pointers = [operand.address for operand in (*self._inputs, *self._outputs)]
        workspace = allocator_for(self._context).allocate(plan.workspace, self._stream)
        # A plan that counts on zeros there must not win by luck.
        memory.fill(self._context, workspace.address, 0xFF, plan.workspace, self._stream)

        def work(stream: Stream) -> None:
            for _ in range(repeats):
                executor.run(pointers, workspace.address, stream)

        return work

    def _seconds(self, work: Callable[[Stream], None], tries: int) -> float:
        """The least of so many. Its events are in a graph, since other threads may hold up the host."""
        start, end = Event(self._context, timing=True), Event(self._context, timing=True)

        def timed(stream: Stream) -> None:
            start.record_at_replay(stream)
            work(stream)
            end.record_at_replay(stream)

        graph, best = graphs.capture(self._context, timed), math.inf
        for _ in range(tries):
            with _timing_lock:
                graph.launch(self._stream)
                self.wait()
            best = min(best, end.seconds_since(start))
            if best > _LONG_SECONDS * 4:  # A shorter one may have waited for another process's time slice.
                break
        return best

    def _allocate(self, specs: Sequence[Spec]) -> list[_Allocation]:
        allocate = allocator_for(self._context).allocate
        return [_Allocation(spec, allocate(_Allocation.size(spec), self._stream)) for spec in specs]

    def _fill(self, operand: _Allocation, byte: int) -> None:
        memory.fill(self._context, operand.buffer.address, byte, operand.buffer.nbytes, self._stream)

    def _launch(self, file: str, arrays: Mapping[str, _Allocation], scalars: Params, grid: int) -> None:
        pointers = dict(zip(arrays, views(each.flat for each in arrays.values()), strict=True))
        constants = {"T": next(iter(arrays.values())).flat.dtype}
        plan = kernel_plan(
            self._context, file, constants=constants, params={**pointers, **scalars}, grid=grid
        )
        addresses = [each.buffer.address for each in arrays.values()]
        Executor(plan, self._context.device).run(addresses, 0, self._stream)
