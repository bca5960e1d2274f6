"""Validation inside a multi-epoch launch, compared with validation from Python."""

import itertools
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import tinygrad_nn as nn
from tinygrad_nn import compiler
from tinygrad_nn.training import validation as validation_module
from tinygrad_nn.training.early_stopping import EarlyStopping
from tinygrad_nn.training.steps import StepRunner

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
Y = X[:, 0] * X[:, 1] + RNG.normal(size=60)


@pytest.fixture(autouse=True)
def compile_early(monkeypatch):
    monkeypatch.setattr(compiler.settings, "compile_seconds", 0)
    monkeypatch.setattr(compiler.settings, "compile_seconds_per_op", 0)
    monkeypatch.setattr(validation_module.settings, "max_launch_seconds", 100)


@contextmanager
def trace_calls(function, on_call):
    """Call `on_call(arguments)` on each entry to `function`."""

    def trace(frame, event, argument):
        if frame.f_code is function.__code__:
            on_call(dict(frame.f_locals))

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def train_model(seed, lr, **options):
    layers = nn.Dense(3, 9, nn.tanh, dtype=float, rng=seed), nn.Dense(9, 1, dtype=float, rng=seed)
    model = nn.Sequential(layers[0], nn.Dropout(0.2, rng=seed), layers[1])
    optimizer = nn.Adam(model.parameters(), lr)
    history = nn.train(model, nn.MSELoss(), (X, Y), optimizer, rng=seed, backend="native", **options)
    return history, [optimizer.steps, *[p.numpy() for p in model.parameters()]]


@settings(max_examples=15, deadline=None)
@given(
    st.integers(0, 99),
    st.sampled_from([0.05, lambda step: 0.1 / (1 + step / 20)]),
    st.sampled_from([None, 16, 20]),
    st.sampled_from([None, 1, 4, 9]),
    st.sampled_from([1 / 3, (X[:20] + 0.5, Y[:20])]),
)
def test_in_launch_validation_equals_python_validation(seed, lr, batch_size, patience, validation):
    options = {"epochs": 40, "batch_size": batch_size, "patience": patience, "validation": validation}
    history, state = train_model(seed, lr, **options)
    expected, expected_state = train_model(seed, lr, **options, callbacks=[lambda history: None])
    assert (history.loss, history.epoch_loss) == (expected.loss, expected.epoch_loss)
    np.testing.assert_allclose(history.val_loss, expected.val_loss, rtol=1e-12)
    np.testing.assert_equal(state, expected_state)


def test_best_epoch_inside_a_launch_is_restored_by_replay():
    calls = []
    w = nn.Tensor(0.0, requires_grad=True)  # goes 1, 2, 3, ..., and is best at 13

    def cost(x):
        return (x[:, 0] * (w - 13) ** 2 - x[:, 1] * w).mean()

    optimizer, data, validation_x = nn.SGD([w], 1.0), np.array([[0.0, 1.0]]), np.array([[1.0, 0.0]])
    options = {"epochs": 99, "validation": (validation_x,), "patience": 10, "backend": "native"}
    with trace_calls(EarlyStopping.save_best, calls.append):
        history = nn.train(cost, None, (data,), optimizer, **options)
    assert history.val_loss == [(epoch - 13.0) ** 2 for epoch in range(1, 24)]
    assert (w.item(), optimizer.steps) == (13, 13) and calls[-1]["start"] is not None


@pytest.mark.parametrize("options", [{"callbacks": [lambda history: None]}, {"metrics": [lambda p, y: 0]}])
def test_sparse_validation_data_over_many_epochs(options):
    def get_val_loss(x):
        model = nn.Dense(3, 1, dtype=float, rng=0)
        optimizer = nn.SGD(model.parameters(), 0.01)
        settings = options | {"epochs": 300, "validation": 0.2, "rng": 0}
        return nn.train(model, nn.MSELoss(), (x, Y), optimizer, **settings).val_loss

    np.testing.assert_allclose(get_val_loss(sparse.csr_array(X)), get_val_loss(X))


@pytest.mark.parametrize("options", [{}, {"validation": 0.2}, {"validation": 0.2, "patience": 50}])
def test_a_run_that_diverges_has_shuffled_only_for_the_epochs_that_it_began(options):
    def get_retry_losses(**extra_options):
        model, loss = nn.Dense(3, 1, dtype=float, rng=0), nn.MSELoss()
        optimizer = nn.SGD(model.parameters(), lambda step: 0.01 if step < 70 else 1e200)
        settings = options | extra_options | {"batch_size": 16, "rng": 0, "backend": "native"}
        with pytest.raises(FloatingPointError):
            nn.train(model, loss, (X, Y), optimizer, epochs=99, **settings)
        model.weight.data, optimizer.lr = np.zeros((1, 3)), 0.01
        model.bias.data = np.zeros(1)
        return nn.train(model, loss, (X, Y), optimizer, epochs=2, **settings).loss

    assert get_retry_losses() == get_retry_losses(callbacks=[lambda history: None])


@pytest.mark.parametrize(
    ("method", "call_number"), [(EarlyStopping.record_loss, 20), (StepRunner.record_epochs, 3)]
)
def test_interrupt_while_recording_leaves_history_consistent_with_weights(method, call_number):
    counter = itertools.count(1)

    def interrupt(arguments):
        if next(counter) == call_number:
            raise KeyboardInterrupt

    model = nn.Dense(3, 1, dtype=float, rng=0)
    optimizer, options = nn.SGD(model.parameters(), 1e-3), {"validation": (X, Y), "patience": 50}
    with pytest.raises(KeyboardInterrupt) as caught, trace_calls(method, interrupt):
        nn.train(model, nn.MSELoss(), (X, Y), optimizer, epochs=99, backend="native", **options)
    history = caught.value.history
    assert len(history.loss) >= len(history.epoch_loss) == len(history.val_loss)
    assert optimizer.steps == np.argmin(history.val_loss) + 1
