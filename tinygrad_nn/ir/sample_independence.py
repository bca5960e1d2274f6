"""Proves that a function gives the same result on chunks of a batch as on the whole batch.

The proof compares two traces: one at the full batch size, and one at a chunk's size. A batch axis is an axis
whose length differs between them, so another axis of equal length is never mistaken for one. Both traces must
be the same program apart from those lengths, and each op must keep the samples apart. No other batch size is
involved, so the function may read the batch length, slice by it or branch on it.
"""

import math
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from ..autograd import core
from ..autograd.arrays import Array
from ..autograd.core import OpKind
from ..ops.structural import Spans, contract, slice_scatter_add, strided_slice
from .axis_labels import get_axis_labels
from .decomposition import decompose_body
from .trace import ARRAY, INPUT, REQUIRE_FINITE, SCALAR, STATE, Op, Trace, get_literal_value


class Dependence(Enum):
    """How a value for the whole batch follows from the values for its chunks."""

    INVARIANT = auto()  # it equals each of them
    PER_SAMPLE = auto()  # it is their concatenation along the batch axis
    SUM = auto()  # it is their sum
    MEAN = auto()  # it is their mean, weighted by chunk size
    COUNT = auto()  # it is a constant times the batch size
    UNKNOWN = auto()


class BatchTrace(NamedTuple):
    """A trace whose inputs all have `batch_size` samples along axis 0."""

    trace: Trace
    batch_size: int
    is_body: bool = False  # of a loop: its inputs may have their samples along any axis, or none


type _ValuePair = tuple[int, int]  # a value id in the full trace, and the corresponding one in the chunk's

# These commute with a sum over chunks: the first if all operands are sums, the second if one operand is.
_LINEAR = (core.add, core.subtract, core.negative, core.reduce_sum, core.reshape, core.transpose, core.cast)
_BILINEAR = (core.multiply, contract)


def is_per_sample(full: BatchTrace, chunk: BatchTrace) -> bool:
    """Whether row i of every output depends on sample i alone, in the same way in both traces."""
    output_shapes = [full.trace.ops[value_id].shape for value_id in full.trace.outputs]
    chunk_shapes = [chunk.trace.ops[value_id].shape for value_id in chunk.trace.outputs]
    return (
        all(shape[:1] == (full.batch_size,) for shape in output_shapes)
        and all(shape[:1] == (chunk.batch_size,) for shape in chunk_shapes)
        and _classify_outputs(full, chunk) == {Dependence.PER_SAMPLE}
    )


def is_batch_mean(full: BatchTrace, chunk: BatchTrace) -> bool:
    """Whether every output is the mean of its values for the chunks, weighted by chunk size."""
    return _classify_outputs(full, chunk) <= {Dependence.MEAN, Dependence.INVARIANT}


def _classify_outputs(full: BatchTrace, chunk: BatchTrace) -> set[Dependence]:
    """The outputs' dependences, or UNKNOWN if chunking could change a check or a state update."""
    full_checks, chunk_checks = (
        [value_id for value_id, op in enumerate(trace.ops) if op.can_fail]
        for trace in (full.trace, chunk.trace)
    )
    if (
        full.trace.updates
        or chunk.trace.updates
        or len(full_checks) != len(chunk_checks)
        or len(full.trace.outputs) != len(chunk.trace.outputs)
    ):
        return {Dependence.UNKNOWN}
    outputs = list(zip(full.trace.outputs, chunk.trace.outputs, strict=True))
    checks = list(zip(full_checks, chunk_checks, strict=True))
    dependences: dict[_ValuePair, Dependence] = {}
    for pair in _match_values(full.trace, chunk.trace, outputs + checks):
        dependences[pair] = _classify_value(full, chunk, pair, dependences)
    if any(dependences[pair] is Dependence.UNKNOWN for pair in checks):
        return {Dependence.UNKNOWN}
    return {dependences[pair] for pair in outputs}


def _match_values(full: Trace, chunk: Trace, roots: list[_ValuePair]) -> list[_ValuePair]:
    """The pairs that `roots` depend on, in topological order.

    Value ids cannot be compared directly: the tracer merges equal ops, which may be equal at one size only.
    """
    pairs, stack = set(roots), list(roots)
    while stack:
        full_id, chunk_id = stack.pop()
        operands = set(zip(full.ops[full_id].inputs, chunk.ops[chunk_id].inputs, strict=False)) - pairs
        pairs |= operands
        stack += operands
    return sorted(pairs)


