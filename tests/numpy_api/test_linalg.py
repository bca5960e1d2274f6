"""Singular matrices and repeated values: the right derivative, or an error that names the function."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose

from tinygrad_nn import Tensor, grad, gradcheck, jacobian, jit

SEEDS = st.integers(0, 2**32 - 1)
SINGULAR = [np.zeros((2, 2)), np.array([[1.0, 2], [2, 4]]), np.arange(1, 10).reshape(3, 3) / 10]


def make_symmetric(*values):
    """A symmetric matrix with these eigenvalues, up to rounding."""
    q = np.linalg.qr(np.random.default_rng(0).normal(size=(len(values),) * 2)).Q
    return q * values @ q.T


@pytest.mark.parametrize("shape", [(3, 3), (2, 4, 2), (2, 5), (0, 2, 2), (0, 0)])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32])
def test_results_match_numpy(shape, dtype):
    a = np.random.default_rng(0).integers(-9, 9, shape).astype(dtype)
    calls = [np.linalg.svd, lambda a: np.linalg.svd(a, full_matrices=False)]
    calls += [lambda a: np.linalg.eigh(a @ a.mT), lambda a: np.linalg.slogdet(a @ a.mT)]
    for call in calls:
        actual, expected = call(Tensor(a)), call(a)
        assert type(actual) is type(expected)
        for part, expected_part in zip(actual, expected, strict=True):
            assert_allclose(part.data, expected_part, rtol=1e-6, strict=True)


@pytest.mark.parametrize("a", SINGULAR)
@pytest.mark.parametrize(
    ("call", "name"),
    [
        (np.linalg.inv, "linalg.inv"),
        (lambda a: np.linalg.solve(a, np.eye(len(a))[0]), "linalg.solve"),
        (lambda a: np.linalg.inv(np.stack([np.eye(len(a)), a])), "linalg.inv"),
        (jacobian(lambda a: np.linalg.slogdet(a)[1]), "derivative of linalg.slogdet"),
        (jacobian(grad(np.linalg.det)), "second derivative of linalg.det"),
    ],
)
def test_singular_matrix_error_names_the_function(call, name, a):
    with pytest.raises(LinAlgError, match=f"{name}: the matrix is singular"):
        call(Tensor(a))


@given(SEEDS, st.integers(2, 30), st.sampled_from([np.float64, np.float32]))
def test_numerically_rank_deficient_matrix_is_singular(seed, n, dtype):
    rng = np.random.default_rng(seed)
    with pytest.raises(LinAlgError, match="singular"):
        np.linalg.inv(Tensor(rng.normal(size=(n, n - 1)) @ rng.normal(size=(n - 1, n)), dtype=dtype))


@given(SEEDS, st.integers(2, 12), st.sampled_from([20, 2000]), st.sampled_from([np.float64, np.float32]))
def test_normal_equations_of_collinear_columns_are_singular(seed, column_count, row_count, dtype):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count)).astype(dtype)
    X[:, -1] = X[:, :-1] @ rng.normal(size=column_count - 1).astype(dtype)
    X *= 10 ** rng.uniform(-3, 3, column_count)
    with pytest.raises(LinAlgError, match="singular"):
        np.linalg.solve(Tensor(X.T @ X), X.T @ rng.normal(size=row_count).astype(dtype))


def test_a_float32_kernel_matrix_with_jitter_is_not_singular():
    points = np.linspace(0, 3, 100)
    kernel = np.exp(-((points[:, None] - points) ** 2)) + 1e-4 * np.eye(100)
    solution = np.linalg.solve(Tensor(kernel, dtype=np.float32), np.float32(np.sin(points)))
    assert_allclose(kernel @ solution.data, np.sin(points), atol=1e-4)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_consistent_singular_system_raises_under_jit(backend):
    solve = jit(lambda a: np.linalg.solve(Tensor(a), a[:, 0]), backend=backend)
    for _ in range(3):
        assert_allclose(solve(make_symmetric(1, 2, 3)).data, [1, 0, 0], atol=1e-12)
    assert solve.backend == backend
    with pytest.raises(LinAlgError, match="singular"):
        solve(make_symmetric(1, 2, 0))


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("triangle", ["L", "U", "u"])
def test_eigenvectors_have_numpys_signs(triangle, backend):
    eigenvectors = jit(lambda a: np.linalg.eigh(Tensor(a), triangle).eigenvectors, backend=backend)
    for a in np.random.default_rng(0).normal(size=(5, 4, 4)):
        assert_allclose(eigenvectors(a).data, np.linalg.eigh(a, triangle).eigenvectors)
    assert eigenvectors.backend == backend


@given(SEEDS)
def test_rows_and_columns_of_any_scale_are_not_singular(seed):
    rng = np.random.default_rng(seed)
    scales, b = 10.0 ** rng.uniform(-30, 30, 4), rng.normal(size=4) * [0, 1, 1, 1]
    base = rng.normal(size=(4, 4)) + 5 * np.eye(4)
    for a in (
        base * scales,
        base * scales[:, None],
        base * scales * scales[:, None],
        make_symmetric(1, 1e-12, 1, 1),
    ):
        assert_allclose(np.linalg.solve(Tensor(a), b).data, np.linalg.solve(a, b))
        assert_allclose(np.linalg.inv(Tensor(a)).data, np.linalg.inv(a))


@pytest.mark.parametrize("a", [*SINGULAR, np.zeros((1, 1)), np.stack([np.ones((2, 2)), np.eye(2)[::-1]])])
def test_the_determinant_has_a_gradient_at_a_singular_matrix(a):
    assert gradcheck(np.linalg.det, a)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: np.linalg.cholesky(Tensor(-np.eye(2))), LinAlgError, "cholesky: .* not positive definite"),
        (lambda: np.linalg.eigh(Tensor([[np.nan]])), LinAlgError, "eigh: .* NaN"),
        (lambda: np.linalg.svd(Tensor([[np.inf]])), LinAlgError, "svd: .* infinity"),
        (lambda: np.linalg.det(Tensor(np.ones((2, 3)))), LinAlgError, r"det: expected a square .* \(2, 3\)"),
        (lambda: np.linalg.svd(Tensor([1.0])), LinAlgError, "svd: expected a matrix"),
        (lambda: np.linalg.solve(Tensor(np.eye(2)), np.ones(3)), ValueError, r"solve: .* \(3,\)"),
    ],
)
def test_invalid_matrix_error_names_the_function(call, error, message):
    with pytest.raises(error, match=message):
        call()


def make_eigh_cost(function):
    def cost(a):
        w, v = np.linalg.eigh(a)
        return np.sum(v * function(w) @ v.T)

    return cost


def make_svd_cost(function):
    def cost(a):
        u, s, vh = np.linalg.svd(a, full_matrices=False)
        return np.sum(u * function(s) @ vh)

    return cost


@pytest.mark.parametrize(
    "a", [np.eye(3), np.diag([1.0, 1, 2]), make_symmetric(1, 1, 2), np.float32(make_symmetric(3, 1, 3))]
)
@pytest.mark.parametrize("function", [np.sqrt, np.log, lambda w: w - 1])
@pytest.mark.parametrize(("make_cost", "name"), [(make_eigh_cost, "eigh"), (make_svd_cost, "svd")])
def test_the_vectors_of_a_repeated_value_have_no_derivative(make_cost, name, function, a):
    with pytest.raises(LinAlgError, match=f"{name}: .* repeated"):
        make_cost(function)(Tensor(a, requires_grad=True)).backward()
    with pytest.raises(LinAlgError, match=f"{name}: .* repeated"):
        grad(make_cost(function))(a)


@pytest.mark.parametrize("values", [np.linalg.eigvalsh, np.linalg.svdvals])
@pytest.mark.parametrize("a", [np.eye(3), make_symmetric(1, 1, 2)])
def test_repeated_values_have_a_first_derivative_only(values, a):
    def cost(a):
        return np.sum((values(a) - 1) ** 2 + np.log(values(a)))

    assert gradcheck(cost, a)
    with pytest.raises(LinAlgError, match="repeated"):
        jacobian(grad(cost))(a)


@pytest.mark.parametrize(
    ("function", "a"),
    [
        (lambda a: np.linalg.eigh(a).eigenvectors[:, -1] ** 2, make_symmetric(0, 0, 0, 2)),
        (lambda a: np.linalg.svd(a).U[:, 0] ** 2, np.outer([1.0, 2, 3, 4], [1, -1, 2])),
        (lambda a: np.linalg.svd(a).Vh[-1] ** 2, np.arange(12.0).reshape(4, 3)),  # fitting a plane exactly
        (lambda a: np.linalg.svd(a).Vh[-1] ** 2, np.array([[1.0, 2, 3], [0, 1, -1]])),
    ],
)
def test_the_other_vectors_keep_their_derivative(function, a):
    assert gradcheck(function, a)


@pytest.mark.parametrize(
    ("cost", "a", "message"),
    [
        (make_svd_cost(lambda s: s), np.array([[1.0, 0], [0, 0], [0, 0]]), "repeated or 0"),
        (make_svd_cost(lambda s: s), np.zeros((1, 3)), "repeated or 0"),
        (lambda a: np.linalg.svd(a).U[0, 2], np.array([[1.0, 2], [2, 4], [3, 6]]), "repeated or 0"),
        (lambda a: np.linalg.svd(a).Vh.sum(), np.array([[1.0, 2, 3]]), "full_matrices=False"),
    ],
)
def test_arbitrary_singular_vectors_have_no_derivative(cost, a, message):
    with pytest.raises(LinAlgError, match=message):
        grad(cost)(a)
