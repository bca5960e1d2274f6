"""Conversions of a Tensor to other types. One that would lose a gradient implicitly raises a TypeError."""

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from .arrays import Array
from .context import context
from .frames import find_calling_scipy_function, is_called_by_scipy_optimizer
from .migration_hints import get_workaround

if TYPE_CHECKING:
    from .core import Tensor

_DETACH_HINT = "Call .detach() first if that is intended."


class ConversionMixin:
    @property
    def size(self: Any) -> int:
        size: int = self.node.value.size
        return size

    def numpy(self: Any) -> Any:
        """A copy of the values as a NumPy array. No gradient flows through it."""
        return context.tracer.as_array(self) if context.tracer else self.node.value.copy()

    def tolist(self: Any) -> Any:
        """The values as nested lists of Python numbers."""
        return self.read().tolist()

    def item(self: Any) -> Any:
        """The only value, as a Python number."""
        return context.tracer.as_number(self) if context.tracer else self.node.value.item()

    def read_as_constant(self: Any, action: str, hint: str = _DETACH_HINT) -> Array:
        """The private array. Raises if `action` would lose a gradient."""
        # A SciPy optimiser needs only values, unless an outer derivative depends on its result.
        if (
            self.requires_grad
            and context.grad_enabled
            and (context.differentiating or not is_called_by_scipy_optimizer())
        ):
            raise TypeError(f"{action} would cut the graph and lose the tensor's gradient. {hint}")
        value: Array = self.read()
        return value

    @property
    def conversion_source(self: Any) -> Any:
        """What `Tensor(self)` converts. A tracer records that call, so it does not count as a read."""
        is_traced = context.tracer and not (self.requires_grad and context.grad_enabled)
        return self.node.value if is_traced else self

    def __array__(self: Any, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if self.requires_grad and context.grad_enabled and (name := find_calling_scipy_function()):
            self.read_as_constant(f"{name} has no derivative rule, so it", get_workaround(name))
        hint = "Call .numpy() or .detach() first if that is intended, or join tensors with np.stack."
        value = self.read_as_constant("converting to an array", hint)
        if copy is False:
            raise ValueError(
                "a Tensor's array is private, so converting it always copies. Omit copy=False, or use "
                ".data for an array whose writes change the tensor."
            )
        return np.array(value, dtype=dtype, order="C")

    def __float__(self: Any) -> float:
        if self.backward_called:  # the gradient has been computed, so none is lost
            return float(self.read().item())
        hint = "Use NumPy's functions rather than math's, or take the number with .item() or .detach()."
        return float(self.read_as_constant("converting to a float", hint).item())

    def __int__(self: Any) -> int:
        return int(self.read().item())

    def __index__(self: Any) -> Any:
        return self.read().__index__()

    def __bool__(self: Any) -> bool:
        return bool(self.read())

    def __len__(self: Any) -> int:
        return len(self.node.value)

    def __iter__(self: Any) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __format__(self: Any, spec: str) -> str:
        return format(self.read().item(), spec) if spec else repr(self)

    def __repr__(self: Any) -> str:
        if context.tracer:
            return str(context.tracer.format_tensor(self))
        text = np.array2string(self.read(), separator=", ", prefix="Tensor(")
        text += "" if self.dtype in (np.float64, np.int64, np.bool) else f", dtype={self.dtype}"
        text += ", requires_grad=True" if self.requires_grad else ""
        return f"Tensor({text})" if self.name is None else f"Tensor({text}, name={self.name!r})"

    def _get_pickle_state(self: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The constructor's arguments, and the attributes. A parameter's copy is a new parameter."""
        if context.differentiating or not self.is_parameter:
            hint = "Call .numpy() or .detach() first if that is intended. The method .copy() keeps the graph."
            self.read_as_constant("pickling or the copy module", hint)
        arguments = (self.read(), self.requires_grad and self.is_parameter, None, self.name)
        gradient = copy.copy(self.grad) if self.is_parameter else None
        return arguments, {
            "grad": gradient,
            "is_parameter": self.is_parameter,
            "sparse_axis": self.sparse_axis,
        }

    def __setstate__(self: Any, state: Any) -> None:
        for name, value in state.items():
            setattr(self, name, value)
