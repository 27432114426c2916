"""Local response normalisation across channels, and divisive normalisation across space."""

from __future__ import annotations

from ctypes import c_double, c_uint
from typing import Any

from cobia.core.arguments import as_float
from cobia.core.arrays import Array, T
from cobia.core.tensor import Tensor
from cobia.cudnn import raw
from cobia.cudnn.typed.call import Call, Handle, Layout, address, require_ndim
from cobia.cudnn.typed.descriptor import Descriptor, as_size, invoke

_ACROSS_CHANNELS = raw.CUDNN_LRN_CROSS_CHANNEL_DIM1
_GIVEN_MEANS = raw.CUDNN_DIVNORM_PRECOMPUTED_MEANS


class LRN(Descriptor):
    """Divides by (k + scale * the mean square in a window of `size`) ** power."""

    kind = "LRN"

    def __init__(self, size: int = 5, *, scale: float = 1e-4, power: float = 0.75, k: float = 2.0) -> None:
        super().__init__()
        numbers = as_float(scale, "scale"), as_float(power, "power"), as_float(k, "k")
        invoke(raw.cudnnSetLRNDescriptor, self, as_size(size, "size"), *numbers)

    def settings(self) -> dict[str, Any]:
        values = invoke(raw.cudnnGetLRNDescriptor, self, c_uint, c_double, c_double, c_double)
        return dict(zip(("size", "scale", "power", "k"), values, strict=True))

    def forward(
        self, handle: Handle, x: Array[T], *, alpha: float = 1, beta: float = 0, out: Array[T] | None = None
    ) -> T:
        with Call(handle, "LRN.forward") as call:
            x = call.input("x", x)
            require_ndim("x", x, 4, 5)
            y = call.output(out, x.shape, beta)
            return call.blend(raw.cudnnLRNCrossChannelForward, [self, _ACROSS_CHANNELS], alpha, [x], beta, y)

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
        with Call(handle, "LRN.backward") as call:
            y = call.input("y", y)
            require_ndim("y", y, 4, 5)
            inputs = y, call.input("dy", dy, y.shape), call.input("x", x, y.shape)
            dx = call.output(out, y.shape, beta)
            return call.blend(
                raw.cudnnLRNCrossChannelBackward, [self, _ACROSS_CHANNELS], alpha, inputs, beta, dx
            )

    def divisive_forward(
        self,
        handle: Handle,
        x: Array[T],
        means: Array[T] | None = None,
        *,
        alpha: float = 1,
        beta: float = 0,
        out: Array[T] | None = None,
    ) -> T:
        """The window is spatial, and its squares are taken about `means`, which has the shape of `x`."""
        with Call(handle, "LRN.divisive_forward", Layout.CONTIGUOUS) as call:
            x = call.input("x", x)
            require_ndim("x", x, 4, 5)
            means = call.optional("means", means, x.shape)
            y = call.output(out, x.shape, beta)
            first, second = _temporaries(call, x)
            inputs = x, address(means), first, second
            return call.blend(
                raw.cudnnDivisiveNormalizationForward, [self, _GIVEN_MEANS], alpha, inputs, beta, y
            )

    def divisive_backward(
        self, handle: Handle, x: Array[T], dy: Array[T], means: Array[T] | None = None
    ) -> tuple[T, T | None]:
        """The gradients of `x` and of `means`."""
        with Call(handle, "LRN.divisive_backward", Layout.CONTIGUOUS) as call:
            x = call.input("x", x)
            require_ndim("x", x, 4, 5)
            dy, means = call.input("dy", dy, x.shape), call.optional("means", means, x.shape)
            dx, d_means = call.result(x.shape), None if means is None else call.result(x.shape)
            call.launch(
                raw.cudnnDivisiveNormalizationBackward, self, _GIVEN_MEANS, call.factor(1), x, address(means),
                dy.address, *_temporaries(call, x),
                call.factor(0), dx, address(d_means),
            )  # fmt: skip
            return call.leave(dx), call.leave(d_means)


def _temporaries(call: Call, x: Tensor) -> list[int]:
    return [call.scratch(x.spec.nbytes).address for _ in range(2)]
