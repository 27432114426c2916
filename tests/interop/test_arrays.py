"""Any library's arrays in, and the same kind out."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import cobia as cb
from cobia.core import dispatch
from tests.conftest import REAL_GPU
from tests.interop.libraries import libraries, library_named
from tests.ops import oracle
from tests.ops.records import EVERY_DTYPE
from tests.ops.table import RECORDS
from tests.ops.trial import draw


def whole(*shape, dtype=np.float32):
    """Small integers, so that every sum is exact."""
    return np.random.default_rng(len(shape) + sum(shape)).integers(-3, 4, shape).astype(dtype)


def same(library, array, expected):
    assert isinstance(array, library.kind)
    np.testing.assert_array_equal(library.read(array), expected, strict=True)


@libraries("torch-cpu", "jax-cpu", "torch", "cupy", "jax", "numba")
@pytest.mark.parametrize("part", range(8))  # On a GPU each op may have to be compiled.
def test_every_op(library, part):
    for record in (RECORDS if REAL_GPU or library.device == "cpu" else RECORDS[::12])[part::8]:
        sample, dtype = record.samples[0], record.dtypes_of(record.samples[0], all_that_apply=False)[0]
        values = draw(sample, dtype)
        *_earlier, results = (sample.call(record.function, map(library.make, values)) for _ in range(3))
        results = oracle.as_tuple(results)
        for result, wanted in zip(results, oracle.expect(record, sample, values, dtype), strict=True):
            assert isinstance(result, library.kind), record.name
            found = library.read(result)
            is_narrowed = not library.mutable and wanted.dtype is cb.int64  # As JAX does by default.
            wanted.check(found.astype(np.int64) if is_narrowed else found)


@libraries()
@pytest.mark.parametrize("shape", [(2, 3), (), (0, 3)], ids=str)
def test_every_dtype_is_wrapped_with_no_copy(library, shape, request):
    has_typestr = request.node.callspec.params["library"] in ("numba", "interface")
    for dtype in EVERY_DTYPE:
        if (dtype is cb.bfloat16 and has_typestr) or (dtype.itemsize == 8 and not library.mutable):
            continue
        values = np.asarray(abs(whole(*shape))).astype(dtype.numpy)
        array = library.make(values)
        tensor = cb.asarray(array)
        assert (tensor.dtype, tensor.device, tensor.shape) == (dtype, library.device, shape)
        assert not values.size or tensor.address == library.address(array)
        same(library, cb.zeros_like(array), np.zeros_like(values))
        np.testing.assert_array_equal(tensor.numpy(), values)


@libraries()
def test_a_convolution_and_its_gradients_eager_and_compiled(library):
    x, w, b = values = whole(2, 4, 6, 6), whole(4, 4, 3, 3), whole(4)

    def layer(x, w, b):  # The dilation rules out Winograd's method and the FFT, which are not exact.
        return cb.relu(cb.conv2d(x, w, b, padding=2, dilation=2) + x)

    y, pullback = cb.vjp(layer, *values)
    arrays = [library.make(each) for each in values]
    same(library, cb.conv2d(*arrays, dilation=2), cb.conv2d(x, w, b, dilation=2))
    found, theirs = cb.vjp(layer, *arrays)
    same(library, found, y)
    for gradient, wanted in zip(theirs(found), pullback(y), strict=True):
        same(library, gradient, wanted)
    for freeze in (False, True):
        with cb.options(tune=False):
            compiled = cb.compile(lambda x: layer(x, *arrays[1:]), freeze=freeze)
            results = [compiled(library.make(x * turn)) for turn in range(1, 7)]
        for turn, result in enumerate(results, 1):
            same(library, result, layer(x * turn, w, b))


@libraries()
def test_lists_mappings_and_views_as_results(library):
    x, weights = whole(5, 2, 3) / 4, {"weight_ih_l0": whole(8, 3) / 4, "weight_hh_l0": whole(8, 2) / 4}
    array = library.make(x)
    same(library, cb.cat([array, array], 1), np.concatenate([x, x], 1))
    for part, wanted in zip(cb.chunk(array, 2, 2), np.array_split(x, 2, 2), strict=True):
        same(library, part, wanted)
    y, (_, c) = cb.lstm(array, {name: library.make(w) for name, w in weights.items()}, batch_first=True)
    wanted = cb.lstm(
        cb.asarray(x, device=library.device),
        {name: cb.asarray(w, device=library.device) for name, w in weights.items()},
        batch_first=True,
    )
    for found, expected in (y, wanted[0]), (c, wanted[1][1]):
        assert isinstance(found, library.kind)
        np.testing.assert_allclose(library.read(found), expected.numpy(), atol=1e-6)


@libraries("torch-cpu", "torch", "cupy")
def test_views(library):
    values = whole(4, 6, 8)
    array = library.make(values)
    for index in np.s_[1:, ::2], np.s_[:, 2:3, 1:], np.s_[2], np.s_[..., None, 3]:
        same(library, cb.neg(array[index]), -values[index])
    cb.neg(array[:, :, :-1], out=array[:, :, 1:])
    values[:, :, 1:] = -values[:, :, :-1]
    same(library, array, values)


@libraries("cupy")
def test_a_reversed_view(library):
    x, w = library.make(np.float32([[[1, 2, 3, 4]]])), library.make(np.float32([[[1, 10]]]))
    same(library, cb.conv1d(x[..., ::-1], w), np.float32([[[34, 23, 12]]]))


@libraries()
def test_writing(library):
    x, out = library.make(whole(5)), library.make(np.zeros(5, np.float32))
    step = cb.compile(lambda x: cb.add(out, x, out=out).clone())
    if library.mutable:
        assert cb.neg(x, out=out) is out
        step(x), step(x)
    else:
        for write in (lambda: cb.neg(x, out=out), lambda: cb.relu(out, inplace=True), lambda: step(x)):
            with pytest.raises(ValueError, match="read-only"):
                write()
    np.testing.assert_array_equal(library.read(out), whole(5) * library.mutable)


@libraries(without=("jax", "jax-cpu"))
def test_a_gradient_flows_through_an_array_that_is_closed_over(library):
    store = library.make(np.zeros(5, np.float32))

    def function(x):
        cb.mul(x, 3, out=store)
        return cb.sum(store)

    same(library, cb.value_and_grad(function)(library.make(whole(5)))[1], np.full(5, 3, np.float32))


@libraries()
def test_the_first_array_sets_the_kind(library):
    array, tensor = library.make(whole(5)), cb.asarray(whole(5), device=library.device)
    same(library, cb.add(array, tensor), 2 * whole(5))
    for result in cb.add(tensor, array), tensor + array:
        assert type(result) is cb.Tensor
        np.testing.assert_array_equal(result.numpy(), 2 * whole(5))
    with pytest.raises(ValueError, match="one device"):
        cb.add(array, tensor.to("cpu" if library.device == "cuda" else "cuda"))


@pytest.mark.parametrize(
    "name",
    ["torch-cpu", "cupy", "dlpack", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("torch", "jax"))],
)
def test_threads(name):
    library, w = library_named(name), whole(2, 2, 3)

    def work(number):
        x = whole(1, 2, 8 + number)
        arrays = library.make(x), library.make(w)
        for result in [cb.conv1d(*arrays, dilation=2) for _ in range(200 if REAL_GPU else 10)]:
            same(library, result, cb.conv1d(x, w, dilation=2))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@libraries("jax-cpu", "jax")
def test_jax_can_compute_with_a_result_that_is_a_view(library):
    tail = cb.compile(lambda x: cb.neg(x)[1:])(library.make(whole(9)))
    assert library.address(tail) % 16 == 0
    same(library, tail + tail, -2 * whole(9)[1:])


@libraries("jax-cpu")
def test_a_jax_tracer_is_refused(library):
    for transform in (library.jax.jit, library.jax.grad):
        with pytest.raises(TypeError, match="relu: a JAX tracer has no data"):
            transform(cb.relu)(library.make(np.float32(1)))


def test_only_the_library_in_use_is_imported(run_python):
    code = """
        import sys, torch, cobia
        before = set(sys.modules)
        assert cobia.neg(torch.ones(2, dtype=torch.bfloat16)).tolist() == [-1, -1]
        added = {name.partition(".")[0] for name in set(sys.modules) - before}
        assert not added & {"jax", "cupy", "numba", "cuda"}, added
    """
    run_python(code, emulate=False)


@pytest.mark.gpu
def test_a_fork_after_another_library_has_started_cuda(run_python):
    code = """
        import os, sys, cupy, cobia
        x = cupy.ones(4)
        if pid := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        try:
            cobia.neg(x)
        except cobia.Error as error:
            print(error, flush=True)
        os._exit(0)
    """
    assert "spawn" in run_python(code).stdout


@libraries("torch-cpu", "torch", "cupy")
def test_a_repeated_call_skips_dispatch_and_follows_its_arguments(library):
    def calls(a, b, c):
        yield from (cb.sub(a, b), cb.sub(b, a), cb.sub(a, a), cb.sub(a, c), cb.sub(a[1:], b[:-1]))
        yield from (
            cb.sub(other=a, input=b),
            cb.clamp(a, min=b),
            cb.clamp(a, max=b),
            cb.clamp(a, max=b, min=c),
        )
        yield from (cb.mul(cb.argmax(a, 0), number) for number in (1, 1.0, True, 0.0, -0.0))
        yield from (cb.sum(a, dims) for dims in (0, 1, (0, 1), [1]))
        yield from (cb.relu(cb.neg(a), inplace=True), cb.add(a, b, out=c), cb.flip(c, (0,)))

    for turn in range(3):
        values = [whole(4, 4) * turn - 1, whole(4, 4).T.copy() + turn, whole(4, 4) ** 2]
        arrays = [library.make(each) for each in values]
        for found, wanted in zip(calls(*arrays), calls(*values), strict=True):
            same(library, found, wanted)
            assert (np.signbit(library.read(found)) == np.signbit(wanted)).all()
    with mock.patch.object(dispatch, "apply_all", None):
        same(library, cb.sub(*arrays[:2]), values[0] - values[1])
    for _ in range(3):
        cb.add(*arrays[:2], out=arrays[0])
    with mock.patch.object(dispatch, "write", None):
        same(library, cb.add(*arrays[:2], out=arrays[0]), values[0] + 4 * values[1])
    ones = library.make(np.ones(200, np.float32))
    assert len({library.read(cb.dropout(ones)).tobytes() for _ in range(3)}) == 3
