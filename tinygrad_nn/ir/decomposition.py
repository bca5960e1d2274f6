"""Replaces the composite ops of a loop's body by the primitives that they consist of.

A body retains its composite ops, because they define its derivative. The compiler and the analyses know only
the other primitives.
"""

from collections.abc import Callable
from typing import Any

from ..autograd.arrays import Array
from ..autograd.context import override_context
from ..autograd.core import Node, OpKind, Primitive, Tensor, wrap
from ..autograd.tensor_util import wrap_array
from .base_tracer import call_unmonitored
from .interpreter import Interpreter
from .loop import Body, extract_ops
from .shape_tracer import ShapeTracer, make_placeholder
from .trace import REQUIRE, Op, make_literal_op


class _BodyDecomposer(ShapeTracer):
    def _add_constant(self, node: Node) -> int:
        return self.bind_value(node, self._add_op(make_literal_op(node.value)))

    def read_source(self, value_id: int, op: Op) -> Tensor:
        return self.add_input(wrap(Node(make_placeholder(op.shape, op.dtype))), value_id)

    def bind_op(self, op: Op) -> Callable[..., Any]:
        def apply_op(*tensors: Tensor) -> Any:
            if op.kind is OpKind.CHECK:
                return (self.check if op.primitive is REQUIRE else self.check_finite)(*tensors)
            self._op, params = op, dict(op.params)
            if op.kind is OpKind.LOOP:
                params["body"] = decompose_body(params["body"])
            return op.primitive.apply(tensors, params)

        return apply_op

    def _compute_value(self, primitive: Primitive, nodes: list[Node], params: dict[str, Any]) -> Array:
        if primitive.kind is OpKind.OPAQUE and primitive is self._op.primitive:  # its shape was recorded
            return make_placeholder(self._op.shape, self._op.dtype)
        return super()._compute_value(primitive, nodes, params)


def decompose_body(body: Body) -> Body:
    if "decomposed" not in body.cache:
        body.cache["decomposed"] = call_unmonitored(_decompose, body)
    decomposed: Body = body.cache["decomposed"]
    return decomposed


def _decompose(body: Body) -> Body:
    tracer = _BodyDecomposer()
    with override_context(tracer=tracer, grad_enabled=False):
        values = Interpreter(body.ops, tracer.bind_op).evaluate(tracer.read_source, wrap_array)
        trace = tracer.finish([values[value_id] for value_id in body.outputs])
    return body.replace_ops(*extract_ops(trace.ops, range(body.input_count), trace.outputs))
