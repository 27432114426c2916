"""What the kernels on tensor cores need of a multiprocessor, and how many of their blocks it then holds."""

from __future__ import annotations

from cobia.cuda.ops.attention.tiling import Matrices
from cobia.cuda.plan.kernel import blocks_by_shared, ceil_div
from cobia.cuda.plan.params import Constant

_REGISTERS = 1 << 16  # Of a multiprocessor.


def tile_bytes(m: Matrices, rows: int, *widths: int) -> int:
    """Of a `Tile` of each width."""
    planes = 1 if m.q.dtype.is_half else 3
    return sum(planes * rows * ceil_div(columns, 32) * 64 for columns in widths)


def mask_bytes(m: Matrices, rows: int, keys: int) -> int:
    """Of a `MaskTile`, which has one row even if there is no mask."""
    return (rows if m.mask and not m.mask_is_by_key else 1) * (keys * (m.mask or m.q).dtype.itemsize + 16)


def constants(m: Matrices, threads: int, shared: int, columns: int, whole_tiles: bool) -> dict[str, Constant]:
    """For warps that keep so many columns in fragments, and may all read `whole_tiles`."""
    # For addresses, the factors that only wgmma leaves in shared memory, floats on their way, and Philox.
    spare = 32 + 32 * (m.context.capability != (9, 0)) + 96 * (not m.q.dtype.is_half) + 16 * m.op.has_dropout
    registers = ceil_div(columns // 2 + spare, 8) * 8
    return {
        "BLOCKS": max(min(_REGISTERS // (threads * registers), blocks_by_shared(m.context, shared)), 1),
        "WARPGROUPS": whole_tiles and threads % 128 == 0,
        "GROUPED": m.group > 1,
        "MASK_BY_KEY": m.mask_is_by_key,
    }
