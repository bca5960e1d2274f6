"""`BodyTracer`, which records one step of a loop as the ops of a `Body`."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ..autograd import core
from ..autograd.arrays import Array, make_quiet_context
from ..autograd.context import context, override_context
from ..autograd.core import Node, OpKind, Primitive, Tensor, Value, next_sequence_number, stop_gradient, wrap
from ..autograd.tensor_util import identity, record_result
from ..ir.base_tracer import Abort, Schedule
from ..ir.forwarding import NestedTracer
from ..ir.loop import Body, make_input_op
from ..ir.shape_tracer import ShapeTracer, make_placeholder
from ..ir.trace import REQUIRE, REQUIRE_FINITE, Op, make_literal_op
from ..ops.solvers import cholesky, solve


class UntraceableBody(Abort):
    """The body must run as a Python loop. `tracer` is None if the loop's derivative could not be traced."""

    def __init__(self, tracer: BodyTracer | None) -> None:
        self.tracer = tracer


class BodyTracer(NestedTracer):
    """Records the ops that depend on the body's inputs. The others go to the outer tracer, and so run once.

    A tensor from outside that a recorded op reads is captured: it becomes a further input.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_abstract = bool(self.outer and self.outer.is_abstract)
        self.is_aborted = False
        self.ops: list[Op] = []
        self.captured: dict[int, Tensor] = {}  # by value id
        self.assigned: dict[Tensor, None] = {}  # the state that the body changes, such as a `Random`'s
        self.first_sequence_number = next_sequence_number()
        self._is_differentiable = context.grad_enabled
        self._varying_ids: dict[int, int] = {}  # value ids by sequence number
        self._invariant_ids: dict[int, int] = {}
        self._ids_by_op: dict[Op, int] = {}

    def add_input(self, example: Array) -> Tensor:
        """Any float input may require a gradient at some step."""
        node = Node(example)
        node.requires_grad = self._is_differentiable and example.dtype.kind == "f"
        self.bind_value(node, self.add_input_op(node))
        return wrap(node)

    def add_input_op(self, node: Node) -> int:
        return self._add_op(make_input_op(len(self.ops), node.value.shape, node.value.dtype))

    def bind_value(self, node: Node, value_id: int) -> int:
        self._varying_ids[node.sequence_number] = value_id
        return value_id

    def is_varying(self, value: Value) -> bool:
        return isinstance(value, Tensor) and value.node.sequence_number in self._varying_ids

    def get_value_id(self, node: Node) -> int:
        if (value_id := self._varying_ids.get(node.sequence_number)) is not None:
            return value_id
        if node.sequence_number not in self._invariant_ids:
            if not isinstance(node.value, np.ndarray):  # a sparse matrix
                self.abort_trace()
            self._invariant_ids[node.sequence_number] = self._add_invariant(node)
        return self._invariant_ids[node.sequence_number]

    def _add_invariant(self, node: Node) -> int:
        value_id = self.add_input_op(node)
        self.captured[value_id] = wrap(node)
        return value_id

    def _add_op(self, op: Op) -> int:
        value_id = len(self.ops)
        if op.kind is not OpKind.OPAQUE:  # the params of a user's op may be unhashable
            value_id = self._ids_by_op.setdefault(op, value_id)
        if value_id == len(self.ops):
            self.ops.append(op)
        return value_id

    # Ops

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        if not any(map(self.is_varying, operands)):
            return self.apply_outer(primitive, operands, params)
        if primitive.kind is OpKind.ELEMENTWISE:
            operands = self.promote_scalars(operands)
        nodes = [x.node if isinstance(x, Tensor) else self._add_constant(x, operands) for x in operands]
        input_ids = tuple([self._get_operand_id(node) for node in nodes])
        node = Node(self._compute_value(primitive, [node.value for node in nodes], params))
        op = Op(primitive, input_ids, tuple(params.items()), node.value.shape, node.value.dtype)
        self.bind_value(node, input_ids[0] if primitive is identity else self._add_op(op))
        return record_result(node, primitive, nodes, params)

    def _add_constant(self, operand: Value, operands: Sequence[Value]) -> Node:
        node = core.make_constant_node(operand, operands)
        if node.value.size == 1:
            self._invariant_ids[node.sequence_number] = self._add_op(make_literal_op(node.value))
        return node

    def _get_operand_id(self, node: Node) -> int:
        """`no_grad` is recorded as a `detach` of each operand."""
        value_id = self.get_value_id(node)
        if context.grad_enabled or not self._is_differentiable or node.value.dtype.kind != "f":
            return value_id
        return self._add_op(Op(stop_gradient, (value_id,), (), node.value.shape, node.value.dtype))

    def _compute_value(self, primitive: Primitive, arrays: list[Array], params: dict[str, Any]) -> Array:
        if self.is_abstract:
            tracer = ShapeTracer()
            inputs = [tracer.add_input(wrap(Node(array)), index) for index, array in enumerate(arrays)]
            with override_context(tracer=tracer):
                return primitive.apply(inputs, params).node.value
        with override_context(tracer=None):
            return np.asarray(make_quiet_context().run(primitive.forward, *arrays, **params))

    def check(self, condition: Tensor) -> None:
        self._add_check(REQUIRE, condition, super().check)

    def check_finite(self, value: Tensor) -> None:
        self._add_check(REQUIRE_FINITE, value, super().check_finite)

    def _add_check(self, check: Primitive, value: Tensor, check_outside: Callable[[Tensor], None]) -> None:
        if self.is_varying(value):
            self._add_op(Op(check, (self.get_value_id(value.node),), (), (), np.dtype(bool)))
        else:
            check_outside(value)

    # State. A tensor that the body assigns to becomes a carry, unless a gradient could depend on it.

    def on_assign(self, tensor: Tensor, value: Tensor, by: object) -> int:
        is_state = tensor in self.assigned or tensor.node.sequence_number < self.first_sequence_number
        if not is_state or tensor.is_parameter or tensor.requires_grad or by is not None:
            self.abort_trace()
        self.assigned[tensor] = None
        with override_context(grad_enabled=False):
            return self._get_operand_id(value.node)

    def on_create(self, tensor: Tensor, data: Any) -> None:
        if self.is_varying(data):
            self.bind_value(tensor.node, self.get_value_id(data.detach().astype(tensor.dtype).node))
        else:
            super().on_create(tensor, data)
        if tensor.requires_grad:  # a new parameter at each step
            self.abort_trace()

    def abort_trace(self, reason: str = "", hint: str = "", value_id: int | None = None) -> NoReturn:
        self.is_aborted = True  # NumPy or a bare `except` may suppress the exception
        raise UntraceableBody(self)

    def check_read(self, tensor: Tensor) -> None:
        if self.is_varying(tensor):
            self.abort_trace()

    def on_write(self, array: Any) -> NoReturn:
        self.abort_trace()

    def get_data(self, tensor: Tensor) -> NoReturn:
        self.abort_trace()  # the body may write to the array

    def get_grad(self, tensor: Tensor) -> NoReturn:
        self.abort_trace()

    def set_grad(self, tensor: Tensor, gradient: Value) -> NoReturn:
        self.abort_trace()

    def on_requires_grad_change(self, tensor: Tensor, leaf: Node) -> NoReturn:
        self.abort_trace()

    def evaluate_schedule(self, function: Schedule, counter: Tensor, is_pure: bool) -> NoReturn:
        self.abort_trace()


class ClosedBodyTracer(BodyTracer):
    """For a body that is a function of its inputs alone, and so can be cached. Constants become literals."""

    def __init__(self, is_abstract: bool) -> None:
        super().__init__()
        self.outer, self.is_abstract, self._is_differentiable = None, is_abstract, True

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        for operand in operands:
            if isinstance(operand, Tensor):
                self._require_local(operand)
        return super().apply(primitive, operands, params)

    def check_read(self, tensor: Tensor) -> None:
        self._require_local(tensor)
        super().check_read(tensor)

    def _compute_value(self, primitive: Primitive, arrays: list[Array], params: dict[str, Any]) -> Array:
        """Only the result's type matters, and the examples of a loop without steps may be singular."""
        try:
            return super()._compute_value(primitive, arrays, params)
        except np.linalg.LinAlgError:
            if primitive not in (solve, cholesky):
                raise
        matrix, *others = arrays
        regular = np.broadcast_to(np.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
        return super()._compute_value(primitive, [regular, *others], params)

    def _require_local(self, tensor: Tensor) -> None:
        """A user's VJP may close over a tensor, whose value can change."""
        if tensor.node.sequence_number < self.first_sequence_number:
            self.abort_trace()

    def on_assign(self, tensor: Tensor, value: Tensor, by: object) -> NoReturn:
        self.abort_trace()

    def _add_invariant(self, node: Node) -> int:
        return self._add_op(make_literal_op(node.value))

    def activate(self) -> override_context:
        return override_context(tracer=self, grad_enabled=True, differentiating=False)


def start_body_trace(
    body: Body, operands: Sequence[Node], reverse: bool
) -> tuple[ClosedBodyTracer, list[Tensor]]:
    """A tracer, and the inputs of the first step. Only an op without a shape rule reads their values."""
    tracer = ClosedBodyTracer(is_abstract=not body.has_opaque_ops)
    examples = [node.value for node in operands]
    for index in range(body.carry_count, body.first_invariant):
        rows = examples[index][: int(examples[0])] if body.is_dynamic else examples[index]
        examples[index] = get_first_row(rows, reverse)
    if tracer.is_abstract:
        examples = [make_placeholder(x.shape, x.dtype) for x in examples]
    return tracer, list(map(tracer.add_input, examples))


def get_first_row(sequence: Array, reverse: bool) -> Array:
    """The row of the first step, or zeros if there are no steps."""
    return sequence[-reverse, ...] if len(sequence) else np.zeros(sequence.shape[1:], sequence.dtype)
