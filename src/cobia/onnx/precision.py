"""Running a float32 file in 16 bits.

Weights are rounded when they load, and a product of one has a 16-bit result. From there on 16 bits spread by
promotion, in which a modest constant counts for nothing. So whatever no product has made stays in float32,
as positions and masks do, and so does all that such a value touches, up to the next product.
"""

from __future__ import annotations

from collections.abc import Sequence

from cobia.core.dtypes import DType, float32
from cobia.core.tensor import Tensor
from cobia.onnx.lowerings.table import Precision
from cobia.onnx.values import Known


def working_dtype(half: DType, precision: Precision, operands: Sequence[Tensor | Known]) -> DType | None:
    """What an op's operands are cast to, of those that the file has as float32. None leaves them."""
    if precision is Precision.OWN or precision is Precision.WIDE:
        return None if precision is Precision.OWN else float32
    dtypes = {x.dtype for x in operands if isinstance(x, Tensor)}
    constants = [x for x in operands if isinstance(x, Known)]
    weights = {x.weight.dtype for x in constants if x.weight is not None}
    small = [x for x in constants if x.weight is None]
    has_half = half in dtypes | weights or any(map(_is_matrix, small))
    if precision is Precision.PRODUCT:
        fits = float32 not in weights and all(x.magnitude <= half.largest for x in small)
    else:
        fits = float32 not in dtypes | weights and all(_is_modest(x, half) for x in small)
    return half if has_half and fits else float32


def _is_matrix(constant: Known) -> bool:
    """As weights are, and the frequencies that multiply positions are not."""
    return sum(size > 1 for size in constant.shape) > 1


def modest_bound(half: DType) -> float:
    """From here on it cannot tell whole numbers apart."""
    return float(2**half.digits)


def _is_modest(constant: Known, half: DType) -> bool:
    """Nor is an `eps` that would lose its digits."""
    is_tiny = constant.array.size == 1 and 0 < constant.magnitude < 4 / half.largest
    return constant.magnitude < modest_bound(half) and not is_tiny
