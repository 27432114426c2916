"""Fill the compilers' caches from several processes at once, so that the timed process mostly just loads."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from cobia.bench.cases import Case
from cobia.bench.sides import CobiaApart, PyTorch

_MAX_WORKERS = 12  # Each holds a CUDA context and the operands of a case.
_MODEL_THREADS = 4  # A model has dozens of kernels. An op has too few to repay starting a pool.

_suite: dict[str, Case] = {}  # A worker's. Cases hold closures, so they cannot be sent to it.


def precompile(cases: list[Case], suite: Callable[[], Sequence[Case]], device: str) -> None:
    """`cases` are some of what `suite` gives. Returns when the workers are gone, and the GPU is idle."""
    slowest_first = sorted(cases, key=lambda case: (case.kind != "model", not case.backward))
    names = [case.name for case in slowest_first if case.compiles or case.kind == "op"]
    workers = min(len(names), (os.cpu_count() or 1) * 3 // 4, _MAX_WORKERS)
    if workers < 2:
        return
    start = time.time()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _load_suite, (suite,)) as pool:
        # Outcomes are not collected: what fails here fails again in the timed process, which reports it.
        for name in names:
            pool.submit(_compile, name, device)
        _prepare_to_load(device)
    from torch._inductor.runtime.runtime_utils import cache_dir

    # The workers timed their launch settings on a busy GPU. Left in the cache, those could slow the peer.
    for path in Path(cache_dir()).rglob("*.best_config"):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime >= start:
                path.unlink()


def _prepare_to_load(device: str) -> None:
    """A process's first compilation spends seconds on imports and set-up. This one has time for that now."""
    import torch
    from torch._inductor import config

    config.compile_threads = 1  # Nothing will be left for a pool, whose start would disturb the clocks.
    with contextlib.suppress(Exception):
        torch.compile(lambda x: x.sin())(torch.ones(8, device=device, requires_grad=True))


def _load_suite(suite: Callable[[], Sequence[Case]]) -> None:
    _suite.update((case.name, case) for case in suite())


def _compile(name: str, device: str) -> None:
    from torch._inductor import config

    small = device == "cpu"
    case = _suite[name].shrunk() if small else _suite[name]
    peer = PyTorch(device, compiles=True)
    ours = CobiaApart(device, "cobia on a busy GPU", tune=True)  # Only its kernels are of use later.
    # Neither setting is part of the cache's key, and cuDNN's choices would not outlive this process.
    config.compile_threads = _MODEL_THREADS if case.model else 1
    peer.torch.backends.cudnn.benchmark = False
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            if case.model:
                case.model.write(Path(folder), small)
                case.model.shorten(Path(folder))
            if case.compiles:
                peer.variants(case, Path(folder))["compiled"]()()
            if case.kind == "op":
                for build in ours.variants(case, Path(folder)).values():
                    build()()
    finally:
        peer.release()
        ours.release()
