"""Lowers data-movement ops. One that a strided view can express needs no kernel."""

import math

import numpy as np

from ...autograd import core
from ...ir.trace import Op
from ...ops.structural import Span, Spans, contract, make_full_span, slice_scatter_add, strided_slice
from ..memory import IndexLookup, KernelContext, StoreMode, View, make_dense_view
from .fusion import Domain, Expression, make_load
from .lower_matmul import lower_contract, lower_contract_into
from .lowering_context import Layout, LoweringContext, is_partial, make_cast
from .primitives import LITERAL


def lower_view_op(context: LoweringContext, value_id: int) -> View | Expression:
    """Lower a reshape, transpose, broadcast or strided slice."""
    op, layout = context.ops[value_id], context.get_layout(value_id)
    (source,), (axis,) = op.inputs, context.get_input_axes(value_id)
    value, source_layout = context.lowered[source], Layout(context.ops[source].shape, axis)
    if _preserves_order(op, source_layout, layout):  # the value can stay in registers, or as partial sums
        if isinstance(value, Expression) and context.get_layout(source).axis == axis:
            return value
        if is_partial(value) and axis is None:
            if source in context.single_use_partials and context.use_counts[value_id] == 1:
                context.single_use_partials.add(value_id)
            return layout.expand_view(value.permute(source_layout.loops))
    if op.primitive is strided_slice and axis is None and (rows := _try_slice_tile(context, value_id)):
        return rows
    view = context.get_view(source, axis)
    if op.primitive is core.transpose:
        return view.permute(op.param("axes"))
    if op.primitive is core.broadcast:
        return view.broadcast(op.shape)
    if op.primitive is strided_slice:
        return view.slice_spans(op.param("spans"))
    reshaped = _try_reshape_to_domain(view.permute(source_layout.loops), layout.domain)
    if reshaped is None:
        reshaped = _try_reshape_to_domain(
            context.copy_view(view, source_layout, source).permute(source_layout.loops), layout.domain
        )
    assert reshaped
    return layout.expand_view(reshaped)


def _try_slice_tile(context: LoweringContext, value_id: int) -> View | None:
    """A slice along the batch axis of a tiled value. Only the selected features are copied from the tiles."""
    op = context.ops[value_id]
    (source,), spans = op.inputs, op.param("spans")
    source_shape, axis = context.get_layout(source)
    if axis is None:
        return None
    tile = context.get_view(source, axis)
    features = tile.slice_spans((*spans[:axis], make_full_span(source_shape[axis]), *spans[axis + 1 :]))
    if tile.buffer.space != KernelContext.SCRATCH or 2 * math.prod(features.shape) >= math.prod(source_shape):
        return None
    rows = make_dense_view(KernelContext.FIXED, op.dtype, features.shape)
    row_axis = sum(len(span.lengths) for span in spans[:axis])
    context.copy_tile_to_rows(rows, features, row_axis, f"copy the features of %{value_id} from the tile")
    return rows.slice_spans(
        tuple(spans[axis] if k == row_axis else make_full_span(n) for k, n in enumerate(rows.shape))
    )


def _preserves_order(op: Op, source_layout: Layout, after: Layout) -> bool:
    """Whether a nest visits the same elements in the same order before and after `op`."""
    if op.primitive is strided_slice or source_layout.domain != after.domain:
        return False
    if op.primitive is core.transpose:
        return tuple(op.param("axes")[k] for k in after.loops) == source_layout.loops
    return True


def _try_reshape_to_domain(view: View, domain: Domain) -> View | None:
    """`view` reshaped to `domain`, preserving a tile's batch axis. None if that needs a copy."""
    if not domain.is_tiled:
        return view.try_reshape(domain.shape)
    features = view._replace(shape=view.shape[:-1], strides=view.strides[:-1]).try_reshape(domain.shape[:-1])
    return features and features._replace(shape=domain.shape, strides=(*features.strides, view.strides[-1]))


def find_in_place_products(context: LoweringContext) -> set[int]:
    """The products that only a `slice_scatter_add` consumes, which can write directly to its result."""
    slice_ids = {
        value_id for op in context.ops if op.primitive is slice_scatter_add for value_id in op.inputs
    }
    return {
        value_id
        for value_id in slice_ids
        if context.ops[value_id].primitive is contract
        and context.use_counts[value_id] == 1
        and not context.reduces_over_batch(value_id)
    }


