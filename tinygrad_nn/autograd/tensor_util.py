"""Helpers over the core's graph: wrapping values, labelling nodes, and computing the leaves' gradients."""

import typing
import weakref
from collections.abc import Callable, Iterable
from functools import wraps
from operator import attrgetter
from typing import Any

import numpy as np

from .backward import require_finite_cost
from .context import context, override_context
from .core import (
    Node,
    OpKind,
    Primitive,
    Tensor,
    Value,
    as_tensor,
    backpropagate,
    cast,
    make_constant_node,
    next_sequence_number,
    stop_gradient,
    topological_sort,
    wrap,
)
from .sparse_gradient import SparseGradient

_get_requires_grad = attrgetter("requires_grad")

identity = Primitive("identity", lambda x: x, lambda g, out, x: g, kind=OpKind.COMPOSITE)


def as_tensors(values: Iterable[Value]) -> list[Tensor]:
    """The operands of one function, so that a scalar among them widens none of the others."""
    operands = list(values)
    return [x if isinstance(x, Tensor) else wrap(make_constant_node(x, operands)) for x in operands]


def as_untracked(tensor: Tensor) -> Value:
    """`tensor` without its graph, for checks. Outside a trace it is the plain array, which is faster."""
    return stop_gradient.apply((tensor,), {}) if context.tracer else tensor.node.value


def wrap_array(value: Value) -> Tensor:
    """A value that the library computed, as a Tensor. No user can write to it, so it needs no copy."""
    return value if isinstance(value, Tensor) else wrap(Node(np.asarray(value)))


def record_result(node: Node, op: Primitive, inputs: list[Node], params: dict[str, Any]) -> Tensor:
    """The result of `op.apply`, for a tracer that has already computed `node`."""
    result = wrap(node)
    if (
        context.grad_enabled
        and op.vjps
        and any(map(_get_requires_grad, inputs))
        and node.value.dtype.kind == "f"
    ):
        node.op, node.inputs, node.params = op, inputs, params
        node.requires_grad, node.owner = True, weakref.ref(result)
    return result


def is_leaf(node: Node) -> bool:
    """Whether `node` is a value that was given to `Tensor(...)` or assigned, rather than computed."""
    return node.op is None and node.owner is not None


def composite[Function: Callable[..., Any]](function: Function, name: str | None = None) -> Function:
    """Label the result of `function`, so that plots and error messages show its ops as one."""
    label = name or function.__name__

    @wraps(function)
    def call_and_label(*args: Any, **kwargs: Any) -> Any:
        start = next_sequence_number()
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            node = result.node
            if node.sequence_number < start or (node.owner and not node.op):
                result = identity(result)  # `function` returned an argument, which must not be aliased
            if result.node.op:
                result.node.label = (label, _get_operands((*args, *kwargs.values()) if kwargs else args))
        return result

    return typing.cast(Function, call_and_label)


def set_label(result: Tensor, name: str, arguments: list[Any]) -> Tensor:
    """`result`, a new tensor, labelled as the result of the function `name` on `arguments`."""
    if result.node.op:
        result.node.label = (name, _get_operands(arguments))
    return result


def _get_operands(arguments: Any) -> list[Any]:
    """`arguments` with each Tensor replaced by its node, and sequences of Tensors flattened."""
    operands = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            operands.append(argument.node)
        elif isinstance(argument, (list, tuple)) and any(isinstance(item, Tensor) for item in argument):
            operands += _get_operands(argument)
        else:
            operands.append(argument)
    return operands


@np.errstate(all="ignore")
def compute_leaf_gradients(
    cost: Tensor, upstream: Value, current_leaves: set[Tensor] | None = None, keep_sparse: bool = False
) -> dict[Tensor, Value]:
    """The gradient of `cost` for each leaf Tensor that it depends on. No `.grad` changes.

    The leaves that the pass reaches through their current nodes are added to `current_leaves`. With
    `keep_sparse`, a result may be a `SparseGradient`.
    """
    require_finite_cost(cost)
    gradients: dict[Tensor, Value] = {}
    with override_context(grad_enabled=False):
        for node, g in backpropagate(
            topological_sort(cost.node), as_tensor(upstream) if context.tracer else upstream, keep_sparse
        ):
            if node.op is None and node.owner and node.requires_grad:
                # A leaf whose tensor has been freed still counts, so that `train` can warn about it.
                leaf = wrap(node) if (owner := node.owner()) is None else owner
                total = gradients[leaf] + g if leaf in gradients else g
                gradients[leaf] = total if isinstance(total, SparseGradient) else cast(total, dtype=g.dtype)
                if current_leaves is not None and leaf.node is node:
                    current_leaves.add(leaf)
                elif current_leaves is None and node.replaced_by:  # as in `backward`, for `step` to reject
                    leaf.stale_for = node.replaced_by
    return gradients
