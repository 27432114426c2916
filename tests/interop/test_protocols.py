"""DLPack and the CUDA array interface, in both directions."""

import ctypes
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import cobia as cb
from cobia.interop import dlpack
from tests.interop.libraries import OnlyDlpack, libraries
from tests.interop.test_arrays import whole
from tests.interop.test_streams import spin


class Counting:
    """A producer that counts the calls of its deleter, and can be made to say anything."""

    def __init__(self, tensor, **changes):
        self._tensor, self._changes, self._capsules, self.deleted = tensor, changes, [], []
        self._deleter = dlpack._Deleter(self.deleted.append)
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, **asked):
        capsule = self._tensor.__dlpack__(**asked)
        managed, _ = dlpack._open(capsule)
        managed.deleter = self._deleter  # NumPy's few bytes leak, which keeps the addresses apart.
        for name, value in self._changes.items():
            setattr(managed if name in ("major", "flags") else managed.view, name, value)
        self._capsules.append(ctypes.addressof(managed))
        return capsule

    def assert_each_deleted_once(self, count):
        gc.collect()
        cb.cuda.synchronize()
        assert sorted(self.deleted) == sorted(self._capsules) and len(self.deleted) == count


def test_the_deleter_runs_once_for_each_import(device):
    producer = Counting(tensor := cb.asarray([1.0, 2.0], device=device))
    for _ in range(500):
        assert cb.asarray(producer).shape == cb.neg(producer).shape == (2,)
    tensor.tolist()  # A busy GPU lags behind the host. This waits for it, and lets go of nothing.
    kept = cb.asarray(producer)
    assert len(producer.deleted) > 900 and kept.tolist() == [1, 2]  # They do not pile up.
    del kept
    producer.assert_each_deleted_once(1001)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"code": 5, "bits": 64}, TypeError, "dtype complex64 is not supported"),
        ({"code": 1, "bits": 16}, TypeError, "dtype uint16 is not supported"),
        ({"lanes": 4}, TypeError, "float32x4"),
        ({"device_type": 10}, ValueError, "DLPack type 10"),
        ({"major": 2}, ValueError, "version 2"),
        ({"byte_offset": 1}, ValueError, "multiples of 4 bytes"),
        ({}, ValueError, "broadcast"),
    ],
    ids=str,
)
def test_the_deleter_runs_after_an_error(device, changes, error, words):
    producer = Counting(cb.zeros(2, device=device), **changes)
    with pytest.raises(error, match=words):
        cb.add(producer, cb.zeros(3, device=device))
    producer.assert_each_deleted_once(1)


def test_a_read_only_array_is_refused_only_as_out(device):
    producer = Counting(cb.ones(2, device=device), flags=1)
    assert cb.neg(producer).tolist() == [-1, -1]
    with pytest.raises(ValueError, match="read-only"):
        cb.neg(producer, out=producer)
    again = cb.asarray(OnlyDlpack(cb.asarray(producer)))
    with pytest.raises(ValueError, match="read-only"):
        again.fill_(0)
    with pytest.raises(BufferError):
        again.__dlpack__()  # Before version 1 there was no way to say so.
    del again
    gc.collect()
    cb.cuda.synchronize()
    producer.assert_each_deleted_once(3)


def test_a_producer_from_before_version_1(device):
    tensor = cb.asarray(whole(3, 4), device=device)[::-1].T
    old = OnlyDlpack(tensor)
    old.__dlpack__ = lambda stream=None: tensor.__dlpack__(stream=stream)
    assert (cb.asarray(old).spec, cb.asarray(old).address) == (tensor.spec, tensor.address)
    old.__dlpack__ = lambda stream=None: "no capsule"
    with pytest.raises(TypeError, match="must give a capsule"):
        cb.asarray(old)


def test_an_export_keeps_the_memory_for_as_long_as_it_is_needed():
    tensor = cb.asarray(whole(3, 4), cb.bfloat16).T
    buffer, address = weakref.ref(tensor.buffer), tensor.address
    taken, unused = torch.from_dlpack(tensor), tensor.__dlpack__()
    del tensor, unused
    assert (taken.dtype, taken.data_ptr(), taken.stride()) == (torch.bfloat16, address, (1, 4))
    assert taken.tolist() == whole(3, 4).T.tolist() and buffer()
    del taken
    assert buffer() is None


def test_an_export_that_copies(device):
    tensor = cb.asarray(whole(5), device=device)
    np.from_dlpack(tensor, device="cpu", copy=True)[:] = 9
    np.testing.assert_array_equal(np.from_dlpack(tensor, device="cpu"), whole(5))
    if device == "cuda":
        with pytest.raises(BufferError, match="no copy"):
            np.from_dlpack(tensor, device="cpu", copy=False)


