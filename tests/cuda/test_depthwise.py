"""The kernels for depthwise convolution and pooling, at sizes where strips, tiles and stages end."""

import numpy as np
import pytest

import cobia as cb
from tests.ops.candidates import on_every_candidate
from tests.ops.records import array, bias, call, nhwc, tied
from tests.ops.table import RECORDS
from tests.ops.test_gradients import Backward
from tests.ops.test_hard_cases import whole_numbers
from tests.ops.trial import Trial

BY_NAME = {record.name: record for record in RECORDS}
in_both_layouts = pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["planar", "last"])


def conv(x, kernel, multiplier=1, **geometry):
    channels = x.shape[1]
    w, b = array(channels * multiplier, 1, *kernel), bias(channels * multiplier)
    return f"conv{len(kernel)}d", call(x, w, b, groups=channels, **geometry)


CASES = {
    "7x7 in two strips": (cb.bfloat16, *conv(nhwc(5, 24, 19, 27), (7, 7), padding=3)),
    "13x13": (cb.float16, *conv(nhwc(2, 8, 9, 14), (13, 13), padding=6)),
    "dilated and uneven": (cb.float16, *conv(nhwc(3, 40, 12, 11), (3, 4), padding=(1, 5), dilation=(2, 3))),
    "sliding 3x3": (cb.float32, *conv(nhwc(2, 12, 11, 9), (3, 3), padding=(2, 1))),
    "sliding with a stride": (cb.bfloat16, *conv(nhwc(2, 6, 14, 19), (5, 3), stride=2, padding=(3, 1))),
    "planar 5x5": (cb.bfloat16, *conv(array(9, 5, 10, 12), (5, 5), padding=2)),
    "planar and odd": (cb.bfloat16, *conv(array(3, 70, 7, 7), (3, 3), padding=1)),
    "planar with a stride": (cb.float32, *conv(array(3, 19, 15, 13), (3, 3), stride=2, padding=1)),
    "1-D": (cb.bfloat16, *conv(array(11, 3, 230), (31,), padding=15)),
    "1-D and channels-last": (cb.float16, *conv(nhwc(3, 16, 150), (9,), padding=8)),
    "multiplier 2": (cb.bfloat16, *conv(nhwc(2, 12, 7, 9), (3, 3), 2, padding=1)),
    "multiplier 3": (cb.float32, *conv(nhwc(2, 4, 7, 6), (3, 3), 3, stride=2, padding=1)),
    "multiplier 16": (cb.float16, *conv(nhwc(2, 3, 5, 6), (3, 3), 16)),
    "planar multiplier": (cb.float32, *conv(array(2, 5, 6, 8), (3, 3), 2, padding=1)),
    "max of odd planes": (cb.bfloat16, "max_pool2d", call(array(3, 37, 13, 13), 3, 2, 1)),
    "max of a large plane": (cb.float32, "max_pool2d", call(array(1, 3, 75, 71), 2)),
    "large adaptive windows": (cb.float32, "adaptive_avg_pool2d", call(nhwc(2, 12, 50, 37), 3)),
    "ties in a team": (cb.float32, "adaptive_max_pool2d", call(array(1, 4, 70, 45, fill=tied), 2, True)),
    "ties among padding": (cb.float16, "max_pool2d", call(nhwc(1, 8, 20, 23, fill=tied), 13, 5, 6)),
    "clipped average": (cb.float32, "avg_pool2d", call(array(2, 41, 7, 7), 3, 1, 1, False, False)),
    "overhanging average": (cb.float16, "avg_pool3d", call(nhwc(2, 8, 4, 6, 8), 3, 2, 1, True)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled("cuda", 8)
def test_all_directions_on_cuda(case):
    dtype, name, sample = CASES[case]
    trial = Trial(BY_NAME[name], sample, dtype, "cuda")
    trial.check(trial.operands())
    Backward(trial).check()


def on_gpu(values, order):
    return cb.asarray(values.transpose(order).copy(), cb.float16, "cuda").permute(*np.argsort(order))


@in_both_layouts
@pytest.mark.parametrize("side", [3, 5])
@pytest.mark.sampled("cuda", 4)
def test_an_epilogue_with_a_residual_and_another_dtype_on_cuda(order, side):
    def block(x, w, b):
        return cb.relu(cb.conv2d(x, w, b, padding=side // 2, groups=8) + x).to(cb.float32)

    x, w, b = whole_numbers(3, 8, 10, 14), whole_numbers(8, 1, side, side), whole_numbers(8)
    wanted = block(*map(cb.asarray, (x, w, b))).numpy()
    operands = on_gpu(x, order), *(cb.asarray(each, cb.float16, "cuda") for each in (w, b))

    def check():
        np.testing.assert_array_equal(cb.compile(block)(*operands).numpy(), wanted)

    with cb.options(exclude=["cuDNN"]):
        on_every_candidate("cuda", check)


@in_both_layouts
def test_an_infinity_reaches_only_its_windows(order):
    x = np.ones((2, 8, 12, 20), np.float32)
    x[0, 3, 5, 19] = np.inf
    wanted = cb.conv2d(cb.asarray(x), cb.ones(8, 1, 5, 5), padding=2, groups=8).numpy()
    image = on_gpu(x, order)
    w = cb.ones(8, 1, 5, 5, dtype=cb.float16, device="cuda")

    def check():
        np.testing.assert_array_equal(cb.conv2d(image, w, padding=2, groups=8).numpy(), wanted)

    with cb.options(exclude=["cuDNN"]):
        on_every_candidate("cuda", check)
