"""The single call that stands for each idiom of `idioms.py`.

The calls are spelled as in PyTorch, whose names cobia's ops have too. So each importer passes its `Library`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from cobia.compiler.idioms import HIDES


class Library(NamedTuple):
    arrays: Any  # It has the names of `torch`,
    functional: Any  # and this those of `torch.nn.functional`.
    broadcast_shapes: Callable[..., Any]
    promote_types: Callable[[Any, Any], Any]


def mask_kind(arrays: Any, mask: Any, queries: int, keys: int) -> str | None:
    """Gives "empty" for a mask that hides nothing, and "causal" for one that hides just the later keys.

    The fastest kernels take no mask, and skip what a causal one hides.
    """
    seen, hidden = (mask, ~mask) if mask.dtype is arrays.bool else (mask == 0, mask <= HIDES)
    if seen.all():
        return "empty"
    is_past = arrays.ones(queries, keys, dtype=arrays.bool, device=mask.device).tril()
    return "causal" if arrays.where(is_past, seen, hidden).all() else None


def _gelu(library: Library, dtype: Any, x: Any, approximate: str) -> Any:
    return library.functional.gelu(x if x.dtype.is_floating_point else x.to(dtype), approximate=approximate)


def _norm(
    library: Library, dtype: Any, x: Any, dims: Sequence[int], eps: Any, is_centered: bool, *parameters: Any
) -> Any:
    dtype = reduce(
        library.promote_types, (each.dtype for each in (x, *parameters) if each is not None), dtype
    )
    last = tuple(range(x.ndim - len(dims), x.ndim))
    rows = x.to(dtype).movedim(tuple(dims), last)
    shape = rows.shape[last[0] :]
    weight, bias = (None if each is None else each.reshape(shape).to(dtype) for each in parameters)
    if is_centered:
        return library.functional.layer_norm(rows, shape, weight, bias, eps).movedim(last, tuple(dims))
    return library.functional.rms_norm(rows, shape, weight, eps).movedim(last, tuple(dims))


def _attention(
    library: Library,
    dtype: Any,
    q: Any,
    k: Any,
    is_transposed: bool,
    v: Any,
    steps: Sequence[Any],
    dropout_p: Any,
    **masking: Any,
) -> Any:
    """masking: `attn_mask` or `is_causal`, in place of any mask among the steps."""
    k = k.mT if is_transposed else k
    scores = _Scores(library, q.to(dtype), k.to(dtype))
    for name, *operands in steps:
        getattr(scores, name)(*operands)
    return scores.attend(v.to(dtype), dropout_p, masking)


class _Scores:
    """`scale * q @ k.mT + bias`, without the product. Its methods are the steps of `idioms.Attention`."""

    def __init__(self, library: Library, q: Any, k: Any) -> None:
        self._library, self._arrays = library, library.arrays
        self._wide = library.promote_types(q.dtype, library.arrays.float32)
        self._batch = library.broadcast_shapes(q.shape[:-2], k.shape[:-2])
        self._q, self._k = (x.expand(*self._batch, -1, -1) for x in (q, k))
        self._next_batch = self._batch  # A reshape waits for a mask: a last one would only spread masks out.
        self._scale: Any = 1.0
        self._bias: Any = None
        self._hidden: Any = None  # Where a fill has replaced the score.
        self._is_finite = False  # Whether any fill is.

    def mul(self, factor: Any) -> None:
        if isinstance(factor, int | float):
            self._scale *= factor
        else:
            self._q = (self._q * factor).to(self._k.dtype)
        if self._bias is not None:
            self._bias = self._bias * factor

    def div(self, divisor: Any) -> None:
        self.mul(1 / divisor)

    def add(self, bias: Any) -> None:
        if isinstance(bias, self._arrays.Tensor):  # A number changes no softmax.
            self._catch_up()
            bias = bias if bias.dtype is self._q.dtype else bias.to(self._wide)
            self._bias = bias if self._bias is None else self._bias + bias

    def fill(self, mask: Any, where_true: bool, value: float) -> None:
        self._catch_up()
        mask = mask if where_true else ~mask
        self._hidden = mask if self._hidden is None else self._hidden | mask
        self._is_finite |= math.isfinite(value)
        if self._bias is None:
            self._bias = self._arrays.zeros((), dtype=self._wide, device=self._q.device)
        self._bias = self._arrays.where(mask, value, self._bias.to(self._wide))

    def reshape(self, shape: Sequence[Any]) -> None:
        matrix = self._q.shape[-2], self._k.shape[-2]
        scores = self._arrays.empty((*self._batch, *matrix), dtype=self._q.dtype, device=self._q.device)
        self._next_batch = scores.view(*shape).shape[:-2]

    def _catch_up(self) -> None:
        if (batch := self._next_batch) is self._batch:
            return
        self._q, self._k = (x.reshape(*batch, *x.shape[-2:]) for x in (self._q, self._k))
        self._bias, self._hidden = (self._rebatched(x, batch) for x in (self._bias, self._hidden))
        self._batch = batch

    def _rebatched(self, x: Any, batch: Sequence[Any]) -> Any:
        if x is None:
            return None
        while x.ndim > 2 and x.shape[0] == 1:
            x = x[0]
        if (count := x.ndim - 2) <= 0 or tuple(self._batch[-count:]) == tuple(batch[-count:]):
            return x  # It broadcasts as before.
        return x.expand(*self._batch, -1, -1).reshape(*batch, *x.shape[-2:])

    def attend(self, v: Any, dropout_p: Any, masking: dict[str, Any]) -> Any:
        q, bias, batch, where = self._q, self._bias, self._next_batch, self._arrays.where
        if self._is_finite:  # A query that sees no key weighs the filled ones alike, and gets no gradient.
            seen, filled = (
                where(each, bias.detach(), -math.inf).amax(-1, True) for each in (~self._hidden, self._hidden)
            )
            q = where(seen < filled, 0, q)
        v = v.expand(*batch, -1, -1).reshape(*self._batch, *v.shape[-2:])
        if bias is not None:
            masking = {"attn_mask": (bias if bias.ndim > 1 else bias.reshape(1, -1)).to(q.device)}
        attend = self._library.functional.scaled_dot_product_attention
        y = attend(q, self._k, v, dropout_p=dropout_p, scale=self._scale, **masking)
        return y.reshape(*batch, *y.shape[-2:])


# By the name of the idiom's class. Each takes a library, the result's dtype, and the idiom's fields.
BUILDERS: dict[str, Callable[..., Any]] = {"Gelu": _gelu, "Norm": _norm, "Attention": _attention}
