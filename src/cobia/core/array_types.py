"""The annotations of arrays in the API: what a type checker sees, and what `public` reads.

In `def relu(input: Array[T]) -> T`, `T` is `Tensor` if all the arrays are tensors, and else `Any`.

Array: any library's array. `public` converts it, so the function's body gets a `Tensor`.
Operand: an `Array` or a number.
RawArray: any library's array, which `public` passes on as it is. The body converts it.

mypy checks such a body once for each value of `T`, and may then report "Cannot determine type" for a local
variable in a `*starred` expression. Write that expression without the star.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, NewType, Protocol, TypeAlias, TypeVar

from cobia.core.tensor import Tensor

T = TypeVar("T", Any, Tensor)  # Where both fit, as with no array at all, mypy takes the last.

if TYPE_CHECKING:
    _Class = TypeVar("_Class", covariant=True)

    class _Converted(Any, Protocol):  # type: ignore[misc]
        """A body never meets what only callers pass, so there it must fit wherever a `Tensor` does."""

    class _Instance(_Converted, Protocol[_Class]):
        """Binds `T` to an argument's class. A parameter of plain `T` would take any object, as `Any`."""

        @property  # type: ignore[misc]
        def __class__(self) -> type[_Class]: ...  # type: ignore[override]

    class SupportsDLPack(_Instance[_Class], Protocol):
        @property
        def __dlpack__(self) -> Any: ...

    class SupportsCudaArrayInterface(_Instance[_Class], Protocol):
        @property
        def __cuda_array_interface__(self) -> Any: ...

    class NumPyScalar(_Converted, Protocol):
        @property
        def __array_struct__(self) -> Any: ...
        def __hash__(self) -> int: ...  # NumPy's arrays have none.

    # It has a body checked against `Tensor`. `Tensor` itself would match an argument, and leave `T` unbound.
    ConvertedTensor = NewType("ConvertedTensor", Tensor)

    RawArray: TypeAlias = SupportsDLPack[T] | SupportsCudaArrayInterface[T]
    Array: TypeAlias = ConvertedTensor | RawArray[T]
    Operand: TypeAlias = Array[T] | float | NumPyScalar
else:

    class RawArray(Generic[T]): ...

    class Array(Generic[T]): ...

    class Operand(Generic[T]): ...
