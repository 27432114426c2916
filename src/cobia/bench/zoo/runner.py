"""Running the zoo: each side of each model in a new process, with empty caches."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cobia.bench.runner import Result, describe
from cobia.bench.start import caches_in
from cobia.bench.zoo.cases import ZooCase

_ROUNDS = 5


def run(cases: Sequence[ZooCase], device: str, mode: str | None, jobs: int) -> Iterator[Result]:
    """`jobs` models compile at a time, first on one side and then on the other. Each is timed alone.

    mode: that of `torch.compile` on PyTorch's side, or None to leave that out.
    """
    compiles = mode is not None
    for first in range(0, len(cases), jobs):
        began, group = time.perf_counter(), cases[first : first + jobs]
        with ExitStack() as stack:
            ours, theirs = ([_Worker(stack) for _ in group] for _ in range(2))
            pairs = zip(ours + theirs, [*group, *group], strict=True)
            wait([future for worker, case in pairs for future in worker.submit("build", case, device)])
            _together("compile_model", ours, "cobia")
            _together("compile_model", theirs * compiles, "torch", mode)
            # Taking turns spreads any disturbance over them all.
            for _, worker in itertools.product(range(_ROUNDS), ours + theirs * compiles):
                _together("measure", [worker], "compiled")
            for worker, _ in itertools.product(theirs, range(_ROUNDS)):
                _together("measure", [worker], "eager")
            _together("check", ours)  # Last, since it takes memory of its own.
        for case, own, peer in zip(group, ours, theirs, strict=True):
            yield _result(case, device, own, peer, time.perf_counter() - began)


class _Worker:
    """A process, and what each of its calls has given."""

    def __init__(self, stack: ExitStack) -> None:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._caches = caches_in(Path(folder))
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        stack.callback(self._pool.shutdown, wait=False)  # They take seconds to exit, and can do so together.
        self._futures: defaultdict[str, list[Future[Any]]] = defaultdict(list)

    def submit(self, name: str, *args: Any) -> list[Future[Any]]:
        """Nothing more is asked of one that has failed."""
        if not self.error:
            self._futures[name].append(self._pool.submit(_call, self._caches, name, *args))
        return self._futures[name]

    @property
    def error(self) -> str | None:
        errors = (future.exception() for futures in self._futures.values() for future in futures)
        return next((describe(error) for error in errors if isinstance(error, Exception)), None)

    def results(self, name: str) -> list[Any]:
        return [future.result() for future in self._futures[name]]


def _together(name: str, workers: Iterable[_Worker], *args: Any) -> None:
    wait([future for worker in workers for future in worker.submit(name, *args)])


def _call(caches: dict[str, str], name: str, *args: Any) -> Any:
    os.environ.update(caches)
    from cobia.bench.zoo import worker  # Only now, since PyTorch reads some of those as it loads.

    return getattr(worker, name)(*args)


def _result(case: ZooCase, device: str, ours: _Worker, theirs: _Worker, elapsed: float) -> Result:
    """A failure of cobia's fails the case. The peer's only leaves it out."""
    dtype = "its own" if case.arguments is None else "bfloat16" if device == "cuda" else "float32"
    result = Result(case.name, "zoo", dtype, [], error=ours.error, elapsed=elapsed)
    if result.error:
        return result
    (result.family,), (result.difference,) = ours.results("build"), ours.results("check")
    if theirs.error:
        result.notes.append(f"torch was left out: {theirs.error}")
    for side, worker in [("cobia", ours), ("torch", theirs)][: 1 if theirs.error else 2]:
        for seconds, is_whole in worker.results("compile_model"):
            result.compile_seconds[side] = seconds
            result.notes += [] if is_whole else [f"{side}: Dynamo breaks this model's graph"]
        for variant, rounds in itertools.groupby(worker.results("measure"), lambda figures: figures[0]):
            _, times, peaks = zip(*rounds, strict=True)
            result.seconds.setdefault(side, {})[variant] = statistics.median(times)
            if peaks[-1] is not None:
                result.peak_bytes.setdefault(side, {})[variant] = peaks[-1]
    return result
