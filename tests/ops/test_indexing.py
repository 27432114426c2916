"""Subscripts that hold arrays, writes in place, and indices that are out of range."""

import numpy as np
import pytest
import torch

import cobia as cb
from cobia.core import dispatch
from cobia.core.backend import backend_for
from cobia.cuda.plan.kernel import NARROW_LIMIT
from tests.compiler.tools import assert_close, random
from tests.ops.candidates import on_every_candidate
from tests.ops.layouts import INPUT_LAYOUTS, Placed

ROWS, COLUMN = np.array([2, -3]), np.array([[1], [-1], [0]], np.int32)
SUBSCRIPTS = [
    np.s_[ROWS],
    np.s_[:, [3, 0]],
    np.s_[ROWS, :, COLUMN],  # Apart, so their dimensions go first.
    np.s_[1:, COLUMN, ROWS],
    np.s_[..., COLUMN],
    np.s_[None, ::2, ROWS, 1],
    np.s_[0, :, ROWS],
    np.s_[ROWS, 1, ROWS],
    np.s_[ROWS, None, ROWS],
    np.s_[[[0], [2]], [1, 3], [-1]],
    np.s_[:, []],
    np.s_[:, range(2)],
]


def for_torch(subscript):
    items = subscript if isinstance(subscript, tuple) else (subscript,)
    is_array = [isinstance(item, list | range | np.ndarray) for item in items]
    return tuple(torch.tensor(np.int64(x)) if array else x for x, array in zip(items, is_array, strict=True))


@pytest.mark.parametrize(
    ("device", "subscript"),
    [*(("cpu", each) for each in SUBSCRIPTS), *(("cuda", each) for each in SUBSCRIPTS[1:4])],
)
def test_subscripts_read_write_and_differentiate_as_in_pytorch(device, subscript):
    def function(x, value, subscript):
        y = x.clone()
        y[subscript] = value
        return y, x[subscript]

    x = random(device, 3, 4, 8)
    value = random(device, *x[subscript].shape[-1:])
    leaves = [torch.tensor(each.numpy(), requires_grad=True) for each in (x, value)]
    expected = function(*leaves, for_torch(subscript))
    results, pullback = cb.vjp(lambda x, value: function(x, value, subscript), x, value)
    gradients = torch.autograd.grad(expected, leaves, expected)
    for got, wanted in zip((*results, *pullback(results)), (*expected, *gradients), strict=True):
        assert_close(got, wanted.detach())


def test_assigned_values_are_cast_and_may_overlap(device):
    x = cb.asarray(np.arange(4, dtype=np.float32), device=device)
    x[[3, 2, 1, 0]] = x
    x[[0]] = np.array([[7]])
    x[[1]] += 2
    x[cb.asarray([-1], device=device)] = True
    assert x.tolist() == [7, 4, 1, 1]
    x = cb.asarray([1, 2, 0], device=device)
    x[x] = cb.asarray([7, 8, 9], device=device)
    assert x.tolist() == [9, 7, 8]


def test_a_tensor_with_no_dimensions_indexes_without_being_read(device):
    @cb.compile
    def step(x, at):
        x[:, at] = x[:, at - 1] * 2

    x = cb.asarray([[1.0, 0, 0], [3, 0, 0]], device=device)
    for at in (1, 2):
        step(x, cb.asarray(at, device=device))
    assert x.tolist() == [[1, 2, 4], [3, 6, 12]]


@pytest.mark.parametrize(
    ("subscript", "error", "words"),
    [
        (np.array([True, False, True]), IndexError, "does not match"),
        (np.array([1, 0], np.uint8), TypeError, "int32 or int64, got uint8"),
        ([0.5], TypeError, "int32 or int64, got float32"),
        (np.s_[[0, 1], [0, 1, 2]], IndexError, "do not broadcast"),
        (np.s_[[0], [0], [0]], IndexError, "too many"),
        ([-3], IndexError, "index -3 is out of range for a dimension of size 2"),
    ],
)
def test_bad_subscripts(subscript, error, words):
    x = random("cpu", 2, 3)
    with pytest.raises(error, match=words):
        x[subscript]
    with pytest.raises(error, match=words):
        x[subscript] = 0
    assert_close(x, random("cpu", 2, 3), 0)


def test_fill(device):
    x = cb.asarray([[1, 2], [3, 4]], device=device)
    row = x[0]
    assert row.fill_(7) is row
    x[:, 1].fill_(x[1, 0])
    assert x.tolist() == [[7, 3], [3, 3]]
    with pytest.raises(ValueError, match="no dimensions"):
        x.fill_(row)


def test_scatter_takes_the_corner_of_a_larger_source(device):
    src, index = random(device, 3, 4), cb.asarray([[2, 0]], device=device)
    result, pullback = cb.vjp(lambda src: cb.scatter(src[:, :3] * 0, 1, index, src), src)
    assert result.tolist() == [[src[0, 1].item(), 0, src[0, 0].item()], [0] * 3, [0] * 3]
    assert pullback(result)[0].tolist() == [[*src[0, :2].tolist(), 0, 0], [0] * 4, [0] * 4]


@pytest.mark.parametrize("layout", ["permuted", "misaligned-1", "reversed"])
def test_in_place_in_an_awkward_layout(device, layout):
    values, rows = random("cpu", 2, 5, 8).numpy(), random(device, 2, 2, 8)
    cache = Placed(values.copy(), device, INPUT_LAYOUTS[layout], None)
    cb.index_copy(cache.tensor, 1, cb.asarray([4, 1], device=device), rows, out=cache.tensor)
    values[:, [4, 1]] = rows.numpy()
    assert_close(cache.read(), values, 0)


