"""Operator fusion: merges elementwise ops into as few loop nests as possible.

An expression stays pending until a sink needs it. It then joins the nest that computes its inputs if
dependencies allow. A value is stored to memory only if another nest reads it and cannot cheaply recompute it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...autograd import core
from ...autograd.arrays import Shape
from ...autograd.core import Primitive
from ...ops import elementwise
from ..backend_settings import get_settings
from ..codegen.map_kernel import (
    REDUCTIONS,
    DynamicLoop,
    Indirection,
    Instruction,
    MapKernel,
    Operand,
    Output,
    is_float_sum,
)
from ..codegen.summation import plan_sum_blocking
from ..memory import (
    CACHE_LINE_BYTES,
    MAX_LANES,
    Axis,
    Buffer,
    DType,
    KernelContext,
    StoreMode,
    View,
    coalesce_loops,
    get_dense_strides,
    make_dense_view,
    round_up,
)
from . import cost_model
from .kernel_launch import Annotation, IsFirstWrite, KernelCall, KernelLaunch
from .primitives import LITERAL, LOAD, MULTIPLY_ADD
from .tiling import TRANSCENDENTAL_OPS, Tiling

_RECOMPUTED_OPS = {
    core.add,
    core.subtract,
    core.multiply,
    core.negative,
    core.chain,
    elementwise.maximum,
    elementwise.less,
    MULTIPLY_ADD,
}


class Domain(NamedTuple):
    """A nest's iteration domain: a shape without axes of length 1. If tiled, the batch axis is last."""

    shape: Shape
    is_tiled: bool


@dataclass(eq=False)
class Expression:
    primitive: Primitive
    dtype: DType
    domain: Domain
    arguments: tuple[Expression, ...] = ()
    literal: bytes = b""
    view: View | None = None  # the source of a LOAD, or where the value has been materialised
    nest: LoopNest | None = None  # the nest that computes the value, or that loaded it last
    annotation: Annotation | None = None


class Sink(NamedTuple):
    action: StoreMode | Primitive  # as in `Output`
    value: Expression
    view: View | None
    annotation: Annotation | None


