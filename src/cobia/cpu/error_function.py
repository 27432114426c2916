"""The error function, its complement and its inverse, none of which NumPy has."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from cobia.core.host import NDArray

_ERFC_END = 26.5  # Beyond this it leaves the normal range of float64.
_TWO_OVER_ROOT_PI = 2 / math.pi**0.5
_MACLAURIN = [_TWO_OVER_ROOT_PI * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(19)]


@cache
def _erfc_series(itemsize: int) -> NDArray:
    """Over t exp(-x^2), erfc is smooth in t = 2 / (2 + x), so a Chebyshev series fits it."""
    domain = [2 / (2 + _ERFC_END), 1]
    points = np.polynomial.polyutils.mapdomain(np.polynomial.chebyshev.chebpts1(128), [-1, 1], domain)
    xs = (2 / points - 2).astype(np.float32).tolist()  # So short that x * x is exact.
    ts = [2 / (2 + x) for x in xs]
    smooth = [math.erfc(x) * math.exp(x * x) / t for x, t in zip(xs, ts, strict=True)]
    series = np.polynomial.Chebyshev.fit(ts, smooth, 11 if itemsize == 4 else 26, domain)
    return np.asarray(series.coef, f"f{itemsize}")


def erfc(x: NDArray) -> NDArray:
    t, start = 2 / (2 + np.minimum(np.abs(x), _ERFC_END)), 2 / (2 + _ERFC_END)
    series = np.polynomial.chebyshev.chebval(
        (2 * t - (1 + start)) / (1 - start), _erfc_series(x.dtype.itemsize), tensor=False
    )
    tail = t * np.exp(-x * x) * series
    return np.asarray(np.where(x < 0, 2 - tail, tail))


def erf(x: NDArray) -> NDArray:
    """Near 0, where 1 - erfc(x) cancels, it is the Maclaurin series."""
    series = np.polynomial.polynomial.polyval(x * x, np.array(_MACLAURIN, x.dtype), tensor=False)
    return np.asarray(np.where(np.abs(x) < 1, x * series, np.copysign(1 - erfc(np.abs(x)), x)))


def erfinv(y: NDArray) -> NDArray:
    """Winitzki's approximation, which has three digits, and then Halley's method."""
    size = np.abs(y, dtype=np.float64)
    log, a = np.log1p(-size) + np.log1p(size), 0.147
    half = 2 / (math.pi * a) + log / 2
    x = np.sqrt(np.maximum(np.sqrt(half * half - log / a) - half, 0))
    for _ in range(3):
        excess = np.where(size < 0.5, erf(x) - size, (1 - size) - erfc(x))
        x = x - excess / (_TWO_OVER_ROOT_PI * np.exp(-x * x) + x * excess)
    return np.asarray(np.copysign(np.where(size == 1, np.inf, x), y), y.dtype)
