"""`BatchTracer`, the tracer behind `vmap`.

The mapped function sees tensors of one example's shape. Each refers to a batch with one row per example,
and batch_rules.py applies each op to the batches. So there are two computation graphs: a derivative inside
the function uses the examples' graph, and a derivative outside it uses the batches' graph.
"""

from collections.abc import Callable, Sequence
from functools import singledispatch
from threading import get_ident
from typing import Any, NoReturn, Self

import numpy as np

from ..autograd import core
from ..autograd.arrays import Array, all_finite
from ..autograd.context import context, override_context
from ..autograd.core import (
    VJP,
    DeferredGradient,
    Node,
    OpKind,
    Primitive,
    Tensor,
    Value,
    as_tensor,
    next_sequence_number,
    wrap,
)
from ..autograd.tensor_util import identity, record_result, wrap_array
from ..autograd.tree_util import tree_leaves, tree_map, tree_unflatten
from ..ir.base_tracer import Abort, Schedule
from ..ir.forwarding import NestedTracer
from ..numpy_api.shapes import broadcast_to
from ..ops import structural
from ..ops.shortcuts import Shortcut
from .batch_rules import BatchRule, Inputs, Mapped, apply_per_example, get_batch_rule


class LoopFallback(Abort):
    """The mapped function cannot be vectorised, and must run once for each example."""


class ExampleNode(Node):
    """A node that represents every row of `batch`. `value` is the first row, for its shape and dtype."""

    def __init__(self, tracer: BatchTracer, batch: Tensor) -> None:
        self.tracer, self.batch, self.sequence_number = tracer, batch, next_sequence_number()
        self.requires_grad, self.op, self.inputs, self.params, self.owner = False, None, (), None, None
        self._first_row = batch.node.value[0, ...]

    @property
    def value(self) -> Array:  # type: ignore[override]
        if self.tracer.thread_id != get_ident():
            raise RuntimeError(
                "this tensor was computed inside vmap, where it represented every example, so it has no "
                "value outside vmap or in another thread. Return it from the mapped function."
            )
        return self._first_row


type TensorConverter = Callable[[Callable[[], Tensor]], Tensor]


@singledispatch
def convert_across_vmap(tensor: Tensor, move: TensorConverter) -> Tensor:
    """Convert a batch `tensor` to an example, or the reverse. A subclass can register to convert metadata.

    `move` takes a function that computes the tensor to convert, so that metadata can be converted lazily.
    """
    return move(lambda: tensor)


