import numpy as np
import pytest

from tinygrad_nn import Dense, Tensor, hessian, jacobian, no_grad, tanh, vmap

CALL_COUNT = 2500


def test_a_repeated_jacobian_compiles_and_follows_changes():
    layer, rng = Dense(3, 2, tanh, dtype=np.float64, rng=0).freeze(), np.random.default_rng(0)
    matrix = jacobian(layer)
    for call in range(CALL_COUNT):
        if call == CALL_COUNT - 1:
            layer.weight.data = rng.normal(size=(2, 3))
        x, weight = rng.normal(size=3), layer.weight.numpy()
        np.testing.assert_allclose(matrix(x).data, (1 - np.tanh(weight @ x) ** 2)[:, None] * weight)
    assert matrix.backend == "native"


def test_a_repeated_hessian_compiles():
    compute_hessian = hessian(lambda v: np.sin(v).sum() + v[0] * v[1])
    for x in np.random.default_rng(0).normal(size=(CALL_COUNT, 2)):
        result = compute_hessian(x)
    assert compute_hessian.backend == "native"
    np.testing.assert_allclose(result.data, 1 - np.diag(1 + np.sin(x)))


@pytest.mark.parametrize("is_initially_frozen", [False, True])
def test_a_result_never_loses_its_graph(is_initially_frozen):
    w, x = Tensor([1.0, 2.0], requires_grad=True), np.ones((300, 2))
    scaled = vmap(lambda row: np.tanh(row * w).sum())
    w.requires_grad = not is_initially_frozen
    for _ in range(CALL_COUNT):
        scaled(x)
    assert (scaled.backend == "native") == is_initially_frozen
    w.requires_grad = True
    for _ in range(CALL_COUNT):
        result = scaled(x)
    result.sum().backward()
    np.testing.assert_allclose(w.grad, 300 * (1 - np.tanh([1.0, 2.0]) ** 2))


def test_vmap_compiles_under_no_grad():
    w = Tensor([1.0, 2.0], requires_grad=True)
    scaled = vmap(lambda row: np.tanh(row * w).sum())
    with no_grad():
        results = [scaled(np.ones((300, 2))) for _ in range(CALL_COUNT)]
    assert scaled.backend == "native"
    np.testing.assert_allclose(results[-1].data, np.tanh([1.0, 2.0]).sum())
