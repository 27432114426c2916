"""Elementwise programs with inputs that are transposed relative to the output."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from cobia.core.layout import Spec
from cobia.core.plan import Plan
from cobia.cuda.ops.program import access_of, bind
from cobia.cuda.plan.kernel import ceil_div, kernel_plan, run_length
from cobia.cuda.plan.params import Params, views
from cobia.driver.context import Context
from cobia.ops.iota import iota
from cobia.ops.program import Program

_SHORTEST = 16  # Below this a tile is mostly empty, and the cache serves strided reads well.
_SHARED_BYTES = 40 << 10
_THREADS, _WIDTH = 256, 16  # And the elements of each.
_SIDES = 64, 32, 16
_FULL = 0.8  # The share of a side's tiles that must hold elements.


def transposed_dim(inputs: Sequence[Spec], sizes: list[int], strides: list[list[int]]) -> int | None:
    """The dimension along which an input is contiguous, if the output's is another and tiles suit both."""
    for spec, steps in zip(inputs, strides, strict=False):
        is_transposed = spec.dtype is not iota and abs(steps[-1]) > 1 and 1 in steps
        if is_transposed and min(sizes[steps.index(1)], sizes[-1]) >= _SHORTEST:
            return steps.index(1)
    return None


def tiled_plan(
    program: Program,
    context: Context,
    specs: list[Spec],
    sizes: list[int],
    strides: list[list[int]],
    across: int,
) -> Plan:
    order = [*(dim for dim in range(len(sizes) - 1) if dim != across), across, len(sizes) - 1]
    sizes, *strides = ([values[dim] for dim in order] for values in (sizes, *strides))
    inputs = len(specs) - len(program.results)
    stored = [i for i in range(inputs) if specs[i].dtype is not iota]
    transposed = [i for i in stored if strides[i][-2] == 1 and abs(strides[i][-1]) > 1]
    threads, width = _block(context, prod(sizes), sum(specs[i].dtype.itemsize for i in transposed))
    area, widest = threads * width, max(specs[i].dtype.itemsize for i in transposed)
    transposed = transposed[: _SHARED_BYTES // (widest * area)]

    longest = min(width, 8)
    length = min(longest, *(run_length(specs[i], sizes, strides[i]) for i in range(inputs, len(specs))))
    lengths = [min(longest, run_length(spec, sizes, strides[i], -2)) for i, spec in enumerate(specs)]
    access = [
        "TRANSPOSED" if i in transposed else access_of(spec, sizes, strides[i], length)
        for i, spec in enumerate(specs)
    ]
    # A thread keeps its place along the side that it has runs of. So where those are many, it divides once.
    *leading, rows, columns = sizes
    joined = int((length, columns) < (lengths[transposed[0]], rows))
    extents = [rows, columns]
    extents[joined] *= prod(leading)
    other = extents[1 - joined]
    side = next((n for n in _SIDES if other >= _FULL * n * ceil_div(other, n)), _SIDES[-1])
    tile = [side, area // side] if joined else [area // side, side]
    tiles = [ceil_div(extent, n) for extent, n in zip(extents, tile, strict=True)]
    binding = bind(program, views(specs), access, strides)
    fields: Params = {"extents": extents, "tiles": tiles[1 - joined], "sizes": [*leading, sizes[joined - 2]]}
    return kernel_plan(
        context,
        "transpose",
        constants={
            **binding.constants,
            "TILE": tile,
            "JOINED": joined,
            "LEADING": len(leading),
            "VEC": length,
            "ACROSS": lengths,
        },
        params={"operands": binding.operands, "p": fields},
        grid=prod(tiles),
        threads=threads,
        code=binding.code,
    )


def _block(context: Context, count: int, itemsizes: int) -> tuple[int, int]:
    """The threads of a block, and the elements of each."""
    is_small = count < context.sm_count * _THREADS * _WIDTH or itemsizes * _THREADS * _WIDTH > _SHARED_BYTES
    return (_THREADS // 2, _WIDTH // 2) if is_small else (_THREADS, _WIDTH)
