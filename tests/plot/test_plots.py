from io import BytesIO

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from matplotlib.text import Text
from sklearn import metrics
from sklearn.neighbors import KNeighborsClassifier

from tinygrad_nn import Dense, History, Tensor, onehot, plot, relu, sigmoid, step, tanh

CORNERS = np.array([[-1.0, -1.0], [1.0, -1.0], [0.0, 1.0]])
NOT_MATH = r"_from $\nonsense{ to $5"
PLOTS = {
    "decision_boundary": lambda **ax: plot.decision_boundary(
        Dense(2, 1, sigmoid), CORNERS, [0, 1, 1], classes=[NOT_MATH, "b"], resolution=10, **ax
    ),
    "history": lambda **ax: plot.history(History(metrics={NOT_MATH: [1, 2]}), NOT_MATH, **ax),
    "runs": lambda **ax: plot.history({NOT_MATH: [1, 2], 0.1: [2, 1]}, **ax),
    "network": lambda **ax: plot.network(Dense(2, 1, type(NOT_MATH, (), {"__call__": relu})()), **ax),
    "activations": lambda **ax: plot.activations({NOT_MATH: relu}, **ax),
    "confusion_matrix": lambda **ax: plot.confusion_matrix([NOT_MATH, "b"], ["b", "b"], **ax),
    "image_grid": lambda **ax: plot.image_grid(np.ones((1, 2, 2)), [NOT_MATH], **ax),
    "graph": lambda **ax: plot.graph(Tensor(1.0, name=NOT_MATH), **ax),
}


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("name", PLOTS)
def test_plot_uses_the_given_axes_and_literal_text_and_keeps_rc_params(name):
    figure, (ax, other) = plt.subplots(1, 2)
    style = dict(mpl.rcParams)
    assert PLOTS[name](ax=ax) is ax
    figure.savefig(BytesIO(), dpi=30)  # as a formula, the text would not parse
    assert any(NOT_MATH in text.get_text() for text in ax.findobj(Text))
    assert figure.axes == [ax, other] and not other.has_data() and len(plt.get_fignums()) == 1
    assert dict(mpl.rcParams) == style
    assert PLOTS[name]().figure is not figure


def score_corners(points):
    return -((points[:, None] - CORNERS) ** 2).sum(axis=2)


@pytest.mark.parametrize(
    ("model", "X", "y"),
    [
        (score_corners, CORNERS, [0, 1, 2]),
        (score_corners, Tensor(CORNERS), onehot([0, 1, 2], 3)),
        (score_corners, CORNERS, ["a", "b", "c"]),
        (lambda points: sigmoid(points[:, 1:]), CORNERS, [[0], [0], [1]]),
        (lambda points: points[:, 0] > 0.5, CORNERS, [0, 1, 0]),
        (KNeighborsClassifier(1), CORNERS, [8.0, -1.0, 3.0]),
        (KNeighborsClassifier(1), pd.DataFrame(CORNERS, columns=["u", "v"]), pd.Series(["z", "x", "y"])),
    ],
)
def test_each_point_lies_in_the_region_of_its_class(model, X, y):
    model = model.fit(X, y) if hasattr(model, "fit") else model
    ax = plot.decision_boundary(model, X, y, resolution=40, probabilities=False)
    left, right, bottom, top = ax.images[0].get_extent()
    columns, rows = ((CORNERS - [left, bottom]) / [right - left, top - bottom] * 40).astype(int).T
    colors = ax.collections[0].get_facecolors()[:, :3]
    np.testing.assert_allclose(1 - ax.images[0].get_array()[rows, columns], 0.3 * (1 - colors))
    assert len(np.unique(colors, axis=0)) == len(get_legend_texts(ax)) > 1


