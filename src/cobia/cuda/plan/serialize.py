"""A plan to and from the lists, dicts, strings and numbers that JSON has."""

from __future__ import annotations

import inspect
from typing import Any

from cobia.core.errors import ArgumentError, FileFormatError
from cobia.core.plan import Command, Plan, Pointer
from cobia.cuda.libraries.cublaslt.gemm import CublasLtMatmul, Product
from cobia.cuda.libraries.cublaslt.matrices import Matrix
from cobia.cuda.libraries.engines import CudnnExecute
from cobia.cuda.libraries.rnn import CudnnRnnBackward, CudnnRnnForward, RnnLayer
from cobia.cuda.plan.commands import KernelLaunch, Memcpy, Memset
from cobia.cudnn.description import GraphDescription, Record, Setting, Signature
from cobia.driver.kernel import Attribute
from cobia.driver.tensor_map import TensorMap

# All that a plan on a GPU is made of, besides tuples, bytes, strings and numbers.
_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(Plan, Command, Pointer, KernelLaunch, Attribute, TensorMap, Memcpy, Memset),
        *(CublasLtMatmul, Product, Matrix),
        *(CudnnExecute, GraphDescription, Record, Setting, Signature),
        *(CudnnRnnForward, CudnnRnnBackward, RnnLayer),
    )
}


def to_data(value: Any) -> Any:
    """A record becomes `{its type: {field: value}}`, and bytes become `{"bytes": hexadecimal}`."""
    kind = type(value)
    if _RECORDS.get(kind.__name__) is kind:
        names = inspect.signature(kind).parameters
        return {kind.__name__: {name: to_data(getattr(value, name)) for name in names}}
    if kind is tuple:
        return [to_data(item) for item in value]
    if kind is bytes:
        return {"bytes": value.hex()}
    if value is None or isinstance(value, int | str):
        return value
    raise ArgumentError(f"a {kind.__name__} is not plain data")


def from_data(data: Any) -> Any:
    """The inverse of `to_data`. A plan holds kernels' source: read only what you would run."""
    if isinstance(data, list):
        return tuple(map(from_data, data))
    if not isinstance(data, dict):
        return data
    try:
        ((kind, content),) = data.items()
        if kind == "bytes":
            return bytes.fromhex(content)
        return _RECORDS[kind](**{name: from_data(item) for name, item in content.items()})
    except FileFormatError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise FileFormatError(f"{', '.join(data)} is not a part of a plan: {error}") from None
