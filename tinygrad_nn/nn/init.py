"""Weight initialisation. An initialiser is `f(shape, rng)`, for a weight of shape (out, in, *kernel)."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from ..autograd.arrays import Array, Shape
from ..autograd.core import Tensor

type Init = Callable[[Shape, np.random.Generator], Array]


def glorot_uniform(shape: Shape, rng: np.random.Generator) -> Array:
    """Uniform on ±√(6 / (fan_in + fan_out)).

    >>> bool(abs(glorot_uniform((2, 4), np.random.default_rng(0))).max() <= 1)
    True
    """
    limit = math.sqrt(6 / (sum(shape[:2]) * math.prod(shape[2:])))
    return rng.uniform(-limit, limit, shape)


def he_normal(shape: Shape, rng: np.random.Generator) -> Array:
    """Normal with variance 2 / fan_in, which suits ReLU.

    >>> round(float(he_normal((500, 200), np.random.default_rng(0)).std()), 2)
    0.1
    """
    return rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)


def normal(scale: float) -> Init:
    """The initialiser scale · N(0, 1).

    >>> round(float(normal(0.01)((500, 200), np.random.default_rng(0)).std()), 3)
    0.01
    """
    return partial(_scaled_normal, scale)  # unlike a lambda, it pickles


def _scaled_normal(scale: float, shape: Shape, rng: np.random.Generator) -> Array:
    return scale * rng.standard_normal(shape)


def zeros(shape: Shape, rng: np.random.Generator | None = None) -> Array:
    """All zero. It does not break the symmetry of hidden units, so use it for biases and demonstrations.

    >>> zeros((1, 2))
    array([[0., 0.]])
    """
    return np.zeros(shape)


def create_parameter(
    init: Init, shape: Shape, rng: np.random.Generator, dtype: DTypeLike, name: str
) -> Tensor:
    if not callable(init) or init is normal:  # type: ignore[comparison-overlap]
        raise TypeError(
            "init must be a function of (shape, rng), such as he_normal or normal(0.01). "
            "To start from given values, assign them to .weight.data."
        )
    tensor = Tensor(init(shape, rng), requires_grad=True, dtype=dtype, name=name)
    if tensor.shape != shape:
        raise ValueError(
            f"init returned shape {tensor.shape} for a {name} of shape {shape}, which is (out, in)."
        )
    return tensor
