"""From a matrix to the codes, scales and zero points of a quantised weight, in plain ops."""

from __future__ import annotations

from functools import reduce
from operator import or_

from cobia.core import dtypes
from cobia.core.tensor import Tensor
from cobia.ops import unary
from cobia.ops.binary import bitwise_left_shift, clamp, where
from cobia.ops.movement import pad
from cobia.ops.reduce import amax, amin

# Where in an int32 each of eight consecutive int4 codes starts. One mask then picks a pair of neighbours, in
# the halves of a register, as tensor cores take them.
NIBBLE_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
NIBBLES = len(NIBBLE_SHIFTS)
_LARGEST = {"int8": 127, "fp8": 448, "int4": 15}


def round_to_nearest(weight: Tensor, scheme: str, block: tuple[int, int]) -> list[Tensor]:
    """The data and the scales, by each block's largest magnitude. int4 spans its range, with zero points."""
    (rows, columns), (height, width), largest = weight.shape, block, _LARGEST[scheme]
    tall, wide = -(-rows // height), -(-columns // width)
    blocks = _padded(weight, height, width).reshape(tall, height, wide, width).to(dtypes.float32)
    if scheme == "int4":
        low = clamp(amin(blocks, (1, 3), keepdim=True), max=0)
        span = clamp(amax(blocks, (1, 3), keepdim=True), min=0) - low
        # With small blocks, the scales are a good part of what a product reads.
        scales = (span / largest).to(weight.dtype if weight.dtype.is_half else dtypes.float32)
    else:
        scales = amax(unary.abs(blocks), (1, 3), keepdim=True) / largest
    steps = where(scales == 0, 1, scales).to(dtypes.float32)

    def in_steps(x: Tensor) -> Tensor:
        return unary.nan_to_num(x / steps)  # A block that is not finite keeps that in its scale.

    zero_points = []
    if scheme == "int4":
        zero = clamp(unary.round(in_steps(-low)), 0, largest)
        codes = clamp(unary.round(in_steps(blocks)) + zero, 0, largest).to(dtypes.uint8)
        zero_points.append(zero.to(dtypes.int8))
    else:
        scaled = clamp(in_steps(blocks), -largest, largest)
        codes = unary.round(scaled).to(dtypes.int8) if scheme == "int8" else _e4m3_bits(scaled)
    codes = codes.reshape(tall * height, wide * width)[:rows, :columns]
    data = pack_nibbles(codes) if scheme == "int4" else [codes]
    return [x.contiguous() for x in (*data, *(x.reshape(tall, wide) for x in (scales, *zero_points)))]


def pack_nibbles(codes: Tensor) -> list[Tensor]:
    words = _padded(codes, 1, NIBBLES)
    nibbles = (words[:, at::NIBBLES].to(dtypes.int32) & 15 for at in range(NIBBLES))
    return [reduce(or_, map(bitwise_left_shift, nibbles, NIBBLE_SHIFTS))]


def _e4m3_bits(x: Tensor) -> Tensor:
    """Of values up to 448. A significand that rounds up to 16 carries into the exponent by itself."""
    magnitude = unary.abs(x)
    exponent = clamp(unary.floor(unary.log2(magnitude)), -6, 8).to(dtypes.int32)  # Subnormals share -6.
    significand = unary.round(magnitude * bitwise_left_shift(1, 8 - exponent) / 32).to(dtypes.int32)
    return ((exponent + 6) * 8 + significand + where(x < 0, 128, 0)).to(dtypes.uint8)


def _padded(matrix: Tensor, height: int, width: int) -> Tensor:
    extra = (0, -matrix.shape[1] % width, 0, -matrix.shape[0] % height)
    return pad(matrix, extra) if any(extra) else matrix
