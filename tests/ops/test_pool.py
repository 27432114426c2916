"""What the table of ops cannot say about pooling: windows that a team of threads shares, in aligned runs."""

import numpy as np
import pytest
from torch.nn import functional

import cobia as cb
from cobia.core.layout import channels_last
from tests.ops.candidates import on_every_candidate
from tests.ops.layouts import Placed, plain
from tests.ops.oracle import Expected, to_numpy, widened

GPU = pytest.mark.gpu


def tied(shape, dtype, last):
    values = np.random.default_rng(0).integers(-9, 9, shape).astype(dtype.numpy)
    return Placed(values, "cuda", plain, channels_last(len(shape)) if last else None)


@pytest.mark.parametrize(
    ("name", "arguments", "shape", "last", "dtype"),
    [
        ("adaptive_avg_pool2d", [3], (1, 2, 41, 40), False, cb.bfloat16),  # Windows that start within a run.
        ("adaptive_avg_pool2d", [2], (1, 8, 35, 38), True, cb.float32),  # A team of several warps.
        pytest.param("adaptive_avg_pool2d", [7], (3, 5, 224, 224), False, cb.float16, marks=GPU),
        pytest.param("avg_pool2d", [13, 6, 5, True, False], (2, 4, 37, 48), False, cb.float32, marks=GPU),
        pytest.param("max_pool3d", [5, 1, 2], (2, 8, 6, 7, 9), True, cb.bfloat16, marks=GPU),
        pytest.param("adaptive_max_pool1d", [5], (2, 3, 1000), False, cb.float16, marks=GPU),
    ],
    ids=str,
)
def test_large_windows(name, arguments, shape, last, dtype):
    x = tied(shape, dtype, last)
    expected = Expected(to_numpy(getattr(functional, name)(widened(x.values), *arguments)), dtype, 1)
    on_every_candidate("cuda", lambda: expected.check(getattr(cb, name)(x.tensor, *arguments)))


@pytest.mark.parametrize("last", [False, pytest.param(True, marks=GPU)], ids=["planar", "channels last"])
def test_the_first_of_a_large_window_s_maxima_gets_the_index(last):
    x = tied((1, 2, 30, 44), cb.float32, last)
    expected = functional.max_pool2d(widened(x.values), 19, 7, 3, return_indices=True)

    def check():
        for got, wanted in zip(cb.max_pool2d(x.tensor, 19, 7, 3, return_indices=True), expected, strict=True):
            np.testing.assert_array_equal(got.numpy(), wanted.numpy())

    on_every_candidate("cuda", check)
