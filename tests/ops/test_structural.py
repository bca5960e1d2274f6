import numpy as np
import pytest

from tinygrad_nn.ops.structural import matrix_product


@pytest.mark.parametrize(
    ("left", "right"), [((1, 1), (1, 3)), ((3, 1), (1, 1)), ((3, 1), (1, 3)), ((1, 2), (2, 3))]
)
@pytest.mark.parametrize("values", [(0, np.nan), (np.inf, 0)])
def test_product_with_zeros_propagates_nan(left, right, values):
    with np.errstate(all="ignore"):
        assert np.isnan(
            matrix_product(np.full(left, float(values[0])), np.full(right, float(values[1])))
        ).all()
