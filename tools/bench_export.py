"""Exported programs on a GPU: from C, beside the same model in Python and beside AOTInductor.

Each side of each case has a process of its own, with empty caches. AOTInductor's compiles run side by side,
and all else alone.
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cobia as cb
from cobia.bench import llama, mimi
from cobia.core import trees
from cobia.exporting import container
from cobia.models.llama.exported import entry_points
from cobia.models.llama.transformer import Transformer

ROOT = Path(__file__).resolve().parents[1]
TURNS, ROUNDS, CALLS, CHECKED, STARTS = 2, 7, 200, 8, 5
CONTEXT = 2048  # Room for all of a Llama's timed steps.


class Subject(NamedTuple):
    export: Callable[[Path], None]
    entry: str
    in_python: Callable[[], Callable[..., Any]]  # Compiles it, with fresh state.
    inputs: list[Any]  # Of the first call.
    weights: int  # Bytes.
    next_inputs: Callable[[list[Any], list[Any]], list[Any]] = lambda inputs, outputs: [
        x.flip(-1) for x in inputs
    ]


def zoo_model(name: str, batch: int) -> tuple[Any, list[Any]]:
    import torch

    from cobia.bench.zoo import models

    torch.manual_seed(0)
    module, args, kwargs = getattr(models, name)(batch, False, False)
    inputs = [
        x.to("cuda", torch.bfloat16 if x.is_floating_point() else None) for x in (*args, *kwargs.values())
    ]
    return module.eval().requires_grad_(False).to("cuda", torch.bfloat16), inputs


def from_pytorch(name: str, batch: int, folder: Path) -> Subject:
    import torch

    module, inputs = zoo_model(name, batch)
    inputs = [x.contiguous() for x in inputs]
    compiled = partial(torch.compile, module, backend=cb.torch.backend, options={"freeze": True})
    weights = sum(x.nbytes for x in module.parameters())
    return Subject(partial(cb.torch.export, module, tuple(inputs)), "main", compiled, inputs, weights)


def streamed_mimi(folder: Path) -> Subject:
    mimi.write_checkpoint(folder, small=False)
    model = cb.models.load(folder, "cuda", cb.bfloat16)

    def in_python() -> Any:
        stream = model.stream()
        return cb.compile(lambda codes: stream.decode(codes).to(cb.float32), freeze=True)

    codes = cb.asarray(np.array(mimi.codes(1).integers).reshape(1, -1, 1), device="cuda")
    weights = (folder / "model.safetensors").stat().st_size
    later = lambda inputs, _: [(inputs[0] * 7 + 1) % 2048]  # noqa: E731
    return Subject(
        partial(model.export, codebooks=codes.shape[1]), "decode", in_python, [codes], weights, later
    )


def llama_1b(folder: Path) -> Subject:
    def upload(values: Any) -> cb.Tensor:
        return cb.asarray(values, cb.bfloat16 if values.dtype.kind == "f" else None, "cuda")

    llama.write_config(folder, small=False)
    before = cb.cuda.memory_stats()["allocated_bytes"]
    network = Transformer(llama._architecture(folder), partial(llama._weight, upload))
    return Subject(
        lambda path: cb.export(*entry_points(network, CONTEXT), path),
        "step",
        lambda: entry_points(network, CONTEXT)[0]["step"],
        [upload(np.array([1]))],
        cb.cuda.memory_stats()["allocated_bytes"] - before,
        lambda inputs, outputs: outputs[:1],
    )


def mimi_in_pytorch(folder: Path) -> tuple[Any, list[Any]]:
    """It keeps no state, and so has less to do."""
    import torch

    class Decoder(torch.nn.Module):
        def forward(self, codes: Any) -> Any:
            return self.model.decode(codes, return_dict=True).audio_values

    mimi.write_checkpoint(folder, small=False)
    decoder = Decoder()
    decoder.model = mimi.torch_model(
        folder, lambda values: torch.from_numpy(values).to("cuda", torch.bfloat16)
    )
    return decoder, [torch.tensor(mimi.codes(1).integers, device="cuda").view(1, -1, 1)]


def llama_in_pytorch(folder: Path) -> tuple[Any, list[Any]]:
    """The benchmark's compact peer, with its caches as inputs."""
    import torch

    class Step(torch.nn.Module):
        def forward(self, state: Any, *caches: Any) -> Any:
            x, branch, *shared = step.enter(state)
            for at, tensors in enumerate(step.layers):
                x, branch = step.layer(x, branch, state, *shared, *tensors[:-2], *caches[2 * at : 2 * at + 2])
            return step.leave(x, branch, caches[-1])

    def upload(values: Any) -> Any:
        return torch.from_numpy(values).to("cuda", torch.bfloat16 if values.dtype.kind == "f" else None)

    llama.write_config(folder, small=False)
    step = llama.torch_step(folder, upload)
    caches = [cache for tensors in step.layers for cache in tensors[-2:]]
    return Step(), [upload(np.array([1, 100])), *caches, upload(np.zeros(1, np.int64))]


