"""One side of one model, in a process of its own. The runner calls `start`, `measure` and `check` in turn."""

from __future__ import annotations

import copy
import gc
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

import cobia as cb
import cobia.torch
from cobia.bench.zoo.cases import ZooCase
from cobia.core.errors import ArgumentError, ArgumentTypeError

_WARM_UP_CALLS = 3  # `reduce-overhead` replays a graph only from the third.
_ROUNDS, _ROUND_SECONDS = 5, 0.1


class Workload:
    """A model on its device, with its arguments. If it is in training mode, a step trains it."""

    def __init__(self, case: ZooCase, device: str) -> None:
        sys.path.insert(0, os.getcwd())  # For a user's module.
        torch.manual_seed(0)
        self.device = device
        if case.arguments is None:
            model, *inputs = _unpack(case.resolve()(), case.function)
        else:
            batch, trains = case.arguments
            model, *inputs = case.resolve()(
                batch if device == "cuda" else min(batch, 2), trains, device == "cpu"
            )
        self.model, self.inputs = (
            model.to(device),
            pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), inputs),
        )
        if case.arguments is not None:
            self._settle(trains)
        self.trains = self.model.training

    def _settle(self, trains: bool) -> None:
        """Fresh weights have zero biases, which hide mistakes, and running statistics that fit no data."""
        norms = [layer for layer in self.model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.02 if parameter.ndim == 1 else 0)
            if norms and not trains:
                for layer in norms:
                    layer.momentum = 1
                self.model.train()(torch.randn(8, *self.inputs[0][0].shape[1:], device=self.device))
        self.model.train(trains)
        if not trains and self.device == "cuda":
            self.model, self.inputs = _as(torch.bfloat16, self.model, self.inputs)

    def run(self, model: Any, inputs: Any = None, autocast: bool = True) -> Any:
        """The forward pass and, in training, the backward one."""
        args, kwargs = inputs or self.inputs
        if not self.trains:
            with torch.no_grad():
                return model(*args, **kwargs)
        with torch.autocast(self.device, torch.bfloat16, enabled=autocast and self.device == "cuda"):
            result = model(*args, **kwargs)
        loss = getattr(result, "loss", result)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise ArgumentError(
                "a model in training mode must return its loss; for inference, call its eval()"
            )
        loss.backward()
        return loss.detach()

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


def _unpack(returned: Any, function: str) -> tuple[Any, ...]:
    match returned:
        case (torch.nn.Module() as model, tuple() | list() as args):
            return model, args, {}
        case (torch.nn.Module() as model, tuple() | list() as args, dict() as kwargs):
            return model, args, kwargs
    raise ArgumentTypeError(f"{function} must return (module, args) or (module, args, kwargs)")


def _as(dtype: Any, model: Any, inputs: Any) -> tuple[Any, Any]:
    cast = pytree.tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)
    return model.to(dtype), cast


_workload: Workload
_variants: dict[str, Any] = {}  # The model, by how it is run.


def start(case: ZooCase, side: str, device: str, compiles: bool) -> dict[str, Any]:
    """Build the model and compile it. Gives the seconds that the first calls took."""
    global _workload
    _workload = workload = Workload(case, device)
    notes: list[str] = []
    if side == "cobia":
        compile_model = partial(
            torch.compile, backend=cobia.torch.backend, options={"freeze": not workload.trains}
        )
    else:
        from torch._inductor import config

        config.freezing, torch.backends.cudnn.benchmark = not workload.trains, True
        compile_model = partial(torch.compile, mode="reduce-overhead")
    seconds = None
    if side == "cobia" or compiles:
        try:
            seconds = _compile(partial(compile_model, fullgraph=True))
        except torch._dynamo.exc.Unsupported:
            notes.append(f"{side}: Dynamo breaks this model's graph")
            torch.compiler.reset()
            seconds = _compile(compile_model)
    if side == "torch":
        _variants["eager"] = workload.model
    return {"seconds": seconds, "notes": notes, "trains": workload.trains}


def _compile(compile_model: Callable[..., Any]) -> float:
    _workload.synchronize()
    began = time.perf_counter()
    _variants["compiled"] = compile_model(_workload.model, dynamic=False)
    for _ in range(_WARM_UP_CALLS):
        _workload.model.zero_grad()
        _workload.run(_variants["compiled"])
    _workload.synchronize()
    return time.perf_counter() - began


def check() -> float:
    """The relative error of the compiled model's worst result or gradient, against eager float32.

    It may be three times eager PyTorch's own error. A model that draws random numbers is checked in `eval()`.
    """
    workload, model = _workload, _workload.model

    def values(model: Any, *arguments: Any) -> list[Any]:
        model.zero_grad()
        results = pytree.tree_leaves(workload.run(model, *arguments))
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        joined = [torch.cat([each.flatten() for each in gradients])] if gradients else []
        return [
            x.double().nan_to_num(math.nan, 1, -1) for x in (*results, *joined) if isinstance(x, torch.Tensor)
        ]

    module = torch.cuda if workload.device == "cuda" else torch
    state = module.get_rng_state()
    values(model)
    model.train(workload.trains and torch.equal(state, module.get_rng_state()))
    found, eager = values(_variants["compiled"]), values(model)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = values(*_as(torch.float32, copy.deepcopy(model), workload.inputs), False)
    model.train(workload.trains)
    worst = 0.0
    for position, (ours, theirs, reference) in enumerate(zip(found, eager, exact, strict=True)):
        error, usual = (float((x - reference).norm() / reference.norm().clamp(1e-30)) for x in (ours, theirs))
        if not error <= 3 * usual + 2e-3:
            raise ValueError(f"result {position} is off by {error:.2g}, and eager PyTorch's by {usual:.2g}")
        worst = max(worst, error)
    return worst


def measure() -> dict[str, tuple[float, int | None]]:
    """For each variant, the seconds that a step takes and the most GPU memory that it holds."""
    workload = _workload
    optimizer = torch.optim.AdamW(workload.model.parameters(), 1e-5, fused=True) if workload.trains else None

    def seconds(model: Any, count: int) -> float:
        workload.synchronize()
        began = time.perf_counter()
        for _ in range(count):
            if optimizer:
                optimizer.zero_grad()
            workload.run(model)
            if optimizer:
                optimizer.step()
        workload.synchronize()
        return (time.perf_counter() - began) / count

    figures: dict[str, tuple[float, int | None]] = {}
    for name, model in _variants.items():
        if figures:  # Eager PyTorch is not to be charged for the compiled model's memory.
            torch.compiler.reset()
        seconds(model, _WARM_UP_CALLS)
        _release_memory()
        count = max(round(_ROUND_SECONDS / seconds(model, 2 * _WARM_UP_CALLS)), 1)
        gc.freeze()  # Or a full collection would scan all that compiling left behind.
        figures[name] = statistics.median(seconds(model, count) for _ in range(_ROUNDS)), _peak_memory()
    return figures


def _release_memory() -> None:
    gc.unfreeze()
    gc.collect()
    if _workload.device == "cuda":
        for library in (torch.cuda, cb.cuda):
            library.empty_cache()
            library.reset_peak_memory_stats()


def _peak_memory() -> int | None:
    """What is reserved, since a CUDA graph's pool does not count as allocated while it replays."""
    if _workload.device != "cuda":
        return None
    return int(torch.cuda.max_memory_reserved()) + cb.cuda.memory_stats()["reserved_bytes"]
