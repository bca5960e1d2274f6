"""The embedding layer: a lookup table of learned vectors."""

import numpy as np
from numpy.typing import DTypeLike

from ...autograd.core import Value, as_tensor
from ...numpy_api.random import Seed, get_generator
from ...ops.structural import take
from ..argument_validation import require_sizes
from ..formatting import format_layer
from ..init import Init, create_parameter, normal
from ..labels import require_integers
from ..module import Module
from ..padding.tracer import get_padding_tracer


class Embedding(Module):
    """weight[token]: a learned vector for each token. The row `padding_idx` is 0 and gets no gradient.

    >>> Embedding(10, 4)([[1, 2, 9]]).shape
    (1, 3, 4)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        init: Init | None = None,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        require_sizes("Embedding", num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.num_embeddings, self.embedding_dim = int(num_embeddings), int(embedding_dim)
        shape = (self.num_embeddings, self.embedding_dim)
        self.weight = create_parameter(init or normal(1), shape, get_generator(rng), dtype, "weight")
        self.padding_idx = padding_idx
        if padding_idx is not None:
            if padding_idx not in range(-num_embeddings, num_embeddings):
                raise ValueError(
                    f"{self.describe()}: padding_idx must be a row of the weight, got {padding_idx}."
                )
            self.padding_idx = padding_idx % num_embeddings
            self.weight.data = np.where(
                np.arange(shape[0])[:, None] == self.padding_idx, 0, self.weight.read()
            )

    def forward(self, tokens: Value) -> Value:
        max_token = self.num_embeddings - 1
        if tracer := get_padding_tracer():  # the padding need not be a valid token
            tokens = tracer.zero_padding(tokens)
        tokens = require_integers(
            as_tensor(tokens),
            0,
            max_token,
            lambda token: (
                f"{self.describe()}: got token {token}. Number tokens from 0 to {max_token}, "
                "or increase num_embeddings."
            ),
        )
        self.weight.sparse_axis = 0
        vectors = take(self.weight, tokens)
        if self.padding_idx is None:
            return vectors
        return np.where((tokens == self.padding_idx)[..., None], vectors.detach(), vectors)

    def describe(self) -> str:
        return format_layer(self, self.num_embeddings, self.embedding_dim)
