"""Conversions and comparisons of labels and scores: `onehot`, `onecold` and `accuracy`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..autograd.arrays import Array, as_numeric_array, is_sparse
from ..autograd.checks import format_first_failure, require
from ..autograd.context import context
from ..autograd.core import Tensor, Value, as_tensor
from ..ir.forwarding import ForwardingTracer
from ..numpy_api.math import astype

_ONE_HOT_TOLERANCE = 0.02001  # how far from 1 a row of labels may sum: 0.02, and a little for rounding


def _as_array(data: Any) -> Array:
    if isinstance(data, Tensor):
        return data.read()
    return np.asarray(data.toarray() if is_sparse(data) else data)


def _as_array_unless_traced(data: Any) -> Value:
    """`_as_array`, except that a traced Tensor stays one."""
    return data.detach() if context.tracer and isinstance(data, Tensor) else _as_array(data)


def _as_numeric(values: Value, name: str) -> Value:
    return values if isinstance(values, Tensor) else as_numeric_array(values, name)


def is_integer_in_range(values: Value, low: int, high: int) -> Value:
    """Which of `values` are integers from `low` to `high`."""
    is_valid = (values >= low) & (values <= high)
    return is_valid & (np.floor(values) == values) if values.dtype.kind == "f" else is_valid


def require_integers(values: Tensor, low: int, high: int, format_error: Callable[[str], str]) -> Tensor:
    """`values` as int64, after checking that they are integers from `low` to `high`."""
    is_valid = is_integer_in_range(values, low, high)
    require(is_valid, lambda: ValueError(format_error(format_first_failure(is_valid, values))))
    return astype(values, np.int64)


def _as_class_array(classes: Any) -> Array:
    class_array = np.arange(classes) if isinstance(classes, int | np.integer) else np.asarray(classes)
    if class_array.ndim != 1 or len(set(class_array.tolist())) != len(class_array):
        raise ValueError("classes must be a count, or a list without repeats such as np.unique(labels).")
    return class_array


def onehot(labels: Any, classes: Any, axis: int = -1) -> Array:
    """out[i, c] = 1 where labels[i] is classes[c], else 0, in float32. `classes` is a list or a count.

    >>> onehot(["b", "a"], ["a", "b", "c"]).tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0]]
    """
    if context.tracer and isinstance(labels, Tensor) and _as_class_array(classes).dtype.kind in "biuf":
        encoded: Array = _encode_traced_labels(labels, _as_class_array(classes), axis)
        return encoded
    labels, known_classes = _as_array(labels), _as_class_array(classes).tolist()
    labels = _flatten_label_column(labels, axis)
    indices = {label: index for index, label in enumerate(known_classes)}
    try:
        class_indices = np.array([indices[label] for label in labels.ravel().tolist()], int)
    except KeyError as error:
        raise _make_label_error(error, known_classes) from None
    matches = class_indices.reshape(*labels.shape, 1) == np.arange(len(known_classes))
    return np.array(np.moveaxis(matches, -1, axis), np.float32)


def _flatten_label_column(labels: Any, axis: int) -> Any:
    """A column of labels, or a row of them where samples are in columns, counts as a vector."""
    if labels.ndim == 2 and (labels.shape[1] == 1 or (axis == 0 and labels.shape[0] == 1)):
        return labels.ravel()
    return labels


def _encode_traced_labels(labels: Tensor, known_classes: Array, axis: int) -> Value:
    labels = _flatten_label_column(labels, axis)
    matches: Value = labels[..., None] == known_classes
    is_known = matches.any(axis=-1)
    require(
        is_known, lambda: _make_label_error(format_first_failure(is_known, labels), known_classes.tolist())
    )
    encoded: Any = np.moveaxis(matches, -1, axis).astype(np.float32)
    # Among padded sequences it stays a Tensor, so that its time axis can be followed.
    return encoded if isinstance(context.tracer, ForwardingTracer) else encoded.numpy()


def _make_label_error(label: object, classes: list[Any]) -> ValueError:
    return ValueError(f"label {label} is not among the classes {classes}. Add it to them.")


def onecold(scores: Any, classes: Any = None, axis: int = -1) -> Array:
    """classes[argmax(scores)], the inverse of `onehot`. A single column of probabilities has threshold 0.5.

    >>> onecold([[0.1, 0.9], [0.8, 0.2]], ["no", "yes"]).tolist()
    ['yes', 'no']
    """
    if classes is None:
        class_indices = _predict_classes(_as_array_unless_traced(scores), axis)
        return class_indices.numpy() if isinstance(class_indices, Tensor) else np.asarray(class_indices)
    scores = _as_array(scores)
    class_indices, class_count = _predict_classes(scores, axis), scores.shape[axis]
    known_classes = _as_class_array(classes)
    if len(known_classes) != max(class_count, 2):
        raise ValueError(
            f"scores of shape {scores.shape} do not fit {len(known_classes)} classes along axis {axis}."
        )
    return np.asarray(known_classes[class_indices])


def _predict_classes(scores: Value, axis: int) -> Value:
    scores = _as_numeric(scores, "the scores")
    class_count = scores.shape[normalize_axis_index(axis, scores.ndim, "the scores")]
    require(scores == scores, lambda: _make_nan_error(as_tensor(scores).node.value))
    if class_count > 1:
        return scores.argmax(axis)
    require(
        (scores >= 0) & (scores <= 1),
        lambda: ValueError(
            "a single column of scores must hold probabilities. Apply sigmoid to logits first."
        ),
    )
    return (scores.squeeze(axis) > 0.5).astype(int)


def _make_nan_error(scores: Array) -> ValueError:
    row = np.argwhere(np.isnan(scores))[0, 0]
    return ValueError(f"the scores hold NaN in row {row}. Check the model's input.")


def _are_labels(scores: Value) -> bool:
    """Traced floats count as probabilities. The integers among them, 0 and 1, equal their labels."""
    if scores.dtype.kind != "f":
        return True
    return not isinstance(scores, Tensor) and np.array_equal(scores, np.floor(scores))


def _compute_fraction(matches: Value) -> float:
    fraction: float = np.mean(matches).item()
    return fraction


def accuracy(scores: Any, labels: Any, axis: int = -1) -> float:
    """The fraction of samples whose top-scoring class is the label: a class index or a one-hot row.

    A single column of probabilities has threshold 0.5. `scores` may also be labels from `onecold`.

    >>> accuracy([[0.1, 0.9], [0.8, 0.2]], [1, 1])
    0.5
    """
    scores, labels = _as_array_unless_traced(scores), _as_array_unless_traced(labels)
    if not labels.size:
        raise ValueError("accuracy: got no samples.")
    mismatch_message = f"scores of shape {scores.shape} do not fit labels of shape {labels.shape}."
    if scores.ndim == 1 and _are_labels(scores):
        if labels.shape not in (scores.shape, (len(scores), 1)):
            raise ValueError(mismatch_message)
        if (scores.dtype.kind in "biuf") != (labels.dtype.kind in "biuf"):
            labels = as_numeric_array(labels, "the labels")
            scores = as_numeric_array(scores, "the scores")
        return _compute_fraction(scores == labels.ravel())
    if scores.ndim == 1:
        scores, axis = scores[:, None], -1
    predicted, class_count, labels = (
        _predict_classes(scores, axis),
        scores.shape[axis],
        _as_numeric(labels, "the labels"),
    )
    if labels.shape == scores.shape:
        if class_count > 1:
            require(
                abs(labels.sum(axis) - 1.0) <= _ONE_HOT_TOLERANCE,
                lambda: ValueError(
                    "accuracy: expected one class per row. For several, compare (scores > 0.5) with the "
                    "labels. If samples are in columns, pass axis=0."
                ),
            )
        labels = labels.argmax(axis) if class_count > 1 else labels.squeeze(axis)
    elif labels.shape == np.expand_dims(predicted, axis).shape:
        labels = labels.squeeze(axis)
    if labels.shape != predicted.shape:
        raise ValueError(
            f"{mismatch_message} The classes must lie along axis {axis}. If they are the channels, call "
            "accuracy(scores, labels, axis=1), in a lambda if it is a metric of train."
        )
    max_label = max(class_count, 2) - 1
    is_valid = is_integer_in_range(labels, 0, max_label)
    require(
        is_valid,
        lambda: ValueError(
            f"label {format_first_failure(is_valid, labels)} is not a class. "
            f"Number them from 0 to {max_label}."
        ),
    )
    return _compute_fraction(predicted == labels)
