"""Make many mixed calls, on ever new shapes and from several threads, and see that memory levels off.

Calls are eager, under `vjp`, compiled, and now and then tuned. Some results are compared with the CPU's. With
no GPU it runs on the emulator, where `--calls 800 --repeats 2 --longest 8` is enough.
"""

# ruff: noqa: E402

import argparse
import contextlib
import ctypes
import gc
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "src"), str(ROOT)]
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import numpy as np

import cobia as cb
from cobia.core import dispatch, tensor
from cobia.core.dtypes import DType
from cobia.driver.context import get_context
from cobia.driver.memory import memory_info
from tests import emulator

MIB = 1 << 20
ROUNDS = 20  # Each has new threads and streams, and is a point of the curve.
TOLERANCES = {cb.float32: 2e-3, cb.bfloat16: 6e-2}  # Of the largest value. Functions are several ops deep.
MODES = {"eager": 72, "vjp": 12, "compiled": 10, "compiled vjp": 6}  # How often each is drawn.


class Family(NamedTuple):
    shapes: Callable[[int, int], Sequence[tuple[int, ...]]]  # Of the operands, from a batch and a length.
    function: Callable[..., cb.Tensor]
    dtype: DType = cb.float32


def integers(like: cb.Tensor, value: int, *shape: int) -> cb.Tensor:
    return cb.full(shape, value, dtype=cb.int64, device=like.device)


def lstm(x: cb.Tensor, input_weight: cb.Tensor, hidden_weight: cb.Tensor) -> cb.Tensor:
    return cb.lstm(x, {"weight_ih_l0": input_weight, "weight_hh_l0": hidden_weight})[0]


def ctc(x: cb.Tensor) -> cb.Tensor:
    steps, batch, _ = x.shape
    ones = integers(x, 1, batch)
    return cb.ctc_loss(cb.log_softmax(x, 2), ones[:, None], integers(x, steps, batch), ones)


def dropout(x: cb.Tensor) -> cb.Tensor:
    """The mask differs from call to call, so it must not reach the result."""
    return x + 0 * cb.dropout(x, 0.5)


