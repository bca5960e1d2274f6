"""The memory model: buffers, strided views, address spaces and allocation."""

import ctypes
import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..autograd.arrays import Array, Shape
from ..autograd.core import Primitive, add
from ..introspection import is_from_signal_handler
from ..ops.structural import Spans

type DType = np.dtype[Any]

MAX_LANES = 32  # buffers are padded to a multiple of this, so the last vector may overrun
MAX_TILE_SIZE = 256
OVERREAD_BYTES = 512  # padding after the last buffer, which the last vector may read
CACHE_LINE_BYTES = 64
PAGE_BYTES = 4096


class UnsupportedOpError(Exception):
    """The step cannot be compiled. The message gives the reason."""


class KernelContext(IntEnum):
    """The words that the driver sets before it calls a kernel. The first eight are base addresses."""

    FIXED = 0  # zero, for absolute addresses
    SCRATCH = 1  # this thread's tile memory
    PERSISTENT = 2  # this tile's values that are live across phases
    PARTIAL = 3  # this task's partial results of batch reductions
    STATE = 4  # this step's list of each tensor's current and next address
    NEW_STATE = 5  # only an address space: kernels address it through `STATE`
    STEP = 6  # this step's record: see `StepRecord`
    ORDER = 7  # the row indices of this batch
    TILE_START = 8  # the batch index of the tile's first sample
    SAMPLE_COUNT = 9
    PADDED_SAMPLE_COUNT = 10  # rounded up to the tile alignment; padding repeats the last sample
    IS_FIRST_TILE = 11  # whether the task's partial sums are still unwritten
    TASK_INDEX = 12
    TASK_COUNT = 13
    FAILED = 14  # the address of the flag that a failed check sets
    LOOP_CYCLES = 15  # the estimated work of loops since they last polled for signals


CONTEXT_WORDS = 16  # a base >= this value indexes the `STATE` list


class StepRecord(IntEnum):
    """The header of one step's record. The step's inputs and outputs follow."""

    PROGRAM = 0
    ORDER = 1


class StoreMode(Enum):
    """How a kernel writes a value to memory."""

    PLAIN = auto()
    ACCUMULATE = auto()  # adds to the stored value
    PARTIAL = auto()  # accumulates, except in a task's first tile
    OUTPUT = auto()  # stores booleans as 0 or 1
    STATE = auto()  # like OUTPUT, and flushes subnormals to zero


@dataclass(eq=False)
class Buffer:
    space: KernelContext
    dtype: DType
    size: int = 0
    address: int | None = None  # relative to `space`; None until allocated
    source: int | None = None  # the index of the user's array, if it is one
    slot: int | None = None  # of state: the index in the `STATE` list
    is_data: bool = False  # of state: it holds the batch and is not updated
    last_write_position: int = -1  # the position of the last launch that writes the buffer
    combine: Primitive = add  # the binary op that merges partial results
    compensation_offset: int = 0  # the offset of the Kahan compensation terms, or 0
    row_count: View | None = None  # if only the first rows are computed: where their count is stored
    alias_of: Buffer | None = None  # partial sums that are only added together share a buffer

    @property
    def root(self) -> Buffer:
        buffer = self
        while buffer.alias_of:
            buffer = buffer.alias_of
        return buffer

    @property
    def byte_count(self) -> int:
        return get_padded_bytes(self.size, self.dtype)


class IndexLookup(NamedTuple):
    """An additional offset of index · `stride`. The index is loaded and clamped to < `length`."""

    index_view: View
    stride: int
    length: int