def test_history_draws_epochs_metrics_and_steps():
    run = History([4, 3, 2, 1], [3.5, 1.5], [3, 2], {"accuracy": [0.5, 0.7]})
    assert [line.get_xydata().tolist() for line in plot.history(run).lines] == [
        [[1, 3.5], [2, 1.5]],
        [[1, 3], [2, 2]],
    ]
    assert plot.history(run, "accuracy").lines[0].get_ydata().tolist() == [0.5, 0.7]
    ax = plot.history([Tensor(2.0, requires_grad=True), 1.0])
    assert ax.get_xlabel() == "step" and ax.lines[0].get_ydata().tolist() == [2, 1]


def test_activations_are_drawn_with_their_derivatives():
    ax = plot.activations([tanh, step, lambda x: x > 0])
    x = ax.lines[0].get_xdata()
    expected = [np.tanh(x), np.cosh(x) ** -2, x > 0, 0 * x, x > 0, 0 * x]
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], expected)
    assert get_legend_texts(ax)[:2] == ["tanh", "step"]


def test_confusion_matrix_counts_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=(50, 4)), rng.integers(3, size=50)
    expected = metrics.confusion_matrix(labels, scores.argmax(axis=1))
    names = np.array(["d", "a", "c", "b"])
    for predicted, actual in [
        (scores, labels),
        (scores, names[labels]),
        (scores.argmax(1), onehot(labels, 4)),
    ]:
        ax = plot.confusion_matrix(predicted, actual, classes=names)
        np.testing.assert_array_equal(ax.images[0].get_array(), expected)
        assert [label.get_text() for label in ax.get_yticklabels()] == names.tolist()
    assert {text.get_position()[::-1]: int(text.get_text()) for text in ax.texts} == {
        (row, column): expected[row, column] for row, column in np.argwhere(expected)
    }


@pytest.mark.parametrize(
    ("shape", "drawn"),
    [
        ((5, 16), (4, 4)),
        ((5, 2, 4), (2, 4)),
        ((5, 1, 2, 4), (2, 4)),
        ((5, 3, 2, 4), (2, 4, 3)),
        ((5, 2, 4, 3), (2, 4, 3)),
    ],
)
def test_image_grid_takes_the_usual_layouts_and_marks_mistakes(shape, drawn):
    images = np.arange(np.prod(shape)).reshape(shape)
    ax = plot.image_grid(images, onehot([0, 1, 1, 0, 0], 2), [0, 0, 1, 1, 1], classes=["a", "b"], limit=3)
    assert [image.get_array().shape for image in ax.images] == [drawn] * 3
    assert [text.get_text() for text in ax.texts] == ["a", "b", "true: a", "b"]
    assert [text.get_color() == "tab:red" for text in ax.texts] == [False, True, True, False]


def test_image_grid_needs_no_captions():
    assert not plot.image_grid(np.zeros((2, 4))).texts


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.decision_boundary(Dense(2, 2), CORNERS.T), r"pass X\.T"),
        (lambda: plot.decision_boundary(Dense(2, 2), [[0, 1], [np.nan, 1]]), "NaN.*row 1"),
        (lambda: plot.decision_boundary(Dense(2, 2), CORNERS, [0, 1]), "3 in X and 2 in y"),
        (lambda: plot.decision_boundary(lambda x: 5 * x[:, :1], CORNERS), "Apply sigmoid"),
        (lambda: plot.decision_boundary(Dense(2, 2), CORNERS, [0, 1, 2]), "scores for 2 classes"),
        (lambda: plot.history(History(epoch_loss=[1]), "accuracy"), "no metrics, not 'accuracy'"),
        (lambda: plot.history([]), "empty"),
        (lambda: plot.activations(np.sum), "elementwise"),
        (lambda: plot.confusion_matrix(["a"], ["b"], classes=["a"]), "'b' is not among"),
        (lambda: plot.confusion_matrix([0, 1], [0, np.nan]), "NaN in row 1"),
        (lambda: plot.confusion_matrix(range(500), range(500)), "200 classes"),
        (lambda: plot.image_grid(np.ones((2, 5))), r"shape \(2, 5\)"),
    ],
)
def test_invalid_input_raises_and_opens_no_figure(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
    assert not plt.get_fignums()
