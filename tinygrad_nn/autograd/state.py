"""Where a tensor's value is stored, and how it is replaced.

Nodes are immutable, so a new value is a new leaf. Usually `tensor.node` is a plain attribute. It is deleted
while the value can change unobserved: while the user holds the writable copy that `.data` returned, or
compiled code holds the value in a `StateBuffer`.
"""

import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import Array, Value, as_numeric_array, make_quiet_context
from .context import context
from .locks import Mutex, ThreadState, call_with_lock, call_with_write_lock, current, threads
from .migration_hints import SCALED_PARAMETER_HINT
from .sparse_gradient import SparseGradient

if TYPE_CHECKING:
    from .core import Node, Tensor

# Readers share a tensor, but only one at a time may move its value between the three locations.
relocation_mutex = Mutex()


class VersionCounter:
    """Incremented when Python reads or writes a tensor that has a `StateBuffer`.

    While `count` is unchanged, compiled code need not validate its buffers.
    """

    count = 0


version_counter = VersionCounter()


class _NodeDescriptor:
    """A non-data descriptor, so Python calls it only for a tensor that lacks the attribute `node`."""

    def __get__(self, tensor: Tensor | None, owner: type) -> Any:
        return self if tensor is None else _call_as_reader(_resolve_node, tensor)


class StateMixin:
    node: Any = _NodeDescriptor()
    writable_copies: Any = None  # a `WritableCopies`, while the user holds an array from `.data`
    state_buffer: Any = None  # where compiled code keeps the value
    pre_update_hook: Any = None  # can reject an update, as that of a model in eval mode
    is_buffer = False  # see nn/buffers.py
    temporary_for: Any = None  # the buffer that gets this tensor's value when a module call returns

    def read(self) -> Array:
        """The private array, for read-only use. Compiled code cannot give it, so this aborts a trace."""
        if context.tracer:
            context.tracer.on_read(self)
        value: Array = self.node.value
        return value

    @property
    def data(self: Any) -> Array:
        """The values as a NumPy array. Writing to it, or assigning it, changes the tensor."""
        tracer = context.tracer
        array: Array = tracer.get_data(self) if tracer else get_writable_array(_make_writable_copy, self)
        return array

    @data.setter
    def data(self: Any, value: Any) -> None:
        # In `.data -= step`, `value` is the writable copy, which then needs no comparison with the node.
        is_own_copy = (
            (copies := self.writable_copies) and value is not None and value is get_writable_copy(self)
        )
        node = copies.node if is_own_copy else self.node
        _require_leaf(node, "was assigned to")
        if context.differentiating and context.grad_enabled and getattr(value, "requires_grad", False):
            raise RuntimeError(
                "assigning to .data cuts the graph, so the derivative would be zero. To differentiate with "
                "respect to other weights, use functional_call. If a cut is intended, assign .detach()."
            )
        if self.pre_update_hook:
            self.pre_update_hook.check_update()
        if is_own_copy:
            set_node(self, node)
        assign(self, value if isinstance(value, StateMixin) else np.array(as_numeric_array(value)))

    @property
    def requires_grad(self: Any) -> bool:
        is_current = self.state_buffer is None or is_value_in_python(self)  # `node` would copy the value
        return bool((self.node if is_current else self.state_buffer).requires_grad)

    @requires_grad.setter
    def requires_grad(self: Any, requires_grad: bool) -> None:
        old = self.node
        if requires_grad == old.requires_grad:
            return
        _require_leaf(old, "had requires_grad switched off")
        if requires_grad and old.value.dtype.kind != "f":
            raise TypeError(f"Tensor: requires_grad=True needs a float dtype, got {old.value.dtype}.")
        leaf = make_leaf(self, np.array(old.value), bool(requires_grad), old.name)
        if context.tracer:
            context.tracer.on_requires_grad_change(self, leaf)
        set_node(self, leaf)
        self.is_parameter = True
        version_counter.count += 1

    @property
    def name(self) -> str | None:
        name: str | None = self.node.name
        return name

    @name.setter
    def name(self, name: str | None) -> None:
        self.node.name = name


