"""Other libraries' streams, memory pools and graphs."""

import gc
import struct
from unittest import mock

import numpy as np
import pytest

import cobia as cb
from cobia.core import dispatch
from cobia.driver import api, graphs, kernel, memory
from cobia.driver.context import get_context
from cobia.driver.streams import Handle, current_stream
from tests import emulator
from tests.conftest import REAL_GPU
from tests.driver.tools import SPIN
from tests.interop.libraries import libraries, library_named
from tests.interop.test_arrays import same, whole

SIZE = 1 << 16


def spin(stream, milliseconds):
    word = cb.zeros(1, dtype=cb.int32, device="cuda")
    turns = struct.pack("i", 3000 * milliseconds)  # A load and a store take a third of a microsecond.
    kernel.Launch(kernel.load_kernel(stream.context, SPIN), 1, 1, 1, turns)([word.address], stream)
    return word


@libraries("torch", "cupy")
def test_work_goes_to_their_stream_and_nothing_waits(library):
    launch, streams = kernel.Launch.__call__, []

    def noting(self, addresses, stream):
        streams.append(stream.handle)
        launch(self, addresses, stream)

    with library.stream() as handle:
        x = library.make(whole(9))
        dispatch.clear_plans()
        with mock.patch.object(kernel.Launch, "__call__", noting):  # The plans keep it.
            _, pullback = cb.vjp(cb.square, x)
            for _ in range(3):  # Their pool then has the blocks, and calls are replayed.
                cb.neg(x), pullback(x)
        before = emulator.counters.copy()
        streams.clear()
        y, (gradient,) = cb.neg(x), pullback(x)
        assert streams == [handle] * 2
        assert set(emulator.counters - before) <= {"launches", "cuLaunchKernelEx", "cuStreamIsCapturing"}
        same(library, y, -whole(9))
        same(library, gradient, 2 * whole(9) ** 2)
        with pytest.raises(ValueError, match="broadcast"):
            cb.add(x, x[:2])
        assert current_stream(get_context(0)).handle == 1


@libraries("torch", "cupy")
def test_results_come_from_their_pool(library):
    x = library.make(whole(SIZE))
    for function in (cb.neg, cb.compile(cb.neg)):
        function(x)
        gc.collect()
        cb.cuda.synchronize()
        theirs, ours = library.bytes_in_use(), cb.cuda.memory_stats()["allocated_bytes"]
        y = function(x)
        assert library.bytes_in_use() - theirs == 4 * SIZE
        assert not REAL_GPU or cb.cuda.memory_stats()["allocated_bytes"] == ours
        del y
        assert library.bytes_in_use() == theirs


@libraries("torch", "cupy", "jax")
def test_their_lack_of_memory_is_our_error(library):
    x, most = library.make(whole(1)), get_context(0).total_memory // 4 - 1024
    with pytest.raises(MemoryError, match=r"(PyTorch|CuPy|JAX) cannot allocate") as caught:
        cb.add(x, cb.asarray(x).expand(most))
    assert isinstance(caught.value, cb.Error)
    same(library, cb.neg(x), -whole(1))


@libraries("torch", "cupy")
def test_memory_that_another_stream_reads_is_held(library):
    tensor = cb.asarray(library.make(whole(SIZE)))
    with cb.cuda.Stream():
        y = cb.neg(tensor)
    gc.collect()
    cb.cuda.synchronize()
    before = library.bytes_in_use()
    del tensor
    assert library.bytes_in_use() == before
    cb.cuda.synchronize()
    assert library.bytes_in_use() == before - 4 * SIZE
    np.testing.assert_array_equal(y.numpy(), -whole(SIZE))


@pytest.mark.gpu
@libraries("torch", "cupy", "numba", "dlpack", "interface")
def test_the_stream_race(library):
    context, zeros = get_context(0), np.zeros(SIZE, np.uint8)
    with library.stream() as handle:
        theirs = cb.cuda.Stream(Handle(handle))
        for turn in range(100):
            x = library.make(zeros)
            address = library.address(x)
            _kept = spin(theirs, 50)
            memory.fill(context, address, turn, SIZE, theirs)
            y = cb.add(x, 1)
            del x
            for other in [
                library.make(zeros),
                library.make(zeros),
            ]:  # They get its memory, unless it is held.
                memory.fill(context, library.address(other), 255, SIZE, theirs)
            assert (library.read(y) == turn + 1).all()


