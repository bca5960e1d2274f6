"""Weak scalars: a Python number in a carry is a Tensor, but adopts the float dtype of other operands."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..autograd import core
from ..autograd.context import override_context
from ..autograd.core import OpKind, Primitive, Tensor, Value, wrap
from ..autograd.tree_util import tree_leaves, tree_map
from ..ir.forwarding import ForwardingTracer


class WeakScalar(Tensor):
    """Marks a leaf of a carry between steps. User code never receives one."""


def mark_weak(tensor: Tensor, is_weak: bool = True) -> Tensor:
    marked = object.__new__(WeakScalar if is_weak else Tensor)
    marked.node = tensor.node
    return marked


def is_weak(value: Value) -> bool:
    return _get_eager_type(value) in (int, float, WeakScalar)


def _get_eager_type(value: Value) -> type:
    """The type of `value`, or of what it replaces if it is a proxy of `jit`."""
    return getattr(value, "eager_type", type(value))


def call_with_weak_scalars(function: Callable[..., Any], carry: Any, *arguments: Any) -> Any:
    """`function(carry, *arguments)`. A result that is computed only from weak scalars is marked as one."""
    weak_ids = {x.node.sequence_number for x in tree_leaves(carry) if type(x) is WeakScalar}
    if not weak_ids:
        return function(carry, *arguments)
    with override_context(tracer=(tracer := WeakScalarTracer(weak_ids))):
        result = function(tree_map(lambda x: wrap(x.node), carry), *arguments)
    return tree_map(lambda x: mark_weak(x) if tracer.is_tracked(x) else x, result)


class WeakScalarTracer(ForwardingTracer):
    """Casts each weak operand of an elementwise op to the float dtype of the other operands."""

    def __init__(self, weak_ids: set[int]) -> None:
        super().__init__()
        self.is_abstract = bool(self.outer and self.outer.is_abstract)
        self._weak_ids = weak_ids  # sequence numbers

    def is_tracked(self, value: Value) -> bool:
        return isinstance(value, Tensor) and value.node.sequence_number in self._weak_ids

    def _get_strong_dtypes(self, operands: Sequence[Value]) -> list[np.dtype[Any]]:
        """A scalar that is not a Tensor never widens one, and neither does a boolean."""
        arrays = [
            x
            for x in operands
            if getattr(x, "ndim", 0) or (issubclass(_get_eager_type(x), Tensor) and not self.is_tracked(x))
        ]
        return [x.dtype for x in arrays if x.dtype != bool]

    def _cast_weak_operands(self, operands: Sequence[Value]) -> Sequence[Value]:
        if not any(map(self.is_tracked, operands)):
            return operands
        dtype = np.result_type(bool, *self._get_strong_dtypes(operands))
        return [
            self.apply_outer(core.cast, (x,), {"dtype": dtype})
            if self.is_tracked(x) and dtype.kind == "f" and x.dtype != dtype
            else x
            for x in operands
        ]

    def promote_scalars(self, operands: Sequence[Value]) -> Sequence[Value]:
        with override_context(tracer=self):  # the caller is a nested tracer, which `apply_outer` replaces
            operands = self._cast_weak_operands(operands)
        return super().promote_scalars(operands)

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        if primitive is core.cast or not any(map(self.is_tracked, operands)):
            return self.apply_outer(primitive, operands, params)
        if primitive.kind is OpKind.ELEMENTWISE:
            operands = self._cast_weak_operands(operands)
        result = self.apply_outer(primitive, operands, params)
        if not result.ndim and result.dtype.kind in "if" and not self._get_strong_dtypes(operands):
            self._weak_ids.add(result.node.sequence_number)
        return result

    def check_read(self, tensor: Tensor) -> None:
        """Any read is allowed."""

    def call_forward_hook(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        return self.outer.call_forward_hook(hook, *arguments) if self.outer else hook(*arguments)
