"""Convolution. The 16-bit channels-last samples are the ones that reach tensor cores."""

import warnings

import numpy as np
import torch

import cobia as cb
from tests.ops.records import FLOATS, Record, array, bias, call, nhwc

HALVES = (cb.float16, cb.bfloat16)


def conv(rank, *samples):
    name, ones = f"conv{rank}d", (1,) * (rank - 1)

    def reference(*args, **kwargs):
        with warnings.catch_warnings(action="ignore"):  # That "same" with an even kernel costs a copy.
            return getattr(torch, name)(*args, **kwargs)

    x, w = array(2, 4, *ones, 6), array(6, 4, *ones, 3)
    bad = [
        (call(array(6), w), ValueError, f"input must have {rank + 2} dimensions, or {rank + 1}"),
        (call(x, array(6, 4)), ValueError, f"weight must have {rank + 2} dimensions"),
        (call(x, array(6, 4), padding="same"), ValueError, f"weight must have {rank + 2} dimensions"),
        (call(x, array(6, 3, *ones, 3)), ValueError, "needs 3 input channels"),
        (call(x, array(5, 2, *ones, 3), groups=2), ValueError, "groups=2 does not divide the 5 output"),
        (call(x, array(6, 4, *ones, 0)), ValueError, "the kernel must not be empty"),
        (call(x, array(6, 4, *ones, 7), stride=2), ValueError, "more than the padded input"),
        (call(x, w, dilation=3), ValueError, "more than the padded input"),
        (call(x, w, array(5)), ValueError, "bias must have shape (6,)"),
        (call(x, w, array(6, dtype=cb.float64)), TypeError, "bias is float64"),
        (call(x, array(*w.shape, dtype=cb.float16)), TypeError, "input is float32, weight is float16"),
        (call(x, None), TypeError, "weight must be an array, got NoneType"),
        (call(x, w, stride=0), ValueError, "stride must be positive"),
        (call(x, w, stride=1.5), TypeError, "stride must be an integer, got 1.5"),
        (call(x, w, stride=np.ones(4)), TypeError, "stride must be an integer"),
        (call(x, w, stride=(1,) * 4), ValueError, "stride must be one integer or"),
        (call(x, w, dilation=0), ValueError, "dilation must be positive"),
        (call(x, w, padding=-1), ValueError, "padding must not be negative"),
        (call(x, w, padding="full"), ValueError, "got 'full'"),
        (call(x, w, padding="same", stride=2), ValueError, "needs a stride of 1"),
        (call(x, w, groups=0), ValueError, "groups must be positive"),
    ]
    return Record(name, samples, bad, reference=reference, sums=True)


def conv_transpose(rank, *samples):
    name, ones = f"conv_transpose{rank}d", (1,) * (rank - 1)
    x, w = array(2, 4, *ones, 6), array(4, 3, *ones, 3)
    bad = [
        (call(array(6), w), ValueError, f"input must have {rank + 2} dimensions"),
        (call(x, array(4, 3)), ValueError, f"weight must have {rank + 2} dimensions"),
        (call(x, array(5, 3, *ones, 3)), ValueError, "channels"),
        (call(x, w, groups=3), ValueError, "groups=3"),
        (call(x, w, array(4)), ValueError, "bias must have shape (3,)"),
        (call(x, w, stride=0), ValueError, "stride must be positive"),
        (call(x, w, padding=-1), ValueError, "padding must not be negative"),
        (call(x, w, stride=2, output_padding=2), ValueError, "output_padding"),
    ]
    samples = [*samples, call(array(0, 4, *ones, 6), w, bias(3))]
    return Record(name, samples, bad, sums=True)


def _pull_back(dy, x, w, by, stride=1, padding=0, dilation=1, groups=1, transposed=False):
    function = getattr(torch, f"conv{'_transpose' * transposed}{w.ndim - 2}d")
    y = function(x, w, stride=stride, padding=padding, dilation=dilation, groups=groups)
    return torch.autograd.grad(y, by, dy, create_graph=True)[0]


def backward_data(dy, w, shape, *args, **kwargs):
    x = dy.new_zeros(shape).requires_grad_()
    return _pull_back(dy, x, w, x, *args, **kwargs)


def backward_filter(dy, x, shape, *args, **kwargs):
    w = dy.new_zeros(shape).requires_grad_()
    return _pull_back(dy, x, w, w, *args, **kwargs)


