"""Run an ONNX model on files of inputs, or time it on random ones."""

from __future__ import annotations

import argparse
import re
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

import cobia as cb
from cobia.cli.loading import add_device_argument, why_on_cpu
from cobia.cli.messages import escape_controls, one_line
from cobia.core.errors import ArgumentError, FileFormatError

_WARM_UP_CALLS, _ROUNDS, _ROUND_SECONDS = 3, 5, 0.1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="FILE", help="an .onnx file")
    named: dict[str, Any] = {"action": "append", "default": [], "type": _named}
    parser.add_argument("--input", **named, metavar="NAME=FILE", help="an input, from a .npy file")
    parser.add_argument("--shape", **named, metavar="NAME=SIZES", help="a random input, as in x=1x3x224x224")
    parser.add_argument(
        "--output", type=Path, default=Path("outputs"), metavar="FOLDER", help="for the results (%(default)s)"
    )
    parser.add_argument("--explain", action="store_true", help="list the steps, with their kernels and times")
    add_device_argument(parser)
    parser.add_argument(
        "--dtype", choices=["float16", "bfloat16", "float32"], help="run a float32 file in this"
    )
    parser.epilog = (
        "If all inputs come from files, each output is written as NAME.npy. Otherwise the model is timed, "
        "with ones for integers. Example: cobia run model.onnx --shape pixels=1x3x224x224"
    )


def _named(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"must be an input's name, = and a value, got {text!r}")
    return name, value


def run(arguments: argparse.Namespace) -> int:
    names = [name for name, _ in arguments.input + arguments.shape]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ArgumentError(f"the input {repeated[0]!r} is given twice")
    feed = {name: _read(Path(file)) for name, file in arguments.input}
    shapes = {name: _sizes(text) for name, text in arguments.shape}
    began = time.perf_counter()
    model = cb.onnx.load(arguments.model, arguments.device, arguments.dtype)
    print(one_line(f"{arguments.model} on {model.device}{why_on_cpu(arguments, model)}"))
    ports = {port.name: port for port in model.inputs}
    if unknown := [name for name in names if name not in ports]:
        raise ArgumentError(f"there is no input {unknown[0]!r}; the inputs are {[*ports]}")
    if shapes or (ports and not feed):
        feed |= {name: _random(port, shapes.get(name)) for name, port in ports.items() if name not in feed}
        _time(model, {name: cb.asarray(x, device=model.device) for name, x in feed.items()}, began)
    else:
        _write(model, feed, arguments.output, [Path(file) for _, file in arguments.input])
    if arguments.explain:
        print(escape_controls(str(model.explain(feed))))
    return 0


def _read(path: Path) -> Any:
    try:
        return np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError, SyntaxError) as error:
        raise FileFormatError(
            f"{path} is not one whole array of numbers, as `numpy.save` writes: {error}"
        ) from None


def _sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"(\d{1,18}([x,]\d{1,18})*)?", text):
        raise ArgumentError(f"a shape must be sizes with x between them, as in 1x3x224x224; got {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def _random(port: Any, shape: Any) -> cb.Tensor:
    """Ones are valid as indices, lengths and masks alike."""
    if port.is_sequence:
        raise ArgumentError(f"the input {port.name!r} is a sequence, which only `cb.onnx.load` can be given")
    if shape is None and ((shape := port.shape) is None or not all(isinstance(size, int) for size in shape)):
        raise ArgumentError(f"the input {port.name!r} has shape {shape}; give it with --shape or --input")
    make = cb.randn if port.dtype is None or port.dtype.is_floating_point else cb.ones
    return make(shape, dtype=port.dtype)


def _time(model: Any, feed: dict[str, cb.Tensor], began: float) -> None:
    def seconds_each(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            model.run(None, feed)
        if model.device != "cpu":
            cb.cuda.synchronize(model.device)
        return (time.perf_counter() - start) / count

    seconds_each(1)
    print(f"first result: {time.perf_counter() - began:.2f} s, with loading, compiling and tuning")
    count = max(round(_ROUND_SECONDS / min(seconds_each(1) for _ in range(_WARM_UP_CALLS))), 1)
    print(f"each call:    {statistics.median(seconds_each(count) for _ in range(_ROUNDS)) * 1e3:.3f} ms")


def _write(model: Any, feed: dict[str, Any], folder: Path, sources: list[Path]) -> None:
    files: dict[Path, tuple[str, Any]] = {}
    for port, result in zip(model.outputs, model.run(None, feed), strict=True):
        stem = re.sub(r"[^\w.-]+", "_", port.name).strip("._")[:60] or "output"  # It may look like a path.
        for array in result if isinstance(result, list) else [] if result is None else [result]:
            path = folder / f"{stem}.npy"
            while any(path.name.lower() == each.name.lower() for each in files):
                path = path.with_stem(f"{path.stem}-{len(files)}")
            if path.exists() and any(map(path.samefile, sources)):
                raise ArgumentError(f"the output {port.name!r} would overwrite {path}; give another --output")
            files[path] = port.name, array
    folder.mkdir(parents=True, exist_ok=True)
    for path, (name, array) in files.items():
        np.save(path, array.astype(np.float32) if array.dtype.name == "bfloat16" else array)
        print(one_line(f"{name}: {array.dtype}{list(array.shape)} in {path}"))
