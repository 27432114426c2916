"""Rewrites of a few nodes, done once for all the layers that have the same ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache, wraps
from typing import Any, TypeVar, cast

from cobia.compiler.graph import Kind, Node, Ref, Storage

Rewrite = TypeVar("Rewrite", bound=Callable[..., Node | None])


def memoized(rewrite: Rewrite) -> Rewrite:
    """Its arguments are nodes and plain values. It may compare storages, but not look into or make any.

    The cache sees each storage as its position among the arguments, and so holds no memory.
    """
    cached = lru_cache(1024)(rewrite)

    @wraps(rewrite)
    def on_any_storages(*arguments: Any) -> Node | None:
        ours: dict[Storage, Storage] = {}

        def stand_in(storage: Storage) -> Storage:
            return ours.get(storage) or ours.setdefault(storage, _stand_in(len(ours)))

        node = cached(*[_renamed(each, stand_in) if type(each) is Node else each for each in arguments])
        return node and _renamed(node, dict(zip(ours.values(), ours, strict=True)).__getitem__)

    return cast(Rewrite, on_any_storages)


@cache
def _stand_in(position: int) -> Storage:
    return Storage(Kind.TEMPORARY)


def _renamed(node: Node, rename: Callable[[Storage], Storage]) -> Node:
    op, inputs, outputs, options = node
    return Node(
        op,
        tuple([Ref(rename(storage), spec, offset, version) for storage, spec, offset, version in inputs]),
        tuple([Ref(rename(storage), spec, offset, version) for storage, spec, offset, version in outputs]),
        options,
    )
