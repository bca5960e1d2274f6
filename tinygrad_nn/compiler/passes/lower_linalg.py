"""Lowers linear systems, determinants and Cholesky factors of small matrices to the elimination kernel."""

import math

import numpy as np

from ...autograd.arrays import Shape
from ..codegen.ir_builder import FLOAT64
from ..codegen.linalg_kernel import LinalgKernel
from ..memory import DType, KernelContext, View, make_dense_view
from .kernel_launch import KernelCall, PreparedLaunch
from .lowering_context import Layout, LoweringContext
from .tiling import MAX_TASKS


def lower_linalg(context: LoweringContext, value_id: int) -> View:
    op = context.ops[value_id]
    stack_shape = np.broadcast_shapes(*[context.ops[source].shape[:-2] for source in op.inputs])
    inputs = [_get_stack_view(context, source, stack_shape, op.dtype) for source in op.inputs]
    a, b = inputs[0], inputs[-1]
    matrix_count, order, column_count = b.shape
    kernel = LinalgKernel(op.primitive, op.dtype, order, is_partitioned=matrix_count > 1)
    result = make_dense_view(KernelContext.FIXED, op.dtype, op.shape)
    task_count = MAX_TASKS if kernel.is_partitioned else 1
    workspace = make_dense_view(KernelContext.FIXED, FLOAT64, (task_count, kernel.workspace_size))
    call = KernelCall(
        kernel,
        [a, b, result, workspace],
        [value_id],
        matrix_count,
        parallel_work=matrix_count * order**2 * (order + column_count) if kernel.is_partitioned else 0,
        scalar_args=[*a.strides, *b.strides, math.prod(op.shape) // matrix_count, column_count],
    )
    context.fuser.append(PreparedLaunch(False, inputs, [result], kernel_call=call))
    return result


def _get_stack_view(context: LoweringContext, value_id: int, stack_shape: Shape, dtype: DType) -> View:
    """The matrices of `value_id`, broadcast to `stack_shape`, with the leading axes merged into one."""
    view = context.get_view(value_id, None, dtype)
    view = view.broadcast((*stack_shape, *view.shape[-2:]))
    shape = (math.prod(stack_shape), *view.shape[-2:])
    stack = view.try_reshape(shape) or context.copy_view(
        view, Layout(view.shape, None), value_id
    ).try_reshape(shape)
    assert stack
    return stack
