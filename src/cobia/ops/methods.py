"""The ops as methods of `Tensor`, where PyTorch has them.

`Tensor` lies below the ops, so only type checkers see it inherit from `Methods`.
At run time, `install` hands them over.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias, cast

from cobia.core import dtypes
from cobia.core.arguments import as_dim, as_int, varargs
from cobia.core.arrays import Array, Operand
from cobia.core.errors import ArgumentError
from cobia.core.fast_path import passed_on, repeatable
from cobia.core.tensor import Tensor
from cobia.ops import (
    activations,
    binary,
    indexing,
    masks,
    movement,
    order,
    products,
    ragged,
    reduce,
    scan,
    subscripts,
    unary,
)
from cobia.ops import softmax as softmaxes
from cobia.ops.conversion import asarray
from cobia.ops.creation import arange

P = ParamSpec("P")
Method: TypeAlias = Callable[Concatenate[Any, P], Tensor]


def _method(function: Callable[Concatenate[Any, P], Any]) -> Method[P]:
    """The function itself. Its first array is then a `Tensor`, and so its result is one too."""
    return function


def _with_in_place(function: Callable[Concatenate[Any, P], Any]) -> tuple[Method[P], Method[P]]:
    def in_place(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return cast(Any, function)(self, *args, **kwargs, out=self)

    in_place.__name__ = in_place.__qualname__ = f"{function.__name__}_"
    in_place.__doc__ = f"`{function.__name__}`, in place."
    return function, cast(Any, repeatable(in_place, function.__name__, passed_on(function)))


def _cast(dtype: dtypes.DType) -> Method[[]]:
    return lambda self: self.to(dtype)


class Methods:
    def where(self: Any, condition: Array[Any], other: Operand[Any]) -> Tensor:
        """This tensor where `condition` holds, and `other` elsewhere."""
        return binary.where(asarray(condition), self, other)

    def flip(self: Any, *each: Any, dims: Any = None) -> Tensor:
        """A copy, reversed along these dimensions."""
        return cast(Tensor, movement.flip(self, varargs(each, "dims") if dims is None else dims))

    def tile(self: Any, *each: Any, dims: Any = None) -> Tensor:
        """So many copies side by side along each of the last dimensions."""
        return cast(Tensor, movement.tile(self, varargs(each, "dims") if dims is None else dims))

    def split(
        self: Any, split_size: builtins.int | Sequence[builtins.int], dim: builtins.int = 0
    ) -> tuple[Tensor, ...]:
        """Views along `dim`: of the given sizes, or all of one size but for a shorter last one."""
        return movement.split(self, split_size, dim)

    def repeat(self: Any, *repeats: Any) -> Tensor:
        """`tile`, with a number for every dimension."""
        if len(counts := varargs(repeats, "repeats")) < self.ndim:
            raise ArgumentError(f"repeat: {counts} has no number for each of the {self.ndim} dimensions")
        return cast(Tensor, movement.tile(self, counts))

    def unfold(self: Any, dimension: builtins.int, size: builtins.int, step: builtins.int) -> Tensor:
        """Copies of windows of `size` along `dimension`, `step` apart. Each lies along a new last one."""
        dim, size, step = as_dim(dimension, self.ndim), as_int(size, "size"), as_int(step, "step")
        rows: Tensor = self if self.ndim else self[None]
        length = rows.shape[dim]
        if not 0 <= size <= length or step < 1:
            raise ArgumentError(
                f"unfold: cannot cut windows of {size}, {step} apart, from a length of {length}"
            )
        places = arange(length, device=rows.device)
        windows = places.view_as(places.spec.view(((length - size) // step + 1, size), (step, 1)))
        return rows[(*[slice(None)] * dim, windows if self.ndim else windows[0])].movedim(
            dim + bool(self.ndim), -1
        )

    prelu = _method(activations.prelu)
    relu, relu_ = _with_in_place(activations.relu)
    abs, abs_ = _with_in_place(unary.abs)
    acos, acos_ = _with_in_place(unary.acos)
    acosh, acosh_ = _with_in_place(unary.acosh)
    asin, asin_ = _with_in_place(unary.asin)
    asinh, asinh_ = _with_in_place(unary.asinh)
    atan, atan_ = _with_in_place(unary.atan)
    atanh, atanh_ = _with_in_place(unary.atanh)
    bitwise_not, bitwise_not_ = _with_in_place(unary.bitwise_not)
    ceil, ceil_ = _with_in_place(unary.ceil)
    cos, cos_ = _with_in_place(unary.cos)
    cosh, cosh_ = _with_in_place(unary.cosh)
    erf, erf_ = _with_in_place(unary.erf)
    erfinv, erfinv_ = _with_in_place(unary.erfinv)
    exp, exp_ = _with_in_place(unary.exp)
    expm1, expm1_ = _with_in_place(unary.expm1)
    floor, floor_ = _with_in_place(unary.floor)
    isfinite = _method(unary.isfinite)
    isinf = _method(unary.isinf)
    isnan = _method(unary.isnan)
    log, log_ = _with_in_place(unary.log)
    log10, log10_ = _with_in_place(unary.log10)
    log1p, log1p_ = _with_in_place(unary.log1p)
    log2, log2_ = _with_in_place(unary.log2)
    logical_not, logical_not_ = _with_in_place(unary.logical_not)
    nan_to_num, nan_to_num_ = _with_in_place(unary.nan_to_num)
    neg, neg_ = _with_in_place(unary.neg)
    reciprocal, reciprocal_ = _with_in_place(unary.reciprocal)
    round, round_ = _with_in_place(unary.round)
    rsqrt, rsqrt_ = _with_in_place(unary.rsqrt)
    sigmoid, sigmoid_ = _with_in_place(unary.sigmoid)
    sign, sign_ = _with_in_place(unary.sign)
    sin, sin_ = _with_in_place(unary.sin)
    sinh, sinh_ = _with_in_place(unary.sinh)
    sqrt, sqrt_ = _with_in_place(unary.sqrt)
    square, square_ = _with_in_place(unary.square)
    tan, tan_ = _with_in_place(unary.tan)
    tanh, tanh_ = _with_in_place(unary.tanh)
    trunc, trunc_ = _with_in_place(unary.trunc)
    add, add_ = _with_in_place(binary.add)
    atan2, atan2_ = _with_in_place(binary.atan2)
    bitwise_and, bitwise_and_ = _with_in_place(binary.bitwise_and)
    bitwise_left_shift, bitwise_left_shift_ = _with_in_place(binary.bitwise_left_shift)
    bitwise_or, bitwise_or_ = _with_in_place(binary.bitwise_or)
    bitwise_right_shift, bitwise_right_shift_ = _with_in_place(binary.bitwise_right_shift)
    bitwise_xor, bitwise_xor_ = _with_in_place(binary.bitwise_xor)
    clamp, clamp_ = _with_in_place(binary.clamp)
    div, div_ = _with_in_place(binary.div)
    eq, eq_ = _with_in_place(binary.eq)
    floor_divide, floor_divide_ = _with_in_place(binary.floor_divide)
    fmod, fmod_ = _with_in_place(binary.fmod)
    ge, ge_ = _with_in_place(binary.ge)
    gt, gt_ = _with_in_place(binary.gt)
    le, le_ = _with_in_place(binary.le)
    lerp, lerp_ = _with_in_place(binary.lerp)
    logical_and, logical_and_ = _with_in_place(binary.logical_and)
    logical_or, logical_or_ = _with_in_place(binary.logical_or)
    logical_xor, logical_xor_ = _with_in_place(binary.logical_xor)
    lt, lt_ = _with_in_place(binary.lt)
    maximum = _method(binary.maximum)
    minimum = _method(binary.minimum)
    mul, mul_ = _with_in_place(binary.mul)
    ne, ne_ = _with_in_place(binary.ne)
    pow, pow_ = _with_in_place(binary.pow)
    remainder, remainder_ = _with_in_place(binary.remainder)
    sub, sub_ = _with_in_place(binary.sub)
    gather = _method(indexing.gather)
    index_add, index_add_ = _with_in_place(indexing.index_add)
    index_copy, index_copy_ = _with_in_place(indexing.index_copy)
    index_select = _method(indexing.index_select)
    scatter, scatter_ = _with_in_place(indexing.scatter)
    scatter_add, scatter_add_ = _with_in_place(indexing.scatter_add)
    scatter_reduce, scatter_reduce_ = _with_in_place(indexing.scatter_reduce)
    masked_fill, masked_fill_ = _with_in_place(masks.masked_fill)
    tril, tril_ = _with_in_place(masks.tril)
    triu, triu_ = _with_in_place(masks.triu)
    chunk = movement.chunk
    roll = _method(movement.roll)
    argsort = _method(order.argsort)
    max = order.max
    min = order.min
    sort = order.sort
    topk = order.topk
    addmm, addmm_ = _with_in_place(products.addmm)
    baddbmm, baddbmm_ = _with_in_place(products.baddbmm)
    bmm = _method(products.bmm)
    matmul = _method(products.matmul)
    nonzero = ragged.nonzero
    repeat_interleave = _method(ragged.repeat_interleave)
    all = _method(reduce.all)
    amax = _method(reduce.amax)
    amin = _method(reduce.amin)
    any = _method(reduce.any)
    argmax = _method(reduce.argmax)
    argmin = _method(reduce.argmin)
    logsumexp = _method(reduce.logsumexp)
    mean = _method(reduce.mean)
    norm = _method(reduce.norm)
    prod = _method(reduce.prod)
    std = _method(reduce.std)
    sum = _method(reduce.sum)
    var = _method(reduce.var)
    cumprod, cumprod_ = _with_in_place(scan.cumprod)
    cumsum, cumsum_ = _with_in_place(scan.cumsum)
    multinomial = _method(scan.multinomial)
    log_softmax = _method(softmaxes.log_softmax)
    softmax = _method(softmaxes.softmax)
    index_put, index_put_ = _with_in_place(subscripts.index_put)

    float, double, half, bfloat16 = map(
        _cast, (dtypes.float32, dtypes.float64, dtypes.float16, dtypes.bfloat16)
    )
    char, short, int, long = map(_cast, (dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64))
    byte, bool = map(_cast, (dtypes.uint8, dtypes.bool))


def install() -> None:
    for name, method in vars(Methods).items():
        if not name.startswith("_"):
            setattr(Tensor, name, method)
