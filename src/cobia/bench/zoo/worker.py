"""One side of one model, in a process of its own. The runner calls its functions in turn."""

from __future__ import annotations

import copy
import gc
import math
import os
import sys
import time
from functools import cache, cached_property
from typing import Any

import torch
import torch._inductor.config
from torch.utils import _pytree as pytree

import cobia as cb
import cobia.torch
from cobia.bench.zoo.cases import ZooCase
from cobia.core.errors import ArgumentError, ArgumentTypeError

_WARM_UP_CALLS = 3  # `reduce-overhead` replays a graph only from the third.
_ROUND_SECONDS = 0.1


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

    def time_steps(self, model: Any, count: int) -> float:
        """The seconds of one, when so many are issued back to back."""
        self.synchronize()
        began = time.perf_counter()
        for _ in range(count):
            if self.trains:
                self._optimizer.zero_grad()
            self.run(model)
            if self.trains:
                self._optimizer.step()
        self.synchronize()
        return (time.perf_counter() - began) / count

    def steps_in_a_round(self, model: Any) -> int:
        return max(round(_ROUND_SECONDS / self.time_steps(model, _WARM_UP_CALLS)), 1)

    @cached_property
    def _optimizer(self) -> Any:
        """It does all its work and learns nothing: a fitted batch would leave only rounding to check."""
        return torch.optim.AdamW(self.model.parameters(), lr=0, fused=True)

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
variants: dict[str, Any] = {}  # The model, by how it is run.


def current() -> Workload:
    return _workload


def build(case: ZooCase, device: str) -> str:
    global _workload
    _workload = Workload(case, device)
    variants["eager"] = _workload.model
    torch.backends.cudnn.benchmark = True
    return "training" if _workload.trains else "inference"


def compile_model(side: str, mode: str | None = None) -> tuple[float, bool]:
    """The seconds that the first calls take, and whether the model is one graph. `mode` is Inductor's."""
    settings = settings_for(side, not _workload.trains, mode)
    try:
        return _first_calls(fullgraph=True, **settings), True
    except torch._dynamo.exc.Unsupported:
        torch.compiler.reset()
        return _first_calls(**settings), False


def settings_for(side: str, freezes: bool, mode: str | None = None) -> dict[str, Any]:
    """The arguments of `torch.compile`."""
    if side == "cobia":
        return {"backend": cobia.torch.backend, "options": {"freeze": freezes}}
    torch._inductor.config.freezing = freezes
    return {"mode": mode}


def _first_calls(**settings: Any) -> float:
    _workload.synchronize()
    began = time.perf_counter()
    variants["compiled"] = torch.compile(_workload.model, dynamic=False, **settings)
    for _ in range(_WARM_UP_CALLS):
        _workload.model.zero_grad()
        _workload.run(variants["compiled"])
    _workload.synchronize()
    return time.perf_counter() - began


def measure(variant: str) -> tuple[str, float, int | None]:
    """One round: the seconds that a step takes, and the most GPU memory that it holds."""
    count = _warm_up(variant)
    return variant, _workload.time_steps(variants[variant], count), peak_memory(_workload.device)


@cache
def _warm_up(variant: str) -> int:
    """Gives how many steps fill a round."""
    if variant == "eager":  # It is not to be charged for the compiled model's memory.
        torch.compiler.reset()
    _workload.time_steps(variants[variant], _WARM_UP_CALLS)
    gc.collect()
    gc.freeze()  # Or a full collection would scan all that compiling left behind.
    for library in (torch.cuda, cb.cuda) if _workload.device == "cuda" else ():
        library.empty_cache()
        library.reset_peak_memory_stats()
    _workload.time_steps(variants[variant], _WARM_UP_CALLS)
    return _workload.steps_in_a_round(variants[variant])


def check() -> float:
    return error_of(variants["compiled"], _workload)


def error_of(compiled: Any, workload: Workload) -> float:
    """The relative error of the compiled model's worst result or gradient, against eager float32.

    It may be three times eager PyTorch's own error. A model that draws random numbers is checked in `eval()`.
    """
    model = workload.model
    torch.backends.cudnn.benchmark = False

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
    found, eager = values(compiled), values(model)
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


def peak_memory(device: str) -> int | None:
    """What is reserved, since a CUDA graph's pool does not count as allocated while it replays."""
    if device != "cuda":
        return None
    return int(torch.cuda.max_memory_reserved()) + cb.cuda.memory_stats()["reserved_bytes"]
