"""Moving the pixels of an image to its channels and back: `pixel_shuffle`, `unfold` and their inverses."""

from __future__ import annotations

from math import prod

from cobia.core import dispatch
from cobia.core.arguments import as_int, per_dim
from cobia.core.arrays import Array, T, public
from cobia.core.errors import ArgumentError
from cobia.core.layout import Shape
from cobia.core.op import require_floating
from cobia.core.tensor import Tensor
from cobia.ops.conv import Geometry
from cobia.ops.conversion import delivered, filled
from cobia.ops.creation import arange
from cobia.ops.images import Ints, batched
from cobia.ops.indexed import Lookup
from cobia.ops.indexing import Put, Take
from cobia.ops.movement import merged, pad
from cobia.ops.strides import is_like_channels_last

_PIXELS = Lookup((2, 3))


@public
def pixel_shuffle(input: Array[T], upscale_factor: int, *, out: Array[T] | None = None) -> T:
    """From (..., C r r, H, W) to (..., C, H r, W r)."""
    factor = _factor(input, upscale_factor, "upscale_factor")
    *batch, channels, height, width = input.shape
    if channels % factor**2:
        raise ArgumentError(f"{channels} channels are no multiple of the square of {factor}")
    channels //= factor**2
    view = _reordered(input.reshape(*batch, channels, factor, factor, height, width), (0, 3, 1, 4, 2))
    order = (0, 2, 3, 4, 5, 1) if _is_channels_last(input) else None
    return merged(view, (*batch, channels, height * factor, width * factor), out, order)


@public
def pixel_unshuffle(input: Array[T], downscale_factor: int, *, out: Array[T] | None = None) -> T:
    """From (..., C, H r, W r) to (..., C r r, H, W)."""
    factor = _factor(input, downscale_factor, "downscale_factor")
    *batch, channels, height, width = input.shape
    if height % factor or width % factor:
        raise ArgumentError(f"the height and width must be multiples of {factor}, got {height} and {width}")
    height, width = height // factor, width // factor
    view = _reordered(input.reshape(*batch, channels, height, factor, width, factor), (0, 2, 4, 1, 3))
    order = (0, 4, 5, 1, 2, 3) if _is_channels_last(input) else None
    return merged(view, (*batch, channels * factor**2, height, width), out, order)


def _factor(input: Tensor, value: int, name: str) -> int:
    if input.ndim < 3:
        raise ArgumentError(f"input must have at least 3 dimensions, got shape {input.shape}")
    if (factor := as_int(value, name)) < 1:
        raise ArgumentError(f"{name} must be positive, got {factor}")
    return factor


def _reordered(view: Tensor, last: Shape) -> Tensor:
    first = view.ndim - len(last)
    return view.permute(*range(first), *(first + dim for dim in last))


def _is_channels_last(input: Tensor) -> bool:
    return input.ndim == 4 and is_like_channels_last(input.spec)


class _Blocks:
    """The blocks that a kernel slides over in an image of `size`."""

    def __init__(self, size: Shape, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> None:
        self.kernel, self.padding = per_dim(kernel_size, 2, "kernel_size"), per_dim(padding, 2, "padding")
        if min(self.kernel) < 1:
            raise ArgumentError(f"kernel_size must be positive, got {self.kernel}")
        steps = per_dim(stride, 2, "stride"), per_dim(dilation, 2, "dilation")
        self._geometry = Geometry(steps[0], self.padding, self.padding, steps[1], 1)
        self._geometry.validate()
        self.counts = self._geometry.output_size(size, self.kernel)
        self.padded = tuple(length + 2 * width for length, width in zip(size, self.padding, strict=True))

    def pixels(self, device: str) -> tuple[Tensor, Tensor]:
        """The row and the column in the padded image, by the kernel's row and column and then the block's."""
        numbers, geometry = arange(max(self.padded), device=device), self._geometry
        (down, right), (step_down, step_right) = geometry.dilation, geometry.stride
        shape = (*self.kernel, *self.counts)
        return (
            numbers.view_as(numbers.spec.view(shape, (down, 0, step_down, 0))),
            numbers.view_as(numbers.spec.view(shape, (0, right, 0, step_right))),
        )


@public
def unfold(
    input: Array[T],
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
    *,
    out: Array[T] | None = None,
) -> T:
    """im2col: from (N, C, H, W) to (N, C x the kernel's size, L), with a column for each of the L blocks."""
    spec, added = batched(input.spec, 2)
    require_floating(input=spec)
    image, blocks = input.view_as(spec), _Blocks(spec.shape[2:], kernel_size, dilation, padding, stride)
    if any(blocks.padding):
        image = pad(image, [width for width in reversed(blocks.padding) for _ in range(2)])
    columns = dispatch.apply(Take(_PIXELS, 2), image, *blocks.pixels(input.device))
    shape = (len(image), spec.shape[1] * prod(blocks.kernel), prod(blocks.counts))
    return delivered(columns.reshape(shape[len(added) :]), out)


@public
def fold(
    input: Array[T],
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
    *,
    out: Array[T] | None = None,
) -> T:
    """col2im: adds each column of `input` to an image of `output_size`, where `unfold` would read it."""
    spec, added = batched(input.spec, 1)
    require_floating(input=spec)
    if min(size := per_dim(output_size, 2, "output_size")) < 0:
        raise ArgumentError(f"output_size must not be negative, got {size}")
    blocks, (batch, depth, length) = _Blocks(size, kernel_size, dilation, padding, stride), spec.shape
    if depth % prod(blocks.kernel) or length != prod(blocks.counts):
        raise ArgumentError(
            f"input must have a multiple of {prod(blocks.kernel)} rows, and a column for each of "
            f"{blocks.counts[0]} x {blocks.counts[1]} blocks; got shape {input.shape}"
        )
    planes = (batch, depth // prod(blocks.kernel))
    image = filled(spec.fresh(planes + blocks.padded), 0)
    values = input.reshape(planes + blocks.kernel + blocks.counts)
    rows, columns = blocks.pixels(input.device)
    dispatch.apply(Put(_PIXELS, 2, None, "sum"), image, rows, columns, values, out=image)
    (top, left), (height, width) = blocks.padding, size
    return delivered(image[..., top : top + height, left : left + width].squeeze(added).contiguous(), out)
