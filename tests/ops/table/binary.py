"""Elementwise functions of several operands. `add` takes the awkward shapes for their one kernel."""

from functools import partial

import numpy as np
import torch

import cobia as cb
from tests.ops.records import (
    EVERY_DTYPE,
    FLOATS,
    INTEGERS,
    NUMBERS,
    Record,
    among,
    array,
    call,
    extreme,
    nhwc,
    normal,
    positive,
    tied,
    transposed,
)

SHAPE = (2, 4, 3, 8)
X = array(*SHAPE)
BITS = (*INTEGERS, cb.bool)
SIGNED = (cb.int32, cb.int64)


def binary(name, *more, fill=normal, dtypes=EVERY_DTYPE, bad=(), **fields):
    samples = [call(array(*SHAPE, fill=fill), array(*SHAPE, fill=fill)), *more]
    if cb.float32 in dtypes:  # Every pair of extreme values.
        samples.append(call(array(16, 1, fill=extreme), array(16, fill=extreme)).only_in(*FLOATS))
    bad = [
        (call(array(2, 3), array(4)), ValueError, "shapes (2, 3) and (4,) do not broadcast"),
        (call(array(3), "1"), TypeError, "must be an array or a number, got str"),
        (call(array(3), 1j), TypeError, "must be an array or a number, got complex"),
        *bad,
    ]
    return Record(name, samples, bad, dtypes, **fields)


def comparison(name):
    beyond_the_dtype = call(array(*SHAPE, fill=among(0, 44, 255)), 300).only_in(cb.uint8)

    def reference(input, other):  # PyTorch would wrap the number.
        return getattr(input if input.is_floating_point() else input.long(), name)(other)

    return binary(name, call(array(*SHAPE, fill=tied), 1), beyond_the_dtype, fill=tied, reference=reference)


def divisors(rng, shape, dtype):
    return positive(rng, shape, dtype) * rng.choice([1, -1 if dtype.signed else 1], shape)


def division(name, reference):
    # A quotient beyond the dtype's digits has no one right answer, and PyTorch gives NaN for its remainder.
    special = among(np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -2, 7)
    samples = [
        call(X, array(*SHAPE, fill=divisors)),
        call(X, 3).also_in(cb.int8),
        call(X, -0.375).only_in(cb.float32),
        call(array(64, 1, fill=special), array(64, fill=special)).only_in(cb.float32, cb.float64),
        call(array(16, fill=among(-(2**31), 2**31 - 1)), array(16, fill=among(-2, 1, 3))).only_in(cb.int32),
    ]
    bad = [
        (call(array(3, dtype=cb.int32), 0), ValueError, "cannot be divided by zero"),
        (call(array(3, dtype=cb.uint8), 300), ValueError, "300 does not fit in uint8"),
    ]
    return Record(name, samples, bad, NUMBERS, reference)


def shift(name):
    counts = among(*range(9), 15, 16, 31, 32, 63, 64, 100)
    samples = [call(X, array(*SHAPE, fill=counts)), call(X, 3), call(X, -1).only_in(cb.int32)]
    return Record(
        name, samples, [(call(array(3, dtype=cb.uint8), 256), ValueError, "does not fit")], INTEGERS
    )


def scaled_terms(input, other, alpha=1):
    """`alpha * other` is rounded before it is added."""
    return torch.as_tensor(other).double().abs() * (alpha != 1) * alpha


def condition(*shape):
    return array(*shape, dtype=cb.bool)


