"""Capturing a plan's branches as parallel paths of a CUDA graph, and racing that against the serial order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from math import inf
from time import perf_counter

from cobia.compiler.branches import Branch
from cobia.core.backend import Backend, Stream
from cobia.core.plan import Executor, Plan

Work = Callable[[Stream], None]

_ROUNDS = 4
_MARGIN = 0.99  # The branches must win by more than the noise.


class BranchedExecutor:
    """As `Executor`, for a capture. The branches count the plan's commands."""

    def __init__(self, plan: Plan, branches: Sequence[Branch], backend: Backend[Stream]) -> None:
        self._backend, self._joins = backend, {start: join for start, _, join in branches}
        cuts = sorted({0, len(plan.commands)}.union(*branches))
        self._parts = {
            start: Executor(replace(plan, commands=plan.commands[start:stop]), backend.device)
            for start, stop in pairwise(cuts)
        }

    def run(self, addresses: Sequence[int], workspace: int, stream: Stream) -> None:
        with ExitStack() as unjoined:
            forks = {join: unjoined.enter_context(ExitStack()) for join in self._joins.values()}
            for start, part in self._parts.items():
                if start in forks:
                    forks[start].close()
                join = self._joins.get(start)
                side = stream if join is None else forks[join].enter_context(self._backend.fork(stream))
                part.run(addresses, workspace, side)


class OrderRace:
    """Whether branches beat the serial order. Both give the same results, so the first calls take turns.

    That needs no scratch copy of the model, and never makes the host wait.
    """

    def __init__(self, backend: Backend[Stream]) -> None:
        self._backend = backend
        self._laps: list[tuple[float, Callable[[], float | None]]] = []  # On the host, and on the device.
        self.winner: int | None = None

    def capture(self, serial: Work, branched: Work) -> Work:
        if self.winner is not None:
            return self._backend.capture((serial, branched)[self.winner])
        graphs = [self._backend.capture(serial), self._backend.capture(branched)]

        def launch(stream: Stream) -> None:
            if self.winner is None and len(self._laps) < 2 * _ROUNDS:
                began = perf_counter()
                on_device = self._backend.timed(graphs[len(self._laps) % 2], stream)
                self._laps.append((perf_counter() - began, on_device))
            else:
                graphs[self._decide() if self.winner is None else self.winner](stream)

        return launch

    def _decide(self) -> int:
        """A graph with branches takes the host longer to launch, which counts against it."""
        seconds = [host + (inf if (device := lap()) is None else device) for host, lap in self._laps]
        if inf not in seconds:
            self.winner = int(min(seconds[1::2]) < _MARGIN * min(seconds[::2]))
            self._laps.clear()
        return self.winner or 0
