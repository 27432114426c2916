"""A network's first convolution, whose image has too few channels for the other kernels on tensor cores."""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd, prod

from cobia.core.layout import channels_last
from cobia.core.plan import Plan
from cobia.cuda.ops.conv.operands import operands_of
from cobia.cuda.ops.program import bind_epilogue, epilogue_operands
from cobia.cuda.ops.stencil import as_volume
from cobia.cuda.plan.kernel import ceil_div, kernel_plan
from cobia.cuda.plan.params import named
from cobia.cuda.tuning.candidates import Candidate, Refused, Task
from cobia.ops.conv import Conv

_PIXELS = 256  # Of a block's tile.
_MOST_CHANNELS = 4
_SHARED_BYTES = 48 << 10


def stem(task: Task) -> Iterator[Candidate]:
    op, x, w, y = operands_of(task.problem)
    geometry, channels = op.geometry, x.shape[1]
    is_plain = geometry.groups == prod(geometry.dilation) == 1 and y.shape[1] % 8 == 0
    if not (isinstance(op, Conv) and is_plain and x.dtype.is_low_precision and channels <= _MOST_CHANNELS):
        return
    x, w, y = map(as_volume, (x, w, y))
    kernel, result, stride = w.shape[2:], y.shape[2:], (1, 1, *geometry.stride)[-3:]
    slots = channels + channels * stride[2] % 2
    columns = min(
        (32, 16, 64, _PIXELS), key=lambda n: ceil_div(result[1], _PIXELS // n) * ceil_div(result[2], n)
    )
    rows, outputs = _PIXELS // columns, 32 if -y.shape[1] % 64 >= 32 else 64
    row_chunks = ceil_div(kernel[2] * slots, 8)
    lines, pitch = (
        kernel[0] * ((rows - 1) * stride[1] + kernel[1]),
        (columns - 1) * stride[2] * slots + 8 * row_chunks,
    )
    weights = ceil_div(prod(kernel[:2]) * row_chunks, 2) * 16 * outputs
    if 2 * (lines * pitch + weights) > _SHARED_BYTES:
        raise Refused("its filters and a tile of the image do not fit in shared memory")

    def build() -> Plan:
        tiles = [y.shape[0], result[0], ceil_div(result[1], rows), ceil_div(result[2], columns)]
        is_planar = y.strides[-1] == 1 and result[2] % 2 == 0
        order, run = (range(5), gcd(result[2], 8)) if is_planar else (channels_last(5), 8)
        operands = [as_volume(spec).permute(order) for spec in epilogue_operands(task.problem)]
        epilogue, slices = bind_epilogue(task.problem, operands, run), ceil_div(y.shape[1], outputs)
        resident = 2 * task.context.sm_count  # Each loads its filters once.
        return kernel_plan(
            task.context,
            "conv_stem",
            constants={
                **epilogue.constants,
                "T": x.dtype,
                "CHANNELS": channels,
                "SLOTS": slots,
                "KERNEL_SIZE": kernel,
                "STRIDE": stride,
                "TILE_ROWS": rows,
                "TILE_COLUMNS": columns,
                "OUTPUTS": outputs,
                "PLANAR": is_planar,
                "RUN": run,
            },
            params={
                **named(task.problem.operands, "x w"),
                "epilogue": epilogue.operands,
                "p": {
                    "count": prod(tiles),
                    "outputs": y.shape[1],
                    "tiles": tiles,
                    "image": x.shape[2:],
                    "result": result,
                    "before": (0, 0, *geometry.before)[-3:],
                    "x_strides": x.strides,
                    "w_strides": w.strides,
                },
            },
            grid=(min(prod(tiles), max(resident // slices, 1)), slices),
            code=epilogue.code,
        )

    yield Candidate("conv_stem", build)
