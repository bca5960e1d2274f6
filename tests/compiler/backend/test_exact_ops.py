"""Ops whose compiled results must equal NumPy's to the last bit."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.compiler.backend.helpers import run_compiled
from tinygrad_nn import jit

INTEGERS = [np.int8, np.uint8, np.int32, np.int64, np.uint64]


def make_edge_values(dtype):
    if np.dtype(dtype).kind == "f":
        info = np.finfo(dtype)
        sizes = np.array([0, 0.1, 0.3, 1, 2.5, 6, 7, 1e9, info.tiny, info.max, np.inf, np.nan], dtype)
        return np.concatenate([sizes, -sizes])
    info = np.iinfo(dtype)
    values = [info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 3, 6, 7, info.max]
    return np.array([value for value in values if value >= info.min], dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, *INTEGERS])
def test_floor_division_and_remainders(dtype):
    a, b = make_edge_values(dtype)[:, None], make_edge_values(dtype)
    with np.errstate(all="ignore"):
        for actual, expected in zip(
            run_compiled(lambda a, b: (a // b, a % b), a, b), (a // b, a % b), strict=True
        ):
            assert_array_equal(actual, expected, strict=True)
            assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_powers_wrap_as_in_numpy(dtype):
    a, b = make_edge_values(dtype)[:, None], make_edge_values(dtype)[make_edge_values(dtype) >= 0]
    for actual, expected in zip(run_compiled(lambda a, b: (a**b, a**3), a, b), (a**b, a**3), strict=True):
        assert_array_equal(actual, expected, strict=True)


def test_a_negative_integer_power_is_an_error():
    power = jit(lambda a, b: a**b, backend="native")
    assert power(np.array([2, 3]), np.array([3, 2])).tolist() == [8, 9]
    with pytest.raises(ValueError, match="negative"):
        power(np.array([2, 3]), np.array([3, -2]))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int32, np.int64])
@pytest.mark.parametrize("batch_size", [2, 75])
def test_integer_products(dtype, batch_size):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-99, 99, shape) * (rng.random(shape) < 0.2) for shape in ((batch_size, 19), (19, 5)))

    def products(a, b):
        return a @ b, a.T @ a

    a, b = a.astype(dtype), b.astype(dtype)
    for actual, expected in zip(run_compiled(products, a, b), products(a, b), strict=True):
        assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint8, bool])
@pytest.mark.parametrize("shape", [(), (1,), (7,), (2, 9), (3001, 5), (70, 1, 3)])
def test_argmax_and_argmin_with_ties_and_nan(dtype, shape):
    rng = np.random.default_rng(0)
    special_values = [np.nan, np.inf, -np.inf, -0.0] if np.dtype(dtype).kind == "f" else []
    x = np.array(rng.choice([0, 1, 2] * 3 + special_values, shape), dtype)

    def find_indices(x):
        axes = [None, 0, -1][: 1 + len(shape)]
        indices = [find(x, axis=axis) for find in (np.argmax, np.argmin) for axis in axes]
        return [*indices, x.argmax(keepdims=True)]

    for actual, expected in zip(run_compiled(find_indices, x), find_indices(x), strict=True):
        assert_array_equal(actual, expected, strict=True)
