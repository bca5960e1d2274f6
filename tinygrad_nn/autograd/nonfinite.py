"""Tracing NaN and infinity back to the op that first produced them."""

from typing import TYPE_CHECKING

import numpy as np

from .arrays import Array, Value, all_finite
from .op_traits import DeferredGradient, OpKind

if TYPE_CHECKING:
    from .core import Node, Primitive


def make_nonfinite_error(cost: Node) -> FloatingPointError:
    return FloatingPointError(f"the cost is not finite: {_format_cause(*find_nonfinite_source(cost))}")


def find_nonfinite_source(node: Node) -> tuple[Node, float, str | None]:
    """The first node with a non-finite value that reaches `node`, that value, and the enclosing label."""
    function_name, mask = None, ~np.isfinite(node.value)
    while True:
        if node.op and node.label:
            name, arguments = node.label
            if all(all_finite(x.value) for x in arguments if type(x) is type(node)):
                function_name = function_name or name
        for position, parent in enumerate(node.inputs):
            if (input_mask := _get_input_mask(node, position, mask)).any():
                node, mask = parent, input_mask
                break
        else:
            return node, node.value[mask].flat[0], function_name


def _format_cause(node: Node, value: float, function_name: str | None) -> str:
    if node.op is None:
        return f"{node.name or 'an input'} of shape {node.value.shape} already holds {value}. Check the data."
    if node.op.name == "log" and function_name in ("BCELoss", "CrossEntropy"):
        return (
            f"{function_name} got a probability of 0 for a class that the target has. Arithmetic on the "
            "result of sigmoid or softmax lets it round to 0 or 1: pass that result itself, use "
            "from_logits=True, or keep it inside the range, as in 1e-6 + (1 - 2e-6) * p."
        )
    location = f", inside {function_name}," if function_name and function_name != node.op.name else ""
    return (
        f"{node.op.name}{location} turned finite values into {value}. Scale the inputs or lower the learning "
        "rate; sigmoid, softmax and the built-in losses do not overflow."
    )


def _is_routing_op(op: Primitive) -> bool:
    """Whether the VJPs of `op` are nonzero exactly at the input elements that reach the output."""
    if op.kind in (OpKind.MOVEMENT, OpKind.SCATTER):
        return True
    return (op.kind, op.name) in ((OpKind.ELEMENTWISE, "where"), (OpKind.REDUCTION, "sum"))


def _get_input_mask(node: Node, position: int, mask: Array) -> Value:
    """The non-finite elements of input `position` that reach the elements `mask` of `node`."""
    op, value = node.op, node.inputs[position].value
    if op is None or not isinstance(value, np.ndarray) or all_finite(value):
        return np.False_
    reached: Value = True
    if _is_routing_op(op) and (vjp := op.get_vjp(position)):
        reached = vjp(mask * 1.0, node.value, *[parent.value for parent in node.inputs], **node.params)
        if isinstance(reached, DeferredGradient):
            reached = reached.materialize()
    elif op.kind is OpKind.ELEMENTWISE or (op.kind is OpKind.COMPOSITE and len(node.inputs) == 1):
        reached = mask
    input_mask = ~np.isfinite(value) & (reached != 0)
    return input_mask if input_mask.shape == value.shape else ~np.isfinite(value) & input_mask.any()
