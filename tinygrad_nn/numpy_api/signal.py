"""Functions for sampled curves and signals: `linspace`, `interp`, `searchsorted`, `convolve` and `sinc`."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd.arrays import Shape
from ..autograd.checks import record_bound, require
from ..autograd.core import Tensor, Value, as_tensor
from ..ops import structural
from ..ops.special import evaluate_polynomial
from ..ops.structural import Span
from .math import as_floating, astype, cast_optional, promote_dtypes, where
from .registry import implements
from .shapes import flip, moveaxis, pad, slice_axis

# sin(y) / y in powers of y², highest first. It has full precision for |y| < 1.
_SINC_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(9, -1, -1)]
_MAX_DECREASE_ULPS = 16  # `xp` may decrease by rounding, as a cumsum with zero terms can
_KERNEL_CHUNK_SIZE = 256  # the backward pass holds this many values for each output of a convolution


@implements(np.linspace)
def linspace(
    start: Value,
    stop: Value,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Value:
    if (num := operator.index(num)) < 0:
        raise ValueError(f"linspace: num must be >= 0, got {num}.")
    start, stop = map(as_floating, promote_dtypes((start, stop)))
    interval_count = num - 1 if endpoint else num
    step = (stop - start) / max(interval_count, 1)
    indices = np.arange(num).reshape(num, *[1] * step.ndim)
    points = where(indices == max(interval_count, 1), stop, indices.astype(step.dtype) * step + start)
    if dtype is not None and np.issubdtype(dtype, np.integer):
        points = np.floor(points)
    points = cast_optional(moveaxis(points, 0, axis), dtype)
    return (points, step if interval_count > 0 else np.nan) if retstep else points


def _find_last_index(predicate: Callable[[Value], Value], max_index: int, shape: Shape) -> Value:
    """An elementwise binary search for the last index in 1..`max_index` that satisfies `predicate`, or 0."""
    index: Value = as_tensor(np.zeros(shape, np.int64))
    for bit in reversed(range(max_index.bit_length())):
        candidate = np.minimum(index + 2**bit, max_index)
        index = where(predicate(candidate), candidate, index)
    return index


@implements(np.searchsorted)
def searchsorted(a: Value, v: Value, side: str = "left") -> Value:
    a, v = promote_dtypes((as_tensor(a).detach(), as_tensor(v).detach()))
    if a.ndim != 1:
        raise ValueError(f"searchsorted: a must be a vector, got shape {a.shape}.")
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: side must be 'left' or 'right', got {side!r}.")
    is_nan = np.isnan(v)  # NaN sorts last

    def is_prefix_before(length: Value) -> Value:
        element = structural.take(a, length - 1)
        return (element < v) | (is_nan & (element == element)) if side == "left" else (element <= v) | is_nan

    return _find_last_index(is_prefix_before, len(a), v.shape)


@implements(np.interp)
def interp(x: Value, xp: Value, fp: Value, left: Value = None, right: Value = None) -> Value:
    tolerance = _MAX_DECREASE_ULPS * float(np.finfo(as_floating(xp).dtype).eps)
    x, xp, fp = (astype(as_tensor(values), np.float64) for values in (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(f"interp: xp and fp must be vectors of one length, got {xp.shape} and {fp.shape}.")
    if len(xp) > 1:
        require(
            (xp[:-1] <= xp[1:]) | (xp[:-1] - xp[1:] < tolerance * abs(xp[1:])),
            lambda: ValueError("interp: xp must be in increasing order. Sort xp, and fp with it."),
        )
    take, last = structural.take, len(xp) - 1

    # The segment that holds each x.
    start = _find_last_index(lambda index: take(xp, index) <= x, max(last - 1, 0), x.shape)
    end = np.minimum(start + 1, last)

    width = take(xp, end) - take(xp, start)
    slope = (take(fp, end) - take(fp, start)) / where(width == 0, 1, width)
    knot = where(x >= take(xp, end), end, start)  # so that the last knot is exact, like the others
    inside = take(fp, knot) + slope * (x - take(xp, knot))
    extended = where(x > xp[-1], fp[-1] if right is None else right, inside)
    return where(x < xp[0], fp[0] if left is None else left, extended)


@implements(np.convolve)
def convolve(a: Value, v: Value, mode: str = "full") -> Tensor:
    vectors: list[Value] = [np.atleast_1d(x) for x in promote_dtypes((v, a))]
    kernel, signal = sorted(vectors, key=len)
    if signal.ndim != 1 or kernel.ndim != 1 or not kernel.size:
        raise ValueError(f"convolve: expected two vectors, got shapes {signal.shape} and {kernel.shape}.")
    kernel_size = len(kernel)
    if mode != "full":  # the other modes depend on which vector is longer
        record_bound(len(signal), kernel_size)
    paddings = {"full": kernel_size - 1, "same": (kernel_size // 2, (kernel_size - 1) // 2), "valid": 0}
    if mode not in paddings:
        raise ValueError(f"convolve: mode must be 'full', 'same' or 'valid', got {mode!r}.")
    padded, kernel = pad(signal, paddings[mode]), flip(kernel)
    length, partial_sums = len(padded) - kernel_size + 1, []
    for first in range(0, kernel_size, _KERNEL_CHUNK_SIZE):
        weights = kernel[first : first + _KERNEL_CHUNK_SIZE]
        segment = slice_axis(padded, 0, first, first + length + len(weights) - 1)
        partial_sums.append(
            structural.strided_slice(segment, spans=(Span(0, (length, len(weights)), (1, 1)),)) @ weights
        )
    result: Tensor = sum(partial_sums[1:], partial_sums[0])
    return result


@implements(np.sinc)
def sinc(x: Value) -> Value:
    y = math.pi * as_floating(x)
    # Near 0 the quotient's derivatives suffer from cancellation.
    return where(abs(y) < 1, evaluate_polynomial(_SINC_SERIES, y * y), np.sin(y) / y)
