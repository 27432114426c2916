"""Pooling and its gradient: tiles in registers for small windows, and a general kernel for the rest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod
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
_SMALL_BYTES = 8 << 20  # With fewer, it is latency that counts.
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
    if not backward and (argmax or x.nbytes <= _SMALL_BYTES):
        offered.sort(key=_heft)
    for tiling in offered:
        name = f"pool_tiles {tiling.name}"
        yield Candidate(name, partial(_tiles_plan, task, tiling, divisor, name))


def _heft(tiling: Tiling) -> tuple[bool, int]:
    """Puts short programs first, which start sooner and leave registers for an argmax."""
    if not tiling.channels_last:
        return tiling.staged, tiling.tile[2]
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


def general(task: Task) -> Iterator[Candidate]:
    file = "pool_backward" if isinstance(task.problem.op, PoolBackward) else "pool"
    alone = (1,) * (task.problem.outputs[0].ndim - 2)
    for split in dict.fromkeys([_split(task) if file == "pool" else alone, alone]):
        name = file if split == alone else f"{file} in teams of {'x'.join(map(str, split))}"
        yield Candidate(name, partial(_general_plan, task, file, split, name))


def _split(task: Task) -> Shape:
    """The threads that share a window, by dimension: to coalesce their loads, and then to fill the GPU."""
    pool, _, x, y, _ = _operands_of(task.problem)
    order, length = _runs(task.problem)
    steps = [ceil_div(size, max(count, 1)) for size, count in zip(x.shape[2:], y.shape[2:], strict=True)]
    taps = [
        each.kernel if isinstance(each, Sliding) else n for each, n in zip(pool.windows, steps, strict=True)
    ]
    split = [1] * len(taps)

    def can_halve(dim: int, fewest: int) -> bool:
        """Whether each member would still have so many taps."""
        return 2 * split[dim] <= taps[dim] and 2 * prod(split) <= min(prod(taps) // fewest, _LARGEST_TEAM)

    while order[-1] != 1 and 2 * split[-1] <= min(steps[-1], 32) and can_halve(-1, 32):
        split[-1] *= 2
    for dim in range(len(taps)):
        while y.numel // length * prod(split) < task.context.sm_count * 1024 and can_halve(dim, 8):
            split[dim] *= 2
    return tuple(split)


def _runs(problem: Problem) -> tuple[Sequence[int], int]:
    """The order in which threads take results, and the channels that each takes."""
    _, _, x, y, argmax = _operands_of(problem)
    order = image_order(problem.outputs[0], x, y)
    # An argmax of 8 bytes takes several accesses to a run.
    lengths = [
        run_length(spec._replace(dtype=x.dtype), spec.shape, spec.strides, 1) for spec in (x, y, *argmax)
    ]
    return order, min(lengths) if order[-1] == 1 else 1


def _general_plan(task: Task, file: str, split: Shape, name: str) -> Plan:
    pool, backward, x, y, argmax = _operands_of(task.problem)
    result, (order, length) = task.problem.outputs[0], _runs(task.problem)
    sizes = [result.shape[dim] // (length if dim == 1 else 1) for dim in order]
    windows = [window if isinstance(window, Sliding) else Sliding(0, 0) for window in pool.windows]
    size, stride, padding, dilation, _ = zip(*windows, strict=True)
    divisor = pool.divisor if isinstance(pool, AvgPool) else None
    shared: Params = {
        "threads" if backward else "teams": prod(sizes),
        "divisor": divisor or 0,
        "sizes": sizes,
        "image": x.shape[2:],
        "outputs": y.shape[2:],
        "x_strides": x.strides,
        "y_strides": y.strides,
    }
    data = views(task.problem.operands)
    if backward:
        params: Params = {"p": {**shared, "data": data, "argmax_strides": (*argmax, y)[0].strides}}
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
            "SPLIT": split,
            "LONG": not 0 < prod(size) <= _MOST_TAPS,
            "MAX": isinstance(pool, MaxPool),
            "HAS_ARGMAX": bool(argmax),
            "COUNT_PADDING": isinstance(pool, AvgPool) and pool.count_padding,
        },
        params=params,
        grid=ceil_div(prod(sizes) * prod(split), THREADS),
        name=name,
    )
