"""Integrals and derivatives of sampled functions: `trapezoid` and `gradient`."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..autograd.core import Tensor, Value, as_tensor
from .math import as_floating, astype, where
from .reductions import sum_values
from .registry import implements
from .shapes import concatenate, diff, moveaxis, reshape_to


@implements(np.trapezoid)
def trapezoid(y: Value, x: Value = None, dx: Value = 1.0, axis: int = -1) -> Tensor:
    y = as_tensor(y)
    leading = (slice(None),) * normalize_axis_index(axis, y.ndim)
    if x is not None and np.ndim(x) == 1:
        steps = diff(as_tensor(x))
        dx = reshape_to(steps, steps.shape + (1,) * (y.ndim - len(leading) - 1))
    elif x is not None:
        dx = diff(as_tensor(x), axis=axis)
    return sum_values((y[*leading, 1:] + y[*leading, :-1]) * dx / 2.0, axis)


def _differentiate_uniform(f: Tensor, step: Value, edge_order: int) -> Value:
    """Finite differences along the last axis, for samples that are `step` apart."""
    if edge_order == 1:
        first, last = f[..., 1:2] - f[..., :1], f[..., -1:] - f[..., -2:-1]
    else:
        first = -1.5 * f[..., :1] + 2 * f[..., 1:2] - 0.5 * f[..., 2:3]
        last = 1.5 * f[..., -1:] - 2 * f[..., -2:-1] + 0.5 * f[..., -3:-2]
    return concatenate([first, (f[..., 2:] - f[..., :-2]) / 2, last], -1) / step


def _differentiate_nonuniform(f: Tensor, steps: Value, edge_order: int) -> Value:
    """The derivative along the last axis of the parabola through each three adjacent samples."""
    left, right = steps[:-1], steps[1:]
    # With equal steps the centre sample has weight 0, so its NaN or infinity must not propagate.
    centre = where(np.all(steps == steps[0]) & ~np.isfinite(f[..., 1:-1]), 0, f[..., 1:-1])
    left_slope, right_slope = (centre - f[..., :-2]) / left, (f[..., 2:] - centre) / right
    interior = (right * left_slope + left * right_slope) / (left + right)
    slopes = diff(f) / steps
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:
        first = first + (first - slopes[..., 1:2]) * (left[:1] / (left[:1] + right[:1]))
        last = last + (last - slopes[..., -2:-1]) * (right[-1:] / (left[-1:] + right[-1:]))
    return concatenate([first, interior, last], -1)


def _compute_steps(coordinates: Tensor) -> Value:
    """The differences of `coordinates` as floats. Integers are subtracted first, since a cast can round."""
    if coordinates.dtype.kind == "f":
        return diff(coordinates)
    high, low = np.maximum(coordinates[1:], coordinates[:-1]), np.minimum(coordinates[1:], coordinates[:-1])
    distances = as_floating(astype(high, np.uint64) - astype(low, np.uint64))
    return where(coordinates[1:] < coordinates[:-1], -distances, distances)


def _differentiate_axis(f: Tensor, spacing: Value, axis: int, edge_order: int) -> Tensor:
    length = f.shape[axis]
    if length <= edge_order:
        raise ValueError(
            f"gradient: edge_order={edge_order} needs {edge_order + 1} samples, but axis {axis} has {length}."
        )
    samples = moveaxis(f, axis, -1)
    if not np.ndim(spacing):
        derivative = _differentiate_uniform(samples, spacing, edge_order)
    elif np.shape(spacing) == (length,):
        derivative = _differentiate_nonuniform(samples, _compute_steps(as_tensor(spacing)), edge_order)
    else:
        raise ValueError(
            f"gradient: the spacing of axis {axis} must be a scalar or have shape {(length,)}, "
            f"got shape {np.shape(spacing)}."
        )
    return moveaxis(astype(derivative, f.dtype), -1, axis)


@implements(np.gradient)
def gradient(f: Value, *spacings: Value, axis: Any = None, edge_order: int = 1) -> Value:
    f = as_floating(f)
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    if not spacings or (len(spacings) == 1 and not np.ndim(spacings[0])):
        spacings = (spacings or (1.0,)) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient: expected one spacing for each of {len(axes)} axes, got {len(spacings)}.")
    if edge_order not in (1, 2):
        raise ValueError(f"gradient: edge_order must be 1 or 2, got {edge_order}.")
    derivatives = tuple(
        _differentiate_axis(f, spacing, k, edge_order) for spacing, k in zip(spacings, axes, strict=True)
    )
    return derivatives[0] if len(axes) == 1 else derivatives
