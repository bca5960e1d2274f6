"""`matmul`, `dot`, `einsum` and related products, all built on the `contract` primitive."""

import itertools
import math
import operator
from string import ascii_letters
from typing import Any, NamedTuple

import numpy as np

from ..autograd.arrays import is_sparse
from ..autograd.core import Tensor, Value, as_tensor
from ..autograd.tensor_util import as_tensors
from ..ops.structural import contract
from .indexing import diagonal
from .math import astype, promote_dtypes
from .reductions import sum_values
from .registry import implements
from .shapes import broadcast_to, moveaxis, reshape_to, stack, transpose, unstack
from .sparse import multiply_sparse


class _Term(NamedTuple):
    tensor: Tensor
    labels: str  # one for each axis


def _sum_unused_axes(term: _Term, required_labels: str) -> _Term:
    axes = tuple(k for k, label in enumerate(term.labels) if label not in required_labels)
    if not axes:
        return term
    kept_labels = "".join(label for label in term.labels if label in required_labels)
    return _Term(astype(sum_values(term.tensor, axes), term.tensor.dtype), kept_labels)


def _contract_terms(terms: list[_Term], output: str, caller: str) -> Tensor:
    sizes: dict[str, int] = {}
    for term in terms:
        term_sizes: dict[str, int] = {}  # a length of 1 broadcasts between terms, but not within one
        for label, length in zip(term.labels, term.tensor.shape, strict=True):
            matches_term = term_sizes.setdefault(label, length) == length
            matches_others = length == 1 or sizes.setdefault(label, length) == length
            if not (matches_term and matches_others):
                shapes = " and ".join(str(term.tensor.shape) for term in terms)
                raise ValueError(f"{caller}: shapes {shapes} are incompatible.")
    terms = [_simplify_term(term, sizes) for term in terms]

    def get_result_labels(pair: tuple[int, int]) -> str:
        if len(terms) == 2:
            return output
        required_labels = output + "".join(term.labels for k, term in enumerate(terms) if k not in pair)
        all_labels = dict.fromkeys(terms[pair[0]].labels + terms[pair[1]].labels)
        return "".join(label for label in all_labels if label in required_labels)

    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        pair = min(
            pairs, key=lambda pair: math.prod(sizes.get(label, 1) for label in get_result_labels(pair))
        )
        labels, a, b = get_result_labels(pair), terms[pair[0]], terms[pair[1]]
        a, b = _sum_unused_axes(a, labels + b.labels), _sum_unused_axes(b, labels + a.labels)
        result = _Term(contract(a.tensor, b.tensor, labels=(a.labels, b.labels, labels)), labels)
        terms = [term for k, term in enumerate(terms) if k not in pair] + [result]
    last = _sum_unused_axes(terms[0], output)
    return transpose(last.tensor, [last.labels.index(label) for label in output])


def _simplify_term(term: _Term, sizes: dict[str, int]) -> _Term:
    """`term` without the axes that are only broadcast, and with the diagonal of any repeated label."""
    tensor, labels = term
    kept_axes = [k for k, label in enumerate(labels) if tensor.shape[k] == sizes.get(label, 1)]
    tensor, labels = (
        reshape_to(tensor, tuple(tensor.shape[k] for k in kept_axes)),
        "".join(labels[k] for k in kept_axes),
    )
    for label in labels:
        while labels.count(label) > 1:
            first = labels.index(label)
            tensor = diagonal(tensor, 0, first, labels.index(label, first + 1))
            labels = labels.replace(label, "", 2) + label
    return _Term(tensor, labels)


def _require_matching_axes(caller: str, a: Tensor, b: Tensor, axes_a: Any, axes_b: Any) -> None:
    if not a.ndim or not b.ndim:
        raise ValueError(f"{caller} does not take scalars. Use * instead.")
    if [a.shape[k] for k in axes_a] != [b.shape[k] for k in axes_b]:
        raise ValueError(f"{caller}: shapes {a.shape} and {b.shape} are incompatible. Is a .T missing?")


@implements(np.matmul)
def matmul(a: Value, b: Value) -> Tensor:
    if is_sparse(a):
        return multiply_sparse(a, b)
    a, b = as_tensor(a), as_tensor(b)
    _require_matching_axes("matmul", a, b, [-1], [-min(b.ndim, 2)])
    if a.ndim == b.ndim == 2:
        return contract.apply((a, b), {"labels": ("ij", "jk", "ik")})
    stacked = ascii_letters[26 : 26 + max(a.ndim, b.ndim, 2) - 2]
    output = stacked + "i" * (a.ndim > 1) + "k" * (b.ndim > 1)
    labels_b = (stacked + "jk")[-b.ndim :] if b.ndim > 1 else "j"
    return _contract_terms([_Term(a, (stacked + "ij")[-a.ndim :]), _Term(b, labels_b)], output, "matmul")


