"""The transpose kernel: copies between row-major data and a tile, where samples are contiguous."""

from contextlib import ExitStack
from typing import NamedTuple

from ..memory import DType, KernelContext
from .elementwise import emit_cast
from .ir_builder import INT64, IntOperand, IRBuilder, Pointer, Vector, concatenate_vectors


class TransposeKernel(NamedTuple):
    """Operand 0 is the rows, with strides in bytes as in any NumPy array. Operand 1 is the tile."""

    to_tile: bool
    row_indexing: str  # through the batch's "order", or from the start of the "batch" or the "tile"
    row_dtype: DType
    tile_dtype: DType
    lanes: int
    row_stride: IntOperand
    loops: tuple[tuple[IntOperand, ...], ...]  # over features: (length, stride in a row, stride in the tile)
    width: int  # features copied together
    scalar_count: int
    untiled_sample_count: IntOperand | None = None  # set if operand 1 is untiled; a multiple of `lanes`

    def emit(self, builder: IRBuilder) -> None:
        base, tile = builder.load_operands([self.row_dtype, self.tile_dtype], self.scalar_count)
        if self.untiled_sample_count is not None:
            return self._emit_transpose(
                builder, base, tile, 0, self.untiled_sample_count, self.untiled_sample_count
            )
        first: IntOperand = 0
        if self.to_tile and self.row_indexing == "batch" and self.row_stride == self.row_dtype.itemsize:
            first = self._copy_full_vectors(builder, base, tile)
        padded_sample_count = builder.load_context(KernelContext.PADDED_SAMPLE_COUNT)
        with builder.emit_if(builder.icmp("slt", first, padded_sample_count)):
            self._emit_transpose(
                builder,
                base,
                tile,
                first,
                builder.load_context(KernelContext.SAMPLE_COUNT),
                padded_sample_count,
            )

    def _copy_full_vectors(self, builder: IRBuilder, base: Pointer, tile: Pointer) -> IntOperand:
        """Column-major data already has a tile's layout. Returns the number of samples copied."""
        count = builder.emit_integer_op("and", builder.load_context(KernelContext.SAMPLE_COUNT), -self.lanes)
        base = base.offset_by(builder.load_context(KernelContext.TILE_START))
        with ExitStack() as stack:
            stack.enter_context(builder.emit_if(builder.icmp("sgt", count, 0)))
            for length, row_stride, tile_stride in self.loops:
                index = stack.enter_context(builder.emit_loop(0, length))
                base, tile = base.offset_by_bytes(index, row_stride), tile.offset_by(index, tile_stride)
            sample = stack.enter_context(builder.emit_loop(0, count, self.lanes))
            tile.offset_by(sample).store(emit_cast(base.offset_by(sample).load(self.lanes), self.tile_dtype))
        return count

    def _emit_transpose(
        self,
        builder: IRBuilder,
        base: Pointer,
        tile: Pointer,
        first: IntOperand,
        sample_count: IntOperand,
        end: IntOperand,
    ) -> None:
        last = builder.sub(sample_count, 1)
        start = 0 if self.row_indexing == "tile" else builder.load_context(KernelContext.TILE_START)
        order = builder.make_pointer(builder.load_context(KernelContext.ORDER), INT64)
        (*outer, (length, row_feature_stride, feature_stride)), width = self.loops, self.width
        with ExitStack() as stack:
            sample = stack.enter_context(builder.emit_loop(first, end, self.lanes))
            rows, tile = [], tile.offset_by(sample)
            for lane in range(self.lanes):
                row = builder.add(builder.smin(builder.add(sample, lane), last), start)
                rows.append(
                    base.offset_by_bytes(
                        order.offset_by(row).load_index() if self.row_indexing == "order" else row,
                        self.row_stride,
                    )
                )
            offset: IntOperand = 0
            for count, row_stride, tile_stride in outer:
                index = stack.enter_context(builder.emit_loop(0, count))
                offset = builder.add(offset, builder.mul(index, row_stride))
                tile = tile.offset_by(index, tile_stride)
            index = stack.enter_context(builder.emit_loop(0, length, width))
            index = builder.smin(index, builder.sub(length, width)) if width > 1 else index
            offset = builder.add(offset, builder.mul(index, row_feature_stride))
            tile = tile.offset_by(index, feature_stride)
            self._copy_block(
                [row.offset_by_bytes(offset) for row in rows],
                [tile.offset_by(k, feature_stride) for k in range(width)],
            )

    def _copy_block(self, rows: list[Pointer], features: list[Pointer]) -> None:
        width = len(features)
        if self.to_tile:
            joined = [
                emit_cast(concatenate_vectors([row.load(width) for row in rows[k::width]]), self.tile_dtype)
                for k in range(width)
            ]
            for feature, vector in zip(features, _transpose_vectors(joined), strict=True):
                feature.store(vector)
        else:
            vectors = _transpose_vectors([feature.load(self.lanes) for feature in features])
            for lane, row in enumerate(rows):
                first = lane - lane % width
                row.store(vectors[lane % width].shuffle(range(first, first + width)))


def _transpose_vectors(vectors: list[Vector]) -> list[Vector]:
    """Transpose each n-by-n block of the n `vectors`, by interleaving halves."""
    width, lanes = len(vectors), vectors[0].lanes
    half = width // 2
    low = [base + k + side for base in range(0, lanes, width) for k in range(half) for side in (0, lanes)]
    high = [lane_index + half for lane_index in low]
    for _ in range(width.bit_length() - 1):
        vectors = [
            vectors[k].shuffle(indices, vectors[k + half]) for k in range(half) for indices in (low, high)
        ]
    return vectors
