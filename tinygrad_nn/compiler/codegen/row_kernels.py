"""The kernels of a row-sparse update: find the distinct rows, sum their gradients, save and write them.

They share one int64 array, the row set: `capacity` row indices, their count, a base, and a hash table that
maps a row to its slot among those indices. The count includes padding up to a multiple of `ROW_ALIGNMENT`. An
entry holds base + slot, so each step empties the hash table by raising the base.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ...ops.rows import ROW_ALIGNMENT
from ..memory import DType, KernelContext, get_padded_bytes
from ..undo_log import get_log_offsets
from .elementwise import emit_cast
from .ir_builder import INT64, IntOperand, IRBuilder, Pointer, Vector
from .map_kernel import PREFETCH_ROWS
from .sparse_kernel import CsrReader

_HASH_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64  # 2**64 / the golden ratio, as an int64
_MIN_ENTRIES_PER_SLOT = 4


class RowSet(NamedTuple):
    capacity: int
    length: int  # the table's row count

    @property
    def hash_bits(self) -> int:
        return min(_MIN_ENTRIES_PER_SLOT * self.capacity, self.length).bit_length()

    @property
    def word_count(self) -> int:
        return self.capacity + 2 + (1 << self.hash_bits)

    def get_count_pointer(self, index: Pointer) -> Pointer:
        return index.offset_by(self.capacity)

    def get_base_pointer(self, index: Pointer) -> Pointer:
        return index.offset_by(self.capacity + 1)

    def emit_lookup(self, index: Pointer, base: Vector, row: Vector) -> tuple[Pointer, Vector]:
        """The entry for `row`, found by linear probing, and its slot, which is negative if `row` is new."""
        builder, entries = index.builder, index.offset_by(self.capacity + 2)
        if 1 << self.hash_bits >= self.length:  # each row has its own entry
            entry = entries.offset_by(row.extract_lane(0))
            return entry, entry.load(1) - base
        start = (row * _HASH_MULTIPLIER).emit_binary("lshr", 64 - self.hash_bits)
        first, label = start.extract_lane(0), f"found{len(builder.lines)}"
        with builder.emit_loop(first, 2**62) as position:
            wrapped = builder.emit_integer_op("and", position, (1 << self.hash_bits) - 1)
            entry = entries.offset_by(wrapped)
            slot = entry.load(1) - base
            stored_row = index.offset_by(slot.call_intrinsic("smax", 0).extract_lane(0)).load(1)
            is_done = slot.compare("lt", 0) | stored_row.compare("eq", row)
            builder.write(f"br i1 {is_done.extract_lane(0)}, label %{label}, label %{label}.next")
            builder.start_block(f"{label}.next")
        builder.write("unreachable")
        builder.start_block(label)
        return entry, slot


@contextmanager
def _loop_over_entries(
    builder: IRBuilder, source: list[Pointer], stride: int, length: int
) -> Iterator[tuple[IntOperand, Vector, Vector | None]]:
    """Yield each entry's sample, its row index clamped to < `length`, and its value if `source` is CSR."""

    def load_row_index(pointer: Pointer) -> Vector:
        return emit_cast(pointer.load(1), INT64).call_intrinsic("umin", length - 1)

    reader = CsrReader(builder, *source) if len(source) > 1 else None
    with builder.emit_loop(0, builder.load_word("%call", 0)) as sample:
        if reader is None:
            yield sample, load_row_index(source[0].offset_by(sample, stride)), None
            return
        begin, end = reader.load_bounds(sample)
        with builder.emit_if(builder.icmp("slt", begin, end)), builder.emit_loop(begin, end) as entry:
            yield (
                sample,
                load_row_index(reader.columns.offset_by(entry)),
                reader.values.offset_by(entry).load(1),
            )


def _iter_vectors(builder: IRBuilder, width: int, lanes: int) -> Iterator[tuple[IntOperand, int]]:
    """The offset and the lane count of each vector that covers a row of `width` elements."""
    start = width - width % lanes
    if start:
        with builder.emit_loop(0, start, lanes) as offset:
            yield offset, lanes
    while lanes := lanes // 2:
        if width - start >= lanes:
            yield start, lanes
            start += lanes


class UniqueRowsKernel(NamedTuple):
    """Operands: an index vector or the four of a CSR table; the row set."""

    dtypes: tuple[DType, ...]
    rows: RowSet
    source_stride: int

    def emit(self, builder: IRBuilder) -> None:
        *source, index = builder.load_operands(self.dtypes)
        count_pointer, base_pointer = self.rows.get_count_pointer(index), self.rows.get_base_pointer(index)
        count_pointer.store(builder.make_constant(0, INT64, 1))
        base_pointer.store(base := base_pointer.load(1) + self.rows.capacity)
        with _loop_over_entries(builder, source, self.source_stride, self.rows.length) as (_, row, _):
            (entry, slot), count = self.rows.emit_lookup(index, base, row), count_pointer.load(1)
            is_new = slot.compare("lt", 0)
            slot = is_new.select(count, slot)
            entry.store(base + slot)
            index.offset_by(slot.extract_lane(0)).store(row)
            count_pointer.store(is_new.select(count + 1, count))
        count = count_pointer.load(1)
        padded_count = (count.call_intrinsic("smax", 1) + (ROW_ALIGNMENT - 1)) & -ROW_ALIGNMENT
        count_pointer.store(padded_count)
        start, end = count.extract_lane(0), padded_count.extract_lane(0)
        with builder.emit_if(builder.icmp("slt", start, end)), builder.emit_loop(start, end) as padding:
            index.offset_by(padding).store(builder.make_constant(self.rows.length, INT64, 1))


