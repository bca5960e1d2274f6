"""Edge cases of the statistics, calculus, search and special functions, against NumPy and SciPy."""

import tracemalloc
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from tinygrad_nn import Tensor, grad, jit, vmap

X = np.array([[1.0, np.nan, 3.0, 2.0], [np.nan] * 4, [-np.inf, 0.0, 0.0, 5.0], [4.0, 1.0, 7.0, 2.0]])

CALLS = [
    lambda t: np.nansum(t(X), 1),
    lambda t: np.nanmean(t(X), 1, np.float32),
    lambda t: np.median(t(X), 1),
    lambda t: np.median(t(X[:0]), 0),
    lambda t: np.median(t(np.int8([127, 125]))),
    lambda t: np.quantile(t(X), [[0.2, 0.5, 1.0]], 1, keepdims=True),
    lambda t: np.quantile(t([-np.inf, 1.0]), 1.0),
    lambda t: np.quantile(t(np.float32([1, 2, 4])), 0.3),
    lambda t: np.quantile(t([3, 1, 2]), [0, 1]),
    lambda t: np.quantile(t([3, 1, 2]), 0.3),
    lambda t: np.cov(t([1.0])),
    lambda t: np.cov(t(X[3:]), rowvar=False, ddof=0),
    lambda t: np.cov(t(np.zeros((0, 3)))),
    lambda t: np.bincount(t(np.uint8([255, 0, 255]))),
    lambda t: np.bincount([2, 0, 2], t(np.float32([1, 2, 3])), 2),
    lambda t: np.bincount(t(np.zeros(0, int)), minlength=2),
    lambda t: np.searchsorted(t(np.sort(X, None)), X),
    lambda t: np.searchsorted(t(np.sort(X, None)), X, "right"),
    lambda t: np.searchsorted(t(np.float32([0.1])), 0.1, "right"),
    lambda t: np.gradient(t(X[0]), [0, 1, 2, 3]),
    lambda t: np.gradient(t(X[3]), np.uint8([9, 7, 4, 0]), edge_order=2),
    lambda t: np.gradient(t(X[3]), 2**60 + np.array([0, 1, 3, 4])),
    lambda t: np.stack(np.gradient(t([[1, 2], [4, 8]]), 0.5)),
    lambda t: np.gradient(t([1.0, 4.0]), [0, 2]),
    lambda t: np.linalg.vecdot(t(X[2:, 1:]), [1, 2], axis=0),
    lambda t: np.linalg.matrix_power(t([[1, 1], [1, 0]]), 90),
    lambda t: np.linalg.matrix_power(t([[2, 1], [1, 3]]), -3),
    lambda t: np.allclose(t(X), X),
    lambda t: np.allclose(t(X), X, equal_nan=True),
    lambda t: np.allclose(t(1.0), np.inf),
    lambda t: np.allclose(t(np.uint8([1])), np.uint8([2]), atol=1),
]


