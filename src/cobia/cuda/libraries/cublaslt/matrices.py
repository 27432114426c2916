"""From strides to column-major matrices.

cuBLASLt is column-major. A row-major operand is its own transpose in those terms, and a row-major result
comes from computing d.T = b.T @ a.T: the library's row-order option would rule out the bias epilogue.
"""

from __future__ import annotations

from typing import NamedTuple

from cobia.core.errors import ArgumentError
from cobia.core.layout import MAX_ALIGN, Spec, alignment
from cobia.cuda.libraries.cublaslt.api import DATA_TYPES

_INT32_MAX = 2**31 - 1


class Matrix(NamedTuple):
    """A batch of column-major matrices as they lie in memory. The product may read them transposed."""

    rows: int
    columns: int
    leading: int
    batch_stride: int
    align: int  # Of every column, in bytes.
    transposed: bool


def _matrix(spec: Spec, transposed: bool) -> Matrix | None:
    """`spec`, or its transpose, as column-major matrices, if its strides allow that."""
    inner, outer = (2, 1) if transposed else (1, 2)
    rows, columns = spec.shape[inner], spec.shape[outer]
    leading = spec.strides[outer] if columns > 1 else rows
    batch_stride = spec.strides[0] if spec.shape[0] > 1 else 0
    if (rows > 1 and spec.strides[inner] != 1) or not rows <= leading <= _INT32_MAX or batch_stride < 0:
        return None
    align = alignment(spec.align | (leading | batch_stride) * spec.dtype.itemsize)
    return Matrix(rows, columns, leading, batch_stride, align, transposed)


def _readings(name: str, spec: Spec) -> list[Matrix]:
    """The ways to see `spec` as matrices. A vector has two, and the one with a long column aligns better."""
    found = [matrix for transposed in (True, False) if (matrix := _matrix(spec, transposed))]
    if not found:
        raise ArgumentError(
            f"cuBLASLt needs row- or column-major matrices with a leading dimension under 2^31 and no "
            f"negative stride, but {name} has shape {spec.shape} and strides {spec.strides}"
        )
    return sorted(found, key=lambda matrix: matrix.rows == 1)


def validate(a: Spec, b: Spec, d: Spec, bias: Spec | None, addend: Spec | None) -> None:
    matrices = [a, b, d, addend or d]
    wide = a.dtype is b.dtype and d.dtype is a.dtype.accumulator and not bias and not addend  # Also fine.
    mixed = any(spec.dtype is not d.dtype for spec in (*matrices, bias or d))
    if d.dtype not in DATA_TYPES or (mixed and not wide):
        found = ", ".join(str(spec.dtype) for spec in (a, b, d, bias, addend) if spec)
        raise ArgumentError(f"cuBLASLt needs operands of one floating-point dtype, not {found}")
    if any(spec.ndim != 3 for spec in matrices):
        raise ArgumentError("cuBLASLt needs operands of shape (batch, rows, columns)")
    (batch, m, n), k = d.shape, a.shape[2]
    for name, spec, shape in (("a", a, (m, k)), ("b", b, (k, n)), ("the addend", addend or d, (m, n))):
        if spec.shape not in ((batch, *shape), (1, *shape)):
            raise ArgumentError(f"{name} must have shape {(batch, *shape)}, not {spec.shape}")
    if not all(0 < size <= _INT32_MAX for size in (batch, m, n, k)):
        raise ArgumentError(f"cuBLASLt needs sizes from 1 to 2^31 - 1, not {a.shape} @ {b.shape}")
    if d.overlaps_itself:
        raise ArgumentError(f"the result overlaps itself: it has shape {d.shape} and strides {d.strides}")
    if bias is None:
        return
    if bias.shape not in ((n,), (m, 1)):
        raise ArgumentError(f"the bias must have shape {(n,)} or {(m, 1)}, not {bias.shape}")
    if bias.numel > 1 and bias.strides[0] != 1:
        raise ArgumentError(f"cuBLASLt needs a contiguous bias, not one of stride {bias.strides[0]}")
    if bias.align < MAX_ALIGN:  # No search preference covers the bias, so it must suit every kernel.
        raise ArgumentError(f"cuBLASLt needs a bias aligned to {MAX_ALIGN} bytes, not {bias.align}")


def arrange(a: Spec, b: Spec, d: Spec, bias: Spec | None, addend: Spec | None) -> list[Matrix]:
    """cuBLASLt's A, B, C and D. If D is transposed, A and B are our b and a."""
    results = _readings("the result", d)
    if bias:
        results = [result for result in results if result.transposed == (bias.ndim == 1)]
        if not results:
            raise ArgumentError("cuBLASLt adds a bias only along the result's unit-stride dimension")
    for result in results:
        if summand := _matrix(addend or d, result.transposed):
            factors = [_readings("a", a)[0], _readings("b", b)[0]]
            if result.transposed:
                factors = [each._replace(transposed=not each.transposed) for each in reversed(factors)]
            return [*factors, summand, result]
    raise ArgumentError(f"cuBLASLt needs an addend laid out like the result, {d}, not {addend}")
