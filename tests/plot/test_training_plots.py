"""The plots of training: learning curves, probabilities, weights and `Film`."""

import tracemalloc
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot as plt
from PIL import Image
from sklearn.linear_model import LogisticRegression

from tinygrad_nn import (
    SGD,
    BCELoss,
    Conv2d,
    Dense,
    History,
    Module,
    MSELoss,
    Sequential,
    plot,
    relu,
    sigmoid,
    softmax,
    tanh,
    train,
)

X, y = np.array([[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]]), [0, 0, 1, 1]


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_runs_share_axes_and_validation_has_its_runs_colour():
    first = History([4, 3, 2, 1], [3.5, 1.5], [3, 2], {"accuracy": [0.5, 0.7]})
    ax = plot.history({"a": first, "b": History(epoch_loss=[5, 4, 3])})
    assert [line.get_ydata().tolist() for line in ax.lines] == [[3.5, 1.5], [3, 2], [5, 4, 3]]
    a, validation, b = (tuple(line.get_color()) for line in ax.lines)
    assert a == validation != b and ax.lines[1].get_linestyle() == "--"
    assert get_legend_texts(ax) == ["a", "b", "validation"] and ax.get_xlabel() == "epoch"
    ax = plot.history({"a": first, "own loop": [9, 8]})
    assert ax.get_xlabel() == "step" and ax.lines[1].get_xdata().tolist() == [2, 4]
    assert plot.history({"a": first, "b": [1]}, "accuracy").lines[0].get_ydata().tolist() == [0.5, 0.7]


def test_a_diverged_run_leaves_the_others_readable():
    ax = plot.history({"good": [1, 0.5, 0.1], "bad": [1, 5, 1e30, 1e308, np.inf]})
    assert get_legend_texts(ax) == ["good", "bad (diverged)"] and ax.get_yscale() == "log"
    assert ax.get_ylim()[1] == 10 and ax.lines[-1].get_xydata().tolist() == [[3, 10]]


def test_divergence_in_an_unfinished_epoch_is_drawn():
    ax = plot.history(History([3, 3, 2, 2, 1e20], [3, 2]))
    assert ax.lines[0].get_ydata().tolist() == [3, 2, 1e20] and get_legend_texts(ax) == [
        "training (diverged)"
    ]


@pytest.mark.parametrize(("lr", "batch_size"), [(5, None), (5, 1), (1e9, 1)])
def test_the_history_of_an_overflow_can_be_drawn(lr, batch_size):
    model = Dense(2, 1)
    with pytest.raises(FloatingPointError) as caught:
        train(model, MSELoss(), (X, y), SGD(model.parameters(), lr), epochs=200, batch_size=batch_size)
    ax = plot.history(caught.value.history)
    assert get_legend_texts(ax) == ["training (diverged)"] and np.nanmax(ax.lines[0].get_ydata()) > 1e9


@settings(max_examples=12)
@given(st.lists(st.lists(st.floats(), min_size=1, max_size=6), min_size=1, max_size=3), st.booleans())
def test_any_losses_can_be_drawn(curves, by_epoch):
    runs = {k: History(c, c[:-1], c[1:]) if by_epoch else c for k, c in enumerate(curves)}
    plot.history(runs if len(runs) > 1 else runs[0]).figure.savefig(BytesIO(), dpi=20)
    plt.close("all")


@pytest.mark.parametrize(
    "model",
    [
        lambda points: sigmoid(3 * points[:, :1]),
        lambda points: softmax(points[:, :1] * [0, 3]),
        LogisticRegression(),
    ],
)
def test_opacity_increases_with_the_probability(model):
    model = model.fit(X, y) if hasattr(model, "fit") else model
    opacity = 1 - plot.decision_boundary(model, X, y, resolution=10).images[0].get_array()[0].min(axis=1)
    assert (np.diff(opacity[:5]) < 0).all() and (np.diff(opacity[5:]) > 0).all()


def test_nonfinite_outputs_are_grey():
    ax = plot.decision_boundary(lambda points: np.where(points[:, :1] > 0, np.nan, 0.2), X, y, resolution=2)
    left, right = ax.images[0].get_array()[0]
    assert np.ptp(right) == 0 < np.ptp(left)


def test_a_model_trained_on_a_frame_is_drawn_in_the_frames_order():
    model, frame = Dense(2, 1, sigmoid), pd.DataFrame(X, columns=["u", "v"])
    train(model, BCELoss(), (frame, y), SGD(model.parameters()), epochs=2)
    assert plot.decision_boundary(model, frame, y, resolution=4).get_xlabel() == "u"


def test_signed_images_are_white_at_zero_red_above_and_blue_below():
    ax = plot.image_grid([[[-1.0, 0.0, 4.0]]])
    below, zero, above = ax.images[0].to_rgba(ax.images[0].get_array())[0, :, :3]
    assert zero.min() > 0.95 and below[2] > below[0] and above[0] > above[2] and above.sum() < below.sum()
    assert [text.get_text() for text in ax.texts] == ["-4", "0", "4"]
    assert plot.image_grid([[[-1.0, 4.0]]], signed=False).images[0].get_array().tolist() == [[0, 1]]
    assert plot.image_grid(np.zeros((1, 4)), signed=True).images[0].get_array().min() == 0.5