CASES: dict[str, tuple[Callable[[Path], Subject], Callable[[Path], tuple[Any, list[Any]]]]] = {
    "resnet-50": (partial(from_pytorch, "resnet", 1), lambda _: zoo_model("resnet", 1)),
    "resnet-50-b64": (partial(from_pytorch, "resnet", 64), lambda _: zoo_model("resnet", 64)),
    "bert-base": (partial(from_pytorch, "bert", 1), lambda _: zoo_model("bert", 1)),
    "mimi": (streamed_mimi, mimi_in_pytorch),
    "llama-1b": (llama_1b, llama_in_pytorch),
}


def milliseconds(call: Callable[[], Any], wait: Callable[[], None]) -> float:
    def lap() -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        wait()
        return (time.perf_counter() - start) / CALLS

    return summary([lap() for _ in range(ROUNDS)])


def summary(laps: Sequence[float]) -> float:
    """The first two rounds warm it up."""
    return round(statistics.median(laps[2:]) * 1e3, 4)


def as_bytes(arrays: Sequence[Any]) -> bytes:
    return b"".join(cb.asarray(x).contiguous().numpy().tobytes() for x in arrays)


def cobia_side(case: str, folder: Path) -> dict[str, Any]:
    subject, path = CASES[case][0](folder), folder / "model.cobia"
    began = time.perf_counter()
    subject.export(path)
    found: dict[str, Any] = {"export s": round(time.perf_counter() - began, 1)}
    found |= {"MB": round(path.stat().st_size / 1e6, 1), "weights MB": round(subject.weights / 1e6, 1)}
    with container.reading(path) as (manifest, _):
        found["libraries"] = [name for name in ("cudnn", "cublaslt") if getattr(manifest.versions, name)]
    command = lambda mode, *rest: [folder.parent / "time_program", mode, path, subject.entry, *map(str, rest)]  # noqa: E731

    function, calls, results = subject.in_python(), [subject.inputs], []
    for _ in range(CHECKED):
        results.append(arrays_in(function(*calls[-1])))
        calls.append(subject.next_inputs(calls[-1], results[-1]))
    program, calls = cb.load_exported(path), calls[:-1]
    in_c = subprocess.check_output(command("check"), input=b"".join(map(as_bytes, calls)))
    loaded = b"".join(as_bytes(arrays_in(program[subject.entry](*call))) for call in calls)
    found |= {"bits as loaded": in_c == loaded, "bits as python": in_c == b"".join(map(as_bytes, results))}
    found["error"] = error_of(in_c, [x for outputs in results for x in outputs])

    def in_python(function: Callable[..., Any]) -> float:
        return milliseconds(partial(function, *subject.inputs), cb.cuda.synchronize)

    def from_c(mode: str) -> float:
        laps = subprocess.check_output(command(mode, ROUNDS, CALLS), input=as_bytes(subject.inputs))
        return summary(list(map(float, laps.split())))

    sides = {
        "python ms": lambda: in_python(subject.in_python()),
        "loaded ms": lambda: in_python(program.instance()[subject.entry]),
        "C bound ms": partial(from_c, "bound"),
        "C copied ms": partial(from_c, "copied"),
    }
    turns = [{name: side() for name, side in sides.items()} for _ in range(TURNS)]
    return found | {name: sorted(turn[name] for turn in turns) for name in sides}


def arrays_in(result: Any) -> list[Any]:
    return [x for x in trees.flatten(result)[0] if x is not None]


def error_of(data: bytes, expected: Sequence[Any]) -> float:
    """The largest, as a share of each array's largest value."""
    error, file = 0.0, io.BytesIO(data)
    for theirs in (cb.asarray(x).contiguous().numpy().ravel() for x in expected):
        ours, theirs = (
            x.astype(np.float64) for x in (np.frombuffer(file.read(theirs.nbytes), theirs.dtype), theirs)
        )
        error = max(error, np.abs(ours - theirs).max() / np.abs(theirs).max())
    return float(f"{error:.2g}")


