"""Compiles a trace to a plan: machine code, and a command buffer with unresolved addresses."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..autograd.arrays import Shape
from ..autograd.core import OpKind
from ..ir.trace import ARRAY, INPUT, SCALAR, STATE, Op, Trace
from .backend_settings import get_settings
from .codegen.driver import Driver
from .codegen.llvm import compile_kernels
from .codegen.loop_kernel import CYCLES_PER_POLL
from .codegen.target import Target, get_host_target
from .explain import format_plan
from .memory import (
    CACHE_LINE_BYTES,
    OVERREAD_BYTES,
    Buffer,
    DType,
    KernelContext,
    StepRecord,
    StoreMode,
    UnsupportedOpError,
    View,
    get_padded_bytes,
    make_dense_view,
    round_up,
)
from .passes.batch_axis import find_splits, get_table_batch_axes, infer_batch_axes
from .passes.callbacks import extract_callbacks, select_blas_products
from .passes.cost_model import Thresholds
from .passes.kernel_launch import Callback
from .passes.lower_loops import count_loop_cycles
from .passes.lower_rows import find_in_place_updates, make_commit_phases
from .passes.lowering import LOWERINGS, Result, lower_graph
from .passes.lowering_context import LoweringContext
from .passes.primitives import CALLBACK, IOTA
from .passes.scheduling import PhaseKind, allocate_buffers, schedule_launches
from .passes.simplify import simplify_ops
from .passes.tiling import MAX_TASKS, choose_lane_count, choose_tiling
from .runtime.command_buffer import CommandBuffer
from .runtime.thread_pool import StepTiming


class Batching(NamedTuple):
    """Declares that a trace's first inputs are batches of rows from tables, which are read in place."""

    tables: tuple[tuple[Any, ...], ...]  # strides if dense; the dtypes of its arrays if sparse
    batch_size: int
    full_batch_size: int  # a short last batch shares the kernels of this size
    is_batch_invariant: bool  # every step of a launch reads the same rows


class PlanKey(NamedTuple):
    """The cache key: everything that a plan depends on."""

    ops: tuple[Op, ...]
    outputs: tuple[int, ...]
    updates: tuple[tuple[int, int], ...]
    tensor_count: int
    column_major: frozenset[int]  # the indices of the tensors that are stored in that order
    batching: Batching | None
    target: Target
    thresholds: Thresholds


class RecordField(NamedTuple):
    """The location of an input or output in a step's record."""

    address: int
    shape: Shape
    dtype: DType


def _check_supported(ops: list[Op]) -> None:
    for op in ops:
        if op.kind is OpKind.LOOP:
            _check_supported(op.param("body").ops)
            if not op.param("length"):
                raise UnsupportedOpError("the step has a loop of no steps")
        if op.dtype.hasobject and (op.kind is OpKind.LOOP or op.primitive is CALLBACK):  # several results
            continue
        if op.kind is not OpKind.SOURCE and op.primitive not in LOWERINGS:
            raise UnsupportedOpError(f"{op.name} has no native implementation")
        if not op.dtype.isnative or (op.dtype.kind not in "biu" and op.dtype not in (np.float32, np.float64)):
            raise UnsupportedOpError(f"{op.dtype} has no native implementation")
        if 0 in op.shape:
            raise UnsupportedOpError("the step has an empty array")


