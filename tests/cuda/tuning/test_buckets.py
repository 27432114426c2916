"""A compiled function's races, carried over to nearby sizes."""

import threading

import numpy as np
import pytest

import cobia as cb
from cobia.compiler.replay import HOT_CALLS
from cobia.core.errors import CudaError
from cobia.cuda.tuning import buckets, winners
from cobia.cuda.tuning.winners import Standing
from cobia.ops.products import Matmul
from tests import emulator
from tests.compiler.tools import assert_close, counted
from tests.cuda.tools import Copier, chosen, conv, copy, image, kernel_at, problem_of, random, rows, varying

pytestmark = pytest.mark.usefixtures("restart")


def raced_sizes(races):
    return [problem.outputs[0].numel for problem in races]


def test_the_buckets():
    assert sorted({buckets.bucket(size) for size in range(1, 65)}) == [
        1,
        2,
        3,
        4,
        6,
        8,
        12,
        16,
        24,
        32,
        48,
        64,
    ]
    assert all(size <= buckets.bucket(size) < 1.5 * size for size in range(1, 5000))


def test_a_bucket_is_raced_once_for_all_processes(enter, races, restart):
    enter(Copier("first", 3e-5), Copier("fastest", 1e-5), Copier("last", 2e-5))
    for sizes in ([400, 404, 512, 388, 600, 700], [408, 604, 400]):
        compiled = varying()
        assert {kernel_at(compiled, size) for size in sizes} == {"fastest"}
        restart()
    assert raced_sizes(races) == [4, 400, 600]


def test_a_function_s_first_race_serves_its_later_sizes(enter, races):
    enter(Copier("first", 3e-5), Copier("fastest", 1e-5))
    compiled = cb.compile(copy)
    assert [kernel_at(compiled, size) for size in (400, 404)] == ["fastest"] * 2
    assert raced_sizes(races) == [400]


def test_functions_of_one_size_each_are_tuned_for_it(enter, races):
    enter(Copier("first", 3e-5), Copier("fastest", 1e-5))
    assert [kernel_at(cb.compile(copy), size) for size in (400, 404)] == ["fastest"] * 2
    assert raced_sizes(races) == [400, 404]


def test_asking_for_tuning_races_each_size(enter, races):
    enter(Copier("first", 3e-5), Copier("fastest", 1e-5))
    compiled = varying()
    compiled(random(400))
    with cb.options(tune=True):
        compiled(random(404)), compiled(random(408))
    assert chosen(random(412)) == "first"  # Nor does an eager call look at buckets.
    assert raced_sizes(races) == [4, 400, 404, 408]


def test_a_winner_that_does_not_suit_gives_way_to_the_next(enter, races):
    def fail(address, stream):
        raise CudaError("the launch was not accepted")

    field = Copier("third", 3e-5), Copier("second", 2e-5), Copier("fastest", 1e-5, sizes=range(401))
    enter(*field)
    compiled = varying()
    assert [kernel_at(compiled, size) for size in (400, 404, 396)] == ["fastest", "second", "fastest"]
    field[1].flaw = fail
    assert kernel_at(compiled, 408) == "third"
    assert raced_sizes(races) == [4, 400]


@pytest.mark.parametrize(
    "data", [b"", b"3", b"[[], true, true]", b'[[["gone", "", 1, [], 1, 0]], true, true]']
)
def test_a_ranking_that_names_no_candidate_is_made_again(enter, monkeypatch, data):
    enter(Copier("first", 3e-5), Copier("fastest", 1e-5))
    monkeypatch.setattr(winners._disk(), "get", lambda key: data)
    assert kernel_at(varying(), 400) == "fastest"


@pytest.fixture
def slow_winner(enter):
    """A function whose bucket is known, and the names of the candidates that have run since."""
    runs = []

    def copier(name, seconds, **settings):
        return Copier(
            name, seconds, flaw=lambda *_: runs.append((name, threading.current_thread())), **settings
        )

    enter(copier("quick", 2e-5), copier("slow to build", 1e-5, is_slow_to_build=True))
    compiled = varying()
    assert kernel_at(compiled, 400) == "slow to build"
    runs.clear()
    return compiled, runs


def join_other_threads(known):
    for thread in set(threading.enumerate()) - known:
        thread.join()


def test_a_plan_that_is_slow_to_build_takes_over_when_it_is_ready(slow_winner):
    (compiled, runs), x, threads = slow_winner, random(404), set(threading.enumerate())
    first, *_ = (compiled(x) for _ in range(HOT_CALLS - 1))
    join_other_threads(threads)
    assert {name for name, _ in runs} == {"quick"}  # So few calls would not repay the other.
    second = compiled(x)
    join_other_threads(threads)
    assert {thread for name, thread in runs if name == "slow to build"}.isdisjoint(threads)
    assert kernel_at(compiled, 404) == "slow to build"
    assert first.tolist() == second.tolist() == x.tolist()


@pytest.mark.parametrize(("seconds", "at_first"), [(1.1e-5, "ours"), (1.5e-5, "library")])
def test_a_close_kernel_of_ours_stands_in_for_a_library(enter, seconds, at_first):
    enter(Copier("library", 1e-5), Copier("ours", seconds, is_library=False))
    compiled = varying()
    assert [kernel_at(compiled, size) for size in (400, 404)] == ["library", at_first]
    compiled.prepare([random(404)])
    assert kernel_at(compiled, 404) == "library"


