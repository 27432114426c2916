"""Elementwise functions of one array: mathematics and activations."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Protocol

from cobia.core.arguments import as_float
from cobia.core.arrays import Array, T, public
from cobia.core.dtypes import Kind
from cobia.core.errors import ArgumentError, ArgumentTypeError
from cobia.core.op import require_floating
from cobia.ops.creation import number_of
from cobia.ops.elementwise import Formula, destination, require_in_range
from cobia.ops.program import call, where

_NUMERIC = (Kind.INTEGER, Kind.FLOAT)


if TYPE_CHECKING:  # Types for what the factories below make. mypy holds the two to each other.

    class Unary(Protocol):
        def __call__(self, input: Array[T], *, out: Array[T] | None = None) -> T: ...


def _function(name: str, doc: str, formula: Formula) -> Unary:
    def function(input: Array[T], *, out: Array[T] | None = None) -> T:
        return formula(input, out=out)

    function.__doc__ = doc
    return public(function, name)


def _real(name: str, what: str) -> Unary:
    doc = f"The {what} of each element. Integers give float32."
    return _function(name, doc, Formula(partial(call, name), to_float=True))


neg = _function("neg", "`-input`.", Formula(lambda x: -x, kinds=_NUMERIC))
abs = _function("abs", "The magnitude of each element.", Formula(partial(call, "abs"), kinds=_NUMERIC))
square = _function("square", "`input * input`.", Formula(lambda x: x * x, kinds=_NUMERIC))
bitwise_not = _function(
    "bitwise_not", "`~input`.", Formula(partial(call, "bitwise_not"), kinds=(Kind.BOOL, Kind.INTEGER))
)
sqrt = _real("sqrt", "square root")
rsqrt = _real("rsqrt", "reciprocal of the square root")
exp = _real("exp", "exponential")
log = _real("log", "natural logarithm")
sin = _real("sin", "sine")
cos = _real("cos", "cosine")
tanh = _real("tanh", "hyperbolic tangent")
sigmoid = _real("sigmoid", "logistic function")

_RELU = Formula(partial(call, "relu"), kinds=_NUMERIC)
_LEAKY_RELU = Formula(lambda x, slope: where(x > 0, x, x * slope), kinds=[Kind.FLOAT])
# Unlike `clamp`, it has no gradient at its bounds.
_HARDTANH = Formula(
    lambda x, low, high: where(x <= low, low, where(x >= high, high, x)), kinds=_NUMERIC, selects=True
)
# The side that is not taken must stay finite, or its gradient would be 0 * inf.
_ELU = Formula(
    lambda x, alpha: where(x <= 0, alpha * call("expm1", where(x <= 0, x, 0)), x), kinds=[Kind.FLOAT]
)
_SILU = Formula(partial(call, "silu"), kinds=[Kind.FLOAT])
_GELU = {
    "none": Formula(partial(call, "gelu"), kinds=[Kind.FLOAT]),
    "tanh": Formula(partial(call, "gelu_tanh"), kinds=[Kind.FLOAT]),
}


@public
def relu(input: Array[T], inplace: bool = False, *, out: Array[T] | None = None) -> T:
    """`max(input, 0)`. NaN stays NaN."""
    return _RELU(input, out=destination(input, inplace, out))


@public
def leaky_relu(
    input: Array[T], negative_slope: float = 0.01, inplace: bool = False, *, out: Array[T] | None = None
) -> T:
    """`input` where it is positive, and `input * negative_slope` elsewhere."""
    require_floating(input=input.spec)
    slope = as_float(negative_slope, "negative_slope")
    return _LEAKY_RELU(input, slope, out=destination(input, inplace, out))


@public
def hardtanh(
    input: Array[T],
    min_val: float = -1.0,
    max_val: float = 1.0,
    inplace: bool = False,
    *,
    out: Array[T] | None = None,
) -> T:
    """`input`, kept between `min_val` and `max_val`."""
    low, high = number_of(min_val, "min_val"), number_of(max_val, "max_val")
    if low > high:
        raise ArgumentError(f"min_val must not be greater than max_val, got {low} and {high}")
    if not input.dtype.is_floating_point:
        if input.dtype.kind is Kind.BOOL:
            raise ArgumentTypeError("it is not defined for bool operands")
        require_in_range(low, input.dtype, input.dtype)
        require_in_range(high, input.dtype, input.dtype)
        low, high = int(low), int(high)  # The bounds do not promote the result.
    return _HARDTANH(input, low, high, out=destination(input, inplace, out))


@public
def elu(input: Array[T], alpha: float = 1.0, inplace: bool = False, *, out: Array[T] | None = None) -> T:
    """`input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    require_floating(input=input.spec)
    return _ELU(input, as_float(alpha, "alpha"), out=destination(input, inplace, out))


@public
def silu(input: Array[T], inplace: bool = False, *, out: Array[T] | None = None) -> T:
    """`input * sigmoid(input)`."""
    return _SILU(input, out=destination(input, inplace, out))


@public
def gelu(input: Array[T], approximate: str = "none", *, out: Array[T] | None = None) -> T:
    """`input` times the normal distribution function at `input`, exact or by its "tanh" approximation."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f'approximate must be "none" or "tanh", got {approximate!r}')
    return _GELU[approximate](input, out=out)
