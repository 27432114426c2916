"""A compiled model's strides, aliases and writes are the eager one's."""

import pytest
import torch
from torch.nn import functional

from tests.torch.tools import (
    assert_close,
    assert_matches_eager,
    assert_same_results,
    convolutions,
    steps,
    strict,
)

# Layouts and aliases


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_outputs_have_eager_strides(device, batch, layout):
    model, x = convolutions(device), torch.randn(batch, 3, 8, 8, device=device).to(memory_format=layout)

    def function(x):
        y = model(x)
        views = y.permute(0, 2, 1, 3), y[:, 1:, ::2], y[0].sum(0).expand(3, -1, -1)
        return y, *views, y.mT.contiguous(), y.mT.clone()

    assert [y.stride() for y in strict(function)(x)] == [y.stride() for y in function(x)]
    assert_same_results(strict(function)(x), function(x))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_outputs_share_memory_as_eager_ones_do(device, requires_grad):
    def function(x):
        y = x + 1
        return x, x[1:], x.clone(), y, y.view(-1)[2:], y.clone(), y * 1, x + 1, y.to(y.dtype, copy=True)

    def sharing(function):
        x = torch.randn(5, 4, device=device, requires_grad=requires_grad)[1:]
        memory = [each.untyped_storage().data_ptr() for each in (x, *function(x))]
        return [memory.index(each) for each in memory], [y.storage_offset() for y in function(x)]

    assert sharing(strict(function)) == sharing(function)


def test_an_output_can_be_written_into(device):
    def function(x):
        return (x * 2).mT[1:], (x + 1).view(-1)

    x = torch.randn(3, 4, device=device, requires_grad=True)
    sum(y.mul_(3).sum() for y in strict(function)(x)).backward()
    assert x.grad.tolist() == [[3, 9, 9, 9]] * 3


def test_a_write_into_a_saved_output_is_noticed(device):
    q = torch.randn(1, 8, 2, 8, device=device, requires_grad=True).transpose(1, 2)
    y = strict(lambda q: functional.scaled_dot_product_attention(q, q, q))(q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.mul_(2).sum().backward()


def test_a_copy_of_a_saved_value_can_be_written_into(device):
    x = torch.randn(3, 4, device=device, requires_grad=True)
    strict(lambda x: x.softmax(1).clone())(x).mul_(x.detach()).sum().backward()
    assert_close(x.grad, *torch.autograd.grad((x.softmax(1) * x.detach()).sum(), x))


def test_results_outlast_later_calls(device):
    function = strict(lambda x: (x + 1, (x + 1).sum()))
    results = [function(torch.full((8,), float(step), device=device)) for step in range(12)]
    assert [(y[0].item(), total.item()) for y, total in results] == [(n, 8 * n) for n in range(1, 13)]


def test_inputs_at_any_offset(device):
    function, memory = strict(lambda x: x.softmax(0) * x), torch.randn(80, device=device)
    for start in (0, 1, 2, 4, 0):
        assert_close(function(x := memory[start : start + 64]), x.softmax(0) * x)


# Writes


def test_inputs_are_written_in_place(device):
    def function(a, b, cache, rows):
        before = a.clone()
        a.copy_(b)
        b.copy_(before)
        cache[:, 1] += a
        cache.index_copy_(0, rows, cache[:1] * 2)
        return before, a[1:]

    operands = *torch.randn(2, 3, device=device).clone(), torch.randn(3, 2, device=device)
    assert_matches_eager(function, *(x.clone() for x in operands), torch.tensor([2], device=device))


def test_inputs_that_overlap(device):
    def function(a, b):
        a.mul_(2)
        return a + b

    def run(function):
        memory = torch.arange(6.0, device=device)
        return function(memory[:4], memory[2:]).tolist(), memory.tolist()

    assert run(torch.compile(function, backend="cobia")) == run(function)


WRITES = {
    "index_copy_": lambda cache, position, row: cache.index_copy_(0, position, row),
    "index_put_": lambda cache, position, row: cache.index_put_((position,), row),
    "slice": lambda cache, position, row: cache[2:3].copy_(row.exp()),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_cache_is_not_copied(device, write):
    def function(cache, *others):
        write(cache, *others)
        return cache.sum(0)

    def keeps_both(cache, *others):
        before = cache[1:].clone()
        write(cache, *others)
        return before * cache[1:], cache.clone()

    cache, row = torch.randn(9, 4, device=device), torch.randn(1, 4, device=device)
    operands = cache, torch.tensor([2], device=device), row
    update, _ = steps(function, *operands)
    assert update.startswith("ScatterInPlace") or update.endswith("-> float32[1, 4]")
    for each in (function, keeps_both):
        assert_matches_eager(each, cache.normal_(), *operands[1:])


def test_a_write_into_a_tensor_that_has_a_gradient(device):
    def function(x):
        y = x * 1
        strict_part(y)
        return y

    x = torch.randn(4, device=device, requires_grad=True)
    strict_part = strict(lambda y: y.sin_().mul_(3))
    assert_close(*torch.autograd.grad(function(x).sum(), x), (3 * x.cos()).detach())


@pytest.mark.parametrize("read", [torch.clone, torch.exp, lambda state: state[1:].sum() * state])
def test_a_gradient_sees_a_buffer_as_it_was_before_a_write(device, read):
    def function(x, state):
        y = x * read(state)
        state.add_(1)
        return y

    assert_matches_eager(
        function, torch.randn(3, device=device, requires_grad=True), torch.randn(3, device=device)
    )
