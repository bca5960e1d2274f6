"""Formats a plan as text: its graph, and then the kernel calls of each phase."""

from collections.abc import Iterator

from ..autograd.core import OpKind
from ..ir.trace import SCALAR, Op, get_literal_value
from ..ops.structural import Span, slice_scatter_add, strided_slice
from .codegen.linalg_kernel import LinalgKernel
from .codegen.loop_kernel import LoopKernel
from .codegen.map_kernel import MapKernel
from .codegen.matmul_kernel import ProductKernel
from .codegen.row_kernels import SaveRowsKernel, SumRowsKernel, UniqueRowsKernel, WriteRowsKernel
from .codegen.sparse_kernel import SparseKernel
from .codegen.transpose_kernel import TransposeKernel
from .passes.kernel_launch import Callback, KernelCall
from .passes.primitives import CALLBACK
from .passes.scheduling import Phase, PhaseKind
from .passes.tiling import Tiling

_KERNEL_NAMES = {
    MapKernel: "fused loop",
    ProductKernel: "product",
    LoopKernel: "repeat",
    SparseKernel: "sparse product",
    LinalgKernel: "elimination",
    UniqueRowsKernel: "unique rows",
    SumRowsKernel: "row sums",
    SaveRowsKernel: "save rows",
    WriteRowsKernel: "write rows",
    TransposeKernel: "transpose",
    Callback: "NumPy",
}


def format_plan(ops: list[Op], results: list[tuple[int, str]], phases: list[Phase], tiling: Tiling) -> str:
    """`results` has the value_id and the name of each output and state update."""
    op_texts = [_format_op(value_id, op) for value_id, op in enumerate(ops)]
    width = min(max(map(len, op_texts)), 44)
    text_lines = ["Simplified graph. %n is the result of op n, and a tensor is a parameter or other state."]
    for value_id, op in enumerate(ops):
        notes = [] if op.kind is OpKind.CHECK or op.dtype.hasobject else [f"{op.dtype}{list(op.shape)}"]
        notes += [name for result, name in results if result == value_id]
        text_lines.append(f"  {op_texts[value_id]:{width}}  {', '.join(notes)}".rstrip())
    for phase_number, phase in enumerate(phases, 1):
        text_lines += ["", f"Phase {phase_number}: {_format_heading(phase.kind, tiling)}."]
        for call in phase.calls:
            text_lines += _format_call(call, op_texts)
    return "\n".join(text_lines)


def _format_op(value_id: int, op: Op) -> str:
    arguments = [f"%{source}" for source in op.inputs]
    if op.primitive is SCALAR:
        return f"%{value_id} = {get_literal_value(op).flat[0]!s}"
    if op.primitive is CALLBACK:
        return f"%{value_id} = {op.param('name')}({', '.join(arguments)})"
    if op.primitive is strided_slice:
        return f"%{value_id} = {arguments[0]}[{', '.join(map(_format_span, op.param('spans')))}]"
    for key, value in op.params:
        if key == "labels":
            arguments.append('"{},{}->{}"'.format(*value))
        elif key == "index":
            arguments.append(str(value))
        elif key not in ("shape", "dtype", "body", "bytes") and op.primitive is not slice_scatter_add:
            arguments.append(f"{key}={value}")
    call = f"{op.name}({', '.join(arguments)})"
    return call if op.kind is OpKind.CHECK else f"%{value_id} = {call}"


def _format_span(span: Span) -> str:
    if not span.lengths:
        return str(span.start)
    if span.steps == (1,):
        return f"{span.start}:{span.start + span.lengths[0]}"
    return f"{' x '.join(map(str, span.lengths))} from {span.start} by {' x '.join(map(str, span.steps))}"


def _format_heading(kind: PhaseKind, tiling: Tiling) -> str:
    tiles = f"for each tile of up to {tiling.tile_size} of the {tiling.batch_size} samples"
    if tiling.batch_size <= tiling.tile_size:
        tiles = f"on one tile of {tiling.batch_size} samples"
    if tiling.task_count > 1:
        tiles += f", in {tiling.task_count} parallel tasks"
    return {
        PhaseKind.PROLOGUE: f"{tiles}, and only in the first step, since the data does not change",
        PhaseKind.TILED: tiles,
        PhaseKind.SERIAL: "untiled, on one thread",
        PhaseKind.PARALLEL: "untiled, partitioned across threads",
        PhaseKind.CALLBACK: "callback in Python",
    }[kind]


def _format_call(call: KernelCall, op_texts: list[str]) -> Iterator[str]:
    name = _KERNEL_NAMES[type(call.kernel)]
    if call.inner_calls:
        yield f"  {name:15}{op_texts[int(call.annotations[0])]}, whose body has its own numbering:"
        body_texts = [_format_op(value_id, op) for value_id, op in enumerate(call.body_ops)]
        yield from (f"    {text}" for inner in call.inner_calls for text in _format_call(inner, body_texts))
        return
    for annotation in dict.fromkeys(call.annotations) or ["copy a value to an operand of the next call"]:
        yield f"  {name:15}{op_texts[annotation] if isinstance(annotation, int) else annotation}"
        name = ""
