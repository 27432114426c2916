"""Which inputs of a segment are constants: the graph's own, and under `freeze` the model's weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import fx

from cobia.compiler.passes import Folded
from cobia.core.buffer import Buffer
from cobia.core.cache import BoundedCache
from cobia.core.layout import Spec
from cobia.core.tensor import Tensor
from cobia.interop.torch import ADAPTER
from cobia.torch.nodes import is_tensor

_MOST_TRACES = 32  # Each has an arena of its own.
_address_of, _version_of = torch.Tensor.data_ptr, attrgetter("_version")


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`itemgetter`, but with a tuple for any number of positions."""
    return (
        itemgetter(*positions) if len(positions) > 1 else lambda items: tuple(items[at] for at in positions)
    )


def spec_of(array: Any) -> Spec:
    return ADAPTER.wrap(array.detach(), lasting=False).spec


class Constants:
    """Some inputs as constants, and the traces that were made with them."""

    def __init__(
        self, nodes: Sequence[fx.Node], inputs: Sequence[Any], frozen: list[int], device: Any
    ) -> None:
        fixed = {at for at, node in enumerate(nodes) if node.op == "get_attr"}.union(frozen)
        self.frozen = frozen
        self.tensors = {nodes[at]: _constant(inputs[at].detach().to(device)) for at in fixed}
        self.others = picker([at for at, node in enumerate(nodes) if is_tensor(node) and at not in fixed])
        self.traces: BoundedCache[Hashable, Any] = BoundedCache(_MOST_TRACES)
        self.folded = Folded()
        self._counted = [at for at in frozen if not inputs[at].is_inference()]  # Those count no writes.
        self._pick_frozen, self._pick_counted = picker(frozen), picker(self._counted)
        self._state = self._state_of(inputs)

    def _state_of(self, inputs: Sequence[Any]) -> tuple[list[int], list[int]]:
        addresses = list(map(_address_of, self._pick_frozen(inputs)))
        return addresses, list(map(_version_of, self._pick_counted(inputs)))

    def changed(self, inputs: Sequence[Any]) -> set[int]:
        """The frozen inputs that have moved, or that PyTorch has written into."""
        if (state := self._state_of(inputs)) == self._state:
            return set()
        now, then = ([*addresses, *versions] for addresses, versions in (state, self._state))
        return {at for at, a, b in zip(self.frozen + self._counted, now, then, strict=True) if a != b}


def _constant(array: Any) -> Tensor:
    tensor = ADAPTER.wrap(array, lasting=False)
    buffer: Buffer = tensor.buffer  # It is new, so no other function takes this memory for a constant.
    buffer.constant = True
    return tensor


class FrozenWeights:
    """As under `cb.compile`, a weight that changes is read live from then on.

    One graph may serve many modules, such as the layers of a model, and each has its own constants.
    """

    def __init__(self, nodes: Sequence[fx.Node], frozen: list[int], device: Any) -> None:
        self._nodes, self._frozen, self._device = nodes, frozen, device
        self._modules: dict[int, Constants] = {}  # By the id of their first weight.

    def constants_for(self, inputs: Sequence[Any]) -> Constants:
        key = id(inputs[self._frozen[0]]) if self._frozen else 0
        known = self._modules.get(key)
        if known is None:
            frozen = self._frozen
            if frozen:
                weakref.finalize(inputs[frozen[0]], _forget, weakref.ref(self), key)
        elif known.frozen and (changed := known.changed(inputs)):
            frozen = [at for at in known.frozen if at not in changed]
        else:
            return known
        self._modules[key] = constants = Constants(self._nodes, inputs, frozen, self._device)
        return constants


def _forget(reference: weakref.ref[FrozenWeights], key: int) -> None:
    if (weights := reference()) is not None:
        weights._modules.pop(key, None)
