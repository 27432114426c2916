"""Nested dicts, lists and tuples, as their leaves and a hashable structure."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from cobia.core.errors import ArgumentError


class Branch(NamedTuple):
    kind: type
    keys: tuple[Any, ...] | None  # Only a dict has them.
    children: tuple[Structure, ...]


Structure = Branch | None  # None stands for a leaf.


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


def _flatten(tree: Any, leaves: list[Any]) -> Structure:
    if isinstance(tree, tuple | list):
        return Branch(type(tree), None, tuple([_flatten(child, leaves) for child in tree]))
    if isinstance(tree, dict):
        return Branch(type(tree), tuple(tree), tuple([_flatten(child, leaves) for child in tree.values()]))
    leaves.append(tree)
    return None


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, branches = structure
    children = [_unflatten(branch, leaves) for branch in branches]
    if keys is not None:
        mapping = kind()
        mapping.update(dict(zip(keys, children, strict=True)))
        return mapping
    return kind(*children) if hasattr(kind, "_fields") else kind(children)


def leaves_like(structure: Structure, tree: Any, name: str) -> list[Any]:
    """The leaves of `tree`, which must be nested as `structure` is. The order of a dict's keys may differ."""
    if structure is None:
        return [tree]
    _, keys, branches = structure
    if keys is None:
        fits = isinstance(tree, tuple | list) and len(tree) == len(branches)
        expected = f"a sequence of {len(branches)}"
    else:
        fits = isinstance(tree, dict) and set(tree) == set(keys)
        expected = f"a dict with the keys {list(keys)}"
    if not fits:
        raise ArgumentError(f"{name} must be {expected}, to match the function's result")
    pairs = zip(keys or range(len(branches)), branches, strict=True)
    return [leaf for key, branch in pairs for leaf in leaves_like(branch, tree[key], f"{name}[{key!r}]")]
