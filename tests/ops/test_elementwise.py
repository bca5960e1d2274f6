"""Non-differentiable points, extreme values and masked branches, where finite differences are invalid."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tinygrad_nn import Tensor, grad, relu, sigmoid, softplus


def compute_gradients(function, *values):
    """The gradients of the summed output, which must be the same by `backward` and by `grad`."""
    leaves = [Tensor(value, requires_grad=True) for value in values]
    np.sum(function(*leaves)).backward()
    nested = grad(lambda *xs: np.sum(function(*xs)), tuple(range(len(values))))(*values)
    for leaf, other in zip(leaves, nested, strict=True):
        assert_allclose(other.data, leaf.grad, rtol=1e-6, strict=True)
    return [leaf.grad for leaf in leaves]


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (np.maximum, (2, 2), (0.5, 0.5)),
        (np.minimum, ([2, 1, 3], 2), ([0.5, 1, 0], 1.5)),
        (lambda x: np.maximum(x, x), (2,), (1,)),
        (np.max, ([3, 3, 1],), ([0.5, 0.5, 0],)),
        (lambda x: x.min(axis=0), ([[1, 5], [1, 4], [1, 4]],), ([[1 / 3, 0], [1 / 3, 0.5], [1 / 3, 0.5]],)),
        (relu, (0,), (0,)),
        (lambda x: np.clip(x, 0, 1), ([-1, 0, 0.5, 1, 2],), ([0, 0.5, 1, 0.5, 0],)),
        (np.logaddexp, (3, 3), (0.5, 0.5)),
        (softplus, (0,), (0.5,)),
        (sigmoid, (0,), (0.25,)),
        (lambda x: x**0, (0,), (0,)),
        (lambda x: x**1, (0,), (1,)),
        (lambda x: x ** np.arange(4), (0,), (1,)),
        (lambda y: np.array([0, 2]) ** y, ([1, 1],), ([0, 2 * np.log(2)],)),
        (np.power, (0, 2), (0, 0)),
        (abs, (0,), (0,)),
        (np.hypot, (0, 0), (0, 0)),
        (np.linalg.norm, ([0, 0],), ([0, 0],)),
        (lambda x: np.linalg.norm(x, 3), ([0, 0],), ([0, 0],)),
        (lambda x: np.linalg.norm(x, np.inf), ([-2, 2, 1],), ([-0.5, 0.5, 0],)),
        (lambda x: np.linalg.norm(x, axis=1), ([[0, 0], [3, 4]],), ([[0, 0], [0.6, 0.8]],)),
        (np.std, ([1, 1, 1],), ([0, 0, 0],)),
        (np.std, ([0.1, 0.1, 0.1],), ([0, 0, 0],)),
        (np.prod, ([2, 0, 3],), ([0, 6, 0],)),
        (np.prod, ([0, 0, 3],), ([0, 0, 0],)),
        (lambda x: np.floor(x) + np.sign(x), ([0, 1],), ([0, 0],)),
    ],
)
def test_subgradients_at_non_differentiable_points(function, values, expected):
    for actual, expected_gradient in zip(compute_gradients(function, *values), expected, strict=True):
        assert_allclose(actual, expected_gradient, rtol=1e-15)


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (sigmoid, (np.float32([-1000, 1000]),), ([0, 0],)),
        (softplus, (np.float32([-1000, 1000]),), ([0, 1],)),
        (np.tanh, (np.float32([-1000, 1000]),), ([0, 0],)),
        (np.logaddexp, ([1000, -np.inf], 0), ([1, 0], 1)),
        (np.hypot, (3e200, 4e200), (0.6, 0.8)),
        (np.hypot, (3e-200, 4e-200), (0.6, 0.8)),
        (np.arctan2, (3e200, 4e200), (0.16e-200, -0.12e-200)),
        (np.arctan2, (3e-200, 4e-200), (0.16e200, -0.12e200)),
        (lambda y: np.arctan2(y, np.int8([100])), (0,), (0.01,)),
        (lambda x: np.logaddexp(x, np.uint8([1])), (1,), (0.5,)),
        (lambda x: x ** np.uint8([0, 2]), (3,), (6,)),
        (np.arcsinh, (1e200,), (1e-200,)),
        (np.divide, (1e-200, 1e-200), (1e200, -1e200)),
    ],
)
def test_extreme_values(function, values, expected):
    for actual, expected_gradient in zip(compute_gradients(function, *values), expected, strict=True):
        assert_allclose(actual, expected_gradient, rtol=1e-13)


def test_unselected_branch_does_not_propagate_nan():
    assert_array_equal(
        compute_gradients(lambda x: np.where(x > 0, np.sqrt(x), 0), [-1, 0, 4])[0], [0, 0, 0.25]
    )


UNDEFINED_AT_OR_BELOW_ZERO = [
    np.sqrt,
    np.log,
    lambda x: 1 / x,
    lambda x: x**-1.5,
    lambda x: x**x,
    lambda x: x * np.log(x),
    lambda x: np.exp(1 / x),
    lambda x: np.tanh(np.log(x)) ** 2,
    lambda x: np.arccosh(1 + x),
    lambda x: np.arctan2(x, np.sqrt(x)),
    lambda x: np.maximum(np.log(x), -5),
    lambda x: abs(np.log(x)),
    lambda x: np.logaddexp(np.log(x), 1),
    lambda x: sigmoid(np.log(x)),
    lambda x: np.stack([np.log(x), 2 * np.log(x)]).max(axis=0),
    lambda x: np.stack([np.log(x), 2 * np.log(x)]).std(axis=0),
    lambda x: np.stack([np.log(x), 1 / x]).prod(axis=0),
]


@pytest.mark.parametrize("function", UNDEFINED_AT_OR_BELOW_ZERO)
@pytest.mark.parametrize(
    "select",
    [lambda y, x: np.where(x > 0, y, 0), lambda y, x: y[x > 0], lambda y, x: y[2:]],
    ids=["where", "mask", "slice"],
)
def test_masked_values_have_zero_first_and_second_derivatives(function, select):
    def differentiate(f):
        return grad(lambda x: np.sum(f(x)))

    masked, unmasked = (lambda x: select(function(x), x)), function
    for _ in range(2):
        masked, unmasked = differentiate(masked), differentiate(unmasked)
        assert_allclose(masked([-1.0, 0.0, 4.0]).data, [0, 0, unmasked([4.0]).item()], rtol=1e-12)


@pytest.mark.parametrize("floor", [relu, lambda x: np.maximum(x, 0), lambda x: np.where(x > 0, x, 0)])
def test_zero_derivative_masks_an_infinite_derivative(floor):
    assert_array_equal(compute_gradients(lambda x: np.sqrt(floor(x)), [-1, 4])[0], [0, 0.25])


@pytest.mark.parametrize(
    ("function", "point", "expected"),
    [
        (lambda x: (x - 1) ** 2, 1.0, 2),
        (lambda x: np.sin(x) * np.sin(x), 0.0, 2),
        (lambda x: x ** np.array([2.0]), 0.0, 2),
        (lambda x: np.logaddexp(x, 0), 0.0, 0.25),
        (softplus, 0.0, 0.25),
        (lambda x: np.prod(x + np.array([0.0, 0.0, 3.0])), 0.0, 6),
    ],
)
def test_second_derivatives_with_a_zero_intermediate_gradient(function, point, expected):
    assert grad(grad(function))(point).item() == pytest.approx(expected, rel=1e-15)


@pytest.mark.parametrize("function", [relu, sigmoid, softplus, np.max, np.std, np.linalg.norm, np.sign])
def test_nan_propagates(function):
    assert np.isnan(function(Tensor([np.nan])).item())
