"""Arithmetic, comparisons and the other elementwise functions."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..autograd import core
from ..autograd.arrays import make_quiet_context
from ..autograd.checks import format_first_failure, require
from ..autograd.core import Primitive, Tensor, Value, as_tensor
from ..autograd.numpy_dispatch import IMPLEMENTATIONS
from ..autograd.tensor_util import as_tensors, as_untracked
from ..ops import elementwise
from .registry import implements

# A primitive whose forward is a NumPy ufunc implements that ufunc.
for _op in (*vars(core).values(), *vars(elementwise).values()):
    if (
        isinstance(_op, Primitive)
        and isinstance(_op.forward, np.ufunc)
        and _op.kind is core.OpKind.ELEMENTWISE
    ):
        IMPLEMENTATIONS[_op.forward] = _op


def _as_bool(x: Value) -> Value:
    return astype(as_tensor(x), bool)


def as_floating(x: Value) -> Tensor:
    """`x` as a Tensor, in float64 unless it already holds floats."""
    tensor = as_tensor(x)
    return tensor if tensor.dtype.kind == "f" else astype(tensor, np.float64)


def promote_dtypes(values: Iterable[Value]) -> list[Tensor]:
    """`values` in the dtype of their result, since intermediate values could overflow a narrower dtype."""
    tensors = as_tensors(values)
    dtype = np.result_type(*[x.dtype for x in tensors])
    return [astype(x, dtype) for x in tensors]


def _find_nearest_power(x: Value, base: int) -> tuple[Value, Value]:
    """The integer n nearest to x's logarithm, and baseⁿ, which is neither 0 nor infinite."""
    estimate = np.log(x.detach()) / math.log(base)
    limits, bits = np.finfo(estimate.dtype), math.log2(base)
    min_exponent, max_exponent = int(limits.minexp / bits), int((limits.maxexp - 1) / bits)
    n = clip(np.rint(estimate), min_exponent, max_exponent)
    return n, float(base) ** n


def _compute_logarithm(x: Value, base: int) -> Value:
    """log(x) / log(10) gives 2.9999999999999996 for 1000. So the integer part is factored out first."""
    n, power = _find_nearest_power(x, base)
    return n + np.log(x / power) / math.log(base)


def _apply_ignoring_nan(extremum: np.ufunc, *operands: Value) -> Value:
    a, b = promote_dtypes(operands)
    return extremum(where(np.isnan(a), b, a), where(np.isnan(b), a, b))


_COMPOSITES: dict[Any, Callable[..., Value]] = {
    np.positive: lambda x: x,
    np.copy: lambda x, order="K", subok=False: x,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: (1 / x).astype(x.dtype),
    np.fabs: lambda x: abs(as_floating(x)),
    np.exp2: lambda x: 2.0**x,
    np.log2: lambda x: _compute_logarithm(x, 2),
    np.log10: lambda x: _compute_logarithm(x, 10),
    np.fmax: lambda a, b: _apply_ignoring_nan(np.maximum, a, b),
    np.fmin: lambda a, b: _apply_ignoring_nan(np.minimum, a, b),
    np.greater: lambda a, b: elementwise.less(b, a),
    np.greater_equal: lambda a, b: elementwise.less_equal(b, a),
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: abs(x) == np.inf,
    np.isfinite: lambda x: abs(x) < np.inf,
    np.logical_not: lambda x: ~_as_bool(x),
    np.logical_and: lambda a, b: _as_bool(a) & _as_bool(b),
    np.logical_or: lambda a, b: _as_bool(a) | _as_bool(b),
    np.logical_xor: lambda a, b: _as_bool(a) ^ _as_bool(b),
}
for _function, _implementation in _COMPOSITES.items():
    implements(_function)(_implementation)
# The factors are rounded as NumPy rounds them for the dtype.
implements(np.deg2rad, np.radians)(lambda x: x * np.deg2rad(x.dtype.type(1)))
implements(np.rad2deg, np.degrees)(lambda x: x * np.rad2deg(x.dtype.type(1)))


@implements(np.astype)
def astype(x: Tensor, dtype: DTypeLike, *, copy: bool = True) -> Tensor:
    if x.dtype == dtype:
        return x
    if np.dtype(dtype).kind not in "biuf":
        raise TypeError(f"a Tensor holds real numbers, not {np.dtype(dtype)}.")
    if x.dtype.kind == "f" and np.dtype(dtype).kind in "iu":
        _require_in_range(as_untracked(x), np.dtype(dtype))
    return core.cast.apply((x,), {"dtype": np.dtype(dtype)})


