"""CuPy's arrays, streams and memory pool."""

from __future__ import annotations

from typing import Any

import cupy

from cobia.core.adapter import Adapter
from cobia.core.buffer import Buffer
from cobia.core.cache import BoundedCache
from cobia.core.device import Device, as_device
from cobia.core.dtypes import as_dtype
from cobia.core.layout import MAX_ALIGN, Spec
from cobia.core.tensor import Tensor
from cobia.driver.context import device_count
from cobia.driver.streams import Handle, Stream
from cobia.interop.memory import shared, spec_of
from cobia.interop.pools import PoolAllocator

_specs: BoundedCache[tuple[Any, ...], tuple[Spec, int, int]] = BoundedCache(4096)  # With their extents.
_pools: BoundedCache[tuple[int, int], _Pool] = BoundedCache(64)  # By device and stream.


class _Pool(PoolAllocator):
    def __init__(self, ordinal: int, stream: cupy.cuda.Stream) -> None:
        device = as_device(f"cuda:{ordinal}")
        super().__init__(device, Stream(Handle(stream.ptr, stream), device=device))
        self._ordinal = ordinal
        self._alloc = cupy.cuda.alloc if device_count() == 1 else self._alloc_on_device

    def allocate(self, nbytes: int, spec: Spec | None) -> Buffer:
        try:
            pointer = self._alloc(nbytes)
        except MemoryError as error:
            raise self.out_of_memory(nbytes, "CuPy", error) from None
        return Buffer(pointer.ptr, nbytes, self.device, pointer, self.stream)

    def new_array(self, spec: Spec) -> tuple[Any, int]:
        buffer = self.allocate(spec.nbytes, spec)
        return _array(buffer.owner, spec), buffer.address

    def _alloc_on_device(self, nbytes: int) -> cupy.cuda.MemoryPointer:
        with cupy.cuda.Device(self._ordinal):
            return cupy.cuda.alloc(nbytes)


def _array(pointer: cupy.cuda.MemoryPointer, spec: Spec) -> cupy.ndarray:
    shape, strides, dtype, _, _ = spec
    return cupy.ndarray(shape, dtype.numpy, pointer, [stride * dtype.itemsize for stride in strides])


def _pool(ordinal: int) -> _Pool:
    stream = cupy.cuda.get_current_stream(ordinal)
    key = ordinal, stream.ptr
    return _pools.get(key) or _pools.put(key, _Pool(ordinal, stream))


class _CuPy(Adapter):
    def wrap(self, array: Any, lasting: bool = True) -> Tensor:
        pointer = array.data
        (key, address), pool = self.peek(array), _pool(pointer.device_id)
        if (known := _specs.get(key)) is None:
            spec = spec_of(array.shape, array.strides, as_dtype(array.dtype), pool.device, address)
            known = _specs.put(key, (spec, *spec.extent))
        spec, low, high = known
        buffer = Buffer(address + low, high - low, pool.device, pointer, pool.stream)
        if lasting:
            whole = pointer.mem
            if whole.ptr <= address + low and address + high <= whole.ptr + whole.size:  # Or it has no size.
                buffer.address, buffer.nbytes = whole.ptr, whole.size
            buffer = shared(buffer, __name__)
        buffer.owner_stream = pool.stream
        return Tensor(buffer, address, spec)

    def unwrap(self, tensor: Tensor) -> Any:
        pointer = tensor.buffer.root.owner
        if not isinstance(pointer, cupy.cuda.MemoryPointer):
            if tensor.device.type != "cuda":
                return tensor.numpy()
            return cupy.from_dlpack(tensor if tensor.buffer.writable else tensor.clone())
        if tensor.address != pointer.ptr:
            pointer = cupy.cuda.MemoryPointer(pointer.mem, tensor.address - pointer.mem.ptr)
        return _array(pointer, tensor.spec)

    def witnesses(self, array: Any) -> tuple[Any, ...]:
        return array, array.base

    def peek(self, array: Any) -> tuple[tuple[Any, ...], int]:
        pointer = array.data
        address = pointer.ptr
        return (array.shape, array.strides, array.dtype, pointer.device_id, address % MAX_ALIGN), address

    def allocator(self, device: Device) -> PoolAllocator:
        return _pool(device.ordinal)


ADAPTER = _CuPy()
