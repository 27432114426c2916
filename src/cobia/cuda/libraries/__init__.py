"""What cuDNN's and cuBLASLt's providers share: whether the library works, and the epilogues it knows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from cobia.core.backend import Problem
from cobia.core.dtypes import DType
from cobia.core.errors import CudaError, LibraryError
from cobia.core.warn import warn as warn
from cobia.cuda.tuning.candidates import Refused
from cobia.driver.context import Context
from cobia.driver.memory import memory_info
from cobia.ops import fused
from cobia.ops.program import Program

CUDNN, CUBLASLT = "cuDNN", "cuBLASLt"
_ROOM_TO_START = 512 << 20


class _Status(NamedTuple):
    version: int = 0  # As 91900 for 9.19.0.
    fault: str | None = None
    out_of_memory: bool = False  # The GPU was full, which the libraries report in many ways.


def status(library: str, context: Context) -> _Status:
    found = _start(library, context)
    if found.out_of_memory:  # The next problem gives it another chance.
        _start.cache_clear()
    return found


@cache
def _start(library: str, context: Context) -> _Status:
    try:
        with context:
            if library == CUDNN:
                from cobia.cudnn import handle, loader

                handle.handle_for(context.ordinal)
                return _Status(_number(*loader.load().version))
            from cobia.cuda.libraries.cublaslt import api as cublaslt

            cublaslt.handle_for(context.ordinal)
            return _Status(_number(*cublaslt.version()))
    except (LibraryError, CudaError) as error:
        warn(f"cobia runs without {library}, and so more slowly: {error}")
        out_of_memory = isinstance(error, CudaError) and memory_info(context)[0] < _ROOM_TO_START
        return _Status(fault=str(error).partition("\n")[0], out_of_memory=out_of_memory)


def _number(major: int, minor: int, patch: int) -> int:
    return (major * 100 + minor) * 100 + patch


def version_of(context: Context, name: str) -> int:
    """By the names of `errata.def`."""
    if name == "sm":
        return 10 * context.capability[0] + context.capability[1]
    return status({"cudnn": CUDNN, "cublas": CUBLASLT}[name], context).version


def require(library: str, context: Context) -> None:
    if fault := status(library, context).fault:
        raise Refused(fault)


class Pattern(NamedTuple):
    """An epilogue of the form activation(result + some of the problem's inputs)."""

    addends: Sequence[int] = ()  # Their positions, the largest first.
    activation: str | None = None


def epilogue_pattern(problem: Problem, activations: Sequence[str]) -> Pattern:
    _, operands, program, extras = fused.split(problem.op, problem.inputs)
    if program is None:
        return Pattern()
    dtype = operands[0].dtype
    if {spec.dtype for spec in problem.operands} != {dtype}:
        raise Refused("the epilogue mixes dtypes")
    last, activation = _uncast(program, program.results[0], dtype), None
    if program.nodes[last].function in activations:
        activation, (last,) = program.nodes[last].function, program.nodes[last].args
    terms = sorted(_terms(program, last, dtype))
    if terms != list(range(1 + len(extras))) or len(extras) > 2:
        raise Refused(f"the epilogue ({program}) is not a bias, a residual and an activation")
    positions = range(len(operands), len(problem.inputs))
    return Pattern(sorted(positions, key=lambda position: -problem.inputs[position].numel), activation)


def _uncast(program: Program, index: int, dtype: DType) -> int:
    """The value before any rounding to `dtype`, which a fused kernel may leave out. Other casts are meant."""
    while (node := program.nodes[index]).function == "cast" and node.dtype in (dtype, dtype.accumulator):
        index = node.args[0]
    return index


def _terms(program: Program, index: int, dtype: DType) -> list[int]:
    """The inputs that a node is the sum of, with -1 for each term that is no input."""
    node = program.nodes[_uncast(program, index, dtype)]
    if node.function == "add":
        return [term for arg in node.args for term in _terms(program, arg, dtype)]
    return [int(node.text) if node.function == "input" else -1]
