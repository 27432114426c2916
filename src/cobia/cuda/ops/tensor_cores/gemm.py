"""Matrix products and convolutions, restated as the one problem that the kernels on tensor cores solve."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd, prod
from typing import NamedTuple

from cobia.core.layout import MAX_ALIGN, Shape, Spec, channels_last, collapse
from cobia.core.op import Op
from cobia.cuda.ops.tensor_cores.epilogue import Epilogue, broadcast, permuted
from cobia.cuda.plan.kernel import NARROW_LIMIT, ceil_div
from cobia.cuda.plan.params import View
from cobia.cuda.tuning.candidates import Refused
from cobia.ops.conv import Conv, ConvBackwardFilter, Convolution, Geometry

TILE_K = 64  # As in tiles.cuh.
_FEWEST_CHANNELS = 32  # A tap's channels take whole steps, which fewer would leave mostly empty.
_MOST_PHASES = 16
UNALIGNED = f"an operand does not lie in aligned runs of {MAX_ALIGN} bytes"


class Window(NamedTuple):
    """How windows move along one dimension of an image, and which taps of the filter they have."""

    positions: int
    stride: int
    lower: int  # Where the first one starts.
    dilation: int
    taps: range


@dataclass(frozen=True)
class Gemm:
    """Each result is the dot product of a row of `a` with a row of `b`.

    Both are (batch, rows, depth). For a convolution `a` is (images, pixels..., channels), each of its windows
    is a row, and `b` has a matrix for each tap. For a filter gradient the batch is the taps, the depth is the
    windows, and `b` gives only the shape of what is gathered from `b_image`. The epilogue's operands have the
    columns last.
    """

    a: View
    b: View
    epilogue: Epilogue
    windows: Sequence[Window] = ()
    kernel: Shape = ()  # The filter's size, of which the windows may have some taps only.
    splits: int = 1  # Of the depth. The epilogue then gets each split's results.
    sums_batch: bool = False  # The result is one matrix, the sum of the batch's products.
    b_image: View | None = None

    @property
    def image(self) -> View:
        """That has the windows, if there are any."""
        return self.b_image or self.a

    @property
    def gathers_a(self) -> bool:
        return bool(self.windows) and not self.b_image

    @cached_property
    def batch(self) -> int:
        return 1 if self.gathers_a or self.sums_batch else self.a.spec.shape[0]

    @cached_property
    def rows(self) -> int:
        """Of one matrix."""
        return prod(self.epilogue.shape[:-1]) // (self.batch * self.splits)

    @property
    def columns(self) -> int:
        return self.epilogue.shape[-1]

    @cached_property
    def steps(self) -> list[int]:
        """The taps in each dimension, or the products that are summed, and the steps that one takes."""
        taps = [len(window.taps) for window in self.windows if self.gathers_a]
        return [*self.a.spec.shape[: self.sums_batch], *taps, ceil_div(self.b.spec.shape[2], TILE_K)]

    @property
    def intensity(self) -> float:
        """Of a matrix product: its multiplications for each element of the factors and the result."""
        return 1 / (1 / self.rows + 1 / self.columns + 1 / self.b.spec.shape[2])

    @property
    def suits_tma(self) -> bool:
        """TMA needs rows that start at whole runs. It fills in zeros for those that end within one."""
        return lies_in_runs(self.a, ends=False) and lies_in_runs(self.b, ends=False)

    @property
    def step_depth(self) -> int:
        """The least that covers the depth in as few steps. Tensor cores take 16 at a time."""
        return 16 * ceil_div(self.b.spec.shape[2], 16 * self.steps[-1])

    def tiles(self, m: int, n: int) -> tuple[int, int]:
        """How many of m by n results cover one matrix, down and across. They have both halves."""
        return ceil_div(self.rows, m), ceil_div(self.columns * (1 + self.epilogue.halves), n)


def gemms_of(op: Op, factors: Sequence[View], epilogue: Epilogue) -> list[Gemm]:
    """Those that make up `op`, which has no epilogue of its own. It may raise `Refused`."""
    a, b = factors
    if isinstance(op, ConvBackwardFilter):
        found = [_filter_gradient(op, a, b, epilogue)]
    else:
        found = _convolution(op, a, b, epilogue) if isinstance(op, Convolution) else [product(a, b, epilogue)]
    for gemm in found:
        in_runs = [lies_in_runs(factor) for factor in (gemm.a, gemm.b, gemm.image)]  # Or it refuses them.
        if gemm.windows and not is_along_k(gemm.image):
            raise Refused("the image is not channels-last")
        if gemm.windows and not all(in_runs):
            raise Refused(UNALIGNED)
        if max(gemm.rows, *gemm.image.spec.shape, *gemm.a.spec.shape, *gemm.b.spec.shape) >= NARROW_LIMIT:
            raise Refused("a size does not fit in 32 bits")
    return found


def is_along_k(factor: View) -> bool:
    """Whether its depth is contiguous, and not its rows."""
    return _is_along_k(factor.spec)


@lru_cache(256)
def _is_along_k(spec: Spec) -> bool:
    inner = [dim for dim in (spec.ndim - 1, spec.ndim - 2) if spec.strides[dim] == 1]
    is_forwards = all(spec.strides[dim] > 0 or spec.shape[dim] == 1 for dim in range(1, spec.ndim))
    if not inner or not is_forwards or spec.strides[0] < 0:
        raise Refused("a factor is contiguous along neither its rows nor its columns, or is reversed")
    return max(inner, key=lambda dim: spec.shape[dim]) == spec.ndim - 1


def lies_in_runs(factor: View, *, ends: bool = True) -> bool:
    """Whether its rows in memory start, and end, at multiples of 16 bytes, which TMA and cp.async move."""
    return factor.spec.has_aligned_rows(factor.spec.ndim - 2 + is_along_k(factor), ends=ends)


def product(a: View, b: View, epilogue: Epilogue) -> Gemm:
    *batch, _, _ = epilogue.shape
    swap = (*range(len(batch)), len(batch) + 1, len(batch))
    a, b = (broadcast(view, (*batch, *view.spec.shape[-2:])) for view in (a, b))
    b = permuted(b, swap)
    steps = epilogue.operands[-1].spec.strides[-2:] if epilogue.operands else (0, 1)
    if steps[0] == 1 != steps[1] and not (epilogue.halves or epilogue.sums):  # Stores run along the columns.
        a, b, epilogue = b, a, epilogue.permute(swap)

    rows, depth = a.spec.shape[-2:]
    sizes, (a_steps, b_steps) = collapse(batch, [a.spec.strides[:-2], b.spec.strides[:-2]])
    if len(sizes) > 1:
        raise Refused("the batch dimensions do not merge into one")
    tall, (row_steps,) = collapse((*sizes, rows), [(*a_steps, a.spec.strides[-2])])
    if len(tall) == 1 and (sizes == [1] or b_steps == [0]):  # All share `b`, so they are one tall matrix.
        sizes, left = [1], a.spec.view((1, *tall, depth), (0, *row_steps, a.spec.strides[-1]))
    else:
        left = a.spec.view((*sizes, rows, depth), (*a_steps, *a.spec.strides[-2:]))
    right = b.spec.view((*sizes, *b.spec.shape[-2:]), (*b_steps, *b.spec.strides[-2:]))
    return Gemm(View(a.pointer, left), View(b.pointer, right), epilogue)


def _filter_gradient(op: ConvBackwardFilter, x: View, y: View, epilogue: Epilogue) -> Gemm:
    """For each tap, the channels of y by those of x, summed over the pixels."""

    def viewed(view: View, *shape: int) -> View:
        if not (spec := view.spec.reshape(shape)):
            raise Refused("the pixels of an operand are not evenly spaced")
        return View(view.pointer, spec)

    geometry, (batch, outputs, *size), channels = op.geometry, y.spec.shape, x.spec.shape[1]
    epilogue = epilogue.permute((*range(2, x.spec.ndim), 0, 1))
    if geometry.is_pointwise(op.kernel):  # So planar images will do.
        a, b = viewed(y, batch, outputs, prod(size)), viewed(x, batch, channels, prod(size))
        return Gemm(a, b, epilogue, sums_batch=True)
    image, taps, pixels = _as_image(x, prod(op.kernel)), prod(op.kernel), batch * prod(size)
    a = broadcast(
        viewed(permuted(y, (1, 0, *range(2, y.spec.ndim))), outputs, pixels), (taps, outputs, pixels)
    )
    b = View(x.pointer, x.spec.view((taps, channels, pixels), (0, 1, channels)))
    return Gemm(a, b, epilogue, _forward_windows(geometry, size, op.kernel), op.kernel, b_image=image)


def _as_image(view: View, taps: int) -> View:
    if taps > 1 and view.spec.shape[1] < _FEWEST_CHANNELS:
        raise Refused(f"there are fewer than {_FEWEST_CHANNELS} channels")
    if not view.spec.strides[0] and view.spec.shape[0] > 1:
        raise Refused("the images are all one")
    return permuted(view, channels_last(view.spec.ndim))


def _forward_windows(geometry: Geometry, size: Sequence[int], kernel: Shape) -> list[Window]:
    dims = zip(size, geometry.stride, geometry.before, geometry.dilation, kernel, strict=True)
    return [Window(n, stride, -before, dilation, range(taps)) for n, stride, before, dilation, taps in dims]


def _convolution(op: Convolution, image: View, weights: View, epilogue: Epilogue) -> list[Gemm]:
    geometry, order, kernel = op.geometry, channels_last(image.spec.ndim), weights.spec.shape[2:]
    image, epilogue = _as_image(image, prod(kernel)), epilogue.permute(order)
    taps, (tap_steps,) = collapse(kernel, [weights.spec.strides[2:]])
    if len(taps) > 1:
        raise Refused("the filter's taps are not evenly spaced")
    matrix = weights.spec.permute((0, 1) if isinstance(op, Conv) else (1, 0))
    size = epilogue.shape[1:-1]
    is_planar = any(view.spec.strides[-1] != 1 for view in epilogue.operands[-1:])
    if geometry.is_pointwise(kernel) and not is_planar:
        return [product(image, View(weights.pointer, matrix.permute((1, 0))), epilogue)]
    filters = View(weights.pointer, matrix.view((*taps, *matrix.shape), (*tap_steps, *matrix.strides)))
    if isinstance(op, Conv):
        return [Gemm(image, filters, epilogue, _forward_windows(geometry, size, kernel), kernel)]

    # Backwards, pixels a stride apart form a phase: a convolution of stride 1 by some of the taps.
    if prod(geometry.stride) > _MOST_PHASES:
        raise Refused(f"the strides make over {_MOST_PHASES} phases")
    dims = list(zip(size, geometry.stride, geometry.before, geometry.dilation, kernel, strict=True))
    found = []
    for phase in itertools.product(*(range(min(n, stride)) for n, stride, *_ in dims)):
        part = epilogue
        for dim, (first, stride) in enumerate(zip(phase, geometry.stride, strict=True), 1):
            part = part.select(dim, slice(first, None, stride))
        windows = [_phase(first, *each) for first, each in zip(phase, dims, strict=True)]
        found.append(Gemm(image, filters, part, windows, kernel))
    return found


def _phase(first: int, pixels: int, stride: int, before: int, dilation: int, size: int) -> Window:
    """Pixel i takes tap t from (i + before - t dilation) / stride, where that is whole."""
    common = gcd(stride, dilation)
    last = next(
        (t for t in range(size)[::-1][:stride] if (first + before - t * dilation) % stride == 0), None
    )
    if last is None:
        raise Refused("no tap reaches some of the pixels")
    lower = (first + before - last * dilation) // stride
    return Window(
        ceil_div(pixels - first, stride), 1, lower, dilation // common, range(last, -1, -stride // common)
    )
