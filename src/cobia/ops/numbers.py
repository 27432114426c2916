"""A user's numbers as operands of an eager call on a GPU, so that a new value needs no new plan.

Such an operand has no memory: its address is the number's bits.
"""

from __future__ import annotations

from ctypes import c_double, c_float
from dataclasses import dataclass
from typing import ClassVar

from cobia.core import dtypes
from cobia.core.buffer import NO_MEMORY
from cobia.core.device import CPU, Device
from cobia.core.interceptor import current_interceptor
from cobia.core.layout import Spec
from cobia.core.op import Op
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
    if spec.dtype.is_floating_point:  # Either C type overflows to infinity.
        bits = int.from_bytes(
            (c_float if spec.dtype is dtypes.float32 else c_double)(float(number)), "little"
        )
    else:
        bits = int(number) % 2**64  # A narrower integer is the low bytes, and so wraps.
    return Tensor(NO_MEMORY, bits, spec)