class Plan:
    callbacks: Sequence[Callable[..., Any]] = ()  # empty in the cached plan; set on each trace's copy

    def __init__(self, key: PlanKey) -> None:
        target, batching = key.target, key.batching
        self.tables = batching.tables if batching else ()
        self.sizes: Counter[KernelContext] = Counter()
        self.scalars: list[tuple[int, bytes]] = []  # (address, value), written before the first step
        self.constants: list[tuple[int, int]] = []
        self.timings: dict[tuple[int, bool], StepTiming] = {}  # by thread count and `force_parallel`
        updates = dict(key.updates)
        ops, roots = simplify_ops(key.ops, [*key.outputs, *updates.values()])
        outputs, updates = (
            roots[: len(key.outputs)],
            dict(zip(updates, roots[len(key.outputs) :], strict=True)),
        )
        in_place = find_in_place_updates(ops, roots, updates)
        self.in_place_axes = {index: ops[value_id].param("axis") for index, value_id in in_place.items()}
        swapped = [index for index in updates if index not in in_place]
        self.state_order = list(dict.fromkeys([*swapped, *range(key.tensor_count)]))
        self._column_major = key.column_major
        self._slots = {index: 2 * position for position, index in enumerate(self.state_order)}
        _check_supported(ops)

        self.record_bytes = 8 * len(StepRecord)
        input_ops = [op for op in key.ops if op.primitive is INPUT][len(self.tables) :]
        self.inputs = [self._add_record_field(op) for op in input_ops]
        self.outputs = [self._add_record_field(ops[value_id]) for value_id in outputs]
        self.record_bytes = round_up(self.record_bytes, 8)

        if batching:
            batch_size = batching.batch_size
            full_batch_size = batching.full_batch_size
            source_axes = get_table_batch_axes(ops, len(self.tables))
        else:
            batch_size, source_axes = infer_batch_axes(ops, roots, set(updates))
            full_batch_size = batch_size
        # A small batch would leave most lanes idle, so its features are vectorised instead.
        is_tiled = (
            batch_size > 1
            and full_batch_size >= key.thresholds.min_lane_utilization * choose_lane_count(ops, target)
        )
        splits = find_splits(ops, source_axes, roots) if is_tiled else {}
        self.ops = select_blas_products(ops, splits, target.core_count)
        if self.ops != ops:
            ops, splits = self.ops, find_splits(self.ops, source_axes, roots) if is_tiled else {}
        self.tiling = choose_tiling(
            ops, splits, batch_size, full_batch_size, target, is_multi_step=bool(batching)
        )

        context = LoweringContext(ops, roots, splits, self.tiling, target)
        context.in_place_ids = set(in_place.values())
        context.lowered = {
            value_id: self._lower_source(op) for value_id, op in enumerate(ops) if op.kind is OpKind.SOURCE
        }
        # Tiles of these tensors are cached between launches, so the caller must report changes to them.
        data_ids = [value_id for value_id in source_axes if ops[value_id].primitive is STATE]
        self.data_tensors = [ops[value_id].param("index") for value_id in data_ids]
        for value_id in data_ids:
            context.lowered[value_id].buffer.is_data = True
        self.results = [
            Result(value_id, StoreMode.OUTPUT, _make_record_view(field), f"output {output_index}")
            for output_index, (value_id, field) in enumerate(zip(outputs, self.outputs, strict=True))
        ]
        for index in swapped:
            value_id = updates[index]
            destination = self._make_state_view(KernelContext.NEW_STATE, ops[value_id], index)
            self.results.append(Result(value_id, StoreMode.STATE, destination, f"update of tensor({index})"))
        self.phases = schedule_launches(
            lower_graph(context, self.results), self.tiling, batching.is_batch_invariant if batching else True
        )
        self.phases += make_commit_phases(context)
        if not self.phases:
            raise UnsupportedOpError("the step has no output, state update or check")
        allocate_buffers(self.phases, self.sizes)
        calls = [call for phase in self.phases for call in phase.calls]
        kernels = [kernel_call.kernel for call in calls for kernel_call in call.iter_calls()]
        self.functions = compile_kernels(
            [Driver(), *[kernel for kernel in kernels if not isinstance(kernel, Callback)]], target
        )
        self.command_buffer = CommandBuffer(
            self.phases, self.functions, self.sizes, self.tiling, key.tensor_count, len(swapped)
        )
        kinds = {phase.kind for phase in self.phases}
        self.max_thread_count = MAX_TASKS if PhaseKind.PARALLEL in kinds else self.tiling.task_count
        self.has_callbacks = PhaseKind.CALLBACK in kinds
        tile_count = self.tiling.task_count * self.tiling.tiles_per_task
        self.polls_signals = count_loop_cycles(calls) * tile_count > CYCLES_PER_POLL

    def explain(self) -> str:
        names = [(result.value_id, result.name) for result in self.results]
        return format_plan(self.ops, names, self.phases, self.tiling)

    def _add_record_field(self, op: Op) -> RecordField:
        """Scalars are packed tightly, since a multi-step launch has one record per step."""
        size = math.prod(op.shape)
        address = round_up(self.record_bytes, 8 if size == 1 else CACHE_LINE_BYTES)
        self.record_bytes = address + (8 if size == 1 else get_padded_bytes(size, op.dtype) + OVERREAD_BYTES)
        return RecordField(address, op.shape, op.dtype)

    def _make_state_view(self, space: KernelContext, op: Op, index: int) -> View:
        view = make_dense_view(space, op.dtype, op.shape, 0)
        view.buffer.slot = self._slots[index] + (space == KernelContext.NEW_STATE)
        return view._replace(strides=(1, op.shape[0])) if index in self._column_major else view

    def _make_table_views(self, op: Op, index: int) -> View | list[View]:
        """One view for each word of the table's `get_source_words`."""
        layout = self.tables[index]
        first = sum(1 if _is_dense(earlier) else len(earlier) + 1 for earlier in self.tables[:index])
        if _is_dense(layout):
            return View(Buffer(KernelContext.FIXED, op.dtype, address=0, source=first), op.shape, layout)
        return [
            View(Buffer(KernelContext.FIXED, dtype, address=0, source=k), (), ())
            for k, dtype in enumerate([*layout, np.dtype(np.int64)], first)
        ]

    def _lower_source(self, op: Op) -> View | list[View]:
        if op.primitive is STATE:
            return self._make_state_view(KernelContext.STATE, op, op.param("index"))
        if op.primitive is INPUT:
            index = op.param("index")
            if index >= len(self.tables):
                return _make_record_view(self.inputs[index - len(self.tables)])
            return self._make_table_views(op, index)
        address = self.sizes[KernelContext.FIXED]
        view = make_dense_view(KernelContext.FIXED, op.dtype, op.shape, address)
        self.sizes[KernelContext.FIXED] += view.buffer.byte_count
        if op.primitive in (SCALAR, ARRAY):
            self.scalars.append((address, op.param("bytes")))
        elif op.primitive is IOTA:
            self.scalars.append((address, IOTA.forward(op.shape, op.dtype, op.param("step")).tobytes()))
        else:
            self.constants.append((address, op.param("index")))
        return view


def _is_dense(layout: tuple[Any, ...]) -> bool:
    return isinstance(layout[0], int)


def _make_record_view(field: RecordField) -> View:
    return make_dense_view(KernelContext.STEP, field.dtype, field.shape, field.address)


_get_cached_plan = lru_cache(maxsize=32)(Plan)


def compile_trace(
    trace: Trace, batching: Batching | None = None, column_major: frozenset[int] = frozenset()
) -> Plan:
    """The INPUT ops of `trace` must be in index order."""
    outputs, updates = tuple(trace.outputs), tuple(trace.updates.items())
    ops, functions = extract_callbacks(trace.ops)
    settings = get_settings()
    target = settings.target or get_host_target()
    key = PlanKey(
        ops, outputs, updates, len(trace.tensors), column_major, batching, target, settings.thresholds
    )
    plan = copy.copy(_get_cached_plan(key))
    plan.callbacks = functions
    return plan
