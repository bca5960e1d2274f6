"""The context: thread-local flags for the mode in which ops run."""

import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from .frames import require_no_suspension

if TYPE_CHECKING:
    from .core import Node, Tensor


class Context(threading.local):
    grad_enabled = True  # whether ops record a graph. `no_grad` turns it off.
    tracer: Any = None  # under `jit`, `vmap` or `export_onnx`, the `Tracer` that receives every op
    differentiating = False  # inside a function whose derivative is being taken
    inference_mode = False  # inside `predict` or validation, where every module acts as in eval mode
    journal: dict[Tensor, Node] | None = None  # the nodes to restore if the open transaction fails
    in_jit = False  # inside a jitted function, where nested ones run as ordinary functions
    may_compile = True  # False inside a function with `backend="numpy"`
    may_trace_loops = True  # False inside `diagnose`, which needs the graph of each step
    loop_op_count = 0  # the op evaluations of all eager loops so far, from which `jit` estimates a cost
    monitor: Any = None  # the innermost `Monitor` that is checking this thread's call
    is_in_eval_call = False  # inside a call of a module that `train` or `load` left in eval mode
    deferred_updates: Any = None  # the assignments to buffers in the running module call
    new_modules: list[Any] | None = None  # inside a module's `__init__`, the modules that it has built


context = Context()
_SCOPED_FLAGS = (
    "grad_enabled",
    "tracer",
    "differentiating",
    "inference_mode",
    "journal",
    "in_jit",
    "may_compile",
    "may_trace_loops",
    "monitor",
)


def get_context_values() -> dict[str, Any]:
    """The current flags. `override_context` with these restores all, even if an inner block never exits."""
    return {name: getattr(context, name) for name in _SCOPED_FLAGS}


class override_context:
    """Set some of the context's flags for the duration of a `with` block."""

    def __init__(self, **values: Any) -> None:
        self.values = values

    def __enter__(self) -> None:
        self.previous = {name: getattr(context, name) for name in self.values}
        for name, value in self.values.items():
            setattr(context, name, value)

    def __exit__(self, *exception_info: object) -> None:
        for name, value in self.previous.items():
            setattr(context, name, value)


class no_grad(override_context):
    """Stop recording the graph, in a `with` block or as a decorator.

    >>> from tinygrad_nn import Tensor
    >>> with no_grad():
    ...     (2 * Tensor(1.0, requires_grad=True)).requires_grad
    False
    """

    def __init__(self) -> None:
        super().__init__(grad_enabled=False)

    def __enter__(self) -> None:
        require_no_suspension(sys._getframe(1))
        super().__enter__()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call_without_grad(*args: Any, **kwargs: Any) -> Any:
            with no_grad():
                return function(*args, **kwargs)

        return call_without_grad
