"""Batch normalisation.

Parameters and statistics have the shape (C,), or x.shape[1:] in the mode "per_activation". For 16-bit data
they are float32.
"""

from __future__ import annotations

from typing import Any

from cobia.core.arguments import as_float
from cobia.core.arrays import Array, T
from cobia.core.errors import ArgumentError
from cobia.core.tensor import Tensor
from cobia.cudnn import raw
from cobia.cudnn.enums import BatchNormMode
from cobia.cudnn.typed.call import Call, Handle, Layout, require_ndim
from cobia.cudnn.typed.descriptor import TensorDescriptor, invoke


class _Parameters:
    """Validates `x`, and then the arrays that share one descriptor which cuDNN derives from it."""

    def __init__(self, call: Call, x: Array[Any], mode: BatchNormMode | str, epsilon: float) -> None:
        self.mode, self.epsilon = BatchNormMode.of(mode), as_float(epsilon, "epsilon")
        if not self.epsilon >= raw.CUDNN_BN_MIN_EPSILON:
            raise ArgumentError(f"epsilon must not be negative, got {epsilon}")
        each = self.mode is BatchNormMode.PER_ACTIVATION
        if each:
            call.layout = Layout.CONTIGUOUS  # Like the parameters.
        self.x = call.input("x", x)
        require_ndim("x", self.x, 2, 5)
        self._call, self._shape = call, self.x.shape[1 : None if each else 2]
        self.descriptor = TensorDescriptor._blank()
        invoke(raw.cudnnDeriveBNTensorDescriptor, self.descriptor, call.describe(self.x.spec), self.mode)

    def inputs(self, written: bool = False, **arrays: object) -> list[int]:
        rules = self._shape, self.x.dtype.accumulator, Layout.CONTIGUOUS
        return [
            self._call.input(name, array, *rules, written=written).address for name, array in arrays.items()
        ]

    def pair(self, written: bool = False, **arrays: object) -> list[int] | list[None]:
        """Both arrays or neither."""
        if all(array is None for array in arrays.values()):
            return [None, None]
        return self.inputs(written, **arrays)

    def result(self) -> Tensor:
        return self._call.result(self._shape, self.x.dtype.accumulator)


def batch_norm_training(
    handle: Handle,
    x: Array[T],
    scale: Array[T],
    bias: Array[T],
    running_mean: Array[T] | None = None,
    running_variance: Array[T] | None = None,
    *,
    momentum: float = 0.1,
    epsilon: float = 1e-5,
    mode: BatchNormMode | str = "spatial",
    alpha: float = 1,
    beta: float = 0,
    out: Array[T] | None = None,
) -> tuple[T, T, T]:
    """The result, and the batch's mean and 1 / sqrt(variance + epsilon). It updates the running two."""
    with Call(handle, "batch_norm_training") as call:
        norm = _Parameters(call, x, mode, epsilon)
        affine = norm.inputs(scale=scale, bias=bias)
        running = norm.pair(True, running_mean=running_mean, running_variance=running_variance)
        y, mean, inverse_std = call.output(out, norm.x.shape, beta), norm.result(), norm.result()
        call.launch(
            raw.cudnnBatchNormalizationForwardTraining, norm.mode, call.factor(alpha), call.factor(beta),
            norm.x, y, norm.descriptor, *affine, as_float(momentum, "momentum"), *running, norm.epsilon,
            mean.address, inverse_std.address,
        )  # fmt: skip
        return call.leave(y), call.leave(mean), call.leave(inverse_std)


def batch_norm_inference(
    handle: Handle,
    x: Array[T],
    scale: Array[T],
    bias: Array[T],
    mean: Array[T],
    variance: Array[T],
    *,
    epsilon: float = 1e-5,
    mode: BatchNormMode | str = "spatial",
    alpha: float = 1,
    beta: float = 0,
    out: Array[T] | None = None,
) -> T:
    with Call(handle, "batch_norm_inference") as call:
        norm = _Parameters(call, x, mode, epsilon)
        parameters = norm.inputs(scale=scale, bias=bias, mean=mean, variance=variance)
        y = call.output(out, norm.x.shape, beta)
        call.launch(
            raw.cudnnBatchNormalizationForwardInference, norm.mode, call.factor(alpha), call.factor(beta),
            norm.x, y, norm.descriptor, *parameters, norm.epsilon,
        )  # fmt: skip
        return call.leave(y)


def batch_norm_backward(
    handle: Handle,
    x: Array[T],
    dy: Array[T],
    scale: Array[T],
    mean: Array[T] | None = None,
    inverse_std: Array[T] | None = None,
    *,
    epsilon: float = 1e-5,
    mode: BatchNormMode | str = "spatial",
    alpha: float = 1,
    beta: float = 0,
    out: Array[T] | None = None,
) -> tuple[T, T, T]:
    """The gradients of x, the scale and the bias, in training. The saved statistics spare it a pass."""
    with Call(handle, "batch_norm_backward") as call:
        norm = _Parameters(call, x, mode, epsilon)
        dy = call.input("dy", dy, norm.x.shape)
        scales, saved = norm.inputs(scale=scale), norm.pair(mean=mean, inverse_std=inverse_std)
        dx, d_scale, d_bias = call.output(out, dy.shape, beta), norm.result(), norm.result()
        call.launch(
            raw.cudnnBatchNormalizationBackward, norm.mode, *map(call.factor, (alpha, beta, 1, 0)),
            norm.x, dy, dx, norm.descriptor, *scales, d_scale.address, d_bias.address, norm.epsilon, *saved,
        )  # fmt: skip
        return call.leave(dx), call.leave(d_scale), call.leave(d_bias)
