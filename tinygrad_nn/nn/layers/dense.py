"""The fully connected layer."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...autograd.context import context
from ...autograd.core import Tensor, Value
from ...autograd.tensor_util import composite
from ...numpy_api.math import astype
from ...numpy_api.random import Seed, get_generator
from ...ops.composite import affine
from ...ops.sparse import SparseRows
from ...ops.structural import contract
from ..argument_validation import require_function, require_sizes
from ..formatting import format_layer
from ..init import Init, create_parameter, glorot_uniform, zeros
from ..module import Module
from ..tables import as_input


@composite
def dense(x: Value, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x Wᵀ + b along the last axis of x."""
    is_sparse = isinstance(x, SparseRows)
    if (is_sparse or weight.sparse_axis == 1) and context.grad_enabled:  # a prediction does not count
        weight.sparse_axis = 1 if is_sparse else None
    if is_sparse:
        product: Tensor = x.matmul_transposed(weight)
        return product if bias is None else product + bias
    x = astype(x, weight.dtype)
    if bias is not None:
        return affine.apply((x, weight, bias), {})
    batch_labels = "nabcdefgh"[: x.ndim - 1]
    return contract.apply((x, weight), {"labels": (batch_labels + "i", "oi", batch_labels + "o")})


class Dense(Module):
    """activation(x Wᵀ + b), with `weight` of shape (out, in) and `bias` of shape (out,).

    Rows are samples. The input may be SciPy sparse rows, and is cast to the layer's dtype.

    >>> from tinygrad_nn import relu
    >>> Dense(3, 2, relu)(np.ones((5, 3))).shape
    (5, 2)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: Callable[[Tensor], Any] | None = None,
        *,
        bias: bool = True,
        init: Init = glorot_uniform,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        require_sizes("Dense", in_features=in_features, out_features=out_features)
        if activation is not None:
            require_function("Dense's activation", activation)
        self.in_features, self.out_features = int(in_features), int(out_features)
        rng = get_generator(rng)
        self.weight = create_parameter(init, (self.out_features, self.in_features), rng, dtype, "weight")
        self.bias = create_parameter(zeros, (self.out_features,), rng, dtype, "bias") if bias else None
        self.activation = activation

    def forward(self, x: Value) -> Any:
        x = as_input(x)
        if x.shape[-1:] != (self.in_features,):
            hint = "Change in_features, or the input's width."
            if x.ndim == 2 and x.shape[0] == self.in_features:
                hint = "Rows are samples here: pass the input's .T."
            elif x.ndim == 1 and self.in_features == 1:
                hint = "For one feature, pass x.reshape(-1, 1)."
            elif x.ndim > 2 and (x.ndim == 4 or math.prod(x.shape[1:]) == self.in_features):
                hint = f"Put Flatten() before it, which gives {math.prod(x.shape[1:])} features."
            raise ValueError(
                f"{self.describe()}: with weight of shape {self.weight.shape}, x must have shape "
                f"(batch, {self.in_features}), got {x.shape}. {hint}"
            )
        z = dense(x, self.weight, self.bias)
        return z if self.activation is None else self.activation(z)

    def describe(self) -> str:
        return format_layer(self, self.in_features, self.out_features, self.activation)