@dataclass(eq=False, kw_only=True)
class LoopNest(KernelLaunch):
    domain: Domain
    tiling: Tiling
    max_interleave_factor: int = 2  # of an untiled nest
    reduced_axes: Shape = ()
    members: list[Expression] = field(default_factory=list)
    sinks: list[Sink] = field(default_factory=list)

    def add_members(self, members: list[Expression], reads: list[View]) -> None:
        for member in members:
            member.nest = self
        self.members += members
        self.reads += reads

    def build_call(self, is_first_write: IsFirstWrite) -> KernelCall:
        views: dict[View, int] = {}
        body: dict[Instruction, int] = {}
        instruction_ids: dict[Expression, int] = {}

        def get_operand_index(view: View) -> int:
            if view.lookup:
                get_operand_index(view.lookup.index_view)
            return views.setdefault(view, len(views))

        def get_instruction_id(value: Expression, is_member: bool = False) -> int:
            if value not in instruction_ids:
                if is_member:
                    instruction = Instruction(
                        value.primitive, value.dtype, tuple(map(get_instruction_id, value.arguments))
                    )
                elif value.view is None:
                    instruction = Instruction(LITERAL, value.dtype, (value.literal,))
                else:
                    instruction = Instruction(LOAD, value.dtype, (get_operand_index(value.view),))
                instruction_ids[value] = body.setdefault(instruction, len(body))
            return instruction_ids[value]

        for member in self.members:
            get_instruction_id(member, is_member=True)
        outputs = tuple(
            Output(
                action,
                get_instruction_id(value),
                view and get_operand_index(view),
                view is None or is_first_write(view.buffer),
            )
            for action, value, view, _ in self.sinks
        )
        count_operand = None
        if row_count := next((view.buffer.row_count for view in views if view.buffer.row_count), None):
            count_operand = get_operand_index(row_count.broadcast(self.domain.shape))
            for view in self.writes:
                if view.strides[0]:  # otherwise the rows are reduced
                    view.buffer.row_count = row_count
        return self._build_map_call(list(views), tuple(body), outputs, count_operand)

    def _build_map_call(
        self,
        views: list[View],
        body: tuple[Instruction, ...],
        outputs: tuple[Output, ...],
        count_operand: int | None,
    ) -> KernelCall:
        """If only the first rows of `domain` are computed, `views[count_operand]` holds their count."""
        is_tiled, loops = self.domain.is_tiled, self._get_loops(views)
        vector_loop = loops[-1]
        # A single contiguous loop can be partitioned at any index.
        is_flat = len(loops) == 1 and set(vector_loop.strides) <= {0, 1}
        is_flat = is_flat and not any(view.lookup for view in views)
        is_parallel = is_flat and not is_tiled and not self.reduced_axes and vector_loop.length > 1
        lanes, overlaps_tail = self._choose_lanes(views, body, vector_loop, is_flat)
        ordered_loops = sorted(loops, key=lambda loop: loop.is_reduced)  # reduction loops are innermost

        blocking = None
        if any(is_float_sum(output, body) for output in outputs):
            vector_count = math.ceil((self.tiling.tile_size if is_tiled else vector_loop.length) / lanes)
            trip_counts = [
                vector_count if loop is vector_loop else loop.length
                for loop in ordered_loops
                if loop.is_reduced
            ]
            thresholds = get_settings().thresholds
            blocking = plan_sum_blocking(
                trip_counts, thresholds.max_plain_sum_terms, thresholds.sum_block_terms
            )

        operands = []
        for operand_index, view in enumerate(views):
            lookup = view.lookup
            indirection = lookup and Indirection(views.index(lookup.index_view), lookup.stride, lookup.length)
            strides = tuple(loop.strides[operand_index] for loop in ordered_loops)
            operands.append(Operand(view.buffer.dtype, strides, indirection, view.buffer.compensation_offset))
        lengths = [loop.length for loop in ordered_loops]
        parallel_work = vector_loop.length * len(views) if is_parallel else 0
        extent = "tile" if is_tiled else "partition" if is_parallel else "full"
        is_large = math.prod(lengths) >= get_settings().thresholds.min_parallel_elements
        if (
            is_large
            and not is_tiled
            and len(loops) > 1
            and count_operand is None
            and self._has_independent_rows()
        ):
            extent, parallel_work = "rows", math.prod(lengths)
        dynamic_loop = None
        if count_operand is not None:
            position = [loop is loops[0] for loop in ordered_loops].index(True)
            dynamic_loop = DynamicLoop(position, count_operand, len(loops) > 1 and not loops[0].is_reduced)
            if dynamic_loop.is_partitioned:
                parallel_work = math.prod(lengths) * len(views)
            lengths[position] //= self.domain.shape[0]
        kernel = MapKernel(
            loop_count=len(ordered_loops),
            vector_loop=[loop is vector_loop for loop in ordered_loops].index(True),
            first_reduced=sum(not loop.is_reduced for loop in loops),
            lanes=lanes,
            extent=extent,
            operands=tuple(operands),
            body=body,
            outputs=outputs,
            blocking=blocking,
            overlaps_tail=overlaps_tail,
            is_single_vector=is_tiled and self.tiling.tile_size == lanes,
            dynamic_loop=dynamic_loop,
        )
        return KernelCall(kernel, views, self._get_annotations(), vector_loop.length, parallel_work, lengths)

    def _has_independent_rows(self) -> bool:
        """Whether no two iterations of the outermost loop write the same element."""
        return not self.reduced_axes and all(
            sink.action is not StoreMode.ACCUMULATE and not (sink.view and sink.view.lookup)
            for sink in self.sinks
        )

    def _get_loops(self, views: list[View]) -> list[Axis]:
        """The coalesced loops over `domain`. The last one is vectorised."""
        shape, is_tiled = self.domain
        axes = [
            Axis(
                length,
                tuple(view.strides[k] for view in views),
                k in self.reduced_axes,
                is_tiled and k == len(shape) - 1,
            )
            for k, length in enumerate(shape)
        ]
        return coalesce_loops(axes) or [Axis(1, (0,) * len(views))]

    def _choose_lanes(
        self, views: list[View], body: tuple[Instruction, ...], loop: Axis, is_flat: bool
    ) -> tuple[int, bool]:
        """The lane count, and whether the last vector must overlap the previous one."""
        # Interleaving vectors hides the latency of a long dependency chain, at the cost of code size.
        is_latency_bound = any(instruction.primitive in TRANSCENDENTAL_OPS for instruction in body) or (
            self.reduced_axes and not loop.is_reduced
        )
        lanes = self.tiling.lanes
        if self.domain.is_tiled:
            return self.tiling.interleaved_lanes if is_latency_bound else lanes, False
        if any(view.lookup and loop.strides[views.index(view.lookup.index_view)] for view in views):
            return 1, False  # a gather with one index per element
        max_lanes = min(self.max_interleave_factor * lanes, MAX_LANES) if is_latency_bound else lanes
        if not is_flat and self._is_short_update(views, body, loop):
            max_lanes = min(cost_model.UPDATE_INTERLEAVE_FACTOR * lanes, MAX_LANES)
        while (
            lanes < max_lanes
            and round_up(loop.length, 2 * lanes) <= cost_model.MAX_PADDING_RATIO * loop.length
        ):
            lanes *= 2
        # The last vector may overrun only into the padding of a buffer that the nest writes in full.
        fills_buffers = all(
            sink.view is None or sink.action in REDUCTIONS or sink.view.buffer.size == loop.length
            for sink in self.sinks
        )
        if is_flat and fills_buffers and loop.length > 1:
            return lanes, False
        if any(sink.action is StoreMode.ACCUMULATE for sink in self.sinks):  # no element may be added twice
            return math.gcd(lanes, loop.length), False
        while lanes > loop.length:
            lanes //= 2
        return lanes, loop.length % lanes != 0

    def _is_short_update(self, views: list[View], body: tuple[Instruction, ...], loop: Axis) -> bool:
        """Whether the nest updates state with few instructions, and reads contiguously along `loop`."""
        return (
            any(sink.action is StoreMode.STATE for sink in self.sinks)
            and len(body) <= cost_model.MAX_INTERLEAVED_UPDATE_INSTRUCTIONS
            and not self.reduced_axes
            and set(loop.strides) <= {0, 1}
            and not any(view.lookup for view in views)
        )

    def _get_annotations(self) -> list[Annotation]:
        used = [*self.members, *[sink.value for sink in self.sinks if sink.value.primitive is LOAD]]
        annotations = []
        for value in used:
            annotations += [x.annotation for x in value.arguments if x.primitive is LOAD]  # gathers
            annotations.append(value.annotation)
        annotations += [sink.annotation for sink in self.sinks]
        return [annotation for annotation in annotations if annotation is not None]