def _require_leaf(node: Node, action: str) -> None:
    if node.requires_grad and (node.op or node.owner is None):
        subject = f"the result of {node.op.name}" if node.op else "the argument of a differentiated function"
        raise RuntimeError(
            f"{subject} {action}, which would make its gradient wrong. "
            "Compute a new tensor, for example with np.where, or call .detach() first. "
            + SCALED_PARAMETER_HINT
        )


# Reading


def _call_as_reader(function: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    return call_with_lock(((tensor,), ()), call_with_lock, relocation_mutex, function, tensor)


def _resolve_node(tensor: Tensor) -> Node:
    """The current value of a tensor that may lack the attribute `node`. Requires `relocation_mutex`."""
    node: Node | None = vars(tensor).get("node")
    if node is not None:
        return node
    copies: WritableCopies | None = tensor.writable_copies
    if copies is None:
        fetched: Node = tensor.state_buffer.fetch(tensor)
        return fetched
    for thread, copy in list(copies.by_thread.items()):
        is_unreferenced = copy.is_unreferenced()  # first, or a write could follow the comparison
        if copy.is_modified():
            node = copies.node
            _require_leaf(node, "was changed through .data")
            if tensor.pre_update_hook:
                tensor.pre_update_hook.check_update()
            copies.node = make_leaf(tensor, copy.merge_into(node.value), node.requires_grad, node.name)
        if is_unreferenced:
            del copies.by_thread[thread]
    if not copies.by_thread:
        tensor.node, tensor.writable_copies = copies.node, None
    return copies.node


def is_value_in_python(tensor: Tensor) -> bool:
    """False while the value is only in a `StateBuffer`."""
    return tensor.writable_copies is not None or "node" in vars(tensor)


def peek_value(tensor: Tensor) -> Array:
    """The tensor's value, not copied out of its `StateBuffer`. It is valid until the next step."""
    value: Array = tensor.node.value if is_value_in_python(tensor) else tensor.state_buffer.peek()
    return value


def fetch_grad(tensor: Tensor) -> Any:
    if tensor.state_buffer is not None and tensor.stored_grad is tensor.state_buffer.gradient is not None:
        tensor.stored_grad = tensor.stored_grad.peek().copy()
        version_counter.count += 1
    elif isinstance(tensor.stored_grad, SparseGradient):
        store_grad(tensor, np.ascontiguousarray(make_quiet_context().run(tensor.stored_grad.materialize)))
    return tensor.stored_grad


def read_grad(tensor: Tensor) -> Any:
    """`.grad` for read-only use. It bypasses any tracer."""
    return _call_as_reader(fetch_grad, tensor)


# Writing


def store_grad(tensor: Tensor, gradient: Any) -> None:
    tensor.stored_grad = gradient
    if gradient is None:
        tensor.stale_for = None
    if tensor.state_buffer is not None:
        version_counter.count += 1


def make_leaf(tensor: Tensor, value: Array, requires_grad: bool, name: str | None) -> Node:
    leaf = tensor._node_type(value)
    leaf.requires_grad, leaf.owner, leaf.name = requires_grad, weakref.ref(tensor), name
    return leaf


def set_node(tensor: Tensor, node: Node) -> None:
    """Make `node` the tensor's value. Writes to an earlier array from `.data` no longer change the tensor."""
    call_with_write_lock((tensor,), _set_node, tensor, node)


def _set_node(tensor: Tensor, node: Node) -> None:
    tensor.node = node
    if tensor.writable_copies is not None:
        tensor.writable_copies = None
    if tensor.state_buffer is not None:
        version_counter.count += 1


def assign(tensor: Tensor, value: Value, by: object = None) -> None:
    """Give `tensor` a new value of its shape and dtype. It takes ownership of `value` if that is an array.

    The old node's `replaced_by` refers to `by`, so that an optimiser detects a graph from before its step.
    """
    old = tensor.node
    if isinstance(value, StateMixin):
        value = value.astype(old.value.dtype)  # type: ignore[attr-defined]
        # It may be a view of the user's data, which can change.
        array = np.array(value.node.value, copy=not (context.tracer and context.tracer.is_abstract))
    else:
        array = np.asarray(value, old.value.dtype)
    if array.shape != old.value.shape:
        raise ValueError(f"a tensor of shape {old.value.shape} cannot take values of shape {array.shape}.")
    value_id = context.tracer and context.tracer.on_assign(tensor, tensor._as_tensor(value), by)
    replace_values([tensor], [array], by)
    if context.tracer:
        context.tracer.bind_value(tensor.node, value_id)


def replace_values(tensors: list[Tensor], arrays: list[Array], by: object = None) -> None:
    """`assign`, for arrays that are known to have the tensors' shapes and dtypes."""
    write_set = current.thread.write_set
    if write_set is not None and len(threads) == 1:  # the common case in an eager step
        write_set.update(tensors)
        if len(threads) == 1:  # a thread that starts after this check sees the write set
            return _replace_nodes(tensors, arrays, by)
    call_with_write_lock(tensors, _replace_nodes, tensors, arrays, by)


def _replace_nodes(tensors: list[Tensor], arrays: list[Array], by: object) -> None:
    journal, replaced_by = context.journal, None if by is None else weakref.ref(by)
    for tensor, array in zip(tensors, arrays, strict=True):
        old, leaf = tensor.node, tensor._node_type(array)  # `make_leaf` inlined
        leaf.requires_grad, leaf.owner, leaf.name = old.requires_grad, weakref.ref(tensor), old.name
        if journal is not None and tensor not in journal:
            journal[tensor] = old
        if tensor.writable_copies is None and tensor.state_buffer is None:
            tensor.node = leaf
        else:
            _set_node(tensor, leaf)
        old.replaced_by = replaced_by


# The writable copies that `.data` returns. Writes to them are detected by comparison.


class WritableCopy:
    def __init__(self, array: Array, baseline: Array) -> None:
        self.array = array  # the copy, which the user may write to
        self.baseline = baseline  # the values of `array` at the last comparison

    def get_reference_count(self) -> int:
        return sys.getrefcount(self.array)

    def is_unreferenced(self) -> bool:
        """Whether the user holds neither the array nor a view of it."""
        return self.get_reference_count() <= _MIN_REFERENCE_COUNT

    def is_modified(self) -> bool:
        return self.array.tobytes() != self.baseline.tobytes()

    def merge_into(self, value: Array) -> Array:
        """`value` with the elements that the user has written since the last comparison."""
        baseline, self.baseline = self.baseline, self.array.copy()
        if baseline is value:
            return self.baseline
        raw_dtype = f"V{value.itemsize}"  # another thread has written to its own copy meanwhile
        return np.where(self.baseline.view(raw_dtype) != baseline.view(raw_dtype), self.baseline, value)


_MIN_REFERENCE_COUNT = WritableCopy(np.empty(0), np.empty(0)).get_reference_count()


class WritableCopies:
    """Each thread has its own copy, so that none sees another's partial in-place update."""

    def __init__(self, node: Node, by_thread: dict[ThreadState, WritableCopy]) -> None:
        self.node = node  # the tensor's value at the last comparison
        self.by_thread = by_thread


def get_writable_array(get_array: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """`get_array(tensor)`, locked. The result is writable, so in a transaction the call counts as a write."""
    if current.thread.write_set is None:
        return _call_as_reader(get_array, tensor)
    return call_with_write_lock((tensor,), get_array, tensor)


def _make_writable_copy(tensor: Tensor) -> Array:
    node, thread = _resolve_node(tensor), current.thread
    if context.journal is not None and not node.op:
        context.journal.setdefault(tensor, node)
    if (copies := tensor.writable_copies) is None:
        copies = WritableCopies(node, {})
    if (copy := copies.by_thread.get(thread)) is None:
        copy = copies.by_thread[thread] = WritableCopy(node.value.copy(), node.value)
    elif copy.baseline is not node.value:
        copy.array[...] = copy.baseline = node.value
    tensor.writable_copies = copies
    vars(tensor).pop("node", None)
    version_counter.count += tensor.state_buffer is not None
    array: Array = copy.array
    return array


def get_writable_copy(tensor: Tensor) -> Array | None:
    """The array that `.data` returned to this thread, while writes to it still change `tensor`."""
    copy = (copies := tensor.writable_copies) and copies.by_thread.get(current.thread)
    return copy.array if copy else None


def restore_writable_copy(tensor: Tensor, array: Array) -> None:
    """Make writes to `array`, which equals the value of `tensor`, change the tensor again."""
    node = tensor.node
    tensor.writable_copies = WritableCopies(node, {current.thread: WritableCopy(array, node.value)})
    del tensor.node
