"""A loaded model: its inputs checked and moved, its program run, and its results handed back."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import ModelProto

from cobia.compiler.report import Steps, TimedStep, time_steps
from cobia.core import dtypes
from cobia.core.arrays import Marshaller
from cobia.core.buffer import Buffer
from cobia.core.device import CPU, Device, as_device
from cobia.core.dtypes import DType, as_dtype
from cobia.core.errors import ArgumentError, ArgumentTypeError, DataDependentError, Error
from cobia.core.tensor import Tensor
from cobia.exporting.examples import Example, data_error
from cobia.models.loading import resolve_device
from cobia.onnx.graph import Graph, Node, Port, Variable
from cobia.onnx.importer import import_model
from cobia.onnx.interpreter import Target
from cobia.onnx.lowerings.control import OUTPUT
from cobia.onnx.program import Program
from cobia.onnx.reader import read
from cobia.onnx.segment import Journal, journal
from cobia.onnx.values import Value
from cobia.onnx.weights import place_weights
from cobia.ops.conversion import asarray
from cobia.ops.quantized import check_scheme


@dataclass
class Explanation:
    """Print it. It has each segment's steps, and a line for what happens between segments."""

    parts: list[Steps | str]

    @property
    def steps(self) -> list[TimedStep]:
        return [step for part in self.parts if isinstance(part, Steps) for step in part.steps]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.parts))

    __repr__ = __str__


def load(
    model: str | os.PathLike[str] | ModelProto,
    device: str | None = None,
    dtype: Any = None,
    *,
    quantize: str | None = None,
) -> Model:
    """The model in an ONNX file, or in a `ModelProto`.

    device: where it runs; by default the GPU if there is one, else the CPU.
    dtype: float16 or bfloat16, to run a float32 file in 16 bits. Its inputs and outputs stay float32.
    quantize: "int8", "fp8" or "int4", for the constant weights of its matrix products.
    """
    if quantize is not None:
        check_scheme(quantize, "quantize")
    if dtype is not None and (dtype := as_dtype(dtype)) is not dtypes.float32 and not dtype.is_half:
        raise ArgumentTypeError(f"dtype must be float16, bfloat16 or float32, got {dtype}")
    return Model(import_model(read(model)), as_device(resolve_device(device)), dtype, quantize)


