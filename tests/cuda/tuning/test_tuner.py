"""The tuner's rules, on made-up candidates."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import cobia as cb
from cobia.core import dispatch
from cobia.core.errors import CudaError, OutOfMemoryError
from cobia.core.plan import Command, Plan
from cobia.cuda.plan import commands
from cobia.cuda.plan.commands import KernelError, KernelLaunch
from cobia.cuda.plan.composite import composite
from cobia.cuda.tuning.candidates import Candidate, Refused
from cobia.cuda.tuning.scratch import Scratch
from cobia.driver import memory
from cobia.driver.allocator import Allocator
from tests.cuda import tools
from tests.cuda.tools import Copier, chosen, copy, random, verdicts

pytestmark = pytest.mark.usefixtures("restart")


@pytest.fixture
def x():
    return random(1000)


@pytest.fixture
def refuse_allocations(monkeypatch):
    """Call it with a size: from then on the GPU has no room for anything larger."""
    allocate = Allocator.allocate

    def above(limit):
        def limited(self, nbytes, stream):
            return allocate(self, nbytes if nbytes <= limit else 1 << 50, stream)

        monkeypatch.setattr(Allocator, "allocate", limited)

    return above


def scribble(address, stream):
    memory.fill(stream.context, address, 0, 40, stream)


def fail(address, stream):
    raise CudaError("the launch was not accepted")


def test_the_first_runs_untuned_and_the_fastest_once_tuned(enter, x, races):
    enter(Copier("first", 3e-5), Copier("fastest", 1e-5), Copier("last", 2e-5))
    assert chosen(x) == "first" and not races
    assert chosen(x, tune=True) == "fastest"
    assert chosen(x) == chosen(x, tune=True) == "fastest" and len(races) == 1


FLAWED = {
    "wrong": ({"flaw": scribble}, "away from that of"),
    "one element unwritten": ({"skipped": 4}, "inf away from that of"),
    "failing": ({"flaw": fail}, "the launch was not accepted"),
}


@pytest.mark.parametrize("place", [0, 1], ids=["first", "the reference"])
@pytest.mark.parametrize("last_resort", [False, True])
@pytest.mark.parametrize(("flaw", "reason"), FLAWED.values(), ids=FLAWED)
def test_a_flawed_candidate_loses_though_fastest(enter, x, flaw, reason, last_resort, place):
    field = [Copier("sound", 2e-5), Copier("general", 9e-5, last_resort=last_resort)]
    field.insert(place, Copier("flawed", 1e-6, **flaw))
    enter(*field)
    with cb.options(tune=True):
        np.testing.assert_array_equal(copy(x).numpy(), x.numpy())
    table = verdicts(copy, x)
    assert reason in table["flawed"].refused
    assert [name for name, verdict in table.items() if verdict.chosen] == ["sound"]


def test_a_lone_candidate_is_checked_against_the_last_resort(enter, x):
    enter(Copier("wrong", flaw=scribble), Copier("general", 1e-3, last_resort=True))
    assert chosen(x, tune=True) == "general"


def test_a_last_resort_stays_out_when_the_others_agree(enter, x):
    runs = []
    enter(Copier("a"), Copier("b", 1e-6), Copier("general", last_resort=True, flaw=lambda *_: runs.append(1)))
    assert chosen(x, tune=True) == "b" and not runs


def test_a_providers_only_choice_is_not_judged_by_its_own_last_resort(enter, x, races):
    """A long sum's last resort is the less exact of the two."""

    def both(task):
        yield from Copier("in parts")(task)
        yield from Copier("whole", last_resort=True, flaw=scribble)(task)

    enter(both)
    assert chosen(x, tune=True) == "in parts" and not races


def test_an_untuned_call_passes_over_what_refuses_or_fails(enter, x):
    def picky(task):
        raise Refused("not today")

    enter(picky, Copier("failing", flaw=fail), Copier("sound"))
    assert chosen(x) == "sound"
    enter(picky, Copier("failing", flaw=fail))
    with pytest.raises(CudaError, match="picky: not today\nfailing: the launch was not accepted"):
        chosen(x)


