"""Softmax, over the channels or over all but the batch."""

from __future__ import annotations

from cobia.core.arrays import Array, T
from cobia.cudnn import raw
from cobia.cudnn.enums import SoftmaxAlgorithm, SoftmaxMode
from cobia.cudnn.typed.call import Call, Handle, require_ndim


def softmax_forward(
    handle: Handle,
    x: Array[T],
    *,
    algorithm: SoftmaxAlgorithm | str = "accurate",
    mode: SoftmaxMode | str = "channel",
    alpha: float = 1,
    beta: float = 0,
    out: Array[T] | None = None,
) -> T:
    with Call(handle, "softmax_forward") as call:
        settings = SoftmaxAlgorithm.of(algorithm), SoftmaxMode.of(mode)
        x = call.input("x", x)
        require_ndim("x", x, 2, 5)
        y = call.output(out, x.shape, beta)
        return call.blend(raw.cudnnSoftmaxForward, settings, alpha, [x], beta, y)


def softmax_backward(
    handle: Handle,
    y: Array[T],
    dy: Array[T],
    *,
    algorithm: SoftmaxAlgorithm | str = "accurate",
    mode: SoftmaxMode | str = "channel",
    alpha: float = 1,
    beta: float = 0,
    out: Array[T] | None = None,
) -> T:
    with Call(handle, "softmax_backward") as call:
        settings = SoftmaxAlgorithm.of(algorithm), SoftmaxMode.of(mode)
        y = call.input("y", y)
        require_ndim("y", y, 2, 5)
        dy = call.input("dy", dy, y.shape)
        dx = call.output(out, y.shape, beta)
        return call.blend(raw.cudnnSoftmaxBackward, settings, alpha, [y, dy], beta, dx)
