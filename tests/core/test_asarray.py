"""`asarray`, dtypes, and the arrays and numbers that ops take."""

import enum
import pickle
import weakref

import numpy as np
import pytest

import cobia as cb
from tests.ops.records import EVERY_DTYPE


@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)
def test_each_dtype_goes_there_and_back(dtype, device):
    array = np.array([[0, 1, 1], [1, 0, 1]], dtype.numpy)
    x = cb.asarray(array, device=device)
    assert x.dtype is dtype is pickle.loads(pickle.dumps(dtype))
    assert dtype.itemsize == array.itemsize
    np.testing.assert_array_equal(x.numpy(), array, strict=True)
    for spelling in (dtype, str(dtype), array.dtype, array.dtype.type):
        assert cb.asarray([1], spelling).dtype is dtype


def test_arrays_are_wrapped_with_no_copy_and_kept_alive():
    array = np.zeros((4, 6), np.float32)
    x, alive = cb.asarray(array[::-2, 1:].T, cb.float32, "cpu"), weakref.ref(array)
    assert cb.asarray(x) is x
    x[0, 0] = 5
    assert array[3, 1] == 5
    del array
    assert alive() is not None
    del x
    assert alive() is None


@pytest.mark.parametrize(
    ("obj", "dtype"),
    [
        (1.5, cb.float32),
        ([[1, 2.5]], cb.float32),
        ([], cb.float32),
        (3, cb.int64),
        (range(3), cb.int64),
        ((True, False), cb.bool),
        (np.float64(0.1), cb.float64),
        ([np.full(2, 0.1)] * 2, cb.float64),
    ],
)
def test_python_values(obj, dtype):
    x = cb.asarray(obj)
    assert x.dtype is dtype
    assert x.tolist() == np.array(obj).tolist()


def test_python_floats_reach_float64_unrounded():
    assert cb.asarray([0.1], cb.float64).item() == 0.1


@pytest.mark.parametrize(
    ("obj", "more", "error", "words"),
    [
        ("text", {}, TypeError, "got str"),
        (None, {}, TypeError, "got NoneType"),
        ([[1], [2, 3]], {}, ValueError, "cannot make an array of this list"),
        ([300], {"dtype": cb.uint8}, ValueError, "300"),
        ([1j], {"dtype": cb.float32}, TypeError, "complex numbers are not supported"),
        (np.zeros(2, np.complex64), {}, TypeError, "complex64 is not supported; the dtypes are float16,"),
        (np.array(["a"]), {}, TypeError, "is not supported"),
        (np.ma.masked_array([1.0], [True]), {}, TypeError, "masked arrays"),
        ([1], {"dtype": "half"}, TypeError, "half is not supported"),
        ([1], {"dtype": np.floating}, TypeError, "is not supported"),
        ([1], {"device": "tpu"}, ValueError, "unknown device 'tpu'"),
    ],
)
def test_what_cannot_be_a_tensor(obj, more, error, words):
    with pytest.raises(error, match=f"^asarray: .*{words}") as caught:
        cb.asarray(obj, **more)
    assert isinstance(caught.value, cb.Error)


def test_read_only_arrays_are_refused_only_for_writing():
    array = np.ones(3, np.float32)
    frozen = array.view()
    frozen.flags.writeable = False
    assert cb.neg(frozen).tolist() == [-1] * 3
    x = cb.asarray(frozen)
    assert not x[1:].numpy().flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        x[1:] = 0
    cb.asarray(array)[1:] = 2
    assert x.tolist() == [1, 2, 2]


@pytest.mark.parametrize(
    "array",
    [np.zeros(3, ">f4"), np.zeros(13, np.uint8)[1:].view(np.float32), np.zeros(3, "f4, u1")["f0"]],
    ids=["big-endian", "between-elements", "field"],
)
def test_memory_that_no_kernel_can_address_is_read_from_a_copy(array, device):
    array[:] = [1, 2, 3]
    assert cb.asarray(array, device=device).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="read-only"):  # The write would be lost.
        cb.neg(array, out=array)


def test_results_are_of_the_first_array_s_kind():
    array = np.ones(2, np.float32)
    assert type(cb.add(array, cb.asarray(array))) is np.ndarray
    assert type(cb.add(cb.asarray(array), array)) is cb.Tensor
    assert type(cb.add(other=array, input=1)) is np.ndarray


def test_subclasses_of_numbers_are_numbers():
    level = enum.IntEnum("Level", {"HIGH": 3}).HIGH
    assert cb.add(np.ones(1, np.int32), level).tolist() == [4]


@pytest.mark.parametrize("code", [*np.typecodes["AllInteger"], *np.typecodes["Float"], ">u2", ">i2"])
def test_dtype_converts_from_any_of_numpys_integers_and_floats(code, device):
    values = np.array([[0, 1, 100], [5, 6, 127]], code)[:, ::-1]
    for dtype in (cb.float32, cb.bfloat16, cb.int16):
        tensor = cb.asarray(values, dtype, device)
        assert (tensor.dtype, tensor.device, tensor.tolist()) == (dtype, device, values.tolist())


def test_a_dtype_that_numpy_must_convert():
    scan = np.array([65535, 40000], np.uint16)
    assert (
        cb.asarray(scan, cb.float32).tolist() == cb.asarray(list(scan), cb.int32).tolist() == [65535, 40000]
    )
    with pytest.raises(TypeError, match="uint16 is not supported; convert it with dtype="):
        cb.asarray(scan)
    with pytest.raises(
        RuntimeError, match="NumPy has to convert from uint16"
    ):  # A replay would not see it change.
        cb.compile(lambda x: x + cb.asarray(scan, cb.float32))(cb.ones(2))
