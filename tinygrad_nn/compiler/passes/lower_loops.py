"""Lowers a loop. Its body is lowered like any other graph, to launches that one kernel repeats.

The row of a sequence or of a stack is a view that advances at each step. Each carry has one buffer.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...ir.loop import Body
from ...ir.trace import SCALAR
from ...ops.structural import contract
from ..backend_settings import get_settings
from ..codegen.loop_kernel import CYCLES_PER_POLL, LoopKernel
from ..codegen.map_kernel import MapKernel
from ..memory import Buffer, StoreMode, View
from .batch_axis import count_multiply_adds, split_body
from .fusion import Fuser, make_load
from .kernel_launch import IsFirstWrite, KernelCall, KernelLaunch
from .lowering_context import Layout, LoweringContext


@dataclass(eq=False, kw_only=True)
class LoopLaunch(KernelLaunch):
    call: KernelCall
    body_launches: list[KernelLaunch]

    def build_call(self, is_first_write: IsFirstWrite) -> KernelCall:
        call = replace(self.call, inner_calls=[x.build_call(is_first_write) for x in self.body_launches])
        return _try_fuse_steps(call) or call


def _try_fuse_steps(call: KernelCall) -> KernelCall | None:
    """If the body is one small nest, that nest runs all the steps, which saves a call for each."""
    (nest, *others), loop, (step_cycles,), length = (
        call.inner_calls,
        call.kernel,
        call.scalar_args,
        call.count,
    )
    assert isinstance(loop, LoopKernel)
    if others or loop.is_dynamic or not isinstance(nest.kernel, MapKernel):
        return None
    if length * step_cycles > CYCLES_PER_POLL:
        return None
    strides = [sum(view.step_strides[call.loop_depth :]) for view in nest.operands]
    first_row, direction = (length - 1, -1) if loop.reverse else (0, 1)
    fused = replace(
        nest,
        kernel=nest.kernel._replace(step_strides=tuple([direction * stride for stride in strides])),
        operands=[
            view._replace(offset=view.offset + first_row * stride)
            for view, stride in zip(nest.operands, strides, strict=True)
        ],
        scalar_args=[*nest.scalar_args, length],
    )
    return replace(call, count=1, scalar_args=[length * step_cycles], inner_calls=[fused])


def lower_loop(
    context: LoweringContext, value_id: int, lower_graph: Callable[[LoweringContext, list[Any]], object]
) -> list[View]:
    """The views of the loop's results."""
    op, fuser = context.ops[value_id], context.fuser
    body: Body = op.param("body")
    axes, is_tiled = context.get_input_axes(value_id), value_id in context.splits
    splits = split_body(body, axes) if is_tiled else {}
    assert splits is not None
    inner = context.make_body_context(list(body.ops), body.outputs, splits)
    carries = []
    for index, (source, axis) in enumerate(zip(op.inputs, axes, strict=True)):
        if index < body.carry_count:
            layout = inner.get_layout(index)
            view = context.allocate_view(layout, body.ops[index].dtype)
            initial = context.get_expression(source, axis, layout)
            fuser.add_sink(
                StoreMode.PLAIN,
                initial,
                view.permute(layout.loops),
                annotation=f"start %{value_id} from %{source}",
            )
            carries.append(view)
        else:
            view = context.get_callback_view(source) if axis is None else context.get_view(source, axis)
            if index < body.first_invariant:
                view = _get_row(view, context.loop_depth)
            elif context.ops[source].primitive is SCALAR:
                inner.ops[index] = context.ops[source]
        inner.lowered[index] = view

    stacks, rows = [], []
    for index in range(body.carry_count, len(body.outputs)):
        output_id, (shape, dtype) = body.outputs[index], body.get_result_type(index, op.param("length"))
        axis = inner.get_layout(output_id).axis
        stacks.append(context.allocate_view(Layout(shape, None if axis is None else axis + 1), dtype))
        rows.append((output_id, _get_row(stacks[-1], context.loop_depth)))
    inner.destinations = dict(rows)
    inner.repeat_counts = dict.fromkeys(range(body.first_invariant, body.input_count), op.param("length"))

    start, merges_nests, fuser.merges_nests_from = (
        len(fuser.launches),
        fuser.merges_nests_from,
        len(fuser.launches),
    )
    lower_graph(inner, [])
    new_carries = [
        inner.allocate_view(inner.get_layout(k), view.buffer.dtype) for k, view in enumerate(carries)
    ]
    for index, destination in enumerate(new_carries):
        _store_value(
            inner, body.outputs[index], destination, f"store %{body.outputs[index]} as carry {index}"
        )
    for output_id, row in rows:
        if inner.lowered[output_id] != row:
            _store_value(inner, output_id, row, f"stack %{output_id}")
    _update_carries(inner, carries, new_carries, start)
    launches, fuser.launches[start:], fuser.merges_nests_from = fuser.launches[start:], [], merges_nests

    launches = _hoist_invariant_launches(fuser, launches, [*carries, *stacks], context.loop_depth)
    assert all(launch.is_tiled == is_tiled for launch in launches)
    step_cycles = _estimate_step_cycles(body)
    kernel = LoopKernel(op.param("reverse"), body.is_dynamic)
    operands = carries[: body.is_dynamic]
    call = KernelCall(
        kernel,
        operands,
        [value_id],
        op.param("length"),
        scalar_args=[step_cycles],
        body_ops=inner.ops,
        loop_depth=context.loop_depth,
    )
    reads = [*carries, *[view for launch in launches for view in launch.reads]]
    local_buffers = {view.buffer for launch in launches for view in launch.writes} - {
        x.buffer for x in carries
    }
    reads = [view for view in reads if view.buffer not in local_buffers]
    if launches:
        fuser.append(LoopLaunch(is_tiled, reads, [*carries, *stacks], call=call, body_launches=launches))
    return [*carries, *stacks]


