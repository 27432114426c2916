"""Rows that are short, long or misaligned, and functions that an eager call on a GPU fuses."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import cobia as cb
from cobia.core import dispatch
from cobia.core.backend import backend_for
from cobia.core.device import as_device
from tests.ops.candidates import on_every_candidate

TORCH = SimpleNamespace(**(vars(torch) | vars(torch.nn.functional)))
RNG = np.random.default_rng(0)
TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
DTYPES = ["float32", "bfloat16"]


def normal(*shape):
    return RNG.normal(size=shape)


def channels_last(*shape):
    return np.moveaxis(normal(shape[0], *shape[2:], shape[1]), -1, 1)


def upload(array, dtype):
    """In the array's own order."""
    order = np.argsort([-stride for stride in array.strides], kind="stable").tolist()
    tensor = cb.asarray(array.transpose(order).copy(), dtype if array.dtype.kind == "f" else None, "cuda")
    return tensor.permute(np.argsort(order).tolist())


def check(call, *arrays, dtype="float32", gradients=1):
    """On every candidate, the result and the gradients by the first so many arrays are as in float64."""
    ours = [upload(each, dtype) for each in arrays]
    theirs = [torch.tensor((x.double() if x.dtype.is_floating_point else x).numpy()) for x in ours]
    leaves = [each.requires_grad_() for each in theirs[:gradients]]
    result = call(TORCH, *theirs)
    cotangent = cb.asarray(normal(*result.shape), dtype, "cuda")
    seed = torch.tensor(cotangent.double().numpy())
    expected = [result.detach(), *(torch.autograd.grad(result, leaves, seed) if leaves else ())]

    def run():
        found = [call(cb, *ours)]
        if gradients:
            found += cb.vjp(lambda *xs: call(cb, *xs, *ours[gradients:]), *ours[:gradients])[1](cotangent)
        for actual, wanted in zip(found, expected, strict=True):
            limit = TOLERANCES[dtype] * float(wanted.abs().max()) * wanted.is_floating_point()
            np.testing.assert_allclose(actual.double().numpy(), wanted, 0, limit)

    on_every_candidate("cuda", run)


def launches(call):
    """Of the plans that `call` needs, none of which it may use twice."""
    backend, plans = backend_for(as_device("cuda")), []
    plan = backend.plan
    dispatch.clear_plans()
    with mock.patch.object(backend, "plan", lambda problem: plans.append(plan(problem)) or plans[-1]):
        call()
    return sum(len(each.commands) for each in plans)


@pytest.mark.parametrize(("dtype", "length"), [("bfloat16", 197), ("bfloat16", 70_001), ("float32", 577)])
def test_softmax_of_misaligned_rows(dtype, length):
    check(lambda f, x: f.log_softmax(x, -1), normal(9 if length < 1000 else 2, length), dtype=dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(67, 49), (41, 129), (300, 1501), (150, 22623), (3, 200_003), (2, 262144)])
def test_every_op_on_rows(dtype, shape):
    x, classes = normal(*shape), RNG.integers(0, shape[1], shape[0])
    for name in ("softmax", "log_softmax", "var", "logsumexp", "amax", "mean", "cumsum"):
        check(lambda f, x, name=name: getattr(f, name)(x, -1), x, dtype=dtype)
    check(lambda f, x, classes: f.cross_entropy(x, classes), x, classes, dtype=dtype)


@pytest.mark.parametrize("name", ["var", "argmax"])
@pytest.mark.parametrize("shape", [(16, 261), (259, 49)])
def test_a_reduction_takes_both_ends_of_a_misaligned_row(name, shape):
    x = normal(*shape)
    x[np.arange(16), [*range(8), *range(-8, 0)]] = 9
    x[::2, 30] = 9  # The first of equals wins.
    check(lambda f, x: getattr(f, name)(x, -1), x, dtype="bfloat16", gradients=0)


def test_variance_across_odd_planes():
    check(lambda f, x: f.var(x, 1), normal(1, 600, 17, 17), dtype="bfloat16", gradients=0)


def test_softmax_over_the_classes_of_pixels():
    check(lambda f, x: f.softmax(x, 1), channels_last(2, 21, 5, 8), dtype="bfloat16")


@pytest.mark.parametrize("length", [49, 700])
def test_running_sums_of_short_rows(length):
    check(lambda f, x: f.cumsum(x, -1), normal(19, length))


@pytest.mark.parametrize("shape", [(3, 5, 7, 7), (1, 3, 1, 4099)])
def test_a_broadcast_along_odd_rows(shape):
    check(
        lambda f, x, a, b: x * a + b, normal(*shape), normal(shape[1], 1, 1), normal(shape[-1]), gradients=3
    )


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("x", "widths"),
    [
        (normal(2, 3, 5, 37), (3, 2, 1, -1)),
        (channels_last(2, 8, 3, 5), (2, 2, 2, 2)),
        (normal(1, 2, 3, 2), (1, 0, 0, 1)),
        (normal(3, 5, 6), (4, 4)),
        (normal(1, 2, 1031), (3, 2)),
    ],
)
def test_padding(mode, x, widths):
    check(lambda f, x: f.pad(x, widths, mode, *[1.5] * (mode == "constant")), x, dtype="bfloat16")


@pytest.mark.parametrize("shape", [(2, 8, 3, 4), (2, 4, 5, 7), (3, 12, 2, 1)])
def test_a_shuffle_into_rows_shorter_than_a_run(shape):
    check(lambda f, x: f.pixel_shuffle(x, 2), normal(*shape), dtype="bfloat16")


