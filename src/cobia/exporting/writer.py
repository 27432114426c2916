"""`export`: trace each entry point, tune it, and write the plans down with their weights."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cobia
from cobia.compiler.collector import defer_full_collections
from cobia.compiler.schedule import Schedule
from cobia.core import dispatch
from cobia.core.backend import backend_for
from cobia.core.errors import ArgumentError, ArgumentTypeError, Error, TraceError, UnsupportedError
from cobia.core.host import NDArray
from cobia.core.interceptor import current_interceptor
from cobia.core.options import current_options, options
from cobia.core.plan import Pointer
from cobia.cuda.libraries import CUBLASLT, CUDNN, status
from cobia.driver.context import Context, get_context
from cobia.exporting import container
from cobia.exporting.blocks import Blocks
from cobia.exporting.call_table import CallTable
from cobia.exporting.examples import Adapt, example_of, examples_of
from cobia.exporting.freezing import optimize_together
from cobia.exporting.manifest import Cublaslt, Cudnn, Entry, Manifest, Step, Versions
from cobia.exporting.order import branches_win
from cobia.exporting.signature import require_text
from cobia.exporting.tracing import Traced, trace
from cobia.models.io.extras import require
from cobia.models.io.files import writable_path

_LIBRARIES = {CUDNN: Cudnn, CUBLASLT: Cublaslt}


def export(
    function: Any,
    example_args: Any,
    path: str | os.PathLike[str],
    *,
    libraries: bool = True,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Tune a function or a model on its GPU, and write it as one file for the C runtime or `load_exported`.

    function: or a dict of them by name, as entry points that share their weights and their state.
    example_args: a tuple of arguments or a dict of keyword arguments; a list of those, for several shapes;
        or, for several entry points, a dict with one of these for each.
    libraries: if False, use cobia's own kernels alone, so that the file needs neither cuDNN nor cuBLASLt.
    metadata: text for whoever loads the file, such as a classifier's labels.
    """
    export_with(example_of, function, example_args, path, libraries, metadata)


def export_with(
    adapt: Adapt, function: Any, example_args: Any, path: Any, libraries: Any, metadata: Any
) -> None:
    """`export`, for the kind of function that `adapt` knows."""
    try:
        target, texts = writable_path(path), _texts(metadata)
        if not isinstance(libraries, bool):
            raise ArgumentTypeError(f"libraries must be True or False, got {libraries!r}")
        if current_interceptor.value is not None or dispatch.is_in_foreign_capture():
            raise TraceError("call it outside `compile`, `vjp` and any capture")
        require("safetensors", "cuda"), require("xxhash", "cuda")  # Now, and not after minutes of tuning.
        with (
            # A file keeps its plans for good: no later process could finish a race that was cut short.
            current_options.override(current_options.value._replace(has_deadline=False)),
            options(exclude=() if libraries else _LIBRARIES),
            defer_full_collections(),
        ):
            traces = [trace(name, example) for name, example in examples_of(function, example_args, adapt)]
            _write(_distinct(traces), target, texts)
    except Error as error:
        error.op = error.op or "export"
        raise


def _texts(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, Mapping | None):
        raise ArgumentTypeError(f"metadata must be a dict of strings, got {type(metadata).__name__}")
    items = (metadata or {}).items()
    return {require_text("a key", key): require_text(f"metadata[{key!r}]", text) for key, text in items}


def _distinct(traces: Sequence[Traced]) -> list[Traced]:
    """A caller picks an entry by its name and its inputs, so no two may have the same."""
    found: dict[Any, Traced] = {}
    for each in traces:
        first = found.setdefault((each.entry.name, frozenset(each.entry.inputs)), each)
        if first.entry.fixed != each.entry.fixed:
            raise ArgumentError(
                f"two calls of {each.entry.name!r} differ only in arguments that are no arrays. "
                "Give them entry points of their own"
            )
    return list(found.values())


def _write(traces: Sequence[Traced], path: Path, metadata: dict[str, str]) -> None:
    context = _context_of(traces)
    optimized = optimize_together(traces)
    schedules = [Schedule(*each) for each in optimized]
    for schedule, (graph, _), traced in zip(schedules, optimized, traces, strict=True):
        if schedule.branches and not branches_win(
            schedule, graph, traced.values, backend_for(context.device)
        ):
            schedule.branches = []

    arrays: dict[str, NDArray] = {}
    table = CallTable([call for each in schedules for call, _ in each.plan.commands], context, arrays)
    blocks = Blocks([graph for graph, _ in optimized], arrays)
    entries = [
        _entry(traced._replace(graph=graph), schedule, table, blocks)
        for traced, (graph, _), schedule in zip(traces, optimized, schedules, strict=True)
    ]
    kinds = set(map(type, table.calls))
    used = [status(name, context).version if kind in kinds else 0 for name, kind in _LIBRARIES.items()]
    manifest = Manifest(
        Versions(cobia.__version__, context.arch, context.sm_count, *used),
        metadata,
        arena=max(each.plan.workspace for each in schedules),
        blocks=tuple(blocks.blocks),
        modules=table.modules,
        calls=table.calls,
        entries=tuple(entries),
    )
    container.write(path, manifest, arrays)


def _context_of(traces: Sequence[Traced]) -> Context:
    devices = {device for each in traces for device in each.graph.devices}
    if not devices:
        raise ArgumentError("the function gives no array and writes into none")
    if len(devices) > 1:
        raise UnsupportedError(f"a program runs on one GPU, and not on {' and '.join(sorted(devices))}")
    return get_context(devices.pop().ordinal)


def _entry(traced: Traced, schedule: Schedule, table: CallTable, blocks: Blocks) -> Entry:
    graph = traced.graph
    ports = {each: at for at, each in enumerate([*graph.arguments, *(ref.storage for ref in graph.results)])}
    bases = [Pointer(ports[storage]) for storage in (*schedule.arguments, *schedule.outputs)]
    bases += [Pointer(len(ports) + block, offset) for block, offset in map(blocks.place_of, schedule.fixed)]
    commands = schedule.plan.rebased(bases).commands
    return traced.entry._replace(
        commands=tuple(Step(table.positions[call], operands) for call, operands in commands),
        branches=tuple(schedule.branches),
        writes=tuple(sorted({bases[base].base for base in schedule.written})),
    )
