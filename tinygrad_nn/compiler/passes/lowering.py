"""Lowers each op of a graph to a view, an expression or a kernel launch."""

from collections.abc import Callable
from typing import NamedTuple

from ...autograd import core
from ...autograd.core import OpKind, Primitive
from ...ir import loop
from ...ir.trace import INPUT, REQUIRE, REQUIRE_FINITE
from ...ops import sparse, structural
from ..codegen.elementwise import ELEMENTWISE_EMITTERS
from ..codegen.ir_builder import BOOL
from ..codegen.linalg_kernel import LINALG_PRIMITIVES
from ..memory import KernelContext, StoreMode, View
from . import lower_linalg, lower_loops, lower_matmul, lower_movement, lower_rows
from .fusion import Expression
from .kernel_launch import Callback, KernelCall, KernelLaunch, PreparedLaunch
from .lowering_context import Layout, LoweringContext, apply_elementwise, make_cast
from .primitives import BLAS_PRODUCT, CALLBACK, COMBINERS


class Result(NamedTuple):
    """A value that leaves the step, as an output or as a tensor's new state."""

    value_id: int
    store_mode: StoreMode
    destination: View
    name: str


def lower_graph(context: LoweringContext, results: list[Result]) -> list[KernelLaunch]:
    """The kernel launches, in a valid execution order. `context.lowered` must hold the graph's sources."""
    in_place_products = lower_movement.find_in_place_products(context)
    untiled_checks = []
    for value_id, op in enumerate(context.ops):
        if op.kind is OpKind.CHECK and value_id not in context.splits:
            untiled_checks.append(value_id)
        elif op.kind is not OpKind.SOURCE and value_id not in in_place_products:
            value = context.lowered[value_id] = LOWERINGS[op.primitive](context, value_id)
            if isinstance(value, Expression) and value.annotation is None:
                value.annotation = value_id
    for result in results:
        _store_result(context, result)
    for value_id in untiled_checks:  # last, so that they fuse with the update that reads the same values
        _lower_check(context, value_id)
    return context.fuser.launches


def _store_result(context: LoweringContext, result: Result) -> None:
    value_id, store_mode, destination, name = result
    layout, annotation = context.get_layout(value_id), f"store %{value_id} as {name}"
    # A tile's booleans are masks, which must be converted to 0 or 1 in an output.
    if store_mode is StoreMode.OUTPUT and layout.axis is not None and destination.buffer.dtype != BOOL:
        tile = context.get_view(value_id, layout.axis)
        if tile.buffer.space == KernelContext.SCRATCH:
            return context.copy_tile_to_rows(destination, tile, layout.axis, annotation)
    untiled = Layout(layout.shape, None)
    value = make_cast(context.get_expression(value_id, None, untiled), destination.buffer.dtype)
    context.fuser.add_sink(store_mode, value, destination.permute(untiled.loops), annotation=annotation)


def _lower_cast(context: LoweringContext, value_id: int) -> View | Expression:
    op, layout = context.ops[value_id], context.get_layout(value_id)
    (source,), (axis,) = op.inputs, context.get_input_axes(value_id)
    if context.ops[source].primitive is INPUT and layout.axis == 0:
        return context.get_view(source, 0, op.dtype)  # the transpose converts the dtype
    return make_cast(context.get_expression(source, axis, layout), op.dtype)


def _lower_elementwise(context: LoweringContext, value_id: int) -> View | Expression:
    op, layout = context.ops[value_id], context.get_layout(value_id)
    if op.primitive is core.add and (merged := _try_merge_partial_sums(context, value_id)):
        return merged
    sources = zip(op.inputs, context.get_input_axes(value_id), strict=True)
    operands = [context.get_expression(source, axis, layout) for source, axis in sources]
    return apply_elementwise(op, operands, layout.domain)


def _try_merge_partial_sums(context: LoweringContext, value_id: int) -> View | None:
    """Accumulate all gradient contributions to a reused weight in one buffer of partial sums."""
    inputs = context.ops[value_id].inputs
    if value_id in context.splits or not context.single_use_partials.issuperset(inputs):
        return None
    accumulator: View = context.lowered[inputs[0]]
    other: View = context.lowered[inputs[1]]
    same_layout = (
        other._replace(buffer=accumulator.buffer) == accumulator
        and other.buffer.dtype == accumulator.buffer.dtype
    )
    if not same_layout or accumulator.buffer.combine is not core.add or other.buffer.combine is not core.add:
        return None
    other.buffer.alias_of = accumulator.buffer
    accumulator.buffer.last_write_position = max(
        accumulator.buffer.last_write_position, other.buffer.last_write_position
    )
    if context.use_counts[value_id] == 1:
        context.single_use_partials.add(value_id)
    return accumulator


