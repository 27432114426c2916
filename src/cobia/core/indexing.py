"""The views that indexing, `reshape` and `expand` ask for, worked out on specs."""

from __future__ import annotations

from math import prod
from typing import Any

from cobia.core.arguments import as_int
from cobia.core.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from cobia.core.layout import MAX_DIMS, Shape, Spec, require_ndim

_BOUNDS = frozenset([int, type(None)])


def is_array(item: Any) -> bool:
    """Whether an entry of an index picks by its elements. A tensor always does, so it is never read."""
    if type(item) in (int, slice):
        return False
    return isinstance(item, list | range) or hasattr(item, "spec") or getattr(item, "ndim", 0) > 0


def holds_arrays(index: Any) -> bool:
    return any(map(is_array, index)) if isinstance(index, tuple) else is_array(index)


def describe(values: tuple[Any, ...], tokens: list[Any]) -> bool:
    """Add a shape or an index to a key. False if it holds more than integers, slices, None and `...`."""
    for value in values:
        kind = type(value)
        if kind is int or value is None or value is ...:
            tokens.append(value)
        elif kind is slice:
            start, stop, step = value.start, value.stop, value.step
            if not (type(start) in _BOUNDS and type(stop) in _BOUNDS and type(step) in _BOUNDS):
                return False
            tokens.append((start, stop, step))
        elif kind is tuple and len(tokens) < MAX_DIMS:
            tokens += kind, len(value)
            if not describe(value, tokens):
                return False
        else:
            return False
    return True


def spell_out(index: Any, ndim: int) -> list[Any]:
    """An index with one entry for each dimension, besides the `None`s."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise OutOfRangeError("an index can hold only one ellipsis")
    used = sum(item is not None for item in items) - len(ellipses)
    if used > ndim:
        raise OutOfRangeError(f"{used} indices are too many for a tensor with {ndim} dimensions")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * (ndim - used)
    return items


def select(spec: Spec, index: Any) -> tuple[Spec, int]:
    """The view that integers, slices, `None` and `...` pick, and its offset in elements."""
    shape, strides, offset = [], [], 0
    dims = enumerate(zip(spec.shape, spec.strides, strict=True))
    for item in spell_out(index, spec.ndim):
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        dim, (size, stride) = next(dims)
        if isinstance(item, slice):
            picked = _slice(item, size)
            shape.append(len(picked))
            strides.append(stride * picked.step)
            offset += stride * picked.start
        else:
            position = as_int(item, "an index that is not a slice, an array, a list, None or ...")
            if not -size <= position < size:
                raise OutOfRangeError(f"index {position} is out of range for dimension {dim} of size {size}")
            offset += stride * (position % size)
    return spec.view(shape, strides), 0 if 0 in shape else offset


def _slice(item: slice, size: int) -> range:
    try:
        return range(size)[item]
    except TypeError:
        raise ArgumentTypeError(f"a slice must be made of integers, got {item}") from None
    except ValueError:
        raise ArgumentError("a slice's step must not be zero") from None


def resolve_shape(spec: Spec, shape: Shape) -> Shape:
    """The target of a reshape, with its -1 filled in."""
    require_ndim(len(shape))
    known = prod(size for size in shape if size != -1)
    if shape.count(-1) == 1 and known > 0:
        resolved = tuple(spec.numel // known if size == -1 else size for size in shape)
    else:
        resolved = shape
    if prod(resolved) != spec.numel or any(size < 0 for size in resolved):
        raise ArgumentError(f"reshape: cannot turn shape {spec.shape} into {shape}")
    return resolved


def expand(spec: Spec, sizes: Shape) -> Spec:
    added = len(sizes) - spec.ndim
    if added >= 0:
        pairs = list(zip(spec.shape, sizes[added:], strict=True))
        shape = (*sizes[:added], *(old if new == -1 else new for old, new in pairs))
        if all(old == 1 or new in (old, -1) for old, new in pairs) and all(size >= 0 for size in shape):
            return spec.broadcast(shape)
    raise ArgumentError(f"cannot expand shape {spec.shape} to {sizes}")
