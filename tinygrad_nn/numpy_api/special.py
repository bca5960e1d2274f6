"""The functions of `scipy.special` that work on Tensors. SciPy is only used once the user has called it."""

from collections.abc import Callable

import numpy as np

from ..autograd.core import Value
from ..autograd.numpy_dispatch import SCIPY_IMPLEMENTATIONS
from ..autograd.tensor_util import composite
from ..ops import elementwise
from ..ops.special import digamma, erf, erfc, factor_normal_tail, gammaln, normal_cdf
from .math import as_floating, promote_dtypes, where

_LOWER_TAIL_BOUND = -3.0  # below it, log Φ is computed without Φ, which can underflow


def _logit(p: Value) -> Value:
    p = as_floating(p)
    # Near p = 0.5 the odds are near 1, where `log1p` is more accurate than `log`.
    return where(p < 0.25, np.log(p / (1 - p)), np.log1p((2 * p - 1) / (1 - p)))


def _xlogy(x: Value, y: Value) -> Value:
    x, y = map(as_floating, promote_dtypes((x, y)))
    # Only a logarithm that is not finite is replaced, since the derivative in x is log y even at x = 0.
    return x * np.log(where((x == 0) & ((y <= 0) | (y == np.inf)), 1, y))


def _log_ndtr(x: Value) -> Value:
    x = as_floating(x)
    is_in_tail = x < _LOWER_TAIL_BOUND
    # Each branch gets arguments in its own domain, so that derivatives of every order stay finite.
    t, exponent = factor_normal_tail(where(is_in_tail, x, _LOWER_TAIL_BOUND))
    probability = normal_cdf(where(is_in_tail, 0, where(x > 0, -x, x)))
    central = where(x > 0, np.log1p(-probability), np.log(where(x > 0, 1, probability)))
    return where(is_in_tail, np.log(t) + exponent, central)


_COMPOSITES: dict[str, Callable[..., Value]] = {
    "expit": lambda x: elementwise.sigmoid(as_floating(x)),
    "log_expit": lambda x: -elementwise.softplus(-as_floating(x)),
    "ndtr": lambda x: normal_cdf(as_floating(x)),
    "log_ndtr": _log_ndtr,
    "logit": _logit,
    "erf": lambda x: erf(as_floating(x)),
    "erfc": lambda x: erfc(as_floating(x)),
    "xlogy": _xlogy,
    "gammaln": lambda x: gammaln(as_floating(x)),
    "psi": lambda x: digamma(as_floating(x)),  # `digamma` is another name for it
}
for _name, _implementation in _COMPOSITES.items():
    SCIPY_IMPLEMENTATIONS[f"scipy.special.{_name}"] = composite(_implementation, _name)
