"""The primitives for eigenvalues and singular values, each beside its VJP.

A primitive has one result, so the values are packed into the first row of a matrix, above their vectors.
The vectors of a repeated value are not unique, and so have no derivative.
"""

from typing import Literal

import numpy as np
from numpy.linalg import LinAlgError

from ..autograd.arrays import Array, all_finite
from ..autograd.checks import require
from ..autograd.core import OpKind, Primitive, Value

_EQUALITY_ULPS = 64  # values are equal within this many units in the last place of the largest value


def _is_zero(differences: Value, values: Value) -> Value:
    """Whether `differences` is 0 up to rounding error. `values` is a sorted row."""
    max_magnitude = np.maximum(abs(values[..., :1]), abs(values[..., -1:]))
    return abs(differences) <= _EQUALITY_ULPS * np.finfo(values.dtype).eps * max_magnitude


def _is_repeated(values: Value) -> Value:
    return _is_zero(values - values.mT, values).sum(axis=-2, keepdims=True) > 1


def _divide_or_zero(numerators: Value, differences: Value, values: Value) -> Value:
    """The quotients, with 0 in place of a division by zero."""
    is_zero = _is_zero(differences, values)
    return np.where(is_zero, 0, numerators / np.where(is_zero, 1, differences))


def _get_used_columns(g: Value) -> Value:
    """A mask of the columns in which the gradient `g` is not zero."""
    return (g != 0).any(axis=-2, keepdims=True)


def _is_any_used(g: Value) -> Value:
    return (g != 0).any(axis=(-2, -1), keepdims=True)


def _require_unique_vectors(is_arbitrary: Value, caller: str) -> None:
    reason = "an eigenvalue is repeated" if caller == "eigh" else "a singular value is repeated or 0"
    require(
        ~is_arbitrary,
        lambda: LinAlgError(
            f"linalg.{caller}: {reason}, so its vectors have no derivative, and the values no second one. "
            "Use only the values or the other vectors, or separate the values by adding noise to the matrix."
        ),
    )


def _checked_vectors_vjp(
    g: Value, out: Value, vectors: Value, values: Value, caller: str, is_rectangular: bool
) -> Value:
    """Zeros in `g` may represent 0 / 0, as in V log(w) Vᵀ at w = 1. Only this VJP detects that V is used."""
    is_arbitrary = _is_repeated(values) | (_is_zero(values, values) & is_rectangular)
    _require_unique_vectors(is_arbitrary & ~_is_any_used(g), caller)
    return g


_checked_vectors = Primitive(
    "vectors",
    lambda vectors, values, caller, is_rectangular: vectors,
    _checked_vectors_vjp,
    None,
    kind=OpKind.COMPOSITE,
)


def _require_finite(a: Array, caller: str) -> None:
    if not all_finite(a):
        raise LinAlgError(f"linalg.{caller}: the matrix contains NaN or infinity. Check its inputs.")


def _eigh(a: Array, triangle: Literal["L", "U"]) -> Array:
    _require_finite(a, "eigh")
    values, vectors = np.linalg.eigh(a, triangle)  # the triangle decides the eigenvectors' signs
    return np.concatenate([values[..., None, :], vectors], axis=-2)


def unpack_eigh(packed: Value) -> tuple[Value, Value]:
    """The eigenvalues as a row, and the eigenvectors."""
    values = packed[..., :1, :]
    return values, _checked_vectors(packed[..., 1:, :], values, caller="eigh", is_rectangular=False)


def _eigh_vjp(g: Value, packed: Value, a: Value, triangle: str) -> Value:
    """V (diag(g_w) + Vᵀ g_V / (wⱼ - wᵢ)) Vᵀ."""
    w, v = unpack_eigh(packed)
    g_w, g_v = g[..., :1, :], g[..., 1:, :]
    _require_unique_vectors(_is_repeated(w) & _get_used_columns(g) & _is_any_used(g_v), "eigh")
    return (v * g_w + v @ _divide_or_zero(v.mT @ g_v, w - w.mT, w)) @ v.mT


