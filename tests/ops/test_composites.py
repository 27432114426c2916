"""What the table's records cannot say of the ops that are made of others, and of integer division."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cobia as cb
from tests.compiler.tools import assert_close
from tests.ops.candidates import on_every_candidate
from tests.ops.records import FLOATS, INTEGERS

RNG = np.random.default_rng(0)


def agree(call, arrays, device):
    """`call` takes `cb` or `F`, and the arrays. The result and the gradient by the first must agree."""
    tensors = [torch.tensor(each, requires_grad=each.dtype.kind == "f") for each in arrays]
    wanted = call(F, *tensors)
    gradient = torch.autograd.grad(wanted.sum(), tensors[0])[0]
    first, *others = (cb.asarray(each, device=device) for each in arrays)
    got, pullback = cb.vjp(lambda x: call(cb, x, *others), first)
    np.testing.assert_allclose(got.numpy(), wanted.detach(), 1e-12)
    np.testing.assert_allclose(pullback(cb.ones_like(got))[0].numpy(), gradient, 1e-11, 1e-15)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_weighted_losses(reduction):
    """The table would ask PyTorch for the weights' gradients, which it lacks."""
    x, soft, weight, classes = (
        RNG.normal(size=(4, 5, 3)),
        RNG.random((4, 5, 3)),
        RNG.random(5),
        RNG.integers(0, 5, (4, 3)),
    )
    how = {"reduction": reduction}
    agree(lambda f, x, t, w: f.nll_loss(x, t, w.detach(), ignore_index=1, **how), [x, classes, weight], "cpu")
    agree(lambda f, x, t, w: f.cross_entropy(x, t, w, label_smoothing=0.1, **how), [x, soft, weight], "cpu")
    for name in ("mse_loss", "l1_loss"):
        agree(
            lambda f, x, t, w, name=name: getattr(f, name)(x, t, weight=w, **how),
            [x, soft, soft[::-1].copy()],
            "cpu",
        )

    def binary(f, x, t, w):
        return f.binary_cross_entropy_with_logits(
            x, t, w[:, None].detach(), pos_weight=w[:3].detach() * 3, **how
        )

    agree(binary, [x, soft, weight], "cpu")


