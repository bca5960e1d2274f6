"""`jacobian` and `hessian`: one backward pass for each output element, vectorised in chunks with `vmap`."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..autograd.arrays import all_finite
from ..autograd.backward import require_finite_cost
from ..autograd.context import context, override_context
from ..autograd.core import Node, OpKind, Tensor, Value, wrap
from ..autograd.tree_util import tree_leaves, tree_unflatten
from .batch_rules import get_batch_rule
from .batching import map_examples
from .grad import DifferentiatedCall, Linearisation


@dataclass
class JacobianSettings:
    """The memory limits of `jacobian`, and the cost model that chooses between rows and columns."""

    max_bytes: int = 2**31  # of a result, and of the graph that the result retains
    chunk_size: int = 2**22  # the total element count of the backward passes in one vmap call
    pass_overhead: int = 2**20  # the element count whose arithmetic takes as long as one more Python pass


settings = JacobianSettings()


def jacobian(
    f: Callable[..., Any],
    argnums: int | tuple[int, ...] = 0,
    has_aux: bool = False,
    *,
    check_finite: bool | None = None,
) -> Callable[..., Any]:
    """The function x ↦ J, with J[i, j] = d f(x)[i] / d x[j] and shape f(x).shape + x.shape.

    `x` and `f(x)` may be tuples, lists and dicts of arrays. A result of more than 2 GiB is refused.
    With `has_aux`, `f` returns (output, aux), and the result is (J, aux). An output that is NaN or infinite
    raises `FloatingPointError` only if `check_finite` is true. `check_finite=False` also guarantees that
    compiled code does not fall back to Python for such values.

    >>> jacobian(lambda x: x * x)([1.0, 2.0]).data.tolist()
    [[2.0, 0.0], [0.0, 4.0]]
    """

    def compute_jacobian(*args: Any, **kwargs: Any) -> Any:
        call = DifferentiatedCall(f, argnums, args, kwargs, has_aux)
        linearisations = [
            Linearisation(output, call.variables) for output in tree_leaves(call.result) or [None]
        ]
        row_count = sum(linearisation.output.size for linearisation in linearisations)
        if (byte_count := row_count * sum(node.value.nbytes for node in call.variables)) > settings.max_bytes:
            raise ValueError(
                f"a Jacobian of {row_count:,} × {_count_elements(call.variables):,} would take "
                f"{_format_excess(byte_count)}. Use jvp or vjp for its product with a vector, "
                "or vmap(jacobian(f)) for separate samples."
            )
        if check_finite:
            for linearisation in linearisations:
                require_finite_cost(linearisation.output)
        # Column mode adds a finiteness check to a trace, and a failed check falls back to Python.
        allow_columns = check_finite is not False or not context.tracer
        blocks = [
            call.unflatten(_compute_blocks(linearisation, allow_columns)) for linearisation in linearisations
        ]
        result = tree_unflatten(call.result, blocks)
        return (result, call.get_aux()) if has_aux else result

    return compute_jacobian


def hessian(
    f: Callable[..., Any],
    argnums: int | tuple[int, ...] = 0,
    has_aux: bool = False,
    *,
    check_finite: bool = True,
) -> Callable[..., Any]:
    """The function x ↦ H, with H[i, j] = d² f(x) / d x[i] d x[j] and shape f(x).shape + x.shape + x.shape.

    For a pytree `x`, `H[a][b]` is the block of the leaves `a` and `b`. `argnums`, `has_aux` and
    `check_finite` are as for `grad`.

    >>> hessian(lambda v: v[0] ** 2 * v[1])([1.0, 3.0]).tolist()
    [[6.0, 2.0], [2.0, 0.0]]
    """
    first_derivative = jacobian(f, argnums, has_aux, check_finite=check_finite)
    return jacobian(first_derivative, argnums, has_aux, check_finite=False)


def _count_elements(nodes: list[Node]) -> int:
    return sum(node.value.size for node in nodes)


def _format_excess(byte_count: int) -> str:
    return f"{byte_count / 2**30:,.1f} GiB, and the limit is {settings.max_bytes / 2**30:g}"


def _compute_blocks(linearisation: Linearisation, allow_columns: bool = True) -> list[Tensor]:
    """The Jacobian of one output, for each variable."""
    shapes = [linearisation.output.shape + node.value.shape for node in linearisation.variables]
    if not linearisation.nodes or not any(map(math.prod, shapes)):
        return [
            wrap(Node(np.zeros(shape, x.value.dtype)))
            for shape, x in zip(shapes, linearisation.variables, strict=True)
        ]
    blocks = None
    if allow_columns and _is_tall(linearisation):
        with suppress(np.linalg.LinAlgError):  # at a repeated eigenvalue, only some rows have a derivative
            blocks = _compute_by_columns(linearisation)
    return [
        block.reshape(shape)
        for block, shape in zip(
            blocks or map_basis_vectors(linearisation, linearisation.compute_vjp), shapes, strict=True
        )
    ]


def map_basis_vectors(
    linearisation: Linearisation, compute_row: Callable[[Tensor], list[Tensor]]
) -> list[Value]:
    """Each result of `compute_row`, stacked along axis 0 over the basis vectors of the output."""
    output = linearisation.output
    if (
        linearisation.keep_graph
        and (byte_count := output.size * sum(x.value.nbytes for x in linearisation.nodes))
        > settings.max_bytes
    ):
        raise ValueError(
            f"keeping this Jacobian differentiable would take {_format_excess(byte_count)}. Compute it "
            "inside no_grad(), or use vmap(jacobian(f)) for separate samples."
        )
    chunk_size = max(
        1, settings.chunk_size // _count_elements([*linearisation.nodes, *linearisation.variables])
    )
    chunks: list[Value] = []
    for start in range(0, output.size, chunk_size):
        count = min(chunk_size, output.size - start)
        basis_vectors = np.eye(count, output.size, start, output.dtype).reshape(count, *output.shape)
        chunks.append(map_examples(compute_row, [wrap(Node(basis_vectors))], [True]))
    return chunks[0] if len(chunks) == 1 else [np.concatenate(blocks) for blocks in zip(*chunks, strict=True)]


def _is_tall(linearisation: Linearisation) -> bool:
    """Whether one pass per column is cheaper, as when a curve is fitted to many points."""
    row_count, column_count = linearisation.output.size, _count_elements(linearisation.variables)
    if (
        row_count < 2 * column_count
        or (row_count - column_count) * _count_elements(linearisation.nodes) < settings.pass_overhead
    ):
        return False
    return has_differentiable_vjps(linearisation)


def has_differentiable_vjps(linearisation: Linearisation) -> bool:
    """Whether the backward pass can be transposed. A user's VJP need not be differentiable."""
    return all(
        node.op.kind is not OpKind.OPAQUE or get_batch_rule(node.op)
        for node in linearisation.nodes
        if node.op
    )


def _compute_by_columns(linearisation: Linearisation) -> list[Tensor] | None:
    """One block for each variable. The backward pass is the linear function g ↦ Jᵀg, with Jacobian Jᵀ."""
    upstream = np.zeros(linearisation.output.shape, linearisation.output.dtype)
    call = DifferentiatedCall(
        lambda g: np.concatenate([x.ravel() for x in linearisation.compute_vjp(g, create_graph=True)]),
        0,
        [upstream],
        {},
    )
    with override_context(grad_enabled=linearisation.keep_graph):
        (transposed,) = _compute_blocks(Linearisation(call.result, call.variables))
    # By columns, 0 times an infinite derivative can give NaN where by rows it gives 0.
    if not all_finite(transposed.node.value) and (
        context.tracer or all_finite(linearisation.output.node.value)
    ):
        return None
    if context.tracer:
        context.tracer.check_finite(transposed)
    ends = np.cumsum([node.value.size for node in linearisation.variables])
    blocks: Value = np.split(transposed.reshape(ends[-1], -1).T, ends[:-1], axis=1)
    return [
        block.astype(node.value.dtype) for block, node in zip(blocks, linearisation.variables, strict=True)
    ]
