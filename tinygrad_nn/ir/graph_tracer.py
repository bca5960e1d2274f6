"""`GraphTracer`, which records every op of an eager computation while it is `context.tracer`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ..autograd import core
from ..autograd.arrays import Array, make_quiet_context
from ..autograd.context import context
from ..autograd.core import Node, OpKind, Primitive, Tensor, Value, next_sequence_number, wrap
from ..autograd.tensor_util import is_leaf, record_result
from ..ops.composite import reduce_mean
from ..ops.structural import contract
from .base_tracer import Schedule, TraceError, Tracer
from .trace import CONSTANT, INPUT, REQUIRE, REQUIRE_FINITE, STATE, Op, Trace, make_literal_op


class GraphTracer(Tracer):
    def __init__(self) -> None:
        self.trace = Trace()
        self.error: TraceError | None = None
        self.varying: set[int] = set()  # the ids of the values that can differ between runs
        self._first_sequence_number = next_sequence_number()
        self._ids_by_sequence_number: dict[int, int] = {}
        self._ids_by_op: dict[Op, int] = {}
        self._tensor_indices: dict[Tensor, int] = {}
        self._local_tensors: set[Tensor] = set()  # created during the trace, so they are not state

    def abort_trace(self, reason: str, hint: str, value_id: int | None = None) -> NoReturn:
        self.error = self.error or TraceError(reason, hint, value_id)
        raise self.error

    def add_input(self, tensor: Tensor, index: int) -> Tensor:
        """Mark `tensor` as an input, which changes from one run of the trace to the next."""
        self.bind_value(tensor.node, self.source(INPUT, index, tensor.node))
        return tensor

    def finish(self, outputs: Sequence[Tensor]) -> Trace:
        if self.error:  # a bare `except` suppressed the error
            raise self.error
        self.trace.outputs = [self.get_value_id(output.node) for output in outputs]
        return self.trace

    # Hooks

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        nodes = [x.node if isinstance(x, Tensor) else core.make_constant_node(x, operands) for x in operands]
        input_ids = tuple(map(self.get_value_id, nodes))
        if primitive.kind is OpKind.COMPOSITE:
            grad_enabled, context.grad_enabled = context.grad_enabled, False
            try:
                inner = primitive.forward(*map(wrap, nodes), **params).node
            finally:
                context.grad_enabled = grad_enabled
            # The array forward of `reduce_mean` is more accurate than its decomposition.
            value = self._compute_value(primitive, nodes, params) if primitive is reduce_mean else inner.value
            node, value_id = Node(value), self.get_value_id(inner)
        else:
            node = Node(self._compute_value(primitive, nodes, params))
            op = Op(primitive, input_ids, tuple(params.items()), node.value.shape, node.value.dtype)
            value_id = self._add_op(self._canonicalize(op))
        self._ids_by_sequence_number[node.sequence_number] = value_id
        return record_result(node, primitive, nodes, params)

    def _compute_value(self, primitive: Primitive, nodes: list[Node], params: dict[str, Any]) -> Array:
        context.tracer = None  # a user's op may compute with Tensors
        try:
            return np.asarray(
                make_quiet_context().run(primitive.forward, *[x.value for x in nodes], **params)
            )
        finally:
            context.tracer = self

    def _canonicalize(self, op: Op) -> Op:
        """In a trace, every product is a `contract` and every sum keeps its axes."""
        if op.primitive is core.matmul:
            return op._replace(primitive=contract, params=(("labels", ("ij", "jk", "ik")),))
        if op.primitive is core.reduce_sum and len(op.params) > 1:
            axes, input_shape = op.param("axes"), self.trace.ops[op.inputs[0]].shape
            keepdims_shape = tuple(1 if axis in axes else length for axis, length in enumerate(input_shape))
            summed = op._replace(params=(("axes", axes),), shape=keepdims_shape)
            if op.param("keepdims"):
                return summed
            return Op(core.reshape, (self._add_op(summed),), (("shape", op.shape),), op.shape, op.dtype)
        return op

    def on_create(self, tensor: Tensor, data: Any) -> None:
        self._local_tensors.add(tensor)
        if isinstance(data, Tensor):
            self.bind_value(tensor.node, self.get_value_id(data.astype(tensor.dtype).node))
        else:
            self._add_constant(tensor.node)

    def on_assign(self, tensor: Tensor, value: Tensor, by: object) -> int:
        value_id = self.get_value_id(value.node)
        if self.outlives(tensor):
            self.trace.updates[self.get_tensor_index(tensor)] = value_id
        return value_id

    def on_requires_grad_change(self, tensor: Tensor, leaf: Node) -> None:
        self.bind_value(leaf, self.get_value_id(tensor.node))

    def check(self, condition: Tensor) -> None:
        self._add_op(Op(REQUIRE, (self.get_value_id(condition.node),), (), (), np.dtype(bool)))

    def check_finite(self, value: Tensor) -> None:
        self._add_op(Op(REQUIRE_FINITE, (self.get_value_id(value.node),), (), (), np.dtype(bool)))

    def on_read(self, tensor: Tensor) -> None:
        if (value_id := self.get_value_id(tensor.node)) in self.varying:
            self.abort_trace(
                "it reads a tensor's value",
                "Use np.where for an `if` or a mask, and return what you want to look at.",
                value_id,
            )

    # Conversions to Python and NumPy values. The tracer of `jit` overrides these to return proxies.

    def as_array(self, tensor: Tensor) -> Any:
        return tensor.read().copy()

    def as_number(self, tensor: Tensor) -> Any:
        return tensor.read().item()

    def get_data(self, tensor: Tensor) -> Any:
        array = tensor.read().copy()
        array.flags.writeable = False  # a write to this copy would be lost
        return array

    def get_grad(self, tensor: Tensor) -> Any:
        self.abort_trace("it reads a gradient's value", "Use grad(f), which gives a Tensor.")

    def set_grad(self, tensor: Tensor, gradient: Value) -> None:
        self.abort_trace("it sets a gradient", "Use grad(f), which gives a Tensor.")

    def evaluate_schedule(self, function: Schedule, counter: Tensor, is_pure: bool) -> Value:
        self.abort_trace("it takes an optimiser's step", "Take it outside.")

    # Value numbering

    def outlives(self, tensor: Tensor) -> bool:
        """Whether `tensor` existed before the trace began."""
        return tensor not in self._local_tensors and (
            is_leaf(tensor.node) or tensor.node.sequence_number < self._first_sequence_number
        )

    def get_value_id(self, node: Node) -> int:
        if (value_id := self._ids_by_sequence_number.get(node.sequence_number)) is not None:
            return value_id
        return self._add_external_value(node)

    def _add_external_value(self, node: Node) -> int:
        """The value id for a `node` that no traced op produced."""
        if node.op and node.sequence_number > self._first_sequence_number:
            self.abort_trace("it computes a tensor in another thread", "Compute it in this one.")
        if node.op:
            self.abort_trace(
                "it uses a tensor that was computed from parameters outside it",
                "Compute that tensor inside, or .detach() it.",
            )
        if node.owner and (tensor := node.owner()) is not None:
            if tensor.node is not node:
                self.abort_trace("it uses a value that has since been replaced", "Compute it again inside.")
            return self.add_state(tensor)
        return self._add_constant(node)

    def add_state(self, tensor: Tensor) -> int:
        """The id of an op that reads the current value of `tensor` in each run."""
        return self.bind_value(tensor.node, self.source(STATE, self.get_tensor_index(tensor), tensor.node))

    def get_tensor_index(self, tensor: Tensor) -> int:
        if tensor not in self._tensor_indices:
            self._tensor_indices[tensor] = len(self.trace.tensors)
            self.trace.tensors.append(tensor)
        return self._tensor_indices[tensor]

    def bind_value(self, node: Node, value_id: int) -> int:
        self._ids_by_sequence_number[node.sequence_number] = value_id
        return value_id

    def _add_constant(self, node: Node) -> int:
        if not isinstance(node.value, np.ndarray):
            self.abort_trace(
                "it uses a sparse matrix that is not part of the data", "Give it to train as data."
            )
        if node.value.size == 1:
            return self.bind_value(node, self._add_op(make_literal_op(node.value)))
        self.trace.constants.append(node.value)
        return self.bind_value(node, self.source(CONSTANT, len(self.trace.constants) - 1, node))

    def source(self, source: Primitive, index: int, node: Node) -> int:
        return self._add_op(Op(source, (), (("index", index),), node.value.shape, node.value.dtype))

    def _add_op(self, op: Op) -> int:
        """The value id of `op`. Equal ops share one id: common subexpression elimination."""
        value_id = len(self.trace.ops)
        if op.kind is not OpKind.OPAQUE:  # the params of a user's op may be unhashable
            value_id = self._ids_by_op.setdefault(op, value_id)
        if value_id == len(self.trace.ops):
            self.trace.ops.append(op)
            if op.primitive in (INPUT, STATE) or not self.varying.isdisjoint(op.inputs):
                self.varying.add(value_id)
        return value_id
