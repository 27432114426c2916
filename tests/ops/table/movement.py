"""Masks, movement and RoPE. Functions of lists and of sizes have test files of their own."""

import numpy as np
import torch

import cobia as cb
from tests.ops.records import EVERY_DTYPE, FLOATS, Record, among, array, call, nhwc, transposed

X = array(2, 4, 3, 8)


def mask(*shape):
    return array(*shape, dtype=cb.bool)


def integers(*shape, values):
    return array(*shape, dtype=cb.int64, fill=among(*values))


def causal_mask(input, offset=0, value=-np.inf):
    offset = torch.as_tensor(offset).reshape(-1, *[1] * (input.ndim - 1))
    rows, columns = map(torch.arange, input.shape[-2:])
    return input.masked_fill(columns > rows[:, None] + offset, value)


def rope(input, cos, sin, position=0, interleaved=False, combine=torch.sub):
    length, pairs = input.shape[-2], cos.shape[-1]
    rows = torch.as_tensor(position).reshape(-1, 1) + torch.arange(length)
    cos, sin = (t[rows] if t.ndim == 2 else t[torch.arange(len(t))[:, None], rows] for t in (cos, sin))
    cos, sin = (t.reshape(len(t), *[1] * (input.ndim - 3), length, pairs) for t in (cos, sin))
    turned, rest = input[..., : 2 * pairs], input[..., 2 * pairs :]
    a, b = (
        (turned[..., ::2], turned[..., 1::2]) if interleaved else (turned[..., :pairs], turned[..., pairs:])
    )
    halves = torch.stack([combine(a * cos, b * sin), b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([halves.reshape(turned.shape), rest], -1)


def rope_terms(input, cos, sin, *args, **kwargs):
    return rope(input.abs(), cos.abs(), sin.abs(), *args, **kwargs, combine=torch.add)


def triangle(name):
    samples = [call(X), call(array(5, 7), 2), call(transposed(7, 5), -1), call(array(3, 0)), call(X, 2**40)]
    return Record(name, samples, [(call(array(3)), ValueError, "at least 2 dimensions")], EVERY_DTYPE)


TABLE, HEADS = array(9, 8), array(2, 3, 4, 16)
WIDE_TABLE = array(9, 8, dtype=cb.float32)

RECORDS = [
    Record(
        "masked_fill",
        [
            call(X, mask(2, 4, 3, 8), 1),
            call(X, mask(3, 1), -np.inf).only_in(*FLOATS),
            call(X, mask(8), 2.5).only_in(cb.int32),
            call(array(8), mask(3, 8), array()),
        ],
        [
            (call(X, X, 0), TypeError, "mask must be a bool array"),
            (call(X, mask(8), array(8)), ValueError, "value must have no dimensions"),
            (call(array(8, dtype=cb.int32), mask(8), np.inf), ValueError, "inf does not fit in int32"),
        ],
        EVERY_DTYPE,
    ),
    triangle("tril"),
    triangle("triu"),
    Record(
        "causal_mask",
        [
            call(X),
            call(array(3, 7), 4, -5.0),
            call(X, integers(values=[2])),
            call(array(5, 2, 3, 8), integers(5, values=[-1, 0, 3, 2**40])),
        ],
        [
            (call(X, 0.5), TypeError, "offset must be an integer"),
            (call(X, array()), TypeError, "offset must hold integers"),
            (call(X, integers(3, values=[0])), ValueError, "one for each row of the batch"),
        ],
        reference=causal_mask,
    ),
    Record(
        "flip",
        [call(X, [-1]), call(array(37), [0]), call(nhwc(2, 4, 3, 8), [0, 1, 2]), call(array(8, 2), [1])],
        [(call(X, [1, 1]), ValueError, "repeated"), (call(X, [4]), IndexError, "out of range")],
        EVERY_DTYPE,
    ),
    Record(
        "pad",
        [
            call(X, (1, 2, 0, 1)),
            call(X, (-2, 3, 1, -1, 0, 0, 1, 0), value=1),
            call(array(0, 3), (1, 1, 2, 0)),
            call(X, ()),
            *(
                sample.only_in(cb.float32)
                for mode in ("reflect", "replicate", "circular")
                for sample in (call(nhwc(2, 4, 3, 8), (7, 2, 1, 2), mode), call(array(2, 8), (-3, 4), mode))
            ),
        ],
        [
            (call(X, (1,)), ValueError, "pairs of widths"),
            (call(X, (1, 1), "wrap"), ValueError, "got 'wrap'"),
            (call(X, (8, 0), "reflect"), ValueError, "too small to reflect"),
            (call(X, (9, 0), "circular"), ValueError, "wrap around a size of 8 more than once"),
            (call(X, (1, 1), "reflect", 2), ValueError, "takes no value"),
            (call(X, (-5, -4)), ValueError, "crop more than the size of 8"),
        ],
        EVERY_DTYPE,
    ),
    Record(
        "rope",
        [
            call(HEADS, TABLE, TABLE, 5),
            call(HEADS, TABLE, TABLE, interleaved=True).also_in(cb.bfloat16),
            call(array(2, 3, 4, 16, order=(0, 2, 1, 3)), WIDE_TABLE, WIDE_TABLE).only_in(cb.float32),
            call(HEADS, array(2, 9, 8), array(2, 9, 8), 1),
            call(array(5, 11), array(5, 3), array(5, 3), interleaved=True),
            call(HEADS, TABLE, TABLE, integers(values=[3])),
            call(array(4, 1, 16), TABLE, TABLE, integers(4, values=range(9))),
            call(HEADS, array(2, 9, 8), array(2, 9, 8), integers(2, values=range(6))),
            call(array(2, 0, 16), TABLE, TABLE),
        ],
        [
            (call(HEADS, TABLE, TABLE, 6), IndexError, "positions 6 to 9"),
            (call(HEADS, TABLE, TABLE, -1), IndexError, "positions -1 to 2"),
            (call(array(4, 14), TABLE, TABLE), ValueError, "8 pairs, but input 14 features"),
            (call(HEADS, TABLE, array(8, 8)), ValueError, "must both be (P, R/2)"),
            (call(HEADS, array(3, 9, 8), array(3, 9, 8)), ValueError, "do not match the batch"),
            (
                call(array(4, 16, dtype=cb.float64), TABLE, array(9, 8, dtype=cb.float16)),
                TypeError,
                "must match",
            ),
        ],
        reference=rope,
        terms=rope_terms,
    ),
    Record(
        "roll",
        [
            call(X, (1, -10), (2, 3)),
            call(nhwc(2, 4, 3, 8), (1, 2, 4), (1, 1, -1)),
            call(transposed(5, 7), 3),
            call(X, 0, 0),
            call(array(3, 0), 1, 1),
            call(array(), 2),
        ],
        [
            (call(X, (1, 2), 0), ValueError, "a shift for each of dims"),
            (call(X, 1, 4), IndexError, "out of range"),
        ],
        EVERY_DTYPE,
    ),
    Record(
        "tile",
        [
            call(X, (2, 3)),
            call(transposed(3, 4), (2, 1, 2)),
            call(X, ()),
            call(array(), (3,)),
            call(X, (0, 2)),
        ],
        [(call(X, (-1,)), ValueError, "must not be negative")],
        EVERY_DTYPE,
        sums=True,
    ),
    Record(
        "pixel_shuffle",
        [
            call(array(2, 8, 3, 4), 2),
            call(nhwc(2, 18, 2, 3), 3),
            call(array(4, 2, 3), 2),
            call(array(2, 1, 3, 2, 2), 1),
        ],
        [
            (call(X, 3), ValueError, "4 channels are no multiple of the square of 3"),
            (call(X, 0), ValueError, "upscale_factor must be positive"),
            (call(array(4, 4), 2), ValueError, "at least 3 dimensions"),
        ],
        EVERY_DTYPE,
    ),
    Record(
        "pixel_unshuffle",
        [call(array(2, 3, 4, 8), 2), call(nhwc(2, 2, 6, 3), 3), call(array(1, 4, 2), 2)],
        [(call(X, 2), ValueError, "must be multiples of 2, got 3 and 8")],
        EVERY_DTYPE,
    ),
    Record(
        "unfold",
        [
            call(array(2, 3, 5, 6), 3, 1, 1),
            call(nhwc(2, 4, 7, 8), (2, 3), (2, 1), (0, 2), (1, 3)),
            call(array(3, 4, 4), 2, stride=2),
        ],
        [
            (call(X, 4), ValueError, "more than the padded input"),
            (call(X, 0), ValueError, "kernel_size must be positive"),
            (call(X, 2, stride=0), ValueError, "stride must be positive"),
            (call(array(4, 4), 2), ValueError, "input must have 4 dimensions, or 3"),
        ],
        sums=True,
    ),
    Record(
        "fold",
        [
            call(array(2, 27, 30), (5, 6), 3, 1, 1),
            call(transposed(2, 24, 20), (7, 8), (2, 3), (2, 1), (0, 2), (1, 3)),
            call(array(12, 4), 5, 2, stride=2),
        ],
        [
            (call(array(2, 27, 29), (5, 6), 3, 1, 1), ValueError, "a column for each of 5 x 6 blocks"),
            (call(array(2, 26, 30), (5, 6), 3, 1, 1), ValueError, "a multiple of 9 rows"),
        ],
        sums=True,
    ),
]