def first_result(folder: Path, entry: str) -> dict[str, Any]:
    """With no other process on the GPU. The file is in the page cache."""
    starts = []
    for _ in range(STARTS):
        command = [folder.parent / "time_program", "first", folder / "model.cobia", entry]
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            parts = process.stdout.readline().split()
            starts.append((round(time.perf_counter() - began, 2), parts))
    seconds, parts = sorted(starts)[STARTS // 2]
    return {
        "first result s": seconds,
        "range": [min(starts)[0], max(starts)[0]],
        "load, instance, run": parts,
    }


def compile_peer(case: str, folder: Path) -> dict[str, Any]:
    import torch

    module, inputs = CASES[case][1](folder)
    settings = {"freezing": bool(module.state_dict())}  # It fails on tensors that are no parameters.
    began, path = time.perf_counter(), folder / "model.pt2"
    with torch.no_grad():
        program = torch.export.export(module, tuple(inputs))
        torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=settings)
    torch.save(inputs, folder / "inputs.pt")
    return {"export s": round(time.perf_counter() - began, 1), "MB": round(path.stat().st_size / 1e6, 1)}


def time_peer(case: str, folder: Path) -> dict[str, Any]:
    """As it comes, and replayed from a CUDA graph, which its user would have to capture."""
    import torch
    import torch._inductor.codecache
    import transformers.modeling_outputs  # noqa: F401  The package names their classes.

    model = torch._inductor.aoti_load_package(str(folder / "model.pt2"), run_single_threaded=True)
    call, graph = partial(model, *torch.load(folder / "inputs.pt")), torch.cuda.CUDAGraph()
    plain = milliseconds(call, torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        call()
    return {"ms": plain, "in a graph ms": milliseconds(graph.replay, torch.cuda.synchronize)}


STAGES = {each.__name__: each for each in (cobia_side, compile_peer, time_peer)}


def start(stage: str, case: str, folder: Path) -> "subprocess.Popen[str]":
    folder.mkdir(exist_ok=True)
    caches = {
        name: str(folder / name)
        for name in ("COBIA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    }
    command = [sys.executable, __file__, case, "--stage", stage, "--folder", str(folder)]
    return subprocess.Popen(command, env=os.environ | caches, stdout=subprocess.PIPE, text=True)


def report(title: str, process: "subprocess.Popen[str]") -> bool:
    lines = process.communicate()[0].splitlines()
    print(f"{title}: {'failed' if process.returncode else lines[-1]}", flush=True)
    return not process.returncode


def build_timer(folder: Path) -> None:
    subprocess.run(["make", "capi"], cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
    library = ROOT / "build/capi"
    flags = [
        f"-I{ROOT / 'capi/include'}",
        f"-L{library}",
        f"-Wl,-rpath,{library}",
        "-lcobia",
        "-l:libcuda.so.1",
    ]
    subprocess.run(
        ["cc", "-O2", ROOT / "tools/time_program.c", *flags, "-o", folder / "time_program"], check=True
    )
    wheels = Path(next(iter(find_spec("nvidia").submodule_search_locations)))
    os.environ.update(CUDNN_PATH=str(wheels / "cudnn"), CUBLAS_PATH=str(wheels / "cu13"))
    print(f"libcobia.so: {(library / 'libcobia.so').stat().st_size / 1e6:.2f} MB", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--only", choices=["cobia", "aotinductor"])
    parser.add_argument("--folder", type=Path, help="keep the files and the caches here")
    parser.add_argument("--stage", choices=STAGES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stage:
        print(json.dumps(STAGES[arguments.stage](*arguments.cases, arguments.folder)))
        return 0

    passed = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        folder.mkdir(exist_ok=True)
        if arguments.only != "cobia":
            peers = {case: folder / f"{case}-peer" for case in arguments.cases}
            compiles = {case: start("compile_peer", case, each) for case, each in peers.items()}
            passed += [report(f"{case}, AOTInductor", process) for case, process in compiles.items()]
            passed += [
                report(f"{case}, AOTInductor", start("time_peer", case, each)) for case, each in peers.items()
            ]
        if arguments.only != "aotinductor":
            build_timer(folder)
            for case in arguments.cases:
                passed.append(report(f"{case}, cobia", start("cobia_side", case, folder / case)))
                if passed[-1]:
                    entry = {"mimi": "decode", "llama-1b": "step"}.get(case, "main")
                    print(f"{case}, cobia: {json.dumps(first_result(folder / case, entry))}", flush=True)
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
