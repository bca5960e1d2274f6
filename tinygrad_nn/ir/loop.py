"""`loop`, the primitive that repeats a traced body. transforms/loop_derivative.py differentiates it.

A loop has three kinds of operand, in this order. A carry is replaced at each step. A sequence has one row for
each step. An invariant is the same at every step. The results are the final carries, and then the stacks,
which have one row for each step.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ..autograd.arrays import Array, Shape
from ..autograd.core import OpKind, Primitive, Value
from ..ops.structural import get_basic_key, strided_slice
from .interpreter import Interpreter, bind_forward, make_input_reader
from .trace import INPUT, Op, prune_ops


class LoopCheckError(ValueError):
    """A check in a loop's body has failed. The Python loop raises that check's own error."""


class PrunedBody(NamedTuple):
    """A body, and the operands and results of the original that it retains."""

    body: Body
    operand_indices: list[int]
    result_indices: list[int]


class Body:
    """One step of a loop. Its first ops are its inputs, one for each operand. Equal ops make equal bodies.

    If it `is_dynamic`, carry 0 is the step count: step t runs only while t is below it. The loop's `length`
    is then only an upper bound, and the remaining rows of the stacks are unspecified.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        outputs: Sequence[int],
        carry_count: int,
        sequence_count: int,
        is_dynamic: bool,
    ) -> None:
        self.ops, self.outputs, self.is_dynamic = list(ops), list(outputs), is_dynamic
        self.carry_count, self.sequence_count = carry_count, sequence_count
        self.input_count = sum(op.primitive is INPUT for op in ops)
        self.first_invariant = carry_count + sequence_count
        self.cache: dict[Any, Any] = {}  # what has been derived from this body
        # The params of a user's op may be unhashable.
        comparable_ops = [
            op._replace(params=tuple([(name, id(value)) for name, value in op.params]))
            if op.kind is OpKind.OPAQUE
            else op
            for op in ops
        ]
        self._key = (tuple(comparable_ops), tuple(outputs), carry_count, sequence_count, is_dynamic)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Body) and self._key == other._key)

    def replace_ops(self, ops: Sequence[Op], outputs: Sequence[int]) -> Body:
        return Body(ops, outputs, self.carry_count, self.sequence_count, self.is_dynamic)

    @cached_property
    def all_ops(self) -> list[Op]:
        """Including those of nested bodies."""
        nested = [op.param("body").all_ops for op in self.ops if op.kind is OpKind.LOOP]
        return [*self.ops, *[op for ops in nested for op in ops]]

    @cached_property
    def has_opaque_ops(self) -> bool:
        return any(op.kind is OpKind.OPAQUE for op in self.all_ops)

    @cached_property
    def can_fail(self) -> bool:
        return any(op.can_fail for op in self.ops)

    @cached_property
    def varying_ids(self) -> set[int]:
        """The values that can differ between steps."""
        value_ids = set(range(self.first_invariant))
        for value_id, op in enumerate(self.ops):
            if not value_ids.isdisjoint(op.inputs):
                value_ids.add(value_id)
        return value_ids

    def get_result_type(self, index: int, length: int) -> tuple[Shape, np.dtype[Any]]:
        op = self.ops[self.outputs[index]]
        return (op.shape if index < self.carry_count else (length, *op.shape)), op.dtype

    def prune(self, used_results: frozenset[int]) -> PrunedBody:
        """Dead code elimination, given that only `used_results` are read."""
        if used_results not in self.cache:
            self.cache[used_results] = self._prune(used_results)
        pruned: PrunedBody = self.cache[used_results]
        return pruned

    def _prune(self, used_results: frozenset[int]) -> PrunedBody:
        results = {*used_results, *[0] * self.is_dynamic}
        while True:
            roots = [self.outputs[index] for index in sorted(results)]
            ops, outputs = extract_ops(self.ops, range(self.input_count), roots)
            used_ids = {*outputs, *[value_id for op in ops for value_id in op.inputs]}
            used_carries = (used_ids | results).intersection(range(self.carry_count))
            if used_carries <= results:
                break
            results |= used_carries
        others = [index for index in range(self.carry_count, self.input_count) if index in used_ids]
        operand_indices = [*sorted(used_carries), *others]
        sequence_count = sum(index < self.first_invariant for index in others)
        body = Body(
            *extract_ops(ops, operand_indices, outputs), len(used_carries), sequence_count, self.is_dynamic
        )
        return PrunedBody(self if body == self else body, operand_indices, sorted(results))

    @cached_property
    def _interpreters(self) -> tuple[Interpreter, Interpreter]:
        invariant_ids = set(range(len(self.ops))) - self.varying_ids
        return Interpreter(self.ops, _bind_op, invariant_ids), Interpreter(
            self.ops, _bind_op, self.varying_ids
        )

    def interpret(
        self, operands: Sequence[Array], length: int, reverse: bool, max_steps: float = np.inf
    ) -> list[Array] | None:
        """The loop's results, computed by NumPy, or None if it takes more than `max_steps` steps."""
        carry_count, first_invariant, is_dynamic = self.carry_count, self.first_invariant, self.is_dynamic
        invariant_ops, step_ops = self._interpreters
        values = invariant_ops.evaluate(make_input_reader(operands))
        sequences, carry_ids = operands[carry_count:first_invariant], self.outputs[:carry_count]
        stack_types = [self.get_result_type(k, length) for k in range(carry_count, len(self.outputs))]
        try:
            stacks = [np.zeros(*stack_type) for stack_type in stack_types]
        except ValueError as error:  # the size exceeds the address space
            raise MemoryError(f"cannot allocate the outputs of {length} steps.") from error
        stacked = list(zip(stacks, self.outputs[carry_count:], strict=True))
        steps = range(int(operands[0]) if is_dynamic and reverse else length)
        for step_index, row in enumerate(reversed(steps) if reverse else steps):
            if is_dynamic and row >= values[0]:
                break
            if step_index >= max_steps:
                return None
            values[carry_count:first_invariant] = [sequence[row, ...] for sequence in sequences]
            step_ops.update_values(values)
            for stack, value_id in stacked:
                stack[row] = values[value_id]
            values[:carry_count] = [values[value_id] for value_id in carry_ids]
        return [*values[:carry_count], *stacks]


