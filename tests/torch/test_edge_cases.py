"""Values and spellings that OpInfo's samples do not have."""

import copy

import pytest
import torch
from torch.nn import functional

from tests.torch.tools import (
    assert_matches_eager,
    assert_same_results,
    perceptron,
    steps,
    strict,
)


@pytest.mark.parametrize("offset", [0, 100, 1e6, -1e9, torch.finfo().min])
def test_cross_entropy_keeps_its_digits_under_large_logits(device, offset):
    logits = (torch.tensor([[12.0, 0, -1], [1, 1, 1]], device=device) + offset).requires_grad_()
    classes = torch.tensor([0, 2], device=device)
    found, expected = (
        (losses := loss(logits, classes, reduction="none"), *torch.autograd.grad(losses.sum(), logits))
        for loss in (strict(functional.cross_entropy), functional.cross_entropy)
    )
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=2e-7)


def test_cross_entropy_makes_no_float32_copy_of_its_logits(device):
    x, weight = (torch.randn(rows, 8, device=device).bfloat16().requires_grad_() for rows in (64, 999))
    classes = torch.randint(999, (64,), device=device)
    ops = steps(lambda x: functional.cross_entropy((x @ weight.T).float(), classes), x)
    assert any(op.startswith("CrossEntropy(bfloat16[64, 999]") for op in ops)
    assert not any("float32[64, 999" in op for op in ops)


@pytest.mark.filterwarnings("ignore:cobia leaves")
def test_cross_entropy_does_not_broadcast_its_target():
    compiled = strict(functional.cross_entropy, fallback=True)
    with pytest.raises(RuntimeError, match="size mismatch"):
        compiled(torch.zeros(2, 3, 4, 4), torch.zeros(2, 1, 4, dtype=torch.int64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_uniform_draws_stay_below_their_bound(device, dtype):
    low, high = 64, 64 + 8 * 64 * torch.finfo(dtype).eps  # Nine values, so that many would round to the last.
    x = torch.empty(10_000, dtype=dtype, device=device)
    draws = strict(lambda x: torch.empty_like(x).uniform_(low, high))(x)
    assert (draws.min().item(), len(draws.unique())) == (low, 8) and draws.max().item() < high


def test_einsum_with_labels_in_lists(device):
    x = torch.randn(3, 3, device=device, requires_grad=True)
    assert_matches_eager(lambda x: (torch.einsum(x, [0, 0], [0]), torch.einsum(x, [0, 1], x, [1, 2])), x)


def test_an_optimizer_s_step(device):
    model, x = perceptron(device), torch.randn(5, 4, device=device)
    reference = copy.deepcopy(model)
    for each in (model, reference):
        step = torch.optim.RMSprop(each.parameters(), foreach=False).step
        step = strict(step, fullgraph=False) if each is model else step
        for _ in range(2):
            each(x).square().sum().backward()
            step()
    assert_same_results(list(model.parameters()), list(reference.parameters()))
