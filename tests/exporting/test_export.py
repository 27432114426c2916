"""Exported functions give their compiled selves' results, in Python and in C."""

import dataclasses
import os
import warnings
from collections import namedtuple

import numpy as np
import pytest

import cobia as cb
from cobia.driver.context import get_context
from cobia.exporting import container, writer
from tests.capi import programs
from tests.conftest import REAL_GPU
from tests.exporting.tools import (
    assert_close,
    assert_same,
    kinds_of_call,
    on_gpu,
    opened,
    randn,
    rewrite,
    stored_bytes,
)


def network():
    stem, block, bias, head = map(on_gpu, (randn(8, 3, 3, 3), randn(8, 8, 1, 1), randn(8), randn(5, 8)))

    def classify(x):
        x = cb.relu(cb.batch_norm(cb.conv2d(x, stem, padding=1), bias, bias * bias + 1))
        x = cb.mean(cb.max_pool2d(x + cb.conv2d(x, block), 2), (2, 3))
        return cb.linear(cb.layer_norm(x, (8,)), head)

    return classify


def test_a_network_at_two_shapes(path, replayed):
    classify, inputs = network(), [randn(batch, 3, 6, 6) for batch in (1, 4)]
    cb.export(classify, [on_gpu(np.zeros_like(x)) for x in inputs], path)
    found = replayed(path, *(("main", x) for x in inputs))
    assert_close(found, [classify(on_gpu(x)) for x in inputs])
    assert_same(found[0], [cb.compile(classify, freeze=True)(on_gpu(inputs[0])).numpy()])


def test_a_compiled_function_keeps_its_own_freeze(path):
    x = on_gpu(randn(1, 3, 6, 6))
    for freeze in (False, True):
        compiled = cb.compile(network(), freeze=freeze)
        cb.export(compiled, x, path)
        assert_same([cb.load_exported(path)(x).numpy()], [compiled(x).numpy()])
        assert (
            randn(8, 3, 3, 3).tobytes() in path.read_bytes()
        ) != freeze  # The stem, with no norm folded in.


def test_a_training_step_with_its_branches(path, replayed, monkeypatch):
    first, second, labels = on_gpu(randn(16, 8)), on_gpu(randn(5, 16)), on_gpu(np.arange(6) % 5)

    def step(x):
        def loss(weights):
            return cb.cross_entropy(cb.linear(cb.tanh(cb.linear(x, weights[0])), weights[1]), labels)

        value, gradients = cb.value_and_grad(loss)([first, second])
        first.sub_(0.1 * gradients[0])
        second.sub_(0.1 * gradients[1])
        return value

    race = writer.branches_win
    monkeypatch.setattr(writer, "branches_win", lambda *arguments: race(*arguments) or True)
    x, before = randn(6, 8), first.numpy()
    cb.export(step, on_gpu(x), path)
    assert opened(path)[0]["entries"][0]["branches"]
    np.testing.assert_array_equal(first.numpy(), before)  # The race wrote into copies.
    assert_close(replayed(path, *[("main", x)] * 3), [step(on_gpu(x)) for _ in range(3)])


