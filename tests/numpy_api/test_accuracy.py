"""Composed functions keep NumPy's exact cases and its precision, on both back ends."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from tinygrad_nn import SGD, Tensor, grad, gradcheck, train

each_backend = pytest.mark.parametrize("backend", ["numpy", "native"])
each_float = pytest.mark.parametrize("dtype", [np.float64, np.float32])
INF, NAN = np.inf, np.nan


def evaluate_on_backend(backend, function, *arrays):
    """`function` of `arrays`, as a training step on `backend` computes it."""
    inputs = [Tensor(array) for array in arrays]
    result, weight = Tensor(np.zeros_like(function(*inputs).data)), Tensor(1.0, requires_grad=True)

    def cost(x):
        result.data = function(*inputs)
        return weight * x.sum()

    assert train(cost, None, (np.ones(1),), SGD([weight]), backend=backend).backend == backend
    return result.data


@each_backend
@each_float
def test_logarithms_of_powers_are_integers(backend, dtype):
    limits = np.finfo(dtype)
    tens = np.arange(int(np.log10(limits.tiny)), int(np.log10(limits.max)) + 1)
    twos = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    assert_array_equal(
        evaluate_on_backend(backend, np.log10, np.array([f"1e{n}" for n in tens]).astype(dtype)), tens
    )
    assert_array_equal(evaluate_on_backend(backend, np.log2, np.ldexp(dtype(1), twos)), twos)
    twos = twos[twos >= limits.minexp]  # compiled code stores anything smaller as 0
    assert_array_equal(evaluate_on_backend(backend, np.exp2, twos.astype(dtype)), np.ldexp(dtype(1), twos))


@each_backend
@each_float
def test_counting_digits_and_bits(backend, dtype):
    def compute_floor(function, x):
        return evaluate_on_backend(backend, lambda x: np.floor(function(x)), x.astype(dtype))

    n = np.arange(1, np.finfo(dtype).precision)
    assert_array_equal(compute_floor(np.log10, np.stack([10**n - 1, 10**n, 10**n + 1])), [n - 1, n, n])
    assert_array_equal(
        compute_floor(np.log2, np.stack([8**n - 1, 8**n, 8**n + 1])), [3 * n - 1, 3 * n, 3 * n]
    )


@each_backend
@each_float
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (np.hypot, ([3, 5, 8, 7, 20, 9, 119, 0], [4, 12, 15, 24, 21, 40, 120, 0])),
        (np.degrees, (np.pi * np.array([1, 0.5, 2, 1 / 3, 1 / 6]),)),
        (np.radians, ([180, 90, 60, 45, 1],)),
        (np.log10, ([0, -1, INF, NAN, 1],)),
        (lambda x: np.linspace(x, 0.7, 8)[::7], ([0.1, -3.3],)),
        (np.interp, ([0.1, 0.3, 0.7, -INF, INF, NAN], [0.1, 0.3, 0.7], [0.9, 0.1, 1 / 3])),
        (np.interp, ([0, 1, 2], [0, 0, 1, 1, 2, 2], [1, 2, 3, 4, 5, 6])),
        (np.fmax, ([NAN, 1, NAN, -INF], [2, NAN, NAN, NAN])),
        (np.fmin, ([NAN, 1, NAN, INF], [2, NAN, NAN, NAN])),
        (np.nan_to_num, ([NAN, INF, -INF, 1],)),
        (np.tril, ([[1, NAN], [INF, 2]],)),
        (np.sinc, ([0],)),
        (special.erf, ([0, INF, -INF, NAN, 30],)),
        (special.erfc, ([0, INF, -INF, NAN, -30],)),
        (special.expit, ([0, INF, -INF, NAN],)),
        (special.logit, ([0, 0.5, 1, 2, -1],)),
        (special.xlogy, ([0, 0, 0, 0, 1, 2], [0, -1, INF, NAN, 0, 1])),
    ],
)
def test_exact_cases(function, arguments, backend, dtype):
    arrays = [np.array(values, dtype) for values in arguments]
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    assert_array_equal(evaluate_on_backend(backend, function, *arrays), expected, strict=True)


@pytest.mark.parametrize(
    ("function", "x", "rtol"),
    [
        (special.erf, np.geomspace(1e-300, 6, 3000), 1e-14),
        (special.erf, np.linspace(-6, 6, 1000), 1e-14),
        (special.erfc, np.linspace(-6, 26, 1000), 1e-12),
        (special.logit, np.r_[0.5 + np.geomspace(1e-15, 0.499, 99), np.geomspace(1e-300, 0.49, 99)], 1e-14),
        (np.log10, np.r_[1 + np.geomspace(1e-15, 9, 99), np.geomspace(1e-320, 1e308, 99)], 1e-15),
        (np.sinc, np.linspace(-0.9, 0.9, 99), 1e-14),
    ],
)
def test_small_results_have_full_relative_precision(function, x, rtol):
    assert_allclose(function(Tensor(x)).data, function(x), rtol=rtol)


@pytest.mark.parametrize("x", [0.0, 1e-9])
def test_sinc_is_smooth_at_zero(x):
    assert grad(np.sinc)(x).item() == pytest.approx(-(np.pi**2) / 3 * x, rel=1e-12, abs=0)
    assert grad(grad(np.sinc))(x).item() == pytest.approx(-(np.pi**2) / 3, rel=1e-12)


def test_xlogy_has_a_derivative_where_x_is_zero():
    assert gradcheck(special.xlogy, 0.0, 3.0)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_a_long_convolution(mode):
    a, v = np.random.default_rng(0).normal(size=(2, 700))
    assert_allclose(np.convolve(Tensor(a), v[:600], mode).data, np.convolve(a, v[:600], mode), atol=1e-11)


@each_float
def test_interp_accepts_xp_that_decreases_by_rounding(dtype):
    weights = np.maximum(np.random.default_rng(0).normal(size=300), 0).astype(dtype)
    cdf, levels = np.cumsum(Tensor(weights)), np.linspace(1, 50, 20)
    assert np.any(np.diff(cdf.data) < 0)
    expected = np.interp(levels, np.cumsum(weights), np.arange(300))
    assert_allclose(np.interp(levels, cdf, np.arange(300)).data, expected, rtol=1e-5)


def test_interp_rejects_unsorted_xp():
    with pytest.raises(ValueError, match="increasing order"):
        np.interp(Tensor(0.5), [1, 0], [2, 3])


@each_backend
@pytest.mark.parametrize("function", [np.mean, np.var, np.std])
@pytest.mark.parametrize("axis", [0, None])
def test_statistics_are_accurate_with_a_large_offset(function, axis, backend):
    x = np.float32(101325.3 + np.random.default_rng(0).normal(size=(100_000, 3)) * [0, 0.1, 1])
    actual = evaluate_on_backend(backend, lambda x: function(x, axis), x)
    assert actual.dtype == np.float32
    assert_allclose(actual, function(x.astype(float), axis), rtol=1e-6)


@each_backend
@pytest.mark.parametrize(
    ("value", "dtype"),
    [(3e9, np.int32), (2.0**31, np.int32), (2.0**63, np.int64), (-1, np.uint8), (256, np.uint8), (NAN, int)],
)
def test_a_cast_out_of_range_is_an_error_at_any_step(value, dtype, backend):
    weight, x = Tensor(1.0, requires_grad=True), np.ones(50)
    x[-1] = 2

    def cost(x):
        return weight * np.where(x > 1, value, x).astype(dtype).sum()

    with pytest.raises(ValueError, match=f"{np.dtype(dtype)} cannot hold"):
        train(cost, None, (x,), SGD([weight]), batch_size=1, shuffle=False, backend=backend)


@each_backend
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([-0.9, 255.9], np.uint8),
        ([-(2.0**31) - 0.9, 2.0**31 - 0.1], np.int32),
        (np.float32([-(2.0**31), 2.0**31 - 128]), np.int32),
        ([-(2.0**63), 2.0**63 - 1024], np.int64),
    ],
)
def test_cast_accepts_the_dtype_limits(values, dtype, backend):
    assert evaluate_on_backend(backend, lambda x: x.astype(dtype), values).tolist() == [
        int(value) for value in values
    ]
