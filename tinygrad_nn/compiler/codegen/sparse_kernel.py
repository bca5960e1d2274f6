"""The product of a batch of CSR rows with a matrix, and that matrix's gradient."""

from typing import NamedTuple

from ..memory import CACHE_LINE_BYTES, DType, KernelContext
from .elementwise import emit_cast
from .ir_builder import INT64, IntOperand, IRBuilder, Pointer
from .map_kernel import PREFETCH_ROWS


class CsrReader:
    """Reads the batch's rows of a CSR table, whose entry count is passed as the address `count`."""

    def __init__(
        self, builder: IRBuilder, values: Pointer, columns: Pointer, starts: Pointer, count: Pointer
    ) -> None:
        self.builder, self.values, self.columns, self._starts = builder, values, columns, starts
        self._entry_count = builder.emit_value(f"ptrtoint ptr {count.name} to i64")
        self._order = builder.make_pointer(builder.load_context(KernelContext.ORDER), INT64)

    def load_bounds(self, sample: IntOperand) -> list[IntOperand]:
        """The range of the sample's entries. The user's arrays are not validated, so it is clamped."""
        start = self._starts.offset_by(self._order.offset_by(sample).load_index())
        return [self.builder.umin(start.offset_by(k).load_index(), self._entry_count) for k in (0, 1)]


class SparseKernel(NamedTuple):
    """Operands: the four of `CsrReader`; a matrix (outputs, columns); and a result (batch, outputs).

    Tasks partition the outputs, so no two write to the same address, except that the last vector of a
    forward product may recompute part of the previous one.
    """

    is_backward: bool  # accumulate the matrix's gradient instead of computing the result
    dtypes: tuple[DType, ...]
    lanes: int
    matrix_shape: tuple[int, ...]
    matrix_strides: tuple[int, ...]
    result_strides: tuple[int, ...]

    def emit(self, builder: IRBuilder) -> None:
        *csr, matrix, result = builder.load_operands(self.dtypes)
        reader = CsrReader(builder, *csr)
        batch_size = builder.load_word("%call", 0)
        (output_count, width), (lane_stride, column_stride) = self.matrix_shape, self.matrix_strides
        first, last = builder.partition_range(output_count, self.lanes)
        with (
            builder.emit_if(builder.icmp("slt", first, last)),
            builder.emit_loop(first, last, self.lanes) as start,
            builder.emit_loop(0, batch_size) as row,
        ):
            output = builder.smin(start, output_count - self.lanes)
            begin, end = reader.load_bounds(row)
            result_pointer = result.offset_by(row, self.result_strides[0]).offset_by(
                output, self.result_strides[1]
            )
            zero = builder.make_constant(0, result.dtype, self.lanes)
            accumulator = [
                result_pointer.load(self.lanes, self.result_strides[1]) if self.is_backward else zero
            ]
            with (
                builder.emit_if(builder.icmp("slt", begin, end), accumulator),
                builder.emit_loop(begin, end, 1, accumulator) as entry,
            ):
                column = builder.umin(reader.columns.offset_by(entry).load_index(), width - 1)
                value = emit_cast(reader.values.offset_by(entry).load(1), result.dtype).shuffle(
                    [0] * self.lanes
                )
                if lane_stride == 1:  # a later column's weights are contiguous, and probably not in cache
                    later_entry = builder.umin(builder.add(entry, PREFETCH_ROWS), builder.sub(end, 1))
                    later = matrix.offset_by(output).offset_by(
                        reader.columns.offset_by(later_entry).load_index(), column_stride
                    )
                    for offset in range(0, self.lanes, CACHE_LINE_BYTES // matrix.dtype.itemsize):
                        later.offset_by(offset).prefetch()
                weight_pointer = matrix.offset_by(output, lane_stride).offset_by(column, column_stride)
                weights = weight_pointer.load(self.lanes, lane_stride)
                if self.is_backward:
                    weight_pointer.store(weights + value * accumulator[0], lane_stride)
                else:
                    accumulator[0] = accumulator[0] + value * weights
            if not self.is_backward:
                result_pointer.store(accumulator[0], self.result_strides[1])