@pytest.mark.parametrize("libraries", [True, False])
def test_sixteen_bits_on_tensor_cores(path, replayed, libraries):
    size = 512 if REAL_GPU else 32
    w, filters = (on_gpu(x / 8).to(cb.bfloat16) for x in (randn(64, 64), randn(64, 64, 3, 3)))

    def layers(x):
        x = cb.gelu(cb.linear(x.to(cb.bfloat16), w))
        x = cb.scaled_dot_product_attention(x, x, x * 2)
        return cb.relu(cb.conv2d(x.permute(0, 3, 1, 2), filters, padding=1))

    x = randn(size // 32, 2, size, 64)
    cb.export(layers, on_gpu(x), path, libraries=libraries)
    assert_close(replayed(path, ("main", x)), [layers(on_gpu(x))], 3e-2)
    assert libraries or not kinds_of_call(path) & {"cudnn", "cublaslt"}


@pytest.mark.parametrize("hidden", [7, 64])
def test_a_recurrent_layer_never_goes_to_cudnn(path, replayed, hidden):
    weights = {
        "weight_ih_l0": on_gpu(randn(4 * hidden, 8) / 4),
        "weight_hh_l0": on_gpu(randn(4 * hidden, hidden) / 8),
    }
    x = randn(5, 2, 8)
    cb.export(lambda x: cb.lstm(x, weights), on_gpu(x), path)
    assert_close(replayed(path, ("main", x)), [cb.lstm(on_gpu(x), weights)], 1e-4)


@pytest.mark.parametrize(
    ("other", "attribute"), [("across", 4), ("in clusters", 2)], ids=["cluster", "cooperative"]
)
def test_launches_whose_blocks_wait_for_each_other(path, replayed, other, attribute):
    if get_context(0).arch != "sm_90a":
        pytest.skip("only Hopper has these kernels")
    weights = {"weight_ih_l0": on_gpu(randn(256, 8) / 4), "weight_hh_l0": on_gpu(randn(256, 64) / 8)}
    x = randn(5, 2, 8)
    with cb.options(tune=False, exclude=f"persistent {other}"):
        cb.export(lambda x: cb.lstm(x, weights), on_gpu(x), path)
    launches = [call["launch"] for call in opened(path)[0]["calls"] if "launch" in call]
    assert attribute in [each["id"] for launch in launches for each in launch["attributes"]]
    assert_close(replayed(path, ("main", x)), [cb.lstm(on_gpu(x), weights)], 1e-4)


@pytest.mark.gpu
def test_a_plan_that_cudnn_compiled_is_stored_and_used(path, replayed, apart):
    def attend(x):
        x = x.to(cb.bfloat16)
        return cb.scaled_dot_product_attention(x, x, x * 2)

    def lose_the_engine(manifest, _):
        (call,) = [each["cudnn"] for each in manifest["calls"] if "cudnn" in each]
        assert call["plan"]
        call["engine"] = 9999  # Only the plan can then spare a reader the heuristics.

    x = randn(8, 8, 1024, 128) / 4
    with cb.options(tune=False):
        cb.export(attend, on_gpu(x), path)
    rewrite(path, lose_the_engine)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_close(replayed(path, ("main", x)), [attend(on_gpu(x))], 3e-2)
    assert apart(programs.describe, path)["replaced"] == 0


def accumulator():
    total, count = on_gpu(np.array([1, 2, 3], np.float32)), cb.zeros((), dtype=cb.int64, device="cuda")

    def add(x):
        total.add_(x)
        count.add_(1)

    return {"add": add, "read": lambda: {"total": total * 2, "count": count}}, {
        "add": total.clone(),
        "read": (),
    }


def test_entry_points_share_state_that_can_be_reset(path, replayed):
    cb.export(*accumulator(), path)
    add, read = ("add", np.ones(3, np.float32)), ("read",)
    found = replayed(path, read, add, add, read, ("reset",), read)
    assert [(total.tolist(), int(count)) for total, count in (found[0], found[3], found[5])] == [
        ([2, 4, 6], 0),
        ([6, 8, 10], 2),
        ([2, 4, 6], 0),
    ]


def test_each_instance_has_its_own_state(path, apart):
    cb.export(*accumulator(), path)
    first = cb.load_exported(path)
    first["add"](np.ones(3, np.float32))
    assert [int(each["read"]()["count"]) for each in (first, first.instance())] == [1, 0]
    script = [*[("add", np.ones(3, np.float32))] * 20, ("read",)]
    assert [int(each[-1][1]) for each in apart(programs.play_in_threads, path, script)] == [20] * 4


def test_random_numbers_go_on_and_can_be_seeded(path, replayed):
    def noisy(x):
        return cb.dropout(x, 0.5) + cb.randn_like(x)

    call = ("main", x := randn(64))
    cb.manual_seed(1)
    cb.export(noisy, on_gpu(x), path)
    expected = [noisy(on_gpu(x)), noisy(on_gpu(x))]
    cb.manual_seed(2**63 + 5)
    expected += [expected[0], noisy(on_gpu(x))]
    found = replayed(path, call, call, ("reset",), call, ("seed", 2**63 + 5), call)
    assert_close(list(filter(None, found)), expected)


def test_results_that_are_views_inputs_or_the_same(path, replayed):
    weight = on_gpu(randn(4, 6))

    def function(x, unused, empty):
        y = x * 2
        return y, y, y.T, y[1:], y.reshape(-1), x, weight, y > 0, cb.sum(x).expand(3), empty + 1, None

    inputs = randn(4, 6), randn(2), randn(0, 3)
    cb.export(function, (on_gpu(inputs[0].T).contiguous().T, *map(on_gpu, inputs[1:])), path)
    assert_close(replayed(path, ("main", *inputs)), function(*map(on_gpu, inputs))[:-1])


def test_an_input_that_is_written(path, replayed):
    def append(cache, at, x):
        cb.index_copy(cache, 0, at, x, out=cache)
        return cb.sum(cache)

    cache, at, x = np.zeros((4, 3), np.float32), np.array([2]), np.ones((1, 3), np.float32)
    cb.export(append, tuple(map(on_gpu, (cache, at, x))), path)
    ((written, total),) = replayed(path, ("main", cache, at, x))
    assert written[2].tolist() == [1, 1, 1] and total == 3
    run = cb.load_exported(path)
    assert run(cache, at, x) == 3 and cache.sum() == 3  # A NumPy array is written back.
    with pytest.raises(cb.Error, match="'cache' is written into, so it cannot be read-only or overlap"):
        run(cache, at, cache[:1])


def test_an_index_out_of_range_is_reported(path, apart):
    table = on_gpu(randn(5, 4))
    cb.export(lambda ids: cb.embedding(ids, table), on_gpu(np.array([0])), path)
    with pytest.raises(IndexError, match="index 7 is out of range for a dimension of size 5"):
        cb.load_exported(path)(np.array([7]))
    with pytest.raises(
        AssertionError, match=r"synchronize: index 7 is out of range for a dimension of size 5"
    ):
        apart(programs.play, path, [("main", np.array([7]))])


def test_weights_are_stored_once(path):
    shared, unused = on_gpu(randn(3, 96, 64)), on_gpu(randn(100, 64, 64))
    q, k, twin = on_gpu(randn(128, 64)), on_gpu(randn(128, 64) + 1), on_gpu(randn(3, 96, 64)[:1])
    cache = cb.zeros((1 << 16,), device="cuda")
    functions = {
        "joined": lambda x: (cb.linear(x, q), cb.linear(x, k)),  # The compiler makes one matrix of these.
        "apart": lambda x: cb.linear(x, q) @ k,
        "views": lambda x: (x * shared[0, :8] + twin[0, :8], x * unused[50, :8], cache.add_(1)[:3]),
    }
    cb.export(functions, dict.fromkeys(functions, on_gpu(x := randn(8, 64))), path)
    assert stored_bytes(path) == 4 * (2 * 128 * 64 + 2 * 8 * 64)
    run = cb.load_exported(path)
    assert_close([run[name](x) for name in functions], [each(on_gpu(x)) for each in functions.values()])


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Batch:
    ids: object
    scale: float


def test_names_and_nesting(path, apart):
    odd = 'a"\\%s\n*/ }é'

    def function(batch, states, power=2, **rest):
        return {
            "sum": batch.ids * batch.scale + states[0] ** power,
            "more": Pair(states[1] + 1, None),
            odd: -rest[odd],
        }

    x = on_gpu(randn(3))
    call = {"batch": Batch(x, 0.5), "states": [x, x.to(cb.int8)], "power": 3, odd: x}
    cb.export({odd: function}, {odd: call}, path, metadata={odd: odd})
    run = cb.load_exported(path)
    found, expected = run(**call), function(**call)
    assert found["more"][1] is None and list(found) == list(expected) and run.metadata == {odd: odd}
    assert_close([found["sum"], found["more"][0]], [expected["sum"], expected["more"][0]])
    flat = {"batch.ids": x, "states.0": x, "states.1": call["states"][1], odd: x}
    assert_close(run(**flat)[odd], -x)
    with pytest.raises(cb.Error, match=r"(?s)was exported for .*power=3.*got .*power=2"):
        run(**call | {"power": 2})

    described = apart(programs.describe, path, odd, "absent")
    ((name, inputs, outputs),) = described["entries"]
    assert (name, [each[0] for each in inputs]) == (odd, list(flat))
    assert outputs == [("sum", "float32", (3,)), ("more.first", "int8", (3,)), (odd, "float32", (3,))]
    assert described["found"] == [0, -1] and described["metadata"] == [odd.encode(), None]
    assert not any(odd.encode() in array.tobytes() for array in opened(path)[1].values())  # Nor in a kernel.


@pytest.mark.parametrize(
    ("fixed", "other"),
    [(cb.relu, cb.tanh), (np.float32(2), np.float32(3)), (cb.int8, cb.int32), ((0, 1), (0,))],
)
def test_an_argument_that_is_compiled_in_must_be_the_same(path, fixed, other):
    x = on_gpu(randn(3))
    with pytest.raises(cb.Error, match="differ only in arguments that are no arrays"):
        cb.export(lambda x, setting: -x, [(x, fixed), (x, other)], path)
    cb.export(lambda x, setting: -x, (x, fixed), path)
    run = cb.load_exported(path)
    assert_close([run(x, fixed), run(x)], [-x, -x])
    with pytest.raises(cb.Error, match="was exported for"):
        run(x, other)


def test_a_compiled_function_and_a_wrong_call_of_it(path):
    cb.export(cb.compile(lambda x, y: x + y), (on_gpu(randn(3)),) * 2, path)
    run, x = cb.load_exported(path), randn(3)
    np.testing.assert_array_equal(run(x, y=x[::-1]), x + x[::-1])
    assert isinstance(run(on_gpu(x), x), cb.Tensor)
    cb.export(cb.neg, on_gpu(np.array(0, np.float32)), scalar := path.with_name("scalar"))
    assert cb.load_exported(scalar)(np.float32(2)) == -2
    for arguments in [(x,), (x, x, x), (x, x[:2]), (x, x.astype(np.float64)), (x, 1)]:
        with pytest.raises(
            cb.Error, match=r"'main' was exported for \(x=float32\[3\], y=float32\[3\]\); got"
        ):
            run(*arguments)
    with pytest.raises(cb.Error, match=r"no entry point 'step'; there are \['main'\]"):
        run["step"]
    with pytest.raises(cb.Error, match="cannot be used inside `compile`"):
        cb.compile(run)(on_gpu(x), on_gpu(x))


@pytest.mark.parametrize(
    ("function", "example", "settings", "words"),
    [
        (cb.relu, lambda x: x.numpy(), {}, "the input 'input' is on the CPU, and the CPU backend cannot"),
        (lambda: cb.ones(3), lambda x: (), {}, "arrays are on the CPU"),
        (lambda x: x[x > 0], lambda x: x, {}, "a size or a branch depends on data"),
        (lambda x: x if x.sum().item() else -x, lambda x: x, {}, "a size or a branch depends on data"),
        (lambda x: (x + 1, 3), lambda x: x, {}, "the result 'output.1' is a int"),
        (lambda x: None, lambda x: x, {}, "gives no array and writes into none"),
        (
            lambda x, y: x + y,
            lambda x: [x, x],
            {},
            "missing a required argument: 'y'.*a list is several calls",
        ),
        (lambda x, n: x * n, lambda x: [(x, 1), (x, 2)], {}, "differ only in arguments that are no arrays"),
        (lambda x: {"a.b": x, "a": {"b": x}}, lambda x: x, {}, "two values would have the name 'a.b'"),
        (lambda x: {"a\0": x}, lambda x: x, {}, "cannot hold a null"),
        ({"a": cb.relu}, lambda x: x, {}, r"example_args must be a dict with the names .*\['a'\]"),
        (cb.relu, lambda x: [], {}, "the list of calls for 'main' is empty"),
        ("model.onnx", lambda x: x, {}, "expected a function or a model, got str"),
        (cb.relu, lambda x: x, {"metadata": {"a": 1}}, r"metadata\['a'\] must be a string"),
        (cb.relu, lambda x: x, {"libraries": "no"}, "libraries must be True or False"),
    ],
)
def test_what_cannot_be_exported(path, function, example, settings, words):
    with pytest.raises(cb.Error, match=words):
        cb.export(function, example(on_gpu(randn(3))), path, **settings)
    assert not os.listdir(path.parent)


def test_a_failed_export_leaves_the_old_file(path, monkeypatch):
    def fail(file):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(container, "_checksum", fail)
    with pytest.raises(cb.Error, match=r"cannot write .*model\.cobia: No space left"):
        cb.export(cb.relu, on_gpu(randn(3)), path)
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]
    for target in (path.parent, path.parent / "absent" / path.name):
        with pytest.raises(cb.Error, match="cannot write"):
            cb.export(pytest.fail, "it is found before anything is traced", target)
