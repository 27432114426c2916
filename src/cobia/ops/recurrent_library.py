"""One recurrent layer as a single op, for devices with a library that runs whole layers.

Such a library has its own layout for the weights, and its forward pass leaves the backward an opaque reserve.
Both shape the operands, so the device is asked for its `Terms` first, and they become part of the op.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from cobia.core import dispatch, dtypes
from cobia.core.backend import backend_for
from cobia.core.interceptor import current_interceptor
from cobia.core.layout import Spec
from cobia.core.op import Gradients, Op
from cobia.core.options import Options, current_options
from cobia.core.tensor import Tensor
from cobia.ops.recurrence import Join, Layer, Weights, or_zeros, plain, stable_weight_scale


class Terms(NamedTuple):
    weights: Join  # Lays out each direction's in turn, in the order of `Layer.shapes`.
    algorithm: str  # This and the rest bind both passes, if a gradient is recorded.
    tf32: bool
    reserve: int  # In bytes.


# By type of device. Given a layer, its input, the options and whether a gradient may be recorded, it finds
# terms that are known to work.
LIBRARIES: dict[str, Callable[[Layer, Spec, Options, bool], Terms | None]] = {}


@dataclass(frozen=True)
class WholeLayer(Op):
    """From (x, weights, states...) to (y, states...)."""

    layer: Layer
    terms: Terms
    keeps: bool = False  # Whether the reserve is a last output.

    waits_across_blocks: ClassVar[bool] = True  # The persistent algorithms do.

    @property
    def name(self) -> str:
        return f"RecurrentLayer[{self.layer.cell}]"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, _, *states = inputs
        y = x.fresh((*x.shape[:2], self.layer.directions * self.layer.width))
        reserve = [x.fresh((self.terms.reserve,), dtypes.uint8)] * self.keeps
        return y, *(each.fresh() for each in states), *reserve

    def typical_scale(self, position: int) -> float:
        return stable_weight_scale(self.layer) if position == 1 else 1

    def for_gradient(self, wanted: Sequence[bool]) -> Op:
        return replace(self, keeps=True)

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return [*range(len(wanted) + 1), 2 * len(wanted) - 1]

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        inputs, (*results, reserve) = operands[: len(wanted)], operands[len(wanted) :]
        seeds = [plain(or_zeros(each, like)) for each, like in zip(cotangents, results, strict=False)]
        op = WholeLayerBackward(self.layer, self.terms, for_weights=wanted[1])
        d_x, *rest = dispatch.apply_all(op, [*inputs, results[0], reserve, *seeds])
        return [d_x, rest.pop() if op.for_weights else None, *rest]


@dataclass(frozen=True)
class WholeLayerBackward(Op):
    """From (x, weights, states..., y, reserve, d_y, d_states...) to (d_x, d_states..., d_weights)."""

    layer: Layer
    terms: Terms
    for_weights: bool

    waits_across_blocks: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return f"RecurrentLayerBackward[{self.layer.cell}]"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, weights, *states = inputs[: 4 if self.layer.cell == "lstm" else 3]
        return tuple(spec.fresh() for spec in [x, *states, *[weights] * self.for_weights])

    def typical_scale(self, position: int) -> float:
        return stable_weight_scale(self.layer) if position == 1 else 1


def terms_for(layer: Layer, x: Spec) -> Terms | None:
    backend_for(x.device)  # Loading it enters its library.
    find = LIBRARIES.get(x.device.type)
    if find is None or not x.numel:
        return None
    return find(layer, x.fresh(), current_options.value, current_interceptor.value is not None)


def as_whole_layer(
    layer: Layer, terms: Terms, x: Tensor, weights: Sequence[Weights], states: Sequence[Tensor]
) -> list[Tensor]:
    """What `in_parts` gives."""
    joined = dispatch.apply(terms.weights, *(each[name] for each in weights for name in layer.shapes))
    return dispatch.apply_all(WholeLayer(layer, terms), [plain(x), joined, *map(plain, states)])
