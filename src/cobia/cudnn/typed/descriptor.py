"""Classic descriptors as objects, and C's out-parameters as results."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from ctypes import Array, byref, c_int, c_void_p
from enum import IntEnum
from typing import Any, ClassVar, Self

from cobia.core.arguments import as_int, as_ints, per_dim
from cobia.core.dtypes import DType, as_dtype
from cobia.core.errors import ArgumentError, ArgumentTypeError
from cobia.core.layout import Shape, dense_strides
from cobia.cudnn import raw
from cobia.cudnn.backend import DATA_TYPES, data_type

DIMS = c_int * raw.CUDNN_DIM_MAX
MAX_SPATIAL = raw.CUDNN_DIM_MAX - 2  # A getter refuses to be asked for more.
_DTYPES = {int(code): as_dtype(name) for name, code in DATA_TYPES.items()}


class Descriptor:
    """Set once, when it is made, so threads can share it. It lasts as long as anyone holds `pointer`."""

    kind: ClassVar[str]  # As in cudnnCreate<kind>Descriptor.

    def __init__(self) -> None:
        self.pointer = c_void_p()
        getattr(raw, f"cudnnCreate{self.kind}Descriptor")(byref(self.pointer))
        destroy = getattr(raw, f"cudnnDestroy{self.kind}Descriptor")
        weakref.finalize(self.pointer, destroy, self.pointer.value).atexit = False

    @classmethod
    def _blank(cls) -> Self:
        """For cuDNN to fill."""
        descriptor = cls.__new__(cls)
        Descriptor.__init__(descriptor)
        return descriptor

    def settings(self) -> dict[str, Any]:
        """What cuDNN holds, by the names of the constructor's parameters."""
        raise NotImplementedError

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({settings})"


def invoke(function: Callable[..., None], *arguments: Any) -> list[Any]:
    """Call a raw function with descriptors, dtypes and tuples of integers in place of their C forms.

    A type stands for an out-parameter of that type. Their values are returned, in order.
    """
    passed, cells = [], []
    for argument in arguments:
        match argument:
            case Descriptor():
                argument = argument.pointer
            case DType():
                argument = data_type(argument.name)
            case tuple():
                argument = (c_int * len(argument))(*argument)
            case type():
                cell: Any = c_int() if issubclass(argument, IntEnum | DType | bool) else argument()
                cells.append((argument, cell))
                argument = cell if isinstance(cell, Array) else byref(cell)
        passed.append(argument)
    function(*passed)
    return [_value(kind, cell) for kind, cell in cells]


def _value(kind: type, cell: Any) -> Any:
    if isinstance(cell, Array):
        return tuple(cell)
    if kind is DType:
        return _DTYPES[cell.value]
    return kind(cell.value) if issubclass(kind, IntEnum | bool) else cell.value


def as_size(value: Any, name: str, least: int = 1) -> int:
    """An integer for a C int, which ctypes would truncate in silence."""
    size = as_int(value, name)
    if not least <= size < 2**31:
        raise ArgumentError(f"{name} must be at least {least} and less than 2^31, got {size}")
    return size


def as_sizes(values: Any, name: str, least: int = 1) -> Shape:
    return tuple([as_size(value, name, least) for value in as_ints(values, name)])


def as_lengths(lengths: Any, steps: int, batch: int) -> Shape:
    """Of a batch of sequences. None gives each all the steps."""
    sizes = (steps,) * batch if lengths is None else as_sizes(lengths, "each length")
    if len(sizes) != batch or max(sizes) > steps:
        raise ArgumentError(f"lengths must be {batch} integers of at most {steps}, got {sizes}")
    return sizes


def as_floating(dtype: Any) -> DType:
    if not (ours := as_dtype(dtype)).is_floating_point:
        raise ArgumentTypeError(f"the dtype must be a floating-point one, got {ours}")
    return ours


def spatial(**settings: Any) -> list[Shape]:
    """Each setting for each spatial dimension. If all are single integers, there are two."""
    lengths = [len(value) for value in settings.values() if isinstance(value, Sequence)]
    rank = max(lengths, default=2)
    if rank not in (2, 3):
        raise ArgumentError(f"cuDNN takes 2 or 3 spatial dimensions, but {settings} has {rank}")
    return [
        as_sizes(per_dim(value, rank, name), name, 0 if name == "padding" else 1)
        for name, value in settings.items()
    ]


def require_window_fits(shape: Shape, window: Sequence[int], padding: Shape) -> None:
    """cuDNN's division rounds towards zero, so it can find room for a window where there is none."""
    if len(shape) != len(window) + 2:
        raise ArgumentError(f"x must have {len(window) + 2} dimensions, but has shape {shape}")
    if any(size + 2 * pad < span for size, span, pad in zip(shape[2:], window, padding, strict=True)):
        raise ArgumentError(f"a window of {tuple(window)} does not fit x {shape} with padding {padding}")


class TensorDescriptor(Descriptor):
    """A layout, by default the contiguous one. Arrays describe themselves, so only `raw` needs this."""

    kind = "Tensor"

    def __init__(self, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None) -> None:
        super().__init__()
        shape = as_sizes(shape, "each size")
        strides = as_sizes(dense_strides(shape) if strides is None else strides, "each stride")
        if len(strides) != len(shape):
            raise ArgumentError(f"the shape {shape} needs {len(shape)} strides, got {strides}")
        invoke(raw.cudnnSetTensorNdDescriptor, self, as_dtype(dtype), len(shape), shape, strides)

    def settings(self) -> dict[str, Any]:
        dtype, ndim, shape, strides = invoke(
            raw.cudnnGetTensorNdDescriptor, self, raw.CUDNN_DIM_MAX, DType, c_int, DIMS, DIMS
        )
        return {"shape": shape[:ndim], "dtype": dtype, "strides": strides[:ndim]}


class FilterDescriptor(Descriptor):
    """A dense filter. Its shape is (K, C / groups, ...) in either layout."""

    kind = "Filter"

    def __init__(self, shape: Sequence[int], dtype: Any, channels_last: bool = False) -> None:
        super().__init__()
        shape = as_sizes(shape, "each size")
        layout = raw.CUDNN_TENSOR_NHWC if channels_last else raw.CUDNN_TENSOR_NCHW
        invoke(raw.cudnnSetFilterNdDescriptor, self, as_dtype(dtype), layout, len(shape), shape)

    def settings(self) -> dict[str, Any]:
        dtype, layout, ndim, shape = invoke(
            raw.cudnnGetFilterNdDescriptor, self, raw.CUDNN_DIM_MAX, DType, c_int, c_int, DIMS
        )
        return {"shape": shape[:ndim], "dtype": dtype, "channels_last": layout == raw.CUDNN_TENSOR_NHWC}