class Model:
    """What `load` returns. `inputs` and `outputs` each have a `name`, a `shape` and a `dtype`."""

    def __init__(
        self, graph: Graph, device: Device, dtype: DType | None, quantize: str | None = None
    ) -> None:
        self.inputs, self.outputs, self.device = graph.input_ports, graph.output_ports, device
        self._half = place_weights(graph, device, dtype)
        self._ports = {port.name: port for port in self.inputs}
        self._positions = {port.name: at for at, port in enumerate(self.outputs)}
        self._program = Program(_with_output_nodes(graph), Target(device, self._half, quantize))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: None = None
    ) -> list[Any]:
        """The outputs of those names, or all of them, as the kind of array that the feed has."""
        if run_options is not None:
            raise ArgumentError("run_options must be None. Use `cb.options` instead")
        positions = self._find(output_names)
        with Marshaller() as marshaller:
            inputs, is_from_host = self._inputs(marshaller, input_feed)
            results = self._program(*inputs)
            taken = {x.buffer.root for value in inputs for x in _tensors(value)}

            def deliver(x: Any) -> Any:
                if not isinstance(x, Tensor):
                    return None if x is None else [*map(deliver, x)]
                x = x.to(CPU) if is_from_host and x.device is not CPU else _own(x, taken)
                return marshaller.unwrap(x) if marshaller.adapter else x.numpy()

            return [deliver(results[at]) for at in positions]

    def explain(self, input_feed: Mapping[str, Any]) -> Explanation:
        """Run the model, and list its steps with the kernel chosen and the time of each."""
        entries: Journal = {}
        journal.call_with(entries, self.run, None, input_feed)
        parts = (x if isinstance(x, str) else time_steps(x.schedule, x.backend) for x in entries.values())
        return Explanation([part for part in parts if isinstance(part, str) or part.steps])

    def _as_example(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Example:
        """For `cb.export`. A call is a feed, or the inputs in their order."""
        if len(args) > len(self.inputs):
            raise ArgumentError(f"the model has the inputs {[*self._ports]}, but got {len(args)}")
        with Marshaller() as marshaller:
            values, _ = self._inputs(marshaller, dict(zip(self._ports, args, strict=False)) | kwargs)
        given = {name: x for name, x in zip(self._ports, values, strict=True) if x is not None}

        def call(feed: dict[str, Any]) -> dict[str, Value]:
            cuts: Journal = {}
            try:
                results = journal.call_with(cuts, self._program, *map(feed.get, self._ports))
            except DataDependentError as error:
                raise data_error(next(reversed(cuts.values()), error.what)) from None
            return {name: results[at] for name, at in self._positions.items()}

        return Example(call, given, tuple(self._ports))

    def _find(self, names: Sequence[str] | None) -> Sequence[int]:
        if names is not None and not isinstance(names, list | tuple):
            raise ArgumentTypeError(f"output_names must be a list or None, got {type(names).__name__}")
        for name in names or ():
            if not isinstance(name, str) or name not in self._positions:
                raise ArgumentError(f"there is no output {name!r}; the outputs are {[*self._positions]}")
        return [self._positions[name] for name in names] if names else range(len(self.outputs))

    def _inputs(self, marshaller: Marshaller, feed: Mapping[str, Any]) -> tuple[list[Value], bool]:
        """On the model's device, and whether the first one came from the host."""
        if not isinstance(feed, Mapping):
            raise ArgumentTypeError(f"input_feed must map names to arrays, got {type(feed).__name__}")
        for name in feed:
            if name not in self._ports:
                raise ArgumentError(f"there is no input {name!r}; the inputs are {[*self._ports]}")
        devices: list[Device] = []

        def place(port: Port, given: Any) -> Tensor:
            devices.append((tensor := self._checked(port, given, marshaller)).device)
            return tensor if tensor.device is self.device else tensor.to(self.device)

        values: list[Value] = []
        for port in self.inputs:
            if (given := feed.get(port.name)) is None:
                if not port.is_optional:
                    missing = [each.name for each in self.inputs if feed.get(each.name) is None]
                    raise ArgumentError(f"the feed lacks the inputs {missing}")
                values.append(None)
            elif port.is_sequence and not isinstance(given, list | tuple):
                raise ArgumentTypeError(f"input {port.name!r} must be a list, got {type(given).__name__}")
            else:
                values.append([place(port, x) for x in given] if port.is_sequence else place(port, given))
        return values, devices[:1] in ([], [CPU])

    def _checked(self, port: Port, given: Any, marshaller: Marshaller) -> Tensor:
        try:
            if isinstance(given, np.generic | list):
                given = _from_python(given, port.dtype)
            tensor = marshaller.require("it", given)
            is_narrowed = port.dtype is dtypes.float32 and tensor.dtype is self._half
            if port.dtype not in (None, tensor.dtype) and not is_narrowed:
                raise ArgumentTypeError(f"the dtype must be {port.dtype}, got {tensor.dtype}")
            if port.shape is not None and len(port.shape) != tensor.ndim:
                raise ArgumentError(
                    f"it must have {len(port.shape)} dimensions, as in {port.shape}, got {tensor.shape}"
                )
            for declared, size in zip(port.shape or (), tensor.shape, strict=False):
                if declared != size and isinstance(declared, int):
                    raise ArgumentError(f"the shape must be {port.shape}, got {tensor.shape}")
            if tensor.device not in (CPU, self.device):
                raise ArgumentError(f"it is on {tensor.device}, and the model on {self.device}")
        except Error as error:
            error.op = f"input {port.name!r}"
            raise
        return tensor


def _with_output_nodes(graph: Graph) -> Graph:
    """They give each result its declared dtype and a contiguous layout, in the kernel that makes it."""
    results = [Variable(each.name) for each in graph.outputs]
    nodes = [
        Node("Output", port.name, OUTPUT, [source], [result], {}, 0)
        for port, source, result in zip(graph.output_ports, graph.outputs, results, strict=True)
    ]
    return replace(graph, outputs=results, nodes=[*graph.nodes, *nodes])


def _from_python(given: Any, dtype: DType | None) -> Any:
    """A list takes the input's dtype, unless that would drop fractions."""
    natural = asarray(given)
    is_list = isinstance(given, list) and dtype and natural.dtype.kind <= dtype.kind
    return (asarray(given, dtype) if is_list else natural).numpy()


def _tensors(value: Value) -> Sequence[Tensor]:
    return [value] if isinstance(value, Tensor) else value if isinstance(value, list) else ()


def _own(result: Tensor, taken: set[Buffer]) -> Tensor:
    """With memory that it shares with no constant, input or other result."""
    if (root := result.buffer.root) in taken or root.constant or not result.buffer.writable:
        return result.clone()
    taken.add(root)
    return result
