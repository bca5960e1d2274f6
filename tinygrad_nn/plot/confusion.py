"""The confusion matrix."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .canvas import LITERAL_TEXT, FittedText, get_or_create_axes
from .class_labels import encode_classes, require_equal_lengths

_MAX_ANNOTATED_CLASSES = 30


def confusion_matrix(predictions: Any, labels: Any, *, classes: Any = None, ax: Axes | None = None) -> Axes:
    """Count the samples of each true class (a row) by their predicted class (a column).

    Either argument may be labels, scores or one-hot rows. `classes` names the classes, in order.

    >>> ax = confusion_matrix(["cat", "dog", "dog"], ["cat", "cat", "dog"])
    >>> ax.images[0].get_array().tolist()
    [[1, 1], [0, 1]]
    """
    predicted, actual, names = encode_classes(predictions, labels, classes)
    require_equal_lengths(predictions=predicted, labels=actual)
    class_count, max_name_length = len(names), max(map(len, names))
    counts = np.zeros((class_count, class_count), int)
    np.add.at(counts, (actual, predicted), 1)

    ax = get_or_create_axes(
        ax, (min(max(4.5, 0.25 * class_count), 30) + 0.06 * min(max_name_length, 60),) * 2
    )
    ax.imshow(counts, cmap="Blues", vmin=0, origin="upper")
    rotated: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(class_count), names, **LITERAL_TEXT, **(rotated if max_name_length > 2 else {}))
    ax.set_yticks(range(class_count), names, **LITERAL_TEXT)
    ax.set(xlabel="predicted class", ylabel="true class")
    ax.grid(False)
    if class_count <= _MAX_ANNOTATED_CLASSES:
        font_height = min(0.04 * class_count, 0.45, 1.3 / len(str(counts.max())))
        for row, column in np.argwhere(counts).tolist():
            color = "white" if counts[row, column] > counts.max() / 2 else "black"
            ax.add_artist(FittedText(column, row, str(counts[row, column]), font_height, color=color))
    return ax
