"""`Tensor`: a strided view of a buffer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

import numpy as np

from cobia.core import forks, indexing
from cobia.core.arguments import as_dim, as_dims, as_int, as_ints, varargs
from cobia.core.buffer import NO_STREAM, Buffer
from cobia.core.cache import BoundedCache
from cobia.core.device import CPU, Device
from cobia.core.dtypes import DType, Kind
from cobia.core.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from cobia.core.layout import Shape, Spec, alignment

if TYPE_CHECKING:
    from cobia.ops.methods import Methods
else:
    Methods = object


class _LazyModule:
    """A module that is built on this one, and so can only be bound when first used."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(forks.import_module(self._module), name)
        setattr(self, name, function)
        return function


_ops, _exports = _LazyModule("cobia.ops"), _LazyModule("cobia.interop.exports")


# NumPy's functions that would take one of PyTorch's methods for the array's method or attribute of that name.
_DEFERRING = """
    all amax amin any argmax argmin argsort around block cumprod cumsum max mean min nonzero prod repeat round
    size std sum var
""".split()  # noqa: SIM905

Operator = Callable[["Tensor", Any], "Tensor"]
Method = TypeVar("Method", bound=Callable[..., "Tensor"])

_views: BoundedCache[tuple[Any, ...], tuple[Spec, int]] = BoundedCache(4096)  # With their offsets in bytes.


def _remembered(method: Method) -> Method:
    """For a method that may give a view. A view follows from the Spec and the arguments, so it is kept."""

    @functools.wraps(method)
    def remembering(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        tokens = [method, self.spec]
        if kwargs or not indexing.describe(args, tokens):
            return method(self, *args, **kwargs)
        key = tuple(tokens)
        if (known := _views.get(key)) is not None:
            return Tensor(self.buffer, self.address + known[1], known[0])
        result = method(self, *args)
        if result.buffer is self.buffer:
            _views.put(key, (result.spec, result.address - self.address))
        return result

    return cast(Method, remembering)


def _operator(name: str) -> Operator:
    return lambda self, other: getattr(Tensor, name)(self, other)


def _operators(name: str) -> tuple[Operator, Operator, Operator]:
    """For the method `name`: the operator, the reflected one, and the one that works in place."""

    def reflected(self: Tensor, other: Any) -> Any:
        return getattr(Tensor, name)(_ops.asarray(other) if isinstance(other, np.ndarray) else other, self)

    return _operator(name), reflected, _operator(f"{name}_")


def _equality(name: str) -> Callable[[Tensor, Any], Any]:
    # Python compares containers and sentinels with `==`, which must not raise.
    return lambda self, other: (
        getattr(Tensor, name)(self, other)
        if isinstance(other, int | float) or hasattr(other, "dtype")
        else NotImplemented
    )


def _refuse_torch_function(function: Any, *_: Any) -> Any:
    raise ArgumentTypeError(
        f"PyTorch's {getattr(function, '__name__', function)} was given an array that cobia is tracing. Use "
        'cobia\'s functions here, or compile PyTorch code with torch.compile(model, backend="cobia")'
    )


def _as_numpy(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_numpy, value))
    return np.asarray(value) if isinstance(value, Tensor) else value


