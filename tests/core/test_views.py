"""Views and indexing, against NumPy's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import cobia as cb

VALUES = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def assert_same_view(tensor, array):
    assert tensor.shape == array.shape
    np.testing.assert_array_equal(tensor.numpy(), array)
    if array.size and tensor.device == "cpu":
        assert tensor.address == array.ctypes.data


@seeded
@given(st.data())
def test_any_basic_index_picks_what_numpy_picks(data):
    tensor, array = cb.asarray(VALUES), VALUES
    for _ in range(2):
        index = data.draw(arrays.basic_indices(array.shape, min_dims=1, allow_newaxis=True))
        tensor, array = tensor[index], array[index]
        assert_same_view(tensor, array)


@seeded
@given(st.permutations(range(4)), st.tuples(*map(st.slices, VALUES.shape)), st.data())
def test_reshape_copies_only_when_numpy_does(order, index, data):
    tensor, array = cb.asarray(VALUES)[index].permute(order), VALUES[index].transpose(order)
    first = data.draw(st.sampled_from([n for n in range(1, 121) if array.size % n == 0]))
    for shape in [(first, -1), (-1, 1, first)]:
        result, wanted = tensor.reshape(shape).numpy(), array.reshape(shape)
        np.testing.assert_array_equal(result, wanted, strict=True)
        assert np.shares_memory(result, VALUES) == np.shares_memory(wanted, VALUES)


@pytest.mark.parametrize(
    ("ours", "numpys"),
    [
        (lambda x: x.permute(3, 0, -2, 1), lambda a: a.transpose(3, 0, 2, 1)),
        (lambda x: x.transpose(-1, 1), lambda a: a.swapaxes(-1, 1)),
        (lambda x: x.T, lambda a: a.T),
        (lambda x: x.reshape(6, -1), lambda a: a.reshape(6, -1)),
        (lambda x: x.unsqueeze(-1).unsqueeze(0), lambda a: a[None, ..., None]),
        (lambda x: x[:1, :, :1].squeeze(), lambda a: a[0, :, 0]),
        (lambda x: x[:1, :, :1].squeeze((0, 1)), lambda a: a[0, :, :1]),
        (lambda x: x[:, :1].expand(3, -1, 7, 4, 5), lambda a: np.broadcast_to(a[:, :1], (3, 2, 7, 4, 5))),
        (lambda x: x[-1, ::-1, ..., 1::2], lambda a: a[-1, ::-1, ..., 1::2]),
        (lambda x: x[np.int32(1), 2, 3, 4], lambda a: a[1, 2, 3, 4, ...]),
        (lambda x: x[:, 9:], lambda a: a[:, 9:]),
    ],
)
def test_views_share_their_buffer(ours, numpys, device):
    x = cb.asarray(VALUES, device=device)
    assert ours(x).buffer is x.buffer
    assert_same_view(ours(x), numpys(VALUES))


def test_attributes(device):
    x = cb.asarray(VALUES, device=device)[:, ::-1, 0]
    assert (x.shape, x.strides, x.ndim, x.numel(), len(x)) == ((2, 3, 5), (60, -20, 1), 3, 30, 2)
    assert (x.dtype, x.device) == (cb.float32, device)
    assert [row.tolist() for row in x] == VALUES[:, ::-1, 0].tolist()


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda x: x[2], IndexError, "index 2 is out of range for dimension 0 of size 2"),
        (lambda x: x[0, -4], IndexError, "index -4 is out of range for dimension 1 of size 3"),
        (lambda x: x[0, 0, 0], IndexError, "3 indices are too many"),
        (lambda x: x[..., ...], IndexError, "only one ellipsis"),
        (lambda x: x[1.0], TypeError, "must be an integer"),
        (lambda x: x[True], TypeError, "must be an integer"),
        (lambda x: x[x.T > 0], IndexError, "does not match"),
        (lambda x: x[:1.5], TypeError, "a slice must be made of integers"),
        (lambda x: x[::0], ValueError, "step must not be zero"),
        (lambda x: x.reshape(4, -1), ValueError, "cannot turn shape"),
        (lambda x: x.reshape(-1, -1), ValueError, "cannot turn shape"),
        (lambda x: x.reshape(-2, -3), ValueError, "cannot turn shape"),
        (lambda x: x[:0].reshape(0, -1), ValueError, "cannot turn shape"),
        (lambda x: x.permute(0), ValueError, "does not name each of the 2 dimensions"),
        (lambda x: x.permute(1, -1), ValueError, "repeated"),
        (lambda x: x.transpose(0, 2), IndexError, "dim 2 is out of range"),
        (lambda x: x.unsqueeze(3), IndexError, "dim 3 is out of range"),
        (lambda x: x.expand(4, 3), ValueError, "cannot expand"),
        (lambda x: x.expand(-1, 2, 3), ValueError, "cannot expand"),
        (lambda x: x.expand(3), ValueError, "cannot expand"),
        (lambda x: len(x[0, 0]), TypeError, "no length"),
    ],
)
def test_misuse(misuse, error, words):
    with pytest.raises(error, match=words) as caught:
        misuse(cb.asarray(np.zeros((2, 3), np.float32)))
    assert isinstance(caught.value, cb.Error)
