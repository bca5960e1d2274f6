"""Restricts an `update` call to the rows that a batch used."""

import numpy as np

from ..autograd.context import context
from ..autograd.core import Tensor, Value
from ..autograd.row_assignment import assign_rows
from ..autograd.state import assign
from ..autograd.tensor_util import as_untracked
from ..ops.rows import gather_rows, write_rows
from .flat_parameters import ErrorFactory, FlatParameterGroup, TensorGroup


class _RowGroup(TensorGroup):
    """The positions `index` along `axis` of one matrix, as the rows of a smaller one."""

    def __init__(self, tensor: Tensor, param: Tensor, index: Value, axis: int) -> None:
        super().__init__([tensor], [param])
        self.index, self.axis = index, axis

    def concatenate(self, values: list[Value]) -> Value:
        return values[0]

    def read(self) -> Value:
        return gather_rows(as_untracked(self.tensors[0]), self.index, axis=self.axis)

    def assign(self, value: Value, make_error: ErrorFactory, by: object = None) -> None:
        (tensor,) = self.tensors
        rows = value if value.dtype == tensor.dtype else value.astype(tensor.dtype)
        self.require_finite(rows, make_error)
        if context.tracer:
            assign(tensor, write_rows(as_untracked(tensor), self.index, rows, axis=self.axis), by)
        else:
            assign_rows(tensor, self.index, rows, self.axis, by)


def keep_unused_rows(
    grad: Value, axis: int, old: tuple[Value, dict[str, Value]], new: tuple[Value, dict[str, Value]]
) -> tuple[Value, dict[str, Value]]:
    """`new`, with the parameter and state of `old` at each position along `axis` whose `grad` is all 0."""
    is_used = np.max(np.abs(grad), axis=1 - axis, keepdims=True) > 0
    (old_param, old_state), (param, state) = old, new
    keys = [key for key in state if key in old_state and old_state[key].shape == grad.shape]
    kept_state = {key: np.where(is_used, state[key], old_state[key]) for key in keys}
    return np.where(is_used, param, old_param), state | kept_state


def make_row_group(param: Tensor, state: dict[str, Tensor], index: Value, axis: int) -> FlatParameterGroup:
    """State of another shape than `param`, such as Adam's `step`, is read and assigned whole."""
    entries = {
        key: _RowGroup(tensor, param, index, axis)
        if tensor.shape == param.shape
        else TensorGroup([tensor], [param])
        for key, tensor in state.items()
    }
    return FlatParameterGroup(_RowGroup(param, param, index, axis), entries)
