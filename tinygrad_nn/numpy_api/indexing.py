"""`x[key]` with basic, advanced and boolean indexing, and the functions that select elements."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..autograd.arrays import Array
from ..autograd.checks import format_first_failure, record_bound, require
from ..autograd.context import context
from ..autograd.core import OpKind, Primitive, Tensor, Value, as_tensor
from ..ops import structural
from ..ops.structural import Span, make_full_span
from .math import astype, cast_optional, where
from .registry import implements
from .shapes import make_shape_proxy, moveaxis, reshape_to

_MIN_UNSTABLE_SORT_LENGTH = 1000  # for a shorter axis, the check for ties costs about as much as it saves


@implements(operator.getitem)
def getitem(x: Tensor, key: Any) -> Tensor:
    items = [parse_index(item) for item in (key if isinstance(key, tuple) else (key,))]
    if not any(isinstance(item, Tensor) for item in items):
        return _index_basic(x, items)
    if any(is_mask(item) and item.ndim == 0 for item in items):
        array_key = tuple(item.read() if isinstance(item, Tensor) else item for item in items)
        return getitem(x.ravel(), np.arange(x.size).reshape(x.shape)[array_key])
    return _index_advanced(x, items)


def parse_index(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice) or type(item) is int:
        return item
    if isinstance(item, np.integer):
        return int(item)
    index = as_tensor(item)
    if index.dtype.kind == "f" and index.size:
        raise IndexError(
            f"an index must have an integer or boolean dtype, got {index.dtype}. Use .astype(int)."
        )
    return index


def is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == bool


def expand_ellipsis(items: list[Any], x: Tensor) -> list[Any]:
    """`items` with full slices for the ellipsis, or for the axes that `items` omits."""
    indexed_axis_count = sum(
        item.ndim if is_mask(item) else item is not None and item is not ... for item in items
    )
    ellipsis_positions = [k for k, item in enumerate(items) if item is ...] or [len(items)]
    if indexed_axis_count > x.ndim or len(ellipsis_positions) > 1:
        raise IndexError(f"too many indices for a tensor of shape {x.shape}.")
    return (
        items[: ellipsis_positions[0]]
        + [slice(None)] * (x.ndim - indexed_axis_count)
        + items[ellipsis_positions[0] + 1 :]
    )


def _index_basic(x: Tensor, items: list[Any]) -> Tensor:
    shape = make_shape_proxy(x)[tuple(items)].shape
    spans = []
    for item, length in zip([i for i in expand_ellipsis(items, x) if i is not None], x.shape, strict=True):
        selected = range(length)[item]
        if context.tracer and isinstance(item, slice):
            context.tracer.record_bound(length, max(abs(int(item.start or 0)), abs(int(item.stop or 0))))
            if (step := abs(selected.step)) > 1:
                context.tracer.record_quotient(abs(selected.stop - selected.start) + step - 1, step)
        spans.append(
            Span(selected)
            if isinstance(selected, int)
            else Span(max(selected.start, 0), (len(selected),), (selected.step,))
        )
    if spans != list(map(make_full_span, x.shape)):
        x = structural.strided_slice(x, spans=tuple(spans))
    return reshape_to(x, shape)


def _index_advanced(x: Tensor, items: list[Any]) -> Tensor:
    """Apply the slices, move the indexed axes to the front, flatten them, and gather along axis 0."""
    indexed = [k for k, item in enumerate(items) if isinstance(item, Tensor | int)]
    are_adjacent = indexed[-1] - indexed[0] == len(indexed) - 1
    slices: list[Any] = []
    indices: dict[int, Value] = {}  # by axis of the sliced tensor
    axis_indices: tuple[Value, ...]
    for item in expand_ellipsis(items, x):
        if is_mask(item):
            start = sum(earlier is not None for earlier in slices)
            if item.shape != x.shape[start : start + item.ndim]:
                raise IndexError(
                    f"a mask of shape {item.shape} does not match axis {start} of shape {x.shape}."
                )
            axis_indices = np.nonzero(item.read())
        elif isinstance(item, Tensor | int):
            axis_indices = (item,)
        else:
            slices.append(item)
            continue
        for index in axis_indices:
            indices[len(slices)] = index
            slices.append(slice(None))
    x = moveaxis(_index_basic(x, slices), list(indices), range(len(indices)))
    lengths, row_shape = x.shape[: len(indices)], x.shape[len(indices) :]
    flat_index, *others = [
        _normalize_index(index, length) for index, length in zip(indices.values(), lengths, strict=True)
    ]
    for index, length in zip(others, lengths[1:], strict=True):
        flat_index = flat_index * length + index
    rows: Tensor = structural.take(reshape_to(x, (math.prod(lengths), *row_shape)), flat_index)
    first = min(indices) if are_adjacent else 0
    return moveaxis(rows, range(flat_index.ndim), range(first, first + flat_index.ndim))


def _normalize_index(index: Value, length: int) -> Value:
    index = astype(as_tensor(index), np.int64)
    is_in_range = (index >= -length) & (index < length)
    require(
        is_in_range,
        lambda: IndexError(
            f"index {format_first_failure(is_in_range, index)} is out of range for length {length}."
        ),
    )
    return np.where(index < 0, index + length, index)


def _resolve_axis(x: Value, axis: int | None) -> tuple[Tensor, int]:
    x = as_tensor(x)
    return (x.ravel(), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))


@implements(np.take)
def take(x: Tensor, indices: Value, axis: int | None = None) -> Tensor:
    x, axis = _resolve_axis(x, axis)
    indices = parse_index(indices)
    return getitem(x, (*[slice(None)] * axis, indices.astype(np.int64) if is_mask(indices) else indices))


@implements(np.take_along_axis)
def take_along_axis(x: Tensor, indices: Value, axis: int | None = -1) -> Tensor:
    x, axis = _resolve_axis(x, axis)
    if np.ndim(indices) != x.ndim:
        raise ValueError(f"take_along_axis: indices must have {x.ndim} axes, got shape {np.shape(indices)}.")
    grid = np.indices(x.shape, sparse=True)
    return getitem(x, (*grid[:axis], indices, *grid[axis + 1 :]))


@implements(np.repeat)
def repeat(x: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    x, axis = _resolve_axis(x, axis)
    return take(x, np.repeat(np.arange(x.shape[axis]), repeats), axis)


@implements(np.roll)
def roll(x: Tensor, shift: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return reshape_to(roll(x.ravel(), shift, 0), x.shape)
    for offset, k in np.broadcast(shift, axis):
        x = take(x, np.roll(np.arange(x.shape[normalize_axis_index(k, x.ndim)]), operator.index(offset)), k)
    return x


@implements(np.diagonal)
def diagonal(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    x = moveaxis(x, (axis1, axis2), (-2, -1))
    rows = np.arange(max(-offset, 0), min(x.shape[-2], x.shape[-1] - offset))
    return getitem(x, (..., rows, rows + offset))


@implements(np.trace)
def trace(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    return cast_optional(cast_optional(diagonal(x, offset, axis1, axis2), dtype).sum(-1), dtype)


@implements(np.diag)
def diag(x: Tensor, k: int = 0) -> Tensor:
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError(
            f"diag: the input must be a vector or a matrix, got shape {x.shape}. For a stack, use diagonal."
        )
    side = len(x) + abs(k)
    span = Span(k if k >= 0 else -k * side, x.shape, (side + 1,))  # in the flattened matrix
    return reshape_to(structural.slice_scatter_add(x, windows=((span,),), shape=(side * side,)), (side, side))


def _make_lower_mask(x: Tensor, k: int) -> Value:
    record_bound(x.shape[-1] if k > 0 else x.shape[-min(x.ndim, 2)], abs(k))
    return np.tri(x.shape[-min(x.ndim, 2)], x.shape[-1], k, dtype=bool)


implements(np.tril)(lambda x, k=0: where(_make_lower_mask(x, k), x, False))
implements(np.triu)(lambda x, k=0: where(_make_lower_mask(x, k - 1), False, x))


def _argsort_stably(x: Array, descending: bool) -> Array:
    """The indices of a stable sort of the last axis."""
    if x.shape[-1] >= _MIN_UNSTABLE_SORT_LENGTH and x.itemsize >= 4:
        # NumPy's unstable sort is vectorised, and gives the same indices unless there are ties or NaN.
        order = np.argsort(x)
        values = np.take_along_axis(x, order, -1)
        if np.all(values[..., :-1] < values[..., 1:]):
            return order[..., ::-1] if descending else order
    return np.argsort(x, stable=True, descending=descending)


argsort_indices = Primitive("argsort", _argsort_stably, kind=OpKind.OPAQUE)


@implements(np.argsort)
def argsort(
    x: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None, descending: Any = None
) -> Tensor:
    x, axis = _resolve_axis(x, axis if x.ndim else None)
    return moveaxis(argsort_indices(moveaxis(x, axis, -1), descending=bool(descending)), -1, axis)


@implements(np.sort)
def sort(
    x: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None, descending: Any = None
) -> Tensor:
    return take_along_axis(x, argsort(x.detach(), axis, descending=descending), axis)