def lower_slice_scatter_add(context: LoweringContext, value_id: int) -> View:
    op, fuser = context.ops[value_id], context.fuser
    min_writes, max_writes = _count_writes_per_element(op)
    store_mode = StoreMode.ACCUMULATE if max_writes > 1 else StoreMode.PLAIN
    is_filled = min_writes == max_writes == 1
    layout, (first_spans, *other_windows) = context.get_layout(value_id), op.param("windows")
    is_tile_padding = (
        layout.axis is not None and not other_windows and all(span.steps == (1,) for span in first_spans)
    )
    result = (
        context.allocate_value(value_id) if is_filled or is_tile_padding else context.allocate_zeros(value_id)
    )
    zero_fill_position = result.buffer.last_write_position
    for source, axis, spans in zip(
        op.inputs, context.get_input_axes(value_id), op.param("windows"), strict=True
    ):
        slice_layout, destination = Layout(context.ops[source].shape, axis), result.slice_spans(spans)
        if source not in context.lowered:  # one of `find_in_place_products`
            if context.get_layout(source) == slice_layout and context.ops[source].dtype == op.dtype:
                lower_contract_into(context, source, destination, store_mode)
                continue
            context.lowered[source] = lower_contract(context, source)
        value = make_cast(context.get_expression(source, axis, slice_layout), op.dtype)
        after = (
            result.buffer.last_write_position if store_mode is StoreMode.ACCUMULATE else zero_fill_position
        )
        annotation = f"store %{source} in its slice of %{value_id}"
        fuser.add_sink(
            store_mode, value, destination.permute(slice_layout.loops), after=after, annotation=annotation
        )
        if is_tile_padding and value.arguments and value.view is None:  # other consumers need no second copy
            value.view = destination.permute(slice_layout.loops)
    if is_tile_padding:
        _fill_margins(context, value_id, result, first_spans)
    return result


def _fill_margins(context: LoweringContext, value_id: int, tile: View, interior: Spans) -> None:
    """Store zeros in the elements of `tile` that are outside `interior`."""
    dtype, full_spans = tile.buffer.dtype, [make_full_span(length) for length in tile.shape]
    for axis, (start, (length,), _) in enumerate(interior):
        for margin in (range(start), range(start + length, tile.shape[axis])):
            if margin:
                span = Span(margin.start, (len(margin),), (1,))
                view = tile.slice_spans((*interior[:axis], span, *full_spans[axis + 1 :]))
                layout = context.get_layout(value_id)._replace(shape=view.shape)
                zero = Expression(LITERAL, dtype, layout.domain, literal=bytes(dtype.itemsize))
                annotation = f"fill a margin of %{value_id} with zeros"
                context.fuser.add_sink(
                    StoreMode.PLAIN, zero, view.permute(layout.loops), annotation=annotation
                )


def _count_writes_per_element(op: Op) -> tuple[int, int]:
    """The minimum and maximum number of slices that cover an element. Unsliced axes are ignored."""
    windows = op.param("windows")
    sliced_axes = [
        k for k, length in enumerate(op.shape) if any(spans[k] != make_full_span(length) for spans in windows)
    ]
    sliced_spans = [tuple(spans[k] for k in sliced_axes) for spans in windows]
    ones = [np.ones([n for span in spans for n in span.lengths], np.int32) for spans in sliced_spans]
    writes = slice_scatter_add.forward(*ones, windows=sliced_spans, shape=[op.shape[k] for k in sliced_axes])
    return writes.min(), writes.max()


def make_gather_view(table: View, index: View, layout: Layout) -> View:
    """table[index], as a view of the domain of `layout`."""
    leading_zeros, trailing_zeros = (0,) * len(index.shape), (0,) * (len(table.shape) - 1)
    index = index._replace(shape=layout.shape, strides=index.strides + trailing_zeros)
    lookup = IndexLookup(index, table.strides[0], table.shape[0])
    rows = table._replace(shape=layout.shape, strides=leading_zeros + table.strides[1:], lookup=lookup)
    return rows.permute(layout.loops)


def lower_take(context: LoweringContext, value_id: int) -> Expression:
    table, index = context.ops[value_id].inputs
    axis, _ = context.get_input_axes(value_id)
    layout = context.get_layout(value_id)
    return make_load(
        make_gather_view(context.get_view(table, axis), context.get_view(index, None), layout),
        layout.domain.is_tiled,
    )


def lower_scatter(context: LoweringContext, value_id: int) -> View:
    (rows, index), (axis, _) = context.ops[value_id].inputs, context.get_input_axes(value_id)
    layout = Layout(context.ops[rows].shape, axis)
    value, result = context.get_expression(rows, axis, layout), context.allocate_zeros(value_id)
    destination = make_gather_view(result, context.get_view(index, None), layout)
    context.fuser.add_sink(
        StoreMode.ACCUMULATE, value, destination, after=result.buffer.last_write_position, annotation=value_id
    )
    return result
