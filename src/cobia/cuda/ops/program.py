"""Elementwise programs as CUDA source, and their operands as `program.cuh` wants them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from cobia.core.backend import Problem
from cobia.core.dtypes import DType, float32
from cobia.core.layout import Spec
from cobia.cuda.plan.kernel import run_length
from cobia.cuda.plan.params import Constant, Params, View, views
from cobia.ops import fused
from cobia.ops.program import Builder, Program, parse

# These have short forms in scalar.cuh.
_APPROXIMATE = frozenset({"exp", "expm1", "sigmoid", "silu", "softplus", "normal_cdf", "gelu", "gelu_tanh"})
# In an epilogue, these take their argument before its rounding to 16 bits, as they do in the libraries.
_ACTIVATIONS = frozenset({"relu", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh"})


class Binding(NamedTuple):
    """What a program adds to a kernel's launch."""

    constants: dict[str, Constant]
    operands: Params  # The kernel's `Operands`.
    code: str


def bind(
    program: Program,
    data: Sequence[View],
    access: Sequence[str],
    strides: Sequence[Sequence[int]],
    *,
    given: int = 0,
    middle: Program | None = None,
) -> Binding:
    """`data`, `access` and `strides` have an entry an array. The kernel gives the first `given` inputs.

    `middle` is a second program, from one given value to one that the kernel keeps. Its arrays come last.
    """
    code, arrays = "", len(access)
    if middle:
        arrays -= sum(node.function == "input" for node in middle.nodes) - 1
        code = source_of(middle, 1, len(access), "middle", arrays, len(numbers_of(program)))
    constants, operands = operands_of([program, middle] if middle else [program], data, strides)
    code += source_of(program, given, arrays - len(program.results))
    return Binding(constants | {"OPERANDS": len(access), "ACCESS": access}, operands, code)


def operands_of(
    programs: Sequence[Program], data: Sequence[View], strides: Sequence[Sequence[int]]
) -> tuple[dict[str, Constant], Params]:
    """The constants that size a kernel's `Operands`, and their value."""
    numbers = [number for program in programs for number in numbers_of(program)]
    numbers = numbers or [{"as_int64": 0}]  # C++ has no empty arrays.
    sizes: dict[str, Constant] = {
        "OPERANDS": len(data),
        "NUMBERS": len(numbers),
        "COORD_RANK": len(strides[0]),
    }
    return sizes, {"data": data, "numbers": numbers, "strides": strides}


@lru_cache(1024)
def numbers_of(program: Program) -> Sequence[Params]:
    with np.errstate(over="ignore"):
        return [
            {f"as_{node.dtype}": np.array(parse(node.text), node.dtype.numpy).item()}
            for node in program.nodes
            if node.function == "number"
        ]


