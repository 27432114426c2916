"""The functions of elementwise programs, on whole arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from cobia.core.host import NDArray
from cobia.cpu.creation import random_word
from cobia.cpu.error_function import erf, erfc, erfinv
from cobia.cpu.registry import CACHED


@cache
def _zeros(dtype: np.dtype[Any]) -> NDArray:
    return np.zeros(CACHED, dtype)


def _relu(x: NDArray, out: NDArray | None = None) -> NDArray:
    """NumPy's maximum is three times as fast with an array of zeros as with one zero."""
    suits = 1024 <= x.size <= CACHED and x.flags.c_contiguous
    result: NDArray = np.maximum(x, _zeros(x.dtype)[: x.size].reshape(x.shape) if suits else 0, out=out)
    return result


def sigmoid(x: NDArray) -> NDArray:
    return np.asarray(1 / (1 + np.exp(-x)))


def _pow(base: NDArray, exponent: NDArray) -> NDArray:
    if base.dtype.kind != "i":
        return np.asarray(np.power(base, exponent))
    # NumPy refuses negative powers of integers. Rounded towards zero, only those of 1 and -1 are left.
    magnitude = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, magnitude)


def _trunc_divide(a: NDArray, b: NDArray) -> NDArray:
    return np.asarray((a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else np.trunc(a / b))


_SAME_NAME = """
    abs sqrt floor ceil trunc rint exp expm1 log log1p log2 log10 sin cos tan asin acos atan atan2 sinh cosh
    tanh asinh acosh atanh add fmod remainder floor_divide maximum minimum bitwise_and bitwise_or bitwise_xor
    left_shift right_shift where
"""
FUNCTIONS: dict[str, Callable[..., NDArray]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": erf,
    "erfc": erfc,
    "erfinv": erfinv,
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "sigmoid": sigmoid,
    "relu": _relu,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "normal_cdf": lambda x: 0.5 * erfc(x * -(0.5**0.5)),
    "gelu": lambda x: 0.5 * x * erfc(x * -(0.5**0.5)),
    "gelu_tanh": lambda x: x * sigmoid((8 / math.pi) ** 0.5 * x * (1 + 0.044715 * x * x)),
    "random_word": random_word,
    "bitwise_not": np.invert,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": _pow,
    "trunc_divide": _trunc_divide,
    "clamp_min": np.maximum,
    "clamp_max": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
ACCEPTS_OUT = frozenset(name for name, function in FUNCTIONS.items() if isinstance(function, np.ufunc)) | {
    "relu"
}
