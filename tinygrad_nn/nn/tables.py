"""Tables of samples: validation, and splitting into chunks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..autograd.arrays import all_finite, as_numeric_array, is_sparse
from ..autograd.core import Tensor, Value, as_tensor
from ..autograd.non_numeric import format_index, get_column_labels
from ..ops.sparse import SparseRows

type Table = Any  # a NumPy array or a SciPy CSR array, with one sample in each row

_VALUE_CHUNK_SIZE = 2**18
_MAX_CHUNK_SIZE = 4096
MIN_CHUNK_SIZE = 32  # per chunk, whatever the row size


def as_table(data: Any, name: str, check_values: bool = True) -> Table:
    """`data` as a table of finite numbers. Arrays, including memory maps, are not copied."""
    table: Table = _as_csr(data, name) if is_sparse(data) else as_numeric_array(data, name)
    if table.ndim == 0:
        raise ValueError(f"{name} is a single number. Pass an array with one row for each sample.")
    values = table if isinstance(table, np.ndarray) else table.data
    if values.dtype.kind != "f" or not check_values:
        return table
    chunk_size = max(1, len(values) * _VALUE_CHUNK_SIZE // max(values.size, 1))
    for start in range(0, len(values), chunk_size):
        if not all_finite(values[start : start + chunk_size]):
            index = np.argwhere(~np.isfinite(values[start : start + chunk_size]))[0]
            index[0] += start
            value = values[tuple(index)]
            if not isinstance(table, np.ndarray):
                row = np.searchsorted(table.indptr, int(index[0]), "right") - 1
                index = np.array([row, table.indices[index[0]]])
            location = format_index(tuple(index), get_column_labels(data))
            value_name = "NaN (a missing value)" if np.isnan(value) else "infinity"
            raise ValueError(f"{name} has {value_name}{location}. Fill it in, or drop the row.")
    return table


def _as_csr(data: Any, name: str) -> Table:
    if data.ndim != 2:
        raise ValueError(f"{name} is sparse with shape {data.shape}. Give it one row for each sample.")
    as_numeric_array(np.empty(0, data.dtype), name)
    table = data.tocsr()
    table.check_format()  # compiled code trusts the indices, and assumes contiguous arrays
    is_contiguous = all(a.flags.c_contiguous for a in (table.data, table.indices, table.indptr))
    return table if is_contiguous else table.copy()


def as_input(data: Any) -> Value:
    """`data` as a layer's input: a Tensor, or `SparseRows`."""
    if isinstance(data, (Tensor, SparseRows)):
        return data
    return SparseRows(_as_csr(data, "the input").copy()) if is_sparse(data) else as_tensor(data)


def densify_targets(targets: Any) -> list[Value]:
    """A batch of `targets` as dense Tensors, which are no larger than the prediction."""
    return [
        as_tensor(target.tensor.read().toarray()) if isinstance(target, SparseRows) else target  # type: ignore[attr-defined]
        for target in targets
    ]


def get_row_count(tables: Sequence[Table], name: str) -> int:
    row_counts = [table.shape[0] for table in tables]
    if len(set(row_counts)) > 1:
        shapes = ", ".join(str(table.shape) for table in tables)
        is_transposed = any(table.ndim == 2 and table.shape[1] in row_counts for table in tables) or (
            len({table.shape[-1] for table in tables}) == 1 and tables[0].ndim == 2
        )
        hint = " If samples are in columns, pass the array's .T." if is_transposed else ""
        raise ValueError(
            f"{name} has unequal row counts: shapes {shapes}. Each must have one row per sample.{hint}"
        )
    return int(row_counts[0])


def split_into_chunks(tables: Sequence[Table], row_count: int, width: int = 0) -> list[slice]:
    """Slices that cover `row_count` rows and bound the memory use. `width` is the output's row size."""
    width += sum(math.prod(table.shape[1:]) for table in tables if isinstance(table, np.ndarray))
    chunk_size = min(max(_VALUE_CHUNK_SIZE // max(width, 1), MIN_CHUNK_SIZE), _MAX_CHUNK_SIZE)
    # A last chunk of one row joins the previous one, as `squeeze` and broadcasting special-case length 1.
    starts = range(0, max(row_count - 1, 1), chunk_size)
    return list(map(slice, starts, [*starts[1:], row_count], strict=True))
