"""A compiled model trains as the eager one does."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.torch.tools import (
    assert_close,
    assert_matches_eager,
    assert_same_results,
    assert_same_state,
    convolutions,
    perceptron,
    perturbed,
    pull_back,
    strict,
    train,
)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_optimizer_steps_are_seen(device, accumulate, traces):
    model, batches = convolutions(device), torch.randn(9, 2, 3, 8, 8, device=device).clone().unbind()
    eager = copy.deepcopy(model)
    found = train(model, strict(model, freeze=True), batches, accumulate)  # Training is never frozen.
    assert_same_results(found, train(eager, eager, batches, accumulate), 1e-3)
    assert len(traces) == 2


def test_forward_passes_before_a_backward_one(device):
    model, batches = convolutions(device), torch.randn(3, 2, 3, 8, 8, device=device)
    eager, compiled = copy.deepcopy(model), strict(model)
    for function in (eager, compiled):
        for _ in range(2):
            first, second, third = (function(x).square().sum() for x in batches)
            second.backward()
            function(batches[0] * 2)
            (first * third).backward()
    assert_same_state(model, eager)


def test_a_graph_can_be_retained_at_any_time(device):
    model, x = perceptron(device, nn.LayerNorm(8)), torch.randn(5, 4, device=device)
    eager, compiled = copy.deepcopy(model), strict(model)
    for function in (eager, compiled):
        function(x).sum().backward()
        loss = function(x).square().sum()
        loss.backward(retain_graph=True)
        function(x * 2)
        loss.backward()
    assert_same_state(model, eager)


def test_tied_weights(device):
    model = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 9)).to(device)
    model[2].weight = model[0].weight
    assert_matches_eager(perturbed(model), torch.tensor([[1, 8, 1]], device=device))


def test_gradients_have_memory_of_their_own(device):
    a, b = (torch.randn(4, device=device, requires_grad=True) for _ in range(2))
    strict(lambda a, b: (a + b).sin().sum())(a, b).backward()
    a.grad.zero_()
    assert_close(b.grad, (a + b).cos().detach())


def test_a_cotangent_that_has_no_memory(device):
    compiled, x = strict(lambda x: x.sin() * 2), torch.randn(4, device=device, requires_grad=True)
    compiled(x).sum().backward()
    compiled(x).sgn().sum().backward()
    assert_close(x.grad, x.detach().cos() * 2)


def test_hooks_on_saved_tensors(device):
    model, x = convolutions(device), torch.randn(2, 3, 8, 8, device=device)
    eager, compiled = copy.deepcopy(model), strict(model)
    for function in (eager, compiled):
        pull_back(function(x))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.cpu().contiguous(), lambda x: x.to(device)):
            y = function(x)
        function(x * 2)
        pull_back(y)
    assert_same_state(model, eager)


def test_a_custom_autograd_function(device):
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad * 3

    x = torch.randn(6, device=device, requires_grad=True)
    assert_matches_eager(lambda x: StraightThrough.apply(x * 4) * x.detach(), x)


@pytest.mark.parametrize("where", ["inside", "outside", "outside and reentrant"])
def test_a_checkpoint_repeats_its_dropout(device, where):
    def block(x):
        return functional.dropout(x.sin(), 0.5) * x + torch.rand_like(x) * x

    def by_checkpoint(x):
        return checkpoint(block if where == "inside" else compiled, x, use_reentrant="reentrant" in where)

    compiled, results = strict(block), []
    for function in (compiled, strict(by_checkpoint) if where == "inside" else by_checkpoint):
        torch.manual_seed(3)
        x = torch.linspace(1, 2, 64, device=device, requires_grad=True)
        (y := function(x)).sum().backward()
        results.append((y, x.grad))
    assert_same_results(*results)


def test_a_checkpoint_inside_saves_less(device):
    model, x = (
        perceptron(device, nn.GELU(), nn.Linear(8, 8), nn.LayerNorm(8)),
        torch.randn(64, 4, device=device),
    )

    def saved_bytes(function):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.nbytes), x)[1], lambda x: x):
            strict(function)(x)
        return sum(sizes)

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    assert saved_bytes(Checkpointed(model)) < saved_bytes(model) / 3
    assert_matches_eager(Checkpointed(model), x)
