"""Small sliding windows, in the tiles of `stencil.cuh`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod

from cobia.core import dtypes
from cobia.core.layout import MAX_ALIGN, Spec
from cobia.core.plan import Plan
from cobia.cuda.ops.pool.operands import operands_of
from cobia.cuda.ops.stencil import Shapes, Tiling, Window, as_volume, fitting, tilings
from cobia.cuda.plan.kernel import ceil_div, evicts_first, kernel_plan, run_length
from cobia.cuda.plan.params import views
from cobia.cuda.tuning.candidates import Candidate, Refused, Task
from cobia.driver.context import Context
from cobia.ops.pool import AvgPool, MaxPool, Sliding

_FORWARD = Shapes(
    channels_last=[(4, 2, 4), (8, 2, 2), (8, 1, 1)], planar=[(2, 8), (2, 4), (1, 4)], staged=[(4, 7), (2, 4)]
)
_BACKWARD = Shapes(
    channels_last=[(4, 2, 4), (8, 2, 2)], planar=[(2, 8), (2, 4), (4, 2)], staged=[(4, 7), (2, 4)]
)
_LITTLE_WORK = 8 << 20  # Taps of all windows. With fewer, it is latency that counts.
_MOST_TAPS = 64  # Larger windows have enough work for a thread in one result.
_STRIDED_THREADS = 256
_LEAST_BYTES = 32  # That a thread reads for itself, or too few are in flight.


def tiles(task: Task) -> Iterator[Candidate]:
    pool, backward, x, y, argmax = operands_of(task.problem)
    windows = [window for window in pool.windows if isinstance(window, Sliding)]
    if len(windows) < len(pool.windows) or prod(window.kernel for window in windows) > _MOST_TAPS:
        raise Refused("the windows are adaptive or large")
    if argmax and argmax[0].dtype is not dtypes.uint8:
        raise Refused("it gives no indices")
    window = Window.of(*list(zip(*windows, strict=True))[:4])
    divisor = _common_divisor(pool, windows, x, y) if isinstance(pool, AvgPool) else 1
    if backward:
        options = tilings(window, [y, *argmax], [x], _BACKWARD, backward=True)
    else:
        options = tilings(window, [x], [y, *argmax], _FORWARD)
    offered = fitting(options)
    taps = prod(window.size)
    if not backward and not argmax and window.stride[2] > 1:
        offered = _for_strides(task.context, options[-1], offered) or offered
    elif not backward and y.numel * taps <= _LITTLE_WORK:
        # A race would not see the cost of fetching more code.
        offered = [min(offered, key=lambda tiling: (_heft(tiling), prod(tiling.tile)))]
    elif (argmax and not backward) or (taps > 9 * prod(window.stride) and not offered[0].channels_last):
        offered.sort(key=_heft)
    for tiling in offered:
        name = f"pool_tiles {tiling.name}"
        yield Candidate(name, partial(_tiles_plan, task, tiling, divisor, name))


def _for_strides(context: Context, plain: Tiling, usual: Sequence[Tiling]) -> list[Tiling]:
    """Windows a stride apart share little, so memory bounds them.

    It is fastest with many threads, each of which takes about one access of a row.
    """
    (x,), (y,), window = plain.inputs, plain.results, plain.window
    if plain.channels_last:
        vec = max(tiling.vec for tiling in (plain, *usual))
        width = ceil_div(_LEAST_BYTES, prod(window.stride) * vec * x.dtype.itemsize)
    else:
        is_wide = run_length(x, x.shape, x.strides) * x.dtype.itemsize == MAX_ALIGN
        vec, width = 1, MAX_ALIGN // (1 if is_wide else 2) // (window.stride[2] * x.dtype.itemsize)
    overlap = any(window.span(dim) > window.stride[dim] for dim in range(3))
    evict_first = not overlap and evicts_first(context, x.nbytes, y.nbytes)
    first = replace(plain, vec=vec, tile=(1, 1, max(min(width, 4), 1)), block=_STRIDED_THREADS)
    found = [replace(first, evict_first=evict_first)]
    if y.numel * prod(window.size) > _LITTLE_WORK and any(tiling.staged for tiling in usual):
        found.append(replace(first, staged=True))
    return [tiling for tiling in found if tiling.fits]


def _heft(tiling: Tiling) -> tuple[bool, int]:
    """Puts first the smallest tiles that still move enough bytes, for problems that memory does not bound."""
    if not tiling.channels_last:
        return tiling.staged, abs(tiling.tile[2] - 4)
    results = prod(tiling.tile) * tiling.vec
    return results * tiling.inputs[0].dtype.itemsize < MAX_ALIGN, results


def _common_divisor(pool: AvgPool, windows: Sequence[Sliding], x: Spec, y: Spec) -> int | None:
    """None if the windows at the edges have divisors of their own."""
    for window, size, count in zip(windows, x.shape[2:], y.shape[2:], strict=True):
        overhangs = (count - 1) * window.stride + window.kernel > size + 2 * window.padding
        if pool.divisor is None and (overhangs or (window.padding and not pool.count_padding)):
            return None
    return pool.divisor or prod(window.kernel for window in windows)


def _tiles_plan(task: Task, tiling: Tiling, divisor: int | None, name: str) -> Plan:
    pool, _, _, y, argmax = operands_of(task.problem)
    stencil, across, along = tiling.launch()
    return kernel_plan(
        task.context,
        "pool_tiles",
        constants={
            **tiling.constants(unrolled=tiling.rows <= 12),
            "BLOCKS": 0,
            "MAX": isinstance(pool, MaxPool),
            "HAS_ARGMAX": bool(argmax),
            "CLIPPED": divisor is None,
            "COUNT_PADDING": divisor is None and isinstance(pool, AvgPool) and pool.count_padding,
        },
        params={
            "p": {
                "data": views(task.problem.operands),
                "stencil": stencil,
                "scale": 1 / (divisor or 1),
                "input_strides": tiling.inputs[0].strides,
                "result_strides": tiling.results[0].strides,
                "argmax_strides": as_volume((*argmax, y)[0]).strides,
            }
        },
        grid=across * along,
        threads=tiling.threads,
        shared=tiling.staged_bytes,
        name=name,
    )
