"""The engine agrees with the chain rule applied by hand."""

import numpy as np
import pytest
from hypothesis import given, settings

from tests import hand_derived
from tinygrad_nn import BCELoss, Dense, Sequential, Tensor, gradient, sigmoid, tanh


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9, strict=True)


def compute_explicit_cost(Z2, Y):
    A2 = 1 / (1 + np.exp(-Z2))
    return -np.mean(Y * np.log(A2) + (1 - Y) * np.log(1 - A2))


def compute_builtin_cost(Z2, Y):
    return BCELoss()(sigmoid(Z2), Y)


@pytest.mark.parametrize("cost_function", [compute_explicit_cost, compute_builtin_cost])
@settings(max_examples=50)
@given(hand_derived.problems())
def test_raw_tensors_with_samples_in_columns(cost_function, problem):
    X, Y, values = problem
    p = {name: Tensor(value, requires_grad=True) for name, value in values.items()}

    def compute_cost():
        return cost_function(p["W2"] @ np.tanh(p["W1"] @ X + p["b1"]) + p["b2"], Y)

    grads = gradient(compute_cost, p.values())
    compute_cost().backward()

    assert_close(compute_cost().item(), hand_derived.cost(*problem))
    for name, expected in hand_derived.gradients(*problem).items():
        assert_close(p[name].grad, expected)
        assert_close(grads[p[name]], expected)


@settings(max_examples=50)
@given(hand_derived.problems())
def test_layers_with_samples_in_rows(problem):
    X, Y, values = problem
    hidden, features = values["W1"].shape
    model = Sequential(
        Dense(features, hidden, tanh, dtype=np.float64), Dense(hidden, 1, sigmoid, dtype=np.float64)
    )
    p = {"W1": model[0].weight, "b1": model[0].bias, "W2": model[1].weight, "b2": model[1].bias}
    for name, parameter in p.items():
        parameter.data = values[name].reshape(parameter.shape)

    cost = BCELoss()(model(X.T), Y.T)
    cost.backward()

    assert_close(cost.item(), hand_derived.cost(*problem))
    for name, expected in hand_derived.gradients(*problem).items():
        assert_close(p[name].grad, expected.reshape(p[name].shape))
