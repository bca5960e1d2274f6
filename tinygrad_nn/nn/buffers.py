"""Assignment to a buffer, which copies the value into the buffer's Tensor.

A forward pass may still hold the old value, as in `previous = self.state`. So during a module call the
attribute is bound to a temporary Tensor, and the copy is deferred until the outermost call returns.
"""

from typing import Any

import numpy as np

from ..autograd.context import context
from ..autograd.core import Tensor, as_tensor, wrap
from ..autograd.locks import call_with_write_lock
from ..autograd.state import assign
from ..autograd.tensor_util import is_leaf
from ..autograd.tree_util import tree_leaves, tree_map

NUMERIC_TYPES = (Tensor, np.ndarray, np.number, np.bool, float, int)


class DeferredUpdates:
    """The assignments to buffers during one module call."""

    def __init__(self) -> None:
        self.tracer, self.journal = context.tracer, context.journal
        self.updates: list[tuple[dict[str, Any], str, Tensor]] = []  # a module's `vars`, a name, a temporary

    def is_active(self) -> bool:
        """False inside a nested trace or transaction, which must see its own assignments."""
        return self.tracer is context.tracer and self.journal is context.journal

    def defer(self, attributes: dict[str, Any], name: str, buffer: Tensor, value: Tensor) -> Tensor:
        if any(buffer is temporary for _, _, temporary in reversed(self.updates)):
            buffer = buffer.temporary_for
        call_with_write_lock((buffer,), lambda: None)  # other threads' reads wait for the end of the step
        temporary = wrap(value.astype(buffer.dtype).detach().node)
        temporary.temporary_for = buffer
        self.updates.append((attributes, name, temporary))
        return temporary

    def commit(self, result: Any) -> Any:
        """Copy the last value of each buffer into it. A buffer in the call's `result` keeps its old value."""
        buffers = {id(temporary.temporary_for) for _, _, temporary in self.updates}
        if any(id(leaf) in buffers for leaf in tree_leaves(result)):
            result = tree_map(lambda leaf: leaf.detach() if id(leaf) in buffers else leaf, result)
        for attributes, name, temporary in self.updates:
            if attributes.get(name) is temporary:
                assign(temporary.temporary_for, temporary)
        return result

    def unbind_temporaries(self) -> None:
        for attributes, name, temporary in self.updates:
            if attributes.get(name) is temporary:
                attributes[name] = temporary.temporary_for
            temporary.temporary_for = None


def update_buffer(module: Any, name: str, declared: Any, value: Any) -> Any:
    """Assign `value` to the buffer `name` if compatible. Returns the object to bind to the attribute."""
    attributes = vars(module)
    buffer = attributes[name] if _represents_buffer(attributes.get(name), declared) else declared
    if value is buffer or not isinstance(value, NUMERIC_TYPES) or buffer.is_parameter:
        return value
    tensor = as_tensor(value)
    if tensor.requires_grad or tensor.is_parameter or tensor.shape != buffer.shape:
        return value
    if not np.can_cast(tensor.dtype, buffer.dtype, "same_kind"):
        return value
    declarations = [entry for entries in module._declarations.values() for entry in entries.values()]
    if tensor.is_buffer and not any(item is tensor for _, item in declarations):
        return value  # another module's buffer, which the two now share
    for other_name, item in attributes.items():
        if item is buffer and other_name != name and other_name in module._declarations:
            raise ValueError(
                f"{name} and {other_name} of {type(module).__name__} are one Tensor, so assigning to "
                f"{name} would change both. Create a separate Tensor for each buffer in __init__."
            )
    deferred: DeferredUpdates | None = context.deferred_updates
    if deferred is not None and deferred.is_active():
        return deferred.defer(attributes, name, buffer, tensor)
    assign(buffer, tensor)
    return buffer


def _represents_buffer(item: Any, declared: Tensor) -> bool:
    """Whether `item` represents the buffer `declared`, and not an activation that replaced it."""
    if not isinstance(item, Tensor) or item.is_parameter:
        return False
    if item.temporary_for is not None:
        return True
    return is_leaf(item.node) and (item.shape, item.dtype.kind) == (declared.shape, declared.dtype.kind)


def resolve_temporary(item: Any) -> Any:
    """The buffer for which `item` is a temporary, or else `item`."""
    while isinstance(item, Tensor) and (buffer := item.temporary_for) is not None:
        item = buffer
    return item
