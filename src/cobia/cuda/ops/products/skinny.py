"""Our kernel on tensor cores for products of a few rows with a layer's weights, plain or quantised."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import NamedTuple

from cobia.core.layout import MAX_ALIGN, collapse
from cobia.core.plan import Plan
from cobia.cuda.ops.products.weights import Weights
from cobia.cuda.ops.program import access_of, bind
from cobia.cuda.ops.tensor_cores.epilogue import Epilogue, flattened, permuted
from cobia.cuda.plan.kernel import ceil_div, kernel_plan, power_of_two, run_length
from cobia.cuda.plan.params import View, views
from cobia.cuda.tuning.candidates import Candidate, Refused, Task
from cobia.driver.context import Context
from cobia.driver.kernel import MAX_GRID, cluster
from cobia.ops.compound import SKINNY_ROWS, ExtendedEpilogue
from cobia.ops.quantized import QuantizedMatmul

_CHUNK = 32  # As in skinny.cu.


class Config(NamedTuple):
    column_warps: int
    tiles: int
    k_warps: int
    slice: int
    stages: int
    splits: int = 1
    late: int = 0
    evict: bool = True

    @property
    def columns(self) -> int:
        return 16 * self.column_warps * self.tiles

    @property
    def depth(self) -> int:
        return self.k_warps * self.slice

    def __str__(self) -> str:
        return f"skinny {self.columns}x{self.depth}" + f" in a cluster of {self.splits}" * (self.splits > 1)


class Product(NamedTuple):
    a: View  # (rows, depth)
    weights: Weights
    epilogue: Epilogue  # (rows, width)

    @property
    def block_rows(self) -> int:
        return min(power_of_two(self.epilogue.shape[0]), SKINNY_ROWS)

    def steps(self, config: Config) -> int:
        return ceil_div(self.weights.depth, config.depth * config.splits)

    def grid(self, config: Config) -> tuple[int, int]:
        rows, width = self.epilogue.shape
        columns = width * (1 + self.epilogue.halves)
        return ceil_div(columns, config.columns) * config.splits, ceil_div(rows, self.block_rows)

    def table_pitch(self, config: Config) -> int:
        """Room for the scales of a column, wherever a block starts. It is odd, to spread them over banks."""
        group = self.weights.group
        return ceil_div(self.steps(config) * config.depth - 1, group) + 1 | 1 if group else 1

    def shared(self, config: Config) -> int:
        stage = (config.columns * self.weights.bits + self.block_rows * 16) * (config.depth + _CHUNK) // 8
        return config.stages * stage + 8 * config.columns * self.table_pitch(config)


def skinny(task: Task) -> Iterator[Candidate]:
    product = _product(task)
    for config in _configs(product, task.context):
        yield Candidate(str(config), partial(_plan, task.context, product, config))


def _product(task: Task) -> Product:
    op, operands, count = task.problem.op, views(task.problem.operands), len(task.problem.inputs)
    if isinstance(op, ExtendedEpilogue) and op.sums:
        raise Refused("it sums no columns")
    core, (a, *arrays), epilogue = flattened(op, operands[:count], operands[count:])
    if isinstance(core, QuantizedMatmul):
        weights = Weights(arrays, core.format)
    elif prod(arrays[0].spec.shape[:-2]) == 1:
        weights = Weights([permuted(arrays[0], (arrays[0].spec.ndim - 1, arrays[0].spec.ndim - 2))])
    else:
        raise Refused("it takes no batches")
    outer = epilogue.shape[:-1]
    specs = [a.spec.broadcast((*outer, weights.depth)), *(view.spec for view in epilogue.operands)]
    sizes, strides = collapse(outer, [spec.strides[:-1] for spec in specs])
    if len(sizes) > 1 or prod(sizes) > SKINNY_ROWS * MAX_GRID[1]:
        raise Refused("the rows are not evenly spaced, or too many")
    a, *rest = (
        View(view.pointer, spec.view((prod(sizes), spec.shape[-1]), ((*steps, 0)[0], spec.strides[-1])))
        for view, spec, steps in zip((a, *epilogue.operands), specs, strides, strict=True)
    )
    is_aligned = all(
        run_length(x, x.shape, x.strides) * x.dtype.itemsize == MAX_ALIGN for x in (a.spec, weights.data)
    )
    if not (a.spec.dtype.is_half and is_aligned and weights.depth):
        raise Refused("it needs a 16-bit input, and rows that are contiguous and aligned in both factors")
    if weights.depth * weights.bits % 128 or weights.group % _CHUNK:
        raise Refused(f"it needs rows of whole 16 bytes, and blocks that are multiples of {_CHUNK} wide")
    return Product(a, weights, epilogue._replace(operands=tuple(rest), shape=rest[-1].spec.shape))


def _configs(product: Product, context: Context) -> list[Config]:
    bits, group = product.weights.bits, product.weights.group
    slice = 1024 // bits
    while group % slice and slice % group:
        slice //= 2
    if product.block_rows <= 8:
        return [Config(1, 1, 4, slice, 4)]
    return [Config(2, 2, 2, min(slice, 64), 4, 2 if context.capability >= (9, 0) else 1)]


def _plan(context: Context, product: Product, config: Config) -> Plan:
    a, weights, epilogue = product
    (rows, width), specs = epilogue.shape, [view.spec for view in epilogue.operands]
    length = 4 if product.block_rows > 4 and width % 4 == 0 else 1
    access = [access_of(x, x.shape, x.strides, length) if length > 1 else "STRIDED" for x in specs]
    strides = [spec.strides for spec in specs]
    binding = bind(epilogue.program, epilogue.operands, access, strides, given=1 + epilogue.halves)
    return kernel_plan(
        context,
        "skinny",
        constants={
            **binding.constants,
            **weights.constants,
            "T": a.spec.dtype,
            "ROWS": product.block_rows,
            "TILES": config.tiles,
            "SLICE": config.slice,
            "K_WARPS": config.k_warps,
            "STAGES": config.stages,
            "SPLITS": config.splits,
            "GROUP": weights.group,
            "HALVES": epilogue.halves,
            "VEC": length,
            "EVICT_FIRST": config.evict and weights.is_streamed and rows <= SKINNY_ROWS,
            "LATE": config.late,
        },
        params={
            "a": a,
            "weights": weights.pointers,
            "epilogue": binding.operands,
            "p": {
                "rows": rows,
                "width": width,
                "depth": weights.depth,
                "a_stride": a.spec.strides[0],
                "steps": product.steps(config),
                "groups": ceil_div(weights.depth, weights.group or weights.depth),
                "table_pitch": product.table_pitch(config),
                "weights_are_read_only": weights.read_only_flags,
                "layout": weights.layout,
            },
        },
        grid=product.grid(config),
        threads=32 * config.column_warps * config.k_warps,
        shared=product.shared(config),
        attributes=[cluster(config.splits)] * (config.splits > 1),
        code=binding.code,
        name=str(config),
    )
