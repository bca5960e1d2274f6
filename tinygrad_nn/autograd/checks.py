"""Run-time checks on values, which compiled code performs too, and on lengths, for exported files."""

from collections.abc import Callable

import numpy as np

from .arrays import all_finite
from .context import context
from .core import Tensor, Value, as_tensor


def require(condition: Value, error: Callable[[], Exception]) -> None:
    """Raise `error()` unless `condition` is true everywhere. Unlike an `if`, this can be compiled.

    >>> require(Tensor([1.0, 2.0]) > 0, lambda: ValueError("x must be positive"))
    """
    values = condition.node.value if isinstance(condition, Tensor) else np.asarray(condition)
    if 0 in values.astype(bool, copy=False).tobytes("A"):
        raise error()
    if context.tracer and isinstance(condition, Tensor):
        context.tracer.check(condition)


def require_finite(value: Value, error: Callable[[], Exception]) -> None:
    if isinstance(value, Tensor):
        if context.tracer:
            context.tracer.check_finite(value)
            if context.tracer.is_abstract:
                return
        value = value.node.value
    if value.dtype.kind == "f" and not all_finite(value):
        raise error()


def record_bound(axis_length: int, bound: int) -> None:
    """Report that the ops which follow are valid only for `bound <= axis_length`."""
    if context.tracer:
        context.tracer.record_bound(axis_length, bound)


def divide_length(dividend: int, divisor: int) -> int:
    """`dividend // divisor`, for an axis length that the tracer must be able to follow."""
    if context.tracer:
        context.tracer.record_quotient(dividend, divisor)
    return dividend // divisor


def format_first_failure(condition: Value, values: Value) -> str:
    """The first of `values` for which `condition` is false, for an error message."""
    return str(as_tensor(values).node.value[~as_tensor(condition).node.value].flat[0])
