"""Each pass does its job, as the steps of a compiled call show."""

import numpy as np
import pytest

import cobia as cb
from tests.compiler.tools import assert_close, random, steps_of
from tests.models.checkpoints import TINY, real_resnet, write_resnet


def steps(function, *arguments, freeze=False):
    """Also checks the result."""
    compiled = cb.compile(function, freeze=freeze)
    assert_close(compiled(*arguments), function(*arguments), 1e-4)
    return steps_of(compiled, *arguments)


def test_dead_code_is_dropped():
    def function(x):
        unused = cb.softmax(x, 0)
        unused[0] = 1
        return -x

    assert steps(function, random("cpu", 4)) == ["Elementwise[neg]"]


def test_repeats_and_copies_are_dropped():
    found = steps(lambda x: cb.cumsum(x, 0) + cb.cumsum(x.clone(), 0), random("cpu", 4))
    assert found == ["Cumsum", "Elementwise[add]"]


@pytest.mark.parametrize("freeze", [False, True])
def test_constants_are_folded(device, freeze):
    w = random(device, 4)
    found = steps(lambda x: x + cb.cumsum(w, 0), random(device, 4), freeze=freeze)
    assert found == ["Cumsum"] * (not freeze) + ["Elementwise[add]"]


def test_traces_share_their_folded_constants():
    w = random("cuda", 1 << 16)
    function = cb.compile(lambda x: x + (w + 1)[: len(x)], freeze=True)
    function(w[:4])
    before = cb.cuda.memory_stats()["allocated_bytes"]
    function(w[:8])
    assert cb.cuda.memory_stats()["allocated_bytes"] - before < w.spec.nbytes


def test_batch_norm_is_folded_into_frozen_weights(device):
    w, (mean, spread, scale, shift) = random(device, 4, 3, 3, 3), random(device, 4, 4)

    def function(x):
        return cb.batch_norm(cb.conv2d(x, w, shift), mean, spread * spread + 1, scale, shift)

    assert steps(function, random(device, 2, 3, 5, 5), freeze=True) == ["Conv[add]"]


def test_images_stay_channels_last_between_convolutions():
    x, w = random("cpu", 2, 4, 8, 8), random("cpu", 4, 4, 3, 3)
    function = cb.compile(lambda x: cb.conv2d(cb.max_pool2d(cb.conv2d(x, w), 2), w), freeze=True)
    assert [step.op.count("channels-last") for step in function.explain(x).steps] == [2, 2, 2]
    assert function(x).spec.is_contiguous


@pytest.mark.parametrize(
    "move",
    [
        lambda y: cb.cat([y[:, :2], cb.tanh(y)[:, 2:]], 1),
        lambda y: cb.pad(y, (1, 1, 2, 0), "reflect"),
        lambda y: cb.interpolate(y, scale_factor=2),
    ],
)
def test_images_stay_channels_last_through_movement(move):
    x, w = random("cpu", 2, 4, 8, 8), random("cpu", 4, 4, 3, 3)

    def function(x):
        return cb.conv2d(move(cb.conv2d(x, w)), w)

    steps(function, x, freeze=True)
    first, *_, last = cb.compile(function, freeze=True).explain(x).steps
    assert first.op.endswith("channels-last")
    assert last.op.partition(", float32")[0].endswith("channels-last")


def test_producers_store_straight_into_a_cat(device):
    w = random(device, 8, 8)
    found = steps(
        lambda x: cb.cat([cb.relu(x @ w), cb.cumsum(x, 0), cb.softmax(x, 1)], 1), random(device, 3, 8)
    )
    assert sorted(found) == ["Cumsum", "Matmul[relu]", "Rows[amax, sub, exp, sum, div, mul]"]


def test_a_cat_of_constants_is_folded():
    w = random("cpu", 4)
    assert steps(lambda x: x @ cb.stack([w, cb.sin(w)], 1), random("cpu", 3, 4), freeze=True) == ["Matmul"]


def test_a_chain_is_one_kernel_even_through_views(device):
    found = steps(lambda x: cb.tanh((x * 2).T[::-1] + 1) * x[0, 0], random(device, 4, 6))
    assert found == ["Elementwise[mul, add, tanh, mul]"]


@pytest.mark.parametrize(
    ("target", "source", "kernels"),
    [
        (lambda x: x, lambda x: x, 1),
        (lambda x: x[:150], lambda x: x[150:], 1),
        (lambda x: x[1:], lambda x: x[:-1], 2),
        (lambda x: x, lambda x: x.T, 2),
        (lambda x: x, lambda x: x[::-1], 2),
        (lambda x: x[:151], lambda x: x[149:], 2),
    ],
)
def test_a_chain_never_overwrites_what_it_has_yet_to_read(device, target, source, kernels):
    def function(x):
        target(x).copy_(source(x) * 2)

    ours, theirs = (random(device, 300, 300) for _ in range(2))  # More than a backend reads at once.
    compiled = cb.compile(function)
    compiled(ours)
    function(theirs)
    assert_close(ours, theirs, 0)
    assert len(steps_of(compiled, ours)) == kernels


