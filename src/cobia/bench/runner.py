"""Run one case: build each side's variants, check them against the peer, then time them."""

from __future__ import annotations

import gc
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cobia as cb
from cobia.bench import start
from cobia.bench.cases import Case, matmul
from cobia.bench.clocks import Call, Clock
from cobia.bench.data import NDArray, Shape, normal_values, strided_sample
from cobia.bench.sides import UNTUNED, Backward, MemoryMeter, PyTorch, Side, Streamed

# Of the largest difference, relative to the largest value. Both sides round, and in different places.
_TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}
_UNDERFLOW = {"float16": 2.0**-25}  # What rounding may add to a value, however small: half a subnormal.
_PEER_SLACK = 25  # PyTorch rounds some sums to 16 bits as it goes. Only a plainly wrong variant is left out.
_WARM_UP_CALLS = 3  # `reduce-overhead` replays a graph only from the third.
CACHE_STATES = ("empty caches", "warm caches")


@dataclass
class Result:
    name: str
    kind: str
    dtype: str
    shapes: list[Shape]
    seconds: dict[str, dict[str, float]] = field(default_factory=dict)  # By side, then by variant.
    family: str = ""
    floor: float | None = None
    difference: float | None = None  # Between cobia's result and the peer's; None if unchecked.
    error: str | None = None
    notes: list[str] = field(default_factory=list)  # The peers' failures.
    elapsed: float = 0.0  # Seconds that the whole case took, compiling and tuning included.
    traffic: int | None = None  # The bytes that an op must move.
    peak_bytes: dict[str, dict[str, int]] = field(default_factory=dict)  # Of one call; keyed as `seconds` is.
    compile_seconds: dict[str, float] = field(default_factory=dict)  # By side, with empty caches.
    table: dict[str, dict[str, float]] = field(default_factory=dict)  # Of changing shapes, by row and column.
    back_to_back: dict[str, dict[str, float]] = field(
        default_factory=dict
    )  # Of each side's best, for a step.

    def best(self, side: str) -> tuple[str, float] | None:
        return min(self.seconds.get(side, {}).items(), key=lambda item: item[1], default=None)

    @property
    def ratio(self) -> float | None:
        """How many times faster cobia is than PyTorch, each at its best."""
        ours, theirs = self.best("cobia"), self.best("torch")
        return theirs[1] / ours[1] if ours and theirs else None

    @property
    def untuned_slowdown(self) -> float | None:
        tuned, untuned = self.best("cobia"), self.best(UNTUNED)
        return untuned[1] / tuned[1] if tuned and untuned else None

    @property
    def floor_share(self) -> float | None:
        ours = self.best("cobia")
        return self.floor / ours[1] if self.floor and ours else None

    def memory(self, side: str) -> int | None:
        """The peak bytes of the side's fastest variant."""
        best = self.best(side)
        return self.peak_bytes.get(side, {}).get(best[0]) if best else None

    @property
    def memory_ratio(self) -> float | None:
        """cobia's peak over PyTorch's."""
        ours, theirs = self.memory("cobia"), self.memory("torch")
        return ours / theirs if ours and theirs else None

    def only(self, ending: str) -> Result:
        """The variants whose names end so, as a result of their own."""
        seconds = {
            side: {
                name.removesuffix(f", {ending}"): value
                for name, value in times.items()
                if name.endswith(ending)
            }
            for side, times in self.seconds.items()
        }
        return replace(self, name=f"{self.name}, {ending}", seconds=seconds, notes=[])


class Sample(NamedTuple):
    shape: Shape
    values: NDArray


class _Checker:
    """Checks each variant against the first result of PyTorch's."""

    def __init__(self, case: Case, result: Result) -> None:
        self._tolerance = _TOLERANCES[case.dtype] * case.tolerance_factor
        self._underflow = _UNDERFLOW.get(case.dtype, 0.0)
        self._result = result
        self._reference: Sequence[Sample] | None = None

    def check(self, side: Side, samples: Sequence[Sample]) -> None:
        tolerance = self._tolerance * (_PEER_SLACK if side.name == "torch" else 1)
        pairs = zip(samples, self._reference or samples, strict=True)
        difference = max(
            _compare(f"gradient {index}" if index else "the result", *pair, tolerance, self._underflow)
            for index, pair in enumerate(pairs)
        )
        if side.name == "cobia" and self._reference:
            self._result.difference = max(difference, self._result.difference or 0.0)
        if side.name == "torch" and not self._reference:
            self._reference = samples

    @contextmanager
    def attempt(self, side: Side, variant: str) -> Iterator[None]:
        """A failure of cobia's fails the case. A peer's only leaves that variant out."""
        try:
            yield
        except Exception as error:
            if side.name.startswith("cobia"):
                raise
            self._result.notes.append(f"{side.name} {variant} was left out: {describe(error)}")


