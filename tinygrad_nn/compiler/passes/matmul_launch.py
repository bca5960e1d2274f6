"""Plans a launch of the product kernel: its loops, and which lengths and strides are arguments."""

from dataclasses import dataclass, replace

from ..backend_settings import get_settings
from ..codegen.ir_builder import IntOperand, ScalarArguments
from ..codegen.matmul_kernel import KernelLoop, Loop, Panel, ProductKernel
from ..codegen.summation import plan_sum_blocking
from ..memory import Axis, KernelContext, StoreMode, View, coalesce_loops, make_dense_view, round_up
from . import cost_model
from .kernel_launch import Annotation, IsFirstWrite, KernelCall, KernelLaunch, PreparedLaunch
from .register_blocking import choose_register_blocking, is_tiled_matmul
from .tiling import Tiling


@dataclass(eq=False, kw_only=True)
class _BatchReductionLaunch(PreparedLaunch):
    kernel: ProductKernel
    tiles_per_task: int

    def build_call(self, is_first_write: IsFirstWrite) -> KernelCall:
        store_mode = StoreMode.PARTIAL if self.tiles_per_task > 1 else StoreMode.PLAIN
        store_mode = store_mode if is_first_write(self.writes[0].buffer) else StoreMode.ACCUMULATE
        return replace(self.kernel_call, kernel=self.kernel._replace(store_mode=store_mode))


def make_product_launch(
    views: list[View],
    labels: tuple[str, ...],
    batch_label: str | None,
    store_mode: StoreMode,
    tiling: Tiling,
    register_count: int,
    annotation: Annotation,
) -> KernelLaunch:
    """views[2] = Σ views[0] · views[1], with einsum `labels`. `batch_label` labels the tiled axis."""
    sizes = {
        label: n
        for view, by_axis in zip(views, labels, strict=True)
        for label, n in zip(by_axis, view.shape, strict=True)
    }
    order = [
        label for label in dict.fromkeys(labels[2] + labels[0]) if sizes[label] > 1 and label != batch_label
    ]
    order += [batch_label] if batch_label else []
    strides = [
        dict(zip(by_axis, view.strides, strict=True)) for view, by_axis in zip(views, labels, strict=True)
    ]
    axes = [
        Axis(
            sizes[label],
            tuple(by_axis.get(label, 0) for by_axis in strides),
            label not in labels[2],
            label == batch_label,
        )
        for label in order
    ]
    free_loops: tuple[Loop, ...] = ()
    reduction_loops: tuple[Loop, ...] = ()
    for axis in coalesce_loops(axes):
        loop = Loop(None if axis.is_batch_axis else axis.length, axis.strides)
        if axis.is_reduced:
            reduction_loops += (loop,)
        else:
            free_loops += (loop,)
    free_loops, reduction_loops, lanes = choose_register_blocking(
        free_loops, reduction_loops, tiling.lanes, tiling.tile_alignment, tiling.tile_size, register_count
    )
    result, blocking = views[2].buffer, None
    if result.dtype.kind == "f":
        trip_counts = [loop.get_trip_count(lanes, tiling.tile_size) for loop in reduction_loops]
        thresholds = get_settings().thresholds
        blocking = plan_sum_blocking(
            trip_counts, thresholds.max_plain_product_terms, thresholds.product_block_terms
        )
    operands, scalar_args = list(views), ScalarArguments()
    if (factor := _choose_factor_to_pack(free_loops, reduction_loops, result.dtype.itemsize, tiling)) is None:
        panel = None
    else:
        (loop,), width = reduction_loops, free_loops[0].unroll
        panel = Panel(factor, scalar_args.add_argument(loop.strides[factor]))
        packed = tuple(width if k == factor else stride for k, stride in enumerate(loop.strides))
        reduction_loops = (loop._replace(strides=packed),)
        operands.append(make_dense_view(KernelContext.SCRATCH, result.dtype, (loop.length or 0, width)))
    is_generic = is_tiled_matmul(free_loops, reduction_loops) and all(
        loop.unroll <= cost_model.MAX_GENERIC_BLOCK_ROWS for loop in free_loops
    )
    kernel_free_loops = tuple(
        _make_free_loop(loop, lanes, scalar_args if is_generic else None) for loop in free_loops
    )
    kernel_reduction_loops = tuple(
        _make_reduction_loop(loop, scalar_args if is_generic else None) for loop in reduction_loops
    )
    kernel = ProductKernel(
        result.dtype,
        lanes,
        kernel_free_loops,
        kernel_reduction_loops,
        store_mode,
        blocking,
        result.compensation_offset,
        panel,
        len(scalar_args),
    )
    call = KernelCall(kernel, operands, [annotation], scalar_args=scalar_args)
    if store_mode is StoreMode.PARTIAL:
        return _BatchReductionLaunch(
            True, views[:2], views[2:], kernel_call=call, kernel=kernel, tiles_per_task=tiling.tiles_per_task
        )
    return PreparedLaunch(batch_label is not None, views[:2], views[2:], kernel_call=call)


def _make_argument(value: int, scalar_args: ScalarArguments | None) -> IntOperand:
    return value if scalar_args is None or value in (0, 1) else scalar_args.add_argument(value)


def _make_free_loop(loop: Loop, lanes: int, scalar_args: ScalarArguments | None) -> KernelLoop:
    length, strides = loop.length, tuple(_make_argument(stride, scalar_args) for stride in loop.strides)
    unit = lanes if loop.is_vectorized else 1
    step = unit * loop.unroll
    if length is None or length <= step:
        return KernelLoop(length, strides, loop.is_vectorized, loop.unroll, (length or 0) % step, False)
    tail_length = round_up(length, unit) % step if loop.is_vectorized else 0
    overlaps = scalar_args is not None or (length - tail_length) % step != 0
    return KernelLoop(
        _make_argument(length, scalar_args), strides, loop.is_vectorized, loop.unroll, tail_length, overlaps
    )


def _make_reduction_loop(loop: Loop, scalar_args: ScalarArguments | None) -> KernelLoop:
    length = (
        loop.length if loop.length is None or loop.is_vectorized else _make_argument(loop.length, scalar_args)
    )
    return KernelLoop(
        length,
        tuple(_make_argument(stride, scalar_args) for stride in loop.strides),
        loop.is_vectorized,
        1,
        0,
        False,
    )


def _choose_factor_to_pack(
    free_loops: tuple[Loop, ...], reduction_loops: tuple[Loop, ...], itemsize: int, tiling: Tiling
) -> int | None:
    """The factor to pack into a panel: one that blocks reuse and whose stride causes conflict misses."""
    if (
        len(free_loops) != 2
        or len(reduction_loops) != 1
        or free_loops[1].length is not None
        or reduction_loops[0].length is None
    ):
        return None
    (columns, samples), factor = free_loops, 1 if free_loops[1].strides[0] else 0
    is_reused = samples.is_vectorized and tiling.tile_size > samples.unroll * tiling.lanes
    if columns.strides[factor] != 1 or samples.strides[factor] or not is_reused:
        return None
    stride_bytes = reduction_loops[0].strides[factor] * itemsize
    has_conflicts = cost_model.has_cache_conflicts(reduction_loops[0].length, stride_bytes)
    return factor if has_conflicts or get_settings().thresholds.always_pack else None
