"""A SciPy CSR matrix as a constant input. It supports only matrix products, and is never densified."""

from typing import Any, NoReturn

import numpy as np

from ..autograd.arrays import Array
from ..autograd.core import Node, OpKind, Primitive, Tensor, Value, as_tensor, wrap
from .structural import MIN_SPARSE_TABLE_SIZE, RowGradient


def multiply_sparse(rows: Any, matrix: Array) -> Any:
    dtype = np.promote_types(matrix.dtype, np.float32)  # SciPy has no float16
    product = rows.astype(dtype, copy=False) @ matrix.astype(dtype, copy=False)
    return product.astype(matrix.dtype, copy=False)


def _sparse_dot(rows: Any, weight: Array) -> Any:
    matrix = weight.T
    # SciPy copies a matrix that is not C-contiguous in full, even if `rows` uses few of its rows.
    if not matrix.flags.c_contiguous and 4 * rows.nnz < len(matrix):
        matrix = matrix[rows.indices]
        rows = type(rows)((rows.data, np.arange(rows.nnz), rows.indptr), (rows.shape[0], rows.nnz))
    return multiply_sparse(rows, matrix)


class _ColumnGradient(RowGradient):
    """The weight's gradient in `sparse_dot`. Its one term is the CSR matrix and the result's gradient."""

    axis = 1

    def merge_terms(self) -> tuple[Value, Value]:
        return self.terms[0]

    def materialize(self) -> Value:
        return sparse_outer(*self.terms[0])


def _sparse_dot_vjp(g: Value, out: Value, rows: Value, weight: Value) -> Value:
    gradient = _ColumnGradient([(rows, g)], weight)
    return gradient if weight.size >= MIN_SPARSE_TABLE_SIZE else gradient.materialize()


# rows @ weight.T and g.T @ rows: each is the VJP of the other.
sparse_dot: Primitive = Primitive(
    "sparse_dot",
    _sparse_dot,
    None,
    _sparse_dot_vjp,
    kind=OpKind.PRODUCT,
)
sparse_outer: Primitive = Primitive(
    "sparse_outer",
    lambda rows, g: multiply_sparse(rows.T, g).T,
    None,
    lambda g, out, rows, _: sparse_dot(rows, g),
    kind=OpKind.PRODUCT,
)


class SparseRows:
    """The object that a model receives instead of a Tensor when its input is sparse."""

    ndim = 2
    __array_ufunc__ = None

    def __init__(self, csr: Any) -> None:
        self.tensor = wrap(Node(csr))
        self.shape, self.dtype = csr.shape, csr.dtype

    def __len__(self) -> int:
        return int(self.shape[0])

    def matmul_transposed(self, weight: Tensor) -> Tensor:
        return sparse_dot.apply((self.tensor, weight), {})

    def __matmul__(self, matrix: Value) -> Tensor:
        matrix = as_tensor(matrix)
        if matrix.ndim not in (1, 2) or len(matrix) != self.shape[1]:
            raise ValueError(f"matmul: sparse shape {self.shape} and shape {matrix.shape} are incompatible.")
        matrix = matrix if matrix.dtype.kind == "f" else matrix.astype(np.float64)
        if matrix.ndim == 1:
            return self.matmul_transposed(matrix[None])[:, 0]
        return self.matmul_transposed(matrix.T)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("sparse rows can only be multiplied by a matrix. Make Dense the first layer.")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __getitem__ = __array__
