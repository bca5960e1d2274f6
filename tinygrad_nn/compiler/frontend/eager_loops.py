"""Runs a long loop as native code even outside `jit`, since its body is already a trace."""

import math
from collections.abc import Sequence

from ...autograd.arrays import Array
from ...autograd.context import context
from ...introspection import is_from_signal_handler
from ...ir.base_tracer import call_unmonitored
from ...ir.loop import Body, LoopRunner, count_op_evaluations, make_loop_ops
from ...ir.trace import Trace
from .policy import settings

_MIN_OP_EVALUATIONS = 30_000  # NumPy takes about as long for these as the compiler does for a body
_MAX_ELEMENTS_PER_OP = 4096  # NumPy's time for a larger op is not mostly overhead


def run_loop(body: Body, operands: Sequence[Array], length: int, reverse: bool) -> list[Array] | None:
    """The choice depends on shapes and on the step count alone, so equal inputs give equal results."""
    step_ops = [body.ops[value_id] for value_id in body.varying_ids]
    step_op_count = count_op_evaluations(step_ops)
    context.loop_op_count += length * step_op_count
    element_count = sum(math.prod(op.shape) for op in step_ops)
    may_compile = context.may_compile and settings.auto_backend != "numpy"
    if not may_compile or not 0 < element_count <= _MAX_ELEMENTS_PER_OP * len(step_ops):
        return body.interpret(operands, length, reverse)
    max_steps = _MIN_OP_EVALUATIONS // step_op_count
    # A dynamic loop shows that it is long only by running, and then starts again.
    is_long = length > max_steps and not body.is_dynamic
    if not is_long and (results := body.interpret(operands, length, reverse, max_steps)) is not None:
        return results
    results = call_unmonitored(_run_natively, body, operands, length, reverse)
    return results or body.interpret(operands, length, reverse)


def _run_natively(body: Body, operands: Sequence[Array], length: int, reverse: bool) -> list[Array] | None:
    """None if the loop cannot be compiled, or if one of its checks fails."""
    try:
        from ..backend import Executor, Program, UnsupportedOpError, compile_trace
    except (ImportError, OSError) as error:
        if is_from_signal_handler(error):
            raise
        return None
    ops, result_ids = make_loop_ops(
        body, range(len(operands)), [(x.shape, x.dtype) for x in operands], length, reverse
    )
    try:
        plan = compile_trace(Trace(ops, outputs=result_ids))
    except UnsupportedOpError:
        return None
    if plan.has_callbacks:
        return None
    program = Program(plan, [], [])
    record, inputs, outputs = program.allocate_record()
    for view, operand in zip(inputs, operands, strict=True):
        view[...] = operand
    executor = Executor(program)
    executor.load(record, len(record))
    executor.run(1)
    # A small result must not keep the whole record alive.
    return (
        [x if 2 * x.nbytes > len(record) // len(outputs) else x.copy() for x in outputs]
        if executor.steps_done
        else None
    )


LoopRunner.run = run_loop
