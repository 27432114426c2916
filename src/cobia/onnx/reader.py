"""Reading a model, with its weights left in their files and mapped.

Protobuf would copy each weight twice, and stops at 2 GB. So the initializers' bytes are cut out before it
parses the rest, and become external data that happens to lie in the model's own file.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import ModelProto, TensorProto, numpy_helper

from cobia.core.dtypes import ALL, DType
from cobia.core.errors import ArgumentTypeError, FileFormatError, MissingFileError, UnsupportedError
from cobia.core.host import NDArray
from cobia.models.io.files import describe_format, read_start, why_absent

_OWN_FILE = "#"  # As a location. The `onnx` package takes one that starts so for a marker, and not a path.
_TO_RAW_DATA = 7, 5, 9  # The numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_SMALL = 1 << 10  # Bytes of a constant that stays in the message, where shape inference can read it.
_MOST_COPIED = (
    32 << 10
)  # Bytes. Traces read small constants long after loading, when the file may have changed.
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # Protobuf's wire types.
_DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in ALL}


def dtype_of(element_type: int) -> DType:
    if element_type not in _DTYPES:
        is_named = element_type in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(element_type).lower() if is_named else element_type
        raise UnsupportedError(f"the dtype {name}")
    return _DTYPES[element_type]


class Source:
    """A model without its weights, and the memory that they are in."""

    def __init__(self, memory: NDArray, path: Path | None) -> None:
        self.name, self._path = str(path or "the model"), path
        self._files = {_OWN_FILE: memory}
        try:
            self.model = ModelProto.FromString(_cut(memory.data, 0, len(memory), _TO_RAW_DATA))
        except DecodeError as error:
            if other := describe_format(memory[:64].tobytes(), "onnx"):
                raise FileFormatError(f"{self.name} is not an ONNX file, but {other}") from None
            raise FileFormatError(f"{self.name} is truncated, or is no ONNX file: {error}") from None
        if not self.model.HasField("graph"):
            raise FileFormatError(f"{self.name} is truncated, or is no ONNX file: it has no graph")

    def array(self, tensor: TensorProto) -> NDArray:
        dtype, shape = dtype_of(tensor.data_type).numpy, tuple(tensor.dims)
        try:
            if min(shape, default=0) < 0:
                raise ValueError("a size is negative")
            if tensor.data_location != TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            entries = {entry.key: entry.value for entry in tensor.external_data}
            location, nbytes = entries.get("location", ""), math.prod(shape) * dtype.itemsize
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", nbytes))
            if offset < 0 or length != nbytes:
                raise ValueError(f"it needs {nbytes} bytes, and has {length} at offset {offset}")
        except ValueError as error:
            raise FileFormatError(
                f"the tensor {tensor.name!r} of shape {shape} is damaged: {error}"
            ) from None
        if location not in self._files:
            self._files[location] = _map(self._find(location))
        if offset + nbytes > len(memory := self._files[location]):
            raise FileFormatError(
                f"its external data {location!r} is truncated: it has {len(memory)} bytes, "
                f"and {tensor.name!r} ends at {offset + nbytes}"
            )
        array = memory[offset : offset + nbytes].view(dtype).reshape(shape)
        return array.copy() if nbytes <= _MOST_COPIED else array

    def _find(self, location: str) -> Path:
        if self._path is None:
            raise MissingFileError(f"it has external data, {location!r}, but no folder. Load it by its path")
        path = self._path.parent / location
        # In a Hugging Face cache the model and its data are both links into one other folder.
        folders = [self._path.parent.resolve(), self._path.resolve().parent]
        if "\0" in location or not any(map(Path(os.path.realpath(path)).is_relative_to, folders)):
            raise FileFormatError(f"its external data {location!r} must lie under the model's folder")
        if not os.path.exists(path):
            raise MissingFileError(f"its external data is missing: {why_absent(path)}")
        return path


def read(model: str | os.PathLike[str] | ModelProto) -> Source:
    if isinstance(model, str | os.PathLike):
        if not os.path.exists(model):
            raise MissingFileError(why_absent(model))
        return Source(_map(Path(model)), Path(model))
    if not isinstance(model, ModelProto):
        raise ArgumentTypeError(f"expected a path or an onnx.ModelProto, got {type(model).__name__}")
    try:
        return Source(np.frombuffer(model.SerializeToString(), np.uint8), None)
    except EncodeError:
        raise FileFormatError("a ModelProto over 2 GB must be saved, and loaded by its path") from None


def _map(path: Path) -> NDArray:
    if not path.is_file():
        raise FileFormatError(
            f"{path} is {'a folder' if path.is_dir() else 'a device or a pipe'}, not a file"
        )
    if not read_start(path, 64):
        raise FileFormatError(f"{path} is empty")
    return np.asarray(np.memmap(path, np.uint8, mode="r"))


def _cut(data: memoryview, start: int, end: int, route: tuple[int, ...]) -> bytes:
    """The message in that span, with a reference in place of the bytes that `route` leads to."""
    pieces: list[bytes | memoryview] = []
    reference = TensorProto()
    for tag, first, body, stop in _fields(data, start, end):
        if tag != route[0] << 3 | _DELIMITED or stop - body <= _SMALL:
            continue
        pieces.append(data[start:first])
        start = stop
        if route[1:]:
            inner = _cut(data, body, stop, route[1:])
            pieces += [bytes([tag]), _encoded(len(inner)), inner]
        else:
            reference = TensorProto(data_location=TensorProto.EXTERNAL)
            for key, value in {"location": _OWN_FILE, "offset": body, "length": stop - body}.items():
                reference.external_data.add(key=key, value=str(value))
    # Messages that follow one another merge, and the later one's fields count.
    return b"".join([*pieces, data[start:end], reference.SerializeToString()])


def _fields(data: memoryview, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each one's tag, and where it starts, where its value does, and where it ends."""
    while (first := at) < end:
        tag, body = _varint(data, at, end)
        if tag < 8 or tag & 7 not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise DecodeError(f"byte {first} starts no field")
        if tag & 7 == _DELIMITED:
            length, body = _varint(data, body, end)
            at = body + length
        else:
            at = _varint(data, body, end)[1] if tag & 7 == _VARINT else body + _FIXED_BYTES[tag & 7]
        if at > end:
            raise DecodeError(f"a field needs {at - end:,} bytes more than there are")
        yield tag, first, body, at


def _varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for at in range(start, min(start + 10, end)):
        value |= (data[at] & 0x7F) << 7 * (at - start)
        if data[at] < 0x80:
            return value, at + 1
    raise DecodeError(f"the number at byte {start} has no end")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
