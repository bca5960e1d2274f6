"""`jvp`, `vjp` and `hessian`, and the options `has_aux` and `check_finite`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.transforms.looping import draw_matrices, programs
from tinygrad_nn import (
    GRU,
    Tensor,
    grad,
    hessian,
    jacobian,
    jit,
    jvp,
    no_grad,
    primitive,
    relu,
    value_and_grad,
    vjp,
    vmap,
)
from tinygrad_nn.transforms.jacobian import settings as jacobian_settings

seeds = st.integers(0, 2**32 - 1)


@settings(max_examples=25)
@given(programs(), seeds)
def test_products_equal_those_of_the_jacobian(program, seed):
    a, b, tangent, cotangent = draw_matrices(np.random.default_rng(seed), 4)
    matrix = jacobian(program)(a, b).data
    actual = jvp(lambda x: program(x, Tensor(b)), (a,), (tangent,))[1]
    assert_allclose(actual.data, np.tensordot(matrix, tangent), atol=1e-9)
    assert_allclose(vjp(program, a, b)[1](cotangent)[0].data, np.tensordot(cotangent, matrix), atol=1e-9)


@settings(max_examples=10)
@given(seeds)
def test_derivatives_equal_pytorch(seed):
    torch = pytest.importorskip("torch")
    x, tangent, cotangent = np.random.default_rng(seed).normal(size=(3, 2, 2))

    def f(x, module=np):
        return module.tanh(x @ x) * module.exp(x).sum()

    for actual, name, vectors in [
        (jvp(f, (x,), (tangent,))[1], "jvp", tangent),
        (vjp(f, x)[1](cotangent)[0], "vjp", cotangent),
    ]:
        compute = getattr(torch.autograd.functional, name)
        expected = compute(lambda x: f(x, torch), torch.tensor(x), torch.tensor(vectors))[1]
        assert_allclose(actual.data, expected.numpy(), atol=1e-9)
    expected = torch.autograd.functional.hessian(lambda x: f(x, torch).sum(), torch.tensor(x))
    assert_allclose(hessian(f)(x).data.sum(axis=(0, 1)), expected.numpy(), atol=1e-9)


@settings(max_examples=3)
@given(seeds)
def test_jvp_of_a_recurrent_layer_equals_finite_differences(seed):
    x, tangent = np.random.default_rng(seed).normal(size=(2, 2, 3, 2))
    model = GRU(2, 2, dtype=np.float64)
    expected = (model(x + 1e-6 * tangent).data - model(x - 1e-6 * tangent).data) / 2e-6
    assert_allclose(jvp(model, (x,), (tangent,))[1].data, expected, atol=1e-7)


@settings(max_examples=10)
@given(st.floats(-2, 2), st.floats(-2, 2))
def test_nested_derivatives_equal_the_formulas(x, v):
    for product in (lambda x, v: jvp(np.sin, (x,), (v,))[1], lambda x, v: vjp(np.sin, x)[1](v)[0]):
        expected = [-np.sin(x) * v, np.cos(x)]
        assert_allclose([grad(product, k)(x, v).item() for k in (0, 1)], expected, atol=1e-12)
        assert_allclose(jvp(product, (x, v), (1.0, 1.0))[1].item(), sum(expected), atol=1e-12)
        assert_allclose(hessian(product, (0, 1))(x, v)[0][1].item(), -np.sin(x), atol=1e-12)
        xs = np.array([x, v])
        assert_allclose(vmap(product)(xs, xs[::-1]).data, np.cos(xs) * xs[::-1], atol=1e-12)
        assert not product(x, v).requires_grad


def test_pytree_leaves_are_matched_by_key_and_keep_their_dtypes():
    def f(p):
        return {"product": p["a"] * p["b"], "pair": (p["a"] ** 2, p["a"] > 0)}

    primal = {"a": np.float32([1, 2]), "b": np.array(3.0)}
    tangent = jvp(f, (primal,), ({"b": 1, "a": [1, 0]},))[1]
    assert [x.tolist() for x in (tangent["product"], *tangent["pair"])] == [[4, 2], [2, 0], [0, 0]]
    assert tangent["pair"][0].dtype == np.float32
    (gradient,) = vjp(f, primal)[1]({"pair": ([1, 1], [5, 5]), "product": [1, 0]})
    assert (gradient["a"].tolist(), gradient["b"].item(), gradient["a"].dtype) == ([5, 4], 1, np.float32)


def test_products_are_differentiable_in_parameters():
    w = Tensor(3.0, requires_grad=True)
    vjp_function = vjp(lambda x: w * x**2, 2.0)[1]
    (jvp(lambda x: w * x**2, (2.0,), (1.0,))[1] + vjp_function(2.0)[0]).backward()
    assert w.grad == 12
    with no_grad():
        assert not vjp_function(1.0)[0].requires_grad


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.where(x > 0, np.sqrt(x), 0),
        lambda x: np.sqrt(x) * (x > 0),
        lambda x: relu(np.sqrt(x) - 1),
    ],
)
def test_jvp_of_a_masked_value_is_zero(f):
    assert jvp(f, ([0.0, 4.0],), ([1.0, 1.0],))[1].tolist() == [0, 0.25]


def test_jvp_does_not_differentiate_a_user_defined_vjp():
    double = primitive(lambda x: 2 * x, lambda g, out, x: 2 * g.detach())
    assert jvp(double, ([1.0, 2.0],), ([3.0, 4.0],))[1].tolist() == [6, 8]
    assert grad(lambda v: jvp(double, (1.0,), (v,))[1])(3.0).item() == 2


def test_has_aux_returns_the_auxiliary_data():
    def f(x):
        return x**3, {"square": x**2, "name": "cube"}

    (_, aux), derivative = value_and_grad(f, has_aux=True)(2.0)
    _, vjp_function, vjp_aux = vjp(f, 2.0, has_aux=True)
    results = [(derivative, aux), (vjp_function(1.0)[0], vjp_aux), jvp(f, (2.0,), (1.0,), has_aux=True)[1:]]
    results += [transform(f, has_aux=True)(2.0) for transform in (grad, jacobian, hessian)]
    for derivative, aux in results:
        assert (derivative.item(), aux["square"].item(), aux["name"]) == (12, 4, "cube")
        assert not aux["square"].requires_grad
    assert grad(lambda x: grad(f, has_aux=True)(x)[1]["square"])(3.0).item() == 6


@pytest.mark.parametrize(
    ("differentiate", "expected"),
    [
        (lambda x, **options: grad(np.log, **options)(x), np.inf),
        (lambda x, **options: value_and_grad(np.log, **options)(x)[0], -np.inf),
        (lambda x, **options: jacobian(lambda x: np.log(x) * np.ones(3), **options)(x).sum(), np.inf),
        (lambda x, **options: hessian(np.log, **options)(x), -np.inf),
        (lambda x, **options: jvp(np.log, (x,), (1.0,), **options)[1], np.inf),
        (lambda x, **options: vjp(np.log, x, **options)[1](1.0)[0], np.inf),
    ],
)
def test_check_finite_false_returns_infinity(differentiate, expected, monkeypatch):
    monkeypatch.setattr(jacobian_settings, "pass_overhead", 0)
    with pytest.raises(FloatingPointError, match="log turned"):
        differentiate(0.0, check_finite=True)
    assert differentiate(0.0, check_finite=False).item() == expected
    compiled = jit(lambda x: differentiate(x, check_finite=False), backend="native")
    for x in (1.0, 2.0, 0.0, 4.0, 0.0):
        assert_array_equal(compiled(Tensor(x)).data, differentiate(x, check_finite=False).data)
        assert compiled.backend == "native"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jvp(np.sin, np.ones(2), np.ones(2)), TypeError, "must be tuples or lists"),
        (lambda: jvp(np.sin, (1.0,), (1.0, 2.0)), TypeError, r"indices \[0\], got \[0, 1\]"),
        (lambda: jvp(np.sin, ([1.0, 2.0],), (1.0,)), ValueError, r"tangents\[0\] has shape \(\)"),
        (lambda: vjp(np.sin, 1.0)[1]([1.0]), ValueError, r"cotangent has shape \(1,\)"),
        (lambda: vjp(lambda x: x.item(), 1.0), TypeError, "got float"),
        (lambda: vjp(np.sin), TypeError, "primals is empty"),
        (lambda: grad(np.sin, has_aux=True)([1.0, 2.0]), TypeError, "must return a pair"),
    ],
)
def test_invalid_input_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()
