"""How TMA is to read the factors of a product, and to write its outputs."""

from __future__ import annotations

from functools import lru_cache

from cobia.core.layout import MAX_ALIGN, Spec
from cobia.cuda.ops.tensor_cores.gemm import TILE_K, Gemm, is_along_k
from cobia.cuda.plan.params import MapOf, View
from cobia.driver.tensor_map import TensorMap

# That a corner or a tap's offset has, by the number of spatial dimensions.
_IM2COL_BITS = {1: 16, 2: 8, 3: 5}
_LONGEST_STRIDE = 8


@lru_cache(1024)  # All sizes have the same weights.
def panel_map(factor: View, rows: int, blocks: int = 1) -> MapOf:
    """For a `Panel` of so many rows, of which each of so many blocks loads a share."""
    spec = factor.spec
    if not spec.strides[0]:
        spec = spec.view((1, *spec.shape[1:]), spec.strides)
    if is_along_k(factor):
        return MapOf(factor, TensorMap(*_innermost_first(spec), (TILE_K, rows // blocks, 1)))
    return MapOf(factor, TensorMap(*_innermost_first(spec.permute((0, 2, 1))), (64, TILE_K // blocks, 1)))


def output_map(output: View, rows: int, box: tuple[int, int]) -> MapOf | None:
    """For matrices of so many rows, unless their rows are unevenly spaced."""
    spec = output.spec
    matrices = spec.reshape((spec.numel // (rows * spec.shape[-1]), rows, spec.shape[-1]))
    if matrices is None or min(matrices.strides) < 0:
        return None
    return MapOf(output, TensorMap(*_innermost_first(matrices), (*box[::-1], 1)))


def im2col_map(gemm: Gemm, rows: int) -> MapOf:
    lower, upper = _corners(gemm)
    steps = tuple(window.stride for window in reversed(gemm.windows))
    return MapOf(
        gemm.image, TensorMap(*_innermost_first(gemm.image.spec), (TILE_K, rows), lower, upper, steps)
    )


def suits_im2col(gemm: Gemm) -> bool:
    limit, (lower, upper) = 1 << _IM2COL_BITS[len(gemm.windows)], _corners(gemm)
    return all(-limit <= 2 * corner < limit for corner in lower + upper) and all(
        window.stride <= _LONGEST_STRIDE and (len(window.taps) - 1) * window.dilation < limit
        for window in gemm.windows
    )


def _corners(gemm: Gemm) -> tuple[tuple[int, ...], tuple[int, ...]]:
    pairs = list(zip(gemm.windows, gemm.image.spec.shape[1:-1], strict=True))[::-1]
    upper = (window.lower + (window.positions - 1) * window.stride - (size - 1) for window, size in pairs)
    return tuple(window.lower for window, _ in pairs), tuple(upper)


def _innermost_first(spec: Spec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Sizes, and strides in bytes. Even that of a size-1 dimension must be aligned."""
    dims = range(spec.ndim - 1)[::-1]
    strides = (spec.strides[d] * spec.dtype.itemsize if spec.shape[d] > 1 else MAX_ALIGN for d in dims)
    return spec.shape[::-1], tuple(strides)
