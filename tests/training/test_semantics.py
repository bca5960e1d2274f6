"""The semantics of `train` and `predict`: weights, splits, named columns, modes and chunking."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_nn as nn
from tinygrad_nn import SGD, Dense, MSELoss, Sequential, Tensor, train

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(40, 3)), columns=["age", "mass", "height"])
TARGET = FRAME["age"].to_numpy()


@pytest.mark.parametrize("batch_size", [None, 32, 1])
@pytest.mark.parametrize("weighting", ["class", "sample", "stream"])
def test_weights_do_not_cancel_in_small_batches(backend, batch_size, weighting):
    y = (np.arange(800) % 100 == 0).astype(int)
    bias, size = Tensor(0.0, requires_grad=True), batch_size or 800
    loss = nn.BCELoss(class_weight=None if weighting == "sample" else [1, 99])
    data = (np.zeros(800), y, 1 + 98.0 * y)[: 3 if weighting == "sample" else 2]
    optimizer = SGD([bias], lr=1e-7)
    options = {"backend": backend, "batch_size": batch_size}
    if weighting == "stream":
        data = [(data[0][k : k + size], y[k : k + size]) for k in range(0, 800, size)]
        options["batch_size"] = None
        train(lambda x: nn.sigmoid(x + bias), loss, data * 2, optimizer, **options)
        # Cancelled weights would lower the bias by at least 0.36 * lr per step.
        assert abs(bias.item()) < 0.1 * 1e-7 * optimizer.steps
    else:
        train(lambda x: nn.sigmoid(x + bias), loss, data, optimizer, **options)
        assert (
            abs(bias.item()) < 1e-4 * 1e-7 * optimizer.steps
        )  # at probability 0.5 the epoch's gradients cancel


@pytest.mark.parametrize("kind", ["module", "new head", "function", "bare tensor"])
def test_a_second_run_holds_out_the_same_samples(kind):
    layer, w, recorded = Dense(1, 1), Tensor(1.0, requires_grad=True), []
    x = np.arange(50.0)[:, None]

    def record_targets(prediction, y):
        recorded.append(sorted(y.ravel()))
        return 0.0

    for rng in (None, None, 5):
        model = {"module": layer, "new head": Sequential(layer, Dense(1, 1)), "function": lambda x: layer(x)}
        params = [w] if kind == "bare tensor" else model.get(kind) if kind == "new head" else layer
        params = params if type(params) is list else params.parameters()
        function = model.get(kind, lambda x: w * x)
        train(
            function, MSELoss(), (x, x), SGD(params, lr=0), validation=0.2, metrics=[record_targets], rng=rng
        )
    assert recorded[1] == recorded[3] == recorded[5] and len(recorded[1]) == 10


def test_columns_are_matched_by_name(backend):
    model, shuffled = Dense(3, 1), FRAME[["mass", "height", "age"]]
    options = {"backend": backend, "validation": (shuffled, TARGET)}
    history = train(model, MSELoss(), (FRAME, TARGET), SGD(model.parameters()), epochs=3, **options)
    expected = model.predict(FRAME.to_numpy())
    assert history.val_loss[-1] == pytest.approx(np.mean((expected[:, 0] - TARGET) ** 2), rel=1e-5)
    assert_array_equal(model.predict(shuffled), expected)
    assert_array_equal(model(shuffled).data, expected)
    for data in ((shuffled, TARGET), [(FRAME, TARGET), (shuffled, TARGET)]):
        again = train(model, MSELoss(), data, SGD(model.parameters(), lr=0), backend=backend)
        assert_allclose(again.loss, history.val_loss[-1], rtol=1e-5)
    with pytest.raises(ValueError, match=r"lacks \['age'\] and also has \['year'\]"):
        model.predict(FRAME.rename(columns={"age": "year"}))


def test_training_mode_is_restored_after_a_callback_calls_eval(backend):
    model = Sequential(Dense(3, 2), nn.BatchNorm(2), Dense(2, 1))
    options = {"batch_size": 5, "epochs": 4, "callbacks": [lambda history: model.eval()], "backend": backend}
    train(model, MSELoss(), (FRAME, TARGET), SGD(model.parameters()), **options)
    assert model[1].num_batches_tracked.item() == 32


def test_train_clears_earlier_gradients(backend):
    model = Dense(3, 1)
    model(FRAME).sum().backward()
    train(model, MSELoss(), (FRAME, TARGET), SGD(model.parameters()), epochs=3, backend=backend)
    assert model.weight.grad is None


CROSS_SAMPLE_OPS = [
    lambda x: x - x.mean(axis=0),
    lambda x: x / x.max(),
    lambda x: np.cumsum(x, axis=0),
    lambda x: x / len(x),
    lambda x: x[::-1],
]


@pytest.mark.parametrize("mix", CROSS_SAMPLE_OPS)
def test_cross_sample_ops_disable_chunking(mix):
    x = np.random.default_rng(0).random((9000, 3)) * np.linspace(1, 2, 9000)[:, None]
    model = Sequential(mix, Dense(3, 1, dtype=np.float64))
    expected = model(x).numpy()
    assert_allclose(model.predict(x), expected, rtol=1e-12)
    history = train(model, MSELoss(), (x[:9], x[:9, 0]), SGD(model.parameters(), 0), validation=(x, x[:, 0]))
    assert history.val_loss == [pytest.approx(np.mean((expected - x[:, :1]) ** 2))]


def test_a_large_predict_is_compiled_and_names_a_bad_row(monkeypatch):
    compiled = []
    monkeypatch.setattr(nn.compiler.settings, "on_compile", compiled.append)
    model, x = Sequential(Dense(8, 30, nn.relu), Dense(30, 3, nn.softmax)), RNG.normal(size=(400_001, 8))
    assert_allclose(model.predict(x)[::997], model(x[::997]).data, atol=1e-6)
    assert_allclose(model.predict(x)[-5000:], model(x[-5000:]).data, atol=1e-6)  # the last two chunks overlap
    assert [compiler.latest is not None for compiler in compiled] == [True]
    x[150_000, 2] = np.nan
    with pytest.raises(ValueError, match="row 150000, column 2"):
        model.predict(x)


@pytest.mark.parametrize("error", [KeyboardInterrupt, FloatingPointError])
def test_a_run_that_is_stopped_keeps_its_best_epoch_and_its_history(backend, error):
    w = Tensor(0.0, requires_grad=True)  # goes 1, 2, 3, ..., and is best at 2

    def stop(history):
        if len(history.loss) == 5:
            raise error

    def cost(x):
        return np.where(x == 0, -w, abs(w - 2)).sum()

    options = {"validation": (np.ones(1),), "patience": 9, "callbacks": [stop], "backend": backend}
    with pytest.raises(error) as caught:
        train(cost, None, (np.zeros(1),), SGD([w], lr=1), epochs=9, **options)
    assert (w.item(), caught.value.history.val_loss) == (2, [1, 0, 1, 2, 3])


def test_validation_on_many_classes_takes_little_memory():
    model, x, y = Dense(2, 10_000), RNG.normal(size=(3000, 2)), RNG.integers(0, 10_000, 3000)
    loss, weights = nn.CrossEntropy(from_logits=True), np.arange(3000.0)
    tracemalloc.start()
    history = train(model, loss, (x[:8], y[:8]), SGD(model.parameters()), validation=(x, y, weights))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * 10_000 * 4 / 5
    assert history.val_loss == [pytest.approx(loss(model.predict(x), y, weights).item(), rel=1e-5)]


def test_a_class_as_the_model_raises():
    with pytest.raises(TypeError, match=r"the class Dense\. Pass an instance"):
        train(Dense, MSELoss(), (FRAME, TARGET), SGD(Dense(3, 1).parameters()))


def test_an_optimiser_prints_its_settings():
    assert repr(SGD(Dense(3, 2).parameters(), momentum=0.9)) == (
        "SGD(lr=0.1, momentum=0.9)  # 8 parameters, 0 steps taken"
    )


def test_an_exception_keeps_the_loss_of_every_completed_epoch(backend):
    def schedule(step):
        return 0.1 if step < 7 else -1.0

    model, x = nn.Dense(1, 1), np.ones((4, 1))
    optimizer = nn.SGD(model.parameters(), schedule)
    with pytest.raises(ValueError, match="lr must be") as caught:
        nn.train(model, nn.MSELoss(), (x, x), optimizer, epochs=5, batch_size=2, backend=backend)
    history = caught.value.history
    np.testing.assert_allclose(history.epoch_loss, np.reshape(history.loss[:6], (3, 2)).mean(axis=1))
    assert optimizer.steps == 7
