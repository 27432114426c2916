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

from cobia.compiler.traces import Shared, Traces
from cobia.core.tensor import Tensor
from cobia.interop.torch import ADAPTER
from cobia.torch.nodes import is_tensor

_address_of, _version_of = torch.Tensor.data_ptr, attrgetter("_version")


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`itemgetter`, but with a tuple for any number of positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return (lambda items: (items[positions[0]],)) if positions else lambda _: ()


class Constants:
    """Some inputs as constants, and the traces that were made with them."""

    def __init__(
        self, nodes: Sequence[fx.Node], inputs: Sequence[Any], frozen: list[int], device: Any, shared: Shared
    ) -> None:
        fixed = {at for at, node in enumerate(nodes) if node.op == "get_attr"}.union(frozen)
        self.tensors = {nodes[at]: _constant(inputs[at].detach().to(device)) for at in fixed}
        for at in frozen:
            self.tensors[nodes[at]].buffer.is_weight = _is_parameter(inputs[at])
        self.others = picker([at for at, node in enumerate(nodes) if is_tensor(node) and at not in fixed])
        self.traces: Traces[Any] = Traces(shared)
        self._frozen, self._counted = frozen, [at for at in frozen if not inputs[at].is_inference()]
        self._pick_frozen, self._pick_counted = picker(frozen), picker(self._counted)
        self._state = self._state_of(inputs)
        self._shared, self._is_trained = shared, False
        self._contents = {id(inputs[at]): _contents_of(inputs[at]) for at in frozen}
        self._by_id = {id(inputs[at]): self.tensors[nodes[at]] for at in frozen}
        if frozen:
            # With the tensors of Dynamo's other graphs, what was folded for those serves here too.
            for other in filter(self._agrees_with, list(_watch_optimizers())):
                self._by_id |= {key: other._by_id[key] for key in self._by_id.keys() & other._by_id.keys()}
            self.tensors |= {nodes[at]: self._by_id[id(inputs[at])] for at in frozen}
            _watch_optimizers().add(self)

    def _agrees_with(self, other: Constants) -> bool:
        """If any weight has changed since `other` was made, others may have in ways that are not counted."""
        if other._shared is not self._shared or other._is_trained:
            return False
        return all(other._contents.get(key, contents) == contents for key, contents in self._contents.items())

    def _state_of(self, inputs: Sequence[Any]) -> list[int]:
        """The addresses of those that are frozen, and then the versions of those whose writes are counted."""
        return [*map(_address_of, self._pick_frozen(inputs)), *map(_version_of, self._pick_counted(inputs))]

    def note_step(self, stepped: set[int]) -> None:
        """Of an optimiser, whose parameters have these ids."""
        self._is_trained |= not stepped.isdisjoint(self._by_id)

    def still_frozen(self, inputs: Sequence[Any]) -> list[int] | None:
        """None if nothing has changed. Else the inputs that can stay frozen."""
        if (state := self._state_of(inputs)) == self._state and not self._is_trained:
            return None
        entries = zip(self._frozen + self._counted, state, self._state, strict=True)
        changed = {at for at, now, before in entries if now != before}
        # Training also moves a batch norm's statistics, and PyTorch does not count those writes.
        if self._is_trained or any(_is_parameter(inputs[at]) for at in changed):
            return []
        return [at for at in self._frozen if at not in changed]


def _constant(array: Any) -> Tensor:
    tensor = ADAPTER.wrap(array, lasting=False)
    tensor.buffer.constant = True  # The buffer is new, so no other function takes this memory for a constant.
    return tensor


def _contents_of(array: Any) -> Hashable:
    version = None if array.is_inference() else array._version
    return array.data_ptr(), array.shape, array.stride(), array.dtype, version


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

    def __init__(self, nodes: Sequence[fx.Node], weights: list[int], device: Any, shared: Shared) -> None:
        self._nodes, self._weights, self._device, self._shared = nodes, weights, device, shared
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
        self._modules[id(first)] = constants = Constants(
            self._nodes, inputs, frozen, self._device, self._shared
        )
        return constants


def _forget(reference: weakref.ref[FrozenWeights], key: int) -> None:
    if (weights := reference()) is not None:
        weights._modules.pop(key, None)
