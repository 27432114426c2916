"""`explain`: how a model is split between cobia and PyTorch, and where its time goes."""

from __future__ import annotations

import textwrap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from cobia.compiler.report import Steps
from cobia.core.errors import ArgumentTypeError
from cobia.torch.aot import backend
from cobia.torch.program import Part, Program, name_of, observer
from cobia.torch.segment import Segment
from cobia.torch.split import is_write


class LeftToPyTorch(NamedTuple):
    op: str
    reason: str | None  # None for work that is the host's, such as a copy between devices.
    seconds: float

    def __str__(self) -> str:
        return f"PyTorch, {self.seconds * 1e6:.1f} us: {self.op}" + (
            f" ({self.reason})" if self.reason else ""
        )


class Graph(NamedTuple):
    kind: str  # "inference", "forward" or "backward".
    parts: list[Steps | LeftToPyTorch]


@dataclass
class Explanation:
    """Print it. `graphs` are in the order in which they first ran."""

    graphs: list[Graph] = field(default_factory=list)

    @property
    def fallbacks(self) -> list[LeftToPyTorch]:
        parts = (part for graph in self.graphs for part in graph.parts)
        return [part for part in parts if isinstance(part, LeftToPyTorch) and part.reason]

    def __str__(self) -> str:
        lines = []
        for number, (kind, parts) in enumerate(self.graphs, 1):
            lines.append(f"Graph {number}, {kind}")
            for part in parts:
                lines.append(
                    textwrap.indent(f"cobia\n{part}" if isinstance(part, Steps) else str(part), "  ")
                )
        left = ", ".join(dict.fromkeys(part.op for part in self.fallbacks)) or "nothing"
        return "\n".join([*lines, f"{len(self.graphs)} graph(s). Left to PyTorch: {left}."])

    __repr__ = __str__


class _Observer:
    def __init__(self) -> None:
        self.graphs: dict[Program, Graph] = {}
        self._seen: set[Part] = set()
        self._overwritten: list[tuple[Any, Any]] = []

    def __call__(self, program: Program, part: Part, inputs: Sequence[Any]) -> list[Any]:
        graph = self.graphs.setdefault(program, Graph(program.boundary.kind, []))
        written = {node.args[0] for node in part.nodes if is_write(node)}
        self._overwritten += [
            (x, x.clone()) for node, x in zip(part.inputs, inputs, strict=True) if node in written
        ]
        start = _now()
        results = part(inputs)
        seconds = _now() - start
        if part not in self._seen:
            self._seen.add(part)
            if isinstance(part, Segment):
                graph.parts.append(part.explain(inputs))
            else:
                graph.parts.append(LeftToPyTorch(name_of(part.nodes[0]), part.reason, seconds))
        return results

    def undo_writes(self) -> None:
        for array, before in reversed(self._overwritten):
            with torch.inference_mode(array.is_inference()), torch.no_grad():
                array.copy_(before)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Call `model` under the backend, and its backward pass if a result requires a gradient. Print this.

    A model that is compiled already keeps its options. What the graphs write into is put back afterwards,
    and no `grad` changes.
    """
    if not callable(model):
        raise ArgumentTypeError(f"explain: expected a module or a function, got {type(model).__name__}")
    if not hasattr(model, "_torchdynamo_orig_callable") and not hasattr(model, "_orig_mod"):
        model = torch.compile(model, backend=backend)
    watching = _Observer()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices), torch.autograd.set_multithreading_enabled(False):
            observer.call_with(watching, lambda: _pull_back(model(*args, **kwargs)))
    finally:
        watching.undo_writes()
    return Explanation(list(watching.graphs.values()))


def _pull_back(result: Any) -> None:
    outputs = [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor) and x.grad_fn]
    nodes, waiting = set(), [x.grad_fn for x in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    if leaves := [node.variable for node in nodes if hasattr(node, "variable")]:
        torch.autograd.grad(outputs, leaves, [torch.ones_like(x) for x in outputs], allow_unused=True)
