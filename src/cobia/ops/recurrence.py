"""One recurrent layer in parts: ordinary matrix products, around an op for what must go step by step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar, NamedTuple

from cobia.core import dispatch
from cobia.core.layout import MAX_ALIGN, Shape, Spec
from cobia.core.op import Gradients, Op, present
from cobia.core.tensor import Tensor
from cobia.ops.conversion import convert, filled
from cobia.ops.products import linear, matmul

GATES = {"relu": 1, "tanh": 1, "lstm": 4, "gru": 3}

# Values kept of each unit for the gradient. LSTM: its gates and the c before. GRU: its gates and the
# recurrent term of the last. Otherwise h.
KEPT = {"relu": 1, "tanh": 1, "lstm": 5, "gru": 4}

Weights = Mapping[str, Tensor]  # Of one direction of one layer, by names such as "weight_ih".


class Layer(NamedTuple):
    cell: str
    inputs: int
    hidden: int
    projection: int  # Zero for none.
    directions: int
    bias: bool

    @property
    def width(self) -> int:
        """Of h."""
        return self.projection or self.hidden

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of each direction's weights."""
        rows = GATES[self.cell] * self.hidden
        shapes: dict[str, Shape] = {"weight_ih": (rows, self.inputs), "weight_hh": (rows, self.width)}
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if self.projection:
            shapes["weight_hr"] = (self.projection, self.hidden)
        return shapes


@dataclass(frozen=True)
class Join(Op):
    """A vector of zeros with each input laid into it. Unlike `cat` it is one op, which `compile` can fold."""

    offsets: Shape
    size: int

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (inputs[0].fresh((self.size,)),)

    def parts(self, joined: Tensor, shapes: Iterable[Shape]) -> list[Tensor]:
        places = zip(self.offsets, shapes, strict=True)
        return [joined[start : start + prod(shape)].reshape(shape) for start, shape in places]

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return ()

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        assert cotangents[0] is not None
        return self.parts(cotangents[0], (tensor.shape for tensor in operands[:-1]))


@dataclass(frozen=True)
class Recurrence(Op):
    """All steps of a layer, given the input's projection onto the gates. `roles` names its operands.

    Sequences are (time, batch, direction, features), and states and weights start with the direction.
    `cn` is in the accumulator's dtype. `unprojected` is an LSTM's output before its projection, and
    `before` is the h that a step began with. Past a sequence's length every output is zero.
    """

    layer: Layer
    lengths: bool
    keeps: bool = False  # Whether it puts out what the gradient needs.

    waits_across_blocks: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return f"Recurrence[{self.layer.cell}]"

    @property
    def roles(self) -> tuple[str, ...]:
        layer, lstm = self.layer, self.layer.cell == "lstm"
        return (
            *present(gates=True, weight_hh=True, bias_hh=layer.bias, weight_hr=layer.projection),
            *present(h0=True, c0=lstm, lengths=self.lengths),
            *present(y=True, hn=True, cn=lstm, unprojected=layer.projection),
            *present(before=self.keeps, kept=self.keeps),
        )

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        gates, layer = inputs[0], self.layer
        (steps, batch, directions, _), wide = gates.shape, gates.dtype.accumulator
        y = gates.fresh((steps, batch, directions, layer.width))
        outputs = {
            "y": y,
            "hn": gates.fresh((directions, batch, layer.width)),
            "cn": gates.fresh((directions, batch, layer.hidden), wide),
            "unprojected": gates.fresh((steps, batch, directions, layer.hidden)),
            "before": y,
            "kept": gates.fresh((steps, batch, directions, KEPT[layer.cell] * layer.hidden), wide),
        }
        return tuple(outputs[role] for role in self.roles[len(inputs) :])

    def typical_value(self, position: int, inputs: Sequence[Spec]) -> int:
        return inputs[0].shape[0]

    def typical_scale(self, position: int) -> float:
        return stable_weight_scale(self.layer) if self.roles[position].startswith("weight") else 1

    def for_gradient(self, wanted: Sequence[bool]) -> Op:
        return replace(self, keeps=True)

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        read = ("weight_hh", "weight_hr", "lengths", "unprojected", "before", "kept")
        return [position for position, role in enumerate(self.roles) if role in read]

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        given, op = dict(zip(self.roles, operands, strict=True)), RecurrenceBackward(self.layer, self.lengths)
        for role, cotangent in zip(self.roles[len(wanted) :], cotangents, strict=True):
            if f"d_{role}" in op.inputs:
                given[f"d_{role}"] = or_zeros(cotangent, given[role])
        inputs = [given[role].transpose(1, 2) if "weight" in role else given[role] for role in op.inputs]
        found = dict(zip(op.outputs, dispatch.apply_all(op, list(map(plain, inputs))), strict=True))
        d_recurrent = found.get("d_recurrent", found["d_gates"])

        def gradient_of(role: str) -> Tensor:
            if role == "weight_hh":
                return _sum_of_outer_products(d_recurrent, given["before"])
            if role == "weight_hr":
                return _sum_of_outer_products(found["d_h"], given["unprojected"])
            return d_recurrent if role == "bias_hh" else found[f"d_{role}"]

        return [gradient_of(role) if wants else None for role, wants in zip(self.roles, wanted, strict=False)]


