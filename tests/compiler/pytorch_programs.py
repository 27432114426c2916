"""Random programs that PyTorch runs too: on the CPU, in float64, with its own views, writes and autograd.

The steps stay as they are. For PyTorch's turn the name `cb` in their modules stands for `Library`.
"""

import warnings
from contextlib import nullcontext
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import cobia as cb
from cobia.core.dtypes import DType
from tests.compiler import op_steps, programs
from tests.compiler.programs import FUSIBLE, OF_ONE_OP, Program
from tests.ops import oracle
from tests.ops.table import RECORDS

RANDOM = ("dropout", "multinomial", "rand", "randn", "rand_like", "randn_like")
MODULES = ("lstm", "gru", "rnn", "multi_head_attention")  # Their own tests compare them with PyTorch's.
REFUSED = ("avg_pool3d",)  # PyTorch takes no volume that is smaller than the kernel.


class PortableProgram(Program):
    """One whose eager calls are held to PyTorch's. It keeps only steps that both libraries take."""

    cuts = (*np.s_[:, :, 1:, :-1, ::2, 1::2], 0, -1)  # PyTorch has no view that runs backwards.
    dtypes = (cb.float32, cb.float64)
    left_out = frozenset(step for step in OF_ONE_OP if step.rpartition(".")[2] in RANDOM + MODULES + REFUSED)

    def __call__(self, *arrays):
        self._strides = []  # Of each step's result.
        return super().__call__(*arrays)

    def append(self, values, result):
        self._strides.append(result.strides)
        values.append(result)

    def eager(self, arrays):
        twins = mirrored(arrays)
        results = self(*arrays)
        for got, wanted in zip([*results, *arrays], [*self._in_pytorch(twins), *twins], strict=True):
            self.assert_close(got, wanted.numpy(), "against PyTorch")
        return results

    def _in_pytorch(self, twins):
        """A repeat of the last call."""
        with (
            mock.patch.object(programs, "cb", Library()),
            mock.patch.object(op_steps, "cb", Library()),
            warnings.catch_warnings(action="ignore"),
            Methods(),
        ):
            return Twin(self)(*twins)

    def _is_valid(self, arrays):
        if not super()._is_valid(arrays):
            return False
        try:
            self._in_pytorch(mirrored(arrays))
        except (RuntimeError, ValueError, IndexError):  # It takes fewer empty operands, for one.
            return False
        return True


class FusibleProgram(PortableProgram):
    mix = FUSIBLE


class Twin(Program):
    """A program's steps, on PyTorch's tensors."""

    def __init__(self, program):
        vars(self).update(vars(program), device="cpu", dtype=torch.float64, _weights={})
        self.cuts, self._strides = program.cuts, iter(program._strides)

    def append(self, values, result):
        """A new array gets cobia's strides, since they settle whether a later reshape is a view or a copy.

        tests/ops/test_strides.py compares the two libraries' own.
        """
        strides = next(self._strides)
        if not any(self.aliases(result, value) for value in values):
            result = torch.empty_strided(result.shape, strides, dtype=result.dtype).copy_(result)
        values.append(result)

    def aliases(self, x, y):
        return x.untyped_storage() is y.untyped_storage()

    def _array(self, values):
        return torch.tensor(values)


def mirrored(arrays):
    """With the same values and strides. Arrays that share memory must be the same view of it."""

    def mirror(array):
        twin = torch.empty_strided(array.shape, array.strides, dtype=torch.float64)
        return twin.copy_(oracle.widened(array.numpy()))

    twins = {array.buffer.root: mirror(array) for array in arrays}
    return [twins[array.buffer.root][...] for array in arrays]


class Methods(TorchFunctionMode):
    """Lets PyTorch take what cobia takes: negative steps, and a source that overlaps its target."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", None)
        if name == "__getitem__" and isinstance(index := args[1], tuple | slice):
            return subscript(args[0], index if isinstance(index, tuple) else (index,))
        if name in ("__setitem__", "copy_") and isinstance(args[-1], torch.Tensor):
            args = (*args[:-1], args[-1].clone())
        return function(*args, **(kwargs or {}))


def subscript(x, index):
    """A reversed dimension is a copy, which does for the steps that only read one."""
    backwards = slice(None, None, -1)
    places = [at for at, item in enumerate(index) if isinstance(item, slice) and item == backwards]
    dims = [at - len(index) if any(item is ... for item in index[:at]) else at for at in places]
    index = tuple(slice(None) if at in places else item for at, item in enumerate(index))
    return (x.flip(dims) if dims else x)[index]


class Library:
    """cobia's names for PyTorch's functions, or for the table's references where it has none that fits."""

    Error = cb.Error
    REFERENCES = {record.name: record.reference for record in RECORDS} | {"batch_norm": F.batch_norm}

    def __getattr__(self, name):
        if isinstance(found := getattr(cb, name), DType):
            return oracle.torch_dtype(found)
        function = self.REFERENCES.get(name) or getattr(torch, name)

        def call(*args, out=None, **kwargs):
            if name in ("maximum", "minimum", "clamp"):  # They take no number beside a tensor.
                args = [arg if arg is None else torch.as_tensor(arg, dtype=torch.float64) for arg in args]
            result = function(*args, **kwargs)
            if name.startswith("conv_backward"):  # Their references keep a graph of their own.
                result = result.detach()
            return result if out is None else out.copy_(result)  # Autograd refuses `out=`.

        return call

    def asarray(self, values, dtype, device):
        return torch.tensor(values, dtype=dtype)

    def options(self, **options):
        return nullcontext()

    def rope_tables(self, frequencies, length, dtype):
        angles = torch.outer(torch.arange(length, dtype=dtype), frequencies)
        return angles.cos(), angles.sin()

    def value_and_grad(self, function, argnums=0):
        """By all the arguments."""

        def evaluate(*args):
            leaves = [arg.detach().requires_grad_() for arg in args]
            # With copies of what it saves, PyTorch allows every write that cobia does.
            with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
                value = function(*leaves)
            gradients = [each.detach() for each in torch.autograd.grad(value, leaves, materialize_grads=True)]
            return value.detach(), gradients[0] if argnums == 0 else gradients

        return evaluate
