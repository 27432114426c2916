"""Comparing a compiled model with the eager one."""

import copy

import torch
from torch import nn
from torch.utils import _pytree as pytree

import cobia.torch
from cobia.torch.program import observer


def strict(model, dynamic=None, fullgraph=True, **options):
    """Compiled whole, with no op left to PyTorch."""
    options = {"fallback": False} | options
    return torch.compile(model, backend="cobia", fullgraph=fullgraph, dynamic=dynamic, options=options)


def perturbed(model):
    """A fresh model has zero biases and unit scales, which hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1 if parameter.ndim < 2 else 0.03)
        for name, buffer in model.named_buffers():
            if "running" in name:
                buffer.add_(torch.rand_like(buffer), alpha=0.3)
    return model


def tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def programs_run(function):
    """The result of `function`, and the kind of each of cobia's programs that it runs."""
    programs = {}

    def note(program, part, inputs):
        programs[program] = program.boundary.kind
        return part(inputs)

    with torch.autograd.set_multithreading_enabled(False):
        return observer.call_with(note, function), list(programs.values())


def steps(model, *args, **kwargs):
    """The ops of all the steps that cobia runs."""
    graphs = cobia.torch.explain(model, *args, **kwargs).graphs
    return [step.op for graph in graphs for part in graph.parts for step in getattr(part, "steps", ())]


def pull_back(outputs):
    """With cotangents that are the same for each model, and not all ones, which a norm would cancel."""
    outputs = [y for y in tensors(outputs) if y.requires_grad]
    generator = torch.Generator().manual_seed(1)
    torch.autograd.backward(outputs, [torch.randn(y.shape, generator=generator).to(y) for y in outputs])


def assert_close(found, expected, tolerance=1e-4, floor=0.0, what=""):
    """Relative to the largest expected value, or to `floor`."""
    assert (found is None) == (expected is None), what
    if expected is not None:
        finite = (
            expected.detach().double().nan_to_num(0, 0, 0).abs()
            if not expected.is_complex()
            else expected.abs()
        )
        scale = max(finite.max().item() if expected.numel() else 0, floor)
        torch.testing.assert_close(
            found,
            expected,
            rtol=0,
            atol=tolerance * scale,
            equal_nan=True,
            msg=lambda text: f"{what}: {text}",
        )


def assert_same_results(found, expected, tolerance=1e-4):
    for at, (a, b) in enumerate(zip(tensors(found), tensors(expected), strict=True)):
        assert_close(a, b, tolerance, what=f"result {at}")
        assert a.requires_grad == b.requires_grad
        assert all(m == n for m, n, size in zip(a.stride(), b.stride(), b.shape, strict=True) if size > 1)


def assert_same_state(model, reference, tolerance=1e-4):
    """Gradients and buffers. A gradient that is zero but for rounding is judged beside the others."""
    gradients = [p.grad.abs().max().item() for p in reference.parameters() if p.grad is not None]
    for (name, a), b in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_close(a.grad, b.grad, tolerance, max(gradients, default=0) * 0.02, name)
    for (name, a), b in zip(model.named_buffers(), reference.buffers(), strict=True):
        assert_close(a, b, tolerance, what=name)


def assert_matches_eager(model, *args, compile=strict, tolerance=1e-4, **kwargs):
    """In outputs, in buffers, and in the gradients of parameters and inputs. Gives the programs' kinds."""
    is_module = isinstance(model, torch.nn.Module)
    reference, (eager_args, eager_kwargs) = copy.deepcopy(model), copy.deepcopy((args, kwargs))

    def run(model, args, kwargs):
        outputs = model(*args, **kwargs)
        if any(y.requires_grad for y in tensors(outputs)):
            pull_back(outputs)
        return outputs

    found, kinds = programs_run(lambda: run(compile(model), args, kwargs))
    assert kinds, "cobia ran nothing"
    assert_same_results(found, run(reference, eager_args, eager_kwargs), tolerance)
    for at, (a, b) in enumerate(
        zip(tensors((args, kwargs)), tensors((eager_args, eager_kwargs)), strict=True)
    ):
        assert_close(a, b, tolerance, what=f"input {at}")
        assert_close(a.grad, b.grad, tolerance, what=f"the gradient of input {at}")
    if is_module:
        assert_same_state(model, reference, tolerance)
    return kinds


def perceptron(device, *middle):
    return perturbed(nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))).to(device)


def convolutions(device):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3)
    return perturbed(nn.Sequential(*layers)).to(device)


def train(model, function, batches, accumulate=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step, x in enumerate(batches, 1):
        function(x).square().mean().backward()
        if step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return list(model.state_dict().values())
