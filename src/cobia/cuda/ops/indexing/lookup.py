"""The index arrays of an op, as lookup.cuh wants them."""

from __future__ import annotations

from collections.abc import Sequence

from cobia.core.layout import Spec
from cobia.cuda.plan.params import BadIndexReport, Constant, Params
from cobia.ops.indexed import Lookup


def bind_lookup(
    lookup: Lookup,
    table: Spec,
    indices: Sequence[Spec],
    sizes: Sequence[int],
    strides: Sequence[Sequence[int]],
) -> tuple[dict[str, Constant], Params]:
    """The constants and the fields of `Lookup` in lookup.cuh."""
    constants: dict[str, Constant] = {
        "Int": indices[0].dtype,
        "INDICES": len(indices),
        "RANK": len(sizes),
        "WRAPS": lookup.wraps,
    }
    extents = [table.shape[dim] for dim in lookup.dims]
    return constants, {"report": BadIndexReport(), "sizes": sizes, "extents": extents, "strides": strides}
