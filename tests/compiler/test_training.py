"""The passes that spare a training step its traffic."""

from functools import partial

import numpy as np
import pytest

import cobia as cb
from tests.compiler.test_fusion import assert_same, on_cpu
from tests.compiler.tools import assert_close, random, steps_of
from tests.ops.candidates import on_every_candidate


def test_cross_entropy_goes_over_16_bit_logits_once_each_way(device):
    def step(logits, target):
        return cb.value_and_grad(lambda x: cb.cross_entropy(x.float().reshape(6, -1), target))(logits[None])

    arguments = (
        random(device, 6, 1003, dtype=cb.bfloat16),
        cb.asarray([0, 1002, -100, 7, 7, 500], device=device),
    )
    compiled = cb.compile(step)
    assert_same(on_cpu(compiled(*arguments)), step(*on_cpu(arguments)))
    ops = [each.op for each in compiled.explain(*arguments).steps]
    passes = [op.partition("(")[0].partition("[")[0] for op in ops if "1003" in op]
    assert passes == ["CrossEntropy", "Elementwise"]
    assert not any("float32[6, 1003]" in op for op in ops)


def test_a_gradient_of_odd_width_is_stored_in_aligned_rows(device):
    def function(x, w):
        dy = cb.tanh(x)
        return dy @ w, dy.T @ x[:, :8]

    arguments = random(device, 9, 1031, dtype=cb.float16), random(device, 1031, 8, dtype=cb.float16) / 32
    with cb.options(tune=False):
        compiled = cb.compile(function)
        assert_same(on_cpu(compiled(*arguments)), function(*on_cpu(arguments)))
        assert "-> float16[9, 1031] strides (1032, 1)" in compiled.explain(*arguments).steps[0].op


def test_a_cheap_value_is_computed_again_and_not_stored(device):
    def function(x):
        wide = x.float() * 2
        return cb.cumsum(wide + 1, 0) * wide

    x, compiled = random(device, 4, 8, dtype=cb.bfloat16), cb.compile(function)
    assert_same(on_cpu(compiled(x)), function(x.to("cpu")))
    assert [step.op.partition("->")[2].count("float32") for step in compiled.explain(x).steps] == [1, 1, 1]


@pytest.mark.parametrize("offset", [0, 30])
def test_a_batch_norms_sums_come_from_the_convolutions_around_it(offset):
    def step(x, first, second, scale, shift):
        def loss(x, scale, shift):
            y = cb.batch_norm(cb.conv2d(x, first) + offset, None, None, scale, shift, training=True)
            return cb.conv2d(cb.tanh(y), second)

        y, pullback = cb.vjp(loss, x, scale, shift)
        return y, *pullback(x)

    x = random("cuda", 3, 10, 10, 64, dtype=cb.bfloat16).permute(0, 3, 1, 2)
    filters = [random("cuda", 64, 64, 1, 1, seed=seed, dtype=cb.bfloat16) / 8 for seed in range(2)]
    arguments = x, *filters, *random("cuda", 2, 64)
    with cb.options(tune=False):
        compiled = cb.compile(step)
        found, steps = on_cpu(compiled(*arguments)), steps_of(compiled, *arguments)
    eager, exact = step(*on_cpu(arguments)), step(*(each.double() for each in on_cpu(arguments)))
    for ours, usual, wanted in zip(found, eager, exact, strict=True):
        assert cb.norm(ours - wanted).item() < 2 * cb.norm(usual - wanted).item()
    assert sum(step.startswith("Conv") and step.endswith("sum, sum]") for step in steps) == 2
    assert not any(step.startswith(("Channel", "Rows")) for step in steps)


@pytest.mark.parametrize(
    ("dtype", "mean", "tolerance"), [(cb.float16, 1000, 1e-3), (cb.bfloat16, 100, 1e-2)], ids=str
)
def test_a_large_mean_leaves_a_batch_norm_its_variance(device, dtype, mean, tolerance):
    def variance(x):
        running = cb.zeros(2, 8, device=x.device)
        cb.batch_norm(x + mean, *running, training=True, momentum=1)
        return running[1]

    x = random(device, 16, 8, 8, 8, dtype=dtype)
    assert_close(cb.compile(variance)(x), variance(x.to("cpu")), tolerance)


@pytest.mark.parametrize("transform", [lambda function: function, cb.compile])
def test_logits_may_be_overwritten_after_their_loss(transform):
    def gradient(x, target, overwrites):
        def loss(x):
            logits = x * 2
            result = cb.cross_entropy(logits, target)
            logits *= 1 - overwrites
            return result

        return cb.value_and_grad(loss)(x)[1]

    x, target = random("cpu", 3, 5), cb.asarray([0, 4, 2])
    assert_close(transform(gradient)(x, target, 1), gradient(x, target, 0))


@pytest.mark.parametrize(("length", "size"), [(20, 16), pytest.param(512, 64, marks=pytest.mark.gpu)])
def test_attentions_gradients_are_stored_side_by_side(length, size):
    """As for a joined projection. On a GPU the longer one is offered to cuDNN too."""

    def gradient(packed, dy):
        q, k, v = (x.transpose(1, 2) for x in packed.chunk(3, 2))
        attend = partial(cb.scaled_dot_product_attention, is_causal=True)
        return cb.cat([x.transpose(1, 2) for x in cb.vjp(attend, q, k, v)[1](dy.transpose(1, 2))], 2)

    arguments = [random("cuda", 2, length, heads, size, dtype=cb.float16) for heads in (12, 4)]
    expected = gradient(*(x.float() for x in on_cpu(arguments)))
    on_every_candidate(
        "cuda", lambda: assert_close(cb.compile(gradient)(*arguments).to("cpu").float(), expected, 1e-2)
    )
    with cb.options(tune=False):
        assert steps_of(cb.compile(gradient), *arguments) == ["Attention", "AttentionBackward"]


def test_an_embeddings_gradient_with_long_runs_of_one_token(device):
    """Enough of them for a thread to take several, and to add up its neighbours first."""
    count = 9001 if device == "cuda" else 50
    tokens = np.sort(np.random.default_rng(0).integers(0, 40, count)) * (np.arange(count) % 11 > 0)
    dy = random("cpu", count, 256)
    expected = np.zeros((40, 256))
    np.add.at(expected, tokens, dy.numpy())
    expected[3] = 0
    pullback = cb.vjp(
        lambda w: cb.embedding(cb.asarray(tokens, device=device), w, 3), cb.zeros(40, 256, device=device)
    )[1]
    assert_close(pullback(dy.to(device))[0], expected, 1e-3)
