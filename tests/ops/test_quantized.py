"""Quantised weights: rounding, the formats, and each kernel that unpacks them."""

import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import cobia as cb
from cobia.cuda.ops import products
from cobia.driver.context import get_context
from tests.compiler.tools import steps_of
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
    ("int4", 2, (10, 8288), (1, 32), True, cb.float16),  # Several passes, and a cluster.
    ("int8", 20, (136, 2064), (1, 2064), True, cb.bfloat16),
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


@pytest.mark.parametrize(
    ("scheme", "rows"), [(None, 1), (None, 6), (None, 20), ("int8", 1), ("int4", 3), ("fp8", 70)]
)
def test_a_gate_is_an_epilogue(scheme, rows):
    weight, matrix = random_weight(scheme or "int8", (88, 192), (1, 64), "cuda")
    x, bias = (normal(*shape, dtype=cb.bfloat16, device="cuda") for shape in [(rows, 192), (88,)])
    linear = cb.quantized_linear
    if not scheme:
        linear, weight = cb.linear, weight.dequantize(cb.bfloat16)

    def gated(x, weight, bias):
        gate, up = linear(x, weight, bias).chunk(2, -1)
        return cb.sigmoid(gate) * up

    gate, up = np.split(wide(x) @ matrix.T + wide(bias), 2, -1)
    assert len(steps_of(cb.compile(gated), x, weight, bias)) == 1
    on_every_candidate(
        "cuda", lambda: assert_close(cb.compile(gated)(x, weight, bias), up / (1 + np.exp(-gate)))
    )


def test_few_rows_by_an_odd_vocabulary():
    x, w = (normal(rows, 256, dtype=cb.float16, device="cuda") for rows in (16, 4099))
    with cb.options(tune=False):
        assert cb.compile(cb.linear).explain(x, w).steps[0][1].startswith("skinny")
    assert_close(cb.linear(x, w), wide(x) @ wide(w).T)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2, 7, 32, 100, 600])
@pytest.mark.parametrize("shape", [(6152, 4096), (2050, 14336), (40000, 1056)], ids=str)
@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_weights_that_stream_from_memory(scheme, shape, rows):
    x = cb.randn(rows, shape[1], dtype=cb.bfloat16, device="cuda")
    matrix = cb.randn(shape, dtype=cb.bfloat16, device="cuda")
    weight = cb.quantize_weight(matrix, scheme) if scheme else matrix
    expected = wide(cb.linear(x.to(cb.float32), weight.dequantize() if scheme else matrix.to(cb.float32)))
    linear = cb.quantized_linear if scheme else cb.linear
    with cb.options(exclude=["wgmma", "mma", "padded", "repacked"]):  # Others' tests have those.
        on_every_candidate("cuda", lambda: assert_close(linear(x, weight), expected))


@pytest.mark.parametrize(("room", "fits"), [(99 << 10, True), (32 << 10, True), (4 << 10, False)])
def test_a_gpu_with_less_shared_memory_and_no_clusters(monkeypatch, room, fits):
    weight, matrix = random_weight("int4", (520, 2048), (1, 32), "cuda")
    x = normal(12, 2048, dtype=cb.float16, device="cuda")
    monkeypatch.setattr(get_context(0), "max_shared", min(room, get_context(0).max_shared))
    monkeypatch.setattr(sys.modules[products.skinny.__module__], "_WORTH_SPLITTING", 1 << 30)
    with cb.options(exclude=[f"room of {room}", "mma", "wgmma"]):  # Its plans are its own.
        assert ("scales do not fit" not in str(cb.explain(cb.quantized_linear, x, weight))) == fits
        assert_close(cb.quantized_linear(x, weight), wide(x) @ matrix.T)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_layouts(device, scheme):
    weight, matrix = random_weight(scheme, (10, 64), (2, 32), device, zero_points=scheme != "fp8")
    weight = weight._replace(
        **{key: x.T.contiguous().T for key, x in weight._asdict().items() if hasattr(x, "T")}
    )
    x = normal(2, 3, 129, dtype=cb.float16, device=device)[..., 1::2]
    for _ in range(3):  # The later calls are replayed.
        assert_close(cb.quantized_linear(x, weight), wide(x) @ matrix.T)
        assert_close(cb.quantized_linear(x[0, 0], weight), wide(x)[0, 0] @ matrix.T)
        assert_close(weight.dequantize(), matrix)


@pytest.mark.parametrize(("rows", "shape"), [(0, (4, 8)), (2, (0, 8)), (2, (4, 0))], ids=str)
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_empty_operands(device, scheme, rows, shape):
    weight, bias = cb.quantize_weight(normal(*shape, device=device), scheme), normal(shape[0], device=device)
    assert weight.dequantize().shape == shape
    y = cb.quantized_linear(normal(rows, shape[1], device=device), weight, bias)
    assert_close(y, np.broadcast_to(wide(bias), (rows, shape[0])))


