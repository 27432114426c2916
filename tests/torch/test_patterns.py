"""Attention, GELU and norms that are written by hand run as one op. What only looks like them does not."""

import math

import pytest
import torch
from torch.nn import functional

from tests.torch.tools import assert_matches_eager, steps, strict

LOWEST = torch.finfo(torch.float32).min


def scores(q, k):
    return q @ k.transpose(-2, -1)


def in_place(q, k, v, mask, bias):
    weights = scores(q, k)
    weights /= math.sqrt(q.shape[-1])
    weights += bias
    return torch.matmul(weights.masked_fill_(mask, -math.inf).softmax(-1), v)


def flat_batch(q, k, v, mask, bias):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    weights = torch.bmm(q, k.mT).view(2, 3, 5, 5) + bias
    return torch.bmm(functional.softmax(weights.view(6, 5, 5), dim=-1), v)


def windows(q, k, v, mask, bias):
    weights = (scores(q, k) + bias).view(1, 2, 3, 5, 5) + torch.stack([mask, mask.T])[:, None] * -100.0
    return weights.view(-1, 3, 5, 5).softmax(-1) @ v


def by_einsum(q, k, v, mask, bias):
    weights = torch.einsum("b h i d, b h j d -> b h i j", q, k) * 0.3
    return torch.einsum("bhij,bhjd->bhid", torch.where(mask, weights, LOWEST).softmax(dim=-1), v)


ATTENTIONS = {
    "plain": lambda q, k, v, mask, bias: torch.softmax(scores(q, k) * 0.5, -1) @ v,
    "upcast softmax": lambda q, k, v, mask, bias: functional.dropout(
        functional.softmax(0.5 * (bias + scores(q, k)), -1, dtype=torch.float64).to(q.dtype), 0.5, False
    ).matmul(v),
    "learned scale": lambda q, k, v, mask, bias: (scores(q, k) / bias[0, 0, 0].exp()).softmax(3) @ v,
    "rows that see no key": lambda q, k, v, mask, bias: (
        (scores(q, k) + bias).masked_fill(mask | mask[:, 1:2], -1e4).softmax(-1) @ v
    ),
    "padding on the left": lambda q, k, v, mask, bias: (
        (scores(q, k).masked_fill(mask[:, 2], -1e4) + torch.where(mask, -math.inf, 0)).softmax(-1) @ v
    ),
    "shared keys": lambda q, k, v, mask, bias: scores(q, k[:, :1]).softmax(-1) @ v[:, :1],
    "baddbmm": lambda q, k, v, mask, bias: torch.baddbmm(bias, q[0], k[0].mT, alpha=0.4).softmax(-1) @ v[0],
    "in place": in_place,
    "flat batch": flat_batch,
    "windows": windows,
    "einsum": by_einsum,
}


def overwritten(q, k, v, mask, bias):
    q = q.detach().clone()
    weights = scores(q, k.detach()).softmax(-1)
    q.zero_()
    return weights @ v


def written_by_another_name(q, k, v, mask, bias):
    weights = scores(q, k)
    weights[..., 0] = 1
    return weights.softmax(-1) @ v


NOT_ATTENTIONS = {
    "weights returned": lambda q, k, v, mask, bias: ((weights := scores(q, k).softmax(-1)) @ v, weights),
    "over the queries": lambda q, k, v, mask, bias: scores(q, k).softmax(-2) @ v,
    "a fill that hides nothing": lambda q, k, v, mask, bias: (
        scores(q, k).masked_fill(mask, 0).softmax(-1) @ v
    ),
    "a scale for each score": lambda q, k, v, mask, bias: (scores(q, k) * bias).softmax(-1) @ v,
    "a mask with more dimensions": lambda q, k, v, mask, bias: (
        (scores(q[0, 0], k[0, 0]) + bias).softmax(-1) @ v[0]
    ),
    "values with more dimensions": lambda q, k, v, mask, bias: scores(q[0], k[0]).softmax(-1) @ v,
    "overwritten": overwritten,
    "written by another name": written_by_another_name,
}


def attention_operands(device):
    q, k, v = (torch.randn(2, 3, 5, 8, device=device, requires_grad=True) for _ in range(3))
    mask = torch.ones(5, 5, dtype=torch.bool, device=device).triu(1)
    return q, k, v, mask, torch.randn(3, 5, 5, device=device, requires_grad=True)


def count(ops, name):
    return sum(op.startswith((f"{name}(", f"{name}[")) for op in ops)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name, device):
    assert_matches_eager(ATTENTIONS[name], *attention_operands(device))
    ops = steps(strict(ATTENTIONS[name]), *attention_operands(device))
    assert [count(ops, op) for op in ("Attention", "AttentionBackward", "Matmul", "Softmax")] == [1, 1, 0, 0]


@pytest.mark.parametrize("name", NOT_ATTENTIONS)
def test_what_is_not_attention(name, device):
    assert_matches_eager(NOT_ATTENTIONS[name], *attention_operands(device))


def test_attention_with_dropout_under_autocast_and_symbolic_sizes(device):
    def function(q, k, v, mask, bias):
        weights = (scores(q, k) / math.sqrt(q.shape[-1])).masked_fill(mask, -math.inf).softmax(-1)
        return functional.dropout(weights, 0.25) @ v

    with torch.autocast(device, torch.bfloat16):
        ops = steps(strict(function, dynamic=True), *attention_operands(device))
    assert count(ops, "Dropout") == 0 and [op for op in ops if op.startswith("Attention(bfloat16")]


