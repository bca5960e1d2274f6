import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from tinygrad_nn import Tensor
from tinygrad_nn.ops.sparse import SparseRows

DENSE = np.array([[0.0, 2.0, 0.0], [1.0, 0.0, 3.0]])


def test_the_product_has_the_weights_dtype():
    w = Tensor(np.float32([1, 1, 1]), requires_grad=True)
    product = SparseRows(csr_array(DENSE)) @ w
    product.sum().backward()
    assert (product.dtype, product.data.tolist(), w.grad.tolist()) == (np.float32, [2, 4], [1, 2, 3])


@given(st.integers(1, 5), st.integers(1, 60), st.sampled_from([0, 0.02, 0.1, 0.5]), st.integers(0, 2**32))
def test_product_equals_dense_product_at_any_density(rows, columns, density, seed):
    rng = np.random.default_rng(seed)
    dense = rng.normal(size=(rows, columns)) * (rng.random((rows, columns)) < density)
    matrix = rng.normal(size=(columns, 3))
    np.testing.assert_allclose((SparseRows(csr_array(dense)) @ matrix).data, dense @ matrix, atol=1e-12)
    transposed_product = SparseRows(csr_array(dense)).matmul_transposed(Tensor(matrix.T))
    np.testing.assert_allclose(transposed_product.data, dense @ matrix, atol=1e-12)


def test_integer_weights_do_not_round_the_rows():
    assert (SparseRows(csr_array(DENSE / 4)) @ [1, 1, 1]).data.tolist() == [0.5, 1]


@pytest.mark.parametrize("use", [np.asarray, lambda rows: rows + 1, lambda rows: Tensor(1.0) * rows])
def test_densification_raises(use):
    with pytest.raises(TypeError, match="Dense"):
        use(SparseRows(csr_array(DENSE)))


def test_invalid_usage_raises_with_hint():
    with pytest.raises(ValueError, match="are incompatible"):
        SparseRows(csr_array(DENSE)) @ np.ones((2, 2))
    with pytest.raises(TypeError, match="toarray"):
        Tensor(csr_array(DENSE))
    with pytest.raises(TypeError, match="cut the graph"):
        csr_array(DENSE) @ Tensor(np.ones((3, 1)), requires_grad=True)
