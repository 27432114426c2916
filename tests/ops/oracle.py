"""What PyTorch gives in float64, and how near to it a result must be."""

from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
import torch

import cobia as cb
from cobia.core.dtypes import DType, as_dtype
from tests.ops.records import INTEGERS

# The one tolerance. A result may be off by a unit in the last place of its dtype, and by so many units of the
# type that the arithmetic is done in. TF32, or a sum kept in 16 bits, would need thousands.
ARITHMETIC_UNITS = 16


def tolerance(dtype, result, terms=0.0, bias=0.0):
    stored, working = ml_dtypes.finfo(dtype.numpy), np.finfo(dtype.accumulator.numpy)
    rounding = float(stored.eps) * (abs(result) + bias)
    arithmetic = ARITHMETIC_UNITS * float(working.eps) * (abs(result) + terms)
    return rounding + arithmetic + max(float(stored.smallest_subnormal), float(working.smallest_normal))


@dataclass
class Expected:
    values: np.ndarray
    dtype: DType
    terms: np.ndarray | float = 0.0  # The size of what was added up to make the values.
    bias: np.ndarray | float = 0.0  # The size of what was rounded to the dtype on the way.

    def check(self, actual):
        actual = actual.numpy() if isinstance(actual, cb.Tensor) else actual
        assert as_dtype(actual.dtype) is self.dtype, f"the result is {actual.dtype}, not {self.dtype}"
        assert actual.shape == self.values.shape, f"the shape is {actual.shape}, not {self.values.shape}"
        if self.dtype.is_floating_point:
            actual = actual.astype(np.float64)
            right = self._near(actual)
        else:
            actual = actual.view(np.uint8) if self.dtype is cb.bool else actual  # Poison would pass for True.
            right = actual == self.values
        if not right.all():
            at = tuple(np.argwhere(~right)[0].tolist())
            raise AssertionError(
                f"{np.sum(~right)} of {right.size} values are wrong; "
                f"the first, at {at}, is {actual[at]} and not {self.values[at]}"
            )

    def _near(self, actual):
        wanted = self.values.astype(np.float64)
        with np.errstate(all="ignore"):
            rounded = wanted.astype(self.dtype.numpy).astype(np.float64)  # It may overflow.
            near = abs(actual - wanted) <= tolerance(self.dtype, wanted, self.terms, self.bias)
        return (near & np.isfinite(wanted)) | (actual == rounded) | (np.isnan(actual) & np.isnan(wanted))


def torch_dtype(dtype):
    return getattr(torch, dtype.name)


def from_torch_dtype(dtype):
    return as_dtype(str(dtype).removeprefix("torch."))


def widened(values):
    """As a PyTorch tensor, in float64 if floating."""
    floating = as_dtype(values.dtype).is_floating_point
    return torch.from_numpy(np.array(values, np.float64 if floating else None, order="C"))


def to_numpy(tensor):
    return (tensor.double() if tensor.is_floating_point() else tensor).detach().numpy()


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def expect(record, sample, operands, dtype):
    """One `Expected` for each result of the call, when it is tested in `dtype`."""
    tensors = [widened(values) for values in operands]
    asked = sample.kwargs.get("dtype")
    more = {"dtype": torch_dtype(asked)} if asked else {}
    results = sample.call(record.reference, tensors, **more)

    terms = 0.0
    if record.sums:  # The greatest, since some algorithms spread their error over the whole result.
        pairs = zip(tensors, sample.arrays, strict=True)
        sizes = [x if array.dtype in INTEGERS else x.double().abs() for x, array in pairs]  # But for indices.
        terms = _greatest(to_numpy(sample.call(record.reference, sizes, **more)))
    elif record.terms:
        terms = np.nan_to_num(to_numpy(sample.call(record.terms, tensors)), posinf=0.0)
    biases = [to_numpy(t) for t, array in zip(tensors, sample.arrays, strict=True) if array.is_bias]
    bias = max((abs(values).max(initial=0.0) for values in biases), default=0.0)
    bias = bias + terms * (record.rounds_terms or record.in_steps)

    def result_dtype(result):
        return asked or (dtype if result.dtype is torch.float64 else from_torch_dtype(result.dtype))

    return [Expected(to_numpy(result), result_dtype(result), terms, bias) for result in as_tuple(results)]


def expect_gradients(record, sample, operands, cotangent):
    """For a cotangent of the call's first result, an `Expected` for each floating operand, by position."""
    tensors, seed = [widened(values) for values in operands], widened(cotangent)
    floating = [position for position, tensor in enumerate(tensors) if tensor.is_floating_point()]
    more = {"dtype": torch.float64} if "dtype" in sample.kwargs else {}

    def gradients(tensors, seed):
        if not seed.numel():  # PyTorch refuses some of these.
            return [np.zeros(tensors[position].shape) for position in floating]
        leaves = [tensors[position].requires_grad_() for position in floating]
        results = sample.call(record.reference, tensors, **more)
        result = results[0] if isinstance(results, tuple) else results
        return [to_numpy(gradient) for gradient in torch.autograd.grad(result, leaves, seed)]

    actual = gradients(tensors, seed)
    sizes = gradients(
        [tensor.abs() if tensor.is_floating_point() else tensor for tensor in tensors], seed.abs()
    )
    # The given cotangent may cancel, as a constant one does in softmax. This one shows the usual size.
    usual = gradients(tensors, widened(np.random.default_rng(1).standard_normal(cotangent.shape)))
    stated = sample.call(partial(record.gradient_terms, seed), tensors) if record.gradient_terms else {}
    expected = {}
    for index, position in enumerate(floating):
        values = actual[index]
        if record.sums:
            terms = _greatest(sizes[index])
            is_repeated = (
                record.broadcasts and cotangent.ndim > 1 and values.shape[:-2] != cotangent.shape[:-2]
            )
            rounded = terms if is_repeated or record.in_steps else 0.0
        else:
            # A rule may start from the result as it was rounded, and take it from 1 or from a cotangent.
            terms = _finite(values) + min(_greatest(usual[index]), _greatest(seed.numpy()))
            if values.size < cotangent.size:
                terms = terms + _finite(sizes[index])  # It is a sum of rounded shares.
            if position in stated:
                terms = terms + _finite(to_numpy(stated[position]))
            rounded = terms
        expected[position] = Expected(values, as_dtype(operands[position].dtype), terms, rounded)
    return expected


def _finite(values):
    return np.where(np.isfinite(values), abs(values), 0.0)


def _greatest(values):
    return _finite(values).max(initial=0.0)
