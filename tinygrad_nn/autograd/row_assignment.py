"""Assigning some rows of a tensor, in time proportional to their number.

Nodes stay immutable. The new node takes over the old node's array, and the overwritten rows go to an undo
log. If a graph or a rollback reads the old node later, its value is rebuilt from that log.
"""

import sys
import weakref
from typing import Any

import numpy as np

from .arrays import Array
from .core import Node, Tensor
from .locks import call_with_write_lock
from .state import replace_values

_RECORD_OVERHEAD_BYTES = 1024  # the Python objects of one undo record, rounded up


def view_rows(table: Array, axis: int) -> Array:
    """The matrix `table`, transposed if necessary so that `axis` indexes its rows."""
    return table.T if axis else table


class _Storage:
    """The array that consecutive nodes share."""

    def __init__(self, array: Array, axis: int) -> None:
        self.array, self.axis = array, axis
        self.logged_bytes = 0  # since the record `checkpoint`
        self.checkpoint: weakref.ref[_UndoRecord] | None = None

    def get_reference_count(self) -> int:
        return sys.getrefcount(self.array)

    def has_long_log(self) -> bool:
        """Whether an old node keeps alive more undo records than a copy of `array` would take."""
        if self.logged_bytes > self.array.nbytes and self.checkpoint and self.checkpoint() is None:
            self.logged_bytes, self.checkpoint = 0, None
        return self.logged_bytes > self.array.nbytes


_MIN_REFERENCE_COUNT = _Storage(np.empty(0), 0).get_reference_count()


class _UndoRecord:
    """One for each node of a storage. `change` is None until the next node overwrites some rows."""

    def __init__(self, storage: _Storage) -> None:
        self.storage = storage
        self.change: tuple[Array, Array, _UndoRecord] | None = None  # (index, old rows, the next record)


class _RebuiltValue:
    """A non-data descriptor, so Python calls it only for a node that lacks the attribute `value`."""

    def __get__(self, node: Node, owner: type) -> Array:
        attributes = vars(node)
        if (record := attributes.get("undo_record")) is not None:
            # Copy before reading the log: another thread logs rows before it overwrites them.
            storage, value, changes = record.storage, record.storage.array.copy("K"), []
            while record.change:
                changes.append(record.change)
                record = record.change[2]
            for index, rows, _ in reversed(changes):
                view_rows(value, storage.axis)[index] = rows
            attributes.setdefault("value", value)
            attributes.pop("undo_record", None)
        return node.value


class _SupersededNode(Node):
    value: Any = _RebuiltValue()


def assign_rows(tensor: Tensor, index: Array, rows: Array, axis: int, by: object = None) -> None:
    """Like `assign`, for only the positions `index` along `axis` of a matrix."""
    call_with_write_lock((tensor,), _assign_rows, tensor, index, rows, axis, by)


def _assign_rows(tensor: Tensor, index: Array, rows: Array, axis: int, by: object) -> None:
    old = tensor.node
    if record := _release_array(old, axis):
        storage = record.storage
        new_record, old_rows = _UndoRecord(storage), view_rows(storage.array, axis)[index]
        record.change = index, old_rows, new_record
        storage.logged_bytes += index.nbytes + old_rows.nbytes + _RECORD_OVERHEAD_BYTES
        storage.checkpoint = storage.checkpoint or weakref.ref(record)
    else:
        storage = _Storage(old.value.copy("F" if axis else "C"), axis)  # each row is contiguous
        new_record = _UndoRecord(storage)
    view_rows(storage.array, axis)[index] = rows
    replace_values([tensor], [storage.array], by)
    vars(tensor.node)["undo_record"] = new_record


def _release_array(node: Node, axis: int) -> _UndoRecord | None:
    """Detach the array of `node` and return its record, unless anything else can read that array."""
    record: _UndoRecord | None = vars(node).get("undo_record")
    if record is None or vars(node).get("value") is not record.storage.array:
        return None
    if record.storage.axis != axis or record.storage.has_long_log():
        return None
    node.__class__ = _SupersededNode
    del node.value  # first, or another thread could take a reference after the count
    if record.storage.get_reference_count() == _MIN_REFERENCE_COUNT:
        return record
    node.value = record.storage.array
    return None
