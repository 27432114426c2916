"""Pooling and its gradient: tiles in registers for small windows, and a general kernel for the rest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from math import gcd, prod
from typing import NamedTuple

from cobia.core import dispatch, dtypes
from cobia.core.backend import Problem
from cobia.core.layout import MAX_ALIGN, Shape, Spec, image_order
from cobia.core.plan import Plan
from cobia.cuda.ops.stencil import Shapes, Tiling, Window, as_volume, fitting, tilings
from cobia.cuda.plan.composite import composite
from cobia.cuda.plan.kernel import THREADS, ceil_div, kernel_plan, run_length
from cobia.cuda.plan.params import Params, views
from cobia.cuda.tuning.candidates import Candidate, Provider, Refused, Task, providers
from cobia.ops.pool import Adaptive, AvgPool, MaxPool, Pool, PoolBackward, Sliding
from cobia.ops.reduce import Reduce

_FORWARD = Shapes(
    channels_last=[(4, 2, 4), (8, 2, 2), (8, 1, 1)], planar=[(2, 8), (2, 4), (1, 4)], staged=[(4, 7), (2, 4)]
)
_BACKWARD = Shapes(
    channels_last=[(4, 2, 4), (8, 2, 2)], planar=[(2, 8), (2, 4), (4, 2)], staged=[(4, 7), (2, 4)]
)
_LITTLE_WORK = 8 << 20  # Taps of all windows. With fewer, it is latency that counts.
_LARGEST_TEAM = 128
_MOST_TAPS = 64  # Larger windows have enough work for a thread in one result.


@providers.register
def _(op: Pool | PoolBackward, problem: Problem) -> Sequence[Provider]:
    return [tiles, as_reduction, general] if all(spec.numel for spec in problem.operands) else [general]


class _Operands(NamedTuple):
    pool: Pool
    backward: bool
    x: Spec  # Or their cotangents.
    y: Spec
    argmax: tuple[Spec, ...]  # One or none.


def _operands_of(problem: Problem) -> _Operands:
    op, inputs, outputs, _ = problem
    if isinstance(op, PoolBackward):
        return _Operands(op.pool, True, outputs[0], inputs[0], inputs[1:])
    assert isinstance(op, Pool)
    return _Operands(op, False, inputs[0], outputs[0], outputs[1:])


def tiles(task: Task) -> Iterator[Candidate]:
    pool, backward, x, y, argmax = _operands_of(task.problem)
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
    if (
        not backward and y.numel * taps <= _LITTLE_WORK
    ):  # A race would not see the cost of fetching more code.
        offered = [min(offered, key=lambda tiling: (_heft(tiling), prod(tiling.tile)))]
    elif (argmax and not backward) or (taps > 9 * prod(window.stride) and not offered[0].channels_last):
        offered.sort(key=_heft)
    for tiling in offered:
        name = f"pool_tiles {tiling.name}"
        yield Candidate(name, partial(_tiles_plan, task, tiling, divisor, name))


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
    pool, _, _, y, argmax = _operands_of(task.problem)
    stencil, across, along = tiling.launch()
    return kernel_plan(
        task.context,
        "pool_tiles",
        constants={
            **tiling.constants(unrolled=tiling.rows <= 12),
            "MAX": isinstance(pool, MaxPool),
            "HAS_ARGMAX": bool(argmax),
            "CLIPPED": divisor is None,
            "COUNT_PADDING": divisor is None and isinstance(pool, AvgPool) and pool.count_padding,
        },
        params={
            "p": {
                "data": views(task.problem.operands),
                "stencil": stencil,
                "divisor": divisor or 0,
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


def as_reduction(task: Task) -> Iterator[Candidate]:
    """A maximum over the whole image, which many threads can share."""
    pool, backward, x, _, argmax = _operands_of(task.problem)
    pairs = zip(pool.windows, x.shape[2:], strict=True)
    whole = all(window == Adaptive(1) or (window[0], *window[2:4]) == (size, 0, 1) for window, size in pairs)
    if whole and isinstance(pool, MaxPool) and not backward and not argmax:
        op = Reduce("amax", tuple(range(2, x.ndim)), x.dtype)
        yield composite("as reduction", task, lambda x, y: dispatch.write(op, [x], y))


class _Threads(NamedTuple):
    """How those of the general kernels take results."""

    order: Sequence[int]
    vec: int  # Channels for each.
    split: Shape  # Those that share a window, by dimension.

    @property
    def name(self) -> str:
        return f"{'x'.join(map(str, self.split))} threads on {self.vec} channels"


def general(task: Task) -> Iterator[Candidate]:
    _, backward, x, y, argmax = _operands_of(task.problem)
    order, alone = image_order(task.problem.outputs[0], x, y), (1,) * (x.ndim - 2)
    if order[-1] == 1:  # An argmax of 8 bytes takes several accesses to a run.
        specs = [spec._replace(dtype=x.dtype) for spec in (x, y, *argmax)]
        vecs = [min(run_length(spec, spec.shape, spec.strides, 1) for spec in specs)]
    else:
        vecs = [gcd(x.shape[1], most) for most in ((16, 4) if backward else (4,))]
    file = "pool_backward" if backward else "pool"
    for vec in dict.fromkeys(vecs):
        threads = _Threads(order, vec, alone) if backward else _in_teams(task, _Threads(order, vec, alone))
        name = f"{file} {threads.name}"
        yield Candidate(name, partial(_general_plan, task, file, threads, name))


def _terms(problem: Problem) -> list[int]:
    """About how many a result has, by dimension."""
    pool, backward, x, y, _ = _operands_of(problem)
    terms = []
    for window, size, count in zip(pool.windows, x.shape[2:], y.shape[2:], strict=True):
        if isinstance(window, Sliding):
            terms.append(window.kernel)
        else:
            terms.append(ceil_div(count, size) if backward else ceil_div(size, max(count, 1)))
    return terms


def _in_teams(task: Task, threads: _Threads) -> _Threads:
    """Threads share a window to coalesce their loads, and then to fill the GPU."""
    _, _, x, y, _ = _operands_of(task.problem)
    taps, split = _terms(task.problem), list(threads.split)

    def can_halve(dim: int, fewest: int) -> bool:
        """Whether each member would still have so many taps."""
        return 2 * split[dim] <= taps[dim] and 2 * prod(split) <= min(prod(taps) // fewest, _LARGEST_TEAM)

    apart = 1 if threads.order[-1] == 1 else x.shape[-1] // max(y.shape[-1], 1)  # Neighbouring windows.
    while 2 * split[-1] <= min(apart, 32) and can_halve(-1, 32):
        split[-1] *= 2
    for dim in range(len(taps)):
        while y.numel // threads.vec * prod(split) < task.context.sm_count * 1024 and can_halve(dim, 8):
            split[dim] *= 2
    return threads._replace(split=tuple(split))


def _general_plan(task: Task, file: str, threads: _Threads, name: str, evict: bool = False) -> Plan:
    pool, backward, x, y, argmax = _operands_of(task.problem)
    result, (order, length, split) = task.problem.outputs[0], threads
    sizes = [result.shape[dim] // (length if dim == 1 else 1) for dim in order]
    windows = [window if isinstance(window, Sliding) else Sliding(0, 0) for window in pool.windows]
    size, stride, padding, dilation, _ = zip(*windows, strict=True)
    divisor = pool.divisor if isinstance(pool, AvgPool) else None
    sides = zip(size, x.shape[2:], y.shape[2:], strict=True)
    products = [inputs * (outputs + 1) for kernel, inputs, outputs in sides if not kernel]
    shared: Params = {
        "threads" if backward else "teams": prod(sizes),
        "divisor": divisor or 0,
        "sizes": sizes,
        "geometry": {"image": x.shape[2:], "outputs": y.shape[2:], "largest": max(products, default=0)},
        "x_strides": x.strides,
        "y_strides": y.strides,
    }
    data = views(task.problem.operands)
    if backward:
        own: Params = {"data": data, "windows": y.shape[2:], "argmax_strides": (*argmax, y)[0].strides}
        params: Params = {"p": {**shared, **own}}
    else:
        params = {"x": data[0], "results": {"data": data[1:]}, "p": shared}
    return kernel_plan(
        task.context,
        file,
        constants={
            "T": x.dtype,
            "Argmax": argmax[0].dtype if argmax else dtypes.int64,
            "RANK": len(windows),
            "SIZE": size,
            "STRIDE": stride,
            "PADDING": padding,
            "DILATION": dilation,
            "CHANNELS_LAST": order[-1] == 1,
            "VEC": length,
            "EVICT_FIRST": evict,
            "SPLIT": split,
            "LONG": prod(map(ceil_div, _terms(task.problem), split)) > _MOST_TAPS,
            "MAX": isinstance(pool, MaxPool),
            "HAS_ARGMAX": bool(argmax),
            "COUNT_PADDING": isinstance(pool, AvgPool) and pool.count_padding,
        },
        params=params,
        grid=ceil_div(prod(sizes) * prod(split), THREADS),
        name=name,
    )
