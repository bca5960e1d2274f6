"""One symbolic trace for all lengths of the dynamic axes, derived by comparing traces at several lengths.

Equality with a length proves nothing: a number depends on an axis only if it differs between traces, and
then it must be one `Size` in all of them. That extends to other lengths because the library reports, through
`record_bound` and `record_quotient`, where a size is no polynomial. dynamic_axes.py checks the model's code.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ...autograd.arrays import Array
from ...autograd.context import no_grad
from ...autograd.core import OpKind, Tensor, Value, as_tensor
from ...ir.decomposition import decompose_body
from ...ir.export_tracer import ExportTracer
from ...ir.interpreter import Interpreter, bind_primitive
from ...ir.loop import Body
from ...ir.trace import ARRAY, CONSTANT, INPUT, SCALAR, STATE, Op, Trace, get_literal_value, make_literal_op
from ...ops.structural import strided_slice
from .constants import SymbolicArray, fit_array
from .errors import ExportError
from .operators import Operator
from .sizes import Axis, Interpolator, Point, Quotient, Size, evaluate_size, is_nonnegative


class SymbolicBody(NamedTuple):
    """The arguments of a `Body`, with the ops of a `SymbolicTrace`."""

    ops: list[Op]
    outputs: list[int]
    carry_count: int
    sequence_count: int
    is_dynamic: bool


class SymbolicTrace(NamedTuple):
    """Ops in whose shapes and params a `Size` may replace an integer. A `CONSTANT` op holds its value."""

    ops: list[Op]
    outputs: list[int]
    bounds: list[Size | int]  # the trace is valid where these are >= 0
    constraints: list[Size | int]  # the file fails unless these are >= 0

    @no_grad()
    def evaluate(self, inputs: Sequence[Array], point: Point) -> list[Value]:
        """The outputs for `inputs`, whose dynamic axes have the lengths in `point`."""

        def read_source(value_id: int, op: Op) -> Tensor:
            if op.primitive is INPUT:
                return as_tensor(inputs[op.param("index")])
            value = op.param("value")
            return value if isinstance(value, Tensor) else as_tensor(_evaluate_constant(op))

        ops = [_substitute_sizes(op, point) for op in self.ops]
        values = Interpreter(ops, bind_primitive).evaluate(read_source)
        return [values[value_id] for value_id in self.outputs]


def _evaluate_constant(op: Op) -> Array:
    value = op.param("value")
    return np.full(
        op.shape, value.evaluate(op.shape) if isinstance(value, SymbolicArray) else value, op.dtype
    )


def _substitute_sizes(value: Any, point: Point) -> Any:
    if isinstance(value, SymbolicBody):
        ops = [_substitute_sizes(op, point) for op in value.ops]
        ops = [make_literal_op(_evaluate_constant(op)) if op.primitive is CONSTANT else op for op in ops]
        return Body(ops, *value[1:])
    if isinstance(value, tuple):
        return _rebuild_tuple(value, [_substitute_sizes(item, point) for item in value])
    return evaluate_size(value, point) if isinstance(value, Size) else value


def _rebuild_tuple(like: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return tuple(items) if type(like) is tuple else type(like)(*items)


class TraceMerger:
    """Calls `trace_at` for as many points within `ranges` as determine every size."""

    def __init__(self, ranges: Mapping[Axis, range], trace_at: Callable[[Point], ExportTracer]) -> None:
        self._axis_names = " or ".join(f"the {axis} size" for axis in ranges)
        self._interpolator = Interpolator(ranges)
        self._interpolate = cache(self._interpolator.interpolate)
        self._trace_at = trace_at
        self._tracers: list[ExportTracer] = []

    def merge(self) -> SymbolicTrace:
        self._trace_new_points()
        constraints = [self._add_quotient(index) for index in range(len(self._tracers[0].quotients))]
        traces = [tracer.trace for tracer in self._tracers]
        ops = self._merge_ops(traces)
        bounds = self.fit([tuple(tracer.bounds) for tracer in self._tracers], "a slice")
        return SymbolicTrace(
            ops,
            traces[0].outputs,
            _drop_nonnegative([length + -bound for length, bound in bounds]),
            _drop_nonnegative([*self._interpolator.constraints, *constraints, *_iter_slice_constraints(ops)]),
        )

    def _trace_new_points(self) -> None:
        self._tracers += map(self._trace_at, self._interpolator.points[len(self._tracers) :])
        self._require_equal([[divisor for _, divisor in tracer.quotients] for tracer in self._tracers])

    def _require_equal(self, structures: Sequence[Any]) -> None:
        if any(structure != structures[0] for structure in structures):
            self._reject_variation("the list of operations")

    def _add_quotient(self, index: int) -> Size | int:
        """Allow quotient `index` of the traces in sizes, and return its dividend."""
        dividend: Size | int = self.fit([tracer.quotients[index][0] for tracer in self._tracers], "a length")
        if isinstance(dividend, Size):
            self._interpolator.add_factor(Quotient(dividend, self._tracers[0].quotients[index][1]))
            self._trace_new_points()
        return dividend

    def _merge_ops(self, traces: Sequence[Trace]) -> list[Op]:
        self._require_equal(
            [([(op.primitive, op.inputs, op.dtype) for op in trace.ops], trace.outputs) for trace in traces]
        )
        return [self._merge_op(traces, value_id) for value_id in range(len(traces[0].ops))]

    def _merge_bodies(self, bodies: Sequence[Body]) -> SymbolicBody:
        body, *_ = bodies = [decompose_body(body) for body in bodies]
        ops = self._merge_ops([Trace(body.ops, outputs=body.outputs) for body in bodies])
        return SymbolicBody(ops, body.outputs, body.carry_count, body.sequence_count, body.is_dynamic)

    def _merge_op(self, traces: Sequence[Trace], value_id: int) -> Op:
        op, *_ = ops = [trace.ops[value_id] for trace in traces]
        op = op._replace(shape=self.fit([op.shape for op in ops], f"the shape of {op.name}"))
        value: Any
        if op.primitive is SCALAR:
            is_fixed = len({other.params for other in ops}) == 1
            numbers = [get_literal_value(other).item() for other in ops]
            value = get_literal_value(op) if is_fixed else self.fit(numbers, "a number")
        elif op.primitive in (CONSTANT, ARRAY):
            arrays = [
                get_literal_value(op) if op.primitive is ARRAY else trace.constants[op.param("index")]
                for trace, op in zip(traces, ops, strict=True)
            ]
            if (value := fit_array(arrays, op.shape)) is None:
                self._reject_variation(f"an array of shape {arrays[0].shape}")
        elif op.primitive is STATE:
            value, *others = [trace.tensors[trace.ops[value_id].param("index")] for trace in traces]
            if any(tensor is not value for tensor in others):
                self._reject_variation("the choice of weights")
        else:
            params = self.fit([op.params for op in ops], f"an argument of {op.name}")
            if isinstance(op.primitive, Operator) and params != op.params:  # attributes are constants
                self._reject_variation(f"an argument of {op.name}")
            return op._replace(params=params)
        return op._replace(primitive=CONSTANT, params=(("value", value),))

    def fit(self, observed: Sequence[Any], subject: str) -> Any:
        """The value, with `Size`s inside, that equals each of `observed` at the point of its trace."""
        first = observed[0]
        if isinstance(first, Body):
            return self._merge_bodies(observed)
        if all(isinstance(value, tuple) and len(value) == len(first) for value in observed):
            return _rebuild_tuple(first, [self.fit(items, subject) for items in zip(*observed, strict=True)])
        if all(value == first for value in observed):
            return first
        are_integers = all(
            isinstance(value, int | float | np.integer) and value % 1 == 0 for value in observed
        )
        if are_integers and (size := self._interpolate(tuple(map(int, observed)))) is not None:
            return size
        self._reject_variation(subject)

    def _reject_variation(self, subject: str) -> NoReturn:
        cause = f"with {self._axis_names}, or " if self._axis_names else ""
        raise ExportError(
            f"{subject} changes {cause}from call to call, which one graph cannot represent. Look in the "
            "forward pass for a branch, loop or slice over that axis, a counter, or random numbers. To "
            "export for the example's shapes alone, pass dynamic_batch=False and no dynamic_axes."
        )


def _iter_slice_constraints(ops: Sequence[Op]) -> Iterator[Size | int]:
    """ONNX would count a negative start or end from the end of the axis."""
    for op in ops:
        if op.kind is OpKind.LOOP:
            yield from _iter_slice_constraints(op.param("body").ops)
        for span in op.param("spans") if op.primitive is strided_slice else ():
            yield from (span.start, *span.lengths)


def _drop_nonnegative(sizes: Sequence[Size | int]) -> list[Size | int]:
    return [size for size in dict.fromkeys(sizes) if not is_nonnegative(size) and isinstance(size, Size)]
