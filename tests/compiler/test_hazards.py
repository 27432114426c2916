"""The ways in which a replay could differ from a call."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import cobia as cb
from cobia.core import dispatch
from cobia.core.errors import ArgumentError, ArgumentTypeError, CudaError, TraceError
from cobia.core.plan import Executor
from cobia.driver import graphs
from cobia.driver.context import get_context
from tests.compiler.tools import assert_close, count, counted, random, steps_of

either_way = pytest.mark.parametrize("freeze", [False, True], ids=["live", "frozen"])


def assert_same_history(device, make, calls, freeze=False):
    """`make(state)` gives a function, and `calls(function, state)` gives arrays by calling it."""
    histories = []
    for transform in (lambda function: function, cb.compile(freeze=freeze)):
        state = count(device)
        histories.append([array.tolist() for array in (*calls(transform(make(state)), state), state)])
    assert histories[1] == histories[0]


# Results


def test_results_outlast_later_calls(device):
    function = cb.compile(lambda x: (x + 1, cb.sum(x + 1)))
    results = [function(count(device) + step) for step in range(12)]
    for step, (y, total) in enumerate(results):
        assert y.tolist() == [step + 1 + n for n in range(8)]
        assert total.item() == 36 + 8 * step


@either_way
def test_results_share_memory_as_eager_ones_do(device, freeze):
    kept = count(device)

    @cb.compile(freeze=freeze)
    def function(x):
        y = x + 1
        return {"x": x, "view": x[::-2], "kept": kept[1:], "twice": (y, y), "part": y[2:], "other": x + 1}

    for _ in range(2):
        x = count(device)
        result = function(x)
        assert result["x"] is x
        assert result["twice"][0] is result["twice"][1]
        x[7], kept[1], result["twice"][0][2] = -1, -2, -3
        assert [result[name][0].item() for name in ("view", "kept", "part")] == [-1, -2, -3]
        assert result["other"][2].item() == 3


@either_way
def test_constant_results_are_new_at_each_call(device, freeze):
    w = count(device, 2)
    function = cb.compile(lambda: (cb.asarray([1.0, 2.0], device=device), w + 1, "text", None), freeze=freeze)
    for _ in range(2):
        literal, folded, *rest = function()
        assert (literal.tolist(), folded.tolist(), rest) == ([1, 2], [1, 2], ["text", None])
        literal[...] = folded[...] = 0


def test_numpy_in_gives_numpy_out():
    x = np.arange(4.0)
    same, doubled = cb.compile(lambda x: (x, x * 2))(x)
    assert same is x
    assert type(doubled) is np.ndarray
    assert doubled.tolist() == [0, 2, 4, 6]


# Aliases and writes


@pytest.mark.parametrize("other", [np.s_[:4], np.s_[1:5], np.s_[3::-1], np.s_[4:]], ids=str)
def test_arguments_that_overlap_on_a_later_call(device, other):
    def function(a, b):
        before = b + 1
        a += b
        return before + (b + 1)

    def calls(function, state):
        yield function(count(device)[:4], count(device)[other])
        yield function(state[:4], state[other])
        yield function(count(device)[:4], state[other])

    assert_same_history(device, lambda state: function, calls)


@either_way
@pytest.mark.parametrize("written", ["argument", "closed over"])
def test_an_argument_that_is_a_closed_over_array_on_a_later_call(device, freeze, written):
    def make(state):
        def function(x):
            target = x if written == "argument" else state
            target += 1
            return (state + 1) + x

        return function

    def calls(function, state):
        return [function(x) for x in (count(device), state, count(device), state, count(device))]

    assert_same_history(device, make, calls, freeze)


def test_an_array_that_only_another_trace_writes_is_not_frozen(device):
    def make(state):
        return lambda x, training: cb.add(state, x, out=state).clone() if training else (state + 1) + x

    def calls(function, state):
        return [function(count(device), training) for training in (False, True, False, True, False)]

    assert_same_history(device, make, calls, freeze=True)


def through_a_view(x):
    y = x + 1
    view, before = y.reshape(2, 4).T, y + 1
    view[1] = 0
    return y + before


def shift_right(x):
    x[1:] = x[:-1]
    return x + 1


def reverse(x):
    x[...] = x[::-1] + 1
    return x + 1


def swap_halves(x):
    first = x[:4].clone()
    x[:4] = x[4:]
    x[4:] = first
    return first


def keep_the_old_value(x):
    old = x.clone()
    x += old
    return old


def add_the_first_to_all(x):
    x += x[1]
    return x + 1


@pytest.mark.parametrize(
    "function", [through_a_view, shift_right, reverse, swap_halves, keep_the_old_value, add_the_first_to_all]
)
def test_writes(device, function):
    assert_same_history(device, lambda state: function, lambda f, state: [f(state), f(state)])
    assert_same_history(device, lambda state: lambda: function(state), lambda f, _: [f(), f()], freeze=True)


def test_updates_cost_no_copy(device):
    cache, w = cb.asarray(np.zeros((4, 8), np.float32), device=device), random(device, 8, 8)

    @cb.compile
    def remember(x):
        cache[2:3] = x @ w

    @cb.compile
    def descend(w, gradient):
        w -= 0.5 * gradient

    x, start = random(device, 1, 8), w.numpy().copy()
    for function, arguments in [(remember, [x]), (descend, [w, random(device, 8, 8)])]:
        assert len(steps_of(function, *arguments)) == 1
        function(*arguments)
    assert_close(cache, np.array([[0], [0], [1], [0]]) * (x.numpy() @ start))
    assert_close(w, start / 2)


def test_a_compiled_write_spoils_a_pullback(device):
    x = count(device)
    double = cb.compile(lambda x: cb.add(x, x, out=x))
    y, pullback = cb.vjp(cb.square, x)
    double(x)
    with pytest.raises(TraceError, match="overwritten"):
        pullback(y)


# What the function closes over or makes


@either_way
def test_a_changed_closed_over_array(device, freeze):
    w, x = count(device), count(device)
    function = cb.compile(lambda x: x + (w + 1), freeze=freeze)
    first = function(x)
    w += 1
    assert_close(function(x), first + 1)


def test_closed_over_numpy_arrays_are_read_and_written_live():
    w, total = np.ones(3), np.zeros((2, 3))
    function = cb.compile(lambda x: cb.add(total[1], x * w, out=total[1]))
    function(np.ones(3))
    w *= 2
    assert np.shares_memory(function(np.ones(3)), total)
    assert total.tolist() == [[0, 0, 0], [3, 3, 3]]


def test_numpy_arrays_made_inside_start_afresh():
    @cb.compile
    def function(x):
        total, scratch = np.ones((2, 3))[1], cb.asarray(np.zeros(3))
        scratch += x
        return cb.add(total, scratch * np.arange(3.0), out=total), np.arange(2)

    results = [function(np.full(3, value)) for value in (1.0, 2.0)]
    results[0][1][...] = 7
    assert [total.tolist() for total, _ in results] == [[1, 2, 3], [1, 3, 5]]
    assert results[1][1].tolist() == [0, 1]


def test_literals_made_inside_start_afresh(device):
    @cb.compile
    def function(x):
        total = cb.asarray([1.0, 2.0], device=device)
        total += x
        return total + cb.asarray(1.0, device=device)

    assert [function(count(device, 2)).tolist() for _ in range(2)] == [[2, 4]] * 2


# What cannot be replayed


@pytest.mark.parametrize("read", [bool, float, cb.Tensor.item, cb.Tensor.numpy, cb.Tensor.tolist])
def test_reading_a_value_raises(device, read):
    x = count(device, 1)
    for function in (lambda y: read(y + 1), lambda y: read(x)):
        with pytest.raises(TraceError, match="cannot depend on reading"):
            cb.compile(function)(x)


def test_keeping_a_traced_value_raises(device):
    state = {"w": count(device)}

    def function(x):
        state["w"] = state["w"] + x

    with pytest.raises(TraceError, match="outlives the call"):
        cb.compile(function)(count(device))
    assert "<traced>" in repr(state["w"])
    for use in (cb.neg, cb.Tensor.numpy, cb.compile(cb.neg), cb.compile(lambda _: -state["w"])):
        with pytest.raises(TraceError, match="no data"):
            use(state["w"])


@pytest.mark.parametrize(
    "change", [lambda d: d.update(w=d["w"] + 1), lambda d: d.update(v=1), lambda d: d["log"].append(1)]
)
def test_changing_a_container_raises(device, change):
    with pytest.raises(TraceError, match="changed a list or dict"):
        cb.compile(change)({"w": count(device), "log": []})


def test_two_devices_raise():
    x, y = count("cpu"), count("cuda")
    for function in (lambda x, y: (x + 1, y + 1), lambda x, y: (np.zeros(2), y + 1)):
        with pytest.raises(TraceError, match="one device"):
            cb.compile(function)(x, y)
    with pytest.raises(TraceError, match="moving it to cuda"):
        cb.compile(lambda x: x.to("cuda"))(x)


def test_bad_arguments_raise():
    with pytest.raises(ArgumentTypeError, match="expected a function"):
        cb.compile(3)
    with pytest.raises(ArgumentTypeError, match="hashable; got set"):
        cb.compile(lambda x: x)({1})


# When it traces again


def test_python_values_trace_again():
    function, runs = counted(lambda x, factor: x * factor)
    compiled, x = cb.compile(function), np.array([1], np.int32)
    factors = [1, 1.0, True, 0.0, -0.0, float("nan"), np.float32(2)]
    for factor in factors * 2:
        assert repr(compiled(x, factor)) == repr(cb.mul(x, factor))
    assert len(runs) == len(factors)


def test_layouts_and_alignments_trace_again(device):
    function, x = cb.compile(lambda x: x + 1), count(device, 32)
    for view in (x[:8], x[1:9], x[2:10], x[::4], x[8:0:-1], x[:1].expand(8), x[:0], x[3]):
        assert function(view).tolist() == (view.numpy() + 1).tolist()


def test_options_inside_and_outside(device, monkeypatch):
    asked, plan_for = [], dispatch.plan_for
    monkeypatch.setattr(dispatch, "plan_for", lambda problem: asked.append(problem) or plan_for(problem))

    @cb.compile
    def function(x):
        with cb.options(deterministic=True):
            y = cb.softmax(x, 0)
        return cb.sum(y)

    function(count(device))
    with cb.options(tune=False, tf32=True):
        function(count(device))
    expected = [(True, True, False), (True, False, False), (False, True, True), (False, False, True)]
    # Threads plan a call's steps in any order. The softmax, which has more results, is to come first.
    steps = [
        each.options
        for call in (asked[:2], asked[2:])
        for each in sorted(call, key=lambda problem: -problem.outputs[0].numel)
    ]
    assert [(each.tune, each.deterministic, each.tf32) for each in steps] == expected


def test_read_only_arguments():
    double, x = cb.compile(lambda x: cb.add(x, x, out=x)), np.ones(4)
    double(x)
    x.flags.writeable = False
    with pytest.raises(ArgumentError, match="read-only"):
        double(x)
    with pytest.raises(ArgumentError, match="read-only"):
        cb.compile(lambda: double(x))()
    assert cb.compile(cb.neg)(x).tolist() == [-2] * 4
    assert not cb.compile(lambda x: x[1:])(x).flags.writeable
    assert not cb.compile(lambda _: x[1:])(np.ones(1)).flags.writeable


def test_empty_arrays(device):
    @cb.compile
    def function(x, y):
        x += 1
        return x + 1, cb.sum(x + 1, 0) + y, x.T @ x

    kept = [function(random(device, 0, 8), count(device)) for _ in range(8)]
    for empty, total, product in kept:
        assert empty.shape == (0, 8)
        assert_close(total, np.arange(8))
        assert_close(product, np.zeros((8, 8)))


def test_a_result_that_no_step_writes_has_memory_on_its_device(device):
    x = cb.zeros(1, 0, device=device)
    for function in (lambda x: cb.cat([x, x], 1), lambda x: cb.empty(3, device=device)):
        result = cb.compile(function)(x)
        assert result.buffer.device is result.device is x.device


def test_nesting_and_methods(device):
    class Layer:
        def __init__(self, offset):
            self.bias = count(device) + offset

        @cb.compile
        def forward(self, x):
            return x + self.bias

    first, second, x = Layer(0), Layer(1), count(device)
    both = cb.compile(lambda x: second.forward(x=first.forward(x)))
    assert [f(x)[1].item() for f in (first.forward, second.forward, both)] == [2, 3, 4]
    assert len(steps_of(both, x)) == 1
    assert Layer.forward.__name__ == "forward"


# Failures


def fail(*_, **__):
    raise CudaError("it broke")


@pytest.mark.parametrize("stage", ["tracing", "planning", "capture"])
def test_calls_work_after_a_failure(device, stage, monkeypatch):
    x, hooks = count(device), {"tracing": lambda: None}

    @cb.compile
    def function(x):
        x += 1
        hooks["tracing"]()
        return cb.sum(x)

    with monkeypatch.context() as patch:
        if stage == "tracing":
            patch.setitem(hooks, "tracing", fail)
        else:
            patch.setattr(*((dispatch, "plan_for") if stage == "planning" else (Executor, "run")), fail)
        with pytest.raises(CudaError, match="it broke"):
            function(x)
    assert (x + 1).tolist() == list(range(1, 9))
    assert [function(x).item() for _ in range(2)] == [36, 44]


def test_tuning_and_explaining_change_no_state(device):
    w, x = random(device, 9, 9), random(device, 9, 9, seed=1)
    start = w.numpy().copy()
    function = cb.compile(lambda x: cb.add(w, x @ w, out=w))
    assert "us" in str(function.explain(x))
    assert_close(w, start, 0)
    function(x)
    assert_close(w, start + x.numpy() @ start)


# Threads, streams and memory


def test_threads_and_streams(device):
    function, runs = counted(lambda x: cb.sum(cb.softmax(x, 0) * x))
    inputs = [count(device) + n for n in range(4)]
    expected = [function(x).item() for x in inputs]
    compiled, barrier = cb.compile(function), threading.Barrier(4)

    def work(n):
        with cb.cuda.Stream() if device == "cuda" and n else nullcontext():
            barrier.wait()
            return [compiled(inputs[n].clone()) for _ in range(25)]

    with ThreadPoolExecutor(4) as pool:
        for results, value in zip(pool.map(work, range(4)), expected, strict=True):
            assert_close([result.item() for result in results], [value] * 25)
    assert len(runs) == len(inputs) + 1


def test_tracing_leaves_other_threads_eager(device):
    x = count(device)

    def function(y):
        with ThreadPoolExecutor(1) as pool:
            return y + pool.submit(lambda: (x + 1)[1].item()).result()

    assert cb.compile(function)(x)[0].item() == 2


def test_state_written_from_stream_after_stream():
    state = count("cuda", 1 << 12)
    function, streams = cb.compile(lambda: cb.add(state, 1, out=state)), [cb.cuda.Stream(), cb.cuda.Stream()]
    for stream in streams * 20:
        with stream:
            function()
    assert_close(state, np.arange(1 << 12) + 40, 0)


def test_inside_another_capture():
    function, x = cb.compile(lambda x: cb.add(x, cb.sum(x + 1), out=x)), count("cuda", 2)
    function(x)

    def work(capturing):
        with capturing:
            function(x)

    graph = graphs.capture(get_context(0), work)
    assert x.tolist() == [3, 4]
    graph.launch(stream := cb.cuda.Stream())
    stream.synchronize()
    assert x.tolist() == [12, 13]


@either_way
def test_a_graph_outlives_every_cache(device, freeze):
    def build(seed):
        w = random(device, 8, 8, seed=seed)
        return cb.compile(lambda x: cb.softmax(x @ (w + 1), 1), freeze=freeze)

    x, dropped, kept = random(device, 8, 8), build(1), build(2)
    dropped(x), kept(x)
    del dropped
    dispatch.clear_plans()
    gc.collect()
    if device == "cuda":
        cb.cuda.empty_cache()
    litter = [random(device, 8, 8, seed=seed) for seed in range(20)]
    assert_close(kept(x), cb.softmax(x @ (litter[2] + 1), 1))


@either_way
def test_dropping_the_function_frees_its_memory(device, freeze):
    def build():
        w = random(device, 8, 8)
        return cb.compile(lambda x: cb.softmax(x @ (w + 1), 1), freeze=freeze), weakref.ref(w.buffer)

    def allocated():
        return cb.cuda.memory_stats()["allocated_bytes"] if device == "cuda" else 0

    x = random(device, 8, 8)
    build()[0](x)  # The libraries and the tuner may keep memory of their own.
    gc.collect()
    before, (function, weights) = allocated(), build()
    function(x)
    del function
    assert weights() is None
    assert allocated() <= before
