"""The primitives for linear systems, determinants and Cholesky factors, each beside its VJPs.

Each works on the last two axes, and on every matrix of a stack. NumPy's LAPACK computes them, except that
compiled code has a kernel for small matrices.
"""

from functools import lru_cache

import numpy as np
from numpy.linalg import LinAlgError

from ..autograd.arrays import Array
from ..autograd.core import OpKind, Primitive, Value, chain

# From this condition number on, the rounding errors in a computed matrix can account for its whole
# determinant. NumPy solves in float64, so for float32 only the rounding of the matrix itself counts.
MAX_CONDITION = {"float64": 1e14, "float32": 5e5}
_PROBE_COUNT = 4
_ESTIMATE_MARGIN = 100  # four random probes underestimate a norm by this factor with a probability near 1e-8


@lru_cache(maxsize=16)
def _get_probes(row_count: int) -> Array:
    """Pseudorandom vectors with unit variance."""
    indices = np.arange(1.0, 1 + row_count * _PROBE_COUNT).reshape(row_count, _PROBE_COUNT)
    return np.asarray(np.sqrt(2) * np.sin(indices**2))


def _compute_condition(a: Array) -> Array:
    """‖a ∘ a⁻ᵀ‖, the relative change of det(a) per unit of independent relative errors in a's entries.

    Unlike ‖a‖ ‖a⁻¹‖, it does not depend on the scales of the rows and columns.
    """
    a = a.astype(np.float64)
    return np.asarray(np.linalg.norm(a * np.linalg.inv(a).mT, axis=(-2, -1)))


@np.errstate(all="ignore")
def _solve(a: Array, b: Array, caller: str) -> Array:
    """LAPACK reports a singular matrix only if a pivot is exactly 0, which rounding mostly prevents."""
    # With the row maxima D, ‖a⁻¹ D‖ bounds the condition number. Extra right-hand sides estimate that
    # bound from the same factorisation, so a well-conditioned matrix is never inverted.
    probes = np.abs(a).max(axis=-1, keepdims=True, initial=0) * _get_probes(a.shape[-1])
    stack_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    right_sides = np.empty((*stack_shape, b.shape[-2], b.shape[-1] + _PROBE_COUNT))
    right_sides[..., :-_PROBE_COUNT], right_sides[..., -_PROBE_COUNT:] = b, probes
    try:
        solutions = np.linalg.solve(a, right_sides)
        x = solutions[..., :-_PROBE_COUNT].astype(np.result_type(a, b))
        limit = MAX_CONDITION[x.dtype.name]
        if _ESTIMATE_MARGIN * np.linalg.norm(solutions[..., -_PROBE_COUNT:]) < limit:
            return x
        is_finite = np.isfinite(a).all(axis=(-2, -1))  # NaN propagates, as in any other op
        if np.all((_compute_condition(a) < limit) | ~is_finite):
            return x
    except LinAlgError:
        pass
    raise LinAlgError(
        f"{caller}: the matrix is singular, or too ill-conditioned for its dtype. "
        "Remove linearly dependent rows, add a small multiple of np.eye(n), or use float64."
    )


# x with a @ x = b, where b is a matrix too. `caller` is for the error message.
solve: Primitive = Primitive(
    "solve",
    _solve,
    lambda g, x, a, b, caller: -solve(a.mT, g, caller=caller) @ x.mT,
    lambda g, x, a, b, caller: solve(a.mT, g, caller=caller),
    kind=OpKind.OPAQUE,
)


def inverse(a: Value, caller: str) -> Value:
    return solve(a, np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype), a.shape), caller=caller)


def _cofactors(a: Array) -> Value:
    """det(a) a⁻ᵀ, which is defined even if `a` is singular."""
    try:
        return np.linalg.det(a)[..., None, None] * inverse(a, "linalg.det").mT
    except LinAlgError:
        u, values, vh = np.linalg.svd(a)
        other_products = np.where(np.eye(a.shape[-1], dtype=bool), 1, values[..., None, :]).prod(axis=-1)
        return np.linalg.det(u @ vh)[..., None, None] * (u * other_products[..., None, :]) @ vh


def _cofactors_vjp(g: Value, cofactors: Value, a: Value) -> Value:
    inverse_transpose = inverse(a, "the second derivative of linalg.det").mT
    return (g * cofactors).sum(
        axis=(-2, -1), keepdims=True
    ) * inverse_transpose - cofactors @ g.mT @ inverse_transpose


cofactors = Primitive("cofactors", _cofactors, _cofactors_vjp, kind=OpKind.OPAQUE)
det = Primitive(
    "det", np.linalg.det, lambda g, out, a: chain(g[..., None, None], cofactors(a)), kind=OpKind.OPAQUE
)
# The determinant's sign and the logarithm of its absolute value, stacked on the last axis.
slogdet = Primitive(
    "slogdet",
    lambda a: np.stack(np.linalg.slogdet(a), axis=-1),
    lambda g, out, a: chain(g[..., 1, None, None], inverse(a, "the derivative of linalg.slogdet").mT),
    kind=OpKind.OPAQUE,
)


def _cholesky(a: Array) -> Array:
    try:
        return np.linalg.cholesky(a)
    except LinAlgError:
        raise LinAlgError(
            "linalg.cholesky: the matrix is not positive definite. "
            "If it should be, add a small multiple of np.eye(n), or compute it in float64."
        ) from None


def _cholesky_vjp(g: Value, lower: Value, a: Value) -> Value:
    """L⁻ᵀ Φ(Lᵀ g) L⁻¹, where Φ keeps the strict lower triangle and half of the diagonal."""
    n, caller = a.shape[-1], "the derivative of linalg.cholesky"
    projected = (lower.mT @ g) * (np.tri(n) - np.eye(n) / 2).astype(a.dtype)
    return solve(lower.mT, solve(lower.mT, projected, caller=caller).mT, caller=caller)


# For a symmetric matrix. The VJP is valid for symmetric perturbations.
cholesky = Primitive("cholesky", _cholesky, _cholesky_vjp, kind=OpKind.OPAQUE)
