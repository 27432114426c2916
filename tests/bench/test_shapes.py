"""The benchmark of changing shapes, on small models. Nothing here depends on how long anything takes."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest

from cobia.bench.shapes import runner, worker
from cobia.bench.shapes.cases import SHAPES, Served
from cobia.cli import main
from tests.bench.test_bench import BENCH, NO_GPU


def test_the_calls_of_each_case():
    counts = [Counter(case.calls()) for case in SHAPES]
    assert [(len(each), each.total()) for each in counts] == [
        (200, 2000),
        (200, 2000),
        (50, 2000),
        (5000, 10000),
    ]
    assert (min(counts[0]), max(counts[0])) == ((8, 8), (8, 512))
    assert SHAPES[0].calls() == SHAPES[0].calls() != sorted(SHAPES[0].calls())


@pytest.mark.parametrize("case", SHAPES, ids=lambda case: case.name)
def test_each_model_takes_its_shapes(case):
    worker.build(case.model, "cpu", None, dynamic=False)
    for shape in case.small().shapes():
        assert worker.check(shape) == 0
        args, kwargs = worker._workload.inputs
        assert {x.shape for x in (*args, *kwargs.values())} == {shape}


def test_a_whole_run(run_python, tmp_path, capsys):
    arguments = "shapes", "hifi", "--jobs", 2, "--json", (path := tmp_path / "out.json")
    out = run_python(BENCH, *arguments, env=NO_GPU, emulate=False, timeout=400).stdout
    (result,) = json.loads(path.read_text())["results"]
    halves = result["table"]["warm caches: second half, s"]
    assert result["ratio"] == halves["eager"] / halves["cobia"] and result["difference"] < 1e-4
    assert result["table"]["(1, 121, 80) repeated, ms"].keys() == {"cobia", "alone"}
    assert main(["bench", "--from", str(path)]) == 0
    assert capsys.readouterr().out == out and max(map(len, out.splitlines())) <= 120


@pytest.mark.parametrize("case", SHAPES[-2:], ids=lambda case: case.name)
def test_the_check_s_memory_is_not_counted(monkeypatch, case):
    held = Counter()

    class Worker(runner.Worker):
        def submit(self, name, *args):
            held[self] = max(held[self], {"build": 1e9, "check": 2e9}.get(name, 0))
            return []

        def results(self, name):
            served = Served([1] * len(case.calls()), [False] * len(case.calls()), 1, 1)
            return {"serve": [served], "check": [0], "repeat": [(each, 1) for each in case.shapes()]}[name]

        def end(self):
            del held[self]

    monkeypatch.setattr(runner, "Worker", Worker)
    clock = SimpleNamespace(free_bytes=lambda: 80e9 - held.total())
    (result,) = runner.run([case], "cuda", clock, compiles=False, jobs=1)
    assert result.table["GPU, the whole process, MB"] == {"cobia": 1000, "alone": 1000}


def test_list(capsys):
    assert main(["bench", "shapes", "--list", "--skip", "lengths"]) == 0
    assert capsys.readouterr().out.splitlines() == ["resnet-50, 50 pictures", "one layer, 5,000 shapes"]
