"""cobia's ops inside PyTorch's autograd."""

import gc
import json
import os
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cobia as cb
from tests.conftest import REAL_GPU, ROOT


def agree(function, *leaves):
    """`function(f, *leaves)` has the same value and gradients whether `f` is cobia or PyTorch."""
    found = []
    for f in (cb, functional):
        value = function(f, *leaves)
        found.append((value, torch.autograd.grad(value.sin().sum(), leaves)))
    assert_close(*found)


def test_ops_between_pytorch_s(leaf):
    def network(f, x, w, b, head):
        y = f.max_pool2d(f.relu(f.conv2d(x * 2, w, b, padding=1) + x), 2)
        return f.log_softmax(f.linear(y.flatten(1), weight=head), -1) + f.gelu(b).sum()

    agree(network, leaf(2, 3, 4, 4), leaf(3, 3, 3, 3), leaf(3), leaf(5, 12))


def test_one_tensor_twice_and_one_that_is_constant(leaf):
    constant = leaf(4).detach()
    agree(lambda f, x: f.linear(x, x, constant), leaf(4, 3))


def test_writes_in_place(leaf):
    def network(f, x):
        y = x * 2
        f.hardtanh(y[1:], inplace=True)
        assert f.silu(y, inplace=True) is y
        return f.linear(y, x).mul_(3)

    agree(network, leaf(4, 3))
    x, out = leaf(3), leaf(3).detach()
    assert cb.mul(x, 3, out=out) is out
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [3, 3, 3]


@pytest.mark.parametrize("fresh", [False, True])
def test_a_view_as_out(leaf, fresh):
    def network(f, a, b):
        whole = a.new_zeros(6) if fresh else torch.cat([a, b]).cos()
        if f is cb:
            cb.mul(a, b, out=whole[2:5])
        else:
            whole[2:5] = a * b
        return whole

    agree(network, leaf(3), leaf(3))


def test_a_leaf_is_not_overwritten(leaf):
    x = leaf(8)
    before = x.tolist()
    for target in (x, x[2:]):
        with pytest.raises(ValueError, match="read-only"):
            cb.relu(target, inplace=True)
    assert x.tolist() == before
    with torch.no_grad():
        assert cb.relu(x, inplace=True) is x and x.min() == 0


def test_running_statistics_and_indices(leaf):
    statistics = {}

    def network(f, x, w):
        running = statistics[f] = torch.zeros_like(w), torch.ones_like(w)
        y, indices = f.max_pool1d(f.batch_norm(x, *running, w, training=True), 2, return_indices=True)
        assert not indices.requires_grad and not running[0].requires_grad
        return y

    agree(network, leaf(4, 3, 6), leaf(3))
    assert_close(*statistics.values())
    assert not cb.zeros_like(leaf(3)).requires_grad


def test_a_module_s_weights(leaf):
    x = leaf(5, 2, 3)
    module = torch.nn.LSTM(3, 4, batch_first=True, dtype=x.dtype, device=x.device)
    weights = dict(module.named_parameters())
    agree(
        lambda f, x, *_: (cb.lstm(x, weights, batch_first=True) if f is cb else module(x))[0],
        x,
        *weights.values(),
    )


def test_the_arguments_of_a_compiled_function(leaf):
    def step(f, x, state):
        state["total"] += f.linear(x, x)
        return f.relu(x)

    compiled = cb.compile(lambda x, state: step(cb, x, state))

    def network(f, x):
        state = {"total": x.new_zeros(4, 4)}
        return (compiled(x, state) if f is cb else step(f, x, state)).sum() + state["total"]

    agree(network, leaf(4, 3))


def test_checkpointing_and_a_second_pass(leaf):
    agree(lambda f, x: checkpoint(f.softmax, x.cos(), -1, use_reentrant=False), leaf(4, 3))
    y = cb.sum(cb.square(x := leaf(3)))
    y.backward(retain_graph=True)
    y.backward()
    assert_close(x.grad, 4 * x.detach())
    with pytest.raises(cb.Error, match="retain_graph"):
        y.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_dropout_mask_is_not_drawn_again(leaf, reentrant):
    y = checkpoint(lambda x: cb.dropout(x).sin(), leaf(8), use_reentrant=reentrant)
    with pytest.raises(cb.Error, match="cannot repeat"):
        y.sum().backward()


