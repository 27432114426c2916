"""What `freeze` folds, and when it stops."""

import weakref

import numpy as np
import pytest

import cobia as cb
from cobia.core.buffer import Buffer
from cobia.core.device import CPU
from cobia.core.write_watch import WriteWatch, note_write
from cobia.driver import api, graphs
from cobia.driver.context import get_context
from cobia.driver.streams import current_stream
from tests.compiler.tools import assert_close, random, steps_of
from tests.interop.libraries import library_named

INF, NAN = float("inf"), float("nan")


@pytest.fixture(autouse=True)
def untuned():
    with cb.options(tune=False):
        yield


# The range of folded weights


def test_batch_norm_stays_apart_where_the_weights_would_overflow(device):
    x, w = (cb.asarray(each, cb.float16, device) for each in ([[[[2**-10, 0]]]], [[[[64]]]]))
    zero, gamma = (cb.asarray([each], device=device) for each in (0.0, 4.0))
    function = cb.compile(lambda x: cb.batch_norm(cb.conv2d(x, w), zero, zero, gamma), freeze=True)
    assert function(x).tolist() == [[[[79.0625, 0]]]]


def test_a_division_by_zero_stays_apart(device):
    x, w, divisor = (cb.asarray(each, cb.float32, device) for each in ([[1, 0]], [[1, 2], [3, 4]], [0, 1]))
    assert cb.compile(lambda x: cb.linear(x, w) / divisor, freeze=True)(x).tolist() == [[INF, 3]]


@pytest.mark.parametrize(
    ("dtype", "x", "w", "then"),
    [
        ("float16", [2**-10, 0], [-512, 1], lambda y: y * 256),
        ("float16", [1024, 0], [2**-10, 0], lambda y: y * 2**-16),  # The weight would become zero.
        ("float16", [2**15, 0], [0.1, 0], lambda y: y * 2**-18 + 0.02),  # Or keep few bits.
        ("float16", [1000, 0], [1, 0], lambda y: (y - 999) * 100),  # The bias would overflow.
        ("float16", [100, 0], [1, 0], lambda y: (y - 60) * 1000),  # The product would, before its bias.
        ("bfloat16", [1e-30, 0], [1e30, 1], lambda y: y * 1e20),
        ("float32", [1e30, 0], [1e-30, 0], lambda y: y * 1e-20),
        ("float32", [1024, -1024], [1, 1], lambda y: y * 1e37),  # Terms that cancel would overflow.
        ("float32", [1e30, 0], [1, 1], lambda y: y * 1e-30 * 1e-30 * 1e30),  # The scale would underflow.
        ("float32", [1e-30, 0], [1, 1], lambda y: y * 1e30 * 1e30 * 1e-30),
        ("float32", [1, 0], [1, 2], lambda y: y * INF),
        ("float32", [1, 0], [1, 2], lambda y: (y + 1) * -INF),
        ("float32", [1, 0], [1, 2], lambda y: y * NAN),
        ("float32", [1, 1], [INF, 2], lambda y: y * 2 - y),
        ("float64", [1e-300, 0], [1e300, 1], lambda y: y * 1e100),
        ("float64", [1e300, 0], [1e-300, 0], lambda y: y * 1e-100),
    ],
)
def test_a_scale_stays_apart_where_one_channel_would_leave_the_range(dtype, x, w, then):
    x, w = cb.asarray([x], dtype), cb.asarray([[0, 1], w], dtype)

    def function(x):
        return then(cb.linear(x, w))

    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(cb.compile(function, freeze=True)(x).tolist(), function(x).tolist())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_idle_channels_of_a_trained_network_still_fold(device, dtype):
    # As in ResNet-50: weights that are zero or subnormal, and small scales beside a bias. Then a pruned one.
    w = cb.asarray([0, 6e-8, 0.1, 0.9, 0.5], dtype, device).reshape(5, 1, 1, 1)
    rows = [0] * 5, [1] * 5, [500, -30, -1e-4, 4e-5, 0], [-0.8, -0.3, 1, 0.03, 0]
    statistics, x = cb.asarray(rows, device=device), random(device, 1, 1, 2, 2).to(dtype)

    def function(x):
        return cb.batch_norm(cb.conv2d(x, w), *statistics)

    compiled = cb.compile(function, freeze=True)
    assert steps_of(compiled, x) == ["Conv[add]"]
    assert_close(compiled(x).tolist(), function(x).tolist(), 2**-7)


# Writes into a frozen array


def add_in_place(w):
    w += 1


