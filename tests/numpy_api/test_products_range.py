"""`prod` and `cumprod` give NumPy's result wherever its running products fit the dtype."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinygrad_nn import Tensor, jit


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("function", [np.prod, np.cumprod])
@pytest.mark.parametrize(
    "factors",
    [
        np.float32([1e-25, 1e18, 1e-25, 1e18]),
        np.float32([1e30, 1, 1e-30, 1e-30, 1e30, 1e30]),
        np.float64([1e200, 1e-200, 1e200, 1e-200]),
    ],
)
def test_partial_products_do_not_overflow_or_underflow(factors, function, backend):
    compute = jit(lambda x: function(Tensor(x)), backend=backend)
    for _ in range(2):
        assert_allclose(compute(factors).data, function(factors), rtol=1e-6, strict=True)
    assert compute.backend == backend
