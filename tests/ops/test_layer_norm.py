"""What the table of ops cannot say about layer and RMS norm."""

import numpy as np
import pytest
import torch

import cobia as cb
from tests.ops.candidates import on_every_candidate


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def test_a_large_mean_loses_no_digits(device):
    x = cb.asarray([[30000.0, 30002.0] * 48], device=device)

    def check():
        np.testing.assert_allclose(cb.layer_norm(x, 96).numpy(), [[-1, 1] * 48], atol=1e-3)

    on_every_candidate(device, check)


def test_statistics(device):
    values = normal(3, 4, 6)
    x = cb.asarray(values, device=device)
    results = cb.layer_norm(x, (4, 6), eps=0.1, return_stats=True)
    expected = torch.native_layer_norm(torch.from_numpy(values).double(), (4, 6), None, None, 0.1)
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result.numpy(), wanted, rtol=1e-5, atol=1e-6)
    assert [each.dtype for each in cb.layer_norm(x.to(cb.float16), 6, return_stats=True)[1:]] == [
        cb.float32
    ] * 2
    with pytest.raises(cb.Error, match="statistics of a norm have no gradient"):
        cb.value_and_grad(lambda x: cb.sum(cb.layer_norm(x, 6, return_stats=True)[1]))(x)


@pytest.mark.parametrize("dtype", [cb.float16, cb.float32, cb.float64], ids=str)
def test_the_default_epsilon_is_pytorchs(dtype):
    x = np.full((1, 4), 3e-4 if dtype is not cb.float64 else 1e-8, dtype.numpy)
    expected = torch.nn.functional.rms_norm(torch.from_numpy(x), (4,))
    np.testing.assert_allclose(cb.rms_norm(x, 4), expected, rtol=1e-3)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("rows, width", [(700, 16), (21, 520), (3, 8200), (3, 40000)])
def test_gradients_of_many_rows_and_of_wide_ones(device, name, rows, width):
    """Teams that take several rows each, and rows that do not fit in registers."""
    arrays = [normal(rows, width), normal(width, seed=1), normal(width, seed=2)][: 2 + (name == "layer_norm")]
    dy = normal(rows, width, seed=3)
    leaves = [torch.from_numpy(array).double().requires_grad_() for array in arrays]
    y = getattr(torch.nn.functional, name)(leaves[0], (width,), *leaves[1:], 1e-5)
    expected = [y.detach(), *torch.autograd.grad(y, leaves, torch.from_numpy(dy).double())]
    tensors = [cb.asarray(array, device=device) for array in (*arrays, dy)]

    def check():
        y, pullback = cb.vjp(lambda x, *rest: getattr(cb, name)(x, width, *rest, 1e-5), *tensors[:-1])
        for result, wanted in zip([y, *pullback(tensors[-1])], expected, strict=True):
            np.testing.assert_allclose(result.numpy(), wanted, atol=2e-6 * float(wanted.abs().max()))

    on_every_candidate(device, check)


@pytest.mark.parametrize("dtype", [cb.bfloat16, cb.float32], ids=str)
def test_the_compiler_adds_a_residual_in_the_norm(device, dtype):
    def block(x, branch, weight):
        total = x + branch
        return cb.rms_norm(total, 64, weight), total * 2, cb.layer_norm(branch + x * x, 64)

    arrays = [
        cb.asarray(normal(*shape, seed=seed), dtype, device)
        for seed, shape in enumerate([(5, 64), (5, 64), (64,)])
    ]
    for function, steps in [(block, 4), (lambda *arrays: block(*arrays)[:1], 1)]:
        fast = cb.compile(function)
        ops = [step.op.partition("(")[0] for step in fast.explain(*arrays).steps]
        assert len(ops) <= steps
        for result, wanted in zip(fast(*arrays), function(*arrays), strict=True):
            np.testing.assert_allclose(
                result.to(cb.float32).numpy(),
                wanted.to(cb.float32).numpy(),
                rtol=1e-2 if dtype is cb.bfloat16 else 1e-5,
                atol=1e-6,
            )
    assert len(ops) == 1


@pytest.mark.gpu
def test_over_2_to_the_31_elements(gigabytes):
    tail = cb.asarray(normal(1, 1024), cb.float16, "cuda")
    x = tail.expand(2097153, 1024).contiguous()
    x[:-1] *= 0.5
    np.testing.assert_allclose(
        cb.rms_norm(x, 1024, eps=1.0)[-1].numpy(), cb.rms_norm(tail, 1024, eps=1.0)[0].numpy(), rtol=1e-3
    )
