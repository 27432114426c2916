"""What the table of ops cannot say about interpolation: scales whose taps repeat, on odd images."""

import numpy as np
import pytest
import torch

import cobia as cb
from cobia.core.layout import channels_last
from tests.ops.candidates import on_every_candidate
from tests.ops.layouts import Placed, plain
from tests.ops.oracle import Expected, to_numpy, widened
from tests.ops.table.resample import interpolate

GPU = pytest.mark.gpu


def check_both_directions(shape, last, dtype, **settings):
    def placed(shape, seed):
        values = np.random.default_rng(seed).standard_normal(shape).astype(dtype.numpy)
        return Placed(values, "cuda", plain, channels_last(len(shape)) if last else None)

    x = placed(shape, 0)
    leaf = widened(x.values).requires_grad_()
    result = interpolate(leaf, **settings)
    dy = placed(result.shape, 1)
    expected = [result, *torch.autograd.grad(result, leaf, widened(dy.values))]

    def check():
        y, pullback = cb.vjp(lambda x: cb.interpolate(x, **settings), x.tensor)
        for got, wanted in zip((y, *pullback(dy.tensor)), expected, strict=True):
            Expected(to_numpy(wanted), dtype, 4).check(got)

    on_every_candidate("cuda", check)


@pytest.mark.parametrize(
    ("mode", "scale", "shape", "last", "dtype"),
    [
        ("bicubic", 1.5, (2, 3, 7, 9), False, cb.float32),
        ("bicubic", (0.5, 2), (1, 8, 7, 1), True, cb.float32),
        ("bilinear", (1.5, 2), (1, 3, 5, 8), False, cb.bfloat16),
    ],
    ids=str,
)
def test_tiles_that_end_beyond_the_image(mode, scale, shape, last, dtype):
    check_both_directions(shape, last, dtype, scale_factor=scale, mode=mode)


@GPU
@pytest.mark.parametrize("last", [False, True], ids=["planar", "channels last"])
@pytest.mark.parametrize("scale", [0.25, 1 / 3, 0.5, 0.75, 4 / 3, 1.5, 2, 3, 4])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_every_short_period(mode, scale, last):
    check_both_directions((2, 8, 13, 24), last, cb.float32, scale_factor=scale, mode=mode)


@GPU
@pytest.mark.parametrize("last", [False, True], ids=["planar", "channels last"])
@pytest.mark.parametrize(
    ("mode", "shape", "settings"),
    [
        ("linear", (3, 16, 41), {"scale_factor": 4}),
        ("bilinear", (2, 8, 5, 9), {"size": (9, 17), "align_corners": True}),
        ("bicubic", (2, 8, 9, 13), {"size": (5, 19), "align_corners": True}),
        ("trilinear", (1, 8, 3, 5, 8), {"scale_factor": 2}),
        ("bilinear", (4, 96, 64, 64), {"scale_factor": 2}),  # Large enough for the tallest tiles.
    ],
    ids=str,
)
def test_periods_of_other_ranks_and_of_aligned_corners(mode, shape, settings, last):
    check_both_directions(shape, last, cb.float16, mode=mode, **settings)
