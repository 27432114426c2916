"""Which inputs of a segment are constants: the graph's own, and under `freeze` the model's weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import fx
from torch.optim.optimizer import register_optimizer_step_post_hook

from cobia.compiler.passes import Folded
from cobia.core.cache import BoundedCache
from cobia.core.tensor import Tensor
from cobia.interop.torch import ADAPTER
from cobia.torch.nodes import is_tensor

_MOST_TRACES = 32  # Each has an arena of its own.
_address_of, _version_of = torch.Tensor.data_ptr, attrgetter("_version")


def _compare_addresses(tensors: list[Any], addresses: list[int | None], positions: list[int]) -> bool:
    return all(_address_of(tensors[at]) == addresses[at] for at in positions)


# Only CUDA builds have it, and there it takes one call for hundreds of tensors.
_addresses_are = getattr(torch._C, "_tensors_data_ptrs_at_indices_equal", _compare_addresses)


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`itemgetter`, but with a tuple for any number of positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda items: tuple(items[at] for at in positions)


class Constants:
    """Some inputs as constants, and the traces that were made with them."""

    def __init__(
        self, nodes: Sequence[fx.Node], inputs: Sequence[Any], frozen: list[int], device: Any
    ) -> None:
        fixed = {at for at, node in enumerate(nodes) if node.op == "get_attr"}.union(frozen)
        self.tensors = {nodes[at]: _constant(inputs[at].detach().to(device)) for at in fixed}
        self.others = picker([at for at, node in enumerate(nodes) if is_tensor(node) and at not in fixed])
        self.traces: BoundedCache[Hashable, Any] = BoundedCache(_MOST_TRACES)
        self.folded = Folded()
        self._frozen, self._counted = frozen, [at for at in frozen if not inputs[at].is_inference()]
        self._pick_counted = picker(self._counted)
        self._addresses = [_address_of(x) if at in fixed else None for at, x in enumerate(inputs)]
        self._versions = list(map(_version_of, self._pick_counted(inputs)))
        self._ids, self._is_trained = {id(inputs[at]) for at in frozen}, False
        if frozen:
            _watch_optimizers().add(self)

    def note_step(self, stepped: set[int]) -> None:
        """Of an optimiser, whose parameters have these ids."""
        self._is_trained |= not self._ids.isdisjoint(stepped)

    def still_frozen(self, inputs: Sequence[Any]) -> list[int] | None:
        """None if nothing has changed. Else the inputs that can stay frozen."""
        if not self._frozen:
            return None
        versions = list(map(_version_of, self._pick_counted(inputs)))
        have_stayed = _addresses_are(list(inputs), self._addresses, self._frozen)
        if have_stayed and versions == self._versions and not self._is_trained:
            return None
        changed = {at for at in self._frozen if _address_of(inputs[at]) != self._addresses[at]}
        changed |= {at for at, a, b in zip(self._counted, versions, self._versions, strict=True) if a != b}
        # Training also moves a batch norm's statistics, and PyTorch does not count those writes.
        if self._is_trained or any(_is_parameter(inputs[at]) for at in changed):
            return []
        return [at for at in self._frozen if at not in changed]


def _constant(array: Any) -> Tensor:
    tensor = ADAPTER.wrap(array, lasting=False)
    tensor.buffer.constant = True  # The buffer is new, so no other function takes this memory for a constant.
    return tensor


def _is_parameter(array: Any) -> bool:
    return isinstance(array, torch.nn.Parameter)


@cache
def _watch_optimizers() -> weakref.WeakSet[Constants]:
    """Those to tell of each step. A fused optimiser does not count its writes in the parameters' versions."""
    watchers: weakref.WeakSet[Constants] = weakref.WeakSet()

    def after_step(optimizer: Any, *_: Any) -> None:
        if watchers:
            stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
            for constants in list(watchers):
                constants.note_step(stepped)

    register_optimizer_step_post_hook(after_step)
    return watchers


class FrozenWeights:
    """As under `cb.compile`, weights that change are read live from then on.

    One graph may serve many modules, such as the layers of a model, and each has its own constants.
    """

    def __init__(self, nodes: Sequence[fx.Node], weights: list[int], device: Any) -> None:
        self._nodes, self._weights, self._device = nodes, weights, device
        self._modules: dict[int, Constants] = {}  # By the id of their first parameter.

    def constants_for(self, inputs: Sequence[Any]) -> Constants:
        first = next(filter(_is_parameter, map(inputs.__getitem__, self._weights)), None)
        if (known := self._modules.get(id(first))) is None:
            # Writes into an inference tensor are not counted, and one that is no parameter may be a cache.
            frozen = [
                at for at in self._weights if _is_parameter(inputs[at]) or not inputs[at].is_inference()
            ]
            if first is not None:
                weakref.finalize(first, _forget, weakref.ref(self), id(first))
        elif (remaining := known.still_frozen(inputs)) is None:
            return known
        else:
            frozen = remaining
        self._modules[id(first)] = constants = Constants(self._nodes, inputs, frozen, self._device)
        return constants


def _forget(reference: weakref.ref[FrozenWeights], key: int) -> None:
    if (weights := reference()) is not None:
        weights._modules.pop(key, None)
