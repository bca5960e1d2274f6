"""The state of lowering: how each value of a graph is held, and conversions between the forms.

A value is untiled or, if it has the batch axis, tiled: held one tile at a time, with samples across the
vector lanes. It is a view of memory, or an expression pending fusion.
"""

from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...autograd import core
from ...autograd.arrays import Shape
from ...ir.trace import SCALAR, Op, get_literal_value
from ...ops import elementwise
from ..backend_settings import get_settings
from ..codegen.ir_builder import BOOL, INT64
from ..codegen.target import Target
from ..memory import (
    MAX_LANES,
    Axis,
    Buffer,
    DType,
    IndexLookup,
    KernelContext,
    StoreMode,
    View,
    coalesce_loops,
    make_dense_view,
    round_up,
)
from .batch_axis import BatchSplit
from .fusion import Domain, Expression, Fuser, make_load
from .kernel_launch import KernelCall, make_transpose_launch
from .primitives import COMBINERS, LITERAL
from .tiling import Tiling

_UNBOUNDED_LENGTH = 2**62
_COMPARISONS = (elementwise.less, elementwise.less_equal, elementwise.equal, elementwise.not_equal)


class Layout(NamedTuple):
    """A shape, and the axis along which it is tiled, or None."""

    shape: Shape
    axis: int | None

    @property
    def loops(self) -> Shape:
        """The axes that a loop nest iterates over, outermost first."""
        return _get_loop_axes(self)

    @property
    def domain(self) -> Domain:
        return _get_domain(self)

    def expand_view(self, view: View) -> View:
        """`view`, which has the shape of `domain`, as a view of `shape`."""
        strides = dict(zip(self.loops, view.strides, strict=True))
        return view._replace(
            shape=self.shape, strides=tuple(strides.get(k, 0) for k in range(len(self.shape)))
        )


@lru_cache(maxsize=1024)  # a graph has few layouts, and queries each many times
def _get_loop_axes(layout: Layout) -> Shape:
    features = tuple(k for k, length in enumerate(layout.shape) if length > 1 and k != layout.axis)
    return features if layout.axis is None else (*features, layout.axis)


@lru_cache(maxsize=1024)
def _get_domain(layout: Layout) -> Domain:
    return Domain(tuple(layout.shape[k] for k in layout.loops), layout.axis is not None)


def make_cast(value: Expression, dtype: DType) -> Expression:
    return value if value.dtype == dtype else Expression(core.cast, dtype, value.domain, (value,))


def apply_elementwise(op: Op, operands: list[Expression], domain: Domain) -> Expression:
    """The elementwise `op` applied to `operands`, with NumPy's type promotion."""
    common_dtype = np.result_type(*[x.dtype for x in operands]) if op.primitive in _COMPARISONS else op.dtype
    arguments = [make_cast(operand, common_dtype) for operand in operands]
    if op.primitive is core.cast:
        return arguments[0]
    if op.primitive is elementwise.where:
        arguments[0] = make_cast(operands[0], BOOL)
    elif op.primitive is core.chain and operands[0].dtype == BOOL:
        arguments[0] = operands[0]  # a mask stays a mask
    return Expression(op.primitive, op.dtype, domain, tuple(arguments))


def is_partial(value: Any) -> bool:
    """Whether `value` is a batch reduction, of which each task holds a partial result."""
    return isinstance(value, View) and value.buffer.space == KernelContext.PARTIAL


