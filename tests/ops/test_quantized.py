"""Quantised weights: rounding, the formats, and each kernel that unpacks them."""

import ml_dtypes
import numpy as np
import pytest

import cobia as cb
from tests.ops.candidates import on_every_candidate

SCHEMES = ["int8", "fp8", "int4"]
TOLERANCES = {cb.float64: 1e-12, cb.float32: 1e-5, cb.float16: 2e-3, cb.bfloat16: 1.2e-2}


def normal(*shape, dtype=cb.float32, device="cpu"):
    return cb.asarray(np.random.default_rng(shape).standard_normal(shape), dtype, device)


def wide(tensor):
    return tensor.to("cpu").to(cb.float64).numpy()


def random_weight(scheme, shape, block, device, zero_points=False, scale_dtype=cb.float32):
    """With every code but fp8's NaN. Gives the matrix too, worked out from the definition."""
    rng = np.random.default_rng(shape)
    low, high, dtype = {"int8": (-128, 128, np.int8), "fp8": (0, 256, np.uint8), "int4": (0, 16, np.int8)}[
        scheme
    ]
    codes = rng.integers(low, high, shape).astype(dtype)
    if scheme == "fp8":
        codes[codes % 128 == 127] = 1
    blocks = [-(-size // step) for size, step in zip(shape, block, strict=True)]
    scales = cb.asarray(rng.uniform(0.5, 2, blocks) / high, scale_dtype, device)
    zeros = rng.integers(low, high, blocks).astype(np.int8) if zero_points else None
    weight = cb.QuantizedWeight.from_codes(
        cb.asarray(codes, device=device),
        scales,
        cb.asarray(zeros, device=device) if zero_points else None,
        scheme=scheme,
        block=block,
    )
    at = np.ix_(*(np.arange(size) // step for size, step in zip(shape, block, strict=True)))
    values = (codes.view(ml_dtypes.float8_e4m3fn) if scheme == "fp8" else codes).astype(np.float64)
    return weight, (values - (zeros[at] if zero_points else 8 * (scheme == "int4"))) * wide(scales)[at]


def assert_close(found, expected):
    assert found.shape == expected.shape
    limit = TOLERANCES[found.dtype] * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(wide(found), expected, rtol=0, atol=limit)


# The scheme, rows, the weight's shape and block, whether it has zero points, and the input's dtype.
PRODUCTS = [
    ("int8", 1, (40, 1040), (1, 1040), False, cb.bfloat16),
    ("int8", 5, (19, 160), (1, 32), True, cb.float16),
    ("int8", 3, (7, 13), (2, 5), True, cb.float32),
    ("int8", 40, (24, 64), (24, 64), False, cb.bfloat16),
    ("fp8", 2, (70, 320), (32, 128), False, cb.bfloat16),
    ("fp8", 17, (36, 96), (1, 96), False, cb.float16),
    ("fp8", 1, (9, 48), (1, 16), False, cb.float64),
    ("int4", 1, (33, 1184), (1, 128), True, cb.bfloat16),
    ("int4", 32, (68, 384), (1, 96), False, cb.float16),
    ("int4", 9, (6, 21), (1, 6), True, cb.bfloat16),
    ("int4", 1, (12, 256), (1, 64), True, cb.float32),
]


@pytest.mark.parametrize(("scheme", "rows", "shape", "block", "zero_points", "dtype"), PRODUCTS, ids=str)
def test_every_candidate(device, scheme, rows, shape, block, zero_points, dtype):
    weight, matrix = random_weight(
        scheme, shape, block, device, zero_points, dtype if dtype.is_half else cb.float32
    )
    x, bias = normal(rows, shape[1], dtype=dtype, device=device), normal(shape[0], dtype=dtype, device=device)
    expected = wide(x) @ matrix.T + wide(bias)
    on_every_candidate(device, lambda: assert_close(cb.quantized_linear(x, weight, bias), expected))


@pytest.mark.parametrize("dtype", [cb.float16, cb.bfloat16], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_code_is_unpacked_exactly(device, scheme, dtype):
    weight, matrix = random_weight(scheme, (128, 32), (1, 32), device, zero_points=scheme != "fp8")
    matrix /= wide(weight.scales)
    weight, identity = (
        weight._replace(scales=cb.ones_like(weight.scales)),
        cb.asarray(np.eye(32), dtype, device),
    )
    np.testing.assert_array_equal(wide(weight.dequantize(dtype)), matrix.round(9))
    np.testing.assert_array_equal(wide(cb.quantized_linear(identity, weight)).T, matrix.round(9))
