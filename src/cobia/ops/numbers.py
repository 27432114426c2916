"""A user's numbers as operands of an eager call on a GPU, so that a new value needs no new plan.

Such an operand has no memory: its address is the number's bits.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import ClassVar

from cobia.core import dtypes
from cobia.core.buffer import NO_MEMORY
from cobia.core.device import CPU, Device
from cobia.core.dtypes import DType
from cobia.core.interceptor import current_interceptor
from cobia.core.layout import Spec
from cobia.core.op import Op
from cobia.core.recording import current_recording
from cobia.core.tensor import Tensor
from cobia.ops.program import Number


@dataclass(frozen=True)
class WithNumbers(Op):
    """An `Elementwise`, whose program's numbers give way to the last `count` inputs."""

    op: Op
    count: int

    pointwise: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return self.op.name

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self.op.infer(*inputs[: len(inputs) - self.count])


def takes_number_operands(device: Device) -> bool:
    """Transforms must see the numbers, and the CPU has no kernel parameters to put them in."""
    return device is not CPU and current_interceptor.value is None


def number_operand(number: Number, spec: Spec) -> Tensor:
    """`spec` has no dimensions, and the dtype of a program's number, which is not bool."""
    bits_of = _BITS.get(spec.dtype, _integer_bits)
    operand = Tensor(NO_MEMORY, bits_of(number), spec)
    if (recording := current_recording.value) is not None:
        recording.note_number(number, operand, bits_of)
    return operand


def _integer_bits(number: Number) -> int:
    return int(number) % 2**64  # A narrower integer is the low bytes, and so wraps.


def _float32_bits(number: Number) -> int:
    try:
        return _from_bytes(_pack_float32(number), "little")
    except (OverflowError, struct.error):
        return _float32_bits(inf if number > 0 else -inf)


_from_bytes, _pack_float32 = int.from_bytes, struct.Struct("<f").pack
_BITS: dict[DType, Callable[[Number], int]] = {
    dtypes.float32: _float32_bits,
    dtypes.float64: lambda number: _from_bytes(struct.pack("<d", number), "little"),
}
