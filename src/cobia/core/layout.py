"""Shapes and strides: everything about a tensor but its data. Strides count elements and may be negative."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from cobia.core.device import Device
from cobia.core.dtypes import DType
from cobia.core.errors import ArgumentError

Shape = tuple[int, ...]

MAX_ALIGN = 16  # No kernel gains from more.
MAX_DIMS = 64  # NumPy's limit, which so holds on every device.

_remembered = lru_cache(4096)  # A tuple has nowhere to keep a property's value.


class Spec(NamedTuple):
    """What a plan may assume about an operand. Build one with `strided` or `dense`."""

    shape: Shape
    strides: Shape
    dtype: DType
    device: Device
    align: int  # Of the first element, in bytes.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    @_remembered
    def extent(self) -> tuple[int, int]:
        """The first byte touched and the byte after the last, counted from the first element."""
        if 0 in self.shape:
            return 0, 0
        reach = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + 1
        return low * self.dtype.itemsize, high * self.dtype.itemsize

    @property
    @_remembered
    def order(self) -> Shape:
        """The dimensions, outermost first. Those that memory does not vary along keep their place."""
        moving = self.moving_dims
        ranked = iter(sorted(moving, key=lambda dim: (-abs(self.strides[dim]), -self.shape[dim])))
        return tuple(next(ranked) if dim in moving else dim for dim in range(self.ndim))

    @property
    def moving_dims(self) -> list[int]:
        return [dim for dim, size in enumerate(self.shape) if size > 1 and self.strides[dim]]

    @_remembered
    def has_aligned_rows(self, dim: int, *, ends: bool = False) -> bool:
        """Whether all rows along `dim` start at multiples of `MAX_ALIGN` and, with `ends`, end at such."""
        steps = [self.shape[dim] * ends, *(self.strides[other] for other in self.moving_dims if other != dim)]
        return self.align == MAX_ALIGN and not any(step * self.dtype.itemsize % MAX_ALIGN for step in steps)

    @property
    @_remembered
    def is_contiguous(self) -> bool:
        return self.is_dense_in(range(self.ndim))

    @property
    @_remembered
    def is_channels_last(self) -> bool:
        return self.ndim > 2 and self.is_dense_in(channels_last(self.ndim))

    @property
    @_remembered
    def is_dense(self) -> bool:
        """Whether the elements fill a block of memory, in any order of dimensions."""
        return self.is_dense_in(self.order)

    def is_dense_in(self, order: Iterable[int]) -> bool:
        return self.strides == _normalized(self.shape, dense_strides(self.shape, order))

    @property
    @_remembered
    def overlaps_itself(self) -> bool:
        """Whether two elements may share an address."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return True
            reach += stride * (size - 1)
        return False

    def view(self, shape: Iterable[int], strides: Iterable[int]) -> Spec:
        return strided(shape, strides, self.dtype, self.device, self.align)

    def fresh(
        self,
        shape: Sequence[int] | None = None,
        dtype: DType | None = None,
        order: Iterable[int] | None = None,
    ) -> Spec:
        """A new dense tensor on the same device, contiguous unless `order` says otherwise."""
        return dense(self.shape if shape is None else shape, dtype or self.dtype, self.device, order)

    def permute(self, dims: Sequence[int]) -> Spec:
        return _permuted(self, tuple(dims))

    def unsqueeze(self, dim: int) -> Spec:
        return self.view(
            (*self.shape[:dim], 1, *self.shape[dim:]), (*self.strides[:dim], 0, *self.strides[dim:])
        )

    def broadcast(self, shape: Sequence[int]) -> Spec:
        """The view of `shape` that repeats size-1 and missing dimensions. The shapes must be compatible."""
        kept = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, [0] * (len(shape) - self.ndim) + kept)

    def reshape(self, shape: Sequence[int]) -> Spec | None:
        """The view of the same elements as `shape`, if strides can express one."""
        if self.numel <= 1:
            return self.view(shape, dense_strides(shape))
        sizes, (steps,) = collapse(self.shape, [self.strides])
        runs = list(zip(sizes, steps, strict=True))
        strides = []
        left, step = 1, 0
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, step = runs.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return self.view(shape, reversed(strides))

    def __str__(self) -> str:
        layout = ""
        if not self.is_contiguous:
            layout = " channels-last" if self.is_channels_last else f" strides {self.strides}"
        return f"{self.dtype}{list(self.shape)}{layout}"


