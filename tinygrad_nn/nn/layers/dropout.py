"""The dropout layer."""

from ...autograd.core import Value, chain
from ...autograd.tensor_util import set_label
from ...numpy_api.math import as_floating
from ...numpy_api.random import Random, Seed
from ..formatting import format_layer
from ..module import Module


class Dropout(Module):
    """In training, zeroes each value with probability p and divides the rest by 1 - p. In eval mode, x.

    >>> import numpy as np
    >>> sorted(set(Dropout(0.5, rng=0)(np.ones(100)).data.tolist()))
    [0.0, 2.0]
    """

    def __init__(self, p: float = 0.5, *, rng: Seed = None) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"Dropout: p must be a probability from 0 to 1, got {p}.")
        self.p = p
        self.stream = Random(rng)

    def forward(self, x: Value) -> Value:
        x = as_floating(x)
        if not self.p or not self.training:
            return x
        keep_mask = self.stream.bernoulli(x.shape, 1 - self.p)
        return set_label(chain(keep_mask, x * (1 / (1 - self.p) if self.p < 1 else 0)), "dropout", [x])

    def acts_on_mode(self) -> bool:
        return self.p > 0

    def describe(self) -> str:
        return format_layer(self, self.p)
