"""Operands that are not Tensors: their dtypes, and the copies of them that graphs keep."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from .arrays import Array, as_numeric_array, make_quiet_context

_SHARED_COPY_BYTES = range(2**16, 2**22)  # a new copy of this size would evict the rest of a step from cache
_MAX_CACHED_COPIES = 64
# Not a WeakValueDictionary, whose callbacks would run in the middle of a monitored call.
_latest_copies: dict[Any, weakref.ref[Any]] = {}


def copy_constant(array: Array) -> Array:
    """The copy is immutable, so the graphs of a loop that passes equal data each time share one."""
    if array.nbytes not in _SHARED_COPY_BYTES or not array.flags.c_contiguous:
        return np.array(array)
    reference = _latest_copies.get((array.shape, array.dtype))
    copy = reference() if reference else None
    if copy is None or not copy.base.startswith(array):  # bytes compare without a temporary array
        copy = np.ndarray(array.shape, array.dtype, array.tobytes())
        if len(_latest_copies) >= _MAX_CACHED_COPIES:
            _latest_copies.clear()
        _latest_copies[array.shape, array.dtype] = weakref.ref(copy)
    return np.asarray(copy)


def convert_operand(
    operand: Any, operands: Sequence[Any], tensor_dtypes: list[np.dtype[Any]], copy: bool
) -> Array:
    """`operand` as an array. A scalar never widens the float dtypes among `tensor_dtypes`.

    `copy` is true if the graph keeps the array, so that a later write to `operand` cannot change the graph.
    """
    if type(operand) is not float and type(operand) is not int:
        array = as_numeric_array(operand, "an operand")
        if array.ndim:
            return copy_constant(array) if copy else array
        operand = array.item()
    elif len(operands) == 2 and tensor_dtypes and tensor_dtypes[0].kind == "f":  # the common case
        return np.asarray(make_quiet_context().run(tensor_dtypes[0].type, operand))
    dtypes = tensor_dtypes + [x.dtype for x in operands if isinstance(x, np.ndarray) and x.ndim]
    if any(dtype.kind == "f" for dtype in dtypes):
        return np.array(operand, np.result_type(*dtypes))
    # Without a float array, NumPy's scalars take part in promotion: mask * np.float32(2) is float32.
    dtype = np.result_type(*dtypes, *[x for x in operands if isinstance(x, np.generic | np.ndarray)], operand)
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= operand <= np.iinfo(dtype).max:
        return np.array(operand)
    return np.array(operand, dtype)
