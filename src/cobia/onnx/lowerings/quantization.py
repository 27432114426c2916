"""Quantising to 8 or 16 bits and back. Sums of integer products are exact."""

from __future__ import annotations

import cobia as cb
from cobia.core.arguments import as_dim
from cobia.core.dtypes import DType
from cobia.core.tensor import Tensor
from cobia.onnx.lowerings.convolution import conv
from cobia.onnx.lowerings.movement import on_axis
from cobia.onnx.lowerings.table import Ints, Precision, rule
from cobia.ops.program import integer_range


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """One for the tensor, for each index of `axis` or for each block along it, to broadcast with `x`."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    axis = as_dim(axis, x.ndim)
    if block_size:
        return cb.index_select(parameter, axis, cb.arange(x.shape[axis], device=x.device) // block_size)
    return on_axis(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter


def _centered(x: Tensor, zero_point: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return x.int() if zero_point is None else x.int() - _spread(zero_point, x, axis, block_size)


def saturated(x: Tensor, zero_point: Tensor | int, dtype: DType) -> Tensor:
    values = integer_range(dtype)
    return cb.clamp(x.float().round() + zero_point, values[0], values[-1]).to(dtype)


@rule("QuantizeLinear", "com.microsoft.QuantizeLinear", precision=Precision.WIDE)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> Tensor:
    precision = precision or scale.dtype
    ratio = x.to(precision) / _spread(scale, x, axis, block_size).to(precision)
    if zero_point is None:
        return saturated(ratio, 0, output_dtype or cb.uint8)
    return saturated(ratio, _spread(zero_point, x, axis, block_size), zero_point.dtype)


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear", precision=Precision.WIDE)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:
    y = _centered(x, zero_point, axis, block_size).float() * _spread(scale, x, axis, block_size).float()
    return y.to(output_dtype or scale.dtype)


@rule("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    return _centered(a, a_zero_point, -2) @ _centered(b, b_zero_point, -1)


@rule("QLinearMatMul", precision=Precision.WIDE)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    y = matmul_integer(a, b, a_zero_point, b_zero_point)
    scale = (
        _spread(a_scale, a, -2).float() * _spread(b_scale, b, -1).float() / _spread(y_scale, y, -2).float()
    )
    return saturated(y * scale, _spread(y_zero_point, y, -2), y_zero_point.dtype)


@rule("ConvInteger")
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    x, w = _centered(x, x_zero_point, 1).double(), _centered(w, w_zero_point, 0).double()
    return (
        conv(x, w, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)
        .round()
        .int()
    )


@rule("QLinearConv", precision=Precision.WIDE)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    y = conv_integer(
        x,
        w,
        x_zero_point,
        w_zero_point,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        pads=pads,
        strides=strides,
    )
    y = y if bias is None else y + on_axis(bias, 1, y.ndim)
    return saturated(y * on_axis(x_scale * w_scale / y_scale, 1, y.ndim), y_zero_point, y_zero_point.dtype)
