"""Partitions a batch into tasks for threads, and each task into tiles that fit in cache.

The partition depends on the graph and the target, never on the thread count, so the order of every sum is
fixed.
"""

import math
from typing import NamedTuple

from ...autograd.core import OpKind
from ...ir.trace import INPUT, Op
from ...ops.structural import contract
from ..backend_settings import get_settings
from ..codegen.math_functions import POLYNOMIAL_EMITTERS
from ..codegen.target import Target
from ..memory import CACHE_LINE_BYTES, MAX_LANES, MAX_TILE_SIZE, round_up
from . import cost_model
from .batch_axis import BatchSplit, count_multiply_adds, split_body
from .primitives import BLAS_PRODUCT

MAX_TASKS = 16
TRANSCENDENTAL_OPS = set(POLYNOMIAL_EMITTERS)


class Tiling(NamedTuple):
    batch_size: int
    lanes: int  # samples per vector
    tile_alignment: int  # a tile's padded sample count is a multiple of this
    tile_size: int  # the maximum sample count of a tile
    pitch: int  # the stride between features in a tile, in elements
    task_count: int
    tiles_per_task: int
    is_long_step: bool = False  # so long that threads are faster without a trial

    @property
    def interleaved_lanes(self) -> int:
        """The largest power-of-two lane count that divides `tile_alignment`."""
        return math.gcd(self.tile_alignment, MAX_LANES)


def choose_lane_count(ops: list[Op], target: Target) -> int:
    """The lanes per vector of the float dtype that accounts for most of the work."""
    dominant_ops = [op for op in ops if op.primitive is contract] or [op for op in ops if op.inputs]
    float64_count, float32_count = (
        sum(math.prod(op.shape) for op in dominant_ops if op.dtype == dtype) for dtype in ("f8", "f4")
    )
    return target.vector_bytes // (8 if float64_count > float32_count else 4)


class _WorkEstimate(NamedTuple):
    """The estimated cost of the tiled ops of a graph."""

    cycles: float  # per vector of samples
    transcendental_cycles: float  # the part of `cycles` spent in `TRANSCENDENTAL_OPS`
    positional_cycles: float  # the part spent in products over positions in a sample, such as pixels
    sample_bytes: int  # tile memory per sample
    reduced_value_count: int  # elements of products that reduce the batch axis: mostly weight gradients
    max_cached_samples: int  # the largest tile that fits in cache


def _estimate_work(
    ops: list[Op], splits: dict[int, BatchSplit], batch_size: int, value_bytes: int
) -> _WorkEstimate:
    cycles, transcendental_cycles, sample_bytes, reduced_value_count = 0.0, 0.0, 1, 0
    positional_cycles = 0.0
    for value_id, op in enumerate(ops):
        size, is_materialized = math.prod(op.shape), op.primitive is INPUT
        if value_id in splits and op.primitive in TRANSCENDENTAL_OPS:
            transcendental_cycles += size // batch_size * cost_model.TRANSCENDENTAL_OP_CYCLES
        elif value_id in splits and op.kind is OpKind.ELEMENTWISE:
            cycles += size // batch_size * cost_model.SIMPLE_OP_CYCLES
        elif value_id in splits and op.primitive is contract:
            product_cycles = count_multiply_adds(op, ops) // batch_size * cost_model.MULTIPLY_ADD_CYCLES
            cycles += product_cycles
            if max(map(len, op.param("labels"))) > 2:
                positional_cycles += product_cycles
            is_materialized = splits[value_id].output is not None
            if not is_materialized:
                reduced_value_count += size
        elif value_id in splits and op.kind is OpKind.LOOP:
            body, length = op.param("body"), op.param("length")
            step = _estimate_work(
                body.ops, split_body(body, splits[value_id].inputs) or {}, batch_size, value_bytes
            )
            transcendental_cycles += length * step.transcendental_cycles
            cycles += length * (step.cycles - step.transcendental_cycles)
        elif value_id in splits and op.kind is OpKind.LOOP_RESULT:
            is_materialized = True
        if is_materialized:  # doubled, to allow for the results of fused ops
            sample_bytes += 2 * size // batch_size * value_bytes
    # Each tile streams the weights through the cache once, so large weights need larger tiles.
    tile_bytes = max(
        get_settings().thresholds.tile_bytes,
        cost_model.MIN_TILE_TO_WEIGHT_RATIO * reduced_value_count * value_bytes,
    )
    return _WorkEstimate(
        cycles + transcendental_cycles,
        transcendental_cycles,
        positional_cycles,
        sample_bytes,
        reduced_value_count,
        tile_bytes // sample_bytes,
    )


