"""Matrix products."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from cobia.core import dispatch, dtypes
from cobia.core.arrays import Array, T, public
from cobia.core.errors import ArgumentError, ArgumentTypeError
from cobia.core.layout import Spec, broadcast_shapes
from cobia.core.op import FrontendOp, Gradients, Lowered, Op, require_same_dtype
from cobia.core.tensor import Tensor
from cobia.ops.fused import with_bias


@dataclass(frozen=True)
class Matmul(Op):
    """(..., M, K) by (..., K, N). The leading dimensions broadcast."""

    wide: bool = False  # Leave the result in the accumulator's dtype.

    takes_epilogue: ClassVar[bool] = True

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        a, b = inputs
        if a.dtype is dtypes.bool:
            raise ArgumentTypeError("it is not defined for bool operands")
        shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        return (a.fresh(shape, a.dtype.accumulator if self.wide else a.dtype),)

    def channel_dims(self, inputs: Sequence[Spec]) -> tuple[int, int]:
        return max(spec.ndim for spec in inputs) - 1, inputs[1].ndim - 1

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return [1 - position for position in (0, 1) if wanted[position]]

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        a, b, (cotangent,) = operands[0], operands[1], cotangents
        assert cotangent is not None
        da = _product(cotangent, b.transpose(-1, -2), like=a) if wanted[0] else None
        if wanted[1] and b.ndim == 2:  # Summing over the batch is one longer product.
            rows = prod(a.shape[:-1])
            a, cotangent = a.reshape(rows, b.shape[0]), cotangent.reshape(rows, b.shape[1])
        return [da, _product(a.transpose(-1, -2), cotangent, like=b) if wanted[1] else None]


def _product(a: Tensor, b: Tensor, like: Tensor) -> Tensor:
    """`a @ b`, column-major if `like` is. A weight's gradient is then laid out as the weight is."""
    if abs(like.strides[-2]) >= abs(like.strides[-1]):
        return dispatch.apply(Matmul(), a, b)
    return dispatch.apply(Matmul(), b.transpose(-1, -2), a.transpose(-1, -2)).transpose(-1, -2)


@dataclass(frozen=True)
class Product(FrontendOp):
    """`Matmul`, where either operand may be a vector."""

    def lower(self, *inputs: Spec) -> Lowered:
        a, b = inputs
        require_same_dtype(input=a, other=b)
        if not a.ndim or not b.ndim:
            raise ArgumentError(f"the operands must have at least one dimension, got {a.shape} and {b.shape}")
        inner = b.shape[max(b.ndim - 2, 0)]
        if a.shape[-1] != inner:
            raise ArgumentError(f"cannot multiply {a.shape} by {b.shape}: {a.shape[-1]} is not {inner}")
        last = max(a.ndim, b.ndim, 2) - 1
        added = (last - 1,) * (a.ndim == 1) + (last,) * (b.ndim == 1)
        return Lowered(
            Matmul(), (a if a.ndim > 1 else a.unsqueeze(0), b if b.ndim > 1 else b.unsqueeze(1)), added
        )


@dataclass(frozen=True)
class Linear(FrontendOp):
    def lower(self, *inputs: Spec) -> Lowered:
        x, w, *rest = inputs
        require_same_dtype(**dict(zip(("input", "weight", "bias"), inputs, strict=False)))
        if w.ndim not in (1, 2):
            raise ArgumentError(f"weight must have shape (out_features, in_features), got {w.shape}")
        if x.shape[-1:] != w.shape[-1:]:
            raise ArgumentError(
                f"input of shape {x.shape} does not end in the in_features of weight, {w.shape}"
            )
        bias = rest[0] if rest else None
        if bias is not None and w.ndim == 1:
            bias = bias.unsqueeze(bias.ndim)
        return with_bias(Product().lower(x, w.permute(range(w.ndim)[::-1])), bias)


_PRODUCT, _LINEAR = Product(), Linear()


@public
def matmul(input: Array[T], other: Array[T], *, out: Array[T] | None = None) -> T:
    """The matrix product, with NumPy's rules for vectors and batches."""
    return dispatch.apply(_PRODUCT, input, other, out=out)


@public
def linear(
    input: Array[T], weight: Array[T], bias: Array[T] | None = None, *, out: Array[T] | None = None
) -> T:
    """`input @ weight.T + bias`."""
    if bias is None:
        return dispatch.apply(_LINEAR, input, weight, out=out)
    return dispatch.apply(_LINEAR, input, weight, bias, out=out)
