"""Elementwise functions of two or three operands, with broadcasting and PyTorch's promotion."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol

from cobia.core import dtypes
from cobia.core.arrays import Array, Operand, T, as_number, public
from cobia.core.dtypes import Kind
from cobia.core.errors import ArgumentError, ArgumentTypeError
from cobia.core.tensor import Tensor
from cobia.ops import program
from cobia.ops.elementwise import Formula, require_in_range, result_type
from cobia.ops.program import Number, Value, call, integer_range

_NUMERIC = (Kind.INTEGER, Kind.FLOAT)
_BITS = (Kind.BOOL, Kind.INTEGER)

_ADD = Formula(lambda a, b: a + b)
_ADD_SCALED = Formula(lambda a, b, alpha: a + b * alpha)
_SUB = Formula(lambda a, b: a - b, kinds=_NUMERIC)
_SUB_SCALED = Formula(lambda a, b, alpha: a - b * alpha, kinds=_NUMERIC)
_MUL = Formula(lambda a, b: a * b)
_DIV = Formula(lambda a, b: a / b, to_float=True)
_POW = Formula(partial(call, "pow"), kinds=_NUMERIC)
_MAXIMUM = Formula(partial(call, "maximum"), selects=True)
_MINIMUM = Formula(partial(call, "minimum"), selects=True)
_CLAMP_MIN = Formula(partial(call, "clamp_min"), kinds=_NUMERIC, selects=True)
_CLAMP_MAX = Formula(partial(call, "clamp_max"), kinds=_NUMERIC, selects=True)
_CLAMP = Formula(
    lambda x, low, high: call("clamp_max", call("clamp_min", x, low), high), kinds=_NUMERIC, selects=True
)
_AND = Formula(lambda a, b: a & b, kinds=_BITS)
_OR = Formula(lambda a, b: a | b, kinds=_BITS)
_WHERE = Formula(program.where, selects=True, conditions=1)

# A general power costs about 30 instructions. The exponent stays an operand, since it affects the dtype.
_CHEAP_POWERS: dict[Number, Formula] = {
    2: Formula(lambda x, _: x * x),
    3: Formula(lambda x, _: x * x * x),
    0.5: Formula(lambda x, _: call("sqrt", x)),
    -0.5: Formula(lambda x, _: call("rsqrt", x)),
}


@public
def add(input: Operand[T], other: Operand[T], *, alpha: float = 1, out: Array[T] | None = None) -> T:
    """`input + alpha * other`."""
    if isinstance(alpha, int | float) and alpha == 1:
        return _ADD(input, other, out=out)
    return _ADD_SCALED(input, other, _alpha(alpha, input, other), out=out)


@public
def sub(input: Operand[T], other: Operand[T], *, alpha: float = 1, out: Array[T] | None = None) -> T:
    """`input - alpha * other`."""
    if isinstance(alpha, int | float) and alpha == 1:
        return _SUB(input, other, out=out)
    return _SUB_SCALED(input, other, _alpha(alpha, input, other), out=out)


@public
def mul(input: Operand[T], other: Operand[T], *, out: Array[T] | None = None) -> T:
    """`input * other`."""
    return _MUL(input, other, out=out)


@public
def div(
    input: Operand[T], other: Operand[T], *, rounding_mode: None = None, out: Array[T] | None = None
) -> T:
    """`input / other`. Integers give float32."""
    if rounding_mode is not None:
        raise ArgumentError(f"only true division is supported, not rounding_mode={rounding_mode!r}")
    return _DIV(input, other, out=out)


@public
def pow(input: Operand[T], exponent: Operand[T], *, out: Array[T] | None = None) -> T:
    """`input ** exponent`."""
    if isinstance(exponent, Tensor):
        return _POW(input, exponent, out=out)
    dtype = _common_type(input, exponent)
    if exponent < 0 and not dtype.is_floating_point:
        raise ArgumentError(f"integers cannot be raised to the negative power {exponent}")
    require_in_range(exponent, dtype, dtype)  # Unlike a term or a factor, it cannot wrap harmlessly.
    return _CHEAP_POWERS.get(exponent, _POW)(input, exponent, out=out)


@public
def maximum(input: Operand[T], other: Operand[T], *, out: Array[T] | None = None) -> T:
    """The greater of each pair, or NaN if either is one."""
    return _MAXIMUM(input, other, out=out)


@public
def minimum(input: Operand[T], other: Operand[T], *, out: Array[T] | None = None) -> T:
    """The lesser of each pair, or NaN if either is one."""
    return _MINIMUM(input, other, out=out)


@public
def clamp(
    input: Array[T],
    min: Operand[T] | None = None,
    max: Operand[T] | None = None,
    *,
    out: Array[T] | None = None,
) -> T:
    """`input`, raised to `min` and then lowered to `max`. Either may be left out."""
    if min is None:
        if max is None:
            raise ArgumentError("give min, max or both")
        return _CLAMP_MAX(input, max, out=out)
    return _CLAMP_MIN(input, min, out=out) if max is None else _CLAMP(input, min, max, out=out)


@public
def bitwise_and(input: Operand[T], other: Operand[T], *, out: Array[T] | None = None) -> T:
    """`input & other`."""
    return _AND(input, other, out=out)


@public
def bitwise_or(input: Operand[T], other: Operand[T], *, out: Array[T] | None = None) -> T:
    """`input | other`."""
    return _OR(input, other, out=out)


@public
def where(condition: Array[T], input: Operand[T], other: Operand[T], *, out: Array[T] | None = None) -> T:
    """`input` where `condition` holds, and `other` elsewhere."""
    return _WHERE(condition, input, other, out=out)


if TYPE_CHECKING:  # Types for what the factories below make. mypy holds the two to each other.

    class Comparison(Protocol):
        def __call__(self, input: Array[T], other: Operand[T], *, out: Array[T] | None = None) -> T: ...


def _comparison(name: str, symbol: str, body: Callable[[Value, Value], Value]) -> Comparison:
    formula = Formula(body, selects=True)

    def compare(input: Array[T], other: Operand[T], *, out: Array[T] | None = None) -> T:
        if (
            type(other) is int
            and input.dtype.kind is Kind.INTEGER
            and other not in integer_range(input.dtype)
        ):
            input = input.to(dtypes.int64)  # Wrapping the number would make 300 equal to 44.
        return formula(input, other, out=out)

    compare.__doc__ = f"`input {symbol} other`, as bool."
    return public(compare, name)


lt = _comparison("lt", "<", lambda a, b: a < b)
le = _comparison("le", "<=", lambda a, b: a <= b)
gt = _comparison("gt", ">", lambda a, b: a > b)
ge = _comparison("ge", ">=", lambda a, b: a >= b)
eq = _comparison("eq", "==", partial(call, "eq"))
ne = _comparison("ne", "!=", partial(call, "ne"))


def _common_type(*operands: Tensor | Number) -> dtypes.DType:
    return result_type([operand.spec if isinstance(operand, Tensor) else operand for operand in operands])


def _alpha(alpha: object, *operands: Tensor | Number) -> Number:
    number, dtype = as_number(alpha), _common_type(*operands)
    if number is None or dtypes.kind_of(number) > dtype.kind:
        raise ArgumentTypeError(f"alpha must be a number that {dtype} can hold, got {alpha!r}")
    return number