class LoweringContext:
    def __init__(
        self, ops: list[Op], roots: list[int], splits: dict[int, BatchSplit], tiling: Tiling, target: Target
    ) -> None:
        self.ops, self.splits, self.tiling, self.target = ops, splits, tiling, target
        self.fuser = Fuser(tiling)
        self.lowered: dict[int, Any] = {}  # a View, an Expression, or the views of a CSR table
        self.use_counts = Counter([*(value_id for op in ops for value_id in op.inputs), *roots])
        self.single_use_partials: set[int] = set()  # partial sums with exactly one consumer
        self.in_place_ids: set[int] = set()  # the state updates that have no second copy
        self.commit_calls: list[KernelCall] = []  # which perform those, after all checks
        self.loop_depth = 0
        self.repeat_counts: dict[int, int] = {}  # for each invariant of a loop, the number of steps
        self.destinations: dict[int, View] = {}  # where a loop stacks each of these values
        self._views: dict[tuple[int, int | None, DType], View] = {}
        self._loads: dict[tuple[int, int | None, Layout], Expression] = {}

    def make_body_context(
        self, ops: list[Op], roots: list[int], splits: dict[int, BatchSplit]
    ) -> LoweringContext:
        """The context for the body of a loop. It appends to the same list of launches."""
        inner = LoweringContext(ops, roots, splits, self.tiling, self.target)
        inner.fuser, inner.loop_depth = self.fuser, self.loop_depth + 1
        return inner

    def get_input_axes(self, value_id: int) -> tuple[int | None, ...]:
        """The axis along which each input of op `value_id` must be tiled."""
        return (
            self.splits[value_id].inputs
            if value_id in self.splits
            else (None,) * len(self.ops[value_id].inputs)
        )

    def get_layout(self, value_id: int) -> Layout:
        return Layout(
            self.ops[value_id].shape, self.splits[value_id].output if value_id in self.splits else None
        )

    def reduces_over_batch(self, value_id: int) -> bool:
        return value_id in self.splits and self.splits[value_id].output is None

    # Allocation

    def allocate_view(self, layout: Layout, dtype: DType) -> View:
        return layout.expand_view(self.fuser.allocate_view(layout.domain, dtype))

    def allocate_value(self, value_id: int) -> View:
        """Memory for a launch that writes exactly the elements of the value, with any strides."""
        layout, dtype = self.get_layout(value_id), self.ops[value_id].dtype
        return self.destinations.get(value_id) or self.allocate_view(layout, dtype)

    def allocate_zeros(self, value_id: int) -> View:
        layout, dtype = self.get_layout(value_id), self.ops[value_id].dtype
        zero = Expression(LITERAL, dtype, layout.domain, literal=bytes(dtype.itemsize))
        return layout.expand_view(self.fuser.materialize(zero, f"fill %{value_id} with zeros"))

    def allocate_result(self, value_id: int) -> View:
        """A buffer for a reduction or a product, which is per task if the op reduces the batch axis."""
        op, layout = self.ops[value_id], self.get_layout(value_id)
        if not self.reduces_over_batch(value_id):
            return self.allocate_value(value_id)
        view = layout.expand_view(make_dense_view(KernelContext.PARTIAL, op.dtype, layout.domain.shape))
        buffer = view.buffer
        buffer.combine = COMBINERS.get(op.primitive, core.add)
        is_long = self.tiling.tiles_per_task > get_settings().thresholds.max_plain_sum_tiles
        if is_long and buffer.combine is core.add and op.dtype.kind == "f":
            buffer.compensation_offset = round_up(buffer.size, MAX_LANES)
            buffer.size += buffer.compensation_offset
        if self.use_counts[value_id] == 1:
            self.single_use_partials.add(value_id)
        return view

    def copy_view(self, view: View, layout: Layout, value_id: int) -> View:
        """A contiguous copy of `view`, which holds the value `value_id`."""
        copy = self.fuser.allocate_view(layout.domain, view.buffer.dtype, may_pad=False)
        value = make_load(view.permute(layout.loops), layout.domain.is_tiled)
        self.fuser.add_sink(StoreMode.PLAIN, value, copy, annotation=f"copy %{value_id} to a new layout")
        return layout.expand_view(copy)

    def copy_transposed(self, view: View, order: Shape, value_id: int) -> View:
        """A copy of the untiled `view`, whose axes are laid out in memory in `order`."""
        permuted = view.permute(order)
        inverse_order = tuple(np.argsort(order).tolist())
        lanes = self.tiling.lanes
        axes = [
            Axis(n, (stride,)) for n, stride in zip(permuted.shape, permuted.strides, strict=True) if n > 1
        ]
        loops = coalesce_loops(axes)
        if len(loops) != 2 or loops[0].strides != (1,) or loops[1].length % lanes:
            return self.copy_view(permuted, Layout(permuted.shape, None), value_id).permute(inverse_order)
        # The transpose kernel's shuffles are several times faster than a strided copy.
        copy = make_dense_view(KernelContext.FIXED, view.buffer.dtype, permuted.shape)
        shape = (loops[0].length, loops[1].length)
        rows = permuted._replace(shape=shape, strides=(1, *loops[1].strides))
        columns = View(copy.buffer, shape, (shape[1], 1))
        self.fuser.append(
            make_transpose_launch(rows, columns, 1, True, lanes, f"copy %{value_id} to a new layout")
        )
        return copy.permute(inverse_order)

    # Values in memory

    def get_view(self, value_id: int, axis: int | None, dtype: DType | None = None) -> View:
        """The value in memory, tiled along `axis`, or untiled if `axis` is None."""
        op = self.ops[value_id]
        dtype = op.dtype if dtype is None else dtype
        if (value_id, axis, dtype) not in self._views:
            self._views[value_id, axis, dtype] = self._convert_value(value_id, Layout(op.shape, axis), dtype)
        return self._views[value_id, axis, dtype]

    def get_callback_view(self, value_id: int, dtype: DType | None = None) -> View:
        """The untiled value, in memory that a callback can read, which excludes a task's partial buffer."""
        view = self.get_view(value_id, None, dtype)
        return self.copy_view(view, Layout(view.shape, None), value_id) if is_partial(view) else view

    def _convert_value(self, value_id: int, layout: Layout, dtype: DType) -> View:
        value, source_layout = self.lowered[value_id], self.get_layout(value_id)
        if isinstance(value, View) and value.buffer.source is not None:  # a table, with strides in bytes
            if layout.axis == 0:
                return self._copy_to_tile(value, layout, dtype, value_id)
            if not self.splits and not any(stride % value.buffer.dtype.itemsize for stride in value.strides):
                return self._gather_rows(value, layout, dtype, value_id)
            view, source_layout = self.get_view(value_id, 0, dtype), Layout(layout.shape, 0)
        elif dtype != self.ops[value_id].dtype:
            converted = make_cast(self.get_expression(value_id, layout.axis, layout), dtype)
            return layout.expand_view(self.fuser.materialize(converted, f"convert %{value_id} to {dtype}"))
        elif is_partial(value):
            view = source_layout.expand_view(
                self.fuser.materialize(self.get_expression(value_id, None, source_layout))
            )
        elif isinstance(value, Expression):
            view = source_layout.expand_view(self.fuser.materialize(value))
        else:
            view = value
        if view.buffer.space == KernelContext.SCRATCH:
            if source_layout.axis == layout.axis:
                return view
            assert source_layout.axis is not None
            rows = make_dense_view(KernelContext.FIXED, dtype, layout.shape)
            self.copy_tile_to_rows(
                rows, view, source_layout.axis, f"copy the tile of %{value_id} to the untiled array"
            )
            view = rows
        if layout.axis is None or not view.strides[layout.axis]:  # stride 0: the same for all samples
            return view
        return self._copy_to_tile(view, layout, dtype, value_id)

    def _gather_rows(self, table: View, layout: Layout, dtype: DType, value_id: int) -> View:
        """Gather the batch's rows from `table`, in a graph that has no tiled ops."""
        row_stride, *strides = [stride // table.buffer.dtype.itemsize for stride in table.strides]
        order = Buffer(KernelContext.ORDER, INT64, address=0)
        lookup = IndexLookup(
            View(order, layout.shape, (1, *[0] * len(strides))), row_stride, _UNBOUNDED_LENGTH
        )
        rows = make_load(table._replace(strides=(0, *strides), lookup=lookup).permute(layout.loops), False)
        return layout.expand_view(
            self.fuser.materialize(make_cast(rows, dtype), f"gather the batch's rows of %{value_id}")
        )

    def _copy_to_tile(self, rows: View, layout: Layout, dtype: DType, value_id: int) -> View:
        assert layout.axis is not None
        tile, annotation = self.allocate_view(layout, dtype), f"copy samples of %{value_id} to a tile"
        self.fuser.append(make_transpose_launch(rows, tile, layout.axis, True, self.tiling.lanes, annotation))
        return tile

    def copy_tile_to_rows(self, rows: View, tile: View, axis: int, annotation: str) -> None:
        self.fuser.append(make_transpose_launch(rows, tile, axis, False, self.tiling.lanes, annotation))

    # Values in registers

    def get_expression(self, value_id: int, axis: int | None, layout: Layout) -> Expression:
        """The value, tiled along `axis`, as an operand of a loop nest over `layout`."""
        op, value, domain = self.ops[value_id], self.lowered[value_id], layout.domain
        if op.primitive is SCALAR and (
            self.loop_depth or op.dtype.kind != "f" or get_literal_value(op).item() in (0, 1, -1)
        ):
            # Other scalars are loaded, so that a different batch size or penalty reuses the kernels.
            return Expression(LITERAL, op.dtype, domain, literal=op.param("bytes"))
        if (
            isinstance(value, Expression)
            and value.domain == domain
            and self.get_layout(value_id).axis == axis
        ):
            return value
        if (value_id, axis, layout) not in self._loads:
            if is_partial(value) and not domain.is_tiled and Layout(op.shape, axis).domain == domain:
                loaded = self._combine_partials(value.broadcast(layout.shape).permute(layout.loops), value_id)
            else:
                view = self.get_view(value_id, axis).broadcast(layout.shape).permute(layout.loops)
                loaded = make_load(view, domain.is_tiled)
            self._loads[value_id, axis, layout] = loaded
        return self._loads[value_id, axis, layout]

    def _combine_partials(self, partial: View, value_id: int) -> Expression:
        """Combine the tasks' partial results, always in task order."""
        total, *others = [
            make_load(partial._replace(task=task), False) for task in range(self.tiling.task_count)
        ]
        for other in others:
            total = Expression(partial.buffer.combine, total.dtype, total.domain, (total, other))
            total.annotation = f"combine the partial results of %{value_id}"
        return total
