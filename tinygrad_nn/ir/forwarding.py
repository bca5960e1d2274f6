"""Tracers that run inside another computation, eager or traced, and forward their hooks to it."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from ..autograd.context import context, override_context
from ..autograd.core import Node, Primitive, Tensor, Value
from .base_tracer import Schedule, Tracer, evaluate_schedule


class NestedTracer(Tracer):
    """Forwards reads and notifications to `outer`, the enclosing tracer, which is None in eager code."""

    def __init__(self) -> None:
        self.outer: Tracer | None = context.tracer

    @abstractmethod
    def check_read(self, tensor: Tensor) -> None:
        """Called before Python gets the values of `tensor`."""

    def call_outer[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(*arguments)` with `outer` as the active tracer."""
        with override_context(tracer=self.outer):
            return function(*arguments)

    def apply_outer(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        context.tracer = self.outer  # `call_outer`, inlined because this runs for every op
        try:
            return primitive.apply(operands, params)
        finally:
            context.tracer = self

    @property
    def accepts_loops(self) -> bool:
        return not self.outer or self.outer.accepts_loops

    def promote_scalars(self, operands: Sequence[Value]) -> Sequence[Value]:
        return self.outer.promote_scalars(operands) if self.outer else operands

    def on_read(self, tensor: Tensor) -> None:
        self.check_read(tensor)
        if self.outer:
            self.call_outer(self.outer.on_read, tensor)

    def as_array(self, tensor: Tensor) -> Any:
        self.check_read(tensor)
        return self.call_outer(tensor.numpy)

    def as_number(self, tensor: Tensor) -> Any:
        self.check_read(tensor)
        return self.call_outer(tensor.item)

    def get_grad(self, tensor: Tensor) -> Any:
        return self.call_outer(lambda: tensor.grad)

    def on_create(self, tensor: Tensor, data: Any) -> None:
        if self.outer:
            self.call_outer(self.outer.on_create, tensor, data)

    def on_write(self, array: Any) -> None:
        if self.outer:
            self.call_outer(self.outer.on_write, array)

    def check(self, condition: Tensor) -> None:
        if self.outer:
            self.call_outer(self.outer.check, condition)

    def check_finite(self, value: Tensor) -> None:
        if self.outer:
            self.call_outer(self.outer.check_finite, value)

    def record_bound(self, axis_length: int, bound: int) -> None:
        if self.outer:
            self.outer.record_bound(axis_length, bound)

    def record_quotient(self, dividend: int, divisor: int) -> None:
        if self.outer:
            self.outer.record_quotient(dividend, divisor)


class ForwardingTracer(NestedTracer):
    """The base of a tracer that only inspects a computation, so it also forwards state changes."""

    def abort_trace(self, reason: str, hint: str, value_id: int | None = None) -> None:
        if self.outer:
            self.call_outer(self.outer.abort_trace, reason, hint, value_id)

    def get_data(self, tensor: Tensor) -> Any:
        self.check_read(tensor)
        return self.call_outer(lambda: tensor.data)

    def set_grad(self, tensor: Tensor, gradient: Value) -> None:
        with override_context(tracer=self.outer):
            tensor.grad = gradient.numpy() if isinstance(gradient, Tensor) and not self.outer else gradient

    def evaluate_schedule(self, function: Schedule, counter: Tensor, is_pure: bool) -> Value:
        return self.call_outer(evaluate_schedule, function, lambda learning_rate: learning_rate, counter)

    def format_tensor(self, tensor: Tensor) -> str:
        """`repr(tensor)` is for display, so it does not count as a read."""
        return self.call_outer(repr, tensor)

    def on_assign(self, tensor: Tensor, value: Tensor, by: object) -> int | None:
        return self.call_outer(self.outer.on_assign, tensor, value, by) if self.outer else None

    def bind_value(self, node: Node, value_id: int) -> int:
        return self.outer.bind_value(node, value_id) if self.outer else value_id

    def on_requires_grad_change(self, tensor: Tensor, leaf: Node) -> None:
        if self.outer:
            self.call_outer(self.outer.on_requires_grad_change, tensor, leaf)
