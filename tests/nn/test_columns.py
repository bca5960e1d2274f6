import numpy as np
import pandas as pd
import pytest

from tinygrad_nn import SGD, Dense, MSELoss, Sequential, sigmoid, tanh, train


@pytest.fixture
def frame():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(8, 2)), columns=["a", "b"])


@pytest.fixture
def model(frame):
    model = Sequential(Dense(2, 3, tanh, rng=0), Dense(3, 1, rng=1))
    train(model, MSELoss(), (frame, np.ones(8)), SGD(model.parameters()), epochs=1)
    return model


@pytest.mark.parametrize(
    "derive",
    [lambda model: model[:-1], lambda model: Sequential(model, sigmoid), lambda model: Sequential(model[:1])],
    ids=["slice", "wrapped", "wrapped slice"],
)
def test_a_model_that_starts_with_trained_layers_takes_columns_by_name(model, frame, derive):
    derived = derive(model)
    expected = derived.predict(frame.to_numpy())
    np.testing.assert_allclose(derived.predict(frame[["b", "a"]]), expected, atol=1e-6)
    np.testing.assert_allclose(derived(frame[["b", "a"]]).data, expected, atol=1e-6)


def test_a_later_slice_has_no_columns(model):
    assert model[1:].input_columns is None
    assert Sequential(tanh, model).input_columns is None
