"""The traits of dtypes, against NumPy's and PyTorch's own, for ours and for fp8."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

from cobia.core import dtypes
from cobia.core.dtypes import DType, Kind

FP8 = DType("float8_e4m3fn", Kind.FLOAT, 1, digits=4, exponent=4)


@pytest.mark.parametrize("dtype", [*dtypes.ALL, FP8], ids=str)
def test_the_table_agrees_with_numpy(dtype):
    assert dtype.itemsize == dtype.numpy.itemsize
    if dtype.is_floating_point:
        info = ml_dtypes.finfo(dtype.numpy)
        assert (dtype.digits, dtype.exponent) == (info.nmant + 1, info.nexp)
    elif dtype.kind is Kind.INTEGER:
        info = np.iinfo(dtype.numpy)
        assert (2**dtype.digits - 1, dtype.signed) == (info.max, info.min < 0)


def test_a_width_is_not_taken_for_a_kind():
    every = [*dtypes.ALL, FP8]
    assert [dtype for dtype in every if dtype.is_half] == [dtypes.float16, dtypes.bfloat16]
    widened = {dtype: dtype.accumulator for dtype in every if dtype.accumulator is not dtype}
    assert widened == dict.fromkeys([dtypes.float16, dtypes.bfloat16, FP8], dtypes.float32)


def test_promotion_follows_from_the_traits():
    for a, b in itertools.product(dtypes.ALL, repeat=2):
        expected = torch.promote_types(getattr(torch, a.name), getattr(torch, b.name))
        assert getattr(torch, dtypes.promote(a, b).name) == expected
