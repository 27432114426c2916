"""A repeated call on CuPy's or PyTorch's arrays, with no `Tensor`, `Op` or marshalling on the way.

Most calls turn out to be one launch, from some of their arrays into a new one. What it takes to launch that
again depends only on the arguments' layouts and plain values, so it is remembered under those.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

from cobia.core.adapter import ADAPTERS, Adapter
from cobia.core.backend import Backend, Stream, backend_for
from cobia.core.dtypes import DType
from cobia.core.layout import Spec
from cobia.core.plan import Executor
from cobia.core.tensor import Tensor

_PLAIN = frozenset([type(None), bool, int, str, DType])
_INTEGERS = frozenset([int])


class FastPath(NamedTuple):
    backend: Backend[Stream]
    executor: Executor
    inputs: tuple[int, ...]  # Which of the call's arrays it reads.
    spec: Spec
    nbytes: int


def describe(adapter: Adapter, values: Sequence[Any]) -> tuple[tuple[Any, ...], list[int]] | None:
    """A key for the arguments, and the addresses of the arrays among them. None if there can be no key."""
    key: list[Any] = []
    addresses = []
    for value in values:
        kind = type(value)
        if kind in _PLAIN or (kind is tuple and _INTEGERS.issuperset(map(type, value))):
            key += kind, value
        elif kind is float:
            key += kind, value.hex()  # The two zeros are equal, and NaN is not.
        elif ADAPTERS.get(kind) is adapter and (seen := adapter.peek(value)):
            addresses.append(seen[1])
            key += seen[0], addresses.index(seen[1])  # An array that is passed twice has a key of its own.
        else:
            return None
    return tuple(key), addresses


def run(path: FastPath, adapter: Adapter, addresses: Sequence[int]) -> Any:
    """The call's result. None during a capture, which needs the slow path."""
    backend, executor, inputs, spec, nbytes = path
    backend.current_stream()  # It readies the thread, and raises for an earlier bad index.
    allocator = adapter.allocator(spec.device)
    assert allocator is not None
    stream = allocator.stream
    if backend.is_capturing(stream):
        return None
    result = allocator.allocate(nbytes, spec)
    pointers = [*map(addresses.__getitem__, inputs), result.address]
    if executor.workspace:
        scratch = allocator.allocate(executor.workspace, None)
        executor.run(pointers, scratch.address, stream)
    else:
        executor.run(pointers, 0, stream)
    return adapter.unwrap(Tensor(result, result.address, spec))


def record(
    addresses: Sequence[int],
    arrays: Sequence[Tensor],
    launches: Sequence[tuple[Executor, Sequence[int]]],
    result: Any,
) -> FastPath | None:
    """From a call that took the slow path. Its launch is matched to its arrays by address."""
    if len(launches) != 1 or type(result) is not Tensor or len(arrays) != len(addresses):
        return None
    ((executor, (*inputs, output)),), spec = launches, result.spec
    is_new = result.address == output and output not in addresses
    is_whole = spec.is_dense and spec.nbytes == result.buffer.nbytes
    is_unclear = any(
        a.address != b.address and a.may_overlap(b) for a, b in combinations([*arrays, result], 2)
    )
    are_plain = all(each.numel() and each.device is spec.device for each in (*arrays, result))
    if is_unclear or not (is_new and is_whole and are_plain and set(inputs) <= set(addresses)):
        return None
    return FastPath(
        backend_for(spec.device), executor, tuple(map(addresses.index, inputs)), spec, spec.nbytes
    )
