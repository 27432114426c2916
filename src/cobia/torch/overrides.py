"""Kernels that stand in for some of ATen's composite ops while AOTAutograd traces.

PyTorch takes these ops apart above autograd, where no table of decompositions has a say. Each kernel
calls cobia's whole ops, or returns `NotImplemented` to leave a call as PyTorch would have it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree

from cobia.torch.lowerings.table import find_op
from cobia.torch.split import why_unreadable

Kernel = Callable[..., Any]

_KEYS = (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd)
_kernels: dict[Any, Kernel] = {}
_originals: dict[Any, Kernel] = {}


def override(overload: str) -> Callable[[Kernel], Kernel]:
    op = find_op(overload)
    _originals[op] = op.py_kernels.get(_KEYS[0]) or partial(op._op_dk, _KEYS[0])

    def enter(function: Kernel) -> Kernel:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            is_ours = tensors[0].is_floating_point() and all(map(_is_plain, tensors))
            result = function(*args, **kwargs) if is_ours else NotImplemented
            return _originals[op](*args, **kwargs) if result is NotImplemented else result

        _kernels[op] = kernel
        return function

    return enter


def original(overload: str) -> Kernel:
    """PyTorch's own kernel. On fake tensors, it tells which strides an eager call would give."""
    return _originals[find_op(overload)]


def _is_plain(x: Any) -> bool:
    """A subclass, or a transform such as `vmap`, knows only ATen's ops."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(x)
    if type(x) not in (FunctionalTensor, FakeTensor) or is_wrapped or why_unreadable(x):
        return False
    return torch.autograd.forward_ad._current_level < 0 and 0 not in (n for n in x.shape if type(n) is int)


@contextmanager
def installed() -> Iterator[None]:
    """Only Python's dispatcher sees them, which is on for the thread that traces. Dynamo holds a lock."""
    before = {op: op.py_kernels for op in _kernels}
    try:
        for op, kernel in _kernels.items():
            keys = [key for key in _KEYS if key is _KEYS[0] or key in op.py_kernels]
            op.py_kernels = op.py_kernels | dict.fromkeys(keys, kernel)
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in before.items():
            op.py_kernels = kernels
            op._dispatch_cache.clear()
