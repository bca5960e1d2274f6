"""Compiled steps against NumPy's, and against gradients derived by hand."""

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import tinygrad_nn as nn
from tests import hand_derived
from tests.compiler.backend import random_cases
from tests.compiler.backend.helpers import (
    override_core_count,
    record_programs,
    run_compiled,
    train_with_backend,
)
from tests.ops.op_table import TABLE
from tinygrad_nn import SGD, Tensor


@settings(max_examples=30)
@given(hand_derived.problems())
def test_a_step_follows_the_hand_derived_gradients(problem):
    X, Y, parameters = problem
    hidden, features = parameters["W1"].shape
    model = nn.Sequential(
        nn.Dense(features, hidden, nn.tanh, dtype=np.float64),
        nn.Dense(hidden, 1, nn.sigmoid, dtype=np.float64),
    )
    tensors = dict(zip(hand_derived.NAMES, model.parameters(), strict=True))
    for name, tensor in tensors.items():
        tensor.data = parameters[name].reshape(tensor.shape)
    history = train_with_backend("native", model, nn.BCELoss(), (X.T, Y.T), SGD(model.parameters(), lr=1))
    assert history.loss == [pytest.approx(hand_derived.cost(X, Y, parameters), abs=1e-9)]
    for name, expected in hand_derived.gradients(X, Y, parameters).items():
        update = parameters[name] - tensors[name].data.reshape(expected.shape)
        np.testing.assert_allclose(update, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("seed", range(80))
def test_random_models_and_graphs(seed):
    random_cases.check(seed)


@pytest.mark.parametrize("seed", range(80, 92))
def test_random_models_and_graphs_on_other_cpus(seed, other_cpu):
    random_cases.check(seed)


@pytest.mark.parametrize("seed", [302408, 303980, 304700])
def test_float64_sum_over_a_mostly_padded_tile(seed, other_cpu):
    random_cases.check(seed)


# The only entries that may use a callback. Only an empty array may prevent compilation.
CALLBACK_OPS = {
    "median", "quantile", "qr", "lstsq",
    "trigamma", "polygamma", "sort", "argsort", "eigh", "eigvalsh", "svd", "svdvals", "norm of matrices",
}  # fmt: skip


@pytest.mark.parametrize("name", [name for name in TABLE if not name.startswith("sparse")])
@settings(max_examples=4)
@given(data=st.data())
def test_every_op_has_the_same_value_and_gradient(name, data):
    case = data.draw(TABLE[name])
    dtype = data.draw(st.sampled_from(case.dtypes))
    inputs = case.inputs(dtype)
    expected = np.asarray(case.reference(*inputs))
    weights = np.random.default_rng(0).normal(size=expected.shape)
    results = []
    for backend in ("numpy", "native"):
        leaves = [Tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
        scale, value = Tensor(1.0, requires_grad=True), Tensor(np.zeros_like(expected))

        def cost(x, leaves=leaves, scale=scale, value=value):
            result = case.function(*leaves)
            value.data = result.detach()
            return scale * np.sum(result * weights)

        optimizer = SGD([scale, *[leaf for leaf in leaves if leaf.requires_grad]], lr=1)
        try:
            with record_programs() as programs:
                train_with_backend(backend, cost, None, (np.ones(1),), optimizer)
        except RuntimeError as error:
            has_empty_array = any(x.size == 0 for x in [*inputs, expected])
            if backend == "native" and has_empty_array and "empty array" in str(error):
                reject()
            raise
        assert name in CALLBACK_OPS or not any(program.plan.has_callbacks for program in programs)
        results.append([value.data, scale.data, *[leaf.data for leaf in leaves]])
    tolerance = 1e-11 if {expected.dtype, np.dtype(dtype)}.isdisjoint([np.dtype("f4")]) else 1e-4
    for eager, native in zip(*results, strict=True):
        np.testing.assert_allclose(native, eager, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, empty: np.concatenate([x, empty]),
        lambda x, empty: x + empty.sum(axis=0),
        lambda x, empty: x + empty.T @ empty,
        lambda x, empty: x + np.trace(x, 2),
        lambda x, empty: x + x[2:].sum(),
    ],
)
def test_empty_operands_contribute_zero(function):
    x, empty = Tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True), Tensor(np.zeros((0, 2)))
    value, gradient = run_compiled(
        lambda: (function(x, empty), nn.grad(lambda x: function(x, empty).sum())(x))
    )
    np.testing.assert_array_equal(value.data, x.data)
    np.testing.assert_array_equal(gradient.data, np.ones((2, 2)))


