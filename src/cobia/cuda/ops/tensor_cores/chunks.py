"""An epilogue as `epilogue.cuh` wants it: the way that each operand takes to and from a warp's chunks."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from cobia.core.layout import Spec, collapse
from cobia.cuda.ops.program import access_of, bind
from cobia.cuda.ops.tensor_cores.epilogue import Epilogue
from cobia.cuda.ops.tensor_cores.tensor_maps import output_map
from cobia.cuda.plan.params import Constant, MapOf, Params

CHUNK_ROWS, RUN = 16, 8  # As in epilogue.cuh.
_MOST_BUFFERS = 4
_MANY_ACCUMULATORS = 160  # Beside which a wide chunk's inputs would spill.
_MOST_UNROLLED = 6000  # Nodes, times a thread's results. More would outgrow the instruction cache.


class Chunks(NamedTuple):
    """What an epilogue adds to a launch."""

    constants: dict[str, Constant]
    operands: Params
    extent: Params
    code: str
    staging: int  # Bytes of shared memory for each warp.
    maps: list[MapOf]  # Of the outputs that TMA stores.


def bind_chunks(
    epilogue: Epilogue,
    rows: int,
    share: tuple[int, int],
    *,
    tma: bool = False,
    middle: Epilogue | None = None,
) -> Chunks:
    """For matrices of so many rows, of which a warp has `share`, rows by columns, at a time."""
    *outer, columns = epilogue.shape
    inputs = len(epilogue.operands) + len(epilogue.sums) - len(epilogue.program.results)
    sizes, row_strides = collapse(outer, [view.spec.strides[:-1] for view in epilogue.operands])
    vectors = middle.operands if middle else ()
    arrays = [*epilogue.operands, *epilogue.sums, *vectors]
    row_strides += [[0] * len(sizes)] * (len(epilogue.sums) + len(vectors))
    access = [_access(view.spec) for view in arrays]
    access[len(epilogue.operands) : len(arrays) - len(vectors)] = ["SUMMED"] * len(epilogue.sums)
    per_column = [
        at >= len(arrays) - len(vectors) or (at < inputs and not any(steps))
        for at, steps in enumerate(row_strides)
    ]
    is_crowded = prod(share) * (1 + epilogue.halves) // 32 >= _MANY_ACCUMULATORS and (
        epilogue.halves or not all(per_column[:inputs])
    )
    width = 32 if share[1] % 64 or is_crowded else 64
    # Outputs come first, since narrow stores cost more than narrow loads.
    buffered = [
        at
        for at in range(len(epilogue.operands))[::-1]
        if access[at] == "VECTOR" and arrays[at].spec.dtype.is_low_precision and not per_column[at]
    ][:_MOST_BUFFERS]
    found = {
        at: output_map(arrays[at], rows, (CHUNK_ROWS, width))
        for at in sorted(buffered)
        if tma and at >= inputs
    }
    maps = {at: each for at, each in found.items() if each}
    strides = [(*steps, view.spec.strides[-1]) for steps, view in zip(row_strides, arrays, strict=True)]
    binding = bind(
        epilogue.program,
        arrays,
        access,
        strides,
        given=1 + epilogue.halves,
        middle=middle.program if middle else None,
    )
    is_short = prod(share) // 32 * len(epilogue.program.nodes) <= _MOST_UNROLLED
    constants: dict[str, Constant] = {
        **binding.constants,
        "ROW_RANK": len(sizes),
        "CHUNK_COLUMNS": width,
        "HALVES": epilogue.halves,
        "PER_COLUMN": list(map(int, per_column)),
        "BUFFERS": len(buffered),
        "BUFFER": [buffered.index(at) if at in buffered else -1 for at in range(len(arrays))],
        "STORED_BY_TMA": len(maps),
        "MAP": [list(maps).index(at) if at in maps else -1 for at in range(len(arrays))],
        "UNROLL": prod(share) // (CHUNK_ROWS * width) if is_short else 1,
    }
    extent = {"rows": rows, "columns": columns, "row_sizes": sizes}
    staging = len(buffered) * CHUNK_ROWS * width * 2
    return Chunks(constants, binding.operands, extent, binding.code, staging, list(maps.values()))


def _access(spec: Spec) -> str:
    found = access_of(spec, spec.shape, spec.strides, RUN)
    return "STRIDED" if found == "VECTOR" and spec.shape[-1] % RUN else found
