"""Ordinary code compiles, and a fallback reason names one construct with a hint."""

import dataclasses
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_nn as nn
from tinygrad_nn import Tensor, jit

X, TABLE = np.linspace(0, 1, 4), np.arange(5.0)


def test_a_long_float32_mean_of_an_array_compiles():
    x = (100 + np.random.default_rng(0).normal(size=(300_000, 10)) / 10).astype(np.float32)
    mean = jit(lambda x: x.mean(0), backend="native")(x)
    assert_allclose(mean, x.mean(0, dtype=np.float64), rtol=1e-6)


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    x: np.ndarray
    weight: float

    @property
    def weighted(self):
        return self.x * self.weight


def test_a_dataclass_batch_and_an_import_compile():
    @jit(backend="native")
    def step(batch):
        import math

        from numpy import tanh

        return Batch(tanh(batch.weighted), math.pi)

    for weight in (1.0, 2.0):
        result = step(Batch(X + weight, weight))
        assert_allclose(result.weighted, np.pi * np.tanh((X + weight) * weight))
        assert step.backend == "native"


def integrate(x):
    t = x.sum()
    while t < 10:
        t = t + 1
    return t


@pytest.mark.parametrize(
    ("function", "hint"),
    [
        (lambda x: TABLE[x.argmax()], r"index a NumPy array\. Write Tensor\(table\)\[index\]\."),
        (integrate, r"`while` loop\. Loop a fixed number of times"),
        (lambda x: x if x.sum() > 0 else -x, r"branch\. Use np\.where\."),
        (lambda x: np.roll(x, x.argmax()), r"roll\(\)\. Index with"),
        (lambda x: x[x > 0], r"mask\. Use np\.where"),
        (lambda x: float(x.sum()), r"float\(\)\. Use \.item\(\)\."),
    ],
)
def test_each_kind_of_value_read_gets_its_own_hint(function, hint):
    with pytest.raises(
        RuntimeError, match=rf"test_fallback_reasons\.py, line \d+: it reads a tensor's value.*{hint}"
    ):
        jit(function, backend="native")(X)


@pytest.mark.parametrize(
    ("function", "make_argument", "reason"),
    [
        (lambda step_index: X * min(1.0, step_index / 5000), int, r"step_index needs.*np\.minimum"),
        (lambda batch: np.tanh(batch).sum(), np.ones, "the shape of batch keeps changing"),
        (lambda rows: X[rows], lambda index: slice(index), "rows keeps changing"),
    ],
)
def test_a_varying_argument_is_named(function, make_argument, reason):
    compiled = jit(function)
    with pytest.warns(UserWarning, match=reason) as caught:
        for index in range(1, 3000):
            compiled(make_argument(index))
    assert len(caught) == 1
    assert reason.split()[0] in compiled.backend_reason


def test_only_an_explicit_jit_warns_and_only_once():
    log = []
    compiled = jit(lambda x: log.append(x))
    with pytest.warns(UserWarning, match=r"test_fallback_reasons\.py, line \d+: it changes log") as caught:
        for _ in range(1000):
            compiled(X)
    assert [warning.filename for warning in caught] == [__file__]
    w = Tensor(0.0, requires_grad=True)
    with warnings.catch_warnings(action="error"):
        nn.train(lambda x: log.append(x) or w * w, None, (X,), nn.SGD([w]), epochs=300)
    assert len(log) == 1300