class SumRowsKernel(NamedTuple):
    """Operands: those of `UniqueRowsKernel`; a gradient (samples, width); the totals (capacity, width)."""

    dtypes: tuple[DType, ...]
    rows: RowSet
    source_stride: int
    width: int
    lanes: int
    gradient_strides: tuple[int, ...]

    def emit(self, builder: IRBuilder) -> None:
        *source, index, gradient, totals = builder.load_operands(self.dtypes)
        count, base = self.rows.get_count_pointer(index), self.rows.get_base_pointer(index).load(1)
        sample_stride, stride = self.gradient_strides
        with builder.emit_loop(0, builder.mul(count.load_index(), self.width), self.lanes) as offset:
            totals.offset_by(offset).store(builder.make_constant(0, totals.dtype, self.lanes))
        entries = _loop_over_entries(builder, source, self.source_stride, self.rows.length)
        with entries as (sample, row, value):
            _, slot = self.rows.emit_lookup(index, base, row)
            total = totals.offset_by(slot.extract_lane(0), self.width)
            term, factor = gradient.offset_by(sample, sample_stride), value and emit_cast(value, totals.dtype)
            for offset, lanes in _iter_vectors(builder, self.width, self.lanes):
                vector = term.offset_by(offset, stride).load(lanes, stride)
                if factor:
                    vector = vector * factor.shuffle([0] * lanes)
                total.offset_by(offset).store(total.offset_by(offset).load(lanes) + vector)


class WriteRowsKernel(NamedTuple):
    """Operands: the row set; the new rows (capacity, width); the table. A failed check disables it."""

    dtypes: tuple[DType, ...]
    rows: RowSet
    width: int
    lanes: int
    table_strides: tuple[int, ...]

    def emit(self, builder: IRBuilder) -> None:
        index, new_rows, table = builder.load_operands(self.dtypes)
        row_stride, stride = self.table_strides
        first, last = builder.partition_range(self.rows.get_count_pointer(index).load_index(), ROW_ALIGNMENT)
        failed = builder.make_pointer(builder.load_context(KernelContext.FAILED), INT64).load_index()
        with (
            builder.emit_if(builder.icmp("eq", failed, 0)),
            builder.emit_if(builder.icmp("slt", first, last)),
            builder.emit_loop(first, last) as slot,
        ):
            row = index.offset_by(slot).load_index()
            with builder.emit_if(builder.icmp("ult", row, self.rows.length)):
                source, destination = new_rows.offset_by(slot, self.width), table.offset_by(row, row_stride)
                later_index = index.offset_by(slot).offset_by(PREFETCH_ROWS).load_index()
                later_row = table.offset_by(later_index, row_stride)
                for offset, lanes in _iter_vectors(builder, self.width, self.lanes):
                    later_row.offset_by(offset, stride).prefetch()
                    destination.offset_by(offset, stride).store(source.offset_by(offset).load(lanes), stride)


class SaveRowsKernel(NamedTuple):
    """Operands: the row set; the table. If the table has an `UndoLog`, appends the rows that it lacks."""

    write: WriteRowsKernel  # the kernel that replaces those rows

    def emit(self, builder: IRBuilder) -> None:
        dtypes, rows, width, max_lanes, (row_stride, stride) = self.write
        index, table = builder.load_operands(dtypes[:2])
        length, dtype = rows.length, table.dtype
        log = builder.load_word(table.name, get_padded_bytes(length * width, dtype) // 8)
        with builder.emit_if(builder.icmp("ne", log, 0)):
            offsets, count_pointer = get_log_offsets(length), builder.make_pointer(log, INT64)
            indices = builder.make_pointer(builder.add(log, offsets.indices), INT64)
            flags = builder.make_pointer(builder.add(log, offsets.flags), np.dtype(np.int8))
            saved_rows = builder.make_pointer(builder.add(log, offsets.rows), dtype)
            with builder.emit_loop(0, rows.get_count_pointer(index).load_index()) as slot:
                row = index.offset_by(slot).load_index()
                flags.offset_by(index.offset_by(slot).offset_by(PREFETCH_ROWS).load_index()).prefetch()
                with (
                    builder.emit_if(builder.icmp("ult", row, length)),
                    builder.emit_if(builder.icmp("eq", flags.offset_by(row).load_index(), 0)),
                ):
                    count = count_pointer.load_index()
                    source, destination = (
                        table.offset_by(row, row_stride),
                        saved_rows.offset_by(count, width),
                    )
                    for offset, lanes in _iter_vectors(builder, width, max_lanes):
                        destination.offset_by(PREFETCH_ROWS, width).offset_by(offset).prefetch()
                        destination.offset_by(offset).store(
                            source.offset_by(offset, stride).load(lanes, stride)
                        )
                    indices.offset_by(count).store(builder.make_index_vector(row))
                    flags.offset_by(row).store(builder.make_constant(1, flags.dtype, 1))
                    count_pointer.store(builder.make_index_vector(builder.add(count, 1)))
