"""`diagnose` reports each injected fault, finds nothing in healthy networks, and changes nothing."""

import pickle
import re
import tracemalloc
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.datasets import load_digits, make_moons

from examples import (
    dates,
    digits,
    digits_by_hand,
    lenet,
    modern_digits,
    physics,
    planar,
    planar_held_out,
    transformer,
    vae,
)
from tinygrad_nn import (
    GRU,
    LSTM,
    SGD,
    Adam,
    BatchNorm,
    BCELoss,
    Conv1d,
    Conv2d,
    ConvTranspose2d,
    CrossEntropy,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    History,
    LayerNorm,
    MaxPool2d,
    Module,
    MSELoss,
    ReLU,
    Sequential,
    Tensor,
    diagnose,
    gelu,
    glorot_uniform,
    jit,
    leaky_relu,
    manual_seed,
    no_grad,
    normal,
    relu,
    sigmoid,
    silu,
    softmax,
    step,
    tanh,
    train,
    zeros,
)

BACKENDS = ["numpy", "native"] if find_spec("llvmlite") else ["numpy"]
X, y = make_moons(200, noise=0.1, random_state=0)
PIXELS, LABELS = load_digits(return_X_y=True)
IMAGES = (PIXELS / 16).astype(np.float32).reshape(-1, 1, 8, 8)


def get_finding_kinds(model, loss=None, data=(X, y)):
    text = " ".join(diagnose(model, loss or BCELoss(), data).findings)
    return set(re.findall("dead|saturated|vanishing|exploding|copies|unscaled", text))


def make_mlp(activation, depth=1, width=8, init=glorot_uniform):
    hidden = [Dense(width if k else 2, width, activation, init=init) for k in range(depth)]
    return Sequential(*hidden, Dense(width, 1, sigmoid, init=init))


class RawTensorModel(Module):
    """Samples in columns, and no layers."""

    def __init__(self, activation):
        rng, self.activation = np.random.default_rng(0), activation
        self.W1, self.W2 = (Tensor(glorot_uniform(shape, rng), True) for shape in [(8, 2), (1, 8)])
        self.bias = Tensor(np.zeros((8, 1)), True)

    def forward(self, x):
        return sigmoid(self.W2 @ self.activation(self.W1 @ x.T + self.bias)).T


class ConvModel(Module):
    def __init__(self, activation):
        self.head, self.conv, self.activation = Dense(8, 1), Conv2d(1, 8, 1), activation

    def forward(self, x):
        pooled = MaxPool2d((1, 2))(self.conv(x.reshape(-1, 1, 1, 2)))
        return sigmoid(self.head(Flatten()(self.activation(pooled))))


def make_model_in_style(style, activation):
    """A model with one hidden layer, and the bias that comes last before its activation."""
    if style == "raw tensors":
        return (model := RawTensorModel(activation)), model.bias
    if style == "convolution":
        return (model := ConvModel(activation)), model.conv.bias
    first, norm, last = Dense(2, 8), BatchNorm(8), Dense(8, 1, sigmoid)
    if style == "argument":
        first.activation = activation
        return Sequential(first, Dropout(0.5), last), first.bias
    if style == "normalised":
        return Sequential(first, norm, activation, last), norm.bias
    return (lambda x: last(activation(first(x)))), first.bias


@pytest.mark.parametrize("style", ["argument", "normalised", "function", "raw tensors", "convolution"])
@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (relu, {"dead"}),
        (ReLU(), {"dead"}),
        (gelu, {"dead"}),
        (silu, {"dead"}),
        (lambda z: np.maximum(z, 0), {"dead"}),
        (lambda z: z * (z > 0), {"dead"}),
        (leaky_relu, set()),
        (tanh, {"saturated"}),
        (sigmoid, {"saturated"}),
        (lambda z: 1 / (1 + np.exp(-z)), {"saturated"}),
    ],
)
def test_flat_units_are_found_however_the_model_is_written(style, activation, expected):
    model, bias = make_model_in_style(style, activation)
    assert get_finding_kinds(model) == set()
    bias.data -= 20
    assert get_finding_kinds(model) == expected


