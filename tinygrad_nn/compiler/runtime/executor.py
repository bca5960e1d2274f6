"""The executor: runs programs, and owns the driver's control block and the thread pool."""

import ctypes
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np

from ...autograd.arrays import Array
from ..backend_settings import get_settings
from ..codegen.driver import CLAIM_WORDS, Control, Driver
from ..memory import StepRecord, allocate_aligned, get_address
from ..passes import cost_model
from ..passes.callbacks import run_blas_product, run_callback
from ..passes.kernel_launch import Callback
from ..passes.tiling import MAX_TASKS
from .program import Program
from .thread_pool import ThreadPool

_DriverFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


class _LoadedSteps:
    """The loaded step records, and the programs that they may refer to."""

    def __init__(self, control: memoryview) -> None:
        self.control = control
        self.records: Array = np.zeros(0, np.int64)
        self.programs: weakref.WeakValueDictionary[int, Program] = weakref.WeakValueDictionary()

    def run_callback(self) -> bool:
        """Run the pending callback. Returns False if the step must fail."""
        control = self.control
        record = self.records.view(np.uint8)[control[Control.STEPS_DONE] * control[Control.RECORD_STRIDE] :]
        program = self.programs[record.view(np.int64).item(StepRecord.PROGRAM)]
        (call,) = program.plan.phases[control[Control.RESUME_PHASE] - 1].calls
        assert isinstance(call.kernel, Callback)
        arrays = [program.get_array(view, record) for view in call.operands]
        inputs, results = arrays[: -call.kernel.result_count], arrays[-call.kernel.result_count :]
        if call.kernel.function_index is not None:
            return run_callback(program.plan.callbacks[call.kernel.function_index], inputs, results)
        control[Control.RUNNING] = -1  # stop the workers: BLAS needs their cores
        run_blas_product(inputs[0], inputs[1], results[0])
        return True


class Executor:
    """Not thread-safe. The thread count is fixed to that of the first program."""

    def __init__(self, program: Program) -> None:
        self._words = allocate_aligned(8 * (Control.CLAIMS + CLAIM_WORDS * MAX_TASKS)).view(np.int64)
        self.control = self._words.data  # indexing a memoryview is faster than indexing an array
        driver = program.plan.functions[Driver()]
        self._run_driver = partial(_DriverFunction(driver.address), ctypes.c_void_p(get_address(self._words)))
        self._steps = _LoadedSteps(self.control)
        self.thread_pool = ThreadPool(
            self.control, self._run_driver, self._steps.run_callback, keep_alive=(driver, self._words)
        )
        self.threads, self._needs_python = program.threads, False
        self.control[Control.THREAD_COUNT] = 1
        self.add_program(program)

    def add_program(self, program: Program) -> None:
        """Register `program`, so that step records may refer to it."""
        if program.threads != self.threads:  # each thread indexes the program's scratch memory
            raise ValueError(f"Executor: program.threads must be {self.threads}, got {program.threads}.")
        self.thread_pool.size = max(
            self.thread_pool.size, min(program.plan.max_thread_count, program.threads)
        )
        self.thread_pool.is_long_step |= program.plan.tiling.is_long_step
        self._steps.programs[program.address] = program
        self._needs_python = self._needs_python or program.plan.has_callbacks or program.plan.polls_signals

    def load(self, records: Array, stride: int) -> None:
        """Set the steps to run: `records` holds one `StepRecord` every `stride` bytes."""
        if records is not self._steps.records:
            self._steps.records, self.control[Control.RECORDS] = records, get_address(records)
        self.control[Control.RECORD_STRIDE], self.control[Control.STEPS_DONE] = stride, 0

    def run(self, step_count: int) -> None:
        """Run `step_count` steps, stopping at the first failed check. The failed step changes no state."""
        self.control[Control.STEP_COUNT], self.control[Control.PRIMED] = step_count, 0
        self.thread_pool.run()
        if on_launch := get_settings().on_launch:
            on_launch(self, step_count)

    @property
    def programs(self) -> list[Program]:
        return list(self._steps.programs.values())

    @property
    def steps_done(self) -> int:
        return self.control[Control.STEPS_DONE]

    def make_repeat_launcher(self) -> Callable[[], None]:
        """The fastest callable that repeats the first step. `run(1)` must have succeeded a few times."""
        self.control[Control.PRIMED] = 1
        if self._needs_python or (
            self.thread_pool.size > 1
            and self.thread_pool.timing.best_serial_step_seconds > cost_model.WORKER_WAKE_SECONDS
        ):
            return self.thread_pool.run
        self.control[Control.THREAD_COUNT] = 1
        return partial(self._run_driver, ctypes.c_int64(0))
