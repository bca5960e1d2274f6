"""Shape checks, length checks and padding masks for the sequence layers."""

import numpy as np

from ...autograd.core import Tensor, Value, as_tensor
from ..labels import require_integers
from ..module import Module
from .time_axis import Layout


def require_sequences(layer: Module, x: Tensor, argument_name: str, feature_count: int) -> None:
    if x.ndim != 3 or x.shape[2] != feature_count or x.shape[1] == 0:
        raise ValueError(
            f"{layer.describe()}: x must have shape (batch, time ≥ 1, {feature_count}), got {x.shape}. "
            f"Change {argument_name}; add a feature axis with x[..., None]; or put an Embedding before it."
        )


def require_lengths(
    layer_name: str, lengths: Value, batch_size: int, min_length: int, max_length: int
) -> Tensor:
    """`lengths` as int64, after checking its shape and range."""
    lengths = as_tensor(lengths)
    if lengths.shape != (batch_size,):
        raise ValueError(
            f"{layer_name}: expected one length for each sequence, shape ({batch_size},), "
            f"got {lengths.shape}."
        )
    return require_integers(
        lengths,
        min_length,
        max_length,
        lambda length: (
            f"{layer_name}: got length {length}. Give each sequence's length before padding, "
            f"from {min_length} to {max_length:d}."
        ),
    )


def build_mask(lengths: Tensor, layout: Layout, ndim: int) -> Tensor:
    """A boolean tensor with `ndim` axes that broadcasts against `layout`, and is false at the padding."""

    def get_shape(axis: int, length: int) -> list[int]:
        return [length if k == axis else 1 for k in range(ndim)]

    steps = np.arange(layout.step_count)
    if layout.batch_axis == layout.time_axis:
        merged: Tensor = lengths.reshape(layout.batch_size, 1) > steps
        return merged.reshape(get_shape(layout.time_axis, merged.size))
    steps = steps.reshape(get_shape(layout.time_axis, layout.step_count))
    mask: Tensor = lengths.reshape(get_shape(layout.batch_axis, layout.batch_size)) > steps
    return mask


def build_input_mask(layer: Module, lengths: Value, x: Tensor, time_axis: int, min_length: int = 0) -> Tensor:
    """`build_mask` for the input `x` of `layer`, whose batch axis is 0, after checking `lengths`."""
    batch_size, step_count = x.shape[0], x.shape[time_axis]
    lengths = require_lengths(layer.describe(), lengths, batch_size, min_length, step_count)
    return build_mask(lengths, Layout(0, time_axis, batch_size, step_count), x.ndim)


def fill_padding(x: Tensor, mask: Tensor | None, value: float = 0) -> Value:
    """`x` with `value` where `mask` is false. Unlike a product with the mask, this also removes NaN."""
    return x if mask is None else np.where(mask, x, x.dtype.type(value))