@pytest.mark.parametrize("tune", [False, True])
def test_options_filter_the_candidates(enter, x, tune):
    enter(
        Copier("greedy", 1e-6, workspace=1 << 40),
        Copier("roomy", 2e-6, workspace=4096, deterministic=False),
        Copier("atomic", 3e-6, deterministic=False),
        Copier("modest", 4e-6, workspace=1024),
        Copier("plain", 5e-6),
    )
    assert chosen(x, tune=tune) == chosen(x, tune=tune, workspace_limit=4096) == "roomy"
    assert chosen(x, tune=tune, workspace_limit=4095) == "atomic"
    assert chosen(x, tune=tune, deterministic=True) == "modest"
    assert chosen(x, tune=tune, deterministic=True, workspace_limit=0) == "plain"


def test_options_reach_the_parts_of_composites():
    x, w, b = random(1, 3, 8, 8), random(4, 3, 3, 3), random(4)
    with cb.options(workspace_limit=0, deterministic=True):
        table = verdicts(cb.conv2d, x, w, b)
    assert "over the limit of 0 bytes" in next(v.refused for v in table.values() if "im2col" in v.name[:6])
    assert all(v.workspace == 0 and v.deterministic for v in table.values() if not v.refused)


def test_a_race_leaves_the_users_arrays_alone(enter, x):
    touched, before = [], x.numpy()
    enter(*(Copier(name, flaw=lambda address, stream: touched.append(address)) for name in "ab"))
    out = cb.asarray(np.full(1000, 7, np.float32), device="cuda")
    with cb.options(tune=True):
        cb.explain(dispatch.apply, tools.Copy(), x, out=out)
    assert touched and not {x.address, out.address} & set(touched)
    np.testing.assert_array_equal(x.numpy(), before)
    assert (out.numpy() == 7).all()


def test_threads_tune_side_by_side():
    def product(size):
        a, b, bias = random(size, 8), random(12, 8), random(12)
        with cb.cuda.Stream(), cb.options(tune=True):
            result = cb.linear(a, b, bias).numpy()
        np.testing.assert_allclose(result, a.numpy() @ b.numpy().T + bias.numpy(), atol=1e-5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(product, [5, 5, 6, 6, 7, 7]))


@pytest.mark.parametrize("tune", [False, True])
def test_a_composite_that_leads_back_to_its_problem_is_refused(enter, x, tune):
    def circular(task):
        yield composite("circular", task, lambda x, out: dispatch.write(tools.Copy(), [x], out))

    enter(circular, Copier("plain"))
    assert chosen(x, tune=tune) == "plain"
    assert "leads back" in verdicts(copy, x)["circular"].refused


@pytest.mark.parametrize("tune", [False, True])
def test_no_candidate_hides_a_kernel_that_does_not_compile(enter, x, tune, monkeypatch):
    def load_kernel(context, source):
        raise CudaError(f"cannot compile {source.entry}")

    def ours(task):
        launch = KernelLaunch("noise", "", (1,), (1,), 0, (), 0, b"")
        yield Candidate("ours", lambda: Plan("ours", (Command(launch, ()),)))

    enter(ours, Copier("other"))
    monkeypatch.setattr(commands, "load_kernel", load_kernel)
    with pytest.raises(KernelError, match="cannot compile noise"):
        chosen(x, tune=tune)


def test_a_fault_that_ruins_the_gpu_ends_the_race(enter, x, monkeypatch, tmp_path):
    def ruin(address, stream):
        monkeypatch.setattr(Scratch, "wait", lambda self: fail(address, stream))

    enter(Copier("wild", flaw=ruin), Copier("sound"))
    with pytest.raises(CudaError, match="the GPU failed while wild was being tried"):
        chosen(x, tune=True)
    assert not (tmp_path / "tuning").exists()


# Out of memory


@pytest.mark.parametrize("tune", [False, True])
def test_a_workspace_that_cannot_be_had_rules_out_its_candidate(enter, x, refuse_allocations, tune):
    enter(Copier("large", 1e-6, workspace=2 << 20), Copier("small", 2e-6, workspace=1 << 10), Copier("none"))
    refuse_allocations(1 << 20)
    assert chosen(x, tune=tune) == "small"


