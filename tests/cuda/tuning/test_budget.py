"""What keeps a race short, and the option that keeps a candidate out of it."""

import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import cobia as cb
from cobia.core import dispatch
from cobia.cuda.plan.composite import composite
from cobia.cuda.tuning import budget
from cobia.cuda.tuning.scratch import Scratch
from tests.cuda import tools
from tests.cuda.tools import Copier, Copy, chosen, copy, kernel_at, random, varying, verdicts
from tests.exporting.tools import opened

pytestmark = pytest.mark.usefixtures("restart")


@pytest.fixture
def enter(monkeypatch):
    for name, seconds in {"RUN": 1.5, "HOST": 0.05}.items():
        monkeypatch.setattr(budget, f"{name}_SECONDS", seconds)
    return partial(tools.enter, monkeypatch)


@pytest.fixture
def captured(monkeypatch):
    """The names of the plans that were timed in a graph."""
    names, capture = set(), Scratch.time
    monkeypatch.setattr(Scratch, "time", lambda *args: names.add(args[1].name) or capture(*args))
    return names


@pytest.fixture
def x():
    return random(1000)


class Runs(list):
    """Gives flaws that note each run, and may keep the host busy."""

    def of(self, name, host_seconds=0.0):
        def flaw(address, stream):
            self.append(name)
            end = time.thread_time() + host_seconds
            while time.thread_time() < end:
                pass

        return flaw


def test_one_that_is_far_behind_runs_once(captured, enter, x):
    runs = Runs()
    enter(Copier("slow", 0.02, flaw=runs.of("slow")), Copier("fast"), Copier("close", 1e-4))
    assert chosen(x, tune=True) == "fast"
    assert (runs, captured) == (["slow"], {"fast", "close"})


def test_an_engine_that_loops_on_the_host_is_never_captured(captured, enter, x):
    runs = Runs()
    looping = [Copier(name, 2e-5, flaw=runs.of(name, 0.06), family="engine") for name in ("a", "b")]
    enter(*looping, Copier("other"))
    table = verdicts(copy, x)
    assert captured == {"other"} and "b" not in runs
    assert table["a"].seconds and "too many kernels" in table["b"].refused


def test_launches_that_are_expected_do_not_count(captured, enter, x):
    enter(Copier("stepwise", flaw=Runs().of("", 0.06), launches=10_000), Copier("other", 2e-5))
    assert chosen(x, tune=True) == "stepwise" and "stepwise" in captured


def test_a_first_run_may_load_code(captured, enter, x):
    delays = [Runs().of("", 0.06)]
    enter(Copier("lazy", flaw=lambda *args: delays and delays.pop()(*args)), Copier("other", 2e-5))
    assert chosen(x, tune=True) == "lazy" and "lazy" in captured


def test_if_all_loop_on_the_host_the_general_kernel_joins(enter, x):
    looping = [Copier(name, 0.06, flaw=Runs().of(name, 0.06)) for name in ("a", "b")]
    enter(*looping, Copier("general", 0.01, last_resort=True))
    assert chosen(x, tune=True) == "general"


def test_long_runs_use_up_the_race(enter, x, restart):
    enter(*(Copier(name, seconds) for name, seconds in zip("abcd", (0.9, 0.7, 0.1, 1.4), strict=True)))
    with cb.options(tune=True):
        table = verdicts(copy, x)
    assert [name for name, verdict in table.items() if "its time" in (verdict.refused or "")] == ["c"]
    restart()
    assert chosen(x) == "b"


def test_a_last_resort_that_would_take_long_runs_only_to_settle_a_dispute(enter, x):
    runs = Runs()
    general = Copier("general", 1.0, last_resort=True, estimate=60, flaw=runs.of("general"))
    enter(Copier("lone"), general)
    assert verdicts(copy, x)["general"].refused == "it would take about 60 s" and not runs
    enter(Copier("wrong", skipped=4), Copier("sound", 2e-5), replace(general, seconds=2.0))
    assert chosen(x, tune=True) == "sound" and runs


