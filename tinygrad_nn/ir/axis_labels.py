"""Einsum-style axis labels for each primitive: which axes of its inputs and output share an index."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple

from ..autograd import core
from ..autograd.arrays import Shape
from ..autograd.core import OpKind
from ..ops.sparse import sparse_dot
from ..ops.structural import Spans, contract, make_full_span, scatter, slice_scatter_add, strided_slice, take
from .trace import Op

type Labels = Sequence[Hashable]


class OpLabels(NamedTuple):
    """Axes with equal labels share an index. An input label that `output` lacks is reduced over.

    None marks an axis along which the op cannot be split.
    """

    inputs: list[Labels]
    output: Labels


def get_axis_labels(op: Op, inputs: Sequence[Op]) -> OpLabels:
    """The labels of `op`, whose operands are `inputs`. Every axis of an unknown primitive gets None."""
    output_axes, input_shape = range(len(op.shape)), inputs[0].shape
    if op.kind is OpKind.ELEMENTWISE or op.primitive is core.broadcast:
        return OpLabels([_get_broadcast_labels(x.shape, op.shape) for x in inputs], output_axes)
    if op.kind is OpKind.CHECK:
        return OpLabels([range(len(input_shape))], ())
    if op.primitive is core.transpose:
        return OpLabels([output_axes], op.param("axes"))
    if op.primitive is core.reshape:
        return OpLabels(
            [_get_reshape_labels(input_shape, op.shape)], _get_reshape_labels(op.shape, input_shape)
        )
    if op.kind is OpKind.REDUCTION:
        return _get_reduction_labels(op, len(input_shape))
    if op.primitive is contract:
        left, right, output = op.param("labels")
        return OpLabels([left, right], output)
    if op.primitive is sparse_dot:
        return OpLabels(["ni", "oi"], "no")
    if op.primitive is strided_slice:
        spans = op.param("spans")
        labels = [
            axis if span == make_full_span(input_shape[axis]) else None for axis, span in enumerate(spans)
        ]
        return OpLabels([labels], _get_window_labels(spans, labels))
    if op.primitive is slice_scatter_add:
        windows = op.param("windows")
        labels = [
            k if all(spans[k] == make_full_span(op.shape[k]) for spans in windows) else None
            for k in output_axes
        ]
        return OpLabels([_get_window_labels(spans, labels) for spans in windows], labels)
    if op.primitive in (take, scatter):
        index = [("index", axis) for axis in range(len(inputs[1].shape))]
        row_axes = range(len(input_shape if op.primitive is take else op.shape) - 1)
        table, gathered = [None, *row_axes], [*index, *row_axes]
        return (
            OpLabels([table, index], gathered) if op.primitive is take else OpLabels([gathered, index], table)
        )
    return OpLabels([[None] * len(x.shape) for x in inputs], [None] * len(op.shape))


def get_reduced_axes(params: dict[str, Any], ndim: int) -> Shape:
    """The axes that a reduction removes. `argmax` and `argmin` have `axis`, and the others `axes`."""
    axes = params.get("axes", params.get("axis"))
    return tuple(range(ndim)) if axes is None else normalize_axis_tuple(axes, max(ndim, 1))


def _get_reduction_labels(op: Op, ndim: int) -> OpLabels:
    reduced = get_reduced_axes(dict(op.params), ndim)
    output = [None if axis in reduced else axis for axis in range(ndim)]
    keeps_dims = len(op.shape) == ndim
    return OpLabels([range(ndim)], output if keeps_dims else [axis for axis in output if axis is not None])


def _get_window_labels(spans: Spans, source_labels: Labels) -> Labels:
    return [label for span, label in zip(spans, source_labels, strict=True) for _ in span.lengths]


def _get_broadcast_labels(shape: Shape, output_shape: Shape) -> Labels:
    """Axes align from the right. An axis that is broadcast from length 1 has no label."""
    first_axis = len(output_shape) - len(shape)
    return [axis if length == output_shape[axis] else None for axis, length in enumerate(shape, first_axis)]


def _get_reshape_labels(shape: Shape, other_shape: Shape) -> Labels:
    """A reshape preserves an axis if it preserves its length and the product of the preceding lengths."""
    labels, other_labels = (
        [(math.prod(lengths[:axis]), length) for axis, length in enumerate(lengths)]
        for lengths in (shape, other_shape)
    )
    return [label if label in other_labels else None for label in labels]
