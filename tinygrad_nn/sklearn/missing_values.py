"""Rejects missing values that a conversion would hide: NaT becomes -9e18, and a mask is dropped."""

from typing import Any

import numpy as np

from ..autograd.arrays import Array, is_sparse
from ..autograd.non_numeric import format_index, get_column_labels, require_rectangular


def reject_missing(data: Any, name: str) -> None:
    if data is None or is_sparse(data):
        return
    try:
        is_missing = _find_missing(data)
    except ValueError:
        require_rectangular(data, name)
        raise
    if is_missing is not None and is_missing.any():
        location = format_index(tuple(np.argwhere(is_missing)[0]), get_column_labels(data))
        raise ValueError(
            f"{name} has a missing value (NaN, NaT, None or a masked entry){location}. "
            "Fill it in, or drop the sample."
        )


def _find_missing(data: Any) -> Array | None:
    """A mask of the missing values, or None if the dtype of `data` cannot represent any."""
    if hasattr(data, "isna"):  # pandas
        return np.asarray(data.isna())
    is_list = isinstance(data, list | tuple)
    if is_list and any(isinstance(row, np.ma.MaskedArray) for row in data):
        data = np.ma.stack(data)
    if np.ma.is_masked(data):
        return np.ma.getmaskarray(data)
    array = np.asarray(data)
    if array.dtype.kind in "fmM":
        return np.asarray(np.isnan(array))
    if array.dtype.kind in "OT" or (is_list and array.dtype.kind in "US"):  # with strings, NaN becomes "nan"
        elements = np.asarray(data, object)
        return np.array([is_missing_value(element) for element in elements.flat], bool).reshape(
            elements.shape
        )
    return None


def is_missing_value(element: Any) -> bool:
    is_unequal = element != element
    if isinstance(is_unequal, bool | np.bool):
        return element is None or bool(is_unequal)
    return is_unequal is element  # pandas' NA and NumPy's `masked` return themselves from a comparison