@pytest.mark.parametrize(
    ("build", "scale", "expected"),
    [
        (lambda: make_mlp(tanh, init=normal(100)), 1, "saturated"),
        (lambda: make_mlp(step), 1, "dead"),
        (lambda: make_mlp(tanh, init=zeros), 1, "copies"),
        (lambda: make_mlp(tanh, init=lambda shape, rng: np.full(shape, 0.5)), 1, "copies"),
        (lambda: make_mlp(tanh, 6, init=normal(0.01)), 1, "vanishing"),
        (lambda: make_mlp(sigmoid, 8), 1, "vanishing"),
        (lambda: make_mlp(relu, 6, 64, normal(1)), 1, "exploding"),
        (lambda: make_mlp(relu), 255, "unscaled"),
        (lambda: make_mlp(relu), [1, 1000], "unscaled"),
        (lambda: make_mlp(relu), 0.001, "unscaled"),
    ],
)
def test_each_injected_fault_gives_only_its_finding(build, scale, expected):
    assert get_finding_kinds(build(), data=(X * scale, y)) == {expected}


def test_excessive_learning_rate_is_reported_by_history_and_diagnosis():
    model, data = (
        Sequential(Dense(64, 20, relu), Dense(20, 15, relu), Dense(15, 10), softmax),
        (PIXELS, LABELS),
    )
    history = train(model, CrossEntropy(), data, SGD(model.parameters(), lr=1.0), epochs=100)
    assert "learnt nothing" in str(history) and "diagnose" in str(history)
    assert "dead" in get_finding_kinds(model, CrossEntropy(), data)


def make_textbook_case(hidden_std, output_std):
    """A tanh network on 30 standardised features, with 27 classes."""
    rng = np.random.default_rng(0)
    model = Sequential(Dense(30, 200, tanh, init=normal(hidden_std)), Dense(200, 27, init=normal(output_std)))
    return model, (rng.normal(size=(500, 30)), rng.integers(27, size=500))


@pytest.mark.parametrize(
    ("hidden_std", "output_std", "expected"),
    [(1, 1, {"saturated", "uniform"}), (1, 0.01, {"saturated"}), (0.2, 1, {"uniform"}), (0.2, 0.01, set())],
)
def test_standard_normal_weights_are_reported(hidden_std, output_std, expected):
    model, data = make_textbook_case(hidden_std, output_std)
    report = diagnose(model, CrossEntropy(from_logits=True), data)
    assert set(re.findall("saturated|uniform(?= guess)", " ".join(report.findings))) == expected
    assert ("the 3.3 of" in " ".join(report.findings)) == ("uniform" in expected)  # log(27)
    assert report.layers[0].saturation == pytest.approx(
        np.mean(abs(model[0].predict(data[0])) > 0.99), abs=1e-3
    )
    assert report.layers[1].saturation is None


def test_saturation_is_reported_for_a_regression_and_for_a_cost_function():
    model, (x, labels) = make_textbook_case(1, 0.01)
    assert get_finding_kinds(model, MSELoss(), (x, x[:, :27])) == {"saturated"}
    report = diagnose(lambda x, y: CrossEntropy(from_logits=True)(model(x), y), None, (x, labels))
    assert len(report.findings) == 1 and "activations of layer model.0" in report.findings[0]


@pytest.mark.parametrize(("activation", "loss"), [(sigmoid, BCELoss()), (None, BCELoss(from_logits=True))])
def test_large_output_bias_is_reported(activation, loss):
    model = Sequential(Dense(2, 8, tanh), Dense(8, 1, activation))
    model[1].bias.data += 10
    assert "far above the 0.693 of a uniform guess" in diagnose(model, loss, (X, y)).findings[0]


def test_default_weights_on_the_unscaled_digits_are_healthy():
    for seed in range(5):
        X, _, Y, _ = digits.split_digits(seed)
        assert diagnose(digits.fit(X, Y, seed, steps=1)[0], CrossEntropy(), (X, Y)).findings == []


