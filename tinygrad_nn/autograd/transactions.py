"""Saving and restoring tensor state, so that a step is atomic and isolated from other threads."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from .arrays import Array
from .context import context
from .core import Node, Tensor, wrap
from .lock_table import ThreadState
from .locks import Mutex, acquire_lock, call_with_lock, call_with_write_lock, current
from .state import (
    assign,
    get_writable_copy,
    make_leaf,
    peek_value,
    read_grad,
    restore_writable_copy,
    set_node,
)


def apply_uninterrupted[Item](function: Callable[[Item], None], items: Iterable[Item]) -> None:
    """Call the idempotent `function` on each item. An exception from a signal handler is raised afterwards.

    An item is retried after an exception. A second failure, other than KeyboardInterrupt, is a real error.
    """
    stack, failed_index = list(items), None
    interruption: BaseException | None = None
    while stack:
        try:
            while stack:
                function(stack[-1])
                del stack[-1]
        except KeyboardInterrupt as error:
            interruption = error
        except BaseException as error:
            if failed_index == len(stack):
                raise
            interruption, failed_index = error, len(stack)
    if interruption is not None:
        raise interruption


def restore_nodes(nodes: dict[Tensor, Node]) -> None:
    """Point each tensor at its earlier node. A KeyboardInterrupt is deferred until all are restored."""
    call_with_write_lock(list(nodes), apply_uninterrupted, _restore_node, nodes.items())


def _restore_node(entry: tuple[Tensor, Node]) -> None:
    tensor, node = entry
    storage = vars(tensor).get("node") or (
        tensor.writable_copies.node if tensor.writable_copies else tensor.state_buffer
    )
    if storage.requires_grad != node.requires_grad:  # freezing is not undone
        node = make_leaf(tensor, node.value, storage.requires_grad, node.name)
    node.replaced_by = None
    set_node(tensor, node)


class TensorState:
    """All that a call can change in one tensor: an entry of `Snapshot(full_state=True)`."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.node = tensor, tensor.node
        self.replaced_by, self.is_parameter = self.node.replaced_by, tensor.is_parameter
        self.writable_copy, self.grad = get_writable_copy(tensor), read_grad(tensor)
        self.grad_values = self.grad.copy() if isinstance(self.grad, np.ndarray) else None
        self.stale_for, self.pre_update_hook = tensor.stale_for, tensor.pre_update_hook
        self._write_set = current.thread.write_set

    @property
    def is_written(self) -> bool:
        """False for a tensor outside the transaction's write set, which another thread may have updated."""
        return self._write_set is None or self.tensor in self._write_set

    def restore(self) -> None:
        tensor = self.tensor
        set_node(tensor, self.node)
        self.node.replaced_by, tensor.is_parameter = self.replaced_by, self.is_parameter
        if self.writable_copy is not None:
            _copy_if_writable(self.writable_copy, self.node.value)
            restore_writable_copy(tensor, self.writable_copy)
        if self.grad_values is not None:
            _copy_if_writable(self.grad, self.grad_values)
        tensor.grad = self.grad
        tensor.stale_for, tensor.pre_update_hook = self.stale_for, self.pre_update_hook


def _copy_if_writable(target: Array, source: Array) -> None:
    if target.flags.writeable:
        target[...] = source


class Snapshot:
    """The state of `tensors` at one time, which `restore` reinstates any number of times.

    By default it copies only their values, and leaves a value that is in a `StateBuffer` there. With
    `full_state` it keeps a `TensorState` for each, so that `restore` undoes every effect of a call.
    """

    def __init__(self, tensors: Iterable[Tensor] = (), *, full_state: bool = False) -> None:
        self.full_state = full_state
        self.values: dict[Tensor, Array] = {}
        self.states: list[TensorState] = []
        tensors = list(tensors)
        call_with_lock((tensors, ()), self.add, *tensors)

    def add(self, *tensors: Tensor) -> None:
        if self.full_state:
            self.states += map(TensorState, tensors)
        else:
            self.values |= {tensor: peek_value(tensor).copy() for tensor in tensors}

    def restore(self, others: dict[Tensor, Node] | None = None) -> None:
        """Restore all atomically. A tensor that is only in the journal `others` gets its node from there."""
        leaves = {t: make_leaf(t, value, t.requires_grad, t.name) for t, value in self.values.items()}
        restore_nodes((others or {}) | leaves)
        written = [state for state in self.states if state.is_written]
        call_with_write_lock(
            [state.tensor for state in written], apply_uninterrupted, TensorState.restore, written
        )


class transaction:
    """Undoes every assignment in a `with` block that raises `undo_on`, or with `rollback` in any case.

    The block gets the journal, which maps each assigned tensor to its earlier node. A tensor that the block
    writes stays locked against other threads until the outermost transaction ends.
    """

    def __init__(self, undo_on: type[BaseException] = BaseException, rollback: bool = False) -> None:
        self.undo_on, self.rollback = undo_on, rollback

    def __enter__(self) -> dict[Tensor, Node]:
        self.journal: dict[Tensor, Node] = {}
        thread = self.thread = current.thread
        self.outer_locks, self.outer_write_set = thread.locks, thread.write_set
        if self.outer_write_set is None:
            write_set: set[Tensor] = set()
            acquire_lock(((), write_set))
            thread.write_set = write_set
            # Not `__del__`: Python discards a signal handler's exception in any finaliser that runs.
            thread.open_transaction = weakref.ref(self, partial(_release_abandoned, thread, write_set))
        self.outer_journal, context.journal = context.journal, self.journal
        return self.journal

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        try:
            outer_journal = context.journal = self.outer_journal
            if self.rollback or isinstance(error, self.undo_on):
                restore_nodes(self.journal)
            elif outer_journal:
                for tensor in self.journal.keys() - outer_journal.keys():
                    outer_journal[tensor] = self.journal[tensor]
            elif outer_journal is not None:
                outer_journal.update(self.journal)
        finally:
            self.thread.locks, self.thread.write_set = self.outer_locks, self.outer_write_set
            if self.outer_write_set is None:
                self.thread.open_transaction = None


def _release_abandoned(thread: ThreadState, write_set: set[Tensor], dead_reference: object) -> None:
    """A KeyboardInterrupt before the first line of `__exit__` must not leave tensors locked."""
    if thread.write_set is write_set:
        thread.write_set = None
        thread.locks = tuple(x for x in thread.locks if isinstance(x, Mutex) or x[1] is not write_set)


@contextmanager
def override_nodes(nodes: dict[Tensor, Node]) -> Iterator[None]:
    """Point each tensor at its entry of `nodes` in a `with` block, and discard assignments to it there."""
    originals = {tensor: (tensor.node, tensor.writable_copies) for tensor in nodes}
    with transaction() as journal:  # keeps the tensors locked until they are restored
        try:
            for tensor, node in nodes.items():
                set_node(tensor, node)
            yield
            for tensor, node in nodes.items():
                if context.tracer and tensor.node is not node:  # the trace must discard the assignment too
                    set_node(tensor, originals[tensor][0])
                    assign(tensor, wrap(tensor.node))
        finally:
            for tensor, (node, writable_copies) in originals.items():
                journal.pop(tensor, None)
                set_node(tensor, node)
                if writable_copies is not None:  # an array from `.data` stays tied to the tensor
                    tensor.writable_copies = writable_copies
                    del tensor.node
