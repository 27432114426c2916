"""Matrix products, by BLAS."""

from __future__ import annotations

from functools import partial

import numpy as np

from cobia.core.host import NDArray
from cobia.cpu.registry import Call, bind, store, widened
from cobia.ops.products import Matmul


@bind.register
def _matmul(op: Matmul, a: NDArray, b: NDArray, out: NDArray) -> Call:
    is_ready = out.dtype in (np.float32, np.float64) and a.dtype == b.dtype == out.dtype
    if (
        is_ready
        and b.ndim == 2
        and a.size
        and a.flags.c_contiguous
        and out.flags.c_contiguous
        and _suits_blas(b)
    ):
        return partial(np.matmul, a.reshape(-1, b.shape[0]), b, out.reshape(-1, b.shape[1]))
    return partial(_multiply_any, a, b, out)


def _multiply_any(a: NDArray, b: NDArray, out: NDArray) -> None:
    a, b = widened(a), widened(b)
    if b.ndim == 2 and a.size and out.flags.c_contiguous:  # One tall product beats many short ones.
        a, out = a.reshape(-1, b.shape[0]), out.reshape(-1, b.shape[1])
    multiply(a, b, out)


def multiply(a: NDArray, b: NDArray, out: NDArray) -> None:
    a, b = _for_blas(a), _for_blas(b)
    if out.dtype == a.dtype and _suits_blas(out):
        np.matmul(a, b, out=out)
    else:
        store(out, a @ b)


def _suits_blas(matrices: NDArray) -> bool:
    """NumPy takes a loop that is a hundred times slower for the strides that BLAS cannot take."""
    first: NDArray = matrices[(slice(1),) * (matrices.ndim - 2)]
    return first.flags.c_contiguous or first.flags.f_contiguous


def _for_blas(matrices: NDArray) -> NDArray:
    return matrices if _suits_blas(matrices) else np.ascontiguousarray(matrices)
