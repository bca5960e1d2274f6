"""Lowers a model's symbolic trace to ONNX."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from ...autograd.arrays import Array
from ...autograd.core import OpKind, Tensor
from ...ir.trace import CONSTANT, INPUT, REQUIRE_FINITE, Op
from ...nn.module import Module
from . import elementwise, structural
from .constants import SymbolicArray
from .dynamic_axes import DynamicAxes, build_symbolic_trace
from .errors import ExportError
from .graph_builder import GraphBuilder, name_values
from .loops import lower_loop
from .operators import Operator
from .sizes import Size


def convert_model(
    model: Callable[..., Any],
    example: Sequence[Array],
    dynamic_batch: bool | None,
    dynamic_axes: DynamicAxes | None,
) -> onnx.ModelProto:
    trace = build_symbolic_trace(model, example, dynamic_batch, dynamic_axes)
    weights = model.named_tensors() if isinstance(model, Module) else {}
    weight_names = {tensor: f"model.{name}" for name, tensor in weights.items()}
    graph = GraphBuilder(name_values("input", trace.ops[: len(example)]))
    if conditions := trace.bounds + trace.constraints:
        graph.require(graph("LessOrEqual", graph.add_constant(0), graph.emit_sizes(conditions)))
    names = _lower_ops(graph, trace.ops, list(graph.inputs), weight_names)
    outputs = [(graph.guard_output(names[value_id]), trace.ops[value_id]) for value_id in trace.outputs]
    proto = graph.finish(name_values("output", outputs))
    onnx.checker.check_model(proto, full_check=True)
    return proto


def _lower_ops(
    graph: GraphBuilder, ops: Sequence[Op], input_names: Sequence[str], weight_names: dict[Tensor, str]
) -> list[str]:
    """The name of each op's value. For a loop, it is the list of its results' names."""
    names: list[Any] = []
    name: Any
    for op in ops:
        inputs, operands = [names[index] for index in op.inputs], [ops[index] for index in op.inputs]
        if op.primitive is INPUT:
            name = input_names[op.param("index")]
        elif op.primitive is CONSTANT:
            name = _lower_constant(graph, op, weight_names)
        elif op.kind is OpKind.CHECK:
            (condition,) = inputs
            if op.primitive is REQUIRE_FINITE:
                condition = graph(
                    "Less", graph("Abs", condition), graph.add_constant(np.inf, operands[0].dtype)
                )
            name = graph.require(condition)
        elif op.kind is OpKind.LOOP:
            name = lower_loop(graph, op, inputs, partial(_lower_ops, weight_names=weight_names))
        elif op.kind is OpKind.LOOP_RESULT:
            name = inputs[0][op.param("index")]
        elif isinstance(op.primitive, Operator):
            name = op.primitive.lower(graph, op, inputs)
        elif op.primitive in elementwise.PRIMITIVES:
            name = elementwise.lower_op(graph, op, inputs, operands)
        elif structural.is_supported(op.primitive):
            name = structural.lower_op(graph, op, inputs, operands)
        else:
            raise ExportError(f"{op.name} has no ONNX equivalent. Compute it outside the model.")
        names.append(name)
    return names


def _lower_constant(graph: GraphBuilder, op: Op, weight_names: dict[Tensor, str]) -> str:
    value = op.param("value")
    if isinstance(value, Tensor):
        return graph.add_constant(value.read(), None, weight_names.get(value))
    if isinstance(value, Size):
        return graph.cast(graph.reshape(graph.emit_size(value), op.shape), np.int64, op.dtype)
    if isinstance(value, SymbolicArray):
        return value.lower(graph, op.shape)
    return graph.add_constant(value, None)
