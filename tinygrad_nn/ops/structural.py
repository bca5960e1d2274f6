"""The primitives that move, reduce and multiply whole arrays, each beside its VJPs.

`strided_slice` and `slice_scatter_add` are each other's VJPs, as are `take` and `scatter`.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..autograd.arrays import Array, Shape
from ..autograd.core import VJP, DeferredGradient, OpKind, Primitive, Value, chain, reduce_sum
from ..autograd.sparse_gradient import SparseGradient

_MAX_DOT_RESULT_SIZE = 2**15  # elements
MIN_SPARSE_TABLE_SIZE = 2**14  # elements. A smaller table's dense gradient is cheaper.
_MIN_ROWS_PER_LOOKUP = 4  # likewise
_MIN_INNER_LOOP_LENGTH = 8


def _extremum_vjp(g: Value, out: Value, x: Value, axes: Shape) -> Value:
    """Tied elements get equal fractions of `g`."""
    is_extremum = x == out
    return chain(is_extremum, g / reduce_sum(is_extremum.astype(g.dtype), axes=axes))


def _make_extremum_reduction(name: str, ufunc: np.ufunc) -> Primitive:
    """A reduction that keeps the reduced axes, with length 1."""
    return Primitive(
        name, lambda x, axes: ufunc.reduce(x, axes, keepdims=True), _extremum_vjp, kind=OpKind.REDUCTION
    )


reduce_max, reduce_min = (
    _make_extremum_reduction("max", np.maximum),
    _make_extremum_reduction("min", np.minimum),
)


class Span(NamedTuple):
    """A strided window along one axis: the indices start + i·steps[0] + j·steps[1] + ...

    With no `lengths` a span is an index, with one a slice, and with two a sliding window.
    """

    start: int
    lengths: Shape = ()
    steps: Shape = ()


type Spans = tuple[Span, ...]


def make_full_span(length: int) -> Span:
    return Span(0, (length,), (1,))


class SliceGradient(DeferredGradient):
    """A gradient that is zero outside some windows. Materialising each one would take quadratic time."""

    def __init__(self, gradient: Value, spans: Spans, like: Value) -> None:
        self.gradients, self.windows = [gradient], [spans]
        self.shape, self.dtype = like.shape, like.dtype
        self.dense: Value = None  # the sum of the dense contributions

    def __add__(self, other: Value) -> SliceGradient:
        if isinstance(other, SliceGradient):
            other.gradients += self.gradients  # `other` is the accumulator, so extend it in place
            other.windows += self.windows
            return other
        self.dense = other if self.dense is None else self.dense + other
        return self

    def materialize(self) -> Value:
        scattered = slice_scatter_add(*self.gradients, windows=tuple(self.windows), shape=self.shape)
        return scattered if self.dense is None else self.dense + scattered


@lru_cache(maxsize=4096)
def get_basic_key(spans: Spans) -> tuple[Any, ...] | None:
    """The NumPy index for `spans`, which is much faster than `as_strided`. None for a sliding window."""
    key: list[Any] = []
    for start, lengths, steps in spans:
        if len(lengths) > 1 or 0 in (*lengths, *steps):
            return None
        stop = start + lengths[0] * steps[0] if lengths else 0
        key.append(slice(start, stop if stop >= 0 else None, steps[0]) if lengths else start)
    return *key, ...


def _strided_slice(x: Array, spans: Spans) -> Array:
    if key := get_basic_key(spans):
        view: Array = x[key]
        return view
    shape = [length for span in spans for length in span.lengths]
    strides = [step * stride for span, stride in zip(spans, x.strides, strict=True) for step in span.steps]
    origin: Any = (*[slice(span.start, None) for span in spans], ...)
    return as_strided(x[origin], shape, strides)


def _iter_disjoint_keys(spans: Spans) -> Iterator[tuple[Any, ...]]:
    """Index keys that partition a window so that no part addresses an element twice."""
    axis_keys: list[Any] = []
    for span in spans:
        longest = span.lengths.index(max(span.lengths)) if span.lengths else 0
        axis_keys += [[slice(None)] if k == longest else range(n) for k, n in enumerate(span.lengths)]
    return itertools.product(*axis_keys, [...])


def _slice_scatter_add(*updates: Array, windows: tuple[Spans, ...], shape: Shape) -> Array:
    out = np.zeros(shape, np.result_type(*{update.dtype for update in updates}))
    for update, spans in zip(updates, windows, strict=True):
        view = _strided_slice(out, spans)
        if get_basic_key(spans):
            view += update
            continue
        for key in _iter_disjoint_keys(spans):
            view[key] += update[key]
    return out


class _SliceScatterAdd(Primitive):
    def get_vjp(self, position: int) -> VJP:
        return lambda g, *values, windows, shape: strided_slice(g, spans=windows[position])


strided_slice = Primitive(
    "strided_slice", _strided_slice, lambda g, out, x, spans: SliceGradient(g, spans, x), kind=OpKind.MOVEMENT
)
# Zeros of `shape`, with each operand added to its window. The number of operands is variable.
slice_scatter_add = _SliceScatterAdd("slice_scatter_add", _slice_scatter_add, None, kind=OpKind.SCATTER)


def _scatter(rows: Array, index: Array, length: int) -> Array:
    row_shape = rows.shape[index.ndim :]
    width = math.prod(row_shape)
    out = np.zeros(length * width, rows.dtype)
    # np.add.at is fast only in one dimension.
    np.add.at(out, (index.reshape(-1, 1) * width + np.arange(width)).ravel(), rows.ravel())
    return out.reshape(length, *row_shape)


class RowGradient(SparseGradient):
    """The gradient of a matrix whose rows were looked up: the sum of scatter(g, index) over `terms`."""

    axis = 0

    def __init__(self, terms: list[tuple[Value, Value]], like: Value) -> None:
        self.terms, self.shape, self.dtype = terms, like.shape, like.dtype

    def __add__(self, other: Value) -> Value:
        if not isinstance(other, RowGradient) or self.axis or other.axis:
            return other + self.materialize()
        total = RowGradient(other.terms + self.terms, self)
        is_sparse = _MIN_ROWS_PER_LOOKUP * sum(index.size for index, _ in total.terms) <= self.shape[0]
        return total if is_sparse else total.materialize()

    __radd__ = __add__

    def merge_terms(self) -> tuple[Value, Value]:
        """One vector of indices, and one matrix with a row for each."""
        terms = [(index.reshape(-1), g.reshape(-1, self.shape[1])) for index, g in self.terms]
        indices, rows = zip(*terms, strict=True)
        return terms[0] if len(terms) == 1 else (np.concatenate(indices), np.concatenate(rows))

    def materialize(self) -> Value:
        index, rows = self.merge_terms()
        return scatter(rows, index, length=self.shape[0])


def _take_vjp(g: Value, out: Value, x: Value, index: Value) -> Value:
    if (
        x.ndim == 2
        and x.size >= MIN_SPARSE_TABLE_SIZE
        and 0 < _MIN_ROWS_PER_LOOKUP * index.size <= x.shape[0]
    ):
        return RowGradient([(index, g)], x)
    return scatter(g, index, length=x.shape[0])


# x[index] along the first axis, for an int64 index that is known to be in range.
take: Primitive = Primitive(
    "take",
    lambda x, index: x.take(index, axis=0),
    _take_vjp,
    None,
    kind=OpKind.MOVEMENT,
)
scatter: Primitive = Primitive(
    "scatter", _scatter, lambda g, out, rows, index, length: take(g, index), None, kind=OpKind.SCATTER
)


@cache
def _plan_matmul(labels: tuple[str, str, str]) -> tuple[list[int], list[int], list[int], int, int]:
    """The axis permutations of a, b and the result, and the counts of batch axes and of summed axes."""
    a, b, out = labels
    stacked = [label for label in out if label in a and label in b]
    rows = [label for label in out if label not in b]
    columns = [label for label in out if label not in a]
    summed = [label for label in a if label not in out]
    return (
        [a.index(label) for label in stacked + rows + summed],
        [b.index(label) for label in stacked + summed + columns],
        [(stacked + rows + columns).index(label) for label in out],
        len(stacked),
        len(summed),
    )


def matrix_product(a: Array, b: Array) -> Array:
    if a.ndim > 2:  # for a stack of outer products np.matmul has no BLAS
        return np.asarray(a * b if a.shape[-1] == 1 else a @ b)
    rows, columns = len(a), b.shape[1]
    # `dot` has less call overhead. But it zeroes its result first, and drops NaN if an operand is a single 0.
    multiply: Any = (
        np.ndarray.dot if rows * columns < _MAX_DOT_RESULT_SIZE and a.size > 1 < b.size else np.matmul
    )
    # NumPy is slow along a short last axis, so a tall result gets column-major layout.
    product: Array = multiply(b.T, a.T).T if rows > 8 * columns else multiply(a, b)
    return product


def _reshape_to_matrices(x: Array, row_axis: int, column_axis: int) -> Array:
    """`x` with its axes from `row_axis` merged into rows, and those from `column_axis` into columns."""
    shape, stack = x.shape, x.shape[:row_axis]
    row_count, column_count = math.prod(shape[row_axis:column_axis]), math.prod(shape[column_axis:])
    # A copy is slow if its inner loop is short, as along a convolution's kernel. Then it is column-major.
    if row_axis < column_axis < x.ndim and shape[-1] < min(shape[column_axis - 1], _MIN_INNER_LOOP_LENGTH):
        order = (*range(row_axis), *range(column_axis, x.ndim), *range(row_axis, column_axis))
        return x.transpose(order).reshape(*stack, column_count, row_count).mT
    return x.reshape(*stack, row_count, column_count)


def _contract(a: Array, b: Array, labels: tuple[str, str, str]) -> Array:
    order_a, order_b, order_out, stacked, summed = _plan_matmul(labels)
    a, b = a.transpose(order_a), b.transpose(order_b)
    if a.ndim == b.ndim == stacked + 2 and summed == 1:
        return matrix_product(a, b).transpose(order_out)
    stack, rows, columns = a.shape[:stacked], a.shape[stacked : a.ndim - summed], b.shape[stacked + summed :]
    product = matrix_product(
        _reshape_to_matrices(a, stacked, a.ndim - summed), _reshape_to_matrices(b, stacked, stacked + summed)
    )
    return product.reshape(stack + rows + columns).transpose(order_out)


# einsum for two operands: labels=("ij", "jk", "ik") is a matrix product. Every label occurs in at least
# two of the three strings, and once in each, so a VJP is a contraction with two strings swapped.
contract: Primitive = Primitive(
    "contract",
    _contract,
    lambda g, out, a, b, labels: contract(g, b, labels=(labels[2], labels[1], labels[0])),
    lambda g, out, a, b, labels: contract(g, a, labels=(labels[2], labels[0], labels[1])),
    kind=OpKind.PRODUCT,
)
