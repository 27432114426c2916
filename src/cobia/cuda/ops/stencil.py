"""Tilings for the kernels built on `stencil.cuh`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd, lcm, prod
from typing import NamedTuple

from cobia.core.layout import Shape, Spec
from cobia.cuda.plan.kernel import ceil_div, run_length
from cobia.cuda.plan.params import Constant, Params

_THREADS = 128  # Small blocks waste less of an SM on kernels that take many registers.
_MOST_VALUES = 128  # In registers: of results, and again of one row of the input.
_LONGEST_LINE = 1200  # The compiler unrolls all of it before it drops what dilation skips.
_MOST_ROWS = 1 << 13  # The compiler loops over them, and so does each thread, dilation's gaps included.
_FARTHEST = 1 << 16  # Strides, padding and dilation are `int` constants, which the kernels multiply.
_SHARED_BYTES = 40 << 10


class Window(NamedTuple):
    """Three entries in each tuple."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @staticmethod
    def of(
        size: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
    ) -> Window:
        ones, zeros = (1,) * (3 - len(size)), (0,) * (3 - len(size))
        return Window((*ones, *size), (*ones, *stride), (*zeros, *padding), (*ones, *dilation))

    def span(self, dim: int) -> int:
        return (self.size[dim] - 1) * self.dilation[dim] + 1


def as_volume(spec: Spec) -> Spec:
    """An (N, C, ...) array with three spatial dimensions."""
    while spec.ndim < 5:
        spec = spec.unsqueeze(2)
    return spec


@dataclass(frozen=True)
class Tiling:
    """How threads split a stencil. `inputs` are arrays of the shape that it reads, `results` of the other."""

    window: Window
    backward: bool
    inputs: tuple[Spec, ...]
    results: tuple[Spec, ...]
    channels_last: bool
    vec: int
    tile: Shape

    @property
    def name(self) -> str:
        return "x".join(map(str, self.tile)) + (f" of {self.vec} channels" if self.channels_last else "")

    @property
    def lanes(self) -> int:
        """Threads side by side in the channels: a divisor of them if there is a good one."""
        if not self.channels_last:
            return 1
        count = self.results[0].shape[1] // self.vec
        room = _SHARED_BYTES // (
            prod(self.window.size) * self.vec * self.results[0].dtype.accumulator.itemsize
        )
        most = max(min(count, room, 32), 1)
        return next((lanes for lanes in range(most, most // 3, -1) if count % lanes == 0), most)

    @property
    def threads(self) -> int:
        return _THREADS // self.lanes * self.lanes

    @property
    def rows(self) -> int:
        """About how many rows of the input a tile reads."""
        return self._reach(0) * self._reach(1)

    @property
    def fits(self) -> bool:
        line = min(self._reach(2), self.tile[2] * self.window.size[2])
        values = max(prod(self.tile), line) * self.vec * self.results[0].dtype.accumulator.itemsize // 4
        weights = prod(self.window.size) * self.vec * 8 * self.channels_last
        return (
            values <= _MOST_VALUES
            and weights <= _SHARED_BYTES
            and self._reach(2) <= _LONGEST_LINE
            and self.rows <= _MOST_ROWS
            and max(map(max, self.window)) <= _FARTHEST
        )

    def _reach(self, dim: int) -> int:
        tile, stride, span = self.tile[dim], self.window.stride[dim], self.window.span(dim)
        return ceil_div(tile - 1 + span, stride) if self.backward else (tile - 1) * stride + span

    def _run(self, specs: Sequence[Spec], step: int) -> int:
        lengths = (run_length(spec, spec.shape, spec.strides) for spec in specs)
        return 1 if self.channels_last else gcd(step, *lengths)

    @property
    def out_run(self) -> int:
        return self._run(self.results, self.tile[2])

    def constants(self, *, unrolled: bool) -> dict[str, Constant]:
        width, stride = self.tile[2], self.window.stride[2]
        steps = {spec.strides[4] for spec in (*self.inputs, *self.results)}
        return {
            **{name.upper(): values for name, values in self.window._asdict().items()},
            "T": self.inputs[0].dtype,
            "TILE": self.tile,
            "BACKWARD": self.backward,
            "CHANNELS_LAST": self.channels_last,
            "LANES": self.lanes,
            "VEC": self.vec,
            "RUN": self._run(self.inputs, width // stride if self.backward else width * stride),
            "OUT_RUN": self.out_run,
            "STEP": max(steps) if len(steps) == 1 and 0 < max(steps) <= self.results[0].shape[1] else 0,
            "UNROLLED": unrolled,
        }

    def launch(self, *, channel_a_block: bool = False) -> tuple[Params, int, int]:
        """The `Stencil` parameter, the blocks across the channels, and the blocks that cover the tiles."""
        batch, channels, *size = self.results[0].shape
        by_block = self.channels_last or channel_a_block
        counts = [batch, 1 if by_block else channels, *map(ceil_div, size, self.tile)]
        across = ceil_div(channels, self.lanes * self.vec) if by_block else 1
        params: Params = {
            "tiles": prod(counts),
            "channels": channels,
            "channel_blocks": across,
            "counts": counts,
            "inputs": self.inputs[0].shape[2:],
            "results": size,
        }
        return params, across, ceil_div(prod(counts), self.threads // self.lanes)


def tilings(
    window: Window, inputs: Sequence[Spec], results: Sequence[Spec], shapes: Shapes, *, backward: bool = False
) -> Iterator[Tiling]:
    """The distinct tilings that `shapes` come to for these arrays. Some may not fit."""
    inputs, results = tuple(map(as_volume, inputs)), tuple(map(as_volume, results))
    arrays = (*inputs, *results)
    channels_last = all(spec.strides[1] == 1 for spec in arrays) and results[0].shape[1] > 1
    widest = min(run_length(spec, spec.shape, spec.strides, 1) for spec in arrays)
    options = shapes.channels_last if channels_last else shapes.planar
    found = {}
    for vec, height, width in options:
        # A taller tile pays only where windows share rows.
        tile: Shape = (1, height if window.span(1) > window.stride[1] else 1, width)
        if backward:
            tile = (*map(lcm, tile[:2], window.stride), lcm(width, window.stride[2]))
        tiling = Tiling(window, backward, inputs, results, channels_last, min(vec, widest), tile)
        found[tiling.name] = tiling
    return iter(found.values())


class Shapes(NamedTuple):
    """A thread's channels, rows and columns to try for each layout, the likely fastest first."""

    channels_last: Sequence[tuple[int, int, int]]
    planar: Sequence[tuple[int, int, int]]
