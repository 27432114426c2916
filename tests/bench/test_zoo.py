"""The zoo's machinery, on small models. Nothing here depends on how long anything takes."""

import json

import pytest
import torch

from cobia.bench.report import Report, format_result
from cobia.bench.runner import Result
from cobia.bench.zoo import worker
from cobia.bench.zoo.cases import ZOO, ZooCase
from cobia.cli import main
from cobia.core.errors import Error
from tests.bench.test_bench import BENCH, NO_GPU


class Noisy(torch.nn.Sequential):
    def forward(self, x, scale=1):
        return super().forward(x).square().mean() * scale


def training_example():
    return Noisy(torch.nn.Linear(4, 4), torch.nn.Dropout()), (torch.randn(8, 4),), {"scale": 2}


def no_loss():
    return torch.nn.Linear(4, 4), (torch.randn(8, 4),)


def case_of(function):
    return ZooCase(function, f"{__name__}:{function}")


@pytest.mark.parametrize("case", ZOO, ids=lambda case: case.name)
def test_each_model_runs(case):
    workload = worker.Workload(case, "cpu")
    results = torch.utils._pytree.tree_leaves(workload.run(workload.model))
    assert workload.trains == ("training" in case.name)
    assert all(result.isfinite().all() and result.abs().max() > 1e-3 for result in results)


def test_a_model_of_the_user_s(run_python, tmp_path):
    name, path = f"{__name__}:training_example", tmp_path / "out.json"
    out = run_python(BENCH, "--torch", name, "--jobs", 2, "--json", path, env=NO_GPU, emulate=False).stdout
    (result,) = json.loads(path.read_text())["results"]
    assert (result["name"], result["family"], result["error"]) == (name, "training", None)
    assert result["ratio"] == result["seconds"]["torch"]["eager"] / result["seconds"]["cobia"]["compiled"]
    assert result["difference"] < 1e-5 and result["compile_seconds"]["cobia"] > 0
    assert format_result(Report.read_json(path).results[0]) in out


def test_a_model_from_its_onnx_file(run_python, tmp_path):
    path = tmp_path / "out.json"
    out = run_python(BENCH, "--onnx", "bert-base batch 32", "--json", path, env=NO_GPU, emulate=False).stdout
    (result,) = json.loads(path.read_text())["results"]
    assert result["ratio"] == result["seconds"]["torch"]["backend"] / result["seconds"]["cobia"]["onnx"]
    assert result["difference"] < 1e-5 and "has the file's first result in" in out


def test_a_wrong_result_is_reported(monkeypatch):
    class Wrong(torch.nn.Sequential):
        def forward(self, *args, **kwargs):
            return self[0](*args, **kwargs) * 1.01

    monkeypatch.setattr(worker, "variants", {})
    monkeypatch.setattr(torch, "compile", lambda model, **_: Wrong(model))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    worker.build(case_of("training_example"), "cpu")
    worker.compile_model("cobia")
    with pytest.raises(ValueError, match=r"result 0 is off by 0\.01"):
        worker.check()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (f"{__name__}:no_loss", r"must return its loss; for inference, call its eval\(\)"),
        (f"{__name__}:missing", "cannot find"),
        ("no such module", "cannot find"),
        (f"{__name__}:NO_GPU", "is a dict, and not a function"),
        ("builtins:list", r"must return \(module, args\)"),
    ],
)
def test_a_bad_function(function, message):
    with pytest.raises(Error, match=message):
        workload = worker.Workload(ZooCase("", function), "cpu")
        workload.run(workload.model)


def test_the_table_and_its_means():
    def result(name, family, theirs, compiling):
        seconds = {"cobia": {"compiled": 1e-3}, "torch": {"compiled": theirs, "eager": 9e-3}}
        compile_seconds = {"cobia": 5, "torch": compiling}
        return Result(name, "zoo", "bfloat16", [], seconds, family, compile_seconds=compile_seconds)

    results = [
        result("a", "inference", 1e-3, 10),
        result("b", "inference", 4e-3, 40),
        result("c", "training", 5e-4, 20),
    ]
    report = Report("cuda", {}, [], 0, {}, results)
    assert report.geometric_means == pytest.approx({"inference": 2, "training": 0.5})
    assert format_result(results[1]).split() == [
        "b",
        "1.000",
        "4.000",
        "compiled",
        "4.00x",
        "5.0",
        "40.0",
        "-",
        "-",
    ]
    assert "25% of Inductor's time by geometric mean, and at most 50%" in report.closing()


def test_list(capsys):
    assert main(["bench", "--zoo", "--list", "bert", "--skip", "training"]) == 0
    assert capsys.readouterr().out.splitlines() == ["bert-base batch 1", "bert-base batch 32"]