@implements(np.tensordot)
def tensordot(a: Value, b: Value, axes: Any = 2, caller: str = "tensordot") -> Tensor:
    a, b = as_tensors((a, b))
    axes_a, axes_b = map(np.atleast_1d, axes) if np.iterable(axes) else (range(-axes, 0), range(axes))
    if len(axes_a) or len(axes_b):
        _require_matching_axes(caller, a, b, axes_a, axes_b)
    labels_a, labels_b = ascii_letters[: a.ndim], list(ascii_letters[a.ndim : a.ndim + b.ndim])
    for axis_a, axis_b in zip(axes_a, axes_b, strict=True):
        labels_b[axis_b] = labels_a[axis_a]
    all_labels = labels_a + "".join(labels_b)
    output = "".join(label for label in all_labels if all_labels.count(label) == 1)
    return contract.apply((a, b), {"labels": (labels_a, "".join(labels_b), output)})


@implements(np.dot)
def dot(a: Value, b: Value) -> Value:
    if not np.ndim(a) or not np.ndim(b):
        return np.multiply(a, b)
    return tensordot(a, b, (-1, -min(np.ndim(b), 2)), "dot")


@implements(np.outer)
def outer(a: Value, b: Value) -> Tensor:
    a, b = as_tensors((a, b))
    return tensordot(a.ravel(), b.ravel(), 0)


@implements(np.inner)
def inner(a: Value, b: Value) -> Value:
    return tensordot(a, b, (-1, -1), "inner") if np.ndim(a) and np.ndim(b) else np.multiply(a, b)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(a: Value, b: Value, *, axis: int = -1) -> Tensor:
    a, b = as_tensor(a), as_tensor(b)
    a, b = moveaxis(a, axis, -1), moveaxis(b, axis, -1)
    _require_matching_axes("vecdot", a, b, [-1], [-1])
    labels = ascii_letters[: max(a.ndim, b.ndim)]
    return _contract_terms([_Term(x, labels[-x.ndim :]) for x in (a, b)], labels[:-1], "vecdot")


@implements(np.linalg.matrix_power)
def matrix_power(a: Value, n: int) -> Value:
    """Exponentiation by squaring, which takes at most 2 log₂|n| products."""
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"matrix_power: a must hold square matrices, got shape {a.shape}.")
    if (n := operator.index(n)) == 0:
        return broadcast_to(as_tensor(np.eye(a.shape[-1], dtype=a.dtype)), a.shape)
    result = base = a if n > 0 else np.linalg.inv(a)
    for bit in f"{abs(n):b}"[1:]:
        result = matmul(result, result)
        if bit == "1":
            result = matmul(result, base)
    return result


@implements(np.kron)
def kron(a: Value, b: Value) -> Tensor:
    a, b = as_tensors((a, b))
    lengths = list(itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1))[::-1]
    blocks = reshape_to(a, tuple(n for outer, _ in lengths for n in (outer, 1)))
    within = reshape_to(b, tuple(n for _, inner in lengths for n in (1, inner)))
    return reshape_to(blocks * within, tuple(outer * inner for outer, inner in lengths))


@implements(np.cross)
def cross(
    a: Value, b: Value, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Value:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = promote_dtypes((a, b))
    u, v = unstack(a, axis=axisa), unstack(b, axis=axisb)
    if not {len(u), len(v)} <= {2, 3}:
        raise ValueError(
            f"cross: vectors must have length 2 or 3, got {len(u)} and {len(v)}. Check the axis."
        )
    (ux, uy, uz, *_), (vx, vy, vz, *_) = (*u, 0), (*v, 0)  # a vector of two values lies in the plane z = 0
    if len(u) == len(v) == 2:
        return ux * vy - uy * vx
    return stack([uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx], axisc)


def _convert_sublists(arguments: tuple[Any, ...]) -> tuple[str, tuple[Value, ...]]:
    """einsum(a, [0, 1], b, [1], [0]) is einsum("AB,B->A", a, b)."""

    def format_axes(axes: Any) -> str:
        if not all(axis is ... or axis in range(len(ascii_letters)) for axis in axes):
            raise ValueError(f"einsum: axis numbers must be from 0 to 51, got {list(axes)}.")
        return "".join("..." if axis is ... else ascii_letters[axis].swapcase() for axis in axes)

    inputs = ",".join(map(format_axes, arguments[1::2]))
    if len(arguments) % 2:
        return f"{inputs}->{format_axes(arguments[-1])}", arguments[:-1:2]
    return inputs, arguments[::2]


@implements(np.einsum)
def einsum(subscripts: Any, *operands: Value, optimize: Any = None, casting: str = "safe") -> Tensor:
    if not isinstance(subscripts, str):
        subscripts, operands = _convert_sublists((subscripts, *operands))
    tensors = promote_dtypes(operands)
    np.einsum(subscripts, *[np.ones((1,) * x.ndim) for x in tensors])  # NumPy validates `subscripts`
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    input_labels = inputs.split(",")
    ellipsis_ranks = [
        x.ndim - len(labels.replace("...", "")) for x, labels in zip(tensors, input_labels, strict=True)
    ]
    ellipsis_labels = "".join(label for label in ascii_letters if label not in subscripts)[
        : max(ellipsis_ranks)
    ]
    if not arrow:
        output = "..." + "".join(
            sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1)
        )
    terms = [
        _Term(x, labels.replace("...", ellipsis_labels[len(ellipsis_labels) - count :]))
        for x, labels, count in zip(tensors, input_labels, ellipsis_ranks, strict=True)
    ]
    return _contract_terms(terms, output.replace("...", ellipsis_labels), "einsum")
