import re
from itertools import combinations

import numpy as np
import pytest
from matplotlib import pyplot as plt
from matplotlib.patches import FancyBboxPatch, PathPatch
from scipy import sparse

from tinygrad_nn import (
    GRU,
    BCELoss,
    CrossEntropy,
    Dense,
    MultiheadAttention,
    Sequential,
    Tensor,
    l2_penalty,
    plot,
    primitive,
    relu,
    scan,
    sigmoid,
    softmax,
)


def parse_labels(tensor, **options):
    """The lines of each box, by its title."""
    boxes = [
        label.split("\\n") for label in re.findall(r'label="(.*)", fill', plot.to_dot(tensor, **options))
    ]
    return {title: lines for title, *lines in boxes}


def parse_edges(tensor):
    dot = plot.to_dot(tensor)
    titles = dict(re.findall(r'(n\d+) \[label="(.*?)\\n', dot))
    return sorted((titles[a], titles[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", dot))


def make_parameter(value, name):
    return Tensor(value, requires_grad=True, name=name)


def test_graph_has_one_box_for_each_call():
    model = Sequential(Dense(3, 5, relu, bias=False), softmax)
    assert parse_edges(
        CrossEntropy()(model(Tensor(np.ones((2, 3)), name="X")), Tensor([0, 1], name="y"))
    ) == [
        ("X", "dense"),
        ("dense", "relu"),
        ("relu", "softmax"),
        ("softmax", "CrossEntropy"),
        ("weight", "dense"),
        ("y", "CrossEntropy"),
    ]


def test_values_and_gradients_follow_the_chain_rule_and_grad_is_unchanged():
    x = make_parameter(3.0, "x")
    square = x * x
    square.name = "s"
    cost = 1 - 2 * square
    boxes = parse_labels(cost)
    assert boxes["x"] == ["shape ()", "value 3", "grad -12"]
    assert boxes["s = multiply"] == ["shape ()", "value 9", "grad -2"]
    assert boxes["subtract(1, ·)"] == ["shape ()", "value -17", "grad 1"]
    assert parse_labels(cost, values=False, gradients=False)["x"] == ["shape ()"]
    assert x.grad is None


def test_large_tensors_show_a_norm_and_many_outputs_show_no_gradient():
    w = make_parameter(np.ones(9), "w")
    assert parse_labels((2 * w).sum())["w"] == ["shape (9,)", "grad norm 6"]
    assert parse_labels(2 * w)["w"] == ["shape (9,)"]


@pytest.mark.parametrize(("scale", "norm"), [(1e-30, "3e-30"), (-1e30, "3e+30")])
def test_vanishing_and_exploding_gradients_keep_their_size(scale, norm):
    w = make_parameter(np.ones(9, np.float32), "w")
    assert parse_labels((scale * w).sum())["w"][-1] == f"grad norm {norm}"


@pytest.mark.parametrize("also_used", [False, True])
def test_probabilities_that_a_loss_bypasses_show_their_gradient(also_used):
    p = sigmoid(make_parameter([0.0, 0.0], "z"))
    cost = BCELoss()(p[:1], [1])
    boxes = parse_labels(cost + p.sum() if also_used else cost)
    assert boxes["getitem(·, :1)"][-1] == "grad [-2]"
    assert boxes["sigmoid"][-1] == ("grad [-1 1]" if also_used else "grad [-2 0]")
    assert boxes["z"][-1] == ("grad [-0.25 0.25]" if also_used else "grad [-0.5 0]")


def test_softmax_under_cross_entropy_has_the_gradient_of_a_hand_written_cost():
    z = make_parameter([[0.0, 0.0]], "z")
    p = softmax(z)
    assert parse_labels(CrossEntropy()(p, [0]) + p[0, 0])["softmax"][-1] == "grad [[-1 0]]"
    assert parse_labels(-np.log(p[0, 0] * 1))["softmax"][-1] == "grad [[-2 0]]"


def test_a_hidden_sigmoid_keeps_its_gradient():
    hidden = sigmoid(make_parameter(0.0, "z"))
    hidden.name = "h"
    assert (
        parse_labels(BCELoss()(sigmoid(2 * hidden), 0))["h = sigmoid"][-1]
        == f"grad {2 / (1 + np.exp(-1)):.3g}"
    )


def test_unusual_inputs_are_all_drawn():
    w = make_parameter([8.0], "w")
    assert "w" in parse_labels(l2_penalty(p for p in [w]))
    assert parse_edges(primitive(np.cbrt, lambda g, out, x: g / (3 * out**2))(w)) == [("w", "cbrt")]
    assert parse_labels(Dense(7, 2)(sparse.eye_array(7, format="csr")))["constant"] == ["shape (7, 7)"]
    assert parse_labels(Tensor(1.5)) == {"constant": ["shape ()", "value 1.5"]}


def test_dot_escapes_names():
    dot = plot.to_dot(make_parameter(1.0, 'a"]; b\\N &lt;\nc'))
    assert r'label="a\"]; b\\N &amp;lt; c\nshape' in dot


def test_graph_over_the_node_limit_is_rejected():
    x = make_parameter(1.0, "x")
    for count in range(1, 5001):
        if count == 101:
            with pytest.raises(ValueError, match=r"more than 100 nodes.*to_dot"):
                plot.graph(x)
            assert plot.to_dot(x).count("->") == 100
        x = -x
    with pytest.raises(ValueError, match="more than 5,000 nodes"):
        plot.to_dot(x)
    assert not plt.get_fignums()


def test_an_array_has_no_graph():
    with pytest.raises(TypeError, match="ndarray"):
        plot.graph(np.ones(2))


@pytest.mark.parametrize("inches", [None, (12, 4)])
def test_boxes_and_edges_do_not_overlap_in_a_random_graph(inches):
    rng = np.random.default_rng(0)
    pool = [make_parameter(rng.normal(size=size), f"p{size}") for size in (1, 1, 3)]
    for _ in range(8):
        pool.append(pool[-1] * pool[rng.integers(len(pool))] + pool[rng.integers(len(pool))])
    ax = plot.graph(pool[-1].sum(), ax=inches and plt.subplots(figsize=inches)[1])
    ax.figure.canvas.draw()
    boxes = [patch.get_window_extent() for patch in ax.patches if isinstance(patch, FancyBboxPatch)]
    assert len(boxes) >= 18
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    for text in ax.texts:
        extent = text.get_window_extent()
        assert any(box.padded(3).contains(*extent.p0) and box.padded(3).contains(*extent.p1) for box in boxes)
    for edge in (patch for patch in ax.patches if isinstance(patch, PathPatch)):
        path = edge.get_path().transformed(ax.transData)
        assert sum(path.intersects_bbox(box.padded(-0.5), filled=False) for box in boxes) <= 1  # its source


def test_attention_box_names_its_layer():
    model = Sequential(MultiheadAttention(4, 2))
    assert "layer 0: MultiheadAttention(4, 2)" in plot.to_dot(model(np.ones((1, 3, 4))), model=model)


@pytest.mark.parametrize("step_count", [3, 30])
def test_recurrent_layer_and_scan_are_one_box_each(step_count):
    layer, x = GRU(3, 4), np.ones((2, step_count, 3))
    weight_names = {name for name, _ in layer.named_parameters()}
    assert parse_labels(layer(x).sum()).keys() == {"sum", "GRU", "constant", *weight_names}
    assert "scan" in parse_labels(layer.unroll(x)[1].sum())
    w = Tensor(1.0, requires_grad=True, name="w")
    power, _ = scan(lambda carry, _: (carry * w, None), Tensor(1.0, name="start"), length=step_count)
    boxes = parse_labels(power)
    assert len(boxes) <= 3 and boxes["w"][-1] == f"grad {step_count}"
