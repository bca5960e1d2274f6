"""`x.at[key].set(values)` and `.add(values)`: indexed updates that return a new tensor."""

from typing import Any

import numpy as np

from ..autograd.arrays import Shape
from ..autograd.checks import require
from ..autograd.core import Tensor, Value, as_tensor
from ..autograd.methods import UPDATE_IMPLEMENTATIONS
from ..autograd.tensor_util import composite
from ..ops.structural import scatter, take
from .indexing import argsort, expand_ellipsis, getitem, is_mask, parse_index
from .math import astype, where
from .shapes import broadcast_to, reshape_to

_MAX_PAIRWISE_UPDATES = 128  # more are sorted, which in compiled code is a callback


def set_at(x: Tensor, key: Any, values: Value) -> Value:
    items, values = _parse_key(key), _convert_values(values, x)
    if mask_update := _expand_mask_update(x, items, values):
        return where(*mask_update, x)
    indices, values = _flatten_update(x, items, values)
    if not indices.size:
        return x
    ordinals: Value = np.arange(1, indices.size + 1)  # 0 denotes an element that is not updated
    if any(isinstance(item, Tensor) and item.ndim and not is_mask(item) for item in items):
        indices, ordinals = _keep_last_updates(indices, ordinals)
    sources = reshape_to(scatter(as_tensor(ordinals), indices, length=x.size), x.shape)
    return where(sources > 0, take(values, np.maximum(sources - 1, 0)), x)


def _keep_last_updates(indices: Tensor, ordinals: Value) -> tuple[Tensor, Value]:
    """`indices` and `ordinals` in some order, with the ordinal 0 where a later update has the same index."""
    if indices.size <= _MAX_PAIRWISE_UPDATES:
        is_overwritten = np.any((indices[:, None] == indices) & (ordinals[:, None] < ordinals), axis=1)
        return indices, where(is_overwritten, 0, ordinals)
    # In this order, the last update of an element ends its run of equal indices. Unique keys sort fastest.
    order = argsort(indices * indices.size + ordinals)
    indices = take(indices, order)
    return indices, where(indices != np.concatenate([indices[1:], [-1]]), order + 1, 0)


def add_at(x: Tensor, key: Any, values: Value) -> Value:
    if x.dtype.kind != "f" and as_tensor(values).dtype.kind == "f":
        raise TypeError(f"at[key].add: cannot add float values to dtype {x.dtype}. Use t.astype(float).")
    items, values = _parse_key(key), _convert_values(values, x)
    if mask_update := _expand_mask_update(x, items, values):
        return x + where(*mask_update, False)
    indices, values = _flatten_update(x, items, values)
    return x + reshape_to(scatter(values, indices, length=x.size), x.shape) if indices.size else x


UPDATE_IMPLEMENTATIONS.update(set=composite(set_at, "at.set"), add=composite(add_at, "at.add"))


def _parse_key(key: Any) -> list[Any]:
    return [parse_index(item) for item in (key if isinstance(key, tuple) else (key,))]


def _convert_values(values: Value, x: Tensor) -> Tensor:
    if type(values) is int:  # NumPy raises OverflowError for a Python integer outside the dtype's range
        return as_tensor(np.array(values, x.dtype))
    tensor = as_tensor(values)
    if tensor.requires_grad and x.dtype.kind != "f":
        raise TypeError(
            f"at[key]: casting values to {x.dtype} would lose their gradient. Use t.astype(float)."
        )
    return astype(tensor, x.dtype)


def _broadcast_values(values: Tensor, shape: Shape) -> Tensor:
    """As in NumPy's assignment, `values` may have extra leading axes of length 1."""
    padded_shape = (1,) * (len(shape) - values.ndim) + values.shape
    target_shape = (1,) * (values.ndim - len(shape)) + shape
    if any(length not in (1, target) for length, target in zip(padded_shape, target_shape, strict=True)):
        raise ValueError(f"at[key]: values of shape {values.shape} do not broadcast to shape {shape}.")
    return reshape_to(broadcast_to(values, target_shape), shape)


def _flatten_update(x: Tensor, items: list[Any], values: Tensor) -> tuple[Tensor, Tensor]:
    """The selected indices into the flattened `x`, and the value for each."""
    indices = getitem(as_tensor(np.arange(x.size).reshape(x.shape)), tuple(items))
    return indices.ravel(), _broadcast_values(values, indices.shape).ravel()


def _expand_mask_update(x: Tensor, items: list[Any], values: Tensor) -> tuple[Tensor, Tensor] | None:
    """A mask and values that broadcast to `x`, if the key is one mask among full slices.

    No shape depends on the mask's elements, so a computed mask compiles and can be mapped by `vmap`.
    """
    selectors = [
        (axis, item)
        for axis, item in enumerate(expand_ellipsis(items, x))
        if not (isinstance(item, slice) and item == slice(None))
    ]
    if len(selectors) != 1 or not is_mask(selectors[0][1]) or not x.size:
        return None
    ((axis, mask),) = selectors
    if mask.shape != x.shape[axis : axis + mask.ndim]:
        raise IndexError(f"a mask of shape {mask.shape} does not match axis {axis} of shape {x.shape}.")
    leading_shape, trailing_shape = x.shape[:axis], x.shape[axis + mask.ndim :]
    value_count = values.shape[-len(trailing_shape) - 1] if values.ndim > len(trailing_shape) else 1
    values = _broadcast_values(values, (*leading_shape, value_count, *trailing_shape))
    if value_count == 1:
        values = reshape_to(values, leading_shape + (1,) * mask.ndim + trailing_shape)
    else:
        message = f"at[key]: values has {value_count} entries, so the mask must have as many true elements."
        require(mask.sum() == value_count, lambda: ValueError(message))
        if not value_count:
            values = as_tensor(np.zeros((), x.dtype))
        else:
            value_indices = reshape_to(np.maximum(mask.ravel().cumsum() - 1, 0), mask.shape)
            values = getitem(values, (*[slice(None)] * axis, value_indices))
    return reshape_to(mask, mask.shape + (1,) * len(trailing_shape)), values
