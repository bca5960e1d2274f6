"""Constant folding, algebraic simplification, and common-subexpression and dead-code elimination."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...autograd import core
from ...autograd.arrays import Array, Shape
from ...autograd.core import OpKind, Primitive
from ...ir.interpreter import bind_forward
from ...ir.loop import Body, extract_ops
from ...ir.trace import (
    INPUT,
    REQUIRE,
    REQUIRE_FINITE,
    SCALAR,
    Op,
    get_literal_value,
    make_literal_op,
    prune_ops,
)
from ...ops import elementwise, structural
from .primitives import COMBINERS, IOTA
from .transposed_convolution import try_rewrite_as_convolution

BOOL = np.dtype(bool)
_MAX_UNROLLED_EXPONENT = 8

# How many leading inputs of each primitive propagate NaN and infinity to its result.
_NONFINITE_PROPAGATING_INPUTS = {
    core.add: 2,
    core.subtract: 2,
    core.multiply: 2,
    core.divide: 1,
    core.negative: 1,
}

# The reduction that computes the extreme value for each index-returning reduction.
_ARG_REDUCTIONS: dict[Any, Primitive] = {np.argmax: structural.reduce_max, np.argmin: structural.reduce_min}

# The primitives whose result is zero if their inputs are empty.
_SUMS = (core.reduce_sum, structural.contract, structural.scatter, structural.slice_scatter_add)


def simplify_ops(ops: Iterable[Op], roots: list[int], is_body: bool = False) -> tuple[list[Op], list[int]]:
    """The simplified ops, and the new value_ids of `roots`."""
    graph = _GraphRewriter(is_body)
    new_ids: list[int] = []
    for op in ops:
        new_ids.append(graph.add(op._replace(inputs=tuple(new_ids[value_id] for value_id in op.inputs))))
    return prune_ops(graph.ops, [new_ids[value_id] for value_id in roots], _find_implied_checks(graph.ops))


def _find_implied_checks(ops: list[Op]) -> set[int]:
    """The finiteness checks that another one implies: a finite sum or product has finite operands."""
    checks = {op.inputs[0]: value_id for value_id, op in enumerate(ops) if op.primitive is REQUIRE_FINITE}
    implied = set[int]()
    for value_id in reversed(range(len(ops))):
        if value_id in checks or value_id in implied:
            implied.update(
                ops[value_id].inputs[: _NONFINITE_PROPAGATING_INPUTS.get(ops[value_id].primitive, 0)]
            )
    return {checks[value_id] for value_id in implied & checks.keys()}


def _has_exact_inverse(constant: Array) -> bool:
    fraction, exponent = math.frexp(constant.item())
    return constant.dtype.kind == "f" and abs(fraction) == 0.5 and abs(exponent) < 100


class _GraphRewriter:
    def __init__(self, is_body: bool) -> None:
        self.is_body = is_body  # of a loop
        self.ops: list[Op] = []
        self._value_ids: dict[Op, int] = {}

    def add(self, op: Op) -> int:
        value_id = self._rewrite(op) if op.inputs else None
        return self._add_unchanged(op) if value_id is None else value_id

    def _add_unchanged(self, op: Op) -> int:
        value_id = self._value_ids.setdefault(op, len(self.ops))
        if value_id == len(self.ops):
            self.ops.append(op)
        return value_id

    def _get_constant(self, value_id: int) -> Array | None:
        return get_literal_value(self.ops[value_id]) if self.ops[value_id].primitive is SCALAR else None

    def _add_shape_op(self, primitive: Primitive, value_id: int, shape: Shape) -> int:
        return self.add(Op(primitive, (value_id,), (("shape", shape),), shape, self.ops[value_id].dtype))

    def _add_elementwise(self, primitive: Primitive, dtype: np.dtype[Any], *inputs: int) -> int:
        """Add `primitive(*inputs)` with the broadcast shape, and return its value_id."""
        shape = np.broadcast_shapes(*[self.ops[value_id].shape for value_id in inputs])
        params = (("dtype", dtype),) if primitive is core.cast else ()
        return self.add(Op(primitive, inputs, params, shape, dtype))

    def _add_reduction(self, primitive: Primitive, value_id: int, axes: Shape) -> int:
        source = self.ops[value_id]
        shape = tuple(1 if axis in axes else length for axis, length in enumerate(source.shape))
        return self.add(Op(primitive, (value_id,), (("axes", axes),), shape, source.dtype))

    def _expand_arg_reduction(self, op: Op) -> int:
        """`argmax` is the lowest index of the maximum or of a NaN, so it expands to two reductions."""
        (x,), axis = op.inputs, op.param("axis")
        shape = self.ops[x].shape
        axes = tuple(range(len(shape)))
        if axis is not None and shape:
            axes = (normalize_axis_index(axis, len(shape)),)
        dtype = np.dtype(np.int32 if math.prod(shape) < 2**31 else np.int64)
        indices, count = self.add(make_literal_op(np.zeros((), dtype))), 1
        for k in reversed(axes):
            iota_shape = (shape[k],) + (1,) * (len(shape) - 1 - k)
            iota = self.add(Op(IOTA, (), (("step", count),), iota_shape, dtype))
            indices = iota if count == 1 else self._add_elementwise(core.add, dtype, indices, iota)
            count *= shape[k]
        extreme = self._add_reduction(_ARG_REDUCTIONS[op.primitive.forward], x, axes)
        is_match = self._add_elementwise(elementwise.equal, BOOL, x, extreme)
        if self.ops[x].dtype.kind == "f":
            is_nan = self._add_elementwise(elementwise.not_equal, BOOL, x, x)
            is_match = self._add_elementwise(elementwise.bitwise_or, BOOL, is_match, is_nan)
        last = self.add(make_literal_op(np.array(count - 1, dtype)))
        candidates = self._add_elementwise(elementwise.where, dtype, is_match, indices, last)
        first = self._add_elementwise(
            core.cast, op.dtype, self._add_reduction(structural.reduce_min, candidates, axes)
        )
        return self._add_shape_op(core.reshape, first, op.shape)

    def _rewrite(self, op: Op) -> int | None:
        first = self.ops[op.inputs[0]]
        if op.kind is OpKind.LOOP:
            return self._add_unchanged(self._simplify_loop(op))
        if op.primitive is structural.strided_slice and first.primitive is core.add and self.is_body:
            return self._slice_terms(op, first)
        if all(0 in self.ops[value_id].shape for value_id in op.inputs):
            if op.kind is OpKind.CHECK:  # vacuously true
                return op.inputs[0]
            if op.primitive in _SUMS and 0 not in op.shape:
                zero = self.add(make_literal_op(np.zeros((), op.dtype)))
                return self._add_shape_op(core.broadcast, zero, op.shape)
        if op.kind is OpKind.REDUCTION and op.primitive.forward in _ARG_REDUCTIONS:
            return self._expand_arg_reduction(op)
        if op.kind is OpKind.ELEMENTWISE:
            return self._rewrite_elementwise(op)
        only_changes_shape = op.primitive in (core.reshape, core.broadcast)
        if op.shape == first.shape and (only_changes_shape or op.primitive in COMBINERS):
            return (
                op.inputs[0]
                if op.dtype == first.dtype
                else self._add_elementwise(core.cast, op.dtype, *op.inputs)
            )
        if op.primitive is core.reshape and (constant := self._get_constant(op.inputs[0])) is not None:
            return self.add(make_literal_op(constant.reshape(op.shape)))
        if only_changes_shape and op.primitive is first.primitive:
            return self._add_shape_op(op.primitive, first.inputs[0], op.shape)
        is_scalar_broadcast = (
            first.primitive is core.broadcast and math.prod(self.ops[first.inputs[0]].shape) == 1
        )
        if op.primitive is core.reshape and is_scalar_broadcast:
            return self._add_shape_op(
                core.broadcast, self._add_shape_op(core.reshape, first.inputs[0], ()), op.shape
            )
        if op.primitive is structural.slice_scatter_add:
            return self._drop_empty_slices(op)
        if op.primitive is structural.strided_slice:
            return try_rewrite_as_convolution(op, self.ops, self.add)
        if op.primitive is core.transpose and first.primitive is structural.contract:
            # Fold the transpose into the product, so that a gradient has the layout of its weight.
            a, b, out = first.param("labels")
            labels = (a, b, "".join(out[k] for k in op.param("axes")))
            return self.add(first._replace(params=(("labels", labels),), shape=op.shape))
        return None

    def _simplify_loop(self, op: Op) -> Op:
        """Simplify the body with its scalar operands as constants, and move its invariant ops before it."""
        body: Body = op.param("body")
        first_invariant = body.first_invariant
        scalars = {
            index: self.ops[value_id]
            for index, value_id in enumerate(op.inputs)
            if index >= first_invariant and self.ops[value_id].primitive is SCALAR
        }
        ops = [scalars.get(value_id, body_op) for value_id, body_op in enumerate(body.ops)]
        ops, roots = simplify_ops(ops, [*range(first_invariant), *body.outputs], is_body=True)
        outputs, outer_ids = roots[first_invariant:], dict[int, int]()
        for value_id, body_op in list(enumerate(ops))[first_invariant:]:
            if body_op.primitive is INPUT:
                outer_ids[value_id] = op.inputs[body_op.param("index")]
            elif all(source in outer_ids for source in body_op.inputs):
                outer_ids[value_id] = self.add(
                    body_op._replace(inputs=tuple(map(outer_ids.__getitem__, body_op.inputs)))
                )
        read_ids = {
            *outputs,
            *[k for value_id, x in enumerate(ops) if value_id not in outer_ids for k in x.inputs],
        }
        invariant_ids = sorted(read_ids & outer_ids.keys())
        body = body.replace_ops(
            *extract_ops(ops, [*range(first_invariant), *invariant_ids], outputs, outer_ids)
        )
        operands = (*op.inputs[:first_invariant], *[outer_ids[value_id] for value_id in invariant_ids])
        return op.replace_params(body=body)._replace(inputs=operands)

    def _slice_terms(self, op: Op, total: Op) -> int | None:
        """A slice of a sum as a sum of slices, so that a cell's gates fuse with their biases."""
        if any(len(span.lengths) > 1 for span in op.param("spans")):  # overlapping windows
            return None
        terms = [self._add_shape_op(core.broadcast, term, total.shape) for term in total.inputs]
        slices = [self.add(op._replace(inputs=(term,), dtype=self.ops[term].dtype)) for term in terms]
        return self._add_elementwise(core.add, op.dtype, *slices)

    def _drop_empty_slices(self, op: Op) -> int | None:
        nonempty = [k for k, value_id in enumerate(op.inputs) if 0 not in self.ops[value_id].shape]
        if len(nonempty) in (0, len(op.inputs)):
            return None
        windows = op.param("windows")
        params = (("windows", tuple(windows[k] for k in nonempty)), ("shape", op.shape))
        return self.add(op._replace(inputs=tuple(op.inputs[k] for k in nonempty), params=params))

    def _rewrite_elementwise(self, op: Op) -> int | None:
        sources = [self.ops[value_id] for value_id in op.inputs]
        if any(source.primitive is core.broadcast for source in sources):  # move the broadcast after the op
            inputs = tuple(
                s.inputs[0] if s.primitive is core.broadcast else k
                for k, s in zip(op.inputs, sources, strict=True)
            )
            shape = np.broadcast_shapes(*[self.ops[value_id].shape for value_id in inputs])
            return self._add_shape_op(
                core.broadcast, self.add(op._replace(inputs=inputs, shape=shape)), op.shape
            )
        constants = [self._get_constant(value_id) for value_id in op.inputs]
        if all(constant is not None for constant in constants):
            with np.errstate(all="ignore"):
                return self.add(make_literal_op(np.asarray(bind_forward(op)(*constants))))
        if op.primitive is core.chain and any(n is not None and n != 0 and np.isfinite(n) for n in constants):
            return self.add(op._replace(primitive=core.multiply))
        if (
            op.primitive is core.divide
            and (constant := constants[1]) is not None
            and _has_exact_inverse(constant)
        ):
            inverse = self.add(make_literal_op(np.asarray(1 / constant)))
            return self.add(op._replace(primitive=core.multiply, inputs=(op.inputs[0], inverse)))
        if op.primitive is core.multiply:
            for constant, value_id in zip(constants, op.inputs[::-1], strict=True):
                if constant is not None and constant == 1 and self.ops[value_id].dtype == op.dtype:
                    return self._add_shape_op(core.broadcast, value_id, op.shape)
        if sources[0].primitive is core.negative and op.dtype.kind == "f":
            if op.primitive is core.negative:
                return sources[0].inputs[0]
            if op.primitive is elementwise.absolute:
                return self.add(op._replace(inputs=sources[0].inputs))
        if op.primitive is elementwise.power and op.dtype.kind == sources[1].dtype.kind == "i":
            zero = self.add(make_literal_op(np.zeros((), sources[1].dtype)))  # NumPy rejects exponent < 0
            is_nonnegative = self._add_elementwise(elementwise.less_equal, BOOL, zero, op.inputs[1])
            if self._get_constant(is_nonnegative) is None:
                self.add(Op(REQUIRE, (is_nonnegative,), (), (), BOOL))
        matches_base_type = sources[0].shape == op.shape and sources[0].dtype == op.dtype
        if op.primitive is elementwise.power and constants[1] is not None and matches_base_type:
            return self._unroll_power(op, float(constants[1].item()))
        return None

    def _unroll_power(self, op: Op, exponent: float) -> int | None:
        """Strength-reduce an integer or half-integer `exponent` to multiplications and a square root."""
        if not 0 < abs(exponent) <= _MAX_UNROLLED_EXPONENT or 2 * exponent % 1:
            return None
        base = op.inputs[0]
        if exponent % 1 and exponent != 0.5:  # unlike sqrt, NumPy's power treats -0 as 0 and -inf as inf
            negative_infinity = self.add(make_literal_op(np.array(-np.inf, op.dtype)))
            zero = self.add(make_literal_op(np.zeros((), op.dtype)))
            is_unsigned = self._add_elementwise(
                elementwise.bitwise_or,
                BOOL,
                *[
                    self._add_elementwise(elementwise.equal, BOOL, base, special)
                    for special in (negative_infinity, zero)
                ],
            )
            magnitude = self._add_elementwise(elementwise.absolute, op.dtype, base)
            base = self._add_elementwise(elementwise.where, op.dtype, is_unsigned, magnitude, base)
        factors = [base] * int(abs(exponent))
        if exponent % 1:
            factors.append(self.add(op._replace(primitive=elementwise.sqrt, inputs=(base,))))
        result = factors[0]
        for factor in factors[1:]:
            result = self.add(op._replace(primitive=core.multiply, inputs=(result, factor)))
        one = self.add(make_literal_op(np.ones((), op.dtype)))
        return result if exponent > 0 else self.add(op._replace(primitive=core.divide, inputs=(one, result)))
