"""The product of a constant SciPy sparse matrix and a Tensor."""

from typing import Any

import numpy as np

from ..autograd.context import context, override_context
from ..autograd.core import Tensor, as_tensor
from ..ops.structural import scatter, take
from .shapes import moveaxis


def multiply_sparse(matrix: Any, x: Tensor) -> Tensor:
    """`matrix @ x` as a gather and a scatter, which compiled code fuses into one loop over the entries."""
    axis = max(x.ndim - 2, 0)
    if matrix.ndim != 2 or not x.ndim or matrix.shape[1] != x.shape[axis]:
        raise ValueError(f"matmul: sparse shape {matrix.shape} and shape {x.shape} are incompatible.")
    # The monitor has guarded the arrays of `matrix`, and SciPy's conversion depends on nothing else.
    is_scipy_class = type(matrix).__module__.startswith("scipy.")
    with override_context(monitor=None if is_scipy_class else context.monitor):
        entries = matrix.copy().tocoo(copy=False)  # `tocoo` caches an attribute on its receiver
    rows, columns = (as_tensor(indices.astype(np.int64)) for indices in entries.coords)
    terms = take(moveaxis(x, axis, 0), columns) * as_tensor(entries.data.reshape(-1, *[1] * (x.ndim - 1)))
    return moveaxis(scatter(terms, rows, length=matrix.shape[0]), 0, axis)
