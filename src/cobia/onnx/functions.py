"""Replacing calls of functions with their bodies: a model's own, and the ops that ONNX defines by one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import onnx
from onnx import ModelProto, NodeProto, inliner, shape_inference

from cobia.core.errors import FileFormatError, UnsupportedError
from cobia.onnx.lowerings import RULES

MOST_NESTED = 24  # Graphs inside one another, or calls of functions.
MOST_NODES = 500_000

_ONNX_ERRORS = (
    onnx.defs.SchemaError,
    onnx.checker.ValidationError,
    shape_inference.InferenceError,
    RuntimeError,
    ValueError,
)


def op_name(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


@cache
def ops_with_bodies() -> dict[str, tuple[str, str]]:
    """The domain and name of each that has no rule."""
    every: Iterable[Any] = onnx.defs.get_all_schemas()
    schemas = (s for s in every if s.has_function or s.has_context_dependent_function)
    named = {f"{s.domain}.{s.name}".lstrip("."): (s.domain, s.name) for s in schemas}
    return {name: pair for name, pair in named.items() if name not in RULES}


def expand_functions(model: ModelProto) -> ModelProto:
    _require_bounded(model)
    try:
        if model.functions:
            model = inliner.inline_local_functions(model)
        before = None
        while (called := _prepare_calls(model)) and called != before:  # A body may call others.
            typed, before = shape_inference.infer_shapes(model), called
            model = inliner.inline_selected_functions(typed, [*set(called)], inline_schema_functions=True)
    except _ONNX_ERRORS as error:
        raise UnsupportedError(
            f"onnx {onnx.__version__} cannot expand its functions: {error!s:.300}"
        ) from None
    return model


def _prepare_calls(model: ModelProto) -> list[tuple[str, str]]:
    """Gives the op of each, and writes out its default attributes: before 1.24, the inliner drops those."""
    opsets, called = {each.domain: each.version for each in model.opset_import}, []
    for node, _ in _walk(model.graph.node):
        if op_name(node) not in RULES and (op := ops_with_bodies().get(op_name(node))):
            schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), op[0])
            given = {each.name for each in node.attribute}
            defaults = (each.default_value for name, each in schema.attributes.items() if name not in given)
            node.attribute.extend(each for each in defaults if each.name)
            called.append(op)
    return called


def _walk(nodes: Iterable[NodeProto], depth: int = 0) -> Iterator[tuple[NodeProto, int]]:
    """With those of their subgraphs, and how deep each lies."""
    for node in nodes:
        yield node, depth
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _walk(attribute.g.node, depth + 1)


def _require_bounded(model: ModelProto) -> None:
    """Functions that each call the next one twice would expand beyond any memory."""
    bodies = {(each.domain, each.name, each.overload): each.node for each in model.functions}

    @cache
    def size(function: tuple[str, str, str] | None, outer: int) -> int:
        total = 0
        for node, depth in _walk(bodies[function] if function else model.graph.node, outer):
            if depth > MOST_NESTED:
                raise FileFormatError(f"its graphs and functions nest over {MOST_NESTED} deep, the limit")
            callee = node.domain, node.op_type, node.overload
            total += size(callee, depth + 1) if callee in bodies else 1
        return total

    if (count := size(None, 0)) > MOST_NODES:
        raise FileFormatError(f"it has {count:,} nodes once expanded, and the limit is {MOST_NODES:,}")