def test_a_copy_is_marked_as_one(device):
    def flags(tensor, **asked):
        capsule = tensor.__dlpack__(max_version=(1, 0), **asked)
        return dlpack._open(capsule)[0].flags

    tensor = cb.ones(2, device=device)
    assert [flags(tensor, copy=copy) for copy in (None, False, True)] == [0, 0, 2]
    assert flags(tensor, dl_device=(1, 0)) == (0 if device == "cpu" else 2)
    read_only = cb.asarray(np.broadcast_to(np.float32(1), 2))
    assert (flags(read_only), flags(read_only, copy=True)) == (1, 2)


def test_a_producer_s_copy_is_refused_as_out(device):
    producer = Counting(cb.ones(2, device=device), flags=2)
    with pytest.raises(ValueError, match="read-only"):
        cb.neg(producer, out=producer)
    producer.assert_each_deleted_once(1)


def test_a_refused_export_is_a_buffer_error():
    host, gpu = cb.ones(2), cb.ones(2, device="cuda")
    for export, words in (
        (lambda: host.__dlpack__(dl_device=(10, 0)), "type 10"),
        (lambda: host.__dlpack__(dl_device=(2, 99)), "no device cuda:99"),
        (lambda: host.__dlpack__(dl_device=(3, 0)), "plain CPU or CUDA"),
        (lambda: gpu.__dlpack__(dl_device=(13, 0)), "plain CPU or CUDA"),
        (lambda: gpu.__dlpack__(dl_device=(1, 0), copy=False), "no copy"),
        (lambda: gpu.__dlpack__(stream=-2), "stream must be"),
        (lambda: cb.asarray(np.broadcast_to(np.float32(1), 2)).__dlpack__(), "read-only"),
        (lambda: cb.compile(lambda x: x.__dlpack__())(host), "handing it"),
    ):
        with pytest.raises(BufferError, match=words) as caught:
            export()
        assert isinstance(caught.value, cb.Error)


def test_a_traced_value_cannot_be_exported(device):
    x = cb.ones(2, device=device)
    for transform in (lambda f: cb.compile(f)(x)), (lambda f: cb.vjp(f, x)):
        with pytest.raises(cb.Error, match="handing it to another library"):
            transform(lambda x: x.__dlpack__())


def test_the_interface_of_a_tensor():
    tensor = cb.zeros(3, 4, dtype=cb.float16, device="cuda")
    interface = {"version": 3, "shape": (3, 4), "typestr": "<f2", "strides": None, "stream": 1}
    assert tensor.__cuda_array_interface__ == interface | {"data": (tensor.address, False)}
    with cb.cuda.Stream() as stream:
        view = tensor.fill_(1)[::-1]
    assert [view.__cuda_array_interface__[key] for key in ("strides", "stream")] == [(-8, 2), stream.handle]
    for other in (tensor.to("cpu"), tensor.to(cb.bfloat16)):
        assert not hasattr(other, "__cuda_array_interface__")


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"typestr": "<c8"}, TypeError, "complex64 is not supported"),
        ({"typestr": ">f4"}, TypeError, ">f4 is not supported"),
        ({"mask": object()}, TypeError, "masked"),
        ({"strides": (6,)}, ValueError, "multiples of 4 bytes"),
        ({"data": None}, ValueError, "malformed"),
        ({"data": (4096, False)}, ValueError, "not in the memory of any GPU"),
    ],
    ids=lambda value: str(list(value)) if isinstance(value, dict) else "",
)
def test_a_bad_interface(changes, error, words):
    tensor = cb.zeros(4, device="cuda")
    with pytest.raises(error, match=words):
        cb.neg(SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__ | changes))


CONSUMERS = {
    "torch": lambda library, tensor: torch.from_dlpack(tensor),
    "cupy": lambda library, tensor: library.cupy.from_dlpack(tensor),
    "jax": lambda library, tensor: library.jax.numpy.from_dlpack(tensor),
    "numba": lambda library, tensor: library.cuda.as_cuda_array(tensor),
    "interface": lambda library, tensor: library._maker.cupy.asarray(tensor),
}


@pytest.mark.gpu
@libraries(*CONSUMERS)
def test_a_consumer_waits_for_our_stream(library, request):
    consume = CONSUMERS[request.node.callspec.params["library"]]
    tensor = cb.zeros(1 << 16, device="cuda")
    for turn in range(3):  # The first loads what the others need, which waits by itself.
        with cb.cuda.Stream() as stream:
            _kept = spin(stream, 50)
            tensor += 1
        array = consume(library, tensor)
        assert ((array.get() if hasattr(array, "get") else library.read(array)) == turn + 1).all()
        assert cb.asarray(array).address == tensor.address