@pytest.mark.gpu
@libraries("cupy", "numba", "interface")
def test_a_write_is_handed_back_to_the_array_s_stream(library):
    first = library_named("torch")
    x = first.make(whole(SIZE))
    cb.neg(x)
    with library.stream() as handle:
        out, found = library.make(np.zeros(SIZE, np.float32)), np.empty(SIZE, np.float32)
        address, theirs = library.address(out), cb.cuda.Stream(Handle(handle))
        _kept = spin(current_stream(theirs.context), 50)
        cb.neg(x, out=out)
        memory.copy(theirs.context, found.ctypes.data, address, found.nbytes, theirs)
    np.testing.assert_array_equal(found, -whole(SIZE))


@libraries("jax")
def test_jax_races_neither_on_inputs_nor_on_results(library):
    jax, ones = library.jax, library.make(np.ones((2048, 2048), np.float32))
    # With `ones` closed over, XLA would be free to compute the loop as it compiles.
    slowly = jax.jit(lambda x, ones: jax.lax.fori_loop(0, 100, lambda _, y: y @ ones / 2048, ones) * x)
    for turn in range(20):
        # Each operand is dropped as soon as its use is queued.
        late = slowly(cb.add(slowly(ones, ones), turn), ones)
        cb.neg(ones), cb.neg(ones)
        assert (library.read(late) == 1 + turn).all()


def network(x, w):
    return cb.softmax(cb.relu(cb.conv2d(x, w, padding=1)), 1)


@pytest.mark.gpu
@libraries("torch", "cupy")
@pytest.mark.parametrize("warm", [False, True])
def test_inside_their_capture(library, warm):
    x, w = (library.make(each / 8) for each in (whole(16, 64, 32, 32 + warm), whole(64, 64, 3, 3)))
    with cb.options(tune=False):
        compiled = cb.compile(lambda x: network(x, w), freeze=True)
        compiled(x)

        def work():
            y, pullback = cb.vjp(network, x, w)
            results = y, compiled(x), *pullback(x), cb.dropout(x)
            gc.collect()  # It may come at any time, so no finalizer of ours may disturb a capture.
            return results

        if warm:
            work()
        else:
            dispatch.clear_plans()
        replay, (*results, noise) = library.capture(work)
        dispatch.clear_plans()
        kernel._kernels.clear()
        gc.collect()
        cb.cuda.synchronize()  # It unloads the kernels that no one holds.
        masks = []
        for _ in range(2):
            cb.neg(x, out=x)
            replay()
            masks.append(library.read(noise) == 0)
            for found, wanted in zip(results, work(), strict=False):
                np.testing.assert_allclose(library.read(found), library.read(wanted), atol=1e-4, rtol=1e-4)
        assert (masks[0] != masks[1]).any()


@pytest.mark.emulator
@libraries("cupy")
def test_planning_stays_out_of_their_capture(library):
    driver, x, w = api.load(), library.make(whole(1, 2, 5, 7)), library.make(whole(2, 2, 3, 3))
    compiled = cb.compile(network)
    with library.stream() as handle, cb.options(tune=True):
        compiled(x, w)
        dispatch.clear_plans()
        driver.cuStreamBeginCapture(handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        results = cb.conv2d(x, w, padding=2), compiled(x, w)
        with pytest.raises(cb.Error, match=r"once .* before the capture"):
            compiled(x[:, :, 1:], w)
        recorded = api.check(driver.cuStreamEndCapture(handle))
    dispatch.clear_plans()
    cb.neg(x, out=x)
    context = get_context(0)
    graphs.CudaGraph(context, api.check(driver.cuGraphInstantiate(recorded, 0)), None).launch(
        current_stream(context)
    )
    same(library, results[0], cb.conv2d(-whole(1, 2, 5, 7), whole(2, 2, 3, 3), padding=2))
    assert np.isfinite(library.read(results[1])).all()


@libraries("torch", "cupy")
def test_one_compiled_function_on_streams_that_come_and_go(library):
    w = library.make(whole(8, 8))
    compiled = cb.compile(lambda x: cb.linear(cb.linear(x, w), w))
    for turn in range(70):
        with library.stream():
            x = whole(3, 8) + turn
            same(library, compiled(library.make(x)), x @ whole(8, 8).T @ whole(8, 8).T)
