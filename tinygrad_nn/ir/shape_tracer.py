"""Abstract evaluation: a tracer that infers shapes and dtypes, at a cost independent of the batch size."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..autograd import core
from ..autograd.arrays import Array, Shape, make_quiet_context
from ..autograd.core import Node, OpKind, Primitive, Tensor, Value, wrap
from ..ops.composite import reduce_mean
from ..ops.rows import gather_rows, sum_rows, unique_rows, write_rows
from ..ops.sparse import SparseRows, sparse_dot
from ..ops.structural import contract, scatter, slice_scatter_add, strided_slice, take
from .axis_labels import get_reduced_axes
from .graph_tracer import GraphTracer
from .loop import loop, loop_result, pack_results


@lru_cache(maxsize=256)
def make_placeholder(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """A zero-stride array of ones. Every `require` on a placeholder passes."""
    return np.broadcast_to(np.ones((), dtype), shape)


class InputType(NamedTuple):
    """All but the values of a batch of rows."""

    is_sparse: bool
    shape: Shape
    dtype: np.dtype[Any]

    def make_input(self) -> Tensor | SparseRows:
        if not self.is_sparse:
            return wrap(Node(make_placeholder(self.shape, self.dtype)))
        from scipy.sparse import csr_array  # already loaded, since the user has passed a sparse matrix

        return SparseRows(csr_array(self.shape, dtype=self.dtype))


def get_input_type(table: Any, row_count: int) -> InputType:
    """The type of `row_count` rows of `table`."""
    return InputType(not isinstance(table, np.ndarray | Tensor), (row_count, *table.shape[1:]), table.dtype)


class ShapeTracer(GraphTracer):
    """Folds constants, and gives every other value a placeholder. Reading a placeholder aborts the trace."""

    is_abstract = True

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        result = super().apply(primitive, operands, params)
        value_id = self.get_value_id(result.node)
        if primitive in (core.broadcast, loop):  # to fold what follows would take time or memory
            self.varying.add(value_id)
        elif value_id not in self.varying:
            self._add_constant(result.node)
        return result

    def on_assign(self, tensor: Tensor, value: Tensor, by: object) -> int:
        if self.outlives(tensor):  # before a placeholder is stored in the model's state
            self.abort_trace("it assigns to a tensor or draws from a Random", "Do so only if self.training.")
        return super().on_assign(tensor, value, by)

    def _compute_value(self, primitive: Primitive, nodes: list[Node], params: dict[str, Any]) -> Array:
        if primitive.kind is OpKind.OPAQUE:  # its forward is arbitrary code, even on constants
            self.abort_trace(
                f"the primitive {primitive.name} has no shape rule", "Compute it outside the model."
            )
        if primitive is not loop and self.varying.isdisjoint(map(self.get_value_id, nodes)):
            return super()._compute_value(primitive, nodes, params)
        if (placeholder := infer_placeholder(primitive, nodes, params)) is None:
            self.abort_trace(
                f"the primitive {primitive.name} has no shape rule", "Compute it outside the model."
            )
        return placeholder


def infer_placeholder(primitive: Primitive, nodes: list[Node], params: dict[str, Any]) -> Array | None:
    """A placeholder for the op's result, or None if no shape rule accepts these operands."""
    arrays = [node.value for node in nodes]
    if primitive is loop:
        body, length = params["body"], params["length"]
        result_types = [body.get_result_type(index, length) for index in range(len(body.outputs))]
        return pack_results([make_placeholder(*result_type) for result_type in result_types])
    if primitive is loop_result:
        return np.asarray(primitive.forward(*arrays, **params))
    shape = _infer_shape(primitive, [array.shape for array in arrays], params)
    return None if shape is None else make_placeholder(shape, _infer_dtype(primitive, arrays, params))


def _infer_shape(primitive: Primitive, shapes: list[Shape], params: dict[str, Any]) -> Shape | None:
    first_shape = shapes[0]
    if primitive.kind is OpKind.ELEMENTWISE:
        return np.broadcast_shapes(*shapes)
    if primitive in (core.reshape, core.transpose, core.broadcast, strided_slice):  # these return views
        return tuple(primitive.forward(make_placeholder(first_shape, np.dtype(bool)), **params).shape)
    if primitive.kind is OpKind.REDUCTION or primitive is reduce_mean:
        reduced = get_reduced_axes(params, len(first_shape))
        if params.get("keepdims", True):
            return tuple(1 if axis in reduced else length for axis, length in enumerate(first_shape))
        return tuple(length for axis, length in enumerate(first_shape) if axis not in reduced)
    if primitive in (contract, core.matmul):
        left, right, output = params.get("labels", ("ij", "jk", "ik"))
        lengths = dict(zip(left + right, first_shape + shapes[1], strict=True))
        is_valid = tuple(lengths[label] for label in left) == first_shape
        return tuple(lengths[label] for label in output) if is_valid else None
    if primitive is sparse_dot:
        return (first_shape[0], shapes[1][0]) if first_shape[1:] == shapes[1][1:] else None
    if primitive is take:
        return shapes[1] + first_shape[1:]
    if primitive is scatter:
        return params["length"], *first_shape[len(shapes[1]) :]
    if primitive is unique_rows:
        return (params["capacity"],)
    if primitive is sum_rows:
        return shapes[2][0], shapes[1][1]
    if primitive is gather_rows:
        return shapes[1][0], first_shape[1 - params["axis"]]
    if primitive is write_rows:
        return first_shape
    if primitive is slice_scatter_add:
        return tuple(params["shape"])
    return None


def _infer_dtype(primitive: Primitive, arrays: list[Array], params: dict[str, Any]) -> np.dtype[Any]:
    if primitive is slice_scatter_add:
        return np.result_type(*{array.dtype for array in arrays})
    if primitive is unique_rows:
        return np.dtype(np.int64)
    if primitive in (sum_rows, sparse_dot):
        return arrays[1].dtype
    if primitive.kind in (OpKind.MOVEMENT, OpKind.SCATTER):
        return arrays[0].dtype
    elements = [np.ones((1,) * array.ndim, array.dtype) for array in arrays]
    result: Array = np.asarray(make_quiet_context().run(primitive.forward, *elements, **params))
    return result.dtype
