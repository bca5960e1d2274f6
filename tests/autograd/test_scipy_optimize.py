"""A function and its derivatives can be passed directly to SciPy's optimisers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from tinygrad_nn import Tensor, grad, jacobian, value_and_grad

# With the first, `f` gives SciPy arrays. With the others it gives Tensors, the last of which have a graph.
parametrize_one = pytest.mark.parametrize(
    "one", [1.0, Tensor(1.0), Tensor(1.0, requires_grad=True)], ids=repr
)


def rosenbrock(v, one):
    return 10 * (v[1] - v[0] ** 2) ** 2 + (one - v[0]) ** 2


@parametrize_one
@pytest.mark.parametrize(
    "method", ["L-BFGS-B", "BFGS", "CG", "SLSQP", "TNC", "trust-constr", "Newton-CG", "trust-exact"]
)
@pytest.mark.filterwarnings("ignore:numpy.isfortran is deprecated:DeprecationWarning")  # SciPy calls it
def test_minimize(method, one):
    hessian = {"hess": jacobian(grad(rosenbrock))} if method.startswith(("trust", "Newton")) else {}
    result = optimize.minimize(rosenbrock, [0.5, 0.5], (one,), method, jac=grad(rosenbrock), **hessian)
    assert_allclose(result.x, [1, 1], atol=2e-3)
    assert type(result.x) is type(result.get("grad", result.jac)) is np.ndarray


@parametrize_one
def test_minimize_with_the_value_and_gradient_together(one):
    result = optimize.minimize(value_and_grad(rosenbrock), [0.5, 0.5], (one,), "L-BFGS-B", jac=True)
    assert_allclose(result.x, [1, 1], atol=1e-4)


@parametrize_one
@pytest.mark.parametrize("join", [np.stack, list])
@pytest.mark.parametrize(
    ("solve", "method"),
    [(optimize.least_squares, method) for method in ("trf", "dogbox", "lm")]
    + [(optimize.root, method) for method in ("hybr", "lm")],
)
def test_equation_solvers(solve, method, join, one):
    def f(v):
        return join([v[0] ** 2 + v[1] ** 2 - 25 * one, v[0] - v[1] + one])

    assert_allclose(solve(f, [2.0, 5.0], jac=jacobian(f), method=method).x, [3, 4], atol=1e-6)


@parametrize_one
def test_curve_fit(one):
    def f(t, a, b):
        return one * a * np.exp(b * t)

    t, columns = np.linspace(0, 1, 9), jacobian(f, (1, 2))
    for options in (
        {"jac": columns, "col_deriv": True},
        {"jac": lambda *x: np.stack(columns(*x), 1), "method": "trf"},
    ):
        assert_allclose(optimize.curve_fit(f, t, 2 * np.exp(-t), [1, 0], **options)[0], [2, -1], atol=1e-6)


def test_other_conversions_that_cut_the_graph_raise():
    w = Tensor([1.0, 2.0], requires_grad=True)
    assert np.atleast_2d(grad(lambda x: x @ w)([0.0, 0.0])).requires_grad
    for call in (
        lambda: optimize.nnls(np.eye(2), w),
        lambda: optimize.least_squares(lambda x: x - np.asarray(w), [0.0, 0.0]),
        lambda: grad(lambda a: a * optimize.least_squares(lambda x: x - a, [0.0]).x[0])(1.0),
    ):
        with pytest.raises(TypeError, match="cut the graph"):
            call()
