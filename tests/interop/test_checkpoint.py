"""What cobia saves for a gradient goes through PyTorch's hooks."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import cobia as cb
from cobia.interop.torch import _Pool


def block(f, x, w, b):
    y = f.max_pool2d(f.gelu(f.conv2d(x.cos(), w, b, padding=1)), 2)
    y = f.layer_norm(f.silu(y * 2, inplace=True), (2,))
    return f.softmax(f.scaled_dot_product_attention(y, y, y.transpose(2, 3)), -1)


def checkpointed(function, *arrays, **options):
    return checkpoint(function, *arrays, use_reentrant=False, **options)


def selective(policy):
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    return partial(checkpointed, context_fn=contexts)


def under(make_hooks):
    def call(function, *arrays):
        with make_hooks():
            return function(*arrays)

    return call


copying = under(lambda: saved_tensors_hooks(lambda array: array.clone(), lambda array: array))
keeping = under(lambda: saved_tensors_hooks(lambda array: array, lambda array: array))
WAYS = {
    "checkpoint": checkpointed,
    "nested": lambda function, *arrays: checkpointed(partial(checkpointed, function), *arrays),
    "selective": selective(CheckpointPolicy.PREFER_RECOMPUTE),
    "copying": copying,
    "contiguous": under(lambda: saved_tensors_hooks(lambda x: x.contiguous().clone(), lambda x: x)),
    "offloading": under(lambda: save_on_cpu(pin_memory=torch.cuda.is_available())),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_gradients_are_the_same(way, leaf):
    leaves = leaf(2, 3, 4, 4), leaf(3, 3, 3, 3), leaf(3)
    found = []
    for y in (way(partial(block, cb), *leaves), block(functional, *leaves)):
        found.append((y, torch.autograd.grad(y.sin().sum(), leaves)))
    assert_close(*found)


@pytest.mark.parametrize("way", [checkpointed, copying])
@pytest.mark.parametrize("compiled", [False, True])
def test_saved_memory_is_freed(way, compiled, leaf, monkeypatch):
    def function(x):
        return cb.sum(cb.square(cb.softmax(cb.flip(cb.sin(cb.exp(x)), [0])[::2], 0)))

    def spy(pool, spec):
        array, address = allocate(pool, spec)
        storages.append(weakref.ref(array.untyped_storage()))
        return array, address

    def alive():
        return [storage for each in storages if (storage := each()) is not None]

    storages, allocate, x = [], _Pool.new_array, leaf(64)
    (expected,) = torch.autograd.grad(function(x), x)
    monkeypatch.setattr(_Pool, "new_array", spy)
    gc.disable()
    try:
        loss = way(cb.compile(function) if compiled else function, x)
        assert len(storages) >= 5 and alive() == [loss.untyped_storage()]
        (first,) = torch.autograd.grad(loss, x, retain_graph=True)
        assert alive() == [loss.untyped_storage(), first.untyped_storage()]  # It kept nothing it got back.
        assert_close((first, *torch.autograd.grad(loss, x)), (expected, expected))
    finally:
        gc.enable()


def test_the_gradient_uses_what_the_hook_gives_back(leaf):
    x = leaf(3)
    with saved_tensors_hooks(lambda array: array, torch.zeros_like):
        y = cb.sin(x)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1, 1, 1]
    with saved_tensors_hooks(lambda array: array.float(), lambda array: array):
        y = cb.sin(x)
    with pytest.raises(cb.Error, match="gave back a float32"):
        y.sum().backward()


def test_a_later_write_is_noticed_unless_the_hook_made_a_copy(leaf):
    def function(x):
        y = cb.sin(saved := x * 1)
        saved.mul_(2)
        return y.exp().sum()

    x = leaf(3)
    assert_close(torch.autograd.grad(copying(function, x), x)[0], x.sin().exp() * x.cos())
    for way in (keeping, checkpointed):
        with pytest.raises(cb.Error, match="overwritten"):
            way(function, x).backward()


def test_arrays_that_pytorch_cannot_save_stay_with_cobia(leaf):
    x = leaf(3)
    ours = cb.asarray(x.detach() + 1)
    with torch.inference_mode():
        frozen = x + 2
    y = checkpointed(lambda x: cb.mul(cb.mul(x, ours), frozen), x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], (x + 1) * (x + 2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_draws_only_from_a_state_that_it_has_set(leaf, reentrant):
    def seeded(draw, x):
        cb.manual_seed(1)
        return cb.mul(x, draw(x.detach()))

    x = leaf(8)
    for draw in (cb.rand_like, cb.dropout, cb.compile(cb.rand_like)):
        y = checkpoint(lambda x, draw=draw: cb.mul(x, draw(x.detach())), x, use_reentrant=reentrant)
        with pytest.raises(cb.Error, match="cannot repeat"):
            y.sum().backward()
        x.grad, y = None, checkpoint(partial(seeded, draw), x, use_reentrant=reentrant)
        y.sum().backward()
        assert_close(x.grad * x, y)


def test_draws_that_are_not_repeated(leaf):
    x = leaf(64)
    x.register_hook(lambda gradient: gradient + 0 * cb.randn_like(gradient))
    y = checkpointed(lambda x: cb.dropout(cb.sin(x)), x)  # The recomputation ends with the last saved value.
    y.sum().backward()
    assert_close(x.grad, 2 * x.cos() * (y != 0))


@pytest.mark.parametrize("reentrant", [False, True])
def test_one_seeded_segment_does_not_excuse_another(reentrant):
    def seeded(x):
        cb.manual_seed(1)
        return cb.dropout(x, 0.5) * x

    x = torch.ones(12, requires_grad=True)
    first = checkpoint(lambda x: cb.dropout(x, 0.5) * x, x, use_reentrant=reentrant)
    with pytest.raises(cb.Error, match="cannot repeat"):
        (first + checkpoint(seeded, x, use_reentrant=reentrant)).sum().backward()


def test_a_custom_backward_may_draw_while_a_graph_is_made():
    class Noisy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient + cb.rand_like(gradient.detach()))

    x = torch.ones(3, requires_grad=True)
    assert (torch.autograd.grad(Noisy.apply(x).sum(), x, create_graph=True)[0] > 1).all()


def test_a_hook_may_draw_while_a_graph_is_made():
    x = torch.ones(3, requires_grad=True)
    x.register_hook(lambda gradient: gradient + cb.rand_like(gradient.detach()))
    (gradient,) = torch.autograd.grad((x * x).sum(), x, create_graph=True)
    assert ((gradient > 2) & (gradient < 3)).all()
