import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_allclose, assert_array_equal

from tinygrad_nn import Tensor, grad, jacobian, logsumexp

INF = np.inf


@given(hnp.arrays(float, (3, 3), elements=st.sampled_from([-INF, -INF, INF, np.nan, 0, 1, -1e4, 1e300])))
def test_extreme_values_match_numpy(x):
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.reduce(x, axis=1)
    assert_allclose(logsumexp(x, 1).data, expected, rtol=1e-15)


@pytest.mark.parametrize(
    ("x", "gradient"), [([0, -INF, 0], [0.5, 0, 0.5]), ([-INF, -INF], [0, 0]), ([INF, 3, -INF], [1, 0, 0])]
)
def test_gradient_at_infinity(x, gradient):
    assert_array_equal(jacobian(logsumexp)(x).data, gradient)


def test_fully_masked_row_has_finite_first_and_second_derivatives():
    mask = np.array([[0, -INF, 0], [-INF, -INF, -INF]])
    gradient = grad(lambda x: logsumexp(logsumexp(x + mask, axis=1)))
    assert_array_equal(gradient(np.zeros(3)).data, [0.5, 0, 0.5])
    assert_allclose(jacobian(gradient)(np.zeros(3)).data, np.array([[1, 0, -1], [0, 0, 0], [-1, 0, 1]]) / 4)


def test_empty_and_scalar_inputs():
    assert logsumexp(np.zeros((2, 0)), axis=1).tolist() == [-INF, -INF]
    assert logsumexp(Tensor(3)).item() == 3
