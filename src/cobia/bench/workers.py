"""Processes that each hold one side of a model, and call a module's functions when asked."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cobia.bench.runner import describe
from cobia.bench.start import caches_in


class Worker:
    """A process, and what each of its calls has given. Its caches are empty, unless it `follows` another."""

    def __init__(self, stack: ExitStack, module: str, follows: Worker | None = None) -> None:
        self._module = module
        self._caches: dict[str, str] = follows._caches if follows else _empty_caches(stack)
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        stack.callback(self._pool.shutdown, wait=False)  # They take seconds to exit, and can do so together.
        self._futures: defaultdict[str, list[Future[Any]]] = defaultdict(list)

    def submit(self, name: str, *args: Any) -> list[Future[Any]]:
        """Nothing more is asked of one that has failed."""
        if not self.error:
            self._futures[name].append(self._pool.submit(_call, self._caches, self._module, name, *args))
        return self._futures[name]

    def call(self, name: str, *args: Any) -> None:
        wait(self.submit(name, *args))

    def end(self) -> None:
        """Returns once the process is gone, and its memory free."""
        self._pool.shutdown()

    @property
    def error(self) -> str | None:
        errors = (future.exception() for futures in self._futures.values() for future in futures)
        return next((describe(error) for error in errors if isinstance(error, Exception)), None)

    def results(self, name: str) -> list[Any]:
        return [future.result() for future in self._futures[name]]


def together(name: str, workers: Iterable[Worker], *args: Any) -> None:
    wait([future for worker in workers for future in worker.submit(name, *args)])


def _empty_caches(stack: ExitStack) -> dict[str, str]:
    return caches_in(Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))))


def _call(caches: dict[str, str], module: str, name: str, *args: Any) -> Any:
    os.environ.update(caches)  # Before the import, since PyTorch reads some of them as it loads.
    return getattr(importlib.import_module(module), name)(*args)