def _choose_partition(
    work: _WorkEstimate, batch_size: int, lanes: int, target: Target, is_multi_step: bool
) -> tuple[int, int]:
    """The tile alignment and the task count. Each added task shortens the others but adds partial sums."""
    vector_count = math.ceil(batch_size / lanes)
    sample_costs = cost_model.TILE_ALIGNMENT_COSTS[target.register_count]
    # A register block can span positions instead of samples, so those products need only one vector.
    is_positional = 2 * work.positional_cycles > work.cycles
    small_vectors = 1 if is_positional else cost_model.SMALL_ALIGNMENT_BYTES // target.vector_bytes
    max_vectors = max(work.max_cached_samples // lanes, small_vectors)
    candidates = {size: cost for size, cost in sample_costs.items() if size <= max_vectors}
    if (
        work.transcendental_cycles > cost_model.MIN_INTERLEAVE_CYCLE_FRACTION * work.cycles
        and vector_count >= cost_model.MIN_INTERLEAVE_BATCH_VECTORS
        and cost_model.MIN_INTERLEAVE_TILE_VECTORS * lanes * work.sample_bytes
        <= get_settings().thresholds.tile_bytes
    ):
        candidates = {min(4, MAX_LANES // lanes): 1.0}

    def estimate_step_cycles(partition: tuple[int, int]) -> float:
        size, task_count = partition
        max_task_vectors = size * math.ceil(vector_count / size / task_count)
        return (
            candidates[size] * work.cycles * max_task_vectors
            + cost_model.MERGE_CYCLES * work.reduced_value_count / lanes * task_count
        )

    min_task_cycles = (
        get_settings().thresholds.min_task_cycles if is_multi_step else cost_model.MIN_SINGLE_CALL_TASK_CYCLES
    )
    max_tasks = min(target.core_count, MAX_TASKS, int(work.cycles * batch_size / lanes / min_task_cycles))
    partitions = [(size, task_count) for size in candidates for task_count in range(1, max(max_tasks, 1) + 1)]
    size, task_count = min(partitions, key=estimate_step_cycles)
    return size * lanes, task_count


def choose_tiling(
    ops: list[Op],
    splits: dict[int, BatchSplit],
    batch_size: int,
    full_batch_size: int,
    target: Target,
    is_multi_step: bool,
) -> Tiling:
    """A short last batch gets the tile shape of `full_batch_size`, so that both share kernels.

    `is_multi_step` is true if many steps run without returning to Python.
    """
    lanes = choose_lane_count(ops, target)
    value_bytes = target.vector_bytes // lanes
    work = _estimate_work(ops, splits, batch_size, value_bytes)
    tile_alignment, task_count = _choose_partition(work, full_batch_size, lanes, target, is_multi_step)
    full_unit_count = math.ceil(full_batch_size / tile_alignment)

    max_units_per_tile = max(min(work.max_cached_samples, MAX_TILE_SIZE) // tile_alignment, 1)
    units_per_task = math.ceil(full_unit_count / task_count)
    units_per_tile = math.ceil(units_per_task / math.ceil(units_per_task / max_units_per_tile))
    tile_size = units_per_tile * tile_alignment
    # `pitch` is an odd number of cache lines, so that a tile's features map to different cache sets.
    cache_line_samples = CACHE_LINE_BYTES // value_bytes
    pitch = (
        tile_size
        if tile_size <= 2 * cache_line_samples
        else round_up(tile_size, cache_line_samples) | cache_line_samples
    )

    unit_count = math.ceil(batch_size / tile_alignment)
    task_count = min(task_count, unit_count)
    return Tiling(
        batch_size,
        lanes,
        tile_alignment,
        tile_size,
        pitch,
        task_count,
        math.ceil(unit_count / (task_count * units_per_tile)),
        work.cycles * batch_size / lanes >= cost_model.MIN_LONG_STEP_CYCLES
        or any(op.primitive is BLAS_PRODUCT for op in ops),
    )
