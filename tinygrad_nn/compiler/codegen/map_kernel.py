"""A fused loop nest: elementwise ops, with the stores, reductions and checks that follow them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ...autograd import core
from ...autograd.core import Primitive
from ...ir.trace import REQUIRE, REQUIRE_FINITE
from ...ops import elementwise
from ..memory import MAX_LANES, DType, KernelContext, StoreMode
from ..passes.primitives import COMBINERS, LITERAL, LOAD, MULTIPLY_ADD
from .elementwise import ELEMENTWISE_EMITTERS, emit_cast
from .ir_builder import IntOperand, IRBuilder, Pointer, Vector
from .summation import SumBlocking, accumulate_tile, emit_blocked_loop

REDUCTIONS = tuple(COMBINERS.values())
PREFETCH_ROWS = 16  # how far ahead a lookup or a row-sparse update loads rows, which are scattered in memory
_MIN_PREFETCHED_SIZE = 2**20  # elements. A smaller table stays in cache.


class Indirection(NamedTuple):
    """An additional offset of index · `stride`, where the index is loaded from `operand`."""

    operand: int
    stride: int
    length: int


class Operand(NamedTuple):
    dtype: DType
    strides: tuple[int, ...]  # one for each loop
    lookup: Indirection | None
    compensation_offset: int  # as in `Buffer`


class Instruction(NamedTuple):
    primitive: Primitive
    dtype: DType
    arguments: tuple[Any, ...]  # instruction ids; an operand index for LOAD; bytes for LITERAL


class Output(NamedTuple):
    action: StoreMode | Primitive  # a store mode, a check, or one of REDUCTIONS
    value: int
    operand: int | None
    is_first_write: bool = True  # of a batch reduction: a task's first tile overwrites


class DynamicLoop(NamedTuple):
    """A loop whose length is its argument times a row count, which is loaded from `operand`."""

    loop: int
    operand: int
    is_partitioned: bool  # tasks partition this outer loop


class MapKernel(NamedTuple):
    loop_count: int  # the lengths are the call's `ScalarArguments`, outermost first
    vector_loop: int
    first_reduced: int  # the index of the outermost reduction loop
    lanes: int
    # The vector loop's range: a "tile", the "full" count, or this task's "partition" of it. With "rows" it is
    # full, and tasks partition the outermost loop.
    extent: str
    operands: tuple[Operand, ...]
    body: tuple[Instruction, ...]
    outputs: tuple[Output, ...]
    blocking: SumBlocking | None  # of long sums; loops are indexed from `first_reduced`
    overlaps_tail: bool  # the last vector is moved back to end at the loop's end
    is_single_vector: bool  # every tile is one vector, so the vector loop needs no code
    dynamic_loop: DynamicLoop | None = None
    # If the nest is a loop's whole body, each operand's offset per step. The step count is the last scalar.
    step_strides: tuple[int, ...] = ()

    def emit(self, builder: IRBuilder) -> None:
        _MapEmitter(self, builder).emit()


def is_float_sum(output: Output, body: tuple[Instruction, ...]) -> bool:
    return output.action is core.add and body[output.value].dtype.kind == "f"


class _MapEmitter:
    def __init__(self, kernel: MapKernel, builder: IRBuilder) -> None:
        self.kernel, self.builder = kernel, builder
        self.values: dict[int, Vector] = {}
        self.reductions = [output for output in kernel.outputs if output.action in REDUCTIONS]
        self.accumulators: list[Vector] = []
        # If no lane is padding, finiteness checks accumulate across the loops and are tested once at the end.
        defers_checks = kernel.extent != "tile" and kernel.loop_count > 1 and not self.reductions
        self.deferred_checks = [
            output for output in kernel.outputs if defers_checks and output.action is REQUIRE_FINITE
        ]
        self.powers: dict[int, tuple[Vector, Vector]] = {}  # by base: the first exponent and its result
        # Loop-invariant code motion: each instruction is emitted at its minimum depth. 0 is outside all
        # loops.
        self.depths: list[int] = []
        for primitive, _, arguments in kernel.body:
            if primitive is LITERAL:
                self.depths.append(0)
            elif primitive is LOAD:
                self.depths.append(self._get_operand_depth(arguments[0]))
            else:
                self.depths.append(max(self.depths[k] for k in arguments))

    def _get_operand_depth(self, operand: int) -> int:
        _, strides, lookup, _ = self.kernel.operands[operand]
        depth = max((k + 1 for k, stride in enumerate(strides) if stride), default=0)
        return max(depth, self._get_operand_depth(lookup.operand)) if lookup else depth

    def emit(self) -> None:
        kernel, builder = self.kernel, self.builder
        scalar_count = kernel.loop_count + bool(kernel.step_strides)
        pointers = builder.load_operands([operand.dtype for operand in kernel.operands], scalar_count)
        if not kernel.step_strides:
            return self._emit_nest(pointers)
        with builder.emit_loop(0, f"%n{kernel.loop_count}") as step:
            pairs = zip(pointers, kernel.step_strides, strict=True)
            self._emit_nest([pointer.offset_by(step, stride) for pointer, stride in pairs])

    def _emit_nest(self, pointers: list[Pointer]) -> None:
        kernel, builder = self.kernel, self.builder
        self.outer_bounds: list[tuple[IntOperand, IntOperand]] = [
            (0, f"%n{k}") for k in range(kernel.loop_count)
        ]
        self.start: IntOperand = 0
        self.end: IntOperand = (
            builder.load_context(KernelContext.PADDED_SAMPLE_COUNT)
            if kernel.extent == "tile"
            else builder.load_word("%call", 0)
        )
        is_nonempty = "true"
        if kernel.extent == "rows":
            self.outer_bounds[0] = builder.partition_range("%n0", 1)
            is_nonempty = builder.icmp("slt", *self.outer_bounds[0])
        if dynamic := kernel.dynamic_loop:
            length = builder.mul(f"%n{dynamic.loop}", pointers[dynamic.operand].load_index())
            bounds = builder.partition_range(length, MAX_LANES) if dynamic.is_partitioned else (0, length)
            self.outer_bounds[dynamic.loop], is_nonempty = bounds, builder.icmp("slt", *bounds)
            if dynamic.loop == kernel.vector_loop:
                self.end = length
        self.valid_end = (
            builder.load_context(KernelContext.SAMPLE_COUNT) if kernel.extent == "tile" else self.end
        )
        reduces_batch = kernel.extent == "tile" and kernel.vector_loop >= kernel.first_reduced
        reduced_dtypes = [kernel.body[output.value].dtype for output in self.reductions if reduces_batch]
        self.masks = {dtype: builder.get_tile_mask(dtype) for dtype in reduced_dtypes if dtype.kind == "f"}
        if kernel.extent == "partition":
            self.start, self.end = builder.partition_range(self.end, MAX_LANES)
        with builder.emit_if(
            builder.emit_value(f"and i1 {is_nonempty}, {builder.icmp('slt', self.start, self.end)}")
        ):
            self.accumulators = [
                builder.make_constant(0, kernel.body[output.value].dtype, kernel.lanes)
                for output in self.deferred_checks
            ]
            self._emit_level(0, pointers, 0)
            for probe in self.accumulators:
                builder.fail_if(probe.compare("ne", probe).any())

    def _emit_level(self, depth: int, pointers: list[Pointer], position: IntOperand) -> None:
        kernel = self.kernel
        for instruction_id, instruction in enumerate(kernel.body):
            if self.depths[instruction_id] == depth:
                self.values[instruction_id] = self._emit_instruction(instruction, pointers)
        if depth == kernel.loop_count:
            return self._emit_outputs(pointers, position)
        if depth == kernel.first_reduced:
            self.accumulators = [self._get_identity(output) for output in self.reductions]
            if kernel.blocking:
                # Compensation terms.
                self.accumulators += [accumulator.coerce(0) for accumulator in self.accumulators]
        with self._emit_loop(depth) as loop_index:
            index = self._clamp_tail_index(loop_index) if depth == kernel.vector_loop else loop_index
            inner = [
                p.offset_by(index, operand.strides[depth])
                for p, operand in zip(pointers, kernel.operands, strict=True)
            ]
            self._emit_level(depth + 1, inner, index if depth == kernel.vector_loop else position)
        if depth == kernel.first_reduced:
            for output, accumulator in zip(self.reductions, self.accumulators, strict=False):
                self._finish_reduction(output, accumulator, pointers)
            self.accumulators = []

    def _clamp_tail_index(self, index: IntOperand) -> IntOperand:
        if not self.kernel.overlaps_tail:
            return index
        start = self.builder.smin(index, self.builder.sub(self.end, self.kernel.lanes))
        self.overlap = self.builder.sub(index, start)
        return start

    @contextmanager
    def _emit_loop(self, depth: int) -> Iterator[IntOperand]:
        kernel, builder, carried = self.kernel, self.builder, self.accumulators
        is_vector = depth == kernel.vector_loop
        bounds = (self.start, self.end, kernel.lanes) if is_vector else (*self.outer_bounds[depth], 1)
        if is_vector and kernel.is_single_vector:
            bounds = (0, kernel.lanes, kernel.lanes)
        if kernel.blocking and depth == kernel.first_reduced + kernel.blocking.loop:
            is_sum = [is_float_sum(output, kernel.body) for output in self.reductions]
            with emit_blocked_loop(builder, bounds, kernel.blocking.trip_count, carried, is_sum) as (
                index,
                self.accumulators,
            ):
                yield index
        else:
            with builder.emit_loop(*bounds, carried) as index:
                yield index
        self.accumulators = carried

    def _get_address(self, operand: int | None, pointers: list[Pointer]) -> tuple[Pointer, int]:
        """The address of the vector of `operand`, and the stride between its lanes."""
        assert operand is not None
        _, strides, lookup, _ = self.kernel.operands[operand]
        pointer = pointers[operand]
        if lookup:  # clamp: an out-of-range index fails its check only later
            index = self.builder.umin(pointers[lookup.operand].load_index(), lookup.length - 1)
            pointer = pointer.offset_by(index, lookup.stride)
        return pointer, strides[self.kernel.vector_loop]

    def _emit_instruction(self, instruction: Instruction, pointers: list[Pointer]) -> Vector:
        primitive, dtype, arguments = instruction
        if primitive is LITERAL:
            return self.builder.make_constant(np.frombuffer(arguments[0], dtype)[0], dtype, self.kernel.lanes)
        if primitive is LOAD:
            lookup = self.kernel.operands[arguments[0]].lookup
            if lookup and self._should_prefetch(lookup):
                later_index = pointers[lookup.operand].offset_by(PREFETCH_ROWS).load_index()
                pointers[arguments[0]].offset_by(later_index, lookup.stride).prefetch()
            pointer, stride = self._get_address(arguments[0], pointers)
            return pointer.load(self.kernel.lanes, stride)
        inputs = [self.values[k] for k in arguments]
        if primitive is MULTIPLY_ADD:
            return inputs[0].call_intrinsic("fmuladd", *inputs[1:])
        if primitive is elementwise.power and self.kernel.lanes == 1:
            return self._emit_cached_power(arguments[0], *inputs)
        return (
            emit_cast(inputs[0], dtype)
            if primitive is core.cast
            else ELEMENTWISE_EMITTERS[primitive](*inputs)
        )

    def _should_prefetch(self, lookup: Indirection) -> bool:
        """An index array is followed by `OVERREAD_BYTES` of readable memory, but a scalar may not be."""
        is_large = bool(self.kernel.dynamic_loop) or lookup.length * lookup.stride >= _MIN_PREFETCHED_SIZE
        return is_large and any(self.kernel.operands[lookup.operand].strides)

    def _emit_cached_power(self, instruction_id: int, base: Vector, exponent: Vector) -> Vector:
        """`pow` is slow, and an optimiser's parameters usually share a step count, so reuse the result."""
        if instruction_id not in self.powers:
            self.powers[instruction_id] = exponent, ELEMENTWISE_EMITTERS[elementwise.power](base, exponent)
            return self.powers[instruction_id][1]
        cached_exponent, *result = self.powers[instruction_id]
        with self.builder.emit_if(exponent.compare("ne", cached_exponent).any(), result):
            result[0] = ELEMENTWISE_EMITTERS[elementwise.power](base, exponent)
        return result[0]

    def _get_identity(self, output: Output) -> Vector:
        dtype = self.kernel.body[output.value].dtype
        low, high = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
        if dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        identities: dict[object, Any] = {core.add: 0, elementwise.maximum: low, elementwise.minimum: high}
        return self.builder.make_constant(identities[output.action], dtype, self.kernel.lanes)

    def _emit_outputs(self, pointers: list[Pointer], position: IntOperand) -> None:
        kernel, builder = self.kernel, self.builder

        def get_valid_lanes(dtype: DType) -> Vector:
            if kernel.overlaps_tail:
                return ~builder.make_lane_mask(self.overlap, kernel.lanes, dtype)
            return builder.make_lane_mask(builder.sub(self.valid_end, position), kernel.lanes, dtype)

        failures, probes = [], dict[DType, Vector]()
        for output in kernel.outputs:
            value = self.values[output.value]
            if isinstance(output.action, StoreMode):
                self._emit_store(output.action, value, *self._get_address(output.operand, pointers))
            elif output.action is REQUIRE:
                failures.append(~value)
            elif output in self.deferred_checks:  # x · 0 is NaN exactly when x is not finite
                slot = self.deferred_checks.index(output)
                self.accumulators[slot] = value.call_intrinsic("fmuladd", 0, self.accumulators[slot])
            elif output.action is REQUIRE_FINITE:
                probes[value.dtype] = value.call_intrinsic("fmuladd", 0, probes.get(value.dtype, 0))
            else:
                if value.dtype in self.masks and output.action is core.add:
                    mask = self.masks[value.dtype].offset_by(position).load(kernel.lanes)
                    value = (value.convert("bitcast", mask.dtype) & mask).convert("bitcast", value.dtype)
                elif kernel.vector_loop >= kernel.first_reduced:
                    value = get_valid_lanes(value.dtype).select(value, self._get_identity(output))
                slot = self.reductions.index(output)
                self.accumulators[slot] = ELEMENTWISE_EMITTERS[output.action](self.accumulators[slot], value)
        failures += [probe.compare("ne", probe) for probe in probes.values()]
        if failures:
            failed = sum(failures[1:], failures[0])
            with builder.emit_if(failed.any()):
                builder.fail_if((failed & get_valid_lanes(np.dtype(np.int32))).any())

    def _emit_store(self, store_mode: StoreMode, value: Vector, pointer: Pointer, stride: int) -> None:
        if store_mode is StoreMode.ACCUMULATE:
            value = value + pointer.load(value.lanes, stride)
        elif store_mode is StoreMode.STATE and value.dtype.kind == "f":  # flush subnormals, which are slow
            value = value.call_intrinsic("fabs").compare("lt", np.finfo(value.dtype).tiny).select(0, value)
        # NumPy stores True as 1.
        elif store_mode in (StoreMode.STATE, StoreMode.OUTPUT) and value.dtype == bool:
            value = emit_cast(value, np.dtype(np.uint8))
        pointer.store(value, stride)

    def _finish_reduction(self, output: Output, accumulator: Vector, pointers: list[Pointer]) -> None:
        kernel, combine = self.kernel, output.action
        assert isinstance(combine, Primitive)
        assert output.operand is not None
        pointer, stride = self._get_address(output.operand, pointers)
        if kernel.vector_loop < kernel.first_reduced:  # each lane is a separate result
            return pointer.store(accumulator, stride)
        accumulator = accumulator.reduce_lanes(ELEMENTWISE_EMITTERS[combine])
        if kernel.extent != "tile":
            return pointer.store(accumulator)
        compensation_offset = kernel.operands[output.operand].compensation_offset
        for update in accumulate_tile(
            accumulator, pointer, combine, output.is_first_write, compensation_offset
        ):
            update.pointer.store(update.new)