def test_overflow_is_reported():
    assert "not finite" in diagnose(make_mlp(relu, 4, init=normal(1e15)), BCELoss(), (X, y)).findings[0]
    model = Sequential(Dense(2, 8, tanh), Dense(8, 1, relu))
    model[1].bias.data -= 10
    assert "flat there" in diagnose(model, MSELoss(), (X, y)).findings[0]


def test_input_scale_is_checked_at_the_first_layer():
    assert get_finding_kinds(Sequential(lambda x: x / 255, *make_mlp(relu)), data=(255 * X, y)) == set()
    assert get_finding_kinds(Sequential(BatchNorm(2), *make_mlp(relu)), data=(255 * X, y)) == set()
    assert get_finding_kinds(make_mlp(relu), data=(sparse.csr_array(255 * X), y)) == {"unscaled"}
    assert "feature 1" in diagnose(RawTensorModel(relu), BCELoss(), (X * [1, 999], y)).findings[0]
    words = Sequential(Embedding(900, 4), LSTM(4, 8, last=True), LayerNorm(8), Dense(8, 1, sigmoid))
    assert get_finding_kinds(words, data=(np.arange(800).reshape(200, 4), y)) == set()


@pytest.mark.parametrize("frozen", [1, 2])
def test_dead_units_are_found_in_and_before_a_frozen_layer(frozen):
    model = make_mlp(relu, 2)
    model[frozen].freeze()
    model[1].bias.data -= 20
    assert get_finding_kinds(model) == {"dead"}


def test_padding_mask_is_not_an_activation():
    embedding, conv, head = Embedding(5, 4), Conv1d(4, 8, 3, padding="same", activation=relu), Dense(8, 1)
    tokens, lengths = np.random.default_rng(0).integers(5, size=(200, 20)), np.full(200, 4)

    def model(tokens, lengths):
        return sigmoid(head(conv(embedding(tokens).mT, lengths).sum(axis=2) / 20))

    report = diagnose(model, BCELoss(), ((tokens, lengths), y))
    assert [row.activation for row in report.layers] == ["", "relu", "sigmoid"] and not report.findings


@pytest.mark.parametrize("backend", BACKENDS)
def test_encoder_decoder_rows_are_in_execution_order(backend):
    data = dates.make_dataset(*dates.generate_dates(16, np.random.default_rng(0)))
    model, loss = dates.EncoderDecoder(), CrossEntropy(from_logits=True)
    train(model, loss, data, SGD(model.parameters()), epochs=2, backend=backend)
    report = diagnose(model, loss, data)
    rows = [(row.name.partition(":")[0], row.activation) for row in report.layers]
    assert rows == [("embedding", ""), ("encoder", "relu"), ("decoder", ""), ("attention", ""), ("head", "")]
    assert not report.findings


def test_activation_belongs_to_the_convolution_and_not_to_a_broadcast_condition():
    conv, shift, head = Conv2d(1, 3, 1), Dense(2, 3), Conv2d(3, 1, 1)
    conv.bias.data = [-100, 10, 10]

    def model(images, condition):
        return head(relu(conv(images) + shift(condition)[:, :, None, None]))

    rows = diagnose(model, MSELoss(), ((IMAGES[:200], X), IMAGES[:200])).layers
    assert [(row.activation, row.dead) for row in rows] == [("relu", 1 / 3), ("", None), ("", None)]


def test_tied_output_layer_has_its_own_row():
    model, tokens = Sequential(Embedding(5, 4), Dense(4, 4, relu), Dense(4, 5)), np.arange(20) % 5
    model[2].weight.data = model[0].weight.data
    untied = diagnose(model, CrossEntropy(from_logits=True), (tokens, tokens)).layers
    model[2].weight = model[0].weight
    tied = diagnose(model, CrossEntropy(from_logits=True), (tokens, tokens)).layers
    assert [row._replace(gradient=0) for row in tied] == [row._replace(gradient=0) for row in untied]