@dataclass(frozen=True)
class RecurrenceBackward(Op):
    """Backpropagation through time.

    Its weights are transposed, and `d_h0` and `d_c0` are in the accumulator's dtype.
    `d_recurrent` is the cotangent of h's projection onto the gates. Outside a GRU it equals `d_gates`.
    `d_h` is the whole cotangent of each step's h.
    """

    layer: Layer
    lengths: bool

    waits_across_blocks: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return f"RecurrenceBackward[{self.layer.cell}]"

    @property
    def inputs(self) -> tuple[str, ...]:
        cell = self.layer.cell
        return (
            *present(d_y=True, d_hn=True, d_cn=cell == "lstm", weight_hh=True),
            *present(weight_hr=self.layer.projection, kept=True, before=cell == "gru", lengths=self.lengths),
        )

    @property
    def outputs(self) -> tuple[str, ...]:
        cell = self.layer.cell
        return present(
            d_gates=True, d_recurrent=cell == "gru", d_h=self.layer.projection, d_h0=True, d_c0=cell == "lstm"
        )

    @property
    def roles(self) -> tuple[str, ...]:
        return self.inputs + self.outputs

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (d_y, d_hn, *_), layer = inputs, self.layer
        d_gates = d_y.fresh((*d_y.shape[:3], GATES[layer.cell] * layer.hidden))
        outputs = {
            "d_gates": d_gates,
            "d_recurrent": d_gates,
            "d_h": d_y.fresh(),
            "d_h0": d_hn.fresh(dtype=d_y.dtype.accumulator),
            "d_c0": d_hn.fresh((*d_hn.shape[:2], layer.hidden), d_y.dtype.accumulator),
        }
        return tuple(outputs[role] for role in self.outputs)

    def typical_value(self, position: int, inputs: Sequence[Spec]) -> int:
        return inputs[0].shape[0]

    def typical_scale(self, position: int) -> float:
        role = self.roles[position]
        return stable_weight_scale(self.layer) / 2 if "weight" in role else 0.5 if role == "kept" else 1


def stable_weight_scale(layer: Layer) -> float:
    """Random weights of this size damp rounding errors from step to step. Larger ones blow them up."""
    return float(max(layer.hidden, layer.inputs) ** -0.5 / 2)


def _sum_of_outer_products(rows: Tensor, columns: Tensor) -> Tensor:
    """Over time and batch, for each direction."""
    rows, columns = (each.reshape(len(each) * each.shape[1], *each.shape[2:]) for each in (rows, columns))
    return matmul(rows.permute(1, 2, 0), columns.permute(1, 0, 2))


def or_zeros(cotangent: Tensor | None, like: Tensor) -> Tensor:
    return filled(like.spec, 0) if cotangent is None else cotangent


def is_plain(spec: Spec) -> bool:
    return spec.is_contiguous and spec.align == MAX_ALIGN


def plain(tensor: Tensor) -> Tensor:
    """Contiguous and aligned. A layer reads its operands so often that a copy costs next to nothing."""
    return tensor if is_plain(tensor.spec) else convert(tensor, tensor.dtype, tuple(range(tensor.ndim)))


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    first, count = tensors[0], len(tensors)
    if count == 1:
        return first.unsqueeze(0)
    offsets = tuple(range(0, count * first.numel(), first.numel()))
    return dispatch.apply(Join(offsets, count * first.numel()), *tensors).reshape(count, *first.shape)


def in_parts(
    layer: Layer, x: Tensor, weights: Sequence[Weights], states: Sequence[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    """The output, (time, batch, features), and then the final states."""
    given = {name: _stacked([each[name] for each in weights]) for name in layer.shapes}
    (steps, batch, _), rows = x.shape, GATES[layer.cell] * layer.hidden
    bias = given["bias_ih"].reshape(layer.directions * rows) if layer.bias else None
    gates = linear(x, given["weight_ih"].reshape(layer.directions * rows, layer.inputs), bias)
    given |= zip(("h0", "c0"), states, strict=False)
    given["gates"] = gates.reshape(steps, batch, layer.directions, rows)
    if lengths is not None:
        given["lengths"] = lengths
    op = Recurrence(layer, lengths is not None)
    y, *finals = dispatch.apply_all(op, [plain(given[role]) for role in op.roles if role in given])
    y = y.reshape(steps, batch, layer.directions * layer.width)
    return [y, *(state.to(x.dtype) for state in finals[: len(states)])]
