"""Around the core's backpropagation: `Tensor.grad`, argument validation and locking."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import Value, all_finite, as_numeric_array, make_quiet_context
from .context import context, override_context
from .locks import Mutex, call_with_lock, call_with_write_lock, current, threads
from .migration_hints import SCALED_PARAMETER_HINT, make_keyword_error
from .nonfinite import make_nonfinite_error
from .sparse_gradient import SparseGradient
from .state import StateMixin, fetch_grad, get_writable_array, store_grad

if TYPE_CHECKING:
    from .core import Node, Tensor

type Gradients = dict[Node, Value]

_accumulation_mutex = Mutex()  # two threads that share a parameter must not lose each other's gradients


class GradientMixin:
    stored_grad: Any = None  # an array, a `SparseGradient`, or the `StateBuffer` where compiled code left it
    stale_for: Any = None  # a weak reference to the optimiser that has replaced the values behind `.grad`
    sparse_axis: int | None = None  # of a lookup table: the axis that a batch indexes, for lazy updates
    backward_called = False

    @property
    def grad(self: Any) -> Any:
        """The gradient that `backward` stored, as an array, or None."""
        if context.tracer:
            return context.tracer.get_grad(self)
        write_set = current.thread.write_set
        if len(threads) > 1 or self.state_buffer is not None or isinstance(self.stored_grad, SparseGradient):
            return get_writable_array(fetch_grad, self)
        if write_set is not None:
            write_set.add(self)
        return self.stored_grad

    @grad.setter
    def grad(self: Any, gradient: Any) -> None:
        write_set = current.thread.write_set
        if context.tracer:
            if gradient is None:
                self.stale_for = None
            context.tracer.set_grad(self, gradient)
        elif len(threads) > 1 or self.state_buffer is not None:
            call_with_write_lock((self,), store_grad, self, gradient)
        else:  # `store_grad` inlined, as an eager step does this twice for each parameter
            if write_set is not None:
                write_set.add(self)
            self.stored_grad = gradient
            if gradient is None:
                self.stale_for = None


def validate_upstream(result: Tensor, upstream: Any, unsupported: dict[str, Any]) -> Value:
    """The gradient from which `result.backward(upstream)` starts."""
    if unsupported:
        raise make_keyword_error("backward()", unsupported)
    require_not_nested("backward()")
    if not result.node.requires_grad:
        raise RuntimeError(
            "backward(): this tensor has no graph. Create its inputs with requires_grad=True, "
            "and compute it outside no_grad(). A frozen model records a graph only for such an input. "
            f"{SCALED_PARAMETER_HINT}"
        )
    if upstream is None:
        return make_unit_gradient(result, "backward() without an upstream gradient")
    if not (context.tracer and isinstance(upstream, StateMixin) and not upstream.requires_grad):
        upstream = as_numeric_array(upstream, "the upstream gradient")
    if upstream.shape != result.shape:
        raise ValueError(f"the upstream gradient has shape {upstream.shape}, expected {result.shape}.")
    return upstream.astype(result.dtype)


def run_backward_pass(accumulate: Callable[..., Gradients], result: Tensor, upstream: Value) -> None:
    """Call `accumulate(result, upstream)` in one thread at a time, with NumPy's warnings off."""
    require_finite_cost(result)
    run = make_quiet_context().run
    if context.tracer:  # given Tensors, the same VJPs write the backward pass into the trace
        with override_context(grad_enabled=False):
            call_with_lock(_accumulation_mutex, run, _run, accumulate, result, result._as_tensor(upstream))
    else:
        call_with_lock(_accumulation_mutex, run, _run, accumulate, result, upstream)
    result.backward_called = not result.is_parameter


def _run(accumulate: Callable[..., Gradients], result: Tensor, upstream: Value) -> None:
    for node in accumulate(result, upstream):
        if node.op is None and node.owner and (leaf := node.owner()) is not None:
            if node.replaced_by:
                leaf.stale_for = node.replaced_by
            if leaf.pre_update_hook:
                leaf.pre_update_hook.has_gradient = True


def apply_gradient_hooks(gradients: Gradients) -> Gradients:
    """Each distinct `Primitive.gradient_hook` runs once, and returns the gradients that it corrects."""
    for hook in {node.op.gradient_hook for node in gradients if node.op}:
        if hook:
            gradients = gradients | hook(gradients)
    return gradients


def require_finite_cost(cost: Tensor) -> None:
    if not all_finite(cost.node.value):
        raise make_nonfinite_error(cost.node)
    if context.tracer:
        context.tracer.check_finite(cost)


def make_unit_gradient(cost: Any, caller: str) -> Value:
    """d(cost)/d(cost), after checking that `cost` is a Tensor of one element."""
    if not isinstance(cost, StateMixin):
        raise TypeError(
            f"{caller} needs the cost as a Tensor, got {type(cost).__name__}. "
            "Compute it from the tensors themselves, not from .data, .item() or predict()."
        )
    value = cost.node.value
    if value.size != 1:
        raise ValueError(f"{caller} needs one number, got shape {value.shape}. Take its .sum() or .mean().")
    return np.array(1, value.dtype, ndmin=value.ndim)


def require_not_nested(caller: str) -> None:
    """For a `caller` that returns plain arrays, which an outer derivative cannot differentiate."""
    if context.differentiating and context.grad_enabled:
        raise RuntimeError(
            f"{caller} gives plain arrays, so inside a function that is being differentiated it would cut "
            "the graph, as .detach() does. Use grad(f), which nests."
        )
