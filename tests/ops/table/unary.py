"""Elementwise functions of one array. They share a kernel, so `neg` takes the awkward shapes for all."""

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
from tests.ops.table.reduce import in_float64

SHAPE = (2, 4, 3, 8)
KINKS = array(64, fill=among(-2, -1, -0.0, 0, 1, 2))
HALVES = array(64, fill=among(-2.5, -1.5, -0.5, -0.25, 0.5, 0.75, 1.5, 2.5, 3, 1025))
EDGES = array(64, fill=among(-4, -3, -1, 0, 2, 3, 6, 7, 1000))
NEAR_ZERO = array(
    64, fill=lambda rng, shape, _: rng.uniform(-1, 1, shape) * 0.5 ** rng.integers(0, 40, shape)
)
NEAR_ONE = array(64, fill=lambda rng, shape, _: 1 - 0.5 ** rng.uniform(1, 24, shape))


def within_one(rng, shape, dtype):
    return rng.uniform(-0.98, 0.98, shape) if dtype.is_floating_point else rng.integers(0, 2, shape)


def wide(rng, shape, dtype):
    return 3 * normal(rng, shape, dtype)


RAMP = [call(array(*SHAPE, fill=wide)), call(EDGES)]


def unary(name, *more, fill=normal, dtypes=EVERY_DTYPE, **fields):
    samples = [call(array(*SHAPE, fill=fill)), *more]
    if cb.float32 in dtypes:
        samples.append(call(array(*SHAPE, fill=extreme)).only_in(*FLOATS))
    return Record(name, samples, dtypes=dtypes, **fields)


