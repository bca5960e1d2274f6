"""Propagates the batch axis through a graph, to find the ops that can run on one tile at a time."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ...autograd.core import OpKind
from ...ir.axis_labels import OpLabels, get_axis_labels
from ...ir.loop import Body
from ...ir.trace import INPUT, STATE, Op
from ...ops.sparse import sparse_dot
from ...ops.structural import contract, scatter, take
from . import cost_model
from .primitives import BLAS_PRODUCT

_MAX_CANDIDATES = 2


class BatchSplit(NamedTuple):
    """The batch axis of each input of an op, and of its output. None if the value has no batch axis."""

    inputs: tuple[int | None, ...]
    output: int | None


def _get_tile_labels(op: Op, inputs: list[Op]) -> OpLabels:
    """The kernels of `take` and `scatter` read the whole index, so its axes cannot be split."""
    labels = get_axis_labels(op, inputs)
    if op.primitive not in (take, scatter):
        return labels
    *input_labels, output_labels = (
        [None if label in labels.inputs[1] else label for label in subscripts]
        for subscripts in (*labels.inputs, labels.output)
    )
    return OpLabels([*input_labels], output_labels)


def _make_split(labels: OpLabels, label: Hashable) -> BatchSplit:
    *inputs, output = (
        subscripts.index(label) if label in subscripts else None
        for subscripts in (*labels.inputs, labels.output)
    )
    return BatchSplit(tuple(inputs), output)


def count_multiply_adds(op: Op, ops: list[Op]) -> int:
    a, _, out = op.param("labels")
    return math.prod(op.shape) * math.prod(
        n for n, k in zip(ops[op.inputs[0]].shape, a, strict=True) if k not in out
    )


def get_table_batch_axes(ops: list[Op], table_count: int) -> dict[int, int]:
    """Maps the value_id of each input that is read from a table to its batch axis."""
    return {
        value_id: 0
        for value_id, op in enumerate(ops)
        if op.primitive is INPUT and op.param("index") < table_count
    }


def infer_batch_axes(
    ops: list[Op], roots: list[int], updated_indices: set[int]
) -> tuple[int, dict[int, int]]:
    """The batch size, and the sources' batch axes, that maximise the amount of tiled work.

    The batch axis may be the first or the last, or the second in a loop's sequences, whose first is time. The
    choice affects only speed and rounding.
    """
    arrays = {
        value_id: op
        for value_id, op in enumerate(ops)
        if op.kind is OpKind.SOURCE and math.prod(op.shape) > 1
    }
    data = {value_id: op for value_id, op in arrays.items() if op.primitive is INPUT} or {
        value_id: op
        for value_id, op in arrays.items()
        if op.primitive is not STATE or op.param("index") not in updated_indices
    }
    largest = sorted(data.values(), key=lambda op: -math.prod(op.shape))[:_MAX_CANDIDATES]
    # A weight has no batch axis, so penalise a candidate that tiles its gradient and its update.
    weight_shapes = {op.shape for op in ops if op.primitive is STATE and op.param("index") in updated_indices}
    best: tuple[int, dict[int, int]] = (1, {})
    max_work = 0
    candidates = [(batch_axis, op.shape[batch_axis]) for batch_axis in (0, -1) for op in largest]
    if bodies := [op.param("body") for op in ops if op.kind is OpKind.LOOP]:
        candidates += [(1, op.shape[1]) for op in largest if len(op.shape) > 2]
        # Without sequences the largest inputs may be weights, but a carry has the batch axis.
        carries = bodies[0].ops[: bodies[0].carry_count]
        candidates += [(0, op.shape[0]) for op in carries if len(op.shape) > 1][:_MAX_CANDIDATES]
    for batch_axis, batch_size in dict.fromkeys(candidates):
        source_axes = {
            value_id: batch_axis % len(op.shape)
            for value_id, op in data.items()
            if len(op.shape) > 2 * batch_axis and op.shape[batch_axis] == batch_size > 1
        }
        splits = find_splits(ops, source_axes, roots) if source_axes else {}
        tiled_ops = [ops[value_id] for value_id, split in splits.items() if split.output is not None]
        work = sum(math.prod(op.shape) * (-1 if op.shape in weight_shapes else 1) for op in tiled_ops)
        work += sum(
            count_multiply_adds(ops[value_id], ops)
            for value_id in splits
            if ops[value_id].primitive is contract
        )
        if tiled_ops and work > max_work:
            best, max_work = (batch_size, source_axes), work
    return best


def _is_result_retiled(op: Op) -> bool:
    """Whether `op` is a callback or an elimination whose result should be tiled again."""
    if op.primitive is BLAS_PRODUCT:
        return op.shape[-1] % cost_model.MIN_UNTILED_LANES != 0
    return op.kind is OpKind.OPAQUE


def find_splits(ops: list[Op], source_axes: dict[int, int], roots: list[int]) -> dict[int, BatchSplit]:
    """The ops that run per tile, by value_id. `source_axes` gives the batch axis of some sources."""
    splits: dict[int, BatchSplit] = {}
    axes: dict[int, int | None] = {}
    result_axes: dict[int, list[int]] = {}  # of each tiled loop
    labels = {
        value_id: _get_tile_labels(op, [ops[k] for k in op.inputs])
        for value_id, op in enumerate(ops)
        if op.inputs
    }
    for value_id, op in enumerate(ops):
        if value_id in source_axes or op.primitive is sparse_dot:
            axes[value_id] = source_axes.get(value_id, 0)
        elif op.primitive is take and axes.get(op.inputs[1]) is not None:
            axes[value_id] = axes[op.inputs[1]]  # untiled, but its consumers can be tiled
        elif op.kind is OpKind.LOOP:
            operand_axes = [axes.get(source) for source in op.inputs]
            if (body_splits := split_body(op.param("body"), operand_axes)) is not None:
                splits[value_id], result_axes[value_id] = _split_loop(op.param("body"), body_splits)
        elif op.kind is OpKind.LOOP_RESULT:
            axes[value_id] = None
            if op.inputs[0] in result_axes:
                axes[value_id] = result_axes[op.inputs[0]][op.param("index")]
                splits[value_id] = BatchSplit((None,), axes[value_id])
        elif _is_result_retiled(op):  # also untiled; assume that it preserves the batch axis
            for source in op.inputs:
                axis = axes.get(source)
                if axis is not None and op.shape[: axis + 1] == ops[source].shape[: axis + 1]:
                    axes[value_id] = axis
        elif op.inputs:
            pairs = zip(op.inputs, labels[value_id].inputs, strict=True)
            batch_labels = {
                subscripts[axis] for source, subscripts in pairs if (axis := axes.get(source)) is not None
            }
            if len(batch_labels) == 1 and None not in batch_labels:
                splits[value_id] = _make_split(labels[value_id], batch_labels.pop())
                axes[value_id] = splits[value_id].output

    # Propagate backwards too: a value such as a dropout mask has a batch axis without depending on the data.
    requested_axes: dict[int, set[int | None]] = {value_id: {None} for value_id in roots}
    for value_id, op in reversed(list(enumerate(ops))):
        if op.inputs and value_id not in axes and len(requested_axes.get(value_id, ())) == 1:
            (axis,) = requested_axes[value_id]
            if axis is not None and (label := labels[value_id].output[axis]) is not None:
                splits[value_id] = _make_split(labels[value_id], label)
        for k, source in enumerate(op.inputs):
            requested_axes.setdefault(source, set()).add(
                splits[value_id].inputs[k] if value_id in splits else None
            )
    return splits


def split_body(body: Body, operand_axes: Sequence[int | None]) -> dict[int, BatchSplit] | None:
    """The splits of a loop's inputs and ops, or None unless each step can run on one tile at a time."""
    sequence_ids = range(body.carry_count, body.first_invariant)
    axes = {k: axis - (k in sequence_ids) for k, axis in enumerate(operand_axes) if axis is not None}
    if not axes or -1 in axes.values():
        return None
    known_count = 0
    while len(axes) > known_count:  # a carry that starts from zeros gets its axis from the ops that use it
        known_count, splits = len(axes), find_splits(body.ops, axes, [])
        splits |= {index: BatchSplit((), axis) for index, axis in axes.items()}
        uses = [
            pair for k, split in splits.items() for pair in zip(body.ops[k].inputs, split.inputs, strict=True)
        ]
        outputs = body.outputs[: body.carry_count]
        uses += [(index, splits[k].output) for index, k in enumerate(outputs) if k in splits]
        axes = {k: axis for k, axis in uses if k < body.first_invariant and axis is not None} | axes
    is_tiled = all(
        k in splits and (splits[k].output is not None or body.ops[k].kind in (OpKind.CHECK, OpKind.LOOP))
        for k in body.varying_ids.union(body.outputs)
    )
    return (
        splits
        if is_tiled and all(splits[k].output == axis for k, axis in uses if k in body.varying_ids)
        else None
    )


def _split_loop(body: Body, body_splits: dict[int, BatchSplit]) -> tuple[BatchSplit, list[int]]:
    """The split of the loop's op, and the batch axes of its results. A row has one axis fewer."""
    axes = {value_id: split.output for value_id, split in body_splits.items() if split.output is not None}
    operand_axes = [
        axes[index] + (body.carry_count <= index < body.first_invariant) if index in axes else None
        for index in range(body.input_count)
    ]
    result_axes = [
        axes[value_id] + (index >= body.carry_count) for index, value_id in enumerate(body.outputs)
    ]
    return BatchSplit(tuple(operand_axes), None), result_axes