def backward_bias(dy, batched=True):
    return dy.sum([dim for dim in range(dy.ndim) if dim != batched])


RECORDS = [
    conv(
        1,
        call(array(2, 8, 19), array(16, 8, 3), bias(16), padding=1),
        call(nhwc(2, 16, 21), nhwc(8, 16, 5), stride=2, padding=2).also_in(cb.float16),
        call(array(3, 11), array(5, 3, 4), bias(5), padding="same", dilation=3),
        call(array(2, 6, 40), array(6, 1, 31), padding=15, groups=6),
        call(array(1, 1, 400), array(7, 1, 10), stride=5),
        call(array(2, 5, 3), array(4, 5, 3), padding="valid"),
        call(nhwc(2, 64, 75), nhwc(1, 64, 3), bias(1), padding=2).also_in(cb.bfloat16),  # A decoder's last.
        call(array(0, 2, 6), array(4, 2, 3)),
    ),
    conv(
        2,
        call(nhwc(2, 16, 7, 6), nhwc(24, 16, 3, 3), bias(24), padding=1).in_every_layout(cb.float16),
        call(array(2, 8, 9, 8), array(16, 8, 3, 3), padding=1).also_in(cb.bfloat16),
        call(nhwc(2, 5, 7, 6), nhwc(7, 5, 3, 2), bias(7), (2, 1), (0, 1)).also_in(cb.float16),
        call(nhwc(1, 40, 12, 12), nhwc(72, 40, 3, 3), stride=2, padding=1).also_in(cb.bfloat16),
        # Stems.
        call(array(2, 3, 18, 20), array(16, 3, 7, 7), stride=2, padding=3).also_in(cb.float16),
        call(nhwc(2, 3, 17, 15), nhwc(8, 3, 7, 7), bias(8), stride=2, padding=3).also_in(cb.bfloat16),
        call(array(1, 3, 8, 12), array(8, 3, 4, 4), bias(8), stride=4),
        # 1x1, which is a matrix product unless it is strided, padded or grouped.
        call(nhwc(2, 16, 5, 4), nhwc(32, 16, 1, 1), bias(32)).in_every_layout(cb.bfloat16).also_in(*FLOATS),
        call(array(3, 7, 5, 3), array(5, 7, 1, 1), bias(5)).also_in(cb.float16),
        call(nhwc(2, 16, 7, 6), nhwc(8, 16, 1, 1), stride=2).also_in(cb.bfloat16),
        call(nhwc(2, 8, 3, 4), nhwc(8, 8, 1, 1), bias(8), padding=2),
        call(nhwc(2, 16, 3, 4), nhwc(16, 8, 1, 1), groups=2),
        call(array(2, 6, 1, 1), array(4, 6, 1, 1)),
        # Grouped and depthwise.
        call(array(2, 6, 6, 5), array(9, 2, 3, 3), groups=3, stride=(1, 2)).in_every_layout(),
        call(nhwc(2, 16, 6, 5), nhwc(32, 8, 3, 3), bias(32), padding=1, groups=2).also_in(cb.float16),
        call(array(1, 24, 21, 20), array(24, 12, 3, 3), padding=1, groups=2),  # Large enough to be direct.
        call(nhwc(2, 16, 7, 7), nhwc(16, 1, 3, 3), bias(16), padding=1, groups=16).also_in(*HALVES),
        call(array(2, 5, 9, 8), array(5, 1, 5, 5), stride=2, padding=2, groups=5),
        call(nhwc(2, 12, 9, 16), array(12, 1, 7, 7), bias(12), padding=3, groups=12).also_in(cb.bfloat16),
        call(nhwc(1, 130, 6, 11), array(130, 1, 4, 5), padding=(3, 1), groups=130),
        call(array(2, 3, 6, 6), array(6, 1, 3, 3), groups=3),
        # Geometry.
        call(nhwc(2, 8, 9, 10), nhwc(8, 8, 3, 3), padding=(2, 1), dilation=(2, 3)).also_in(cb.float16),
        call(nhwc(2, 8, 5, 6), nhwc(8, 8, 2, 4), bias(8), padding="same").also_in(cb.bfloat16),
        call(array(1, 2, 2, 3), array(3, 2, 3, 3), padding=4),  # Some outputs see only padding.
        call(array(2, 2, 4, 4), array(3, 2, 2, 2), stride=[9, np.int64(2)]),
        call(array(2, 4, 3, 5), array(1, 4, 3, 5)),
        call(nhwc(2, 12, 9, 7), nhwc(3, 12, 3, 2), bias(3), (2, 1), (1, 2), (1, 2)),
        call(array(3, 6, 5), array(4, 3, 3, 3), bias(4)),
        call(array(0, 2, 6, 6), array(4, 2, 3, 3), bias(4)),
    ),
    conv(
        3,
        call(nhwc(2, 8, 4, 5, 4), nhwc(8, 8, 3, 3, 3), bias(8), padding=1),
        call(array(2, 3, 5, 6, 7), array(4, 3, 2, 3, 2), None, (1, 2, 3), (1, 0, 1), (2, 1, 1)),
        call(array(1, 4, 3, 4, 5), array(4, 1, 1, 3, 3), padding=(0, 1, 1), groups=4),
        call(nhwc(2, 8, 2, 3, 4), nhwc(16, 8, 1, 1, 1)).also_in(cb.float16),
        call(array(4, 3, 4, 4), array(6, 2, 2, 2, 2), bias(6), padding="same", groups=2),
        call(array(0, 2, 3, 3, 3), array(4, 2, 3, 3, 3)),
    ),
    conv_transpose(
        1,
        call(array(2, 16, 9), array(16, 8, 10), bias(8), stride=5),
        call(nhwc(2, 16, 9), nhwc(16, 8, 8), bias(8), stride=4, padding=4),
        call(array(4, 7), array(4, 1, 3), None, 3, 1, 2, groups=4),
    ),
    conv_transpose(
        2,
        call(nhwc(2, 16, 4, 5), nhwc(16, 8, 4, 4), bias(8), stride=2, padding=1).in_every_layout(cb.float16),
        call(array(2, 6, 4, 3), array(6, 2, 3, 2), bias(4), (2, 1), (1, 0), (1, 1), 2, (1, 2)),
        call(nhwc(2, 8, 3, 3), nhwc(8, 8, 2, 2), stride=3).also_in(cb.bfloat16),  # Some outputs get nothing.
    ),
    conv_transpose(3, call(nhwc(2, 8, 2, 3, 2), nhwc(8, 8, 2, 3, 2), bias(8), 2, (0, 1, 0), (1, 0, 0))),
    # The gradient tests put these two kernels through every geometry above.
    Record(
        "conv_backward_data",
        [
            call(nhwc(2, 8, 3, 3), nhwc(8, 16, 3, 3), (2, 16, 6, 5), 2, 1).in_every_layout(cb.float16),
            call(array(6, 5), array(6, 2, 3), (4, 9), dilation=2, groups=2),
            call(array(2, 3, 9), array(4, 3, 3), (2, 4, 4), 2, transposed=True),
        ],
        [
            (call(array(2, 6, 5), array(6, 4, 3), (2, 4, 9)), ValueError, "grad_output"),
            (call(array(2, 6, 5), array(6, 4, 3), (2, 4, 7.0)), TypeError, "input_shape must be an integer"),
        ],
        reference=backward_data,
        sums=True,
    ),
    Record(
        "conv_backward_filter",
        [
            call(nhwc(2, 8, 3, 3), nhwc(2, 16, 6, 5), (8, 16, 3, 3), 2, 1).in_every_layout(cb.float16),
            call(array(6, 5), array(4, 9), (6, 2, 3), dilation=2, groups=2),
            call(array(2, 3, 9), array(2, 4, 4), (4, 3, 3), 2, transposed=True),
        ],
        [
            (call(array(2, 6, 5), array(2, 4, 9), (6, 4, 3)), ValueError, "grad_output"),
            (call(array(2, 6, 5), array(2, 4, 7), (6, 4, 3.0)), TypeError, "weight_shape must be an integer"),
        ],
        reference=backward_filter,
        sums=True,
    ),
    Record(
        "conv_backward_bias",
        [call(nhwc(2, 8, 3, 3)), call(array(6, 5), batched=False), call(array(0, 3, 4))],
        [(call(array(2, 3)), ValueError, "1 to 3 spatial dimensions")],
        reference=backward_bias,
        sums=True,
    ),
]
