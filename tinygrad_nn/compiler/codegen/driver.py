"""The driver: the native loop over steps, phases, tasks and tiles. It is the same for every graph.

Threads claim tasks instead of meeting at barriers, so a descheduled thread delays the others only if it holds
a task.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from ..memory import CONTEXT_WORDS, KernelContext, StepRecord
from .ir_builder import IntOperand, IRBuilder

CLAIM_WORDS = 16  # two cache lines, since CPUs fetch them in pairs
_TASK_COUNT_MASK = 255  # the low bits of a ticket
_SEEN_TICKET, _NEXT_CALL = 0, 1  # indices of thread-local words
_YIELD_SPIN_LIMIT = 256
_IDLE_SPIN_LIMIT = 4000  # about a millisecond, after which a worker returns to Python and sleeps


class ProgramRecord(IntEnum):
    PHASE_COUNT = 0
    FIRST_REPEATED_PHASE = 1  # the first phase after the prologue
    BINDINGS = 2  # the address of each `DoubleBuffer`, then two `STATE` lists that steps alternate between
    BUFFER_COUNT = 3
    UPDATED_COUNT = 4  # the number of leading buffers that a step updates


class PhaseRecord(IntEnum):
    CALLS = 0  # each call is: function address, length in words, count, arguments
    CALL_COUNT = 1
    TASK_COUNT = 2  # 0 for a callback, at which the driver returns
    TILES_PER_TASK = 3
    SAMPLE_COUNT = 4
    TILE_ALIGNMENT = 5
    SCRATCH = 6
    SCRATCH_BYTES = 7
    PERSISTENT = 8
    PERSISTENT_BYTES = 9
    PARTIAL = 10
    PARTIAL_BYTES = 11


class Control(IntEnum):
    """The control block that the threads share. Words with different writers are in different cache lines."""

    TICKET = 0  # 256 · (the count of parallel phases so far) + the latest one's task count
    PHASE = 1
    STEP = 2
    ORDER = 3
    STATE = 4
    RUNNING = 6  # 1 during a launch, 0 between launches, -1 to stop the workers immediately
    PENDING_TASKS = 16
    FAILED = 32
    THREAD_COUNT = 33
    YIELD_FUNCTION = 34  # the address of sched_yield or SwitchToThread
    EXCEPTION = 35  # a new reference to what a signal handler raised during a loop, or 0
    STEPS_DONE = 48
    RECORDS = 49
    RECORD_STRIDE = 50  # bytes from one step's record to the next
    STEP_COUNT = 51
    PRIMED = 52  # 1 if an earlier launch has run the prologue
    RESUME_PHASE = 53  # the phase after the pending callback, or 0
    CLAIMS = 64  # per task, CLAIM_WORDS apart: the last ticket under which it was claimed


class Driver(NamedTuple):
    """`run_driver(control, thread)`. Thread 0 runs the steps. Workers claim tasks until they time out."""

    def emit(self, builder: IRBuilder) -> None:
        builder.signature = "void @{name}(ptr %control, i64 %thread)"
        _DriverEmitter(builder).emit()


class _DriverEmitter:
    def __init__(self, builder: IRBuilder) -> None:
        self.builder = builder
        self.context = builder.emit_value(f"alloca i64, i32 {CONTEXT_WORDS}")
        self.locals = builder.emit_value("alloca i64, i32 4")

    def _load_control(self, word: Control) -> str:
        return self.builder.load_word("%control", word)

    def _store_control(self, word: Control, value: IntOperand) -> None:
        self.builder.store_word("%control", word, value)

    def _load_acquire(self, word: IntOperand) -> str:
        return self.builder.emit_value(
            f"load atomic i64, ptr {self.builder.get_word_pointer('%control', word)} acquire, align 8"
        )

    def _store_release(self, word: IntOperand, value: IntOperand) -> None:
        pointer = self.builder.get_word_pointer("%control", word)
        self.builder.write(f"store atomic i64 {value}, ptr {pointer} release, align 8")

    def _to_pointer(self, address: IntOperand) -> str:
        return self.builder.emit_value(f"inttoptr i64 {address} to ptr")

    def _to_address(self, pointer: str) -> str:
        return self.builder.emit_value(f"ptrtoint ptr {pointer} to i64")

    def emit(self) -> None:
        builder = self.builder
        builder.store_word(self.context, KernelContext.FIXED, 0)
        builder.store_word(self.context, KernelContext.LOOP_CYCLES, 0)
        builder.store_word(
            self.context,
            KernelContext.FAILED,
            self._to_address(builder.get_word_pointer("%control", Control.FAILED)),
        )
        with builder.emit_if(builder.icmp("ne", "%thread", 0)):
            self._emit_worker_loop()
        with builder.emit_if(builder.icmp("eq", self._load_control(Control.RESUME_PHASE), 0)):
            self._store_control(Control.FAILED, 0)
            self._store_control(Control.STEPS_DONE, 0)
        records, stride = (self._load_control(word) for word in (Control.RECORDS, Control.RECORD_STRIDE))
        with builder.emit_loop(
            self._load_control(Control.STEPS_DONE), self._load_control(Control.STEP_COUNT)
        ) as step:
            record = self._to_pointer(builder.add(records, builder.mul(step, stride)))
            program = self._to_pointer(builder.load_word(record, StepRecord.PROGRAM))
            self._emit_state_list(program, step)
            self._emit_step(record, program, step)
            builder.return_if(builder.icmp("ne", self._load_acquire(Control.FAILED), 0))
            self._emit_buffer_swap(program)
            self._store_control(Control.STEPS_DONE, builder.add(step, 1))

    @contextmanager
    def _loop_over_buffers(self, program: str, count: ProgramRecord) -> Iterator[tuple[IntOperand, str]]:
        """Loop over the first `count` double buffers of `program`."""
        builder = self.builder
        bindings = self._to_pointer(builder.load_word(program, ProgramRecord.BINDINGS))
        end = builder.load_word(program, count)
        with builder.emit_if(builder.icmp("ne", end, 0)), builder.emit_loop(0, end) as index:
            yield index, self._to_pointer(builder.load_word(bindings, index))

    def _emit_state_list(self, program: str, step: IntOperand) -> None:
        """Steps alternate between two lists and write only changes, so other cores keep both in cache."""
        builder = self.builder
        count = builder.load_word(program, ProgramRecord.BUFFER_COUNT)
        list_words = builder.mul(count, 2)
        start = builder.add(count, builder.mul(builder.emit_integer_op("and", step, 1), list_words))
        state = builder.get_word_pointer(
            self._to_pointer(builder.load_word(program, ProgramRecord.BINDINGS)), start
        )
        self._store_control(Control.STATE, self._to_address(state))
        with self._loop_over_buffers(program, ProgramRecord.BUFFER_COUNT) as (index, buffer):
            entry = builder.get_word_pointer(state, builder.mul(index, 2))
            current = builder.load_word(buffer, 0)
            with builder.emit_if(builder.icmp("ne", builder.load_word(entry, 0), current)):
                builder.store_word(entry, 0, current)
                builder.store_word(entry, 1, builder.load_word(buffer, 1))

    def _emit_buffer_swap(self, program: str) -> None:
        """Commit the step: the copies that it wrote become current."""
        with self._loop_over_buffers(program, ProgramRecord.UPDATED_COUNT) as (_, buffer):
            old, new = self.builder.load_word(buffer, 0), self.builder.load_word(buffer, 1)
            self.builder.store_word(buffer, 0, new)
            self.builder.store_word(buffer, 1, old)

    def _emit_step(self, record: str, program: str, step: IntOperand) -> None:
        builder = self.builder
        self._store_control(Control.STEP, self._to_address(record))
        self._store_control(Control.ORDER, builder.load_word(record, StepRecord.ORDER))
        earlier_steps = builder.add(step, self._load_control(Control.PRIMED))
        first = builder.umin(earlier_steps, builder.load_word(program, ProgramRecord.FIRST_REPEATED_PHASE))
        first = builder.emit_integer_op("smax", first, self._load_control(Control.RESUME_PHASE))
        self._store_control(Control.RESUME_PHASE, 0)
        phase_count = builder.load_word(program, ProgramRecord.PHASE_COUNT)
        records = builder.get_word_pointer(program, len(ProgramRecord))
        with (
            builder.emit_if(builder.icmp("slt", first, phase_count)),
            builder.emit_loop(first, phase_count) as index,
        ):
            phase = builder.get_word_pointer(records, builder.mul(index, len(PhaseRecord)))
            task_count = builder.load_word(phase, PhaseRecord.TASK_COUNT)
            is_callback = builder.icmp("eq", task_count, 0)
            with builder.emit_if(is_callback):
                self._store_control(Control.RESUME_PHASE, builder.add(index, 1))
            builder.return_if(is_callback)
            thread_count = builder.umin(task_count, self._load_control(Control.THREAD_COUNT))
            with (
                builder.emit_if(builder.icmp("eq", thread_count, 1)),
                builder.emit_loop(0, task_count) as task,
            ):
                self._emit_task(phase, task)
            with builder.emit_if(builder.icmp("ne", thread_count, 1)):
                next_phase = builder.add(
                    builder.emit_integer_op("or", self._load_control(Control.TICKET), _TASK_COUNT_MASK), 1
                )
                ticket = builder.add(next_phase, task_count)
                self._store_control(Control.PHASE, self._to_address(phase))
                self._store_release(Control.PENDING_TASKS, task_count)
                self._store_release(Control.TICKET, ticket)
                self._emit_task_claims(ticket)
                with self._emit_spin_loop() as (_, exit_conditions):
                    exit_conditions.append(builder.icmp("eq", self._load_acquire(Control.PENDING_TASKS), 0))

    def _emit_worker_loop(self) -> None:
        builder = self.builder
        builder.store_word(self.locals, _SEEN_TICKET, 0)
        with builder.emit_loop(0, 2**62):
            with self._emit_spin_loop() as (spin_count, exit_conditions):
                ticket, running = self._load_acquire(Control.TICKET), self._load_acquire(Control.RUNNING)
                spin_limit = builder.add(_IDLE_SPIN_LIMIT, builder.mul(running, 2**40))
                builder.return_if(builder.icmp("sgt", spin_count, spin_limit))
                exit_conditions.append(
                    builder.icmp("ne", ticket, builder.load_word(self.locals, _SEEN_TICKET))
                )
            builder.store_word(self.locals, _SEEN_TICKET, ticket)
            self._emit_task_claims(ticket)

    @contextmanager
    def _emit_spin_loop(self) -> Iterator[tuple[IntOperand, list[str]]]:
        """Repeat the body until the condition that it appends to the yielded list is true."""
        builder, exit_conditions = self.builder, list[str]()
        label = f"spun{len(builder.lines)}"
        with builder.emit_loop(0, 2**62) as spin_count:
            yield spin_count, exit_conditions
            builder.write(f"br i1 {exit_conditions[0]}, label %{label}, label %{label}.again")
            builder.start_block(f"{label}.again")
            if builder.target.triple.startswith("x86"):
                builder.declare("void @llvm.x86.sse2.pause()")
                builder.write("call void @llvm.x86.sse2.pause()")
            elif builder.target.is_arm:  # `yield` is a no-op on most ARM cores, but `isb` stalls briefly
                builder.declare("void @llvm.aarch64.isb(i32)")
                builder.write("call void @llvm.aarch64.isb(i32 15)")
            with builder.emit_if(builder.icmp("sgt", spin_count, _YIELD_SPIN_LIMIT)):
                builder.emit_value(
                    f"call i32 {self._to_pointer(self._load_control(Control.YIELD_FUNCTION))}()"
                )
        builder.write("unreachable")
        builder.start_block(label)

    def _emit_task_claims(self, ticket: IntOperand) -> None:
        """A thread first claims its own tasks, whose data is in its cache, and then steals any others."""
        builder = self.builder
        task_count = builder.emit_integer_op("and", ticket, _TASK_COUNT_MASK)
        first_task = builder.udiv(
            builder.mul("%thread", task_count), self._load_control(Control.THREAD_COUNT)
        )
        with builder.emit_if(builder.icmp("ne", task_count, 0)), builder.emit_loop(0, task_count) as offset:
            task = builder.emit_integer_op("urem", builder.add(first_task, offset), task_count)
            word = builder.add(builder.mul(task, CLAIM_WORDS), Control.CLAIMS)
            with builder.emit_if(builder.icmp("slt", self._load_acquire(word), ticket)):
                previous_ticket = builder.emit_value(
                    f"atomicrmw max ptr {builder.get_word_pointer('%control', word)}, i64 {ticket} acq_rel"
                )
                # A successful claim proves `ticket` current: its phase cannot end without this task.
                with builder.emit_if(builder.icmp("slt", previous_ticket, ticket)):
                    self._emit_task(self._to_pointer(self._load_control(Control.PHASE)), task)
                    pending = builder.get_word_pointer("%control", Control.PENDING_TASKS)
                    builder.emit_value(f"atomicrmw sub ptr {pending}, i64 1 acq_rel")

    def _emit_task(self, phase: str, task: IntOperand) -> None:
        builder = self.builder
        fields = {word: builder.load_word(phase, word) for word in PhaseRecord}

        def set_base_address(word: KernelContext, index: IntOperand) -> None:
            offset = builder.mul(index, fields[PhaseRecord[f"{word.name}_BYTES"]])
            builder.store_word(self.context, word, builder.add(fields[PhaseRecord[word.name]], offset))

        for name in ("STEP", "ORDER", "STATE"):
            builder.store_word(self.context, KernelContext[name], self._load_control(Control[name]))
        set_base_address(KernelContext.SCRATCH, "%thread")
        set_base_address(KernelContext.PARTIAL, task)
        builder.store_word(self.context, KernelContext.TASK_INDEX, task)
        builder.store_word(self.context, KernelContext.TASK_COUNT, fields[PhaseRecord.TASK_COUNT])
        batch_size, tile_alignment, tiles_per_task = (
            fields[PhaseRecord[name]] for name in ("SAMPLE_COUNT", "TILE_ALIGNMENT", "TILES_PER_TASK")
        )
        unit_count = builder.add(builder.udiv(builder.sub(batch_size, 1), tile_alignment), 1)
        tile_count = builder.mul(tiles_per_task, fields[PhaseRecord.TASK_COUNT])
        builder.store_word(self.context, KernelContext.IS_FIRST_TILE, 1)
        with builder.emit_loop(0, tiles_per_task) as local_tile:
            tile = builder.add(builder.mul(task, tiles_per_task), local_tile)
            start, end = (
                builder.mul(builder.udiv(builder.mul(k, unit_count), tile_count), tile_alignment)
                for k in (tile, builder.add(tile, 1))
            )
            with builder.emit_if(builder.icmp("slt", start, end)):
                set_base_address(KernelContext.PERSISTENT, tile)
                builder.store_word(self.context, KernelContext.TILE_START, start)
                builder.store_word(
                    self.context,
                    KernelContext.SAMPLE_COUNT,
                    builder.sub(builder.smin(end, batch_size), start),
                )
                builder.store_word(self.context, KernelContext.PADDED_SAMPLE_COUNT, builder.sub(end, start))
                builder.store_word(self.locals, _NEXT_CALL, fields[PhaseRecord.CALLS])
                with builder.emit_loop(0, fields[PhaseRecord.CALL_COUNT]):
                    builder.emit_next_call(builder.get_word_pointer(self.locals, _NEXT_CALL), self.context)
                builder.store_word(self.context, KernelContext.IS_FIRST_TILE, 0)
