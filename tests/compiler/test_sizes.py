"""One function at many sizes: what its traces share, which are kept, and preparing them."""

import gc
import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cobia as cb
from cobia.compiler import traces
from cobia.compiler.passes import constants
from cobia.compiler.replay import HOT_CALLS
from cobia.core.plan import Executor
from cobia.driver import api
from tests import emulator
from tests.compiler.tools import assert_close, counted, random


def allocated():
    gc.collect()
    return cb.cuda.memory_stats()["allocated_bytes"]


def perceptron(device):
    first, second = random(device, 256, 8), random(device, 8, 256)
    return lambda x: cb.linear(cb.relu(cb.linear(x, first * 0.5)), second * 0.1)


def test_a_hundred_lengths_seen_three_times_are_traced_once():
    function, runs = counted(model := perceptron("cpu"))
    compiled = cb.compile(function)
    for length in np.random.default_rng(0).permutation([*range(1, 101)] * 3).tolist():
        x = random("cpu", length, 8)
        assert_close(compiled(x), model(x))
    assert len(runs) == 100


@pytest.mark.parametrize("lengths", [range(40, 65), range(64, 39, -1)], ids=["rising", "falling"])
def test_all_sizes_take_little_more_memory_than_the_largest(lengths):
    def memory_after(lengths):
        before, compiled = allocated(), cb.compile(model, freeze=True)
        with cb.options(tune=False):
            for length in [*lengths] * 2:
                x = random("cuda", length, 8)
                assert_close(compiled(x), model(x), 1e-4)
        del x
        return allocated() - before

    model = perceptron("cuda")
    assert memory_after(lengths) <= 1.25 * memory_after([64])


def test_a_graph_is_not_replayed_in_memory_that_was_outgrown(device):
    compiled, small = cb.compile(model := perceptron(device)), random(device, 4, 8)
    with cb.options(tune=False):
        for length in (4, 4, 4, 16, 64):
            compiled(random(device, length, 8))
            others = [cb.full((size, 256), 7.0, device=device) for size in (4, 16)]
            assert_close(compiled(small), model(small), 1e-4)
            assert all((each.numpy() == 7).all() for each in others)


@pytest.mark.emulator
def test_a_size_takes_one_graph_until_it_is_hot():
    def function(x):
        for _ in range(20):
            x = cb.cumsum(x, 0) * 0.1
        return x

    def calls_of(driver_call, inputs):
        before = emulator.counters[driver_call]
        with cb.options(tune=False):
            results = [compiled(x).numpy() if inputs[0] is inputs[-1] else compiled(x) for x in inputs]
        count = emulator.counters[driver_call] - before
        assert_close(results[-1], function(inputs[-1]))
        return count

    compiled, inputs = cb.compile(function), [random("cuda", 6, seed=seed) for seed in range(HOT_CALLS)]
    calls_of("cuGraphLaunch", [random("cuda", 5)])
    assert calls_of("cuGraphLaunch", inputs[:1]) == 0
    assert calls_of("cuGraphInstantiate", inputs[1:-1]) == 1
    assert calls_of("cuMemcpyAsync", inputs[:1] * 8) == 8  # Only those that read the results.


def test_threads_at_different_sizes_take_turns(device):
    def serve(length):
        x = random(device, length, 8)
        with cb.options(tune=False):
            for _ in range(5):
                assert_close(compiled(x), model(x), 1e-4)

    compiled = cb.compile(model := perceptron(device))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(9, 17)))


def test_constants_of_one_size_each_are_folded_only_up_to_a_limit(monkeypatch):
    def function(x):
        return x + cb.cumsum(table[: len(x)], 0)

    monkeypatch.setattr(constants, "_MOST_SIZED", 200 << 10)
    table = random("cuda", 100, 256)
    before, compiled = allocated(), cb.compile(function, freeze=True)
    with cb.options(tune=False):
        for length in range(60, 100, 2):
            x = random("cuda", length, 256)
            assert_close(compiled(x), function(x), 1e-4)
    assert allocated() - before < 600 << 10  # All of them would take 1.6 MB.


@pytest.fixture
def heavy(monkeypatch):
    """A function of which 12 traces fit, since each holds an array of its own."""
    monkeypatch.setattr(traces, "MOST_BYTES", 12_500_000)
    function, runs = counted(lambda x: x + cb.asarray(np.ones((1000, 250), np.float32))[0, : len(x)])
    return cb.compile(function), runs


def test_traces_are_bounded_by_their_bytes(heavy):
    compiled, runs = heavy
    for length in [*range(1, 13)] * 2:
        assert compiled(cb.zeros(length, device="cpu")).tolist() == [1] * length
    assert len(runs) == 12
    for length in [*range(1, 31)] * 2:
        assert compiled(cb.zeros(length, device="cpu")).tolist() == [1] * length
    assert len(runs) > 30 + 16 and len(compiled._traces) <= 14


def test_a_small_trace_counts_for_its_cuda_graph(monkeypatch):
    monkeypatch.setattr(traces, "MOST_BYTES", 8 << 20)
    compiled = cb.compile(cb.neg)
    for length in range(1, 60):
        compiled(cb.zeros(length, device="cuda"))
    assert 8 <= len(compiled._traces) <= 16