@pytest.mark.parametrize(
    ("scheme", "block"), [("int8", None), ("int8", (4, 16)), ("int4", None), ("int4", 20)]
)
def test_integers_round_to_nearest(device, scheme, block):
    matrix = normal(9, 150, device=device) * cb.asarray(np.logspace(-4, 4, 9)[:, None], cb.float32, device)
    matrix[5], matrix[6] = 0, cb.abs(matrix[6])
    weight = cb.quantize_weight(matrix, scheme, block)
    steps = wide(weight.scales).repeat(weight.block[0], 0).repeat(weight.block[1], 1)[:9, :150]
    assert (np.abs(wide(weight.dequantize()) - wide(matrix)) <= 0.5001 * steps).all()
    assert steps.max() <= np.abs(wide(matrix)).max() / (7.5 if scheme == "int4" else 127) * 1.0001


def test_fp8_rounds_as_the_dtype_does(device):
    values = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    ties = (values[1:] + values[:-1]) / 2
    row = np.concatenate([values, ties, *(np.nextafter(x, y) for x in (values[:-1], ties) for y in (0, 448))])
    row = np.concatenate([row, -row[row > 0]]).astype(np.float32)[None]
    weight = cb.quantize_weight(cb.asarray(row, device=device), "fp8")
    np.testing.assert_array_equal(weight.data.numpy(), row.astype(ml_dtypes.float8_e4m3fn).view(np.uint8))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_weight_that_is_not_finite_spoils_its_row_alone(device, scheme):
    matrix = normal(4, 32, device=device)
    matrix[1, 3], matrix[2, 5] = np.inf, np.nan
    y = cb.quantized_linear(normal(2, 32, device=device), cb.quantize_weight(matrix, scheme))
    assert np.isfinite(y.numpy()).tolist() == [[True, False, False, True]] * 2


def test_pytorchs_arrays_and_gradients():
    layer, x = torch.nn.Linear(24, 8), torch.randn(2, 3, 24, requires_grad=True)
    for _ in range(3):
        weight = cb.quantize_weight(layer.weight, "int4")
    assert isinstance(weight.data, torch.Tensor) and not weight.scales.requires_grad
    results = cb.quantized_linear(x, weight, layer.bias), x @ weight.dequantize().T + layer.bias
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y.square().sum(), [x, layer.bias])] for y in results)
    )
    with pytest.raises(cb.Error, match="scales of a quantised weight have no gradient"):
        cb.quantized_linear(
            x, weight._replace(scales=weight.scales.clone().requires_grad_())
        ).sum().backward()


def test_bad_arguments():
    matrix, x = normal(4, 16), normal(2, 16)
    weight, from_codes = cb.quantize_weight(matrix), cb.QuantizedWeight.from_codes
    codes, scales = weight[:2]
    for call, error, message in [
        (lambda: cb.quantize_weight(matrix, "int2"), ValueError, "one of int8, fp8, int4, got 'int2'"),
        (lambda: cb.quantize_weight(matrix[0]), ValueError, "out_features, in_features"),
        (lambda: cb.quantize_weight(codes), TypeError, "floating-point"),
        (lambda: cb.quantize_weight(matrix, block=(1, 0)), ValueError, "positive integer"),
        (lambda: cb.quantized_linear(x, matrix), TypeError, "must be a QuantizedWeight"),
        (lambda: cb.quantized_linear(x[:, :8], weight), ValueError, "does not end in in_features"),
        (lambda: cb.quantized_linear(x.to(cb.int32), weight), TypeError, "floating-point"),
        (lambda: cb.quantized_linear(x, weight, normal(3)), ValueError, "does not broadcast"),
        (lambda: cb.quantized_linear(x, weight, normal(4, dtype=cb.float16)), TypeError, "bias is float16"),
        (lambda: cb.quantized_linear(x, weight._replace(scheme="int4")), TypeError, "must be int32"),
        (lambda: cb.quantized_linear(x, weight._replace(block=(2, 8))), ValueError, r"needs \(2, 2\) scales"),
        (lambda: from_codes(codes, scales, scales, scheme="int8"), TypeError, "zero points must be int8"),
        (lambda: from_codes(codes.to(cb.uint8), scales, codes, scheme="fp8"), ValueError, "no zero points"),
        (lambda: from_codes(matrix, scales, scheme="int4"), TypeError, "must be integers"),
        (lambda: from_codes(codes, scales, scheme="int4"), ValueError, "add 8 to signed ones"),
        (
            lambda: from_codes(codes & 15, scales, codes[:, :1] | 16, scheme="int4"),
            ValueError,
            "from 0 to 15",
        ),
        (lambda: from_codes(codes.to(cb.uint8) | 127, scales, scheme="fp8"), ValueError, "NaN"),
        (lambda: weight.dequantize(cb.int8), TypeError, "floating-point"),
    ]:
        with pytest.raises(error, match=message):
            call()
