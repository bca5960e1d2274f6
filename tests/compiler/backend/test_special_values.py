"""Rounding of elementwise arithmetic, and zeros, infinities and NaN, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.compiler.backend.helpers import run_compiled

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about these inputs

DTYPES = [np.float32, np.float64]
UNARY = [
    np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.sqrt, np.sin, np.cos, np.tan,
    np.arcsin, np.arccos, np.arctan, np.sinh, np.cosh, np.tanh, np.arcsinh, np.arccosh, np.arctanh,
    np.absolute, np.sign, np.floor, np.ceil, np.rint, np.reciprocal, np.square, np.negative,
]  # fmt: skip
BINARY = [
    np.add, np.subtract, np.multiply, np.divide, np.power, np.arctan2, np.floor_divide, np.remainder,
    np.logaddexp, np.hypot,
]  # fmt: skip


def make_special_values(dtype):
    info = np.finfo(dtype)
    sizes = np.array([0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def assert_matches_numpy(functions, *arguments):
    results = run_compiled(lambda *arrays: [function(*arrays) for function in functions], *arguments)
    for function, result in zip(functions, results, strict=True):
        expected = function(*arguments)
        info, is_number = np.finfo(expected.dtype), ~np.isnan(expected)
        assert_allclose(result, expected, 8 * info.eps, info.smallest_subnormal, err_msg=str(function))
        assert_array_equal(np.signbit(result[is_number]), np.signbit(expected[is_number]), str(function))


@pytest.mark.parametrize("dtype", DTYPES)
def test_unary_functions_of_special_values(dtype):
    assert_matches_numpy(UNARY, make_special_values(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_binary_functions_of_special_values(dtype):
    values = make_special_values(dtype)
    assert_matches_numpy(BINARY, *np.meshgrid(values, values))


@pytest.mark.parametrize("dtype", DTYPES)
def test_constant_powers_of_special_values(dtype):
    exponents = [0.5, -0.5, 1.5, -1.5, 2.5, -1, 3, -3]
    powers = [lambda x, exponent=exponent: x**exponent for exponent in exponents]
    assert_matches_numpy(powers, make_special_values(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (5,), (300, 7)])
def test_arithmetic_rounds_as_numpy_does(shape, dtype):
    def compute(a, equal_to_a, b, c):
        return np.sqrt(a * a - equal_to_a * equal_to_a), a * b + c, c - a * b, (a + b) + c, a / b * c, a / 3

    rng = np.random.default_rng(0)
    a, b, c = (rng.uniform(1, 2, shape).astype(dtype) for _ in range(3))
    for result, expected in zip(run_compiled(compute, a, a.copy(), b, c), compute(a, a, b, c), strict=True):
        assert_array_equal(result, expected)