# Only the batch and one length change, as in a server. Channels and widths are compiled into kernels.
FAMILIES = {
    "elementwise": Family(lambda b, n: [(b, n, 32), (32,)], lambda x, y: cb.silu(x + y) * x, cb.bfloat16),
    "softmax": Family(lambda b, n: [(b, n, 64)], lambda x: cb.softmax(x, -1)),
    "reduce": Family(lambda b, n: [(b, n, 32)], lambda x: cb.var(x, -1) + cb.amax(x, -1)),
    "scan": Family(lambda b, n: [(b * n, 32)], lambda x: cb.cumsum(x, 1)),
    "layer norm": Family(lambda b, n: [(b, n, 64), (64,)], lambda x, w: cb.layer_norm(x, (64,), w)),
    "group norm": Family(lambda b, n: [(b, 8, n, 8), (8,)], lambda x, w: cb.group_norm(x, 2, w)),
    "linear": Family(
        lambda b, n: [(b * n, 64), (32, 64), (32,)], lambda *xs: cb.gelu(cb.linear(*xs)), cb.bfloat16
    ),
    "conv": Family(lambda b, n: [(b, 8, n, 8), (8, 8, 3, 3), (8,)], partial(cb.conv2d, padding=1)),
    "depthwise": Family(lambda b, n: [(b, 8, 8 * n), (8, 1, 3)], partial(cb.conv1d, padding=1, groups=8)),
    "pool": Family(lambda b, n: [(b, 4, 2 * n, 8)], lambda x: cb.max_pool2d(x, 2)),
    "attention": Family(
        lambda b, n: [(b, 2, 4, 64), (b, 2, n, 64), (b, 2, n, 64)],
        cb.scaled_dot_product_attention,
        cb.bfloat16,
    ),
    "recurrent": Family(lambda b, n: [(2 + n % 16, b + n // 16, 8), (32, 8), (32, 8)], lstm),
    "embedding": Family(
        lambda b, n: [(b, n, 16), (10, 16)], lambda x, w: x + cb.embedding(integers(x, 9, *x.shape[:2]), w)
    ),
    "cross entropy": Family(
        lambda b, n: [(b * n, 16)], lambda x: cb.cross_entropy(x, integers(x, 15, x.shape[0]))
    ),
    "ctc": Family(lambda b, n: [(2 + n % 32, b + n // 32, 8)], ctc),
    "grid": Family(lambda b, n: [(b, 4, 8, 8), (b, n, 4, 2)], cb.grid_sample),
    "movement": Family(lambda b, n: [(b, n, 16), (b, 2, 16)], lambda *xs: cb.flip(cb.cat(xs, 1), [1])),
    "dropout": Family(lambda b, n: [(b, n, 32)], dropout),
}


def both_ways(function: Callable[..., cb.Tensor], *operands: cb.Tensor) -> tuple[cb.Tensor, ...]:
    result, pullback = cb.vjp(function, *operands)
    return result, *pullback(cb.tanh(result))  # The result itself would cancel, in a norm.


def forward(function: Callable[..., cb.Tensor], *operands: cb.Tensor) -> tuple[cb.Tensor, ...]:
    return (function(*operands),)


class Sample(NamedTuple):
    """Memory between two rounds, in MiB."""

    host: float
    reserved: float  # By cobia's allocator.
    driver: float  # The rest of what the device has in use: kernels, graphs, the libraries' own.


class Soak:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.families = {name: each for name, each in FAMILIES.items() if name in options.families}
        # So few digits that coordinates are exact, and both devices put a sample between the same pixels.
        self.noise = np.random.default_rng(0).integers(-1024, 1024, 1024 * options.longest + 8192) / 1024
        self.compiled: dict[tuple[str, Any], Any] = {}  # The threads share them.
        self.seconds: Counter[str] = Counter()
        self.checked = 0

    def round(self, number: int) -> None:
        # Dropped functions must free their graphs, and few live ones keep the curve from swinging.
        self.compiled = {
            (name, way): cb.compile(partial(way, family.function))
            for name, family in self.families.items()
            for way in (forward, both_ways)
        }
        visits = iter(range(*(self.visits_before(number + step) for step in (0, 1))))
        with ThreadPoolExecutor(self.options.threads) as pool:
            for job in [pool.submit(self.work, visits, thread) for thread in range(self.options.threads)]:
                job.result()
        self.compiled.clear()

    def visits_before(self, number: int) -> int:
        return -(-self.options.calls * number // (ROUNDS * self.options.repeats))

    def work(self, visits: Any, thread: int) -> None:
        with cb.cuda.Stream() if thread % 2 else contextlib.nullcontext():
            for number in visits:
                self.visit(number)

    def visit(self, number: int) -> None:
        """The same call, several times over, on a shape that is most likely new."""
        choose, start = random.Random(number), time.monotonic()
        name, family = list(self.families.items())[number % len(self.families)]
        (mode,) = choose.choices(list(MODES), list(MODES.values()))
        batch, length = choose.randint(2, 8), choose.randint(2, self.options.longest)
        arrays = []
        for shape in family.shapes(batch, length):
            values = self.noise[choose.randrange(4096) :][: np.prod(shape)].reshape(shape)
            arrays.append(values.astype(family.dtype.numpy))
        way = both_ways if "vjp" in mode else forward
        function = self.compiled[name, way] if "compiled" in mode else partial(way, family.function)
        # A race costs as much as thousands of calls, and least for a matrix product.
        tune = self.options.tune and name == "linear" and choose.random() < 0.06
        try:
            operands = [cb.asarray(values, device="cuda") for values in arrays]
            with cb.options(tune=tune):
                # Results that stay alive give a compiled function ever other addresses.
                calls = (function(*operands) for _ in range(self.options.repeats))
                results = deque(calls, maxlen=choose.choice([1, 1, 1, 5]))[-1]
            if choose.random() < self.options.check:
                self.compare(results, way(family.function, *map(cb.asarray, arrays)))
        except Exception as error:
            error.add_note(f"in visit {number}: {name}, {mode}, batch {batch}, length {length}, tune={tune}")
            raise
        self.seconds[name] += time.monotonic() - start

    def compare(self, results: Sequence[cb.Tensor], expected: Sequence[cb.Tensor]) -> None:
        for result, wanted in zip(results, expected, strict=True):
            ours, theirs = (each.numpy().astype(np.float64) for each in (result, wanted))
            limit = TOLERANCES[wanted.dtype] * max(abs(theirs).max(), 0.05)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=limit, equal_nan=False)
        self.checked += 1


def measure() -> Sample:
    gc.collect()
    with contextlib.suppress(AttributeError):  # glibc keeps what threads have freed.
        ctypes.CDLL(None).malloc_trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    free, total = memory_info(get_context(0))
    reserved = cb.cuda.memory_stats()["reserved_bytes"]
    return Sample(pages * os.sysconf("SC_PAGE_SIZE") / MIB, reserved / MIB, (total - free - reserved) / MIB)


def held() -> Counter[str]:
    """The bytes that emptying the cache does not give back."""
    cb.cuda.empty_cache()
    return Counter({name: cb.cuda.memory_stats()[f"{name}_bytes"] for name in ("allocated", "reserved")})


def growth(curve: Sequence[float]) -> float:
    """Over the second half. A leak grows in most rounds; a library that loads a kernel late, in one."""
    half = curve[len(curve) // 2 - 1 :]
    usual = statistics.median(later - earlier for earlier, later in itertools.pairwise(half))
    return min(usual * (len(half) - 1), half[-1] - half[0])


def faults_of(samples: Sequence[Sample]) -> list[str]:
    # The allocator's cache gains a block whenever more of one size are alive than ever before. That grows
    # rarer, where a leak would add as much in the second half as in the first.
    allowed = Sample(host=16, reserved=16 + samples[len(samples) // 2 - 1].reserved / 2, driver=16)
    faults = []
    for name, curve, limit in zip(Sample._fields, zip(*samples, strict=True), allowed, strict=True):
        print(f"{name} memory: {growth(curve):+.1f} MiB over the second half, where {limit:.0f} are allowed")
        faults += [f"{name} memory does not level off"] * (growth(curve) > limit)
    return faults


def run(options: argparse.Namespace) -> list[str]:
    soak, samples, start = Soak(options), [], time.monotonic()
    # The cache of plans must overflow early on, or its filling would look like a leak, and hide one.
    for cache in (dispatch._calls, dispatch.fast_paths, tensor._views):
        cache.capacity = min(cache.capacity, max(options.calls // 200, 32))
    cb.rand(1, device="cuda")  # The generator's state is there for good.
    before = held()
    print(f"{'calls':>8}{'seconds':>9}{'host MiB':>10}{'reserved':>10}{'driver':>10}")
    for number in range(ROUNDS):
        soak.round(number)
        samples.append(measure())
        calls, columns = soak.visits_before(number + 1) * options.repeats, samples[-1]
        print(f"{calls:8}{time.monotonic() - start:9.1f}", *(f"{each:9.1f}" for each in columns), flush=True)
    cb.cuda.synchronize()
    print("Threads' seconds:", ", ".join(f"{name} {each:.1f}" for name, each in soak.seconds.most_common()))
    print(f"{soak.checked} calls agreed with the CPU.")
    faults = faults_of(samples)
    for name, nbytes in (held() - before).items():
        faults.append(f"{nbytes:,} bytes are still {name}")
    return faults


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000, help="of functions that are several ops each")
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=40, help="calls on each shape")
    parser.add_argument("--longest", type=int, default=256, help="the greatest length")
    parser.add_argument("--check", type=float, default=0.15, help="the share of shapes that the CPU repeats")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES), metavar="NAME")
    parser.add_argument("--tune", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="cobia-soak-") as folder:
        os.environ.setdefault("COBIA_CACHE_DIR", folder)  # Times from a busy GPU must not outlast the run.
        if not emulator.has_real_gpu():
            emulator.install()
        faults = run(options)
    print(f"FAILED: {'; '.join(faults)}." if faults else "Memory levels off.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
