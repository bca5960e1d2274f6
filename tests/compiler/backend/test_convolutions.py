"""Compiled convolutions against eager ones: rewritten transposed convolutions, margins and recomputation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_nn as nn
from tests.compiler.backend.helpers import capture_plan, run_compiled
from tests.compiler.backend.random_cases import make_small_thresholds
from tinygrad_nn.compiler.backend_settings import override_settings
from tinygrad_nn.compiler.memory import KernelContext


def make_gradient_function(model):
    def compute_gradients(x):
        return list(nn.gradient(lambda: np.sin(model(x)).sum(), model.parameters()).values())

    return compute_gradients


def check_gradients(seed):
    rng = np.random.default_rng(seed)
    axis_count, groups = rng.integers(1, 3), rng.choice([1, 1, 2, 4])
    options = {"dtype": np.float64, "rng": rng}
    kernel_size, dilation = rng.integers(1, 5, axis_count), rng.integers(1, 3, axis_count)
    padding = np.maximum((kernel_size - 1) * dilation // 2 + rng.integers(-1, 2, axis_count), 0)
    layer_class = getattr(nn, f"{rng.choice(['Conv', 'ConvTranspose'])}{axis_count}d")
    model = nn.Sequential(
        getattr(nn, f"Conv{axis_count}d")(2, 4, 1, **options),
        nn.BatchNorm(4, dtype=np.float64) if seed % 2 else nn.GroupNorm(2, 4, dtype=np.float64),
        nn.relu,
        layer_class(
            4,
            groups * rng.integers(1, 4),
            kernel_size.tolist(),
            rng.choice([1, 1, 1, 2]),
            padding.tolist(),
            dilation=dilation.tolist(),
            groups=groups,
            **options,
        ),
    )
    x = rng.normal(size=(rng.choice([1, 3, 4, 9, 21]), 2, *rng.integers(7, 14, axis_count)))
    compute_gradients = make_gradient_function(model)
    with override_settings(thresholds=make_small_thresholds(seed)):
        compiled = run_compiled(compute_gradients, x)
    for actual, expected in zip(compiled, compute_gradients(x), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-13 * x.size)


@settings(max_examples=8, deadline=None)
@given(st.integers(0, 9999))
def test_gradients_match_eager_gradients(seed):
    check_gradients(seed)


@pytest.mark.parametrize(("padding", "groups", "is_rewritten"), [(1, 1, True), (1, 2, True), (0, 1, False)])
def test_transposed_convolution_is_rewritten_unless_that_adds_many_terms(padding, groups, is_rewritten):
    layer = nn.ConvTranspose2d(2, 4, 3, padding=padding, groups=groups, rng=0)
    x = np.random.default_rng(0).normal(size=(8, 2, 4, 4)).astype(np.float32)
    forward = nn.jit(lambda x: layer(x), "native")
    np.testing.assert_allclose(forward(x).data, layer(x).data, rtol=0, atol=1e-5)
    assert ("by 1 x -1" in forward.explain()) == is_rewritten


def test_batch_normalisation_keeps_one_copy_of_its_input_between_phases():
    model = nn.Sequential(nn.Conv2d(1, 4, 1, bias=False, rng=0), nn.BatchNorm(4), nn.relu)
    x = np.random.default_rng(0).normal(size=(16, 1, 31, 31)).astype(np.float32)
    plan = capture_plan(nn.jit(lambda x: model(x).sum(), "native"), x)
    activation_bytes = 4 * x[0].nbytes * plan.tiling.pitch
    assert activation_bytes <= plan.sizes[KernelContext.PERSISTENT] < 2 * activation_bytes
    assert plan.sizes[KernelContext.FIXED] < activation_bytes
