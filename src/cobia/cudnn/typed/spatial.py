"""The spatial transformer: an affine grid, and bilinear sampling on a grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cobia.core.arrays import Array, T
from cobia.core.dtypes import float32
from cobia.core.errors import ArgumentError
from cobia.core.tensor import Tensor
from cobia.cudnn import raw
from cobia.cudnn.typed.call import Call, Handle, Layout
from cobia.cudnn.typed.descriptor import Descriptor, as_floating, as_sizes, invoke


class SpatialTransformer(Descriptor):
    """For results of `shape` (N, C, H, W). -1 and 1 are the corner pixels' centres, and outside is zero."""

    kind = "SpatialTransformer"

    def __init__(self, shape: Sequence[int], *, dtype: Any = float32) -> None:
        super().__init__()
        self._shape, self._dtype = as_sizes(shape, "each size"), as_floating(dtype)
        if len(self._shape) != 4:
            raise ArgumentError(f"the shape must be (N, C, H, W), got {self._shape}")
        self._theta, self._grid = (self._shape[0], 2, 3), (self._shape[0], *self._shape[2:], 2)
        sampler = raw.CUDNN_SAMPLER_BILINEAR
        invoke(raw.cudnnSetSpatialTransformerNdDescriptor, self, sampler, self._dtype, 4, self._shape)

    def settings(self) -> dict[str, Any]:
        return {"shape": self._shape, "dtype": self._dtype}  # cuDNN has no getter for these.

    def grid_forward(self, handle: Handle, theta: Array[T], *, out: Array[T] | None = None) -> T:
        """From matrices (N, 2, 3) to a grid (N, H, W, 2)."""
        with Call(handle, "SpatialTransformer.grid_forward", Layout.CONTIGUOUS) as call:
            theta, grid = call.input("theta", theta, self._theta, self._dtype), call.output(out, self._grid)
            call.launch(raw.cudnnSpatialTfGridGeneratorForward, self, theta.address, grid.address)
            return call.leave(grid)

    def grid_backward(self, handle: Handle, d_grid: Array[T], *, out: Array[T] | None = None) -> T:
        with Call(handle, "SpatialTransformer.grid_backward", Layout.CONTIGUOUS) as call:
            d_grid = call.input("d_grid", d_grid, self._grid, self._dtype)
            d_theta = call.output(out, self._theta)
            call.launch(raw.cudnnSpatialTfGridGeneratorBackward, self, d_grid.address, d_theta.address)
            return call.leave(d_theta)

    def sampler_forward(
        self,
        handle: Handle,
        x: Array[T],
        grid: Array[T],
        *,
        alpha: float = 1,
        beta: float = 0,
        out: Array[T] | None = None,
    ) -> T:
        with Call(handle, "SpatialTransformer.sampler_forward", Layout.CONTIGUOUS) as call:
            x, grid = self._image(call, x), call.input("grid", grid, self._grid)
            y = call.output(out, self._shape, beta)
            return call.blend(raw.cudnnSpatialTfSamplerForward, [self], alpha, [x, grid.address], beta, y)

    def sampler_backward(self, handle: Handle, x: Array[T], dy: Array[T], grid: Array[T]) -> tuple[T, T]:
        """The gradients of `x` and of `grid`."""
        with Call(handle, "SpatialTransformer.sampler_backward", Layout.CONTIGUOUS) as call:
            x, dy = self._image(call, x), call.input("dy", dy, self._shape)
            grid = call.input("grid", grid, self._grid)
            dx, d_grid = call.result(x.shape), call.result(grid.shape)
            one, zero = call.factor(1), call.factor(0)
            call.launch(
                raw.cudnnSpatialTfSamplerBackward, self, one, x, zero, dx,
                one, dy, grid.address, zero, d_grid.address,
            )  # fmt: skip
            return call.leave(dx), call.leave(d_grid)

    def _image(self, call: Call, array: Array[Any]) -> Tensor:
        x = call.input("x", array, dtype=self._dtype)
        if x.ndim != 4 or x.shape[:2] != self._shape[:2]:
            batch, channels = self._shape[:2]
            raise ArgumentError(f"x must have shape ({batch}, {channels}, H, W), but has {x.shape}")
        return x
