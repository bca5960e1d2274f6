"""Plans the sums over all steps of a backward loop, which are the gradients of its invariants.

A weight's gradient is a sum of one small product for each step. If the factors are stacked instead, it is one
large product after the loop, which is much faster and leaves no sum over the batch inside the loop.
"""

from collections.abc import Callable
from string import ascii_letters

from ..autograd import core
from ..autograd.core import Value
from ..ir.trace import Op
from ..ops.structural import contract, scatter, slice_scatter_add

# Computes a gradient after the loop, from the stacks and the sums over all steps. Both are by value id.
type Formula = Callable[[dict[int, Value], dict[int, Value]], Value]

# These commute with a sum over steps.
_LINEAR = (core.add, core.subtract, core.negative, core.reshape, core.transpose, slice_scatter_add)


class SumPlanner:
    """Collects what the loop must stack or accumulate for the formulas that it returns.

    A dynamic loop only accumulates, because its stacks may be much longer than its run.
    """

    def __init__(
        self, ops: list[Op], varying_inputs: set[int], sequence_ids: set[int], is_dynamic: bool
    ) -> None:
        self.stacked_ids: dict[int, None] = {}
        self._summed_ids: dict[int, None] = {}
        self._ops, self._sequence_ids = ops, sequence_ids
        varying_ids, self._movable_ids = set(varying_inputs), set[int]()  # the ops to move after the loop
        for value_id, op in enumerate(ops):
            if value_id in varying_inputs or varying_ids.isdisjoint(op.inputs):
                continue
            varying_ids.add(value_id)
            is_product = op.primitive in (core.matmul, contract, scatter) and varying_ids.issuperset(
                op.inputs
            )
            is_linear = op.primitive in _LINEAR and not self._movable_ids.isdisjoint(op.inputs)
            if not is_dynamic and (is_product or is_linear or op.primitive is core.reduce_sum):
                self._movable_ids.add(value_id)
        self._is_dynamic = is_dynamic

    def get_accumulated_ids(self) -> list[int]:
        """A value that is stacked anyway is summed after the loop."""
        stacked_ids = () if self._is_dynamic else {*self.stacked_ids, *self._sequence_ids}
        return [value_id for value_id in self._summed_ids if value_id not in stacked_ids]

    def plan_sum(self, value_id: int) -> Formula:
        op = self._ops[value_id]
        if value_id not in self._movable_ids:
            self._summed_ids[value_id] = None
            return lambda stacks, sums: (
                sums[value_id]
                if value_id in sums
                else core.reduce_sum(stacks[value_id], axes=(0,), keepdims=False)
            )
        primitive, params = op.primitive, dict(op.params)
        if primitive in (core.matmul, contract):
            left, right, output = params.get("labels", ("ij", "jk", "ik"))
            step = next(label for label in ascii_letters if label not in left + right)
            primitive, params = contract, {"labels": (step + left, step + right, output)}
        plan = self.plan_stack if primitive in (contract, scatter) else self.plan_sum
        operands = list(map(plan, op.inputs))
        return lambda stacks, sums: primitive(*[operand(stacks, sums) for operand in operands], **params)

    def plan_stack(self, value_id: int) -> Formula:
        op = self._ops[value_id]
        if value_id in self._sequence_ids or op.primitive not in (core.reshape, core.transpose):
            self.stacked_ids[value_id] = None
            return lambda stacks, sums: stacks[value_id]
        source = self.plan_stack(op.inputs[0])

        def rearrange_stack(stacks: dict[int, Value], sums: dict[int, Value]) -> Value:
            stack = source(stacks, sums)
            if op.primitive is core.reshape:
                return core.reshape(stack, shape=(stack.shape[0], *op.shape))
            return core.transpose(stack, axes=(0, *[axis + 1 for axis in op.param("axes")]))

        return rearrange_stack
