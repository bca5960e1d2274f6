"""Callbacks: ops that Python computes during a compiled step."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_nn as nn
from tests.compiler.backend.helpers import capture_plan, observe_launches, run_compiled, train_with_backend
from tinygrad_nn import SGD, Tensor, jit, primitive
from tinygrad_nn.compiler.backend_settings import override_settings
from tinygrad_nn.compiler.codegen.driver import Control
from tinygrad_nn.compiler.passes.cost_model import Thresholds

cbrt = primitive(np.cbrt, lambda g, out, x: g / (3 * out**2))


@pytest.mark.parametrize("batch_size", [None, 70])
def test_custom_primitive_training_matches_eager(batch_size):
    rng = np.random.default_rng(0)
    data, losses = (rng.normal(size=(300, 4)), rng.normal(size=(300, 2))), []
    for backend in ("numpy", "native"):
        first, second = nn.Dense(4, 6, dtype=float, rng=0), nn.Dense(6, 2, dtype=float, rng=1)
        model = nn.Sequential(first, lambda x: cbrt(1 + x * x), second)
        options = {"epochs": 5, "batch_size": batch_size, "rng": 0}
        losses.append(
            train_with_backend(backend, model, nn.MSELoss(), data, SGD(model.parameters()), **options).loss
        )
    assert_allclose(*losses, rtol=1e-12)


def test_functions_sharing_a_plan_keep_their_unhashable_params():
    scaled = primitive(lambda x, by: x * by["factors"][0], None)
    x = np.arange(3.0)
    twice = jit(lambda x: scaled(x, by={"factors": [2]}), backend="native")
    thrice = jit(lambda x: scaled(x, by={"factors": [3]}), backend="native")
    assert capture_plan(twice, x).command_buffer is capture_plan(thrice, x).command_buffer
    for _ in range(6):  # later calls take the fast path
        assert (twice(x).tolist(), thrice(x).tolist()) == ([0, 2, 4], [0, 3, 6])
    assert twice.backend == thrice.backend == "native"


def test_callback_accepts_any_layout_and_suppresses_warnings():
    mixed = primitive(lambda mask, a, b: np.log(mask.view(np.uint8) * a + b), None, None, None)
    x, w = np.arange(12.0).reshape(3, 4), Tensor(np.arange(-12.0, 0).reshape(4, 3))
    with np.errstate(all="ignore"):
        expected = np.log((x > 2) * x[::-1] + w.data.T)
    assert_array_equal(run_compiled(lambda x: mixed(x > 2, x[::-1], w.T), x).data, expected)


def make_failing_op(error):
    def forward(x):
        if x.max() == 7:
            raise error
        return x

    return primitive(forward, None)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_callback_exception_keeps_steps_atomic(error):
    op, w = make_failing_op(error), Tensor(0.0, requires_grad=True)
    optimizer, data = SGD([w], lr=1), (np.arange(10.0),)
    with pytest.raises(error):
        nn.train(
            lambda x: (w * op(x)).sum(), None, data, optimizer, batch_size=1, shuffle=False, backend="native"
        )
    assert (w.item(), optimizer.steps) == (-21, 7)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_call_after_an_exception_restarts_from_the_first_phase(error):
    op, count = make_failing_op(error), Tensor(0.0)

    @jit(backend="native")
    def step(x):
        count.data = count.data + op(2 * x / 2).data

    for _ in range(5):
        step(np.array(1.0))
    with pytest.raises(error):
        step(np.array(7.0))
    step(np.array(2.0))
    assert (count.item(), step.backend) == (7, "native")


def test_an_op_whose_result_is_unused_still_raises():
    @jit(backend="native")
    def checked(a):
        np.linalg.cholesky(a)
        return a + 1

    checked(np.eye(2))
    with pytest.raises(np.linalg.LinAlgError):
        checked(-np.eye(2))


@pytest.mark.parametrize("forward", [lambda x: x[x > 0], lambda x: x if x.min() > 0 else x.astype(int)])
def test_changed_result_shape_or_dtype_falls_back(forward):
    op = primitive(forward, None)
    function = jit(lambda x: op(x) * 2, backend="native")
    function(np.array([1.5, 2.5]))
    assert function.backend == "native"
    x = np.array([1.5, -2.5])
    assert_array_equal(function(x).data, forward(x) * 2, strict=True)
    assert function.backend == "numpy"


def test_a_forward_that_reads_a_tensor_never_sees_a_stale_value():
    results = []
    for backend in ("numpy", "native"):
        w = Tensor(1.0, requires_grad=True)
        op = primitive(lambda x, w=w: x * w.item(), None)
        optimizer = SGD([w], lr=0.1)
        nn.train(
            lambda x, w=w, op=op: (w * op(x)).sum(), None, (np.ones(1),), optimizer, epochs=9, backend=backend
        )
        results.append(w.item())
    assert results == [pytest.approx(0.9**9)] * 2


def test_cached_plan_references_no_user_object():
    def run():
        def forward(x, table):
            return x + table

        op = primitive(forward, None)
        run_compiled(lambda x: op(x, table=np.ones(5)), np.ones(5))
        return weakref.ref(forward)

    reference = run()
    gc.collect()
    assert reference() is None


@pytest.fixture
def force_blas():
    thresholds = Thresholds(min_blas_multiply_adds=0, min_blas_matrix_size=0, max_partial_weight_elements=0)
    with override_settings(thresholds=thresholds):
        yield


def test_blas_gets_matrices_of_every_layout(force_blas):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(20, 6)), rng.normal(size=(6, 20)).astype(np.float32)

    def products(a, b):
        return a @ b, (a @ b).T, a.T @ b.T, a[::-2, ::2] @ b[:3], np.broadcast_to(a[0], (4, 6)) @ b

    function = jit(products, backend="native")
    for actual, expected in zip(function(a, b), products(a, b), strict=True):
        assert_allclose(actual, expected, rtol=0, atol=1e-13)
    assert function.backend == "native"
    assert "contract" not in function.explain()


def test_workers_are_stopped_during_a_blas_product(force_blas, monkeypatch):
    executors, running_states, matmul = [], [], np.matmul
    function = jit(lambda a: a @ a, backend="native")
    with override_settings(thread_count=2), observe_launches(lambda executor, _: executors.append(executor)):
        function(np.eye(3))

    def record_matmul(*args, **kwargs):
        running_states.append(executors[0].control[Control.RUNNING])
        return matmul(*args, **kwargs)

    monkeypatch.setattr(np, "matmul", record_matmul)
    executors[0].run(1)
    assert running_states == [-1]


@pytest.mark.parametrize(
    ("shapes", "uses_blas"), [(((600, 600), (600, 600)), True), (((60_000, 64), (64, 64)), False)]
)
def test_only_products_of_large_matrices_go_to_blas(shapes, uses_blas):
    a, b = (np.ones(shape, np.float32) for shape in shapes)
    function = jit(lambda a, b: a @ b, backend="native")
    assert np.all(function(a, b) == len(b))
    assert ("blas_product" in function.explain()) == uses_blas


@pytest.mark.parametrize("batch_size", [2, 40, 5000])
def test_callback_reads_a_batch_reduction(batch_size):
    x = np.random.default_rng(0).normal(size=(batch_size, 5))
    ranked, scale = Tensor(np.zeros((5, 5))), Tensor(1.0, requires_grad=True)

    def cost(batch):
        ranked.data = np.sort(batch.T @ np.tanh(batch))
        return scale * batch.sum()

    train_with_backend("native", cost, None, (x,), SGD([scale]))
    np.testing.assert_allclose(ranked.data, np.sort(x.T @ np.tanh(x)), rtol=1e-10)
