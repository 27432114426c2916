"""Which nodes of a graph cobia runs, on which device, and in which groups."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from cobia.interop.torch import TORCH_DTYPES
from cobia.torch.lowerings import TABLE
from cobia.torch.nodes import SCALARS, base_of, is_tensor, tensors_of, traced

aten = torch.ops.aten

# PyTorch's part by nature, and so no fall-back: reading a value, checking one, and moving one to a device.
_HOST_WORK = {
    aten._local_scalar_dense, aten._assert_async, aten._assert_scalar, aten.sym_constrain_range,
    aten.sym_constrain_range_for_size, aten.sym_stride, aten.sym_storage_offset,
    aten.sym_size, aten.sym_numel,
}  # fmt: skip
_TRANSFERS = (aten._to_copy.default, aten.copy.default, aten.copy_.default)
_ADDRESS_BY_STRIDES = (aten.as_strided.default, aten.as_strided_scatter.default)


class Left(NamedTuple):
    """A node that PyTorch runs. It has a reason if it is an op that cobia might have run."""

    reason: str | None = None


Place = Any  # A `torch.device`, `Left`, or None for arithmetic on sizes, which any group can do.


class Group(NamedTuple):
    """Nodes that cobia compiles together, or one that PyTorch runs with those that pick its results."""

    place: Place
    nodes: list[fx.Node]


def place_nodes(graph: fx.Graph) -> dict[fx.Node, Place]:
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    gpus = _constants_for_gpus(graph)
    places: dict[fx.Node, Place] = {}
    for node in nodes:
        if node.target is operator.getitem and node.args[0] in places:
            places[node] = places[node.args[0]]
        else:
            places[node] = _place(node, gpus)
    return places


def _place(node: fx.Node, moved: Mapping[fx.Node, Any]) -> Place:
    operands = [
        (fake, moved.get(each, fake.device))
        for each in (node, *node.all_input_nodes)
        for fake in tensors_of(each)
    ]
    if node.meta.get("draws_seeds"):
        return Left()
    if not operands and isinstance(traced(node), SCALARS):
        return None
    is_host_work = getattr(node.target, "overloadpacket", None) in _HOST_WORK
    if node.target not in TABLE:
        return Left(None if is_host_work else "cobia has no such op")
    if reason := next(filter(None, (why_unreadable(fake) for fake, _ in operands)), None):
        return Left(None if is_host_work else reason)
    device = operands[0][1]
    # As in PyTorch, an operand with no dimensions may be on the CPU.
    if any(other != device and (fake.ndim or other.type != "cpu") for fake, other in operands):
        return Left(None if node.target in _TRANSFERS else "its operands are on several devices")
    return device


def why_unreadable(fake: Any) -> str | None:
    if fake.dtype not in TORCH_DTYPES.values():
        return f"cobia has no dtype {fake.dtype}"
    if fake.device.type not in ("cpu", "cuda"):
        return f"an operand is on {fake.device}"
    if fake.layout is not torch.strided or fake.is_nested or fake.is_neg():
        return "an operand is no plain strided tensor"
    return None


def _constants_for_gpus(graph: fx.Graph) -> dict[fx.Node, Any]:
    """Those CPU values that depend on no input and are used on one GPU alone. They are made there."""
    constant: set[fx.Node] = set()
    for node in graph.nodes:
        is_ours = node.op == "get_attr" or (node.target in TABLE and not node.meta.get("draws_seeds"))
        is_plain = is_ours and is_tensor(node) and not why_unreadable(traced(node))
        if is_plain and all(each in constant or not tensors_of(each) for each in node.all_input_nodes):
            constant.add(node)
    moved: dict[fx.Node, Any] = {}
    for node in reversed(graph.nodes):
        if node in constant and traced(node).device.type == "cpu":
            devices = {
                moved.get(user, traced(user).device) if user.target in TABLE and is_tensor(user) else None
                for user in node.users
            }
            if len(devices) == 1 and (device := devices.pop()) and device.type == "cuda":
                moved[node] = device
    return moved


def group_nodes(nodes: Sequence[fx.Node], places: Mapping[fx.Node, Place]) -> list[Group]:
    """In order, except that a node which does not depend on the last group goes before it, and cuts none."""
    groups: list[Group] = []
    group_of: dict[fx.Node, Group] = {}
    has_written = False
    for node in nodes:
        place, last = places[node], groups[-1] if groups else None
        is_open = last is not None and not isinstance(last.place, Left)
        if node.target is operator.getitem and node.args[0] in group_of:
            group = group_of[node.args[0]]
        elif last and is_open and (place is None or place == last.place):
            group = last
        elif last and is_open and not has_written and _is_independent(node, last, group_of):
            group = groups[-2] if len(groups) > 1 else last
            if isinstance(place, Left) or group.place != place:
                groups.insert(-1, group := Group(place, []))
        else:
            groups.append(group := Group(Left() if place is None else place, []))
        group.nodes.append(node)
        group_of[node] = group
        has_written |= is_write(node)
    return groups


def _is_independent(node: fx.Node, group: Group, group_of: Mapping[fx.Node, Group]) -> bool:
    return not is_write(node) and all(group_of.get(each) is not group for each in node.all_input_nodes)


def is_write(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def needs_traced_strides(graph: fx.Graph) -> set[fx.Node]:
    """The values that PyTorch's ops read, or that are read by their strides."""
    places = place_nodes(graph)
    readers = [node for node in places if isinstance(places[node], Left) or addresses_by_strides(node)]
    return {base_of(each) for node in readers for each in node.all_input_nodes}


def addresses_by_strides(node: fx.Node) -> bool:
    return node.target in _ADDRESS_BY_STRIDES
