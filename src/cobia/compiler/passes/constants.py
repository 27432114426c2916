"""Constant folding."""

from __future__ import annotations

import weakref
from collections.abc import Container, Hashable, Iterable
from typing import NamedTuple

from cobia.compiler.graph import Kind, Node, OpGraph, Storage
from cobia.core import dispatch
from cobia.core.backend import Problem, backend_for
from cobia.core.buffer import Buffer
from cobia.core.cache import BoundedCache
from cobia.core.plan import Executor, Plan

_MOST_SIZED = 16 << 20  # Bytes of a function's constants that serve one size each. The rest are not folded.
_SMALL = 16 << 10  # Up to which one is folded all the same.


class _Origin:
    """A constant expression, hash-consed: it is compared by identity, however deep the expression is."""

    buffer: weakref.ref[Buffer] | None = None  # Its value, for as long as a graph uses that.

    def __init__(self, lineage: _Lineage, is_sized: bool, inputs: tuple[Hashable, ...]) -> None:
        self.lineage, self.inputs = lineage, inputs
        self.is_sized = is_sized  # An earlier trace had it in another size, as with a mask or positions.


class _Lineage:
    """The expressions that apply the same kinds of op to the same arrays, at any sizes."""

    def __init__(self, first: object) -> None:
        self.first = first  # Stands for the trace that first had one.
        self.numels: set[int] = set()  # Of that trace's.


class Folded:
    """What the graphs of one function have found out about its constants. It keeps none of them alive."""

    def __init__(self) -> None:
        self.origins: weakref.WeakValueDictionary[Hashable, _Origin] = weakref.WeakValueDictionary()
        self.lineages: weakref.WeakValueDictionary[Hashable, _Lineage] = weakref.WeakValueDictionary()
        self.values: weakref.WeakKeyDictionary[Buffer, _Origin] = weakref.WeakKeyDictionary()
        # By the weights that they are about.
        self.verdicts: weakref.WeakKeyDictionary[Hashable, BoundedCache[Hashable, bool]] = (
            weakref.WeakKeyDictionary()
        )

    @property
    def sized_bytes(self) -> int:
        """Of the constants that other traces are unlikely to share."""
        buffers = filter(None, (reference() for reference in self.values.keyrefs()))
        return sum(buffer.nbytes for buffer in buffers if self.values[buffer].is_sized)


def identity_of(constant: Storage) -> Hashable:
    """The same in each graph of a function."""
    return constant.origin or constant.buffer


def sources_of(constant: Storage) -> set[Buffer]:
    """The arrays that it was folded from, or else its own."""
    seen, waiting = set(), [identity_of(constant)]
    while waiting:
        if (each := waiting.pop()) not in seen:
            seen.add(each)
            waiting += each.inputs if isinstance(each, _Origin) else ()
    return {each for each in seen if isinstance(each, Buffer)}


class _Unit(NamedTuple):
    nodes: list[Node]  # One, or all the pieces of an array.
    constants: list[Storage]  # Its outputs.


