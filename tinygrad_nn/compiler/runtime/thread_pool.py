"""The worker threads. They exit on shutdown or after an idle timeout, so a later fork is safe."""

import ctypes
import math
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from ...introspection import is_from_signal_handler
from ..backend_settings import get_settings
from ..codegen.driver import Control

_TRIAL_SECONDS, _INTERVAL_SECONDS, _IDLE_TIMEOUT_SECONDS = 0.0005, 0.04, 0.05
_ACTIVE_CALLER_SECONDS = 2 * _INTERVAL_SECONDS
_WARM_UP_TRIALS = 3
_MIN_PARALLEL_RUN_SECONDS = 0.002  # a shorter run does not amortise starting and joining the workers


@cache
def _get_yield_address() -> int:
    windows = sys.platform == "win32"
    function = getattr(
        ctypes.CDLL("kernel32" if windows else None), "SwitchToThread" if windows else "sched_yield"
    )
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_last_run_times: dict[int, float] = {}  # by the id of the calling thread


def _count_active_callers() -> int:
    """The number of threads that recently launched parallelisable steps. They divide the cores equally."""
    now = _last_run_times[threading.get_ident()] = time.perf_counter()
    for caller, last_run_time in list(_last_run_times.items()):
        if now - last_run_time > _ACTIVE_CALLER_SECONDS:
            _last_run_times.pop(caller, None)
    return max(len(_last_run_times), 1)


@dataclass(slots=True)
class StepTiming:
    """The measurements of a step, and the resulting choice between a serial and a parallel run."""

    is_parallel: bool = False
    interval_seconds: float = _TRIAL_SECONDS  # between two choices
    remaining_trials: int = 0
    elapsed_seconds: float = 0.0  # in the current interval
    elapsed_steps: float = 0.0
    step_seconds: float = math.inf  # in the latest run
    best_serial_step_seconds: float = math.inf

    def record_run(self, seconds: float, step_count: float, thread_count: int) -> None:
        self.elapsed_seconds = self.elapsed_seconds + seconds
        self.elapsed_steps = self.elapsed_steps + step_count
        self.step_seconds = seconds / step_count
        if not self.is_parallel:
            self.best_serial_step_seconds = min(self.best_serial_step_seconds, self.step_seconds)
        if self.elapsed_seconds < self.interval_seconds:
            return
        if not self.is_parallel:
            self.is_parallel = thread_count > 1
            self.remaining_trials = _WARM_UP_TRIALS if self.is_parallel else 0
        elif (
            self.elapsed_seconds / self.elapsed_steps < self.best_serial_step_seconds
            or get_settings().force_parallel
        ):
            self.remaining_trials = 0
        else:  # newly woken workers get several trials to warm up
            self.is_parallel = self.remaining_trials > 1
            self.remaining_trials = max(self.remaining_trials - 1, 0)
        self.interval_seconds = _TRIAL_SECONDS if self.remaining_trials else _INTERVAL_SECONDS
        self.elapsed_seconds, self.elapsed_steps = 0.0, 0.0


class ThreadPool:
    """Runs the driver on one thread or on `size` threads, whichever is measured to be faster.

    The results are identical. For a short step, the choice depends on inter-core latency and system load.
    """

    def __init__(
        self,
        control: memoryview,
        run_driver: Callable[[int], None],
        run_callback: Callable[[], bool],
        keep_alive: object,
    ) -> None:
        self.control, self.run_driver, self.run_callback, self.size = control, run_driver, run_callback, 1
        self._keep_alive = keep_alive  # the code and memory that a spinning worker may still use
        control[Control.YIELD_FUNCTION] = _get_yield_address()
        self._workers: dict[int, tuple[threading.Thread, threading.Event]] = {}
        self._thread_count = 1  # this pool's current allocation of cores
        self.timing = StepTiming()
        self._run_seconds = 0.0  # of all launches since the last shutdown
        self.is_long_step = False  # if so, no serial run is timed
        self.step_size = 1.0  # of the next steps, as a fraction of a full batch

    @property
    def max_steps_per_launch(self) -> int:
        """The steps left in the interval, after which Python runs the progress bar and signal handlers."""
        timing = self.timing
        seconds = timing.interval_seconds - timing.elapsed_seconds
        if timing.is_parallel:
            seconds = max(seconds, _MIN_PARALLEL_RUN_SECONDS - self._run_seconds)
        return 1 + min(int(seconds / timing.step_seconds), 2**16)

    def run(self) -> None:
        control, timing = self.control, self.timing
        self._thread_count = max(self.size // _count_active_callers(), 1) if self.size > 1 else 1
        timing.is_parallel = (timing.is_parallel or self.is_long_step) and self._thread_count > 1
        launch_seconds = control[Control.STEP_COUNT] * self.step_size * timing.step_seconds
        is_parallel = timing.is_parallel and (
            self._run_seconds + launch_seconds >= _MIN_PARALLEL_RUN_SECONDS or get_settings().force_parallel
        )
        control[Control.THREAD_COUNT] = self._thread_count if is_parallel else 1
        control[Control.RESUME_PHASE] = control[Control.EXCEPTION] = 0
        start_time = self._enter_driver(is_parallel)
        while control[Control.RESUME_PHASE] and not control[Control.FAILED] and self.run_callback():
            self._enter_driver(is_parallel)
        seconds = time.perf_counter() - start_time + 1e-7
        self._run_seconds += seconds
        if is_parallel == timing.is_parallel:
            timing.record_run(
                seconds, max(control[Control.STEPS_DONE], 1) * self.step_size, self._thread_count
            )

    def _enter_driver(self, is_parallel: bool) -> float:
        """Run until the last step or a callback. Returns the time at which native code was entered."""
        try:
            if is_parallel:
                self.control[Control.RUNNING] = 1
                self._wake_workers()
            start_time = time.perf_counter()
            self.run_driver(0)
        finally:  # also on KeyboardInterrupt, or the workers would spin forever
            self.control[Control.RUNNING] = 0
        if self.control[Control.EXCEPTION]:
            raise self._take_exception()
        return start_time

    def _take_exception(self) -> BaseException:
        reference = ctypes.cast(self.control[Control.EXCEPTION], ctypes.py_object)
        self.control[Control.EXCEPTION], exception = 0, reference.value
        ctypes.pythonapi.Py_DecRef(reference)
        assert isinstance(exception, BaseException)
        return exception

    def _wake_workers(self) -> None:
        for worker_index in range(1, self._thread_count):
            if worker_index not in self._workers or not self._workers[worker_index][0].is_alive():
                wake_event = threading.Event()
                thread = threading.Thread(
                    target=self._run_worker, args=(worker_index, wake_event), daemon=True
                )
                self._workers[worker_index] = thread, wake_event
                try:
                    thread.start()
                except RuntimeError as error:  # thread limit reached; the running threads claim all tasks
                    if is_from_signal_handler(error):
                        raise
                    self.size = self._thread_count = worker_index
                    return
            if not (wake_event := self._workers[worker_index][1]).is_set():
                wake_event.set()

    def _run_worker(self, worker_index: int, wake_event: threading.Event) -> None:
        while wake_event.wait(_IDLE_TIMEOUT_SECONDS):
            wake_event.clear()
            if self.control[Control.RUNNING] < 0:
                return
            self.run_driver(worker_index)

    def shutdown(self) -> None:
        self.control[Control.RUNNING], self._run_seconds = -1, 0.0
        for thread, wake_event in self._workers.values():
            wake_event.set()
            if thread.is_alive():
                thread.join()
