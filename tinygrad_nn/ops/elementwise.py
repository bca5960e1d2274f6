"""The elementwise primitives that autograd/core.py does not define, each beside its VJPs.

A VJP ignores broadcasting and dtypes, since `unbroadcast` sums and casts its result.
"""

import numpy as np

from ..autograd.core import OpKind, Primitive, Value, chain, elementwise
from ..autograd.core import exp as exp
from ..autograd.core import log as log
from ..autograd.core import power as power
from ..autograd.core import tanh as tanh

_MAX_SMALL_ARRAY_SIZE = 4096


def _make_unary(name: str, derivative: Value) -> Primitive:
    """The primitive for y = np.`name`(x), with dy/dx = `derivative(x, y)`."""
    return elementwise(name, getattr(np, name), lambda g, y, x: chain(g, derivative(x, y)))


def _get_extremum_weight(x: Value, other: Value, out: Value) -> Value:
    """The derivative of the maximum or minimum `out` with respect to `x`: 1, 0, or 0.5 in a tie."""
    return (x == out).astype(out.dtype) * (1 - 0.5 * (other == out).astype(out.dtype))


def _make_extremum(name: str) -> Primitive:
    return elementwise(
        name,
        getattr(np, name),
        lambda g, out, a, b: chain(_get_extremum_weight(a, b, out), g),
        lambda g, out, a, b: chain(_get_extremum_weight(b, a, out), g),
    )


def _divide_by_squared_norm(a: Value, b: Value) -> Value:
    """a / (a² + b²), without squares that overflow or underflow."""
    norm = np.hypot(a, b)
    return a / norm / norm


arctan2 = elementwise(
    "arctan2",
    np.arctan2,
    lambda g, out, y, x: chain(g, _divide_by_squared_norm(x, y)),
    lambda g, out, y, x: chain(g, -_divide_by_squared_norm(y, x)),
)
maximum, minimum = _make_extremum("maximum"), _make_extremum("minimum")
where = elementwise(
    "where",
    np.where,
    None,
    lambda g, out, condition, a, b: chain(condition, g),
    lambda g, out, condition, a, b: chain(~condition, g),
)

expm1 = _make_unary("expm1", lambda x, y: np.exp(x))
log1p = _make_unary("log1p", lambda x, y: 1 / (1 + x))
sqrt = _make_unary("sqrt", lambda x, y: 0.5 / y)
sin = _make_unary("sin", lambda x, y: np.cos(x))
cos = _make_unary("cos", lambda x, y: -np.sin(x))
tan = _make_unary("tan", lambda x, y: 1 + y * y)
arcsin = _make_unary("arcsin", lambda x, y: 1 / np.sqrt((1 - x) * (1 + x)))
arccos = _make_unary("arccos", lambda x, y: -1 / np.sqrt((1 - x) * (1 + x)))
arctan = _make_unary("arctan", lambda x, y: 1 / (1 + x * x))
sinh = _make_unary("sinh", lambda x, y: np.cosh(x))
cosh = _make_unary("cosh", lambda x, y: np.sinh(x))
arcsinh = _make_unary("arcsinh", lambda x, y: 1 / np.cosh(y))
arccosh = _make_unary("arccosh", lambda x, y: 1 / np.sinh(y))
arctanh = _make_unary("arctanh", lambda x, y: 1 / ((1 - x) * (1 + x)))
absolute = elementwise("absolute", np.absolute, lambda g, y, x: chain(x > 0, g) - chain(x < 0, g))


def _make_step_function(name: str) -> Primitive:
    """A piecewise constant function, whose derivative is zero wherever it exists."""
    return elementwise(name, getattr(np, name), lambda g, y, x: np.zeros_like(g))


sign, floor, ceil, rint = (
    _make_step_function("sign"),
    _make_step_function("floor"),
    _make_step_function("ceil"),
    _make_step_function("rint"),
)
floor_divide = elementwise("floor_divide", np.floor_divide, *[lambda g, out, a, b: np.zeros_like(g)] * 2)
remainder = elementwise(
    "remainder", np.remainder, lambda g, out, a, b: g, lambda g, out, a, b: chain(g, -(a // b))
)

# These results are not floats, so the ops need no VJP.
less, less_equal = elementwise("less", np.less), elementwise("less_equal", np.less_equal)
equal, not_equal = elementwise("equal", np.equal), elementwise("not_equal", np.not_equal)
bitwise_and, bitwise_or = elementwise("bitwise_and", np.bitwise_and), elementwise("bitwise_or", np.bitwise_or)
bitwise_xor, invert = elementwise("bitwise_xor", np.bitwise_xor), elementwise("invert", np.invert)
right_shift = elementwise("right_shift", np.right_shift)


def _relu(x: Value) -> Value:
    if type(x) is np.ndarray and x.size > _MAX_SMALL_ARRAY_SIZE and x.dtype.kind == "f":
        return x.clip(0, np.inf)  # np.maximum is slow with a scalar operand
    return np.maximum(x, 0)


def _sigmoid(x: Value) -> Value:
    decay = np.exp(-np.abs(x))  # never overflows
    return np.maximum(decay, x >= 0) * (1 / (1 + decay))  # so σ(x) and σ(-x) share a division


def _softplus(x: Value) -> Value:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


# These have their own VJPs, because their component ops overflow or are not differentiable at 0.
relu = Primitive("relu", _relu, lambda g, y, x: chain(y > 0, g), kind=OpKind.COMPOSITE)
sigmoid = Primitive("sigmoid", _sigmoid, lambda g, y, x: chain(g, y * (1 - y)), kind=OpKind.COMPOSITE)
softplus = Primitive("softplus", _softplus, lambda g, y, x: chain(g, sigmoid(x)), kind=OpKind.COMPOSITE)