class Folding:
    """For one run of the passes. A constant is computed only once something needs its value: the steps on
    the way to folded weights are then skipped in all later traces."""

    def __init__(self, folded: Folded) -> None:
        self.folded = folded
        self._units: list[_Unit] = []
        self._room = _MOST_SIZED - folded.sized_bytes
        self._trace = object()

    def fold(self, graph: OpGraph) -> OpGraph:
        constants: dict[Storage, Storage] = {}
        returned = {ref.storage for ref in graph.results}
        for position, node in enumerate(graph.nodes):
            storage = node.outputs[0].storage
            if (
                storage in graph.assembled
                and storage not in returned
                and position == graph.writers[storage][-1]
            ):
                pieces = [graph.nodes[at] for at in graph.writers[storage] if graph.nodes[at].writes]
                if all(len(each.outputs) == 1 and _is_constant(each, constants) for each in pieces):
                    constants |= self._add([each.substitute(constants) for each in pieces])
            elif _is_foldable(node, graph, constants):
                constants |= self._add([node.substitute(constants)])
        if not constants:
            return graph
        remaining = (node for node in graph.nodes if node.outputs[0].storage not in constants)
        return graph.with_nodes(node.substitute(constants) for node in remaining)

    def evaluate(self, storages: Iterable[Storage]) -> None:
        """Give memory to the constants among these."""
        needed, units = set(storages), []
        for unit in reversed(self._units):
            if not needed.isdisjoint(unit.constants) and not _recall(unit):
                units.append(unit)
                needed.update(ref.storage for node in unit.nodes for ref in node.inputs)
        plans = dispatch.plans_for([_once(node) for unit in units for node in unit.nodes])
        for unit in reversed(units):
            _compute(unit, plans)
            self.folded.values.update((each.memory, _origin(each)) for each in unit.constants)

    def _add(self, nodes: list[Node]) -> dict[Storage, Storage]:
        expression = tuple(
            (
                node.op,
                node.options,
                tuple([(identity_of(ref.storage), ref.spec, ref.offset) for ref in node.inputs]),
                tuple([(ref.spec, ref.offset) for ref in node.outputs]),
            )
            for node in nodes
        )
        constants = {}
        for at, (made, *_) in enumerate(nodes[0].outputs):
            origin = self.folded.origins.get((expression, at)) or self._new_origin(nodes, made)
            if origin.is_sized and not (origin.buffer and origin.buffer()) and nodes[0].inputs:
                if made.whole.nbytes > max(self._room, _SMALL):
                    return {}
                self._room -= made.whole.nbytes
            self.folded.origins[expression, at] = origin
            constants[made] = Storage(Kind.CONSTANT, made.whole, None, origin, nodes[0].op)
        self._units.append(_Unit(nodes, list(constants.values())))
        return constants

    def _new_origin(self, nodes: list[Node], made: Storage) -> _Origin:
        storages = [ref.storage for node in nodes for ref in node.inputs]
        key: tuple[object, ...] = (
            type(nodes[0].op),
            *(_origin(each).lineage if each.origin else each.buffer for each in storages),
        )
        lineage = self.folded.lineages.setdefault(key, _Lineage(self._trace))
        if lineage.first is self._trace:
            lineage.numels.add(made.whole.numel)
        return _Origin(lineage, made.whole.numel not in lineage.numels, tuple(map(identity_of, storages)))


def _origin(constant: Storage) -> _Origin:
    assert isinstance(constant.origin, _Origin)
    return constant.origin


def _is_constant(node: Node, known: Container[Storage]) -> bool:
    for ref in node.inputs:
        if ref.storage.kind is not Kind.CONSTANT and ref.storage not in known:
            return False
    return True


def _is_foldable(node: Node, graph: OpGraph, known: Container[Storage]) -> bool:
    if not _is_constant(node, known) or any(ref.storage in graph.pinned for ref in node.outputs):
        return False
    # A fill or a broadcast is cheaper to fuse into what reads it than to read back from memory.
    stored = sum(min(ref.spec.numel, ref.spec.extent[1] - ref.spec.extent[0]) for ref in node.inputs)
    return not (node.op.pointwise and node.outputs[0].spec.numel > max(stored, 1024))


def _once(node: Node) -> Problem:
    """It is not worth a race."""
    return node._replace(options=node.options._replace(tune=False)).problem


def _recall(unit: _Unit) -> bool:
    for constant in unit.constants:
        reference = _origin(constant).buffer
        constant.buffer = constant.buffer or (reference() if reference else None)
    return all(constant.buffer for constant in unit.constants)


def _compute(unit: _Unit, plans: dict[Problem, Plan]) -> None:
    backend = backend_for(unit.constants[0].whole.device)
    stream = backend.current_stream()
    buffers = [backend.allocate(constant.whole.nbytes, stream) for constant in unit.constants]
    for node in unit.nodes:
        for ref in node.inputs:
            dispatch.acquire(ref.storage.memory, backend, stream)
        pointers = [ref.storage.memory.address + ref.offset for ref in node.inputs]
        pointers += [buffer.address + ref.offset for buffer, ref in zip(buffers, node.outputs, strict=True)]
        dispatch.launch(Executor(plans[_once(node)], backend.device), pointers, backend, stream)
    for constant, buffer in zip(unit.constants, buffers, strict=True):
        constant.buffer, _origin(constant).buffer = buffer, weakref.ref(buffer)
