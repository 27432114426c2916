"""Summing the cotangents that reach one block of memory through its views."""

from __future__ import annotations

from typing import NamedTuple

from cobia.core import dispatch
from cobia.core.layout import MAX_ALIGN, Spec, dense, inverse
from cobia.core.tensor import Tensor
from cobia.ops.conversion import filled
from cobia.ops.reduce import Reduce


class View(NamedTuple):
    """A layout within a block of memory."""

    spec: Spec
    offset: int  # In elements.


class Cotangent:
    """The cotangent of a block of `count` elements.

    While the contributions are all to the same elements, their sum stays in whatever layout it arrived in,
    which costs no copy. The first that is not turns it into a flat array, and they are added to its views.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._single: tuple[View, Tensor] | None = None  # The rest of the block has zeros.
        self._flat: Tensor | None = None

    def add(self, view: View, contribution: Tensor) -> None:
        """`contribution` may have been broadcast from the view, and have another dtype."""
        spec = view.spec
        if not contribution.numel():
            return
        # Elements that a view repeats get the sum of their contributions.
        shape = tuple(
            size if stride else min(size, 1) for size, stride in zip(spec.shape, spec.strides, strict=True)
        )
        view = View(spec.view(shape, spec.strides), view.offset)
        contribution = sum_to(contribution, view.spec).to(spec.dtype)
        if not self:
            self._single = view, contribution
        elif (earlier := self._single_as(view)) is not None:
            self._single = view, contribution + earlier
        else:
            part = self._part(view)
            part += contribution

    def get(self, view: View) -> Tensor:
        if not self:
            return filled(view.spec, 0)
        values = self._single_as(view)
        return self._part(view) if values is None else values

    def take(self, view: View) -> Tensor:
        """The cotangent of a view that was overwritten. What was there before gets none of it."""
        part = self.get(view)
        if self._single is not None or self._is_covered_by(view):
            self._single = self._flat = None
            return part
        taken = part.clone()
        part.copy_(0)
        return taken

    def __bool__(self) -> bool:
        return self._single is not None or self._flat is not None

    def _is_covered_by(self, view: View) -> bool:
        return view.spec.numel == self._count and view.spec.is_dense

    def _single_as(self, view: View) -> Tensor | None:
        """The sum so far, if it is of just the elements of `view`."""
        if self._single is None:
            return None
        held, values = self._single
        if (held.spec.shape, held.spec.strides, held.offset) == (
            view.spec.shape,
            view.spec.strides,
            view.offset,
        ):
            return values
        if self._is_covered_by(held) and self._is_covered_by(view):
            return _rearrange(held.spec, values, view.spec)
        return None

    def _part(self, view: View) -> Tensor:
        """A view of the flat array, which is ours to write into."""
        if self._flat is None:
            assert self._single is not None
            (held, values), self._single = self._single, None
            flat = dense((self._count,), values.dtype, values.device)
            if self._is_covered_by(held):
                self._flat = _rearrange(held.spec, values, flat).clone()
            else:
                self._flat = filled(flat, 0)
                self._part(held).copy_(values)
        return self._flat.view_as(view.spec._replace(align=MAX_ALIGN), view.offset)


def _rearrange(spec: Spec, values: Tensor, other: Spec) -> Tensor:
    """`values`, one for each element of the dense `spec`, arranged for another dense view of that memory."""
    order = other.order
    return values.permute(spec.order).reshape(other.permute(order).shape).permute(inverse(order))


def sum_to(contribution: Tensor, spec: Spec) -> Tensor:
    """With the shape of `spec`; and with its layout, if there is anything to sum."""
    added = contribution.ndim - spec.ndim
    padded = (1,) * added + spec.shape
    if dims := tuple(dim for dim, size in enumerate(padded) if size != contribution.shape[dim]):
        op = Reduce("sum", dims, contribution.dtype, order=spec.broadcast(padded).order)
        contribution = dispatch.apply(op, contribution)
    return contribution.squeeze(range(added))
