"""Any label gives well-formed SVG and DOT."""

from io import BytesIO
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tinygrad_nn import Dense, History, Module, Tensor, plot, sigmoid

LABEL, ESCAPED = "a\0\x1b\x7f\ufffe\ud800<b", r"a\x00\x1b\x7f\ufffe\ud800<b"
POINTS = [[0.0, 0.0], [1.0, 1.0]]


def activation(x):
    return sigmoid(x)


activation.__name__ = LABEL


def draw_graph_with_layer_name():
    model = Module()
    model.layers = {LABEL: Dense(2, 1)}
    return plot.graph(model.layers[LABEL](POINTS), model=model)


PLOTS = {
    "boundary classes": lambda: plot.decision_boundary(Dense(2, 2), POINTS, classes=[LABEL, "b"]),
    "boundary columns": lambda: plot.decision_boundary(
        Dense(2, 2), pd.DataFrame(POINTS, columns=pd.Index([LABEL, "b"], object))
    ),
    "confusion matrix": lambda: plot.confusion_matrix([LABEL], [LABEL]),
    "image grid": lambda: plot.image_grid(np.ones((1, 4)), ["b"], [LABEL]),
    "run name": lambda: plot.history({LABEL: [2.0, 1.0]}),
    "metric name": lambda: plot.history(History(metrics={LABEL: [1.0]}), LABEL),
    "activations": lambda: plot.activations(activation),
    "network": lambda: plot.network(Dense(2, 1, activation)),
    "tensor name": lambda: plot.graph(Tensor(1.0, name=LABEL)),
    "layer name": draw_graph_with_layer_name,
}


@pytest.mark.parametrize("name", PLOTS)
def test_control_characters_are_escaped_in_svg(name):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        PLOTS[name]().figure.savefig(file := BytesIO(), format="svg")
    assert ESCAPED in "".join(ElementTree.fromstring(file.getvalue()).itertext())


@given(st.text(st.characters(categories=["Cc", "Cs", "Ll"]), min_size=1))
def test_dot_text_has_no_control_characters(name):
    assert plot.to_dot(Tensor(1.0, name=name)).replace("\n", "").isprintable()


def test_pyarrow_column_names_label_the_axes():
    table, model = pytest.importorskip("pyarrow").table({"a": [0.0, 1.0], "b": [0.0, 1.0]}), Dense(2, 2)
    model.input_columns = ("b", "a")
    ax = plot.decision_boundary(model, table, resolution=4)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("a", "b")
