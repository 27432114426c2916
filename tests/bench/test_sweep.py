"""The cases that a seed draws, and those that are recorded from the zoo."""

import json

import pytest

from cobia.bench import sides, sweep
from cobia.bench.clocks import Clock
from cobia.bench.runner import Runner
from cobia.cli import main
from cobia.core import dispatch
from cobia.cuda.tuning import winners
from tests.bench.test_bench import BENCH, NO_GPU


def names(seed):
    return [case.name for case in sweep.draw_cases(seed)]


def test_a_seed_gives_the_same_cases_and_another_gives_others():
    assert names(7) == names(7)
    assert len(set(names(7)) & set(names(8))) < 5
    assert all(len(set(names(seed))) >= 100 for seed in range(50))


def test_a_sweep_on_the_cpu(run_python, tmp_path, capsys):
    out = run_python(BENCH, "--sweep", "0", "--json", tmp_path / "run.json", env=NO_GPU, emulate=False).stdout
    assert "are below 0.95x" in out
    for result in json.loads((tmp_path / "run.json").read_text())["results"]:
        assert result["seconds"].keys() == {"torch", "cobia", "cobia untuned"}
        assert result["difference"] < 1e-4
    assert main(["bench", "--from", str(tmp_path / "run.json")]) == 0
    assert out.endswith(capsys.readouterr().out)


def test_the_untuned_side_sees_no_winner(monkeypatch):
    recalled, recall = [], winners.recall
    monkeypatch.setattr(winners, "recall", lambda *key: recalled.append(recall(*key)) or recalled[-1])
    case = next(case for case in sweep.draw_cases(0, small=True) if case.name.startswith("layer_norm"))

    def finds_a_winner(side):
        dispatch.clear_plans()
        recalled.clear()
        assert Runner([side], Clock(), small=True).run(case).error is None
        return any(recalled)

    monkeypatch.setattr("cobia.cuda.tuning.race.is_open", lambda entries: True)
    finds_a_winner(sides.Cobia("cuda"))
    assert finds_a_winner(sides.Cobia("cuda"))
    assert not finds_a_winner(sides.CobiaApart("cuda", sides.UNTUNED, tune=False))


def test_the_zoo_has_these_ops(capsys):
    pytest.importorskip("transformers")
    assert main(["bench", "--zoo-ops", "--list"]) == 0
    out = capsys.readouterr().out
    assert "conv2d 64x64x3x3 1 1 1 1 on bf16 64x64x56x56 cl backward" in out
    assert "layer_norm 768 e=1e-12 on bf16 32x128x768 " in out


def test_a_sweep_does_not_go_with_models(capsys):
    assert main(["bench", "--sweep", "1", "--zoo"]) == 1
    assert "do not go with" in capsys.readouterr().err
