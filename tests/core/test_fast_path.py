"""A repeated call is replayed, and does just what a first one would."""

import threading
import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import cobia as cb
from cobia.core import dispatch
from tests.ops.table import RECORDS
from tests.ops.trial import Trial

TURNS = 3  # The second is recorded, and the third replayed.


def numbers(*shape, device="cpu", start=0):
    return cb.asarray(np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape), None, device)


def warm(call):
    dispatch.fast_paths.clear()
    for _ in range(TURNS):
        call()


@contextmanager
def without_dispatch():
    with mock.patch.object(dispatch, "apply_all", None), mock.patch.object(dispatch, "write", None):
        yield


@pytest.mark.parametrize("part", range(4))
def test_every_op_on_other_values(part):
    for record in RECORDS[part::4]:
        for sample in record.samples[:3]:
            trial = Trial(record, sample, record.dtypes_of(sample, all_that_apply=False)[0], "cpu")
            warm(lambda: trial.run(trial.operands()))  # noqa: B023
            rng = np.random.default_rng(0)
            trial.values = [
                np.asarray(array.fill(rng, array.shape, array.dtype or trial.dtype)).astype(old.dtype)
                for array, old in zip(sample.arrays, trial.values, strict=True)
            ]
            outcomes = []
            for _ in range(2):
                cb.manual_seed(1)
                operands = trial.operands()
                outcomes.append([*trial.run(operands), *(each.tensor for each in operands)])
                dispatch.fast_paths.clear()
            with trial.named():
                for replayed, first in zip(*outcomes, strict=True):
                    assert replayed.spec == first.spec
                    np.testing.assert_array_equal(replayed.tolist(), first.tolist())


CALLS = {
    "an operator": lambda x, y: x - y,
    "a number": lambda x, y: 2 - x,
    "a list": lambda x, y: cb.cat([y, x], 1),
    "an index": lambda x, y: x[cb.argmax(y, 0)],
    "a copy": lambda x, y: x.T.contiguous().half(),
    "views": lambda x, y: x.chunk(2, 1)[1],
    "named results": lambda x, y: cb.max(x, 1).values,
    "in place": lambda x, y: x.mul_(y),
    "a part": lambda x, y: x[1:].copy_(y[0]),
    "a constant": lambda x, y: cb.rope(x, y[:, :2], y[:, 2:]),
    "no array": lambda x, y: cb.arange(5, device=x.device),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_skips_dispatch(name, device):
    def call(start, device=device):
        return CALLS[name](numbers(4, 4, device=device, start=start), numbers(4, 4, device=device, start=3))

    wanted = call(7, "cpu").tolist()
    warm(lambda: call(0))
    with without_dispatch():
        found = call(7)
    assert found.tolist() == wanted


def test_equal_values_that_act_differently():
    x = cb.ones(2, dtype=cb.bool)
    for _ in range(TURNS):
        assert [(x * number).dtype for number in (1, 1.0, True)] == [cb.int64, cb.float32, cb.bool]
        assert [np.signbit((x * zero).numpy()).all() for zero in (0.0, -0.0)] == [False, True]
        assert cb.sum(x, (0,)).item() == 2
        assert x.reshape(2, 1)[1:, 0].shape == (1,)
    for call in (lambda: cb.sum(x, (0.0,)), lambda: x.reshape(2, True), lambda: x.reshape(2, 1)[1.0:, 0]):
        with pytest.raises(TypeError):
            call()


NUMBER_CALLS = {
    "a factor": lambda x, n: x * n,
    "two of them": lambda x, n: cb.clamp(x, n, n + 1),
    "one that is not read": lambda x, n: (n - x) ** 2,
    "a transposed array": lambda x, n: cb.add(
        x[:, :16].T, n, out=cb.empty((16, 16), dtype=x.dtype, device=x.device)
    ),
    "ragged rows": lambda x, n: x[:, :1027].sub_(n),
    "a fill": lambda x, n: x[::2].fill_(n),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, cb.float32) for name in NUMBER_CALLS), *(("a factor", each) for each in (cb.float64, cb.int8))],
)
def test_a_new_number_needs_no_new_plan(name, dtype):
    def check(number):
        x = numbers(16, 1032).remainder(7).to(dtype)
        found = NUMBER_CALLS[name](x.to("cuda"), number)
        with mock.patch.object(dispatch, "plan_for", plan_for):
            np.testing.assert_array_equal(found.numpy(), NUMBER_CALLS[name](x, number).numpy(), strict=True)

    plan_for, (first, *others) = (
        dispatch.plan_for,
        (3, 0, -2, 1000) if dtype is cb.int8 else (0.5, -1.25, 1e39),
    )
    check(first)
    with mock.patch.object(dispatch, "plan_for", None), np.errstate(all="ignore"):
        for number in others * TURNS:
            check(number)


@pytest.mark.parametrize(
    ("call", "values"),
    [
        (lambda x, n: x * n, (0.5, -0.0, 0.0, -1e39, float("nan"))),
        (lambda x, n: n - x, (7, -3, 2**63 - 1)),
        (lambda x, n: x.long().add_(n), (1, -(2**62), 0)),
        (lambda x, n: x.clamp(n, n + 2), (1.5, 0.25, 4.0)),
        (lambda x, n: cb.lerp(x, x * x, n), (0.25, 0.75, 1.0)),
        (lambda x, n: x > n, (0.5, 3.0)),
    ],
)
def test_a_new_number_skips_dispatch(call, values):
    first, *others = values
    warm(lambda: call(numbers(8, device="cuda"), first))
    for number in others:
        with np.errstate(all="ignore"):
            wanted = call(numbers(8), number).numpy()
        with without_dispatch():
            found = call(numbers(8, device="cuda"), number)
        assert (found.dtype.name, repr(found.tolist())) == (wanted.dtype.name, repr(wanted.tolist()))


