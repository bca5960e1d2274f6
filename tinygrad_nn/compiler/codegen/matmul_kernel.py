"""The product kernel: register-blocked C = Σ A · B, for dense layers, convolutions and their gradients."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, reduce
from typing import NamedTuple

from ...autograd.core import add
from ..memory import DType, KernelContext, StoreMode
from .ir_builder import IntOperand, IRBuilder, Pointer, Vector
from .summation import SumBlocking, accumulate_tile, emit_blocked_loop

_SHUFFLE_BYTES = 16  # shuffles are cheap within a 128-bit lane
_PREFETCH_DISTANCE = 12


class Loop(NamedTuple):
    length: int | None  # None: the samples of the tile
    strides: tuple[int, ...]  # of A, B and C
    is_vectorized: bool = False  # consecutive iterations are the lanes of a vector
    unroll: int = 1  # scalars or vectors per register block

    def get_trip_count(self, lanes: int, tile_size: int) -> int:
        """The number of scalars or vectors that the loop covers."""
        return math.ceil((self.length or tile_size) / (lanes if self.is_vectorized else 1))


class KernelLoop(NamedTuple):
    """A `Loop` as the kernel sees it. The length and strides may be scalar arguments."""

    length: IntOperand | None
    strides: tuple[IntOperand, ...]
    is_vectorized: bool
    unroll: int
    tail_length: int  # of a vector loop: the element count of a shorter last block, or 0
    overlaps: bool  # the last block overlaps the previous one, which avoids emitting tail code


class Panel(NamedTuple):
    """Each block of the outermost loop first packs its part of `factor` into a fourth, contiguous operand."""

    factor: int
    stride: IntOperand  # of the reduction loop in `factor`; the `KernelLoop` has the panel's stride


class ProductKernel(NamedTuple):
    dtype: DType
    lanes: int
    free_loops: tuple[KernelLoop, ...]  # the loops over C, outermost first
    reduction_loops: tuple[KernelLoop, ...]
    store_mode: StoreMode
    blocking: SumBlocking | None  # of a long sum
    compensation_offset: int  # of C, as in `Buffer`
    panel: Panel | None
    scalar_count: int

    def emit(self, builder: IRBuilder) -> None:
        _ProductEmitter(self, builder).emit()


class _Extent(NamedTuple):
    """The range of one free loop that the current block covers."""

    loop: KernelLoop
    offsets: range
    overlap: IntOperand = 0  # the number of leading offsets that the previous block has stored
    tail_lanes: int | None = None  # of a short last vector


def _advance_pointers(pointers: list[Pointer], index: IntOperand, loop: KernelLoop) -> list[Pointer]:
    return [pointer.offset_by(index, stride) for pointer, stride in zip(pointers, loop.strides, strict=True)]


class _ProductEmitter:
    def __init__(self, kernel: ProductKernel, builder: IRBuilder) -> None:
        self.kernel, self.builder = kernel, builder
        self.sample_count = builder.load_context(KernelContext.SAMPLE_COUNT)
        self.padded_sample_count = builder.load_context(KernelContext.PADDED_SAMPLE_COUNT)
        self.vector_loop = next(
            (loop for loop in kernel.free_loops + kernel.reduction_loops if loop.is_vectorized), None
        )

    def emit(self) -> None:
        pointers = self.builder.load_operands(
            [self.kernel.dtype] * (4 if self.kernel.panel else 3), self.kernel.scalar_count
        )
        self.panel_buffer = pointers[-1]
        self._emit_free_loops(0, pointers[:3], [])

    def _pack_panel(self, pointers: list[Pointer], panel: Panel) -> list[Pointer]:
        (loop,), width = self.kernel.reduction_loops, self.kernel.free_loops[0].unroll
        assert loop.length
        with self.builder.emit_loop(0, loop.length) as index:
            self.panel_buffer.offset_by(index, width).store(
                pointers[panel.factor].offset_by(index, panel.stride).load(width)
            )
        return [self.panel_buffer if k == panel.factor else pointer for k, pointer in enumerate(pointers)]

    def _emit_free_loops(self, depth: int, pointers: list[Pointer], block: list[_Extent]) -> None:
        if depth == 1 and self.kernel.panel:
            pointers = self._pack_panel(pointers, self.kernel.panel)
        if depth == len(self.kernel.free_loops):
            return self._emit_block(pointers, block)
        for start, extent in self._iter_blocks(self.kernel.free_loops[depth]):
            self._emit_free_loops(
                depth + 1, _advance_pointers(pointers, start, extent.loop), [*block, extent]
            )

    def _iter_blocks(self, loop: KernelLoop) -> Iterator[tuple[IntOperand, _Extent]]:
        builder, unit = self.builder, self.kernel.lanes if loop.is_vectorized else 1
        step = unit * loop.unroll
        full = _Extent(loop, range(0, step, unit))
        length = loop.length or self.padded_sample_count
        if (end := builder.sub(length, loop.tail_length) if loop.tail_length else length) != 0:
            with builder.emit_loop(0, end, step) as index:
                if loop.overlaps and not loop.tail_length:
                    start = builder.smin(index, builder.sub(length, step))
                    yield start, full._replace(overlap=builder.sub(index, start))
                else:
                    yield index, full
        if loop.tail_length:
            overlap = builder.emit_integer_op("and", builder.sub(0, length), unit - 1) if loop.overlaps else 0
            yield (
                end,
                _Extent(loop, range(0, loop.tail_length, unit), overlap, loop.tail_length % unit or None),
            )

    def _get_offsets(self, elements: list[tuple[int, ...]], block: list[_Extent]) -> list[list[IntOperand]]:
        """The offset of each of `elements` in each operand. Equal offsets share an SSA name."""

        @cache
        def sum_offsets(*terms: tuple[int, IntOperand]) -> IntOperand:
            products = [self.builder.mul(k, stride) for k, stride in terms]
            return reduce(self.builder.add, products) if products else 0

        def get_offset(element: tuple[int, ...], operand: int) -> IntOperand:
            terms = [(k, extent.loop.strides[operand]) for k, extent in zip(element, block, strict=True)]
            return sum_offsets(*[term for term in terms if 0 not in term])

        return [[get_offset(element, operand) for operand in range(3)] for element in elements]

    def _emit_block(self, pointers: list[Pointer], block: list[_Extent]) -> None:
        kernel = self.kernel
        # The longer axis is outermost, so only the shorter one's operands must stay in registers.
        block = sorted(block, key=lambda extent: -len(extent.offsets))
        elements = list(itertools.product(*[extent.offsets for extent in block]))
        offsets = self._get_offsets(elements, block)
        accumulators = [self.builder.make_constant(0, kernel.dtype, kernel.lanes) for _ in elements]
        if kernel.blocking:
            accumulators *= 2  # followed by the compensation terms
        self._emit_reduction_loops(0, pointers, offsets, accumulators, None)
        results = dict(zip(elements, accumulators, strict=False))
        is_horizontal = self.vector_loop in kernel.reduction_loops
        # Horizontal sums that are adjacent in C are computed together.
        run_axis = next(
            (k for k, extent in enumerate(block) if is_horizontal and extent.loop.strides[2] == 1), None
        )
        width = 1
        if run_axis is not None and kernel.lanes * kernel.dtype.itemsize >= _SHUFFLE_BYTES:
            width = _SHUFFLE_BYTES // kernel.dtype.itemsize
        for (element, accumulator), (_, _, offset) in zip(results.items(), offsets, strict=True):
            if run_axis is not None and element[run_axis] % width:
                continue
            if run_axis is not None:
                run = [
                    (*element[:run_axis], k, *element[run_axis + 1 :])
                    for k in block[run_axis].offsets[element[run_axis] : element[run_axis] + width]
                ]
                accumulator = _sum_horizontally([results[other] for other in run], width)
            elif is_horizontal:
                accumulator = _sum_horizontally([accumulator], 1)
            for k, extent in zip(element, block, strict=True):
                if extent.tail_lanes and k == extent.offsets[-1]:
                    accumulator = accumulator.shuffle(range(extent.tail_lanes))
            self._emit_store(accumulator, pointers[2].offset_by(offset), element, block, run_axis)

    def _emit_store(
        self,
        accumulator: Vector,
        destination: Pointer,
        element: tuple[int, ...],
        block: list[_Extent],
        run_axis: int | None,
    ) -> None:
        kernel, builder = self.kernel, self.builder
        if kernel.store_mode is StoreMode.PLAIN:
            return destination.store(accumulator)
        is_first_write = kernel.store_mode is StoreMode.PARTIAL
        for pointer, old, new in accumulate_tile(
            accumulator, destination, add, is_first_write, kernel.compensation_offset
        ):
            value = new
            # An overlapping last block must not accumulate into the same elements twice.
            for axis, (k, extent) in enumerate(zip(element, block, strict=True)):
                if extent.overlap == 0 or (extent.loop.is_vectorized and k):
                    continue
                if axis == run_axis or extent.loop.is_vectorized:
                    is_stored = builder.make_lane_mask(builder.sub(extent.overlap, k), new.lanes, new.dtype)
                    value = is_stored.select(old, value)
                else:
                    value = old.select_uniform(builder.icmp("slt", k, extent.overlap), value)
            pointer.store(value)

    def _emit_reduction_loops(
        self,
        depth: int,
        pointers: list[Pointer],
        offsets: list[list[IntOperand]],
        accumulators: list[Vector],
        mask: Vector | None,
    ) -> None:
        kernel, builder = self.kernel, self.builder
        if depth == len(kernel.reduction_loops):
            return self._emit_multiply_adds(pointers, offsets, accumulators, mask)
        loop = kernel.reduction_loops[depth]
        length, step = loop.length or self.sample_count, kernel.lanes if loop.is_vectorized else 1
        full = (
            length // step * step
            if isinstance(length, int)
            else builder.emit_integer_op("and", length, -step)
        )
        if full != 0:
            with ExitStack() as stack:
                if step > 1 and loop.length is None:
                    stack.enter_context(builder.emit_if(builder.icmp("sgt", full, 0), accumulators))
                if kernel.blocking and kernel.blocking.loop == depth:
                    is_sum = [True] * len(offsets)
                    blocking = emit_blocked_loop(
                        builder, (0, full, step), kernel.blocking.trip_count, accumulators, is_sum
                    )
                    index, inner = stack.enter_context(blocking)
                else:
                    index = stack.enter_context(builder.emit_loop(0, full, step, accumulators))
                    inner = accumulators
                self._emit_prefetch(_advance_pointers(pointers, index, loop), loop)
                self._emit_reduction_loops(
                    depth + 1, _advance_pointers(pointers, index, loop), offsets, inner, mask
                )
        if step > 1 and full != length:
            with builder.emit_if(builder.icmp("slt", full, length), accumulators):
                mask = builder.make_lane_mask(builder.sub(length, full), step, kernel.dtype)
                self._emit_reduction_loops(
                    depth + 1, _advance_pointers(pointers, full, loop), offsets, accumulators, mask
                )

    def _emit_prefetch(self, pointers: list[Pointer], loop: KernelLoop) -> None:
        """Prefetch vectors with a runtime stride, which the hardware prefetcher predicts badly."""
        if self.vector_loop is None or loop.is_vectorized:
            return
        for pointer, stride, lane_stride in zip(
            pointers, loop.strides, self.vector_loop.strides, strict=True
        ):
            if lane_stride and isinstance(stride, str):
                pointer.offset_by(_PREFETCH_DISTANCE, stride).prefetch()

    def _emit_multiply_adds(
        self,
        pointers: list[Pointer],
        offsets: list[list[IntOperand]],
        accumulators: list[Vector],
        mask: Vector | None,
    ) -> None:
        loaded: dict[tuple[int, IntOperand], Vector] = {}
        for slot, element in enumerate(offsets):
            for operand in (0, 1):
                if (operand, element[operand]) not in loaded:
                    stride = 1 if self.vector_loop and self.vector_loop.strides[operand] else 0
                    value = pointers[operand].offset_by(element[operand]).load(self.kernel.lanes, stride)
                    loaded[operand, element[operand]] = mask.select(value, 0) if mask else value
            a, b, accumulator = loaded[0, element[0]], loaded[1, element[1]], accumulators[slot]
            accumulators[slot] = (
                a.call_intrinsic("fmuladd", b, accumulator) if a.dtype.kind == "f" else a * b + accumulator
            )


def _sum_horizontally(vectors: list[Vector], width: int) -> Vector:
    """A vector of the horizontal sums of `vectors`. Shuffles stay within groups of `width` lanes."""
    count, lanes = len(vectors), vectors[0].lanes
    vectors = vectors + vectors[-1:] * (width - count)
    evens = [
        base + start + k
        for base in range(0, lanes, width)
        for start in (0, lanes)
        for k in range(0, width, 2)
    ]
    odds = [lane_index + 1 for lane_index in evens]
    while len(vectors) > 1:
        vectors = [
            a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    accumulator = vectors[0]
    while (half := accumulator.lanes // 2) >= width:
        accumulator = accumulator.shuffle(range(half)) + accumulator.shuffle(range(half, 2 * half))
    return accumulator.shuffle(range(count))
