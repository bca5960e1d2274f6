"""Compiled sums stay accurate for any number of terms."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_nn as nn
from tests.compiler.backend.helpers import override_core_count, run_compiled, train_with_backend
from tinygrad_nn import SGD, Tensor

OFFSET = 101325.3  # equal terms all round the same way, which is the worst case


@pytest.fixture(params=[1, 16])
def core_count(request):
    with override_core_count(request.param):
        yield


def test_l2_penalty_of_a_large_parameter():
    table = Tensor(np.random.default_rng(0).standard_normal((200_000, 32), np.float32), requires_grad=True)
    exact = nn.l2_penalty([Tensor(table.data, dtype=np.float64, requires_grad=True)]).item()
    history = train_with_backend(
        "native", lambda x: nn.l2_penalty([table]), None, (np.ones(1),), SGD([table])
    )
    assert history.loss == [pytest.approx(exact, rel=2e-7)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("shape", "axis"), [((400_001, 3), 0), ((3, 400_001), 1), ((701, 9, 203), None)])
def test_sums_of_equal_terms(shape, axis, dtype, core_count):
    x = np.full(shape, OFFSET, dtype)
    untiled_source = Tensor(x)
    tiled, untiled = run_compiled(lambda x: (x.sum(axis), untiled_source.sum(axis)), x)
    exact = float(x.flat[0]) * (x.size if axis is None else shape[axis])
    assert_allclose([tiled, untiled.data], exact, rtol=8 * np.finfo(dtype).eps)


def test_weight_gradient_over_a_large_batch(core_count):
    x, layer = np.full((600_000, 7), 1.1, np.float32), nn.Dense(7, 7, rng=0)
    before = layer.weight.data.copy()
    train_with_backend(
        "native", lambda x: layer(x).sum() + layer(2 * x).sum(), None, (x,), SGD(layer.parameters(), lr=1)
    )
    assert_allclose(before - layer.weight.data, 3 * len(x) * float(x[0, 0]), rtol=2e-6)


@pytest.mark.parametrize("shapes", [((1, 1_000_003), (1_000_003,)), ((3, 200_001), (200_001, 9))])
def test_long_products(shapes):
    a, b = (Tensor(np.full(shape, 1.1, np.float32)) for shape in shapes)
    exact = float(np.float32(1.1)) ** 2 * a.shape[1]
    assert_allclose(
        run_compiled(lambda x: x.sum() * (a @ b), np.ones(2, np.float32) / 2).data, exact, rtol=1e-5
    )


def test_infinity_and_nan_survive_compensation(core_count):
    x = np.ones((20_000, 4), np.float32)
    x[5, 0], x[7, 1], x[[3, 19_000], 2] = math.inf, math.nan, [math.inf, -math.inf]
    untiled_source = Tensor(x)
    for actual in run_compiled(lambda x: (Tensor(x).sum(0), untiled_source.sum(0)), x):
        assert_array_equal(actual.data, [math.inf, math.nan, math.nan, 20_000])
