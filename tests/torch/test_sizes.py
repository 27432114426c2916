"""Sizes and numbers that change from call to call."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import cobia as cb
import cobia.torch
from tests.torch.tools import (
    assert_close,
    assert_matches_eager,
    assert_same_results,
    assert_same_state,
    convolutions,
    perceptron,
    perturbed,
    programs_run,
    pull_back,
    strict,
)


@pytest.mark.parametrize("dynamic", [True, None])
def test_symbolic_sizes(device, dynamic, traces):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.front, self.attention = convolutions(device), nn.MultiheadAttention(4, 2, device=device)
            self.norm, self.scale = nn.RMSNorm(4, device=device), 0.5

        def forward(self, x):
            image = functional.interpolate(self.front(x), scale_factor=2, mode="bilinear")
            tokens = self.norm(functional.max_pool2d(image, 2).flatten(2).permute(2, 0, 1))
            positions = torch.arange(len(tokens), device=device)[:, None, None] / len(tokens)
            attended = self.attention(tokens + positions, tokens, tokens, need_weights=False)[0]
            return attended.transpose(0, 1)[:, 1:] * self.scale, image.mT, x.shape[2] * 2

    model, graphs = perturbed(Model()), torch._dynamo.utils.counters["stats"]
    eager, compiled, before = copy.deepcopy(model), strict(model, dynamic), graphs["unique_graphs"]
    for batch, height in [(2, 7), (5, 8), (6, 9), (2, 10), (6, 9), (2, 10)]:
        x = torch.randn(batch, 3, height, 11, device=device)
        (found, kinds), expected = programs_run(lambda x=x: compiled(x)), eager(x)
        assert_same_results(found, expected)
        assert (found[2], kinds) == (expected[2], ["forward"])
        pull_back(found), pull_back(expected)
    assert_same_state(model, eager)
    on_the_host = bool(dynamic) and device == "cuda"  # `scale` is then a CPU tensor, to be cast there.
    assert (graphs["unique_graphs"] - before, len(traces)) == (1 if dynamic else 2, 8 + on_the_host)


def test_a_float_that_changes_traces_nothing(device, traces):
    compiled, x = strict(lambda x, rate: x * rate + 1, dynamic=True), torch.ones(3, device=device)
    assert [compiled(x, rate)[0].item() for rate in (0.5, 0.25, 2.0, 3.0)] == [1.5, 1.25, 3, 4]
    assert len(traces) <= 2


def test_a_hundred_lengths_seen_three_times_are_traced_once(device, traces):
    model = perceptron(device).eval()
    compiled = strict(model, dynamic=True, freeze=True)
    with torch.no_grad():
        for length in [*range(2, 102)] * 3:
            assert_close(compiled(x := torch.randn(length, 4, device=device)), model(x))
    assert len(traces) == 100


@pytest.mark.gpu
def test_training_in_16_bits_over_many_lengths():
    layer = nn.TransformerEncoderLayer(128, 2, 256, dropout=0, batch_first=True, device="cuda")
    model = perturbed(layer).bfloat16()
    compiled, exact = strict(model, dynamic=True), copy.deepcopy(model).float()
    for length in [*range(130, 192, 7)] * 2:
        x = torch.randn(4, length, 128, device="cuda").bfloat16()
        model.zero_grad(), exact.zero_grad()
        found, expected = compiled(x), exact(x.float())
        pull_back(found), pull_back(expected)
        assert_close(found.float(), expected, 0.03)
        for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
            assert (ours.grad - theirs.grad).norm() < 0.1 * theirs.grad.norm()


def test_an_integer_that_keeps_changing_is_named_once(device):
    compiled, x = strict(lambda x, step: x + step), torch.ones(3, device=device)
    with pytest.warns(UserWarning, match="a Python number changes: step\\.") as log:
        assert [compiled(x, step)[0].item() for step in range(2, 30)] == [*range(3, 31)]
    assert sum("Python number" in str(each.message) for each in log) == 1


def test_prepare_traces_both_passes_and_changes_nothing(device, traces):
    model = convolutions(device)
    compiled, eager = strict(model, dynamic=True), copy.deepcopy(model)
    scale = torch.zeros((), device=device, requires_grad=True)
    batches = [torch.randn(2, 3, height, 9, device=device) * scale.exp() for height in (7, 8, 10)]
    cobia.torch.prepare(compiled, batches)
    assert_same_state(model, eager, 0)
    count = len(traces)
    for x in batches:
        pull_back(compiled(x)), pull_back(eager(x.detach()))
    assert_same_state(model, eager)
    assert len(traces) == count >= 6
    with pytest.raises(cb.Error, match=r"expected what torch\.compile returns, got Sequential"):
        cobia.torch.prepare(model, batches)


def test_sizes_that_depend_on_data(device):
    def function(x):
        return x[x > 0].exp().cumsum(0) * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(function, backend="cobia", fullgraph=True)
        with pytest.warns(UserWarning, match="leaves aten.index.Tensor to PyTorch"):
            for values in ([1.0, -1, 2], [-1.0, -2, -3], [3.0, 2, 1]):
                assert_close(compiled(x := torch.tensor(values, device=device)), function(x))


def test_empty_tensors(device):
    assert_matches_eager(perceptron(device, nn.LayerNorm(8), nn.Dropout()), torch.empty(0, 4, device=device))
