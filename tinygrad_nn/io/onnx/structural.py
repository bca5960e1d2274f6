"""Lowers the movement, reduction and contraction primitives to ONNX."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...autograd import core
from ...autograd.core import Primitive
from ...ir.trace import Op
from ...ops import structural
from ...ops.structural import Span, Spans, make_full_span
from .elementwise import get_compute_dtype, require_exact, widen_operand
from .graph_builder import GraphBuilder


def _emit_indices(graph: GraphBuilder, span: Span) -> str:
    indices = graph.emit_size(span.start)
    for k, (length, step) in enumerate(zip(span.lengths, span.steps, strict=True)):
        indices = graph(
            "Add",
            indices,
            graph("Mul", graph.arange(length, len(span.lengths) - k - 1), graph.emit_size(step)),
        )
    return indices


def _lower_strided_slice(graph: GraphBuilder, x: str, shape: Sequence[Any], spans: Spans) -> str:
    for axis, span in reversed(list(enumerate(spans))):  # from the last, as each may change the axis count
        if span == make_full_span(shape[axis]):
            continue
        if span.steps == (1,):
            ends = graph.emit_sizes([span.start + span.lengths[0]])
            x = graph("Slice", x, graph.emit_sizes([span.start]), ends, graph.add_constant([axis]))
        else:
            x = graph("Gather", x, _emit_indices(graph, span), axis=axis)
    return x


def _find_concatenation_axis(windows: Sequence[Spans], shape: Sequence[Any]) -> int | None:
    """The axis along which `windows` are adjacent and cover `shape`, if there is one."""
    if any(span.steps != (1,) for spans in windows for span in spans):
        return None
    for axis in range(len(shape)):
        lengths = [spans[axis].lengths[0] for spans in windows]
        *starts, end = itertools.accumulate(lengths, initial=0)
        expected = [
            tuple(
                Span(start, (length,), (1,)) if k == axis else make_full_span(n) for k, n in enumerate(shape)
            )
            for start, length in zip(starts, lengths, strict=True)
        ]
        if end == shape[axis] and expected == list(windows):
            return axis
    return None


def _emit_zeros(graph: GraphBuilder, shape: Sequence[Any], op: Op) -> str:
    return graph("Expand", graph.add_constant(0, get_compute_dtype(op.dtype)), graph.emit_sizes(shape))


def _lower_slice_scatter_add(graph: GraphBuilder, op: Op, *updates: str) -> str:
    windows, shape, flat = op.param("windows"), graph.emit_sizes(op.shape), graph.add_constant([-1])
    if (axis := _find_concatenation_axis(windows, op.shape)) is not None:
        return graph("Concat", *updates, axis=axis)
    if len(updates) == 1 and all(span.steps == (1,) for span in windows[0]):
        before = graph.emit_sizes([span.start for span in windows[0]])
        after = graph("Sub", shape, graph.emit_sizes([span.start + span.lengths[0] for span in windows[0]]))
        return graph("Pad", updates[0], graph("Concat", before, after, axis=0))
    total = graph("Reshape", _emit_zeros(graph, op.shape, op), flat)
    flat_indices = graph.reshape(
        graph("Range", graph.add_constant(0), graph("Size", total), graph.add_constant(1)), op.shape
    )
    for update, spans in zip(updates, windows, strict=True):
        index = graph("Reshape", _lower_strided_slice(graph, flat_indices, op.shape, spans), flat)
        total = graph("ScatterElements", total, index, graph("Reshape", update, flat), reduction="add")
    return graph.reshape(total, op.shape)


def _emit_transpose(graph: GraphBuilder, x: str, axes: Sequence[int]) -> str:
    return x if list(axes) == list(range(len(axes))) else graph("Transpose", x, perm=list(axes))


def _lower_contract(graph: GraphBuilder, op: Op, operands: Sequence[Op], a: str, b: str) -> str:
    """As a MatMul. Not every runtime has a fast Einsum, and ONNX Runtime's crashes on an empty batch."""
    left, right, output = op.param("labels")
    if (
        len(right) == 2
        and output
        and output[:-1] == left[:-1]
        and right in (left[-1:] + output[-1], output[-1] + left[-1:])
    ):
        return graph("MatMul", a, b if right[0] == left[-1] else graph("Transpose", b, perm=[1, 0]))
    lengths = dict(zip(left + right, (*operands[0].shape, *operands[1].shape), strict=True))
    batch_labels = [label for label in output if label in left and label in right]
    rows = [label for label in output if label not in right]
    columns = [label for label in output if label not in left]
    contracted = [label for label in left if label not in output]

    are_matrices = len(rows) == len(columns) == len(contracted) == 1

    def to_matrices(x: str, labels: str, *groups: list[str]) -> str:
        groups = (*[[label] for label in batch_labels], *groups)
        x = _emit_transpose(graph, x, [labels.index(label) for group in groups for label in group])
        if are_matrices:
            return x
        merged_lengths = [graph.multiply_sizes([lengths[label] for label in group]) for group in groups]
        return graph("Reshape", x, graph("Concat", *merged_lengths, axis=0), allowzero=1)

    product = graph(
        "MatMul", to_matrices(a, left, rows, contracted), to_matrices(b, right, contracted, columns)
    )
    product_labels = batch_labels + rows + columns
    if not are_matrices:
        product = graph.reshape(product, [lengths[label] for label in product_labels])
    return _emit_transpose(graph, product, [product_labels.index(label) for label in output])


