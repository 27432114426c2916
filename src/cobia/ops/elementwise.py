"""The one Op behind every elementwise function, and PyTorch's rules for the types of its operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import compress
from typing import Any, ClassVar, Literal, cast

from cobia.core import dispatch, dtypes
from cobia.core.dtypes import DEFAULT_OF_KIND, DType, Kind, kind_of, promote
from cobia.core.errors import ArgumentError, ArgumentTypeError
from cobia.core.layout import Shape, Spec, broadcast_shapes
from cobia.core.op import FrontendOp, Gradients, Lowered, Op
from cobia.core.tensor import Tensor
from cobia.ops.derivatives import differentiate
from cobia.ops.numbers import WithNumbers, number_operand, takes_number_operands
from cobia.ops.program import Builder, Number, Program, Value, integer_range, parse, spell
from cobia.ops.strides import elementwise_order


@dataclass(frozen=True)
class Elementwise(Op):
    """Runs a program at each position of its broadcast inputs."""

    program: Program
    like: Spec | None = None  # Fixes the outputs' shape, layout and device, which else follow the inputs.

    pointwise: ClassVar[bool] = True
    keeps_layout: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return f"Elementwise[{self.program}]"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        like = self.like or _following(*inputs)
        return tuple(like.fresh(dtype=dtype, order=like.order) for dtype in self.program.dtypes)

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        seeded = (True,) * len(self.program.results)
        reads = differentiate(self.program, tuple(wanted), seeded).reads
        return [position for position in reads if position < len(wanted) + len(seeded)]

    def fuses_gradient(self, operands: Sequence[Spec], wanted: Sequence[bool]) -> bool:
        """If it computes a broadcast input's terms, which then need not reach memory before their sum."""
        if all(x.numel == operands[-1].numel for x in compress(operands, wanted)):
            return False
        program = differentiate(self.program, tuple(wanted), (True,) * len(self.program.results)).program
        return any(program.nodes[result].args for result in program.results)

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        seeded = tuple(cotangent is not None for cotangent in cotangents)
        program, reads, gives = differentiate(self.program, tuple(wanted), seeded)
        available = [*operands, *cotangents]
        inputs = [tensor for position in reads if (tensor := available[position]) is not None]
        if all(node.function == "input" for node in program.nodes):  # As for `add`: nothing to compute.
            results = [inputs[int(program.nodes[result].text)] for result in program.results]
        else:
            specs = [tensor.spec for tensor in inputs]
            results = dispatch.apply_all(_gradient_op(program, operands[gives[0]].spec, *specs), inputs)
        found = dict(zip(gives, results, strict=True))
        return [found.get(position) for position in range(len(wanted))]


@lru_cache(1024)
def _following(*inputs: Spec) -> Spec:
    shape = broadcast_shapes(*(spec.shape for spec in inputs))
    return inputs[0].fresh(shape, order=elementwise_order([spec.broadcast(shape) for spec in inputs]))


def like_in_order(inputs: Sequence[Spec], order: Shape | None = None) -> Spec | None:
    """The `like` for outputs in `order`, by default contiguous.

    It is None where the inputs lead to that anyway, which leaves the compiler free to lay out both anew.
    """
    following = _following(*inputs)
    return None if following.is_dense_in(order or range(following.ndim)) else following.fresh(order=order)


@lru_cache(1024)
def _gradient_op(program: Program, primal: Spec, *inputs: Spec) -> Elementwise:
    """It writes in the layout of `primal`, whatever that of the cotangent, to spare a copy later."""
    is_whole = primal.shape == broadcast_shapes(*(spec.shape for spec in inputs))
    return Elementwise(program, like_in_order(inputs, primal.order) if is_whole else None)


class Pointwise(FrontendOp):
    """An op that is an `Elementwise` once its inputs' dtypes are known."""

    pointwise: ClassVar[bool] = True


_ONLY_TENSORS = frozenset([Tensor])

# Kinds of dtype that formulas are defined on.
FLOATS, NUMERIC, BITS = (Kind.FLOAT,), (Kind.INTEGER, Kind.FLOAT), (Kind.BOOL, Kind.INTEGER)


class Formula:
    """A function of operands that are promoted to one dtype. Call it on tensors and numbers.

    kinds: the kinds of dtype that it is defined on.
    to_float: integers are promoted to float32.
    selects: it compares or picks operands, so numbers are first rounded as the tensors are.
    conditions: so many leading operands are boolean, and take no part in promotion.
    gives: the result's dtype, unless bool: the "promoted" one, its "accumulator", or the "first" array's.
    """

    def __init__(
        self,
        body: Callable[..., Value],
        *,
        kinds: Iterable[Kind] = Kind,
        to_float: bool = False,
        selects: bool = False,
        conditions: int = 0,
        gives: Literal["promoted", "accumulator", "first"] = "promoted",
    ) -> None:
        self.body = body
        self.kinds = tuple(kinds)
        self.to_float = to_float
        self.selects = selects
        self.conditions = conditions
        self.gives = gives
        self._on_tensors = _OnTensors(self)

    def __call__(self, *operands: Tensor | Number, out: Tensor | None = None) -> Tensor:
        if out is None and _ONLY_TENSORS.issuperset(map(type, operands)):  # The usual call, in less time.
            return dispatch.apply_all(self._on_tensors, operands)[0]  # type: ignore[arg-type]
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        if len(tensors) == len(operands):
            return dispatch.apply(self._on_tensors, *tensors, out=out)
        if not tensors:
            raise ArgumentTypeError("at least one operand must be an array")
        kinds: list[Any] = [each.spec if isinstance(each, Tensor) else type(each) for each in operands]
        if takes_number_operands(tensors[0].device) and (opened := _with_numbers(self, *kinds)):
            op, dtype, spec, places = opened
            for operand in operands:
                if not isinstance(operand, Tensor):
                    self.require_fits(operand, dtype)
            tensors += [number_operand(cast(Number, operands[place]), spec) for place in places]
            return dispatch.apply(op, *tensors, out=out)
        numbers = tuple([None if isinstance(operand, Tensor) else spell(operand) for operand in operands])
        return dispatch.apply(Apply(self, numbers), *tensors, out=out)

    def promoted(self, operands: Sequence[Spec | Number]) -> DType:
        for condition in operands[: self.conditions]:
            if not isinstance(condition, Spec) or condition.dtype is not dtypes.bool:
                raise ArgumentTypeError(
                    f"the condition must be a bool array, got {getattr(condition, 'dtype', condition)}"
                )
        dtype = result_type(operands[self.conditions :])
        if self.to_float and not dtype.is_floating_point:
            dtype = dtypes.float32
        if dtype.kind not in self.kinds:
            raise ArgumentTypeError(f"it is not defined for {dtype} operands")
        return dtype

    def require_fits(self, number: Number, dtype: DType) -> None:
        require_in_range(number, dtype if self.selects else dtypes.int64, dtype)