@pytest.mark.parametrize("layer_class", [Conv2d, ConvTranspose2d])
@pytest.mark.parametrize(("groups", "expected"), [(1, ["4 of the 4"]), (2, ["4 of the 4"]), (4, [])])
def test_only_channels_of_one_group_can_be_copies(layer_class, groups, expected):
    layer, x = layer_class(4, 4, 1, groups=groups), np.random.default_rng(0).normal(size=(8, 4, 1, 1))
    output_axis = int(layer_class is ConvTranspose2d)
    layer.weight.data = np.broadcast_to(layer.weight.data.take([0], output_axis), layer.weight.shape)
    report = diagnose(Sequential(layer, Flatten(), Dense(4, 1)), MSELoss(), (x, np.ones(8)))
    assert [finding[:10] for finding in report.findings if "copies" in finding] == expected


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_report_does_not_depend_on_the_reduction(reduction):
    model, loss = make_mlp(tanh), BCELoss(reduction=reduction)
    assert diagnose(model, loss, (X, y)) == diagnose(model, BCELoss(), (X, y))
    assert loss.reduction == reduction


def test_unused_output_is_not_reported_as_vanishing_gradient():
    body, unused = make_mlp(tanh), Dense(8, 3)
    assert (
        get_finding_kinds(
            lambda x: (body(x), unused(body[0](x))), lambda outputs, y: BCELoss()(outputs[0], y)
        )
        == set()
    )


@pytest.mark.parametrize(
    ("width", "dead_count", "expected"),
    [(8, 2, set()), (8, 4, {"dead"}), (128, 64, set()), (128, 96, {"dead"})],
)
def test_dead_units_are_a_finding_when_too_few_are_left(width, dead_count, expected):
    model = make_mlp(relu, 1, width)
    model[0].bias.data[:dead_count] -= 20
    assert get_finding_kinds(model) == expected


def test_the_autoencoder_and_the_transformer_are_healthy():
    model, pixels = vae.VAE(8), IMAGES.reshape(-1, 64)
    assert_healthy_around_training(
        model, np.mean, (pixels,), Adam(model.parameters(), 0.002), epochs=20, batch_size=64
    )
    text = transformer.__doc__ * 5
    model, data = transformer.Transformer(len(set(text)), 16), transformer.windows(text, sorted(set(text)))
    assert_healthy_around_training(model, CrossEntropy(), data, Adam(model.parameters(), 0.01), epochs=3)


def test_a_frames_columns_are_taken_in_the_order_of_training():
    model, frame = make_mlp(relu), pd.DataFrame(X, columns=["u", "v"])
    train(model, BCELoss(), (frame, y), SGD(model.parameters()))
    assert diagnose(model, BCELoss(), (frame[["v", "u"]], y)) == diagnose(model, BCELoss(), (X, y))


def test_an_output_layer_may_start_at_zero():
    model = Sequential(Dense(2, 8, tanh), Dense(8, 2, init=zeros), softmax)
    assert get_finding_kinds(model, CrossEntropy()) == set()


@settings(max_examples=20)
@given(st.integers(0, 2**31), st.integers(5, 1500), st.floats(-2, 0))
def test_the_table_agrees_with_numpy_and_backward(seed, rows, shift):
    rng = np.random.default_rng(seed)
    x, target = rng.normal(size=(rows, 3)), rng.normal(size=(rows, 1))
    model = Sequential(Dense(3, 6, relu, dtype=float, rng=rng), Dense(6, 1, dtype=float, rng=rng))
    model[0].bias.data += shift
    report = diagnose(model, MSELoss(), (x, target))
    z = x @ model[0].weight.data.T + shift
    cost = MSELoss()(model(x), target)
    cost.backward()
    first = report.layers[0]
    assert first.dead == np.mean((z <= 0).sum(axis=0) > 0.9 * rows) and first.saturated is None
    assert first.spread == pytest.approx(np.maximum(z, 0).std())
    assert first.gradient == pytest.approx(np.sqrt(np.mean(model[0].weight.grad ** 2)))
    error = model.predict(x) - target
    assert first.signal == pytest.approx(
        np.linalg.norm(error @ model[1].weight.data * (z > 0)) / np.linalg.norm(error)
    )
    assert (report.loss, report.rows) == (pytest.approx(cost.item()), rows)


def assert_healthy_around_training(model, loss, data, optimizer, **options):
    assert diagnose(model, loss, data).findings == []
    history = train(model, loss, data, optimizer, **options)
    assert diagnose(model, loss, data).findings == [] and "diagnose" not in str(history)


