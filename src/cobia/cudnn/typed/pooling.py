"""Pooling."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_int
from typing import Any

from cobia.core.arrays import Array, T
from cobia.core.dtypes import float32
from cobia.core.layout import Shape
from cobia.cudnn import raw
from cobia.cudnn.enums import PoolingMode
from cobia.cudnn.typed.call import Call, Handle
from cobia.cudnn.typed.descriptor import (
    DIMS,
    MAX_SPATIAL,
    Descriptor,
    TensorDescriptor,
    as_sizes,
    invoke,
    require_window_fits,
    spatial,
)


class Pooling(Descriptor):
    """Over 2 spatial dimensions, or 3 if a setting has three integers. `stride` defaults to the window."""

    kind = "Pooling"

    def __init__(
        self,
        mode: PoolingMode | str,
        window: int | Sequence[int],
        *,
        padding: int | Sequence[int] = 0,
        stride: int | Sequence[int] | None = None,
        propagate_nan: bool = True,
    ) -> None:
        super().__init__()
        stride = window if stride is None else stride
        self._window, self._padding, stride = spatial(window=window, padding=padding, stride=stride)
        invoke(
            raw.cudnnSetPoolingNdDescriptor, self, PoolingMode.of(mode), bool(propagate_nan),
            len(stride), self._window, self._padding, stride,
        )  # fmt: skip

    def settings(self) -> dict[str, Any]:
        mode, nan, rank, *sizes = invoke(
            raw.cudnnGetPoolingNdDescriptor, self, MAX_SPATIAL, PoolingMode, bool, c_int, DIMS, DIMS, DIMS
        )
        window, padding, stride = (each[:rank] for each in sizes)
        return {"mode": mode, "window": window, "padding": padding, "stride": stride, "propagate_nan": nan}

    def output_shape(self, x_shape: Sequence[int]) -> Shape:
        x_shape = as_sizes(x_shape, "each size")
        require_window_fits(x_shape, self._window, self._padding)
        x, ndim = TensorDescriptor(x_shape, float32), len(x_shape)
        return tuple(invoke(raw.cudnnGetPoolingNdForwardOutputDim, self, x, ndim, c_int * ndim)[0])

    def forward(
        self, handle: Handle, x: Array[T], *, alpha: float = 1, beta: float = 0, out: Array[T] | None = None
    ) -> T:
        with Call(handle, "Pooling.forward") as call:
            x = call.input("x", x)
            y = call.output(out, self.output_shape(x.shape), beta)
            return call.blend(raw.cudnnPoolingForward, [self], alpha, [x], beta, y)

    def backward(
        self,
        handle: Handle,
        y: Array[T],
        dy: Array[T],
        x: Array[T],
        *,
        alpha: float = 1,
        beta: float = 0,
        out: Array[T] | None = None,
    ) -> T:
        with Call(handle, "Pooling.backward") as call:
            x = call.input("x", x)
            y = call.input("y", y, self.output_shape(x.shape))
            dy = call.input("dy", dy, y.shape)
            dx = call.output(out, x.shape, beta)
            return call.blend(raw.cudnnPoolingBackward, [self], alpha, [y, dy, x], beta, dx)