@pytest.mark.parametrize("call", CALLS)
def test_edge_case_matches_numpy(call):
    with warnings.catch_warnings(action="ignore"):
        expected = call(np.array)
    assert_allclose(call(Tensor).numpy(), expected, rtol=1e-7, strict=True)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda t: np.quantile(t(X), np.nan), ValueError),
        (lambda t: np.quantile(t([]), 0.5), IndexError),
        (lambda t: np.nanmean(t(X), dtype=int), TypeError),
        (lambda t: np.cov(t(X[None])), ValueError),
        (lambda t: np.bincount(t([-1])), ValueError),
        (lambda t: np.bincount(t([1.0])), TypeError),
        (lambda t: np.bincount([1], t([1, 2])), ValueError),
        (lambda t: np.searchsorted(t([1]), 1, "middle"), ValueError),
        (lambda t: np.gradient(t([1, 2]), edge_order=2), ValueError),
        (lambda t: np.gradient(t(X), 1, 2, 3), TypeError),
        (lambda t: np.meshgrid(t([1]), indexing="yx"), ValueError),
        (lambda t: np.vecdot(t(X), [1]), ValueError),
        (lambda t: np.linalg.matrix_power(t(X[:2]), 2), np.linalg.LinAlgError),
        (lambda t: np.linalg.matrix_power(t(X), 0.5), TypeError),
    ],
)
def test_error_matches_numpy(call, error):
    for convert in (np.array, Tensor):
        with pytest.raises(error):
            call(convert)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.quantile(x, 0.4, method="nearest"),
        lambda x: np.cov(x, fweights=[1, 2, 1, 3]),
        lambda x: np.searchsorted(x, 3, sorter=[1, 3, 0, 2]),
        lambda x: np.vecdot(x, x, axis=0),
    ],
)
def test_unsupported_option_falls_back_to_numpy_on_constants(call):
    assert_array_equal(call(Tensor(X[3])), call(X[3]), strict=True)
    with pytest.raises(TypeError, match="has no derivative rule"):
        call(Tensor(X[3], requires_grad=True))


def test_skipped_nan_has_zero_gradient():
    gradient = grad(lambda x: np.nansum(np.nanmean(x**2, 1)))(X[:2])
    assert_allclose(gradient.data, np.nan_to_num(2 * X[:2] / 3))


def test_bincount_length_is_not_fixed_by_a_trace():
    count_values = jit(lambda x: np.bincount(x, minlength=3))
    for values in ([0, 1], [2, 2], [1, 0], [0, 5], [1, 1]):
        assert_array_equal(count_values(np.array(values)), np.bincount(values, minlength=3))
    with pytest.raises(ValueError, match="one shape"):
        vmap(lambda x: np.bincount(x, minlength=3))(np.array([[0, 1], [0, 5]]))


def test_searchsorted_memory_is_linear():
    values = Tensor(np.arange(5000.0))
    tracemalloc.start()
    indices = np.searchsorted(values, values)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_array_equal(indices.data, np.arange(5000))
    assert peak_bytes < 400 * len(values)


@pytest.mark.parametrize("function", [special.ndtr, special.log_ndtr, special.log_expit])
def test_special_function_is_accurate_in_both_tails(function):
    x = np.concatenate([-np.logspace(-3, 150, 200), np.linspace(-37, 37, 149), [np.inf, -np.inf, np.nan]])
    assert_allclose(function(Tensor(x)).data, function(x), rtol=1e-12)


def test_log_ndtr_derivative_is_the_inverse_mills_ratio():
    x = np.concatenate([-np.logspace(0, 100, 101), np.linspace(-10, 10, 41)])
    expected = np.sqrt(2 / np.pi) / special.erfcx(-x / np.sqrt(2))
    assert_allclose(grad(lambda x: special.log_ndtr(x).sum())(x).data, expected, rtol=1e-11)


def test_nanmean_does_not_overflow_in_float16():
    assert_array_equal(np.nanmean(Tensor(np.full(70_000, 2, np.float16))).data, np.float16(2), strict=True)


@pytest.mark.parametrize("equal_nan", [False, True])
def test_isclose_and_allclose_compile(equal_nan):
    def compare(a, b):
        return np.isclose(a, b, equal_nan=equal_nan), np.allclose(a, b, atol=0.1, equal_nan=equal_nan)

    compiled, values = (
        jit(compare, backend="native"),
        np.array([0, 1e-9, 1, 1 + 1e-6, np.inf, -np.inf, np.nan]),
    )
    a, b = np.meshgrid(values, values)
    for inputs in [(a, b), (a, a), (np.ones_like(a), np.ones_like(a) + 0.05)] * 2:
        for result, expected in zip(compiled(*inputs), compare(*inputs), strict=True):
            assert_array_equal(np.asarray(result), expected, strict=True)
    assert compiled.backend == "native"
