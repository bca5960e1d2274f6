"""A leaf's gradient that stays sparse from the backward pass to the optimiser."""

from typing import TYPE_CHECKING, Any

from .arrays import Value
from .context import context
from .op_traits import DeferredGradient

if TYPE_CHECKING:
    from .core import Node, Tensor


class SparseGradient(DeferredGradient):
    """A gradient that is zero in most rows. A leaf keeps it in this form until `.grad` is read."""

    __array_ufunc__ = None  # so that `array + gradient` calls `__radd__`


def is_kept_sparse(node: Node, gradient: Value) -> bool:
    """Whether `gradient` can be stored in the `.grad` of the tensor of `node` without being materialised."""
    is_supported = not context.tracer or context.tracer.keeps_sparse_gradients
    return is_supported and node.op is None and isinstance(gradient, SparseGradient)


def get_sparse_grad(tensor: Tensor) -> Any:
    """The `.grad` of `tensor` if it is still a `SparseGradient`, and otherwise None."""
    grad = context.tracer.get_sparse_grad(tensor) if context.tracer else tensor.stored_grad
    return grad if isinstance(grad, SparseGradient) else None


def accumulate_sparse_gradient(tensor: Tensor, gradient: Value) -> None:
    previous = get_sparse_grad(tensor) or tensor.grad
    total = gradient if previous is None else gradient + previous
    tensor.grad = total if isinstance(total, SparseGradient) else total.astype(tensor.dtype)
