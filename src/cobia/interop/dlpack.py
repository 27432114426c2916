"""DLPack's capsules. They work with the base install, which has no CUDA package to read them for us."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

from cobia.core import dtypes, host
from cobia.core.device import CPU, Device, as_device
from cobia.core.errors import ArgumentError, ArgumentTypeError, ExportError
from cobia.core.layout import Spec
from cobia.core.tensor import Tensor
from cobia.interop.memory import spec_of

VERSION = (1, 0)
_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY, _IS_COPIED = 1, 2
_CODES = {
    dtypes.int8: 0, dtypes.int16: 0, dtypes.int32: 0, dtypes.int64: 0, dtypes.uint8: 1,
    dtypes.float16: 2, dtypes.float32: 2, dtypes.float64: 2, dtypes.bfloat16: 4, dtypes.bool: 6,
}  # fmt: skip
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()}
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}

_Deleter = ctypes.PYFUNCTYPE(None, c_void_p)


class _View(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("ordinal", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Legacy(ctypes.Structure):
    _fields_ = (("view", _View), ("context", c_void_p), ("deleter", _Deleter))
    major, flags = VERSION[0], 0


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", _Deleter),
        ("flags", c_uint64),
        ("view", _View),
    )


# By a capsule's name: what it points at, and its name once it is taken. A capsule does not copy its name.
_FORMS: dict[bytes, tuple[Any, bytes]] = {
    b"dltensor": (_Legacy, b"used_dltensor"),
    b"dltensor_versioned": (_Versioned, b"used_dltensor_versioned"),
}
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_rename = ctypes.PYFUNCTYPE(ctypes.c_int, py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))


def to_device(device_type: int, ordinal: int) -> Device:
    if device_type not in (_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED):
        raise ArgumentError(f"the array is on a device of DLPack type {device_type}, not on the CPU or CUDA")
    return CPU if device_type in (_CPU, _CUDA_HOST) else as_device(f"cuda:{ordinal}")


def from_device(device: Device) -> tuple[int, int]:
    return _CPU if device is CPU else _CUDA, device.ordinal


class Consumed:
    """A capsule's array. The producer gets its memory back when this dies, after an error too."""

    _deleter = None

    def __init__(self, capsule: object) -> None:
        managed, used = _open(capsule)
        _rename(capsule, used)
        self._deleter, self._managed = managed.deleter, ctypes.addressof(managed)
        if managed.major != VERSION[0]:
            raise ArgumentError(f"the array is in DLPack version {managed.major}, not {VERSION[0]}")
        view = managed.view
        if (dtype := _DTYPES.get((view.code, view.bits, view.lanes))) is None:
            lanes = f"x{view.lanes}" * (view.lanes != 1)
            name = f"{_KINDS.get(view.code, f'code {view.code} of width ')}{view.bits}{lanes}"
            raise ArgumentTypeError(f"dtype {name} is not supported; the dtypes are {dtypes.NAMES}")
        self.address: int = view.data + view.byte_offset
        self.writable = not managed.flags & (_READ_ONLY | _IS_COPIED)  # Writes to a copy would be lost.
        strides = [each * dtype.itemsize for each in view.strides[: view.ndim]] if view.strides else None
        shape, device = (
            view.shape[: view.ndim] if view.ndim else (),
            to_device(view.device_type, view.ordinal),
        )
        self.spec = spec_of(shape, strides, dtype, device, self.address)

    def __del__(self) -> None:
        if self._deleter:
            self._deleter(self._managed)


def capsule_of(tensor: Tensor, max_version: tuple[int, int] | None, *, is_copy: bool) -> Any:
    """NumPy makes it, for a dummy array that is never read, and we correct the dtype and the device.

    That gets us a deleter in C. One in Python would fail during an exception, and when the process ends.
    """
    spec, is_versioned = tensor.spec, max_version is not None and max_version[0] >= VERSION[0]
    if not (tensor.buffer.writable or is_versioned):
        raise ExportError("DLPack before version 1 cannot mark a tensor as read-only; export a clone")
    alike = {1: dtypes.uint8, 2: dtypes.float16, 4: dtypes.int32, 8: dtypes.int64}[spec.dtype.itemsize]
    array = host.array_at(
        tensor.address, Spec(spec.shape, spec.strides, alike, CPU, spec.align), tensor.buffer
    )
    capsule = array.__dlpack__(max_version=max_version)
    managed, _ = _open(capsule)
    if is_copy and is_versioned:
        managed.flags |= _IS_COPIED
    view = managed.view
    view.code, (view.device_type, view.ordinal) = _CODES[spec.dtype], from_device(spec.device)
    if not spec.numel and spec.device is not CPU:
        view.data = 0
    return capsule


def _open(capsule: object) -> tuple[Any, bytes]:
    for name, (form, used) in _FORMS.items():
        if _is_named(capsule, name):
            return form.from_address(_pointer(capsule, name)), used
    raise ArgumentTypeError(f"__dlpack__ must give a capsule that has not been used, but gave {capsule!r}")
