"""Reductions. They share a kernel, so `sum` takes the awkward shapes for all."""

import numpy as np
import torch

import cobia as cb
from tests.ops.records import (
    EVERY_DTYPE,
    NUMBERS,
    Record,
    among,
    array,
    call,
    nhwc,
    positive,
    tied,
    transposed,
)

X = array(2, 3)
BAD = [
    (call(X, 2), IndexError, "dim 2 is out of range: it must be in [-2, 1]"),
    (call(X, (0, -2)), ValueError, "a dimension is repeated"),
    (call(X, 0.0), TypeError, "dim must be an integer"),
    (call(X, dtype="complex64"), TypeError, "dtype complex64 is not supported"),
    (call(X, 0, dtype=cb.float32, out=array(3, dtype=cb.float64)), TypeError, "out is float64"),
]
NOTHING_TO_PICK = (call(array(3, 0), 1), IndexError, "no element to pick along dims (1,) of shape (3, 0)")
SPECIAL = among(np.inf, -np.inf, np.nan, 0.0, -0.0, *range(-3, 4))


def near_one(rng, shape, dtype):
    return rng.uniform(0.9, 1.1, shape) if dtype.is_floating_point else rng.integers(1, 3, shape)


def far_from_zero(rng, shape, dtype):
    return 1000 + 10 * rng.standard_normal(shape)


def mostly(usual):
    return lambda rng, shape, dtype: (rng.random(shape) < 1 / max(shape)) != usual


def in_float64(function):
    """PyTorch gives float32 for integers, and computes in it."""
    return lambda x, *args, **kwargs: function(x.double(), *args, **kwargs).to(
        torch.float64 if x.is_floating_point() else torch.float32
    )


def extreme_record(name):
    samples = [
        call(array(6, 40), 1),
        call(array(500, 24, fill=tied), 0, True),
        call(nhwc(2, 3, 4, 5, fill=tied), (0, 2)),
        call(array(60, 4, fill=SPECIAL), 1).only_in(cb.float32),
        call(array(4, 8, fill=among(-(2**63))), 1).only_in(cb.int64),
        call(array(4, 8, fill=among(2**63 - 1)), 1).only_in(cb.int64),
        *(call(array(4, 8, fill=among(end)), 1).only_in(cb.int8) for end in (-128, 127)),
        call(array(0, 3), 1),
        call(array()),
    ]
    return Record(name, samples, [*BAD[:3], NOTHING_TO_PICK], EVERY_DTYPE)


def with_indices(name):
    samples = [
        call(array(6, 40, fill=tied), 1),
        call(nhwc(2, 3, 4, 5), dim=-2, keepdim=True),
        call(array(60, 4, fill=SPECIAL), 1).only_in(cb.float32),
        call(array(6, 40, fill=tied)),
        call(array(6, 40), array(40)),
        call(array(), 0),
    ]
    bad = [BAD[0], BAD[2], NOTHING_TO_PICK, (call(X, 0, out=X), ValueError, "dim gives two results")]
    return Record(name, samples, bad, EVERY_DTYPE)


def position_record(name):
    samples = [
        call(array(6, 40, fill=tied), 1).in_every_layout(cb.bfloat16),
        call(array(2, 20000), -1, True).also_in(cb.bfloat16),
        call(array(20011, fill=tied)),
        call(array(3000, 24, fill=tied), 0).also_in(cb.bfloat16, cb.uint8),
        call(transposed(33, 70, fill=tied)),
        call(array(60, 8, fill=SPECIAL), 1).only_in(cb.float32),
        call(array(8, 60, fill=SPECIAL), 0).only_in(cb.float32),
        call(array(3, 9000, fill=among(np.nan, *range(500))), 1).only_in(cb.float32),
        call(array(60, 4, fill=among(np.inf, -np.inf)), 1).only_in(cb.float32),
        call(array(0, 3), 1),
        call(array()),
    ]
    if name == "argmin":  # The two share all but a comparison.
        samples[0] = call(array(6, 40, fill=tied), 1)
    return Record(name, samples, [*BAD[:3], NOTHING_TO_PICK], NUMBERS, differentiable=False)


def logical_record(name, usual):
    samples = [
        call(array(12, 40, fill=mostly(usual)), 1),
        call(array(3000, 16, fill=mostly(usual)), 0, True).only_in(cb.bool),
        call(array(60, 2, fill=among(np.nan, 0.0, -0.0, 1e-30)), 1).only_in(cb.float32),
        call(array(3, 4, fill=tied), ()),
        call(array(3, 0), 1),
        call(array(3, 4)),
    ]
    return Record(name, samples, BAD[:3], EVERY_DTYPE, differentiable=False)


