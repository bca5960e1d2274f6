"""Callbacks: ops that Python computes during a step, because they have no kernel or are large products.

The driver returns at a callback and is re-entered afterwards. So no exception, not even KeyboardInterrupt,
unwinds through native code, and a step that is not resumed has changed no state.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ...autograd.arrays import Array, make_quiet_context
from ...autograd.context import context
from ...autograd.core import OpKind
from ...introspection import is_from_signal_handler
from ...ir.base_tracer import TraceError
from ...ir.decomposition import decompose_body
from ...ir.interpreter import bind_forward
from ...ir.trace import Op
from ...ops.structural import contract
from ..backend_settings import get_settings
from ..codegen.linalg_kernel import LINALG_PRIMITIVES
from .batch_axis import BatchSplit, count_multiply_adds
from .primitives import BLAS_PRODUCT, CALLBACK


def extract_callbacks(ops: Sequence[Op]) -> tuple[tuple[Op, ...], list[Callable[..., Any]]]:
    """`ops` with an indexed `CALLBACK` in place of each op without a kernel, and the indexed functions.

    Plans are cached by their ops, which must therefore be hashable and reference no user object.
    """
    functions: list[Callable[..., Any]] = []
    hashable_ops, special_kinds = list(ops), (OpKind.OPAQUE, OpKind.LOOP)
    for value_id, op in enumerate(ops):
        if op.primitive.kind not in special_kinds:
            continue
        if (native_op := _get_native_op(op, ops)) is None:
            params: Any = (("name", str(op.name)), ("function_index", len(functions)))
            if op.kind is OpKind.LOOP:
                body, length = op.param("body"), op.param("length")
                types = tuple([body.get_result_type(index, length) for index in range(len(body.outputs))])
                params += (("result_types", types),)
            functions.append(bind_forward(op))
            native_op = op._replace(primitive=CALLBACK, params=params)
        hashable_ops[value_id] = native_op
    return tuple(hashable_ops), functions


def _get_native_op(op: Op, ops: Sequence[Op]) -> Op | None:
    """None if `op` has no kernel. The driver cannot return inside a loop, so that applies to its body too."""
    if _is_small_linalg(op, ops):
        return op._replace(params=())  # they only name the caller in error messages
    if op.kind is not OpKind.LOOP:
        return None
    try:
        body = decompose_body(op.param("body"))
    except TraceError:  # a composite op contains an opaque one
        return None
    body_ops, functions = extract_callbacks(body.ops)
    return None if functions else op.replace_params(body=body.replace_ops(body_ops, body.outputs))


def _is_small_linalg(op: Op, ops: Sequence[Op]) -> bool:
    return (
        op.primitive in LINALG_PRIMITIVES
        and ops[op.inputs[0]].shape[-1] <= get_settings().thresholds.max_native_matrix_order
    )


def select_blas_products(ops: list[Op], splits: dict[int, BatchSplit], core_count: int) -> list[Op]:
    """Replace large products in `ops` by `BLAS_PRODUCT`. `splits` has the ops that would be tiled."""
    new_ops = list(ops)
    for value_id, op in enumerate(ops):
        if _is_blas_candidate(op, ops) and not (
            value_id in splits and _is_faster_tiled(op, ops, splits[value_id], core_count)
        ):
            new_ops[value_id] = op._replace(primitive=BLAS_PRODUCT)
    return new_ops


def _is_faster_tiled(op: Op, ops: list[Op], split: BatchSplit, core_count: int) -> bool:
    matrices = [*[ops[value_id] for value_id in op.inputs], op]
    weight = matrices[[*split.inputs, split.output].index(None)]
    return core_count * math.prod(weight.shape) < get_settings().thresholds.max_partial_weight_elements


def _is_blas_candidate(op: Op, ops: list[Op]) -> bool:
    if op.primitive is not contract or op.dtype.kind != "f":
        return False
    labels, shapes = op.param("labels"), [op.shape, *[ops[value_id].shape for value_id in op.inputs]]
    is_matrix_product = all(len(subscripts) == 2 for subscripts in labels) and len(set("".join(labels))) == 3
    return (
        is_matrix_product
        and count_multiply_adds(op, ops) >= get_settings().thresholds.min_blas_multiply_adds
        and min(map(math.prod, shapes)) >= get_settings().thresholds.min_blas_matrix_size
    )


class _RejectingTracer:
    """The tracer during a callback, when the values of Tensors are stale."""

    was_accessed = False

    def __getattr__(self, name: str) -> NoReturn:
        self.was_accessed = True
        raise RuntimeError("a callback cannot use Tensors")


def run_callback(function: Callable[..., Any], inputs: list[Array], results: list[Array]) -> bool:
    """Set `results` to `function(*inputs)`. Returns False if the step must be replayed eagerly."""
    # Copy `inputs`, since `function` may retain or mutate them. In native code True is any nonzero byte.
    copies = [x.view(np.uint8).astype(bool) if x.dtype == bool else x.copy("K") for x in inputs]
    tracer, rejecting_tracer = context.tracer, _RejectingTracer()
    try:
        context.tracer = rejecting_tracer
        value = np.asarray(make_quiet_context().run(function, *copies))
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        return False
    finally:
        context.tracer = tracer
    values = value.item() if value.dtype.hasobject else [value]  # a loop packs its results
    for result, computed in zip(results, values, strict=True):
        if rejecting_tracer.was_accessed or (computed.shape, computed.dtype) != (result.shape, result.dtype):
            return False
        result[...] = computed
    return True


def run_blas_product(left: Array, right: Array, result: Array) -> None:
    make_quiet_context().run(np.matmul, left, right, out=result)
