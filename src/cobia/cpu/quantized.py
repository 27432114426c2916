"""Quantised weights, which are unpacked a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import numpy as np

from cobia.core.host import NDArray
from cobia.cpu.products import multiply
from cobia.cpu.registry import CACHED, run, store, widened
from cobia.ops.quantized import Dequantize, Format, QuantizedMatmul
from cobia.ops.rounding import NIBBLE_SHIFTS

_ELEMENTS = 4 * CACHED


@run.register
def _(op: Dequantize, *arrays: NDArray) -> None:
    *weight, out = arrays
    for rows, matrix in _in_parts(
        op.format, _ELEMENTS, np.result_type(widened(out[:0]), np.float32), *weight
    ):
        store(out[rows], matrix)


@run.register
def _(op: QuantizedMatmul, *arrays: NDArray) -> None:
    x, *weight, out = arrays
    x = widened(x)
    # Each part reads all of the input, and so should be no smaller.
    for rows, matrix in _in_parts(op.format, max(_ELEMENTS, x.size), x.dtype, *weight):
        multiply(x, matrix.T, out[:, rows])


def _in_parts(
    format: Format,
    elements: int,
    dtype: np.dtype,
    data: NDArray,
    scales: NDArray,
    zero_points: NDArray | None = None,
) -> Iterator[tuple[slice, NDArray]]:
    scheme, columns, (height, width) = format

    if scheme == "int4" and zero_points is not None:
        zero_points = zero_points & 15

    def spread(table: NDArray, rows: slice) -> NDArray:
        picked: NDArray = table[np.arange(rows.start, rows.stop) // height].astype(dtype)
        return picked if width >= columns else picked.repeat(width, 1)[:, :columns]

    step = max(elements // max(columns, 1), 1)
    for start in range(0, len(data), step):
        rows = slice(start, min(start + step, len(data)))
        codes = data[rows]
        if scheme == "int4":
            codes = np.stack([codes >> shift & 15 for shift in NIBBLE_SHIFTS], -1).reshape(len(codes), -1)
        matrix = (_e4m3().take(codes) if scheme == "fp8" else codes[:, :columns]).astype(dtype)
        if zero_points is not None or scheme == "int4":
            matrix -= 8 if zero_points is None else spread(zero_points, rows)
        matrix *= spread(scales, rows)
        yield rows, matrix


@cache
def _e4m3() -> NDArray:
    """The value of each code. The two for NaN are read as any other, as the GPU's kernels do."""
    codes = np.arange(256)
    exponent, fraction = codes >> 3 & 15, codes & 7
    magnitude = np.ldexp(fraction + 8 * (exponent > 0), np.maximum(exponent, 1) - 10)
    return np.asarray(np.where(codes < 128, magnitude, -magnitude), np.float32)
