"""Converts scores, one-hot rows or labels to class indices and display names."""

from typing import Any

import numpy as np

from ..autograd.arrays import Array
from ..autograd.core import Tensor
from ..autograd.non_numeric import require_rectangular
from ..nn.labels import onecold
from .text import format_label

MAX_CLASS_COUNT = 200


def to_array(data: Any) -> Array:
    try:
        return data.read() if isinstance(data, Tensor) else np.asarray(data)
    except ValueError:
        require_rectangular(data, "the data")
        raise


def encode_classes(predictions: Any, labels: Any, classes: Any) -> tuple[Any, Any, list[str]]:
    """The class indices of `predictions` and of `labels` (None for None), and the name of each class."""
    parts = [None if data is None else _decode_labels(to_array(data)) for data in (predictions, labels)]
    present = [part for part in parts if part is not None]
    observed = {label for values, count in present if not count for label in values}
    widths = {count for _, count in present if count}
    class_list = (
        _infer_classes(observed, max(widths, default=0)) if classes is None else to_array(classes).tolist()
    )
    class_list = list(range(class_list)) if isinstance(class_list, int) else class_list
    if widths - {len(class_list)}:
        raise ValueError(
            f"there are scores for {max(widths - {len(class_list)})} classes, "
            f"and the classes are {class_list}. Pass classes=, with one name for each column of scores."
        )
    if len(class_list) > MAX_CLASS_COUNT:
        raise ValueError(
            f"a plot shows at most {MAX_CLASS_COUNT} classes, got {len(class_list)}. Merge or drop some."
        )
    index_by_label = {label: index for index, label in enumerate(class_list)}
    if all(isinstance(label, str) for label in class_list):  # an integer label is then an index
        index_by_label |= {index: index for index in range(len(class_list))}
    if unknown := observed - index_by_label.keys():
        raise ValueError(
            f"label {min(unknown, key=str)!r} is not among the classes {class_list}. Add it to classes=."
        )
    predicted, actual = (
        part and np.array(part[0] if part[1] else [index_by_label[label] for label in part[0]], int)
        for part in parts
    )
    return predicted, actual, [format_label(label) for label in class_list]


def _decode_labels(values: Array) -> tuple[list[Any], int]:
    """(labels, 0), or for scores (the argmax of each row, the number of classes)."""
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(f"expected one label or one row of scores per sample, got shape {values.shape}.")
    table = values.reshape(len(values), -1)
    if table.shape[1] > 1 or (table.dtype.kind == "f" and np.any(table != np.floor(table))):
        return onecold(table).tolist(), max(table.shape[1], 2)
    return [int(x) if isinstance(x, float) and x.is_integer() else x for x in table[:, 0].tolist()], 0


def _infer_classes(observed: set[Any], width: int) -> list[Any]:
    """Sorted labels, as np.unique gives them, unless they are column indices of the scores."""
    if names := sorted(label for label in observed if isinstance(label, str)):
        return names
    if observed <= set(range(width)):
        return list(range(width))
    if None in observed:
        raise ValueError("a label is None. Fill it in, or drop the sample.")
    return sorted(observed)


def require_equal_lengths(**arrays: Array | None) -> None:
    counts = {name: len(array) for name, array in arrays.items() if array is not None}
    if len(set(counts.values())) > 1:
        summary = " and ".join(f"{count} in {name}" for name, count in counts.items())
        raise ValueError(f"the sample counts differ: {summary}. Each needs one row per sample.")