def test_a_hold_up_of_the_host_decides_nothing(enter, x, monkeypatch):
    enter(Copier("best", 0.06), Copier("slow", 0.3))
    run = Scratch.run

    def held_up(self, plan, launches):
        found = run(self, plan, launches)
        return found._replace(seconds=found.seconds + 0.4 * (plan.name == "best"))

    monkeypatch.setattr(Scratch, "run", held_up)
    assert chosen(x, tune=True) == "best"


@pytest.fixture
def clock(enter, monkeypatch):
    """It moves only as the test says: by `delays`, when a `Slow` candidate of that name is built."""
    clock = SimpleNamespace(now=0.0, delays={}, monotonic=lambda: clock.now)

    class Slow(Copier):
        def __call__(self, task):
            (candidate,) = super().__call__(task)

            def build():
                clock.now += clock.delays.get(self.name, 0)
                return candidate.build()

            yield candidate._replace(build=build, composite=True)  # So that they are built in turn.

    for name, value in {"time": clock, "BUILD_SECONDS": 4, "RACE_SECONDS": 6}.items():
        monkeypatch.setattr(budget, name, value)
    clock.Slow = Slow
    return clock


@pytest.mark.parametrize(("delays", "winner"), [({"first": 5}, "second"), ({"best": 7}, "first")])
def test_a_late_race_is_cut_short_and_a_later_process_goes_on(enter, x, clock, restart, delays, winner):
    field = [
        clock.Slow(name, seconds) for name, seconds in {"first": 3e-5, "second": 2e-5, "best": 1e-5}.items()
    ]
    enter(*field, clock.Slow("general", 1e-3))
    clock.delays = delays
    assert chosen(x, tune=True) == chosen(x) == winner
    restart()
    clock.delays = {}
    assert chosen(x, tune=True) == "best"


@pytest.mark.parametrize(
    "first_function", [varying, lambda: cb.compile(copy)], ids=["varying", "of one size"]
)
@pytest.mark.parametrize("prepared", [404, 408])
def test_a_call_that_waits_leaves_a_late_race_to_prepare(
    enter, clock, restart, races, first_function, prepared
):
    times = {"first": 3e-5, "second": 2e-5, "best": 1e-5, "general": 1e-3}
    enter(*map(clock.Slow, times, times.values()))
    clock.delays = {"first": 5}
    assert kernel_at(first_function(), 400) == "second"
    restart()
    clock.delays, compiled = {}, varying()
    races.clear()
    assert kernel_at(compiled, 404) == "second" and not races
    compiled.prepare([random(prepared)])
    assert kernel_at(compiled, prepared) == kernel_at(compiled, 412) == "best"


@pytest.mark.parametrize("was_cut_short", [False, True])
@pytest.mark.parametrize("is_part", [False, True])
def test_an_export_finishes_its_races(enter, clock, races, tmp_path, was_cut_short, is_part):
    """No later process could. The room that the best one needs shows that the file has it."""
    times = {"first": 3e-5, "second": 2e-5, "best": 1e-5, "general": 1e-3}
    field = [clock.Slow(name, times[name], 4096 * (name == "best"), sizes=range(1001)) for name in times]
    clock.delays = {"first": 5}

    def copy_rows(x, y):
        for at in range(len(x)):
            dispatch.write(Copy(), [x[at]], y[at])

    def by_rows(task):
        return [composite(name, task, copy_rows) for name in "ab" if task.problem.outputs[0].ndim == 2]

    enter(by_rows, *field)
    x = random(2, 1000) if is_part else random(1000)

    def compiled_kernel():
        (step,) = cb.compile(copy).explain(x).steps
        return step.kernel

    if was_cut_short:
        assert "best" not in compiled_kernel()
    cb.export(copy, x, tmp_path / "copy.cobia")
    assert opened(tmp_path / "copy.cobia")[0]["arena"] >= 4096
    races.clear()
    assert "best" in compiled_kernel() and not races


def test_a_late_race_still_times_short_kernels(captured, enter, x, clock):
    enter(clock.Slow("first", 3e-5), clock.Slow("general", 2e-5))
    clock.delays = {"general": 10}
    assert chosen(x, tune=True) == "general"
    assert captured == {"first", "general"}


