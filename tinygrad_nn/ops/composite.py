"""Fused primitives for common sequences of ops. Each saves eager execution several graph nodes.

Tracing decomposes them, so the compiler and the ONNX exporter do not handle them.
"""

import numpy as np

from ..autograd.arrays import Shape
from ..autograd.core import OpKind, Primitive, Value, broadcast, chain, reduce_sum
from .structural import contract, matrix_product

_MAX_FLOAT32_TERMS = 128
_MAX_BLAS_SUM_TERMS = 2048  # np.sum is more accurate for a longer sum
_ONES = {np.dtype(dtype): np.ones(_MAX_BLAS_SUM_TERMS, dtype) for dtype in (np.float32, np.float64)}


def _contract_batched(a: Value, b: Value, labels: tuple[str, str, str]) -> Value:
    """`contract` for inputs with any leading axes, which "n" denotes in `labels`."""
    leading_labels = "nabcdefgh"[: a.ndim - 1]
    return contract(a, b, labels=tuple([label.replace("n", leading_labels) for label in labels]))


def _affine(x: Value, weight: Value, bias: Value) -> Value:
    if type(x) is not np.ndarray or x.ndim != 2 or weight.dtype != bias.dtype:
        return _contract_batched(x, weight, ("ni", "oi", "no")) + bias
    product = matrix_product(x, weight.T)
    product += bias
    return product


def _affine_input_vjp(g: Value, out: Value, x: Value, weight: Value, bias: Value) -> Value:
    if type(g) is np.ndarray and g.ndim == 2:
        return matrix_product(g, weight)
    return _contract_batched(g, weight, ("no", "oi", "ni"))


def _affine_weight_vjp(g: Value, out: Value, x: Value, weight: Value, bias: Value) -> Value:
    if type(g) is np.ndarray and g.ndim == 2:
        return matrix_product(g.T, x)
    return _contract_batched(g, x, ("no", "ni", "oi"))


def _affine_bias_vjp(g: Value, out: Value, x: Value, weight: Value, bias: Value) -> Value:
    if type(g) is np.ndarray and g.ndim == 2 and len(g) <= _MAX_BLAS_SUM_TERMS and g.dtype in _ONES:
        return _ONES[g.dtype][: len(g)].dot(g)  # BLAS adds rows several times as fast as np.sum
    return g


# x Wᵀ + b along the last axis of x.
affine = Primitive(
    "affine", _affine, _affine_input_vjp, _affine_weight_vjp, _affine_bias_vjp, kind=OpKind.COMPOSITE
)


def _mean_vjp(g: Value, out: Value, x: Value, axes: Shape, keepdims: bool, count: int) -> Value:
    if not g.ndim:
        return broadcast(g / count, shape=x.shape)
    return reduce_sum.vjps[0](g / count, out, x, axes, keepdims)  # type: ignore[misc]


def _mean(x: Value, axes: Shape, keepdims: Value, count: int) -> Value:
    if count > _MAX_FLOAT32_TERMS and len(axes) < x.ndim and type(x) is np.ndarray and x.dtype.char == "f":
        # Along a leading axis NumPy sums sequentially, so the float32 error grows in proportion to `count`.
        return (np.add.reduce(x, axes, np.float64, keepdims=keepdims) / count).astype(x.dtype)
    return reduce_sum(x, axes=axes, keepdims=keepdims) / count


# The sum over `axes`, divided by `count`.
reduce_mean = Primitive("average", _mean, _mean_vjp, kind=OpKind.COMPOSITE)

# Softmax and its logarithm share their exponentials. So the caller computes the value once, without a graph,
# and these two primitives only attach that value to the logits.
as_softmax = Primitive(
    "softmax",
    lambda logits, p, axis: p,
    lambda g, p, logits, _, axis: chain(p, g - reduce_sum(chain(p, g), axes=(axis,))),
    None,
    kind=OpKind.COMPOSITE,
)

as_minus_log_softmax = Primitive(
    "-log softmax",
    lambda logits, minus_log, p, axis: minus_log,
    lambda g, out, logits, _, p, axis: (
        chain(reduce_sum(g, axes=(axis,)), as_softmax(logits, p, axis=axis)) - g
    ),
    None,
    None,
    kind=OpKind.COMPOSITE,
)
