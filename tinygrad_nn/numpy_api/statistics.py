"""Sample statistics: `median`, `quantile`, `cov`, `bincount`, and the reductions that skip NaN."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..autograd.checks import format_first_failure, require
from ..autograd.core import Tensor, Value, as_tensor
from ..ops import structural
from .indexing import sort
from .math import astype, where
from .reductions import mean, sum_values
from .registry import implements
from .shapes import concatenate, moveaxis, reshape_to


@implements(np.nansum)
def nansum(x: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    terms = where(np.isnan(x), 0, x) if x.dtype.kind == "f" else x
    return sum_values(terms, axis, dtype, keepdims=keepdims)


@implements(np.nanmean)
def nanmean(x: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    if x.dtype.kind != "f":
        return mean(x, axis, dtype, keepdims=keepdims)
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    if dtype.kind != "f":
        raise TypeError(f"nanmean: dtype must be a float dtype for a float input, got {dtype}.")
    sum_dtype = np.promote_types(dtype, np.float32)  # in float16, the sum and the count would overflow
    total = nansum(x, axis, sum_dtype, keepdims=keepdims)
    count = astype(sum_values(x == x, axis, keepdims=keepdims), sum_dtype)
    return astype(where(count == 0, np.nan, total / np.maximum(count, 1)), dtype)


def _sort_samples(x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    """`x` with the reduced axes merged into axis 0 and sorted. The other axes have the reduction's shape."""
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    shape = [1 if k in axes else length for k, length in enumerate(x.shape) if keepdims or k not in axes]
    sample_count = math.prod(x.shape[k] for k in axes)
    return sort(reshape_to(moveaxis(x, axes, range(len(axes))), (sample_count, *shape)), 0)


def _propagate_nan(statistic: Tensor, samples: Tensor) -> Value:
    """`statistic`, or NaN where the sorted `samples` contain a NaN, which sorts last."""
    if samples.dtype.kind != "f" or not len(samples):
        return statistic
    return where(np.isnan(samples[-1]), samples[-1], statistic)


@implements(np.median)
def median(x: Tensor, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Value:
    samples = _sort_samples(x, axis, keepdims)
    count = len(samples)
    return _propagate_nan(mean(samples[(count - 1) // 2 : count // 2 + 1], 0), samples)


@implements(np.quantile)
def quantile(
    x: Value, q: Value, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> Value:
    samples, q = _sort_samples(as_tensor(x), axis, keepdims), as_tensor(q)
    is_in_range = (q >= 0) & (q <= 1)
    require(
        is_in_range,
        lambda: ValueError(f"quantile: q must be in [0, 1], got {format_first_failure(is_in_range, q)}."),
    )
    if (last := len(samples) - 1) < 0:
        raise IndexError(f"quantile: the input of shape {np.shape(x)} is empty along axis={axis}.")
    if q.dtype.kind != "f":  # q is 0 or 1, so there is no interpolation and the dtype is unchanged
        return _propagate_nan(structural.take(samples, astype(q, np.int64) * last), samples)

    is_weak_scalar = not q.ndim and samples.dtype.kind == "f"
    dtype = samples.dtype if is_weak_scalar else np.result_type(samples.dtype, q.dtype)
    position = astype(q, np.float64) * last
    index = np.minimum(astype(position, np.int64), max(last - 1, 0))
    fraction = reshape_to(astype(position - index, dtype), q.shape + (1,) * (samples.ndim - 1))
    low, high = (astype(structural.take(samples, k), dtype) for k in (index, np.minimum(index + 1, last)))
    low = where((fraction == 1) & np.isinf(low), high, low)  # avoids 0 * inf at q = 1
    # Interpolating from the nearer sample makes the result exact at both samples.
    result = where(fraction < 0.5, low + (high - low) * fraction, high - (high - low) * (1 - fraction))
    return _propagate_nan(result, samples)


@implements(np.cov)
def cov(
    m: Value,
    y: Value = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    *,
    dtype: Any = None,
) -> Value:
    if ddof is not None and ddof != int(ddof):
        raise ValueError(f"cov: ddof must be an integer, got {ddof}.")
    if np.ndim(m) > 2 or np.ndim(y) > 2:
        raise ValueError(f"cov: m and y must have at most 2 axes, got {np.ndim(m)} and {np.ndim(y)}.")

    def convert_to_matrix(values: Value) -> Value:
        return np.atleast_2d(astype(as_tensor(values), np.float64 if dtype is None else dtype))

    variables = convert_to_matrix(m)
    if not rowvar and np.ndim(m) != 1:
        variables = variables.T
    if y is not None and len(variables):
        y = convert_to_matrix(y)
        variables = concatenate([variables, y if rowvar or len(y) == 1 else y.T])
    degrees_of_freedom = max(variables.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    centred = variables - mean(variables, 1, keepdims=True)
    return np.squeeze(centred @ centred.T / degrees_of_freedom)


def _count_bins(x: Tensor, minlength: int) -> int:
    """The length of `bincount`'s result. A trace can continue only if `minlength` determines it."""
    if x.node.value.max(initial=0) < minlength or not x.size:
        require(
            x < minlength,
            lambda: ValueError(f"bincount: x must be less than minlength={minlength} in every example."),
        )
        return minlength
    return int(x.read().max()) + 1


@implements(np.bincount)
def bincount(x: Value, weights: Value = None, minlength: int = 0) -> Value:
    indices = as_tensor(x)
    if indices.ndim != 1:
        raise ValueError(f"bincount: x must be a vector, got shape {indices.shape}.")
    if indices.dtype.kind == "f" and indices.size:
        raise TypeError(f"bincount: x must have an integer dtype, got {indices.dtype}. Use .astype(int).")
    if (minlength := operator.index(minlength)) < 0:
        raise ValueError(f"bincount: minlength must be >= 0, got {minlength}.")
    terms = as_tensor(np.ones(indices.shape, np.int64) if weights is None else weights)
    if terms.shape != indices.shape:
        raise ValueError(f"bincount: weights must have x's shape {indices.shape}, got {terms.shape}.")
    indices = astype(indices, np.int64)
    is_in_range = indices >= 0
    require(
        is_in_range,
        lambda: ValueError(f"bincount: x must be >= 0, got {format_first_failure(is_in_range, indices)}."),
    )
    if isinstance(x, Tensor):
        length = _count_bins(indices, minlength)
    else:
        length = max(minlength, int(np.max(x)) + 1 if indices.size else 0)
    return structural.scatter(terms if weights is None else astype(terms, np.float64), indices, length=length)