def access_of(spec: Spec, shape: Sequence[int], strides: Sequence[int], length: int) -> str:
    """How runs of `length` along the last dimension lie. They must not cross the end of a row."""
    if strides[-1] == 0:
        return "SPLAT"
    return (
        "VECTOR" if run_length(spec, shape, strides) >= min(length, 16 // spec.dtype.itemsize) else "STRIDED"
    )


def epilogue_operands(problem: Problem) -> list[Spec]:
    """The further inputs of a problem's epilogue, broadcast, and then its output."""
    (out,) = problem.outputs
    return [*(spec.broadcast(out.shape) for spec in fused.split(problem.op, problem.inputs).extras), out]


def bind_epilogue(problem: Problem, operands: Sequence[Spec], length: int = 1) -> Binding:
    """`operands` are views of `epilogue_operands` by the kernel's coordinates, with runs along the last."""
    program = fused.split(problem.op, problem.inputs).epilogue or identity(operands[-1].dtype)
    return bind_runs(program, views(problem.operands)[-len(operands) :], operands, length)


def bind_runs(
    program: Program, arrays: Sequence[View], specs: Sequence[Spec], length: int, given: int = 1
) -> Binding:
    """An epilogue, from its arrays and their layouts by the kernel's coordinates."""
    access = [
        access_of(spec, spec.shape, spec.strides, length) if length > 1 else "STRIDED" for spec in specs
    ]
    return bind(program, arrays, access, [spec.strides for spec in specs], given=given)


@cache
def identity(dtype: DType) -> Program:
    builder = Builder()
    return builder.finish([builder.input(0, dtype)])


@lru_cache(maxsize=1024)
def source_of(
    program: Program,
    given: int,
    first_output: int,
    name: str = "program",
    first_input: int = 0,
    first_number: int = 0,
) -> str:
    """`first_input` and `first_number` say where its own start among the kernel's operands and numbers."""
    before, after, leaves = [], [], {}
    for index, node in enumerate(program.nodes):
        if node.function == "input":
            position = int(node.text)
            source = f"template load<{first_input + position - given}, {node.dtype}>()"
            source = ("result", "second_result")[position] if position < given else source
            before.append(f"const auto in{index} = accessor.{source};")
            leaves[index] = f"in{index}[i]"
    nodes = range(len(program.nodes))
    body = statements(program, nodes, leaves, "accessor.operands", first_number, is_epilogue=bool(given))
    for operand, (result, dtype) in enumerate(
        zip(program.results, program.dtypes, strict=True), first_output
    ):
        before.append(f"Pack<Wide<{dtype}>, Accessor::WIDTH> out{operand};")
        body.append(f"out{operand}[i] = v{unrounded_result(program, result)};")
        after.append(f"accessor.template store<{operand}, {dtype}>(out{operand});")
    loop = ["#pragma unroll", "for (int i = 0; i < Accessor::WIDTH; ++i) {", *indented(body), "}"]
    signature = f"template <class Accessor>\nINLINE void {name}(const Accessor& accessor) {{"
    return "\n".join([signature, *indented([*before, *loop, *after]), "}\n"])


def statements(
    program: Program,
    indices: Iterable[int],
    leaves: Mapping[int, str],
    operands: str,
    first_number: int = 0,
    *,
    is_epilogue: bool = False,
    approximate: bool = False,
) -> list[str]:
    """Definitions of these nodes, for one element. `leaves` has the values that the kernel supplies.

    Functions take their short forms if all arrays have 16 bits, or with `approximate`.
    """
    arrays = [node.dtype for node in program.nodes if node.function == "input"] + list(program.dtypes)
    approximate |= {dtype.is_low_precision for dtype in arrays if dtype.is_floating_point} == {True}
    numbers = [index for index, node in enumerate(program.nodes) if node.function == "number"]
    lines = []
    for index in indices:
        node = program.nodes[index]
        if index in leaves:
            value = leaves[index]
        elif node.function == "number":
            value = f"{operands}.numbers[{first_number + numbers.index(index)}].as_{node.dtype}"
        elif node.function == "literal":
            value = f"{node.dtype}({node.text.lower().replace('inf', 'infinity<double>()')})"
        else:
            function = f"cast<{node.dtype}>" if node.function == "cast" else node.function
            is_scaling = function == "div" and program.nodes[node.args[1]].function in ("number", "literal")
            if (function in _APPROXIMATE or is_scaling) and approximate and node.dtype is float32:
                function = f"approximate::{function}"
            is_activation = is_epilogue and node.function in _ACTIVATIONS
            args = [_unrounded(program, arg) if is_activation else arg for arg in node.args]
            value = f"fn::{function}({', '.join(f'v{arg}' for arg in args)})"
        lines.append(f"const auto v{index} = {value};")
    return lines


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def unrounded_result(program: Program, result: int) -> int:
    """The node to hand to a store, which rounds to 16 bits two at a time."""
    node = program.nodes[result]
    rounds = node.function == "cast" and program.nodes[node.args[0]].dtype is node.dtype.accumulator
    return node.args[0] if rounds else result


def _unrounded(program: Program, index: int) -> int:
    """The float32 value that a node is, but for a cast to 16 bits and back."""
    outer = program.nodes[index]
    if outer.function == "cast" and outer.dtype is float32:
        inner = program.nodes[outer.args[0]]
        if (
            inner.function == "cast"
            and inner.dtype.is_low_precision
            and program.nodes[inner.args[0]].dtype is float32
        ):
            return inner.args[0]
    return index
