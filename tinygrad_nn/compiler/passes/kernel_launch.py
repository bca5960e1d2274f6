"""`KernelLaunch`, a node of the schedule, and `KernelCall`, its kernel with arguments. Also transposes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir.trace import Op
from ..codegen.ir_builder import ScalarArguments
from ..codegen.llvm import Kernel
from ..codegen.transpose_kernel import TransposeKernel
from ..memory import Axis, Buffer, KernelContext, View, coalesce_loops

# Whether a launch is the first to write a buffer of partial sums, and so overwrites rather than accumulates.
type IsFirstWrite = Callable[[Buffer], bool]
# For `explain`: the value_id that a call computes, or a description of what else it does.
type Annotation = int | str


@dataclass(eq=False)
class KernelLaunch:
    is_tiled: bool  # runs once per tile; otherwise once per batch
    reads: list[View] = field(default_factory=list)
    writes: list[View] = field(default_factory=list)
    position: int = -1

    def build_call(self, is_first_write: IsFirstWrite) -> KernelCall:
        raise NotImplementedError


class Callback(NamedTuple):
    """Replaces a kernel: Python computes the last `result_count` operands from the others."""

    function_index: int | None  # index into `Plan.callbacks`, or None for a BLAS product
    result_count: int = 1


@dataclass
class KernelCall:
    kernel: Kernel | Callback
    operands: list[View]
    annotations: list[Annotation]
    count: int = 0
    parallel_work: int = 0  # the element count if tasks can partition it, else 0
    scalar_args: Sequence[int] = ()  # lengths and strides that are not constants of the kernel
    inner_calls: Sequence[KernelCall] = ()  # of a loop, which repeats them `count` times
    body_ops: Sequence[Op] = ()  # the ops that the annotations of `inner_calls` refer to
    loop_depth: int = 0  # the number of loops around this one

    def iter_calls(self) -> Iterator[KernelCall]:
        """This call, and all those inside it."""
        yield self
        for inner in self.inner_calls:
            yield from inner.iter_calls()


@dataclass(eq=False, kw_only=True)
class PreparedLaunch(KernelLaunch):
    kernel_call: KernelCall

    def build_call(self, is_first_write: IsFirstWrite) -> KernelCall:
        return self.kernel_call


def make_transpose_launch(
    rows: View, tile: View, axis: int, to_tile: bool, lanes: int, annotation: str
) -> KernelLaunch:
    """A copy between `rows` and `tile`, which have the same shape and the batch axis `axis`.

    If `tile` is an untiled array, one launch writes all of it, and its sample count must be a multiple of
    `lanes`.
    """
    is_untiled = tile.buffer.space == KernelContext.FIXED
    is_user_array = rows.buffer.source is not None
    strides = tuple(stride * (1 if is_user_array else rows.buffer.dtype.itemsize) for stride in rows.strides)
    features = [k for k, length in enumerate(rows.shape) if k != axis and length > 1]
    loops = coalesce_loops([Axis(rows.shape[k], (strides[k], tile.strides[k])) for k in features])
    *outer, (length, (row_stride, tile_stride), _, _) = loops or [Axis(1, (0, 0))]
    # Adjacent features are copied together, up to 128 bits, within which shuffles are cheap.
    width = min(16 // tile.buffer.dtype.itemsize, lanes) if row_stride == rows.buffer.dtype.itemsize else 1
    while width > length:
        width //= 2
    scalar_args, is_column_major = ScalarArguments(), strides[axis] == rows.buffer.dtype.itemsize
    untiled_sample_count = scalar_args.add_argument(rows.shape[axis]) if is_untiled else None
    kernel = TransposeKernel(
        to_tile,
        "order"
        if is_user_array
        else "tile"
        if is_untiled or rows.buffer.space == KernelContext.SCRATCH
        else "batch",
        rows.buffer.dtype,
        tile.buffer.dtype,
        lanes,
        strides[axis] if is_column_major else scalar_args.add_argument(strides[axis]),
        (
            *[(loop.length, *loop.strides) for loop in outer],
            (scalar_args.add_argument(length), row_stride, tile_stride),
        ),
        width,
        len(scalar_args),
        untiled_sample_count,
    )
    source, destination = (rows, tile) if to_tile else (tile, rows)
    return PreparedLaunch(
        not is_untiled,
        [source],
        [destination],
        kernel_call=KernelCall(kernel, [rows, tile], [annotation], scalar_args=scalar_args),
    )
