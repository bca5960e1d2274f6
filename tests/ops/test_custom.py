import contextvars

import numpy as np
import pytest

from tinygrad_nn import Tensor, grad, primitive

cube = primitive(lambda x: x**3, lambda g, out, x: g * 3 * x**2, name="cube")


def test_user_primitive_has_higher_derivatives():
    assert grad(grad(cube))(2.0).item() == 12
    assert cube(2).item() == 8


def test_vjp_result_is_unbroadcast_and_cast():
    product = primitive(np.multiply, lambda g, out, a, b: g * b, lambda g, out, a, b: g * a)
    a = Tensor(np.float32([[1], [2]]), requires_grad=True)
    product(a, [1.0, 2.0, 3.0]).sum().backward()
    assert (a.grad.tolist(), a.grad.dtype) == ([[6], [6]], np.float32)
    assert product(a, np.float64(2)).dtype == np.float32


def test_in_place_writes_to_arguments_do_not_affect_the_graph():
    buffer = np.zeros(1)

    def forward(x, factors):
        x *= factors[0]
        factors[0] *= 0
        buffer[:] = x
        return buffer

    def vjp(g, out, x, factors):
        g *= factors[0]
        x *= 0
        factors[0] *= 0
        return g

    scaled, factors = primitive(forward, vjp), [np.array([2.0])]
    x = Tensor([3.0], requires_grad=True)
    y = scaled(x, factors=factors)
    cost = x * x + y * y + y
    factors[0][:], buffer[:] = 100, 100
    cost.backward()
    cost.backward()
    assert (x.item(), x.grad) == (3, 2 * (6 + 24 + 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: cube(w, 2), "cube has 1 rules and got 2 inputs"),
        (lambda w: primitive(np.exp, None)(w), "exp has no derivative for input 0"),
        (lambda w: primitive(np.exp, lambda g, out, x: None)(w), "no derivative"),
        (lambda w: primitive(np.exp, lambda g, out, x: g.sum())(w), r"returned shape \(\), not \(2,\)"),
        (lambda w: primitive(lambda x, by: x * by, None)(1.0, by=w), "by position"),
        (lambda w: primitive(lambda x: x * w, None)(1.0), "cut the graph"),
    ],
)
def test_invalid_usage_raises_with_hint(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Tensor([1.0, 2.0], requires_grad=True)).sum().backward()


def test_array_only_vjp_has_no_second_derivative():
    root = primitive(np.cbrt, lambda g, out, x: g / (3 * np.cbrt(x) ** 2))
    assert grad(root)(8.0).item() == pytest.approx(1 / 12)
    with pytest.raises(TypeError, match="cbrt"):
        grad(grad(root))(8.0)


def test_forward_and_vjp_inherit_context_variables():
    scale = contextvars.ContextVar("scale", default=1.0)
    scaled = primitive(lambda x: scale.get() * x, lambda g, out, x: scale.get() * g)
    scale.set(3.0)
    x = Tensor(2.0, requires_grad=True)
    y = scaled(x)
    y.backward()
    assert (y.item(), x.grad, grad(scaled)(2.0)) == (6.0, 3.0, 3.0)