def _lower_reduction(context: LoweringContext, value_id: int) -> View:
    op = context.ops[value_id]
    (source,), (axis,) = op.inputs, context.get_input_axes(value_id)
    source_layout = Layout(context.ops[source].shape, axis)
    value = make_cast(context.get_expression(source, axis, source_layout), op.dtype)
    result = context.allocate_result(value_id)
    reduced_axes = tuple(
        loop_index for loop_index, k in enumerate(source_layout.loops) if k in op.param("axes")
    )
    destination = result.broadcast(source_layout.shape).permute(source_layout.loops)
    context.fuser.add_sink(COMBINERS[op.primitive], value, destination, reduced_axes, annotation=value_id)
    return result


def _lower_check(context: LoweringContext, value_id: int) -> None:
    op = context.ops[value_id]
    (source,), (axis,) = op.inputs, context.get_input_axes(value_id)
    value = context.get_expression(source, axis, Layout(context.ops[source].shape, axis))
    if op.primitive is REQUIRE:
        context.fuser.add_sink(REQUIRE, make_cast(value, BOOL), annotation=value_id)
    elif value.dtype.kind == "f":
        context.fuser.add_sink(REQUIRE_FINITE, value, annotation=value_id)


def _lower_callback(context: LoweringContext, value_id: int) -> View | list[View]:
    op = context.ops[value_id]
    inputs = [context.get_callback_view(source) for source in op.inputs]
    result_types = op.param("result_types") if op.dtype.hasobject else [(op.shape, op.dtype)]
    results = [context.allocate_view(Layout(shape, None), dtype) for shape, dtype in result_types]
    call = KernelCall(Callback(op.param("function_index"), len(results)), [*inputs, *results], [value_id])
    context.fuser.append(PreparedLaunch(False, inputs, results, kernel_call=call))
    return results if op.dtype.hasobject else results[0]


def _lower_blas_product(context: LoweringContext, value_id: int) -> View:
    """A callback that computes `result = left @ right`."""
    op = context.ops[value_id]
    *input_labels, (row, column) = op.param("labels")
    matrices: dict[str, View] = {}
    for source, labels in zip(op.inputs, input_labels, strict=True):
        view = context.get_callback_view(source, op.dtype)
        (rows, columns), (row_stride, column_stride) = view.shape, view.strides
        if not (column_stride == 1 and row_stride >= columns) and not (
            row_stride == 1 and column_stride >= rows
        ):
            view = context.copy_view(view, Layout(view.shape, None), source)  # BLAS needs one unit stride
        if row in labels:
            matrices[row] = view if labels[0] == row else view.permute((1, 0))
        else:
            matrices[column] = view if labels[1] == column else view.permute((1, 0))
    inputs = [matrices[row], matrices[column]]
    result = context.allocate_view(context.get_layout(value_id), op.dtype)
    call = KernelCall(Callback(None), [*inputs, result], [value_id])
    context.fuser.append(PreparedLaunch(False, inputs, [result], kernel_call=call))
    return result


LOWERINGS: dict[Primitive, Callable[[LoweringContext, int], object]] = {
    **dict.fromkeys(ELEMENTWISE_EMITTERS, _lower_elementwise),
    **dict.fromkeys(COMBINERS, _lower_reduction),
    **dict.fromkeys(
        (core.reshape, core.transpose, core.broadcast, structural.strided_slice), lower_movement.lower_view_op
    ),
    **dict.fromkeys((sparse.sparse_dot, sparse.sparse_outer), lower_matmul.lower_sparse),
    **dict.fromkeys(LINALG_PRIMITIVES, lower_linalg.lower_linalg),
    **dict.fromkeys((REQUIRE, REQUIRE_FINITE), _lower_check),
    **lower_rows.ROW_LOWERINGS,
    core.cast: _lower_cast,
    structural.slice_scatter_add: lower_movement.lower_slice_scatter_add,
    structural.take: lower_movement.lower_take,
    structural.scatter: lower_movement.lower_scatter,
    structural.contract: lower_matmul.lower_contract,
    loop.loop: lambda context, value_id: lower_loops.lower_loop(context, value_id, lower_graph),
    loop.loop_result: lower_loops.lower_loop_result,
    CALLBACK: _lower_callback,
    BLAS_PRODUCT: _lower_blas_product,
}