def _make_reduction(op_type: str) -> Callable[[GraphBuilder, Op, str], str]:
    return lambda graph, op, x: graph(
        op_type, x, graph.add_constant(op.param("axes")), noop_with_empty_axes=1
    )


def _lower_sum(graph: GraphBuilder, op: Op, x: str) -> str:
    if op.dtype.kind != "f":
        require_exact(
            graph, _make_reduction("ReduceSum")(graph, op, graph("Abs", graph.cast(x, np.int64, np.float64)))
        )
    return _make_reduction("ReduceSum")(graph, op, x)


def _make_extremum_reduction(op_type: str) -> Callable[[GraphBuilder, Op, str], str]:
    def reduce(graph: GraphBuilder, op: Op, x: str) -> str:
        if op.dtype.kind != "f":
            return _make_reduction(op_type)(graph, op, x)
        # Runtimes may ignore a NaN, whereas NumPy propagates it. So add 0, or NaN if there is one.
        nans = graph("Where", graph("IsNaN", x), x, graph.add_constant(0, get_compute_dtype(op.dtype)))
        return graph(
            "Add", _make_reduction(op_type)(graph, op, x), _make_reduction("ReduceSum")(graph, op, nans)
        )

    return reduce


def _lower_arg_extremum(graph: GraphBuilder, op: Op, x: str, source: Op) -> str:
    """argmax or argmin. As in NumPy, the index of the first NaN is the result, if there is one."""
    x, axis = (
        widen_operand(graph, x, source, get_compute_dtype(source.dtype), is_ordered=True),
        op.param("axis"),
    )
    x, axis = (
        (graph("Reshape", x, graph.add_constant([-1])), 0) if axis is None else (x, axis % len(source.shape))
    )
    indices = graph(_ARG_EXTREMA[op.primitive.forward], x, axis=axis)
    if source.dtype.kind == "f":
        nans = graph.cast(graph("IsNaN", x), bool, np.float32)
        any_nan = graph.cast(graph("ReduceMax", nans, graph.add_constant([axis])), np.float32, bool)
        indices = graph("Where", any_nan, graph("ArgMax", nans, axis=axis), indices)
    return graph.reshape(indices, op.shape)


def _lower_scatter(graph: GraphBuilder, op: Op, updates: str, index: str) -> str:
    index = graph("Unsqueeze", index, graph.add_constant([-1]))
    return graph("ScatterND", _emit_zeros(graph, op.shape, op), index, updates, reduction="add")


# These take the op that produced their first input, and then the inputs without a cast.
_MOVEMENT: dict[Primitive, Callable[..., str]] = {
    core.cast: lambda graph, op, source, x: graph.cast(x, source.dtype, op.dtype),
    core.reshape: lambda graph, op, source, x: graph.reshape(x, op.shape),
    core.transpose: lambda graph, op, source, x: _emit_transpose(graph, x, op.param("axes")),
    core.broadcast: lambda graph, op, source, x: graph("Expand", x, graph.emit_sizes(op.shape)),
    structural.strided_slice: lambda graph, op, source, x: _lower_strided_slice(
        graph, x, source.shape, op.param("spans")
    ),
    structural.take: lambda graph, op, source, x, index: graph("Gather", x, index, axis=0),
}
# These take their inputs in the compute dtype.
_ARITHMETIC: dict[Primitive, Callable[..., str]] = {
    core.reduce_sum: _lower_sum,
    structural.reduce_max: _make_extremum_reduction("ReduceMax"),
    structural.reduce_min: _make_extremum_reduction("ReduceMin"),
    structural.slice_scatter_add: _lower_slice_scatter_add,
}
_ARG_EXTREMA: dict[Callable[..., Any], str] = {
    np.argmax: "ArgMax",
    np.argmin: "ArgMin",
}  # by forward function


def is_supported(primitive: Primitive) -> bool:
    primitives = (*_MOVEMENT, *_ARITHMETIC, structural.scatter, structural.contract)
    return primitive in primitives or primitive.forward in _ARG_EXTREMA


def lower_op(graph: GraphBuilder, op: Op, names: Sequence[str], operands: Sequence[Op]) -> str:
    if op.primitive in _MOVEMENT:
        return _MOVEMENT[op.primitive](graph, op, operands[0], *names)
    if op.primitive.forward in _ARG_EXTREMA:
        return _lower_arg_extremum(graph, op, names[0], operands[0])
    dtype, is_ordered = (
        get_compute_dtype(op.dtype),
        op.primitive in (structural.reduce_max, structural.reduce_min),
    )
    if op.primitive is structural.scatter:
        result = _lower_scatter(graph, op, widen_operand(graph, names[0], operands[0], dtype), names[1])
    else:
        inputs = [
            widen_operand(graph, *pair, dtype, is_ordered) for pair in zip(names, operands, strict=True)
        ]
        is_product = op.primitive is structural.contract
        result = (
            _lower_contract(graph, op, operands, *inputs)
            if is_product
            else _ARITHMETIC[op.primitive](graph, op, *inputs)
        )
    return graph.cast(result, dtype, op.dtype)