def _classify_value(
    full: BatchTrace, chunk: BatchTrace, pair: _ValuePair, dependences: dict[_ValuePair, Dependence]
) -> Dependence:
    op, chunk_op = full.trace.ops[pair[0]], chunk.trace.ops[pair[1]]
    if _get_signature(op) != _get_signature(chunk_op):
        return Dependence.UNKNOWN
    axis = _find_batch_axis(op, chunk_op)
    if axis is not None and not _is_proportional(op, chunk_op, axis, full.batch_size, chunk.batch_size):
        return Dependence.UNKNOWN
    if op.kind is OpKind.SOURCE:
        return _classify_source(full, chunk, op, chunk_op, axis)

    operands = [dependences[operand] for operand in zip(op.inputs, chunk_op.inputs, strict=True)]
    if Dependence.UNKNOWN in operands:
        return Dependence.UNKNOWN
    inputs = [full.trace.ops[value_id] for value_id in op.inputs]
    chunk_inputs = [chunk.trace.ops[value_id] for value_id in chunk_op.inputs]
    if op.kind is OpKind.LOOP:
        return _classify_loop(full, chunk, op, chunk_op, operands)
    if op.kind is OpKind.LOOP_RESULT:
        is_same_result = op.params == chunk_op.params
        return _classify_by_axis(axis) if is_same_result else Dependence.UNKNOWN
    input_axes = list(map(_find_batch_axis, inputs, chunk_inputs, strict=True))
    if _get_static_params(op, input_axes[0], axis) != _get_static_params(chunk_op, input_axes[0], axis):
        return Dependence.UNKNOWN
    if axis is None and Dependence.PER_SAMPLE not in operands:
        return _classify_unbatched_op(op, operands)
    if not set(operands) <= {Dependence.PER_SAMPLE, Dependence.INVARIANT}:
        return Dependence.UNKNOWN
    dependence = _classify_batched_op(op, inputs, input_axes, axis)
    is_consistent = dependence is _classify_batched_op(chunk_op, chunk_inputs, input_axes, axis)
    return dependence if is_consistent else Dependence.UNKNOWN


def _classify_by_axis(axis: int | None) -> Dependence:
    return Dependence.INVARIANT if axis is None else Dependence.PER_SAMPLE


def _classify_loop(
    full: BatchTrace, chunk: BatchTrace, op: Op, chunk_op: Op, operands: list[Dependence]
) -> Dependence:
    """PER_SAMPLE if, by induction over the steps, each result is PER_SAMPLE or INVARIANT."""
    traces, settings = [], set()
    for (_, batch_size, _), loop_op in ((full, op), (chunk, chunk_op)):
        body = decompose_body(loop_op.param("body"))
        traces.append(BatchTrace(Trace(body.ops, outputs=body.outputs), batch_size, is_body=True))
        params = loop_op.param("length"), loop_op.param("reverse")
        settings.add((*params, body.carry_count, body.sequence_count, body.is_dynamic))
    dependences = {*operands, *_classify_outputs(*traces)}
    is_valid = len(settings) == 1 and dependences <= {Dependence.PER_SAMPLE, Dependence.INVARIANT}
    return Dependence.PER_SAMPLE if is_valid else Dependence.UNKNOWN


def _get_signature(op: Op) -> tuple[Any, ...]:
    return op.primitive, op.dtype, len(op.shape), len(op.inputs)


def _find_batch_axis(op: Op, chunk_op: Op) -> int | None:
    """The first axis whose length differs between the traces."""
    lengths = zip(op.shape, chunk_op.shape, strict=True)
    return next((axis for axis, (length, chunk_length) in enumerate(lengths) if length != chunk_length), None)


def _is_proportional(op: Op, chunk_op: Op, axis: int, batch_size: int, chunk_size: int) -> bool:
    """Whether `axis` is the only batch axis, and has the same number of entries per sample in both traces.

    Entry i belongs to sample i // entries_per_sample, as after `x.reshape(-1, features)` on sequences.
    """
    entries_per_sample, remainder = divmod(op.shape[axis], batch_size)
    expected = (*op.shape[:axis], entries_per_sample * chunk_size, *op.shape[axis + 1 :])
    return not remainder and chunk_op.shape == expected


