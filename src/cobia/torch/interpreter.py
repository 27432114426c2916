"""Running a segment's nodes as calls of cobia's functions, for the tracer to follow."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from cobia.core.device import as_device
from cobia.core.dtypes import as_dtype
from cobia.core.errors import ArgumentError, CudaError, Error, LibraryError, OutOfMemoryError
from cobia.core.options import current_options
from cobia.core.tensor import Tensor
from cobia.ops.conversion import convert
from cobia.ops.creation import uninitialized
from cobia.torch.lowerings import TABLE, Context
from cobia.torch.nodes import Sizes, base_of, is_tensor, tensors_of, traced
from cobia.torch.settings import Settings
from cobia.torch.split import Group, addresses_by_strides, is_write


class RefusedError(Exception):
    def __init__(self, node: fx.Node, reason: str) -> None:
        self.node, self.reason = node, reason


class Interpreter:
    """Layouts are cobia's to choose: `clone` copies nothing, and `view` copies if it must. Only the memory
    that PyTorch will see is a value's own, and has the strides that PyTorch traced."""

    def __init__(self, group: Group, exposed: Sequence[fx.Node]) -> None:
        self._nodes, self._device = group.nodes, as_device(group.place)
        by_strides = [node.args[0] for node in group.nodes if addresses_by_strides(node)]
        self._exposed = {base_of(node) for node in (*exposed, *by_strides)}

    def run(self, inputs: Mapping[fx.Node, Any], sizes: Sizes, settings: Settings) -> dict[fx.Node, Any]:
        values = dict(inputs)
        # An input may be overwritten, here or later, so what is not a view of it is never one.
        given = {value.buffer.root for value in inputs.values() if isinstance(value, Tensor)}
        taken = set(given)
        for node in self._nodes:
            try:
                value = self._call(node, values, settings)
                if is_tensor(node) and base_of(node) is node and not is_write(node):
                    value = value.to(as_dtype(traced(node).dtype))
                    if node in self._exposed:
                        is_shared = value.buffer.root in taken
                        value = _with_strides(value, sizes.strides(node, value.shape), copy=is_shared)
                        taken.add(value.buffer.root)
                    elif value.buffer.root in given:
                        value = value.clone()
            except (CudaError, LibraryError, OutOfMemoryError):
                raise
            except Error as error:
                source = node.args[0] if node.target is operator.getitem else node
                raise RefusedError(source, str(error)) from None
            values[node] = value
        return values

    def _call(self, node: fx.Node, values: Mapping[fx.Node, Any], settings: Settings) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if (lowering := TABLE.get(node.target)) is None:  # It picks a result, or computes a size.
            return node.target(*args, **kwargs)
        if lowering.takes_context:
            used = frozenset(user.args[1] for user in node.users if user.target is operator.getitem)
            kwargs = {**kwargs, "context": Context(as_dtype(tensors_of(node)[0].dtype), self._device, used)}
        options = settings.options_for(lowering.family)
        return current_options.call_with(options, lowering.function, *args, **kwargs)


def _with_strides(value: Tensor, strides: tuple[int, ...] | None, *, copy: bool) -> Tensor:
    spec = value.spec.fresh() if strides is None else value.spec.view(value.shape, strides)
    if value.strides == spec.strides and not copy:
        return value
    if spec.is_dense:
        return convert(value, value.dtype, spec.order)
    if spec.overlaps_itself:
        raise ArgumentError(f"its result has elements that share memory (strides {strides})")
    memory = uninitialized(spec.fresh((spec.extent[1] // spec.dtype.itemsize,)))
    return memory.view_as(memory.spec.view(spec.shape, spec.strides)).copy_(value)
