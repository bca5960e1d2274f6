"""Dense layers of any widths, whose kernels take lengths and strides as arguments, against NumPy by hand."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.compiler.backend.helpers import capture_plan
from tests.compiler.backend.random_cases import make_small_thresholds
from tinygrad_nn import Tensor, gradient, jit
from tinygrad_nn.compiler.backend_settings import override_settings
from tinygrad_nn.compiler.passes.cost_model import Thresholds

WIDTHS = st.integers(1, 70)


def cost(weights, x):
    return np.sum(np.sin(np.tanh(x @ weights[0].T + weights[1]) @ weights[2].T))


def check_gradients(seed, batch_size, inputs, hidden, outputs):
    rng, dtype = np.random.default_rng(seed), (np.float32, np.float64)[seed % 2]
    shapes = (batch_size, inputs), (hidden, inputs), (hidden,), (outputs, hidden)
    x, w, b, v = (rng.uniform(-1, 1, shape).astype(dtype) / shape[-1] ** 0.5 for shape in shapes)
    tensors = [Tensor(values, requires_grad=True) for values in (w, b, v)]
    with override_settings(thresholds=make_small_thresholds(seed)):
        gradients = jit(lambda x: list(gradient(lambda: cost(tensors, x), tensors).values()), "native")(x)
    h = np.tanh(x.astype(float) @ w.T + b)
    g = np.cos(h @ v.T)
    inner = g @ v * (1 - h * h)
    for actual, expected in zip(gradients, (inner.T @ x, inner.sum(0), g.T @ h), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=100 * np.finfo(dtype).eps * batch_size)


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 999), st.integers(1, 100), WIDTHS, WIDTHS, WIDTHS)
def test_gradients(seed, batch_size, inputs, hidden, outputs):
    check_gradients(seed, batch_size, inputs, hidden, outputs)


def test_layers_of_other_widths_share_their_kernels():
    def get_kernels(hidden):
        w, v = Tensor(np.ones((hidden, 40), np.float32)), Tensor(np.ones((12, hidden), np.float32))
        forward = jit(lambda x: np.tanh(x @ w.T) @ v.T, "native")
        return set(capture_plan(forward, np.ones((32, 40), np.float32)).functions)

    assert get_kernels(48) == get_kernels(72)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("inputs", "outputs"), [(2, 8), (5, 16), (8, 128), (33, 48), (7, 21)])
def test_weight_is_transposed_for_a_single_long_sequence(inputs, outputs, dtype):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(1, 30, inputs)).astype(dtype), rng.normal(size=(outputs, inputs)).astype(dtype)
    weight = Tensor(w)
    with override_settings(thresholds=Thresholds(min_lane_utilization=np.inf)):  # no tiling
        forward = jit(lambda x: np.einsum("nti,oi->nto", x, weight), "native")
        plan = capture_plan(forward, x)
        np.testing.assert_allclose(forward(x).data, x @ w.T, rtol=0, atol=100 * np.finfo(dtype).eps)
    assert "to a new layout" in forward.explain() or outputs < plan.tiling.lanes


@pytest.mark.parametrize(("batch_size", "inputs", "outputs"), [(1, 67, 5), (2, 64, 2), (3, 75, 38)])
def test_small_batch_gradient_is_fused_with_the_update(batch_size, inputs, outputs):
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=(row_count, inputs)).astype(np.float32) for row_count in (batch_size, outputs))
    weight = Tensor(w, requires_grad=True)

    @jit(backend="native")
    def step(x):
        weight.data -= 0.5 * gradient(lambda: np.sin(x @ weight.T).sum(), [weight])[weight]

    thresholds = Thresholds(min_lane_utilization=np.inf, min_parallel_elements=1)  # tasks partition the rows
    with override_settings(thresholds=thresholds, thread_count=3):
        step(x)
    np.testing.assert_allclose(weight.data, w - 0.5 * np.cos(x @ w.T).T @ x, rtol=0, atol=1e-4)
    assert step.explain().count("\n  product") == 1  # the forward pass