class View(NamedTuple):
    """Like a NumPy view, with strides in elements. In a tile, the batch axis has stride 1."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0
    task: int | None = None  # the task whose partial result is read
    lookup: IndexLookup | None = None
    step_strides: Shape = ()  # for each enclosing loop, outermost first: the offset added per step

    def permute(self, axes: Shape) -> View:
        shape, strides = tuple(self.shape[k] for k in axes), tuple(self.strides[k] for k in axes)
        lookup = self.lookup and self.lookup._replace(index_view=self.lookup.index_view.permute(axes))
        return View(self.buffer, shape, strides, self.offset, self.task, lookup, self.step_strides)

    def broadcast(self, shape: Shape) -> View:
        strides = (
            0 if length == 1 else stride for length, stride in zip(self.shape, self.strides, strict=True)
        )
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + tuple(strides))

    def slice_spans(self, spans: Spans) -> View:
        pairs = list(zip(spans, self.strides, strict=True))
        return self._replace(
            shape=tuple(length for span in spans for length in span.lengths),
            strides=tuple(step * stride for span, stride in pairs for step in span.steps),
            offset=self.offset + sum(span.start * stride for span, stride in pairs),
        )

    def try_reshape(self, shape: Shape) -> View | None:
        """None if the reshape needs a copy. NumPy decides, on a dummy array that is never read."""
        try:
            probe = np.reshape(as_strided(np.zeros(1, bool), self.shape, self.strides), shape, copy=False)
        except ValueError as error:
            if is_from_signal_handler(error):
                raise
            return None
        return self._replace(shape=shape, strides=probe.strides)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def get_padded_bytes(size: int, dtype: DType) -> int:
    return round_up(round_up(size, MAX_LANES) * dtype.itemsize, CACHE_LINE_BYTES)


def get_address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def _get_allocation_address(memory: Array) -> int:
    """`get_address` for a writable, contiguous and non-empty array, several times as fast."""
    return ctypes.addressof(ctypes.c_char.from_buffer(memory.data))


def _allocate_on_heap(size: int, alignment: int) -> Array:
    raw = np.zeros(size + alignment, np.uint8)
    return raw[-_get_allocation_address(raw) % alignment :][:size]


# Allocates all memory that native code writes. A debugging allocator can add guard regions.
allocator = ContextVar[Callable[[int, int], Array]]("allocator", default=_allocate_on_heap)


def allocate_aligned(size: int, alignment: int = PAGE_BYTES) -> Array:
    """`size` zeroed bytes, at a multiple of `alignment`."""
    return allocator.get()(size, alignment)


def allocate_words(count: int) -> Array:
    return allocate_aligned(8 * count, 8).view(np.int64)


def make_array_view(memory: Array, address: int, shape: Shape, dtype: DType) -> Array:
    return np.ndarray(shape, dtype, memory, address)


class DoubleBuffer:
    """Two copies of a tensor. A step reads one and writes the other, and they swap if the step succeeds."""

    def __init__(self, shape: Shape, dtype: DType, is_column_major: bool = False) -> None:
        self.is_column_major = is_column_major
        size = get_padded_bytes(max(math.prod(shape), 1), dtype)  # empty copies need distinct addresses too
        # Copies a multiple of the page size apart would cause 4K aliasing between loads and stores.
        copy_stride = size if size < PAGE_BYTES // 2 else round_up(size, PAGE_BYTES) + PAGE_BYTES // 4
        memory = allocate_aligned(CACHE_LINE_BYTES + copy_stride + size + OVERREAD_BYTES, CACHE_LINE_BYTES)
        self.address = _get_allocation_address(
            memory
        )  # of two words: the current and the next copy's address
        starts = (CACHE_LINE_BYTES, CACHE_LINE_BYTES + copy_stride)
        self._copies = {
            self.address + start: np.ndarray(
                shape, dtype, memory, start, order="F" if is_column_major else "C"
            )
            for start in starts
        }
        self._words = make_array_view(memory, 0, (2,), np.dtype(np.int64)).data
        self._words[0], self._words[1] = self._copies

    def current(self) -> Array:
        return self._copies[self._words[0]]

    def set_log_address(self, address: int) -> None:
        """Store the address of an `UndoLog`, or 0, in the word after the current copy's padding."""
        table = self.current()
        assert table.nbytes >= PAGE_BYTES  # smaller copies have no gap between them
        word_address = self._words[0] + get_padded_bytes(table.size, table.dtype)
        ctypes.c_int64.from_address(word_address).value = address


def get_dense_strides(shape: Shape, unit: int = 1) -> Shape:
    return tuple(unit * math.prod(shape[k + 1 :]) for k in range(len(shape)))


def make_dense_view(space: KernelContext, dtype: DType, shape: Shape, address: int | None = None) -> View:
    """A new buffer in row-major order."""
    return View(Buffer(space, dtype, math.prod(shape), address), shape, get_dense_strides(shape))


class Axis(NamedTuple):
    """One loop of a nest."""

    length: int
    strides: Shape  # one for each operand
    is_reduced: bool = False
    is_batch_axis: bool = False


def coalesce_loops(axes: list[Axis]) -> list[Axis]:
    """`axes`, with adjacent loops of the same kind merged wherever every operand's strides allow."""
    loops: list[Axis] = []
    for axis in axes:
        outer_strides = tuple(stride * axis.length for stride in axis.strides)
        if loops and loops[-1] == axis._replace(length=loops[-1].length, strides=outer_strides):
            loops[-1] = axis._replace(length=loops[-1].length * axis.length)
        else:
            loops.append(axis)
    return loops
