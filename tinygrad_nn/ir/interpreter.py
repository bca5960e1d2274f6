"""The trace interpreter: evaluates a list of ops in order, on arrays or on Tensors."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter

import numpy as np

from ..autograd.core import OpKind, Value
from .trace import ARRAY, SCALAR, Op, get_literal_value

type SourceReader = Callable[[int, Op], Value]  # (value id, op) -> the value of an input, state or constant
type OpBinder = Callable[[Op], Callable[..., Value]]  # op -> the function from its operands to its result


def bind_forward(op: Op) -> Callable[..., Value]:
    """Evaluate `op` on arrays."""
    return partial(op.primitive.forward, **dict(op.params)) if op.params else op.primitive.forward


def bind_primitive(op: Op) -> Callable[..., Value]:
    """Evaluate `op` on arrays or Tensors, so that it is differentiated and traced like any other call."""
    return partial(op.primitive, **dict(op.params))


class Interpreter:
    """Evaluates the ops at `value_ids`, by default all of `ops`. Each is bound once, for all runs."""

    def __init__(
        self, ops: Sequence[Op], bind_op: OpBinder = bind_forward, value_ids: Iterable[int] | None = None
    ) -> None:
        self._ops = ops
        self._instructions = [
            (value_id, bind_op(op), _make_operand_getter(op.inputs))
            for value_id in (range(len(ops)) if value_ids is None else sorted(value_ids))
            if (op := ops[value_id]).kind is not OpKind.SOURCE
        ]

    def evaluate(
        self, read_source: SourceReader, convert_literal: Callable[[Value], Value] = np.asarray
    ) -> list[Value]:
        """The values, indexed by value id. That of an op outside `value_ids` is None."""
        values: list[Value] = [None] * len(self._ops)
        for value_id, op in enumerate(self._ops):
            if op.primitive in (SCALAR, ARRAY):
                values[value_id] = convert_literal(get_literal_value(op))
            elif op.kind is OpKind.SOURCE:
                values[value_id] = read_source(value_id, op)
        self.update_values(values)
        return values

    def update_values(self, values: list[Value]) -> None:
        """Evaluate the ops in place. `values` must hold the sources and all operands outside `value_ids`."""
        for value_id, function, get_operands in self._instructions:
            values[value_id] = function(*get_operands(values))


def make_input_reader(inputs: Sequence[Value]) -> SourceReader:
    """The reader for ops whose only sources are literals and `inputs`, such as a loop's body."""
    return lambda value_id, op: inputs[op.param("index")]


def _make_operand_getter(value_ids: Sequence[int]) -> Callable[[list[Value]], Sequence[Value]]:
    if len(value_ids) == 1:  # itemgetter with one index does not return a sequence
        return itemgetter(slice(value_ids[0], value_ids[0] + 1))
    return itemgetter(*value_ids)
