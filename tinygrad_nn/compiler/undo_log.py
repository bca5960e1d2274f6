"""The undo log of a table that compiled code updates in place: the old value of each row that it changed."""

import weakref
from typing import Any, NamedTuple

import numpy as np

from ..autograd.arrays import Array
from ..autograd.core import Node
from ..autograd.row_assignment import view_rows
from .memory import (
    CACHE_LINE_BYTES,
    DoubleBuffer,
    allocate_aligned,
    get_address,
    make_array_view,
    round_up,
)


class LogOffsets(NamedTuple):
    """In bytes. The word at offset 0 counts the saved rows."""

    indices: int  # an int64 for each saved row
    flags: int  # an int8 for each row of the table: whether it has been saved
    rows: int


def get_log_offsets(row_count: int) -> LogOffsets:
    return LogOffsets(8, 8 + 8 * row_count, round_up(8 + 9 * row_count, CACHE_LINE_BYTES))


class _SavedRows:
    """The memory of a log, to which `SaveRowsKernel` appends each row before its first update."""

    def __init__(self, table: Array, axis: int) -> None:
        rows, self.axis = view_rows(table, axis), axis
        offsets = get_log_offsets(len(rows))
        self.memory = memory = allocate_aligned(offsets.rows + table.nbytes)
        self._count = make_array_view(memory, 0, (), np.dtype(np.int64))
        self._indices = make_array_view(memory, offsets.indices, (len(rows),), np.dtype(np.int64))
        self._flags = make_array_view(memory, offsets.flags, (len(rows),), np.dtype(np.int8))
        self._rows = make_array_view(memory, offsets.rows, rows.shape, rows.dtype)

    def clear(self) -> None:
        self._flags[self._indices[: self._count]] = 0
        self._count[...] = 0

    def rebuild_table(self, table: Array) -> Array:
        """A copy of `table` with the saved rows restored."""
        table, count = table.copy("K"), int(self._count)
        view_rows(table, self.axis)[self._indices[:count]] = self._rows[:count]
        return table


class _CheckpointValue:
    """A non-data descriptor, so Python calls it only for a node that lacks the attribute `value`."""

    def __get__(self, node: Node, owner: type) -> Any:
        saved_rows, table = vars(node)["undo_source"]
        # If another thread has read the value first and then changed the table, its result is kept.
        return vars(node).setdefault("value", saved_rows.rebuild_table(table))


class _CheckpointNode(Node):
    value: Any = _CheckpointValue()


class UndoLog:
    """Keeps one earlier value of `buffer`, the checkpoint, as a node that is copied only if it is read."""

    def __init__(self, buffer: DoubleBuffer) -> None:
        self._buffer = buffer
        self._saved_rows: _SavedRows | None = None  # reused, since new memory costs page faults
        self._checkpoint: weakref.ref[Node] | None = None

    def begin_checkpoint(self, node: Node, axis: int) -> None:
        """Keep `node`, whose value is the buffer's current copy, unchanged by row updates along `axis`."""
        self.end_checkpoint()
        if self._saved_rows is None or self._saved_rows.axis != axis:
            self._saved_rows = _SavedRows(node.value, axis)
        self._saved_rows.clear()
        node.__class__ = _CheckpointNode
        vars(node)["undo_source"] = self._saved_rows, vars(node).pop("value")
        self._checkpoint = weakref.ref(node)
        self._buffer.set_log_address(get_address(self._saved_rows.memory))

    def end_checkpoint(self) -> None:
        """Must precede every write to the buffer that the log does not record."""
        if self._checkpoint:
            if (node := self._checkpoint()) is not None:
                node.value = node.value  # rebuilds it while the log is valid
            self._buffer.set_log_address(0)
            self._checkpoint = None

    def prepare_update(self, axis: int | None) -> None:
        """Before compiled code updates rows along `axis` in place, or with None the whole table."""
        saved_rows = self._saved_rows
        if saved_rows and self._checkpoint and (self._checkpoint() is None or axis != saved_rows.axis):
            self.end_checkpoint()
