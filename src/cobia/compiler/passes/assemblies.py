"""Arrays that are assembled from pieces, as `cat`, `pad` and `roll` do it, and the steps on either side."""

from __future__ import annotations

from dataclasses import replace

from cobia.compiler.graph import Kind, Node, OpGraph, Ref, Storage
from cobia.compiler.passes.chains import inlined
from cobia.compiler.passes.redundancy import is_copy
from cobia.compiler.passes.views import Relocation, map_view
from cobia.ops.elementwise import Elementwise
from cobia.ops.row_program import RowProgram

_MOST_PIECES = 32  # Each gets a copy of the reader's program.


def distribute_readers(graph: OpGraph) -> OpGraph:
    """An elementwise reader is run on each piece, as that is computed, and so assembles its own results.

    Unlike a load that chooses among the pieces, this has no branch, and keeps each one's vector accesses.
    """
    steps = [[node] for node in graph.nodes]
    pieces: dict[Storage, list[tuple[int, Node]]] = {}
    relocation, returned = Relocation(), {ref.storage for ref in graph.results}
    for position, node in enumerate(graph.nodes):
        node = relocation.of_node(node)
        steps[position] = [node]
        if node.outputs[0].is_piece and node.outputs[0].storage in graph.assembled:
            pieces.setdefault(node.outputs[0].storage, []).append((position, node))
        if not isinstance(node.op, Elementwise) or any(ref.storage in graph.written for ref in node.outputs):
            continue
        for view, before in zip(node.inputs, graph.nodes[position].inputs, strict=True):
            found = pieces.get(view.storage, [])
            if not 0 < len(found) <= _MOST_PIECES or before.storage in returned:
                continue
            if graph.readers[before.storage] != [position]:
                continue
            outputs = [_as_assembly(ref, len(found)) for ref in node.outputs]
            if all(graph.can_delay(piece, start, position) for start, piece in found) and (
                parts := _distributed(
                    [piece for _, piece in found], node._replace(outputs=tuple(outputs)), view
                )
            ):
                for start, _ in found:
                    steps[start] = []
                steps[position] = parts
                for old, new in zip(node.outputs, outputs, strict=True):
                    relocation.add(old.storage, Ref(new.storage, new.storage.whole, version=len(parts)))
                    pieces[new.storage] = [(position, part) for part in parts]
                break
    return relocation.of_results(graph.with_nodes(node for group in steps for node in group))


def _as_assembly(ref: Ref, pieces: int) -> Ref:
    return ref._replace(storage=replace(ref.storage, pieces=pieces))


def _distributed(pieces: list[Node], reader: Node, view: Ref) -> list[Node] | None:
    assert isinstance(reader.op, Elementwise)
    shape, arity = reader.outputs[0].spec.shape, len(reader.inputs)
    if any(ref.storage is view.storage and ref != view for ref in reader.inputs):
        return None
    whole = view.seen_as(view.spec.broadcast(shape))
    if whole.spec.numel != view.storage.whole.numel:
        return None
    parts = []
    for version, piece in enumerate(pieces, 1):
        if not isinstance(piece.op, Elementwise) or len(piece.outputs) > 1:
            return None
        (place,) = piece.outputs
        if (mapped := map_view(place, whole, [*reader.inputs, *reader.outputs])) is None:
            return None
        inputs = tuple(place if old == view else new for old, new in zip(reader.inputs, mapped, strict=False))
        outputs = tuple(ref._replace(version=version) for ref in mapped[arity:])
        if (part := inlined(piece, reader._replace(inputs=inputs, outputs=outputs))) is None:
            return None
        parts.append(part)
    return parts


def store_in_place(graph: OpGraph) -> OpGraph:
    """An op whose result is only copied to a new array, or to a piece of one, stores it there itself."""
    nodes: list[Node | None] = list(graph.nodes)
    for position, copy in enumerate(graph.nodes):
        if not is_copy(copy) or len(copy.outputs) > 1:
            continue
        (source,), (place,) = copy.inputs, copy.outputs
        storage = source.storage
        if (
            storage.kind is not Kind.TEMPORARY
            or storage in graph.pinned
            or graph.readers[storage] != [position]
        ):
            continue
        if (
            place.version and not place.is_piece
        ) or not source.spec.numel == place.spec.numel == storage.whole.numel:
            continue
        (start,) = graph.writers[storage]
        if (producer := nodes[start]) is None or producer.op.updates:
            continue
        at = [ref.storage for ref in producer.outputs].index(storage)
        result = producer.outputs[at]
        mapped = map_view(result, source.seen_as(source.spec.broadcast(place.spec.shape)), [place])
        if mapped and _is_as_good(mapped[0], result) and not isinstance(producer.op, RowProgram):
            outputs = (*producer.outputs[:at], *mapped, *producer.outputs[at + 1 :])
            nodes[start], nodes[position] = producer._replace(outputs=outputs), None
    return graph.with_nodes(nodes)


def _is_as_good(new: Ref, old: Ref) -> bool:
    """Whether a kernel that suits the old layout will suit the new: its order, alignment and long runs."""
    a, b = new.spec, old.spec
    if (a.order, a.align) != (b.order, b.align):
        return False
    inner = a.order[-1:] if a.order[-1:] and a.order[-1] in a.moving_dims else ()
    steps = (a.strides[dim] * a.dtype.itemsize for dim in a.moving_dims if dim not in inner)
    return a.strides == b.strides or (
        all(a.strides[dim] == 1 for dim in inner) and not any(step % a.align for step in steps)
    )
