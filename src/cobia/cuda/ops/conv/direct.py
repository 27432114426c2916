"""Direct convolution in all three directions, for narrow groups and few channels, in any layout.

A model of an SM's clock cycles picks the shares of blocks and warps.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from math import gcd, prod
from operator import methodcaller, mul
from typing import NamedTuple

from cobia.core.dtypes import float32
from cobia.core.layout import MAX_ALIGN, channels_last
from cobia.core.plan import Plan
from cobia.cuda.ops.conv.boxes import Boxes, access, axes_of, best_boxes
from cobia.cuda.ops.conv.operands import has_channels_inside, is_pointwise, operands_of
from cobia.cuda.ops.program import bind_epilogue, epilogue_operands
from cobia.cuda.ops.reduce import stacked, summed_parts
from cobia.cuda.plan.kernel import blocks_by_shared, ceil_div, even_share, even_shares, kernel_plan
from cobia.cuda.plan.params import named, temporary
from cobia.cuda.tuning.candidates import Candidate, Refused, Task
from cobia.driver.kernel import MAX_GRID
from cobia.ops.conv import ConvBackwardData, ConvBackwardFilter

_DEEPEST = 128  # Channels in a group. With more, the libraries' tiles are full.
_MOST_TAPS, _MOST_PHASES = 128, 16
_PIXELS = 512, 256, 128, 64
_WARPS = range(4, 9)
_MOST_BOXES = 1024  # That one block of a filter gradient sums, so that its sums do not drift.
_LATENCY = 2500  # Cycles, of a box's loads and barriers.
_OFFERED = 2


class _Block(NamedTuple):
    """What a block does with each box."""

    name: str
    constants: dict[str, int]
    boxes: Boxes
    slabs: int  # Of channels. Each needs a block.
    warps: int
    sums: int  # Of a thread.
    shared: int
    cycles: float  # For which a box keeps an SM busy.
    once: float  # Likewise, before the first box and after the last.

    @property
    def settings(self) -> tuple[int, ...]:
        return self.constants["PIXELS"], self.boxes.capacity, *self.constants.values()

    def resident(self, task: Task) -> int:
        return min(blocks_by_shared(task.context, self.shared), (24 if self.sums <= 32 else 16) // self.warps)

    def rows(self, task: Task) -> int:
        """Of a grid that is resident all at once, and whose blocks have about as many boxes each."""
        most = max(task.context.sm_count * self.resident(task) // self.slabs, 1)
        return even_share(self.boxes.total, most)

    def total_cycles(self, task: Task) -> float:
        rows = self.rows(task)
        blocks = ceil_div(rows * self.slabs, task.context.sm_count)
        alone = (self.cycles * (1.2 + 2 / self.warps) + _LATENCY) * ceil_div(blocks, self.resident(task))
        together = (alone**3 + (blocks * self.cycles) ** 3) ** (1 / 3)
        return float(ceil_div(self.boxes.total, rows) * together + blocks * self.once)


def direct(task: Task) -> Iterator[Candidate]:
    op, x, w, y = operands_of(task.problem)
    geometry, transposed = op.geometry, isinstance(op, ConvBackwardData)
    depth = y.shape[1] // geometry.groups if transposed else w.shape[1]
    is_narrow = depth <= _DEEPEST and min(w.shape[1], y.shape[1] // geometry.groups) <= _DEEPEST // 2
    has_no_rival = (
        isinstance(op, ConvBackwardFilter) and x.dtype is float32 and not is_pointwise(task.problem)
    )
    is_small = prod(w.shape[2:]) <= _MOST_TAPS and prod(geometry.stride) <= _MOST_PHASES
    if not ((is_narrow or has_no_rival) and is_small and x.dtype.accumulator is float32):
        return
    axes = axes_of(geometry, w.shape[2:], x if transposed else y, transposed=transposed)
    is_planar = not (has_channels_inside(x) and has_channels_inside(y))
    shares, plan = (_filter_blocks, _filter_plan) if isinstance(op, ConvBackwardFilter) else (_blocks, _plan)

    def fitting(pixels: int, capacity: int = 0) -> list[_Block]:
        boxes = best_boxes(axes, pixels, is_planar=is_planar, capacity=capacity)
        return [each for each in shares(task, pixels, boxes) if each.resident(task)]

    cycles = methodcaller("total_cycles", task)
    raced = [each.identity for each in task.standings]
    blocks = [block for each in raced for block in fitting(*each[:2]) if block.settings == each]
    if not blocks:
        best = [block for pixels in _PIXELS for block in sorted(fitting(pixels), key=cycles)[:1]]
        blocks = sorted(best, key=cycles)[: _OFFERED if task.thorough else 1]
    if not blocks:
        raise Refused("a group's filters and a box of the image do not fit in shared memory")
    for block in blocks:
        yield Candidate(
            block.name, partial(plan, task, block), settings=block.settings, estimate=cycles(block)
        )


def _load_cycles(pixels: int, runs: int, *, inside: bool) -> float:
    """Channels-last, a pixel costs at least a sector. Planar loads are of single elements."""
    return pixels * (0.6 * (runs + 1) if inside else 1.1 * runs)


def _step_cycles(shared_memory: float, arithmetic: float) -> float:
    return max(shared_memory, arithmetic) + 0.3 * min(shared_memory, arithmetic)


def _blocks(task: Task, pixels: int, boxes: Boxes) -> Iterator[_Block]:
    op, _, w, _ = operands_of(task.problem)
    image, (result,) = task.problem.inputs[0], task.problem.outputs
    groups, taps, run = op.geometry.groups, prod(w.shape[2:]), MAX_ALIGN // w.dtype.itemsize
    depth, outputs = image.shape[1] // groups, result.shape[1] // groups
    runs, phases = ceil_div(depth, run), prod(len(axis.phases) for axis in boxes.axes)
    loads = partial(_load_cycles, inside=has_channels_inside(image))
    unit = 8 if w.dtype.is_low_precision else gcd(outputs, 4)
    for units, across, together, blocks in itertools.product(
        even_shares(ceil_div(outputs, unit), 32 // unit), (1, 2, 3, 4), (1, 2, 3, 4, 8), (1, 2, 4, 8)
    ):
        columns = units * unit
        width, warps = across * columns, pixels // (32 * blocks) * across * together
        if groups % together or width - columns >= outputs or blocks * columns > 64 or warps not in _WARPS:
            continue
        if w.dtype.is_low_precision:
            step = _step_cycles(4 * blocks + units, 3.2 * blocks * units * ceil_div(runs, 2) / runs)
        else:
            step = _step_cycles(4 * blocks + 2 * columns, blocks * columns * min(depth, run) / 4)
        stores = _load_cycles(pixels, together * ceil_div(width, run), inside=has_channels_inside(result))
        filters = together * runs * ((taps | 1) * width + 1)
        yield _Block(
            f"conv_direct {pixels}x{together}x{width}",
            {"PIXELS": pixels, "GROUPS": together, "SLICE": width, "BLOCKS": blocks, "COLUMNS": columns},
            boxes,
            slabs=groups // together * ceil_div(outputs, width),
            warps=warps,
            sums=blocks * max(columns, 8),
            shared=MAX_ALIGN * (together * runs * (boxes.capacity + 1) + filters)
            + 4 * together * width * pixels,
            cycles=warps * taps * runs * step + loads(boxes.capacity, together * runs) + phases * stores,
            once=2 * filters,
        )


def _filter_blocks(task: Task, pixels: int, boxes: Boxes) -> Iterator[_Block]:
    op, x, w, y = operands_of(task.problem)
    groups, taps, run = op.geometry.groups, prod(w.shape[2:]), MAX_ALIGN // w.dtype.itemsize
    depth, in_16_bits = w.shape[1], w.dtype.is_low_precision
    x_runs, y_runs = ceil_div(depth, run), ceil_div(y.shape[1] // groups, run)
    x_loads, y_loads = (partial(_load_cycles, inside=has_channels_inside(spec)) for spec in (x, y))
    for warp_runs in even_shares(y_runs, 4):
        per_tap = warp_runs * (2 if in_16_bits else run * min(depth, run))
        warp_taps = max(even_shares(taps, max(min((80 if in_16_bits else 96) // per_tap, 16), 1)))
        sums = per_tap * warp_taps
        step = _step_cycles(4 * (warp_taps + warp_runs), sums * (0.8 if in_16_bits else 0.25))
        for down, across, together, splits in itertools.product(
            even_shares(x_runs, 8),
            even_shares(ceil_div(y_runs, warp_runs), 8),
            (1, 2, 3, 4, 8),
            (1, 2, 4, 8),
        ):
            units, width = ceil_div(taps, warp_taps) * down * across * together, across * warp_runs
            if groups % together or units * splits not in _WARPS or 32 * splits > pixels:
                continue
            loads = x_loads(boxes.capacity, together * down) + y_loads(pixels, together * width)
            yield _Block(
                f"conv_direct_filter {pixels}x{together}x{down * run}x{width * run}",
                {
                    "PIXELS": pixels,
                    "GROUPS": together,
                    "X_RUNS": down,
                    "Y_RUNS": width,
                    "WARP_TAPS": warp_taps,
                    "WARP_RUNS": warp_runs,
                    "SPLITS": splits,
                },
                boxes,
                slabs=groups // together * ceil_div(x_runs, down) * ceil_div(y_runs, width),
                warps=units * splits,
                sums=sums + 2 * warp_taps,
                shared=MAX_ALIGN * together * (down * (boxes.capacity + 1) + width * (pixels + 1))
                + 4 * pixels,
                cycles=units * ceil_div(prod(boxes.size), 32) * step + loads,
                once=units * splits * sums * (12 if in_16_bits else 2),
            )


def _constants(task: Task, block: _Block, depth: int, outputs: int) -> dict[str, int]:
    op, _, w, _ = operands_of(task.problem)
    return {
        **block.constants,
        "RANK": op.geometry.rank,
        "DEPTH": depth // op.geometry.groups,
        "OUTPUTS": outputs // op.geometry.groups,
        "TAPS": prod(w.shape[2:]),
        "HALO": block.boxes.capacity,
        "RESIDENT": block.resident(task),
    }


def _plan(task: Task, block: _Block) -> Plan:
    problem, boxes = task.problem, block.boxes
    op, (image, w), (result,) = operands_of(problem)[0], problem.inputs[:2], problem.outputs
    groups, phases, counts = op.geometry.groups, boxes.phases(), [len(axis.phases) for axis in boxes.axes]
    group_stride = w.shape[0] // groups * w.strides[0]
    if is_transposed := isinstance(op, ConvBackwardData):
        w = w.permute((1, 0, *range(2, w.ndim)))
    length = gcd(result.shape[1] // groups, block.constants["SLICE"], MAX_ALIGN // w.dtype.itemsize)
    operands = [spec.permute(channels_last(w.ndim)) for spec in epilogue_operands(problem)]
    epilogue = bind_epilogue(problem, operands, length)
    return kernel_plan(
        task.context,
        "conv_direct",
        constants={
            **epilogue.constants,
            **_constants(task, block, image.shape[1], result.shape[1]),
            **access("X", image, groups),
            **access("W", w, groups if is_transposed else 1),
            "T": w.dtype,
            "PHASES": len(phases),
            "Y_VEC": length,
            "Y_INSIDE": has_channels_inside(result),
        },
        params={
            **named(problem.operands, "x w"),
            "epilogue": epilogue.operands,
            "p": {
                "boxes": boxes.params(),
                "image": boxes.image(image, groups),
                "filter": {"group_stride": group_stride, "stride": w.strides[1]},
                "output_stride": w.strides[0],
                "in_filter": [sum(map(mul, tap, w.strides[2:])) for taps in phases for tap, _ in taps],
                "in_window": [offset for taps in phases for _, offset in taps],
                "first_taps": [0, *itertools.accumulate(map(len, phases))],
                "size": operands[-1].shape[:-1],
                "steps": counts,
                "phases": list(itertools.product(*map(range, counts))),
            },
        },
        grid=(block.slabs, block.rows(task)),
        threads=32 * block.warps,
        shared=block.shared,
        code=epilogue.code,
        name=block.name,
    )


def _filter_plan(task: Task, block: _Block) -> Plan:
    op, x, w, y = operands_of(task.problem)
    groups, boxes, (taps,) = op.geometry.groups, block.boxes, block.boxes.phases()
    rows = min(max(block.rows(task), ceil_div(boxes.total, _MOST_BOXES)), MAX_GRID[1])
    part, parts = w.fresh(dtype=float32, order=channels_last(w.ndim)), rows * block.constants["SPLITS"]
    plan = kernel_plan(
        task.context,
        "conv_direct_filter",
        constants={
            **_constants(task, block, x.shape[1], y.shape[1]),
            **access("X", x, groups),
            **access("Y", y, groups),
            "T": w.dtype,
        },
        params={
            **named([x, y], "x y"),
            "parts": temporary(stacked(part, parts)),
            "p": {
                "boxes": boxes.params(),
                "x": boxes.image(x, groups),
                "y": boxes.without_halo().image(y, groups),
                "in_window": [offset for _, offset in taps],
                "part_stride": part.numel,
            },
        },
        grid=(block.slabs, rows),
        threads=32 * block.warps,
        shared=block.shared,
    )
    return summed_parts(block.name, task, plan, part, parts)
