"""Traces a model on the shapes of its inputs, with one op for each intrinsic that has an ONNX operator."""

from collections.abc import Callable, Sequence
from typing import Any

from ...autograd.arrays import Array
from ...autograd.context import override_context
from ...autograd.core import Node, Tensor, as_tensor, wrap
from ...autograd.transactions import transaction
from ...ir.base_tracer import TraceError
from ...ir.export_tracer import ExportTracer
from ...ir.graph_tracer import GraphTracer
from ...ir.trace import prune_ops
from .errors import ExportError
from .operators import select_operators


def run_model(
    model: Callable[..., Any], batch: Sequence[Array], tracer: GraphTracer | None = None
) -> list[Tensor]:
    """The model's outputs in eval mode. Its assignments to tensors are rolled back."""
    inputs = [wrap(Node(x)) for x in batch]
    with transaction(rollback=True), override_context(tracer=tracer, grad_enabled=False, inference_mode=True):
        result = model(*([tracer.add_input(x, k) for k, x in enumerate(inputs)] if tracer else inputs))
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        raise ExportError(f"it returned a {type(result).__name__}. Return a Tensor, or a tuple of them.")
    return [as_tensor(output) for output in outputs]


def trace_model(model: Callable[..., Any], batch: Sequence[Array]) -> ExportTracer:
    """The finished tracer, whose trace has no dead ops."""
    tracer = ExportTracer()
    try:
        trace = tracer.finish(run_model(model, batch, tracer))
    except TraceError as error:
        raise ExportError(str(error)) from None
    select_operators(trace.ops, tracer.intrinsic_calls)
    # The inputs come first. They are kept, since a size may depend on one whose values are unused.
    trace.ops, roots = prune_ops(trace.ops, [*range(len(batch)), *trace.outputs])
    trace.outputs = roots[len(batch) :]
    return tracer
