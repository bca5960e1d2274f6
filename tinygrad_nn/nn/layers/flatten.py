"""`Flatten`, which merges consecutive axes."""

import math

from ...autograd.core import Value, as_tensor
from ..module import Module


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim` into one: (n, c, h, w) becomes (n, c·h·w).

    >>> import numpy as np
    >>> Flatten()(np.ones((8, 2, 3, 3))).shape
    (8, 18)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Value) -> Value:
        x = as_tensor(x)
        start, end = (axis + x.ndim if axis < 0 else axis for axis in (self.start_dim, self.end_dim))
        if not 0 <= start <= end < x.ndim:
            raise ValueError(
                f"Flatten: cannot merge axes {self.start_dim} to {self.end_dim} of shape {x.shape}. "
                "Add a batch axis with x[None], or change start_dim and end_dim."
            )
        return x.reshape(*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :])
