"""Power-average pooling, fractional max pooling and unpooling, all made of other ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from cobia.core import dispatch, dtypes
from cobia.core.arguments import as_float, as_ints, per_dim, per_dim_scales
from cobia.core.arrays import Array, T, public
from cobia.core.errors import ArgumentError
from cobia.core.layout import Shape
from cobia.core.op import require_floating
from cobia.core.tensor import Tensor
from cobia.ops.binary import where as select
from cobia.ops.conversion import delivered, filled
from cobia.ops.creation import arange
from cobia.ops.elementwise import FLOATS, Formula
from cobia.ops.images import Ints, batched
from cobia.ops.indexing import gather, scatter
from cobia.ops.pool import AvgPool, MaxPool, Sliding, sliding
from cobia.ops.program import Value, call, where
from cobia.ops.random import rand
from cobia.ops.strides import memory_format

if TYPE_CHECKING:  # Types for what the factories below make. mypy holds the two to each other.

    class LpPool(Protocol):
        def __call__(
            self,
            input: Array[T],
            norm_type: float,
            kernel_size: Ints,
            stride: Ints | None = None,
            ceil_mode: bool = False,
            *,
            out: Array[T] | None = None,
        ) -> T: ...

    class FractionalMaxPool(Protocol):
        def __call__(
            self,
            input: Array[Any],
            kernel_size: Ints,
            output_size: Ints | None = None,
            output_ratio: float | Sequence[float] | None = None,
            return_indices: bool = False,
            _random_samples: Array[Any] | None = None,
            *,
            out: Array[Any] | None = None,
        ) -> Any: ...

    class MaxUnpool(Protocol):
        def __call__(
            self,
            input: Array[T],
            indices: Array[T],
            kernel_size: Ints,
            stride: Ints | None = None,
            padding: Ints = 0,
            output_size: Sequence[int] | None = None,
            *,
            out: Array[T] | None = None,
        ) -> T: ...


def _root(mean: Value, taps: Value, exponent: Value) -> Value:
    """At 0 it has no gradient, in place of an infinite one."""
    is_zero = call("eq", mean, 0)
    return where(
        is_zero,
        where(exponent > 0, 0 * mean, math.inf),
        call("pow", where(is_zero, 1, mean * taps), exponent),
    )


_ROOT = Formula(_root, kinds=FLOATS)


def _lp_pool(rank: int) -> LpPool:
    def lp_pool(
        input: Array[T],
        norm_type: float,
        kernel_size: Ints,
        stride: Ints | None = None,
        ceil_mode: bool = False,
        *,
        out: Array[T] | None = None,
    ) -> T:
        """The sum of each window's elements to the power `norm_type`, to the inverse power."""
        require_floating(input=input.spec)
        power, windows = as_float(norm_type, "norm_type"), sliding(rank, kernel_size, stride, 0, 1, ceil_mode)
        if not power:
            raise ArgumentError("norm_type must not be zero")
        if math.isinf(power):
            sign = math.copysign(1, power)
            return delivered(dispatch.apply(MaxPool(windows), abs(input) * sign) * sign, out)
        means = dispatch.apply(AvgPool(windows), input.to(input.dtype.accumulator) ** power)
        return delivered(
            _ROOT(means, math.prod(window.kernel for window in windows), 1 / power), out, input.dtype
        )

    return public(lp_pool, f"lp_pool{rank}d")


