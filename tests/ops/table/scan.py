"""Running sums and products, sorting and sampling. What is random is in `test_reductions.py`."""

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

X = array(2, 3, fill=positive)
SPECIAL = among(np.inf, -np.inf, np.nan, -np.nan, 0.0, -0.0, 1, -1, 1e-40)


def stable_topk(x, k, dim=-1, largest=True, sorted=True):
    """PyTorch's own leaves the order of equal elements open."""
    results = torch.sort(x, dim=dim, descending=largest, stable=True)
    return tuple(result.narrow(dim, 0, k) if x.ndim else result for result in results)


def stable_sort(x, dim=-1, descending=False, stable=False):
    return tuple(torch.sort(x, dim=dim, descending=descending, stable=True))


def all_bits(rng, shape, dtype):
    """Every digit of the keys varies."""
    if dtype.is_floating_point:
        return rng.standard_normal(shape) * 2.0 ** rng.integers(-12, 12, shape)
    return rng.integers(-(2**63), 2**63, shape) if dtype is not cb.bool else rng.integers(0, 2, shape)


def powers_of_two(rng, shape, dtype):
    """They multiply exactly, and stay in range."""
    exponents = np.diff(rng.integers(-3, 4, shape), prepend=0)
    return rng.choice([-1, 1], shape) * 2.0**exponents


def rising(rng, shape, dtype):
    return np.arange(np.prod(shape)).reshape(shape) / 8


def every_256th(rng, shape, dtype):
    """The best all fall to a few threads, which is the worst case for the prefilter."""
    return rng.random(shape) - np.arange(shape[-1]) % 256


RECORDS = [
    Record(
        "cumsum",
        [
            call(array(6, 80), 1).in_every_layout(cb.float16),
            call(array(20011), 0),
            call(array(40000), -1).also_in(cb.bfloat16, cb.int32),
            call(array(9, 2052), 1),
            call(array(130, 600), 1),
            call(array(300, 3), 1),
            call(array(700, 40), 0).also_in(cb.bfloat16),
            call(array(3000, 3), 0),
            call(nhwc(2, 3, 4, 5), 2),
            call(array(6, 80), 1, dtype=cb.float64),
            call(array(6, 80, fill=positive), 1, dtype=cb.int32),
            call(array(6, 80, fill=among(np.inf, -np.inf, *range(40))), 1).only_in(cb.float32),
            call(array(), 0),
            call(array(3, 0), 1),
        ],
        [
            (call(X, 2), IndexError, "dim 2 is out of range"),
            (call(X, 0, dtype=cb.bool), TypeError, "a running sum cannot be bool"),
        ],
        EVERY_DTYPE,
        sums=True,
    ),
    Record(
        "topk",
        [
            call(array(3, 100), 7).in_every_layout(),
            call(array(30, 8, fill=tied), 2, sorted=False),
            call(array(70, 3, 2, fill=tied), 70, 0, False),
            call(array(2, 300, fill=SPECIAL), 300).only_in(cb.float32, cb.float64),
            call(array(2, 300, fill=SPECIAL), 300, largest=False).only_in(cb.float32),
            # Prefiltered.
            call(array(2, 8195), 50).also_in(cb.bfloat16, cb.int64),
            call(array(4100, fill=rising), 128),
            call(array(4100, fill=every_256th), 128),
            call(array(600, fill=tied), 1),
            call(array(135000), 3),
            # Sorted whole.
            call(array(2, 2100, fill=tied), 2100).also_in(cb.float64),
            call(array(17000), 200),
            call(array(), 1),
            call(array(3, 4), 0),
            call(array(0, 4), 2),
        ],
        [
            (call(X, 4), ValueError, "k must be from 0 to the dimension's size, 3, got 4"),
            (call(X, -1), ValueError, "got -1"),
            (call(X, 1.0), TypeError, "k must be an integer"),
            (call(X, 1, 2), IndexError, "dim 2 is out of range"),
        ],
        NUMBERS,
        reference=stable_topk,
    ),
    Record(
        "multinomial",
        [
            call(array(6, 1, fill=positive), 4, True),
            call(array(1, fill=positive), 1),
            call(array(0, 3), 2),
        ],
        [
            (call(X, 0), ValueError, "num_samples must be positive, got 0"),
            (call(X, 4), ValueError, "cannot draw 4 distinct indices from rows of 3"),
            (call(array(2, 0), 4, True), ValueError, "from rows of 0"),
            (call(array(2, 3, 4), 1), ValueError, "input must have 1 or 2 dimensions"),
        ],
        differentiable=False,
    ),
    Record(
        "cumprod",
        [
            call(array(6, 5, fill=positive), 1),
            call(array(40, 9, fill=among(0, *[0.5, 1, -1.5, 2] * 2)), 1).only_in(cb.float32, cb.bfloat16),
            call(array(9, 40, fill=among(0.5, 1, -1.5, 2)), 0).only_in(cb.float32),
            call(array(20011, fill=powers_of_two), 0).only_in(cb.float64),
            call(array(3, 600, fill=powers_of_two), 1).only_in(cb.float64),
            call(array(), 0),
            call(array(3, 0), 1),
        ],
        [(call(X, 2), IndexError, "dim 2 is out of range")],
        EVERY_DTYPE,
        sums=True,
    ),
    Record(
        "sort",
        [
            call(array(5, 100, fill=all_bits)),
            call(array(37, 3, fill=tied), descending=True),
            call(nhwc(2, 20, 3, 2, fill=tied), 1),
            call(array(3, 300, fill=SPECIAL), -1, True).only_in(cb.float32, cb.float16),
            # By radix: in a block, and then with look-back.
            call(array(2, 1300, fill=all_bits)).in_every_layout().also_in(cb.int64, cb.int8),
            call(array(2, 9000, fill=all_bits), 1, True).also_in(cb.bfloat16, cb.float64, cb.int16, cb.bool),
            call(array(8200, 2, fill=SPECIAL), 0).only_in(cb.float32),
            call(array()),
            call(array(3, 0)),
        ],
        [(call(X, 2), IndexError, "dim 2 is out of range")],
        EVERY_DTYPE,
        stable_sort,
    ),
    Record(
        "argsort",
        [call(array(5, 100, fill=tied)), call(transposed(7, 5, fill=tied), 0, True, True)],
        dtypes=EVERY_DTYPE,
        reference=lambda *args, **kwargs: stable_sort(*args, **kwargs)[1],
        differentiable=False,
    ),
]
