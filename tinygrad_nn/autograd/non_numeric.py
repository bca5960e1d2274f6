"""Arrays without a real dtype: converting them, or reporting the element that is not a number."""

import datetime
import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

_TIME_TYPES = (np.datetime64, np.timedelta64, datetime.date, datetime.time, datetime.timedelta)
# float() takes some of these, and would turn a missing time into -9e18, or drop an imaginary part.
_NON_NUMERIC_TYPES = (str, bytes, complex, np.complexfloating, np.void, *_TIME_TYPES)
_SEQUENCE_TYPES = (list, tuple, range, np.ndarray)
_MAX_NDIM = 64  # NumPy's limit


def convert_non_numeric(array: NDArray[Any], subject: str, columns: Any) -> NDArray[Any]:
    """A mixed table has dtype object. Numbers are converted, and any other element raises with its index."""
    if array.dtype.kind in "mM" and array.size:
        first = int(np.isnat(array).argmax())  # the first NaT, or 0
        raise _make_error(
            array.flat[first], format_index(np.unravel_index(first, array.shape), columns), subject
        )
    if array.dtype.kind not in "OUST":
        raise TypeError(f"{subject} holds {array.dtype} values. Convert them to real numbers first.")
    if array.ndim == 0 and array.item() is None:
        raise TypeError(f"{subject} is None. The function that returned it may lack a `return`.")
    cells = array.ravel().tolist()
    cell_types = set(map(type, cells))
    if any(issubclass(cls, _SEQUENCE_TYPES) for cls in cell_types) and any(map(_get_length, cells)):
        require_rectangular(array.tolist(), subject)
        raise TypeError(f"{subject} has sequences as its elements. Join them into one array with np.stack.")
    invalid_types = {cls for cls in cell_types if _is_non_numeric(cls)}
    if not invalid_types:
        is_integer = all(issubclass(cls, int | np.integer) for cls in cell_types)
        return array.astype(np.int64 if is_integer else np.float64)
    first = next(index for index, cell in enumerate(cells) if type(cell) in invalid_types)
    raise _make_error(cells[first], format_index(np.unravel_index(first, array.shape), columns), subject)


def require_rectangular(data: Any, subject: str) -> None:
    """Raise a ValueError that names two items of unequal length, if the nested sequence `data` has any."""
    level = [("", data)]
    for _ in range(_MAX_NDIM):
        first_index, expected = level[0][0], _get_length(level[0][1])
        for index, item in level:
            if (length := _get_length(item)) != expected:
                raise ValueError(
                    f"{subject} is ragged: item {first_index} {_format_length(expected)}, and item {index} "
                    f"{_format_length(length)}. Pad the sequences to one length. For a recurrent or "
                    "attention layer, pass the original lengths as lengths=."
                ) from None
        if not expected:
            return
        # The rows of a numeric array have one shape, so its first row represents all of them.
        level = [
            (f"{index}[{position}]", child)
            for index, item in level
            for position, child in enumerate(item[:1] if _is_numeric_array(item) else item)
        ]


def _is_numeric_array(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype != object


def _get_length(item: Any) -> int | None:
    """None for a scalar."""
    is_sequence = isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0
    return len(item) if is_sequence else None


def _format_length(length: int | None) -> str:
    return "is a scalar" if length is None else f"has length {length}"


def get_column_labels(table: Any) -> Any:
    """The labels of a data frame's columns, or None. In PyArrow, `columns` holds the values instead."""
    return table.column_names if hasattr(type(table), "column_names") else getattr(table, "columns", None)


def _is_non_numeric(cls: type) -> bool:
    is_masked = issubclass(cls, np.ndarray) and hasattr(cls, "mask")
    return is_masked or issubclass(cls, _NON_NUMERIC_TYPES) or not hasattr(cls, "__float__")


def _make_error(cell: Any, location: str, subject: str) -> TypeError:
    if isinstance(cell, str | bytes):
        return TypeError(
            f"{subject} has text where numbers belong: {reprlib.repr(cell)}{location}. "
            "Encode it as numbers first, for example with onehot(labels, classes)."
        )
    if isinstance(cell, _TIME_TYPES):
        description = "a missing time (NaT)" if cell != cell else f"a time, {cell},"
        return TypeError(
            f"{subject} has {description}{location}. Fill in or drop missing times, and convert the rest "
            "to real numbers, such as days since a start."
        )
    if not location:
        return TypeError(
            f"{subject} is {cell!r}, which is not a number. Pass numbers, in an array or a list."
        )
    return TypeError(f"{subject} has {cell!r}{location}, which is not a number. Fill it in, or drop the row.")


def format_index(index: tuple[Any, ...], columns: Any = None) -> str:
    """The location for an error message, such as " in row 3, column 'age'"."""
    if len(index) != 2:
        return f" in row {index[0]}" if index else ""
    return f" in row {index[0]}, column {int(index[1]) if columns is None else list(columns)[index[1]]!r}"
