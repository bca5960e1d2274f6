import math

import numpy as np
import pytest

import tinygrad_nn as nn
from tinygrad_nn import Tensor, grad, gradcheck

FORMULAS = {
    nn.relu: lambda x: max(x, 0),
    nn.leaky_relu: lambda x: x if x > 0 else x / 100,
    nn.tanh: math.tanh,
    nn.sigmoid: lambda x: 1 / (1 + math.exp(-x)),
    nn.step: lambda x: float(x > 0),
    nn.softplus: lambda x: math.log1p(math.exp(x)),
    nn.gelu: lambda x: x * math.erfc(-x / math.sqrt(2)) / 2,
    nn.silu: lambda x: x / (1 + math.exp(-x)),
}
ALL = [*FORMULAS, nn.softmax, nn.log_softmax]


@pytest.mark.parametrize("function", FORMULAS)
def test_values_follow_the_formula(function):
    x = np.linspace(-12, 12, 49)
    np.testing.assert_allclose(function(x).data, [FORMULAS[function](v) for v in x], rtol=1e-11)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_follows_the_formula(axis, rng):
    x = rng.normal(size=(2, 3, 4))
    expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    np.testing.assert_allclose(nn.softmax(x, axis).data, expected, rtol=1e-12)
    np.testing.assert_allclose(nn.log_softmax(x, axis).data, np.log(expected), rtol=1e-12)


@pytest.mark.parametrize("function", ALL)
def test_first_and_second_derivatives(function, rng):
    x = rng.normal(0, 2, (2, 3))
    assert gradcheck(function, x)
    assert gradcheck(grad(lambda x: np.sum(function(x) ** 2)), x)


@pytest.mark.parametrize("function", ALL)
@pytest.mark.parametrize("size", [1000, 1e30])
def test_large_float32_inputs_give_finite_values_and_gradients(function, size):
    x = Tensor([-size, size], requires_grad=True, dtype=np.float32)
    y = function(x)
    y.backward([1, 1])
    assert y.dtype == x.grad.dtype == np.float32
    assert np.isfinite(y.data).all() and np.isfinite(x.grad).all()


def test_a_saturated_sigmoid_has_gradient_zero():
    x = Tensor([-1000, 1000], requires_grad=True, dtype=np.float32)
    y = nn.sigmoid(x)
    y.sum().backward()
    assert y.data.tolist() == [0, 1]
    assert x.grad.tolist() == [0, 0]


def test_relu_has_gradient_zero_at_zero():
    assert grad(nn.relu)(0.0).item() == 0


@pytest.mark.parametrize("function", ALL)
def test_nan_propagates(function):
    assert np.isnan(function([np.nan, 1.0]).data[0])


@pytest.mark.parametrize("function", ALL)
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
def test_integer_and_boolean_inputs_are_cast_to_float(function, dtype):
    np.testing.assert_array_equal(function(np.array([0, 1], dtype)).data, function([0.0, 1.0]).data)


def test_minus_infinity_masks_a_class():
    x = Tensor([0.0, -np.inf, 0.0], requires_grad=True)
    p = nn.softmax(x)
    p[0].backward()
    assert p.data.tolist() == [0.5, 0, 0.5]
    assert x.grad.tolist() == [0.25, 0, -0.25]