WRITES = {
    "operator": add_in_place,
    "view": lambda w: w[1:].T.fill_(5),
    "index": lambda w: w.__setitem__(cb.asarray([1], device=w.device), 5),
    "out": lambda w: cb.matmul(w, w, out=w),
    "inplace": lambda w: cb.relu(w, inplace=True),
    "argument": lambda w: cb.compile(add_in_place)(w),
    "closed over": lambda w: cb.compile(lambda: add_in_place(w), freeze=True)(),
    "vjp": lambda w: cb.vjp(lambda x: w.copy_(x), w + 1),
    "statistics": lambda w: cb.batch_norm(w + 3, w[0], w[1], training=True),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_frozen_array_is_read_live_once_it_is_written(device, write):
    w, scale = cb.asarray([[1.0, -2.0], [3.0, 4.0]], device=device), random(device, 2)

    def function(x):  # It reads `w` through a folded copy, and also directly.
        return cb.linear(x, w) * scale + (x + w[1])

    compiled, inputs = cb.compile(function, freeze=True), [random(device, rows, 2) for rows in (1, 2, 3)]
    compiled(inputs[0]), compiled(inputs[1])
    for _ in range(2):
        write(w)
        for x in inputs:  # The last is a new trace.
            assert_close(compiled(x), function(x), 1e-4)


def test_only_what_is_written_thaws():
    a, b, other, x = (random("cpu", 4, seed=seed) for seed in range(4))
    first, second = (cb.compile(lambda x: x + cb.softmax(a, 0) + cb.cumsum(b, 0), freeze=True) for _ in "12")
    first(x)
    other += 1
    assert steps_of(first, x) == ["Elementwise[add, add]"]
    a += 1
    assert [step.partition("[")[0] for step in steps_of(first, x)] == ["Rows"]
    assert steps_of(second, x) == ["Elementwise[add, add]"]


@pytest.mark.parametrize("name", ["torch-cpu", "cupy"])
def test_a_write_into_another_librarys_frozen_array(name):
    library = library_named(name)
    w, x = (library.make(np.arange(4, dtype=np.float32)) for _ in range(2))
    function, view = cb.compile(lambda x: x + cb.neg(w), freeze=True), w[2:]
    cb.add(view, 0, out=view)  # A repeat would take the fast path, if it had one.
    function(x)
    cb.add(view, 1, out=view)
    assert library.read(function(x)).tolist() == [0, 0, -1, -1]


def test_a_write_by_way_of_another_library():
    import torch

    w = np.zeros(4)
    function = cb.compile(lambda x: x + cb.neg(w), freeze=True)
    function(w.copy())
    alias = torch.from_numpy(w[3:])
    cb.add(alias, 1, out=alias)
    assert function(np.zeros(4)).tolist() == [0, 0, 0, -1]


@pytest.mark.emulator
def test_another_librarys_graph_keeps_what_was_folded_when_it_was_captured():
    library, driver, context = library_named("cupy"), api.load(), get_context(0)
    w, x = (library.make(np.ones(4, np.float32)) for _ in range(2))
    function = cb.compile(lambda x: x + cb.neg(w), freeze=True)
    with library.stream() as handle:
        function(x)
        driver.cuStreamBeginCapture(handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        captured = function(x)
        cb.add(w, 0, out=w)
        with pytest.raises(cb.Error, match="after any write into a frozen array"):
            function(x)
        recorded = api.check(driver.cuStreamEndCapture(handle))
    cb.add(w, 1, out=w)
    assert library.read(function(x)).tolist() == [-1] * 4
    cb.cuda.empty_cache()
    litter = [cb.full((4,), 7.0, device="cuda") for _ in range(8)]
    graph = graphs.CudaGraph(context, api.check(driver.cuGraphInstantiate(recorded, 0)), litter)
    graph.launch(current_stream(context))
    assert library.read(captured).tolist() == [0] * 4


def test_a_watch_sees_just_the_writes_that_overlap_and_keeps_nothing_alive():
    def buffer(start, end):
        return Buffer(start, end - start, CPU, None)

    watch, buffers = WriteWatch(), [buffer(10, 100), buffer(20, 30), buffer(40, 50), buffer(110, 120)]
    for each in buffers:
        watch.add(each)
    for written, wanted in [((0, 10), []), ((100, 110), []), ((30, 40), [0]), ((49, 111), [0, 2, 3])]:
        note_write(buffer(*written))
        assert [at for at, each in enumerate(buffers) if watch.was_written(each)] == wanted
    references = weakref.ref(watch), weakref.ref(buffers[1])
    del watch, buffers
    assert [reference() for reference in references] == [None, None]