def test_in_place_takes_no_memory():
    cache, rows, at = random("cuda", 4096, 16), random("cuda", 2, 16), cb.asarray([5, 0], device="cuda")
    index = at[:, None].expand(2, 16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend_for(cache.device), "allocate", None)
        cb.index_copy(cache, 0, at, rows, out=cache)
        cb.scatter(cache[8:], 0, index, rows, out=cache[8:])
        cache[16:][at] = rows
    assert_close(cache[[5, 0, 13, 8, 21, 16]], np.tile(rows.numpy(), (3, 1)), 0)


def test_16_bit_gradients_add_up_in_float32(device):
    ids = cb.asarray(np.arange(1200) % 2, device=device)
    rows, pullback = cb.vjp(lambda w: cb.embedding(ids, w), random(device, 3, 8, dtype=cb.bfloat16))
    ones = rows.fill_(1)

    def check():
        assert pullback(ones)[0].tolist() == [[600] * 8, [600] * 8, [0] * 8]  # In bfloat16, 256 + 1 is 256.

    on_every_candidate(device, check)


@pytest.mark.parametrize("narrow_limit", [NARROW_LIMIT, 0])
def test_a_deterministic_gradient_adds_in_the_order_of_the_indices(narrow_limit, monkeypatch):
    monkeypatch.setattr("cobia.cuda.plan.kernel.NARROW_LIMIT", narrow_limit)
    dispatch.clear_plans()
    ids, cotangent = np.random.default_rng(0).integers(0, 50, 3000) * 1000, random("cuda", 3000, 4)
    expected = np.zeros((50000, 4), np.float32)
    np.add.at(expected, ids, cotangent.numpy())
    with cb.options(deterministic=True):
        _, pullback = cb.vjp(lambda w: w[ids], random("cuda", 50000, 4))
        assert_close(pullback(cotangent)[0], expected, 0)


@pytest.mark.parametrize("index", [6, -1, 2**32 + 1])
def test_a_bad_index_raises_once(device, index):
    weight = random(device, 6, 4)
    with pytest.raises(
        IndexError, match=f"index {index} is out of range for a dimension of size 6"
    ) as caught:
        cb.embedding(cb.asarray([0, index, 1] * 100, device=device), weight).numpy()
    assert isinstance(caught.value, cb.Error)
    assert_close(cb.embedding(cb.asarray([5], device=device), weight), weight[5:], 0)


def next_call(x):
    x.buffer.stream.context.synchronize()  # This one does not look at the flag.
    return x + 1


@pytest.mark.parametrize(
    "poll",
    [
        lambda x: x.numpy(),
        lambda x: x[0, 0].item(),
        lambda x: cb.cuda.synchronize(),
        lambda x: x.buffer.stream.synchronize(),
        next_call,
    ],
)
def test_a_gpu_skips_a_bad_write_and_reports_it_later(poll):
    x = random("cuda", 3, 4)
    expected, at = x.numpy(), cb.asarray([3, 1], device="cuda")
    x[at] = 9
    with pytest.raises(IndexError, match=r"index 3 .* size 3\. An earlier call"):
        poll(x)
    poll(x)
    expected[1] = 9
    assert_close(x, expected, 0)


def test_a_bad_index_under_replay(device):
    weight, ids = random(device, 6, 4), cb.asarray([1, 2], device=device)
    function = cb.compile(lambda ids: cb.embedding(ids, weight) * 2)
    for _ in range(2):
        assert_close(function(ids.fill_(3)), weight[[3, 3]] * 2)
        with pytest.raises(IndexError, match="index 6 is out of range"):
            function(ids.fill_(6)).numpy()


def test_tuning_never_sees_the_callers_indices():
    weight, ids = random("cuda", 6, 4), cb.asarray([99] * 80, device="cuda")
    function = cb.compile(cb.value_and_grad(lambda w: cb.sum(cb.square(cb.embedding(ids, w)))))
    assert function.explain(weight).steps
    cb.explain(cb.embedding, ids, weight)
    cb.cuda.synchronize()


@pytest.mark.gpu
def test_the_last_row_past_2_to_the_31(gigabytes):
    last = 2**21
    x = random("cuda", 1, 1024, dtype=cb.float16).expand(last + 1, 1024).contiguous()
    first, rows = x[0].tolist(), random("cuda", 2, 1024, dtype=cb.float16)
    at = cb.asarray([last, 1], cb.int32, "cuda")
    cb.index_copy(x, 0, at, rows, out=x)
    assert [x[last].tolist(), x[1].tolist(), x[0].tolist(), x[last - 1].tolist()] == [
        *rows.tolist(),
        first,
        first,
    ]
    assert x[[-1, 1]].tolist() == rows.tolist()
    assert cb.gather(x, 0, at[:, None].expand(2, 1024).contiguous()).tolist() == rows.tolist()

    ids = at[:1].expand(128)
    picked, pullback = cb.vjp(lambda x: cb.embedding(ids, x), x)
    (gradient,) = pullback(picked.fill_(1))
    assert gradient[last].tolist() == [128] * 1024
    assert cb.sum(gradient[:last]).item() == 0
