"""Calling a model and its backward pass with no lasting effect, as `prepare` and `explain` do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cobia.compiler.calls import as_calls
from cobia.compiler.traces import preparing
from cobia.core.errors import ArgumentTypeError
from cobia.torch.program import Part, Program, observer
from cobia.torch.split import is_write


class Rehearsal:
    def __init__(self) -> None:
        self._overwritten: list[tuple[Any, Any]] = []

    def call(self, model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        try:
            with torch.random.fork_rng(devices), torch.autograd.set_multithreading_enabled(False):
                observer.call_with(self._observe, lambda: _pull_back(model(*args, **kwargs)))
        finally:
            for array, before in reversed(self._overwritten):
                with torch.inference_mode(array.is_inference()), torch.no_grad():
                    array.copy_(before)

    def run_part(self, program: Program, part: Part, inputs: Sequence[Any]) -> list[Any]:
        return part(inputs)

    def _observe(self, program: Program, part: Part, inputs: Sequence[Any]) -> list[Any]:
        written = {node.args[0] for node in part.nodes if is_write(node)}
        self._overwritten += [
            (x, x.clone()) for node, x in zip(part.inputs, inputs, strict=True) if node in written
        ]
        return self.run_part(program, part, inputs)


def is_compiled(model: object) -> bool:
    is_wrapped = hasattr(model, "_torchdynamo_orig_callable") or hasattr(model, "_orig_mod")
    return is_wrapped or getattr(model, "_compiled_call_impl", None) is not None


def prepare(model: Callable[..., Any], calls: Iterable[Any], /) -> None:
    """Make these calls of a compiled model now, so that none of their shapes waits later.

    Each is a tuple of arguments, a dict of keyword arguments, or the only argument. If a result requires a
    gradient, the backward pass runs too. What the graphs write into is put back, and no `grad` changes.
    """
    if not is_compiled(model):
        raise ArgumentTypeError(f"prepare: expected what torch.compile returns, got {type(model).__name__}")
    for args, kwargs in as_calls(calls):
        preparing.call_with(True, Rehearsal().call, model, args, kwargs)


def _pull_back(result: Any) -> None:
    outputs = [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor) and x.grad_fn]
    nodes, waiting = set(), [x.grad_fn for x in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    if leaves := [node.variable for node in nodes if hasattr(node, "variable")]:
        ones = [torch.ones_like(x) for x in outputs]
        # The graph is kept, since a part of it may be the caller's.
        torch.autograd.grad(outputs, leaves, ones, retain_graph=True, allow_unused=True)
