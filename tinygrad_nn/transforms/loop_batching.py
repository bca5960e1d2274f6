"""The batching rule of `loop`, for `vmap`."""

from ..autograd.core import Primitive, Tensor
from ..autograd.tensor_util import wrap_array
from ..ir.loop import Body, extract_ops, loop, loop_result, make_loop_ops, pack_results
from ..numpy_api.shapes import moveaxis
from .batch_rules import Inputs, Mapped, broadcast_unmapped, get_batch_size, register_rule
from .batching import map_examples
from .body_tracer import start_body_trace
from .loop_derivative import apply_loop, evaluate_body


@register_rule(loop)
def _batch_loop(
    op: Primitive, inputs: Inputs, mapped: Mapped, body: Body, length: int, reverse: bool
) -> Tensor:
    """No outer tracer sees the packed Tensors, which `_batch_result` takes apart."""
    apply_batched = _loop_over_examples if body.is_dynamic else _vectorize_body
    return wrap_array(pack_results(apply_batched(body, inputs, mapped, length, reverse))[None])


@register_rule(loop_result)
def _batch_result(op: Primitive, inputs: Inputs, mapped: Mapped, index: int) -> Tensor:
    result: Tensor = inputs[0].node.value.item()[index]
    return result


def _vectorize_body(body: Body, inputs: Inputs, mapped: Mapped, length: int, reverse: bool) -> list[Tensor]:
    batch_size, carry_count = get_batch_size(inputs, mapped), body.carry_count
    operands = [*broadcast_unmapped(inputs, mapped)[:carry_count], *inputs[carry_count:]]
    mapped = (*[True] * carry_count, *mapped[carry_count:])
    for index in range(carry_count, body.first_invariant):
        if mapped[index]:
            operands[index] = moveaxis(operands[index], 0, 1)
    if (key := ("vectorized", mapped, batch_size)) not in body.cache:
        tracer, batched_inputs = start_body_trace(body, [x.node for x in operands], reverse)

        def compute_outputs(*body_inputs: Tensor) -> list[Tensor]:
            values = evaluate_body(body, body_inputs)
            return [values[value_id] for value_id in body.outputs]

        with tracer.activate():
            outputs = map_examples(compute_outputs, batched_inputs, mapped)
            output_ids = [tracer.get_value_id(x.node) for x in outputs]
        body.cache[key] = body.replace_ops(*extract_ops(tracer.ops, range(body.input_count), output_ids))
    results = apply_loop(body.cache[key], operands, length, reverse)
    return [*results[:carry_count], *[moveaxis(stack, 0, 1) for stack in results[carry_count:]]]


def _loop_over_examples(
    body: Body, inputs: Inputs, mapped: Mapped, length: int, reverse: bool
) -> list[Tensor]:
    """Each example has its own step count. Masking would compute extra steps, whose NaNs reach gradients."""
    order = sorted(range(len(inputs)), key=lambda index: not mapped[index])
    input_types = [(inputs[index].shape[mapped[index] :], inputs[index].dtype) for index in order]
    ops = make_loop_ops(body, list(map(order.index, range(len(inputs)))), input_types, length, reverse)
    outer = Body(*ops, 0, sum(mapped), is_dynamic=False)
    outer = body.cache.setdefault(outer, outer)
    return apply_loop(outer, [inputs[index] for index in order], get_batch_size(inputs, mapped), False)
