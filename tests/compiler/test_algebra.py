"""Products that share an input are joined, and constants are gathered into their weights and biases."""

import pytest

import cobia as cb
from tests.compiler.test_fusion import assert_same, on_cpu
from tests.compiler.tools import random, steps_of


def steps(function, *arguments, freeze=True):
    compiled = cb.compile(function, freeze=freeze)
    with cb.options(tune=False):
        assert_same(on_cpu(compiled(*arguments)), on_cpu(function(*arguments)))
        return [step.partition("[")[0] for step in steps_of(compiled, *arguments)]


def attention(x, weights, biases):
    q, k, v = (
        cb.linear(x, w, b).reshape(2, 5, 2, -1).transpose(1, 2) for w, b in zip(weights, biases, strict=True)
    )
    return cb.scaled_dot_product_attention(q, k, v)


def projections(device, dtype=cb.float32):
    weights = [random(device, width, 16, seed=at, dtype=dtype) / 4 for at, width in enumerate((16, 16, 32))]
    return weights, [random(device, 16, dtype=dtype), None, random(device, 32, dtype=dtype)]


def test_frozen_projections_are_one_product(device):
    weights, biases = projections(device)
    assert steps(lambda x: attention(x, weights, biases), random(device, 2, 5, 16)) == ["Matmul", "Attention"]


def test_live_weights_are_not_copied_to_be_joined():
    weights, biases = projections("cpu")
    found = steps(lambda x: attention(x, weights, biases), random("cpu", 2, 5, 16), freeze=False)
    assert found == ["Matmul"] * 3 + ["Attention"]


def test_weights_that_are_cast_are_cast_into_one_array(device):
    def function(x, weights, biases):
        return (
            attention(x, [w.half() for w in weights], [b if b is None else b.half() for b in biases]).float()
            / 4
        )

    found = steps(function, random(device, 2, 5, 16, dtype=cb.float16), *projections(device), freeze=False)
    assert found.count("Matmul") == 1
    assert found[:2] == ["MultiTensor", "Matmul"]


def test_a_gate_and_its_value_are_one_product():
    gate, up = (random("cuda", 128, 64, seed=seed, dtype=cb.bfloat16) / 8 for seed in range(2))
    x = random("cuda", 130, 64, dtype=cb.bfloat16)
    assert steps(lambda x: cb.silu(cb.linear(x, gate)) * cb.linear(x, up), x) == ["Matmul"]


def test_products_with_epilogues_of_their_own_stay_apart():
    a, b = (random("cpu", 8, 8, seed=seed) for seed in range(2))
    assert steps(lambda x: (cb.tanh(x @ a), cb.relu(x @ b)), random("cpu", 3, 8)) == ["Matmul"] * 2


def test_a_write_between_two_products_keeps_them_apart():
    a, b = (random("cpu", 8, 8, seed=seed) for seed in range(2))

    def function(x):
        x = x + 1
        first = x @ a
        x[0] = 0
        return first @ (x @ b).T

    assert steps(function, random("cpu", 3, 8)).count("Matmul") == 3


@pytest.mark.parametrize("scale", [1, 0.5])
def test_constant_biases_and_a_layer_scale_come_to_one_bias(scale):
    w, (b, c, gamma) = random("cpu", 8, 8), random("cpu", 3, 8)

    def function(x):
        y = cb.linear(x, w, b) + c
        return y if scale == 1 else y * gamma

    x = random("cpu", 3, 8)
    assert steps(function, x) == ["Matmul"]
    assert steps_of(cb.compile(function, freeze=True), x) == ["Matmul[add]"]


@pytest.mark.parametrize(("largest", "operands"), [(1, 1), (60_000, 2)])
def test_a_norms_weight_joins_the_projections_if_they_stay_in_range(largest, operands):
    weights, biases = projections("cpu", cb.float16)
    scale, weights[0][0, 0] = cb.ones(16, dtype=cb.float16) / 2, 2
    scale[0] = largest

    def function(x):
        return attention(cb.rms_norm(x, 16, scale), weights, biases) / 4

    x = random("cpu", 2, 5, 16, dtype=cb.float16)
    x[..., 0] = 0
    assert steps(function, x)[:2] == ["RmsNorm", "Matmul"]
    norm = cb.compile(function, freeze=True).explain(x).steps[0].op
    assert norm.partition("->")[0].count("float16") == operands


def test_a_weight_that_something_else_reads_first_stays_where_it_is():
    def function(x, y, p, q):
        a, b = p * 2, q * 2
        return y @ a, cb.cumsum(x @ a, 1), cb.cumsum(x @ b, 1)

    arguments = random("cpu", 4, 8), random("cpu", 3, 8), *random("cpu", 2, 8, 8)
    assert steps(function, *arguments, freeze=False).count("Matmul") == 3
