"""The cost model: every estimate of time or size on which the compiler bases a decision.

The figures are approximate, for a desktop CPU. A wrong one affects only speed and rounding.
"""

import math
from typing import NamedTuple

from ..memory import CACHE_LINE_BYTES


class Thresholds(NamedTuple):
    """The sizes at which the compiler changes strategy. Lower ones compile a small graph like a large one."""

    tile_bytes: int = 320 * 1024  # fits in a core's private cache
    min_lane_utilization: float = 0.9  # a batch that fills less of one vector is not tiled
    min_task_cycles: float = 3000  # in a multi-step launch
    min_parallel_elements: int = 24_000  # below this, synchronisation costs more than it saves
    always_pack: bool = False  # pack a reused factor even if it causes no conflict misses

    min_blas_multiply_adds: float = 2e8  # a few milliseconds
    min_blas_matrix_size: int = 256 * 256  # a smaller matrix stays in cache while tiles stream past it
    max_partial_weight_elements: int = 2**22  # over all cores; below this, tiles are faster than BLAS

    max_native_matrix_order: int = 32  # `solve`, `cholesky` and determinants of larger ones go to LAPACK

    # Longer sums are blocked and compensated. Terms are counted per lane.
    max_plain_sum_terms: int = 64
    sum_block_terms: int = 32
    max_plain_product_terms: int = 4096
    product_block_terms: int = 512  # similar to BLAS's block length
    max_plain_sum_tiles: int = 32


# Tiles and tasks. Cycle counts are per vector.

MAX_HOISTED_BYTES = 2 * 2**20  # of step-invariant tiles that are kept between steps
MIN_TILE_TO_WEIGHT_RATIO = 4  # in bytes
SIMPLE_OP_CYCLES = 0.5
TRANSCENDENTAL_OP_CYCLES = 12  # a polynomial approximation, such as exp
MULTIPLY_ADD_CYCLES = 0.5
MERGE_CYCLES = 6  # to add one task's partial sum to the total
MIN_SINGLE_CALL_TASK_CYCLES = 15_000  # a single call must wake the workers first

# The relative cost of a sample, by register count and then by tile alignment in vectors. An alignment of one
# vector needs a load for each multiply-add.
TILE_ALIGNMENT_COSTS = {16: {1: 1.25, 2: 1.0, 3: 1.05}, 32: {1: 1.3, 2: 1.05, 3: 1.03, 4: 1.0}}
SMALL_ALIGNMENT_BYTES = 96  # per feature; for dense layers it pays even if the tile exceeds the cache

# Interleaving four vectors hides the latency of transcendental ops. It pays if those ops take this fraction
# of the cycles, and the batch and a tile each hold this many vectors.
MIN_INTERLEAVE_CYCLE_FRACTION = 1 / 3
MIN_INTERLEAVE_BATCH_VECTORS = 64
MIN_INTERLEAVE_TILE_VECTORS = 16

# A short state update, such as SGD's, interleaves vectors to amortise its loop overhead.
UPDATE_INTERLEAVE_FACTOR = 4
MAX_INTERLEAVED_UPDATE_INSTRUCTIONS = 20

MAX_PADDING_RATIO = 1.2  # of computed to valid elements, in an interleaved loop or a rewritten convolution

# A tiled value is recomputed instead of stored if it fills this fraction of `tile_bytes`, and needs at most
# this many ops and full-size loads.
MIN_RECOMPUTED_TILE_FRACTION = 1 / 4
MAX_RECOMPUTED_OPS = 8
MAX_RECOMPUTED_LOADS = 1

# Products with few terms, or few samples

MAX_UNROLLED_TERMS = 2  # of a product that is fused with its consumers
MAX_UNTILED_UNROLLED_TERMS = 4  # such as a small batch's weight gradient, which is fused with the update
MIN_UNROLLED_ROW_VECTORS = 4  # of such a product; shorter rows are mostly loop overhead
MIN_READS_TO_TRANSPOSE = 16

# Threads

SPARSE_ENTRIES_PER_ROW = 64  # an estimate
MIN_LONG_STEP_CYCLES = 1e6  # threads always pay, so a serial trial would only lose time
WORKER_WAKE_SECONDS = 25e-6  # a shorter single call runs serially

# One iteration of the reduction loop of a register-blocked product

LOAD_CYCLES = 0.5
MULTIPLY_ADD_LATENCY_CYCLES = 4.5  # until an accumulator can be updated again
VECTOR_TRAFFIC_CYCLES = 0.25  # to fetch a new vector from the cache
SCALAR_TRAFFIC_CYCLES = 0.05
REUSED_TRAFFIC_CYCLES = 0.15  # to load again what the previous position of a sliding window has fetched
MAX_GENERIC_BLOCK_ROWS = 6  # with strides as arguments, each row of a block takes a register
SPECIALIZED_KERNEL_PENALTY = 1.08  # a taller block has a kernel that other layers cannot share
SPARE_REGISTERS = 2  # of a generic kernel, where LLVM spills without them. Other kernels need one.

_L1_SET_COUNT, _L1_WAY_COUNT = 64, 8


def has_cache_conflicts(count: int, stride_bytes: int) -> bool:
    """Whether `count` values, `stride_bytes` apart, map to so few L1 sets that they evict each other."""
    way_bytes = _L1_SET_COUNT * CACHE_LINE_BYTES
    set_count = way_bytes // max(math.gcd(stride_bytes, way_bytes), CACHE_LINE_BYTES)
    return abs(stride_bytes) > CACHE_LINE_BYTES and count > 4 * set_count * _L1_WAY_COUNT


# A weight's gradient, from a tile or from row-major data

_TILE_MULTIPLY_ADD_CYCLES = 0.6
_HORIZONTAL_SUM_CYCLES = 1.5
_STORE_CYCLES = 1
_TRANSPOSE_CYCLES = 2


def estimate_tile_gradient_cycles(output_count: int, feature_count: int, tile_size: int, lanes: int) -> float:
    """Each weight accumulates over vectors of samples, and then needs a horizontal sum."""
    return (
        output_count
        * feature_count
        * (_TILE_MULTIPLY_ADD_CYCLES * tile_size / lanes + _HORIZONTAL_SUM_CYCLES)
    )


def estimate_row_gradient_cycles(output_count: int, feature_count: int, tile_size: int, lanes: int) -> float:
    """The tile is transposed to row-major order, and each vector of weights accumulates over the rows."""
    vector_count = math.ceil(feature_count / lanes)
    return vector_count * (
        output_count * (MULTIPLY_ADD_CYCLES * tile_size + _STORE_CYCLES) + _TRANSPOSE_CYCLES * tile_size
    )


# Products that go to NumPy's BLAS

MIN_UNTILED_LANES = 4  # a BLAS result whose width is not a multiple of this is tiled again
