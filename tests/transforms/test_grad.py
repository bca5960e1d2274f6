from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tinygrad_nn import (
    SGD,
    BCELoss,
    Dense,
    Tensor,
    grad,
    gradient,
    jacobian,
    no_grad,
    sigmoid,
    value_and_grad,
)


def make_parameter(values):
    return Tensor(values, requires_grad=True)


def test_gradient_returns_separate_arrays_and_does_not_set_grad():
    a, b, unused = make_parameter([1, 2]), make_parameter([3, 4]), make_parameter([5])
    grads = gradient(lambda: (a + b).sum(), [a, b, a, unused])
    grads[a] *= 5
    assert [g.tolist() for g in grads.values()] == [[5, 5], [1, 1], [0]]
    assert a.grad is None


def test_derivatives_can_be_taken_inside_no_grad():
    w = make_parameter(3)
    with no_grad():
        assert gradient(lambda: w * w, w)[w] == 6
        derivative = grad(lambda x: w * x)(1.0)
        assert grad(grad(lambda x: x**3))(w).item() == 18
    assert (derivative.item(), derivative.requires_grad) == (3, False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: gradient(w * w, [w]), "lambda"),
        (lambda w: gradient(lambda: w * w, [w.data]), "must be Tensors"),
        (lambda w: gradient(lambda: w * w, [w * 1]), "not a parameter"),
        (lambda w: gradient(lambda: w.data * 2, [w]), r"not from \.data"),
        (lambda w: gradient(lambda: w.detach() * 2, [w]), "none of these parameters"),
        (lambda w: grad(lambda x: x.item())(w), r"\.item\(\)"),
        (lambda w: grad(lambda x: x * [1, 2])(w), "one number"),
        (lambda w: grad(lambda x: x * x)(x=w), "by position"),
        (lambda w: grad(lambda x: x * gradient(lambda: w * x, [w])[w])(1.0), r"\.detach\(\).*grad\(f\)"),
        (lambda w: gradient(lambda: (w * w).backward(), [w]), r"grad\(f\)"),
    ],
)
def test_invalid_usage_raises_with_hint(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call(make_parameter(3))


def test_any_order():
    f = np.sin
    for order in range(1, 7):
        f = grad(f)
        assert f(0.3).item() == pytest.approx(np.sin(0.3 + order * np.pi / 2), rel=1e-14)


def test_higher_derivatives_of_a_linear_function_are_zero():
    assert grad(grad(grad(lambda x: 3 * x)))(2).item() == 0


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x * grad(lambda y: x + y)(1.0), 1),
        (lambda x: x * grad(lambda y: x + y)(x), 1),
        (lambda x: x * grad(lambda y: x * y)(x), 6),
        (lambda x: grad(lambda y: x * y * y)(x * x), 54),
        (lambda x: grad(lambda y: x)(x), 0),
        (lambda x: grad(lambda y: grad(lambda z: x * y * z)(y))(x), 1),
        (lambda x: value_and_grad(lambda y: x * x)(1.0)[0], 6),
        (lambda x: value_and_grad(lambda y: x)(1.0)[0], 1),
        (lambda x: jacobian(lambda y: x * x * y)([1.0, 2.0]).sum(), 12),
    ],
)
def test_nested_calls_have_no_perturbation_confusion(function, expected):
    derivative = grad(function)(3.0)
    assert (derivative.item(), derivative.requires_grad) == (expected, False)
    w = make_parameter(3)
    (function(w) + 0 * w).backward()
    assert w.grad == expected


def test_one_tensor_as_two_arguments():
    x = make_parameter(3)
    assert [g.item() for g in grad(lambda a, b: a * b * b, (0, -1))(x, x)] == [9, 18]


def test_parameters_that_f_closes_over_stay_differentiable():
    w = make_parameter(2)
    square = w * w
    for f in (lambda x: w * w * x * x, lambda x: square * x * x):
        w.grad = None
        derivative = grad(f)(3.0)
        assert w.grad is None
        derivative.backward()
        assert (derivative.item(), w.grad) == (24, 24)


