"""Our kernels for attention's gradient, in the terms of attention_backward.cuh."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from cobia.core import dtypes
from cobia.core.plan import Plan, concatenate
from cobia.cuda.ops.attention.kernels import detour_for_tensor_cores, suits_tensor_cores
from cobia.cuda.ops.attention.tiling import GRADIENTS, Matrices
from cobia.cuda.plan.kernel import THREADS, ceil_div, kernel_plan
from cobia.cuda.plan.params import Constant, Params
from cobia.cuda.tuning.candidates import Candidate, Task

_MOST_COLUMNS = 256  # Of gradients that a warp can keep in registers.
_ROW_BYTES = 40  # At most, of a `Row`.


class _Pass(NamedTuple):
    """A launch whose blocks each own so many rows or keys, and one of `cuts` parts of the columns."""

    owned: int
    cuts: int
    constants: Mapping[str, Constant]
    threads: int = THREADS
    shared: int = 0


def tensor_cores(task: Task) -> Iterator[Candidate]:
    m = Matrices(task)
    if detour := detour_for_tensor_cores(task, m):
        yield detour
        return
    # Long tiles spend less on barriers, and short ones leave room for more blocks.
    usual = 64 if m.depth + m.width <= 128 else 32
    shapes = [(4, usual), (8, 64)] if m.depth + m.width <= 256 else [(4, usual), (2, 16)]
    for warps, others in shapes:
        passes = [_mma(m, by_keys, warps, others) for by_keys in (False, True)]
        if max(each.shared for each in passes) <= m.context.max_shared:
            name = f"attention_backward_mma {16 * warps}x{others}"
            yield Candidate(name, partial(_plan, name, m, "attention_backward_mma", passes, True))


def general(task: Task) -> Iterator[Candidate]:
    m, name = Matrices(task), "attention_backward"
    own = 2 if m.q.dtype is dtypes.float64 else 4
    passes = []
    for columns in (max(m.depth, 1), max(m.depth, m.width)):
        panels = min(ceil_div(columns, 32), 4)
        passes.append(_Pass(16 * own, ceil_div(columns, 32 * panels), {"OWN": own, "PANELS": panels}))
    yield Candidate(name, partial(_plan, name, m, name, passes), last_resort=suits_tensor_cores(m))


def _mma(m: Matrices, by_keys: bool, warps: int, others: int) -> _Pass:
    cuts = ceil_div(m.depth + m.width * by_keys, _MOST_COLUMNS)
    # The size of `Shared` in attention_backward_mma.cu.
    pitches = sum(ceil_div(size, 16 * cuts) * 16 * cuts + 8 for size in (m.depth, m.width))
    shared = (16 * warps + 2 * others) * pitches * 2 + 2 * others * _ROW_BYTES
    constants = {"DEPTH": m.depth, "WIDTH": m.width, "OTHERS": others, "CUTS": cuts}
    return _Pass(16 * warps, cuts, constants, 32 * warps, shared)


def _plan(name: str, m: Matrices, file: str, passes: Sequence[_Pass], keeps_deltas: bool = False) -> Plan:
    """A launch by rows for the query's gradient, and then one by keys for the key's and the value's."""
    deltas = m.q.fresh((m.count * m.rows * keeps_deltas,), m.q.dtype.accumulator)
    gradients: Params = {
        "gradients": {name: m.gradients.get(name) for name in GRADIENTS},
        "g": m.stride_params(GRADIENTS),
    }
    launches = []
    for by_keys, each in zip((False, True), passes, strict=True):
        tiles = ceil_div(m.keys if by_keys else m.rows, each.owned), each.cuts
        flags = {"BY_KEYS": by_keys, "FOR_MASK": "dmask" in m.gradients and not by_keys}
        launch = kernel_plan(
            m.context,
            file,
            constants={**m.constants, **flags, **each.constants},
            params={**m.params(tiles, deltas), **gradients},
            grid=m.count * tiles[0] * tiles[1],
            threads=each.threads,
            shared=each.shared,
        )
        launches.append(launch)
    return concatenate(name, launches, deltas.nbytes)