def lower_loop_result(context: LoweringContext, value_id: int) -> View:
    op = context.ops[value_id]
    view: View = context.lowered[op.inputs[0]][op.param("index")]
    return view


def append_in_step_blocks(
    context: LoweringContext,
    stacks: list[View],
    make_launch: Callable[[list[View]], KernelLaunch],
    value_id: int,
) -> None:
    """Append a product that sums two tiled `stacks` over steps and samples, such as a weight's gradient.

    The kernel reads its factors many times, so each launch gets a block of steps that fits in cache.
    """
    thresholds, length = get_settings().thresholds, stacks[0].shape[0]
    step_bytes = max(sum(abs(x.strides[0]) * x.buffer.dtype.itemsize for x in stacks), 1)
    # The blocks are added without compensation, which limits their count.
    block_length = max(
        thresholds.tile_bytes // step_bytes, math.ceil(length / thresholds.max_plain_product_terms)
    )
    repeat_count = max(length // block_length - 1, 0)
    first_length = length - repeat_count * block_length
    context.fuser.append(make_launch([x._replace(shape=(first_length, *x.shape[1:])) for x in stacks]))
    if repeat_count:
        blocks = [
            x._replace(
                shape=(block_length, *x.shape[1:]),
                offset=x.offset + first_length * x.strides[0],
                step_strides=(block_length * x.strides[0],),
            )
            for x in stacks
        ]
        launch, kernel = make_launch(blocks), LoopKernel(reverse=False, is_dynamic=False)
        call = KernelCall(kernel, [], [value_id], repeat_count, scalar_args=[0], body_ops=context.ops)
        context.fuser.append(LoopLaunch(True, stacks, launch.writes, call=call, body_launches=[launch]))


def count_loop_cycles(calls: Sequence[KernelCall]) -> int:
    """The most that `calls` add to `KernelContext.LOOP_CYCLES`."""
    loops = [call for call in calls if call.inner_calls]
    return sum(call.count * (call.scalar_args[0] + count_loop_cycles(call.inner_calls)) for call in loops)


def _estimate_step_cycles(body: Body) -> int:
    """Only its order of magnitude matters. A nested loop counts its own steps."""
    products = [count_multiply_adds(op, body.ops) // 8 for op in body.ops if op.primitive is contract]
    return sum(products) + sum(8 + math.prod(op.shape) // 2 for op in body.ops)


def _get_row(sequence: View, depth: int) -> View:
    """Row 0 of `sequence`, which advances with each step of the loop at nesting level `depth`."""
    outer_strides = (*sequence.step_strides, *[0] * depth)[:depth]
    return sequence._replace(
        shape=sequence.shape[1:],
        strides=sequence.strides[1:],
        step_strides=(*outer_strides, sequence.strides[0]),
    )


def _store_value(context: LoweringContext, value_id: int, destination: View, annotation: str) -> None:
    layout = context.get_layout(value_id)
    value = context.get_expression(value_id, layout.axis, layout)
    context.fuser.add_sink(StoreMode.PLAIN, value, destination.permute(layout.loops), annotation=annotation)


def _update_carries(
    context: LoweringContext, carries: list[View], new_carries: list[View], start: int
) -> None:
    """Write each new carry over the old one if no later read needs that. Otherwise copy it afterwards."""
    fuser, copied_indices = context.fuser, []
    for index, (carry, new_carry) in enumerate(zip(carries, new_carries, strict=True)):
        writer = fuser.launches[new_carry.buffer.last_write_position]
        is_read_later = any(
            view.buffer is carry.buffer
            for launch in fuser.launches[writer.position + 1 :]
            for view in launch.reads
        )
        element_view = carry.permute(context.get_layout(index).loops)
        reads_other_elements = any(
            view.buffer is carry.buffer and view != element_view for view in writer.reads
        )
        if is_read_later or reads_other_elements or _repeats_elements(writer):
            copied_indices.append(index)
        else:
            new_carry.buffer.alias_of = carry.buffer
    fuser.merges_nests_from = len(fuser.launches)
    for index in copied_indices:
        layout = context.get_layout(index)
        value = make_load(new_carries[index].permute(layout.loops), layout.domain.is_tiled)
        destination = carries[index].permute(layout.loops)
        fuser.add_sink(StoreMode.PLAIN, value, destination, annotation=f"update carry {index}")


def _repeats_elements(nest: KernelLaunch) -> bool:
    kernel = nest.build_call(lambda buffer: True).kernel
    assert isinstance(kernel, MapKernel)
    return kernel.overlaps_tail


def _hoist_invariant_launches(
    fuser: Fuser, launches: list[KernelLaunch], results: list[View], depth: int
) -> list[KernelLaunch]:
    """Append to `fuser` the launches that only convert an invariant, and return the others."""
    writer_counts = Counter(
        buffer for launch in launches for buffer in {x.buffer.root for x in launch.writes}
    )
    varying: set[Buffer] = {view.buffer for view in results}
    varying |= {buffer for buffer, count in writer_counts.items() if count > 1}
    remaining = []
    for launch in launches:
        views = [*launch.reads, *launch.writes]
        if any(view.buffer.root in varying or len(view.step_strides) > depth for view in views):
            varying.update(view.buffer.root for view in launch.writes)
            remaining.append(launch)
        else:
            fuser.append(launch)
    return remaining
