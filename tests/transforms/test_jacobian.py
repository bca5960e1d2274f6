import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.transforms.looping import draw_matrices, programs
from tinygrad_nn import Tensor, grad, jacobian, no_grad, primitive
from tinygrad_nn.transforms.jacobian import settings as jacobian_settings
from tinygrad_nn.transforms.vmap import vmap


@settings(max_examples=20)
@given(programs(), st.integers(0, 2**32 - 1), st.sampled_from(["unchunked", "in chunks", "by columns"]))
def test_each_row_is_a_gradient(program, seed, mode):
    (a, b), w = draw_matrices(np.random.default_rng(seed), 2), Tensor(0.5, requires_grad=True)

    def f(x):
        return program(np.outer(x, x) * w + a, b).ravel()

    x = a[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jacobian_settings, "chunk_size", 200 if mode == "in chunks" else 10**6)
        patch.setattr(jacobian_settings, "pass_overhead", 0 if mode == "by columns" else 10**9)
        actual = jacobian(f)(x)
    rows = np.stack([grad(lambda x, k=k: f(x)[k])(x) for k in range(9)])
    assert_allclose(actual.data, rows.data, atol=1e-10)
    gradients = []
    for matrix in (actual, rows):
        w.grad = None
        (np.sin(matrix).sum() + w).backward()
        gradients.append(w.grad)
    assert_allclose(*gradients, atol=1e-9)


def test_output_pytree_is_outermost():
    blocks = jacobian(lambda p: {"sum": p[0] + p[1], "rest": [p[1] ** 2]})((np.ones(2), 3.0))
    assert [block.tolist() for block in blocks["sum"]] == [[[1, 0], [0, 1]], [1, 1]]
    assert [block.tolist() for block in blocks["rest"][0]] == [[0, 0], 6]


def test_a_jacobian_for_each_sample():
    x = np.arange(6.0).reshape(3, 2)
    assert_array_equal(vmap(jacobian(lambda v: v * v))(x).data, [np.diag(2 * row) for row in x])


def test_array_only_vjp_is_supported():
    cumsum = primitive(np.cumsum, lambda g, out, x: np.cumsum(g.numpy()[::-1])[::-1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jacobian_settings, "pass_overhead", 0)
        assert jacobian(lambda x: cumsum(x * np.ones(4)))(1.0).tolist() == [1, 2, 3, 4]


def measure_peak_bytes(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_oversized_jacobian_raises_before_allocating():
    def run():
        with pytest.raises(ValueError, match=r"1,000,000 × 1,000,000.*limit is 2.*vmap"):
            jacobian(np.sin)(np.zeros(10**6))

    assert measure_peak_bytes(run) < 10**8


def test_large_intermediates_do_not_multiply_peak_memory(monkeypatch):
    monkeypatch.setattr(jacobian_settings, "chunk_size", 10**5)
    monkeypatch.setattr(jacobian_settings, "max_bytes", 10**7)
    w, x = Tensor(np.ones(200), requires_grad=True), np.ones(100)
    matrix = jacobian(lambda x: np.outer(x, w).sum(axis=1))
    with no_grad():  # unchunked passes would take 16 MB
        assert measure_peak_bytes(lambda: assert_array_equal(matrix(x).data, 200 * np.eye(100))) < 3 * 10**6
    with pytest.raises(ValueError, match=r"no_grad\(\)"):
        matrix(x)


def test_many_points_and_few_parameters_take_few_passes():
    t = np.linspace(0, 1, 200_000)  # a pass for each point would take minutes
    jacobian_a, jacobian_b = jacobian(lambda a, b: a * np.exp(b * t), (0, 1))(np.float32(2), -1.0)
    assert_allclose(jacobian_a.data, np.exp(-t), rtol=1e-6)
    assert_allclose(jacobian_b.data, 2 * t * np.exp(-t))
    assert (jacobian_a.dtype, jacobian_b.dtype) == (np.float32, np.float64)


def test_column_mode_masks_an_infinite_derivative(monkeypatch):
    monkeypatch.setattr(jacobian_settings, "pass_overhead", 0)
    assert jacobian(lambda x: np.sqrt(x + np.array([0.0, 4.0])) ** 3)(0.0).tolist() == [0, 3]
