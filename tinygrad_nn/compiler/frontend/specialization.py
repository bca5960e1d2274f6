"""A function's compiled code for one signature and one set of guard conditions."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...autograd.arrays import Array
from ...autograd.context import context
from ...autograd.locks import current, threads, wait_for_grant
from ...autograd.state import peek_value, version_counter
from ...introspection import is_from_signal_handler
from ..backend import Batching, Executor, Program, compile_trace
from ..codegen.driver import Control
from .call_status import FAILED, STALE
from .capture import CapturedGraph
from .state_buffers import StateBindings, StateBuffer, find_column_major

_TIMED_RUN_COUNT = 3  # after these, the executor has measured whether worker threads help
_STEPS_DONE, _PRIMED = int(Control.STEPS_DONE), int(Control.PRIMED)


class Specialization:
    def __init__(self, graph: CapturedGraph, batching: Batching | None) -> None:
        self.plan = compile_trace(graph.trace, batching, expected := find_column_major(graph.trace))
        self.graph, self.check_guard = graph, graph.guard.compile()
        self.bindings = StateBindings(graph, self.plan.in_place_axes)
        if (actual := find_column_major(graph.trace)) != expected:  # another thread created a buffer first
            self.plan = compile_trace(graph.trace, batching, actual)
        # Specializations with equal state signatures can alternate within one multi-step launch.
        trace, plan = graph.trace, self.plan
        self.state_signature = (
            [id(state_buffer) for state_buffer in self.bindings.state_buffers],
            list(trace.updates),
            plan.in_place_axes,
            plan.inputs,
            plan.outputs,
            [(id(counter), offset) for _, counter, offset in graph.scheduled_inputs],
            list(graph.counter_increments),
        )
        self._locks = (self.bindings.lock,)
        self._idle_frames: list[_CallFrame] = []  # one for each concurrent call so far

    def create_program(self, thread_count: int | None = None) -> Program:
        buffers = [state_buffer.buffer for state_buffer in self.bindings.state_buffers]
        return Program(self.plan, self.graph.trace.constants, buffers, thread_count)

    def evaluate_schedules(self, call_count: int) -> list[list[float]]:
        """The scheduled inputs of the next `call_count` calls, up to the first call for which one raises."""
        schedules = [
            (function, int(peek_value(counter)) + offset, stride)
            for (function, counter, offset), stride in zip(
                self.graph.scheduled_inputs, self.graph.counter_increments, strict=True
            )
        ]
        rows = []
        try:
            for call_index in range(call_count):
                rows.append([function(start + stride * call_index) for function, start, stride in schedules])
        except Exception as error:  # that call runs eagerly, and raises the error again
            if is_from_signal_handler(error):
                raise
        return rows

    def run(self, launch: Callable[[], None], control: memoryview) -> bool:
        """Call `launch` with the state in its buffers. Returns False if the state is not as traced."""
        bindings, thread = self.bindings, current.thread
        outer_locks = thread.locks
        try:  # `call_with_lock`, inlined
            thread.locks = outer_locks + self._locks
            if len(threads) > 1:
                wait_for_grant(thread)
            version, control[_STEPS_DONE] = version_counter.count, 0
            if not bindings.changes_state:
                if bindings.synced_version != version and not bindings.load_state():
                    return False
                launch()
            elif bindings.synced_version == version and bindings.journal is context.journal:
                try:
                    launch()
                finally:
                    if version_counter.count != version and control[_STEPS_DONE]:
                        bindings.commit_step(version)
            else:
                return self._load_state_and_run(launch, control)
            return True
        finally:
            thread.locks = outer_locks

    def _load_state_and_run(self, launch: Callable[[], None], control: memoryview) -> bool:
        bindings = self.bindings
        if not bindings.load_state():
            return False
        if bindings.writes_to_held_array():
            return True  # as if a check had failed
        detached = bindings.detach_nodes()
        version = version_counter.count
        try:
            launch()
        finally:
            if control[_STEPS_DONE]:
                bindings.commit_step(version)
            else:
                bindings.reattach_nodes(detached)
        return True

    def call(self, values: Sequence[Any]) -> Any:
        """The function's result for these inputs, or STALE or FAILED if the call has had no effect."""
        if not self.check_guard():
            return STALE
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = _CallFrame(
                self.create_program(),
                [self.bindings.state_buffers[index] for index in self.plan.data_tensors],
            )
        try:
            if self.graph.scheduled_inputs:
                if not (rows := self.evaluate_schedules(1)):
                    return FAILED
                values = [*values, *rows[0]]
            try:
                for view, value in zip(frame.inputs, values):  # noqa: B905  (`strict` costs a tenth of a call)
                    view[...] = value
            except Exception as error:  # an integer that overflows int64, so the call runs eagerly
                if is_from_signal_handler(error):
                    raise
                return FAILED
            if not self.run(frame.launch, frame.control):
                return STALE
            return self.graph.build_result(frame.outputs) if frame.control[_STEPS_DONE] else FAILED
        finally:
            self._idle_frames.append(frame)


class _CallFrame:
    """The memory for one call at a time. `launch` runs the next call."""

    def __init__(self, program: Program, data_buffers: list[StateBuffer]) -> None:
        executor = Executor(program)
        self._program, self._executor = program, executor  # they own the memory that `launch` uses
        self.inputs: list[Array]
        record, self.inputs, self.outputs = program.allocate_record()
        executor.load(record, len(record))
        self.control = executor.control
        # A proxy, since a reference cycle would delay freeing the program's memory.
        self.launch: Callable[[], None] = partial(_run_timed, weakref.proxy(self), executor, data_buffers)
        self.run_count = 0


def _run_timed(frame: _CallFrame, executor: Executor, data_buffers: list[StateBuffer]) -> None:
    executor.run(1)
    frame.run_count += executor.steps_done
    if frame.run_count >= _TIMED_RUN_COUNT:
        repeat = executor.make_repeat_launcher()
        frame.launch = (
            partial(_repeat_with_current_data, repeat, executor.control, data_buffers, [])
            if data_buffers
            else repeat
        )


def _repeat_with_current_data(
    repeat: Callable[[], None],
    control: memoryview,
    data_buffers: list[StateBuffer],
    previous_write_counts: list[int | None],
) -> None:
    write_counts = [state_buffer.write_count for state_buffer in data_buffers]
    control[_PRIMED] = write_counts == previous_write_counts and None not in write_counts
    previous_write_counts.clear()
    repeat()
    if control[_STEPS_DONE]:
        previous_write_counts += write_counts
