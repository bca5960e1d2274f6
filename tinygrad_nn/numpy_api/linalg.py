"""`np.linalg` for Tensors: NumPy's arguments and results around the primitives for matrices."""

from functools import cache
from typing import Any, cast

import numpy as np
from numpy.linalg import LinAlgError

from ..autograd.context import context
from ..autograd.core import Tensor, Value, as_tensor
from ..ops import least_squares, linalg, solvers
from .math import as_floating, promote_dtypes, where
from .registry import implements
from .shapes import broadcast_to


@cache
def _get_result_type(function: Any) -> Any:
    """The named tuple that `function` returns, which NumPy does not export."""
    return type(function(np.ones((1, 1))))


def _as_matrix(a: Value, caller: str, square: bool = True) -> Tensor:
    matrix = as_floating(a)
    if matrix.ndim < 2 or (square and matrix.shape[-1] != matrix.shape[-2]):
        kind = "square matrix" if square else "matrix"
        raise LinAlgError(f"linalg.{caller}: expected a {kind} or a stack of them, got shape {matrix.shape}.")
    return matrix


def _symmetrize(a: Value, caller: str, upper: bool) -> Value:
    """Mirror one triangle of `a`. NumPy reads only that triangle, so the other has gradient 0."""
    a = _as_matrix(a, caller)
    lower = np.tri(a.shape[-1], dtype=bool)
    return where(lower.T if upper else lower, a, a.mT)


@implements(np.linalg.solve)
def solve(a: Value, b: Value) -> Value:
    a, b = promote_dtypes((_as_matrix(a, "solve"), as_floating(b)))
    if not b.ndim or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ValueError(
            f"linalg.solve: shapes {a.shape} and {b.shape} are incompatible. "
            "For a stack of vectors, pass b[..., None]."
        )
    columns = b[:, None] if b.ndim == 1 else b
    stack_shape = np.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    x = solvers.solve(
        *[broadcast_to(m, stack_shape + m.shape[-2:]) for m in (a, columns)], caller="linalg.solve"
    )
    return x[..., 0] if b.ndim == 1 else x


implements(np.linalg.inv)(lambda a: solvers.inverse(_as_matrix(a, "inv"), "linalg.inv"))
implements(np.linalg.det)(lambda a: solvers.det(_as_matrix(a, "det")))


@implements(np.linalg.slogdet)
def slogdet(a: Value) -> Any:
    packed = solvers.slogdet(_as_matrix(a, "slogdet"))
    return _get_result_type(np.linalg.slogdet)(packed[..., 0].detach(), packed[..., 1])


@implements(np.linalg.cholesky)
def cholesky(a: Value, *, upper: bool = False) -> Value:
    lower = solvers.cholesky(_symmetrize(a, "cholesky", upper))
    return lower.mT if upper else lower


@implements(np.linalg.eigh)
def eigh(a: Value, UPLO: str = "L") -> Any:
    if (triangle := UPLO.upper()) not in ("L", "U"):
        raise ValueError(f"linalg.eigh: UPLO must be 'L' or 'U', got {UPLO!r}.")
    packed = linalg.eigh(_symmetrize(a, "eigh", upper=triangle == "U"), triangle=triangle)
    values, vectors = linalg.unpack_eigh(packed)
    return _get_result_type(np.linalg.eigh)(values[..., 0, :], vectors)


@implements(np.linalg.svd)
def svd(a: Value, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    a = _as_matrix(a, "svd", square=False)
    values, u, v = linalg.unpack_svd(linalg.svd(a, full=bool(full_matrices and compute_uv)), *a.shape[-2:])
    return _get_result_type(np.linalg.svd)(u, values[..., 0, :], v.mT) if compute_uv else values[..., 0, :]


implements(np.linalg.eigvalsh)(lambda a, UPLO="L": eigh(a, UPLO).eigenvalues)
implements(np.linalg.svdvals)(lambda a: svd(a, compute_uv=False))


@implements(np.linalg.qr)
def qr(a: Tensor, mode: str = "reduced") -> Any:
    matrix = _as_matrix(a, "qr", square=False)
    row_count, column_count = matrix.shape[-2:]
    if mode not in ("reduced", "r") and not (mode == "complete" and row_count <= column_count):
        action = f"numpy.linalg.qr with mode={mode!r} has no derivative rule, so it"
        array = a.read_as_constant(action, "Use mode='reduced', or call .detach() first.")
        return np.linalg.qr(array, cast(Any, mode))
    q, r = least_squares.unpack_qr(least_squares.qr(matrix), row_count)
    return r if mode == "r" else _get_result_type(np.linalg.qr)(q, r)


@implements(np.linalg.lstsq)
def lstsq(a: Value, b: Value, rcond: float | None = None) -> Any:
    a, b = promote_dtypes((as_floating(a), as_floating(b)))
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise LinAlgError(
            f"linalg.lstsq: a must have shape (m, n) and b (m,) or (m, k), got {a.shape} and {b.shape}."
        )
    columns = b[:, None] if b.ndim == 1 else b
    try:
        x = least_squares.lstsq(a, columns, rcond=None if rcond is None else float(rcond))
    except LinAlgError:
        if context.tracer or (context.grad_enabled and (a.requires_grad or b.requires_grad)):
            raise
        # No derivative is required, so NumPy's minimum-norm solution is valid.
        return tuple(map(as_tensor, np.linalg.lstsq(a.read(), b.read(), rcond)))
    is_overdetermined = a.shape[0] > a.shape[1]
    residuals = ((columns - a @ x) ** 2).sum(0) if is_overdetermined else as_tensor(np.empty(0, x.dtype))
    rank = as_tensor(np.int32(min(a.shape)))
    return x[:, 0] if b.ndim == 1 else x, residuals, rank, svd(a, compute_uv=False)