def test_rows_that_are_aligned_only_to_pairs():
    check(lambda f, x: x.transpose(0, 1).contiguous(), normal(5, 3, 18), dtype="bfloat16", gradients=0)
    check(lambda f, table, tokens: f.embedding(tokens, table), normal(9, 6), RNG.integers(9, size=100))


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 9), ("bfloat16", 35), ("float32", 5)])
def test_an_embedding_of_odd_width(dtype, width):
    tokens = RNG.integers(7, size=(3, 23))
    check(lambda f, table, tokens: f.embedding(tokens, table), normal(7, width), tokens, dtype=dtype)


@pytest.mark.parametrize("widths", [(8, 16), (58, 6, 2), (3, 1)])
def test_cat_of_any_widths(widths):
    parts = [channels_last(3, width, 3, 5) for width in widths]
    check(lambda f, *xs: f.cat(xs, 1), *parts, dtype="bfloat16", gradients=2)


@pytest.mark.parametrize(("groups", "depth"), [(4, 4), (2, 24)])
def test_a_filter_gradient_by_merged_groups(groups, depth):
    x, w = channels_last(2, groups * depth, 5, 5), channels_last(groups * 8, depth, 3, 3)
    check(lambda f, w, x: f.conv2d(x, w, padding=1, groups=groups), w, x, dtype="bfloat16")


@pytest.mark.parametrize(
    ("x", "w", "stride"),
    [
        (channels_last(2, 3, 37, 35), (64, 3, 7, 7), 2),
        (normal(1, 1, 3, 9, 20), (40, 1, 3, 3, 3), 1),
        pytest.param(normal(2, 3, 21, 33), (24, 3, 3, 3), 1, marks=pytest.mark.gpu),
        pytest.param(normal(2, 1, 1500), (104, 1, 10), 5, marks=pytest.mark.gpu),
        pytest.param(normal(300, 4, 40, 70), (96, 4, 4, 4), 4, marks=pytest.mark.gpu),
    ],
)
def test_a_stem_keeps_an_infinity_to_its_windows(x, w, stride):
    x, w = upload(x, "float16"), upload(normal(*w), "float16")
    x[(0, 0, *[2] * (x.ndim - 3), 16)] = np.inf
    convolve = getattr(cb, f"conv{x.ndim - 2}d")
    expected = convolve(x.to("cpu").float(), w.to("cpu").float(), None, stride, 1).numpy()
    with cb.options(exclude=["cuDNN", "unfolded", "im2col", "repacked", "mma", "wgmma"]):
        assert launches(lambda: convolve(x, w, None, stride, 1)) == 1
        np.testing.assert_allclose(convolve(x, w, None, stride, 1).numpy(), expected, 1e-3, 1e-3)


def test_a_pointwise_filter_gradient_by_images():
    check(lambda f, w, x: f.conv2d(x, w), normal(8, 16, 1, 1), normal(3, 16, 4, 6), dtype="bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shapes", [((16, 2052), (2052, 1024)), ((8, 577, 64), (8, 64, 577)), ((4, 512), (512, 9001))]
)
def test_products_of_misaligned_rows(shapes):
    check(lambda f, a, b: a @ b, *(normal(*shape) for shape in shapes), dtype="bfloat16", gradients=2)


@pytest.mark.parametrize(
    ("function", "forward", "backward"),
    [
        (lambda x, y, _: cb.pad(x, (2, 2, 1, 1), "reflect"), 1, 1),
        (lambda x, y, _: cb.roll(x, (1, 2), (1, 2)), 1, 1),
        (lambda x, y, _: cb.cat([x, y, y], 1), 1, 1),
        (lambda x, y, _: cb.flip(x, (2,)), 1, 1),
        (lambda x, y, _: cb.mse_loss(x, y), 1, 1),
        (lambda x, y, _: cb.binary_cross_entropy_with_logits(x, y), 1, 1),
        (lambda x, y, classes: cb.cross_entropy(x, classes), 2, 1),
        (lambda x, y, _: cb.normalize(x), 1, 1),
        (lambda x, y, _: cb.logsumexp(x, 1), 1, 1),
        (lambda x, y, _: cb.amax(x, -1), 1, 1),
        (lambda x, y, _: cb.mean(x, (1, 2)), 1, 1),
    ],
)
def test_an_eager_call_takes_few_launches(function, forward, backward):
    x, y, classes = (
        upload(each, "float32") for each in (normal(4, 6, 8), normal(4, 6, 8), np.ones((4, 8), int))
    )
    assert launches(lambda: function(x, y, classes)) == forward
    result, pullback = cb.vjp(lambda x: function(x, y, classes), x)
    assert launches(lambda: pullback(result)) == backward


@pytest.mark.parametrize("loss", [cb.cross_entropy, cb.binary_cross_entropy_with_logits])
def test_a_fused_loss_has_a_second_derivative(loss):
    target = np.array([2, -100, 0]) if loss is cb.cross_entropy else RNG.random((3, 4))
    x, direction = normal(3, 4), normal(3, 4)
    theirs = getattr(TORCH, loss.__name__)
    expected = torch.autograd.functional.vhp(
        lambda x: theirs(x, torch.tensor(target)), torch.tensor(x), torch.tensor(direction)
    )[1]
    x, target, direction = (upload(each, "float64") for each in (x, target, direction))
    (found,) = cb.vjp(lambda x: cb.value_and_grad(loss)(x, target)[1], x)[1](direction)
    np.testing.assert_allclose(found.numpy(), expected, 1e-10, 1e-14)


def test_explain_shows_the_steps_of_a_fused_function():
    x = upload(normal(4, 6, 8), "float32")
    steps = cb.explain(cb.mse_loss, x, x * 2).ops
    assert 1 <= len(steps) <= 2  # As separate ops, it is a difference, a square and a mean.
    for _, verdicts in steps:
        (chosen,) = (verdict for verdict in verdicts if verdict.chosen)
        assert chosen.seconds is not None
