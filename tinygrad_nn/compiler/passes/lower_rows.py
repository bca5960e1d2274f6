"""Lowers the ops of a row-sparse update, whose row count is known only at run time.

A state update that only replaces rows has no second copy. Its new rows are staged, and the step's last phase
writes them in place if every check has passed.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping

from ...autograd.core import Primitive
from ...ir.trace import STATE, Op
from ...ops import rows
from ..backend_settings import get_settings
from ..codegen.ir_builder import INT64
from ..codegen.row_kernels import RowSet, SaveRowsKernel, SumRowsKernel, UniqueRowsKernel, WriteRowsKernel
from ..memory import Buffer, KernelContext, StoreMode, View, make_dense_view
from .fusion import Expression, make_load
from .kernel_launch import KernelCall, PreparedLaunch
from .lower_movement import make_gather_view
from .lowering_context import Layout, LoweringContext
from .scheduling import Phase, PhaseKind


def find_in_place_updates(ops: list[Op], roots: list[int], updates: Mapping[int, int]) -> dict[int, int]:
    """The items of `updates` that replace rows of their own tensor, and that the step does not read."""
    use_counts = Counter([*(value_id for op in ops for value_id in op.inputs), *roots])
    return {
        index: value_id
        for index, value_id in updates.items()
        if ops[value_id].primitive is rows.write_rows
        and use_counts[value_id] == 1
        and (table := ops[ops[value_id].inputs[0]]).primitive is STATE
        and table.param("index") == index
    }


def make_commit_phases(context: LoweringContext) -> list[Phase]:
    calls = context.commit_calls
    is_large = sum(call.parallel_work for call in calls) >= get_settings().thresholds.min_parallel_elements
    save_calls = [_make_save_call(call) for call in calls]
    if is_large:
        return [Phase(PhaseKind.SERIAL, save_calls), Phase(PhaseKind.PARALLEL, calls)]
    return [Phase(PhaseKind.SERIAL, save_calls + calls)] if calls else []


def _make_save_call(write_call: KernelCall) -> KernelCall:
    write, (index, _, table) = write_call.kernel, write_call.operands
    assert isinstance(write, WriteRowsKernel)
    annotation = f"the rows that %{write_call.annotations[0]} replaces"
    return KernelCall(SaveRowsKernel(write), [index, table], [annotation])


def _get_row_set(op: Op) -> RowSet:
    return RowSet(op.param("capacity"), op.param("length"))


def _get_source_views(context: LoweringContext, value_id: int) -> tuple[list[View], int]:
    """The operands for an index vector and its stride, or for a CSR table and 0."""
    if isinstance(csr_views := context.lowered[value_id], list):
        return csr_views, 0
    view = context.get_view(value_id, None)
    return [view], view.strides[0]


def lower_unique_rows(context: LoweringContext, value_id: int) -> View:
    op = context.ops[value_id]
    row_set, (source, stride) = _get_row_set(op), _get_source_views(context, op.inputs[0])
    buffer = Buffer(KernelContext.FIXED, INT64, row_set.word_count)
    buffer.row_count = View(buffer, (), (), row_set.capacity)
    operands = [*source, index := View(buffer, op.shape, (1,))]
    kernel = UniqueRowsKernel(tuple(view.buffer.dtype for view in operands), row_set, stride)
    call = KernelCall(kernel, operands, [value_id], context.ops[op.inputs[0]].shape[0])
    context.fuser.append(PreparedLaunch(False, source, [index], kernel_call=call))
    return index


def lower_sum_rows(context: LoweringContext, value_id: int) -> View:
    op = context.ops[value_id]
    source_id, gradient_id, index_id = op.inputs
    source, stride = _get_source_views(context, source_id)
    index, gradient = context.lowered[index_id], context.get_view(gradient_id, None)
    totals = make_dense_view(KernelContext.FIXED, op.dtype, op.shape)
    totals.buffer.row_count = index.buffer.row_count
    operands = [*source, index, gradient, totals]
    dtypes, row_set = tuple(view.buffer.dtype for view in operands), _get_row_set(context.ops[index_id])
    kernel = SumRowsKernel(dtypes, row_set, stride, op.shape[1], context.tiling.lanes, gradient.strides)
    call = KernelCall(kernel, operands, [value_id], gradient.shape[0])
    context.fuser.append(PreparedLaunch(False, operands[:-1], [totals], kernel_call=call))
    return totals


def _view_rows(table: View, op: Op) -> View:
    return table.permute((1, 0)) if op.param("axis") else table


def lower_gather_rows(context: LoweringContext, value_id: int) -> Expression:
    op = context.ops[value_id]
    table, index = (context.get_view(source, None) for source in op.inputs)
    return make_load(make_gather_view(_view_rows(table, op), index, context.get_layout(value_id)), False)


def lower_write_rows(context: LoweringContext, value_id: int) -> View:
    op, is_in_place = context.ops[value_id], value_id in context.in_place_ids
    table_id, index_id, rows_id = op.inputs
    layout, index = Layout(context.ops[rows_id].shape, None), context.lowered[index_id]
    staged = make_dense_view(KernelContext.FIXED, op.dtype, layout.shape)
    context.fuser.add_sink(
        StoreMode.STATE,
        context.get_expression(rows_id, None, layout),
        staged.permute(layout.loops),
        annotation=f"stage %{rows_id} for %{value_id}",
    )
    table = context.get_view(table_id, None)
    if not is_in_place:
        table = context.copy_view(table, Layout(op.shape, None), table_id)
    kernel = WriteRowsKernel(
        (INT64, op.dtype, op.dtype),
        _get_row_set(context.ops[index_id]),
        layout.shape[1],
        context.tiling.lanes,
        _view_rows(table, op).strides,
    )
    call = KernelCall(kernel, [index, staged, table], [value_id], parallel_work=math.prod(layout.shape))
    if is_in_place:
        context.commit_calls.append(call)
    else:
        context.fuser.append(PreparedLaunch(False, [index, staged, table], [table], kernel_call=call))
    return table


ROW_LOWERINGS: dict[Primitive, Callable[[LoweringContext, int], View | Expression]] = {
    rows.unique_rows: lower_unique_rows,
    rows.sum_rows: lower_sum_rows,
    rows.gather_rows: lower_gather_rows,
    rows.write_rows: lower_write_rows,
}
