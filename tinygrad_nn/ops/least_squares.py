"""The primitives for QR factorisation and least squares, each beside its VJPs. Both accept stacks."""

import numpy as np
from numpy.linalg import LinAlgError

from ..autograd.arrays import Array
from ..autograd.checks import require
from ..autograd.core import OpKind, Primitive, Value
from .solvers import solve

_ROUNDING_MARGIN = 10  # in units of the dtype's epsilon: a smaller relative value may be rounding error


def _qr(a: Array) -> Array:
    q, r = np.linalg.qr(a)
    return np.concatenate([q.mT, r], axis=-1)


def unpack_qr(packed: Value, row_count: int) -> tuple[Value, Value]:
    return packed[..., :row_count].mT, packed[..., row_count:]


def _qr_vjp(g: Value, packed: Value, a: Value) -> Value:
    """(g_Q + Q S) R⁻ᵀ, where S is the symmetric matrix with the lower triangle of R g_Rᵀ - g_Qᵀ Q."""
    (q, r), (g_q, g_r) = unpack_qr(packed, a.shape[-2]), unpack_qr(g, a.shape[-2])
    rank, caller = min(a.shape[-2:]), "the derivative of linalg.qr"
    if is_wide := a.shape[-1] > rank:  # the leading square block determines Q, and the rest of R is Qᵀ a
        g_trailing = g_r[..., rank:]
        g_q, r, g_r = g_q + a[..., rank:] @ g_trailing.mT, r[..., :rank], g_r[..., :rank]
    tolerance = _ROUNDING_MARGIN * float(np.finfo(a.dtype).eps)
    is_dependent = abs(np.diagonal(r, 0, -2, -1)) <= tolerance * abs(r).sum(axis=-2)
    require(
        ~is_dependent,
        lambda: LinAlgError(
            f"{caller}: the first {rank} columns are rank-deficient. "
            "Remove linearly dependent columns, or use float64."
        ),
    )
    product = r @ g_r.mT - g_q.mT @ q
    symmetric = np.where(np.tri(rank, dtype=bool), product, product.mT)
    g_leading = solve(r, (g_q + q @ symmetric).mT, caller=caller).mT
    return np.concatenate([g_leading, q @ g_trailing], axis=-1) if is_wide else g_leading


# Qᵀ and R of the reduced factorisation, concatenated on the last axis.
qr = Primitive("qr", _qr, _qr_vjp, kind=OpKind.OPAQUE)


def _lstsq(a: Array, b: Array, rcond: float | None) -> Array:
    if not np.isfinite(a).all():
        raise LinAlgError("linalg.lstsq: the matrix contains NaN or infinity.")
    u, values, vh = np.linalg.svd(a.astype(np.float64), full_matrices=False)
    cutoff = float(np.finfo(np.float64).eps) * max(a.shape[-2:]) if rcond is None else rcond
    cutoff = max(cutoff, _ROUNDING_MARGIN * float(np.finfo(a.dtype).eps))
    if np.any(values <= cutoff * values[..., :1]):
        raise LinAlgError(
            f"linalg.lstsq: the matrix is rank-deficient: a singular value is at most {cutoff:.1e} times the "
            "largest. Remove linearly dependent columns or rows, rescale them, or use float64."
        )
    return np.asarray(vh.mT @ (u.mT @ b / values[..., None]), np.result_type(a, b))


def _lstsq_matrix_vjp(g: Value, x: Value, a: Value, b: Value, rcond: float | None) -> Value:
    """The derivative of the pseudoinverse. A tall `a` adds a residual term, a wide one a null-space term."""
    g_b = lstsq(a.mT, g, rcond=rcond)
    g_a = -g_b @ x.mT
    if a.shape[-2] > a.shape[-1]:
        return g_a + (b - a @ x) @ lstsq(a, g_b, rcond=rcond).mT
    if a.shape[-2] < a.shape[-1]:
        return g_a + lstsq(a.mT, x, rcond=rcond) @ (g - a.mT @ g_b).mT
    return g_a


# a⁺ b, for `a` of full rank and a matrix `b`.
lstsq: Primitive = Primitive(
    "lstsq",
    _lstsq,
    _lstsq_matrix_vjp,
    lambda g, x, a, b, rcond: lstsq(a.mT, g, rcond=rcond),
    kind=OpKind.OPAQUE,
)
