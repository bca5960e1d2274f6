"""Propagates the batch and time axes of padded sequences through one primitive, from shapes alone."""

import inspect
import math
from enum import Enum, auto
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from ...autograd import core
from ...autograd.arrays import Shape
from ...autograd.context import override_context
from ...autograd.core import OpKind, Primitive
from ...autograd.tensor_util import wrap_array
from ...ir.axis_labels import get_axis_labels
from ...ir.base_tracer import TraceError
from ...ir.shape_tracer import ShapeTracer, make_placeholder
from ...ir.trace import INPUT, Op
from ...ops.special import polygamma
from ...ops.structural import Span, make_full_span, slice_scatter_add, strided_slice


class Layout(NamedTuple):
    """Each entry depends on the padding of no (sequence, step) other than the one at its own indices.

    Equal axes stand for one merged axis, as after `x.reshape(-1, features)`.
    """

    batch_axis: int
    time_axis: int
    batch_size: int
    step_count: int


class Mixed(Enum):
    """A value that combines or reorders the steps or the sequences."""

    MIXED = auto()


MIXED: Literal[Mixed.MIXED] = Mixed.MIXED
type AxisState = Layout | Mixed | None  # None: the value has no time axis
type OperandType = tuple[Shape, np.dtype[Any]]


class Propagation(NamedTuple):
    output: AxisState
    reduces_time: bool = False  # the result is valid only if the caller masked the padding
    prepended_steps: int = 0  # each length grows by this number


_ANY_ELEMENTWISE = core.elementwise("elementwise", lambda *arrays: np.broadcast_arrays(*arrays)[0])


def propagate_axes(
    primitive: Primitive,
    params: dict[str, Any],
    operand_types: tuple[OperandType, ...],
    operand_states: tuple[AxisState, ...],
) -> Propagation:
    """The state of the primitive's result. An opaque primitive mixes all axes, unless it is a ufunc."""
    if primitive.kind in (OpKind.LOOP, OpKind.LOOP_RESULT):
        return Propagation(MIXED)
    if primitive.kind is not OpKind.OPAQUE:
        return _propagate_by_tracing(primitive, tuple(params.items()), operand_types, operand_states)
    forward = inspect.unwrap(primitive.forward)
    if primitive is polygamma or (isinstance(forward, np.ufunc) and forward.signature is None):
        return _propagate_by_tracing(_ANY_ELEMENTWISE, (), operand_types, operand_states)
    return Propagation(MIXED)


@lru_cache(maxsize=4096)
def _propagate_by_tracing(
    primitive: Primitive,
    params: tuple[tuple[str, Any], ...],
    operand_types: tuple[OperandType, ...],
    operand_states: tuple[AxisState, ...],
) -> Propagation:
    """Tracing expands a composite primitive into basic ones."""
    tracer = ShapeTracer()
    try:
        with override_context(tracer=tracer, grad_enabled=False):
            operands = [
                tracer.add_input(wrap_array(make_placeholder(shape, dtype)), index)
                for index, (shape, dtype) in enumerate(operand_types)
            ]
            trace = tracer.finish([primitive.apply(operands, dict(params))])
    except TraceError:
        return Propagation(MIXED)
    states: list[AxisState] = []
    reduces_time, prepended_steps = False, 0
    for op in trace.ops:
        if op.primitive is INPUT:
            states.append(operand_states[op.param("index")])
            continue
        result = _propagate_op(op, [trace.ops[k] for k in op.inputs], [states[k] for k in op.inputs])
        states.append(result.output)
        reduces_time |= result.reduces_time
        prepended_steps += result.prepended_steps
    return Propagation(states[trace.outputs[0]], reduces_time, prepended_steps)


def _propagate_op(op: Op, inputs: list[Op], states: list[AxisState]) -> Propagation:
    if op.kind is OpKind.CHECK or not any(states):
        return Propagation(None)
    if MIXED in states:
        return Propagation(MIXED)
    layouts = {index: state for index, state in enumerate(states) if isinstance(state, Layout)}
    layout = next(iter(layouts.values()))
    if op.primitive is core.reshape:
        return Propagation(_reshape_layout(layout, inputs[0].shape, op.shape))
    if op.primitive is strided_slice and _selects_first_step(op, layout):
        return Propagation(None)
    if (
        op.primitive is slice_scatter_add
        and len(layouts) == 1
        and (count := _count_prepended_steps(op, *layouts.items()))
    ):
        step_count = layout.step_count + count
        return Propagation(Layout(*layout[:3], step_count), prepended_steps=count)
    labels = get_axis_labels(op, inputs)
    pairs = {
        (labels.inputs[k][operand_layout.batch_axis], labels.inputs[k][operand_layout.time_axis])
        for k, operand_layout in layouts.items()
    }
    batch_label, time_label = pairs.pop()
    if pairs or batch_label is None or time_label is None:
        return Propagation(MIXED)
    if time_label not in labels.output:
        return Propagation(None, reduces_time=True)
    if batch_label not in labels.output:
        return Propagation(MIXED)
    batch_axis, time_axis = labels.output.index(batch_label), labels.output.index(time_label)
    return Propagation(Layout(batch_axis, time_axis, layout.batch_size, layout.step_count))


def _selects_first_step(op: Op, layout: Layout) -> bool:
    """As in `x[:, 0]`. Padding is at the end, so step 0 is the only one that every sequence has."""
    span = op.param("spans")[layout.time_axis]
    return (
        layout.batch_axis != layout.time_axis
        and span != make_full_span(layout.step_count)
        and span in (Span(0), make_full_span(1))
    )


def _count_prepended_steps(op: Op, operand_layout: tuple[int, Layout]) -> int:
    """How many steps a `slice_scatter_add` prepends, as in causal padding. 0 if it has another effect."""
    index, layout = operand_layout
    spans = op.param("windows")[index]
    if layout.batch_axis == layout.time_axis or any(len(span.lengths) != 1 for span in spans):
        return 0
    count = op.shape[layout.time_axis] - layout.step_count
    is_suffix = spans[layout.time_axis] == Span(count, (layout.step_count,), (1,))
    return (
        count if is_suffix and spans[layout.batch_axis] == make_full_span(op.shape[layout.batch_axis]) else 0
    )


def _reshape_layout(layout: Layout, shape: Shape, new_shape: Shape) -> AxisState:
    """An axis is identified by its length and by the product of the lengths before it."""
    batch_size, step_count = layout.batch_size, layout.step_count
    batch_prefix = _get_prefix_product(shape, layout.batch_axis)
    adjacent_prefix = batch_prefix * max(batch_size, 1)
    is_merged = layout.batch_axis == layout.time_axis
    time_prefix = adjacent_prefix if is_merged else _get_prefix_product(shape, layout.time_axis)
    keys = [(_get_prefix_product(new_shape, axis), length) for axis, length in enumerate(new_shape)]
    for batch_axis, batch_key in enumerate(keys):
        for time_axis, time_key in enumerate(keys):
            is_match = batch_key == (batch_prefix, batch_size) and time_key == (time_prefix, step_count)
            if is_match and batch_axis != time_axis:
                return Layout(batch_axis, time_axis, batch_size, step_count)
    if time_prefix == adjacent_prefix and (merged_key := (batch_prefix, batch_size * step_count)) in keys:
        return Layout(keys.index(merged_key), keys.index(merged_key), batch_size, step_count)
    return MIXED


def _get_prefix_product(shape: Shape, axis: int) -> int:
    """An empty batch counts as 1, so that the axes after it stay distinct."""
    return math.prod(max(length, 1) for length in shape[:axis])
