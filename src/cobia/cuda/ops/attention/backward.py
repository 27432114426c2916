"""Our kernels for attention's gradient, in the terms of attention_backward.cuh."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from cobia.core import dtypes
from cobia.core.layout import Spec
from cobia.core.plan import Plan, concatenate
from cobia.cuda.ops.attention import resources
from cobia.cuda.ops.attention.kernels import repacking_for_tensor_cores, suits_tensor_cores
from cobia.cuda.ops.attention.tiling import GRADIENTS, Matrices
from cobia.cuda.plan.kernel import THREADS, ceil_div, even_share, kernel_plan
from cobia.cuda.plan.params import Params, temporary
from cobia.cuda.tuning.candidates import Candidate, Task

_MOST_COLUMNS = 256  # Of 16-bit gradients that a warp can keep in registers.


class _Launch(NamedTuple):
    """Of attention_backward_mma.cu: what its blocks own, and their tiles."""

    owns_rows: bool
    owns_keys: bool
    outer: int
    inner: int

    def __str__(self) -> str:
        return f"{self.outer}x{self.inner}"


def tensor_cores(task: Task) -> Iterator[Candidate]:
    m = Matrices(task)
    if repacking := repacking_for_tensor_cores(task, m):
        yield repacking
        return
    for launches in dict.fromkeys(tuple(_fitted(m, each) for each in form) for form in _forms(m)):
        if all(_shared(m, each) <= m.context.max_shared for each in launches):
            yield _candidate(m, launches)


def general(task: Task) -> Iterator[Candidate]:
    m = Matrices(task)
    build = partial(_general_plan, m)
    yield Candidate(
        "attention_backward", build, last_resort=suits_tensor_cores(m), seconds=3.5 * m.simt_seconds
    )


def _forms(m: Matrices) -> list[list[_Launch]]:
    """One launch reads the operands once. With two, no delta is found twice, and more blocks by rows fit."""
    together = [_Launch(True, True, 64, 64)]
    usual, tall = ([_Launch(True, False, outer, 64), _Launch(False, True, outer, 64)] for outer in (64, 128))
    if not m.q.dtype.is_half:  # Its planes leave room for one block, which two teams keep busy.
        return [tall, usual] if max(m.rows, m.keys) > 64 else [usual]
    if m.rows <= 128:
        return [together, usual] if m.keys > 128 else [together]
    return [usual, together if m.count * m.rows < 128 * m.context.sm_count else tall]


def _fitted(m: Matrices, launch: _Launch) -> _Launch:
    """With smaller tiles for a large head, or for a GPU that has 99 KB a block."""
    tiles = [(launch.outer, 64), (launch.outer, 32), (64, 64), (64, 32), (64, 16), (32, 16)]
    smaller = (launch._replace(outer=outer, inner=inner) for outer, inner in tiles)
    return next((each for each in smaller if _shared(m, each) <= m.context.max_shared), launch)


def _shared(m: Matrices, launch: _Launch) -> int:
    """The size of `Shared`."""
    owns_rows, owns_keys, outer, inner = launch
    mask = max(
        owns_rows * resources.mask_bytes(m, outer, inner), owns_keys * resources.mask_bytes(m, inner, outer)
    )
    return resources.tile_bytes(m, outer + 2 * inner, m.qk_dim, m.v_dim) + 2 * (12 * inner + mask)


def _is_apart(m: Matrices) -> bool:
    return m.qk_dim + m.v_dim > _MOST_COLUMNS * 2 // m.q.dtype.itemsize


def _key_blocks(m: Matrices, launch: _Launch) -> int:
    """Of a matrix, for each split of its rows."""
    return ceil_div(m.keys, launch.outer) * (1 + _is_apart(m)) * launch.owns_keys


def _splits(m: Matrices, launch: _Launch) -> int:
    """Among how many blocks to split the rows, so that those which own keys fill the GPU."""
    tiles = ceil_div(m.rows, launch.inner)
    per_sm = 4 if m.op.causal else 2  # Under a causal mask the first keys have most of the work.
    most = min(per_sm * m.context.sm_count // (m.count * _key_blocks(m, launch)), tiles // 4)
    return even_share(tiles, max(most, 1))


def _candidate(m: Matrices, launches: tuple[_Launch, ...]) -> Candidate:
    splits = _splits(m, launches[-1])
    name = f"attention_backward_mma {' then '.join(map(str, launches))}" + f" in {splits} parts" * (
        splits > 1
    )
    return Candidate(name, partial(_mma_plan, name, m, launches, splits))


def _mma_plan(name: str, m: Matrices, launches: tuple[_Launch, ...], splits: int) -> Plan:
    deltas = m.count * m.rows * (len(launches) > 1)
    sums_at = ceil_div(deltas, 4) * 4 if splits > 1 else deltas
    sums = m.q.fresh((m.count * m.keys, splits if splits > 1 else 0, m.qk_dim + m.v_dim), dtypes.float32)
    workspace = sums.fresh((sums_at + sums.numel,))
    plans = []
    for launch in launches:
        key_blocks = _key_blocks(m, launch) * splits
        row_blocks = ceil_div(m.rows, launch.outer) * launch.owns_rows
        threads, shared = 2 * launch.outer, _shared(m, launch)
        qk, v = (ceil_div(size, 16) * 16 for size in (m.qk_dim, m.v_dim))
        columns = qk if not launch.owns_keys else max(qk, v) if _is_apart(m) else qk + v
        constants = {
            "QK_DIM": m.qk_dim,
            "V_DIM": m.v_dim,
            "INNER_TILE": launch.inner,
            "OWNS_ROWS": launch.owns_rows,
            "OWNS_KEYS": launch.owns_keys,
            "APART": _is_apart(m),
            "FOR_MASK": "dmask" in m.gradients and launch.owns_rows,
            **resources.constants(m, threads, shared, columns + 2 * launch.inner, True),
        }
        schedule = {"key_blocks": key_blocks, "row_blocks": row_blocks, "sums_at": sums_at, "splits": splits}
        plan = kernel_plan(
            m.context,
            "attention_backward_mma",
            constants={**m.constants, **constants},
            params={**_params(m, (key_blocks + row_blocks, 1), workspace), "s": schedule},
            grid=m.count * (key_blocks + row_blocks),
            threads=threads,
            shared=shared,
        )
        plans.append(plan)
    if splits > 1:
        plans.append(_summing(m, sums, 4 * sums_at))
    return concatenate(name, plans, workspace.nbytes)


def _summing(m: Matrices, sums: Spec, offset: int) -> Plan:
    keys, splits, columns = sums.shape
    dk, dv = ([*steps, row] for *steps, _, row, _ in map(m.strides, ("dk", "dv")))
    return kernel_plan(
        m.context,
        "attention_backward_sum",
        constants={"T": m.q.dtype, "RANK": len(dk)},
        params={
            "sums": temporary(sums, offset),
            "dk": m.gradients["dk"],
            "dv": m.gradients["dv"],
            "p": {
                "count": keys * columns // 4,
                "splits": splits,
                "qk_dim": m.qk_dim,
                "quads": columns // 4,
                "sizes": [*m.batch, m.keys],
                "dk_strides": dk,
                "dv_strides": dv,
            },
        },
        grid=ceil_div(keys * columns // 4, THREADS),
    )


def _general_plan(m: Matrices) -> Plan:
    """A launch by rows for the query's gradient, and then one by keys for the key's and the value's."""
    team_rows = 2 if m.q.dtype is dtypes.float64 else 4
    plans = []
    for by_keys in (False, True):
        columns = max(m.qk_dim, m.v_dim if by_keys else 1)
        panels = min(ceil_div(columns, 32), 4)
        tiles = ceil_div(m.keys if by_keys else m.rows, 16 * team_rows), ceil_div(columns, 32 * panels)
        flags = {"BY_KEYS": by_keys, "FOR_MASK": "dmask" in m.gradients and not by_keys}
        plan = kernel_plan(
            m.context,
            "attention_backward",
            constants={**m.constants, **flags, "TEAM_ROWS": team_rows, "PANELS": panels},
            params=_params(m, tiles, m.q.fresh((0,))),
            grid=m.count * tiles[0] * tiles[1],
        )
        plans.append(plan)
    return concatenate("attention_backward", plans, 0)


def _params(m: Matrices, tiles: tuple[int, int], workspace: Spec) -> Params:
    gradients = {name: m.gradients.get(name) for name in GRADIENTS}
    return {**m.params(tiles, workspace), "gradients": gradients, "g": m.stride_params(GRADIENTS)}