MASKS = {
    "hides nothing": (lambda rows, columns: rows + columns >= 0, False),
    "causal": (lambda rows, columns: (rows >= columns).expand(2, 1, 5, 5), False),
    "causal, by a sum": (lambda rows, columns: (rows < columns) * LOWEST, False),
    "a band": (lambda rows, columns: (rows - columns).abs() < 2, True),
    "causal, with a bias": (lambda rows, columns: torch.where(rows < columns, LOWEST, columns * 0.5), True),
    "hides little": (lambda rows, columns: (rows < columns) * -1.0, True),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_constant_mask_is_dropped_if_it_is_empty_or_causal(name, device):
    build, is_kept = MASKS[name]

    def function(q, k, v):
        positions = torch.arange(5, device=device)
        return functional.scaled_dot_product_attention(q, k, v, build(positions[:, None], positions))

    operands = attention_operands(device)[:3]
    assert_matches_eager(function, *operands)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            ops = [op for op in steps(function, *operands) if op.startswith("Attention")]
        assert ops and all(("5, 5]" in op) == is_kept for op in ops)


def centered(x, dim=-1):
    return x - x.mean(dim, keepdim=True)


def llama_norm(x, w, b):
    wide = x.to(torch.float32)
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return w * wide.to(x.dtype)


def channels_first(x, w, b):
    x = x.permute(0, 2, 1).contiguous()
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return w[:, None] * ((x - mean) / torch.sqrt(variance + 1e-6)) + b[:, None]


def written_in_a_list(x, w, b):
    x = x.detach().clone()
    variance = x.square().mean(-1, keepdim=True)
    torch.sort(x * 2, out=(x, torch.empty_like(x, dtype=torch.int64)))
    return x * (variance + 1e-5).rsqrt()


FUSED = {
    "llama": ("RmsNorm", llama_norm),
    "by division": (
        "RmsNorm",
        lambda x, w, b: x / (1e-3 + (x * x).mean(dim=-1, keepdim=True)).sqrt() * (1 + w),
    ),
    "two dimensions": ("RmsNorm", lambda x, w, b: x * (x.square().mean((1, 2), True) + 0.1) ** -0.5),
    "channels first": ("LayerNorm", channels_first),
    "var": ("LayerNorm", lambda x, w, b: w * centered(x) / (x.var(-1, False, True) + 1e-5).sqrt() + b),
    "erf": ("Elementwise[gelu]", lambda x, w, b: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
    "tanh": (
        "Elementwise[gelu_tanh]",
        lambda x, w, b: (
            0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))
        ),
    ),
    "fast tanh": (
        "Elementwise[gelu_tanh]",
        lambda x, w, b: x * (0.5 + 0.5 * (x * 0.7978845608 * (1.0 + 0.044715 * x * x)).tanh()),
    ),
}
NOT_FUSED = {
    "unbiased": lambda x, w, b: centered(x) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
    "eps outside the root": lambda x, w, b: x / (x.square().mean(-1, keepdim=True).sqrt() + 0.1),
    "other dimensions": lambda x, w, b: centered(x, 1) * (x.var(-1, False, True) + 1e-5).rsqrt(),
    "another array": lambda x, w, b: x * ((x + w).square().mean(-1, keepdim=True) + 1e-5).rsqrt(),
    "a weight for each row": lambda x, w, b: x * (x.square().mean(-1, True) + 1e-5).rsqrt() * w[:3, None],
    "another constant": lambda x, w, b: x * 0.5 * (1 + torch.erf(x * 0.7)),
    "a write to a list": written_in_a_list,
    "a write by keyword": lambda x, w, b: torch.relu_(input=x + 1),
    "a gate": lambda x, w, b: (x + w) * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
}


def norm_operands(device, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in ((2, 3, 8), 8, 8)]


@pytest.mark.parametrize("name", FUSED)
def test_norms_and_gelu(name, device, monkeypatch):
    monkeypatch.setattr("cobia.compiler.passes.fuse_rows", lambda graph: graph)  # It fuses any spelling.
    op, function = FUSED[name]
    assert_matches_eager(function, *norm_operands(device))
    with torch.no_grad():
        ops = [each.partition("(")[0] for each in steps(function, *norm_operands(device))]
    assert [each for each in ops if each not in ("Elementwise[add]", "Elementwise[copy]")] == [op]


def test_an_eps_that_is_read_from_a_tensor(device):
    def function(x, eps):
        return x * (x.square().mean(-1, keepdim=True) + eps.item()).rsqrt()

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_matches_eager(function, torch.randn(3, 4, device=device), torch.tensor(0.5, device=device))


def test_a_norm_that_widens_its_input_is_one_step(device):
    assert_matches_eager(llama_norm, *norm_operands(device, torch.bfloat16), tolerance=2e-2)
    with torch.no_grad():
        assert len(steps(llama_norm, *norm_operands(device, torch.bfloat16))) == 1


@pytest.mark.parametrize("name", NOT_FUSED)
def test_what_is_no_norm_or_gelu(name, device):
    assert_matches_eager(NOT_FUSED[name], *norm_operands(device))
