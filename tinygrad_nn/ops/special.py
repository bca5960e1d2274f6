"""Φ, the standard normal distribution function, the error function, and the derivatives of log |Γ|."""

import math
import sys
from collections.abc import Sequence
from functools import cache

import numpy as np

from ..autograd.arrays import Array
from ..autograd.core import OpKind, Primitive, Value, chain, elementwise

_MAX_SERIES_ARGUMENT = 0.5
# erf(x) / x in powers of x², highest first. It has full precision up to `_MAX_SERIES_ARGUMENT`.
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(12, -1, -1)
]


def evaluate_polynomial(coefficients: Sequence[float], x: Value) -> Value:
    """Horner's rule, with the highest power's coefficient first."""
    total: Value = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


@cache
def _fit_tail_polynomial(degree: int) -> list[float]:
    """Coefficients, highest first, of log(Φ(-x) / t) + x²/2 in powers of u = 2t - 1, t = 3 / (3 + x)."""

    def compute_log_ratio(u: float) -> float:
        t = (u + 1) / 2
        x = 3 / t - 3
        if x < 10:
            return math.log(math.erfc(x / math.sqrt(2)) / (2 * t)) + x * x / 2
        fraction = x  # the continued fraction of Mills's ratio, where erfc would underflow
        for depth in range(40, 0, -1):
            fraction = x + depth / fraction
        return -math.log(fraction * t * math.sqrt(2 * math.pi))

    series = np.polynomial.Chebyshev.interpolate(np.vectorize(compute_log_ratio), degree)
    return [float(c) for c in np.polynomial.chebyshev.cheb2poly(series.coef)[::-1]]


def factor_normal_tail(x: Value) -> tuple[Value, Value]:
    """(t, exponent) such that Φ(-|x|) = t · exp(exponent). Neither underflows where Φ does."""
    t = 3 / (3 + np.abs(x))
    total = evaluate_polynomial(_fit_tail_polynomial(26 if x.dtype.itemsize > 4 else 10), 2 * t - 1)
    return t, total - 0.5 * x * x


def _normal_cdf(x: Value) -> Value:
    """NumPy has no erf, so the tail comes from a polynomial that is fitted to `math.erfc`."""
    t, exponent = factor_normal_tail(x)
    tail = t * np.exp(exponent)
    return np.where(x < 0, tail, 1 - tail)


normal_cdf = Primitive(
    "normal_cdf",
    _normal_cdf,
    lambda g, y, x: chain(g, np.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5),
    kind=OpKind.COMPOSITE,
)


def _sum_erf_series(x: Value) -> Value:
    """erf(x) near 0, where 2Φ - 1 suffers from cancellation."""
    return x * evaluate_polynomial(_ERF_SERIES, x * x)


def _erf(x: Value) -> Value:
    from_cdf = np.sign(x) * (1 - 2 * _normal_cdf(-math.sqrt(2) * np.abs(x)))
    return np.where(np.abs(x) < _MAX_SERIES_ARGUMENT, _sum_erf_series(x), from_cdf)


def _erfc(x: Value) -> Value:
    return np.where(
        np.abs(x) < _MAX_SERIES_ARGUMENT, 1 - _sum_erf_series(x), 2 * _normal_cdf(-math.sqrt(2) * x)
    )


def _erf_derivative(x: Value) -> Value:
    return np.exp(-x * x) * (2 / math.sqrt(math.pi))


erf = Primitive("erf", _erf, lambda g, y, x: chain(g, _erf_derivative(x)), kind=OpKind.COMPOSITE)
erfc = Primitive("erfc", _erfc, lambda g, y, x: chain(g, -_erf_derivative(x)), kind=OpKind.COMPOSITE)


def _polygamma(x: Array, order: int) -> Array:
    """log |Γ(x)| for `order` -1. Each order is the derivative of the one before."""
    special = sys.modules["scipy.special"]  # only SciPy's own functions lead here
    if order > 0:
        return np.asarray(special.polygamma(order, x), x.dtype)
    return np.asarray(special.digamma(x) if order == 0 else special.gammaln(x), x.dtype)


# The orders up to 1, which a Hessian needs, have native code, and so each is a primitive of its own.
polygamma: Primitive = Primitive(
    "polygamma",
    _polygamma,
    lambda g, y, x, order: chain(g, polygamma(x, order=order + 1)),
    kind=OpKind.OPAQUE,
)
trigamma = elementwise(
    "trigamma", lambda x: _polygamma(x, 1), lambda g, y, x: chain(g, polygamma(x, order=2))
)
digamma = elementwise("digamma", lambda x: _polygamma(x, 0), lambda g, y, x: chain(g, trigamma(x)))
gammaln = elementwise("gammaln", lambda x: _polygamma(x, -1), lambda g, y, x: chain(g, digamma(x)))