class Runner:
    def __init__(self, sides: list[Side], clock: Clock, small: bool) -> None:
        self.sides, self.clock, self.small = sides, clock, small
        self.bandwidth = clock.copy_bandwidth()
        self.gemm_rates: dict[str, float] = {}  # FLOP/s, by dtype.

    def run(self, case: Case) -> Result:
        """A failure ends up in the result, so that the cases after it still run."""
        case = case.shrunk() if self.small else case
        result = Result(
            case.name, case.kind, case.dtype, [spec.shape for spec in case.inputs], family=case.family
        )
        began = time.perf_counter()
        try:
            for side in self.sides:
                side.release()
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                if case.model:
                    case.model.write(Path(folder), self.small)
                measure = self._measure_start if case.kind == "start" else self._measure
                measure(case, Path(folder), result)
        except Exception as error:
            result.error = describe(error)
        result.elapsed = time.perf_counter() - began
        return result

    def _measure(self, case: Case, checkpoint: Path, result: Result) -> None:
        calls: dict[tuple[str, str], Call] = {}
        metered: list[tuple[Side, str, MemoryMeter, int]] = []
        checker = _Checker(case, result)
        for side in self.sides:
            variants = {}
            if isinstance(side, PyTorch) and case.kind == "op":
                with checker.attempt(side, "in float32"):
                    checker.check(side, _samples(side, side.reference(case)))
            with checker.attempt(side, "model"):  # A peer's may need a library that is missing.
                variants = side.variants(case, checkpoint)
            for variant, build in variants.items():
                with checker.attempt(side, variant):
                    meter = side.meter if case.kind == "op" else None
                    before = _allocated(meter) if meter and case.chain else None
                    call = build()
                    samples = _samples(side, call)
                    checker.check(side, samples)
                    if meter:
                        held = 0 if before is None else max(_allocated(meter) - before, 0)  # An arena.
                        metered.append((side, variant, meter, held))
                    calls[side.name, variant] = call

        measure = {"op": self.clock.device_time, "model": self.clock.wall_time, "host": self.clock.host_time}
        gc.disable()  # A collection would be charged to whichever call it fell in.
        try:
            times = measure[case.kind](list(calls.values()))
        finally:
            gc.enable()
        for (name, variant), seconds in zip(calls, times, strict=True):
            result.seconds.setdefault(name, {})[variant] = seconds
        # Last, since another forward pass may overwrite what the timed pullback has saved.
        for side, variant, meter, held in metered:
            with checker.attempt(side, f"{variant}'s peak memory"):
                peak = held + _peak(meter, calls[side.name, variant])
                result.peak_bytes.setdefault(side.name, {})[variant] = peak
        if case.kind == "op":
            output = samples[0].shape
            result.traffic = case.traffic(output, getattr(cb, case.dtype).itemsize)
            result.floor = max(result.traffic / self.bandwidth, self._arithmetic_time(case, output))
        elif case.model and case.model.nbytes:
            result.floor = case.model.nbytes(checkpoint, getattr(cb, case.dtype).itemsize) / self.bandwidth
            # As in decoding, where the host launches a step while the GPU runs the last.
            bests = [(side, best[0]) for side in result.seconds if (best := result.best(side))]
            times = self.clock.time_back_to_back([calls[each] for each in bests])
            result.back_to_back = {
                side: {name: time} for (side, name), time in zip(bests, times, strict=True)
            }

    def _measure_start(self, case: Case, checkpoint: Path, result: Result) -> None:
        shape = case.inputs[0].shape
        np.save(checkpoint / start.PIXELS, np.resize(normal_values(math.prod(shape), 0), shape))
        device, checker = "cpu" if self.small else "cuda", _Checker(case, result)
        runs = [(side, variant) for side in self.sides for variant in side.starts]
        # PyTorch compiles for a minute, which is not worth spending if cobia fails. So that comes last.
        for side, variant in sorted(runs, key=lambda run: (run[1] != "eager", run[0].name != "cobia")):
            with checker.attempt(side, variant):
                for state in CACHE_STATES:  # The first run fills them.
                    seconds, logits = start.first_result(side.name, variant, device, case.dtype, checkpoint)
                    checker.check(side, [Sample(logits.shape, logits)])
                    result.seconds.setdefault(side.name, {})[f"{variant}, {state}"] = seconds

    def _arithmetic_time(self, case: Case, output: Shape) -> float:
        if case.products is None:
            return 0.0
        shapes = [spec.shape for spec in case.inputs]
        products = math.prod(output) * case.products(*shapes) * (2 if case.backward else 1)  # One a factor.
        return 2 * products / self._gemm_rate(case.dtype)

    def _gemm_rate(self, dtype: str) -> float:
        if dtype not in self.gemm_rates:
            size = 512 if self.small else 4096
            case = replace(matmul("rate", size), dtype=dtype)
            call = self.sides[0].variants(case, Path())["eager"]()
            call()
            self.gemm_rates[dtype] = 2 * size**3 / self.clock.device_time([call])[0]
        return self.gemm_rates[dtype]


def _allocated(meter: MemoryMeter) -> int:
    gc.collect()  # Garbage that was freed during a measurement would be credited to it.
    return meter.allocated()


def _peak(meter: MemoryMeter, call: Call) -> int:
    """The most that one call holds beyond its inputs."""
    before = _allocated(meter)
    meter.reset_peak()
    if isinstance(call, Backward):
        call.run(True)  # So that what the forward pass saves is counted.
    else:
        call()
    return meter.peak() - before


def _samples(side: Side, call: Call) -> list[Sample]:
    for _ in range(_WARM_UP_CALLS):
        call()
    if isinstance(call, Streamed):
        call.reset()
    returned: Any = call()
    return [
        Sample(
            tuple(tensor.shape), side.to_numpy(tensor[strided_sample(tuple(tensor.shape))]).astype(np.float64)
        )
        for tensor in (returned if isinstance(returned, tuple) else [returned])
    ]


def _compare(what: str, sample: Sample, reference: Sample, tolerance: float, underflow: float) -> float:
    if not np.isfinite(sample.values).all():
        raise ValueError(f"{what} is not finite")
    if reference is sample:
        return 0.0
    if sample.shape != reference.shape:
        raise ValueError(f"{what} has shape {sample.shape}, and PyTorch's has {reference.shape}")
    error = max(np.abs(sample.values - reference.values).max() - underflow, 0)
    difference = float(error / (np.abs(reference.values).max() or 1))
    if not difference <= tolerance:
        raise ValueError(f"{what} differs from PyTorch's by {difference:.2g}; {tolerance:.2g} is allowed")
    return difference


def describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:600]
