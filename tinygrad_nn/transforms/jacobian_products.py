"""`vjp` and `jvp`: products of a Jacobian and a vector, both derived from the primitives' VJPs."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..autograd.backward import require_finite_cost
from ..autograd.context import context, override_context
from ..autograd.core import Tensor, Value, as_tensor, chain, elementwise, wrap
from ..autograd.tree_util import tree_leaves, tree_map, tree_unflatten
from .arguments import flatten_like
from .grad import DifferentiatedCall, Linearisation
from .jacobian import has_differentiable_vjps, map_basis_vectors


def vjp(
    f: Callable[..., Any], *primals: Any, has_aux: bool = False, check_finite: bool = True
) -> tuple[Any, ...]:
    """(f(*primals), u ↦ uᵀJ), where J is the Jacobian of `f` at `primals`.

    The cotangent u has the structure and shapes of the output, and uᵀJ is a tuple with one gradient for each
    primal. With `has_aux`, `f` returns (output, aux), and aux is a third result. `check_finite` is as for
    `grad`.

    >>> output, vjp_function = vjp(lambda a, b: a * b, 2.0, 3.0)
    >>> vjp_function(1.0)
    (Tensor(3.), Tensor(2.))
    """
    call, linearisation, output = _linearise_call(f, primals, has_aux, check_finite)

    def compute_vjp(cotangent: Any) -> Any:
        leaves = flatten_like(call.result, cotangent, "vjp: cotangent")
        upstream = _concatenate_leaves(leaves).astype(linearisation.output.dtype)
        gradients = linearisation.compute_vjp(upstream, create_graph=upstream.requires_grad)
        return call.unflatten(gradients if context.grad_enabled else [g.detach() for g in gradients])

    return (output, compute_vjp, call.get_aux()) if has_aux else (output, compute_vjp)


def jvp(
    f: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: bool = False,
    *,
    check_finite: bool = True,
) -> tuple[Any, ...]:
    """(f(*primals), Jv), where J is the Jacobian of `f` at `primals`, and v is `tangents`.

    `primals` and `tangents` are tuples with one entry for each argument, of equal structure and shapes. With
    `has_aux`, `f` returns (output, aux), and aux is a third result. `check_finite` is as for `grad`.

    >>> jvp(lambda x: x**3, (2.0,), (0.5,))
    (Tensor(8.), Tensor(6.))
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(
            f"jvp: primals and tangents must be tuples or lists, got {type(primals).__name__} and "
            f"{type(tangents).__name__}. For one argument, call jvp(f, (x,), (v,))."
        )
    call, linearisation, output = _linearise_call(f, primals, has_aux, check_finite)
    leaves = flatten_like(tree_map(wrap, call.template), tangents, "jvp: tangents")
    leaves = [leaf.astype(x.value.dtype) for leaf, x in zip(leaves, call.variables, strict=True)]
    output_tangent = _unflatten_vector(call.result, _compute_jvp(linearisation, leaves))
    return (output, output_tangent, call.get_aux()) if has_aux else (output, output_tangent)


def _linearise_call(
    f: Callable[..., Any], primals: Sequence[Any], has_aux: bool, check_finite: bool
) -> tuple[DifferentiatedCall, Linearisation, Any]:
    """The call, the linearisation of its concatenated output leaves, and the output to return."""
    if not primals:
        raise TypeError("primals is empty. Pass at least one argument of f to differentiate.")
    call = DifferentiatedCall(f, tuple(range(len(primals))), primals, {}, has_aux)
    leaves = tree_leaves(call.result)
    for leaf in leaves or [None]:
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"f must return a Tensor or a pytree of Tensors, got {type(leaf).__name__}. Compute it "
                "without .data, .item() or predict(), or return it as auxiliary data with has_aux=True."
            )
        if check_finite:
            require_finite_cost(leaf)
    with override_context(grad_enabled=True):
        vector = _concatenate_leaves([leaf.astype(_get_tangent_dtype(leaf)) for leaf in leaves])
    linearisation = Linearisation(vector, call.variables)
    return (
        call,
        linearisation,
        call.result if linearisation.keep_graph else tree_map(Tensor.detach, call.result),
    )


def _get_tangent_dtype(leaf: Tensor) -> np.dtype[Any]:
    return leaf.dtype if leaf.dtype.kind == "f" else np.dtype(np.float64)


def _concatenate_leaves(leaves: list[Tensor]) -> Tensor:
    return as_tensor(np.concatenate([leaf.ravel() for leaf in leaves]))


def _unflatten_vector(template: Any, vector: Tensor) -> Any:
    """The inverse of `_concatenate_leaves`, as a pytree like `template`."""
    leaves = tree_leaves(template)
    offsets = itertools.accumulate([leaf.size for leaf in leaves], initial=0)
    segments = [
        vector[start:stop].reshape(leaf.shape).astype(_get_tangent_dtype(leaf))
        for leaf, (start, stop) in zip(leaves, itertools.pairwise(offsets), strict=True)
    ]
    return tree_unflatten(template, segments)


def _compute_jvp(linearisation: Linearisation, tangents: list[Tensor]) -> Tensor:
    output = linearisation.output
    if not linearisation.nodes or not output.size:
        return as_tensor(np.zeros(output.shape, output.dtype))
    tangent = _concatenate_leaves(tangents)
    if has_differentiable_vjps(linearisation):
        with suppress(np.linalg.LinAlgError):  # at a repeated eigenvalue, only some rows have a derivative
            return _transpose_backward_pass(linearisation, tangent)

    def compute_element(basis_vector: Tensor) -> list[Tensor]:
        return [chain(tangent, _concatenate_leaves(linearisation.compute_vjp(basis_vector))).sum()]

    return as_tensor(map_basis_vectors(linearisation, compute_element)[0])


def _masked_chain_vjp(tangent: Value, out: Value, upstream: Value, derivative: Value) -> Value:
    return chain(np.where((derivative == 0) & ~np.isfinite(tangent), 0, tangent), derivative)


# Transposition reverses the order of the factors, so a zero derivative must also mask a non-finite tangent.
_masked_chain = elementwise("chain", chain.forward, _masked_chain_vjp, chain.get_vjp(1))


def _transpose_backward_pass(linearisation: Linearisation, tangent: Tensor) -> Tensor:
    """The backward pass is the linear function u ↦ Jᵀu, so its own VJP is v ↦ Jv at any u."""
    call = DifferentiatedCall(
        lambda u: _concatenate_leaves(linearisation.compute_vjp(u, create_graph=True)),
        0,
        [np.zeros(linearisation.output.shape, linearisation.output.dtype)],
        {},
    )
    with override_context(grad_enabled=linearisation.keep_graph):
        transposed = Linearisation(call.result, call.variables)
    for node in transposed.nodes:  # these depend on u, so no other graph contains them
        if node.op is chain:
            node.op = _masked_chain
    return transposed.compute_vjp(tangent, create_graph=tangent.requires_grad)[0]
