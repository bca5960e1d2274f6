"""Lowers dense contractions to the product kernel, and CSR products to the sparse kernel."""

import math

import numpy as np

from ...autograd import core
from ...autograd.arrays import Shape
from ...ir.trace import Op
from ...ops.sparse import sparse_outer
from ..codegen.sparse_kernel import SparseKernel
from ..memory import CACHE_LINE_BYTES, MAX_LANES, Buffer, KernelContext, StoreMode, View, round_up
from . import cost_model
from .fusion import Expression, make_load
from .kernel_launch import KernelCall, KernelLaunch, PreparedLaunch
from .lower_loops import append_in_step_blocks
from .lowering_context import LoweringContext
from .matmul_launch import make_product_launch
from .primitives import MULTIPLY_ADD

_MAX_SPARSE_LANES = 4
_CONFLICT_PITCH = 128  # rows a multiple of this many elements apart cause conflict misses


def lower_contract(context: LoweringContext, value_id: int) -> View | Expression:
    return _try_unroll_product(context, value_id) or lower_contract_into(
        context, value_id, context.allocate_result(value_id), StoreMode.PLAIN
    )


def _get_factor_views(context: LoweringContext, value_id: int) -> list[View]:
    op = context.ops[value_id]
    return [
        context.get_view(*operand, op.dtype)
        for operand in zip(op.inputs, context.get_input_axes(value_id), strict=True)
    ]


def _try_unroll_product(context: LoweringContext, value_id: int) -> Expression | None:
    """A contraction with very few terms as an expression, which can be fused with its consumers."""
    op, layout = context.ops[value_id], context.get_layout(value_id)
    *labels, out = op.param("labels")
    summed = {k: n for k, n in zip(labels[0], context.ops[op.inputs[0]].shape, strict=True) if k not in out}
    is_tiled = layout.axis is not None
    max_term_count = cost_model.MAX_UNROLLED_TERMS if is_tiled else cost_model.MAX_UNTILED_UNROLLED_TERMS
    if (
        context.reduces_over_batch(value_id)
        or op.dtype.kind != "f"
        or math.prod(summed.values()) > max_term_count
    ):
        return None
    factors = _get_factor_views(context, value_id)
    strides = [
        dict(zip(subscripts, view.strides, strict=True))
        for subscripts, view in zip(labels, factors, strict=True)
    ]
    if not is_tiled and not (  # the last axis is vectorised
        out
        and op.shape[-1] >= cost_model.MIN_UNROLLED_ROW_VECTORS * context.tiling.lanes
        and all(label_strides.get(out[-1], 1) == 1 for label_strides in strides)
    ):
        return None
    terms: list[tuple[Expression, ...]] = []
    for term_index in np.ndindex(*summed.values()):
        pair = []
        for view, label_strides in zip(factors, strides, strict=True):
            offset = view.offset + sum(
                k * label_strides[label] for k, label in zip(term_index, summed, strict=True)
            )
            term_view = view._replace(
                shape=op.shape, strides=tuple(label_strides.get(k, 0) for k in out), offset=offset
            )
            pair.append(make_load(term_view.permute(layout.loops), is_tiled))
        terms.append(tuple(pair))
    total = Expression(core.multiply, op.dtype, layout.domain, terms[0])
    for term in terms[1:]:
        total = Expression(MULTIPLY_ADD, op.dtype, layout.domain, (*term, total))
    return total