def strided(shape: Iterable[int], strides: Iterable[int], dtype: DType, device: Device, align: int) -> Spec:
    shape = tuple(shape)
    if len(shape) > MAX_DIMS:  # Spares each view a call.
        require_ndim(len(shape))
    return Spec(shape, _normalized(shape, strides), dtype, device, align)


@_remembered
def _permuted(spec: Spec, dims: Shape) -> Spec:
    return spec.view([spec.shape[dim] for dim in dims], [spec.strides[dim] for dim in dims])


def require_ndim(ndim: int) -> None:
    """Every Spec is held to this. Call it early where a long shape would make the work before that slow."""
    if ndim > MAX_DIMS:
        raise ArgumentError(f"an array can have at most {MAX_DIMS} dimensions, but this call needs {ndim}")


def dense(shape: Sequence[int], dtype: DType, device: Device, order: Iterable[int] | None = None) -> Spec:
    require_ndim(len(shape))
    return strided(shape, dense_strides(shape, order), dtype, device, MAX_ALIGN)


def alignment(address: int) -> int:
    return min(address & -address or MAX_ALIGN, MAX_ALIGN)


def dense_strides(shape: Sequence[int], order: Iterable[int] | None = None) -> Shape:
    strides = [0] * len(shape)
    step = 1
    for dim in reversed(range(len(shape)) if order is None else list(order)):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def _normalized(shape: Shape, strides: Iterable[int]) -> Shape:
    """Strides that address nothing get one spelling, so that equal layouts have equal specs."""
    if 0 in shape:
        return dense_strides(shape)
    if 1 not in shape:
        return tuple(strides)
    result = list(strides)
    step = 1
    for dim in reversed(range(len(shape))):
        if shape[dim] == 1:
            result[dim] = step
        step = result[dim] * shape[dim]
    return tuple(result)


def channels_last(ndim: int) -> Shape:
    """The order of an (N, C, ...) tensor with the channels innermost."""
    return (0, *range(2, ndim), 1)


def image_order(*specs: Spec) -> Shape:
    """Channels-last or contiguous: whichever the first (N, C, ...) operand that can tell is nearer to."""
    ndim = specs[0].ndim
    for spec in specs:
        moving = spec.moving_dims
        spatial = [abs(spec.strides[dim]) for dim in moving if dim > 1]
        if 1 in moving and spatial:
            return channels_last(ndim) if abs(spec.strides[1]) < min(spatial) else tuple(range(ndim))
    return tuple(range(ndim))


def inverse(permutation: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                raise ArgumentError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
    return tuple(result)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)


def collapse(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """Drop size-1 dimensions and merge neighbours that every operand walks as one. At least one is left."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for dim, size in enumerate(shape):
        if size == 1:
            continue
        if sizes and all(out[-1] == each[dim] * size for out, each in zip(merged, strides, strict=True)):
            size *= sizes.pop()
            for out in merged:
                out.pop()
        sizes.append(size)
        for out, each in zip(merged, strides, strict=True):
            out.append(each[dim])
    return (sizes, merged) if sizes else ([1], [[1] for _ in strides])


def collapse_dims(specs: Sequence[Spec], dims: Sequence[int]) -> tuple[list[int], list[list[int]]]:
    """`collapse` of only these dimensions, in this order."""
    permuted = [spec.permute(dims) for spec in specs]
    return collapse(permuted[0].shape, [spec.strides for spec in permuted])