def _fractional_max_pool(rank: int) -> FractionalMaxPool:
    def fractional_max_pool(
        input: Array[Any],
        kernel_size: Ints,
        output_size: Ints | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Array[Any] | None = None,
        *,
        out: Array[Any] | None = None,
    ) -> Any:
        """Graham's max pooling, whose windows are spaced at random, in each plane anew, to give any size."""
        if return_indices and out is not None:
            raise ArgumentError("out cannot be given with return_indices=True, since there are two results")
        spec, added = batched(input.spec, rank)
        sizes = _fraction(spec.shape[2:], output_size, output_ratio)
        windows = sliding(rank, kernel_size, 1, 0, 1, False)
        # Every window is pooled, and then some are picked.
        pooled = dispatch.apply_all(
            MaxPool(windows, dtypes.int64 if return_indices else None), [input.view_as(spec)]
        )
        rooms, shape = pooled[0].shape[2:], (*spec.shape[:2], rank)
        if not all(0 < size <= room for size, room in zip(sizes, rooms, strict=True)):
            raise ArgumentError(f"the output's size must be from 1 to {rooms} for this kernel, got {sizes}")
        samples = rand(shape, device=input.device) if _random_samples is None else _random_samples
        if samples.shape != shape:
            raise ArgumentError(f"_random_samples must have shape {shape}, got {samples.shape}")
        places: Any = 0
        for axis, (size, room) in enumerate(zip(sizes, rooms, strict=True)):
            column = 1 - axis if rank == 2 else axis  # PyTorch's order.
            starts = _starts(samples[..., column, None], size, room)
            places = places * room + starts[..., *[None] * axis, :, *[None] * (rank - 1 - axis)]
        picks = [
            gather(each.flatten(2), 2, places.flatten(2)).reshape(places.shape).squeeze(added)
            for each in pooled
        ]
        return tuple(picks) if return_indices else delivered(picks[0], out)

    return public(fractional_max_pool, f"fractional_max_pool{rank}d")


def _fraction(image: Shape, size: Ints | None, ratio: float | Sequence[float] | None) -> Shape:
    if size is not None:
        return per_dim(size, len(image), "output_size")
    if ratio is None:
        raise ArgumentError("give output_size or output_ratio")
    ratios = per_dim_scales(ratio, len(image), "output_ratio")
    return tuple(int(length * each) for length, each in zip(image, ratios, strict=True))


def _starts(samples: Tensor, size: int, room: int) -> Tensor:
    """Where each of `size` windows starts, among `room` places. The last is at the end."""
    numbers, step = arange(size, device=samples.device), (room - 1) / max(size - 1, 1)
    samples = samples.to(dtypes.float64)
    starts = ((numbers + samples) * step).to(dtypes.int64) - (samples * step).to(dtypes.int64)
    return select(numbers == size - 1, room - 1, starts)


def _max_unpool(rank: int) -> MaxUnpool:
    def max_unpool(
        input: Array[T],
        indices: Array[T],
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        output_size: Sequence[int] | None = None,
        *,
        out: Array[T] | None = None,
    ) -> T:
        """Zeros, with each element of `input` put back where max pooling's `indices` say that it was."""
        spec, added = batched(input.spec, rank)
        require_floating(input=spec)
        if indices.shape != input.shape:
            raise ArgumentError(f"indices must have the shape of input, {input.shape}, got {indices.shape}")
        size = _unpooled(spec.shape[2:], sliding(rank, kernel_size, stride, padding, 1, False), output_size)
        result = filled(spec.fresh(spec.shape[:2] + size, order=memory_format(spec)), 0)
        planes = result.flatten(2)
        scatter(planes, 2, indices.reshape(spec.shape).flatten(2), input.view_as(spec).flatten(2), out=planes)
        return delivered(result.squeeze(added), out)

    return public(max_unpool, f"max_unpool{rank}d")


def _unpooled(pooled: Shape, windows: Sequence[Sliding], wanted: Sequence[int] | None) -> Shape:
    pairs = zip(pooled, windows, strict=True)
    usual = tuple((count - 1) * window.stride + window.kernel - 2 * window.padding for count, window in pairs)
    given = usual if wanted is None else as_ints(wanted, "output_size")
    size = given[-len(usual) :]
    fits = (a >= 0 and abs(a - b) < window.stride for a, b, window in zip(size, usual, windows, strict=True))
    if not 0 <= len(given) - len(usual) <= 2 or not all(fits):
        raise ArgumentError(
            f"output_size must be less than a stride from {usual}, and not negative; got {given}"
        )
    return size


lp_pool1d, lp_pool2d, lp_pool3d = map(_lp_pool, (1, 2, 3))
fractional_max_pool2d, fractional_max_pool3d = map(_fractional_max_pool, (2, 3))
max_unpool1d, max_unpool2d, max_unpool3d = map(_max_unpool, (1, 2, 3))
