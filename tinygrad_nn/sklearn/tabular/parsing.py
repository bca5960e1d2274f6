"""Reads a table's cells as numbers and categories. A cell's value decides, and not its column's dtype."""

import datetime
import hashlib
import math
import re
import unicodedata
from decimal import Decimal
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from ...autograd.arrays import Array
from ...autograd.non_numeric import get_column_labels
from ..missing_values import is_missing_value

_MISSING_MARKERS = frozenset({"?", "-", "na", "n/a", "#n/a", "<na>", "nat", "none", "null"})
_SPECIAL_TEXTS = {"": math.nan, "false": 0.0, "true": 1.0}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_SECONDS_PER_DAY = 86_400


class Column(NamedTuple):
    numbers: Array  # NaN for text and for missing cells
    keys: Array  # 64-bit integers that are equal for equal cells
    is_categorical: bool = False  # whether the numbers are labels too

    def select_rows(self, indices: Array | slice) -> Column:
        return Column(self.numbers[indices], self.keys[indices], self.is_categorical)


class ColumnType(NamedTuple):
    """What `fit` found in a column, to which `predict` must conform."""

    quantity: (
        str | None
    )  # "numbers", "dates" or "durations", or None if there are only text and missing cells
    is_strict: bool  # whether text or another quantity is an error, and not an unseen category
    is_categorical: bool


class _Cells(NamedTuple):
    numbers: Array
    texts: dict[int, str]  # by row index
    quantity: str | None

    def drop_missing_markers(self) -> _Cells:
        """Among numbers, "NA" is a missing cell. Among texts it may be a category."""
        texts = {index: text for index, text in self.texts.items() if text.lower() not in _MISSING_MARKERS}
        return self._replace(texts=texts)


class _Date(float):
    """Seconds since 1970 in UTC."""


class _Duration(float):
    """Seconds."""


def split_columns(X: Any) -> list[Any]:
    """The columns of a data frame, each with its own dtype, or those of an array."""
    if (labels := get_column_labels(X)) is not None:
        if 0 in X.shape:
            raise ValueError(f"X has shape {X.shape}. Pass at least one row and one column.")
        return [X[label] for label in labels]
    if np.ma.is_masked(X):
        X = np.where(X.mask, np.array(None), X.data)
    dtype = object if isinstance(X, list | tuple) else None
    return list(check_array(X, dtype=dtype, ensure_all_finite=False, input_name="X").T)


def parse_training_column(values: Any, row_indices: Array) -> tuple[list[Column], ColumnType]:
    array = _as_array(values)[row_indices]
    cells = _read_cells(array)
    if cells.quantity:
        cells = cells.drop_missing_markers()
    dtype = values.dtype if hasattr(values, "dtype") else values.type  # PyArrow's name
    is_categorical = str(dtype).lower().startswith(("categor", "dictionary", "enum"))
    # Integers among strings or objects may be labels, such as postcodes.
    has_fractions = bool((np.modf(cells.numbers)[0] != 0).any(where=~np.isnan(cells.numbers)))
    may_be_labels = array.dtype.kind in "OSTU" and not has_fractions
    is_strict = not (cells.texts or is_categorical or (cells.quantity == "numbers" and may_be_labels))
    column_type = ColumnType(cells.quantity, is_strict and cells.quantity is not None, is_categorical)
    return _make_columns(cells, column_type), column_type


def parse_column(values: Any, column_type: ColumnType, label: Any) -> list[Column]:
    cells = _read_cells(_as_array(values))
    if column_type.quantity:
        cells = cells.drop_missing_markers()
    if column_type.is_strict:
        prefix = f"column {label!r} of X had only {column_type.quantity} in fit, and now has"
        if cells.texts:
            index, text = min(cells.texts.items())
            raise ValueError(
                f"{prefix} the text {text!r} in row {index}. Convert it, or give the column a "
                "categorical dtype in fit."
            )
        if cells.quantity not in (None, column_type.quantity):
            raise ValueError(f"{prefix} {cells.quantity}. Convert them to {column_type.quantity}.")
    return _make_columns(cells, column_type)


