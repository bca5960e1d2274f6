"""Chooses a product's loop order, vectorisation and register blocking, by estimated cycle count."""

import itertools
import math
from functools import lru_cache

from ..codegen.matmul_kernel import Loop
from . import cost_model


def is_tiled_matmul(free_loops: tuple[Loop, ...], reduction_loops: tuple[Loop, ...]) -> bool:
    """Whether the loops are a tiled matrix product, whose lengths and strides may be kernel arguments.

    A convolution needs constant strides so that overlapping windows share loads. An untiled call is usually
    too short to amortise loading the arguments.
    """
    return (
        len(free_loops) <= 2
        and len(reduction_loops) <= 1
        and any(loop.length is None for loop in free_loops + reduction_loops)
    )


@lru_cache(maxsize=256)
def choose_register_blocking(
    free_loops: tuple[Loop, ...],
    reduction_loops: tuple[Loop, ...],
    lanes: int,
    tile_alignment: int,
    tile_size: int,
    register_count: int,
) -> tuple[tuple[Loop, ...], tuple[Loop, ...], int]:
    """The free loops and reduction loops, ordered, vectorised and unrolled, and the lane count."""

    def get_length(loop: Loop) -> int:
        return loop.length or tile_size

    def score_vectorization(loop: Loop) -> float:
        if not set(loop.strides) <= {0, 1} or (loop in free_loops and loop.strides[2] != 1):
            return 0
        if loop.length is None:
            return math.inf
        active_lanes = loop.length / math.ceil(loop.length / lanes)
        return active_lanes + 1 if loop in free_loops else active_lanes  # a free loop needs no horizontal sum

    # The longest reduction loop is innermost, which minimises the loop overhead.
    reduction_loops = tuple(sorted(reduction_loops, key=get_length))
    vector_loop = max(free_loops + reduction_loops, key=score_vectorization, default=None)
    if vector_loop is None or not score_vectorization(vector_loop):
        lanes = 1
    elif vector_loop in free_loops:
        free_loops = tuple(
            loop._replace(is_vectorized=k == free_loops.index(vector_loop))
            for k, loop in enumerate(free_loops)
        )
    else:  # the short vector loop goes outside the other, longer reduction loops
        others = tuple(
            loop for k, loop in enumerate(reduction_loops) if k != reduction_loops.index(vector_loop)
        )
        reduction_loops = (vector_loop._replace(is_vectorized=True), *others)

    is_generic = is_tiled_matmul(free_loops, reduction_loops)
    spare_register_count = cost_model.SPARE_REGISTERS if is_generic else 1

    def get_trip_count(loop: Loop) -> int:
        return loop.get_trip_count(lanes, tile_size)

    def get_unroll_factors(loop: Loop) -> range | tuple[int, ...]:
        if loop.length is None:  # a tile is only guaranteed a multiple of `tile_alignment` samples
            return tuple(
                count
                for count in cost_model.TILE_ALIGNMENT_COSTS[register_count]
                if tile_alignment % (count * lanes) == 0
            )
        return range(1, min(get_trip_count(loop), register_count - cost_model.SPARE_REGISTERS) + 1)

    def count_loads(block: dict[int, int]) -> list[int]:
        """Of each factor, per reduction iteration."""
        return [math.prod(n for k, n in block.items() if free_loops[k].strides[factor]) for factor in (0, 1)]

    def estimate_block_cycles(block: dict[int, int]) -> float:
        """Per reduction iteration, bound by multiply-add throughput, load throughput or latency."""
        accumulator_count, loads = math.prod(block.values()), count_loads(block)
        if accumulator_count + min(loads) + spare_register_count > register_count:
            return math.inf
        # A vector load takes more cache bandwidth than a scalar one, unless a sliding window reuses it.
        traffic = 0.0
        for factor in (0, 1):
            sliding = {0, *[loop.strides[factor] for loop in reduction_loops]}
            distinct_loads = math.prod(
                n for k, n in block.items() if free_loops[k].strides[factor] not in sliding
            )
            is_vector = vector_loop is not None and vector_loop.strides[factor] != 0
            traffic += distinct_loads * (
                cost_model.VECTOR_TRAFFIC_CYCLES if is_vector else cost_model.SCALAR_TRAFFIC_CYCLES
            )
            traffic += (loads[factor] - distinct_loads) * cost_model.REUSED_TRAFFIC_CYCLES
        issue_cycles = max(
            accumulator_count * cost_model.MULTIPLY_ADD_CYCLES, sum(loads) * cost_model.LOAD_CYCLES
        )
        return max(issue_cycles, cost_model.MULTIPLY_ADD_LATENCY_CYCLES) + traffic

    def estimate_total_cycles(block: dict[int, int]) -> float:
        """Over all blocks. A vector loop ends with a short block, and any other with an overlapping one."""
        counts = {k: math.ceil(get_trip_count(loop) / block.get(k, 1)) for k, loop in enumerate(free_loops)}
        total = math.prod(counts.values()) * estimate_block_cycles(block)
        for k, size in block.items():
            if (
                free_loops[k].is_vectorized
                and (remainder := get_trip_count(free_loops[k]) % size)
                and total < math.inf
            ):
                saved = estimate_block_cycles(block) - estimate_block_cycles(block | {k: remainder})
                total -= math.prod(counts.values()) / counts[k] * saved
        if is_generic and max(block.values(), default=0) > cost_model.MAX_GENERIC_BLOCK_ROWS:
            return total * cost_model.SPECIALIZED_KERNEL_PENALTY
        return total

    candidates = [
        dict(zip(pair, sizes, strict=True))
        for pair in itertools.combinations(range(len(free_loops)), min(len(free_loops), 2))
        for sizes in itertools.product(*[get_unroll_factors(free_loops[k]) for k in pair])
        if math.prod(sizes) < register_count
    ]
    block = min(candidates, key=estimate_total_cycles)
    free_loops = tuple(loop._replace(unroll=block.get(k, 1)) for k, loop in enumerate(free_loops))
    # The outer loops traverse the larger operand once, while the smaller one stays in cache.
    footprints = [
        math.prod(get_length(loop) for loop in free_loops + reduction_loops if loop.strides[factor])
        for factor in (0, 1)
    ]
    outer = footprints.index(max(footprints))
    if not is_generic and any(loop.is_vectorized for loop in reduction_loops):
        # Both factors are loaded as vectors. The one with more loads per block stays in the L1 cache.
        outer = max((outer, 1 - outer), key=count_loads(block).__getitem__)
    return tuple(sorted(free_loops, key=lambda loop: not loop.strides[outer])), reduction_loops, lanes
