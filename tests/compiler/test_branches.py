"""Branches of a CUDA graph give the serial order's results, however late they run."""

from contextlib import contextmanager
from unittest import mock

import pytest

import cobia as cb
from cobia.compiler import schedule
from cobia.compiler.branched_replay import OrderRace
from cobia.core.backend import backend_for
from cobia.cpu.backend import CpuBackend
from tests.compiler.programs import check
from tests.compiler.test_programs import BATCH, ROUNDS
from tests.compiler.tools import assert_close, random
from tests.cuda.tools import CUDA


@pytest.mark.parametrize("first", range(4000, 4000 + 30 * ROUNDS, BATCH))
def test_random_programs_whose_branches_run_only_at_their_joins(first, monkeypatch):
    forks = []

    @contextmanager
    def fork(backend, recording):
        forks.append(branch := [])
        yield branch
        recording += branch

    monkeypatch.setattr(schedule, "CPU", CUDA)  # Which gives the CPU branches.
    monkeypatch.setattr(CpuBackend, "fork", fork)
    for seed in range(first, first + BATCH):
        check(seed, "cpu", "gradient of steps" if seed % 3 else None)
    assert forks


def gradients(x, weights):
    def loss(weights):
        y = x
        for w in weights:
            y = cb.tanh(y @ w)
        return cb.sum(y)

    return cb.value_and_grad(loss)(weights)[1]


@pytest.mark.parametrize(
    ("options", "branches"), [({}, 3), ({"tune": False}, 0), ({"workspace_limit": 0}, 0)]
)
def test_weights_gradients_run_beside_the_datas(options, branches):
    x, weights = random("cuda", 16, 8), [random("cuda", 8, 8, seed=seed) / 4 for seed in range(4)]
    expected, compiled = gradients(x.to("cpu"), [w.to("cpu") for w in weights]), cb.compile(gradients)
    backend = backend_for(CUDA)
    with cb.options(**options), mock.patch.object(backend, "fork", wraps=backend.fork) as fork:
        compiled(x, weights)
        assert fork.call_count == branches
        for _ in range(12):  # Through the race, and beyond.
            for found, wanted in zip(compiled(x, weights), expected, strict=True):
                assert_close(found, wanted, 1e-4)


@pytest.mark.parametrize(("seconds", "winner"), [(0.8, "branched"), (1.0, "serial"), (1.2, "serial")])
def test_the_faster_order_is_kept_once_the_device_has_finished(seconds, winner):
    runs, is_done = [], False

    def timed(work, stream):
        work(stream)
        lap = {"serial": 1.0, "branched": seconds}[runs[-1]]
        return lambda: lap if is_done else None

    race = OrderRace(mock.Mock(capture=lambda work: work, timed=timed))
    works = [lambda stream, name=name: runs.append(name) for name in ("serial", "branched")]
    launch = race.capture(*works)
    for _ in range(10):
        launch(None)
    assert runs == ["serial", "branched"] * 4 + ["serial"] * 2
    is_done = True
    for work in (launch, launch, race.capture(*works)):
        work(None)
    assert runs[10:] == [winner] * 3


def test_recurrences_never_run_side_by_side():
    """Each may wait across its blocks, which then must all be resident."""
    weights = {"weight_ih_l0": random("cuda", 12, 4), "weight_hh_l0": random("cuda", 12, 3)}
    compiled = cb.compile(lambda x, y: cb.lstm(x, weights)[0] + cb.lstm(y, weights)[0])
    with mock.patch.object(schedule, "find_branches", wraps=schedule.find_branches) as spy:
        compiled(random("cuda", 3, 2, 4), random("cuda", 3, 2, 4, seed=1))
    (nodes,) = spy.call_args.args
    beside = [
        nodes[at].op.name for each in schedule.find_branches(nodes) for at in range(each.start, each.stop)
    ]
    assert not any(name.startswith(("Recurrence", "WholeLayer")) for name in beside)