def _as_array(values: Any) -> Array:
    if hasattr(values, "to_pylist"):  # PyArrow's own conversion replaces a missing category with another
        return np.fromiter(values.to_pylist(), object)
    return np.asarray(values)


def _read_cells(values: Array) -> _Cells:
    texts: dict[int, str] = {}
    match values.dtype.kind:
        case "b" | "i" | "u" | "f":
            numbers, quantity = values.astype(float), "numbers"
        case "M":
            numbers, quantity = (values - np.datetime64(0, "s")) / np.timedelta64(1, "s"), "dates"
        case "m":
            numbers, quantity = values / np.timedelta64(1, "s"), "durations"
        case _:
            parse_text = cache(_parse_text)
            cells = [parse_text(cell) if type(cell) is str else _parse_cell(cell) for cell in values.tolist()]
            texts = {index: cell for index, cell in enumerate(cells) if isinstance(cell, str)}
            numbers = np.array([math.nan if isinstance(cell, str) else cell for cell in cells])
            types = set(map(type, cells))
            quantity = "dates" if _Date in types else "durations" if _Duration in types else "numbers"
    return _Cells(numbers, texts, None if np.isnan(numbers).all() else quantity)


def _parse_text(text: str) -> float | str:
    text = unicodedata.normalize("NFC", text.strip())
    try:
        if _ISO_DATE.match(text):
            return _parse_cell(datetime.datetime.fromisoformat(text))
        return text if "_" in text else float(text)  # `float` would read "1_2" as 12
    except ValueError:
        return _SPECIAL_TEXTS.get(text.lower(), text)


def _parse_cell(cell: Any) -> float | str:
    if is_missing_value(cell):
        return math.nan
    match cell:
        case datetime.datetime():
            return _Date((cell if cell.tzinfo else cell.replace(tzinfo=datetime.UTC)).timestamp())
        case datetime.timedelta():
            return _Duration(cell.total_seconds())
        case np.timedelta64():
            return _Duration(cell / np.timedelta64(1, "s"))
        case datetime.time():
            return _Duration(3600 * cell.hour + 60 * cell.minute + cell.second + cell.microsecond / 1e6)
        case Real() | Decimal():
            return float(cell)
        case bytes():
            return _parse_text(cell.decode(errors="backslashreplace"))
    return _parse_text(str(cell))


def _make_columns(cells: _Cells, column_type: ColumnType) -> list[Column]:
    """One column, and for dates also the time of day, the weekday, the day of the month and the month."""
    keys, hash_text = _compute_keys(cells.numbers), cache(_hash_text)
    keys[list(cells.texts)] = [hash_text(text) for text in cells.texts.values()]
    parts = _compute_calendar_parts(cells.numbers) if column_type.quantity == "dates" else []
    return [
        Column(cells.numbers, keys, column_type.is_categorical),
        *[Column(part, _compute_keys(part)) for part in parts],
    ]


def _compute_keys(numbers: Array) -> Array:
    """The bits of each number. A fraction is rounded to float32, so that it has one key in both dtypes."""
    with np.errstate(over="ignore"):  # only integers overflow, and they are not rounded
        rounded = np.where(numbers == np.rint(numbers), numbers, numbers.astype(np.float32))
    return np.where(np.isnan(numbers), np.nan, rounded + 0.0).view(np.int64)  # one NaN and one zero


def _hash_text(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _compute_calendar_parts(seconds: Array) -> list[Array]:
    is_valid = np.abs(seconds) < 2**53
    days, time_of_day = np.divmod(np.where(is_valid, seconds, 0), _SECONDS_PER_DAY)
    months = days.astype(np.int64).astype("M8[D]").astype("M8[M]")
    weekday, day_of_month = (days + 3) % 7, days - months.astype("M8[D]").astype(np.int64)
    parts = time_of_day, weekday, day_of_month, months.astype(np.int64) % 12
    return [np.where(is_valid, part, np.nan) for part in parts]
