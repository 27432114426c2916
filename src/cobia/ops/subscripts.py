"""`tensor[index]`, to read and to assign, where the index holds arrays or lists, of integers or of bool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cobia.core import dispatch, dtypes, indexing
from cobia.core.arrays import Array, Operand, T, public
from cobia.core.errors import ArgumentError, OutOfRangeError
from cobia.core.fast_path import repeatable
from cobia.core.op import require_indices, require_same_dtype
from cobia.core.tensor import Tensor
from cobia.ops.conversion import asarray, delivered
from cobia.ops.indexed import Lookup
from cobia.ops.indexing import Put, Take
from cobia.ops.masks import masked_fill
from cobia.ops.program import Number, spell
from cobia.ops.ragged import nonzero


@repeatable
def take(tensor: Tensor, index: Any) -> Tensor:
    """`tensor[index]`, where the index holds arrays or lists."""
    view, lookup, at, indices = _subscript(tensor, _entries(tensor, index))
    return dispatch.apply(Take(lookup, at, contiguous=False), view, *indices)


@repeatable
def put(tensor: Tensor, index: Any, value: Any) -> None:
    """`tensor[index] = value`, where the index holds arrays or lists."""
    _put(tensor, _entries(tensor, index), value)


def _assign(
    tensor: Tensor, entries: Sequence[Any], value: Operand[Any], reduction: str | None = None
) -> None:
    source: Tensor | Number = value.to(tensor.device) if isinstance(value, Tensor) else value
    arrays = [entry for entry in entries if isinstance(entry, Tensor)]
    if len(arrays) == 1 and _is_mask(arrays[0]) and not reduction and not getattr(source, "ndim", 0):
        # One value for all needs no count of them, so this neither waits for a GPU nor stops `compile`.
        view, kept = _plain_part(tensor, entries)
        (dims,) = (dims for dims, entry in kept if entry is arrays[0])
        masked_fill(view, arrays[0][(..., *[None] * (view.ndim - dims.stop))], source, out=view)
        return
    view, lookup, at, indices = _subscript(tensor, entries)
    if isinstance(source, Tensor):
        dispatch.apply(Put(lookup, at, None, reduction), view, *indices, source, out=view)
    else:
        dispatch.apply(Put(lookup, at, spell(source)), view, *indices, out=view)


_put = public(_assign, "__setitem__")


@public
def index_put(
    input: Array[T],
    indices: Sequence[Array[T]],
    values: Array[T],
    accumulate: bool = False,
    *,
    out: Array[T] | None = None,
) -> T:
    """`input` after `input[indices] = values` or, with `accumulate`, with each value added, repeats too."""
    if not indices:
        raise ArgumentError("indices must hold at least one array")
    dispatch.require_one_device([tensor.spec for tensor in (input, values)])
    require_same_dtype(input=input.spec, values=values.spec)
    result = input if out is input else input.clone()
    _assign(result, _entries(input, tuple(indices)), values, "sum" if accumulate else None)
    return result if out is input else delivered(result, out)


def _entries(tensor: Tensor, index: Any) -> list[Any]:
    """The entries of an index, with tensors for its arrays and lists."""
    given = index if isinstance(index, tuple) else (index,)
    return [_index_array(item, tensor) if indexing.is_array(item) else item for item in given]


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype is dtypes.bool


def _plain_part(tensor: Tensor, entries: Sequence[Any]) -> tuple[Tensor, list[tuple[range, Any]]]:
    """The view that an index picks but for its arrays, and the dimensions that each entry has in that."""
    counts = [entry.ndim if _is_mask(entry) else 1 for entry in entries]
    used = sum(n for n, entry in zip(counts, entries, strict=True) if entry is not None and entry is not ...)
    view: list[Any] = []
    kept: list[tuple[range, Any]] = []
    dim = 0
    for count, entry in zip(counts, entries, strict=True):
        count = max(tensor.ndim - used, 0) if entry is ... else count
        if isinstance(entry, Tensor):
            view += [slice(None)] * count or [None]  # A mask with no dimensions picks from a new one.
            count = count or 1
        else:
            view.append(entry)
        if count and (entry is None or entry is ... or isinstance(entry, slice | Tensor)):
            kept.append((range(dim, dim := dim + count), entry))
    picked = tensor[tuple(view)]
    for dims, entry in kept:
        if _is_mask(entry) and (entry.shape or (1,)) != (shape := picked.shape[dims.start : dims.stop]):
            raise OutOfRangeError(
                f"a mask of shape {entry.shape} does not match the sizes {shape} that it indexes"
            )
    return picked, kept


def _subscript(tensor: Tensor, entries: Sequence[Any]) -> tuple[Tensor, Lookup, int, list[Tensor]]:
    """The view that the plain part of an index picks, and the arguments of `Take` for the rest."""
    # As in PyTorch, integers go first, and so never keep two arrays apart.
    view, kept = _plain_part(tensor, entries)
    dims: list[int] = []
    indices: list[Tensor] = []
    ranks: list[int | None] = []  # For each dimension of the view: its index array's.
    for own, entry in kept:
        if isinstance(entry, Tensor):
            arrays = nonzero(entry, as_tuple=True) if _is_mask(entry) else (entry,)
            dims, indices = [*dims, *own], [*indices, *arrays]
            ranks += [each.ndim for each in arrays if each.ndim]
        else:
            ranks += [None] * len(own)
    if len({each.dtype for each in indices}) > 1:
        indices = [each.to(dtypes.int64) for each in indices]
    places = [place for place, rank in enumerate(ranks) if rank]
    together = places and places[-1] - places[0] < len(places)
    return view, Lookup(tuple(dims), wraps=True), places[0] if together else 0, indices


def _index_array(item: Any, tensor: Tensor) -> Tensor:
    listed = isinstance(item, list | range)
    index = asarray(item, None if not listed or item else dtypes.int64, tensor.device)
    if index.dtype is not dtypes.bool:
        require_indices("indices", index.spec)
    return index
