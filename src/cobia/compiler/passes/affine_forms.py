"""Elementwise programs as `x * slope + intercept`. None of this depends on a size, so it is all cached."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache, reduce
from operator import and_
from typing import NamedTuple

from cobia.compiler.passes.ranges import is_normal_or_exact, keeps_range
from cobia.core.dtypes import DType
from cobia.ops.program import Builder, Program, Value

Affine = tuple[Value | None, Value]  # Slope and intercept. A constant has no slope.


class Form(NamedTuple):
    # It gives the slope, the intercept, and the conditions that no slope on the way underflows.
    program: Program
    constants: tuple[DType, ...]  # Its inputs.
    scales: bool

    def values(self) -> list[Value]:
        builder = Builder()
        return builder.inline(self.program, [builder.input(*each) for each in enumerate(self.constants)])


@cache
def identity(dtype: DType) -> Form:
    builder = Builder()
    return Form(builder.finish([builder.literal(1, dtype), builder.literal(0, dtype)]), (), False)


@lru_cache(1024)
def extended(form: Form, program: Program, *inputs: DType | None) -> Form | None:
    """`form` and then `program`, whose inputs are further constants, or with None the value so far."""
    first_slope, first_intercept, *conditions = form.values()
    builder, constants = first_slope.builder, list(form.constants)
    given: list[Affine] = []
    for dtype in inputs:
        given.append(
            (None, builder.input(len(constants), dtype)) if dtype else (first_slope, first_intercept)
        )
        constants += filter(None, [dtype])
    forms: list[Affine] = []
    for node in program.nodes:
        args = [forms[arg] for arg in node.args]
        found: Affine | None
        if node.function == "input":
            found = given[int(node.text)]
        elif not any(slope for slope, _ in args):
            found = None, builder.add(node.on([value.index for _, value in args]))
        elif node.function == "cast":  # Rounding is what folding leaves out.
            found = args[0] if node.dtype.accumulator is first_slope.dtype else None
        else:
            found = _RULES[node.function](*args) if node.function in _RULES else None
        if found is None:
            return None
        if node.function in ("mul", "div") and found[0]:
            conditions.append(is_normal_or_exact(found[0], *(slope or value for slope, value in args)))
        forms.append(found)
    slope, shift = forms[program.results[0]]
    if slope is None:
        return None
    scales = form.scales or slope.index != first_slope.index
    return Form(builder.finish([slope, shift, *conditions]), tuple(constants), scales)


@lru_cache(1024)
def in_range(form: Form, dtype: DType) -> Program:
    """On the constants, and then the largest magnitude of a channel's weights."""
    slope, shift, *conditions = form.values()
    peak = slope.builder.input(len(form.constants), dtype).widened()
    return slope.builder.finish([reduce(and_, conditions, keeps_range(dtype, peak, slope, shift))])


@lru_cache(1024)
def scaling(form: Form, dtype: DType) -> Program:
    """On the constants, and then a weight."""
    slope, *_ = form.values()
    return slope.builder.finish(
        [(slope.builder.input(len(form.constants), dtype).widened() * slope).to(dtype)]
    )


@lru_cache(1024)
def intercept(form: Form, dtype: DType) -> Program:
    _, shift, *_ = form.values()
    return shift.builder.finish([shift.to(dtype)])


def _add(a: Affine, b: Affine) -> Affine:
    return a[0] + b[0] if a[0] and b[0] else a[0] or b[0], a[1] + b[1]


def _neg(a: Affine) -> Affine:
    return a[0] and -a[0], -a[1]


def _mul(a: Affine, b: Affine) -> Affine | None:
    (slope, intercept), (other, factor) = (a, b) if a[0] else (b, a)
    return None if other or not slope else (slope * factor, intercept * factor)


def _div(a: Affine, b: Affine) -> Affine | None:
    return None if b[0] or not a[0] else (a[0] / b[1], a[1] / b[1])


_RULES: dict[str, Callable[..., Affine | None]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, _neg(b)),
    "neg": _neg,
    "mul": _mul,
    "div": _div,
}