def _require_in_range(x: Value, dtype: np.dtype[Any]) -> None:
    """Outside an integer type's range, the result of a cast depends on the processor."""
    limits = np.iinfo(dtype)
    # A cast truncates. Both bounds are 0 or powers of two, so floats hold them exactly.
    is_in_range = make_quiet_context().run(lambda: (x - float(limits.min) > -1) & (x < float(limits.max + 1)))
    require(
        is_in_range,
        lambda: ValueError(
            f"astype: {dtype} cannot hold {format_first_failure(is_in_range, x)}. "
            "Limit the values to its range first, with np.clip or np.nan_to_num, or use a wider dtype."
        ),
    )


def cast_optional(x: Tensor, dtype: DTypeLike | None) -> Tensor:
    """`x` cast to a function's `dtype=` argument, unless `dtype` is None."""
    return x if dtype is None else astype(x, dtype)


@implements(np.power)
def power(base: Value, exponent: Value) -> Value:
    # The common powers are far cheaper as products or roots.
    if isinstance(exponent, int | float | np.number) and base.dtype.kind == "f":
        if exponent in (2, 3, 4):
            square = base * base
            return square if exponent == 2 else square * (base if exponent == 3 else square)
        if exponent == 0.5:
            return np.sqrt(base)
    return core.power(base, exponent)


@implements(np.round, np.around)
def round_values(x: Value, decimals: int = 0) -> Value:
    if decimals < 0:
        return astype(np.rint(x / 10.0**-decimals) * 10.0**-decimals, x.dtype)
    return np.rint(x * 10.0**decimals) / 10.0**decimals if x.dtype.kind == "f" else x


@implements(np.where)
def where(condition: Value, *branches: Value) -> Value:
    if not branches:
        return np.nonzero(condition.read())
    return elementwise.where(_as_bool(condition), *branches)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Value = 0) -> Value:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError(
            f"select: expected one choice per condition, got {len(choicelist)} for {len(condlist)}."
        )
    result, *choices = promote_dtypes([default, *choicelist])
    for condition, choice in reversed(list(zip(map(as_tensor, condlist), choices, strict=True))):
        if condition.dtype != bool:
            raise TypeError(f"select: conditions must be boolean, got {condition.dtype}. Write x != 0.")
        result = where(condition, choice, result)
    return result


@implements(np.nan_to_num)
def nan_to_num(x: Tensor, *, nan: Value = 0.0, posinf: Value = None, neginf: Value = None) -> Value:
    if x.dtype.kind != "f":
        return x
    max_value = np.finfo(x.dtype).max
    fills = [nan, max_value if posinf is None else posinf, -max_value if neginf is None else neginf]
    return astype(select([np.isnan(x), x == np.inf, x == -np.inf], fills, x), x.dtype)


@implements(np.clip)
def clip(
    x: Value, a_min: Value = None, a_max: Value = None, *, min: Value = None, max: Value = None
) -> Value:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ValueError("clip: the bounds were passed twice. Pass either a_min and a_max, or min= and max=.")
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@implements(np.logaddexp)
def logaddexp(a: Value, b: Value) -> Value:
    a, b = map(as_floating, promote_dtypes((a, b)))
    # `where` rather than `maximum`: the identity holds for either choice, so a tie is differentiable.
    is_a_larger = a >= b
    high, low = where(is_a_larger, a, b), where(is_a_larger, b, a)
    return high + elementwise.softplus(where(np.isinf(high) & (high == low), 0.0, low - high))


@implements(np.hypot)
def hypot(a: Value, b: Value) -> Value:
    a, b = map(as_floating, promote_dtypes((a, b)))
    # `scale` prevents overflow and underflow of the squares. A power of two adds no rounding error.
    _, scale = _find_nearest_power(np.maximum(abs(a), abs(b)), 2)
    length = scale * sqrt_with_zero_gradient(np.square(np.divide(a, scale)) + np.square(np.divide(b, scale)))
    return where(np.isnan(length) & (np.isinf(a) | np.isinf(b)), np.inf, length)  # as IEEE 754 defines it


def sqrt_with_zero_gradient(x: Value) -> Value:
    """√x with gradient 0 at 0, which is a subgradient of a norm or a standard deviation at its minimum."""
    return where(x == 0, 0, np.sqrt(x))


@implements(np.full_like)
def full_like(
    x: Tensor, fill_value: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Value:
    fill = astype(as_tensor(fill_value), x.dtype if dtype is None else dtype)
    return np.broadcast_to(fill, x.shape if shape is None else shape)


def _make_fill_function(number: int) -> Callable[..., Value]:
    return lambda x, dtype=None, order="K", subok=True, shape=None: full_like(x, number, dtype, shape=shape)


implements(np.zeros_like)(_make_fill_function(0))
implements(np.ones_like)(_make_fill_function(1))
