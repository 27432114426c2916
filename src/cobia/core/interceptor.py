"""Following plain code on tensors: how `compile`, `vjp`, `explain` and composites see a function's ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from cobia.core.op import Op
from cobia.core.tensor import Tensor
from cobia.core.thread_local import ThreadLocal


class Interceptor(Protocol):
    """Receives every op of its thread in place of the device."""

    def apply(self, op: Op, inputs: Sequence[Tensor]) -> list[Tensor]: ...

    def write(self, op: Op, inputs: Sequence[Tensor], out: Tensor) -> None:
        """`op` copies from `inputs` into `out`."""

    def read(self, tensor: Tensor, how: str) -> None:
        """The values of `tensor` are about to go where the interceptor cannot follow."""


class Observer:
    """An interceptor that is shown `out=` as the device would get it, and not as an op and then a copy."""

    is_eager = False  # Whether the ops go on to the device, with no transform to fuse them.


current_interceptor: ThreadLocal[Interceptor | None] = ThreadLocal(None)


def is_eager() -> bool:
    interceptor = current_interceptor.value
    return interceptor is None or (isinstance(interceptor, Observer) and interceptor.is_eager)
