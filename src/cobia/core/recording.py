"""What one eager call did: the plans that it ran, and on which of its arguments and temporaries."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cobia.core.backend import Backend, Stream
from cobia.core.buffer import NO_MEMORY, Buffer
from cobia.core.layout import Spec
from cobia.core.plan import NULL, Executor, Pointer
from cobia.core.tensor import Tensor
from cobia.core.thread_local import ThreadLocal

_MOST_STEPS = 512  # Beyond this, as in a loop over time, a replay's code would be large and slow to build.


class Step(NamedTuple):
    executor: Executor
    inputs: list[Pointer]
    outputs: list[Pointer]


class Recording:
    """Its bases are the call's arrays and passed-on numbers, then the fixed and new buffers in order of use.

    It keeps no new buffer alive, so a recorded call needs no more memory than any other.
    """

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.arrays = arrays
        self.is_repeatable = True
        self.backend: Backend[Stream] | None = None
        self.steps: list[Step] = []
        self.guard: Callable[[Callable[[], Any]], Any] | None = None  # A replay must run inside it.
        self.fixed: dict[int, Buffer] = {}  # Those that every call uses.
        self.new: dict[int, Spec] = {}  # What the new buffers were allocated for.
        self.wrapped: list[Tensor] = []  # What other libraries' arrays among the arguments became.
        self.unwrapped: dict[int, Tensor] = {}  # What those among the results were, by their `id`.
        # For each number among the arrays, the operand that it became, and what gives that its address.
        self.numbers: dict[int, tuple[Tensor, Callable[[Any], int]]] = {}
        self._origins: weakref.WeakKeyDictionary[Buffer, tuple[int, int]] = weakref.WeakKeyDictionary()
        for base, array in enumerate(arrays):
            if type(array) is Tensor:
                self._origins.setdefault(array.buffer, (base, array.address))

    def knows(self, buffer: Buffer) -> bool:
        return buffer in self._origins

    def position(self, array: Any) -> int | None:
        """Where this very object first is among the call's arrays."""
        return next((base for base, each in enumerate(self.arrays) if each is array), None)

    def pointer(self, tensor: Tensor) -> Pointer:
        buffer = tensor.buffer
        if buffer is NO_MEMORY:
            bases = (Pointer(base) for base, (operand, _) in self.numbers.items() if operand is tensor)
            return next(bases, Pointer(NULL, tensor.address))
        while buffer.parent is not None and buffer not in self._origins:
            buffer = buffer.parent
        if buffer not in self._origins:
            if not buffer.constant:
                self.is_repeatable = False
                return Pointer(NULL)
            self.fixed[self._add(buffer)] = buffer
        base, address = self._origins[buffer]
        return Pointer(base, tensor.address - address)

    def note_wrapped(self, array: Any, tensor: Tensor) -> None:
        if type(array) is not Tensor and (base := self.position(array)) is not None:
            self._origins[tensor.buffer] = base, tensor.address
            self.wrapped.append(tensor)

    def note_number(self, number: float, operand: Tensor, bits_of: Callable[[Any], int]) -> None:
        if (base := self.position(number)) is not None:
            # One object may have been two arguments, which may yet differ.
            self.is_repeatable &= base not in self.numbers
            self.numbers[base] = operand, bits_of

    def note_state(self, buffer: Buffer, guard: Callable[[Callable[[], Any]], Any]) -> None:
        """Memory that outlives the call and is no argument's. `guard(run)` makes it safe to use."""
        if buffer not in self._origins:
            self.fixed[self._add(buffer)], self.guard = buffer, guard

    def note_new(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self.new[self._add(tensor.buffer)] = tensor.spec

    def note_launch(
        self,
        backend: Backend[Stream],
        executor: Executor,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        self.is_repeatable &= self.backend in (None, backend) and len(self.steps) < _MOST_STEPS
        if self.is_repeatable:
            self.backend = backend
            self.steps.append(Step(executor, [*map(self.pointer, inputs)], [*map(self.pointer, outputs)]))

    def _add(self, buffer: Buffer) -> int:
        base = len(self.arrays) + len(self.fixed) + len(self.new)
        self._origins[buffer] = base, buffer.address
        return base


current_recording: ThreadLocal[Recording | None] = ThreadLocal(None)


def unrepeatable() -> None:
    """The call in progress does more than to run plans: it reads values, say, or warns."""
    if (recording := current_recording.value) is not None:
        recording.is_repeatable = False
