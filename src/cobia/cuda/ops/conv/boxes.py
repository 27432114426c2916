"""How the direct convolutions cut images into boxes of pixels, and what each box reads: see `direct.cuh`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from math import gcd, inf, prod
from typing import NamedTuple

from cobia.core.layout import Shape, Spec, dense_strides
from cobia.cuda.plan.kernel import ceil_div, even_shares, run_length
from cobia.cuda.plan.params import Constant, Params
from cobia.ops.conv import Geometry


class Axis(NamedTuple):
    """How windows move along one dimension. The batch is one too."""

    positions: int
    step: int = 1
    phases: Sequence[dict[int, int]] = ({0: 0},)  # For each, how far from position * step its taps read.

    @property
    def lower(self) -> int:
        return min(offset for taps in self.phases for offset in taps.values())

    @property
    def span(self) -> int:
        return max(offset for taps in self.phases for offset in taps.values()) - self.lower + 1


def axes_of(geometry: Geometry, kernel: Shape, result: Spec, *, transposed: bool = False) -> list[Axis]:
    axes = [Axis(result.shape[0])]
    for n, size, stride, before, dilation in zip(
        result.shape[2:], kernel, geometry.stride, geometry.before, geometry.dilation, strict=True
    ):
        shifts = {tap: tap * dilation - before for tap in range(size)}
        if not transposed:
            axes.append(Axis(n, stride, [shifts]))
            continue
        phases = [
            {tap: (phase - shift) // stride for tap, shift in shifts.items() if (phase - shift) % stride == 0}
            for phase in range(stride)
        ]
        axes.append(Axis(ceil_div(n, stride), 1, phases))
    return axes


class Boxes(NamedTuple):
    axes: Sequence[Axis]
    size: Shape
    halo: Shape
    total: int  # How many there are.
    least_capacity: int = 0

    @property
    def capacity(self) -> int:
        """The pixels of a halo, rounded up so that few sizes need a kernel of their own."""
        return max(32 * ceil_div(prod(self.halo), 32), self.least_capacity)

    def phases(self) -> list[list[tuple[Shape, int]]]:
        """The taps of each: their coordinates in the filter, and their offsets from a window's start."""
        along = [
            [[(tap, (at - axis.lower) * pitch) for tap, at in taps.items()] for taps in axis.phases]
            for axis, pitch in zip(self.axes[1:], dense_strides(self.halo)[1:], strict=True)
        ]
        return [
            [(tuple(tap for tap, _ in each), sum(at for _, at in each)) for each in itertools.product(*phase)]
            for phase in itertools.product(*along)
        ]

    def params(self) -> Params:
        return {
            "count": self.total,
            "pixels": prod(self.size),
            "grid": [ceil_div(axis.positions, n) for axis, n in zip(self.axes, self.size, strict=True)],
            "size": self.size,
            "window_steps": [a.step * n for a, n in zip(self.axes, dense_strides(self.halo), strict=True)],
        }

    def image(self, spec: Spec, groups: int) -> Params:
        return {
            "pixels": prod(self.halo),
            "halo": self.halo,
            "steps": [axis.step for axis in self.axes],
            "lower": [axis.lower for axis in self.axes],
            "size": (spec.shape[0], *spec.shape[2:]),
            "strides": (spec.strides[0], *spec.strides[2:]),
            "channels": {
                "group_stride": spec.shape[1] // groups * spec.strides[1],
                "stride": spec.strides[1],
            },
        }

    def without_halo(self) -> Boxes:
        return self._replace(axes=[Axis(axis.positions) for axis in self.axes], halo=self.size)


def best_boxes(axes: Sequence[Axis], pixels: int, *, is_planar: bool, capacity: int = 0) -> Boxes:
    """Of at most so many pixels, those that waste the least: on halos, and on pixels beyond the edges.

    capacity: that of a kernel which is compiled already, and which they are to suit if they can.
    """
    sizes: list[Shape] = [()]
    for axis in reversed(axes[1:]):
        even = even_shares(axis.positions, pixels)
        sizes = [(n, *inner) for inner in sizes for n in even if n * prod(inner) <= pixels]
    sizes = [(min(pixels // prod(plane), axes[0].positions), *plane) for plane in sizes]
    spans = [(axis.step, axis.span) for axis in axes]

    def boxes(size: Shape) -> Boxes:
        halo = tuple((n - 1) * step + span for n, (step, span) in zip(size, spans, strict=True))
        total = prod(ceil_div(a.positions, n) for a, n in zip(axes, size, strict=True))
        return Boxes(axes, size, halo, total, capacity)

    def cost(boxes: Boxes) -> tuple[bool, float, int]:
        width, pitch = boxes.size[-1], boxes.halo[-1]
        # A piece of a row starts and ends within a line of the cache.
        wasted = (16 if is_planar else 2) * (width < axes[-1].positions)
        # Eight pixels that are read together share a bank if a row ends among them.
        conflicts = min((8 - gcd(width, 8)) / width, 1) if pitch > width else 0
        each = pixels * (2 + conflicts) + prod(boxes.halo[:-1]) * (pitch + wasted)
        return capacity not in (0, boxes.capacity), boxes.total * each, boxes.size[0]

    # Branch and bound: smaller boxes are more in number, and their halos cover all positions at the least.
    positions, costs, least = prod(axis.positions for axis in axes), {}, (True, inf)
    for size in sorted(sizes, key=prod, reverse=True):
        if (False, positions * (2 * pixels / prod(size) + 1)) > least:
            break
        costs[size] = cost(boxes(size))
        least = min(least, costs[size][:2])
    return boxes(min((size for size in sizes if size in costs), key=costs.__getitem__))


def access(name: str, spec: Spec, groups: int = 1) -> dict[str, Constant]:
    """The constants by which `load_planes` reads the second dimension of an array."""
    shape = (spec.shape[0], spec.shape[1] // groups, *spec.shape[2:])
    return {
        f"{name}_VEC": run_length(spec, shape, spec.strides, 1),
        f"{name}_INSIDE": spec.strides[1] == 1 < spec.shape[1],
    }