def test_the_planar_networks_are_healthy():
    runs = [(data, 4) for data in planar.planar_sets()]
    for data, hidden in runs + [(planar.make_overlapping_blobs(), size) for size in planar.PUBLISHED_BY_SIZE]:
        model = planar.build_tanh_network(hidden)
        assert_healthy_around_training(model, BCELoss(), data, SGD(model.parameters(), lr=1.2), epochs=10_000)
    for name in "ridge 0.001", "lasso 0.001":
        model, _ = planar_held_out.fit(20, 10_000, **planar_held_out.TRAINING_VARIANTS[name])
        assert get_finding_kinds(model, data=planar.make_overlapping_blobs()) == set()


@pytest.mark.parametrize(("activation", "depth"), [(tanh, 6), (relu, 1), (leaky_relu, 1), (sigmoid, 1)])
def test_the_networks_for_activations_and_initial_weights_are_healthy(activation, depth):
    model = make_mlp(activation, depth)
    assert_healthy_around_training(model, BCELoss(), (X, y), SGD(model.parameters(), lr=0.5), epochs=300)


def test_the_digits_networks_are_healthy():
    X, _, Y, _ = digits.split_digits(0)
    assert get_finding_kinds(digits.fit(X, Y, 0)[0], CrossEntropy(), (X, Y)) == set()
    model, _ = modern_digits.fit(X / 16, Y.argmax(axis=1), modern_digits.Recipe(copies=5), 0)
    assert get_finding_kinds(model, CrossEntropy(), (X / 16, Y)) == set()
    params = digits_by_hand.make_initial_parameters(0)

    def cost(x, y):
        return digits_by_hand.cost(params, x.T, y.T)

    assert_healthy_around_training(cost, None, (X, Y), SGD(params, lr=0.1), epochs=300)
    assert [row.activation for row in diagnose(cost, None, (X, Y)).layers][:2] == ["maximum"] * 2


def test_the_other_examples_networks_are_healthy():
    model, images = lenet.lenet(), np.kron(IMAGES[:200], np.ones((4, 4), np.float32))[..., 2:-2, 2:-2]
    assert_healthy_around_training(
        model, CrossEntropy(), (images, LABELS[:200]), Adam(model.parameters()), epochs=3
    )
    model = Sequential(GRU(8, 32, last=True), Dense(32, 10), softmax)
    assert_healthy_around_training(
        model, CrossEntropy(), (IMAGES[:, 0], LABELS), Adam(model.parameters(), 0.01), epochs=8
    )
    model, x = Sequential(Dense(1, 16, tanh), Dense(16, 1)), np.linspace(-3, 3, 200)[:, None]
    assert_healthy_around_training(
        model, MSELoss(), (x, 2 * np.sin(2 * x) + x), Adam(model.parameters(), 0.02), epochs=500
    )
    u, times = physics.Position(16), np.linspace(0, 4, 64, dtype=np.float32)[:, None]
    assert_healthy_around_training(
        lambda t: physics.violation(u, t), None, (times,), Adam(u.parameters(), 0.02), epochs=30
    )


class StatefulModel(Module):
    def __init__(self):
        self.inner = Sequential(Dense(2, 8), BatchNorm(8), relu, Dropout(0.5), Dense(8, 1, sigmoid))
        self.rng, self.calls = np.random.default_rng(0), 0

    def forward(self, x):
        self.calls += 1
        self.last_input = x + self.rng.normal(0, 0.1, x.shape)
        return self.inner(self.last_input)


@pytest.mark.parametrize("mode", ["train", "eval", "leave_in_eval"])
@pytest.mark.parametrize("target", [y, y + 5])
def test_state_is_restored_even_if_the_loss_raises(mode, target):
    model = StatefulModel()
    BCELoss()(model(X), y).backward()
    getattr(model, mode)()
    before = pickle.dumps(model)
    with no_grad():
        if target is y:
            assert diagnose(model, BCELoss(), (X, y)) == diagnose(model, BCELoss(), (X, y))
        else:
            with pytest.raises(ValueError):
                diagnose(model, BCELoss(), (X, target))
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("backend", BACKENDS)
def test_jitted_model_gives_the_same_diagnosis(backend):
    model = make_mlp(relu)
    model[0].bias.data -= 20
    compiled = jit(model, backend=backend)
    with no_grad():
        compiled(X)
    assert diagnose(compiled, BCELoss(), (X, y)) == diagnose(model, BCELoss(), (X, y))