def test_a_target_that_broadcasts_is_warned_of():
    with pytest.warns(
        UserWarning, match=r"\(3, 1\) and target of shape \(3,\) broadcast to \(3, 3\)"
    ) as caught:
        assert cb.mse_loss(cb.ones(3, 1), cb.zeros(3)).item() == 1
    assert caught[0].filename == __file__


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_to_num_gives_the_dtypes_extremes(dtype, device):
    largest = torch.finfo(getattr(torch, dtype.name)).max
    x = cb.asarray([np.nan, np.inf, -np.inf, 2], dtype, device)
    assert cb.nan_to_num(x).tolist() == [0, largest, -largest, 2]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_division_that_the_hardware_leaves_undefined(dtype, device):
    least = int(np.iinfo(dtype.numpy).min)
    a, b = cb.asarray([5, least], dtype, device), cb.asarray([0, -1 if dtype.signed else 1], dtype, device)
    assert (a // b).tolist() == cb.div(a, b, rounding_mode="trunc").tolist() == [0, least]
    assert (a % b).tolist() == cb.fmod(a, b).tolist() == [0, 0]


def test_floor_division_is_of_the_exact_quotient(device):
    assert (cb.asarray([1.0, -1.0], cb.float64, device) // 0.1).tolist() == [1 // 0.1, -1 // 0.1] == [9, -10]


@pytest.mark.parametrize("power", [np.inf, -np.inf])
def test_lp_pool_of_an_infinite_power(power, device):
    x = RNG.normal(size=(2, 3, 8))
    wanted = (np.max if power > 0 else np.min)(abs(x).reshape(2, 3, 4, 2), -1)
    assert cb.lp_pool1d(cb.asarray(x, device=device), power, 2).tolist() == wanted.tolist()


def test_fractional_pooling_draws_windows_for_each_plane(device):
    x = cb.arange(256.0, device=device).view(16, 16).expand(4, 8, 16, 16)
    pool = cb.compile(lambda x: cb.fractional_max_pool2d(x, 2, output_ratio=0.7))
    cb.manual_seed(0)
    first, second = pool(x).numpy(), pool(x).numpy()
    assert first.shape == (4, 8, 11, 11)
    assert len(np.unique(first.reshape(32, -1), axis=0)) > 8
    assert (first != second).any()
    assert (first[..., 0, 0] == 17).all() and (first[..., -1, -1] == 255).all()
    assert set(np.diff(first).flat) == {1, 2}


def test_unpooling_undoes_pooling_with_no_batch(device):
    def both(f, x):
        return f.max_unpool2d(*f.max_pool2d(x, 3, 2, 1, return_indices=True), 3, 2, 1, x.shape[1:])

    agree(both, [RNG.normal(size=(3, 7, 8))], device)


def test_einsum_multiplies_the_smallest_pair_first():
    """From the left, it would need 8 TB."""
    a, b = cb.ones(10**6, 2), cb.ones(10**6)
    assert cb.einsum("ij,kj,k->i", [a, a, b])[-1].item() == 2 * 10**6


def test_einsum_takes_part_in_pytorchs_autograd():
    a, b = torch.ones(2, 3, requires_grad=True), torch.ones(3)
    cb.einsum("ij,j->", a, b * 2).backward()
    assert a.grad.tolist() == [[2] * 3] * 2


@pytest.mark.parametrize("dtype", [cb.float32, cb.bfloat16, cb.int32], ids=str)
def test_scatter_add_into_a_table_that_is_taken_in_slabs(dtype):
    table, rows = (RNG.integers(-4, 4, (count, 192)) for count in (4000, 5000))
    index = RNG.integers(0, 4000, 5000)
    operands = (
        cb.asarray(table, dtype, "cuda"),
        0,
        cb.asarray(index, device="cuda"),
        cb.asarray(rows, dtype, "cuda"),
    )
    np.add.at(table, index, rows)
    assert cb.index_add(*operands).tolist() == table.tolist()


@pytest.mark.parametrize("dtype", [cb.float32, cb.bfloat16, cb.int8], ids=str)
def test_an_update_in_place_on_the_cpu_touches_only_what_it_names(dtype):
    table, index = cb.zeros(20, 100_000, dtype=dtype).T[::-1], cb.asarray([7, 3, 7])
    tracemalloc.start()
    table.index_add_(0, index, cb.ones(3, 20, dtype=dtype))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < table.numel() // 4
    assert table[:8].tolist() == [[count] * 20 for count in np.bincount([7, 3, 7])]
    assert table.float().sum().item() == 60


def test_the_second_derivative_of_an_embedding_leaves_out_the_padding(device):
    ids, weight = cb.asarray([0, 2, 2, 1], device=device), cb.ones(3, 1, device=device)

    def slopes(scale):
        return cb.value_and_grad(lambda w: (cb.embedding(ids, w, 1) * scale).sum())(weight)[1].square().sum()

    assert cb.value_and_grad(slopes)(cb.ones(4, 1, device=device))[1].tolist() == [[2], [4], [4], [0]]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_awkward_scale_factors_place_pixels_as_pytorch_does_on_a_gpu(mode):
    x = torch.randn(1, 2, 5, 16, dtype=torch.float64, device="cuda")
    for scale in [(2.1, 1), (1.1, 2), 2.05, 1.01, (0.7, 82 / 16), 1 / 3]:
        torch.testing.assert_close(*(f.interpolate(x, scale_factor=scale, mode=mode) for f in (cb, F)))


def test_a_compiled_update_in_place_copies_no_table(device):
    table, index, rows = (
        cb.asarray(each, device=device) for each in (np.zeros((50, 4)), [1, 1, 7], np.ones((3, 4)))
    )
    step = cb.compile(lambda table: (table.index_add_(0, index, rows), None)[1])
    step(table), step(table)
    assert table[:, 0].tolist() == (2 * np.bincount([1, 1, 7], minlength=50)).tolist()
    report = str(step.explain(table))
    assert "ScatterSumInPlace" in report and "copy" not in report


def test_interpolate_takes_an_epilogue_and_its_gradient_repeats(device):
    x, skip = cb.randn(2, 8, 5, 6, device=device), cb.randn(2, 8, 10, 12, device=device)

    def merge(x, skip):
        return cb.relu(cb.interpolate(x, scale_factor=2, mode="bilinear") + skip)

    fused = cb.compile(merge)
    assert_close(fused(x, skip), merge(x, skip))
    assert "Resample[add, relu]" in str(fused.explain(x, skip))
    pullback = cb.vjp(merge, x, skip)[1]

    def check():
        assert pullback(skip)[0].tolist() == pullback(skip)[0].tolist()

    with cb.options(deterministic=True, workspace_limit=0):
        on_every_candidate(device, check)