def test_a_race_short_of_memory_is_run_again_by_the_next_process(enter, x, refuse_allocations, restart):
    enter(Copier("first"), Copier("large", 1e-6, workspace=2 << 20), Copier("last", 2e-6))
    refuse_allocations(1 << 20)
    assert chosen(x, tune=True) == chosen(x) == "last"
    restart()
    refuse_allocations(1 << 30)
    assert chosen(x, tune=True) == "large"


def test_if_no_workspace_fits_the_error_gives_the_bytes(enter, x, refuse_allocations):
    enter(Copier("a", workspace=2 << 20), Copier("b", workspace=4 << 20))
    refuse_allocations(1 << 20)
    with cb.options(tune=True), pytest.raises(MemoryError, match=r"cannot allocate [\d,]+ bytes"):
        copy(x)
    refuse_allocations(1 << 30)
    np.testing.assert_array_equal(copy(x).numpy(), x.numpy())


def test_with_no_room_for_scratch_operands_the_first_candidate_still_runs(enter, x, refuse_allocations):
    enter(Copier("library"), Copier("general", 1e-6))
    refuse_allocations(100)
    assert chosen(x, tune=True) == "library"


@pytest.mark.parametrize("side", [2**24, 2**32])
@pytest.mark.parametrize("function", [cb.add, cb.matmul])
def test_an_absurdly_large_result_is_a_memory_error(function, side):
    one = random(1, 1)
    with pytest.raises(OutOfMemoryError, match=f"needs {4 * side * side:,} bytes"):
        function(one.expand(side, 1), one.expand(1, side))
    assert function(one, one).shape == (1, 1)


def test_strides_beyond_32_bits_reach_the_kernels():
    x, w = random(1, 2, 9), random(3, 2, 3)
    np.testing.assert_array_equal(
        cb.max_pool1d(x, 3, 2**40).numpy(), x.numpy()[..., :3].max(2, keepdims=True)
    )
    expected = np.einsum("nct,kct->nk", x.numpy()[..., :3], w.numpy())[..., None]
    np.testing.assert_allclose(cb.conv1d(x, w, stride=2**40).numpy(), expected, atol=1e-5)
    with pytest.raises(ValueError, match="2\\^63"):
        cb.max_pool1d(x, 3, 2**70)


def test_the_table_of_explain(enter, x):
    slow = Copier("slow", 2e-5)
    enter(
        replace(slow, name="large", workspace=2048),
        slow,
        Copier("fast", 1.5e-6, workspace=1024, deterministic=False),
        replace(slow, name="general", seconds=1e-3, last_resort=True),
    )
    with cb.options(tune=True, workspace_limit=1024):
        title, *lines = str(cb.explain(copy, x)).splitlines()
    assert title == f"Copy({x.spec}) -> {x.spec}"
    reason = "its workspace is over the limit of 1,024 bytes"
    assert lines == [
        "  candidate       time  workspace  deterministic",
        "* fast          1.5 us    1,024 B  no",
        "  slow         20.0 us        0 B  yes",
        "  general    1000.0 us        0 B  yes",
        "  large                   2,048 B  yes            refused: " + reason,
    ]


def test_explain_stores_a_winner_only_when_tuning(enter, x):
    enter(Copier("first", 2e-5), Copier("fastest"))
    assert verdicts(copy, x)["first"].chosen and chosen(x) == "first"
    with cb.options(tune=True):
        assert verdicts(copy, x)["fastest"].chosen
    assert chosen(x) == "fastest"


@pytest.mark.parametrize(("seconds", "winner"), [(1.3e-5, "overlapping"), (1.5e-5, "plain")])
def test_a_discount_counts_in_a_race(monkeypatch, x, seconds, winner):
    tools.enter(monkeypatch, Copier("plain"), Copier("overlapping", seconds, discount=0.7))
    with cb.options(tune=True):
        assert chosen(x) == winner