@pytest.mark.parametrize("backend", BACKENDS)
def test_diagnose_in_a_callback_does_not_change_the_run(backend):
    def get_losses(is_enabled):
        manual_seed(0)
        model = StatefulModel().inner
        callbacks = [lambda history: is_enabled and diagnose(model, BCELoss(), (X, y))]
        optimizer = Adam(model.parameters())
        options = {"epochs": 4, "batch_size": 50, "callbacks": callbacks, "backend": backend}
        return train(model, BCELoss(), (X, y), optimizer, **options).loss

    assert get_losses(True) == get_losses(False)


def test_memory_does_not_grow_with_the_data():
    model, data = make_mlp(relu, 2, 128), (np.tile(X, (5000, 1)), np.tile(y, 5000))
    tracemalloc.start()
    report = diagnose(model, BCELoss(), data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.rows == 4096 and peak < 12e6  # one layer's outputs for all the samples would take 512e6
    assert diagnose(model, BCELoss(), [(X, y)] * 100).rows < 4200


def test_report_names_layers_and_escapes_html():
    model = Module()
    model.parts = {"<b>": Dense(2, 4, relu, init=zeros), "out": Dense(4, 1, sigmoid)}
    report = diagnose(lambda x: model.parts["out"](model.parts["<b>"](x)), BCELoss(), (X, y))
    assert re.search(r"parts.<b>: Dense\(2, 4, relu\) +relu +0 +100% +- ", str(report))
    assert "<b>" not in report._repr_html_() and report._repr_html_().count("<li>") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: (make_mlp(relu), (X, y), BCELoss()), "argument order is"),
        (lambda: (make_mlp(relu), BCELoss, (X, y)), "instances"),
        (lambda: (make_mlp(relu), BCELoss(), X), "tuple of arrays"),
        (lambda: (make_mlp(relu), BCELoss(), [X, y]), "tuple of arrays"),
        (lambda: (make_mlp(relu), BCELoss(), []), "no batches"),
        (lambda: (make_mlp(relu), BCELoss(), iter([(X, y)])), "be consumed"),
        (lambda: (make_mlp(relu).freeze(), BCELoss(), (X, y)), "freeze"),
        (lambda: (make_mlp(relu), lambda p, y: p, (X, y)), "one number"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        diagnose(*arguments())


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([0.5] * 50, ["learnt"]),
        ([0.4, 900, 30] + [0.45] * 50, ["learnt"]),
        ([9, 5] + [np.log(10)] * 50, ["learnt"]),
        (np.geomspace(1, 1e308, 50), ["diverged"]),
        (np.linspace(0.7, 5, 50), ["diverged"]),
        ([1] * 20 + [np.nan], ["diverged"]),
        ([1, 1e3, 1e9], ["diverged"]),
        (np.linspace(0.7, 0.6, 50), []),
        (np.linspace(-1, -2, 50), []),
        ([0.01, 5, 4, 3] + [0.05, 0.5] * 50, []),  # a first batch with a low loss by chance
        ([0.0] * 50, []),
        ([0.5] * 3, []),
    ],
)
def test_history_repr_tells_a_diverged_run_from_a_stalled_one(losses, expected):
    assert re.findall("learnt|diverged", repr(History(loss=list(losses)))) == expected


@pytest.mark.parametrize(("lr", "expected"), [(1e-7, ["learnt"]), (0.1, []), (0.8, ["diverged"])])
def test_history_of_a_linear_regression_at_three_learning_rates(lr, expected):
    model = Dense(2, 1)
    history = train(model, MSELoss(), (X, y), SGD(model.parameters(), lr=lr), epochs=30)
    assert re.findall("learnt|diverged", repr(history)) == expected