# For a symmetric matrix. The VJP is valid for symmetric perturbations.
eigh = Primitive("eigh", _eigh, _eigh_vjp, kind=OpKind.OPAQUE)


def _svd(a: Array, full: bool) -> Array:
    """The singular values, U and V, stacked vertically and padded with zeros to one width."""
    _require_finite(a, "svd")
    u, values, vh = np.linalg.svd(a, full_matrices=full)
    row_count, column_count = a.shape[-2:]
    packed = np.zeros((*a.shape[:-2], 1 + row_count + column_count, max(u.shape[-1], vh.shape[-2])), u.dtype)
    for view, part in zip(
        _slice_packed_svd(packed, row_count, column_count), (values[..., None, :], u, vh.mT), strict=True
    ):
        view[...] = part
    return packed


def _slice_packed_svd(packed: Value, row_count: int, column_count: int) -> tuple[Value, Value, Value]:
    vectors = packed[..., 1:, :]
    return (
        packed[..., :1, : min(row_count, column_count)],
        vectors[..., :row_count, :row_count],
        vectors[..., row_count:, :column_count],
    )


def unpack_svd(packed: Value, row_count: int, column_count: int) -> tuple[Value, Value, Value]:
    """The singular values as a row, U and V."""
    values = packed[..., :1, : min(row_count, column_count)]
    checked = _checked_vectors(packed, values, caller="svd", is_rectangular=row_count != column_count)
    return values, *_slice_packed_svd(checked, row_count, column_count)[1:]


def _svd_vjp(g: Value, packed: Value, a: Value, full: bool) -> Value:
    row_count, column_count = a.shape[-2:]
    s, u, v = unpack_svd(packed, row_count, column_count)
    g_s, g_u, g_v = _slice_packed_svd(g, row_count, column_count)
    uses_vectors = _is_any_used(g[..., 1:, :])
    _require_unique_vectors(_is_repeated(s) & _get_used_columns(g[..., : s.shape[-1]]) & uses_vectors, "svd")
    if row_count < column_count:
        return _tall_svd_vjp(s, v, u, g_s, g_v, g_u, uses_vectors).mT
    return _tall_svd_vjp(s, u, v, g_s, g_u, g_v, uses_vectors)


def _tall_svd_vjp(
    s: Value, u: Value, v: Value, g_s: Value, g_u: Value, g_v: Value, uses_vectors: Value
) -> Value:
    """The gradient of U diag(s) Vᵀ, where V is square. A full U has extra columns, which have no values."""
    value_count = s.shape[-1]
    u, extra, g_u, g_extra = (
        u[..., :value_count],
        u[..., value_count:],
        g_u[..., :value_count],
        g_u[..., value_count:],
    )
    left, right = u.mT @ g_u, v.mT @ g_v
    left_skew, right_skew = left - left.mT, right - right.mT  # rotations within the span
    rotation = _divide_or_zero(left_skew + right_skew, s - s.mT, s) + _divide_or_zero(
        left_skew - right_skew, s + s.mT, s
    )
    result = u * g_s + u @ rotation / 2
    if u.shape[-2] == value_count:
        return result @ v.mT

    orthogonal_part, uses_column = g_u - u @ left, _get_used_columns(g_u) | (g_s != 0)  # outside U's span
    if extra.shape[-1] == 1:
        orthogonal_part, uses_column = (
            orthogonal_part - extra @ (g_extra.mT @ u),
            uses_column | _is_any_used(g_extra),
        )
    elif extra.shape[-1]:
        require(
            g_extra == 0,
            lambda: LinAlgError(
                "linalg.svd: the vectors beyond the singular values are arbitrary, and have no derivative. "
                "Pass full_matrices=False."
            ),
        )
    _require_unique_vectors(_is_zero(s, s) & uses_column & uses_vectors, "svd")
    return (result + _divide_or_zero(orthogonal_part, s, s)) @ v.mT


svd = Primitive("svd", _svd, _svd_vjp, kind=OpKind.OPAQUE)
