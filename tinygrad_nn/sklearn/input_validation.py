"""scikit-learn's input validation, with errors that name the invalid columns."""

from typing import Any

import numpy as np
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from ..autograd.arrays import Array, all_finite, is_sparse
from ..autograd.non_numeric import get_column_labels, require_rectangular
from .missing_values import reject_missing

_HINTS = {
    "text": "Encode it with OneHotEncoder in a ColumnTransformer, or drop it.",
    "missing values (NaN)": "Fill them with SimpleImputer, or drop those samples.",
    "infinity": "Replace it, or drop those samples.",
    "missing or non-numeric values": "Fill in or convert them.",
}
_TEXT, _MISSING, _INFINITE, _OTHER = _HINTS
_FLOAT_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))


def is_valid_array(estimator: Any, X: Any) -> bool:
    """Whether X is an array that `validate_input` would return unchanged, provided that it is finite."""
    return (
        type(X) is np.ndarray
        and X.dtype in _FLOAT_DTYPES
        and X.ndim == 2
        and len(X) > 0
        and X.shape[1] == getattr(estimator, "n_features_in_", None)
        and not hasattr(estimator, "feature_names_in_")
    )


def is_valid_array_pair(estimator: Any, X: Any, y: Any) -> bool:
    """Whether X needs no further validation, and y is an array with the same number of samples."""
    return (
        is_valid_array(estimator, X)
        and type(y) is np.ndarray
        and y.shape[:1] == X.shape[:1]
        and all_finite(X)
    )


def validate_weights(weights: Any, X: Any, name: str = "sample_weight") -> Array:
    """Return one finite weight >= 0 per sample of X, in the dtype of X."""
    sample_count = X.shape[0]
    if isinstance(weights, int | float | np.number):
        weights = np.full(sample_count, weights)
    if not (type(weights) is np.ndarray and weights.dtype == X.dtype and all_finite(weights)):
        reject_missing(weights, name)
        weights = check_array(weights, ensure_2d=False, dtype=X.dtype, input_name=name)
    if weights.shape != (sample_count,):
        raise ValueError(f"{name} has shape {weights.shape}. Pass one weight per sample: {(sample_count,)}.")
    if weights.min() < 0:
        raise ValueError(f"Negative weights are invalid: {name} must be >= 0, got {weights.min()}.")
    return np.asarray(weights)


def validate_input(estimator: Any, X: Any, *y: Any, **options: Any) -> Any:
    """X, or X and y, as `validate_data` returns them. X is float32 if it was, and otherwise float64."""
    for target in y:
        reject_missing(target, "y")
    try:
        result = validate_data(estimator, X, *y, accept_sparse="csr", dtype=_FLOAT_DTYPES, **options)
    except (ValueError, TypeError) as error:
        if isinstance(X, list | tuple):
            require_rectangular(X, "X")
        if not options["reset"] and get_column_labels(X) is not None:
            # Mismatched feature names are the cause if there are any: reindexing a frame fills it with NaN.
            validate_data(estimator, X, reset=False, skip_check_array=True)
        problems, names = _find_invalid_columns(X), get_column_labels(X)
        if not problems:
            raise
        lines = []
        for problem, hint in _HINTS.items():
            indices = [index for index in problems if problems[index] == problem]
            if labels := [repr(index if names is None else list(names)[index]) for index in indices]:
                label_list = ", ".join(labels[:10]) + (f" and {len(labels) - 10} more" if labels[10:] else "")
                lines.append(f"X has {problem} in column{'s' * (len(labels) > 1)} {label_list}. {hint}")
        cause = str(error).partition("\n")[0]
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type("\n".join([*lines, f"({cause})"])) from None
    if type(X) is not np.ndarray or X.dtype.kind != "f":
        reject_missing(X, "X")
    return result


def _find_invalid_columns(X: Any) -> dict[int, str]:
    if is_sparse(X):
        entries = X.tocoo()
        is_invalid = ~np.isfinite(entries.data)
        pairs = sorted(zip(entries.col[is_invalid].tolist(), np.isnan(entries.data[is_invalid]), strict=True))
        return {column: _MISSING if is_nan else _INFINITE for column, is_nan in pairs}
    table = np.asarray(X, object if isinstance(X, list | tuple) else None)
    if table.ndim != 2 or table.dtype.kind not in "fOUS":
        return {}
    return {
        index: problem for index, column in enumerate(table.T) if (problem := _get_column_problem(column))
    }


def _get_column_problem(column: Any) -> str | None:
    try:
        values = column.astype(float)
    except ValueError:
        return _TEXT
    except TypeError:
        return _OTHER
    return _MISSING if np.isnan(values).any() else _INFINITE if np.isinf(values).any() else None
