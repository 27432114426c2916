"""Mixed dtypes and casts, against PyTorch in those very dtypes."""

import itertools

import numpy as np
import pytest
import torch

import cobia as cb
from tests.ops.oracle import Expected, from_torch_dtype, to_numpy, torch_dtype
from tests.ops.records import EVERY_DTYPE, FLOATS

SMALL = [0, 1, 2, 3, 5, 1, 0, 7]  # Exact in every dtype, and so are their sums and products.
NAMES = ["add", "mul", "div", "maximum", "lt"]


def both(values, dtype, device):
    """The same operand for us and for PyTorch."""
    values = np.asarray(values).astype(dtype.numpy)
    return cb.asarray(values, device=device), torch.tensor(values.astype(float)).to(torch_dtype(dtype))


def check(result, wanted):
    Expected(to_numpy(wanted), from_torch_dtype(wanted.dtype)).check(result)


def check_pair(name, a, b):
    ours, theirs = zip(a, b, strict=True)
    check(getattr(cb, name)(*ours), getattr(torch, name)(*theirs))


@pytest.mark.parametrize("name", NAMES)
def test_every_pair_of_dtypes_and_ranks(name):
    """Promotion is settled before a backend is asked, so the CPU speaks for all."""
    operands = [both(values, dtype, "cpu") for dtype in EVERY_DTYPE for values in (SMALL, 3)]
    for a, b in itertools.product(operands, repeat=2):
        check_pair(name, a, b)
    if name != "maximum":  # PyTorch's takes no numbers.
        for a, number in itertools.product(operands, (True, 3, 2.5)):
            check_pair(name, a, (number, number))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (cb.float16, cb.bfloat16),
        (cb.bfloat16, cb.float64),
        (cb.int64, cb.float16),
        (cb.uint8, cb.int32),
        (cb.bool, cb.float32),
    ],
    ids=str,
)
def test_one_kernel_reads_mixed_dtypes(first, second, device):
    check_pair("add", both(SMALL * 8, first, device), both(SMALL[::-1] * 8, second, device))


@pytest.mark.parametrize("source", EVERY_DTYPE, ids=str)
def test_casts(source, device):
    values = [*SMALL, 0.5, 0.99, 2.5, 200.7, 255, -3, 1 / 3, 1e-9, -0.0]
    ours, theirs = both(values, source, device)
    for target in EVERY_DTYPE:
        assert ours.to(target).dtype is target
        assert ours.to(target).tolist() == theirs.to(torch_dtype(target)).tolist(), f"to {target}"


@pytest.mark.parametrize("target", FLOATS[1:3], ids=str)
def test_narrowing_rounds_to_nearest_even(target, device):
    step = 2.0 ** (-10 if target is cb.float16 else -7)
    values = [1 + step / 2, 1 + 1.5 * step, 1 + 0.51 * step, -1 - step / 2, 65520, 3.4e38, 1e-7, np.nan]
    ours, theirs = both(values, cb.float32, device)
    np.testing.assert_array_equal(ours.to(target).tolist(), theirs.to(torch_dtype(target)).tolist())


def test_integers_truncate_and_wrap(device):
    assert cb.asarray([-2.7, -0.5, 2.7], device=device).to(cb.int32).tolist() == [-2, 0, 2]
    assert cb.asarray([-1, 257, 2**32], device=device).to(cb.uint8).tolist() == [255, 1, 0]
    assert cb.asarray([np.nan, -0.0, 0.25], device=device).to(cb.bool).tolist() == [True, False, True]
    assert (cb.asarray([2**31 - 1], cb.int32, device) + 1).tolist() == [-(2**31)]
    assert (cb.asarray([2**62 + 1], device=device) + (2**53 + 1)).tolist() == [2**62 + 2**53 + 2]


def test_a_number_is_compared_as_the_array_would_hold_it(device):
    assert cb.eq(cb.asarray([0.1, 0.2], cb.float16, device), 0.1).tolist() == [True, False]


def test_elementwise_results_round_to_fit_out_but_keep_their_kind(device):
    x = cb.asarray([1.0, 2049.0], device=device)
    assert cb.add(x, 0.5, out=cb.asarray([0, 0], cb.float16, device)).tolist() == [1.5, 2050]
    assert cb.lt(x, 2, out=cb.asarray([7.0, 7.0], device=device)).tolist() == [1, 0]
    with pytest.raises(TypeError, match="the result is float32, but out is int64"):
        cb.add(x, 1, out=cb.asarray([0, 0], device=device))


def test_a_reduction_takes_its_dtype_from_out(device):
    x = cb.asarray([[6e4, 6e4]], cb.float16, device)
    assert cb.sum(x, 1, out=cb.asarray([0.0], device=device)).tolist() == [12e4]
