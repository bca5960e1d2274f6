"""Constant arrays whose shapes have dynamic axes, such as np.zeros(n), np.arange(n) and np.tri(n)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...autograd.arrays import Array, Shape
from .elementwise import get_compute_dtype
from .graph_builder import GraphBuilder
from .sizes import Size


@dataclass
class AffineArray:
    """first + Σ index · steps[axis], over the dynamic axes."""

    first: Array
    steps: dict[int, Array]

    def evaluate(self, shape: Shape) -> Array:
        grid = np.indices(shape, sparse=True)
        return np.broadcast_to(sum((grid[k] * step for k, step in self.steps.items()), self.first), shape)

    def lower(self, graph: GraphBuilder, shape: Sequence[Any]) -> str:
        dtype = get_compute_dtype(self.first.dtype)
        total = graph.add_constant(self.first, dtype)
        for axis, step in self.steps.items():
            indices = graph.cast(graph.arange(shape[axis], len(shape) - axis - 1), np.int64, dtype)
            total = graph("Add", total, graph("Mul", indices, graph.add_constant(step, dtype)))
        return graph("Expand", graph.cast(total, dtype, self.first.dtype), graph.emit_sizes(shape))


@dataclass
class TriangularArray:
    """`lower_value` up to and including a diagonal of the last two axes, and `upper_value` above it."""

    diagonal: int
    lower_value: Array
    upper_value: Array

    def evaluate(self, shape: Shape) -> Array:
        is_lower = np.tri(shape[-2], shape[-1], self.diagonal, bool)
        return np.broadcast_to(np.where(is_lower, self.lower_value, self.upper_value), shape)

    def lower(self, graph: GraphBuilder, shape: Sequence[Any]) -> str:
        last_columns = graph("Add", graph.arange(shape[-2], 1), graph.add_constant(self.diagonal))
        is_lower = graph("LessOrEqual", graph.arange(shape[-1]), last_columns)
        dtype = get_compute_dtype(self.lower_value.dtype)
        values = [graph.add_constant(value, dtype) for value in (self.lower_value, self.upper_value)]
        matrix = graph.cast(graph("Where", is_lower, *values), dtype, self.lower_value.dtype)
        return graph("Expand", matrix, graph.emit_sizes(shape))


SymbolicArray = AffineArray | TriangularArray


@np.errstate(all="ignore")
def fit_array(observed: Sequence[Array], shape: Sequence[Any]) -> Array | SymbolicArray | None:
    """The array that equals each of `observed` at its own shape, if there is one."""
    example = observed[0]
    dynamic_axes = [axis for axis, length in enumerate(shape) if isinstance(length, Size)]

    def get_corner(offset_axis: int | None = None) -> Array:
        key = [
            slice(k == offset_axis, 1 + (k == offset_axis)) if k in dynamic_axes else slice(None)
            for k in range(len(shape))
        ]
        return example[tuple(key)]

    first = get_corner()
    steps = {
        axis: np.subtract(get_corner(axis), first, dtype=np.result_type(first, np.int8))
        for axis in dynamic_axes
        if get_corner(axis).tobytes() != first.tobytes()
    }
    candidates: list[SymbolicArray] = [AffineArray(first, steps)]
    if dynamic_axes == [len(shape) - 2, len(shape) - 1]:
        corners = example[..., -1:, :1], example[..., :1, -1:]
        candidates += [TriangularArray(diagonal, *corners) for diagonal in (0, -1)]
    for candidate in candidates:
        if all(np.array_equal(candidate.evaluate(x.shape), x, equal_nan=True) for x in observed):
            return candidate if dynamic_axes else first
    return None
