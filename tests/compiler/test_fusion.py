"""Reductions, movement and many small arrays fuse into few steps, which give what the eager ops give."""

import numpy as np
import pytest

import cobia as cb
from cobia.core import trees
from tests.compiler.fusion_cases import CASES, rms_norm, softmax
from tests.compiler.tools import assert_close, random, steps_of
from tests.conftest import REAL_GPU
from tests.ops.candidates import on_every_candidate

TOLERANCES = {cb.bfloat16: 2e-2, cb.float16: 2e-3, cb.float32: 2e-5, cb.float64: 1e-12}


def assert_same(found, expected):
    for a, b in zip(trees.flatten(found)[0], trees.flatten(expected)[0], strict=True):
        assert (a.shape, a.strides, a.dtype) == (b.shape, b.strides, b.dtype)
        assert_close(a.to(cb.float64), b.to(cb.float64), TOLERANCES.get(a.dtype, 0))


def on_cpu(results):
    """So that the checks compile no kernel."""
    return [x.to("cpu") for x in trees.flatten(results)[0]]


@pytest.mark.parametrize("name", CASES)
def test_results_and_steps(device, name):
    case = CASES[name]
    cb.manual_seed(1)
    expected, arrays = case.function(*case.arrays("cpu")), case.arrays(device)

    def check():
        cb.manual_seed(1)
        assert_same(on_cpu(cb.compile(case.function)(*arrays)), expected)

    with cb.options(tune=REAL_GPU):
        on_every_candidate(device, check)
        assert len(steps := steps_of(cb.compile(case.function), *arrays)) == case.steps, steps


@pytest.mark.parametrize("name", ["norm", "norm's gradient", "channels last", "norms"])
def test_64_bit_indices(name, monkeypatch):
    monkeypatch.setattr("cobia.cuda.plan.kernel.NARROW_LIMIT", 0)
    case, results = CASES[name], []
    for device, function in (("cuda", cb.compile(case.function)), ("cpu", case.function)):
        cb.manual_seed(1)
        results.append(on_cpu(function(*case.arrays(device))))
    assert_same(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [cb.float32, cb.bfloat16])
@pytest.mark.parametrize("shape", [(1, 300_001), (8192, 768), (40, 12288), (100_000, 6), (3000, 5000)])
def test_large_rows_and_columns(shape, dtype):
    def function(x, w):
        wide = x.float()
        return rms_norm(x, w), softmax(wide * 2), softmax(wide + 1, 0), cb.mean(wide * w, 0), cb.var(wide - 1)

    x, w = random("cuda", *shape, dtype=dtype), random("cuda", shape[1], dtype=dtype)
    expected = on_cpu(function(x, w))
    on_every_candidate("cuda", lambda: assert_same(on_cpu(cb.compile(function)(x, w)), expected))


def test_infinities_and_nan_reduce_as_they_do_eagerly(device):
    rows = [[1, np.inf, 2], [-np.inf] * 3, [np.nan, 0, 1], [np.inf, -np.inf, 0], [1e30, -1e30, 0]]

    def function(x):
        return [f(-x, 1) for f in (cb.sum, cb.amax, cb.amin, cb.logsumexp)], cb.softmax(-x, 1)

    x = cb.asarray(rows, cb.float32)
    assert_same(on_cpu(cb.compile(function)(x.to(device))), function(x))


def test_a_long_fused_sum_keeps_its_digits(device):
    x = cb.full((1 << 21,), 0.1, device=device)
    function = cb.compile(lambda x: (cb.sum(x * 3), cb.var(x.reshape(-1, 4096) + 1e4, 1)[0]))
    with cb.options(workspace_limit=0):  # So that one team has it all.
        total, variance = function(x)
    assert total.item() == pytest.approx(float(np.float32(0.1) * np.float32(3)) * (1 << 21), rel=1e-6)
    assert variance.item() == 0


def adamw(weights, gradients, first, second, t):
    total = cb.sqrt(sum(cb.sum(g * g) for g in gradients))
    scale = cb.clamp(1 / (total + 1e-6), max=1)
    t += 1
    for w, g, m, v in zip(weights, gradients, first, second, strict=True):
        g = g * scale
        m[...] = 0.9 * m + 0.1 * g
        v[...] = 0.999 * v + 0.001 * g * g
        w -= 0.01 * (m / (1 - 0.9**t) / (cb.sqrt(v / (1 - 0.999**t)) + 1e-8) + 0.1 * w)
    return total


def adamw_in_place(weights, gradients, first, second, t):
    """As PyTorch spells it, with the gradients clipped where they are."""
    total = cb.norm(cb.stack([cb.norm(g) for g in gradients]))
    t += 1
    for w, g, m, v in zip(weights, gradients, first, second, strict=True):
        g *= cb.clamp(1 / (total + 1e-6), max=1)
        w *= 1 - 0.01 * 0.1
        m += (g - m) * 0.1
        v *= 0.999
        v += g * g * 0.001
        w -= 0.01 / (1 - 0.9**t) * m / (cb.sqrt(v) / cb.sqrt(1 - 0.999**t) + 1e-8)
    return total


@pytest.mark.parametrize("step", [adamw, adamw_in_place])
def test_adamw_with_clipping_over_50_arrays(device, step):
    def state(device):
        shapes = [(4 + n, 8) if n % 2 else (n + 3,) for n in range(50)]
        lists = [[abs(random("cpu", *shape, seed=k)).to(device) for shape in shapes] for k in range(4)]
        return *lists, cb.zeros((), device=device)

    ours, theirs, compiled = state(device), state("cpu"), cb.compile(step)
    for _ in range(2):
        assert_same(on_cpu([compiled(*ours), ours]), [step(*theirs), theirs])
    assert len(steps := steps_of(compiled, *ours)) <= 5, steps


def test_steps_that_are_joined_keep_their_order_with_writes():
    def function(a, b, c):
        before = a * 2
        a[...] = b * 2
        b[...] = c * 2
        return before, a * 2, b * 2

    ours, theirs = ([random("cpu", 4, seed=k) for k in range(3)] for _ in range(2))
    assert_same([cb.compile(function)(*ours), ours], [function(*theirs), theirs])


def test_joining_steps_holds_few_temporaries_at_once():
    def function(x, weights):
        for w in weights:
            x = x @ w.half()
        return x

    weights = [cb.zeros(2048, 2048) for _ in range(24)]
    assert cb.compile(function).explain(cb.zeros(1, 2048).half(), weights).arena_bytes < 73 << 20  # Of 192.
