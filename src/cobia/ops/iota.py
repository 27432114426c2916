"""Index arithmetic in programs: an operand whose elements are their own addresses.

Such an operand has no memory. Its Spec is like any other, so it is sliced, transposed and broadcast by the
code that does that for arrays, and a kernel that loads it computes an offset and touches nothing.
"""

from __future__ import annotations

from cobia.core.dtypes import DType, Kind, int32, int64
from cobia.ops.creation import Arange
from cobia.ops.dropout import Dropout
from cobia.ops.program import Builder, Program, call, parse, where

# Of one byte, so that an address counts elements. Programs cast it to int64 at once.
iota = DType("iota", Kind.INTEGER, 1, digits=63)


def arange_program(op: Arange) -> Program | None:
    """From an element's number. Fractional steps have none: their float64 costs more than a load."""
    builder, start, step = Builder(), parse(op.start), parse(op.step)
    if not isinstance(start, int):
        return None
    value = builder.input(0, iota).to(int64)
    if (start, step) != (0, 1):
        value = builder.number(start, int64) + value * builder.number(step, int64)
    return builder.finish([value.to(op.like.dtype.accumulator).to(op.like.dtype)])


def dropout_program(op: Dropout, dtype: DType) -> Program:
    """From x, the seed, the count of draws, and the element's number in row-major order."""
    builder = Builder()
    x, seed, draws = builder.input(0, dtype).widened(), builder.input(1, int64), builder.input(2, int64)
    word = call("random_word", seed, draws, builder.input(3, iota).to(int64))
    is_kept = (word - 2**31).to(int32) >= builder.number(op.threshold - 2**31, int32)  # One comparison.
    factor = where(is_kept, builder.number(op.scale, dtype), 0)
    return builder.finish([(x * factor).to(dtype)])