def make_load(view: View, is_tiled: bool) -> Expression:
    return Expression(LOAD, view.buffer.dtype, Domain(view.shape, is_tiled), view=view)


def _iter_read_views(view: View) -> Iterator[View]:
    yield view
    if view.lookup:
        yield view.lookup.index_view


class Fuser:
    """Collects kernel launches, in a valid execution order."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.launches: list[KernelLaunch] = []
        # In a loop's body, from this position on, nests merge even if they share no value.
        self.merges_nests_from: int | None = None

    def append(self, launch: KernelLaunch) -> None:
        launch.position = len(self.launches)
        self.launches.append(launch)
        for view in launch.writes:
            view.buffer.last_write_position = launch.position

    def allocate_view(self, domain: Domain, dtype: DType, may_pad: bool = True) -> View:
        if not domain.is_tiled:
            return make_dense_view(KernelContext.FIXED, dtype, domain.shape)
        features, pitch = domain.shape[:-1], self.tiling.pitch
        strides, cache_line_elements = get_dense_strides(features, pitch), CACHE_LINE_BYTES // dtype.itemsize
        # Time steps or channels a multiple of eight cache lines apart would cause conflict misses.
        if may_pad and len(features) > 1 and strides[0] % (8 * cache_line_elements) == 0:
            strides = (strides[0] + cache_line_elements, *strides[1:])
        buffer = Buffer(KernelContext.SCRATCH, dtype, features[0] * strides[0] if features else pitch)
        return View(buffer, domain.shape, (*strides, 1))

    def materialize(self, value: Expression, annotation: Annotation | None = None) -> View:
        """A view of `value`, which is stored to memory if it is not there yet."""
        if value.view is None or value.view.lookup:
            view = self.allocate_view(value.domain, value.dtype)
            if value.arguments and value.nest:
                _add_sink(value.nest, Sink(StoreMode.PLAIN, value, view, annotation))
            else:
                self.add_sink(StoreMode.PLAIN, value, view, annotation=annotation)
            if not value.arguments:
                return view
            value.view = view
        return value.view

    def add_sink(
        self,
        action: StoreMode | Primitive,
        value: Expression,
        view: View | None = None,
        reduced_axes: Shape = (),
        after: int = -1,
        annotation: Annotation | None = None,
    ) -> None:
        """Compute `value` and store, reduce or check it, in a launch whose position is > `after`."""
        pending, leaves = _find_unfused(value)
        loads = [leaf.view for leaf in leaves if leaf.view and not leaf.arguments]
        reads = [part for loaded in loads for part in _iter_read_views(loaded)]
        if view and view.lookup:
            reads.append(view.lookup.index_view)
        earliest = max(
            [after + 1]
            + [read.buffer.root.last_write_position + 1 for read in reads]
            + [leaf.nest.position for leaf in leaves if leaf.arguments and leaf.nest]
        )
        related: list[KernelLaunch | None] = [leaf.nest for leaf in leaves]
        if self.merges_nests_from is not None:
            related += self.launches[self.merges_nests_from :]
        candidates = [
            nest
            for nest in related
            if isinstance(nest, LoopNest)
            and nest.domain == value.domain
            and nest.position >= earliest
            and (not reduced_axes or nest.reduced_axes in ((), reduced_axes))
        ]
        if candidates:
            nest = max(candidates, key=lambda nest: nest.position)
        else:
            self.append(nest := LoopNest(value.domain.is_tiled, domain=value.domain, tiling=self.tiling))
            if self.merges_nests_from is not None:  # the next step waits for this one's latency
                nest.max_interleave_factor = 4
        for leaf in leaves:
            if not leaf.arguments:
                leaf.nest = nest if leaf.view and any(leaf.view.strides) else None
            elif leaf.nest is not nest:
                reads += _try_recompute(leaf, nest) or [self.materialize(leaf)]
        nest.add_members(pending, reads)
        nest.reduced_axes = reduced_axes or nest.reduced_axes
        _add_sink(nest, Sink(action, value, view, annotation))


def _add_sink(nest: LoopNest, sink: Sink) -> None:
    nest.sinks.append(sink)
    if sink.view:
        nest.writes.append(sink.view)
        sink.view.buffer.last_write_position = max(sink.view.buffer.last_write_position, nest.position)


def _try_recompute(value: Expression, nest: LoopNest) -> list[View] | None:
    """Compute the tiled `value` again in `nest`, if that is cheaper than a store. Returns the views read."""
    shape, is_tiled = value.domain
    byte_count = math.prod(shape[:-1]) * nest.tiling.pitch * value.dtype.itemsize
    if (
        not is_tiled
        or byte_count < cost_model.MIN_RECOMPUTED_TILE_FRACTION * get_settings().thresholds.tile_bytes
    ):
        return None
    members, leaves = _find_subgraph(value, lambda member: member.view is not None)
    reads = [part for leaf in leaves if leaf.view for part in _iter_read_views(leaf.view)]
    if (
        len(members) > cost_model.MAX_RECOMPUTED_OPS
        or any(member.primitive not in _RECOMPUTED_OPS for member in members)
        or sum(all(view.strides) for view in reads) > cost_model.MAX_RECOMPUTED_LOADS
    ):
        return None
    if reads:
        nest.members += members
    return reads


def _find_unfused(root: Expression) -> tuple[list[Expression], list[Expression]]:
    return _find_subgraph(root, lambda value: value.nest is not None)


def _find_subgraph(
    root: Expression, is_leaf: Callable[[Expression], bool]
) -> tuple[list[Expression], list[Expression]]:
    """The ops under `root`, down to loads, literals and `is_leaf`, in topological order, and those leaves."""
    pending, leaves, seen = [], [], set()
    stack = [(root, False)]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            pending.append(value)
        elif value not in seen:
            seen.add(value)
            if is_leaf(value) or not value.arguments:
                leaves.append(value)
            else:
                stack += [(value, True), *[(argument, False) for argument in reversed(value.arguments)]]
    return pending, leaves
