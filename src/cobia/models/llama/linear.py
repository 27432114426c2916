"""A language model's linear layers: plain, quantised as they are loaded, or stored so."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import cobia as cb
from cobia.models.io.quantized import Matrix


@dataclass(frozen=True)
class Product:
    weight: cb.Tensor | cb.QuantizedWeight
    bias: cb.Tensor | None
    order: cb.Tensor | None  # The input feature of each of the weight's columns.

    def __call__(self, x: cb.Tensor) -> cb.Tensor:
        if isinstance(self.weight, cb.Tensor):
            return cb.linear(x, self.weight, self.bias)
        x = x if self.order is None else cb.index_select(x, -1, self.order)
        y: cb.Tensor = cb.quantized_linear(x, self.weight, self.bias)
        return y


Linear = Callable[[cb.Tensor], cb.Tensor]


def side_by_side(matrices: Sequence[Matrix], biases: Sequence[cb.Tensor | None], device: str) -> Linear:
    """Layers of one input, whose results are concatenated. It is one product if they are stored alike."""
    first, *others = matrices
    if not all(_are_alike(first, other) for other in others):
        parts = [side_by_side([each], [bias], device) for each, bias in zip(matrices, biases, strict=True)]
        return lambda x: cb.cat([part(x) for part in parts], -1)
    weight = _stacked([each.weight for each in matrices]) if others else first.weight
    order = None if first.order is None else cb.asarray(first.order, device=device)
    return Product(weight, _cat(biases), order)


def _are_alike(a: Matrix, b: Matrix) -> bool:
    def kind(weight: cb.Tensor | cb.QuantizedWeight) -> object:
        if isinstance(weight, cb.Tensor):
            return None
        return weight.scheme, weight.block[1], weight.scales.dtype, weight.zero_points is None

    return kind(a.weight) == kind(b.weight) and np.array_equal(np.asarray(a.order), np.asarray(b.order))


def _stacked(weights: Sequence[cb.Tensor | cb.QuantizedWeight]) -> cb.Tensor | cb.QuantizedWeight:
    parts = [each for each in weights if isinstance(each, cb.QuantizedWeight)]
    if not parts:
        return cb.cat([each for each in weights if isinstance(each, cb.Tensor)])
    height, width = parts[0].block
    if any(part.block[0] != height or len(part.data) % height for part in parts):
        parts, height = [*map(_by_rows, parts)], 1  # Or a block would span two of them.
    data, scales, zero_points = map(_cat, zip(*(part[:3] for part in parts), strict=True))
    return parts[0]._replace(data=data, scales=scales, zero_points=zero_points, block=(height, width))


def _by_rows(weight: cb.QuantizedWeight) -> cb.QuantizedWeight:
    rows = cb.arange(len(weight.data), device=weight.data.device) // weight.block[0]
    scales, zero_points = (x if x is None else x[rows] for x in (weight.scales, weight.zero_points))
    return weight._replace(scales=scales, zero_points=zero_points)


def _cat(arrays: Sequence[cb.Tensor | None]) -> cb.Tensor | None:
    present = [each for each in arrays if each is not None]
    return cb.cat(present) if len(present) > 1 else arrays[0]
