"""What a repeated call costs: no tracing, no `Tensor`s, and on a GPU one graph launch for each pass."""

import copy

import pytest
import torch
from torch import nn

import cobia as cb
from cobia.torch import results
from tests.compiler.test_replay import replays  # noqa: F401
from tests.interop.libraries import PyTorch
from tests.torch.tools import assert_close, assert_same_state, perturbed, strict


class Block(nn.Sequential):
    def __init__(self, dropout=0.0):
        super().__init__(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Dropout(dropout))

    def forward(self, x):
        return x + super().forward(x)


def blocks(device, count, dropout=0.0):
    return perturbed(nn.Sequential(*(Block(dropout) for _ in range(count)))).to(device)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_call_wraps_no_parameter(device, freeze, monkeypatch):
    compiled, x = strict(model := blocks(device, 3), freeze=freeze), torch.randn(4, 16, device=device)
    compiled(x)
    monkeypatch.setattr(cb.Tensor, "__init__", None)
    assert_close(compiled(x), model(x))


def test_what_is_saved_takes_one_block_at_any_size(device, monkeypatch):
    made, make = [], results._Block
    monkeypatch.setattr(results, "_Block", lambda *args: (made.append(args), make(*args))[1])
    compiled = strict(blocks(device, 2), dynamic=True)
    for batch in (8, 8, 4, 6, 8):
        compiled(torch.randn(batch, 16, device=device)).sum().backward()
    assert len(made) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("by_layer", [False, True])
def test_a_training_step_is_a_graph_launch_each_way(replays, by_layer):  # noqa: F811
    model, losses = blocks("cuda", 6, dropout=0.1), []
    compiled = nn.Sequential(*map(strict, model)) if by_layer else strict(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in range(30):
        if step == 25:
            replays.clear()
        optimizer.zero_grad()
        (loss := compiled(torch.randn(32, 16, device="cuda")).square().mean()).backward()
        optimizer.step()
        losses.append(loss.detach())  # Each keeps a little of PyTorch's memory, and so moves the next.
    assert replays == ["graph"] * 5 * 2 * (6 if by_layer else 1)
    assert losses[-1] < losses[0]


@pytest.mark.gpu
def test_streams_and_pytorch_s_own_graphs():
    model, x = blocks("cuda", 2), torch.randn(4, 16, device="cuda")
    eager, compiled = copy.deepcopy(model), strict(model)
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        compiled(x.mul_(2)).square().sum().backward()
    torch.cuda.current_stream().wait_stream(stream)
    eager(x).square().sum().backward()
    assert_same_state(model, eager)

    model.zero_grad(), eager.zero_grad()
    replay, _ = PyTorch("cuda").capture(lambda: compiled(x).square().sum().backward())
    x.normal_()
    replay()
    eager(x).square().sum().backward()
    assert_same_state(model, eager)