def test_grad_of_probabilities_does_not_bypass_them():
    assert grad(lambda p: BCELoss()(p, [1.0]))(sigmoid(make_parameter([0.0]))).item() == pytest.approx(-2)


def test_grad_keeps_float32_and_makes_integers_float64():
    assert grad(np.sin)(np.float32(1)).dtype == np.float32
    assert grad(lambda x: x / 2)(1).item() == 0.5


def test_jacobian_puts_the_outputs_axes_first():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 3)), rng.normal(size=(3, 4))
    jacobian_a, jacobian_b = jacobian(np.matmul, (0, 1))(a, b)
    assert_array_equal(jacobian_a.data, np.einsum("im,nk->ikmn", np.eye(2), b))
    assert_array_equal(jacobian_b.data, np.einsum("im,kn->ikmn", a, np.eye(4)))
    assert jacobian(lambda x: x[:0])(a).shape == (0, 3, 2, 3)


def test_a_hessian_is_the_jacobian_of_the_gradient():
    def rosenbrock(v):
        return 100 * (v[1] - v[0] ** 2) ** 2 + (1 - v[0]) ** 2

    assert_allclose(jacobian(grad(rosenbrock))([1.0, 1.0]).data, [[802, -400], [-400, 200]])


def test_gradient_has_the_pytree_structure_of_the_argument():
    assert grad(lambda p: p["a"] ** 2)({"a": 1.0})["a"].item() == 2

    Layer = namedtuple("Layer", "w b")
    params = {"layers": [Layer(np.array([1.0, 2.0]), 3), (make_parameter(4), None)], "unused": [1, 2]}

    def f(p, x):
        (w, b), (scale, _) = p.pop("layers")
        return scale * (w @ x + b)

    params_grad, x_grad = grad(f, (0, 1))(params, (5.0, 6.0))
    first, (scale_grad, none_grad) = params_grad["layers"]
    assert (first.w.tolist(), first.b.item(), scale_grad.item(), none_grad) == ([20, 24], 4, 20, None)
    assert (params_grad["unused"].tolist(), x_grad.tolist()) == ([0, 0], [4, 8])
    assert "layers" in params


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (Dense(1, 1), "got Dense.*functional_call"),
        ({"a": "b"}, "got str"),
        ({}, "no number"),
        (None, "no number"),
    ],
)
def test_an_argument_that_holds_no_arrays_is_named(argument, message):
    with pytest.raises(TypeError, match=message):
        grad(lambda p: Tensor(1.0))(argument)


@pytest.mark.parametrize("derivative", [grad, value_and_grad, jacobian])
@pytest.mark.parametrize(
    "put",
    [
        lambda layer, w: setattr(layer.weight, "data", w),
        lambda layer, w: setattr(layer.weight, "data", 2 * w),
        lambda layer, w: setattr(layer.weight, "data", w.data),
        lambda layer, w: layer.weight.data.__setitem__(..., w.data),
        lambda layer, w: no_grad()(setattr)(layer.weight, "data", w),
        lambda layer, w: layer.load_state_dict({"weight": w, "bias": [0.0]}),
    ],
)
def test_assigning_the_argument_to_a_parameter_raises(put, derivative):
    layer = Dense(2, 1)
    before = layer.weight.numpy()
    with pytest.raises(RuntimeError, match="functional_call"):
        derivative(lambda w: (put(layer, w), layer([1.0, 2.0]).sum())[1])([[3.0, 4.0]])
    assert_array_equal(layer.weight.data, before)


def update_with_optimiser(w):
    w.grad = np.array(1.0)
    SGD([w], lr=1.0).step()


@pytest.mark.parametrize(
    "update",
    [
        lambda w: w.__isub__(1),
        lambda w: setattr(w, "data", 2.0),
        lambda w: w.data.fill(2),
        update_with_optimiser,
    ],
)
def test_gradient_rejects_a_stale_forward_pass(update):
    w = make_parameter(3)
    cost = w * w
    assert gradient(lambda: cost, w)[w] == 6
    update(w)
    with pytest.raises(RuntimeError, match="out of date"):
        gradient(lambda: 2 * cost, w)
    assert gradient(lambda: w * w, w)[w] == 4
