"""The NumPy layer under the core: validated conversion to arrays, error state, and tuned array functions."""

import contextvars
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .non_numeric import convert_non_numeric, get_column_labels, require_rectangular

type Array = NDArray[Any]
type Shape = tuple[int, ...]
type Value = Any  # an array, a number or a Tensor: formulas are written once for all three

_UFUNC_BUFFER_SIZE = 1024  # NumPy copies a broadcast operand, such as a bias, unless its runs fill a buffer
_MAX_MATERIALIZED_SIZE = 4096  # up to this size, NumPy computes faster with a real array than with a view

# By default glibc returns memory to the system after each step, and page-faults it in again during the next.
# Once it has freed one large block, it keeps twice that size. The block is never accessed.
np.empty(2**24, np.uint8)


def _get_quiet_error_state() -> tuple[contextvars.ContextVar[Any], Any]:
    """The context variable that holds NumPy's error state, and a value for it that disables warnings."""
    with np.errstate(all="ignore"):
        np.setbufsize(_UFUNC_BUFFER_SIZE)
        (variable_and_value,) = contextvars.copy_context().items()
    return variable_and_value


NUMPY_ERROR_STATE, _QUIET_ERROR_STATE = contextvars.Context().run(_get_quiet_error_state)


def make_quiet_context() -> contextvars.Context:
    """A copy of the current context without NumPy's warnings. It is several times faster than `np.errstate`.

    `backward` reports overflow where it reaches the cost, and not in a branch that `where` drops.
    """
    context = contextvars.copy_context()
    context.run(NUMPY_ERROR_STATE.set, _QUIET_ERROR_STATE)
    return context


def is_sparse(data: object) -> bool:
    scipy_sparse = sys.modules.get("scipy.sparse")  # no sparse matrix exists until that module is imported
    return scipy_sparse is not None and bool(scipy_sparse.issparse(data))


def as_numeric_array(data: Any, subject: str = "the data") -> Array:
    """`data` as a boolean, integer or float array, copied only if necessary. Errors call it `subject`."""
    if type(data) is not np.ndarray:
        if is_sparse(data):
            raise TypeError(f"{subject} is a sparse matrix. Pass it to a Dense layer, or call .toarray().")
        if _has_masked_cells(data):
            raise ValueError(
                f"{subject} has masked cells. Fill them with .filled(value), or drop their rows."
            )
    try:
        array = np.asarray(data)
    except ValueError:
        require_rectangular(data, subject)
        raise
    if array.dtype.kind in "biuf":
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    return convert_non_numeric(array, subject, get_column_labels(data))


def _has_masked_cells(data: Any) -> bool:
    """np.asarray silently drops a mask, also from the masked rows of a list."""
    if not isinstance(data, list | tuple):
        return isinstance(data, np.ndarray) and bool(getattr(data, "mask", np.False_).any())
    return not {float, int}.issuperset(map(type, data)) and any(map(_has_masked_cells, data))


def copy_initial_value(data: Any, dtype: DTypeLike | None, requires_grad: bool) -> Array:
    """The private copy of `data` that a new Tensor holds."""
    data = getattr(data, "conversion_source", data)  # see conversions.py and compiler/frontend/proxies.py
    value = as_numeric_array(np.array(as_numeric_array(data), dtype=dtype, order="C"))
    if requires_grad and value.dtype.kind != "f":
        if dtype is not None:
            raise TypeError(f"Tensor: requires_grad=True needs a float dtype, got {value.dtype}.")
        return value.astype(np.float64)
    return value


def all_finite(array: Array) -> bool:
    return 0 not in np.isfinite(array).tobytes("A")  # several times faster than .all() on small arrays


def multiply_gradient(g: Array, derivative: Array) -> Array:
    """`g * derivative`, but 0 wherever `g` is 0."""
    product = np.asarray(g * derivative)
    flat = product.ravel("K")
    if math.isnan(flat.dot(flat)):  # a fast test for any NaN
        return np.where(g == 0, product.dtype.type(0), product)
    return product


def broadcast_array(x: Array, shape: Shape) -> Array:
    if math.prod(shape) > _MAX_MATERIALIZED_SIZE:
        return np.broadcast_to(x, shape)
    result = np.empty(shape, x.dtype)
    result[...] = x
    return result
