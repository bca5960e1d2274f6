"""Reshaping, transposing, joining, splitting and padding."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..autograd import core
from ..autograd.arrays import Array, Shape
from ..autograd.checks import record_bound
from ..autograd.core import Tensor, Value, as_tensor
from ..autograd.tensor_util import as_tensors
from ..ops import structural
from ..ops.structural import Span, Spans, make_full_span
from .math import astype
from .registry import implements


def make_shape_proxy(x: Tensor) -> Array:
    """An array of x's shape that takes no memory, for NumPy to infer and validate shapes with."""
    return np.ndarray(x.shape, bool, b"\0", strides=(0,) * x.ndim)


def reshape_to(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else core.reshape.apply((x,), {"shape": shape})


def make_axis_spans(x: Tensor, axis: int, span: Span) -> Spans:
    """The window that selects `span` along `axis`, and the full length of the other axes."""
    return tuple(span if k == axis else make_full_span(length) for k, length in enumerate(x.shape))


def slice_axis(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return structural.strided_slice.apply(
        (x,), {"spans": make_axis_spans(x, axis, Span(start, (stop - start,), (1,)))}
    )


@implements(np.reshape)
def reshape(x: Tensor, shape: Any, *, copy: bool | None = None) -> Tensor:
    return reshape_to(x, make_shape_proxy(x).reshape(shape).shape)


@implements(np.transpose)
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    order = tuple(range(x.ndim))[::-1] if axes is None else normalize_axis_tuple(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"transpose: expected all {x.ndim} axes, got {axes}. To swap two, use swapaxes.")
    return x if order == tuple(range(x.ndim)) else core.transpose.apply((x,), {"axes": order})


@implements(np.swapaxes)
def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    order = list(range(x.ndim))
    first, second = normalize_axis_index(axis1, x.ndim), normalize_axis_index(axis2, x.ndim)
    order[first], order[second] = second, first
    return transpose(x, order)


implements(np.matrix_transpose)(lambda x: swapaxes(x, -1, -2))


@implements(np.moveaxis)
def moveaxis(x: Tensor, source: Any, destination: Any) -> Tensor:
    # The stride of each axis of `probe` is that axis's index.
    probe = np.ndarray((1,) * x.ndim, bool, b"\0", strides=tuple(range(x.ndim)))
    return transpose(x, np.moveaxis(probe, source, destination).strides)


@implements(np.broadcast_to)
def broadcast_to(x: Tensor, shape: Any, subok: bool = False) -> Tensor:
    shape = np.broadcast_to(make_shape_proxy(x), shape).shape
    return x if x.shape == shape else core.broadcast.apply((x,), {"shape": shape})


@implements(np.meshgrid)
def meshgrid(*vectors: Value, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Value:
    tensors = [as_tensor(x) for x in vectors]
    proxies = [make_shape_proxy(x) for x in tensors]
    grids = np.meshgrid(*proxies, copy=False, sparse=True, indexing=indexing)  # type: ignore[call-overload]
    shape = np.broadcast_shapes(*[grid.shape for grid in grids])
    return tuple(
        np.broadcast_to(reshape_to(x, grid.shape), grid.shape if sparse else shape)
        for x, grid in zip(tensors, grids, strict=True)
    )


def _register_reshape(function: Any) -> None:
    implements(function)(lambda x: reshape_to(x, function(make_shape_proxy(x)).shape))


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _register_reshape(_function)
implements(np.squeeze)(lambda x, axis=None: reshape_to(x, make_shape_proxy(x).squeeze(axis).shape))
implements(np.expand_dims)(lambda x, axis: reshape_to(x, np.expand_dims(make_shape_proxy(x), axis).shape))
implements(np.ravel)(lambda x: reshape_to(x, (x.size,)))
implements(np.shape)(lambda x: x.shape)
implements(np.ndim)(lambda x: x.ndim)
implements(np.size)(lambda x, axis=None: np.size(make_shape_proxy(x), axis))


@implements(np.concatenate)
def concatenate(
    arrays: Sequence[Value], axis: int | None = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Tensor:
    tensors = [x.ravel() if axis is None else x for x in as_tensors(arrays)]
    if dtype is not None or casting != "same_kind":  # NumPy decides whether the cast is allowed
        dtype = np.concatenate([np.empty(0, x.dtype) for x in tensors], dtype=dtype, casting=casting).dtype
        tensors = [astype(x, dtype) for x in tensors]
    first = tensors[0]
    axis = normalize_axis_index(axis or 0, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    windows, length = [], 0
    for x in tensors:
        if x.ndim != first.ndim or (x.shape[:axis], x.shape[axis + 1 :]) != (before, after):
            raise ValueError(
                f"concatenate: shapes {first.shape} and {x.shape} may differ only along axis {axis}."
            )
        windows.append(make_axis_spans(x, axis, Span(length, (x.shape[axis],), (1,))))
        length += x.shape[axis]
    return structural.slice_scatter_add.apply(
        tensors, {"windows": tuple(windows), "shape": (*before, length, *after)}
    )


@implements(np.stack)
def stack(arrays: Sequence[Value], axis: int = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Tensor:
    tensors = as_tensors(arrays)
    if len(shapes := {x.shape for x in tensors}) > 1:
        raise ValueError(f"stack: all arrays must have one shape, got {sorted(shapes)}.")
    shape = np.expand_dims(make_shape_proxy(tensors[0]), axis).shape
    return concatenate([reshape_to(x, shape) for x in tensors], axis, dtype=dtype, casting=casting)


def _register_stack(axis: int, function: Any, expand_rank: Any) -> None:
    def join(arrays: Sequence[Value], *, dtype: Any = None, casting: Any = "same_kind") -> Tensor:
        parts = [expand_rank(x) for x in as_tensors(arrays)]
        return concatenate(parts, min(axis, parts[0].ndim - 1), dtype=dtype, casting=casting)

    implements(function)(join)


_register_stack(0, np.vstack, np.atleast_2d)
_register_stack(1, np.hstack, np.atleast_1d)
_register_stack(2, np.dstack, np.atleast_3d)
implements(np.append)(lambda x, values, axis=None: concatenate([x, values], axis))
implements(np.column_stack)(
    lambda arrays: concatenate(
        [x if x.ndim > 1 else reshape_to(x, (x.size, 1)) for x in as_tensors(arrays)], 1
    )
)


def _register_split(function: Any) -> None:
    def split(x: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
        axis = normalize_axis_index(axis, x.ndim)
        groups = function(np.arange(x.shape[axis]), indices_or_sections)
        record_bound(x.shape[axis], int(np.abs(indices_or_sections).max(initial=0)))
        return [
            slice_axis(x, axis, int(g[0]), int(g[-1]) + 1) if len(g) else slice_axis(x, axis, 0, 0)
            for g in groups
        ]

    implements(function)(split)


_register_split(np.split)
_register_split(np.array_split)


def _register_axis_split(axis: int, function: Any) -> None:
    def split(x: Value, indices_or_sections: Any) -> Any:
        function(make_shape_proxy(x), 1)  # NumPy raises if `x` has too few axes
        return np.split(x, indices_or_sections, min(axis, x.ndim - 1))

    implements(function)(split)


_register_axis_split(0, np.vsplit)
_register_axis_split(1, np.hsplit)
_register_axis_split(2, np.dsplit)


@implements(np.unstack)
def unstack(x: Tensor, *, axis: int = 0) -> tuple[Tensor, ...]:
    axis = normalize_axis_index(axis, x.ndim)
    return tuple(
        structural.strided_slice(x, spans=make_axis_spans(x, axis, Span(k))) for k in range(x.shape[axis])
    )


@implements(np.flip)
def flip(x: Tensor, axis: Any = None) -> Tensor:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if k in axes else 1) for k in range(x.ndim))]


implements(np.flipud)(lambda x: flip(x, 0))
implements(np.fliplr)(lambda x: flip(x, 1))


@implements(np.rot90)
def rot90(x: Tensor, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    first, second = normalize_axis_tuple(axes, x.ndim)
    for _ in range(k % 4):
        x = swapaxes(flip(x, second), first, second)
    return x


@implements(np.diff)
def diff(x: Tensor, n: int = 1, axis: int = -1, prepend: Value = None, append: Value = None) -> Tensor:
    if n < 0:
        raise ValueError(f"diff: n must be >= 0, got {n}. Use cumsum to undo a difference.")
    axis = normalize_axis_index(axis, x.ndim)
    if n and (prepend is not None or append is not None):
        parts = as_tensors(part for part in (prepend, x, append) if part is not None)
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = concatenate([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(min(n, x.shape[axis])):
        x = slice_axis(x, axis, 1, x.shape[axis]) - slice_axis(x, axis, 0, x.shape[axis] - 1)
    return x


@implements(np.tile)
def tile(x: Tensor, reps: Any) -> Tensor:
    counts = np.atleast_1d(reps).tolist()
    counts = [1] * (x.ndim - len(counts)) + counts
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    expanded = reshape_to(x, tuple(n for _, length in pairs for n in (1, length)))
    return reshape_to(broadcast_to(expanded, [*itertools.chain(*pairs)]), tuple(a * b for a, b in pairs))


@implements(np.pad)
def pad(x: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Value:
    if isinstance(pad_width, dict):
        by_axis = {normalize_axis_index(axis, x.ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(x.ndim)]
    widths = np.broadcast_to(pad_width, (x.ndim, 2)).tolist()
    if np.any(np.less(widths, 0)):
        raise ValueError(f"pad: pad_width must be >= 0, got {pad_width}. Slice to crop.")
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        for axis, width in enumerate(widths):
            if any(width):
                x = x.take(np.pad(np.arange(x.shape[axis]), width, mode), axis)  # type: ignore[call-overload]
        return x
    if mode != "constant":
        raise TypeError(
            f"pad on a Tensor has no mode {mode!r}. Use constant, edge, reflect, symmetric or wrap."
        )
    spans = tuple(Span(before, (length,), (1,)) for (before, _), length in zip(widths, x.shape, strict=True))
    shape = tuple(length + sum(width) for width, length in zip(widths, x.shape, strict=True))
    padded = structural.slice_scatter_add(x, windows=(spans,), shape=shape)
    if not isinstance(constant_values, Tensor) and not np.any(constant_values):
        return padded
    border = np.pad(np.zeros(x.shape, x.dtype), widths, constant_values=constant_values)
    return np.where(np.pad(np.ones(x.shape, bool), widths), padded, border)
