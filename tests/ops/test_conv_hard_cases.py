"""The hard cases of the backward directions of convolution and pooling."""

import re
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import cobia as cb
from cobia.core import dispatch
from cobia.driver import kernel
from cobia.ops.products import Matmul
from tests.conftest import REAL_GPU
from tests.ops.candidates import on_every_candidate
from tests.ops.test_hard_cases import INF, NAN, assert_always, whole_numbers


def gradient(function, x, dy):
    return cb.vjp(function, x)[1](cb.asarray(dy, x.dtype, x.device))[0]


def both_ways(function, *primals):
    y, pullback = cb.vjp(function, *primals)
    return y, *pullback(y)


def test_an_empty_batch_gives_a_filter_gradient_of_zero(device):
    x, w = (cb.asarray(whole_numbers(*shape), device=device) for shape in [(0, 2, 6, 6), (4, 2, 3, 3)])
    assert [result.shape for result in both_ways(cb.conv2d, x, w)] == [(0, 4, 4, 4), x.shape, w.shape]
    assert_always(device, lambda: both_ways(cb.conv2d, x, w)[2], 0)


def test_max_pool_backward_with_nan_infinity_and_ties(device):
    ties, odd = (cb.asarray([row], device=device) for row in ([0.0, 9, 0, 4, 4], [2, NAN, -INF, -INF, 7, 7]))
    assert_always(
        device, lambda: gradient(lambda x: cb.max_pool1d(x, 2, 1), ties, [[1] * 4]), [[0, 2, 0, 2, 0]]
    )
    assert_always(
        device, lambda: gradient(lambda x: cb.max_pool1d(x, 2), odd, [[1, 2, 3]]), [[0, 1, 2, 0, 3, 0]]
    )


def test_output_padding_beyond_the_stride(device):
    x, w, b = (cb.asarray(values, device=device) for values in ([[1.0, 2]], [[[1.0, 10]]], [0.5]))

    def layer(x):
        return cb.conv_transpose1d(x, w, b, dilation=3, output_padding=2)

    assert_always(device, lambda: layer(x), [[1.5, 2.5, 0.5, 10.5, 20.5, 0.5, 0.5]])
    assert_always(device, lambda: gradient(layer, x, [[1, 2, 3, 4, 5, 6, 7]]), [[41, 52]])


def test_a_depthwise_window_too_far_flung_for_tiles():
    x, w = (cb.asarray(whole_numbers(*shape), device="cuda") for shape in [(1, 2, 3, 4), (2, 1, 3, 1)])
    far = {"padding": (2**30, 0), "dilation": (2**30, 1), "groups": 2}
    np.testing.assert_array_equal(cb.conv2d(x, w, **far).numpy(), x.numpy() * w.numpy()[:, 0, 1:2])


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: cb.max_pool2d(x, 3, 1),
        lambda x: cb.avg_pool2d(x, 3, 1),
        lambda x: cb.adaptive_avg_pool2d(x, 17),
    ],
    ids=["max", "avg", "adaptive"],
)
def test_pooling_backward_repeats_to_the_bit(pool):
    x = cb.asarray(np.random.default_rng(0).standard_normal((4, 8, 12, 12)), cb.float32, "cuda")

    def check():
        assert len({both_ways(pool, x)[1].numpy().tobytes() for _ in range(3)}) == 1

    on_every_candidate("cuda", check)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: cb.conv1d(x, w, padding=1),
        lambda x, w: cb.conv1d(x, w[:, :1], groups=4),
        lambda x, w: cb.max_pool1d(x, x.shape[2]) * w[0, 0, 0],
        lambda x, w: cb.adaptive_avg_pool1d(x, 2) * w[0, 0, 0],
    ],
    ids=["conv", "depthwise", "global", "adaptive"],
)
def test_gradients_at_a_new_length_compile_nothing(function):
    w = cb.asarray(whole_numbers(4, 4, 3), device="cuda")

    def run(length):
        both_ways(function, cb.asarray(whole_numbers(2, 4, length), device="cuda"), w)

    run(280)
    with mock.patch.object(kernel.nvrtc, "cubin", wraps=kernel.nvrtc.cubin) as cubin:
        for length in (296, 312, 328):
            run(length)
    assert cubin.call_count == 0


def test_explain_covers_the_backward_directions():
    x, w = (cb.asarray(whole_numbers(*shape), device="cuda") for shape in [(2, 4, 9), (4, 4, 3)])
    y, pullback = cb.vjp(cb.conv1d, x, w)
    together = cb.explain(pullback, y).ops
    apart = cb.explain(cb.conv_backward_data, y, w, x.shape).ops
    apart += cb.explain(cb.conv_backward_filter, y, x, w.shape).ops
    assert len(together) == len(apart) == 2
    for _, verdicts in together + apart:
        assert sum(verdict.chosen for verdict in verdicts) == 1
        assert all(verdict.refused or (verdict.seconds and verdict.workspace >= 0) for verdict in verdicts)


@pytest.mark.parametrize("dtype", [cb.float16, cb.bfloat16], ids=str)
def test_a_wide_product_is_not_rounded_to_16_bits(dtype):
    """col2im stands on this."""
    values = np.random.default_rng(0).integers(0, 100, (2, 64, 64))
    a, b = (cb.asarray(each, dtype, "cuda") for each in values)
    assert_always("cuda", lambda: dispatch.apply(Matmul(wide=True), a, b), values[0] @ values[1])