def test_a_long_chain_is_cut():
    def function(x):
        for _ in range(400):
            x = cb.sin(x)
        return x

    assert steps(function, random("cpu", 4)) == [
        "Elementwise[" + ", ".join(["sin"] * n) + "]" for n in (255, 145)
    ]


def test_a_long_epilogue_is_cut():
    def function(x):
        x = x @ x
        for _ in range(400):
            x = cb.sin(x)
        return x

    assert [step.count("sin") for step in steps(function, random("cpu", 4, 4))] == [255, 145]


def test_bias_residual_and_activation_join_the_product(device):
    w, b = random(device, 8, 8), random(device, 8)
    (step,) = steps(lambda x: cb.tanh(cb.linear(x, w, b) + x), random(device, 2, 3, 8))
    assert step == "Matmul[add, add, tanh]"


@pytest.mark.parametrize("widths", [(2, 0), (0, 1, 3, 0), (1, 1, 1, 1), (-1, 4, 5, -2)])
def test_zero_padding_joins_the_convolution_and_an_activation_the_one_before(device, widths):
    w, b = random(device, 4, 4, 3, 3), random(device, 4)

    def function(x):
        return cb.conv2d(cb.pad(cb.elu(cb.conv2d(x, w, b)), widths), w, b, 2, (0, 1))

    first, second = steps(function, random(device, 2, 4, 7, 8))
    assert "expm1" in first
    assert second == "Conv[add]"


@pytest.mark.parametrize("shape", [(2, 7, 4), (1, 7, 1)])
def test_zero_padding_joins_the_convolution_through_a_channels_last_view(shape):
    w = random("cpu", 4, shape[2], 3)

    def function(x):
        return cb.conv1d(cb.pad(x, (0, 0, 2, 1)).transpose(1, 2), w)

    assert steps(function, random("cpu", *shape)) == ["Conv"]


def overwrite_the_middle(x):
    padded = cb.pad(x, (2, 0))
    padded[..., 1:3] = 0
    return padded


def overwrite_the_source(x):
    y = x + 1
    padded = cb.pad(y, (2, 0))
    y *= 0
    x += y
    return padded


@pytest.mark.parametrize(
    "pad",
    [
        lambda x: cb.pad(x, (2, 0), value=1),
        lambda x: cb.pad(x, (2, 0), "replicate"),
        lambda x: cb.pad(x[:, 1:], (2, 0, 1, 0)),
        lambda x: cb.pad(x, (2, 0))[..., ::-1],
        overwrite_the_middle,
        overwrite_the_source,
    ],
)
def test_other_padding_stays(pad):
    w = random("cpu", 4, 4, 3)
    assert len(steps(lambda x: cb.conv1d(pad(x), w), random("cpu", 2, 4, 7))) > 1


def test_the_arena_is_reused():
    def function(x):
        for _ in range(10):
            x = cb.softmax(x, 0)
        return x

    assert cb.compile(function).explain(random("cpu", 1024)).arena_bytes == 2 * 4096


def test_explain_shows_out_as_the_one_kernel_that_it_is():
    x = random("cpu", 4, 4)
    for function in (lambda: cb.add(x, 1, out=x), lambda: cb.matmul(x, x, out=random("cpu", 4, 4))):
        assert len(cb.explain(function).ops) == 1


def check_resnet(folder, device, size, convolutions):
    model, x = cb.models.load(folder, device), random(device, 2, 3, size, size)
    compiled, expected = cb.compile(model, freeze=True), model(x).numpy()
    assert np.abs(compiled(x).numpy() - expected).max() < 1e-4 * np.abs(expected).max()
    found = steps_of(compiled, x)
    assert sum(step.startswith("Conv[add") for step in found) == convolutions
    assert not any("rsqrt" in step or "mul," in step for step in found)
    assert [step for step in found if step.startswith("Elementwise")] == ["Elementwise[copy]"]  # The pixels'.


def test_a_tiny_resnet(tmp_path, device):
    write_resnet(tmp_path, **TINY)
    check_resnet(tmp_path, device, 16, 11)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_folding_in_16_bits_is_about_as_exact_as_eager(tmp_path, device, dtype):
    write_resnet(tmp_path, **TINY)
    model, x = cb.models.load(tmp_path, device, dtype), random(device, 4, 3, 16, 16)
    exact = cb.models.load(tmp_path, "cpu", "float64")(x.numpy())
    with cb.options(tune=False):
        results = [function(x).to(cb.float64).numpy() for function in (model, cb.compile(model, freeze=True))]
    eager, compiled = (np.linalg.norm(result - exact) for result in results)
    assert compiled < 3 * eager


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_resnet_50(tmp_path, where):
    write_resnet(tmp_path, num_labels=1000)
    with cb.options(tune=False):
        check_resnet(tmp_path, where, 64, 53)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_batch_norm_of_the_trained_resnet_50_folds(dtype):
    model, x = cb.models.load(real_resnet(), "cpu", dtype), random("cpu", 1, 3, 32, 32)
    found = steps_of(cb.compile(model, freeze=True), x)
    assert sum(step.startswith("Conv[add") for step in found) == 53
    assert not any("mul" in step for step in found if step.startswith(("Conv", "Elementwise")))
