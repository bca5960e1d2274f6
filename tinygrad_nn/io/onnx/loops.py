"""Lowers the `loop` primitive to `Scan`, or to `Loop` if its step count depends on values."""

from collections.abc import Callable, Sequence

import numpy as np

from ...ir.loop import make_input_op
from ...ir.trace import Op
from .graph_builder import GraphBuilder
from .symbolic_trace import SymbolicBody

type OpsLowering = Callable[[GraphBuilder, Sequence[Op], Sequence[str]], list[str]]

_INTEGER, _BOOLEAN = (make_input_op(0, (), np.dtype(dtype)) for dtype in (np.int64, bool))


def lower_loop(graph: GraphBuilder, op: Op, operands: Sequence[str], lower_ops: OpsLowering) -> list[str]:
    """The loop's results. The count of the body's failed checks is a further carry, which comes first."""
    body: SymbolicBody = op.param("body")
    carry_count, first_invariant = body.carry_count, body.carry_count + body.sequence_count
    sequences, length = operands[carry_count:first_invariant], op.param("length")
    subgraph = graph.create_subgraph()
    if body.is_dynamic:
        step, _ = subgraph.add_input(_INTEGER), subgraph.add_input(_BOOLEAN)
    subgraph.fail_if(subgraph.add_input(_INTEGER))
    carries = [subgraph.add_input(carry) for carry in body.ops[:carry_count]]
    if body.is_dynamic:
        next_step = subgraph("Add", step, subgraph.add_constant(1))
        row = subgraph("Sub", operands[0], next_step) if op.param("reverse") else step
        rows = [subgraph("Gather", sequence, row) for sequence in sequences]
    else:
        rows = [subgraph.add_input(row) for row in body.ops[carry_count:first_invariant]]
        if not sequences:  # `Scan` takes its length from a sequence
            sequences = [graph.arange(length)]
            subgraph.add_input(_INTEGER)

    names = lower_ops(subgraph, body.ops, [*carries, *rows, *operands[first_invariant:]])
    outputs = [(subgraph.count_failures(), _INTEGER), *[(names[k], body.ops[k]) for k in body.outputs]]
    initial_carries = [graph.add_constant(0), *operands[:carry_count]]
    stack_ops = [body.ops[value_id] for value_id in body.outputs[carry_count:]]
    if body.is_dynamic:
        condition = subgraph("Less", next_step, names[body.outputs[0]])
        failure_count, *results = graph.add_node(
            "Loop",
            graph.emit_size(length),
            graph("Less", graph.add_constant(0), operands[0]),
            *initial_carries,
            output_count=len(outputs),
            body=subgraph.finish_subgraph([(condition, _BOOLEAN), *outputs]),
        )
        results[carry_count:] = [
            _pad_stack(graph, op, stack, row)
            for stack, row in zip(results[carry_count:], stack_ops, strict=True)
        ]
    else:
        directions = {"scan_input_directions": len(sequences), "scan_output_directions": len(stack_ops)}
        failure_count, *results = graph.add_node(
            "Scan",
            *initial_carries,
            *sequences,
            output_count=len(outputs),
            body=subgraph.finish_subgraph(outputs),
            num_scan_inputs=len(sequences),
            **{name: [int(op.param("reverse"))] * count for name, count in directions.items() if count},
        )
    graph.fail_if(failure_count)
    return results


def _pad_stack(graph: GraphBuilder, op: Op, stack: str, row: Op) -> str:
    """`Loop` gives one row for each step that it took, in that order. A stack has `length` rows."""
    zero, step_count = graph.add_constant([0]), graph("Shape", stack, end=1)
    shape = graph("Concat", step_count, graph.emit_sizes(row.shape), axis=0)
    stack = graph("Reshape", stack, shape, allowzero=1)  # without steps, the shape of a row is lost
    if op.param("reverse"):
        back = graph.add_constant([-1])
        stack = graph("Slice", stack, back, graph.add_constant([np.iinfo(np.int64).min]), zero, back)
    missing_count = graph("Sub", graph.emit_sizes([op.param("length")]), step_count)
    zeros_shape = graph("Concat", missing_count, graph.emit_sizes(row.shape), axis=0)
    return graph("Concat", stack, graph("Expand", graph.add_constant(0, row.dtype), zeros_shape), axis=0)
