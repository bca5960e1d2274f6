"""Ops that bypass a value for numerical stability, and the gradient of the bypassed value."""

from collections.abc import Iterable

from ..autograd import core
from ..autograd.core import VJP, Node, OpKind, Primitive, Tensor, Value, backpropagate, wrap
from ..autograd.tensor_util import identity


class Shortcut(Primitive):
    """A function of a value that is more stably computed from an ancestor, as log p is from the logits.

    Input 0 is the ancestor, which receives the gradient. Input 1 is the bypassed value. Its gradient is only
    reported in `.grad`, since backpropagating it too would count the contribution twice.
    """

    def __init__(self, name: str, forward: VJP, vjp: VJP, bypassed_vjp: VJP, *other_vjps: VJP | None) -> None:
        super().__init__(name, forward, vjp, None, *other_vjps, kind=OpKind.COMPOSITE)
        self.bypassed_vjp = bypassed_vjp
        self.gradient_hook = compute_bypassed_gradients


def compute_bypassed_gradients(gradients: dict[Node, Value]) -> dict[Node, Value]:
    """The full gradients of the values that the shortcuts in `gradients` bypassed."""
    full_gradients: dict[Node, Value] = {}
    for node, g in gradients.items():
        if isinstance(node.op, Shortcut) and (bypassed := node.inputs[1]).requires_grad:
            values = [wrap(x) if isinstance(g, Tensor) else x.value for x in (node, *node.inputs)]
            input_grad = core.unbroadcast(node.op.bypassed_vjp(g, *values, **node.params), bypassed.value)
            for source, contribution in backpropagate(_sort_movement_ancestors(bypassed), input_grad):
                accumulated = full_gradients.get(source, gradients.get(source))
                full_gradients[source] = contribution if accumulated is None else accumulated + contribution
    return full_gradients


def _sort_movement_ancestors(root: Node) -> list[Node]:
    """`root` and the nodes that it is a rearrangement or cast of, in reverse topological order."""
    visited, stack = {root}, [root]
    while stack:
        node = stack.pop()
        if node.op and (
            node.op.kind in (OpKind.MOVEMENT, OpKind.SCATTER) or node.op in (identity, core.cast)
        ):
            parents: Iterable[Node] = [x for x in node.inputs if x.requires_grad and x not in visited]
            visited.update(parents)
            stack += parents
    return sorted(visited, key=lambda node: node.sequence_number, reverse=True)
