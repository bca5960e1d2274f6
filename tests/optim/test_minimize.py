import sys

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tinygrad_nn import CrossEntropy, Dense, Dropout, MSELoss, Tensor, minimize, softmax
from tinygrad_nn.autograd import require


def make_parameter(values, dtype=None):
    return Tensor(values, requires_grad=True, dtype=dtype)


def rosenbrock(v):
    return np.sum(100 * (v[1:] - v[:-1] ** 2) ** 2 + (1 - v[:-1]) ** 2)


@settings(max_examples=6)
@given(st.integers(0, 2**32 - 1), st.sampled_from([np.float32, np.float64]))
def test_a_linear_fit_reaches_least_squares(seed, dtype):
    rng = np.random.default_rng(seed)
    X, y, layer = rng.normal(size=(30, 3)), rng.normal(size=(30, 2)), Dense(3, 2, dtype=dtype, rng=rng)
    result = minimize(lambda: MSELoss()(layer(X), y), layer.parameters())
    best = np.linalg.lstsq(np.c_[X, np.ones(30)], y)[0]
    assert_allclose(np.c_[layer.weight.data, layer.bias.data], best.T, atol=2e-3)
    assert result.fun == pytest.approx(np.mean((layer.predict(X) - y) ** 2), rel=1e-5)
    assert (layer.weight.dtype, layer.weight.grad) == (dtype, None)


def test_steps_match_scipy_with_the_analytic_gradient():
    start, options = [-1.2, 1.0, 0.5], {"maxiter": 12, "maxcor": 3}
    w, errors = make_parameter(start), []
    actual = minimize(
        lambda: rosenbrock(w), w, callback=lambda r: errors.append(r.fun - rosenbrock(w.numpy())), **options
    )
    expected = scipy.optimize.minimize(
        scipy.optimize.rosen, start, jac=scipy.optimize.rosen_der, method="L-BFGS-B", options=options
    )
    assert (actual.nit, actual.success) == (12, False)
    assert_allclose(w.data, expected.x, rtol=1e-8)
    assert_allclose(errors, np.zeros(12), atol=1e-12)


def test_compiled_code_takes_the_same_steps():
    pytest.importorskip("llvmlite")
    rng, weights = np.random.default_rng(0), {}
    X, y = rng.normal(size=(20, 3)), rng.integers(0, 3, 20)
    for backend in ("numpy", "native"):
        layer = Dense(3, 3, softmax, dtype=np.float64, rng=0)
        result = minimize(
            lambda layer=layer: CrossEntropy()(layer(X), y), layer.parameters(), maxiter=5, backend=backend
        )
        weights[result.backend] = layer.weight.numpy()
    assert_allclose(weights["native"], weights["numpy"], rtol=1e-8)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_trial_step_out_of_the_domain_is_shortened(backend):
    pytest.importorskip("llvmlite")
    w = make_parameter([0.5])  # the first trial step has length 1
    assert minimize(lambda: np.sum(10 * w - np.log(w)), w, backend=backend).success
    assert w.item() == pytest.approx(0.1, rel=1e-4)


def barrier_by_cholesky(w):
    return np.sum(10 * w) - 2 * np.log(np.linalg.cholesky(w[None])).sum()


def barrier_by_require(w):
    require(w > 0, lambda: ValueError("w must be positive"))
    return np.sum(10 * w - np.log(w))


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("cost", [barrier_by_cholesky, barrier_by_require])
def test_a_trial_step_that_raises_is_shortened(cost, backend):
    pytest.importorskip("llvmlite")
    w = make_parameter([0.5])
    result = minimize(lambda: cost(w), w, backend=backend)
    assert result.success and w.item() == pytest.approx(0.1, rel=1e-4)
    assert result.fun == pytest.approx(1 - np.log(0.1))


def test_an_error_that_the_trial_point_did_not_cause_propagates():
    w, iterations = make_parameter([-1.2, 1.0]), []

    def cost():
        if iterations:
            raise ValueError("unrelated to w")
        return rosenbrock(w)

    with pytest.raises(ValueError, match="unrelated to w"):
        minimize(cost, w, callback=iterations.append)


def test_frozen_and_unused_parameters_are_unchanged():
    w, frozen, unused = make_parameter(0.0), make_parameter(2.0), make_parameter(5.0)
    frozen.requires_grad = False
    minimize(lambda: (w - frozen) ** 2, [w, frozen, unused, w])
    assert [w.item(), frozen.item(), unused.item()] == pytest.approx([2, 2, 5])


def test_an_interruption_leaves_the_last_iteration():
    w, iterations = make_parameter([-1.2, 1.0]), []

    def cost():
        if len(iterations) == 3:
            raise KeyboardInterrupt
        return rosenbrock(w)

    with pytest.raises(KeyboardInterrupt):
        minimize(cost, w, callback=lambda result: iterations.append(result.x.copy()))
    assert_array_equal(w.data, iterations[2])


def test_a_callback_can_stop_the_minimization():
    def stop(result):
        raise StopIteration

    w = make_parameter([-1.2, 1.0])
    assert minimize(lambda: rosenbrock(w), w, callback=stop).nit == 1


dropout = Dropout(rng=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: minimize(w.sum(), w), "lambda"),
        (lambda w: minimize(lambda: w * w, w), "one number"),
        (lambda w: minimize(w.sum, []), "no parameter"),
        (lambda w: minimize(w.sum, w, max_iter=3), "maxiter"),
        (lambda w: minimize(lambda: w.detach().sum(), w), "none of these"),
        (lambda w: minimize(lambda: np.log(w).sum(), w), "log turned"),
        (lambda w: minimize(lambda: np.sqrt(w).sum(), w), "gradient is not finite"),
        (lambda w: minimize(lambda: dropout(np.exp(w)).sum(), w), r"model\.eval"),
    ],
)
def test_misuse_names_the_fix_and_changes_nothing(call, message):
    w = make_parameter(np.arange(20))
    with pytest.raises((TypeError, ValueError, FloatingPointError), match=message):
        call(w)
    assert_array_equal(w.data, np.arange(20))


def test_missing_scipy_names_the_package_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.optimize", None)
    with pytest.raises(ImportError, match="pip install scipy"):
        minimize(lambda: 0, [])
