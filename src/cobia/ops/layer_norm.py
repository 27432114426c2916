"""Layer and RMS norm: each row by its own statistics."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar, Literal, overload

from cobia.core import dispatch, dtypes
from cobia.core.arguments import as_float, as_ints
from cobia.core.arrays import Array, T, public
from cobia.core.errors import ArgumentError, ArgumentTypeError, TraceError
from cobia.core.layout import Spec, channels_last
from cobia.core.op import Gradients, Op, present, require_floating, require_same_dtype
from cobia.core.tensor import Tensor
from cobia.ops.conversion import convert, delivered
from cobia.ops.images import Ints
from cobia.ops.strides import is_like_channels_last

_EPSILON = {dtypes.float32: 2.0**-23, dtypes.float64: 2.0**-52}


@dataclass(frozen=True)
class RowNorm(Op):
    """`(x - mean) * rstd * weight + bias` along the last dimension. `roles` names its inputs and outputs."""

    eps: float
    about_mean: bool  # Whether the spread is measured from the mean, or from zero.
    center: bool  # Whether the mean is taken off.
    weight: bool
    bias: bool
    statistics: bool = False

    strided_outputs: ClassVar[int] = 1

    @property
    def name(self) -> str:
        return "LayerNorm" if self.about_mean else "RmsNorm"

    @property
    def roles(self) -> tuple[str, ...]:
        inputs = present(x=True, weight=self.weight, bias=self.bias)
        return inputs + present(y=True, mean=self.statistics, rstd=self.statistics)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, given = inputs[0], dict(zip(self.roles, inputs, strict=False))
        require_floating(input=x)
        if not self.eps >= 0:
            raise ArgumentError(f"eps must not be negative, got {self.eps}")
        parameters = {role: given[role] for role in ("weight", "bias") if role in given}
        require_same_dtype(**parameters)
        for role, spec in parameters.items():
            if spec.dtype not in (x.dtype, x.dtype.accumulator):
                raise ArgumentTypeError(f"{role} is {spec.dtype}, which does not go with {x.dtype} input")
        statistic = x.fresh((*x.shape[:-1], min(x.shape[-1], 1)), x.dtype.accumulator)
        return x.fresh(), *[statistic, statistic] * self.statistics

    def for_gradient(self, wanted: Sequence[bool]) -> Op:
        return replace(self, statistics=True)

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return [position for position, role in enumerate(self.roles) if role not in ("bias", "y")]

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        dy, *by_statistics = cotangents
        if dy is None or any(cotangent is not None for cotangent in by_statistics):
            raise TraceError("the statistics of a norm have no gradient rule")
        given, wants = (
            dict(zip(self.roles, operands, strict=True)),
            dict(zip(self.roles, wanted, strict=False)),
        )
        bias = given["bias"].dtype if wants.get("bias") else None
        op = RowNormBackward(self, wants.get("weight", False), bias)
        inputs = [dy if role == "dy" else given[role] for role in op.roles[: 4 + self.weight]]
        found = dict(zip(op.roles[len(inputs) :], dispatch.apply_all(op, inputs), strict=True))
        return [found["dx"], *(found.get(f"d_{role}") for role in list(wants)[1:])]


@dataclass(frozen=True)
class RowNormBackward(Op):
    norm: RowNorm
    for_weight: bool
    for_bias: dtypes.DType | None

    @property
    def name(self) -> str:
        return f"{self.norm.name}Backward"

    @property
    def roles(self) -> tuple[str, ...]:
        inputs = present(x=True, dy=True, mean=True, rstd=True, weight=self.norm.weight)
        return inputs + present(dx=True, d_weight=self.for_weight, d_bias=self.for_bias is not None)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x = inputs[0]
        wanted = [inputs[-1].dtype] * self.for_weight + ([self.for_bias] if self.for_bias else [])
        return x.fresh(order=x.order), *(x.fresh(x.shape[-1:], dtype) for dtype in wanted)


@overload
def layer_norm(
    input: Array[T],
    normalized_shape: Ints,
    weight: Array[T] | None = None,
    bias: Array[T] | None = None,
    eps: float = 1e-5,
    *,
    remove_mean: bool = True,
    return_stats: Literal[False] = False,
    out: Array[T] | None = None,
) -> T: ...
@overload
def layer_norm(
    input: Array[T],
    normalized_shape: Ints,
    weight: Array[T] | None = None,
    bias: Array[T] | None = None,
    eps: float = 1e-5,
    *,
    remove_mean: bool = True,
    return_stats: bool,
    out: Array[T] | None = None,
) -> Any: ...
@public
def layer_norm(
    input: Array[Any],
    normalized_shape: Ints,
    weight: Array[Any] | None = None,
    bias: Array[Any] | None = None,
    eps: float = 1e-5,
    *,
    remove_mean: bool = True,
    return_stats: bool = False,
    out: Array[Any] | None = None,
) -> Any:
    """Normalise over the last dimensions. With 16-bit input the parameters may be float32.

    remove_mean: if False, the input is still divided by its standard deviation, but keeps its mean.
    return_stats: return `(result, mean, rstd)`, where rstd is `1 / sqrt(variance + eps)`.
    """
    flags = bool(remove_mean), weight is not None, bias is not None, bool(return_stats)
    return _normalize(RowNorm(as_float(eps, "eps"), True, *flags), input, normalized_shape, weight, bias, out)


@public
def rms_norm(
    input: Array[T],
    normalized_shape: Ints,
    weight: Array[T] | None = None,
    eps: float | None = None,
    *,
    out: Array[T] | None = None,
) -> T:
    """Divide by the root mean square over the last dimensions. `eps` is by default the accumulator's."""
    eps = _EPSILON.get(input.dtype.accumulator, 0) if eps is None else as_float(eps, "eps")
    op = RowNorm(eps, False, False, weight is not None, False)
    y: Tensor = _normalize(op, input, normalized_shape, weight, None, out)
    if input.ndim in (4, 5) and out is None and is_like_channels_last(input.spec):  # Unlike `layer_norm`.
        return convert(y, y.dtype, channels_last(y.ndim))
    return y


def _normalize(
    op: RowNorm, x: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None, out: Tensor | None
) -> Any:
    shape = as_ints(shape, "normalized_shape")
    if not shape or x.shape[-len(shape) :] != shape:
        raise ArgumentError(
            f"normalized_shape {shape} must be the last dimensions of input, which has shape {x.shape}"
        )
    inputs = [x]
    for name, parameter in {"weight": weight, "bias": bias}.items():
        if parameter is not None:
            if parameter.shape != shape:
                raise ArgumentError(f"{name} must have the normalized_shape {shape}, got {parameter.shape}")
            inputs.append(parameter)
    if len(shape) == 1 and not op.statistics:
        return dispatch.apply(op, *inputs, out=out)
    if op.statistics and out is not None:
        raise ArgumentError("out cannot be given with return_stats=True, since there are three results")
    rows = [tensor.reshape(*tensor.shape[: -len(shape)], prod(shape)) for tensor in inputs]
    y, *statistics = dispatch.apply_all(op, rows)
    if statistics:
        return y.reshape(x.shape), *(
            each.reshape(*each.shape, *(1,) * (len(shape) - 1)) for each in statistics
        )
    return delivered(y.reshape(x.shape), out)
