"""The elimination kernel against LAPACK: values, errors, and the absence of callbacks."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose, assert_array_equal

from tests.compiler.backend.helpers import capture_plan, run_compiled
from tinygrad_nn import Tensor, grad, jit, vmap
from tinygrad_nn.compiler.backend_settings import override_settings

ORDERS = st.sampled_from([4, 5])  # the largest that is unrolled, and the smallest that is not
SEEDS, DTYPES = st.integers(0, 2**32 - 1), st.sampled_from([np.float32, np.float64])
FUNCTIONS = {
    "inv": np.linalg.inv,
    "det": np.linalg.det,
    "slogdet": lambda a: np.stack(np.linalg.slogdet(a)),
    "cholesky": np.linalg.cholesky,
}


@cache
def get_jitted(name):
    function = FUNCTIONS[name]
    return jit(lambda a: function(Tensor(a)), backend="native")


def make_matrices(rng, stack_shape, order):
    """Matrices with singular values in [0.5, 2], which need pivoting."""
    left, right = np.linalg.qr(rng.normal(size=(2, *stack_shape, order, order))).Q
    return left * rng.uniform(0.5, 2, (*stack_shape, 1, order)) @ right


def apply_all(a, b):
    a, positive_definite = a.mT, a @ a.mT
    return (
        np.linalg.solve(a, b[..., ::-1, :]),
        np.linalg.cholesky(positive_definite),
        np.linalg.det(a),
        *np.linalg.slogdet(a),
    )


def check_against_lapack(seed, order, column_count, stack_shapes, dtype):
    rng = np.random.default_rng(seed)
    a = make_matrices(rng, stack_shapes[0], order).astype(dtype)
    b = rng.normal(size=(*stack_shapes[1], order, column_count)).astype(dtype)
    results = run_compiled(lambda a, b: apply_all(Tensor(a), Tensor(b)), a, b)
    tolerance = 100 * np.finfo(dtype).eps
    for actual, expected in zip(results, apply_all(a, b), strict=True):
        assert_allclose(actual.data, expected, tolerance, tolerance, strict=True)


@settings(max_examples=6)
@given(
    SEEDS,
    st.sampled_from([1, 2, 3, 4, 5, 8, 13, 32]),
    st.integers(1, 9),
    st.sampled_from([((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((40,), (40,))]),
    DTYPES,
)
def test_values_match_lapack(seed, order, column_count, stack_shapes, dtype):
    check_against_lapack(seed, order, column_count, stack_shapes, dtype)


@pytest.mark.parametrize("order", [3, 5])
def test_values_match_lapack_on_other_cpus(other_cpu, order):
    check_against_lapack(0, order, 6, ((2,), ()), np.float32)


def test_threads_partition_a_stack():
    with override_settings(thread_count=3):
        check_against_lapack(0, 4, 1, ((2000,), (2000,)), np.float64)


@pytest.mark.parametrize(("order", "has_callbacks"), [(32, False), (33, True)])
def test_only_large_matrices_go_to_lapack(order, has_callbacks):
    function = jit(lambda a: np.linalg.cholesky(Tensor(a)), backend="native")
    assert capture_plan(function, np.eye(order)).has_callbacks == has_callbacks


@pytest.mark.parametrize("name", FUNCTIONS)
def test_per_example_gradients_have_no_callbacks(name):
    a = make_matrices(np.random.default_rng(0), (5,), 3)
    function = FUNCTIONS[name]
    compute_gradients = vmap(grad(lambda a: np.sin(function(a @ a.T)).sum()))
    jitted = jit(lambda a: compute_gradients(a), backend="native")
    assert not capture_plan(jitted, a).has_callbacks
    assert_allclose(jitted(a).data, compute_gradients(a).data, 1e-11, 1e-11)
    assert jitted.backend == "native"


@settings(max_examples=150)
@given(SEEDS, ORDERS, DTYPES, st.floats(-18, 0), st.sampled_from([0, 20]))
def test_inverse_fails_above_the_maximum_condition_number(seed, order, dtype, log_gap, log_scale):
    rng, inverse = np.random.default_rng(seed), get_jitted("inv")
    inverse(np.eye(order, dtype=dtype))
    a = rng.normal(size=(order, order - 1)) @ rng.normal(size=(order - 1, order))
    a += 10**log_gap * rng.normal(size=a.shape)
    a = (a * 10 ** rng.uniform(-log_scale / 2, log_scale / 2, order)).astype(dtype)
    try:
        expected = np.linalg.inv(a.astype(float))
        condition = np.linalg.norm(a * expected.T)
    except LinAlgError:
        condition = np.inf
    limit = 5e5 if dtype is np.float32 else 1e14
    if condition > 1.5 * limit:
        with pytest.raises(LinAlgError, match=r"linalg\.inv: the matrix is singular"):
            inverse(a)
    elif condition < limit / 1.5:
        errors = abs(inverse(a).data - expected) / abs(expected).max(axis=1, keepdims=True)
        assert errors.max() < 1e-14 * condition + np.finfo(dtype).eps
        assert inverse.backend == "native"


@settings(max_examples=100)
@given(SEEDS, ORDERS, st.sampled_from([-1, -1e-9, 0, 1e-9, 1]))
def test_cholesky_fails_where_lapack_does(seed, order, shift):
    cholesky, factor = get_jitted("cholesky"), np.random.default_rng(seed).integers(-3, 4, (order, order - 1))
    cholesky(np.eye(order))
    a = factor @ factor.T + shift * np.eye(order)
    try:
        np.linalg.cholesky(a)
    except LinAlgError:
        with pytest.raises(LinAlgError, match="not positive definite"):
            cholesky(a)
        return
    lower = cholesky(a).data
    assert_allclose(lower @ lower.T, a, 0, 1e-13)
    assert shift == 0 or cholesky.backend == "native"


@pytest.mark.parametrize("name", ["det", "slogdet"])
@pytest.mark.parametrize(
    "diagonal", [[1, 0, 2, 3, 4], [0] * 5, [1e200, 1e200, -1e-200, 1e-200, 1], [1, np.inf, -1, 1, 1]]
)
def test_determinant_of_singular_and_extreme_matrices(name, diagonal):
    a, function = np.diag(np.array(diagonal, float))[::-1], get_jitted(name)
    assert_allclose(function(a).data, FUNCTIONS[name](a), 1e-12, 1e-12)
    assert function.backend == "native"


def test_determinant_has_a_gradient_at_a_singular_matrix():
    compute_gradient = jit(grad(np.linalg.det), backend="native")
    compute_gradient(np.eye(2))
    assert_allclose(compute_gradient(np.array([[1.0, 2], [2, 4]])).data, [[4, -2], [-2, 1]])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_nan_propagates_only_within_its_matrix(name):
    stack, function = np.stack([np.eye(3) + 1] * 2), get_jitted(name)
    function(stack)
    stack[0, 1, 0] = np.nan
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name](stack)
    assert_allclose(function(stack).data, expected, 1e-14)
    assert function.backend == "native"


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2)])
def test_empty_matrices_run_on_numpy(name, shape):
    function, a = FUNCTIONS[name], np.ones(shape)
    with pytest.raises(RuntimeError, match="empty array"):
        get_jitted(name)(a)
    assert_array_equal(jit(lambda a: function(Tensor(a)))(a).data, function(a), strict=True)


def test_kalman_likelihood_gradient_has_no_callbacks():
    rng, identity = np.random.default_rng(0), np.eye(4)

    def compute_cost(transition, observations):
        mean, covariance, cost = np.zeros(4), identity, 0
        for observation in observations:
            mean, covariance = transition @ mean, transition @ covariance @ transition.T + identity
            residual, innovation = observation - mean, covariance + identity
            gain = np.linalg.solve(innovation, covariance).T
            cost += residual @ np.linalg.solve(innovation, residual) + np.linalg.slogdet(innovation)[1]
            mean, covariance = mean + gain @ residual, covariance - gain @ covariance
        return cost

    arguments = rng.normal(size=(4, 4)) / 3, rng.normal(size=(3, 4))
    jitted = jit(grad(compute_cost), backend="native")
    assert_allclose(jitted(*arguments).data, grad(compute_cost)(*arguments).data, 1e-11)
    assert "elimination" in jitted.explain()
    assert "callback" not in jitted.explain()