RECORDS = [
    binary(
        "add",
        call(X, 3).also_in(cb.float16, cb.uint8),
        call(X, -0.375).also_in(cb.int32),
        call(X, np.float32(0.5)),
        call(X, X, alpha=2).only_in(cb.float32, cb.bfloat16, cb.int64),
        call(X, array()),
        call(array(), array()),
        call(array(5, 1, 3), array(4, 1)),
        call(array(3, 1031), array(1031)),
        call(array(0, 3), array(3)),
        call(array(1), array(2, 0)),
        call(array(2, 6, 1, 1), nhwc(2, 6, 1, 1)),
        call(nhwc(2, 16, 3, 5), array(16, 1, 1)).also_in(cb.bfloat16),
        call(array(2, 16, 4, 4), array(16, 1, 1)).also_in(cb.bfloat16),
        call(array(45, 67), transposed(45, 67)).also_in(cb.float16, cb.float64, cb.uint8),
        call(transposed(3, 64, 32), array(3, 64, 32)),
        call(nhwc(2, 24, 4, 6), nhwc(2, 24, 4, 6)).in_every_layout(cb.bfloat16),
        terms=scaled_terms,
        bad=[
            (call(1, 2), TypeError, "at least one operand must be an array"),
            (call(array(3, dtype=cb.int32), 2, alpha=0.5), TypeError, "alpha must be a number that int32"),
            (call(array(3), 2, alpha=array(3)), TypeError, "alpha must be a number"),
            (call(array(3, dtype=cb.int64), 2**63), ValueError, "does not fit in int64"),
            (call(array(3), 10**400), ValueError, "does not fit in float64"),
        ],
    ),
    binary(
        "sub",
        call(X, 2),
        call(2.5, X).only_in(cb.float32),
        call(X, X, alpha=0.25).only_in(cb.float32),
        dtypes=NUMBERS,
        terms=scaled_terms,
    ),
    # 1e5 is beyond float16, but the products are not.
    binary("mul", call(X, -2), call(array(*SHAPE, fill=among(0.25, -0.01)), 1e5).only_in(cb.float16)),
    binary(
        "div",
        call(X, 3),
        call(X, 0),
        *(
            call(X, array(*SHAPE, fill=divisors), rounding_mode=mode).only_in(
                cb.float32, cb.bfloat16, cb.int32, cb.uint8
            )
            for mode in ("trunc", "floor")
        ),
        call(X, -7, rounding_mode="trunc").only_in(cb.int64),
        bad=[(call(X, X, rounding_mode="up"), ValueError, 'None, "trunc" or "floor", got \'up\'')],
    ),
    division("floor_divide", partial(torch.div, rounding_mode="floor")),
    division("remainder", torch.remainder),
    division("fmod", torch.fmod),
    binary("atan2", reference=torch.atan2),
    Record(
        "lerp",
        [call(X, X, X), call(X, array(8), 0.25), call(X, X, array(3, 1, fill=among(0, 0.5, 1)))],
        [(call(X, array(8, dtype=cb.float64), 0.5), TypeError, "end is float64")],
        terms=lambda a, b, weight: (a.abs() + b.abs()) * (1 + abs(weight)),
    ),
    binary(
        "pow",
        *(call(X, exponent) for exponent in (0, 2, 3, 5)),
        *(call(array(*SHAPE, fill=positive), exponent).only_in(cb.float32) for exponent in (0.5, -0.5, -1.7)),
        call(2, array(*SHAPE, fill=positive)),
        call(array(*SHAPE, fill=among(-2, -1, 1, 3)), array(*SHAPE, fill=among(-3, -2, 0))).only_in(*SIGNED),
        fill=positive,
        dtypes=NUMBERS,
        bad=[
            (call(array(3, dtype=cb.int32), -1), ValueError, "negative power -1"),
            (call(array(3, dtype=cb.uint8), 256), ValueError, "256 does not fit in uint8"),
        ],
    ),
    binary("maximum"),
    binary("minimum"),
    Record(
        "clamp",
        [
            call(array(*SHAPE, fill=tied), array(8, fill=among(0, 1)), array(3, 1, fill=among(2, 3))),
            call(array(*SHAPE, fill=tied), 1, 2),
            call(X, min=0),
            call(X, max=0.5).only_in(cb.float32, cb.int32),
            call(X, 3, 1),
            call(array(16, 1, fill=extreme), array(16, fill=extreme)).only_in(*FLOATS),
        ],
        [(call(X), ValueError, "give min, max or both")],
        NUMBERS,
    ),
    binary("bitwise_and", call(X, 6), dtypes=BITS),
    binary("bitwise_or", call(X, 6), dtypes=BITS),
    binary("bitwise_xor", call(X, 6), dtypes=BITS),
    *map(shift, ("bitwise_left_shift", "bitwise_right_shift")),
    *(binary(f"logical_{name}", fill=tied, differentiable=False) for name in ("and", "or", "xor")),
    *map(comparison, ("lt", "le", "gt", "ge", "eq", "ne")),
    Record(
        "where",
        [
            call(condition(*SHAPE), X, X),
            call(condition(3, 1), array(2, 1, 5), array(5)),
            call(condition(*SHAPE), X, 0),
            call(condition(*SHAPE), 1.5, -np.inf).only_in(cb.float32),
            call(condition(*SHAPE), array(*SHAPE, fill=extreme), X).only_in(cb.float32),
            call(condition(0), array(0), 1),
            call(condition(6, 32), array(6, 32), 2).in_every_layout(),
        ],
        [
            (call(array(3), array(3), 0), TypeError, "the condition must be a bool array"),
            (call(condition(2), array(3), 0), ValueError, "do not broadcast"),
            (call(condition(3), array(3, dtype=cb.uint8), 300), ValueError, "300 does not fit in uint8"),
        ],
        EVERY_DTYPE,
    ),
]
