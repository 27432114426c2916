"""One side of one model whose inputs change size, in a process of its own."""

from __future__ import annotations

import gc
import resource
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cobia.bench.data import Shape
from cobia.bench.shapes.cases import Served
from cobia.bench.zoo.cases import ZooCase
from cobia.bench.zoo.worker import Workload, error_of, peak_memory, settings_for

_WARM_UP_CALLS = 300  # By then a shape has its final plans.

_workload: Workload
_example: Any  # The inputs that the zoo gives it.
_model: Any
_repeated: set[Shape] = set()


def build(case: ZooCase, device: str, side: str | None, dynamic: bool) -> None:
    """With no side it is eager. `cudnn.benchmark` stays off, since it would race at each new shape."""
    global _workload, _example, _model
    _workload = Workload(case, device)
    _example, _model = _workload.inputs, _workload.model
    if side:
        torch._dynamo.config.specialize_float = True  # Or at each call a guard makes a tensor of each `eps`.
        _model = torch.compile(_model, dynamic=dynamic, **settings_for(side, freezes=True))
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def serve(calls: Sequence[Shape]) -> Served:
    seconds, compiling, stats = [], [], torch._dynamo.utils.counters["stats"]
    for shape in calls:
        _resize_inputs(shape)
        graphs = stats["unique_graphs"]
        seconds.append(_workload.time_steps(_model, 1))
        compiling.append(stats["unique_graphs"] > graphs)
        if compiling[-1]:
            gc.freeze()  # As servers do. Or a full collection would scan all that compiling left behind.
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return Served(seconds, compiling, peak_memory(_workload.device), on_host)


def repeat(shape: Shape) -> tuple[Shape, float]:
    """One round of calls back to back, and the seconds of each."""
    _resize_inputs(shape)
    if shape not in _repeated:
        _repeated.add(shape)
        _workload.time_steps(_model, _WARM_UP_CALLS if _workload.device == "cuda" else 1)
    return shape, _workload.time_steps(_model, _workload.steps_in_a_round(_model))


def check(shape: Shape) -> float:
    _resize_inputs(shape)
    return error_of(_model, _workload)


def _resize_inputs(shape: Shape) -> None:
    """By the nearest neighbour, so that tokens stay tokens, and padding stays at the end."""

    def resized(x: Any) -> Any:
        layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format
        for dim, size in enumerate(shape):
            x = x.index_select(dim, torch.arange(size, device=x.device) * x.shape[dim] // size)
        return x.contiguous(memory_format=layout)

    _workload.inputs = pytree.tree_map_only(torch.Tensor, resized, _example)