def _classify_source(
    full: BatchTrace, chunk: BatchTrace, op: Op, chunk_op: Op, axis: int | None
) -> Dependence:
    if op.primitive is INPUT:
        dependence = _classify_by_axis(axis) if full.is_body else Dependence.PER_SAMPLE
        return dependence if op.params == chunk_op.params else Dependence.UNKNOWN
    if op.primitive is STATE:
        is_same = full.trace.tensors[op.param("index")] is chunk.trace.tensors[chunk_op.param("index")]
        return Dependence.INVARIANT if is_same else Dependence.UNKNOWN
    value, chunk_value = _get_constant(full.trace, op), _get_constant(chunk.trace, chunk_op)
    if axis is not None:  # such as np.ones((len(x), 1)): every entry along `axis` must be the same
        first_entry = value.take([0], axis)
        is_uniform = _are_identical(value, first_entry) and _are_identical(chunk_value, first_entry)
        return Dependence.PER_SAMPLE if is_uniform else Dependence.UNKNOWN
    if _are_identical(value, chunk_value):
        return Dependence.INVARIANT
    tolerance = 2 * float(np.finfo(op.dtype).eps) if op.dtype.kind == "f" else 0  # as in mean_weight * size
    if op.primitive is SCALAR and math.isclose(
        value.item() * chunk.batch_size, chunk_value.item() * full.batch_size, rel_tol=tolerance
    ):
        return Dependence.COUNT
    return Dependence.UNKNOWN


def _get_constant(trace: Trace, op: Op) -> Array:
    return get_literal_value(op) if op.primitive in (SCALAR, ARRAY) else trace.constants[op.param("index")]


def _are_identical(left: Array, right: Array) -> bool:
    """Bitwise equality after broadcasting, so NaN equals itself and -0.0 differs from 0.0."""
    raw_dtype = np.dtype((np.void, left.itemsize))
    return bool((left.view(raw_dtype) == right.view(raw_dtype)).all())


def _get_static_params(op: Op, input_axis: int | None, output_axis: int | None) -> Any:
    """`op.params` without the parts that give a batch axis's length, which the axis labels cover."""

    def drop_axis(spans: Spans, axis: int | None) -> Spans:
        return tuple(span for k, span in enumerate(spans) if k != axis)

    if op.primitive is strided_slice:
        return drop_axis(op.param("spans"), input_axis)
    if op.primitive is slice_scatter_add:
        return [drop_axis(spans, output_axis) for spans in op.param("windows")]
    return () if op.primitive in (core.reshape, core.broadcast) else op.params


def _classify_batched_op(
    op: Op, inputs: list[Op], input_axes: list[int | None], axis: int | None
) -> Dependence:
    """For an op whose operands are PER_SAMPLE along `input_axes`, or INVARIANT where that is None."""
    if op.primitive is core.reshape:  # unlike a tiled op, it may merge the batch axis with later axes
        is_preserved = axis is not None and math.prod(op.shape[:axis]) == math.prod(
            inputs[0].shape[: input_axes[0]]
        )
        return Dependence.PER_SAMPLE if is_preserved else Dependence.UNKNOWN
    labels = get_axis_labels(op, inputs)
    batch_labels = {
        input_labels[k] for input_labels, k in zip(labels.inputs, input_axes, strict=True) if k is not None
    }
    if axis is not None:
        batch_labels.add(labels.output[axis])
    if len(batch_labels) != 1 or None in batch_labels:
        return Dependence.UNKNOWN
    if axis is not None or op.kind is OpKind.CHECK:
        return Dependence.PER_SAMPLE
    return Dependence.SUM if op.primitive in (core.reduce_sum, contract) else Dependence.UNKNOWN


def _classify_unbatched_op(op: Op, operands: list[Dependence]) -> Dependence:
    """For an op that has no batch axis in its operands or its output."""
    dependent = [operand for operand in operands if operand is not Dependence.INVARIANT]
    if not dependent:
        return Dependence.INVARIANT
    if op.primitive is REQUIRE_FINITE:  # a sum or mean is finite if its terms are, barring overflow
        return operands[0]
    if op.dtype.kind != "f":  # integer division and casts to integers round
        return Dependence.UNKNOWN
    if op.primitive is core.divide and operands == [Dependence.SUM, Dependence.COUNT]:
        return Dependence.MEAN
    if op.primitive is core.divide:
        return operands[0] if operands[1] is Dependence.INVARIANT else Dependence.UNKNOWN
    if op.primitive in _BILINEAR and len(dependent) == 1:
        return dependent[0]
    if op.primitive in _LINEAR and len(set(operands)) == 1:
        return operands[0]
    if op.primitive in _LINEAR and set(dependent) == {Dependence.MEAN}:  # such as a mean plus a penalty
        return Dependence.MEAN
    return Dependence.UNKNOWN