RECORDS = [
    unary(
        "neg",
        call(array()),
        call(array(1)),
        call(array(7)),
        call(array(4099)).also_in(cb.float16, cb.uint8, cb.float64),
        call(array(0)),
        call(array(3, 0, 2)),
        call(array(2, 3, 1, 2, 3, 1, 2, 2, 3, order=(8, 0, 7, 1, 6, 2, 5, 3, 4))),
        call(transposed(37, 70)),
        call(array(2, 40, 5, 8)).in_every_layout(cb.float16),
        call(nhwc(2, 19, 3, 11)).in_every_layout(),
        dtypes=NUMBERS,
    ),
    unary("abs", dtypes=NUMBERS),
    unary("square", dtypes=NUMBERS),
    unary("bitwise_not", dtypes=(*INTEGERS, cb.bool)),
    unary("logical_not", fill=tied, differentiable=False),
    *(unary(name, differentiable=False) for name in ("isnan", "isinf", "isfinite")),
    unary("sign", call(KINKS).only_in(*FLOATS)),
    *(unary(name, call(HALVES).only_in(*FLOATS), dtypes=NUMBERS) for name in ("floor", "ceil", "trunc")),
    unary(
        "round",
        call(HALVES).only_in(*FLOATS),
        call(array(64, fill=among(0.125, -0.375, 3.14159, 1e30, 2.5)), decimals=2).only_in(
            cb.float32, cb.bfloat16
        ),
        call(array(64, fill=among(150, 250, -149, 1e4)), decimals=-2).only_in(*FLOATS),
        dtypes=NUMBERS,
        bad=[
            (call(array(3), decimals=39), ValueError, "decimals must be from -38 to 38 for float32"),
            (call(array(3, dtype=cb.int32), decimals=1), TypeError, "floating-point dtype, got int32"),
        ],
    ),
    Record(
        "nan_to_num",
        [call(array(*SHAPE), 1, 2, -3), call(array(*SHAPE, fill=extreme), 0.5, 7, -9).only_in(*FLOATS)],
        [(call(array(3), "0"), TypeError, "nan must be a number")],
        EVERY_DTYPE,
    ),
    unary("reciprocal", fill=positive),
    unary("expm1", call(NEAR_ZERO).only_in(*FLOATS)),
    unary("log1p", call(NEAR_ZERO).only_in(*FLOATS), fill=positive),
    *(unary(name, fill=positive) for name in ("log2", "log10")),
    *(unary(name) for name in ("tan", "atan", "asinh")),
    *(unary(name, reference=in_float64(getattr(torch, name))) for name in ("sinh", "cosh")),
    *(unary(name, fill=within_one) for name in ("asin", "acos", "atanh")),
    unary("acosh", fill=lambda *args: positive(*args) + 1),
    unary("erf", call(NEAR_ZERO).only_in(*FLOATS)),
    unary("erfinv", call(NEAR_ZERO).only_in(*FLOATS), call(NEAR_ONE).only_in(cb.float32), fill=within_one),
    unary("sqrt", fill=positive),
    unary("rsqrt", fill=positive),
    unary("exp"),
    unary("log", fill=positive),
    unary("sin"),
    unary("cos"),
    unary("tanh", reference=torch.tanh),
    unary("sigmoid", reference=torch.sigmoid),
    unary(
        "relu",
        dtypes=NUMBERS,
        bad=[(call(array(3), True, out=array(3)), ValueError, "inplace=True or out, not both")],
    ),
    unary("leaky_relu", call(KINKS, 0.2), call(KINKS, negative_slope=-3), dtypes=FLOATS),
    Record(
        "hardtanh",
        [
            call(array(*SHAPE), 0, 2),
            call(KINKS).only_in(*FLOATS, cb.int32),
            call(array(9, fill=among(np.inf, -np.inf, 6e4)), -0.5, 0.25).only_in(*FLOATS),
        ],
        [
            (call(array(3), 1, 0), ValueError, "must not be greater than max_val"),
            (call(array(3, dtype=cb.uint8)), ValueError, "-1.0 does not fit in uint8"),
        ],
        NUMBERS,
    ),
    Record(
        "elu",
        [call(array(*SHAPE)), call(KINKS, 0.5), call(array(16, fill=among(1000, -1000, -1e-3, np.inf)))],
        [(call(array(3), "1"), TypeError, "alpha must be a number")],
    ),
    unary("silu", dtypes=FLOATS),
    unary("mish", dtypes=FLOATS),
    Record(
        "selu", [call(array(*SHAPE)), call(KINKS), call(array(16, fill=among(1000, -1000, -1e-3, np.inf)))]
    ),
    # PyTorch's own gradient has a sixth in float32.
    Record("hardsigmoid", RAMP, reference=lambda x: torch.nn.functional.relu6(x + 3) / 6),
    Record("hardswish", RAMP),
    Record("relu6", [call(array(*SHAPE)), call(EDGES).only_in(*FLOATS)], dtypes=NUMBERS),
    unary("softplus", call(array(*SHAPE, fill=wide), 2, 5), call(KINKS, -0.5), dtypes=FLOATS),
    Record(
        "prelu",
        [
            call(array(*SHAPE), array(4)),
            call(nhwc(*SHAPE), array(1)),
            call(KINKS, array()),
            call(array(), array(1)),
        ],
        [
            (call(array(*SHAPE), array(8)), ValueError, "weight must have shape (1,) or (4,)"),
            (call(array(3), array(1, dtype=cb.float64)), TypeError, "weight is float64"),
        ],
    ),
    Record(
        "glu",
        [call(array(*SHAPE)), call(nhwc(*SHAPE), 1), call(array(3, 0))],
        [
            (call(array(*SHAPE), 2), ValueError, "two equal halves"),
            (call(array()), ValueError, "two equal halves"),
        ],
    ),
    unary(
        "gelu",
        call(array(*SHAPE), approximate="tanh").also_in(*FLOATS),
        call(array(*SHAPE, fill=extreme), approximate="tanh"),
        dtypes=FLOATS,
        terms=lambda x, **_: x.abs(),  # The reference's 1 + erf(x) cancels in the left tail.
        bad=[(call(array(3), approximate="fast"), ValueError, '"none" or "tanh", got \'fast\'')],
    ),
]
