"""Under compile, a write by index touches only its rows, and computes them on the way."""

import pytest

import cobia as cb
from tests.compiler.tools import assert_close, random, steps_of


def steps(function, cache, *arguments):
    """Also checks what is written and returned."""
    compiled, ours, theirs = cb.compile(function), cache.clone(), cache.clone()
    result, expected = compiled(ours, *arguments), function(theirs, *arguments)
    assert_close(ours, theirs)
    if expected is not None:
        assert_close(result, expected)
    return [name.partition("[")[0] for name in steps_of(compiled, ours, *arguments)]


def assign(cache, at, rows):
    cache[1, :, at] = rows[0]


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, at, rows: cb.index_copy(cache, 2, at, rows, out=cache),
        lambda cache, at, rows: cache.copy_(cb.index_copy(cache, 2, at, cb.tanh(rows) * 2)),
        lambda cache, at, rows: cb.scatter(cache, 2, at[:, None].expand(rows.shape), rows, out=cache),
        assign,
    ],
)
def test_a_write_is_one_step(device, write):
    at = cb.asarray([4, 1], device=device)
    assert steps(write, random(device, 2, 3, 5, 8), at, random(device, 2, 3, 2, 8)) == ["ScatterInPlace"]


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (2, 3)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_and_the_cache_write_are_one_step(device, batch, length, interleaved):
    cos, sin = random(device, length, 8), random(device, length, 8, seed=1)
    weight = random(device, (4 + 2 + 2) * 16, 8, dtype=cb.bfloat16)

    def layer(caches, x, at):
        heads = cb.linear(x, weight).reshape(batch, length, -1, 16).transpose(1, 2)
        keys = cb.rope(heads[:, 4:6], cos, sin, interleaved=interleaved)
        cb.index_copy(caches[0], 2, at, keys, out=caches[0])
        cb.index_copy(caches[1], 2, at, heads[:, 6:], out=caches[1])

    caches, x = (
        random(device, *shape, dtype=cb.bfloat16) for shape in [(2, batch, 2, 7, 16), (batch, length, 8)]
    )
    at = cb.asarray([5, 0, 2][:length], device=device)
    compiled, ours = cb.compile(layer), caches.clone()
    with cb.options(tune=False):
        compiled(ours, x, at)
        layer(caches, x, at)
        # Two kernels may contract different products into the sum, and so round to neighbours.
        assert_close(ours.to(cb.float32), caches.to(cb.float32), 2**-7)
        _, keys, values = steps_of(compiled, ours, x, at)
    assert keys.startswith("ScatterInPlace[")
    assert "mul" in keys
    assert values == "ScatterInPlace[copy]"


def test_a_write_inside_vjp_is_in_place():
    def function(cache, at, rows):
        def loss(rows):
            return cb.sum(cb.index_copy(cache, 0, at, rows, out=cache) * 2)

        return cb.value_and_grad(loss)(rows)[1]

    found = steps(function, random("cpu", 5, 4), cb.asarray([3, 0]), random("cpu", 2, 4))
    assert found[0] == "ScatterInPlace"


def test_a_source_inside_the_table_is_set_aside(device):
    def function(x, at):
        x[at] = x[:2] * 2
        x[at] = x[1:3]

    found = steps(function, random(device, 4, 600), cb.asarray([1, 2], device=device))
    assert found == ["Elementwise", "ScatterInPlace"] * 2


def test_a_source_is_not_computed_after_its_input_changes():
    def function(x, at):
        rows = x[0, :2] * 2
        x[0] = 0
        x[1, at] = rows

    assert steps(function, random("cpu", 2, 4), cb.asarray([1, 2])) == [
        *["Elementwise"] * 2,
        "ScatterInPlace",
    ]


@pytest.mark.parametrize(
    "finish",
    [
        lambda x, y: (x.copy_(y), y)[1],
        lambda x, y: x.copy_(y.T),
        lambda x, y: x.copy_(y[::-1]),
        lambda x, y: x[:2].copy_(y[:2]),
        lambda x, y: x.copy_(y[0]),
        lambda x, y: x.fill_(1).copy_(y),
    ],
)
def test_a_result_that_does_not_just_replace_the_table(finish):
    def function(x, at):
        return finish(x, cb.index_copy(x, 0, at, x[:1] + 1))

    assert "Scatter" in steps(function, random("cpu", 4, 4), cb.asarray([2]))


def test_a_gather_takes_an_epilogue(device):
    def function(weight, ids):
        return cb.embedding(ids, weight) * 3 + weight[:3]

    assert steps(function, random(device, 6, 8), cb.asarray([[5, 0, 5]] * 2, device=device)) == ["Gather"]
