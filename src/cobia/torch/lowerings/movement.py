"""Views, copies, new tensors and indexing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cobia as cb
from cobia.core import dispatch
from cobia.core.errors import ArgumentError, TraceError
from cobia.core.layout import broadcast_shapes
from cobia.core.tensor import Tensor
from cobia.ops.conversion import filled
from cobia.ops.creation import uninitialized
from cobia.ops.indexed import Lookup
from cobia.ops.indexing import Put
from cobia.torch.lowerings.table import Context, lower
from cobia.torch.residuals import backward_of, gradients

Ints = Sequence[int]

# Views

lower("view _unsafe_view")(lambda x, shape: x.reshape(tuple(shape)))
lower("permute")(lambda x, dims: x.permute(tuple(dims)))
lower("transpose.int")(lambda x, a, b: x.transpose(a, b) if x.ndim else x)
lower("t")(Tensor.t)
lower("expand")(lambda x, shape, implicit=False: x.expand(tuple(shape)))
lower("squeeze squeeze.dim squeeze.dims")(Tensor.squeeze)
lower("unsqueeze")(Tensor.unsqueeze)
lower("split.Tensor split_with_sizes")(cb.split)
lower("unbind.int")(lambda x, dim=0: x.unbind(dim))
lower("sym_size.int")(lambda x, dim: x.shape[dim])
lower("_assert_tensor_metadata")(lambda *_, **__: None)  # Tracing has checked it.


@lower("slice.Tensor")
def _slice(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))]


@lower("select.int")
def _select(x: Tensor, dim: int, index: int) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), index)]


@lower("diagonal")
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    shape, strides = (*x.shape[:-2], min(x.shape[-2:])), (*x.strides[:-2], sum(x.strides[-2:]))
    return x.view_as(x.spec.view(shape, strides))


@lower("unfold")
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x.expand(size)
    shape, strides = [*x.shape, size], [*x.strides, x.strides[dim]]
    dim %= x.ndim
    shape[dim], strides[dim] = (shape[dim] - size) // step + 1, strides[dim] * step
    return x.view_as(x.spec.view(shape, strides))


@lower("as_strided")
def _as_strided(
    x: Tensor, shape: Ints, strides: Ints, offset: int | None = None, *, context: Context
) -> Tensor:
    """The interpreter has given `x` the strides that PyTorch traced."""
    if offset is not None and context.storage_offset is None:
        raise ArgumentError("its offset counts from the start of a storage that only PyTorch knows")
    view = x.view_as(
        x.spec.view(shape, strides), 0 if offset is None else offset - (context.storage_offset or 0)
    )
    end = view.address + view.spec.extent[1] - x.buffer.address
    if view.numel() and end > x.buffer.nbytes:
        raise ArgumentError("it reaches past its operand, into a storage that only PyTorch knows")
    return view


# Copies

lower("alias detach clone lift_fresh_copy _to_copy prims::convert_element_type")(lambda x, *_, **__: x)
lower("copy")(lambda x, source, non_blocking=False: source.expand(x.shape))
lower("copy_")(lambda x, source, non_blocking=False: x.copy_(source))
lower("cat")(cb.cat)
lower("flip")(cb.flip)
lower("roll")(cb.roll)
lower("repeat")(cb.tile)
lower("tril")(cb.tril)
lower("triu")(cb.triu)
lower("im2col")(cb.unfold)
lower("col2im")(cb.fold)
lower("constant_pad_nd")(lambda x, widths, value=0: cb.pad(x, widths, value=value) if any(widths) else x)


def _with_view_replaced(
    view: Callable[..., Tensor], x: Tensor, source: Tensor, *args: Any, context: Context
) -> Tensor:
    result = x if context.in_place else x.clone()
    view(result, *args).copy_(source)
    return result


lower("slice_scatter")(partial(_with_view_replaced, _slice))
lower("select_scatter")(partial(_with_view_replaced, _select))
lower("diagonal_scatter")(partial(_with_view_replaced, _diagonal))


@lower("as_strided_scatter")
def _as_strided_scatter(x: Tensor, source: Tensor, *view: Any, context: Context) -> Tensor:
    if not x.spec.is_dense or context.storage_offset != 0:
        raise ArgumentError("its operand is a part of a storage that only PyTorch knows")
    return _with_view_replaced(partial(_as_strided, context=context), x, source, *view, context=context)


for _kind, _mode in {"reflection": "reflect", "replication": "replicate"}.items():
    for _rank in (1, 2, 3):
        lower(f"{_kind}_pad{_rank}d")(partial(cb.pad, mode=_mode))
        lower(f"{_kind}_pad{_rank}d_backward")(backward_of(partial(cb.pad, mode=_mode)))

# New tensors

lower("empty.memory_format empty_strided empty_permuted")(
    lambda shape, *_, context, **__: uninitialized(context.spec(shape))
)
lower("new_empty_strided")(lambda x, shape, *_, context, **__: uninitialized(context.spec(shape)))
lower("full")(lambda shape, value, *, context, **_: _full(shape, value, context))
lower("full_like")(lambda x, value, *, context, **_: _full(x.shape, value, context))
lower("scalar_tensor")(lambda value, *, context, **_: _full((), value, context))


def _full(shape: Ints, value: Any, context: Context) -> Tensor:
    """One value, broadcast: it then has no layout for what reads it to follow."""
    return filled(context.spec(()), value).expand(shape)


@lower("arange arange.start arange.start_step")
def _arange(*bounds: float, context: Context, **_: Any) -> Tensor:
    return cb.arange(*bounds, dtype=context.dtype, device=context.device)


# Indexing

lower("index_select")(cb.index_select)
lower("gather")(lambda x, dim, index, sparse_grad=False: cb.gather(x, dim, index))
lower("scatter.src scatter.value")(cb.scatter)
lower("scatter_add")(cb.scatter_add)
lower("scatter_reduce.two")(cb.scatter_reduce)
lower("index_add")(cb.index_add)
lower("index_copy")(cb.index_copy)
lower("embedding")(lambda weight, indices, *_: cb.embedding(indices, weight))
lower("repeat_interleave.Tensor")(cb.repeat_interleave)


@lower("index.Tensor _unsafe_index.Tensor")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[_subscript(indices)]


@lower("index_put _unsafe_index_put")
def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    arrays = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype is cb.bool for index in arrays.values()) and not accumulate:
        result = x.clone()
        try:
            result[_subscript(indices)] = values.squeeze() if values.numel() == 1 else values
        except TraceError:
            raise ArgumentError("how many elements it writes depends on data") from None
        return result
    # One op, and no copy and write, so that the compiler can do it in place.
    dims = tuple(arrays)
    at = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    op = Put(Lookup(dims, wraps=True), at, reduction="sum" if accumulate else None)
    return dispatch.apply(
        op, x, *(index.long() if len(dims) > 1 else index for index in arrays.values()), values
    )


def _subscript(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@lower("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = (each.expand(broadcast_shapes(x.shape, mask.shape)) for each in (x, mask))
    ranks = cb.cumsum(mask.reshape(-1), 0).reshape(mask.shape)
    return cb.where(mask, source.reshape(-1)[(ranks - 1) * mask], x)


@lower("masked_scatter_backward")
def _masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Ints) -> Any:
    return gradients(partial(_masked_scatter, grad, mask), [uninitialized(grad.spec.fresh(shape))], grad)[0]


@lower("embedding_dense_backward")
def _embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Any:
    weight = uninitialized(grad.spec.fresh((rows, grad.shape[-1])))
    lookup = partial(cb.embedding, indices, padding_idx=None if padding < 0 else padding)
    (gradient,) = gradients(lookup, [weight], grad)
    if not by_frequency:
        return gradient
    indices = indices.reshape(-1).long()
    counts = cb.index_add(filled(indices.spec.fresh((rows,)), 0), 0, indices, filled(indices.spec, 1))
    return gradient / counts.clamp(1)[:, None]
