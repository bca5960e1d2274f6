"""`qr` and `lstsq`, against NumPy, finite differences and PyTorch."""

import numpy as np
import pytest

from tinygrad_nn import Tensor, grad, gradcheck, jit, vmap

SHAPES = [(4, 2), (3, 3), (2, 4)]


def compute_cost(a, linalg=np.linalg):
    q, r = linalg.qr(a)
    return (q**3).sum() + (r**3).sum() + (linalg.lstsq(a, a[:, :2] ** 2)[0] ** 3).sum()


@pytest.mark.parametrize("shape", SHAPES)
def test_values_and_derivatives(shape):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=shape), rng.normal(size=shape[0])
    results = (*np.linalg.qr(Tensor(a)), *np.linalg.lstsq(Tensor(a), b))
    for actual, expected in zip(results, (*np.linalg.qr(a), *np.linalg.lstsq(a, b)), strict=True):
        np.testing.assert_allclose(actual.data, expected, atol=1e-12, strict=True)
    assert gradcheck(compute_cost, a)
    assert gradcheck(grad(compute_cost), a)
    expected = [grad(compute_cost)(matrix).data for matrix in (a, a + 1)]
    np.testing.assert_allclose(vmap(grad(compute_cost))(np.stack([a, a + 1])).data, expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_compiled_gradient_matches_pytorch(shape):
    torch = pytest.importorskip("torch")
    compiled = jit(grad(compute_cost), backend="native")
    for a in np.random.default_rng(0).normal(size=(4, *shape)):
        reference = torch.tensor(a, requires_grad=True)
        compute_cost(reference, torch.linalg).backward()
        np.testing.assert_allclose(compiled(Tensor(a)).data, reference.grad)
    assert compiled.backend == "native", compiled.backend_reason


def test_rank_deficiency_raises_only_for_derivatives():
    a, b = np.outer([1, 2, 3], [0.1, 0.7]), np.ones(3)
    for function in (lambda a: np.linalg.qr(a).Q.sum(), lambda a: np.linalg.lstsq(a, b)[0].sum()):
        with pytest.raises(np.linalg.LinAlgError, match="rank-deficient"):
            grad(function)(a)
    np.testing.assert_allclose(np.linalg.lstsq(Tensor(a), b)[0].data, np.linalg.lstsq(a, b)[0])
    assert np.linalg.qr(Tensor(a), "complete").Q.shape == (3, 3)