@pytest.mark.parametrize(
    "function",
    [lambda x, w: cb.conv2d(x, w), lambda x, w: cb.max_pool2d(x, 2), lambda x, w: cb.avg_pool2d(x, 2)],
    ids=["conv", "max pool", "avg pool"],
)
def test_the_cpu_needs_little_memory_beyond_its_results(function):
    """One 16-bit image of one channel, which only cuts within the image can keep from being widened whole."""
    x, w = (cb.asarray(np.ones(shape, cb.bfloat16.numpy)) for shape in [(1, 1, 4000, 4000), (1, 1, 2, 2)])
    tracemalloc.start()
    try:
        results = both_ways(function, x, w)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - sum(result.spec.nbytes for result in results) < 48 << 20


@pytest.mark.parametrize("function", [cb.conv2d, cb.conv_transpose2d])
def test_gradients_on_two_streams_equal_those_on_one(function, device, monkeypatch):
    big = REAL_GPU and device == "cuda"  # Long enough for a missing wait to show.
    x = cb.randn((32, 64, 56, 56) if big else (2, 4, 5, 5), dtype=cb.float16, device=device)
    w = cb.randn(x.shape[1], x.shape[1], 3, 3, dtype=cb.float16, device=device) / 16
    with cb.options(deterministic=True), cb.cuda.Stream():
        y, pullback = cb.vjp(function, x, w)
        found = []
        for threshold in (2**62, 0, 0):
            monkeypatch.setattr(dispatch, "_WORTH_TWO_STREAMS", threshold)
            found.append([each.numpy() for each in pullback(y / (16 * 16))[::-1]])
    np.testing.assert_equal(found[1:], [found[0]] * 2)
    assert all(each.any() and np.isfinite(each).all() for each in found[0])


@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
def test_planar_gradients_that_share_a_copy_of_the_cotangent_stay_planar(name):
    rng = np.random.default_rng(0)
    values = [rng.integers(-1, 2, shape) for shape in [(2, 64, 9), (64, 64, 3), (2, 64, 9)]]

    def gradients(dtype, device):
        x, w, dy = (cb.asarray(each, dtype, device) for each in values)
        found = cb.vjp(lambda x, w: getattr(cb, name)(x, w, padding=1), x, w)[1](dy)
        return [(each.strides, each.tolist()) for each in found]

    assert gradients(cb.float16, "cuda") == gradients(cb.float32, "cpu")


@pytest.mark.parametrize(
    ("batch", "length", "taps", "stride", "dtype"),
    [(1, 8, 7, 1, cb.bfloat16), (3, 41, 4, 2, cb.float32), (1, 19, 1, 1, cb.float16)],
)
def test_a_small_convolution_is_a_gemv_with_any_epilogue(batch, length, taps, stride, dtype):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-1, 2, (count, size, 16)) for count, size in [(batch, length + 2), (5, taps)])
    skip = rng.integers(-9, 9, (batch, 5, (length - taps) // stride + 1))

    def layer(x, w, skip):
        return cb.abs(cb.conv1d(x[:, 2:].transpose(1, 2), w.transpose(1, 2), stride=stride) - skip)

    wanted = layer(*(cb.asarray(each, cb.float32) for each in (x, w, skip))).tolist()
    operands, names = [cb.asarray(each, dtype, "cuda") for each in (x, w, skip)], set()

    def check():
        compiled = cb.compile(layer)
        assert compiled(*operands).tolist() == wanted
        names.add(str(compiled.explain(*operands)))

    with cb.options(tune=False):
        on_every_candidate("cuda", check)
    assert any(re.search(r"\s{2}gemv of", name) for name in names), names


@pytest.mark.parametrize("extra", [(1, 8, 1, 1), (1, 1, 1, 1), (2, 8, 4, 8), (2, 1, 4, 8), (1, 8, 4, 1)])
def test_the_epilogue_of_a_transposed_convolution_whose_phases_become_channels(extra):
    shapes = [(2, 8, 3, 3), (8, 8, 2, 4), extra]
    x, w, other = (cb.asarray(np.moveaxis(whole_numbers(n, *size, c), -1, 1)) for n, c, *size in shapes)

    def layer(x, w, other):
        return cb.maximum(cb.conv_transpose2d(x, w, stride=(1, 2)), other)

    operands = [each.to("cuda") for each in (x, w, other)]
    assert_always("cuda", lambda: cb.compile(layer)(*operands), layer(x, w, other).numpy())


@pytest.mark.parametrize("dtype", [cb.float16, cb.float64])
def test_a_volume_convolved_to_few_channels(dtype):
    shapes = [(2, 3, 4, 5, 8), (4, 2, 3, 1, 8)]
    x, w = (cb.asarray(np.moveaxis(whole_numbers(*shape), -1, 1), dtype) for shape in shapes)
    operands, geometry = (x.to("cuda"), w.to("cuda")), {"stride": (1, 1, 2), "padding": (1, 1, 0)}
    assert "conv_narrow" in str(cb.explain(cb.conv3d, *operands, **geometry))
    assert_always("cuda", lambda: cb.conv3d(*operands, **geometry), cb.conv3d(x, w, **geometry).numpy())
