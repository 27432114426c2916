"""Short and odd rows, few classes, the statistics that gradients read, and top-k by selection."""

import importlib
from functools import partial

import numpy as np
import pytest
import torch

import cobia as cb
from cobia.core import dispatch
from tests.ops.candidates import on_every_candidate
from tests.ops.test_odd_shapes import RNG, channels_last, check, launches, normal, upload

gpu = pytest.mark.gpu


@pytest.fixture
def staged(monkeypatch):
    """Small arrays get the kernels of large ones."""
    monkeypatch.setattr(importlib.import_module("cobia.cuda.ops.row_program.teams"), "MANY_ELEMENTS", 0)
    dispatch.clear_plans()
    yield
    dispatch.clear_plans()


def cases(*everywhere, on_a_gpu):
    return [*everywhere, *(pytest.param(*each, marks=gpu) for each in on_a_gpu)]


@pytest.mark.parametrize(
    ("dtype", "shape"),
    cases(
        ("bfloat16", (3, 21, 5, 9)),
        on_a_gpu=[
            ("float32", (3, 150, 7, 9)),
            ("float16", (2, 80, 9, 8)),
            ("bfloat16", (5, 2, 8, 31)),
            ("float32", (5, 4, 8, 31)),
            ("bfloat16", (7, 2, 15, 15)),
            ("float16", (7, 4, 14, 15)),
            ("bfloat16", (7, 3, 15, 15)),
        ],
    ),
)
def test_softmax_transposes_staged_rows(staged, dtype, shape):
    check(lambda f, x: f.softmax(x, 1), channels_last(*shape), dtype=dtype)


@gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(333, 3), (301, 49), (67, 174), (35, 577), (9, 2999)])
def test_staged_rows(staged, dtype, shape):
    x, weight = normal(*shape), normal(shape[1])
    check(lambda f, x: f.log_softmax(x, -1), x, dtype=dtype)
    check(lambda f, x, w: f.layer_norm(x, shape[1:], w, w), x, weight, dtype=dtype, gradients=2)
    check(lambda f, x, w: f.mul(x, w), x, normal(shape[0], 1), dtype=dtype, gradients=2)
    check(lambda f, x: f.cumsum(x, -1), x, dtype=dtype)


@gpu
@pytest.mark.parametrize(
    ("dtype", "make", "shape"),
    [
        (dtype, make, (batch, classes, 24, side))
        for dtype, side in (("float32", 31), ("bfloat16", 32))
        for make in (normal, channels_last)
        for batch, classes in ((200, 4), (50, 19), (12, 150))
    ],
)
def test_cross_entropy_over_few_classes(dtype, make, shape):
    classes = RNG.integers(0, shape[1], (shape[0], *shape[2:]))
    classes[:, 1] = -100
    check(lambda f, x, classes: f.cross_entropy(x, classes), make(*shape), classes, dtype=dtype)


@gpu
@pytest.mark.parametrize(
    ("name", "shape", "dim"),
    [
        (name, shape, dim)
        for name in ("amax", "amin", "var", "logsumexp", "norm")
        for shape, dim in (((300, 49), 1), ((3, 70_001), 1), ((9001, 24), 0), ((6, 40, 361), (0, 2)))
    ],
)
def test_a_gradient_reads_the_statistics_of_its_reduction(name, shape, dim):
    ties = np.clip(np.round(normal(*shape)), -2, 2)
    check(lambda f, x: getattr(f, name)(x, dim=dim), ties, dtype="bfloat16")


@pytest.mark.parametrize("loss", [cb.mse_loss, cb.l1_loss, cb.binary_cross_entropy_with_logits])
def test_a_loss_saves_its_slopes_and_not_its_operands(loss):
    x, target = (upload(each, "float32") for each in (normal(4, 6, 8), RNG.random((4, 6, 8))))
    assert launches(lambda: cb.vjp(lambda x: loss(x, target), x)) == 1
    result, pullback = cb.vjp(lambda x: loss(x, target), x)
    expected = cb.vjp(lambda x: loss(x, target.cpu()), x.cpu())[1](result.cpu())[0]
    x.zero_(), target.zero_()
    np.testing.assert_allclose(pullback(result)[0].numpy(), expected.numpy(), 1e-5, 1e-9)


@pytest.mark.parametrize(
    ("dtype", "length", "k", "largest"),
    cases(
        ("bfloat16", 1001, 50, True),
        on_a_gpu=[
            ("float32", 4100, 5, False),
            ("float16", 200, 8, False),
            ("float16", 256, 50, True),
            ("bfloat16", 50_257, 128, True),
            ("float32", 128_256, 50, True),
            ("float16", 32_000, 1, False),
            ("int8", 3001, 9, False),
            ("int32", 3001, 9, True),
        ],
    ),
)
def test_topk_is_stable_however_many_pass_its_threshold(dtype, length, k, largest):
    rows = np.stack([30 * normal(length), np.zeros(length), np.arange(length) % 128, *30 * normal(2, length)])
    rows[3, ::2], rows[4, [0, -1]] = -0.0, (120 if largest else -120)
    if "float" in dtype:
        rows[3, 1::4] = np.nan
    x = cb.asarray(np.clip(rows, -127, 127), device="cuda").to(getattr(cb, dtype))
    keys = np.nan_to_num(x.double().numpy(), nan=np.inf)
    expected = np.argsort(-keys if largest else keys, -1, kind="stable")[:, :k]

    def run():
        values, indices = cb.topk(x, k, largest=largest)
        np.testing.assert_array_equal(indices.numpy(), expected)
        np.testing.assert_array_equal(
            values.double().numpy(), np.take_along_axis(x.double().numpy(), expected, 1)
        )

    on_every_candidate("cuda", run)


@pytest.mark.parametrize("name", ["amax", "var", "logsumexp", "norm"])
def test_statistics_take_part_in_a_second_derivative(name):
    x, direction = normal(3, 4), normal(3, 4)

    def loss(f, x):
        return (getattr(f, name)(x, dim=1) ** 3).sum()

    expected = torch.autograd.functional.vhp(partial(loss, torch), torch.tensor(x), torch.tensor(direction))[
        1
    ]
    pullback = cb.vjp(lambda x: cb.value_and_grad(partial(loss, cb))(x)[1], cb.asarray(x))[1]
    np.testing.assert_allclose(pullback(cb.asarray(direction))[0].numpy(), expected, 1e-10, 1e-12)


@gpu
@pytest.mark.parametrize("make", [normal, channels_last])
def test_two_classes_on_odd_planes(make):
    x, classes = make(25, 2, 75, 75), RNG.integers(0, 2, (25, 75, 75))
    check(lambda f, x, classes: f.cross_entropy(x, classes), x, classes, dtype="bfloat16")
    check(lambda f, x: f.softmax(x, 1), x, dtype="bfloat16")
