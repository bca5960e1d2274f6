"""`MultiheadAttention`, for sequences of shape (batch, time, features)."""

import functools
import operator
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ...autograd.arrays import Shape
from ...autograd.core import Tensor, Value, as_tensor
from ...autograd.tensor_util import set_label
from ...numpy_api.math import astype
from ...numpy_api.random import Seed, get_generator
from ...numpy_api.shapes import unstack
from ...ops.structural import contract
from ..activations import softmax
from ..argument_validation import require_sizes
from ..formatting import format_layer
from ..init import Init, create_parameter, glorot_uniform, zeros
from ..migration_hints import reject_foreign_keywords
from ..module import Module
from ..padding.masks import build_input_mask, fill_padding, require_sequences
from ..padding.tracer import call_with_lengths, get_padding_tracer
from .dense import Dense, dense
from .dropout import Dropout


class _Memory(NamedTuple):
    """The sequences that give the keys and values."""

    steps: Tensor  # with zeros as its padding
    padding_mask: Tensor | None


class MultiheadAttention(Module):
    """out_proj of softmax(Q Kᵀ / √d) V for each head, where Q, K and V are projections of x.

    With `causal`, a step attends only to itself and earlier steps. `lengths` masks the padding, and outputs
    past it are 0. `mask[n, i, j]` is true where step i of sequence n may attend to step j; its first two axes
    may have length 1. A step that may attend to nothing gives zeros.

    For cross-attention, K and V are projections of `memory`, whose padding `memory_lengths` masks.
    `return_weights` gives the pair of the output and the weights, of shape (batch, heads, queries, keys).

    >>> MultiheadAttention(8, 2, causal=True)(np.ones((3, 5, 8)), lengths=[5, 2, 4]).shape
    (3, 5, 8)
    >>> attention = MultiheadAttention(8, 2)
    >>> y, weights = attention(np.ones((3, 5, 8)), memory=np.ones((3, 7, 8)), return_weights=True)
    >>> y.shape, weights.shape
    ((3, 5, 8), (3, 2, 5, 7))
    """

    takes_lengths = True

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        causal: bool = False,
        *,
        dropout: float = 0.0,
        bias: bool = True,
        init: Init = glorot_uniform,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        require_sizes("MultiheadAttention", embed_dim=embed_dim, num_heads=num_heads)
        if embed_dim % num_heads:
            raise ValueError(
                f"MultiheadAttention: num_heads must divide embed_dim, got num_heads={num_heads} and "
                f"embed_dim={embed_dim}."
            )
        if not isinstance(causal, bool | np.bool_):  # PyTorch's third argument is dropout
            raise TypeError(
                f"MultiheadAttention: causal must be True or False, got {causal!r}. "
                "Pass the dropout probability by keyword, as dropout=0.1."
            )
        self.embed_dim, self.num_heads, self.causal = int(embed_dim), int(num_heads), bool(causal)
        rng, projection_size = get_generator(rng), 3 * self.embed_dim
        self.in_proj_weight = create_parameter(
            init, (projection_size, self.embed_dim), rng, dtype, "in_proj_weight"
        )
        self.in_proj_bias = (
            create_parameter(zeros, (projection_size,), rng, dtype, "in_proj_bias") if bias else None
        )
        self.out_proj = Dense(embed_dim, embed_dim, bias=bias, init=init, dtype=dtype, rng=rng)
        self.dropout = Dropout(dropout, rng=rng) if dropout else None

    def forward(
        self,
        x: Value,
        lengths: Value = None,
        *unexpected: Value,
        mask: Value = None,
        memory: Value = None,
        memory_lengths: Value = None,
        return_weights: bool = False,
        **unexpected_keywords: Value,
    ) -> Value:
        if unexpected_keywords:
            reject_foreign_keywords(type(self), MultiheadAttention.forward, unexpected_keywords)
            raise TypeError(f"{self.describe()} takes no {next(iter(unexpected_keywords))}=.")
        if unexpected or getattr(lengths, "ndim", 0) == 3:
            raise TypeError(
                f"{self.describe()}: the layer computes the queries, keys and values itself. Call "
                "attention(x) for self-attention, or attention(x, memory=memory) to take the keys and values "
                "from another sequence. It returns one tensor, unless you pass return_weights=True."
            )
        x = astype(as_tensor(x), self.in_proj_weight.dtype)
        require_sequences(self, x, "embed_dim", self.embed_dim)
        if memory is not None:
            memory = self._prepare_memory(x, memory, memory_lengths)
        elif memory_lengths is not None:
            raise TypeError(f"{self.describe()}: memory_lengths requires memory. For x, pass lengths.")
        compute = functools.partial(self._compute_output, mask, memory, return_weights)
        result = call_with_lengths(self, compute, x, lengths, time_axis=1)
        if return_weights and (tracer := get_padding_tracer()):
            tracer.mark_mixed(result[1])  # it has two time axes, and the tracer follows one
        return result

    def _prepare_memory(self, x: Tensor, memory: Value, lengths: Value) -> _Memory:
        if self.causal:
            raise ValueError(
                f"{self.describe()}: causal=True is for self-attention, since the steps of memory have no "
                "order relative to those of x. Use a second layer for memory, with mask= if necessary."
            )
        memory = astype(as_tensor(memory), x.dtype)
        if memory.ndim != 3 or memory.shape[::2] != x.shape[::2] or not memory.shape[1]:
            raise ValueError(
                f"{self.describe()}: memory must have shape ({x.shape[0]}, time ≥ 1, {self.embed_dim}), got "
                f"{memory.shape}. Give it the batch size of x, and project its features with a Dense."
            )
        if tracer := get_padding_tracer():
            memory, lengths = tracer.release_sequences(memory, lengths)
        padding_mask = None if lengths is None else build_input_mask(self, lengths, memory, time_axis=1)
        return _Memory(fill_padding(memory, padding_mask), padding_mask)

    def _compute_output(
        self, mask: Value, memory: _Memory | None, return_weights: bool, x: Tensor, lengths: Value
    ) -> Value:
        padding_mask = None if lengths is None else build_input_mask(self, lengths, x, time_axis=1)
        steps = fill_padding(x, padding_mask)
        attention_mask = self._build_attention_mask(x, memory or _Memory(steps, padding_mask), mask)
        query, key, value = self._project_inputs(steps, memory)
        attended, weights = self._attend(query, key, value, attention_mask)
        y = fill_padding(self.out_proj(attended.reshape(x.shape)), padding_mask)
        if attention_mask is not None and (mask is not None or memory):
            # A fully masked query has zero weights, but `out_proj` adds its bias.
            y = np.where(attention_mask.any(-1, keepdims=True), y, 0)
        y = set_label(y, "attention", [x, *(memory[:1] if memory else ()), *self.parameters()])
        if not return_weights:
            return y
        return y, weights if padding_mask is None else fill_padding(weights, padding_mask[:, None])

    def _project_inputs(self, x: Tensor, memory: _Memory | None) -> tuple[Value, ...]:
        """The queries, keys and values, each of shape (batch, time, heads, head_dim)."""

        def project(steps: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Value, ...]:
            shape = len(weight) // self.embed_dim, self.num_heads, self.embed_dim // self.num_heads
            return tuple(unstack(dense(steps, weight, bias).reshape(*steps.shape[:2], *shape), axis=2))

        weight, bias, size = self.in_proj_weight, self.in_proj_bias, self.embed_dim
        if memory is None:
            return project(x, weight, bias)
        query_bias, memory_bias = (None, None) if bias is None else (bias[:size], bias[size:])
        return project(x, weight[:size], query_bias) + project(memory.steps, weight[size:], memory_bias)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Value
    ) -> tuple[Value, Value]:
        """In the labels, n indexes sequences, h heads, q queries, k keys, and d the features of a head."""
        scores = contract(query * query.shape[-1] ** -0.5, key, labels=("nqhd", "nkhd", "nhqk"))
        if attention_mask is not None:
            scores = np.where(attention_mask[:, None], scores, -np.inf)
        weights = softmax(scores)
        weights = self.dropout(weights) if self.dropout else weights
        return contract(weights, value, labels=("nhqk", "nkhd", "nqhd")), weights

    def _build_attention_mask(self, x: Tensor, keys: _Memory, mask: Value) -> Value:
        """Which steps may attend to which, broadcasting to (batch, queries, keys), or None if all may."""
        (batch_size, query_count, _), key_count = x.shape, keys.steps.shape[1]
        conditions: list[Value] = []
        if mask is not None:
            conditions.append(self._validate_mask(as_tensor(mask), (batch_size, query_count, key_count)))
        if keys.padding_mask is not None:
            conditions.append(keys.padding_mask.reshape(batch_size, 1, key_count))
        if self.causal:
            conditions.append(np.tri(query_count, dtype=bool)[None])
        return functools.reduce(operator.and_, conditions) if conditions else None

    def _validate_mask(self, mask: Tensor, shape: Shape) -> Tensor:
        if mask.dtype != bool:
            raise TypeError(
                f"{self.describe()}: expected a boolean mask, true where a step may attend, got "
                f"{mask.dtype}. Pass a comparison, such as mask == 1."
            )
        # A 2-D mask is rejected: (queries, keys) and (batch, keys) are ambiguous if the sizes are equal.
        valid_shapes: set[Shape] = {
            (batch_size, query_count, shape[2])
            for batch_size in (shape[0], 1)
            for query_count in (shape[1], 1)
        }
        if mask.shape not in valid_shapes:
            raise ValueError(
                f"{self.describe()}: mask must have shape (batch, queries, keys) = {shape}, got "
                f"{mask.shape}. Pass mask[None] for one pattern of shape (queries, keys), or mask[:, None] "
                "for a key mask of shape (batch, keys)."
            )
        return mask

    def describe(self) -> str:
        dropout = self.dropout and self.dropout.p
        return format_layer(self, self.embed_dim, self.num_heads, causal=self.causal, dropout=dropout)
