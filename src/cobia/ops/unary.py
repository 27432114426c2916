"""Elementwise mathematics on one array."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Protocol

from cobia.core import dtypes
from cobia.core.arguments import as_float, as_int
from cobia.core.arrays import Array, T, public
from cobia.core.errors import ArgumentError
from cobia.core.op import require_floating
from cobia.ops.elementwise import BITS, NUMERIC, Formula
from cobia.ops.program import Value, call, where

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


def _rounding(function: str) -> Formula:
    return Formula(lambda x: call(function, x) if x.dtype.is_floating_point else x, kinds=NUMERIC)


def _sign(x: Value) -> Value:
    return x if x.dtype is dtypes.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _isinf(x: Value) -> Value:
    return call("eq", call("abs", x), math.inf) if x.dtype.is_floating_point else call("ne", x, x)


def _isfinite(x: Value) -> Value:
    return call("abs", x) < math.inf if x.dtype.is_floating_point else call("eq", x, x)


neg = _function("neg", "`-input`.", Formula(lambda x: -x, kinds=NUMERIC))
abs = _function("abs", "The magnitude of each element.", Formula(partial(call, "abs"), kinds=NUMERIC))
sign = _function("sign", "1, -1 or 0, as each element is positive, negative or neither.", Formula(_sign))
square = _function("square", "`input * input`.", Formula(lambda x: x * x, kinds=NUMERIC))
reciprocal = _function("reciprocal", "`1 / input`.", Formula(lambda x: 1 / x, to_float=True))
floor = _function("floor", "Each element, rounded down.", _rounding("floor"))
ceil = _function("ceil", "Each element, rounded up.", _rounding("ceil"))
trunc = _function("trunc", "Each element, rounded towards zero.", _rounding("trunc"))
isnan = _function("isnan", "Whether each element is NaN.", Formula(lambda x: call("ne", x, x)))
isinf = _function("isinf", "Whether each element is infinite.", Formula(_isinf))
isfinite = _function("isfinite", "Whether each element is neither infinite nor NaN.", Formula(_isfinite))
bitwise_not = _function("bitwise_not", "`~input`.", Formula(partial(call, "bitwise_not"), kinds=BITS))
logical_not = _function("logical_not", "Whether each element is zero.", Formula(lambda x: call("eq", x, 0)))
sqrt = _real("sqrt", "square root")
rsqrt = _real("rsqrt", "reciprocal of the square root")
exp = _real("exp", "exponential")
expm1 = _real("expm1", "exponential, less 1,")
log = _real("log", "natural logarithm")
log1p = _real("log1p", "natural logarithm of 1 plus the value")
log2 = _real("log2", "base-2 logarithm")
log10 = _real("log10", "base-10 logarithm")
sin = _real("sin", "sine")
cos = _real("cos", "cosine")
tan = _real("tan", "tangent")
asin = _real("asin", "inverse sine")
acos = _real("acos", "inverse cosine")
atan = _real("atan", "inverse tangent")
sinh = _real("sinh", "hyperbolic sine")
cosh = _real("cosh", "hyperbolic cosine")
tanh = _real("tanh", "hyperbolic tangent")
asinh = _real("asinh", "inverse hyperbolic sine")
acosh = _real("acosh", "inverse hyperbolic cosine")
atanh = _real("atanh", "inverse hyperbolic tangent")
erf = _real("erf", "error function")
erfinv = _real("erfinv", "inverse error function")
sigmoid = _real("sigmoid", "logistic function")


def _round_fraction(x: Value, power: Value) -> Value:
    """What overflows when it is scaled has no such digits."""
    return where(_isinf(x * power), x, call("rint", x * power) / power)


def _nan_to_num(x: Value, nan: Value, posinf: Value, neginf: Value) -> Value:
    return where(_isfinite(x), x, where(x > 0, posinf, where(x < 0, neginf, nan)))


_ROUND = _rounding("rint")
_ROUND_FRACTION = Formula(_round_fraction)
_ROUND_TENS = Formula(lambda x, power: call("rint", x / power) * power)
_NAN_TO_NUM = Formula(_nan_to_num)
_COPY = Formula(lambda x: x)


@public
def round(input: Array[T], *, decimals: int = 0, out: Array[T] | None = None) -> T:
    """Each element, rounded to so many `decimals`, which may be negative. Halves go to the even neighbour."""
    if not (decimals := as_int(decimals, "decimals")):
        return _ROUND(input, out=out)
    require_floating(input=input.spec)
    digits, most = max(decimals, -decimals), int(math.log10(input.dtype.accumulator.largest))
    if digits > most:
        raise ArgumentError(f"decimals must be from {-most} to {most} for {input.dtype}, got {decimals}")
    return (_ROUND_FRACTION if decimals > 0 else _ROUND_TENS)(input, 10.0**digits, out=out)


@public
def nan_to_num(
    input: Array[T],
    nan: float | None = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
    *,
    out: Array[T] | None = None,
) -> T:
    """`input`, with these numbers for NaN and the infinities: by default 0 and the dtype's extremes."""
    if not input.dtype.is_floating_point:
        return _COPY(input, out=out)
    largest = input.dtype.largest
    given = {"nan": (nan, 0.0), "posinf": (posinf, largest), "neginf": (neginf, -largest)}
    numbers = [
        default if value is None else as_float(value, name) for name, (value, default) in given.items()
    ]
    return _NAN_TO_NUM(input, *numbers, out=out)
