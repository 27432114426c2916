"""The CPU as a backend. It has one way to run each op, and no streams."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from cobia.core import host
from cobia.core.backend import Backend, Plan, Problem, Verdict
from cobia.core.buffer import Buffer
from cobia.core.device import Device
from cobia.core.errors import OutOfMemoryError
from cobia.cpu.registry import Call, bind


class NumPyPlan(Plan):
    name = "NumPy"

    def __init__(self, problem: Problem) -> None:
        self._op = problem.op
        self._operands = problem.operands
        self._bind = bind.dispatch(type(problem.op))

    def run(self, pointers: Sequence[int], workspace: int, stream: Any) -> None:
        call = self._bind(self._op, *map(host.array_at, pointers, self._operands))
        if stream is None:
            _make([call])
        else:  # The list of a capture.
            stream.append(call)


def _make(calls: Sequence[Call]) -> None:
    with np.errstate(all="ignore"):  # Infinities and NaN are results like any other.
        for call in calls:
            call()


class CpuBackend:
    def __init__(self, device: Device) -> None:
        self.device = device

    def current_stream(self) -> None:
        return None

    def allocate(self, nbytes: int, stream: Any) -> Buffer:
        try:
            return host.allocate(nbytes)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes of host memory") from None

    def order(self, buffer: Buffer, stream: Any, write: bool) -> None:
        pass

    def copy(self, destination: int, source: int, nbytes: int, stream: Any) -> None:
        ctypes.memmove(destination, source, nbytes)

    copy_within = copy

    def follow(self, stream: Any, other: Any) -> None:
        pass

    def outside_capture(self) -> AbstractContextManager[None]:
        return nullcontext()

    def beside(self, stream: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def plan(self, problem: Problem) -> Plan:
        from cobia.cpu import families  # noqa: F401  Not sooner: a copy to the GPU needs none of them.

        return NumPyPlan(problem)

    def plan_each(self, plan: Callable[[Problem], Plan], problems: Sequence[Problem]) -> list[Plan]:
        return [plan(problem) for problem in problems]

    def explain(self, problem: Problem) -> list[Verdict]:
        plan = self.plan(problem)
        return [Verdict(plan.name, self.time(plan, problem), plan.workspace, plan.deterministic, chosen=True)]

    def time(self, plan: Plan, problem: Problem) -> float:
        extents = [spec.extent for spec in problem.operands]
        buffers = [self.allocate(high - low, None) for low, high in extents]
        pointers = [buffer.address - low for buffer, (low, _) in zip(buffers, extents, strict=True)]
        for pointer, spec in zip(pointers, problem.operands, strict=True):
            host.array_at(pointer, spec)[...] = spec.dtype.is_floating_point  # Zero is a valid index.
        start = time.perf_counter()
        plan.run(pointers, 0, None)
        return time.perf_counter() - start

    def capture(self, work: Callable[[Any], None]) -> Callable[[Any], None]:
        """A replay finds every view of the operands already made."""
        calls: list[Call] = []
        work(calls)
        return lambda stream: _make(calls)

    def is_capturing(self, stream: Any) -> bool:
        return False


def create(device: Device) -> Backend:
    return CpuBackend(device)
