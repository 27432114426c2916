"""A compiled model follows PyTorch's modes, seeds and settings."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

from cobia.core import dispatch
from tests.torch.tools import (
    assert_close,
    assert_matches_eager,
    assert_same_results,
    convolutions,
    perceptron,
    perturbed,
    steps,
    strict,
)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(device, mode):
    with mode():
        model = convolutions(device).append(nn.Upsample(scale_factor=2)).append(nn.RMSNorm(8, device=device))
        x = torch.randn(2, 3, 8, 8, device=device)
        assert assert_matches_eager(model, x) == ["inference"]
        assert assert_matches_eager(model.eval(), x, compile=lambda m: strict(m, freeze=True)) == [
            "inference"
        ]
        assert not strict(model)(x).requires_grad


def test_autocast(device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    model, x = (
        perturbed(nn.Sequential(layer, nn.Linear(16, 4))).to(device),
        torch.randn(2, 8, 16, device=device),
    )
    model[0].activation = functional.gelu  # At ReLU's kink, a rounding would change a whole gradient.
    with torch.autocast(device, torch.bfloat16):
        assert_matches_eager(model, x, tolerance=4e-2)
        ops = steps(model, x)
    products = [op for op in ops if op.startswith(("Matmul", "Attention"))]
    assert products and all("(bfloat16" in op for op in products)


def test_pytorch_s_rules_for_integers(device):
    x = torch.tensor([1, 200, 255], dtype=torch.uint8, device=device)
    torch.set_default_dtype(torch.float64)
    try:
        assert_matches_eager(lambda x: (x / 3, x.sqrt(), x < -1), x, tolerance=1e-14)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_break_in_the_graph(device):
    class Branching(nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            return self[2](y.tanh() if y.sum() > 0 else y.sin())

    model, x = Branching(*perceptron(device)), torch.randn(5, 4, device=device)
    kinds = assert_matches_eager(model, x, compile=lambda model: strict(model, fullgraph=False))
    assert kinds == ["forward", "forward", "backward", "backward"]


def test_the_seed_repeats_random_numbers(device):
    def function(x):
        attended = functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        return functional.dropout(x, 0.25), functional.dropout(x, 0.25), torch.randn_like(x), attended

    compiled, x = strict(function), torch.ones(1, 1, 64, 64, device=device)
    runs = []
    for seed in (1, None, 1, 2):
        seed and torch.manual_seed(seed)
        runs.append(torch.stack(compiled(x)))
    assert [[torch.equal(a, b) for a, b in zip(run, runs[0], strict=True)] for run in runs[1:]] == [
        [False] * 4, [True] * 4, [False] * 4,
    ]  # fmt: skip
    first, second, normal, attended = runs[0]
    assert first.unique().tolist() == pytest.approx([0, 4 / 3]) and not torch.equal(first, second)
    moments = [first.mean(), normal.mean(), normal.std(), attended.mean()]
    assert [each.item() for each in moments] == pytest.approx([1, 0, 1, 1], abs=0.06)


def test_gradients_see_the_forward_pass_s_dropout(device):
    def function(x, v):
        return functional.dropout(x, 0.5), functional.scaled_dot_product_attention(x, x, v, dropout_p=0.5)

    x, v = (
        torch.ones(1, 8, 8, device=device, requires_grad=True),
        torch.eye(8, device=device, requires_grad=True),
    )
    dropped, weights = strict(function)(x, v)
    strict(function)(x, v)
    dx, dv = torch.autograd.grad([dropped, weights], [x, v], [torch.ones_like(x), torch.zeros_like(x)], True)
    assert_close(dx, dropped.detach())
    (dv,) = torch.autograd.grad(weights, v, torch.eye(8, device=device)[None])
    assert_close(dv, weights[0].T.detach())


def test_settings_for_tf32_and_determinism_reach_each_op(device, monkeypatch):
    seen, plans_for = {}, dispatch.plans_for

    def note(problems):
        seen.update({each.op.name[:4]: (each.options.tf32, each.options.deterministic) for each in problems})
        return plans_for(problems)

    monkeypatch.setattr(dispatch, "plans_for", note)
    compiled = strict(lambda x, w: functional.conv1d(x, w).softmax(1) @ w[0].T)
    operands = torch.randn(2, 4, 5, device=device), torch.randn(4, 4, 3, device=device)
    for conv_tf32, matmul_tf32, deterministic in (
        (True, False, False),
        (False, True, False),
        (False, False, True),
    ):
        torch.set_float32_matmul_precision("high" if matmul_tf32 else "highest")
        torch.use_deterministic_algorithms(deterministic)
        try:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=conv_tf32):
                compiled(*operands)
        finally:
            torch.set_float32_matmul_precision("highest")
            torch.use_deterministic_algorithms(False)
        assert (seen["Conv"], seen["Matm"]) == ((conv_tf32, deterministic), (matmul_tf32, deterministic))


def test_threads_share_a_model(device):
    compiled, results = strict(model := perceptron(device)), {}
    batches = torch.randn(4, 5, 4, device=device).clone()

    def work(at):
        for _ in range(20):
            results[at] = torch.autograd.grad(compiled(batches[at]).square().sum(), model[0].weight)

    work(0)
    threads = [threading.Thread(target=work, args=(at,)) for at in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    expected = [torch.autograd.grad(model(x).square().sum(), model[0].weight) for x in batches]
    assert_same_results([results[at] for at in range(4)], expected)
