"""Multi-step launches: many calls of compiled code without Python, on batches that are read in place."""

import copy
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ...autograd.arrays import Array
from ..backend import Executor, Program
from ..backend_settings import get_settings
from ..memory import StepRecord, allocate_words, get_address, get_dense_strides
from ..runtime.cpu_count import get_available_threads
from ..runtime.thread_pool import StepTiming
from .specialization import Specialization

if TYPE_CHECKING:
    from .batch_loop import Batches

_MAX_RECORD_BYTES = 2**20


def _get_timing_key(executor: Executor) -> tuple[int, bool]:
    return executor.threads, get_settings().force_parallel


class MultiStepLauncher:
    def __init__(self) -> None:
        self._programs: weakref.WeakKeyDictionary[Specialization, Program] = weakref.WeakKeyDictionary()
        self._executor: Executor | None = None
        self._records: Array = np.zeros(0, np.int64)
        self._is_released = False
        self._timings: dict[tuple[int, bool], StepTiming] = {}  # those of the first plan

    def launch(
        self,
        specialization: Specialization,
        find_compatible: Callable[[int], Specialization | None],
        batches: Batches,
        first_step: int,
        max_batch_size: int,
    ) -> tuple[Sequence[Any], int]:
        """The results from `first_step`, and the attempted count. Fewer results mean a failure."""
        if self._is_released:
            self._begin_run()
        program = self._get_program(specialization, batches.tables)
        executor, stride = self._executor, specialization.plan.record_bytes
        assert executor
        max_step_count = min(executor.thread_pool.max_steps_per_launch, 1 + _MAX_RECORD_BYTES // stride)
        sizes = batches.sizes[first_step : first_step + max_step_count]
        step_count, addresses = len(sizes), np.full(len(sizes), program.address)
        for size in sorted(set(sizes[sizes != sizes[0]].tolist())):
            if (compatible := find_compatible(size)) is None:
                step_count = min(step_count, int((sizes == size).argmax()))
            else:
                tables = batches.tables if size else batches.get_validation_call().batches.tables
                addresses[sizes == size] = self._get_program(compatible, tables).address
        if specialization.graph.scheduled_inputs:
            step_indices = np.flatnonzero(sizes[:step_count])
            scheduled_values = specialization.evaluate_schedules(len(step_indices))
            if not scheduled_values:
                return (), 1
            if len(scheduled_values) < len(step_indices):  # a schedule raised, so stop before that step
                step_count = int(step_indices[len(scheduled_values)])
        if self._records.nbytes < step_count * stride:
            self._records = allocate_words(2 * step_count * stride // 8)
        records = np.ndarray((step_count, stride // 8), np.int64, self._records)
        order = np.ascontiguousarray(batches.order, np.int64)
        records[:, StepRecord.PROGRAM] = addresses[:step_count]
        starts = batches.starts[first_step : first_step + step_count]
        records[:, StepRecord.ORDER] = 8 * starts + get_address(order)
        is_validation = sizes[:step_count] == 0
        if batches.validation_call:
            validation_order = np.ascontiguousarray(batches.validation_call.batches.order, np.int64)
            records[is_validation, StepRecord.ORDER] = get_address(validation_order)
        if specialization.graph.scheduled_inputs:
            for slot, values in zip(specialization.plan.inputs, np.transpose(scheduled_values), strict=True):
                records.view(np.float64)[~is_validation, slot.address // 8] = values
        executor.load(self._records, stride)
        executor.thread_pool.step_size = (
            int(sizes[0]) if step_count == 1 else max_batch_size
        ) / max_batch_size
        if not specialization.run(partial(executor.run, step_count), executor.control):
            return (), 0
        ((address, shape, dtype),) = specialization.plan.outputs
        if batches.validation_call:  # its program has no inputs, so its result follows the header
            records[is_validation, address // 8] = records[is_validation, len(StepRecord)]
        strides = (stride, *get_dense_strides(shape, dtype.itemsize))
        return np.ndarray((executor.steps_done, *shape), dtype, self._records, address, strides), step_count  # type: ignore[return-value]

    def _begin_run(self) -> None:
        """A new thread count needs new scratch memory, and so new programs."""
        if self._executor and self._executor.threads != get_available_threads():
            self.stop_workers()
            self._programs.clear()
            self._executor = None
        self._is_released = False

    def _get_program(self, specialization: Specialization, tables: Sequence[Any]) -> Program:
        if (program := self._programs.get(specialization)) is None:
            thread_count = self._executor.threads if self._executor else None
            program = self._programs[specialization] = specialization.create_program(thread_count)
            self._executor = self._executor or self._create_executor(program)
            self._executor.add_program(program)
        program.bind_tables(tables)
        return program

    def _create_executor(self, program: Program) -> Executor:
        """It continues the timing of the plan's previous run, so that a short run repeats no trials."""
        executor, self._timings = Executor(program), program.plan.timings
        if timing := self._timings.get(_get_timing_key(executor)):
            executor.thread_pool.timing = copy.copy(timing)
        return executor

    def stop_workers(self) -> None:
        if self._executor:
            self._timings[_get_timing_key(self._executor)] = copy.copy(self._executor.thread_pool.timing)
            self._executor.thread_pool.shutdown()

    def release_tables(self) -> None:
        self._is_released = True
        for program in self._programs.values():
            program.release()