def test_prepare_builds_the_best_plans_at_once(slow_winner):
    compiled, _ = slow_winner
    compiled(random(404))
    compiled.prepare([random(404), random(408)])
    assert kernel_at(compiled, 404) == kernel_at(compiled, 408) == "slow to build"


@pytest.mark.emulator
def test_a_provisional_plan_stays_if_the_best_has_no_room(enter):
    enter(Copier("quick", 2e-5), large := Copier("large", 1e-5, is_slow_to_build=True))
    compiled, x, threads = varying(), random(404), set(threading.enumerate())
    compiled(random(400))
    large.workspace = 64 << 20
    for _ in range(HOT_CALLS):
        compiled(x)
    join_other_threads(threads)
    cb.cuda.empty_cache()
    with emulator.limit_memory(16 << 20):
        assert [kernel_at(compiled, 404) for _ in range(2)] == ["quick"] * 2


def test_nothing_is_raced_in_the_background(slow_winner, races, monkeypatch):
    (compiled, _), x, threads = slow_winner, random(404), set(threading.enumerate())
    compiled(x)
    monkeypatch.setattr(winners, "recall", lambda *_: None)
    races.clear()
    for _ in range(HOT_CALLS + 2):
        assert compiled(x).tolist() == x.tolist()
        join_other_threads(threads)
    assert not races


@pytest.mark.gpu
def test_libraries_and_tensor_cores_are_carried_over():
    """Each length is called until its best plans have taken over, such as cuDNN's attention."""
    filters, projection = (random(*shape, dtype=cb.bfloat16) * 0.04 for shape in [(256, 256, 3), (768, 256)])

    def model(x):
        x = x + cb.relu(cb.conv1d(x.mT, filters, padding=1)).mT
        q, k, v = (
            each.reshape(4, -1, 4, 64).transpose(1, 2) for each in cb.split(cb.linear(x, projection), 256, -1)
        )
        return cb.scaled_dot_product_attention(q, k, v)

    compiled, threads = cb.compile(model, freeze=True), set(threading.enumerate())
    for length in (1000, 1024, 769, 901, 1001):
        x = random(4, length, 256, dtype=cb.bfloat16)
        expected = model(x).float().numpy()
        for call in range(2 * HOT_CALLS + 4):
            found = compiled(x).float().numpy()
            assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected), (length, call)
            if call > HOT_CALLS + 2:
                join_other_threads(threads)


def test_a_deterministic_call_never_changes_its_plan(slow_winner):
    compiled, runs = slow_winner
    with cb.options(deterministic=True):
        compiled(random(400)), compiled(random(396))
        runs.clear()
        compiled(random(404))
    assert {name for name, _ in runs} == {"slow to build"}


def test_what_tells_buckets_apart():
    def key(height, width, channels=8, layout=image, **settings):
        x, w = layout(1, channels, height, width), layout(8, channels, 3, 3)
        return buckets.key_for(problem_of(conv(**settings), x, w))

    assert key(100, 100) == key(101, 103) == key(50, 200)
    others = (
        key(100, 200),
        key(100, 100, 16),
        key(100, 100, 7),
        key(100, 100, layout=rows),
        key(100, 100, stride=2),
    )
    assert len({key(100, 100), *others}) == 6


def test_a_provider_that_lost_by_far_stays_out_of_the_next_buckets():
    def product(length, width=64):
        return problem_of(Matmul(), rows(length, 64), rows(64, width))

    times = {"winner": 1.0, "close": 1.2, "far": 2.0}
    buckets.note_losers(
        product(100), "a GPU", [Standing(name, "", time, (), 1, False) for name, time in times.items()]
    )
    assert buckets.losers_near(product(300), "a GPU") == {"far"}
    assert not buckets.losers_near(product(3000), "a GPU")
    assert not buckets.losers_near(product(100, 128), "a GPU")


@pytest.mark.emulator
def test_a_hundred_lengths_compile_no_kernel_each(races):
    table, filters, projection = random(50, 8), random(8, 8, 3), random(24, 8)

    def model(tokens):
        x = cb.layer_norm(cb.embedding(tokens, table), [8])
        x = x + cb.gelu(cb.conv1d(x.mT, filters, padding=1)).mT
        q, k, v = cb.split(cb.linear(x, projection)[:, None] * 0.2, 8, -1)
        return cb.mean(cb.scaled_dot_product_attention(q, k, v)[:, 0] + x, 1)

    function, runs = counted(model)
    compiled, lengths, raced, built = cb.compile(function), range(29, 129), set(), set()
    for length in [*lengths] * 3:
        tokens = cb.asarray(np.arange(length)[None] * 7 % 50, device="cuda")
        races.clear()
        compiles, found = emulator.counters["compiles"], compiled(tokens)
        raced |= {length} if races else set()
        built |= {length} if emulator.counters["compiles"] > compiles else set()
        if length % 9 == 0:
            assert_close(found, model(tokens), 1e-4)
    assert len(runs) == len(lengths)
    assert raced == {29, 33, 49, 65, 97}  # The first of each bucket.
    assert built <= raced | {32, 48, 64, 96, 128}  # A row that fills its threads has a kernel with no bounds.
