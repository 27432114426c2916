"""The benchmark's machinery, on small cases. Nothing here depends on how long anything takes."""

import json
import re

import numpy as np
import pytest
import torch

import cobia as cb
from cobia.bench import data, llama, sides
from cobia.bench.cases import CASES, CPU_CASES, Case, dense, select
from cobia.bench.clocks import Clock, CpuClock, GpuClock, compile_spin
from cobia.bench.report import Report, format_result
from cobia.bench.runner import Result, Runner
from cobia.cli import main

BENCH = "import sys; from cobia.cli import main; sys.exit(main(['bench', *sys.argv[1:]]))"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def runner():
    return Runner(sides.available("cpu", CASES, compiles=False)[0], Clock(), small=True)


def test_the_whole_suite_on_the_cpu(run_python, tmp_path):
    files = "--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"
    out = run_python(BENCH, *files, env=NO_GPU, emulate=False).stdout
    assert "No GPU" in out
    assert "resnet-50 batch 64, eager" in out
    assert "start, warm caches" in out
    assert max(map(len, out.splitlines())) <= 120
    report = json.loads((tmp_path / "out.json").read_text())
    assert [result["name"] for result in report["results"]] == [case.name for case in CASES]
    for result in report["results"]:
        assert result["difference"] < 1e-4
        theirs, ours = (min(result["seconds"][side].values()) for side in ("torch", "cobia"))
        assert result["ratio"] == theirs / ours
    assert {"pooling", "rows", "all ops"} < report["geometric_means"].keys()
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_without_pytorch(run_python):
    code = f"import sys; sys.modules['torch'] = None; {BENCH}"
    out = run_python(code, "resnet", "matmul", env=NO_GPU, emulate=False).stdout
    assert "cobia is timed alone" in out
    assert len(re.findall(r"\d  (eager|compiled) ", out)) == 4