class BatchTracer(NestedTracer):
    """`context.tracer` inside its `with` block. The ops on the batches go to the outer tracer."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size, self.outer = batch_size, None
        self.thread_id: int | None = None  # the thread that is inside the `with` block
        self.needs_loop = False
        self.has_read_values = False  # of unmapped tensors

    def __enter__(self) -> Self:
        self.outer, self.thread_id, context.tracer = context.tracer, get_ident(), self
        return self

    def __exit__(self, *error: object) -> None:
        context.tracer, self.outer, self.thread_id = self.outer, None, None

    def get_batch(self, tensor: Tensor) -> Tensor | None:
        """The batch that `tensor` represents, or None if `tensor` is unmapped."""
        node = tensor.node
        return node.batch if type(node) is ExampleNode and node.tracer is self else None

    def make_example(self, argument: Callable[[], Tensor]) -> Tensor:
        """`argument()[i]`, where i is the example's index."""
        with override_context(tracer=self.outer):
            batch = wrap(argument().node)  # later assignments to a parameter do not affect `batch`
        node = ExampleNode(self, batch)
        if batch.requires_grad and context.grad_enabled:
            example_indices = ExampleNode(self, wrap(Node(np.arange(self.batch_size))))
            node.op, node.inputs, node.params = structural.take, (batch.node, example_indices), {}
            node.requires_grad = True
        return wrap(node)

    def stack_results(self, result: Callable[[], Tensor]) -> Tensor:
        """The values of `result()` for all the examples."""
        with self:
            tensor = result()
        if (batch := self.get_batch(tensor)) is None:
            batch = broadcast_to(wrap(tensor.node), (self.batch_size, *tensor.shape))
        return identity.apply((batch,), {})  # the result must not alias an argument

    def apply(self, op: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        nodes, inputs, mapped = [], [], []
        for operand in operands:  # `get_batch`, inlined because this runs for every op
            tensor = (
                operand if isinstance(operand, Tensor) else wrap(core.make_constant_node(operand, operands))
            )
            node = tensor.node
            if type(node) is ExampleNode and node.tracer is self:
                inputs.append(node.batch)
                mapped.append(True)
            else:
                inputs.append(tensor)
                mapped.append(False)
            nodes.append(node)
        context.tracer = self.outer
        try:
            if True not in mapped:
                return op.apply(operands, params)
            rule = get_batch_rule(op) or _get_fallback_rule(op)
            try:
                batch = rule(op, inputs, mapped, **params)
            except ValueError, IndexError:  # the loop will raise with one example's shapes
                self.abort_trace()
        finally:
            context.tracer = self
        return record_result(ExampleNode(self, batch), op, nodes, params)

    def abort_trace(self, reason: str = "", hint: str = "", value_id: int | None = None) -> NoReturn:
        self.needs_loop = True  # NumPy or a bare `except` may suppress the exception
        raise LoopFallback

    # A state change needs the loop, since each example must see the changes of the preceding examples.

    def on_assign(self, tensor: Tensor, value: Tensor, by: object) -> NoReturn:
        self.abort_trace()

    def on_requires_grad_change(self, tensor: Tensor, leaf: Node) -> NoReturn:
        self.abort_trace()

    def set_grad(self, tensor: Tensor, gradient: Value) -> NoReturn:
        self.abort_trace()

    def evaluate_schedule(self, function: Schedule, counter: Tensor, is_pure: bool) -> NoReturn:
        self.abort_trace()

    def get_data(self, tensor: Tensor) -> NoReturn:
        self.abort_trace()  # the function may write to the array

    # A failed check needs the loop too, which raises the check's own error for the failing example.

    def check(self, condition: Tensor) -> None:
        super().check(self._check_batch(condition, np.ndarray.all))

    def check_finite(self, value: Tensor) -> None:
        super().check_finite(self._check_batch(value, all_finite))

    def _check_batch(self, tensor: Tensor, predicate: Callable[[Array], object]) -> Tensor:
        """The tensor for the outer tracer to check: the batch of `tensor`, or `tensor` if it is unmapped."""
        if (batch := self.get_batch(tensor)) is None:
            return tensor
        if not predicate(batch.node.value):
            self.abort_trace()
        return batch

    # Python may read only unmapped tensors.

    def check_read(self, tensor: Tensor) -> None:
        if self.get_batch(tensor) is not None:
            self.abort_trace()
        self.has_read_values = True

    def on_write(self, array: Any) -> None:
        self.check_read(array)
        super().on_write(array)

    def on_create(self, tensor: Tensor, data: Any) -> None:
        if isinstance(data, Tensor):
            self.check_read(data)
        super().on_create(tensor, data)

    def get_grad(self, tensor: Tensor) -> Any:
        self.check_read(tensor)
        return super().get_grad(tensor)


def map_examples(
    f: Callable[..., Any], args: Sequence[Any], mapped: Mapped, batched_f: Callable[..., Any] | None = None
) -> Any:
    """`f` for each row of the `mapped` Tensors among `args`, with its Tensors stacked along a first axis.

    `batched_f` replaces `f` in the vectorised call.
    """
    tracer = BatchTracer(args[mapped.index(True)].shape[0])
    try:
        with tracer:
            results = (batched_f or f)(
                *[
                    convert_across_vmap(x, tracer.make_example) if is_mapped else x
                    for x, is_mapped in zip(args, mapped, strict=True)
                ]
            )
    except LoopFallback, Exception:
        if not tracer.needs_loop:
            raise
    if tracer.needs_loop:
        return _map_in_loop(f, args, mapped, tracer.batch_size)
    return tree_map(lambda result: convert_across_vmap(result, tracer.stack_results), results)


def _map_in_loop(f: Callable[..., Any], args: Sequence[Any], mapped: Mapped, batch_size: int) -> Any:
    results = []
    for k in range(batch_size):
        try:
            results.append(f(*[x[k] if is_mapped else x for x, is_mapped in zip(args, mapped, strict=True)]))
        except Exception as error:
            error.add_note(f"Raised in example {k} of vmap.")
            raise
    shape_trees = [tree_map(lambda result: result.shape, example) for example in results]
    for k, shape_tree in enumerate(shape_trees):
        if shape_tree != shape_trees[0]:
            raise ValueError(
                f"vmap: results must have one shape, got {shape_trees[0]} for example 0 and {shape_tree} "
                f"for example {k}. Use np.where rather than a boolean index."
            )
    return tree_unflatten(results[0], map(np.stack, zip(*map(tree_leaves, results), strict=True)))


def _get_fallback_rule(op: Primitive) -> BatchRule:
    return _batch_composite if op.kind is OpKind.COMPOSITE else apply_per_example


def _batch_composite(op: Primitive, inputs: Inputs, mapped: Mapped, /, **params: Any) -> Tensor:
    """A new primitive, whose forward and VJPs are those of `op` under vmap.

    The VJPs of `op` define its derivative at non-differentiable points, so its decomposition is not used.
    """

    def map_values(function: VJP, values: Sequence[Value], are_mapped: Mapped) -> Value:
        tensors = [wrap_array(x) for x in values]
        result = map_examples(lambda *examples: as_tensor(function(*examples)), tensors, are_mapped)
        return result if isinstance(values[0], Tensor) else result.node.value

    def make_batched_vjp(position: int, vjp: VJP | None) -> Any:
        def compute_example_grad(g: Tensor, out: Tensor, *examples: Tensor) -> Value:
            assert vjp is not None
            input_grad = vjp(g, out, *examples, **params)
            input_grad = input_grad.materialize() if isinstance(input_grad, DeferredGradient) else input_grad
            return core.unbroadcast(input_grad, examples[position].node.value)

        # For an unmapped input this gives one gradient per example, which `unbroadcast` sums.
        return vjp and (lambda *values: map_values(compute_example_grad, values, [True, True, *mapped]))

    def forward(*values: Value) -> Value:
        return map_values(lambda *examples: op.forward(*examples, **params), values, mapped)

    vjps = [make_batched_vjp(k, op.get_vjp(k) if op.vjps else None) for k in range(len(inputs))]
    if isinstance(op, Shortcut):
        vjps[1] = make_batched_vjp(1, op.bypassed_vjp)
        return Shortcut(op.name, forward, *vjps).apply(inputs, {})
    return Primitive(op.name, forward, *(vjps if op.vjps else ()), kind=OpKind.COMPOSITE).apply(inputs, {})
