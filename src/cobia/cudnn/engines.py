"""The ways in which cuDNN can run a graph, and how one of them becomes a plan."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from enum import IntEnum
from functools import cached_property

from cobia.core.errors import ArgumentError, FileFormatError
from cobia.cudnn import raw
from cobia.cudnn.backend import Descriptor, Knob, constant
from cobia.cudnn.description import Signature
from cobia.cudnn.handle import Handle
from cobia.cudnn.plan import ExecutionPlan

_MAX_NOTES = 32


class OperationGraph:
    """A finished graph."""

    def __init__(self, operations: Sequence[Descriptor], signature: Signature, handle: Handle | None) -> None:
        self.signature = signature
        self._handle = handle
        with handle.lock if handle else nullcontext():
            self._descriptor = Descriptor.of("operationgraph", ops=list(operations), handle=handle)

    @property
    def handle(self) -> Handle:
        if self._handle is None:
            raise ArgumentError("a graph that was finalised with no handle has no engines")
        return self._handle

    def engines(
        self, modes: Sequence[str] = ("A", "fallback"), limit: int | None = None, without: Iterable[str] = ()
    ) -> list[Engine]:
        """Up to `limit` engines that have none of the notes in `without`. Raises if there is none.

        They come in the order that the heuristics of each mode in turn give them.
        """
        unwanted = frozenset(without)
        found: dict[str, Engine] = {}
        reasons = []
        for mode in modes:
            try:
                for engine in self._ranked(mode, limit):
                    if unwanted and (notes := unwanted & engine.notes):
                        reasons.append(f"eng{engine.index} has the note {', '.join(sorted(notes))}")
                        continue
                    found.setdefault(engine.name, engine)
                    if len(found) == limit:
                        return list(found.values())
            except raw.CudnnError as error:
                reasons.append(f"mode {mode}: {error}")
        if not found:
            message = "\n".join(["cuDNN has no engine for this graph", *dict.fromkeys(reasons)])
            raise raw.CudnnError(message, raw.CUDNN_STATUS_NOT_SUPPORTED)
        return list(found.values())

    def engine(self, index: int, knobs: Mapping[str, int]) -> Engine:
        """The engine that had this index and these knobs, with no call to the heuristics."""
        choices = [
            Descriptor.of("knob_choice", knob_type=knob_type(name), knob_value=value)
            for name, value in knobs.items()
        ]
        with self.handle.lock:
            engine = Descriptor.of("engine", operation_graph=self._descriptor, global_index=index)
            config = Descriptor.of("enginecfg", engine=engine, knob_choices=choices)
        return Engine(self, config, engine, choices)

    def _ranked(self, mode: str, first: int | None) -> Iterator[Engine]:
        """The engines of one mode. Checking each takes 0.1 ms, so the `first` few come on their own."""
        code = constant(raw.cudnnBackendHeurMode_t, "CUDNN_HEUR_MODE_", mode)
        with self.handle.lock:
            raw.last_error()  # Clears it, so that an earlier failure cannot pass for the reason.
            heuristics = Descriptor.of("engineheur", operation_graph=self._descriptor, mode=code)
            total = heuristics.count("results")
        # cuDNN does not say how many knobs an engine has without room for them all.
        choices = [Descriptor("knob_choice") for _ in range(raw.CUDNN_KNOB_TYPE_COUNTS)]
        configs: list[Descriptor] = []
        for count in (first, total) if first and first < total else (total,):
            seen = len(configs)
            with self.handle.lock:
                configs = heuristics.fill("results", [Descriptor("enginecfg") for _ in range(count)])
            for config in configs[seen:]:
                (engine,) = config.fill("engine", [Descriptor("engine")])
                yield Engine(self, config, engine, config.fill("knob_choices", choices))
        if not configs:
            raise raw.CudnnError(_first_reasons(raw.last_error()), raw.CUDNN_STATUS_NOT_SUPPORTED)


def _first_reasons(log: str) -> str:
    """The root causes in cuDNN's log, which has a paragraph for each refusal, innermost check first."""
    causes = (re.search(r"Reason: (.*)", paragraph) for paragraph in log.split("\n\n"))
    return "; ".join(dict.fromkeys(cause[1] for cause in causes if cause)) or log or "no reason given"


class Engine:
    """One of cuDNN's engines with its knobs set."""

    def __init__(
        self, graph: OperationGraph, config: Descriptor, engine: Descriptor, choices: Sequence[Descriptor]
    ) -> None:
        self._graph = graph
        self._config = config
        self._engine = engine
        self.index = engine.number("global_index")
        settings = sorted(
            (choice.number("knob_type", Knob), choice.number("knob_value")) for choice in choices
        )
        self.knobs = {_name(raw.cudnnBackendKnobType_t, "TYPE_", knob): value for knob, value in settings}
        self.name = " ".join([f"eng{self.index}", *(f"k{knob}={value}" for knob, value in settings)])

    @cached_property
    def notes(self) -> frozenset[str]:
        """What bears on its results, such as "tensor_core" or "nondeterministic"."""
        return self._notes("numerical_note", raw.cudnnBackendNumericalNote_t)

    @cached_property
    def behaviors(self) -> frozenset[str]:
        """How it works, such as "runtime_compilation"."""
        return self._notes("behavior_note", raw.cudnnBackendBehaviorNote_t)

    def build(self) -> ExecutionPlan:
        """Make the plan, which may compile kernels. It takes no handle, so threads can build side by side."""
        descriptor = Descriptor.of("execution_plan", engine_config=self._config)
        compiled = "runtime_compilation" in self.behaviors
        return ExecutionPlan(
            descriptor, self._graph.signature, self._graph.handle, self.index, self.knobs, compiled
        )

    def _notes(self, attribute: str, enum: type[IntEnum]) -> frozenset[str]:
        codes = self._engine.numbers(attribute, enum, _MAX_NOTES)
        return frozenset(_name(enum, "NOTE_", code) for code in codes)

    def __repr__(self) -> str:
        return f"<Engine {self.name}>"


def load_plan(
    text: str, operations: Sequence[Descriptor], signature: Signature, handle: Handle
) -> ExecutionPlan:
    """The inverse of `ExecutionPlan.serialize`."""
    try:
        saved = json.loads(text)
        index = int(saved["index"])
        knobs = {name: int(value) for name, value in saved["knobs"].items()}
        representation = str(saved.get("plan", ""))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FileFormatError(f"this is not a serialised cuDNN plan: {text[:60]!r}") from error
    if not representation:
        return OperationGraph(operations, signature, handle).engine(index, knobs).build()
    with handle.lock:
        descriptor = Descriptor.of("execution_plan", json_representation=representation, handle=handle)
    return ExecutionPlan(descriptor, signature, handle, index, knobs, compiled=True)


# A later cuDNN has knobs and notes that our enums lack. Those go by their numbers.


def _name(enum: type[IntEnum], after: str, code: int) -> str:
    if code >= max(enum):  # The last member counts the others.
        return str(code)
    return enum(code).name.partition(after)[2].lower()


def knob_type(name: str) -> Knob:
    if name.isdecimal():
        return Knob(name)
    return Knob(constant(raw.cudnnBackendKnobType_t, "CUDNN_KNOB_TYPE_", name))