RECORDS = [
    Record(
        "sum",
        [
            call(array(6, 40), 1).in_every_layout(cb.float16),
            # Inner.
            call(array(300, 3), -1),
            call(array(5, 1000), 1, keepdim=True).also_in(cb.bfloat16),
            call(array(2, 20011), 1).also_in(cb.float16),
            call(array(70001)).also_in(cb.int32, cb.float64),
            # Outer.
            call(array(3, 300), 0),
            call(array(500, 24), 0).also_in(cb.bfloat16, cb.uint8),
            call(array(9001, 3), 0),
            call(transposed(33, 70), 1),
            call(array(4, 50, 6), 1),
            # Mixed.
            call(array(3, 5, 4, 8), (0, 2, 3)).in_every_layout(),
            call(nhwc(3, 16, 4, 5), (0, 2, 3), True).also_in(cb.float16),
            call(array(2, 3, 4, 5, 6), [3, 1]),
            call(nhwc(2, 3, 4, 5), 2, True),
            call(array(3, 4, 5), ()),
            call(array(3, 4), None, True),
            # Next to nothing to add.
            call(array(4, 1, 3), 1),
            call(array(), 0),
            call(array(3, 0), 1).also_in(cb.int64),
            call(array(0, 3), 1),
            call(array(0)),
            # Dtypes and values.
            call(array(6, 40), 1, dtype=cb.float64).also_in(cb.float16, cb.int32),
            call(array(6, 40), 1, dtype=cb.float16),
            call(array(6, 40, fill=positive), 1, dtype=cb.int32),
            call(array(6, 40, fill=among(2**31 - 1)), 1).only_in(cb.int32),
            call(array(6, 40, fill=among(2**53 + 1, 1)), 1).only_in(cb.int64),
            call(array(60, 4, fill=among(np.inf, -np.inf, np.nan, *range(9))), 1).only_in(cb.float32),
        ],
        BAD,
        EVERY_DTYPE,
        sums=True,
    ),
    Record(
        "mean",
        [
            call(array(6, 40), 1),
            call(array(500, 24), 0),
            call(array(70001, fill=positive)).also_in(cb.bfloat16),
            call(array(9001, 3, fill=positive), 0),
            call(nhwc(2, 16, 7, 7), (2, 3), True).also_in(cb.bfloat16),
            call(array(6, 40), 1, dtype=cb.float32).only_in(cb.int64, cb.bool, cb.float16),
            call(array()),
            call(array(3, 0), 1),
            call(array(0, 3), 1),
        ],
        BAD,
        sums=True,
    ),
    Record(
        "prod",
        [
            call(array(6, 16, fill=near_one), 1),
            call(array(24, 8, fill=near_one), 0, True),
            call(array(60, 4, fill=among(0, 0.5, 2, -3)), 1).only_in(cb.float32),
            call(array(3, 4), 1, dtype=cb.float64),
            call(array(3, 4, fill=near_one)),
            call(array(3, 0), 1),
        ],
        BAD,
        EVERY_DTYPE,
    ),
    extreme_record("amax"),
    extreme_record("amin"),
    position_record("argmax"),
    position_record("argmin"),
    logical_record("any", False),
    logical_record("all", True),
    Record(
        "var",
        [
            call(array(6, 40), 1),
            # In float64 the reference itself loses too many digits on these two.
            call(array(20011, fill=far_from_zero)).only_in(cb.float32),
            call(array(3000, 24, fill=far_from_zero), 0, correction=0).only_in(cb.float32, cb.bfloat16),
            call(nhwc(3, 4, 4, 5), (0, 2, 3), False, True),
            call(array(6, 40), 1, correction=0.5),
            call(array(6, 40), False),
        ],
        [*BAD[:3], (call(X, 0, True, correction=1), ValueError, "give unbiased or correction, not both")],
    ),
    Record(
        "logsumexp",
        [
            call(array(6, 40), 1),
            call(array(2, 20000), 1, True),
            call(array(3000, 24), 0),
            call(array(6, 40, fill=far_from_zero), 1).only_in(cb.float64),
            call(array(60, 3, fill=among(np.inf, -np.inf, -np.inf, np.nan, 0, 1)), 1).only_in(cb.float32),
            call(array(3, 0), 1),
        ],
        BAD[:3],
        EVERY_DTYPE,
        reference=in_float64(torch.logsumexp),
    ),
    Record(
        "norm",
        [
            call(array(6, 40), 2, 1),
            call(array(20011)),
            call(array(3, 4, 5), "fro", (0, 2), True),
            call(array(6, 40), dim=1, dtype=cb.float64),
            *(call(array(60, 2, fill=among(-2, 0, 0, 2, 1)), p, 1) for p in (1, 2, np.inf)),
            call(array(500, 24), 1, 0),
            call(array(60, 4, fill=among(np.nan, *range(9))), np.inf, 1).only_in(cb.float32),
            call(array(3, 0), 2, 1),
        ],
        [
            (call(X, 3), ValueError, 'p must be 1, 2, "fro" or inf, got 3'),
            (call(X, "nuc"), ValueError, "got 'nuc'"),
            (call(X, dtype=cb.float16), TypeError, "narrower than the input's float32"),
            (call(array(3, 0), np.inf, 1), IndexError, "no element to pick"),
        ],
    ),
    with_indices("max"),
    with_indices("min"),
    Record(
        "std",
        [
            call(array(6, 40), 1),
            call(nhwc(3, 4, 4, 5), (0, 2, 3), False, True),
            call(array(6, 40, fill=among(-1000, 1000)), 1, correction=0).only_in(
                cb.float16
            ),  # `var` overflows.
            call(array(6, 40, fill=among(3)), 1),
        ],
        BAD[:3],
    ),
    Record(
        "normalize",
        [
            call(array(6, 40)),
            call(nhwc(2, 8, 3, 4), 1),
            call(array(6, 40), np.inf, (0, 1)),
            call(array(6, 40), dim=-1, eps=6.3),
            call(array(6, 40, fill=among(3e4, -2e4))).only_in(cb.float16),  # The norm overflows.
        ],
        [(call(X, 2, 2), IndexError, "dim 2 is out of range"), (call(X, 3), ValueError, "p must be 1, 2")],
    ),
]