@pytest.mark.parametrize("last_resort", [False, True])
@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("flaw", [{"skipped": 4}, {"deterministic": False}], ids=str)
def test_a_late_race_still_finds_a_sound_candidate(enter, x, clock, flaw, place, last_resort):
    field = [clock.Slow("sound", 2e-5), clock.Slow("general", 1e-3, last_resort=last_resort)]
    field.insert(place, clock.Slow("flawed", **flaw))
    enter(*field)
    clock.delays = {"flawed": 10}
    assert chosen(x, tune=True, deterministic=True) == "sound"


@pytest.mark.gpu
def test_tuning_mambas_convolution(captured):
    """Most of cuDNN's engines launch kernels for each of its groups."""
    x, w = random(4, 4096, 2048, dtype=cb.bfloat16), random(4096, 1, 4, dtype=cb.bfloat16)
    with cb.options(tune=True):
        y, pullback = cb.vjp(partial(cb.conv1d, padding=3, groups=4096), x, w)
        results = y, *pullback(y)
    # Those that take all groups at once: the direct ones, and those on channels-last copies.
    assert 0 < len(captured) < 16, captured
    primals = [torch.from_dlpack(each).double().requires_grad_() for each in (x, w)]
    wanted = torch.conv1d(*primals, padding=3, groups=4096)
    gradients = torch.autograd.grad(wanted, primals, torch.from_dlpack(y).double())
    for ours, theirs in zip(results, (wanted, *gradients), strict=True):
        assert (torch.from_dlpack(ours) - theirs).abs().max() < 2**-7 * theirs.abs().max()


# Exclusions


@pytest.mark.parametrize("tune", [False, True])
def test_candidates_are_excluded_by_their_first_words(enter, x, tune):
    names = ["lib eng5 k=1", "lib eng58", "own"]
    enter(*(Copier(name, 1e-5 * place) for place, name in enumerate(names, 1)))
    assert chosen(x, tune=tune) == chosen(x, tune=tune, exclude="li") == "lib eng5 k=1"
    assert chosen(x, tune=tune, exclude="lib eng5") == "lib eng58"
    assert chosen(x, tune=tune, exclude=["lib"]) == "own"
    with cb.options(exclude="lib eng5"):
        assert chosen(x, tune=tune, exclude="lib eng58") == "own"
        assert verdicts(copy, x)["lib eng5 k=1"].refused == "it is excluded"
    with pytest.raises(cb.Error, match="own: it is excluded"):
        chosen(x, tune=tune, exclude=("lib", "own"))


def test_an_exclusion_reaches_the_parts_of_composites():
    x, w = random(1, 3, 8, 8), random(4, 3, 3, 3)
    with cb.options(exclude=["matmul", "cuBLASLt", "cuDNN"]):
        running = [name for name, verdict in verdicts(cb.conv2d, x, w).items() if not verdict.refused]
    assert "conv" in running and not any(word in name for name in running for word in ("(matmul", "cuDNN"))


def test_the_environment_excludes_for_every_thread(run_python):
    code = """
        import threading
        from cobia.core.options import current_options
        threading.Thread(target=lambda: print(current_options.value.exclude)).start()
    """
    printed = run_python(code, env={"COBIA_EXCLUDE": "cuDNN eng58, cuBLASLt,"}, emulate=False).stdout
    assert printed == "('cuBLASLt', 'cuDNN eng58')\n"


@pytest.mark.gpu
@pytest.mark.parametrize("function", [cb.conv2d, cb.matmul])
def test_a_library_offers_its_next_choice(function):
    x = random(64, 64, 16, 16, dtype=cb.float16)
    if function is cb.conv2d:  # In another layout the first choice is a copy.
        x = x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)

    def first_words():
        return " ".join(next(v.name for v in verdicts(function, x, x).values() if v.chosen).split()[:2])

    usual, wanted = first_words(), function(x, x).numpy()
    with cb.options(exclude=usual):
        assert (other := first_words()) != usual and other.split()[0] == usual.split()[0]
        np.testing.assert_allclose(function(x, x).numpy(), wanted, atol=4e-3 * abs(wanted).max())
