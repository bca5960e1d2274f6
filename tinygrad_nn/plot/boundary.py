"""The decision regions of a classifier of two features."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from ..autograd.arrays import Array
from ..autograd.non_numeric import get_column_labels
from ..nn.argument_validation import require_sizes
from ..nn.prediction import predict
from ..nn.tables import as_table
from .canvas import LITERAL_TEXT, add_legend, get_or_create_axes, get_palette
from .class_labels import encode_classes, require_equal_lengths, to_array
from .text import format_label

# The opacity of a class's colour in its region: without probabilities, at a tie, and at probability 1.
_FLAT_OPACITY, _MIN_OPACITY, _MAX_OPACITY = 0.3, 0.08, 0.42
_NONFINITE_GREY = 0.8


def decision_boundary(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    classes: Any = None,
    resolution: int = 300,
    probabilities: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Shade the plane by predicted class, under the points `X` of shape (samples, 2), coloured by `y`.

    `model` is a module, a fitted scikit-learn classifier, or a function of a batch. It returns labels, a
    score for each class, or one probability, thresholded at 0.5. `classes` names them in the legend. If the
    model returns probabilities, the opacity increases with its confidence, unless `probabilities` is False.

    >>> from tinygrad_nn import Dense, sigmoid
    >>> ax = decision_boundary(Dense(2, 1, sigmoid), [[0, 0], [1, 1]], [0, 1], classes=["no", "yes"])
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['no', 'yes']
    """
    require_sizes("decision_boundary", 2, resolution=resolution)
    grid = DecisionGrid(X, y, classes, resolution)
    shading = grid.compute_shading(model, probabilities)
    ax = get_or_create_axes(ax)
    grid.draw(ax, shading)
    return ax


class Shading(NamedTuple):
    image: Array  # (resolution, resolution, 3), from the bottom row up
    labels: Array | None  # the class index of each point
    names: list[str]


class DecisionGrid:
    """Points with two features, and a grid that covers them."""

    def __init__(self, X: Any, y: Any, classes: Any, resolution: int) -> None:
        self.X, self.y, self.classes, self.resolution = X, y, classes, resolution
        self.points = points = as_table(to_array(X), "X").astype(float)
        if points.shape[1:] != (2,) or not len(points):
            hint = (
                "Each row must be a sample: pass X.T." if len(points) == 2 else "Use a model of two features."
            )
            raise ValueError(f"X must have shape (samples, 2), got {points.shape}. {hint}")
        spans = np.ptp(points, axis=0)
        margins = np.where(spans > 0, 0.1 * spans, 1)
        low, high = points.min(axis=0) - margins, points.max(axis=0) + margins
        edges = np.linspace(low, high, resolution + 1)
        self.extent = (low[0], high[0], low[1], high[1])
        self.grid = np.stack(np.meshgrid(*((edges[1:] + edges[:-1]) / 2).T), axis=-1).reshape(-1, 2)

    def compute_shading(self, model: Any, probabilities: bool = True) -> Shading:
        outputs = scores = self._evaluate_model(model, "predict")
        if outputs.shape[:1] != (len(self.grid),):
            raise ValueError(
                f"model returned shape {outputs.shape} for {len(self.grid)} points. Return one row for each."
            )
        is_nonfinite: Any = np.zeros(len(outputs), bool)
        if outputs.dtype.kind == "f":  # a model that has diverged can still be drawn
            is_nonfinite = ~np.isfinite(outputs.reshape(len(outputs), -1)).all(axis=1)
            outputs = scores = np.nan_to_num(outputs, nan=0.5, posinf=0.5, neginf=0.5)
        regions, labels, names = encode_classes(outputs, self.y, self.classes)
        require_equal_lengths(X=self.points, y=labels)
        if probabilities and hasattr(model, "predict_proba"):
            scores = self._evaluate_model(model, "predict_proba")
        margin = _compute_margin(scores) if probabilities else None
        opacity = (
            _FLAT_OPACITY
            if margin is None
            else _MIN_OPACITY + (_MAX_OPACITY - _MIN_OPACITY) * margin[:, None]
        )
        image = 1 - opacity * (1 - get_palette(len(names))[regions, :3])
        image[is_nonfinite] = _NONFINITE_GREY
        return Shading(image.reshape(self.resolution, self.resolution, 3), labels, names)

    def draw(self, ax: Axes, shading: Shading) -> None:
        palette = get_palette(len(shading.names))
        ax.imshow(shading.image, extent=self.extent, origin="lower", aspect="auto")
        style: dict[str, Any] = {"s": 18, "edgecolors": "white", "linewidths": 0.5}
        ax.scatter(
            *self.points.T, color="0.3" if shading.labels is None else palette[shading.labels], **style
        )
        add_legend(ax, [ax.scatter([], [], color=color, **style) for color in palette], shading.names)
        if (columns := get_column_labels(self.X)) is not None:
            ax.set_xlabel(format_label(columns[0]), **LITERAL_TEXT)
            ax.set_ylabel(format_label(columns[1]), **LITERAL_TEXT)

    def _evaluate_model(self, model: Any, method: str) -> Array:
        # A model that was trained on named columns receives a data frame with the columns of `X`.
        has_column_names = hasattr(model, "feature_names_in_") or getattr(model, "input_columns", None)
        if has_column_names and (columns := get_column_labels(self.X)) is not None:
            make_frame = getattr(type(self.X), "from_pydict", type(self.X))  # PyArrow has no constructor
            frame = make_frame(dict(zip(columns, self.grid.T, strict=True)))
            return to_array(getattr(model, method)(frame))
        if hasattr(model, method):
            return to_array(getattr(model, method)(self.grid))
        if not callable(model):
            raise TypeError(
                f"model must be a module, a classifier or a function, got {type(model).__name__}."
            )
        return predict(model, [self.grid])


def _compute_margin(scores: Array) -> Array | None:
    """The highest probability minus the second highest. None unless `scores` are probabilities."""
    table = scores.reshape(len(scores), -1)
    if table.dtype.kind != "f" or table.min() < 0 or table.max() > 1:
        return None
    if table.shape[1] == 1:
        table = np.hstack([1 - table, table])
    second, first = np.sort(table, axis=1)[:, -2:].T
    return np.asarray(first - second, float)
