"""The kernel that repeats a list of kernel calls, whose operands may advance at each step."""

import ctypes
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from ..memory import KernelContext
from .driver import Control
from .ir_builder import INT64, IntOperand, IRBuilder

HEADER_WORDS = 3  # of a call: function address, length in words, count
CYCLES_PER_POLL = 30_000_000  # about 10 ms
_PYTHON_FUNCTIONS = (
    "PyGILState_Ensure",
    "PyErr_CheckSignals",
    "PyErr_GetRaisedException",
    "PyGILState_Release",
)


class LoopArgument(IntEnum):
    """The scalar arguments. The calls follow, and then each advancing word's index and increment."""

    STEP_CYCLES = 0  # an estimate
    PYTHON_FUNCTIONS = 1  # the address of `get_python_functions()`
    CALL_COUNT = 2
    WORD_COUNT = 3  # of the calls
    ADVANCING_COUNT = 4


@cache
def get_python_functions() -> ctypes.Array[ctypes.c_void_p]:
    functions = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p) for name in _PYTHON_FUNCTIONS]
    return (ctypes.c_void_p * len(functions))(*functions)


class LoopKernel(NamedTuple):
    """The call's count is the loop's length. A dynamic loop's only operand is its step count."""

    reverse: bool
    is_dynamic: bool

    def emit(self, builder: IRBuilder) -> None:
        _LoopEmitter(self, builder).emit()


class _LoopEmitter:
    def __init__(self, kernel: LoopKernel, builder: IRBuilder) -> None:
        self.kernel, self.builder = kernel, builder
        self.operands = builder.load_operands([INT64] * kernel.is_dynamic, len(LoopArgument))
        self.first_word = 1 + 2 * kernel.is_dynamic + len(LoopArgument)
        self.control = builder.get_word_pointer(
            builder.make_pointer(builder.load_context(KernelContext.FAILED), INT64).name, -Control.FAILED
        )

    def emit(self) -> None:
        builder, word_count = self.builder, f"%n{LoopArgument.WORD_COUNT}"
        next_call = builder.emit_value("alloca ptr")
        # Threads share the command buffer, so the words that advance are a copy's.
        self.words = builder.emit_value(f"alloca i64, i64 {word_count}")
        with builder.emit_loop(0, word_count) as index:
            builder.store_word(
                self.words, index, builder.load_word("%call", builder.add(index, self.first_word))
            )
        length = builder.load_word("%call", 0)
        step_count: IntOperand = length
        if self.kernel.is_dynamic and self.kernel.reverse:
            step_count = builder.umin(self.operands[0].load_index(), length)
        if self.kernel.reverse:
            self._advance_operands(builder.sub(step_count, 1))
        with builder.emit_loop(0, step_count) as step:
            if self.kernel.is_dynamic:
                builder.return_if(builder.icmp("sge", step, self.operands[0].load_index()))
            builder.write(f"store ptr {self.words}, ptr {next_call}")
            with builder.emit_loop(0, f"%n{LoopArgument.CALL_COUNT}"):
                builder.emit_next_call(next_call, "%context")
            self._advance_operands(-1 if self.kernel.reverse else 1)
            self._poll_signals()
            failed = builder.get_word_pointer(self.control, Control.FAILED)
            builder.return_if(
                builder.icmp("ne", builder.emit_value(f"load atomic i64, ptr {failed} monotonic, align 8"), 0)
            )

    def _advance_operands(self, step_count: IntOperand) -> None:
        builder, count = self.builder, f"%n{LoopArgument.ADVANCING_COUNT}"
        pairs = builder.get_word_pointer(
            "%call", builder.add(f"%n{LoopArgument.WORD_COUNT}", self.first_word)
        )
        with builder.emit_if(builder.icmp("ne", count, 0)), builder.emit_loop(0, count) as position:
            pair = builder.get_word_pointer(pairs, builder.mul(position, 2))
            index, offset = builder.load_word(pair, 0), builder.mul(builder.load_word(pair, 1), step_count)
            builder.store_word(self.words, index, builder.add(builder.load_word(self.words, index), offset))

    def _poll_signals(self) -> None:
        """Run Python's signal handlers now and then. If one raises, the step fails with that exception."""
        builder = self.builder
        cycles = builder.add(builder.load_context(KernelContext.LOOP_CYCLES), f"%n{LoopArgument.STEP_CYCLES}")
        builder.store_word("%context", KernelContext.LOOP_CYCLES, cycles)
        with builder.emit_if(builder.icmp("sgt", cycles, CYCLES_PER_POLL)):
            builder.store_word("%context", KernelContext.LOOP_CYCLES, 0)
            table = builder.make_pointer(f"%n{LoopArgument.PYTHON_FUNCTIONS}", INT64).name
            acquire_gil, check_signals, take_exception, release_gil = (
                builder.make_pointer(builder.load_word(table, index), INT64).name
                for index in range(len(_PYTHON_FUNCTIONS))
            )
            gil_state = builder.emit_value(f"call i32 {acquire_gil}()")
            status = builder.emit_value(f"call i32 {check_signals}()")
            with builder.emit_if(builder.emit_value(f"icmp ne i32 {status}, 0")):
                exception = builder.emit_value(f"call ptr {take_exception}()")
                builder.write(
                    f"store ptr {exception}, ptr {builder.get_word_pointer(self.control, Control.EXCEPTION)}"
                )
                failed = builder.get_word_pointer(self.control, Control.FAILED)
                builder.write(f"store atomic i64 1, ptr {failed} monotonic, align 8")
            builder.write(f"call void {release_gil}(i32 {gil_state})")
