"""Our attention kernels: which tiles to offer, and when to split the keys among blocks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

from cobia.core import dispatch, dtypes
from cobia.core.layout import Spec
from cobia.core.tensor import Tensor
from cobia.cuda.ops.attention.tiling import Matrices, Tiling, attention_plan
from cobia.cuda.plan.composite import composite, copy_each, packed
from cobia.cuda.plan.kernel import ceil_div, run_length
from cobia.cuda.tuning.candidates import Candidate, Refused, Task

LARGEST_HEAD = 256  # Whose queries and results a warp can keep in registers.
_LAUNCH_BYTES = 192 << 10  # What one multiprocessor reads in the time that a second launch takes.


def tensor_cores(task: Task) -> Iterator[Candidate]:
    m = Matrices(task)
    if detour := detour_for_tensor_cores(task, m):
        return iter([detour])
    if m.rows > 32:
        return _candidates(m, _for_many_rows(m))
    ways, raced = _for_decoding(m)
    return (each._replace(last_resort=at >= raced) for at, each in enumerate(_candidates(m, ways)))


def general(task: Task) -> Iterator[Candidate]:
    m = Matrices(task)
    own = 1 if m.rows <= 32 else 2 if m.q.dtype is dtypes.float64 else 4
    panels = min(ceil_div(m.width, 32), 4)
    tiling = Tiling("attention", 16 * own, 32 * panels, 64, {"OWN": own, "PANELS": panels})
    ways = [(tiling, 1)] if suits_tensor_cores(m) else [(tiling, m.splits(tiling, 2)), (tiling, 1)]
    return (each._replace(last_resort=suits_tensor_cores(m)) for each in _candidates(m, ways))


def has_packed_rows(spec: Spec) -> bool:
    """Whether the last dimension is dense, and each row starts at a multiple of 16 bytes."""
    return run_length(spec, spec.shape, spec.strides) * spec.dtype.itemsize == 16


def suits_tensor_cores(m: Matrices) -> bool:
    sizes_fit = all(size % 8 == 0 and 0 < size <= LARGEST_HEAD for size in (m.depth, m.width))
    return m.q.dtype.is_half and m.keys > 0 and sizes_fit


def detour_for_tensor_cores(task: Task, m: Matrices) -> Candidate | None:
    """The way by copies, if the operands need it. Raises if no copy would do."""
    if not suits_tensor_cores(m):
        raise Refused(f"it needs keys, and head sizes that are multiples of 8 up to {LARGEST_HEAD}")
    problem, at = task.problem, m.op.arity
    # The operands that tensor cores read or write: not the mask, the lengths or the statistics.
    places = [0, 1, 2, at, *range(at + 2, at + 2 + min(len(m.gradients), 4))]
    awkward = [place for place in places if not has_packed_rows(problem.operands[place])]
    count = len(problem.inputs)

    def body(*tensors: Tensor) -> None:
        inputs = [packed(x, range(x.ndim)) if i in awkward else x for i, x in enumerate(tensors[:count])]
        if len(problem.outputs) == 1 and count not in awkward:
            return dispatch.write(problem.op, inputs, tensors[count])
        copy_each(dispatch.apply_all(problem.op, inputs), tensors[count:])

    return composite("packed", task, body) if awkward else None


def _candidates(m: Matrices, ways: Iterable[tuple[Tiling, int]]) -> Iterator[Candidate]:
    found = {}
    for tiling, splits in ways:
        name = f"{tiling.file} {tiling.rows}x{tiling.keys}x{tiling.columns}"
        name += f" in {splits} parts" * (splits > 1)
        if tiling.shared <= m.context.max_shared:
            found[name] = Candidate(name, partial(attention_plan, name, m, tiling, splits))
    return iter(found.values())


def _for_decoding(m: Matrices) -> tuple[list[tuple[Tiling, int]], int]:
    """Warps share out the keys, and blocks too unless the keys are few. The first so many ways are raced."""
    row_warps = ceil_div(m.rows, 16)
    warp_keys = 32 if m.depth + m.width <= 128 else 16
    small = _mma(m, row_warps, 4, warp_keys, m.width)
    # Blocks that would idle can each take some columns of the values, which needs no combining.
    cuts = [cut for cut in (2, 4) if m.width % (16 * cut) == 0 and m.count * cut <= m.context.sm_count]
    columns = m.width // max(cuts, default=1)
    whole = _mma(m, row_warps, 8 // row_warps, warp_keys, columns)
    split = [(small, m.splits(small, per_sm)) for per_sm in (2, 1)]
    if m.count < m.context.sm_count and m.reach * (m.depth + columns) * 2 <= _LAUNCH_BYTES:
        # A race would favour splitting. Between a model's other kernels it loses several microseconds.
        return [(whole, 1), *split], 1
    return [*split, (whole, 1)], 3


def _for_many_rows(m: Matrices) -> list[tuple[Tiling, int]]:
    """Larger tiles read the keys less often, and smaller ones fill the GPU sooner."""
    warp_keys = 64 if m.depth + m.width <= 256 else 32
    usual, tall = (_mma(m, warps, 1, warp_keys, m.width) for warps in (4, 8))
    if m.blocks(usual) >= m.context.sm_count:
        return [(usual, 1), (tall, 1)]
    ways = [(usual, 1), (_mma(m, 2, 2, warp_keys // 2, m.width), 1)]
    ways.insert(0 if m.reach > 8 * usual.keys else 2, (usual, m.splits(usual, 2)))
    return ways


def _mma(m: Matrices, row_warps: int, key_warps: int, warp_keys: int, columns: int) -> Tiling:
    # The sizes of `Tile` and `Share` in attention_mma.cu.
    key_pitch, value_pitch = (ceil_div(size, 16) * 16 + 8 for size in (m.depth, columns))
    tile = key_warps * warp_keys * (key_pitch + value_pitch) * 2
    shares = row_warps * key_warps * 16 * (value_pitch + 2) * 4 * (key_warps > 1)
    # Warps that share out a tile soon finish it, so more must be on the way.
    stages = 3 if key_warps > 1 and 3 * tile <= m.context.max_shared else 2
    constants = {
        "DEPTH": m.depth,
        "WIDTH": columns,
        "KEY_WARPS": key_warps,
        "WARP_KEYS": warp_keys,
        "STAGES": stages,
    }
    threads, shared = 32 * row_warps * key_warps, max(stages * tile, shares)
    return Tiling("attention_mma", 16 * row_warps, columns, key_warps * warp_keys, constants, threads, shared)
