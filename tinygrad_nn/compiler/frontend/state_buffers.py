"""The memory of tensors that compiled code uses. All compiled functions share one `StateBuffer` per tensor.

A value is copied out only when Python reads the tensor, and copied in only if Python has changed it.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ...autograd.context import context
from ...autograd.core import Node, Tensor
from ...autograd.locks import call_with_lock, current
from ...autograd.sparse_gradient import SparseGradient
from ...autograd.state import (
    fetch_grad,
    get_writable_copy,
    is_value_in_python,
    make_leaf,
    relocation_mutex,
    version_counter,
)
from ...introspection import is_from_signal_handler
from ...ir.trace import Trace
from ...ops.rows import write_rows
from ..backend import DoubleBuffer
from ..undo_log import UndoLog
from .capture import CapturedGraph
from .tracer import is_valid_gradient

type DetachedNode = tuple[Tensor, Node, Any, Any]  # (tensor, node, writable_copies, node.replaced_by)


class StateBuffer:
    def __init__(self, template: Node, is_column_major: bool = False) -> None:
        self.buffer = DoubleBuffer(template.value.shape, template.value.dtype, is_column_major)
        self.peek = self.buffer.current  # returns a view, which the step after next overwrites
        self.node: Node | None = None  # the node that Python has for the current value, if any
        self.requires_grad, self.name = template.requires_grad, template.name
        self.gradient: StateBuffer | None = None
        self.write_count: int | None = 0  # writes by Python, or None once compiled code may write too
        self.undo_log = UndoLog(self.buffer)

    def make_checkpoint(self, tensor: Tensor, axis: int | None) -> Node:
        """The node of `tensor`. If updates along `axis` are in place, its value is not copied out."""
        if axis is None or is_value_in_python(tensor):
            return tensor.node
        version_counter.count += 1  # so that every other graph calls `prepare_update` before its next launch
        node = make_leaf(tensor, self.peek(), self.requires_grad, self.name)
        self.undo_log.begin_checkpoint(node, axis)
        return node

    def write(self, values: Any) -> None:
        self.undo_log.end_checkpoint()
        self.peek()[...] = values
        if self.write_count is not None:
            self.write_count += 1

    def fetch(self, tensor: Tensor) -> Node:
        """Copy the value out to a new node of `tensor`."""
        version_counter.count += 1
        tensor.node = self.node = make_leaf(tensor, self.peek().copy("K"), self.requires_grad, self.name)
        return self.node

    def load_value(self, tensor: Tensor) -> None:
        """Copy the value of `tensor` in, if Python has changed it."""
        if is_value_in_python(tensor):
            node = tensor.node
            self.requires_grad, self.name = node.requires_grad, node.name
            if node is not self.node:
                self.write(node.value)
                self.node = node


def find_column_major(trace: Trace) -> frozenset[int]:
    """The tensors that are stored in column-major order, or will be because `trace` updates their columns."""
    updates = {index: trace.ops[value_id] for index, value_id in trace.updates.items()}
    preferred = {index for index, op in updates.items() if op.primitive is write_rows and op.param("axis")}
    return frozenset(
        index
        for index, tensor in enumerate(trace.tensors)
        if (tensor.state_buffer.buffer.is_column_major if tensor.state_buffer else index in preferred)
    )


def _ensure_state_buffer(tensor: Tensor, is_column_major: bool = False) -> StateBuffer:
    if tensor.state_buffer is None:
        tensor.state_buffer = StateBuffer(tensor.node, is_column_major)
    state_buffer: StateBuffer = tensor.state_buffer
    return state_buffer


def _ensure_gradient_buffer(tensor: Tensor) -> StateBuffer:
    state_buffer = _ensure_state_buffer(tensor)
    state_buffer.gradient = state_buffer.gradient or StateBuffer(tensor.node)
    return state_buffer.gradient


class StateBindings:
    """The state buffers of one graph, and their synchronisation with Python before and after a launch."""

    def __init__(self, graph: CapturedGraph, in_place_axes: dict[int, int]) -> None:
        trace, owners = graph.trace, graph.grad_owners
        self._in_place_axes = {trace.tensors[index]: axis for index, axis in in_place_axes.items()}
        self._graph = graph
        self.changes_state = bool(trace.updates or graph.grads_after)
        self._read_tensors = [tensor for tensor in trace.tensors if tensor not in owners]
        replaced_by = {tensor: weakref.ref(writer) for tensor, writer in graph.replaced_by.items()}
        updated = [trace.tensors[index] for index in trace.updates]
        self._updates = [(tensor, replaced_by.get(tensor)) for tensor in updated if tensor not in owners]
        self._grads_before, self._grads_after = graph.grads_before, graph.grads_after
        self._grads_written = {owners[tensor] for tensor in updated if tensor in owners}
        write_set = frozenset([owners.get(tensor, tensor) for tensor in updated] + list(graph.grads_after))
        read = [owners.get(tensor, tensor) for tensor in trace.tensors]
        read += [tensor for tensor, _ in graph.requires_grad]
        self.lock = (frozenset([*read, *graph.grads_before]), write_set)
        self.state_buffers = self._call_as_reader(self._create_buffers)
        # No synchronisation is needed while `version_counter` and the open journal equal these.
        self.synced_version, self.journal = -1, context.journal

    def _call_as_reader[Result](self, function: Callable[[], Result]) -> Result:
        result: Result = call_with_lock((self.lock[0], ()), call_with_lock, relocation_mutex, function)
        return result

    def _create_buffers(self) -> list[StateBuffer]:
        trace, owners = self._graph.trace, self._graph.grad_owners
        column_major = find_column_major(trace)
        state_buffers = [
            _ensure_gradient_buffer(owners[tensor])
            if tensor in owners
            else _ensure_state_buffer(tensor, index in column_major)
            for index, tensor in enumerate(trace.tensors)
        ]
        for tensor in (*self._grads_before, *self._grads_after):
            _ensure_state_buffer(tensor)  # so that a change of its `.grad` increments `version_counter`
        for index in trace.updates:
            state_buffers[index].write_count = None
        return state_buffers

    def load_state(self) -> bool:
        """Copy in what Python has changed. Returns whether the tensors are in the state that was traced."""
        try:
            return self._call_as_reader(self._load_changes)
        except RuntimeError as error:  # a rejected write to `.data`, which raises only if the call reads it
            if is_from_signal_handler(error):
                raise
            return False

    def _load_changes(self) -> bool:
        version = version_counter.count
        for tensor, requires_grad in self._graph.requires_grad:
            storage = tensor.node if is_value_in_python(tensor) else tensor.state_buffer
            if storage.requires_grad != requires_grad:
                return False
        for tensor in self._read_tensors:
            tensor.state_buffer.load_value(tensor)
        for tensor, expected in self._grads_before.items():
            grad = (
                fetch_grad(tensor) if isinstance(tensor.stored_grad, SparseGradient) else tensor.stored_grad
            )
            if (grad is not None, tensor.stale_for) != expected:
                return False
            if grad is not None and grad is not (gradient_buffer := tensor.state_buffer.gradient):
                if not is_valid_gradient(grad, gradient_buffer.peek().shape):
                    return False
                gradient_buffer.write(grad)
        if not self.changes_state:
            self._mark_synced(version)
        return True

    def writes_to_held_array(self) -> bool:
        """Whether the function writes in place to an array that the user holds. Only Python can do that."""
        graph = self._graph
        if any(get_writable_copy(tensor) is not None for tensor in graph.data_in_place):
            return True  # `load_state` has released every unreferenced writable copy
        arrays = [t.stored_grad for t in graph.grads_in_place if isinstance(t.stored_grad, np.ndarray)]
        if not arrays:
            return False
        baseline = np.empty(0)  # one reference outside `arrays`, like a `.grad` that only its tensor holds
        arrays.append(baseline)
        *reference_counts, baseline_count = map(sys.getrefcount, arrays)
        return max(reference_counts) > baseline_count

    def detach_nodes(self) -> list[DetachedNode]:
        """Leave each value that the launch updates only in its buffer. `reattach_nodes` reverses this."""
        detached, journal = [], context.journal
        if (write_set := current.thread.write_set) is not None:
            write_set.update(self.lock[1])
        for tensor, replaced_by in self._updates:
            tensor.state_buffer.undo_log.prepare_update(axis := self._in_place_axes.get(tensor))
            if journal is not None and tensor not in journal:
                journal[tensor] = tensor.state_buffer.make_checkpoint(tensor, axis)
            if (node := tensor.state_buffer.node) is not None:
                detached.append((tensor, node, tensor.writable_copies, node.replaced_by))
                vars(tensor).pop("node", None)
                tensor.writable_copies = tensor.state_buffer.node = None
                node.replaced_by = replaced_by
        return detached

    def reattach_nodes(self, detached: list[DetachedNode]) -> None:
        """For a launch that completed no step."""
        version_counter.count += 1
        for tensor, node, writable_copies, replaced_by in detached:
            node.replaced_by, tensor.state_buffer.node = replaced_by, node
            tensor.writable_copies = writable_copies
            if writable_copies is None:
                tensor.node = node

    def commit_step(self, version: int) -> None:
        """For a launch that completed a step. `version` is `version_counter.count` before the launch."""
        if version_counter.count != version:  # a callback may have read a tensor, and cached its old value
            for tensor, _ in self._updates:
                node = tensor.state_buffer.node
                if node is not None and vars(tensor).get("node") is node:
                    del tensor.node
                    tensor.state_buffer.node = None
            version = -1
        for tensor, (has_grad, stale_for) in self._grads_after.items():
            if tensor in self._grads_written:
                grad = tensor.state_buffer.gradient
            else:
                grad = self._graph.sparse_grads.get(tensor, tensor.stored_grad) if has_grad else None
            if grad is not tensor.stored_grad or tensor.stale_for != stale_for:
                tensor.stored_grad, tensor.stale_for = grad, stale_for
                version_counter.count += 1
        self._mark_synced(version)

    def _mark_synced(self, version: int) -> None:
        # A write to an array that the user holds does not increment `version_counter`.
        if not any(tensor.writable_copies for tensor in self._read_tensors) and not any(
            tensor.stored_grad is not None and tensor.stored_grad is not tensor.state_buffer.gradient
            for tensor in self._grads_before
        ):
            self.synced_version, self.journal = version, context.journal