@pytest.mark.parametrize("owner", ["function", "objects"])
def test_the_user_s_arrays_are_not_counted(monkeypatch, owner):
    class Layer:
        table = np.ones(1 << 20, np.float32)

    monkeypatch.setattr(traces, "MOST_BYTES", 2 << 20)
    layers = [Layer() for _ in range(12)]
    for layer in layers if owner == "objects" else ():
        layer.table = layer.table.copy()
    function, runs = counted(lambda layer, x: cb.add(x, layer.table)[:3])
    compiled = cb.compile(function)
    for _, layer, rows in itertools.product(range(2), layers, (1, 2)):
        compiled(layer, np.ones((rows, 1), np.float32))
    assert len(runs) == 24


@pytest.mark.filterwarnings("ignore:cobia has traced")
def test_weights_that_are_folded_for_one_trace_are_counted(monkeypatch):
    monkeypatch.setattr(traces, "MOST_BYTES", 3 << 20)
    w, x = random("cuda", 256, 256), random("cuda", 256, 1)
    before, compiled = allocated(), cb.compile(lambda x, scale: x + (w * scale + w), freeze=True)
    for scale in range(40):
        compiled(x, scale)
    assert allocated() - before < 4 << 20  # All of them would take 10 MB.


def test_the_arena_shrinks_once_its_largest_trace_is_gone():
    class Layer:
        @cb.compile
        def forward(self, x):
            return cb.cumsum(cb.cumsum(x, 1), 1)[-1] + 1

    small, large, x = Layer(), Layer(), cb.ones((2, 4), device="cuda")
    small.forward(x)
    before = allocated()
    large.forward(cb.ones((1 << 14, 4), device="cuda"))
    del large
    assert small.forward(x).tolist() == [2, 4, 7, 11]
    assert allocated() == before


def test_captured_sizes_do_not_share_their_temporaries(monkeypatch):
    def function(x):
        return cb.cumsum(cb.cumsum(x, 0), 0) + 1

    compiled, arenas, run, driver = cb.compile(function), [], Executor.run, api.load()
    with cb.cuda.Stream() as stream:
        inputs = [random("cuda", 64), random("cuda", 32)]
        expected = [compiled(x).numpy() for x in inputs]
        monkeypatch.setattr(Executor, "run", lambda *args: arenas.append(args[2]) or run(*args))
        for x, wanted in zip(inputs, expected, strict=True):
            api.check(
                driver.cuStreamBeginCapture(
                    stream.raw, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
                )
            )
            found = compiled(x)
            graph = api.check(driver.cuStreamEndCapture(stream.raw))
            api.check(driver.cuGraphLaunch(api.check(driver.cuGraphInstantiate(graph, 0)), stream.raw))
            assert_close(found, wanted)
        compiled(inputs[1])
    assert len(set(arenas)) == len(arenas) == 3


def test_a_trace_in_demand_outlasts_those_that_come_once(heavy, monkeypatch):
    compiled, runs = heavy
    ticks = iter(range(10**6))
    monkeypatch.setattr("cobia.compiler.executable.perf_counter", lambda: next(ticks))  # All cost the same.
    for length in [100] * 8 + [*range(1, 31), 100]:
        compiled(cb.zeros(length, device="cpu"))
    assert len(runs) == 31


def test_a_number_that_keeps_changing_is_named_once():
    def update(w, steps, *, rate):
        return w * rate + steps

    compiled, w = cb.compile(update), random("cpu", 3)
    with pytest.warns(UserWarning, match=r"update 9 times .* number changes: rate\. Unless") as log:
        for step in range(30):
            assert_close(compiled(w, 2, rate=step / 10), update(w, 2, rate=step / 10))
    assert [each.filename for each in log] == [__file__]


def test_a_few_values_or_a_number_that_follows_the_shape_do_not_warn():
    compiled = cb.compile(lambda x, count: x / count)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for length, count in [*((n, n) for n in range(1, 30)), *((40, n % 8 + 1) for n in range(30))]:
            assert_close(compiled(cb.ones(length), count), np.full(length, 1 / count))
        compiled.prepare([(cb.ones(50), count) for count in range(1, 20)])


def test_prepare_traces_ahead_and_changes_nothing(device):
    total = cb.zeros((), device=device)

    def accumulate(x, scale=1):
        total.add_(x.sum() * scale)
        return x * scale

    function, runs = counted(accumulate)
    compiled, (a, b, c) = cb.compile(function), (cb.ones(size, device=device) for size in (2, 3, 4))
    compiled.prepare(iter([a, (b, 2), {"x": c, "scale": 3}]))
    assert (len(runs), total.item()) == (3, 0)
    compiled(a), compiled(b, 2), compiled(x=c, scale=3)
    assert (len(runs), total.item()) == (3, 20)


def test_a_method_can_be_prepared():
    class Layer:
        runs = 0

        @cb.compile
        def forward(self, x):
            Layer.runs += 1
            return x + 1

    layer = Layer()
    layer.forward.prepare([np.zeros(2), np.zeros(3)])
    assert layer.forward(np.ones(3)).tolist() == [2] * 3 and Layer.runs == 2


@pytest.mark.parametrize("calls", [np.zeros((2, 3)), cb.zeros(2, device="cpu"), {"x": 1}, 3, "abc"])
def test_prepare_wants_a_list_of_calls(calls):
    with pytest.raises(cb.Error, match="prepare: expected a list of calls"):
        cb.compile(cb.relu).prepare(calls)
