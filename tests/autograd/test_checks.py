import numpy as np
import pytest
from scipy.sparse import csr_array

from tinygrad_nn import Tensor, grad, gradient
from tinygrad_nn.autograd.checks import require
from tinygrad_nn.autograd.transactions import transaction
from tinygrad_nn.ops.sparse import SparseRows


@pytest.mark.parametrize(
    ("compute_cost", "message"),
    [
        (lambda x: np.log(x) * 2, "log turned finite values into -inf"),
        (lambda x: np.tanh(np.sqrt(x - 1)), "sqrt turned finite values into nan"),
        (lambda x: np.exp(1000 * x) / np.exp(1000 * x), "exp turned"),
        (lambda x: np.log2(x), "log, inside log2, turned"),
        (lambda x: x * Tensor([1, np.nan], name="X"), r"X of shape \(2,\) already holds nan"),
        (lambda x: SparseRows(csr_array([[0, 1e308]])) @ (x * 10), "sparse_dot turned"),
        # In each of these the logarithm is not finite either, but that value never reaches the cost.
        (lambda x: np.where(x > 0, np.log(x), 1 / x), "divide turned"),
        (lambda x: np.exp(np.log(x)) + 1 / x, "divide turned"),
        (lambda x: (np.log(x) + np.exp(1000 * x))[1:], "exp turned"),
        (lambda x: (np.log(x) + np.exp(1000 * x))[[1]], "exp turned"),
        (lambda x: np.where(x > 0, np.log(x) + np.exp(1000 * x), 0), "exp turned"),
        (lambda x: np.stack([np.log(x), np.exp(1000 * x)]).sum(axis=0)[1], "exp turned"),
    ],
)
def test_nonfinite_cost_error_names_the_source(compute_cost, message):
    x = Tensor([0.0, 1.0], requires_grad=True)
    for differentiate in (
        lambda: compute_cost(x).sum().backward(),
        lambda: gradient(lambda: compute_cost(x).sum(), [x]),
        lambda: grad(lambda x: compute_cost(x).sum())(x),
    ):
        with pytest.raises(FloatingPointError, match=message):
            differentiate()
    assert x.grad is None


def test_require_checks_every_element():
    require(Tensor([1, 2]) > 0, KeyError)
    require(Tensor([]) > 0, KeyError)
    with pytest.raises(KeyError):
        require(Tensor([1, 2]) > 1, KeyError)


def test_a_failed_transaction_undoes_its_own_and_inner_assignments():
    a, b = Tensor(1.0, requires_grad=True), Tensor(2.0)
    a.data[...] = 3
    with pytest.raises(KeyboardInterrupt), transaction():
        a -= 1
        with transaction():
            a -= 1
            b.data = 7.0
        assert (a.item(), b.item()) == (1, 7)
        raise KeyboardInterrupt
    assert (a.item(), b.item(), a.requires_grad) == (3, 2, True)
