"""Small parameters concatenated into one vector, so that one eager `update` call covers all of them."""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ..autograd.arrays import Shape, all_finite
from ..autograd.checks import require_finite
from ..autograd.core import Tensor, Value
from ..autograd.state import assign, replace_values
from ..autograd.tensor_util import as_untracked

_MAX_FLATTENED_SIZE = 4096  # copying a larger parameter costs more than the calls that it saves
_get_value = attrgetter("node.value")
_get_shape = attrgetter("node.value.shape")
_get_sequence_number = attrgetter("node.sequence_number")

type ErrorFactory = Callable[[Tensor], Exception]
type States = Mapping[Tensor, dict[str, Tensor]]


class TensorGroup:
    """One operand of `update`. This base class holds one tensor: a parameter, or an entry of its state."""

    def __init__(self, tensors: list[Tensor], params: list[Tensor]) -> None:
        self.tensors, self.params = tensors, params

    def concatenate(self, values: list[Value]) -> Value:
        # A copy, because a user's `update` may write to its arguments, or keep one in its state.
        return values[0] if isinstance(values[0], Tensor) else np.array(values[0])

    def read(self) -> Value:
        return self.concatenate([as_untracked(self.tensors[0])])

    def require_finite(self, value: Value, make_error: ErrorFactory) -> None:
        require_finite(value, lambda: make_error(self.params[0]))

    def assign(self, value: Value, make_error: ErrorFactory, by: object = None) -> None:
        assign(self.tensors[0], value, by)
        self.require_finite(self.tensors[0], make_error)


@lru_cache(maxsize=64)
def _get_segments(shapes: tuple[Shape, ...]) -> list[tuple[slice, Shape]]:
    """The slice and shape of each array within the concatenation of arrays of `shapes`."""
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    return list(zip(map(slice, [0, *ends], ends, strict=False), shapes, strict=True))


class _FlatTensorGroup(TensorGroup):
    """Tensors as one vector. A count, such as Adam's `step`, is the same for all, and stays a scalar."""

    def __init__(self, tensors: list[Tensor], params: list[Tensor]) -> None:
        super().__init__(tensors, params)
        values = list(map(_get_value, tensors))
        self.segments = _get_segments(tuple(map(_get_shape, params)))
        self.is_count = values[0].dtype.kind != "f"
        self.value = values[0] if self.is_count else self.concatenate(values)

    def concatenate(self, values: list[Value]) -> Value:
        return values[0].ravel() if len(values) == 1 else np.concatenate(values, axis=None)

    def read(self) -> Value:
        return self.value

    def _split_vector(self, vector: Value) -> list[Value]:
        return [vector[segment].reshape(shape) for segment, shape in self.segments]

    def require_finite(self, value: Value, make_error: ErrorFactory) -> None:
        if not all_finite(value):
            pairs = zip(self.params, self._split_vector(value), strict=True)
            raise next(make_error(param) for param, part in pairs if not all_finite(part))

    def assign(self, value: Value, make_error: ErrorFactory, by: object = None) -> None:
        self.value = value = np.asarray(value, self.value.dtype)
        if self.is_count:
            return replace_values(self.tensors, [value] * len(self.tensors))
        self.require_finite(value, make_error)
        replace_values(self.tensors, self._split_vector(value), by)


class FlatParameterGroup(NamedTuple):
    """The operands of one call of `update`."""

    weights: TensorGroup
    state: dict[str, TensorGroup]


def _make_group(group_class: type[TensorGroup], params: list[Tensor], states: States) -> FlatParameterGroup:
    state = {key: group_class([states[param][key] for param in params], params) for key in states[params[0]]}
    return FlatParameterGroup(group_class(params, params), state)


def make_separate_groups(params: list[Tensor], states: States) -> list[FlatParameterGroup]:
    return [_make_group(TensorGroup, [param], states) for param in params]


def _make_flat_groups(params: list[Tensor], states: States) -> list[FlatParameterGroup]:
    groups: dict[Any, list[Tensor]] = {}
    for param in params:
        value = param.node.value
        group_key: list[Any] = [value.dtype if value.size <= _MAX_FLATTENED_SIZE else id(param)]
        for tensor in states[param].values():
            if (state_value := tensor.node.value).dtype.kind != "f":
                group_key.append(state_value.tobytes())
        groups.setdefault(tuple(group_key), []).append(param)
    return [_make_group(_FlatTensorGroup, group, states) for group in groups.values()]


class FlatGroupCache:
    """Keeps the flat groups of one step for the next, unless a tensor changes in between.

    Every new value is a new node, so the nodes' sequence numbers reveal every change.
    """

    def __init__(self) -> None:
        self.groups: list[FlatParameterGroup] = []
        self.tensors: list[Tensor] = []
        self.sequence_numbers: list[int] | None = None  # None during a step, and after one that failed

    def __reduce__(self) -> Any:
        return type(None), ()  # a parameter group's copy or pickle creates its own, in `__setstate__`

    def begin_step(self, params: list[Tensor], states: States) -> list[FlatParameterGroup]:
        self.tensors = list(params)
        for param in params:
            self.tensors += states[param].values()
        sequence_numbers, self.sequence_numbers = self.sequence_numbers, None
        if sequence_numbers != list(map(_get_sequence_number, self.tensors)):
            self.groups = _make_flat_groups(params, states)
        return self.groups

    def end_step(self) -> None:
        self.sequence_numbers = list(map(_get_sequence_number, self.tensors))
