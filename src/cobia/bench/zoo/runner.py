"""Running the zoo: each side of each model in a new process, with empty caches."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cobia.bench.runner import Result, describe
from cobia.bench.start import caches_in
from cobia.bench.zoo.cases import ZooCase

_SIDES = ("cobia", "torch")


def run(cases: Sequence[ZooCase], device: str, compiles: bool, jobs: int) -> Iterator[Result]:
    """`jobs` processes compile at a time. Steps are timed one process at a time, while the others wait."""
    together = max(jobs // 2 if compiles else jobs, 1)
    for first in range(0, len(cases), together):
        with ExitStack() as stack:
            runs = [_Run(case, device, stack) for case in cases[first : first + together]]
            for each, side in itertools.product(runs, _SIDES):
                started = each.submit(side, "start", each.case, side, device, compiles)
                wait([started] * (jobs == 1))
            wait([future for each in runs for future in each.futures.values()])
            for each, side in itertools.product(runs, _SIDES):
                wait([each.submit(side, "measure")])
            wait([each.submit("cobia", "check") for each in runs])  # Last, since it takes memory of its own.
            yield from (each.finish() for each in runs)


def _call_worker(name: str, *args: Any) -> Any:
    from cobia.bench.zoo import worker  # Only now, once the caches are set.

    return getattr(worker, name)(*args)


def _set_environment(variables: dict[str, str]) -> None:
    os.environ.update(variables)


class _Run:
    def __init__(self, case: ZooCase, device: str, stack: ExitStack) -> None:
        self.case, self._device, self._began = case, device, time.perf_counter()
        self.futures: dict[tuple[str, str], Future[Any]] = {}
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        spawn = multiprocessing.get_context("spawn")
        self._workers = {
            side: stack.enter_context(
                ProcessPoolExecutor(1, spawn, _set_environment, (caches_in(folder / side),))
            )
            for side in _SIDES
        }

    def submit(self, side: str, name: str, *args: Any) -> Future[Any]:
        try:
            self.futures[side, name] = self._workers[side].submit(_call_worker, name, *args)
        except RuntimeError:  # The process has died, as the future of its start tells.
            self.futures[side, name] = self.futures[side, "start"]
        return self.futures[side, name]

    def finish(self) -> Result:
        """A failure of cobia's fails the case. The peer's only leaves it out."""
        dtype = (
            "its own" if self.case.arguments is None else "bfloat16" if self._device == "cuda" else "float32"
        )
        result = Result(self.case.name, "zoo", dtype, [])
        for side in self._workers:
            try:
                self._gather(side, result)
            except Exception as error:
                if side == "cobia":
                    result.error = describe(error)
                elif describe(error) != result.error:
                    result.notes.append(f"torch was left out: {describe(error)}")
        result.elapsed = time.perf_counter() - self._began
        return result

    def _gather(self, side: str, result: Result) -> None:
        started = self.futures[side, "start"].result()
        result.family = "training" if started["trains"] else "inference"
        result.notes += started["notes"]
        figures = self.futures[side, "measure"].result()
        if side == "cobia":
            result.difference = self.futures[side, "check"].result()
        if started["seconds"] is not None:
            result.compile_seconds[side] = started["seconds"]
        for variant, (seconds, peak) in figures.items():
            result.seconds.setdefault(side, {})[variant] = seconds
            if peak is not None:
                result.peak_bytes.setdefault(side, {})[variant] = peak
