"""From a `.cu` file, its constants and its parameters to a launch."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cobia.core.backend import Plan
from cobia.core.dtypes import DType
from cobia.core.errors import ArgumentError, CudaError
from cobia.core.layout import MAX_ALIGN, Spec
from cobia.cuda.plan.sources import include_path
from cobia.cuda.tuning.candidates import KernelError
from cobia.driver.context import Context
from cobia.driver.kernel import Launch, load_kernel
from cobia.driver.nvrtc import Source

THREADS = 256
NARROW_LIMIT = 2**31 - 2**24  # Leaves room for indices that overshoot the end by a grid's stride.

Constant = bool | int | DType | Sequence[int] | Sequence[str]


@dataclass(frozen=True)
class Divisor:
    """A parameter that the kernel divides by."""

    value: int

    def fields(self, wide: bool) -> tuple[int, int, int]:
        value = max(self.value, 1)
        if wide:
            return value, 0, 0
        # n // value == (n * multiplier // 2**32 + n) >> shift, for every n below 2**31.
        shift = (value - 1).bit_length()
        multiplier = (1 << 32) * ((1 << shift) - value) // value + 1
        return value, multiplier - (multiplier >> 31 << 32), shift


def divisors(sizes: Iterable[int]) -> list[Divisor]:
    return [Divisor(size) for size in sizes]


class KernelPlan(Plan):
    """One launch of the kernel `file`, on the addresses of `operands`.

    constants: compiled in. Keep to what a model fixes, so that a new batch or length compiles nothing.
    params: the kernel's other parameters, one list a struct: integers, divisors and bytes, nested at will.
    code: generated definitions, which follow the file.
    name: the plan's, where the file's would not tell it from other candidates.
    """

    def __init__(
        self,
        context: Context,
        file: str,
        operands: Sequence[Spec],
        *,
        constants: Mapping[str, Constant],
        params: Sequence[Sequence[Any]],
        grid: int | Sequence[int],
        threads: int = THREADS,
        shared: int = 0,
        code: str = "",
        name: str = "",
    ) -> None:
        fields = [list(_flatten(group)) for group in params]
        largest = max(_magnitudes(operands, constants.values(), fields))
        if largest >= 2**63:
            raise ArgumentError(f"sizes and strides must be below 2^63, but one is {largest}")
        wide = largest >= NARROW_LIMIT
        lines = [f"using Index = {'long long' if wide else 'int'};", '#include "common.cuh"']
        lines += [_define(name, value) for name, value in {"THREADS": threads, **constants}.items()]
        source = Source(file, "\n".join([*lines, f'#include "{file}.cu"', code]), include_path(file))
        *others, last = (_pack(group, wide) for group in fields)
        # A struct that holds addresses is padded to a multiple of their size.
        scalars = b"".join(packed + bytes(-len(packed) % 8) for packed in others) + last
        self.name = name or file
        try:
            kernel = load_kernel(context, source)
            self._launch = Launch(kernel, grid, threads, len(operands), scalars, shared, early=True).__call__
        except CudaError as error:
            raise KernelError(*error.args) from error

    def run(self, pointers: Sequence[int], workspace: int, stream: Any) -> None:
        self._launch(pointers, stream)


def _define(name: str, value: Constant) -> str:
    if isinstance(value, DType):
        return f"using {name} = {value.name};"
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};"
    kind = "int" if all(size < 2**31 for size in _sizes_in(value)) else "long long"
    if isinstance(value, int):
        return f"constexpr {kind} {name} = {value};"
    return f"__device__ constexpr {kind} {name}[] = {{{', '.join(map(str, value))}}};"


def _sizes_in(value: Constant) -> list[int]:
    items = value if isinstance(value, Sequence) else [value]
    return [abs(item) for item in items if isinstance(item, int)]


def _flatten(group: Iterable[Any]) -> Iterator[int | bytes | Divisor]:
    for item in group:
        if isinstance(item, int | bytes | Divisor):
            yield item
        else:
            yield from _flatten(item)


def _magnitudes(
    operands: Sequence[Spec], constants: Iterable[Constant], fields: Sequence[Sequence[int | bytes | Divisor]]
) -> Iterator[int]:
    """All that must fit in the kernel's `Index`."""
    for constant in constants:
        yield from _sizes_in(constant)
    for spec in operands:
        low, high = spec.extent
        yield max(spec.numel, (high - low) // spec.dtype.itemsize)
    for group in fields:
        for field in group:
            if not isinstance(field, bytes):
                yield field.value if isinstance(field, Divisor) else abs(field)


def _pack(group: Sequence[int | bytes | Divisor], wide: bool) -> bytes:
    parts = []
    for field in group:
        if isinstance(field, bytes):
            parts.append(field)
        else:
            values = field.fields(wide) if isinstance(field, Divisor) else (field,)
            parts.append(struct.pack(f"{len(values)}{'q' if wide else 'i'}", *values))
    return b"".join(parts)


def run_length(spec: Spec, shape: Sequence[int], strides: Sequence[int], dim: int = -1) -> int:
    """How many neighbours along `dim` one aligned access can take, from `spec` seen with these strides."""
    dim %= len(shape)
    length = min(MAX_ALIGN, spec.align) // spec.dtype.itemsize if strides[dim] == 1 else 1
    steps = [stride for d, stride in enumerate(strides) if d != dim and shape[d] > 1]
    while length > 1 and any(step % length for step in (shape[dim], *steps)):
        length //= 2
    return max(length, 1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