def test_a_gradient_is_never_dropped_silently(leaf):
    w = leaf(3)
    x, scaled = w.detach().clone(), cb.compile(lambda x: x * w)
    with torch.no_grad():
        assert_close(scaled(x), x * w)
    for lose in (
        lambda: cb.asarray(w),
        lambda: cb.asarray(x).copy_(w),
        lambda: cb.vjp(cb.sin, w),
        lambda: cb.vjp(lambda x: x * w, x),
        lambda: cb.vjp(cb.sin, x)[1](w),
        lambda: scaled(x),
        lambda: scaled(leaf(3)),
        lambda: cb.compile(lambda x: x + w)(x),
        lambda: cb.neg(w, out=cb.asarray(x)),
        lambda: cb.leaky_relu(x, w[0]),
        lambda: cb.compile(lambda w: cb.sum(cb.neg(w, out=x)))(w),
    ):
        with pytest.raises(cb.Error, match="requires a gradient"):
            lose()
    with pytest.raises(cb.Error, match="create_graph"):
        torch.autograd.grad(cb.sin(w).sum(), w, create_graph=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_tangent_is_refused(leaf):
    x = leaf(3).detach()
    with forward_ad.dual_level(), pytest.raises(TypeError, match="forward-mode"):
        cb.sin(forward_ad.make_dual(x, x))


def test_each_side_notices_the_other_s_writes(leaf):
    for spoil_input in (False, True):
        y = cb.softmax(cb.sin(x := leaf(3) * 1), 0)
        (x if spoil_input else y).mul_(2)
        with pytest.raises(cb.Error, match="overwritten"):
            y.sum().backward()
    y = leaf(3) * (factor := leaf(3).detach())
    cb.neg(factor, out=factor)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize("backward", [False, True])
def test_saved_memory_goes_with_the_graph_or_the_backward_pass(leaf, backward):
    gc.disable()
    try:
        y = cb.softmax(leaf(3), 0)
        saved, loss = weakref.ref(y.untyped_storage()), y.sum()
        del y
        assert saved()
        if backward:
            loss.backward()
        else:
            del loss
        assert saved() is None
    finally:
        gc.enable()


def test_inference_mode(leaf):
    with torch.inference_mode():
        x = leaf(3) * 1
        wanted = -x
        assert_close(cb.compile(cb.neg)(x), wanted)
        assert_close(cb.neg(x, out=x), wanted)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: torch.ones(2, dtype=torch.uint16), TypeError, "uint16 is not supported"),
        (lambda: torch.ones(2, device="meta"), ValueError, "on meta"),
        (lambda: torch.ones(2).to_sparse(), TypeError, "no strided memory"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj().imag, TypeError, "not in memory"),
    ],
)
def test_tensors_that_cannot_be_read(make, error, words):
    with pytest.raises(error, match=words):
        cb.neg(make())


def test_its_dtypes_and_devices_are_understood():
    assert cb.sum(torch.ones(2), dtype=torch.float64).dtype is torch.float64
    assert cb.zeros(2, dtype=torch.bfloat16, device=torch.device("cpu")).dtype is cb.bfloat16


def test_two_processes_under_torchrun(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [Path(__file__).with_name("train_in_parallel.py"), "cuda" if REAL_GPU else "cpu", tmp_path]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "COBIA_CACHE_DIR": str(tmp_path / "cache")}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
    done = subprocess.run(
        [*launcher, *address, *script],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["cobia"] == second["cobia"]
    assert first["cobia"] == pytest.approx(first["torch"], abs=1e-9)
    assert first["compiled"] == ["forward", "forward", "backward", "backward"]
    assert first["cobia"] != pytest.approx(first["start"], abs=1e-2)
    assert first["shared"] == second["shared"] == 8 * 3 * 3 * 3
    assert list((tmp_path / "cache" / "tuning").rglob("*"))