def _bind_op(op: Op) -> Callable[..., Value]:
    forward = bind_forward(op)

    def run_check(value: Array) -> None:
        if not forward(value):
            raise LoopCheckError(f"a check in a loop's body failed: {op.name}.")

    if op.kind is OpKind.CHECK:
        return run_check
    if op.primitive is strided_slice and (key := get_basic_key(op.param("spans"))):
        return itemgetter(key)
    return forward if op.shape else lambda *operands: np.asarray(forward(*operands))


def extract_ops(
    ops: Sequence[Op],
    input_ids: Sequence[int],
    output_ids: Sequence[int],
    redundant_ids: Collection[int] = (),
) -> tuple[list[Op], list[int]]:
    """The ops of a body that computes `output_ids` from `input_ids`, and the new ids of its outputs.

    An op that can fail is retained, unless it is one of `redundant_ids`.
    """
    new_ids = {value_id: index for index, value_id in enumerate(input_ids)}
    new_ops = [make_input_op(index, ops[k].shape, ops[k].dtype) for index, k in enumerate(input_ids)]
    for value_id, op in enumerate(ops):
        if value_id not in new_ids:
            new_ids[value_id] = len(new_ops)
            new_ops.append(op._replace(inputs=tuple([new_ids[k] for k in op.inputs])))
    roots = [*range(len(input_ids)), *[new_ids[value_id] for value_id in output_ids]]
    new_ops, roots = prune_ops(new_ops, roots, {new_ids[value_id] for value_id in redundant_ids})
    return new_ops, roots[len(input_ids) :]


def make_input_op(index: int, shape: Shape, dtype: np.dtype[Any]) -> Op:
    return Op(INPUT, (), (("index", index),), shape, dtype)


def make_loop_ops(
    body: Body,
    operand_ids: Sequence[int],
    input_types: Sequence[tuple[Shape, Any]],
    length: int,
    reverse: bool,
) -> tuple[list[Op], list[int]]:
    """A graph of only inputs, one loop and its results, and the ids of those results."""
    ops = [make_input_op(index, *input_type) for index, input_type in enumerate(input_types)]
    loop_id, params = len(ops), (("body", body), ("length", length), ("reverse", reverse))
    ops.append(Op(loop, tuple(operand_ids), params, (), np.dtype(object)))
    for index in range(len(body.outputs)):
        ops.append(Op(loop_result, (loop_id,), (("index", index),), *body.get_result_type(index, length)))
    return ops, list(range(loop_id + 1, len(ops)))


def count_op_evaluations(ops: Sequence[Op]) -> int:
    """Each op of a loop's body counts once for each step, of which a dynamic loop may take fewer."""
    loops = [op for op in ops if op.kind is OpKind.LOOP]
    return len(ops) + sum(op.param("length") * count_op_evaluations(op.param("body").ops) for op in loops)


def pack_results(results: Sequence[Value]) -> Array:
    """A graph node holds one array, so the value of `loop` is an object array that holds the results."""
    packed = np.empty((), object)
    packed[()] = tuple(results)
    return packed


class LoopRunner:
    """Computes a loop on arrays. The compiler replaces `run`, so that a long loop runs as native code."""

    run: Callable[[Body, Sequence[Array], int, bool], Any] = Body.interpret


def _loop_forward(*operands: Array, body: Body, length: int, reverse: bool) -> Array:
    return pack_results(LoopRunner.run(body, operands, length, reverse))


loop = Primitive("loop", _loop_forward, kind=OpKind.LOOP)
loop_result = Primitive("result", lambda packed, index: packed.item()[index], kind=OpKind.LOOP_RESULT)
