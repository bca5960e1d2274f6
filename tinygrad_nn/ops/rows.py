"""The primitives of a row-sparse update. Only optimisers apply them, so they have no VJPs.

A `source` is a vector of row indices, or a CSR matrix, whose column indices are used. In a trace, where
shapes are fixed, `index` is padded to a capacity with the out-of-range value `length`. Compiled code skips
most of that padding, and may order the rows differently.
"""

from typing import Any

import numpy as np

from ..autograd.arrays import Array
from ..autograd.context import context
from ..autograd.core import OpKind, Primitive, Value
from ..autograd.row_assignment import view_rows
from .sparse import multiply_sparse
from .structural import RowGradient, scatter

ROW_ALIGNMENT = 32  # a capacity is a multiple of every vector length


def _get_indices(source: Any) -> Array:
    return source if isinstance(source, np.ndarray) else source.indices


def _unique_rows(source: Any, length: int, capacity: int | None) -> Array:
    index = np.unique(_get_indices(source)).astype(np.int64, copy=False)
    return index if capacity is None else np.pad(index, (0, capacity - len(index)), constant_values=length)


def _sum_rows(source: Any, g: Array, index: Array) -> Any:
    slots = index.searchsorted(_get_indices(source))
    if isinstance(source, np.ndarray):
        return scatter(g, slots, length=len(index))
    return multiply_sparse(type(source)((source.data, slots, source.indptr), (len(g), len(index))).T, g)


def _gather_rows(table: Array, index: Array, axis: int) -> Any:
    return view_rows(table, axis)[np.minimum(index, table.shape[axis] - 1)]


def _write_rows(table: Array, index: Array, rows: Array, axis: int) -> Array:
    result, is_valid = table.copy("K"), index < table.shape[axis]
    view_rows(result, axis)[index[is_valid]] = rows[is_valid]
    return result


unique_rows = Primitive("unique_rows", _unique_rows, kind=OpKind.SCATTER)
sum_rows = Primitive("sum_rows", _sum_rows, kind=OpKind.SCATTER)  # the gradient of each row in `index`
gather_rows = Primitive("gather_rows", _gather_rows, kind=OpKind.MOVEMENT)
write_rows = Primitive("write_rows", _write_rows, kind=OpKind.SCATTER)  # `table`, with those rows replaced


def coalesce_gradient(gradient: RowGradient) -> tuple[Value, Value]:
    """The distinct indices of the rows of `gradient`, and the total for each."""
    source, g = gradient.merge_terms()
    length = gradient.shape[gradient.axis]
    max_count = length if source.ndim == 2 else len(source)
    capacity = max_count + -max_count % ROW_ALIGNMENT if context.tracer else None
    index = unique_rows(source, length=length, capacity=capacity)
    return index, sum_rows(source, g, index)
