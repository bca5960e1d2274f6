"""The command buffer: the phases and calls that the driver executes, with relocatable addresses."""

import ctypes
from collections import Counter
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ...autograd.arrays import Shape
from ..codegen.driver import PhaseRecord, ProgramRecord
from ..codegen.llvm import CompiledKernel, Kernel
from ..codegen.loop_kernel import HEADER_WORDS, get_python_functions
from ..memory import CONTEXT_WORDS, OVERREAD_BYTES, PAGE_BYTES, KernelContext, View, round_up
from ..passes.kernel_launch import Callback, KernelCall
from ..passes.scheduling import Phase, PhaseKind
from ..passes.tiling import Tiling

_UNTILED_SAMPLE_COUNT = 2**20  # the driver skips a task without samples, so untiled phases use this


class RelocationBase(IntEnum):
    """The base that linking adds to a word. The tables' `get_source_words` start at `SOURCES`."""

    ZERO = 0
    COMMANDS = 1
    MEMORY = 2
    SCRATCH = 3
    BINDINGS = 4
    THREAD_COUNT = 5
    SOURCES = 6


class _Word(NamedTuple):
    value: int
    base: int = RelocationBase.ZERO
    increments: Shape = ()  # per step of each enclosing loop


class CommandBuffer:
    """A `ProgramRecord`, a `PhaseRecord` for each phase, and then their calls."""

    def __init__(
        self,
        phases: list[Phase],
        functions: Mapping[Kernel, CompiledKernel],
        sizes: Counter[KernelContext],
        tiling: Tiling,
        buffer_count: int,
        updated_count: int,
    ) -> None:
        # Each task has separate pages, or hardware prefetching would cause false sharing.
        self._partial_offset, self._partial_bytes, self.scratch_bytes = (
            round_up(sizes[space] + OVERREAD_BYTES, PAGE_BYTES)
            for space in (KernelContext.FIXED, KernelContext.PARTIAL, KernelContext.SCRATCH)
        )
        persistent_offset = self._partial_offset + tiling.task_count * self._partial_bytes
        persistent_bytes = sizes[KernelContext.PERSISTENT]
        self.memory_bytes = (
            persistent_offset + tiling.task_count * tiling.tiles_per_task * persistent_bytes + OVERREAD_BYTES
        )

        words = [
            (len(phases), RelocationBase.ZERO),
            (int(phases[0].kind is PhaseKind.PROLOGUE), RelocationBase.ZERO),
        ]
        words += [
            (0, RelocationBase.BINDINGS),
            (buffer_count, RelocationBase.ZERO),
            (updated_count, RelocationBase.ZERO),
        ]
        calls: list[tuple[int, int]] = []
        for phase in phases:
            is_tiled = phase.kind in (PhaseKind.TILED, PhaseKind.PROLOGUE)
            first_call = 8 * (len(ProgramRecord) + len(phases) * len(PhaseRecord) + len(calls))
            relocated = {
                PhaseRecord.CALLS: (first_call, RelocationBase.COMMANDS),
                PhaseRecord.SCRATCH: (0, RelocationBase.SCRATCH),
                PhaseRecord.PERSISTENT: (persistent_offset, RelocationBase.MEMORY),
                PhaseRecord.PARTIAL: (self._partial_offset, RelocationBase.MEMORY),
            }
            if phase.kind is PhaseKind.PARALLEL:
                relocated[PhaseRecord.TASK_COUNT] = (0, RelocationBase.THREAD_COUNT)
            if phase.kind is PhaseKind.CALLBACK:
                relocated[PhaseRecord.TASK_COUNT] = (0, RelocationBase.ZERO)
            absolute = {
                PhaseRecord.CALL_COUNT: len(phase.calls),
                PhaseRecord.TASK_COUNT: tiling.task_count if is_tiled else 1,
                PhaseRecord.TILES_PER_TASK: tiling.tiles_per_task if is_tiled else 1,
                PhaseRecord.SAMPLE_COUNT: tiling.batch_size if is_tiled else _UNTILED_SAMPLE_COUNT,
                PhaseRecord.TILE_ALIGNMENT: tiling.tile_alignment,
                PhaseRecord.SCRATCH_BYTES: self.scratch_bytes,
                PhaseRecord.PERSISTENT_BYTES: persistent_bytes,
                PhaseRecord.PARTIAL_BYTES: self._partial_bytes,
            }
            words += [relocated.get(field) or (absolute[field], RelocationBase.ZERO) for field in PhaseRecord]
            for call in phase.calls:
                if not isinstance(call.kernel, Callback):
                    calls += [word[:2] for word in self._encode_call(call, functions)]
        self.words, self.bases = np.array([*words, *calls], np.int64).T.copy()

    def _encode_call(self, call: KernelCall, functions: Mapping[Any, CompiledKernel]) -> list[_Word]:
        arguments = [word for view in call.operands for word in self._encode_operand(view)]
        arguments += map(_Word, call.scalar_args)
        if call.inner_calls:  # see `LoopArgument`
            words = [word for inner in call.inner_calls for word in self._encode_call(inner, functions)]
            increments = [word.increments[call.loop_depth : call.loop_depth + 1] for word in words]
            pairs = [(index, *increment) for index, increment in enumerate(increments) if any(increment)]
            header = ctypes.addressof(get_python_functions()), len(call.inner_calls), len(words), len(pairs)
            arguments += [*map(_Word, header), *words, *[_Word(value) for pair in pairs for value in pair]]
        return [
            *map(_Word, (functions[call.kernel].address, HEADER_WORDS + len(arguments), call.count)),
            *arguments,
        ]

    def _encode_operand(self, view: View) -> list[_Word]:
        buffer = view.buffer.root
        assert buffer.address is not None
        space, address = buffer.space, buffer.address + view.offset * buffer.dtype.itemsize
        increments = tuple([stride * buffer.dtype.itemsize for stride in view.step_strides])
        if buffer.slot is not None:
            return [_Word(CONTEXT_WORDS + buffer.slot), _Word(address, increments=increments)]
        if view.task is not None:
            space = KernelContext.FIXED
            address = address + self._partial_offset + view.task * self._partial_bytes
        base = RelocationBase.MEMORY if buffer.source is None else RelocationBase.SOURCES + buffer.source
        return [
            _Word(space),
            _Word(address, base if space == KernelContext.FIXED else RelocationBase.ZERO, increments),
        ]