def test_numbers_whose_values_matter_after_a_replay():
    x = numbers(4, device="cuda")
    for call in (lambda a, b: x.clamp(a, b), lambda a, b: cb.add(x, a, alpha=b)):
        same = 2.0
        warm(lambda: call(same, same))  # noqa: B023
        found = call(1.0, 3.0).tolist()
        dispatch.fast_paths.clear()
        assert found == call(1.0, 3.0).tolist()
    integers = x.long()
    warm(lambda: integers + 1)
    with pytest.raises(cb.Error, match="does not fit"):
        integers + 2**63


def test_a_list_that_holds_itself_is_refused():
    endless = []
    endless.append(endless)
    with pytest.raises(cb.Error, match="contains itself"):
        cb.asarray(endless)


def test_arrays_that_shared_memory_only_while_they_were_recorded(device):
    x, y = numbers(3, 4, device=device), numbers(3, 4, device=device, start=50)
    for a, b in [(x[0], x[1]), (x[0], x[2]), (x[2], x[0]), (y[0],) * 2, (x[0], x[0]), (x[0], y[1])]:
        for _ in range(TURNS):
            assert (a - b).tolist() == (a.numpy() - b.numpy()).tolist()


@pytest.mark.parametrize("shifts", [(None, 1, 0, 4), (0, 1, None), (1, 4, 0, None)])
def test_writes_into_memory_that_they_read(shifts, device):
    dispatch.fast_paths.clear()
    for shift in shifts:
        for alias in (False, True) * TURNS:
            x = numbers(40, device=device)
            source = numbers(8, device=device) if shift is None else (x.detach() if alias else x)[:8]
            x[4 * (shift or 0) :][:8] = source
            wanted = np.arange(40)
            wanted[4 * (shift or 0) :][:8] = np.arange(8)
            assert x.tolist() == wanted.tolist()


def test_a_replayed_write_is_checked_and_noticed():
    x = numbers(4)
    warm(lambda: x.add_(1))
    fixed = np.zeros(4, np.float32)
    fixed.flags.writeable = False
    with pytest.raises(cb.Error, match=r"add: .*read-only"):
        cb.asarray(fixed).add_(1)
    y, pullback = cb.vjp(cb.square, x)
    x.add_(1)
    with pytest.raises(cb.Error):
        pullback(y)


def test_values_that_are_read_are_read_again(device):
    for count in (1, 1, 1, 3, 0):
        x = numbers(4, device=device)
        assert cb.nonzero(x < count).shape == (count, 1)
        assert cb.sum(x.reshape(1, 4), cb.asarray(count // 3)).shape == [(4,), (1,)][count // 3]


def test_a_warning_comes_each_time():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warm(lambda: cb.mse_loss(numbers(3, 1), numbers(3)))
    assert [each.filename for each in caught] == [__file__] * TURNS


def test_replayed_draws_are_counted(device):
    x, draws = cb.ones(64, device=device), []
    for _ in range(2):
        cb.manual_seed(5)
        draws.append([cb.dropout(x).tolist() for _ in range(5)])
    assert draws[0] == draws[1]
    assert len(set(map(tuple, draws[0]))) == 5
    with without_dispatch():
        cb.dropout(x)


def test_a_replay_frees_its_temporaries_in_time():
    x, peaks = numbers(64, 64, device="cuda"), []
    dispatch.fast_paths.clear()
    for _ in range(TURNS):
        cb.cuda.reset_peak_memory_stats()
        before = cb.cuda.memory_stats()["allocated_bytes"]
        cb.einsum("ab,bc,cd,de,ef->af", x, x, x, x, x)
        stats = cb.cuda.memory_stats()
        assert stats["allocated_bytes"] == before
        peaks.append(stats["peak_allocated_bytes"] - before)
    assert peaks[2] <= peaks[1] == peaks[0]


def test_a_replay_waits_for_other_streams():
    x, y = numbers(4, device="cuda"), numbers(4, device="cuda")
    warm(lambda: x.add_(y))
    with cb.cuda.Stream() as stream, without_dispatch():
        x.add_(y)
    assert (x.buffer.stream, y.buffer.readers) == (stream, (stream,))


def test_another_thread_is_not_recorded():
    x, run = numbers(4), dispatch.apply_all

    def with_company(op, inputs):
        other = threading.Thread(target=run, args=(op, inputs))
        other.start()
        other.join()
        return run(op, inputs)

    with mock.patch.object(dispatch, "apply_all", with_company):
        warm(lambda: -x)
    with without_dispatch():
        assert (-numbers(4, start=1)).tolist() == [-1, -2, -3, -4]


def test_streams_of_one_kind_keep_their_own_state(device):
    weight, signal = numbers(2, 2, 3, device=device), numbers(1, 2, 12, device=device)
    first, second = (cb.streaming.Conv1d(weight * n, chunk=2) for n in (1, 2))
    chunks = signal.split(2, 2)
    found = [first(chunk) for chunk in chunks * TURNS][: len(chunks)]
    with without_dispatch():
        doubled = [second(chunk) for chunk in chunks]
    assert (2 * cb.cat(found, 2)).tolist() == cb.cat(doubled, 2).tolist()
