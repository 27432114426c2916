"""Plans are data: what is read back from JSON runs with nothing of the original."""

import json

import numpy as np
import pytest

import cobia as cb
from cobia.compiler import replay
from cobia.core.errors import ArgumentError, FileFormatError
from cobia.core.plan import Call, Command, Executor, Plan
from cobia.cuda.plan.serialize import from_data, to_data
from tests.conftest import REAL_GPU
from tests.cuda.tools import random


def classifier():
    stem, block, bias, head = random(8, 8, 3, 3), random(8, 8, 1, 1), random(8), random(5, 8)
    labels = cb.asarray(np.arange(40) % 5, device="cuda")

    def loss(x, stem, block):
        x = cb.relu(cb.conv2d(x, stem, bias, padding=1))
        x = cb.mean(cb.max_pool2d(x + cb.conv2d(x, block), 2), (2, 3))
        return cb.cross_entropy(cb.linear(cb.layer_norm(x, (8,)), head), labels)

    def step(x):
        value, pullback = cb.vjp(lambda *weights: loss(x, *weights), stem, block)
        return value, *pullback(cb.ones_like(value))

    return step, (40, 8, 4, 4), cb.float32, {"CudnnExecute", "CublasLtMatmul"}


def recurrent():
    weights = random(28, 8), random(28, 7)  # Our persistent kernels take no odd number of units.

    def step(x):
        y, pullback = cb.vjp(lambda ih, hh: cb.lstm(x, {"weight_ih_l0": ih, "weight_hh_l0": hh})[0], *weights)
        return y, *pullback(y)

    return step, (12, 6, 8), cb.float32, {"CudnnRnnForward", "CudnnRnnBackward", "Memcpy", "Memset"}


def attention():
    def step(x):
        return (cb.scaled_dot_product_attention(x, x, x * 2),)

    return step, (8, 8, 1024, 128), cb.bfloat16, {"CudnnExecute"}


@pytest.mark.parametrize("network", [classifier, recurrent, pytest.param(attention, marks=pytest.mark.gpu)])
def test_a_compiled_network_runs_from_its_commands_as_json(network, monkeypatch, restart):
    step, shape, dtype, library_calls = network()
    x, kinds = random(*shape, dtype=dtype), set()

    def from_json(plan, device):
        read = from_data(json.loads(json.dumps(to_data(plan))))
        assert read == plan
        assert not any(a.call is b.call for a, b in zip(read.commands, plan.commands, strict=True))
        kinds.update(type(call).__name__ for call, _ in read.commands)
        return Executor(read, device)

    with cb.options(tune=False, deterministic=True):
        expected = cb.compile(step)(x)
        monkeypatch.setattr(replay, "Executor", from_json)
        found = cb.compile(step)(x)
    assert kinds >= {"KernelLaunch", *(library_calls if REAL_GPU else ())}
    for ours, theirs in zip(found, expected, strict=True):
        values = theirs.to(cb.float32).numpy()
        assert np.isfinite(values).all() and values.any()
        np.testing.assert_array_equal(ours.to(cb.float32).numpy(), values)


def test_what_is_not_plain_is_not_written():
    with pytest.raises(ArgumentError, match="a Call is not plain data"):
        to_data(Plan("odd", (Command(Call(), ()),)))


@pytest.mark.parametrize(
    "data", [{}, {"Popen": {"args": "ls"}}, {"Memcpy": {"size": 1}}, {"Memcpy": 3}, {"bytes": "xyz"}], ids=str
)
def test_what_is_no_plan_is_not_read(data):
    with pytest.raises(FileFormatError, match="is not a part of a plan"):
        from_data({"Plan": {"commands": [data]}})