def test_each_edge_has_the_sign_and_magnitude_of_its_weight():
    model = Sequential(Dense(2, 3), relu, Dense(3, 40, tanh))
    ax = plot.network(model, limit=5)
    edges, drawn_weights = ax.collections[0], np.zeros((3, 2))
    for (start, end), color, width in zip(
        edges.get_segments(), edges.get_colors(), edges.get_linewidths(), strict=True
    ):
        drawn_weights[round(1 - end[1]), round(0.5 - start[1])] = np.sign(color[0] - color[2]) * (width - 0.3)
    np.testing.assert_allclose(
        drawn_weights / drawn_weights.max(), model[0].weight.data / model[0].weight.data.max(), 1e-5
    )
    assert [label.get_text() for label in ax.get_xticklabels()] == [
        "2 inputs",
        "3 units\nrelu",
        "40 units\ntanh",
    ]
    assert len(ax.collections[1].get_segments()) == 15 and ax.texts[0].get_text() == "35 more"


class ReversedAttributes(Module):
    def __init__(self, width):
        self.output, self.hidden = Dense(width, 2, sigmoid), Dense(2, width, tanh)
        self.call_count = 0

    def forward(self, x):
        self.call_count += 1
        return self.output(self.hidden(x))


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("width", [2, 3])
def test_network_draws_layers_in_call_order_and_leaves_the_model_unchanged(width, is_frozen):
    model = ReversedAttributes(width).freeze(is_frozen)
    captions = [label.get_text() for label in plot.network(model).get_xticklabels()]
    assert captions == ["2 inputs", f"{width} units\ntanh", "2 units\nsigmoid"]
    assert model.call_count == 0 and model.training


def test_network_uses_attribute_order_for_a_model_without_forward():
    model = Module()
    model.first, model.second = Dense(2, 3), Dense(3, 2)
    assert [label.get_text() for label in plot.network(model).get_xticklabels()][1] == "3 units"


def test_graph_names_the_layer_of_each_weight():
    model = Sequential(Dense(2, 3), relu, Dense(3, 1))
    assert plot.to_dot(model(X)).count(r"\nlayer 2 of 2\n") == 3
    dot = plot.to_dot(model(X), model=model)
    assert r"dense\nlayer 2: Dense(3, 1)\n" in dot and r"bias\nlayer 0\nshape (3,)" in dot


def test_the_film_is_bounded_and_runs_from_the_first_model_to_the_last(tmp_path):
    model = Dense(2, 1, sigmoid)
    model.weight.data = [[-3, 0]]  # wrong everywhere
    film = plot.Film(model, X, y, frames=4)
    for validation in None, (X, y):
        train(
            model,
            BCELoss(),
            (X, y),
            SGD(model.parameters(), 1),
            epochs=21,
            validation=validation,
            callbacks=[film],
        )
    film.save(tmp_path / "film.gif")
    with Image.open(tmp_path / "film.gif") as gif:
        assert gif.n_frames == len(film) == 4
        first = gif.convert("RGB").getpixel((70, 130))
        gif.seek(3)
        last = gif.convert("RGB").getpixel((70, 130))
    assert first[0] > first[2] and last[2] > last[0]  # the left side turns from orange to blue
    assert not plt.get_fignums()


def test_a_long_film_keeps_few_frames():
    film, run = plot.Film(lambda points: points[:, 0] > 0, X, frames=6), History()
    tracemalloc.start()
    for _ in range(20_000):
        film(run)
        assert len(film) <= 6
    traced_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(film) >= 3 and traced_bytes < 1e6


def test_a_run_that_diverges_can_be_filmed():
    model = Sequential(Dense(2, 8, relu), Dense(8, 8, relu), Dense(8, 1, sigmoid))
    film = plot.Film(model, X, y, frames=3)
    with pytest.raises(FloatingPointError):
        train(model, BCELoss(), (X, y), SGD(model.parameters(), 1e20), epochs=50, callbacks=[film])
    assert film._repr_html_().startswith('<img src="data:image/gif;base64,R0lGOD')


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.history([History([1]), History([2])]), "pass a dict"),
        (lambda: plot.history({}), "empty"),
        (lambda: plot.network(relu), "must be a Module"),
        (lambda: plot.network(Sequential(Conv2d(1, 2, 3), Dense(2, 1))), "has 0.weight"),
        (lambda: plot.network(Sequential(Dense(2, 3), Dense(2, 1))), "does not feed"),
        (lambda: plot.Film(Dense(3, 1), np.ones((4, 3))), r"shape \(samples, 2\)"),
        (lambda: plot.Film(Dense(2, 2), X).save("film.gif"), "callbacks="),
        (lambda: plot.Film(Dense(2, 2), X).save("film.mp4"), "must end in .gif"),
    ],
)
def test_invalid_input_raises_and_creates_no_figure_or_file(draw, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        draw()
    assert not plt.get_fignums() and not list(tmp_path.iterdir())
