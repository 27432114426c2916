"""Whether weights that have been scaled, channel by channel, are still within the range of their dtype."""

from __future__ import annotations

import math

from cobia.core.dtypes import DType
from cobia.ops.program import Value, call, where


def keeps_range(dtype: DType, peak: Value, slope: Value, bias: Value) -> Value:
    """Of a channel whose largest weight has the magnitude `peak`. It is false for any infinity or NaN."""
    scale, shift, tiny = call("abs", slope), call("abs", bias), _smallest_normal(dtype)
    scaled = peak * scale
    # The square roots leave room above: for the input that multiplies the weights, and for the product, which
    # may be rounded before the bias brings it back down.
    ceiling = min(dtype.largest, math.sqrt(dtype.accumulator.largest))
    no_overflow = (scaled <= ceiling) & (shift <= math.sqrt(dtype.largest))
    # While the largest weight is normal, no other is off by more than it is. Trained networks have idle
    # channels that give little but their bias, and those may lose four bits more.
    floor = where(shift >= 64 * tiny, slope.builder.literal(tiny / 16, slope.dtype), tiny)
    no_underflow = (scaled >= floor) | (scale >= 1) | (scale <= 0) | (peak <= 0)
    return no_overflow & no_underflow


def is_normal_or_exact(result: Value, a: Value, b: Value) -> Value:
    """Whether `result`, the product or quotient of `a` and `b`, has lost nothing to underflow."""
    return (call("abs", result) >= _smallest_normal(result.dtype)) | call("eq", a, 0) | call("eq", b, 0)


def _smallest_normal(dtype: DType) -> float:
    return math.ldexp(1, 2 - 2 ** (dtype.exponent - 1))
