"""Results whose shapes depend on values: `nonzero`, masks as indices, and counts that are arrays."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cobia as cb
from tests.ops.records import EVERY_DTYPE

RNG = np.random.default_rng(0)
X = RNG.integers(-9, 9, (3, 4, 5)).astype(np.float32)
MASK = RNG.random((3, 4, 5)) < 0.4

INDICES = {
    "all dimensions": (MASK,),
    "the first": (MASK[:, 0, 1],),
    "the last two": (slice(None), MASK[0]),
    "after an ellipsis": (..., MASK[1, 1]),
    "before an ellipsis": (MASK[..., 0], ..., slice(1, None)),
    "among integers and None": (1, None, MASK[0, :, 0], slice(None, None, 2)),
    "two masks": (np.array([True, False, True]), slice(None), np.array([0, 1, 0, 0, 1], bool)),
    "beside integers": (np.array([True, False, True]), np.array([[3], [0]])),
    "none true": (np.zeros((3, 4), bool),),
    "no dimensions": (np.array(True),),
    "no dimensions, and false": (slice(None), np.array(False)),
}


def converted(index, convert):
    return tuple(convert(item) if isinstance(item, np.ndarray) else item for item in index)


def both(index, device):
    return converted(index, lambda item: cb.asarray(item, device=device)), converted(index, torch.tensor)


@pytest.mark.parametrize("shape", [(3, 4, 5), (70, 90), (6,), (), (2, 0, 3), (1, 1)], ids=str)
def test_nonzero(shape, device):
    for rate in (0, 0.3, 1):
        values = (
            np.where(RNG.random(shape) < rate, RNG.choice([np.nan, -1, 1e-30], shape), -0.0).astype("f4").T
        )
        ours, theirs = cb.asarray(values, device=device), torch.tensor(values)
        got, wanted = cb.nonzero(ours), torch.nonzero(theirs)
        assert (got.dtype, got.shape, got.tolist()) == (cb.int64, wanted.shape, wanted.tolist())
        assert got.T.is_contiguous()
        assert [each.tolist() for each in ours.nonzero(as_tuple=True)] == [
            each.tolist() for each in theirs.nonzero(as_tuple=True)
        ]


@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)
def test_nonzero_of_numpys_arrays_and_into_out(dtype):
    out = np.zeros((MASK.sum(), 3), np.int64)
    assert cb.nonzero(MASK.astype(dtype.numpy), out=out) is out
    np.testing.assert_array_equal(out, np.argwhere(MASK))


@pytest.mark.gpu
def test_nonzero_of_a_long_array():
    x = torch.rand(3001, 4099, device="cuda") < 0.3
    assert torch.equal(cb.nonzero(x), torch.nonzero(x))


@pytest.mark.parametrize("name", INDICES)
def test_reading_and_its_gradient(name, device):
    ours, theirs = both(INDICES[name], device)
    leaf = torch.tensor(X, requires_grad=True)
    wanted = leaf[theirs]
    got, pullback = cb.vjp(lambda x: x[ours], cb.asarray(X, device=device))
    assert (got.shape, got.tolist()) == (wanted.shape, wanted.tolist())
    assert pullback(got)[0].tolist() == torch.autograd.grad(wanted, leaf, wanted)[0].tolist()


@pytest.mark.parametrize("name", INDICES)
def test_assigning(name, device):
    ours, theirs = both(INDICES[name], device)
    x, twin = cb.asarray(X.copy(), device=device), torch.tensor(X)
    for array, index in ((x, ours), (twin, theirs)):
        array[index] = array[index] * 2
        array[index] += 1
    assert x.tolist() == twin.tolist()
    x[ours], twin[theirs] = 7, 7
    assert x.tolist() == twin.tolist()


def test_masks_may_be_lists_and_other_libraries_arrays(device):
    x = cb.asarray(X, device=device)
    for mask in ([True, False, True], np.array([True, False, True]), torch.tensor([True, False, True])):
        assert x[mask].tolist() == X[::2].tolist()
    added = cb.index_put(x, [x > 0], cb.asarray(1.0, device=device), accumulate=True)
    assert added.tolist() == (X + (X > 0)).tolist()


def test_a_mask_of_the_wrong_shape_is_refused(device):
    x = cb.asarray(X, device=device)
    for call in (lambda: x[MASK[0]], lambda: x.__setitem__(MASK[0], 1)):
        with pytest.raises(IndexError, match=r"mask of shape \(4, 5\) does not match the sizes \(3, 4\)"):
            call()
    with pytest.raises(IndexError, match="4 indices are too many"):
        x[0, MASK]


def test_assigning_one_value_compiles_and_has_a_gradient(device):
    def clip(x, limit):
        y = x.clone()
        y[y > 3] = limit
        y[:, y[0] < -3] = 0
        return (y * y).sum()

    leaves = torch.tensor(X, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    wanted = torch.autograd.grad(clip(*leaves), leaves)
    step = cb.compile(cb.value_and_grad(clip, argnums=(0, 1)))
    _, got = step(*(cb.asarray(leaf.detach(), device=device) for leaf in leaves))
    assert [each.tolist() for each in got] == [each.tolist() for each in wanted]


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (cb.nonzero, "how many elements are true"),
        (lambda x: x[x > 0], "where and masked_fill"),
        (lambda x: x.__setitem__(x > 0, x[:1]), "how many elements are true"),
        (cb.one_hot, "num_classes"),
        (lambda x: cb.repeat_interleave(x, x), "output_size"),
    ],
)
def test_compile_says_why_it_cannot(function, why, device):
    x = cb.asarray([2, 0, 1], device=device)
    with pytest.raises(RuntimeError, match=f"cannot depend on a shape that follows from .*{why}") as caught:
        cb.compile(function)(x)
    assert isinstance(caught.value, cb.Error)
    function(x)


def test_sizes_are_read_from_the_values(device):
    ours, theirs = cb.asarray([2, 0, 3], device=device), torch.tensor([2, 0, 3])
    assert cb.one_hot(ours).tolist() == F.one_hot(theirs).tolist()
    assert cb.repeat_interleave(ours).tolist() == torch.repeat_interleave(theirs).tolist()
    assert (
        cb.repeat_interleave(cb.asarray(X, device=device), ours, 0).tolist()
        == X.repeat([2, 0, 3], 0).tolist()
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x, a: cb.repeat_interleave(x, a([2, -1, 1]), 0), "must not be negative"),
        (lambda x, a: cb.repeat_interleave(x, a([1, 1, 1]), 0, output_size=2), "must add up"),
        (lambda x, a: cb.repeat_interleave(x, a([1, 1, 1]), 0, output_size=4), "must add up"),
        (lambda x, a: cb.embedding_bag(a([0, 1, 2]), x[0], a([1, 2])), "offsets must start at 0"),
        (lambda x, a: cb.embedding_bag(a([0, 1, 2]), x[0], a([0, 2, 1])), "and rise"),
        (lambda x, a: cb.embedding_bag(a([0, 1, 2]), x[0], a([0, 4])), "no more than the 3 indices"),
        (lambda x, a: cb.one_hot(a([0, 3]), 3), "index 3 is out of range"),
        (lambda x, a: cb.one_hot(a([-1, -2])), "is out of range"),
        (lambda x, a: cb.index_add(x, 0, a([0, 1, 3]), x), "index 3 is out of range"),
        (lambda x, a: cb.max_unpool1d(x[:1, :1, :1], a([[[2]]]), 2), "index 2 is out of range"),
    ],
)
def test_bad_counts_and_indices_raise(call, words, device):
    with pytest.raises(cb.Error, match=words if device == "cpu" else "is out of range"):
        call(cb.asarray(X, device=device), lambda values: cb.asarray(values, device=device)).tolist()
