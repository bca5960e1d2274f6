"""Compensated summation for long reductions.

Each addition rounds at the magnitude of the total, so a naive sum of a million terms loses half of a
float32's digits. Here terms are summed in short blocks, and the blocks by Kahan summation, which carries each
rounding error forward in a compensation term.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ...autograd.core import Primitive
from ..memory import KernelContext
from .elementwise import ELEMENTWISE_EMITTERS
from .ir_builder import IntOperand, IRBuilder, Pointer, Vector


class SumBlocking(NamedTuple):
    """The index of the reduction loop that is blocked, and its trip count per block."""

    loop: int
    trip_count: int


def plan_sum_blocking(
    trip_counts: Sequence[int], max_plain_terms: int, block_terms: int
) -> SumBlocking | None:
    """The blocking for nested loops with `trip_counts`, outermost first. None if the sum is short."""
    if math.prod(trip_counts) <= max_plain_terms:
        return None
    loop, inner_terms = len(trip_counts) - 1, 1
    while inner_terms * trip_counts[loop] <= block_terms:
        loop, inner_terms = loop - 1, inner_terms * trip_counts[loop]
    return SumBlocking(loop, block_terms // inner_terms)


def add_compensated(total: Vector, compensation: Vector, term: Vector) -> tuple[Vector, Vector]:
    """One step of Kahan summation: `total + compensation + term`, and its rounding error."""
    term = term.emit_binary("fadd", compensation)  # no `contract` flag, so no fusion
    new_total = total.emit_binary("fadd", term)
    compensation = total.emit_binary("fsub", new_total).emit_binary("fadd", term)
    return new_total, compensation.call_intrinsic("fabs").compare("lt", np.inf).select(compensation, 0)


@contextmanager
def emit_blocked_loop(
    builder: IRBuilder,
    bounds: tuple[IntOperand, IntOperand, int],
    trip_count: int,
    carried: list[Vector],
    is_sum: list[bool],
) -> Iterator[tuple[IntOperand, list[Vector]]]:
    """Like `builder.emit_loop`, but the body adds to accumulators that are reset for each block.

    `carried` holds the running totals, then their compensation terms. A total whose `is_sum` is false is not
    reset.
    """
    (start, end, step), count = bounds, len(is_sum)
    with builder.emit_loop(start, end, step * trip_count, carried) as first:
        accumulators = [total.coerce(0) if is_sum[k] else total for k, total in enumerate(carried[:count])]
        last = builder.smin(builder.add(first, step * trip_count), end)
        with builder.emit_loop(first, last, step, accumulators) as index:
            yield index, accumulators
        for k, total in enumerate(accumulators):
            if is_sum[k]:
                carried[k], carried[count + k] = add_compensated(carried[k], carried[count + k], total)
            else:
                carried[k] = total


class Update(NamedTuple):
    pointer: Pointer
    old: Vector
    new: Vector


def accumulate_tile(
    value: Vector, pointer: Pointer, combine: Primitive, is_first_write: bool, compensation_offset: int
) -> list[Update]:
    """The stores that combine `value`, one tile's part of a reduction, with the task's partial result.

    If `is_first_write`, the task's first tile overwrites instead. `compensation_offset` is as in `Buffer`.
    """
    builder, previous = value.builder, pointer.load(value.lanes)
    if compensation_offset:
        compensation_pointer = pointer.offset_by(compensation_offset)
        compensation = compensation_pointer.load(value.lanes)
        total, new_compensation = add_compensated(previous, compensation, value)
        updates = [
            Update(pointer, previous, total),
            Update(compensation_pointer, compensation, new_compensation),
        ]
    else:
        updates = [Update(pointer, previous, ELEMENTWISE_EMITTERS[combine](previous, value))]
    if not is_first_write:
        return updates
    is_first_tile = builder.icmp("ne", builder.load_context(KernelContext.IS_FIRST_TILE), 0)
    return [
        update._replace(new=start.select_uniform(is_first_tile, update.new))
        for update, start in zip(updates, (value, value.coerce(0)), strict=False)
    ]