@pytest.mark.parametrize(
    ("sizes", "batch_size"), [((300, 130, 7), 200), ((3, 5, 2), 20_000), ((128, 128, 3), 1)]
)
def test_large_layers_and_batches(sizes, batch_size):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(batch_size, sizes[0])), rng.integers(0, sizes[2], batch_size)
    states = []
    for backend in ("numpy", "native"):
        first, second = (nn.Dense(*sizes[k : k + 2], dtype=np.float64, rng=k) for k in (0, 1))
        model = nn.Sequential(first, nn.tanh, second, nn.softmax)
        train_with_backend(
            backend, model, nn.CrossEntropy(), data, SGD(model.parameters(), momentum=0.5), epochs=12
        )
        states.append(model.state_dict())
    for name, expected in states[0].items():
        np.testing.assert_allclose(states[1][name], expected, rtol=0, atol=1e-12)


def test_cross_sample_op_runs_after_all_tiles():
    x, w = np.random.default_rng(0).normal(size=(1000, 3)), Tensor(2.0, requires_grad=True)
    history = train_with_backend("native", lambda x: ((w * x)[::-1] * x).sum(), None, (x,), SGD([w], lr=1))
    assert history.loss == [pytest.approx(2 * np.sum(x[::-1] * x))]
    assert w.item() == pytest.approx(2 - np.sum(x[::-1] * x))


@pytest.mark.parametrize("core_count", [1, 2, 5])
def test_batch_reduction_completes_before_its_consumers(core_count):
    x, w = np.linspace(0, 1, 50_000), Tensor(1.0, requires_grad=True)
    with override_core_count(core_count):
        history = train_with_backend("native", lambda x: (w * x * x.sum()).sum(), None, (x,), SGD([w]))
    assert history.loss == [pytest.approx(25_000**2)]


def test_custom_activation_loss_and_optimizer_compile():
    class RMSProp(nn.Optimizer):
        def initial_state(self, param):
            return {"square": np.ones_like(param)}

        def update(self, param, grad, state):
            square = 0.9 * state["square"] + 0.1 * grad**2
            return param - self.lr * grad / np.sqrt(square), {"square": square}

    def mish(x):
        return x * np.tanh(np.log1p(np.exp(x)))

    def focal(p, y):
        return -np.mean(np.sum(y * (1 - p) ** 2 * np.log(p), axis=1))

    rng = np.random.default_rng(0)
    data = rng.normal(size=(50, 4)), nn.onehot(rng.integers(0, 3, 50), 3)
    losses = []
    for backend in ("numpy", "native"):
        model = nn.Sequential(nn.Dense(4, 6, mish, rng=0), nn.Dense(6, 3, nn.softmax, rng=1))
        losses.append(
            train_with_backend(backend, model, focal, data, RMSProp(model.parameters(), 0.01), epochs=20).loss
        )
    np.testing.assert_allclose(*losses, rtol=1e-5)
    assert losses[0][-1] < losses[0][0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("row", "column"), [(0, 0), (1, 70), (2, 132)])
def test_one_overflow_in_an_update_fused_with_its_gradient_fails_the_step(dtype, row, column):
    weight = Tensor(np.zeros((3, 133), dtype), requires_grad=True)
    optimizer = SGD([weight], lr=4.0)

    @nn.jit(backend="native")
    def step(x, output_grad):
        optimizer.zero_grad()
        ((x @ weight.T) * output_grad).sum().backward()
        optimizer.step()

    x, output_grad = np.ones((2, 133), dtype), np.zeros((2, 3), dtype)
    step(x, output_grad)
    assert step.backend == "native"
    x[0, column] = output_grad[0, row] = np.sqrt(np.finfo(dtype).max / 2)  # the loss stays 0
    with np.errstate(over="ignore"), pytest.raises(FloatingPointError):
        step(x, output_grad)
    np.testing.assert_array_equal(weight.data, np.zeros((3, 133)))
