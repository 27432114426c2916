"""Hopper's kernel for two products back to back."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from cobia.core.plan import Plan, Pointer
from cobia.cuda.ops import tensor_cores
from cobia.cuda.ops.tensor_cores.chunks import CHUNK_ROWS, bind_chunks
from cobia.cuda.ops.tensor_cores.configs import shared_room, stages_within
from cobia.cuda.ops.tensor_cores.epilogue import flattened
from cobia.cuda.ops.tensor_cores.gemm import TILE_K, UNALIGNED, Gemm, gemms_of, is_along_k, lies_in_runs
from cobia.cuda.ops.tensor_cores.tensor_maps import panel_map
from cobia.cuda.plan.kernel import ceil_div, kernel_plan
from cobia.cuda.plan.params import View, views
from cobia.cuda.tuning.candidates import Candidate, Refused, Task
from cobia.driver.context import Context
from cobia.ops.compound import BackToBack

_HIDDEN, _WARPGROUPS = 64, 2  # As in back_to_back.cu.
_ENOUGH_STAGES = 3
_PANEL_BYTES = 64 * TILE_K * 2


def back_to_back(task: Task) -> Iterator[Candidate]:
    op, operands = task.problem.op, views(task.problem.operands)
    assert isinstance(op, BackToBack)
    if not tensor_cores.has_wgmma(task.context):
        raise Refused("it needs Hopper's wgmma")
    (made,) = op.first.infer(*task.problem.inputs[: op.arity])
    hidden = View(Pointer(0), made.fresh(op.hidden))  # It is never addressed.
    (first,) = gemms_of(*flattened(op.first, operands[: op.arity], []))
    (second,) = gemms_of(*flattened(op.second, [hidden, *operands[op.arity : -1]], operands[-1:]))
    if not all(map(lies_in_runs, (first.a, first.b, second.a, second.b))):
        raise Refused(UNALIGNED)
    if first.batch > 1 or not is_along_k(first.a) or second.b.pointer != operands[op.arity].pointer:
        raise Refused("the rows of the input or of the output are not evenly spaced and contiguous")
    yield Candidate("back_to_back", partial(_plan, task.context, first, second))


def _plan(context: Context, first: Gemm, second: Gemm) -> Plan:
    x, w1, w2, rows = first.a, first.b, second.b, first.rows
    width = second.columns + -second.columns % (32 if is_along_k(w2) else 64)
    panel_bytes, warps = ceil_div(x.spec.shape[2], TILE_K) * _PANEL_BYTES, 4 * _WARPGROUPS
    stage_bytes, x_bytes = panel_bytes + width * _HIDDEN * 2, _WARPGROUPS * panel_bytes
    room = shared_room(context, x_bytes + _ENOUGH_STAGES * stage_bytes) // warps
    chunks = bind_chunks(
        second.epilogue, rows, (CHUNK_ROWS, width), tma=True, room=room, middle=first.epilogue
    )
    stages, shared = stages_within(context, stage_bytes, x_bytes + warps * chunks.staging)
    return kernel_plan(
        context,
        "back_to_back",
        constants={
            **chunks.constants,
            "T": x.spec.dtype,
            "DEPTH": x.spec.shape[2] + -x.spec.shape[2] % 16,
            "WIDTH": width,
            "RAGGED": bool(first.columns % (2 * _HIDDEN)),
            "W1_ALONG_K": is_along_k(w1),
            "W2_ALONG_K": is_along_k(w2),
            "FACTORS": 3,
            "STAGES": stages,
        },
        params={
            "x": x,
            "w1": w1,
            "w2": w2,
            "operands": chunks.operands,
            "p": {
                "extent": chunks.extent,
                "hidden": first.columns,
                "steps": 2 * ceil_div(first.columns, 2 * _HIDDEN),
            },
            "maps": {"all": [panel_map(x, 64), panel_map(w1, _HIDDEN), panel_map(w2, width), *chunks.maps]},
        },
        grid=min(ceil_div(rows, 64 * _WARPGROUPS), context.sm_count),
        threads=128 * (_WARPGROUPS + 1),
        shared=shared,
        code=chunks.code,
    )