@lru_cache(4096)
def _with_numbers(formula: Formula, *kinds: Spec | type) -> tuple[WithNumbers, DType, Spec, list[int]] | None:
    """The op for any numbers of these types, the promoted dtype, and the Spec and places of its numbers."""
    specs = [kind for kind in kinds if isinstance(kind, Spec)]
    if not all(
        isinstance(k, Spec) or (k in (int, float) and at >= formula.conditions) for at, k in enumerate(kinds)
    ):
        return None
    dispatch.require_one_device(specs)
    # Each number is its own place, by which it is found again in the program.
    operands = [kind if isinstance(kind, Spec) else kind(place) for place, kind in enumerate(kinds)]
    op = Apply(formula, tuple(None if isinstance(x, Spec) else spell(x) for x in operands)).lower(*specs).op
    assert isinstance(op, Elementwise)
    places = [int(parse(node.text)) for node in op.program.nodes if node.function == "number"]
    dtype = formula.promoted(operands)
    return WithNumbers(op, len(places)), dtype, specs[0].fresh((), dtype.accumulator), places


@dataclass(frozen=True)
class Apply(Pointwise):
    formula: Formula
    numbers: tuple[str | None, ...] = ()  # One entry an operand, None for a tensor. Empty if all are tensors.

    def lower(self, *inputs: Spec) -> Lowered:
        kinds = [spec.fresh((1,) if spec.ndim else ()) for spec in inputs]
        return Lowered(_applied(self, *kinds), inputs)


@lru_cache(1024)
def _applied(op: Apply, *inputs: Spec) -> Elementwise:
    """No size matters to it."""
    formula, specs = op.formula, iter(inputs)
    operands = [next(specs) if text is None else parse(text) for text in op.numbers] or list(inputs)
    dtype = formula.promoted(operands)
    builder = Builder()
    positions = iter(range(len(inputs)))
    values = []
    for place, operand in enumerate(operands):
        if isinstance(operand, Spec):
            value = builder.input(next(positions), operand.dtype)
        else:
            formula.require_fits(operand, dtype)
            value = builder.number(operand, dtype)
        if place >= formula.conditions:
            value = (value.to(dtype) if formula.selects else value).to(dtype.accumulator)
        values.append(value)
    result = formula.body(*values)
    given = {"promoted": dtype, "accumulator": dtype.accumulator, "first": inputs[0].dtype}[formula.gives]
    return Elementwise(builder.finish([result if result.dtype is dtypes.bool else result.to(given)]))


class _OnTensors(Apply):
    """A formula has just one, so its address will do for a hash. That takes no Python."""

    __hash__ = object.__hash__


def result_type(operands: Sequence[Spec | Number]) -> DType:
    """Arrays with dimensions decide. Those with none, and then numbers, count only if of a higher kind."""
    tiers = [
        [operand.dtype for operand in operands if isinstance(operand, Spec) and operand.ndim],
        [operand.dtype for operand in operands if isinstance(operand, Spec) and not operand.ndim],
        [DEFAULT_OF_KIND[kind_of(operand)] for operand in operands if not isinstance(operand, Spec)],
    ]
    return max((reduce(promote, tier) for tier in tiers if tier), key=lambda dtype: dtype.kind)


def common_type(*operands: Tensor | Number) -> DType:
    return result_type([operand.spec if isinstance(operand, Tensor) else operand for operand in operands])


def require_in_range(number: Number, limit: DType, dtype: DType) -> None:
    """If `number` is to become an integer of `dtype`, it must be within the range of `limit`."""
    if dtype.kind is Kind.INTEGER:
        values = integer_range(limit)
        if not values.start - 1 < number < values.stop:
            raise ArgumentError(f"the number {number} does not fit in {limit}")
    elif isinstance(number, int) and number.bit_length() > 1023:
        raise ArgumentError(f"an integer of {number.bit_length()} bits does not fit in float64")


def destination(input: Tensor, inplace: bool, out: Tensor | None) -> Tensor | None:
    """Where a function that has `inplace` writes. None is a new array."""
    if inplace and out is not None:
        raise ArgumentError("give inplace=True or out, not both")
    return input if inplace else out
