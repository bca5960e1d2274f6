"""`Tracer`, the interface through which the library reports to `context.tracer`, and the tracing errors."""

# ruff: noqa: B027  (the notification hooks are optional, so they are empty and not abstract)

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from ..autograd.context import context, override_context
from ..autograd.core import Node, Primitive, Tensor, Value

type Schedule = Callable[[int], float]


class Abort(BaseException):
    """Ends a call whose result the library will discard. A user's `except Exception` does not catch it."""


class TraceError(Abort):
    """The computation cannot be represented as a trace. `value_id` identifies a value that Python read."""

    def __init__(self, reason: str, hint: str, value_id: int | None = None) -> None:
        super().__init__(f"{reason}. {hint}")
        self.reason, self.hint, self.value_id = reason, hint, value_id


class Tracer(ABC):
    """While a tracer is `context.tracer`, it intercepts every op and every access to a tensor's state.

    The abstract hooks replace the eager behaviour. The others are notifications, ignored by default.
    """

    keeps_sparse_gradients = False  # whether `set_grad` accepts a `SparseGradient`
    is_abstract = False  # whether traced values are placeholders, which need no copy and no check

    @abstractmethod
    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        """The result of `primitive.apply(operands, params)`."""

    @abstractmethod
    def abort_trace(self, reason: str, hint: str, value_id: int | None = None) -> None:
        """Report an untraceable operation. Returns only if the computation is eager after all."""

    @abstractmethod
    def as_array(self, tensor: Tensor) -> Any:
        """The result of `tensor.numpy()`."""

    @abstractmethod
    def as_number(self, tensor: Tensor) -> Any:
        """The result of `tensor.item()`."""

    @abstractmethod
    def get_data(self, tensor: Tensor) -> Any:
        """The value of `tensor.data`."""

    @abstractmethod
    def get_grad(self, tensor: Tensor) -> Any:
        """The value of `tensor.grad`."""

    @abstractmethod
    def set_grad(self, tensor: Tensor, gradient: Value) -> None:
        """Perform `tensor.grad = gradient`."""

    @abstractmethod
    def evaluate_schedule(self, function: Schedule, counter: Tensor, is_pure: bool) -> Value:
        """The learning rate `function(counter)`. `is_pure` means that it depends on `counter` alone."""

    @property
    def accepts_loops(self) -> bool:
        """Whether a loop may arrive as one op. Otherwise it runs as a Python loop."""
        return True

    def promote_scalars(self, operands: Sequence[Value]) -> Sequence[Value]:
        """The operands of an elementwise op on Tensors, with each proxy of a number in the others' dtype."""
        return operands

    def format_tensor(self, tensor: Tensor) -> str:
        """The result of `repr(tensor)`, which by default counts as a read."""
        self.on_read(tensor)
        with override_context(tracer=None):
            return Tensor.__repr__(tensor)

    def call_forward_hook(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        """The result of a module's forward hook, which is None if the hook only observes."""
        return hook(*arguments)

    def get_sparse_grad(self, tensor: Tensor) -> Any:
        """The `SparseGradient` that `set_grad` was given for `tensor`, unless `get_grad` has read it."""

    def on_create(self, tensor: Tensor, data: Any) -> None:
        """`Tensor(data)` has created `tensor`."""

    def on_read(self, tensor: Tensor) -> None:
        """Python is about to read the values of `tensor`."""

    def on_write(self, array: Any) -> None:
        """`array`, a proxy that `as_array`, `get_data` or `get_grad` returned, was modified in place."""

    def on_assign(self, tensor: Tensor, value: Tensor, by: object) -> int | None:
        """`by` is about to assign `value` to `tensor`. Returns the value id, if any, for `bind_value`."""

    def bind_value(self, node: Node, value_id: int) -> int:
        """`node` holds the traced value `value_id`, which is returned."""
        return value_id

    def on_requires_grad_change(self, tensor: Tensor, leaf: Node) -> None:
        """`leaf`, with the same value and another `requires_grad`, is about to replace `tensor.node`."""

    def check(self, condition: Tensor) -> None:
        """The computation is valid only if every element of `condition` is true."""

    def check_finite(self, value: Tensor) -> None:
        """The computation is valid only if every element of `value` is finite."""

    def record_bound(self, axis_length: int, bound: int) -> None:
        """`bound` was clamped to `axis_length`, as in a slice, which may leave no op in the trace."""

    def record_quotient(self, dividend: int, divisor: int) -> None:
        """An axis length was computed from `dividend // divisor`, as it is for a stride."""

    def on_intrinsic(
        self, function: Callable[..., Any], operands: Sequence[Value], params: dict[str, Any], result: Any
    ) -> None:
        """The ops of the intrinsic `function(*operands, **params)` have computed `result`."""


def intrinsic[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a composition of primitives that an export target may replace with one operator of its own.

    Its positional arguments are Tensors or None, its keyword arguments are hashable settings, and it reads
    nothing else, so no subclass can change its meaning. It returns a Tensor or a tuple of Tensors.
    """

    @wraps(function)
    def call_and_notify(*operands: Arguments.args, **params: Arguments.kwargs) -> Result:
        result = function(*operands, **params)
        if context.tracer:
            context.tracer.on_intrinsic(call_and_notify, operands, params, result)
        return result

    return call_and_notify


def evaluate_schedule(schedule: Schedule, validate: Callable[[Any], Value], counter: Tensor) -> Value:
    """`validate(schedule(counter))`. Python evaluates a provably pure schedule ahead of compiled steps."""
    is_pure = bool(context.monitor) and context.monitor.guard_purity(schedule, "the schedule")

    def function(step: int) -> Value:
        return validate(schedule(step))

    if context.tracer:
        return context.tracer.evaluate_schedule(function, counter, is_pure)
    step = int(counter.read())
    return np.array(call_unmonitored(function, step) if is_pure else function(step), np.float64)


def call_unmonitored(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)` without a monitor, for code that compiled calls need not repeat."""
    if context.monitor is None:
        return function(*arguments)
    with override_context(monitor=None):
        return function(*arguments)
