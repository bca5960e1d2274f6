"""Sums, means, extrema, products and norms."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..autograd import core
from ..autograd.arrays import Shape
from ..autograd.checks import require
from ..autograd.core import Primitive, Tensor, Value, as_tensor
from ..autograd.tensor_util import as_tensors, composite
from ..ops import structural
from ..ops.composite import reduce_mean
from .math import as_floating, astype, cast_optional, promote_dtypes, sqrt_with_zero_gradient, where
from .registry import implements
from .shapes import broadcast_to, concatenate, make_axis_spans, reshape_to, slice_axis, transpose


def _normalize_axes(x: Tensor, axis: Any) -> Shape:
    if axis is None:
        return tuple(range(x.ndim))
    if type(axis) is int:
        return (normalize_axis_index(axis, x.ndim),)
    return tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


def _count_elements(x: Tensor, axis: Any) -> int:
    return x.size if axis is None else math.prod([x.shape[k] for k in _normalize_axes(x, axis)])


def _drop_axes(reduced: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    return (
        reduced
        if keepdims
        else reshape_to(reduced, tuple([n for k, n in enumerate(reduced.shape) if k not in axes]))
    )


def _reduce(op: Primitive, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    axes = _normalize_axes(x, axis)
    return _drop_axes(op.apply((x,), {"axes": axes}), axes, keepdims)


def _widen_integers(x: Tensor) -> Tensor:
    """NumPy adds and multiplies small integers and booleans as 64-bit ones."""
    return x if x.dtype.kind == "f" else astype(x, np.uint64 if x.dtype.kind == "u" else np.int64)


@implements(np.sum)
def sum_values(x: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    if dtype is not None:
        return astype(sum_values(astype(x, dtype), axis, keepdims=keepdims), dtype)
    return core.reduce_sum.apply(
        (_widen_integers(x),), {"axes": _normalize_axes(x, axis), "keepdims": keepdims}
    )


@implements(np.max, np.amax)
def max_values(x: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(structural.reduce_max, x, axis, keepdims)


@implements(np.min, np.amin)
def min_values(x: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(structural.reduce_min, x, axis, keepdims)


implements(np.any)(
    lambda x, axis=None, *, keepdims=False: sum_values(astype(x, bool), axis, keepdims=keepdims) > 0
)
implements(np.all)(lambda x, axis=None, *, keepdims=False: sum_values(x == 0, axis, keepdims=keepdims) == 0)


@implements(np.isclose)
def isclose(a: Value, b: Value, rtol: Value = 1e-5, atol: Value = 1e-8, equal_nan: bool = False) -> Value:
    a, b = (x.detach() for x in as_tensors((a, b)))
    b = as_floating(b)  # an integer difference could overflow
    is_close = ((abs(a - b) <= abs(b) * rtol + atol) & np.isfinite(b)) | (a == b)
    return is_close | (np.isnan(a) & np.isnan(b)) if equal_nan else is_close


@implements(np.allclose)
def allclose(a: Value, b: Value, rtol: Value = 1e-5, atol: Value = 1e-8, equal_nan: bool = False) -> Value:
    return np.all(isclose(a, b, rtol, atol, equal_nan))


def _register_arg_reduction(function: Any) -> None:
    op = Primitive(function.__name__, function, kind=core.OpKind.REDUCTION)
    implements(function)(lambda x, axis=None, *, keepdims=False: op(x, axis=axis, keepdims=keepdims))


_register_arg_reduction(np.argmax)
_register_arg_reduction(np.argmin)


def _divide_sum(count: float, x: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    """The sum of floats, divided by `count`."""
    if x.dtype.char == "e":  # in float16, the sum and the count would overflow
        return astype(_divide_sum(count, astype(x, np.float32), axes, keepdims), np.float16)
    return reduce_mean.apply((x,), {"axes": axes, "keepdims": keepdims, "count": count})


@implements(np.mean)
def mean(x: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    if dtype is not None:
        return astype(mean(astype(x, dtype), axis, keepdims=keepdims), dtype)
    return _divide_sum(_count_elements(x, axis), as_floating(x), _normalize_axes(x, axis), keepdims)


@implements(np.average)
def weighted_mean(
    x: Value, axis: Any = None, weights: Value = None, returned: bool = False, *, keepdims: bool = False
) -> Value:
    if weights is None:
        result = mean(x, axis, keepdims=keepdims)
        return (result, np.full_like(result, _count_elements(x, axis))) if returned else result
    x, weights = as_tensor(x), as_tensor(weights)
    x, weights = promote_dtypes((as_floating(x), weights))
    if weights.shape != x.shape:
        axes = normalize_axis_tuple(() if axis is None else axis, x.ndim)
        if axis is None or weights.shape != tuple(x.shape[k] for k in axes):
            raise ValueError(
                f"average: weights of shape {weights.shape} do not match shape {x.shape} with axis={axis}. "
                "Give one weight for each element, or for each index along the axis."
            )
        broadcast_shape = tuple(length if k in axes else 1 for k, length in enumerate(x.shape))
        weights = reshape_to(transpose(weights, np.argsort(axes).tolist()), broadcast_shape)
    mean_weight = mean(weights, axis, keepdims=keepdims)
    require(mean_weight != 0, lambda: ZeroDivisionError("average: the weights sum to 0. Use other weights."))
    result = mean(x * weights, axis, keepdims=keepdims) / mean_weight
    if returned:
        return result, broadcast_to(sum_values(weights, axis, keepdims=keepdims), result.shape)
    return result


@implements(np.var)
def var(
    x: Tensor,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> Tensor:
    if correction is not None and ddof:
        raise ValueError("var: ddof and correction are aliases. Pass only one of them.")
    x = as_floating(cast_optional(x, dtype))
    if x.size:  # the shift avoids cancellation, and gives equal values a variance of exactly 0
        x = x - min_values(x.detach(), axis, keepdims=True)
    centred = x - mean(x, axis, keepdims=True)
    count = max(_count_elements(x, axis) - (correction or ddof), 0)
    return _divide_sum(count, centred * centred, _normalize_axes(x, axis), keepdims)


@implements(np.std)
def std(
    x: Tensor,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> Value:
    return sqrt_with_zero_gradient(var(x, axis, dtype, ddof=ddof, keepdims=keepdims, correction=correction))


@composite
def logsumexp(x: Value, axis: Any = None, keepdims: bool = False) -> Tensor:
    """log Σ eˣ over `axis`, without overflow. A term of -inf contributes nothing, and has gradient 0.

    >>> logsumexp([[1000.0, -np.inf], [-np.inf, -np.inf]], axis=1)
    Tensor([1000.,  -inf])
    """
    x = as_floating(x)
    axes = _normalize_axes(x, axis)
    if not x.size:
        return sum_values(x, axes, keepdims=keepdims) - np.inf
    maximum = max_values(x, axes, keepdims=True)
    shift = maximum.detach()  # any shift gives the same result, so it needs no gradient
    result = shift + np.log(sum_values(np.exp(x - shift), axes, keepdims=True))
    # An infinite shift gives inf - inf above, and is itself the result.
    result = where(shift == np.inf, maximum, where(shift == -np.inf, shift, result))
    return _drop_axes(result, axes, keepdims)


def _widen_factors(x: Tensor) -> Tensor:
    """A product of adjacent factors is a quotient of two running products, so it needs twice their range."""
    return astype(x, np.float64) if x.dtype.kind == "f" else _widen_integers(x)


def _narrow_product(product: Tensor, factors: Tensor) -> Tensor:
    return astype(product, factors.dtype) if factors.dtype.kind == "f" else product


@implements(np.prod)
def prod(x: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """Multiplies adjacent pairs, so that every derivative is exact even with zeros among the factors."""
    axes, factors = _normalize_axes(x, axis), cast_optional(x, dtype)
    x = _widen_factors(factors)
    for k in axes:
        if x.shape[k] == 0:
            x = sum_values(x, k, keepdims=True) + 1
        while (length := x.shape[k]) > 1:
            spans = [structural.Span(start, (length // 2,), (2,)) for start in (0, 1)]
            even, odd = [structural.strided_slice(x, spans=make_axis_spans(x, k, span)) for span in spans]
            pairs = even * odd
            x = concatenate([pairs, slice_axis(x, k, length - 1, length)], k) if length % 2 else pairs
    return cast_optional(_narrow_product(_drop_axes(x, axes, keepdims), factors), dtype)


def _compute_prefix_scan(
    combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, axis: int | None, dtype: Any
) -> Tensor:
    """The Hillis–Steele scan: combines `x` with copies shifted by 1, 2, 4, ... elements."""
    x = _widen_integers(cast_optional(x.ravel() if axis is None else x, dtype))
    axis = normalize_axis_index(axis or 0, x.ndim)
    shift, length = 1, x.shape[axis]
    while shift < length:
        combined = combine(slice_axis(x, axis, shift, length), slice_axis(x, axis, 0, length - shift))
        x, shift = concatenate([slice_axis(x, axis, 0, shift), combined], axis), 2 * shift
    return cast_optional(x, dtype)


implements(np.cumsum)(lambda x, axis=None, dtype=None: _compute_prefix_scan(operator.add, x, axis, dtype))


@implements(np.cumprod)
def cumprod(x: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    factors = cast_optional(x, dtype)
    products = _compute_prefix_scan(operator.mul, _widen_factors(factors), axis, None)
    return cast_optional(_narrow_product(products, factors), dtype)


@implements(np.linalg.norm)
def norm(x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    x = as_floating(x)
    axes = _normalize_axes(x, None) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return sqrt_with_zero_gradient(sum_values(x * x, axes, keepdims=keepdims))
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        summed = sum_values(abs(x), axes[0 if abs(ord) == 1 else 1], keepdims=True)
        return (max_values if ord > 0 else min_values)(summed, axes, keepdims=keepdims)
    if len(axes) == 2 and ord in (2, -2, "nuc"):
        values: Value = np.linalg.svdvals(np.moveaxis(x, axes, (-2, -1)))
        result = values.sum(-1) if ord == "nuc" else values[..., 0 if ord == 2 else -1]
        return np.expand_dims(result, axes) if keepdims else result
    if len(axes) != 1 or isinstance(ord, str):
        raise TypeError(f"linalg.norm on a Tensor has no ord={ord!r} over {len(axes)} axes. Pass one axis.")
    if np.isinf(ord):
        return (max_values if ord > 0 else min_values)(abs(x), axes, keepdims=keepdims)
    if ord in (0, 1):
        return sum_values(abs(x if ord else np.sign(x)), axes, keepdims=keepdims)
    powers = sum_values(abs(x) ** ord, axes, keepdims=keepdims)
    return np.where(powers == 0, 0, powers ** (1 / ord))
