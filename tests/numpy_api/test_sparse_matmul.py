"""`np.matmul` with a constant sparse left operand."""

import numpy as np
import pytest
from scipy import sparse

from tinygrad_nn import Tensor, grad, gradcheck, jit, vmap

DENSE = np.array([[0.0, 2.0, 0.0], [1.0, 0.0, 3.0]])


@pytest.mark.parametrize("shape", [(3,), (3, 2), (2, 3, 2)])
@pytest.mark.parametrize("sparse_type", [sparse.csr_array, sparse.csc_matrix])
def test_product_matches_dense_product(sparse_type, shape):
    matrix, x = sparse_type(DENSE), np.random.default_rng(0).normal(size=shape)
    np.testing.assert_allclose(np.matmul(matrix, Tensor(x)).data, DENSE @ x)
    np.testing.assert_allclose(vmap(lambda t: np.matmul(matrix, t))(Tensor(x[None])).data[0], DENSE @ x)
    assert gradcheck(lambda t: np.matmul(matrix, t) ** 2, x)


@pytest.mark.parametrize("sparse_type", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_product_compiles_and_observes_matrix_mutation(sparse_type):
    matrix, x = sparse_type(DENSE), np.arange(6.0).reshape(3, 2)
    compiled = jit(grad(lambda t: (np.matmul(matrix, t) ** 2).sum()), backend="native")
    for scale in (1, 1, 2):
        matrix.data *= scale
        np.testing.assert_allclose(compiled(x), 2 * matrix.T @ (matrix @ x))


def test_operator_error_names_matmul():
    with pytest.raises(TypeError, match=r"np\.matmul\(A, t\)"):
        sparse.csr_array(DENSE) @ Tensor(np.ones((3, 1)), requires_grad=True)