def lower_contract_into(context: LoweringContext, value_id: int, result: View, store_mode: StoreMode) -> View:
    op, axes = context.ops[value_id], context.get_input_axes(value_id)
    labels = op.param("labels")
    views = _get_factor_views(context, value_id)
    batch_label = next(
        (subscripts[axis] for subscripts, axis in zip(labels, axes, strict=False) if axis is not None), None
    )
    if result.buffer.space == KernelContext.PARTIAL:
        store_mode = StoreMode.PARTIAL
        if all(len(subscripts) == 2 for subscripts in labels):  # a dense layer's weight gradient
            _, features = labels[2]
            for factor_index, source in enumerate(op.inputs):
                if features in labels[factor_index]:
                    views[factor_index] = _untile_if_faster(
                        context, views[factor_index], axes[factor_index], op.shape, source
                    )
    if batch_label is None:
        views = [
            _transpose_if_faster(context, *arguments, op)
            for arguments in zip(views, labels, op.inputs, strict=False)
        ]

    def make_launch(factors: list[View]) -> KernelLaunch:
        tiling, register_count = context.tiling, context.target.register_count
        return make_product_launch(
            [*factors, result], labels, batch_label, store_mode, tiling, register_count, value_id
        )

    sums_over_steps = labels[0][:1] == labels[1][:1] != batch_label and labels[0][:1] not in labels[2]
    if store_mode is StoreMode.PARTIAL and sums_over_steps:
        append_in_step_blocks(context, views, make_launch, value_id)
    else:
        context.fuser.append(make_launch(views))
    return result


def _transpose_if_faster(
    context: LoweringContext, factor: View, labels: str, value_id: int, product: Op
) -> View:
    """Copy a frequently read `factor` so that it is contiguous along the last axis of `product`."""
    out = product.param("labels")[2]
    if not out or out[-1] not in labels or product.shape[-1] < context.tiling.lanes:
        return factor
    last = labels.index(out[-1])
    read_count = math.prod(n for label, n in zip(out, product.shape, strict=True) if label not in labels)
    read_count *= context.repeat_counts.get(value_id, 1)
    if factor.strides[last] == 1 or read_count < cost_model.MIN_READS_TO_TRANSPOSE:
        return factor
    return context.copy_transposed(factor, (*[k for k in range(len(labels)) if k != last], last), value_id)


def _untile_if_faster(
    context: LoweringContext, tile: View, axis: int | None, weight_shape: Shape, value_id: int
) -> View:
    """A horizontal sum has a fixed cost, so a short `tile` is first transposed to row-major order."""
    lanes, tile_size, (outputs, features) = context.tiling.lanes, context.tiling.tile_size, weight_shape
    from_tile = cost_model.estimate_tile_gradient_cycles(outputs, features, tile_size, lanes)
    from_rows = cost_model.estimate_row_gradient_cycles(outputs, features, tile_size, lanes)
    if axis is None or tile.buffer.space != KernelContext.SCRATCH or from_tile <= from_rows:
        return tile
    alignment = max(lanes, CACHE_LINE_BYTES // tile.buffer.dtype.itemsize)
    pitch = round_up(features, alignment)
    if pitch % _CONFLICT_PITCH == 0:
        pitch += alignment
    buffer = Buffer(KernelContext.SCRATCH, tile.buffer.dtype, tile_size * pitch)
    row_major = View(buffer, tile.shape, (pitch, 1) if axis == 0 else (1, pitch))
    context.copy_tile_to_rows(row_major, tile, axis, f"transpose the tile of %{value_id} to row-major order")
    return row_major


def lower_sparse(context: LoweringContext, value_id: int) -> View:
    op = context.ops[value_id]
    rows_id, operand_id = op.inputs
    is_backward, operand = op.primitive is sparse_outer, context.get_view(operand_id, None, op.dtype)
    output_view = (
        context.allocate_zeros(value_id)
        if is_backward
        else context.allocate_view(context.get_layout(value_id), op.dtype)
    )
    matrix, result = (output_view, operand) if is_backward else (operand, output_view)
    operands = [*context.lowered[rows_id], matrix, result]
    dtypes = tuple(view.buffer.dtype for view in operands)
    lanes = math.gcd(matrix.shape[0], _MAX_SPARSE_LANES)
    if matrix.strides[0] == 1 and not is_backward:  # contiguous loads, of which the last may overlap
        lanes = min(2 ** int(math.log2(matrix.shape[0])), MAX_LANES)
    kernel = SparseKernel(is_backward, dtypes, lanes, matrix.shape, matrix.strides, result.strides)
    work = cost_model.SPARSE_ENTRIES_PER_ROW * math.prod(result.shape)
    call = KernelCall(kernel, operands, [value_id], result.shape[0], work)
    context.fuser.append(PreparedLaunch(False, [operand], [output_view], kernel_call=call))
    return output_view
