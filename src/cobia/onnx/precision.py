"""Running a float32 file in 16 bits.

Weights are rounded when they load, and a product of one has a 16-bit result. From there on 16 bits spread by
promotion, in which a constant that `fits` counts for nothing. So whatever no product has made stays in
float32, as positions and masks do, and so does all that such a value touches, up to the next product.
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
    has_half = half in dtypes | weights or any(map(is_matrix, small))
    is_product = precision is Precision.PRODUCT
    is_wide = float32 in weights or (float32 in dtypes and not is_product)
    is_wide = is_wide or not all(fits(x.magnitude, half, is_factor=is_product) for x in small)
    return half if has_half and not is_wide else float32


def is_matrix(constant: Known) -> bool:
    """As weights are. Positions are computed, and their frequencies are a vector, or a batch of them."""
    return constant.is_stored and len(constant.shape) > 1 and min(constant.shape[-2:]) > 1


def fits(magnitude: float, half: DType, *, is_factor: bool) -> bool:
    """Whether a constant with that largest value may be rounded.

    It must not be subnormal, as an `eps` may be. Unless it is a product's, whole numbers must stay exact.
    """
    return not magnitude or 4 / half.largest <= magnitude <= (half.largest if is_factor else 2**half.digits)
