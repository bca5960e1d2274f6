"""`ExportTracer`, which records what an exporter needs to generalise a trace to other shapes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..autograd.core import OpKind, Primitive, Tensor, Value, broadcast
from .graph_tracer import GraphTracer
from .loop import loop
from .shape_tracer import ShapeTracer
from .trace import Op


class IntrinsicCall(NamedTuple):
    """A call of an intrinsic or a composite primitive, in value ids. An omitted operand is None."""

    function: Callable[..., Any]
    inputs: list[int | None]
    params: dict[str, Any]
    outputs: list[int]


class ExportTracer(ShapeTracer):
    def __init__(self) -> None:
        super().__init__()
        self.bounds: list[tuple[int, int]] = []  # (axis length, bound)
        self.quotients: list[tuple[int, int]] = []  # (dividend, divisor)
        self.intrinsic_calls: list[IntrinsicCall] = []

    def record_bound(self, axis_length: int, bound: int) -> None:
        self.bounds.append((axis_length, bound))

    def record_quotient(self, dividend: int, divisor: int) -> None:
        self.quotients.append((dividend, divisor))

    def on_intrinsic(
        self, function: Callable[..., Any], operands: Sequence[Value], params: dict[str, Any], result: Any
    ) -> None:
        outputs = result if isinstance(result, tuple) else [result]
        if all(x is None or isinstance(x, Tensor) for x in (*operands, *outputs)):
            input_ids = [None if x is None else self.get_value_id(x.node) for x in operands]
            output_ids = [self.get_value_id(x.node) for x in outputs]
            self.intrinsic_calls.append(IntrinsicCall(function, input_ids, params, output_ids))

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        if primitive.kind is OpKind.OPAQUE:
            self.abort_trace(
                f"the primitive {primitive.name} has no ONNX equivalent", "Compute it outside the model."
            )
        # Constants are not folded, since a function of np.arange(length) could not be generalised.
        result = GraphTracer.apply(self, primitive, operands, params)
        if primitive in (broadcast, loop):  # as in `ShapeTracer`; np.ones_like(x).sum() would reveal a length
            self.varying.add(self.get_value_id(result.node))
        elif primitive.kind is OpKind.COMPOSITE:
            self.on_intrinsic(primitive, operands, params, result)
        return result

    def _add_op(self, op: Op) -> int:
        self._ids_by_op.clear()  # ops that are equal at one shape may differ at another
        return super()._add_op(op)
