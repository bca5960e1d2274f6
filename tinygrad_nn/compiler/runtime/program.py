"""A program: a plan linked to its own memory and to the buffers that hold its state."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...autograd.arrays import Array
from ..memory import (
    DoubleBuffer,
    KernelContext,
    StepRecord,
    View,
    allocate_aligned,
    allocate_words,
    get_address,
    make_array_view,
)
from ..plan import Plan
from .cpu_count import get_available_threads


def _get_table_arrays(table: Any) -> tuple[Array, ...]:
    return (table,) if isinstance(table, np.ndarray) else (table.data, table.indices, table.indptr)


def get_source_words(arrays: tuple[Array, ...]) -> list[int]:
    """The addresses of a table's `arrays`, followed for a CSR table by its entry count."""
    addresses = [get_address(array) for array in arrays]
    return addresses if len(arrays) == 1 else [*addresses, min(len(arrays[0]), len(arrays[1]))]


class Program:
    """Keeps alive every array whose address it uses. Not thread-safe.

    It has scratch memory for `thread_count` threads, by default `get_available_threads()`.
    """

    def __init__(
        self,
        plan: Plan,
        constants: list[Array],
        state: Sequence[DoubleBuffer],
        thread_count: int | None = None,
    ) -> None:
        self.plan, self._state, self.threads = plan, list(state), thread_count or get_available_threads()
        self._memory = allocate_aligned(plan.command_buffer.memory_bytes)
        self.scratch = allocate_aligned(self.threads * plan.command_buffer.scratch_bytes)
        for address, raw in plan.scalars:
            self._memory.data[address : address + len(raw)] = raw
        for address, index in plan.constants:
            constant = constants[index]
            make_array_view(self._memory, address, constant.shape, constant.dtype)[...] = constant
        # The buffer addresses, updated ones first, and then space for the driver's two `STATE` lists.
        self._bindings = allocate_words(5 * len(state) + 1)
        self._bindings[: len(state)] = [state[index].address for index in plan.state_order]
        self._commands = allocate_words(len(plan.command_buffer.words))
        self.address = get_address(self._commands)
        regions = (self._commands, self._memory, self.scratch, self._bindings)
        self._bases = [0, *map(get_address, regions), self.threads]
        self._arrays: list[tuple[Array, ...]] = []
        self._addresses: list[int] = []
        if not plan.tables:
            self._link()

    def bind_tables(self, tables: Sequence[Any]) -> None:
        """Read rows from `tables`. Call before each launch: SciPy can reallocate a matrix's arrays."""
        self._arrays = [_get_table_arrays(table) for table in tables]
        addresses = [word for arrays in self._arrays for word in get_source_words(arrays)]
        if addresses != self._addresses:
            self._addresses = addresses
            self._link()

    def release(self) -> None:
        """Drop the references to the tables."""
        self._arrays = []

    def _link(self) -> None:
        bases = np.array(self._bases + self._addresses)
        np.add(self.plan.command_buffer.words, bases[self.plan.command_buffer.bases], out=self._commands)

    def get_array(self, view: View, record: Array) -> Array:
        """The untiled `view` in the step of `record`, as an array that shares its memory."""
        buffer, size = view.buffer, view.buffer.dtype.itemsize
        assert buffer.address is not None
        if buffer.slot is not None:
            memory = self._state[self.plan.state_order[buffer.slot // 2]].current().ravel("K")
        else:
            assert buffer.space in (KernelContext.STEP, KernelContext.FIXED)
            memory = record if buffer.space == KernelContext.STEP else self._memory
        strides = [stride * size for stride in view.strides]
        return np.ndarray(view.shape, buffer.dtype, memory, buffer.address + view.offset * size, strides)

    def allocate_record(self) -> tuple[Array, list[Array], list[Array]]:
        """A step record, and views of its inputs and outputs."""
        record = allocate_aligned(self.plan.record_bytes)
        record.view(np.int64)[StepRecord.PROGRAM] = self.address
        inputs, outputs = (
            [make_array_view(record, *field) for field in fields]
            for fields in (self.plan.inputs, self.plan.outputs)
        )
        return record, inputs, outputs