class Tensor(Methods):
    """A strided view of memory on one device. Make one with `cobia.asarray`."""

    __slots__ = ("__weakref__", "address", "buffer", "spec")
    __array_ufunc__ = None  # Makes NumPy leave `array + tensor` to us.

    def __init__(self, buffer: Buffer, address: int, spec: Spec) -> None:
        self.buffer = buffer
        self.address = address  # Of the element at index zero.
        self.spec = spec

    @staticmethod
    def without_data(spec: Spec) -> Tensor:
        """A placeholder that has a layout, and raises if anything reads it."""
        low, high = spec.extent
        address = spec.align
        return Tensor(Buffer(address + low, high - low, spec.device, None, NO_STREAM), address, spec)

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def strides(self) -> Shape:
        """The step along each dimension, in elements."""
        return self.spec.strides

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def device(self) -> Device:
        return self.spec.device

    def numel(self) -> int:
        return self.spec.numel

    def dim(self) -> int:
        return self.ndim

    @overload
    def size(self) -> Shape: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Shape | int:
        return self.shape if dim is None else self.shape[self._dim(dim)]

    def is_contiguous(self) -> bool:
        return self.spec.is_contiguous

    def _dim(self, dim: int) -> int:
        if not self.ndim:
            raise OutOfRangeError(f"a tensor with no dimensions has no dim {dim}")
        return as_dim(dim, self.ndim)

    def may_overlap(self, other: Tensor) -> bool:
        """Whether the spans of memory that the two cover meet."""
        a, b = self.buffer, other.buffer
        if not a.overlaps(b):
            return False
        if a.root is not b.root and NO_STREAM in (a.root.stream, b.root.stream):
            return False  # The addresses of placeholders mean nothing outside their own buffer.
        (low, high), (other_low, other_high) = self.spec.extent, other.spec.extent
        gap = other.address - self.address
        return max(low, gap + other_low) < min(high, gap + other_high)

    # Views

    def view_as(self, spec: Spec | Tensor, offset: int = 0) -> Tensor:
        """`view` with the shape of another array.

        Ops pass a `Spec`, to see the buffer through that from `offset` elements on. Nothing is then checked.
        """
        if not isinstance(spec, Spec):
            return self.view(spec.shape)
        offset *= spec.dtype.itemsize
        if offset:  # Not from the address: a placeholder's says nothing of those it stands for.
            spec = spec._replace(align=alignment(self.spec.align | offset))
        return Tensor(self.buffer, self.address + offset, spec)

    @_remembered
    def reshape(self, *shape: Any) -> Tensor:
        """The same elements in a new shape: a view if strides can express it, else a copy."""
        target = indexing.resolve_shape(self.spec, varargs(shape, "shape"))
        spec = self.spec.reshape(target)
        return self.contiguous().reshape(target) if spec is None else self.view_as(spec)

    @_remembered
    def view(self, *shape: Any) -> Tensor:
        """`reshape`, where that needs no copy."""
        target = indexing.resolve_shape(self.spec, varargs(shape, "view: the shape"))
        if (spec := self.spec.reshape(target)) is None:
            raise ArgumentError(f"view: no strides show {self.spec} as {target}; use reshape, which copies")
        return self.view_as(spec)

    @_remembered
    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """`reshape`, with the dimensions from `start_dim` to `end_dim` as one."""
        start, stop = as_dim(start_dim, self.ndim), as_dim(end_dim, self.ndim) + 1
        if start >= stop:
            raise ArgumentError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
        return self.reshape(*self.shape[:start], math.prod(self.shape[start:stop]), *self.shape[stop:])

    @_remembered
    def unflatten(self, dim: int, sizes: Sequence[int]) -> Tensor:
        """A view with dimensions of these `sizes` in place of `dim`."""
        dim = self._dim(dim)
        sizes = indexing.resolve_shape(self.spec.permute([dim]), as_ints(sizes, "sizes"))
        return self.view((*self.shape[:dim], *sizes, *self.shape[dim + 1 :]))

    @_remembered
    def permute(self, *dims: Any) -> Tensor:
        order = as_dims(varargs(dims, "dims"), self.ndim)
        if len(order) != self.ndim:
            raise ArgumentError(f"permute: {order} does not name each of the {self.ndim} dimensions")
        return self.view_as(self.spec.permute(order))

    @_remembered
    def transpose(self, dim0: int, dim1: int) -> Tensor:
        a, b = as_dim(dim0, self.ndim), as_dim(dim1, self.ndim)
        return self.view_as(self.spec.permute([{a: b, b: a}.get(dim, dim) for dim in range(self.ndim)]))

    @property
    @_remembered
    def T(self) -> Tensor:
        return self.view_as(self.spec.permute(range(self.ndim)[::-1]))

    @property
    @_remembered
    def mT(self) -> Tensor:
        """The transpose of each matrix."""
        if self.ndim < 2:
            raise ArgumentError(f"mT: a tensor of shape {self.shape} holds no matrices")
        return self.transpose(-2, -1)

    @_remembered
    def t(self) -> Tensor:
        if self.ndim > 2:
            raise ArgumentError(f"t: a tensor of shape {self.shape} is no matrix; use mT or transpose")
        return self.T

    @_remembered
    def movedim(self, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
        sources, places = as_dims(source, self.ndim), as_dims(destination, self.ndim)
        if len(sources) != len(places):
            raise ArgumentError(f"movedim: {source} and {destination} must name as many dimensions")
        moved = dict(zip(places, sources, strict=True))
        others = (d for d in range(self.ndim) if d not in sources)
        return self.permute([moved[dim] if dim in moved else next(others) for dim in range(self.ndim)])

    @_remembered
    def squeeze(self, dim: int | Sequence[int] | None = None) -> Tensor:
        dims = range(self.ndim) if dim is None else as_dims(dim, self.ndim)
        kept = [d for d, size in enumerate(self.shape) if size != 1 or d not in dims]
        return self.view_as(self.spec.permute(kept))

    @_remembered
    def unsqueeze(self, dim: int) -> Tensor:
        return self.view_as(self.spec.unsqueeze(as_dim(dim, self.ndim + 1)))

    @_remembered
    def expand(self, *sizes: Any) -> Tensor:
        return self.view_as(indexing.expand(self.spec, varargs(sizes, "sizes")))

    def expand_as(self, other: Any) -> Tensor:
        return self.expand(other.shape)

    @_remembered
    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        """A view of `length` slices along `dim`, from `start` on."""
        dim, start, length = self._dim(dim), as_int(start, "start"), as_int(length, "length")
        first = start + self.shape[dim] * (start < 0)
        if not 0 <= first <= first + length <= self.shape[dim]:
            raise OutOfRangeError(
                f"narrow: {length} from {start} on are not within a size of {self.shape[dim]}"
            )
        return self[(*[slice(None)] * dim, slice(first, first + length))]

    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        """A view of each slice along `dim`."""
        return tuple(self.movedim(self._dim(dim), 0))

    def detach(self) -> Tensor:
        """A view that `vjp` takes for a constant."""
        buffer = self.buffer.alias()
        buffer.detached = True
        return Tensor(buffer, self.address, self.spec)

    def __getitem__(self, index: Any) -> Tensor:
        return _ops.take(self, index) if type(index) is Tensor else self._subscript(index)

    @_remembered
    def _subscript(self, index: Any) -> Tensor:
        if indexing.holds_arrays(index):
            return _ops.take(self, index)  # type: ignore[no-any-return]
        return self.view_as(*indexing.select(self.spec, index))

    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentTypeError("a tensor with no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    # Copies

    def __setitem__(self, index: Any, value: Any) -> None:
        if indexing.holds_arrays(index):
            _ops.put(self, index, value)
        else:
            self[index].copy_(value)

    def fill_(self, value: Any) -> Tensor:
        """Overwrite this tensor with a number, or with an array that has no dimensions."""
        if getattr(value, "ndim", 0):
            raise ArgumentError(f"fill_: the value must have no dimensions, but has shape {value.shape}")
        return self.copy_(value)

    def zero_(self) -> Tensor:
        return self.copy_(0)

    def copy_(self, src: Any) -> Tensor:
        """Overwrite this tensor with `src`, an array or a number, broadcast and cast to fit."""
        _ops.copy_(self, src)
        return self

    def clone(self) -> Tensor:
        """A dense copy, with the dimensions in the same order in memory."""
        copy: Tensor = _ops.convert(self, self.dtype)
        return copy

    def contiguous(self) -> Tensor:
        """This tensor if it is dense and row-major, else a copy that is."""
        return self if self.spec.is_contiguous else _ops.convert(self, self.dtype, tuple(range(self.ndim)))

    def to(self, *targets: Any, device: Any = None, dtype: Any = None) -> Tensor:
        """This tensor on a device, as a dtype, or both. If it already is, it is not copied."""
        result: Tensor = _ops.to(self, *targets, device=device, dtype=dtype)
        return result

    def type_as(self, other: Tensor) -> Tensor:
        return self.to(other.device, other.dtype)

    def cpu(self) -> Tensor:
        return self.to(CPU)

    def cuda(self, device: int | str | None = None) -> Tensor:
        if device is None:
            return self.to("cuda") if self.device is CPU else self
        return self.to(f"cuda:{device}" if isinstance(device, int) else device)

    # Reading

    def numpy(self) -> np.ndarray[Any, Any]:
        """A NumPy array that shares memory with a CPU tensor, or holds a copy of a GPU tensor."""
        array: np.ndarray[Any, Any] = _ops.to_numpy(self)
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if self.device is not CPU:
            raise ArgumentTypeError(f"NumPy cannot read a tensor on {self.device}; copy it with .numpy()")
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __array_function__(
        self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not hasattr(function, "__wrapped__"):  # As with `like=`.
            return NotImplemented
        if function.__name__ in _DEFERRING:
            args, kwargs = _as_numpy(args), {name: _as_numpy(value) for name, value in kwargs.items()}
        return function.__wrapped__(*args, **kwargs)

    @property
    def __torch_function__(self) -> Callable[..., Any]:
        """Only a traced array has it. PyTorch reads any other by its protocols, as in `torch.as_tensor`."""
        if _ops.is_readable(self):
            raise AttributeError("__torch_function__")
        return _refuse_torch_function

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return _exports.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _exports.dlpack_device(self)  # type: ignore[no-any-return]

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return _exports.cuda_array_interface(self)  # type: ignore[no-any-return]

    def tolist(self) -> Any:
        array = self.numpy()
        return (array.astype(np.float64) if self.dtype.is_floating_point else array).tolist()

    def item(self) -> Any:
        if self.numel() != 1:
            raise ArgumentError(f"a tensor of shape {self.shape} is not a single value")
        return self.squeeze().tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __trunc__(self) -> int:
        return int(self)

    def __floor__(self) -> int:  # Python's own way, through `float`, would round a large integer.
        return math.floor(self.item())  # type: ignore[no-any-return]

    def __ceil__(self) -> int:
        return math.ceil(self.item())  # type: ignore[no-any-return]

    def __index__(self) -> int:
        if self.dtype.kind is not Kind.INTEGER or self.ndim:
            raise ArgumentTypeError(f"only a single integer can be an index, not {self.spec}")
        return int(self)

    def __repr__(self) -> str:
        if not _ops.is_readable(self):
            return f"Tensor(<traced>, shape={self.shape}, dtype={self.dtype}, device={self.device!r})"
        values = np.array2string(self.to(self.dtype.accumulator).numpy(), separator=", ", prefix="Tensor(")
        return f"Tensor({values}, dtype={self.dtype}, device={self.device!r})"

    def __format__(self, format_spec: str) -> str:
        """A tensor with no dimensions is formatted as its number."""
        if not format_spec and (self.ndim or not _ops.is_readable(self)):
            return repr(self)
        if self.ndim:
            raise ArgumentTypeError(
                f"the format {format_spec!r} needs a tensor with no dimensions, not one of shape {self.shape}"
            )
        number = self.item()
        try:
            return format(number, format_spec)
        except ValueError as error:
            raise ArgumentError(f"cannot format a {self.dtype} tensor: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return _ops.asarray, (self.numpy(), self.dtype, str(self.device))

    # Operators

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __matmul__, __rmatmul__ = _operators("matmul")[:2]
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _equality("eq"), _equality("ne")
    __hash__ = object.__hash__

    def __contains__(self, value: Any) -> bool:
        equal = self == value
        return equal is not False and bool(equal.any())

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Tensor:
        return self.neg()

    def __abs__(self) -> Tensor:
        return self.abs()

    def __invert__(self) -> Tensor:
        return self.bitwise_not()
