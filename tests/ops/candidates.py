"""Putting each candidate of a backend through a public function in turn."""

import functools
from contextlib import contextmanager
from unittest import mock

import numpy as np

from cobia.core import dispatch
from cobia.core.backend import backend_for
from cobia.core.device import as_device
from cobia.cuda.plan import kernel
from tests.ops.layouts import POISON


@contextmanager
def poisoned_memory(device):
    """New outputs and workspaces start as poison. The allocator might hand back the last right answer."""
    backend = backend_for(as_device(device))
    allocate = backend.allocate

    def allocate_poison(nbytes, stream):
        buffer, poison = allocate(nbytes, stream), np.full(nbytes, POISON, np.uint8)
        if nbytes:
            backend.copy(buffer.address, poison.ctypes.data, nbytes, stream)
        return buffer

    with mock.patch.object(backend, "allocate", allocate_poison):
        yield


def on_every_candidate(device, check):
    """Run `check()` as it is, and then with each candidate in place of the chosen one. Name all that fail."""
    failures = []

    def attempt(names):
        try:
            with poisoned_memory(device):
                check()
        except Exception as error:
            error.add_note(f"candidate: {', '.join(names)}")
            failures.append(error)

    attempt(["the chosen one"])
    if device != "cpu":  # The CPU has just the one.
        _take_turns(backend_for(as_device(device)), attempt)
    if failures:
        for other in failures[1:]:
            failures[0].add_note(f"and {other.__notes__[-1]}: {type(other).__name__}: {other}")
        raise failures[0]


@functools.lru_cache(maxsize=8)
def _plans(backend, problem, narrow_limit):
    """Some engines take seconds to build. A test that changes the limit needs plans of its own."""
    return list(backend.plans(problem))


def _take_turns(backend, attempt):
    built, names, turn = {}, [], 0

    def plan(problem):
        built[problem] = _plans(backend, problem, kernel.NARROW_LIMIT)
        assert built[problem], f"no candidate takes {problem}"
        candidate = built[problem][turn % len(built[problem])]
        names.append(candidate.name)
        return candidate

    try:
        with mock.patch.object(backend, "plan", plan):
            while turn < max(map(len, built.values()), default=1):
                dispatch.clear_plans()
                names.clear()
                attempt(names)
                turn += 1
    finally:
        dispatch.clear_plans()