def test_list(capsys):
    assert main(["bench", "--list", "Softmax", "sum", "--skip", "backward"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["softmax", "softmax", "sum"]


@pytest.mark.parametrize(
    ("ours", "message"),
    [
        (lambda x: x * 1.01, "differs from PyTorch's"),
        (lambda x: x * float("nan"), "not finite"),
        (lambda x: x[:1], "has shape (1, 4)"),
        (lambda x: x.reshape(3), "ArgumentError"),
    ],
)
def test_a_wrong_result_is_reported_and_not_timed(runner, ours, message):
    result = runner.run(Case("wrong", lambda f, x: ours(x) if f is cb else x, [dense(4, 4)]))
    assert message in result.error
    assert not result.seconds
    assert "FAILED" in format_result(result)
    assert runner.run(select(["sum"])[0]).error is None


@pytest.mark.parametrize(("factor", "is_right"), [(1, True), (1.05, False), (0, False)])
def test_a_subnormal_result_may_differ_by_its_rounding_alone(factor, is_right):
    """As the gradient of a mean over many values does in float16."""

    def function(f, x):
        return (x.to(f.float32) * (1e-6 * (factor if f is cb else 1))).to(x.dtype)

    runner = Runner(sides.available("cpu", CASES, compiles=False)[0], Clock(), small=False)
    error = runner.run(Case("tiny", function, [dense(4, 4)], dtype="float16")).error
    assert error is None if is_right else "differs from PyTorch's" in error


def test_a_wrong_gradient_is_reported(runner):
    def function(f, a, b):  # The values agree.
        return a * (b if f is cb else b.detach() * 2 - b)

    result = runner.run(Case("wrong", function, [dense(4, 4)] * 2, backward=True))
    assert "gradient 2 differs" in result.error


@pytest.mark.parametrize(
    ("name", "nbytes"),
    [
        ("softmax 4096", 2 * 4 * 16**2),
        ("softmax 4096 backward", 3 * 4 * 16**2),
        ("group norm cl", 4 * (2 * 16**4 + 2 * 16)),
        ("batch norm cl", 4 * (3 * 16**4 + 8 * 16)),
        ("batch norm cl backward", 4 * (5 * 16**4 + 12 * 16)),
        ("avg pool 2x2 cl backward", 4 * 16**4 + 4 * 16**4 // 4),
        ("max pool 3x3 cl backward", 4 * 16**4 + 5 * 16**4 // 4),
    ],
)
def test_a_floor_counts_the_passes_that_the_op_needs(runner, name, nbytes):
    result = runner.run(select([name])[0])
    assert result.traffic == nbytes
    assert result.floor == pytest.approx(nbytes / runner.bandwidth)


@pytest.mark.parametrize(
    ("case", "arrays"),
    [
        (Case("output", lambda f, x: f.relu(x), [dense(16, 16)]), 1),
        (Case("temporary", lambda f, x: f.relu(f.relu(x)), [dense(16, 16)]), 2),
        (Case("saved", lambda f, x: f.softmax(x, -1), [dense(16, 16)], backward=True), 2),
    ],
)
def test_peak_memory_counts_all_that_a_call_holds(case, arrays):
    result = Runner([sides.Cobia("cuda")], Clock(), small=True).run(case)
    assert result.peak_bytes == {"cobia": {"eager": arrays * 16 * 16 * 4}}


def test_peak_memory_counts_the_arena_of_a_chain():
    case = Case("arena", lambda f, x: f.sum(f.softmax(x, 0), 1), [dense(16, 16)], chain=True)
    assert Runner([sides.Cobia("cuda")], Clock(), small=True).run(case).memory("cobia") > 16 * 16 * 4


def test_a_saved_run_is_shown_and_drawn_again(tmp_path, capsys):
    seconds = {"cobia": {"eager": 2.0}, "torch": {"eager": 5.0, "compiled": 3.0}}
    peaks = {"cobia": {"eager": 10**6}, "torch": {"eager": 9 * 10**6, "compiled": 4 * 10**6}}
    results = [
        Result(name, "op", "", [], seconds, "rows", 1.0, peak_bytes=peaks) for name in ("sum dim 0", "rope")
    ]
    Report("cuda", {"GPU": "Some GPU"}, [], 1.0, {}, results).write_json(tmp_path / "run.json")
    for name in ("a.svg", "b.svg"):
        assert (
            main(["bench", "sum", "--from", str(tmp_path / "run.json"), "--plot", str(tmp_path / name)]) == 0
        )
    out = capsys.readouterr().out
    assert re.search(r"sum dim 0 .* 1\.50x +50% +1\.0 +4\.0\n", out)
    assert "the most 25% (sum dim 0)" in out
    assert "rope" not in out
    chart = (tmp_path / "a.svg").read_text()
    assert all(text in chart for text in ("Some GPU", ">rows<", ">1.50x<"))
    assert chart == (tmp_path / "b.svg").read_text()


@pytest.mark.parametrize(
    "content", [None, "", "[]", '{"results": []}', '{"results": [1]}', pytest.param("[" * 10**6, id="deep")]
)
def test_a_file_that_is_no_run_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "run.json").write_text(content)
    with pytest.raises(cb.Error, match=r"run\.json"):
        Report.read_json(tmp_path / "run.json")


def test_the_ctc_inputs_are_valid_and_its_floor_counts_what_it_reads():
    (case,) = select(["ctc"], ["backward"])
    log_probs, targets, *lengths = (data.make(spec, 0, torch.from_numpy) for spec in case.inputs)
    torch.testing.assert_close(log_probs[::50].exp().sum(-1), torch.ones(10, 32))
    assert (targets.min(), targets.max()) == (1, 1023)
    assert [each.unique().tolist() for each in lengths] == [[500], [100]]
    assert case.elements == 500 * 32 * 101


def test_each_ctc_peer_gives_the_same_loss():
    (case,) = select(["ctc"], ["backward"])
    inputs = [data.make(spec, 0, torch.from_numpy) for spec in case.small]
    torch.testing.assert_close(*(peer(*inputs)[0]() for peer in case.peers.values()))


def test_a_warp_is_smooth_and_mostly_inside():
    grid = data.warps((4, 128, 128, 2), 0)
    assert max(abs(np.diff(grid, axis=axis)).max() for axis in (1, 2)) < 1.5 * 2 / 128
    assert (abs(grid).max(-1) < 1).mean() > 0.8


@pytest.mark.parametrize(("skip", "message"), [("sum", "leaves no case"), ("absent", "no case has")])
def test_a_bad_skip_is_refused(skip, message):
    with pytest.raises(ValueError, match=message):
        select(["sum"], [skip])


def test_a_failing_peer_leaves_cobia_timed(runner):
    result = runner.run(Case("no peer", lambda f, x: cb.relu(x) if f is cb else 1 / 0, [dense(4)]))
    assert (list(result.seconds), result.ratio, result.difference) == (["cobia"], None, None)
    assert "torch eager was left out" in format_result(result)


def test_ratios_are_against_the_best_variant():
    def result(kind, eager, compiled):
        return Result(
            "a",
            kind,
            "",
            [],
            {"cobia": {"eager": 1.0}, "torch": {"eager": eager, "compiled": compiled}},
            kind,
        )

    report = Report(
        "cuda", {}, [], 1.0, {}, [result("op", 9, 8), result("op", 0.5, 2), result("model", 7, 3)]
    )
    assert report.geometric_means == pytest.approx({"op": 2, "all ops": 2})
    best, eager = format_result(report.results[2]).splitlines()
    assert "3.00x" in best
    assert "7.00x" in eager


@pytest.mark.parametrize("channels_last", [False, True])
def test_both_sides_get_the_same_inputs(channels_last):
    spec = data.Input((2, 5, 200, 300), channels_last)
    ours, theirs = data.make(spec, 1, cb.asarray), data.make(spec, 1, torch.from_numpy)
    np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
    assert (
        ours.strides
        == theirs.stride()
        == ((300_000, 1, 1500, 5) if channels_last else (300_000, 60_000, 300, 1))
    )


def test_the_llama_has_the_size_of_llama_3_2_1b(tmp_path):
    llama.write_config(tmp_path, small=False)
    parameters, norms, cache = 1_235_814_400, 33 * 2048, 16 * 2 * 8 * 512 * 64
    assert llama.bytes_read(tmp_path, 2) == 2 * (parameters - norms + cache)


def test_the_larger_llama_has_the_size_of_llama_3_8b(tmp_path):
    llama.write_config(tmp_path, False, llama.LLAMA_8B, llama.Workload(32, 1024, "int4"))
    head, norms, cache = 128256 * 4096, 65 * 4096, 32 * 2 * 8 * 32 * 1024 * 128
    assert llama.bytes_read(tmp_path, 2) == (8_030_261_248 - 2 * head - norms) / 2 + head + 2 * cache


def test_the_cpu_suite_has_the_size_of_smollm2_135m(tmp_path, capsys):
    assert main(["bench", "--cpu", "--list"]) == 0
    assert capsys.readouterr().out.count("float32") == 2
    (case,) = select(["smollm2"], suite=CPU_CASES)
    case.model.write(tmp_path, False)
    parameters, norms, cache = 134_515_008, 61 * 576, 30 * 2 * 3 * 512 * 64
    assert case.model.nbytes(tmp_path, 4) == 4 * (parameters - norms + cache)


def test_the_cpu_suite_runs(monkeypatch):
    monkeypatch.setattr("cobia.bench.clocks._THREADS_SPIN", 0)
    runner = Runner(sides.available("cpu", CPU_CASES, compiles=False)[0], CpuClock(), small=True)
    result = runner.run(CPU_CASES[1])
    assert result.difference < 1e-4
    assert result.seconds["cobia"].keys() == {"eager", "compiled"}
    assert result.back_to_back.keys() == {"cobia", "torch"} and "token, in a row" in format_result(result)


def test_the_llama_peer_traces_one_layer_for_all(tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    llama.write_config(tmp_path, small=True)
    peer = llama.torch_step(tmp_path, lambda x: torch.from_numpy(x.astype("f4") if x.dtype == "f8" else x))
    compiled = peer.in_regions(lambda part: torch.compile(part, backend=backend, fullgraph=True))
    state = torch.tensor([3, 100])
    torch.testing.assert_close(compiled(state), peer(state))
    assert len(graphs) == 3


def test_a_sample_is_small_and_reaches_the_end():
    shape = (64, 256, 56, 56)
    picked = [range(size)[index] for size, index in zip(shape, data.strided_sample(shape), strict=True)]
    assert [points[-1] + 1 for points in picked] == list(shape)
    assert 10_000 < np.prod([len(points) for points in picked]) < 500_000


def test_the_spin_kernel_compiles():
    assert compile_spin("sm_90").startswith(b"\x7fELF")


@pytest.mark.gpu
def test_each_clock_runs_on_the_gpu():
    runner = Runner([sides.Cobia("cuda")], GpuClock(), small=True)
    for case in select(["bias add", "host add", "softmax 4096 backward", "resnet-50 batch 1"]):
        result = runner.run(case)
        assert (result.error, list(result.seconds)) == (None, ["cobia"])
